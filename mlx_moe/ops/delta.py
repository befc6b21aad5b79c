"""Gated DeltaNet (the gated delta rule), for B sequences of K tokens.

One K-token call is bitwise identical to K one-token calls, in any batch. Arrays are bfloat16,
float16 or float32 unless stated.
"""

import mlx.core as mx

from mlx_moe.devices import Stream
from mlx_moe.ops.dispatch import call_op

__all__ = ["conv_chain", "rollback", "state_chain"]


def conv_chain(
    x: mx.array,
    weight: mx.array,
    window: mx.array,
    *,
    key_heads: int,
    key_dim: int,
    stream: Stream = None,
) -> tuple[mx.array, mx.array]:
    """Applies a causal depthwise conv1d and SiLU, and L2-normalizes the heads of q and k.

    Returns float32 `[B, K, C]`, and the window after each token, `[B, K, W-1, C]`.

    Args:
        x, weight: The concatenated channels of q, k and v, `[B, K, C]`, and the filters `[C, W]`.
        window: The conv state `[B, W-1, C]`, oldest first, in float32 or the dtype of `x`.
        key_heads, key_dim: The number and size of the heads of q, and of k.
        stream: An MLX stream or device, or None for the default stream.

    Raises:
        TypeError, ValueError: A dtype, shape or head size is invalid.

    Example:
        >>> x, weight, window = mx.ones((1, 2, 24)), mx.ones((24, 4)), mx.zeros((1, 3, 24))
        >>> out, windows = conv_chain(x, weight, window, key_heads=1, key_dim=8)
    """
    return call_op("delta.conv_chain", **locals())


def state_chain(
    q: mx.array,
    k: mx.array,
    v: mx.array,
    decay: mx.array,
    beta: mx.array,
    state: mx.array,
    *,
    z: mx.array | None = None,
    norm_weight: mx.array | None = None,
    eps: float = 1e-6,
    stream: Stream = None,
) -> tuple[mx.array, mx.array]:
    """Runs the recurrence `S = decay * S; S += beta * (v - S k) k^T; y = S q / sqrt(dk)`.

    Returns y, `[B, K, Hv, dv]` in the dtype of `z` or else of `v`, and the state after each token.

    Args:
        q, k, v: `[B, K, Hk, dk]` twice, and `[B, K, Hv, dv]`.
        decay, beta: `[B, K, Hv]`. `decay` is the multiplier, not its logarithm.
        state: The initial state `[B, Hv, dv, dk]`.
        z, norm_weight, eps: With `z` shaped like `v` and `norm_weight` `[dv]`, y becomes the gated
            RMSNorm `rms_norm(y, eps) * norm_weight * silu(z)`.
        stream: An MLX stream or device, or None for the default stream.

    Raises:
        TypeError, ValueError: A dtype or shape is invalid, or only `z` or `norm_weight` is given.

    Example:
        >>> qkv, gates = mx.random.normal((3, 1, 2, 4, 8)), mx.full((2, 1, 2, 4), 0.5)
        >>> y, states = state_chain(*qkv, *gates, mx.zeros((1, 4, 8, 8)))
    """
    return call_op("delta.state_chain", **locals())


def rollback(
    initial: mx.array, snapshots: mx.array, keep: mx.array, *, stream: Stream = None
) -> mx.array:
    """Returns each sequence's window or state after its accepted tokens, shaped like `initial`.

    Args:
        initial, snapshots: `[B, ...]` and `[B, K, ...]`, in one dtype.
        keep: Integer counts `[B]`. They are clamped to 0..K, since a lazy op cannot check them.
        stream: An MLX stream or device, or None for the default stream.

    Raises:
        TypeError, ValueError: A dtype or shape is invalid.

    Example:
        >>> state = rollback(mx.zeros((2, 8)), mx.random.normal((2, 4, 8)), mx.array([0, 3]))
    """
    return call_op("delta.rollback", **locals())
