"""PEFT adapters. One for the experts finds no parameter in ours, and PEFT would go on without."""

import weakref
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import transformers
from torch import Tensor, nn
from transformers.utils import ADAPTER_CONFIG_NAME, ADAPTER_SAFE_WEIGHTS_NAME, is_peft_available

from cuda_moe.hf import experts
from cuda_moe.hf.accounting import reject_unconsumed
from moe_core.folders import CheckpointError


def lies_in(folder: Path) -> bool:
    """Whether `from_pretrained` would apply one from beside the weights. It would read a pickle."""
    if not (is_peft_available() and (folder / ADAPTER_CONFIG_NAME).exists()):
        return False
    if not any(folder.glob("adapter*.safetensors")):  # mlx-lm's has the same config name.
        raise CheckpointError(
            folder, f"has {ADAPTER_CONFIG_NAME} but no {ADAPTER_SAFE_WEIGHTS_NAME}"
        )
    return (folder / ADAPTER_SAFE_WEIGHTS_NAME).exists()


def guard(model: Any) -> None:
    """Makes loading fail where it would skip tensors that were meant for the experts."""
    for module in experts.experts_modules(model).values():
        module.register_load_state_dict_pre_hook(_check_state)
    model.load_adapter = _LoadAdapter(model)


def has_adapter(model: nn.Module) -> bool:
    """Whether transformers' `load_adapter` or `add_adapter` gave it one."""
    return bool(getattr(model, "_hf_peft_config_loaded", False) and model.peft_config)


def remove_adapter_tensors(model: Any, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns the base model's state dict. Raises if reloading the adapter would change results."""
    if not getattr(model, "_hf_peft_config_loaded", False) and not hasattr(model, "peft_config"):
        return dict(state)
    from peft.tuners.tuners_utils import BaseTunerLayer

    configs = getattr(model, "peft_config", {})
    for path, module in model.named_modules():
        if isinstance(module, BaseTunerLayer):
            if not model._hf_peft_config_loaded:  # A PeftModel owns the adapter.
                return dict(state)
            if module.merged or module.disable_adapters:
                raise ValueError(
                    f"[save_pretrained] The adapter of {path} is merged or disabled, and loading "
                    "would apply it again. Unmerge, enable or delete it first."
                )
    # 5.17 writes `modules_to_save`, but skips them when it loads the adapter.
    loads_modules = tuple(map(int, transformers.__version__.split(".")[:2])) >= (5, 27)
    for name, config in configs.items():
        if getattr(config, "modules_to_save", None) and not loads_modules:
            raise ValueError(
                f"[save_pretrained] Adapter {name!r} has modules_to_save, which needs transformers "
                "5.27 or newer to load again."
            )
        method = str(getattr(config, "init_lora_weights", "")).lower()
        if method.startswith(("pissa", "olora", "corda", "loftq")):
            raise ValueError(
                f"[save_pretrained] Adapter {name!r} has init_lora_weights={method!r}, which "
                "changed the base weights and would change them again when loaded."
            )
    wrappers = ("base_layer", "original_module")
    return {
        ".".join(part for part in name.split(".") if part not in wrappers): tensor
        for name, tensor in state.items()
        if configs.keys().isdisjoint(name.split(".")[-2:])
    }


def _check_state(module: nn.Module, state: Iterable[str], prefix: str, *_: Any) -> None:
    held = module.state_dict(prefix=prefix)
    _refuse(name for name in state if name.startswith(prefix) and name not in held)


class _LoadAdapter:
    """transformers' method, which runs no hooks."""

    def __init__(self, model: nn.Module) -> None:
        self._model: Any = weakref.ref(model)  # So that dropping the model frees its memory.

    def __call__(self, *args: Any, **options: Any) -> Any:
        model = self._model()
        info = type(model).load_adapter(model, *args, **options)
        # By their last part, since an adapter may have the checkpoint's names for the others.
        parts = {path.rpartition(".")[2] for path in experts.experts_modules(model)}
        _refuse(name for name in info.unexpected_keys if parts.intersection(name.split(".")))
        reject_unconsumed(model, info.unexpected_keys)
        return info

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._model(),)


def _refuse(names: Iterable[str]) -> None:
    if name := min(names, default=None):
        raise ValueError(
            f"[{experts.NAME}] Cannot load {name}, since the experts are quantized, streamed or "
            "divided between ranks. Merge it into the stock model, save that, and load the result."
        )
