"""Hyper-connections: each token has n residual streams, `[..., n, D]`."""

from typing import Any

import numpy as np

from moe_core.reference.functions import rms_norm, sigmoid, softmax, to_float64
from moe_core.reference.layers import linear
from moe_core.reference.weights import Projection


def repeat(x: np.ndarray, n: int = 4) -> np.ndarray:
    return np.repeat(to_float64(x)[..., None, :], n, -2)


def split(
    mix: np.ndarray, scale: np.ndarray, base: np.ndarray, *, iters: int = 20, eps: float = 1e-6
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    n = round((mix.shape[-1] + 1) ** 0.5) - 1
    logits = to_float64(mix) * np.repeat(to_float64(scale), [n, n, n * n]) + to_float64(base)
    pre, post, square = np.split(logits, [n, 2 * n], -1)
    comb = softmax(square.reshape(*mix.shape[:-1], n, n)) + eps
    for axis in [-2, *[-1, -2] * (iters - 1)]:
        comb /= comb.sum(axis, keepdims=True) + eps
    return sigmoid(pre) + eps, 2 * sigmoid(post), comb


def head_weights(
    mix: np.ndarray, scale: np.ndarray, base: np.ndarray, *, eps: float = 1e-6
) -> np.ndarray:
    return sigmoid(to_float64(mix) * to_float64(scale) + to_float64(base)) + eps


def collapse(
    streams: np.ndarray,
    weights: np.ndarray,
    *,
    norm_weight: np.ndarray | None = None,
    norm_eps: float = 1e-6,
) -> np.ndarray:
    y = np.einsum("...i,...id->...d", to_float64(weights), to_float64(streams))
    return y if norm_weight is None else rms_norm(y, norm_eps) * to_float64(norm_weight)


def split_collapse(
    mix: np.ndarray,
    streams: np.ndarray,
    scale: np.ndarray,
    base: np.ndarray,
    *,
    weights: np.ndarray | None = None,
    norm_weight: np.ndarray | None = None,
    norm_eps: float = 1e-6,
    **options: Any,
) -> tuple[Any, ...]:
    pre, post, comb = split(mix, scale, base, **options)
    selected = pre if weights is None else weights
    normed = collapse(streams, selected, norm_weight=norm_weight, norm_eps=norm_eps)
    return collapse(streams, selected), None if norm_weight is None else normed, pre, post, comb


def enter(
    streams: np.ndarray,
    projection: Projection,
    scale: np.ndarray,
    base: np.ndarray,
    *,
    norm_eps: float = 1e-6,
    **options: Any,
) -> tuple[Any, ...]:
    flat = to_float64(streams).reshape(*streams.shape[:-2], projection.input_dims)
    mix = linear(rms_norm(flat, norm_eps), projection)
    return split_collapse(mix, streams, scale, base, norm_eps=norm_eps, **options)


def expand(
    out: np.ndarray,
    streams: np.ndarray,
    post: np.ndarray,
    comb: np.ndarray,
    *,
    add: np.ndarray | None = None,
) -> np.ndarray:
    block = to_float64(out) if add is None else to_float64(out) + to_float64(add)
    mixed = np.einsum("...ij,...id->...jd", to_float64(comb), to_float64(streams))
    return to_float64(post)[..., None] * block[..., None, :] + mixed


def expand_enter(
    out: np.ndarray,
    streams: np.ndarray,
    post: np.ndarray,
    comb: np.ndarray,
    projection: Projection,
    scale: np.ndarray,
    base: np.ndarray,
    *,
    add: np.ndarray | None = None,
    **options: Any,
) -> tuple[Any, ...]:
    expanded = expand(out, streams, post, comb, add=add)
    return expanded, *enter(expanded, projection, scale, base, **options)


def matmul_expand(
    x: np.ndarray,
    projection: Projection,
    streams: np.ndarray,
    post: np.ndarray,
    comb: np.ndarray,
    *,
    add: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    out = linear(x, projection)
    return expand(out, streams, post, comb, add=add), out
