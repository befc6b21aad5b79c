"""Rotary position embeddings and softmax attention."""

import numpy as np

from moe_core.reference.functions import rms_norm, sigmoid, to_float64


def rope(
    x: np.ndarray,
    offset: int | np.ndarray,
    frequencies: np.ndarray,
    *,
    interleaved: bool = False,
    scale: float = 1.0,
) -> np.ndarray:
    positions = np.reshape(offset, (-1, 1, 1, 1)) + np.arange(x.shape[2])[:, None]
    first = np.arange(len(frequencies)) * (2 if interleaved else 1)
    second = first + (1 if interleaved else len(frequencies))
    out = to_float64(x)
    rotations = scale * np.exp(1j * positions * to_float64(frequencies))
    pairs = (out[..., first] + 1j * out[..., second]) * rotations
    out[..., first], out[..., second] = pairs.real, pairs.imag
    return out


def scaled_dot_product_attention(
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    *,
    scale: float | None = None,
    mask: np.ndarray | None = None,
    causal: bool = False,
    window: int | None = None,
    sinks: np.ndarray | None = None,
) -> np.ndarray:
    """A query that sees no key gives zeros."""
    (_, heads, length, size), key_count = q.shape, k.shape[2]
    k, v = (np.repeat(to_float64(a), heads // a.shape[1], 1) for a in (k, v))
    scores = to_float64(q) @ k.swapaxes(2, 3) * (size**-0.5 if scale is None else scale)
    if mask is not None:
        is_boolean = mask.dtype == bool
        scores = np.where(mask, scores, -np.inf) if is_boolean else scores + to_float64(mask)
    if causal:
        distance = np.arange(key_count - length, key_count)[:, None] - np.arange(key_count)
        scores = np.where((distance >= 0) & (distance < (window or key_count)), scores, -np.inf)
    # A sink is one more logit, whose value is zero.
    sink = -np.inf if sinks is None else to_float64(sinks)[:, None, None]
    peak = np.maximum(scores.max(-1, keepdims=True, initial=np.finfo(np.float64).min), sink)
    weights = np.exp(scores - peak)
    return weights @ v / np.maximum(weights.sum(-1, keepdims=True) + np.exp(sink - peak), 1)


def cached_attention(
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    key_cache: np.ndarray,
    value_cache: np.ndarray,
    positions: np.ndarray,
    *,
    frequencies: np.ndarray | None = None,
    interleaved: bool = False,
    rope_scale: float = 1.0,
    scale: float | None = None,
    q_norm: np.ndarray | None = None,
    k_norm: np.ndarray | None = None,
    eps: float = 1e-6,
    window: int | None = None,
    sinks: np.ndarray | None = None,
    gate: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the output and both updated caches. New keys are rounded to the cache's dtype."""
    (batch, length, heads, _), capacity = q.shape, key_cache.shape[2]
    q, k, v = (
        a.swapaxes(1, 2) for a in (_normalize(q, q_norm, eps), _normalize(k, k_norm, eps), v)
    )
    if frequencies is not None:
        q, k = (
            rope(a, positions, frequencies, interleaved=interleaved, scale=rope_scale)
            for a in (q, k)
        )
    keys, values = key_cache.copy(), value_cache.copy()
    out = np.zeros((batch, heads, length, v.shape[3]))
    for b, position in enumerate(positions.tolist()):
        first, stop = (min(max(index - position, 0), length) for index in (0, capacity))
        out[b, :, stop:] = np.nan  # Past the capacity. Tokens before `first` are padding.
        if first < stop:
            tokens, rows = slice(first, stop), slice(position + first, position + stop)
            keys[b, :, rows], values[b, :, rows] = k[b, :, tokens], v[b, :, tokens]
            context = keys[b, None, :, : rows.stop], values[b, None, :, : rows.stop]
            out[b, None, :, tokens] = scaled_dot_product_attention(
                q[b, None, :, tokens],
                *context,
                scale=scale,
                causal=True,
                window=window,
                sinks=sinks,
            )
            if gate is not None:
                out[b, :, tokens] *= sigmoid(to_float64(gate[b, tokens])).swapaxes(0, 1)
    merged = out.swapaxes(1, 2).reshape(batch, length, heads * v.shape[3])
    return merged, to_float64(keys), to_float64(values)


def _normalize(x: np.ndarray, weight: np.ndarray | None, eps: float) -> np.ndarray:
    """The length of `weight` selects an RMSNorm of each head, or of all heads together."""
    if weight is None:
        return x
    rows = to_float64(x).reshape(-1, len(weight))
    return (rms_norm(rows, eps) * to_float64(weight)).reshape(x.shape)
