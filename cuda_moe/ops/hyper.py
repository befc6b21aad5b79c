"""Hyper-connections (mHC): each token has n residual streams, `[..., n, D]`.

n is 1 to 8. Inputs are bfloat16, float16 or float32. Sums of streams have the dtype of `streams`.
The coefficients `pre` and `post` `[..., n]` and `comb` `[..., n, n]` are float32. Every op also
raises `ValueError` for mixed devices, and for an input that requires a gradient.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from cuda_moe.interop import from_numpy
from cuda_moe.ops.dispatch import Operator, OutputSpec
from cuda_moe.weights import Projection, validator
from moe_core import reference
from moe_core.formats import q8_0
from moe_core.validation.hyper import STREAM_COUNT_BY_MIX_WIDTH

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


def repeat(x: Tensor, n: int = 4) -> Tensor:
    """Returns the initial streams `[..., n, D]`, as a broadcast view.

    Args:
        x, n: The embeddings `[..., D]`, and the number of streams.

    Raises:
        TypeError, ValueError: `x` or `n` is invalid.

    Example:
        >>> streams = repeat(torch.randn(3, 64))
    """
    validator.repeat(x, n)
    return x.unsqueeze(-2).expand(*x.shape[:-1], n, -1)


def split(
    mix: Tensor, scale: Tensor, base: Tensor, *, iters: int = 20, eps: float = 1e-6
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the coefficients `pre`, `post` and the Sinkhorn-normalized `comb`.

    Args:
        mix: Their logits, `[..., n * (n + 2)]`.
        scale, base: A multiplier for each of the three, `[3]`, and offsets `[n * (n + 2)]`.
        iters, eps: The number of Sinkhorn iterations, and the term added to `pre` and `comb`.

    Raises:
        TypeError, ValueError: A dtype, shape or option is invalid.

    Example:
        >>> pre, post, comb = split(torch.randn(3, 24), torch.ones(3), torch.zeros(24))
    """
    return _split.call(mix, scale, base, iters, eps)


def head_weights(mix: Tensor, scale: Tensor, base: Tensor, *, eps: float = 1e-6) -> Tensor:
    """Returns `sigmoid(mix * scale + base) + eps`, float32 `[..., n]`, for the final `collapse`.

    Args:
        mix, scale, base, eps: `[..., n]`, a scalar or `[1]`, `[n]`, and a number.

    Raises:
        TypeError, ValueError: A dtype, shape or `eps` is invalid.

    Example:
        >>> weights = head_weights(torch.randn(3, 4), torch.ones(1), torch.zeros(4))
    """
    return _head_weights.call(mix, scale, base, eps)


def collapse(
    streams: Tensor, weights: Tensor, *, norm_weight: Tensor | None = None, norm_eps: float = 1e-6
) -> Tensor:
    """Returns the weighted sum of the streams, `[..., D]`.

    Args:
        streams, weights: `[..., n, D]` and `[..., n]`.
        norm_weight, norm_eps: With `norm_weight` `[D]`, the result is the sum's RMSNorm.

    Raises:
        TypeError, ValueError: A dtype or shape is invalid, or `norm_eps` lacks `norm_weight`.

    Example:
        >>> y = collapse(torch.randn(3, 4, 64), torch.rand(3, 4))
    """
    return _collapse.call(streams, weights, norm_weight, norm_eps)


def split_collapse(
    mix: Tensor,
    streams: Tensor,
    scale: Tensor,
    base: Tensor,
    *,
    weights: Tensor | None = None,
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-6,
    iters: int = 20,
    eps: float = 1e-6,
) -> tuple[Tensor, Tensor | None, Tensor, Tensor, Tensor]:
    """Fuses `split` and `collapse`. Returns the sum, its RMSNorm or None, pre, post and comb.

    Args:
        mix, scale, base, iters, eps: As in `split`.
        streams, weights, norm_weight, norm_eps: As in `collapse`. `weights` defaults to `pre`.

    Raises:
        TypeError, ValueError: As in `split` and `collapse`.

    Example:
        >>> mix, streams = torch.randn(3, 24), torch.randn(3, 4, 64)
        >>> y, _, pre, post, comb = split_collapse(mix, streams, torch.ones(3), torch.zeros(24))
    """
    return _split_collapse.call(
        mix, streams, scale, base, weights, norm_weight, norm_eps, iters, eps
    )


def enter(
    streams: Tensor,
    projection: Projection,
    scale: Tensor,
    base: Tensor,
    *,
    weights: Tensor | None = None,
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-6,
    iters: int = 20,
    eps: float = 1e-6,
) -> tuple[Tensor, Tensor | None, Tensor, Tensor, Tensor]:
    """The pre-mapping of a sub-layer. Returns the five outputs of `split_collapse`.

    Args:
        projection: `[n * (n + 2), n * D]`. The mix is `projection(rms_norm(flattened streams))`.
        streams, scale, base, weights, norm_weight, norm_eps, iters, eps: As in `split_collapse`.

    Raises:
        TypeError, ValueError: A dtype, shape or option is invalid, or `projection` has a bias.

    Example:
        >>> mixing = Projection(torch.randn(24, 256)), torch.ones(3), torch.zeros(24)
        >>> y, _, pre, post, comb = enter(torch.randn(3, 4, 64), *mixing)
    """
    return _enter.call(streams, projection, scale, base, weights, norm_weight, norm_eps, iters, eps)


