"""The router: from logits to the `ids` and `scores` that the expert ops take."""

from typing import Any

import torch
from torch import Tensor

from cuda_moe.ops.dispatch import Operator, OutputSpec
from cuda_moe.weights import validator


def route(
    logits: Tensor,
    k: int,
    *,
    scoring: str = "softmax",
    bias: Tensor | None = None,
    groups: int | None = None,
    top_groups: int | None = None,
    group_score: str = "top2",
    normalize: bool = True,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Top-k gating. Returns int32 expert ids and float32 routing weights, `[..., k]`, best first.

    Args:
        logits: bfloat16, float16 or float32 `[..., E]`, with E up to 4,096.
        k: The number of experts per token. Ties go to the lowest id.
        scoring: "softmax", "sigmoid" or "sqrtsoftplus".
        bias: Float `[E]`, which is added for the ranking but not to the returned scores.
        groups, top_groups: Selects only from the best `top_groups` of `groups` equal ranges of ids.
        group_score: Ranks a group by the sum of its two best scores ("top2") or its best ("max").
        normalize, scale: Whether to divide the k scores by their sum, and a final multiplier.

    Raises:
        TypeError, ValueError: A dtype, shape or option is invalid, or `logits` requires a gradient.

    Example:
        >>> route(torch.tensor([0.0, 2.0, 1.0]), 2)[0]
        tensor([1, 2], dtype=torch.int32)
    """
    options = scoring, bias, groups, top_groups, group_score, normalize, scale
    return _route.call(torch.int32, torch.float32, logits, k, *options)


def route_with_dtypes(
    id_dtype: torch.dtype,
    score_dtype: torch.dtype,
    logits: Tensor,
    k: int,
    scoring: str = "softmax",
    bias: Tensor | None = None,
    groups: int | None = None,
    top_groups: int | None = None,
    group_score: str = "top2",
    normalize: bool = True,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """`route` for integrations whose model code expects other dtypes. It saves two casts."""
    options = scoring, bias, groups, top_groups, group_score, normalize, scale
    return _route.call(id_dtype, score_dtype, logits, k, *options)


def _infer_route(
    id_dtype: Any, score_dtype: Any, logits: Any, k: int, **_: Any
) -> list[OutputSpec]:
    return [((*logits.shape[:-1], k), dtype) for dtype in (id_dtype, score_dtype)]


_route = Operator(
    "route",
    route_with_dtypes,
    _infer_route,
    check=lambda id_dtype, score_dtype, **arguments: validator.route(**arguments),
)
