"""Weights as backends see them: a layout, which selects the compiled kernel, and tensors."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_core import Activation, Format


# Layouts are interned by the two functions below, so they compare and hash by identity.
@dataclass(frozen=True, eq=False)
class WeightLayout:
    format: Format
    rows: int
    columns: int
    arrays: tuple[tuple[torch.dtype, tuple[int, ...]] | None, ...]
    """The dtype and strides of each of `ARRAY_NAMES`, with a leading expert axis."""


@dataclass(frozen=True, eq=False)
class MlpLayout:
    """`activation(gate(x), up(x))`, or a plain matmul if `activation` is None."""

    gate: WeightLayout | None
    up: WeightLayout
    activation: Activation | None

    @property
    def layouts(self) -> list[WeightLayout]:
        return [layout for layout in (self.gate, self.up) if layout]


_intern_weight_layout = cache(WeightLayout)
_intern_mlp_layout = cache(MlpLayout)


@cache
def _intern_signature(*parts: Hashable) -> object:
    return object()


def ensure_aligned(tensor: Tensor) -> Tensor:
    """Copies `tensor` unless its rows are contiguous and, on a GPU, aligned for vector loads."""
    size = tensor.element_size()
    alignment = 1 if tensor.is_cpu else math.gcd(16, tensor.shape[-1] * size)
    *outer, last = tensor.stride()
    if last == 1 and math.gcd(tensor.data_ptr(), *(s * size for s in outer)) % alignment == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def ensure_contiguous(tensor: Any) -> Any:
    """Copies `tensor` unless it is None, or contiguous and aligned."""
    if tensor is None or (tensor.is_contiguous() and tensor.data_ptr() % 16 == 0):
        return tensor
    return ensure_aligned(tensor.contiguous())


class Descriptor:
    """Weights with equal `signature`s differ only in their `addresses` and values."""

    def __init__(self, tensors: list[Tensor], requires_grad: bool, *signature: Hashable) -> None:
        self.tensors, self.requires_grad = tensors, requires_grad
        self.addresses = [tensor.data_ptr() for tensor in tensors]
        self.signature = _intern_signature(tensors[0].device, requires_grad, *signature)


class WeightDescriptor(Descriptor):
    """One projection. `arrays` follow `ARRAY_NAMES`, with None for those that are absent."""

    def __init__(self, arrays: Sequence[Any], format: Format, requires_grad: bool) -> None:
        self.arrays, self.format_name = list(arrays), str(format)
        self.shape = get_logical_shape(arrays[0], format)
        stacked = [a if a is None or len(self.shape) == 3 else a[None] for a in arrays]
        self.expert_count = len(stacked[0])
        strides = tuple(None if a is None else (a.dtype, a.stride()) for a in stacked)
        self.layout = _intern_weight_layout(format, *self.shape[-2:], strides)
        self.mlp = _intern_mlp_layout(None, self.layout, None)
        tensors = [array for array in arrays if array is not None]
        super().__init__(tensors, requires_grad, self.layout, self.shape)


class ExpertsDescriptor(Descriptor):
    """One layer of experts, or the cache slots of the offloaded layer with `layer_key`."""

    def __init__(
        self,
        gate: WeightDescriptor | None,
        up: WeightDescriptor,
        down: WeightDescriptor,
        activation: Activation,
        layer_key: int | None = None,
    ) -> None:
        self.gate, self.up, self.down, self.activation = gate, up, down, activation
        self.layer_key = layer_key
        self.mlp = _intern_mlp_layout(gate and gate.layout, up.layout, activation)
        parts = [part for part in (gate, up, down) if part]
        tensors = [tensor for part in parts for tensor in part.tensors]
        requires_grad = any(part.requires_grad for part in parts)
        super().__init__(tensors, requires_grad, activation, *(part.signature for part in parts))
        if layer_key is not None:  # Its launches hold the addresses of its own tables.
            self.signature = object()


def get_logical_shape(weight: Tensor, format: Format) -> tuple[int, ...]:
    """Returns the shape of the packed `weight` after dequantization."""
    return (*weight.shape[:-1], weight.shape[-1] * weight.dtype.itemsize * 8 // format.bits)


class ExpertFetch(NamedTuple):
    """Loads offloaded experts into cache slots, which may be fewer than one call needs."""

    expert_count: int
    slot_count: int
    capacity: int
    """The number of slots that one pass may fill."""
    run_passes: Callable[[Any, Tensor], Iterator[Tensor]]
    """Takes a launcher and ids `[..., k]`, and yields a slot map per pass. Each expert is in one
    map, and keeps its slot for the kernels that are queued before the next map is requested."""
    uses_kernel: bool
    """Whether the maps come from the `fetch_experts` kernel, which is the last one queued."""
