"""Converts other libraries' quantized checkpoints to MLX's layout without loss."""

from collections.abc import Callable

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_moe.lm.compat import Arrays, Config
from mlx_moe.lm.loading.layers import find_model_dtype
from mlx_moe.lm.modules.switch import find_switches, get_layer_names, get_layers
from mlx_moe.weights import Projection, dequantize, from_numpy
from moe_core.checkpoint import expert_tensors
from moe_core.dialects import get_quantization_method
from moe_core.formats import Format
from moe_core.integration.source import Checkpoint

_NATIVE_METHODS = ("unquantized", "mlx", "mxfp4", "bitnet")
_NATIVE_FP8_MODEL_TYPES = ("deepseek_v41", "deepseek_v41_text")
"""Their `sanitize` keeps FP8 and FP4 weights packed."""


def needs_conversion(config: Config) -> bool:
    """If so, even a lazy load reads the weights."""
    method = get_quantization_method(config)[0]
    if method == "fp8" and config.get("model_type") in _NATIVE_FP8_MODEL_TYPES:
        return False
    return method not in _NATIVE_METHODS


def read_array(checkpoint: Checkpoint, name: str) -> mx.array:
    """Returns lazy zeros if the checkpoint has only headers."""
    array = checkpoint.read_array(name)
    return from_numpy(array) if checkpoint.has_values else _create_zeros(array.shape, array.dtype)


def select_used_tensors(model: nn.Module, checkpoint: Checkpoint) -> Checkpoint:
    tensors = expert_tensors.filter_used_tensors(dict(model.named_modules()), checkpoint.tensors)
    used = checkpoint.replace_tensors(tensors)
    layers = (layer for switch in find_switches(model).values() for layer in switch.modules())
    return (
        used if any(m.get("bias") is not None for m in layers) else used.drop_zero_expert_biases()
    )


def convert_weights(
    model: nn.Module, checkpoint: Checkpoint, sanitize: Callable[[Arrays], Arrays]
) -> tuple[Arrays, dict[str, Format]]:
    """Returns the sanitized tensors, and the format of each quantized layer by module path.

    The routed experts are lazy zeros in their converted formats, for `open_experts` to replace.
    """
    dialect, formats = checkpoint.dialect, dict[str, Format]()
    names = [name for name in checkpoint.tensors if not dialect.is_unused(name)]
    has_experts = bool(find_switches(model))
    routed = expert_tensors.match_expert_tensors(checkpoint.tensors) if has_experts else {}
    experts, placeholders = (
        _describe_experts(model, checkpoint, formats) if has_experts else ({}, {})
    )
    names = [name for name in names if name not in routed]
    layers = dialect.group_quantized_layers(names)
    for layer_names in layers.values():
        layer_names.pop("bias", None)
    consumed = {name for layer_names in layers.values() for name in layer_names.values()}
    weights = {n: read_array(checkpoint, n) for n in names if n not in consumed}
    dtype = find_model_dtype(weights)

    # `sanitize` expects unquantized tensors, so it gets dense layers lazily decoded. The codes
    # replace a tensor that it returns unchanged. A reshaped one (latent attention) stays decoded.
    codes = {}
    if not checkpoint.has_values:
        for layer, (_, zeros) in checkpoint.describe_dense_layers().items():
            weights[f"{layer}.weight"] = mx.zeros(zeros.decoded_shape, dtype)
    for layer, converted in checkpoint.convert_layers(layers if checkpoint.has_values else {}, {}):
        projection = Projection.from_weights(converted, from_numpy)
        decoded = weights[f"{layer}.weight"] = dequantize(projection).astype(dtype)
        codes[id(decoded)] = projection
    placeholder_ids = set(map(id, placeholders.values()))
    result = {
        n: a for n, a in sanitize(weights | placeholders).items() if id(a) not in placeholder_ids
    }
    for path, module in model.named_modules():
        if type(module) in (nn.Linear, nn.Embedding) and (
            packed := codes.get(id(result.get(f"{path}.weight")))
        ):
            result |= {f"{path}.{name}": array for name, array in packed.arrays.items()}
            formats[path] = packed.format
    return result | experts, {p: format for p, format in formats.items() if format.is_quantized}


def _create_zeros(shape: tuple[int, ...], dtype: np.dtype) -> mx.array:
    return mx.zeros(shape, from_numpy(np.zeros(1, dtype)).dtype)


def _describe_experts(
    model: nn.Module, checkpoint: Checkpoint, formats: dict[str, Format]
) -> tuple[Arrays, Arrays]:
    """Returns zeros for the experts' parameters, and unquantized zeros under the stored names.

    `sanitize` needs the latter, since it may detect from them that it has work to do.
    """
    used = select_used_tensors(model, checkpoint)
    layers = used.describe_experts()
    parameters, placeholders = {}, {}
    for path, switch in find_switches(model).items():
        names = dict(zip(get_layers(switch), get_layer_names(switch), strict=True))
        index = expert_tensors.parse_layer_index(path)
        for matrix, projection in [] if index is None else layers.get(index, []):
            count, (rows, columns) = len(matrix.experts), projection.decoded_shape
            for role in matrix.roles:
                actual = count, rows // len(matrix.roles), columns
                if actual != (
                    expected := switch[names[role]].weight.shape if role in names else None
                ):
                    raise ValueError(
                        f"[load] {matrix.name} holds a {role} projection of shape {actual} but the "
                        f"model's has shape {expected}."
                    )
                formats[f"{path}.{names[role]}"] = projection.format
                for name, array in projection.arrays.items():
                    shape = (*actual[: 1 + min(array.ndim, 1)], *array.shape[1:])
                    parameters[f"{path}.{names[role]}.{name}"] = _create_zeros(shape, array.dtype)
            shape = (columns, rows) if matrix.is_transposed else (rows, columns)
            placeholders[matrix.name] = mx.zeros((count, *shape)), mx.zeros(shape)
    stored: Arrays = {}
    for name, match in expert_tensors.match_expert_tensors(used.tensors).items():
        if pair := placeholders.get(f"{match['block']}.{match['matrix']}"):
            layer = name[: match.end("matrix")]
            suffix = ".weight" if name.startswith(f"{layer}.") else ""
            if used.config["model_type"] == "qwen3_next" and not match["expert"]:
                # Its `sanitize` converts the other tensors only if it finds separate experts.
                separate = (f"{match['block']}.{e}.{match['matrix']}" for e in range(len(pair[0])))
                stored |= {f"{expert}.weight": pair[1] for expert in separate}
            else:
                stored[layer + suffix] = pair[bool(match["expert"])]
    return parameters, stored