def expand(
    out: Tensor, streams: Tensor, post: Tensor, comb: Tensor, *, add: Tensor | None = None
) -> Tensor:
    """The post-mapping of a sub-layer. Returns the new streams, `[..., n, D]`.

    Stream j is `post[j] * (out + add)`, plus the sum over i of `comb[i, j] * streams[i]`.

    Args:
        out, add: The sub-layer's output and an optional addend, `[..., D]`.
        streams, post, comb: `[..., n, D]`, `[..., n]` and `[..., n, n]`.

    Raises:
        TypeError, ValueError: A dtype or shape is invalid.

    Example:
        >>> streams = expand(torch.randn(64), torch.randn(4, 64), torch.rand(4), torch.eye(4))
    """
    return _expand.call(out, streams, post, comb, add)


def expand_enter(
    out: Tensor,
    streams: Tensor,
    post: Tensor,
    comb: Tensor,
    projection: Projection,
    scale: Tensor,
    base: Tensor,
    *,
    add: Tensor | None = None,
    weights: Tensor | None = None,
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-6,
    iters: int = 20,
    eps: float = 1e-6,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor, Tensor, Tensor]:
    """Fuses `expand` and `enter`. Returns the new streams, followed by `enter`'s outputs on them.

    Args:
        out, streams, post, comb, add: As in `expand`.
        projection, scale, base, weights, norm_weight, norm_eps, iters, eps: As in `enter`.

    Raises:
        TypeError, ValueError: As in `expand` and `enter`.

    Example:
        >>> inputs = torch.randn(64), torch.randn(4, 64), torch.rand(4), torch.eye(4)
        >>> mixing = Projection(torch.randn(24, 256)), torch.ones(3), torch.zeros(24)
        >>> streams, y, _, pre, post, comb = expand_enter(*inputs, *mixing)
    """
    options = add, weights, norm_weight, norm_eps, iters, eps
    return _expand_enter.call(out, streams, post, comb, projection, scale, base, *options)


def matmul_expand(
    x: Tensor,
    projection: Projection,
    streams: Tensor,
    post: Tensor,
    comb: Tensor,
    *,
    add: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns `expand` of the unrounded `linear(x, projection)`, and that output `[..., D]`.

    Args:
        x, projection: `[..., K]`, whose dtype the second output has, and one matrix `[D, K]`.
        streams, post, comb, add: As in `expand`.

    Raises:
        TypeError, ValueError: A dtype or shape is invalid.

    Example:
        >>> x, weights, streams = torch.randn(64), quantize(torch.randn(8, 64)), torch.randn(4, 8)
        >>> streams, out = matmul_expand(x, weights, streams, torch.rand(4), torch.eye(4))
    """
    return _matmul_expand.call(x, projection, streams, post, comb, add)


def from_q8_0(blocks: np.ndarray) -> Projection:
    """Converts GGUF Q8_0 weights without loss, and returns an 8-bit affine projection on the CPU.

    Args:
        blocks: uint8 `[N, K / 32 * 34]`.

    Raises:
        TypeError, ValueError: The dtype or shape of `blocks` is invalid.

    Example:
        >>> projection = from_q8_0(np.zeros((24, 68), np.uint8))
    """
    return Projection.from_weights(reference.Projection(**q8_0.from_q8_0(blocks)), from_numpy)


def _infer_coefficients(*shape: int) -> list[OutputSpec]:
    return [(shape, torch.float32), (shape, torch.float32), ((*shape, shape[-1]), torch.float32)]


def _infer_split(mix: Tensor, **_: Any) -> list[OutputSpec]:
    return _infer_coefficients(*mix.shape[:-1], STREAM_COUNT_BY_MIX_WIDTH[int(mix.shape[-1])])


def _infer_collapse(streams: Tensor, **_: Any) -> list[OutputSpec]:
    return [((*streams.shape[:-2], streams.shape[-1]), streams.dtype)]


def _infer_enter(streams: Tensor, norm_weight: Tensor | None, **_: Any) -> list[OutputSpec]:
    [y] = _infer_collapse(streams)
    return [y, None if norm_weight is None else y, *_infer_coefficients(*streams.shape[:-1])]


def _infer_expand(streams: Tensor, **_: Any) -> list[OutputSpec]:
    return [(streams.shape, streams.dtype)]


def _infer_matmul_expand(x: Tensor, streams: Tensor, **_: Any) -> list[OutputSpec]:
    return [*_infer_expand(streams), ((*x.shape[:-1], streams.shape[-1]), x.dtype)]


_split = Operator("hyper.split", split, _infer_split, takes_views=True)
_head_weights = Operator(
    "hyper.head_weights",
    head_weights,
    lambda mix, **_: [(mix.shape, torch.float32)],
    takes_views=True,
)
_collapse = Operator("hyper.collapse", collapse, _infer_collapse)
_split_collapse = Operator("hyper.split_collapse", split_collapse, _infer_enter)
_enter = Operator("hyper.enter", enter, _infer_enter)
_expand = Operator("hyper.expand", expand, _infer_expand)
_expand_enter = Operator(
    "hyper.expand_enter", expand_enter, lambda **rest: _infer_expand(**rest) + _infer_enter(**rest)
)
_matmul_expand = Operator("hyper.matmul_expand", matmul_expand, _infer_matmul_expand)
