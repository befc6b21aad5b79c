"""Rotary position embeddings (RoPE), and attention with or without a KV cache.

Tensors are bfloat16, float16 or float32 unless stated, and strided views are read without a copy.
Every op also raises `ValueError` for mixed devices, and for an input that requires a gradient.
"""

from functools import partial
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from cuda_moe.ops.dispatch import Operator, OutputSpec


def rope(
    x: Tensor,
    offset: int | Tensor,
    frequencies: Tensor,
    *,
    interleaved: bool = False,
    scale: float = 1.0,
) -> Tensor:
    """Returns `x` with the first R values of each head rotated by the token's position.

    Args:
        x: `[B, heads, L, D]`.
        offset: The position of the first token: an int, or integers `[B]`.
        frequencies: float32 `[R / 2]`, in radians per position. R is at most D.
        interleaved: Whether pair i is values 2i and 2i + 1 (GPT-J), not i and i + R / 2 (NeoX).
        scale: Multiplies the rotated values, as YaRN's attention factor does.

    Raises:
        TypeError, ValueError: A dtype, shape or option is invalid.

    Example:
        >>> frequencies = 10000 ** -(torch.arange(32) / 32)
        >>> q = rope(torch.randn(1, 4, 3, 64), 100, frequencies)
    """
    if isinstance(offset, Integral) and not isinstance(offset, bool) and isinstance(x, Tensor):
        # As a tensor, the offset stays out of the launch cache's key.
        offset = x.new_full(x.shape[:1], offset, dtype=torch.int64)
    return _rope.call(x, offset, frequencies, interleaved, scale)


def scaled_dot_product_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    mask: Tensor | None = None,
    causal: bool = False,
    window: int | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Returns `softmax(scale * q @ k.T + mask) @ v`, as `[B, Hq, L, Dv]`.

    A query that sees no key gives zeros.

    Args:
        q, k, v: `[B, Hq, L, D]`, `[B, Hkv, S, D]` and `[B, Hkv, S, Dv]`, in one dtype. Hq is a
            multiple of Hkv (grouped-query attention). D and Dv are multiples of 8, up to 256.
        scale: By default `D ** -0.5`.
        mask: Broadcasts to `[B, Hq, L, S]`. Booleans select the visible keys, and floats are added.
        causal: Whether query i sees only the keys up to `S - L + i`.
        window: With `causal`, each query sees only its last `window` keys (a sliding window).
        sinks: Attention sinks `[Hq]`: one more logit per head in the softmax, with no value.

    Raises:
        TypeError, ValueError: A dtype, shape or option is invalid.

    Example:
        >>> q, (k, v) = torch.randn(1, 8, 3, 64), torch.randn(2, 1, 2, 10, 64)
        >>> out = scaled_dot_product_attention(q, k, v, causal=True)
    """
    return _scaled_dot_product_attention.call(q, k, v, scale, mask, causal, window, sinks)


def cached_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    positions: Tensor,
    *,
    frequencies: Tensor | None = None,
    interleaved: bool = False,
    rope_scale: float = 1.0,
    scale: float | None = None,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    eps: float = 1e-6,
    window: int | None = None,
    sinks: Tensor | None = None,
    gate: Tensor | None = None,
) -> Tensor:
    """Normalizes and rotates q and k, appends k and v to the caches in place, and attends causally.

    Returns `[B, L, Hq * Dv]`. Positions are read on the device, so one CUDA graph serves every
    context length. Token t of sequence b is at `positions[b] + t`. A token at a negative position
    is padding: it writes nothing and gives zeros. A token past the capacity writes nothing and
    gives NaN, since an error would need a host sync.

    Args:
        q, k, v: `[B, L, Hq, D]`, `[B, L, Hkv, D]` and `[B, L, Hkv, Dv]`, in one dtype. They may be
            views of one projection's output. Hq is a multiple of Hkv. D and Dv are multiples of 8,
            up to 256.
        key_cache, value_cache: `[B, Hkv, capacity, D]` and `[B, Hkv, capacity, Dv]`, in that dtype.
            Rows after the last token may hold anything.
        positions: Integers `[B]`: the number of cached tokens, or minus the number of padding
            tokens before a prompt. The caller advances them.
        frequencies, interleaved, rope_scale: As in `rope`. Without `frequencies`, nothing rotates.
        scale, window, sinks: As in `scaled_dot_product_attention`.
        q_norm, k_norm, eps: RMSNorm weights, applied before the rotation: `[D]` to normalize each
            head, or `[heads * D]` to normalize all heads together.
        gate: `[B, L, Hq, Dv]`, in the dtype of `q`. Its sigmoid multiplies the output.

    Raises:
        TypeError, ValueError: A dtype, shape or option is invalid, L exceeds the capacity, or the
            caches are broadcast or are one tensor.

    Example:
        >>> q, k, v = torch.randn(1, 3, 12, 64).split([8, 2, 2], dim=2)
        >>> keys, values = torch.empty(2, 1, 2, 128, 64)
        >>> out = cached_attention(q, k, v, keys, values, torch.tensor([0]))
    """
    if key_cache is value_cache and isinstance(key_cache, Tensor):
        raise ValueError("[cached_attention] key_cache and value_cache are the same tensor.")
    inputs, rotation = (q, k, v, key_cache, value_cache), (frequencies, interleaved, rope_scale)
    return _cached_attention.call(
        *inputs, positions, *rotation, scale, q_norm, k_norm, eps, window, sinks, gate
    )


def _infer_attention(q: Tensor, v: Tensor, **_: Any) -> list[OutputSpec]:
    return [((*q.shape[:3], v.shape[3]), q.dtype)]


def _infer_cached_attention(q: Tensor, v: Tensor, **_: Any) -> list[OutputSpec]:
    return [((*q.shape[:2], q.shape[2] * v.shape[3]), q.dtype)]


_create_operator = partial(Operator, takes_views=True)
_rope = _create_operator("rope", rope, lambda x, **_: [(x.shape, x.dtype)])
_scaled_dot_product_attention = _create_operator(
    "scaled_dot_product_attention", scaled_dot_product_attention, _infer_attention
)
_cached_attention = _create_operator(
    "cached_attention",
    cached_attention,
    _infer_cached_attention,
    mutated=("key_cache", "value_cache"),
)
