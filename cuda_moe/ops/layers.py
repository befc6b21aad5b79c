"""The ops that make up a decoder layer, apart from attention."""

from typing import Any

import torch
from torch import Tensor

from cuda_moe.backends.cuda.heuristics import should_use_cublas
from cuda_moe.ops.dispatch import Operator
from cuda_moe.ops.moe import dequantize_to, fused_moe
from cuda_moe.ops.routing import route_with_dtypes
from cuda_moe.ops.schema import AnyExperts
from cuda_moe.weights import Experts, Projection


def rms_norm(x: Tensor, weight: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    """Returns `x / sqrt(mean(x ** 2) + eps) * weight` over the last axis, in the dtype of `x`.

    Args:
        x, weight: Float `[..., H]` and `[H]`. Their dtypes may differ.
        eps: A number that is not negative.

    Raises:
        TypeError, ValueError: A dtype, shape or `eps` is invalid.

    Example:
        >>> y = rms_norm(torch.randn(3, 64), torch.ones(64))
    """
    return _rms_norm.call(x, weight, eps)


def linear(
    x: Tensor,
    projection: Projection,
    *,
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    residual: Tensor | None = None,
    scale: float = 1.0,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Returns `residual + scale * (x @ W.T + bias)`, `[..., N]`: a quantized linear layer.

    Args:
        x, projection: Float `[..., K]`, and one matrix `[N, K]` in any format.
        norm_weight, eps: With a float `[K]`, `rms_norm(x, norm_weight, eps)` replaces `x`.
        residual, scale: An optional float `[..., N]`, and a number.
        out_dtype: The dtype of `x` by default, or float32.

    Raises:
        TypeError, ValueError: A dtype or shape is invalid, or `projection` has several matrices.

    Example:
        >>> y = linear(torch.randn(3, 64), quantize(torch.randn(32, 64)))
    """
    return _linear.call(x, projection, norm_weight, eps, residual, scale, out_dtype)


def moe_block(
    x: Tensor,
    router: Projection,
    experts: AnyExperts,
    k: int,
    *,
    scoring: str = "softmax",
    bias: Tensor | None = None,
    groups: int | None = None,
    top_groups: int | None = None,
    group_score: str = "top2",
    normalize: bool = True,
    scale: float = 1.0,
    shared: Experts | None = None,
    shared_gate: Tensor | None = None,
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    residual: Tensor | None = None,
) -> Tensor:
    """Applies a sparse MoE block with its router, and returns `[..., H]` in the dtype of `x`.

    It is `residual + fused_moe(x, *route(linear(x, router), k), experts)`, with float32 logits.

    Args:
        x, router: Float hidden states `[..., H]`, and one matrix `[E, H]` in any format.
        experts, shared, shared_gate: As in `fused_moe`.
        k, scoring, bias, groups, top_groups, group_score, normalize, scale: As in `route`.
        norm_weight, eps: With a float `[H]`, `rms_norm(x, norm_weight, eps)` replaces `x`.
        residual: An optional float `[..., H]`.

    Raises:
        TypeError, ValueError: A dtype, shape or option is invalid.

    Example:
        >>> x, experts = torch.randn(3, 64), Experts.synthetic(64, 64, 8, device="cpu")
        >>> router = Projection(torch.randn(8, 64))
        >>> y = moe_block(x, router, experts, 2, norm_weight=torch.ones(64), residual=x)
    """
    routing = k, scoring, bias, groups, top_groups, group_score, normalize, scale
    values = x, router, experts, *routing, shared, shared_gate, norm_weight, eps, residual
    if type(experts) is Experts:
        return _moe_block.call(*values)
    # Offloaded and sharded experts need the ids before their kernels start.
    _moe_block.check_arguments(values)
    h = x if norm_weight is None else rms_norm(x, norm_weight, eps)
    logits = linear(h, router, out_dtype=torch.float32)
    ids, scores = route_with_dtypes(torch.int32, torch.float32, logits, *routing)
    y = fused_moe(h, ids, scores, experts, shared=shared, shared_gate=shared_gate)
    return y if residual is None else y.add_(residual)


def _select_linear(x: Tensor, projection: Any, residual: Any, out_dtype: Any, **_: Any) -> Any:
    has_one_dtype = out_dtype in (None, x.dtype) and (residual is None or residual.dtype is x.dtype)
    uses_cublas = x.is_cuda and should_use_cublas(x.shape[:-1].numel(), x.dtype, projection.mlp)
    return _run_cublas if uses_cublas and has_one_dtype else None


def _run_cublas(
    x: Tensor,
    projection: Projection,
    norm_weight: Any,
    eps: float,
    residual: Any,
    scale: float,
    _: Any,
) -> Tensor:
    weight, bias = projection.weight, projection.bias
    if projection.format.is_quantized:
        weight = dequantize_to(projection, x.dtype)
    x = x if norm_weight is None else rms_norm(x, norm_weight, eps)
    row_count, column_count = weight.shape[-2:]
    out = x.new_empty(*x.shape[:-1], row_count)
    addend = rows = out.view(-1, row_count)
    beta, scale = 0.0, float(scale)
    if residual is not None:
        addend, beta = residual.view_as(rows), 1
    elif bias is not None and bias.dtype is x.dtype:
        addend, beta, bias = bias.view(-1), scale, None
    # Autocast leaves a call with `out` alone.
    matrices = x.view(-1, column_count), weight.view(row_count, column_count).T
    torch.addmm(addend, *matrices, beta=beta, alpha=scale, out=rows)
    return out if bias is None else out.add_(bias.view(-1), alpha=scale)


_rms_norm = Operator("rms_norm", rms_norm, lambda x, **_: [(x.shape, x.dtype)])
_linear = Operator(
    "linear",
    linear,
    lambda x, projection, out_dtype, **_: [
        ((*x.shape[:-1], projection.shape[-2]), out_dtype or x.dtype)
    ],
    select_composition=_select_linear,
)
_moe_block = Operator("moe_block", moe_block, lambda x, **_: [(x.shape, x.dtype)])
