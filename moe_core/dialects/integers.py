"""AWQ, and what all integer dialects share. A weight is `(code - zero) * scale`."""

from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np

from moe_core.arrays import FLOATS, check_shape, format_choices
from moe_core.dialects.base import (
    Settings,
    Tensors,
    get_setting,
    get_subsections,
    pop_tensor,
    unpack_codes,
    view_as_words,
)
from moe_core.dialects.fp8 import GROUP_SIZES, Fp8
from moe_core.reference import Projection

_AWQ_COLUMNS = (0, 2, 4, 6, 1, 3, 5, 7)
"""The output column, out of eight, that each nibble of an AWQ word holds."""
_BLOCK_BYTES, _MIN_TILE_ROWS = 512 << 10, 16
"""A block fits in the CPU cache and writes whole cache lines. Smaller ones contend for the GIL."""

WORD_DTYPES = ("int32", "uint32")
INDEX_DTYPES = ("int32", "int64")


class Grouping(NamedTuple):
    """Which columns of a row share a scale."""

    input_dims: int
    size: int
    scattered_indices: np.ndarray | None = None
    """Each column's group, if activation order has scattered them."""

    @classmethod
    def from_rule(cls, rule: Settings, input_dims: int, default_size: int = 128) -> Self:
        """A `group_size` of -1 or 0 means one group per row."""
        size = get_setting(rule, "group_size", default_size)
        return cls(input_dims, min(size, input_dims) if size > 0 else input_dims)

    @property
    def count(self) -> int:  # type: ignore[override]
        return -(-self.input_dims // self.size)

    @property
    def indices(self) -> np.ndarray:
        if self.scattered_indices is not None:
            return self.scattered_indices
        return np.arange(self.input_dims) // self.size

    def scatter(self, indices: np.ndarray) -> Self:
        if indices.shape[-1] != self.input_dims or indices.min() < 0 or indices.max() >= self.count:
            raise ValueError(
                f"g_idx must hold {self.input_dims} group indices from 0 to {self.count - 1}."
            )
        return self._replace(scattered_indices=indices)


def select_grouping(candidates: Iterable[Grouping], group_count: int) -> Grouping | None:
    """Returns the only candidate that has `group_count` groups, if there is any."""
    if len(matches := {grouping for grouping in candidates if grouping.count == group_count}) > 1:
        sizes = format_choices(sorted(grouping.size for grouping in matches))
        raise ValueError(f"config.json allows groups of {sizes}, and its shapes fit each of them.")
    return matches.pop() if matches else None


class IntegerDialect(Fp8):
    """Stores matrices transposed, and may override its settings per layer."""

    quantized_suffixes = ("qweight", "qzeros", "scales", *Fp8.quantized_suffixes)
    suffixes = (*quantized_suffixes, "weight", "bias")

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        overrides = get_subsections(settings, "dynamic") + get_subsections(settings, "extra_config")
        keys = ("bits", "group_size", "sym", "desc_act", "static_groups")
        rules = (
            {k: rule[k] for k in keys if k in rule}
            for rule in ({**settings, **o} for o in ({}, *overrides))
        )
        self.rules = list({repr(r): r for r in rules if get_setting(r, "bits", 4) < 16}.values())
        """The distinct settings of the quantized layers. A layer's tensors show which it has."""

    def _match_grouping(self, input_dims: int, group_count: int) -> Grouping:
        candidates = [Grouping.from_rule(rule, input_dims) for rule in self.rules]
        default = Grouping.from_rule(self.settings, input_dims)
        return select_grouping(candidates, group_count) or default


class Awq(IntegerDialect):
    name = "awq"

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        layout = settings.get("version") or settings.get("format") or "gemm"
        self._check_setting("version", str(layout).lower(), ("gemm",))
        for rule in self.rules:
            self._check_setting("bits", rule.get("bits", 4), (4,))
        self._check_setting("zero_point", settings.get("zero_point", True), (True,))

    def _convert_packed(self, tensors: Tensors, input_dims: int | None) -> Projection:
        codes = pop_tensor(tensors, "qweight", WORD_DTYPES)
        scales = pop_tensor(tensors, "scales", FLOATS)
        grouping = self._match_grouping(codes.shape[-2], scales.shape[-2])
        nibbles = unpack_codes(pop_tensor(tensors, "qzeros", WORD_DTYPES), 4)
        zeros = nibbles.reshape(-1, 8)[:, np.argsort(_AWQ_COLUMNS)].reshape(nibbles.shape)
        return build_affine_projection(
            tensors, _transpose_awq_codes(codes), scales.mT, zeros.mT, 4, grouping
        )


def _transpose_awq_codes(codes: np.ndarray) -> np.ndarray:
    """Transposes packed 4-bit codes without unpacking them, in tiles of 8 x 8 nibbles."""
    *stack_shape, input_dims, word_count = codes.shape
    if input_dims % 8:
        raise ValueError(f"rows of {input_dims} weights do not fill whole words.")
    tiles = view_as_words(codes).reshape(*stack_shape, input_dims // 8, 8, word_count)
    rows = np.empty((*stack_shape, word_count, 8, input_dims // 8), np.uint32)
    step = max(_MIN_TILE_ROWS, _BLOCK_BYTES // tiles[..., 0, :, :].nbytes)
    for start in range(0, input_dims // 8, step):
        block = np.moveaxis(tiles[..., start : start + step, :, :], -2, 0).copy()
        _transpose_nibbles(block)
        for nibble, column in enumerate(_AWQ_COLUMNS):
            rows[..., column, start : start + step] = block[nibble].mT
    return rows.reshape(*stack_shape, word_count * 8, -1)


def _transpose_nibbles(words: np.ndarray) -> None:
    """Moves nibble j of `words[i]` to nibble i of `words[j]`, by XOR-swapping sub-blocks."""
    delta = np.empty_like(words[:4])
    for block_size, mask in (4, 0x0000FFFF), (2, 0x00FF00FF), (1, 0x0F0F0F0F):
        upper, lower = words.reshape(4 // block_size, 2, -1).swapaxes(0, 1)
        delta = np.right_shift(upper, 4 * block_size, out=delta.reshape(upper.shape))
        delta ^= lower
        delta &= mask
        lower ^= delta
        delta <<= 4 * block_size
        upper ^= delta


def build_affine_projection(
    tensors: Tensors,
    words: np.ndarray,
    scales: np.ndarray,
    zeros: np.ndarray | None,
    bits: int,
    grouping: Grouping,
) -> Projection:
    """`zeros=None` means symmetric. Groups that no format can hold are decoded to float32."""
    input_dims, size, scattered_indices = grouping
    shape, bias = (*words.shape[:-1], grouping.count), tensors.pop("bias", None)
    reason = f"for groups of {size} in rows of {input_dims}"
    check_shape("checkpoint", "scales", scales, shape, reason)
    check_shape("checkpoint", "codes", words, (*shape[:-1], -(-input_dims * bits // 32)), reason)
    if zeros is None:  # A power of two times the scale is exact in the scale's dtype.
        offsets = scales * scales.dtype.type(-(2 ** (bits - 1)))
    else:
        check_shape("checkpoint", "zeros", zeros, shape, reason)
        offsets = scales.astype(np.float32) * -zeros.astype(np.float32)
    group_size = next((n for n in GROUP_SIZES if size % n == input_dims % n == 0), None)
    if group_size is None or scattered_indices is not None:
        indices = np.broadcast_to(grouping.indices[..., None, :], (*shape[:-1], input_dims))
        weight = unpack_codes(words, bits)[..., :input_dims].astype(np.float32)
        weight -= 2 ** (bits - 1) if zeros is None else np.take_along_axis(zeros, indices, -1)
        weight *= np.take_along_axis(scales.astype(np.float32), indices, -1)
        return Projection(weight, bias=bias)
    if group_size != size:
        groups = grouping.indices[::group_size]
        scales, offsets = scales[..., groups], offsets[..., groups]
    scales, offsets = np.ascontiguousarray(scales), np.ascontiguousarray(offsets)
    return Projection(words, scales, offsets, group_size=group_size, bits=bits, bias=bias)
