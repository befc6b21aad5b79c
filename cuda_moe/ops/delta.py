"""Gated DeltaNet (the gated delta rule), for B sequences of K tokens.

One K-token call is bitwise identical to K one-token calls, in any batch, with snapshots or in
place. Tensors are bfloat16, float16 or float32 unless stated. Every op also raises `ValueError` for
mixed devices, and for an input that requires a gradient.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from cuda_moe.ops.dispatch import Operator, OutputSpec

__all__ = ["conv_chain", "conv_chain_in_place", "rollback", "state_chain", "state_chain_in_place"]


def conv_chain(
    x: Tensor, weight: Tensor, window: Tensor, *, key_heads: int, key_dim: int
) -> tuple[Tensor, Tensor]:
    """Applies a causal depthwise conv1d and SiLU, and L2-normalizes the heads of q and k.

    Returns float32 `[B, K, C]`, and the window after each token, `[B, K, W-1, C]`.

    Args:
        x, weight: The concatenated channels of q, k and v, `[B, K, C]`, and the filters `[C, W]`.
        window: The conv state `[B, W-1, C]`, oldest first, in float32 or the dtype of `x`.
        key_heads, key_dim: The number and size of the heads of q, and of k.

    Raises:
        TypeError, ValueError: A dtype, shape or head size is invalid.

    Example:
        >>> x, weight, window = torch.randn(1, 2, 24), torch.randn(24, 4), torch.zeros(1, 3, 24)
        >>> out, windows = conv_chain(x, weight, window, key_heads=1, key_dim=8)
    """
    return _conv_chain.call(x, weight, window, key_heads, key_dim)


def conv_chain_in_place(
    x: Tensor,
    weight: Tensor,
    pool: Tensor,
    slots: Tensor | None = None,
    *,
    key_heads: int,
    key_dim: int,
    targets: Tensor | None = None,
) -> Tensor:
    """Returns `conv_chain`'s float32 `[B, K, C]`, and advances the windows in `pool` by K tokens.

    Args:
        x, weight, key_heads, key_dim: As in `conv_chain`.
        pool: Windows `[S, W-1, C]`.
        slots: Integers `[B]`, by default 0 to B-1. A slot of -1 is padding, and gives zeros.
        targets: Integers `[B, K]`. Each token's window goes to that slot instead, unless it is -1.

    Raises:
        TypeError, ValueError: A dtype, shape or head size is invalid, or `pool` is broadcast.

    Example:
        >>> x, weight, pool = torch.randn(1, 2, 24), torch.randn(24, 4), torch.zeros(5, 3, 24)
        >>> out = conv_chain_in_place(x, weight, pool, torch.tensor([4]), key_heads=1, key_dim=8)
    """
    return _conv_chain_in_place.call(x, weight, pool, slots, key_heads, key_dim, targets)


def state_chain(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    decay: Tensor,
    beta: Tensor,
    state: Tensor,
    *,
    z: Tensor | None = None,
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
) -> tuple[Tensor, Tensor]:
    """Runs the recurrence `S = decay * S; S += beta * (v - S k) k^T; y = S q / sqrt(dk)`.

    Returns y, `[B, K, Hv, dv]` in the dtype of `z` or else of `v`, and the state after each token.

    Args:
        q, k, v: `[B, K, Hk, dk]` twice, and `[B, K, Hv, dv]`.
        decay, beta: `[B, K, Hv]`. `decay` is the multiplier, not its logarithm.
        state: The initial state `[B, Hv, dv, dk]`.
        z, norm_weight, eps: With `z` shaped like `v` and `norm_weight` `[dv]`, y becomes the gated
            RMSNorm `rms_norm(y, eps) * norm_weight * silu(z)`.

    Raises:
        TypeError, ValueError: A dtype or shape is invalid, or only `z` or `norm_weight` is given.

    Example:
        >>> qkv, gates = torch.randn(3, 1, 2, 4, 8), torch.rand(2, 1, 2, 4)
        >>> y, states = state_chain(*qkv, *gates, torch.zeros(1, 4, 8, 8))
    """
    return _state_chain.call(q, k, v, decay, beta, state, z, norm_weight, eps)


def state_chain_in_place(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    decay: Tensor,
    beta: Tensor,
    pool: Tensor,
    slots: Tensor | None = None,
    *,
    z: Tensor | None = None,
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    targets: Tensor | None = None,
) -> Tensor:
    """Returns `state_chain`'s y, and advances the states in `pool` by K tokens.

    Args:
        q, k, v, decay, beta, z, norm_weight, eps: As in `state_chain`.
        pool, slots, targets: States `[S, Hv, dv, dk]`, indexed as in `conv_chain_in_place`.

    Raises:
        TypeError, ValueError: As in `state_chain`, or `pool` is broadcast.

    Example:
        >>> qkv, gates = torch.randn(3, 1, 2, 4, 8), torch.rand(2, 1, 2, 4)
        >>> y = state_chain_in_place(*qkv, *gates, torch.zeros(5, 4, 8, 8), torch.tensor([4]))
    """
    return _state_chain_in_place.call(
        q, k, v, decay, beta, pool, slots, z, norm_weight, eps, targets
    )


def rollback(initial: Tensor, snapshots: Tensor, keep: Tensor) -> Tensor:
    """Returns each sequence's window or state after its accepted tokens, shaped like `initial`.

    Args:
        initial, snapshots: `[B, ...]` and `[B, K, ...]`, in one dtype.
        keep: Integer counts `[B]`. They are clamped to 0..K, since checking needs a host sync.

    Raises:
        TypeError, ValueError: A dtype or shape is invalid.

    Example:
        >>> state = rollback(torch.zeros(2, 8), torch.randn(2, 4, 8), torch.tensor([0, 3]))
    """
    return _rollback.call(initial, snapshots, keep)


def _infer_snapshots(rows: Tensor, state: Tensor | None) -> list[OutputSpec]:
    return [] if state is None else [((*rows.shape[:2], *state.shape[1:]), state.dtype)]


def _infer_conv(x: Tensor, window: Tensor | None = None, **_: Any) -> list[OutputSpec]:
    return [(x.shape, torch.float32), *_infer_snapshots(x, window)]


def _infer_state(v: Tensor, z: Tensor | None, state: Any = None, **_: Any) -> list[OutputSpec]:
    return [(v.shape, (v if z is None else z).dtype), *_infer_snapshots(v, state)]


_create_operator = partial(Operator, takes_views=True)
_conv_chain = _create_operator("delta.conv_chain", conv_chain, _infer_conv)
_conv_chain_in_place = _create_operator(
    "delta.conv_chain_in_place", conv_chain_in_place, _infer_conv, mutated=("pool",)
)
_state_chain = _create_operator("delta.state_chain", state_chain, _infer_state)
_state_chain_in_place = _create_operator(
    "delta.state_chain_in_place", state_chain_in_place, _infer_state, mutated=("pool",)
)
_rollback = _create_operator(
    "delta.rollback", rollback, lambda initial, **_: [(initial.shape, initial.dtype)]
)
