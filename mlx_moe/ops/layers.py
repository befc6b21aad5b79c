"""The ops that make up a decoder layer, apart from attention."""

from typing import Any

import mlx.core as mx

from mlx_moe.devices import Stream
from mlx_moe.extension import native
from mlx_moe.ops.dispatch import call_op, validate_call
from mlx_moe.ops.moe import AnyExperts, fused_moe
from mlx_moe.ops.routing import route
from mlx_moe.weights import Experts, Projection


def rms_norm(
    x: mx.array, weight: mx.array | None = None, eps: float = 1e-6, *, stream: Stream = None
) -> mx.array:
    """Returns `x / sqrt(mean(x ** 2) + eps) * weight` over the last axis, in the dtype of `x`.

    Args:
        x, weight: Float `[..., H]` and `[H]`. Their dtypes may differ.
        eps: A number that is not negative.
        stream: An MLX stream or device, or None for the default stream.

    Raises:
        TypeError, ValueError: A dtype, shape or `eps` is invalid.

    Example:
        >>> y = rms_norm(mx.random.normal((3, 64)), mx.ones(64))
    """
    return call_op("rms_norm", **locals())


def linear(
    x: mx.array,
    projection: Projection,
    *,
    norm_weight: mx.array | None = None,
    eps: float = 1e-6,
    residual: mx.array | None = None,
    scale: float = 1.0,
    out_dtype: mx.Dtype | None = None,
    stream: Stream = None,
) -> mx.array:
    """Returns `residual + scale * (x @ W.T + bias)`, `[..., N]`: a quantized linear layer.

    Args:
        x, projection: Float `[..., K]`, and one matrix `[N, K]` in any format.
        norm_weight, eps: With a float `[K]`, `rms_norm(x, norm_weight, eps)` replaces `x`.
        residual, scale: An optional float `[..., N]`, and a number.
        out_dtype: The dtype of `x` by default, or float32.
        stream: An MLX stream or device, or None for the default stream.

    Raises:
        TypeError, ValueError: A dtype or shape is invalid, or `projection` has several matrices.

    Example:
        >>> y = linear(mx.random.normal((3, 64)), quantize(mx.random.normal((32, 64))))
    """
    return call_op("linear", **locals())


def moe_block(
    x: mx.array,
    router: Projection,
    experts: AnyExperts,
    k: int,
    *,
    scoring: str = "softmax",
    bias: mx.array | None = None,
    groups: int | None = None,
    top_groups: int | None = None,
    group_score: str = "top2",
    normalize: bool = True,
    scale: float = 1.0,
    shared: Experts | None = None,
    shared_gate: mx.array | None = None,
    norm_weight: mx.array | None = None,
    eps: float = 1e-6,
    residual: mx.array | None = None,
    stream: Stream = None,
) -> mx.array:
    """Applies a sparse MoE block with its router, and returns `[..., H]` in the dtype of `x`.

    It is `residual + fused_moe(x, *route(linear(x, router), k), experts)`, with float32 logits.

    Args:
        x, router: Float hidden states `[..., H]`, and one matrix `[E, H]` in any format.
        experts, shared, shared_gate: As in `fused_moe`.
        k, scoring, bias, groups, top_groups, group_score, normalize, scale: As in `route`.
        norm_weight, eps: With a float `[H]`, `rms_norm(x, norm_weight, eps)` replaces `x`.
        residual: An optional float `[..., H]`.
        stream: An MLX stream or device, or None for the default stream.

    Raises:
        TypeError, ValueError: A dtype, shape or option is invalid.

    Example:
        >>> x, experts = mx.random.normal((3, 64)), Experts.synthetic(64, 64, 8)
        >>> router = Projection(mx.random.normal((8, 64)))
        >>> y = moe_block(x, router, experts, 2, norm_weight=mx.ones(64), residual=x)
    """
    if type(experts) is Experts:
        return call_op("moe_block", **locals())
    return _compose_moe_block(**locals())


def get_addend_dtype(stream: Stream = None) -> mx.Dtype | None:
    """The `out_dtype` in which a resident `moe_block` adds the experts' output to its residual."""
    return None if native.get_backend(stream) is native.Backend.cpu else mx.float32


def _compose_moe_block(stream: Stream, **arguments: Any) -> mx.array:
    """Offloaded and sharded experts need the ids before their kernels start."""
    validate_call("moe_block", arguments)
    x, router, experts, k, *_, shared, shared_gate, norm_weight, eps, residual = arguments.values()
    routing = dict(list(arguments.items())[4:-5])
    h = x if norm_weight is None else rms_norm(x, norm_weight, eps, stream=stream)
    logits = linear(h, router, out_dtype=mx.float32, stream=stream)
    ids, scores = route(logits, k, **routing, stream=stream)
    options = {"shared": shared, "shared_gate": shared_gate, "stream": stream}
    if residual is None:
        return fused_moe(h, ids, scores, experts, **options)
    y = fused_moe(h, ids, scores, experts, out_dtype=get_addend_dtype(stream), **options)
    return mx.add(y, residual, stream=stream).astype(x.dtype, stream=stream)
