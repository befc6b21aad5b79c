"""Quantized layers in the formats that MLX's own ops lack."""

from collections.abc import Mapping
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.switch_layers import QuantizedSwitchLinear, SwitchLinear

from mlx_moe.lm.modules.linear import FusedEmbedding, FusedQuantizedLinear, find_rows
from mlx_moe.lm.modules.switch import PackedSwitchLinear
from mlx_moe.weights import decode_arrays
from moe_core.formats import QUANTIZED_FORMATS, Format, check_group_alignment, find_format
from moe_core.integration.replacement import set_class


class PackedEmbedding(FusedEmbedding, nn.QuantizedEmbedding):
    """Decodes only the rows that it looks up."""

    dtype: mx.Dtype

    def __call__(self, ids: mx.array) -> mx.array:
        if (output := find_rows(self, ids, self.dtype)) is not None:
            return output
        format = find_format("Embedding", self.group_size, self.bits, self.mode)
        rows = {name: self[name][ids.flatten()] for name in ("weight", *format.scale_arrays)}
        return decode_arrays(format, **rows).astype(self.dtype).reshape(*ids.shape, -1)


PACKED_CLASSES: dict[type, type] = {
    **dict.fromkeys((nn.Embedding, nn.QuantizedEmbedding), PackedEmbedding),
    **dict.fromkeys((nn.Linear, nn.QuantizedLinear), FusedQuantizedLinear),
    **dict.fromkeys((SwitchLinear, QuantizedSwitchLinear), PackedSwitchLinear),
}
_MLX_MODES = [format.mode for format in QUANTIZED_FORMATS if format.is_mlx_native]


def get_declared_formats(settings: Mapping[str, Any]) -> dict[str, Format]:
    """Returns the layers of config.json's `quantization` whose mode mlx-lm would reject."""
    return {
        path: find_format("load", layer.get("group_size"), layer.get("bits"), layer["mode"])
        for path, layer in settings.items()
        if isinstance(layer, dict) and layer.get("mode", "affine") not in _MLX_MODES
    }


def find_model_dtype(weights: Mapping[str, mx.array]) -> mx.Dtype:
    """Returns the dtype of the largest unquantized weight."""
    floats = (
        a
        for n, a in weights.items()
        if n.endswith("weight") and mx.issubdtype(a.dtype, mx.floating)
    )
    return max(floats, key=lambda array: array.size).dtype


def set_layer_format(
    layer: nn.Module, format: Format, shape: tuple[int, ...], dtype: mx.Dtype
) -> None:
    """Makes `layer` a quantized one with weights of `shape`, which are zeros until assigned.

    `dtype` is that of an embedding's output.
    """
    check_group_alignment("load", format, shape[-1])
    set_class(layer, PACKED_CLASSES[type(layer)])
    vars(layer).update(format.keywords)
    if isinstance(layer, PackedEmbedding):
        vars(layer).update(dtype=dtype, num_embeddings=shape[0], dims=shape[1])
    layer.biases = layer.global_scale = None
    layer.weight = mx.zeros((*shape[:-1], shape[-1] * format.bits // 32), mx.uint32)
    for name, spec in format.scale_arrays.items():
        setattr(layer, name, mx.zeros(spec.compute_shape(shape), getattr(mx, spec.dtypes[0])))
    layer.freeze()


def set_layer_formats(model: nn.Module, formats: Mapping[str, Format], dtype: mx.Dtype) -> None:
    layers = dict(model.named_modules())
    for path, format in formats.items():
        if type(layers.get(path)) not in PACKED_CLASSES:
            raise ValueError(f"[load] {path} is declared as {format}, but is not a linear layer.")
        set_layer_format(layers[path], format, layers[path].weight.shape, dtype)
