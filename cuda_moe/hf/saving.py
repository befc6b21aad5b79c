"""Makes `save_pretrained` atomic for patched models, and rejects one that would not load again.

The method is wrapped on the class, which covers submodels, copies and unpickled models. Models that
do not use `cuda_moe` call the original method directly.
"""

import copy
import inspect
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import is_peft_available

from cuda_moe.hf import adapters, compat
from cuda_moe.hf.modules import experts
from cuda_moe.hf.modules.packed import PackedLinear, PackedProjection
from moe_core.checkpoint.saved_format import FORMAT_VERSION, QUANT_METHOD
from moe_core.checkpoint.saving import replace_directory_atomically
from moe_core.dialects.mlx import select_declared_settings

SaveMethod = Callable[..., None]


def install_atomic_saving() -> None:
    compat.wrap_save_pretrained(PreTrainedModel, _uses_cuda_moe, _save_model)
    if is_peft_available():
        from peft import PeftModel

        compat.wrap_save_pretrained(PeftModel, _uses_cuda_moe, _save_adapter)


def _uses_cuda_moe(model: nn.Module) -> bool:
    return any(isinstance(module, PackedProjection) for module in model.modules()) or any(
        experts.is_external(module) or compat.get_experts_implementation(module) == QUANT_METHOD
        for module in experts.find_expert_modules(model).values()
    )


def _save_adapter(
    save: SaveMethod, model: Any, directory: str | Path, options: dict[str, Any]
) -> None:
    if not options.get("is_main_process", True):
        return save(model, directory, **options)
    with replace_directory_atomically(directory) as staging:
        if (card := Path(directory, "README.md")).exists():  # PEFT extends the existing card.
            shutil.copyfile(card, staging / card.name)
        save(model, str(staging), **options)
    return None


def _save_model(
    save: SaveMethod, model: Any, directory: str | Path, options: dict[str, Any]
) -> None:
    if any(map(experts.is_external, experts.find_expert_modules(model).values())):
        raise ValueError(
            "[save_pretrained] The model does not hold its experts, which are streamed or "
            "sharded across ranks."
        )
    defaults = {"variant": None, "distributed_checkpoint": False, "save_peft_format": True}
    for name, default in defaults.items():
        if options.get(name, default) != default:
            raise ValueError(
                f"[save_pretrained] {name}={options[name]!r} is unsupported, since cuda_moe.load "
                "could not read the result."
            )
    hub_options = {}
    if should_push := options.pop("push_to_hub", False):
        names = options.keys() & inspect.signature(model.push_to_hub).parameters.keys()
        hub_options = {"repo_id": Path(directory).resolve().name} | {n: options[n] for n in names}
        names = options.keys() & {"repo_id", "private", "commit_message", "create_pr"}
        hub_options |= {name: options.pop(name) for name in names}

    base = _create_base_view(model)
    state = options.pop("state_dict", None)
    state = dict(model.state_dict() if state is None else state)
    base_state = adapters.remove_adapter_tensors(model, state)
    if base.hf_quantizer is None:  # Another library's quantizer has its own tensor names.
        _check_state_matches_config(base, base_state)
    if not model.should_save_on_this_rank(options.get("is_main_process", True)):
        return save(base, directory, state_dict=base_state, **options)  # It joins any collectives.
    with replace_directory_atomically(directory) as staging:
        save(base, str(staging), state_dict=base_state, **options)
        if adapters.has_adapter(model):
            compat.set_adapter_flag(base, True)
            save(base, str(staging), state_dict=state, **options)
    if should_push:
        model.push_to_hub(**hub_options)
    return None


def _create_base_view(model: Any) -> Any:
    """A shallow copy for which transformers writes the base weights, even if it has an adapter."""
    base = copy.copy(model)
    base.config = config = copy.deepcopy(model.config)
    compat.set_adapter_flag(base, False)
    base.hf_quantizer = getattr(model, "hf_quantizer", None)
    if formats := [
        module.format for module in model.modules() if isinstance(module, PackedProjection)
    ]:
        base.hf_quantizer = None  # With one, transformers discards the `state_dict` argument.
        compat.disable_weight_conversions(base)
        if getattr(config, "quantization_config", None) is None:  # A submodel's own config.
            keywords = select_declared_settings(formats)
            version = {"quant_method": QUANT_METHOD, "format_version": FORMAT_VERSION}
            config.quantization_config = version | keywords
            config.experts_implementation = QUANT_METHOD
    return base


def _check_state_matches_config(model: Any, state: dict[str, Tensor]) -> None:
    """Loaders build the model from its config, and so would lose any other change of structure."""
    try:
        skeleton = compat.build_skeleton(type(model), copy.deepcopy(model.config))
    except TypeError:
        return  # The class takes further arguments, which only its caller knows.
    expected = {name: tuple(tensor.shape) for name, tensor in skeleton.state_dict().items()}
    actual = {name: tuple(tensor.shape) for name, tensor in state.items()}
    for path, module in model.named_modules():
        if isinstance(module, PackedProjection):  # Compared as one unquantized matrix.
            projection = module.to_projection()
            shape = (*projection.weight.shape[:-1], projection.input_dims)
            arrays = {f"{path}.{name}": array for name, array in projection.arrays.items()}
            if all(actual.get(name) == tuple(array.shape) for name, array in arrays.items()):
                for name in arrays:
                    del actual[name]
                actual[f"{path}.weight"] = shape
            if isinstance(module, PackedLinear):
                expected.pop(f"{path}.bias", None)
    for path, module in experts.find_expert_modules(skeleton).items():
        if f"{path}.down_proj.weight" in actual:
            for name in experts.get_parameter_names(module):
                del expected[f"{path}.{name}"]
            for name in experts.get_packed_names(module):
                expected[f"{path}.{name}.weight"] = experts.get_weight_shape(module, name)
    for name in skeleton.all_tied_weights_keys.keys() - actual.keys():
        expected.pop(name, None)
    for name in sorted(expected.keys() | actual.keys()):
        if actual.get(name) != expected.get(name):
            raise ValueError(
                f"[save_pretrained] The model would not load again: {name} is "
                f"{actual.get(name, 'missing')} in its state dict, but "
                f"{expected.get(name, 'missing')} in a {type(model).__name__} built from its "
                "config. Update the config, or remove any wrappers. If PEFT wrapped the model, "
                "save the PeftModel or the result of its merge_and_unload()."
            )
