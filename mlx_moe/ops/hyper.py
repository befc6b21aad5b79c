"""Hyper-connections (mHC): each token has n residual streams, `[..., n, D]`.

n is 1 to 8. Inputs are bfloat16, float16 or float32. Sums of streams have the dtype of `streams`.
The coefficients `pre` and `post` `[..., n]` and `comb` `[..., n, n]` are float32.
"""

import mlx.core as mx
import numpy as np

from mlx_moe.devices import Stream
from mlx_moe.ops.dispatch import call_op
from mlx_moe.weights import Projection, from_numpy
from moe_core import reference
from moe_core.formats import q8_0

__all__ = [
    "collapse",
    "enter",
    "expand",
    "expand_enter",
    "from_q8_0",
    "head_weights",
    "matmul_expand",
    "repeat",
    "split",
    "split_collapse",
]

EnterOutputs = tuple[mx.array, mx.array | None, mx.array, mx.array, mx.array]
"""The weighted sum, its RMSNorm if there is a `norm_weight`, pre, post and comb."""


def repeat(x: mx.array, n: int = 4, *, stream: Stream = None) -> mx.array:
    """Returns the initial streams `[..., n, D]`, as a broadcast view.

    Args:
        x, n: The embeddings `[..., D]`, and the number of streams.
        stream: An MLX stream or device, or None for the default stream.

    Raises:
        TypeError, ValueError: `x` or `n` is invalid.

    Example:
        >>> streams = repeat(mx.random.normal((3, 64)))
    """
    return call_op("hyper.repeat", **locals())


def split(
    mix: mx.array,
    scale: mx.array,
    base: mx.array,
    *,
    iters: int = 20,
    eps: float = 1e-6,
    stream: Stream = None,
) -> tuple[mx.array, mx.array, mx.array]:
    """Returns the coefficients `pre`, `post` and the Sinkhorn-normalized `comb`.

    Args:
        mix: Their logits, `[..., n * (n + 2)]`.
        scale, base: A multiplier for each of the three, `[3]`, and offsets `[n * (n + 2)]`.
        iters, eps: The number of Sinkhorn iterations, and the term added to `pre` and `comb`.
        stream: An MLX stream or device, or None for the default stream.

    Raises:
        TypeError, ValueError: A dtype, shape or option is invalid.

    Example:
        >>> pre, post, comb = split(mx.random.normal((3, 24)), mx.ones(3), mx.zeros(24))
    """
    return call_op("hyper.split", **locals())


def head_weights(
    mix: mx.array, scale: mx.array, base: mx.array, *, eps: float = 1e-6, stream: Stream = None
) -> mx.array:
    """Returns `sigmoid(mix * scale + base) + eps`, float32 `[..., n]`, for the final `collapse`.

    Args:
        mix, scale, base, eps: `[..., n]`, a scalar or `[1]`, `[n]`, and a number.
        stream: An MLX stream or device, or None for the default stream.

    Raises:
        TypeError, ValueError: A dtype, shape or `eps` is invalid.

    Example:
        >>> weights = head_weights(mx.random.normal((3, 4)), mx.ones(1), mx.zeros(4))
    """
    return call_op("hyper.head_weights", **locals())


def collapse(
    streams: mx.array,
    weights: mx.array,
    *,
    norm_weight: mx.array | None = None,
    norm_eps: float = 1e-6,
    stream: Stream = None,
) -> mx.array:
    """Returns the weighted sum of the streams, `[..., D]`.

    Args:
        streams, weights: `[..., n, D]` and `[..., n]`.
        norm_weight, norm_eps: With `norm_weight` `[D]`, the result is the sum's RMSNorm.
        stream: An MLX stream or device, or None for the default stream.

    Raises:
        TypeError, ValueError: A dtype or shape is invalid, or `norm_eps` lacks `norm_weight`.

    Example:
        >>> y = collapse(mx.random.normal((3, 4, 64)), mx.full((3, 4), 0.25))
    """
    return call_op("hyper.collapse", **locals())


def split_collapse(
    mix: mx.array,
    streams: mx.array,
    scale: mx.array,
    base: mx.array,
    *,
    weights: mx.array | None = None,
    norm_weight: mx.array | None = None,
    norm_eps: float = 1e-6,
    iters: int = 20,
    eps: float = 1e-6,
    stream: Stream = None,
) -> EnterOutputs:
    """Fuses `split` and `collapse`. Returns the sum, its RMSNorm or None, pre, post and comb.

    Args:
        mix, scale, base, iters, eps: As in `split`.
        streams, weights, norm_weight, norm_eps: As in `collapse`. `weights` defaults to `pre`.
        stream: An MLX stream or device, or None for the default stream.

    Raises:
        TypeError, ValueError: As in `split` and `collapse`.

    Example:
        >>> mix, streams = mx.random.normal((3, 24)), mx.random.normal((3, 4, 64))
        >>> y, _, pre, post, comb = split_collapse(mix, streams, mx.ones(3), mx.zeros(24))
    """
    return call_op("hyper.split_collapse", **locals())


