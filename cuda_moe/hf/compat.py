"""Every use of transformers' private names, and every replacement of its attributes.

Each function raises `UnsupportedVersionError` if transformers lacks a name that it needs.
"""

import contextlib
import functools
import inspect
import re
import threading
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
)
from transformers.integrations import sdpa_attention
from transformers.quantizers import AutoHfQuantizer, HfQuantizer
from transformers.utils import chat_template_utils, output_capturing

LOADS_MODULES_TO_SAVE = tuple(map(int, transformers.__version__.split(".")[:2])) >= (5, 27)
"""transformers 5.17 saves an adapter's `modules_to_save`, but skips them when it loads."""

# transformers does not declare these. A test compares the pattern with every architecture's source.
_WEIGHT_READS = re.compile(
    r"\.weights_proj$|Mamba\w+\.(dt|out)_proj$|(Gate|Router|PatchEmbed\w*)\.|^HYV4\w+\.lm_head$"
)
_replacement_lock = threading.RLock()


class UnsupportedVersionError(RuntimeError):
    """The installed transformers lacks a name that this integration depends on."""


def get_attribute(target: Any, name: str) -> Any:
    try:
        return getattr(target, name)
    except AttributeError as error:
        raise UnsupportedVersionError(
            f"[cuda_moe] transformers {transformers.__version__} is unsupported: {error}."
        ) from error


def replace_attribute(target: Any, name: str, value: Any) -> Any:
    """Returns the original value. A plain assignment would not notice an upstream rename."""
    original = get_attribute(target, name)
    setattr(target, name, value)
    return original


# Expert modules


def is_expert_module(module: Any) -> bool:
    """Whether transformers' `use_experts_implementation` decorates the module's class."""
    if not (hasattr(module, "has_gate") and hasattr(module, "is_transposed")):
        return False
    get_attribute(module, "_apply_gate")
    return True


def is_expert_parallel(module: Any) -> bool:
    return getattr(module, "_is_expert_parallel", False)  # transformers 5.17 lacks it.


def has_post_expert_norm(module: Any) -> bool:
    return getattr(module, "has_post_expert_norm", False)  # transformers 5.17 lacks it.


def apply_gate(module: Any, gate_up: Tensor) -> Tensor:
    return get_attribute(module, "_apply_gate")(gate_up)


def apply_post_expert_norm(module: Any, outputs: Tensor, ids: Tensor) -> Tensor:
    return get_attribute(module, "_apply_post_expert_norm")(outputs, ids)


def get_experts_implementation(module: Any) -> str | None:
    """Returns None for a module that another quantizer created without a config."""
    config = getattr(module, "config", None)
    return None if config is None else get_attribute(config, "_experts_implementation")


def set_experts_implementation(module: Any, name: str) -> None:
    replace_attribute(module.config, "_experts_implementation", name)


def get_eager_forward(module: Any) -> Callable[..., Tensor]:
    """Returns the unbound `forward` without the dispatch to an experts implementation."""
    return get_attribute(type(module).forward, "__wrapped__")


# Decoder layers


def build_eager_model(model_class: Any, config: Any) -> Any:
    implementations = dict.fromkeys(("attn_implementation", "experts_implementation"), "eager")
    return get_attribute(model_class, "_from_config")(
        config, dtype=torch.float32, **implementations
    )


def get_delta_arguments(layer_arguments: dict[str, Any]) -> dict[str, Any]:
    """Returns what a decoder layer passes on to its gated delta module."""
    omitted = "position_embeddings", "position_ids"
    return {
        "cache_params" if name == "past_key_values" else name: value  # As in transformers 5.17.
        for name, value in layer_arguments.items()
        if name not in omitted
    }


def is_recording_submodules() -> bool:
    """Whether the running model returns outputs from inside its layers, such as router logits."""
    outputs = get_attribute(output_capturing, "_active_collector").get() or ()
    return not all("hidden_states" in name for name in outputs)


def has_user_hooks(module: torch.nn.Module) -> bool:
    """transformers never removes the hooks that record outputs, so those do not count."""
    return bool(module._forward_pre_hooks) or any(
        getattr(hook, "__module__", None) != output_capturing.__name__
        for hook in module._forward_hooks.values()
    )


def count_interceptors(modules: Sequence[torch.nn.Module]) -> list[int]:
    """Counts each module's hooks, and a `forward` that is set on the instance."""
    return [
        len(members["_forward_hooks"]) + len(members["_forward_pre_hooks"]) + ("forward" in members)
        for members in map(vars, modules)
    ]


