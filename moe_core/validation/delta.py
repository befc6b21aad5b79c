"""Argument validation for the gated delta ops."""

from operator import gt
from typing import Any

from moe_core.arrays import Array, check_shape, get_dtype_name
from moe_core.validation.base import BaseValidator, check_count, check_eps
from moe_core.weights import MAX_DIM

MAX_HEAD_SIZE, MAX_TAPS = 256, 8
"""Kernels keep a row of a head, and a channel's window, in registers."""


class DeltaValidator(BaseValidator):
    def conv_chain(self, window: Array, **arguments: Any) -> None:
        self._check_conv("delta.conv_chain", "window", window, None, **arguments)

    def conv_chain_in_place(self, pool: Array, slots: Array, targets: Array, **rest: Any) -> None:
        op = "delta.conv_chain_in_place"
        self._check_conv(op, "pool", pool, slots, **rest)
        self._check_slots(op, rest["x"], slots, targets)

    def _check_conv(
        self,
        op: str,
        name: str,
        window: Array,
        slots: Array | None,
        x: Array,
        weight: Array,
        key_heads: int,
        key_dim: int,
    ) -> None:
        batch, _, channels = self._check_trailing_sizes(op, "x", x, "[B, K, C]", (MAX_DIM,))
        self._check_float_array(op, "weight", weight)
        if weight.ndim != 2 or weight.shape[0] != channels or not 2 <= weight.shape[1] <= MAX_TAPS:
            raise ValueError(
                f"[{op}] weight must have shape [{channels}, W], with W from 2 to {MAX_TAPS}, "
                f"but has shape {tuple(weight.shape)}."
            )
        self._check_recurrent_state(
            op, name, window, slots, (batch, weight.shape[1] - 1, channels), "W-1, C"
        )
        if window.dtype != x.dtype and get_dtype_name(window.dtype) != "float32":
            raise TypeError(
                f"[{op}] {name} is {get_dtype_name(window.dtype)}, "
                f"which cannot hold the {get_dtype_name(x.dtype)} values of x exactly."
            )
        check_count(op, "key_dim", key_dim, MAX_HEAD_SIZE)
        check_count(op, "key_heads", key_heads, MAX_DIM)
        if (expected := 2 * int(key_heads) * int(key_dim)) > channels:
            raise ValueError(f"[{op}] q and k need {expected} channels but x has {channels}.")

    def state_chain(self, state: Array, **arguments: Any) -> None:
        self._check_state("delta.state_chain", "state", state, None, **arguments)

    def state_chain_in_place(self, pool: Array, slots: Array, targets: Array, **rest: Any) -> None:
        op = "delta.state_chain_in_place"
        self._check_state(op, "pool", pool, slots, **rest)
        self._check_slots(op, rest["q"], slots, targets)

    def _check_state(
        self,
        op: str,
        name: str,
        state: Array,
        slots: Array | None,
        q: Array,
        k: Array,
        v: Array,
        decay: Array,
        beta: Array,
        z: Array | None,
        norm_weight: Array | None,
        eps: float,
    ) -> None:
        limits = MAX_DIM, MAX_HEAD_SIZE
        batch, tokens, key_heads, keys = shape = self._check_trailing_sizes(
            op, "q", q, "[B, K, Hk, dk]", limits
        )
        self._check_float_shape(op, "k", k, shape, "(that of q)")
        heads, values = self._check_trailing_sizes(op, "v", v, "[B, K, Hv, dv]", limits)[2:]
        check_shape(op, "v", v, (batch, tokens, heads, values), "to match q")
        if heads % key_heads:
            raise ValueError(
                f"[{op}] {heads} value heads do not divide among {key_heads} key heads."
            )
        self._check_float_shape(op, "decay", decay, (batch, tokens, heads), "([B, K, Hv])")
        self._check_float_shape(op, "beta", beta, (batch, tokens, heads), "([B, K, Hv])")
        self._check_recurrent_state(
            op, name, state, slots, (batch, heads, values, keys), "Hv, dv, dk"
        )
        if (z is None) != (norm_weight is None):
            raise ValueError(f"[{op}] z and norm_weight must be given together.")
        check_eps(op, "eps", eps, is_used=z is not None)
        if z is not None:
            self._check_float_shape(op, "z", z, (batch, tokens, heads, values), "(that of v)")
            self._check_float_shape(op, "norm_weight", norm_weight, (values,), "([dv])")

    def rollback(self, initial: Array, snapshots: Array, keep: Array) -> None:
        op = "delta.rollback"
        self._check_float_array(op, "initial", initial)
        self._check_array(op, "snapshots", snapshots, (get_dtype_name(initial.dtype),))
        shape = tuple(snapshots.shape)
        if len(shape) < 2 or initial.shape != shape[:1] + shape[2:]:
            raise ValueError(
                f"[{op}] initial has shape {tuple(initial.shape)} and snapshots {shape}, "
                "but they must be [B, ...] and [B, K, ...]."
            )
        self._check_indices(op, "keep", keep, shape[:1], "(one count per sequence)")

    def _check_recurrent_state(
        self, op: str, name: str, array: Array, slots: Array, shape: tuple[int, ...], axes: str
    ) -> None:
        """The windows or states: one per sequence, or with `slots`, any number."""
        if slots is None:
            self._check_float_shape(op, name, array, shape, f"([B, {axes}])")
        else:
            self._check_float_array(op, name, array)
            check_shape(op, name, array, (*array.shape[:1], *shape[1:]), f"([slots, {axes}])")

    def _check_slots(self, op: str, rows: Array, slots: Array, targets: Array) -> None:
        if slots is not None:
            self._check_indices(op, "slots", slots, rows.shape[:1], "(one slot per sequence)")
        if targets is not None:
            self._check_indices(op, "targets", targets, rows.shape[:2], "(one slot per token)")

    def _check_trailing_sizes(
        self, op: str, name: str, array: Array, pattern: str, limits: tuple[int, ...]
    ) -> tuple[int, ...]:
        """The shape of `array`, whose axes after B and K are within `limits`."""
        self._check_float_array(op, name, array)
        shape = tuple(array.shape)
        sizes = shape[2:]
        if len(sizes) != len(limits) or 0 in sizes or any(map(gt, sizes, limits)):
            raise ValueError(
                f"[{op}] {name} must have shape {pattern}, with sizes after K of at least 1 and "
                f"at most {list(limits)}, but has shape {shape}."
            )
        return shape