def enter(
    streams: mx.array,
    projection: Projection,
    scale: mx.array,
    base: mx.array,
    *,
    weights: mx.array | None = None,
    norm_weight: mx.array | None = None,
    norm_eps: float = 1e-6,
    iters: int = 20,
    eps: float = 1e-6,
    stream: Stream = None,
) -> EnterOutputs:
    """The pre-mapping of a sub-layer. Returns the five outputs of `split_collapse`.

    Args:
        projection: `[n * (n + 2), n * D]`. The mix is `projection(rms_norm(flattened streams))`.
        streams, scale, base, weights, norm_weight, norm_eps, iters, eps: As in `split_collapse`.
        stream: An MLX stream or device, or None for the default stream.

    Raises:
        TypeError, ValueError: A dtype, shape or option is invalid, or `projection` has a bias.

    Example:
        >>> mixing = Projection(mx.random.normal((24, 256))), mx.ones(3), mx.zeros(24)
        >>> y, _, pre, post, comb = enter(mx.random.normal((3, 4, 64)), *mixing)
    """
    return call_op("hyper.enter", **locals())


def expand(
    out: mx.array,
    streams: mx.array,
    post: mx.array,
    comb: mx.array,
    *,
    add: mx.array | None = None,
    stream: Stream = None,
) -> mx.array:
    """The post-mapping of a sub-layer. Returns the new streams, `[..., n, D]`.

    Stream j is `post[j] * (out + add)`, plus the sum over i of `comb[i, j] * streams[i]`.

    Args:
        out, add: The sub-layer's output and an optional addend, `[..., D]`.
        streams, post, comb: `[..., n, D]`, `[..., n]` and `[..., n, n]`.
        stream: An MLX stream or device, or None for the default stream.

    Raises:
        TypeError, ValueError: A dtype or shape is invalid.

    Example:
        >>> streams = expand(mx.ones(64), mx.random.normal((4, 64)), mx.ones(4), mx.eye(4))
    """
    return call_op("hyper.expand", **locals())


def expand_enter(
    out: mx.array,
    streams: mx.array,
    post: mx.array,
    comb: mx.array,
    projection: Projection,
    scale: mx.array,
    base: mx.array,
    *,
    add: mx.array | None = None,
    weights: mx.array | None = None,
    norm_weight: mx.array | None = None,
    norm_eps: float = 1e-6,
    iters: int = 20,
    eps: float = 1e-6,
    stream: Stream = None,
) -> tuple[mx.array, *EnterOutputs]:
    """Fuses `expand` and `enter`. Returns the new streams, followed by `enter`'s outputs on them.

    Args:
        out, streams, post, comb, add: As in `expand`.
        projection, scale, base, weights, norm_weight, norm_eps, iters, eps: As in `enter`.
        stream: An MLX stream or device, or None for the default stream.

    Raises:
        TypeError, ValueError: As in `expand` and `enter`.

    Example:
        >>> inputs = mx.ones(64), mx.random.normal((4, 64)), mx.ones(4), mx.eye(4)
        >>> mixing = Projection(mx.random.normal((24, 256))), mx.ones(3), mx.zeros(24)
        >>> streams, y, _, pre, post, comb = expand_enter(*inputs, *mixing)
    """
    return call_op("hyper.expand_enter", **locals())


def matmul_expand(
    x: mx.array,
    projection: Projection,
    streams: mx.array,
    post: mx.array,
    comb: mx.array,
    *,
    add: mx.array | None = None,
    stream: Stream = None,
) -> tuple[mx.array, mx.array]:
    """Returns `expand` of the unrounded `linear(x, projection)`, and that output `[..., D]`.

    Args:
        x, projection: `[..., K]`, whose dtype the second output has, and one matrix `[D, K]`.
        streams, post, comb, add: As in `expand`.
        stream: An MLX stream or device, or None for the default stream.

    Raises:
        TypeError, ValueError: A dtype or shape is invalid.

    Example:
        >>> x, weights = mx.random.normal((64,)), quantize(mx.random.normal((8, 64)))
        >>> streams, out = matmul_expand(x, weights, mx.ones((4, 8)), mx.ones(4), mx.eye(4))
    """
    return call_op("hyper.matmul_expand", **locals())


def from_q8_0(blocks: np.ndarray) -> Projection:
    """Converts GGUF Q8_0 weights without loss, and returns an 8-bit affine projection.

    Args:
        blocks: uint8 `[N, K / 32 * 34]`.

    Raises:
        TypeError, ValueError: The dtype or shape of `blocks` is invalid.

    Example:
        >>> projection = from_q8_0(np.zeros((24, 68), np.uint8))
    """
    return Projection.from_weights(reference.Projection(**q8_0.from_q8_0(blocks)), from_numpy)