def has_global_hooks() -> bool:
    registry = torch.nn.modules.module
    return bool(registry._global_forward_hooks or registry._global_forward_pre_hooks)


# Generation


@functools.cache
def get_generation_defaults() -> dict[str, Any]:
    """Returns every field of `GenerationConfig`, with the value that applies if it is unset."""
    config = transformers.GenerationConfig()
    return vars(config) | get_attribute(config, "_get_default_generation_params")()


@contextlib.contextmanager
def enable_masked_gqa() -> Iterator[None]:
    """Given a mask, transformers would copy the KV cache once for each head that shares it."""
    with _replacement_lock:
        original = replace_attribute(sdpa_attention, "use_gqa_in_sdpa", lambda *_: True)
        try:
            yield
        finally:
            replace_attribute(sdpa_attention, "use_gqa_in_sdpa", original)


def can_compile_fullgraph(model: Any) -> bool:
    return bool(get_attribute(model, "_can_compile_fullgraph"))


def supports_standard_cache(model: Any) -> bool:
    return bool(get_attribute(model, "_supports_default_dynamic_cache")())


def get_cache_keyword(model: Any) -> str:
    """transformers has renamed it, and a model ignores keywords that it does not know."""
    parameters = inspect.signature(model.forward).parameters
    return "cache" if "cache" in parameters else "past_key_values"


def compile_chat_template(text: str) -> None:
    """Uses transformers' Jinja environment, which has additional tags."""
    get_attribute(chat_template_utils, "_compile_jinja_template")(text)


# Saving and adapters


def wrap_save_pretrained(
    cls: Any, should_wrap: Callable[[Any], bool], save: Callable[..., None]
) -> None:
    """For a model that `should_wrap` selects, calls `save(original, model, directory, options)`."""
    original = get_attribute(cls, "save_pretrained")

    @functools.wraps(original)
    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> None:
        if not should_wrap(self):
            return original(self, *args, **kwargs)
        options = dict(inspect.signature(original).bind(self, *args, **kwargs).arguments)
        options |= options.pop("kwargs", {})
        return save(original, options.pop("self"), options.pop("save_directory"), options)

    cls.save_pretrained = save_pretrained


def disable_weight_conversions(model: Any) -> None:
    """Makes `save_pretrained` use the model's own tensor names."""
    model._weight_conversions = []  # Only a model from `from_pretrained` has the attribute.


def build_skeleton(model_class: Any, config: Any) -> Any:
    with torch.device("meta"):
        return get_attribute(model_class, "_from_config")(config)


def get_adapter_flag(model: Any) -> bool:
    """While it is set, `save_pretrained` writes only the adapter."""
    return bool(get_attribute(model, "_hf_peft_config_loaded"))


def set_adapter_flag(model: Any, value: bool) -> None:
    replace_attribute(model, "_hf_peft_config_loaded", value)


def add_load_adapter_check(model: Any, check: Callable[[Any, Collection[str]], None]) -> None:
    """Makes `model.load_adapter`, which runs no hooks, call `check(model, unexpected_keys)`."""
    replace_attribute(model, "load_adapter", _CheckedLoadAdapter(model, check))


class _CheckedLoadAdapter:
    def __init__(self, model: Any, check: Callable[[Any, Collection[str]], None]) -> None:
        self._model: Any = weakref.ref(model)  # A reference cycle would delay freeing the model.
        self._check = check

    def __call__(self, *args: Any, **options: Any) -> Any:
        model = self._model()
        info = type(model).load_adapter(model, *args, **options)
        self._check(model, info.unexpected_keys)
        return info

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._model(), self._check)


# Loading


class Quantizer(HfQuantizer):
    """Forwards the private hooks of `HfQuantizer` to `prepare_model` and `finalize_model`."""

    prepare_model: Callable[[Any, Sequence[str]], None]
    finalize_model: Callable[[Any], None]

    def __init__(self, *args: Any, **options: Any) -> None:
        for stage in ("before", "after"):
            get_attribute(HfQuantizer, f"_process_model_{stage}_weight_loading")
        super().__init__(*args, **options)

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        self.prepare_model(model, options["checkpoint_files"] or [])

    def _process_model_after_weight_loading(self, model: Any, **options: Any) -> None:
        self.finalize_model(model)


