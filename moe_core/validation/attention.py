"""Argument validation for the attention ops."""

from numbers import Integral

from moe_core.arrays import FLOATS, Array, check_instance, check_shape, get_dtype_name
from moe_core.validation.base import (
    DEFAULT_EPS,
    BaseValidator,
    check_count,
    check_eps,
    check_number,
)

MAX_HEAD_SIZE, HEAD_SIZE_MULTIPLE = 256, 8
"""Kernels keep a query's output in registers, and load rows as 16-byte vectors."""
MAX_ROPE_HEAD_SIZE = 1024
"""A warp keeps a head in registers."""
MAX_LENGTH = 2**30
"""Kernels add two token indices in 32 bits."""


class AttentionValidator(BaseValidator):
    def rope(
        self, x: Array, offset: int | Array, frequencies: Array, interleaved: bool, scale: float
    ) -> None:
        op = "rope"
        batch, _, _, size = self._check_heads(op, "x", x, "[B, heads, L, D]")
        if not isinstance(offset, Integral) or isinstance(offset, bool):
            self._check_indices(op, "offset", offset, (batch,), "(one per sequence)")
        check_count(op, "the head size of x", size, MAX_ROPE_HEAD_SIZE)
        self._check_rotation(op, frequencies, interleaved, size)
        check_number(op, "scale", scale)

    def scaled_dot_product_attention(
        self,
        q: Array,
        k: Array,
        v: Array,
        scale: float | None,
        mask: Array | None,
        causal: bool,
        window: int | None,
        sinks: Array | None,
    ) -> None:
        op = "scaled_dot_product_attention"
        batch, heads, length, size = self._check_heads(op, "q", q, "[B, Hq, L, D]")
        _, key_heads, key_count, _ = self._check_heads(op, "k", k, "[B, Hkv, S, D]", q)
        value_size = self._check_heads(op, "v", v, "[B, Hkv, S, Dv]", q)[3]
        check_shape(op, "k", k, (batch, key_heads, key_count, size), "to match q")
        check_shape(op, "v", v, (batch, key_heads, key_count, value_size), "to match k")
        self._check_attention(op, heads, key_heads, (size, value_size), scale, window, sinks)
        check_instance(op, "causal", causal, bool)
        if window is not None and not causal:
            raise ValueError(f"[{op}] window was given without causal=True.")
        if mask is not None:
            self._check_array(op, "mask", mask, ("bool", *FLOATS))
            shape = batch, heads, length, key_count
            pairs = zip(mask.shape[::-1], shape[::-1], strict=False)
            if mask.ndim > 4 or any(actual not in (1, expected) for actual, expected in pairs):
                raise ValueError(
                    f"[{op}] mask has shape {tuple(mask.shape)}, "
                    f"which does not broadcast to {shape} ([B, Hq, L, S])."
                )

    def cached_attention(
        self,
        q: Array,
        k: Array,
        v: Array,
        key_cache: Array,
        value_cache: Array,
        positions: Array,
        frequencies: Array | None,
        interleaved: bool,
        rope_scale: float,
        scale: float | None,
        q_norm: Array | None,
        k_norm: Array | None,
        eps: float,
        window: int | None,
        sinks: Array | None,
        gate: Array | None,
    ) -> None:
        op = "cached_attention"
        batch, length, heads, size = self._check_heads(op, "q", q, "[B, L, Hq, D]")
        key_heads = self._check_heads(op, "k", k, "[B, L, Hkv, D]", q)[2]
        value_size = self._check_heads(op, "v", v, "[B, L, Hkv, Dv]", q)[3]
        check_shape(op, "k", k, (batch, length, key_heads, size), "to match q")
        check_shape(op, "v", v, (batch, length, key_heads, value_size), "to match k")
        self._check_attention(op, heads, key_heads, (size, value_size), scale, window, sinks)

        capacity = self._check_heads(op, "key_cache", key_cache, "[B, Hkv, capacity, D]", q)[2]
        self._check_heads(op, "value_cache", value_cache, "[B, Hkv, capacity, Dv]", q)
        rows = batch, key_heads, capacity
        check_shape(op, "key_cache", key_cache, (*rows, size), "to match k")
        check_shape(op, "value_cache", value_cache, (*rows, value_size), "to match key_cache and v")
        if length > capacity:
            raise ValueError(f"[{op}] q has {length} tokens but the caches hold only {capacity}.")
        self._check_indices(op, "positions", positions, (batch,), "(one per sequence)")

        check_number(op, "rope_scale", rope_scale)
        if frequencies is not None:
            self._check_rotation(op, frequencies, interleaved, size)
        elif interleaved is not False or rope_scale != 1:
            raise ValueError(f"[{op}] interleaved or rope_scale was given without frequencies.")
        for name, weight, count in (("q_norm", q_norm, heads), ("k_norm", k_norm, key_heads)):
            if weight is not None:
                self._check_float_array(op, name, weight)
                if weight.shape != (count * size,):
                    check_shape(op, name, weight, (size,), f"or ({count * size},)")
        check_eps(op, "eps", eps)
        if q_norm is None and k_norm is None and eps != DEFAULT_EPS:
            raise ValueError(f"[{op}] eps was given without q_norm or k_norm.")
        if gate is not None:
            self._check_array(op, "gate", gate, (get_dtype_name(q.dtype),))
            check_shape(op, "gate", gate, (batch, length, heads, value_size), "([B, L, Hq, Dv])")

    def _check_heads(
        self, op: str, name: str, array: Array, pattern: str, like: Array | None = None
    ) -> tuple[int, ...]:
        """Returns the shape of `array`, which must have 4 axes and the dtype of `like`."""
        self._check_array(
            op, name, array, FLOATS if like is None else (get_dtype_name(like.dtype),)
        )
        shape = tuple(array.shape)
        if len(shape) != 4 or any(size > MAX_LENGTH for size in shape):
            raise ValueError(
                f"[{op}] {name} must have shape {pattern}, with sizes of at most {MAX_LENGTH}, "
                f"but has shape {shape}."
            )
        return shape

    def _check_rotation(self, op: str, frequencies: Array, interleaved: bool, size: int) -> None:
        self._check_array(op, "frequencies", frequencies, ("float32",))
        if frequencies.ndim != 1 or not 0 < 2 * frequencies.shape[0] <= size:
            raise ValueError(
                f"[{op}] frequencies must have shape [R / 2], with R from 2 to the head size "
                f"{size}, but has shape {tuple(frequencies.shape)}."
            )
        check_instance(op, "interleaved", interleaved, bool)

    def _check_attention(
        self,
        op: str,
        heads: int,
        key_heads: int,
        head_sizes: tuple[int, int],
        scale: float | None,
        window: int | None,
        sinks: Array | None,
    ) -> None:
        if not key_heads or heads % key_heads:
            raise ValueError(
                f"[{op}] {heads} query heads do not divide among {key_heads} key heads."
            )
        for name, size in zip("qv", head_sizes, strict=True):
            self._check_head_size(op, name, size)
        if scale is not None:
            check_number(op, "scale", scale)
        if window is not None:
            check_count(op, "window", window, MAX_LENGTH)
        if sinks is not None:
            self._check_float_shape(op, "sinks", sinks, (heads,), "(one logit per query head)")

    def _check_head_size(self, op: str, name: str, size: int) -> None:
        if size % HEAD_SIZE_MULTIPLE or not 0 < size <= MAX_HEAD_SIZE:
            raise ValueError(
                f"[{op}] the head size of {name} must be a multiple of {HEAD_SIZE_MULTIPLE} "
                f"up to {MAX_HEAD_SIZE} but is {size}."
            )
