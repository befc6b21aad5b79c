"""Applies an mlx-lm adapter: LoRA, DoRA or a full fine-tune."""

from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_lm import utils

from mlx_moe.lm.modules.switch import find_switches
from mlx_moe.lm.modules.weights import get_own_arrays
from moe_core.checkpoint.errors import CheckpointError
from moe_core.checkpoint.index import index_files
from moe_core.checkpoint.text_files import normalize_text_files
from moe_core.integration.placement import PlacementError

_ADAPTER_PARAMETERS = ("lora_a", "lora_b", "m")


def load_adapter(model: nn.Module, directory: Path, *, has_external_experts: bool) -> None:
    """External experts are read from the checkpoint, so the adapter must not replace them."""
    if not directory.is_dir():
        raise FileNotFoundError(f"[load] The adapter directory {directory} does not exist.")
    tensors = index_files([weights_path := directory / "adapters.safetensors"])
    stored_arrays = _get_expert_arrays(model)
    with normalize_text_files(directory) as normalized_directory:
        try:
            utils.load_adapters(model, str(normalized_directory)).eval()
        except (AttributeError, KeyError, TypeError) as error:
            raise CheckpointError(
                directory / "adapter_config.json", f"has a missing or invalid setting: {error!r}"
            ) from error
    # mlx-lm would keep the random initial value of a parameter that the file lacks.
    adapted_layers = {name.rpartition(".")[0] for name in tensors}
    for name in dict(tree_flatten(model.parameters())):
        layer, _, parameter = name.rpartition(".")
        if parameter in _ADAPTER_PARAMETERS and layer in adapted_layers and name not in tensors:
            raise CheckpointError(weights_path, f"lacks {name}")
    if has_external_experts and stored_arrays.keys() - _get_expert_arrays(model).keys():
        raise PlacementError("the adapter replaces weights of the checkpoint's experts")


def _get_expert_arrays(model: nn.Module) -> dict[int, mx.array]:
    modules = [module for switch in find_switches(model).values() for module in switch.modules()]
    return {id(array): array for array in get_own_arrays(modules)}