def add_config_merge_check(config_class: type, check: Callable[[Any, Any], None]) -> None:
    """Calls `check(saved, requested)` if a quantized checkpoint is loaded with a `config_class`."""
    original = get_attribute(AutoHfQuantizer, "merge_quantization_configs")

    @functools.wraps(original)
    def merge_configs(quantization_config: Any, quantization_config_from_args: Any) -> Any:
        if isinstance(quantization_config_from_args, config_class):
            check(quantization_config, quantization_config_from_args)
        return original(quantization_config, quantization_config_from_args)

    replace_attribute(AutoHfQuantizer, "merge_quantization_configs", staticmethod(merge_configs))


def add_missing_keys_check(model: Any, check: Callable[[Collection[str]], None]) -> None:
    """Makes the running `from_pretrained` call `check` once, with the missing parameters."""
    method_name = "_adjust_missing_and_unexpected_keys"

    def adjust_keys(info: Any) -> None:
        delattr(model, method_name)
        original(info)
        check(info.missing_keys)

    original = replace_attribute(model, method_name, adjust_keys)


def copy_device_hook(source: Any, target: Any) -> None:
    """Copies any accelerate hook, which moves a module's inputs to its device."""
    if hook := getattr(source, "_hf_hook", None):
        from accelerate.hooks import add_hook_to_module  # type: ignore[import-untyped]

        add_hook_to_module(target, hook)


def untie_weight(model: Any, name: str) -> None:
    """Makes saving and loading treat the parameter `name` as independent of the embedding."""
    if get_attribute(model, "all_tied_weights_keys").pop(name, None):
        for config in (model.config, model.config.get_text_config()):
            config.tie_word_embeddings = False


def mark_quantized(config: Any) -> None:
    """As `from_pretrained` does. Jamba reads the flag."""
    config._is_quantized = True


def load_generation_config(model: Any, directory: Path, trust_remote_code: bool) -> None:
    """Does what `from_pretrained` does with generation_config.json and any custom `generate`."""
    get_attribute(model, "adjust_generation_fn")(
        generation_config=None,
        from_auto_class=False,
        from_pipeline=None,
        pretrained_model_name_or_path=str(directory),
        local_files_only=True,
        force_download=False,
        subfolder="",
        trust_remote_code=trust_remote_code,
        **dict.fromkeys(("cache_dir", "proxies", "token", "revision")),
    )


def get_ignored_tensor_patterns(model: Any) -> set[str]:
    """Regular expressions for the checkpoint tensors that the model's classes declare unused."""
    patterns = {r"rotary_emb\.inv_freq", r"(^|\.)position_ids$"}  # Buffers that are now computed.
    for module in model.modules():
        if isinstance(module, transformers.PreTrainedModel):
            patterns.update(get_attribute(module, "_keys_to_ignore_on_load_unexpected") or ())
    return patterns


def add_ignored_tensor_patterns(model: Any, patterns: set[str]) -> None:
    name = "_keys_to_ignore_on_load_unexpected"
    setattr(model, name, {*(get_attribute(model, name) or ()), *patterns})


class TensorRenamer:
    """Maps a checkpoint's tensor names to a model's, as `from_pretrained` does."""

    def __init__(self, model: Any) -> None:
        self.parameters: dict[str, Any] = model.state_dict()
        self._prefix = model.base_model_prefix
        mapping = get_model_conversion_mapping(model)
        self._renamings = [entry for entry in mapping if isinstance(entry, WeightRenaming)]
        self._converters = [entry for entry in mapping if isinstance(entry, WeightConverter)]

    def rename(self, name: str, *, convert: bool = False) -> tuple[str, str | None]:
        """Returns the model's name and, with `convert`, any pattern that merges or reshapes it."""
        converters = self._converters if convert else []
        result = rename_source_key(name, self._renamings, converters, self._prefix, self.parameters)
        is_final = name in self.parameters and result[0] not in self.parameters
        return (name, None) if is_final else result

    def find_expert_transform(self) -> str | None:
        """Returns the name of any operation on expert weights besides stacking them."""
        for converter in self._converters:
            if any(n.endswith("_proj") and "experts" in n for n in converter.target_patterns):
                for operation in converter.operations:
                    if not isinstance(operation, MergeModulelist | Concatenate):
                        return type(operation).__name__
        return None


def reads_weight_directly(parent_class: type, name: str) -> bool:
    """Whether the class uses `weight` of its linear layer `name`, which then cannot be packed."""
    return any(_WEIGHT_READS.search(f"{cls.__name__}.{name}") for cls in parent_class.__mro__)
