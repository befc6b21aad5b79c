"""Converts a checkpoint's quantized linear layers, and assigns each to its module."""

from typing import Any

import torch
from torch import Tensor, nn

from cuda_moe.hf import compat
from cuda_moe.hf.loading.memory_map import map_tensors
from cuda_moe.hf.modules import experts
from cuda_moe.interop import from_numpy, to_numpy
from cuda_moe.ops import dequantize
from cuda_moe.weights import Projection
from moe_core.dialects.mlx import Mlx
from moe_core.integration.source import Checkpoint

Tensors = dict[str, Tensor]
ModuleWeights = dict[str, dict[str, Projection]]
"""Keyed by module path, and then by projection name, which is "weight" for a linear layer."""

_DEQUANTIZE_CHUNK_ROWS = 4096  # A whole embedding would be large in float32.


def pop_saved_weights(model: nn.Module, tensors: Tensors) -> ModuleWeights:
    """Removes the layers that `save_pretrained` wrote packed, under the model's own names."""
    dialect, expert_modules = Mlx({}), experts.find_expert_modules(model)
    layers, decoded = dialect.group_layers(tensors), _find_decoded_layers(tensors)
    weights: ModuleWeights = {}
    for path, module in model.named_modules():
        if isinstance(module, nn.Linear) and (
            path in decoded or dialect.is_quantized(layers.get(path, ()))
        ):
            expected = {"weight": (path, tuple(module.weight.shape))}
        elif path in expert_modules and f"{path}.down_proj" not in tensors:
            names = experts.get_packed_names(module)
            expected = {n: (f"{path}.{n}", experts.get_weight_shape(module, n)) for n in names}
        else:
            continue
        weights[path] = {}
        for name, (layer, shape) in expected.items():
            if layer not in layers:
                raise ValueError(
                    f"[load] The checkpoint has no weights for {layer}. Was it saved from a class "
                    f"other than {type(model).__name__}?"
                )
            arrays = {suffix: to_numpy(tensors.pop(n)) for suffix, n in layers[layer].items()}
            converted = dialect.convert(arrays, shape[-1], layer=layer)
            weights[path][name] = _to_torch(layer, converted, shape)
    return weights


def convert_dense_layers(
    model: Any, checkpoint: Checkpoint, device: torch.device
) -> tuple[ModuleWeights, Tensors]:
    """Returns the layers that stay packed, and all other tensors, dequantized, for transformers.

    `checkpoint` must not have the routed experts.
    """
    renamer, tensors = compat.TensorRenamer(model), map_tensors(checkpoint.tensors)
    layers, shapes, packed_paths = {}, {}, {}
    decoded = _find_decoded_layers(tensors) if isinstance(checkpoint.dialect, Mlx) else ()
    for layer, names in checkpoint.dialect.group_layers(tensors).items():
        if not (layer in decoded or checkpoint.dialect.is_quantized(names)):
            continue
        target, converter_pattern = renamer.rename(f"{layer}.weight", convert=True)
        path, is_known = target.rpartition(".")[0], target in renamer.parameters
        if is_known and converter_pattern is None:
            shapes[layer] = tuple(renamer.parameters[target].shape)
            if can_stay_packed(model, path):
                packed_paths[layer] = path
        if layer not in packed_paths or f"{path}.bias" not in renamer.parameters:
            names.pop("bias", None)
        elif "bias" not in names:
            raise ValueError(f"[load] The checkpoint has no weights for {layer}.bias.")
        # Unknown layers remain and are rejected later, except that mlx-lm defines extra ones.
        if is_known or isinstance(checkpoint.dialect, Mlx):
            layers[layer] = names

    weights: ModuleWeights = {}
    input_dims = {layer: shape[-1] for layer, shape in shapes.items()}
    for layer, converted in checkpoint.convert_layers(layers, input_dims):
        projection = _to_torch(layer, converted, shapes.get(layer))
        for name in layers[layer].values():
            del tensors[name]
        if layer in packed_paths:
            weights[packed_paths[layer]] = {"weight": projection.to(device)}
        else:
            tensors[f"{layer}.weight"] = _dequantize_to_host(projection, device, model.config.dtype)
    return weights, tensors


def _find_decoded_layers(tensors: Tensors) -> set[str]:
    """Returns a 16-bit model's projections that a dialect decoded, which a cast would round."""
    weights = {n.removesuffix(".weight"): t for n, t in tensors.items() if n.endswith(".weight")}
    if not any(weight.dtype in (torch.bfloat16, torch.float16) for weight in weights.values()):
        return set()
    return {
        layer
        for layer, weight in weights.items()
        if weight.dtype == torch.float32
        and weight.ndim == 2
        and layer.endswith(("_proj", "lm_head"))
    }


def can_stay_packed(model: Any, path: str) -> bool:
    """Whether the module is a linear layer whose weight only its own `forward` reads."""
    parent, _, name = path.rpartition(".")
    parent_class: type = type(model.get_submodule(parent))
    tied = model.all_tied_weights_keys
    return (
        type(model.get_submodule(path)) is nn.Linear
        and f"{path}.weight" not in {*tied, *tied.values()}
        and not compat.reads_weight_directly(parent_class, name)
    )


def replace_bias(projection: Projection, bias: Tensor | None) -> Projection:
    arrays: dict[str, Any] = projection.arrays | {"bias": bias}
    return Projection(**arrays, **projection.format.keywords)


def _dequantize_to_host(projection: Projection, device: torch.device, dtype: torch.dtype) -> Tensor:
    def dequantize_chunk(start: int) -> Tensor:
        rows = slice(start, start + _DEQUANTIZE_CHUNK_ROWS)
        chunk = Projection.from_weights(projection, lambda a: a[rows] if a.ndim else a)
        return dequantize(chunk.to(device)).to("cpu", dtype)

    starts = range(0, len(projection.weight), _DEQUANTIZE_CHUNK_ROWS)
    return torch.cat(list(map(dequantize_chunk, starts)))


def _to_torch(layer: str, projection: Any, expected: tuple[int, ...] | None) -> Projection:
    if expected not in (None, actual := projection.decoded_shape):
        raise ValueError(f"[load] {layer} has shape {actual} but the model's has shape {expected}.")
    return Projection.from_weights(projection, from_numpy)
