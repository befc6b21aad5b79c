"""Tile sizes, number types and the configs and arguments that several kernels share."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cuda_moe.backends.cuda.codegen import Config, Dtype, ceil_div, name_members
from cuda_moe.descriptors import (
    ExpertsDescriptor,
    MlpLayout,
    WeightDescriptor,
    WeightLayout,
)
from moe_core import Activation
from moe_core.arrays import get_dtype_name

MMA_ROWS, MMA_COLUMNS = 16, 8
CHUNK_SIZE = 32
BLOCK_K = 4 * CHUNK_SIZE
ELEMENTS_PER_THREAD = 8
SPLIT_TERMS = {torch.bfloat16: 1, torch.float16: 2, torch.float32: 3}
"""The number of bf16 terms whose sum has the precision of each dtype."""

_WEIGHT_FIELDS = "weight", "scales", "offsets", "global_scale", "bias"
_STRIDE_MEMBERS = "kWeightStrides kScaleStrides kOffsetStrides kGlobalScaleStrides kBiasStrides"


def get_intermediate_dtype(dtype: torch.dtype) -> torch.dtype:
    """fp16 lacks the range for intermediates, and bf16 the precision that fp16 outputs need."""
    return dtype if dtype is torch.bfloat16 else torch.float32


def get_slice_group_size(layout: WeightLayout) -> int:
    """A K slice holds 8 such groups of 16 rows in registers, so wide codes get short groups."""
    format = layout.format
    if not format.is_quantized:
        return 16
    leaves_half_idle = layout.columns < 2048 and 0 < layout.columns % 512 <= 256
    return min(format.group_size, 32 if format.bits > 4 or leaves_half_idle else 64)


def count_k_slices(layout: WeightLayout) -> int:
    return ceil_div(layout.columns, MMA_COLUMNS * get_slice_group_size(layout))


def create_weight_config(layout: WeightLayout) -> Config:
    """A format without a decoder of its name is a compile error."""
    format, decoder = layout.format, layout.format.decoder_name
    weight, scales, offsets, global_scale, bias = (array and array[0] for array in layout.arrays)
    if not format.is_quantized:
        decoder += f"<{get_dtype_name(weight)}>"
    elif not format.scale_code:  # Scales and offsets may have any float dtype.
        dtypes = f"{get_dtype_name(scales)}, {get_dtype_name(offsets)}"
        decoder += f"<{format.bits}, {format.group_size}, {dtypes}>"
    byte_strides = ([s * a[0].itemsize for s in a[1][:2]] if a else [] for a in layout.arrays)
    strides = (f"Strides{{{', '.join(map(str, values))}}}" for values in byte_strides)
    return Config(
        Decoder=decoder,
        GlobalScale=global_scale,
        Bias=bias,
        kRows=layout.rows,
        kColumns=layout.columns,
        kSliceGroupSize=get_slice_group_size(layout),
        **name_members(_STRIDE_MEMBERS, *strides),
    )


def create_activation_config(activation: Activation | None) -> Config:
    name = activation.kind if activation else "identity"
    activation = activation or Activation()
    return Config(
        kKind=f"ActivationKind::{name}",
        kLimit=min(activation.limit or 0.0, torch.finfo(torch.float32).max),
        kAlpha=activation.alpha,
        kUpOffset=activation.up_offset,
    )


def create_mlp_config(mlp: MlpLayout) -> Config:
    return Config(
        Gate=create_weight_config(mlp.gate or mlp.up),
        Up=create_weight_config(mlp.up),
        Activation=create_activation_config(mlp.activation),
        kGated=mlp.gate is not None,
    )


def get_weight_arguments(weights: WeightDescriptor | None) -> dict[str, Any]:
    if weights is None:
        return dict.fromkeys(_WEIGHT_FIELDS)
    return dict(zip(_WEIGHT_FIELDS, weights.arrays, strict=True))


def get_mlp_arguments(weights: ExpertsDescriptor | WeightDescriptor | None) -> dict[str, Any]:
    """Returns the arguments for `weights.mlp`. Without a gate, both fields refer to up."""
    if isinstance(weights, ExpertsDescriptor):
        gate = get_weight_arguments(weights.gate or weights.up)
        return {"gate": gate, "up": get_weight_arguments(weights.up)}
    return dict.fromkeys(("gate", "up"), get_weight_arguments(weights))


class Routing(NamedTuple):
    """A device struct that maps pairs to slots: its C++ type, and its fields."""

    type: Config | str
    arguments: dict[str, Any]
    id_count: int
    follows_fetch: bool = False


def create_routing(
    ids: Tensor | None = None,
    slot_map: Tensor | None = None,
    slot_count: int = 1,
    first_expert: int = 0,
    expert_step: int = 0,
    follows_fetch: bool = False,
) -> Routing:
    """Without ids, pair p uses expert `first_expert + p * expert_step`."""
    id_count = slot_count if slot_map is None else len(slot_map)
    arguments = {"ids": ids, "slot_map": slot_map, "id_count": id_count, "slot_count": slot_count}
    arguments |= {"first_expert": first_expert, "expert_step": expert_step}
    routing_type = _format_routing_type(get_dtype(ids), get_dtype(slot_map))
    return Routing(routing_type, arguments, id_count, follows_fetch)


@cache
def _format_routing_type(*dtypes: Dtype) -> str:
    return f"::Routing<{', '.join(map(get_dtype_name, dtypes))}>"


def get_dtype(tensor: Tensor | None) -> Dtype:
    return None if tensor is None else tensor.dtype


def split_tokens(
    tensors: Sequence[Any], token_shape: torch.Size, max_tokens: int, multiple: int = 1
) -> list[tuple[int, Any]]:
    """Returns each chunk's first token, and its slice of each tensor `[*token_shape, ...]`.

    Chunk sizes are balanced multiples of `multiple`, and at most `max(max_tokens, multiple)`.
    """
    token_count, max_tokens = token_shape.numel(), max(1, max_tokens // multiple) * multiple
    if token_count <= max_tokens:
        return [(0, tensors)]
    size = ceil_div(token_count, ceil_div(token_count, max_tokens) * multiple) * multiple
    flat = [t if t is None else t.flatten(0, len(token_shape) - 1) for t in tensors]
    return [
        (first, [t if t is None else t[first : first + size] for t in flat])
        for first in range(0, token_count, size)
    ]
