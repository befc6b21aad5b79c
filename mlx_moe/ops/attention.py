"""Rotary position embeddings (RoPE), and attention with or without a KV cache.

Arrays are bfloat16, float16 or float32 unless stated, and strided views are read without a copy.
"""

import mlx.core as mx

from mlx_moe.devices import Stream
from mlx_moe.ops.dispatch import call_op


def rope(
    x: mx.array,
    offset: int | mx.array,
    frequencies: mx.array,
    *,
    interleaved: bool = False,
    scale: float = 1.0,
    stream: Stream = None,
) -> mx.array:
    """Returns `x` with the first R values of each head rotated by the token's position.

    Args:
        x: `[B, heads, L, D]`.
        offset: The position of the first token: an int, or integers `[B]`.
        frequencies: float32 `[R / 2]`, in radians per position. R is at most D.
        interleaved: Whether pair i is values 2i and 2i + 1 (GPT-J), not i and i + R / 2 (NeoX).
        scale: Multiplies the rotated values, as YaRN's attention factor does.
        stream: An MLX stream or device, or None for the default stream.

    Raises:
        TypeError, ValueError: A dtype, shape or option is invalid.

    Example:
        >>> frequencies = 10000 ** -(mx.arange(32) / 32)
        >>> q = rope(mx.random.normal((1, 4, 3, 64)), 100, frequencies)
    """
    return call_op("rope", **locals())


def scaled_dot_product_attention(
    q: mx.array,
    k: mx.array,
    v: mx.array,
    *,
    scale: float | None = None,
    mask: mx.array | None = None,
    causal: bool = False,
    window: int | None = None,
    sinks: mx.array | None = None,
    stream: Stream = None,
) -> mx.array:
    """Returns `softmax(scale * q @ k.T + mask) @ v`, as `[B, Hq, L, Dv]`.

    A query that sees no key gives zeros.

    Args:
        q, k, v: `[B, Hq, L, D]`, `[B, Hkv, S, D]` and `[B, Hkv, S, Dv]`, in one dtype. Hq is a
            multiple of Hkv (grouped-query attention).
        scale: By default `D ** -0.5`.
        mask: Broadcasts to `[B, Hq, L, S]`. Booleans select the visible keys, and floats are added.
        causal: Whether query i sees only the keys up to `S - L + i`.
        window: With `causal`, each query sees only its last `window` keys (a sliding window).
        sinks: Attention sinks `[Hq]`: one more logit per head in the softmax, with no value.
        stream: An MLX stream or device, or None for the default stream.

    Raises:
        TypeError, ValueError: A dtype, shape or option is invalid.

    Example:
        >>> q, (k, v) = mx.random.normal((1, 8, 3, 64)), mx.random.normal((2, 1, 2, 10, 64))
        >>> out = scaled_dot_product_attention(q, k, v, causal=True)
    """
    return call_op("scaled_dot_product_attention", **locals())


def cached_attention(
    q: mx.array,
    k: mx.array,
    v: mx.array,
    key_cache: mx.array,
    value_cache: mx.array,
    positions: int | mx.array,
    *,
    frequencies: mx.array | None = None,
    interleaved: bool = False,
    rope_scale: float = 1.0,
    scale: float | None = None,
    q_norm: mx.array | None = None,
    k_norm: mx.array | None = None,
    eps: float = 1e-6,
    window: int | None = None,
    sinks: mx.array | None = None,
    gate: mx.array | None = None,
    stream: Stream = None,
) -> tuple[mx.array, mx.array, mx.array]:
    """Normalizes and rotates q and k, appends k and v to the caches, and attends causally.

    Returns `[B, L, Hq * Dv]` and the two new caches, which reuse the memory of the old ones if
    nothing else refers to those. Token t of sequence b is at `positions[b] + t`. A token at a
    negative position is padding: it writes nothing and gives zeros. A token past the capacity
    writes nothing and gives NaN, since a lazy op cannot raise an error.

    Args:
        q, k, v: `[B, L, Hq, D]`, `[B, L, Hkv, D]` and `[B, L, Hkv, Dv]`, in one dtype. They may be
            views of one projection's output. Hq is a multiple of Hkv.
        key_cache, value_cache: `[B, Hkv, capacity, D]` and `[B, Hkv, capacity, Dv]`, in that dtype.
            Rows after the last token may hold anything.
        positions: Integers `[B]`: the number of cached tokens, or minus the number of padding
            tokens before a prompt. An int applies to every sequence, and is faster on Metal.
        frequencies, interleaved, rope_scale: As in `rope`. Without `frequencies`, nothing rotates.
        scale, window, sinks: As in `scaled_dot_product_attention`.
        q_norm, k_norm, eps: RMSNorm weights, applied before the rotation: `[D]` to normalize each
            head, or `[heads * D]` to normalize all heads together.
        gate: `[B, L, Hq, Dv]`, in the dtype of `q`. Its sigmoid multiplies the output.
        stream: An MLX stream or device, or None for the default stream.

    Raises:
        TypeError, ValueError: A dtype, shape or option is invalid, or L exceeds the capacity.

    Example:
        >>> q, k, v = mx.split(mx.random.normal((1, 3, 12, 64)), [8, 10], axis=2)
        >>> keys, values = mx.zeros((1, 2, 128, 64)), mx.zeros((1, 2, 128, 64))
        >>> out, keys, values = cached_attention(q, k, v, keys, values, 0)
    """
    return call_op("cached_attention", **locals())
