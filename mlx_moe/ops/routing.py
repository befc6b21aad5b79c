"""The router: from logits to the `ids` and `scores` that the expert ops take."""

import mlx.core as mx

from mlx_moe.devices import Stream
from mlx_moe.ops.dispatch import call_op


def route(
    logits: mx.array,
    k: int,
    *,
    scoring: str = "softmax",
    bias: mx.array | None = None,
    groups: int | None = None,
    top_groups: int | None = None,
    group_score: str = "top2",
    normalize: bool = True,
    scale: float = 1.0,
    stream: Stream = None,
) -> tuple[mx.array, mx.array]:
    """Top-k gating. Returns int32 expert ids and float32 routing weights, `[..., k]`, best first.

    Args:
        logits: bfloat16, float16 or float32 `[..., E]`, with E up to 4,096.
        k: The number of experts per token. Ties go to the lowest id.
        scoring: "softmax", "sigmoid" or "sqrtsoftplus".
        bias: Float `[E]`, which is added for the ranking but not to the returned scores.
        groups, top_groups: Selects only from the best `top_groups` of `groups` equal ranges of ids.
        group_score: Ranks a group by the sum of its two best scores ("top2") or its best ("max").
        normalize, scale: Whether to divide the k scores by their sum, and a final multiplier.
        stream: An MLX stream or device, or None for the default stream.

    Raises:
        TypeError, ValueError: A dtype, shape or option is invalid.

    Example:
        >>> route(mx.array([0.0, 2.0, 1.0]), 2)[0]
        array([1, 2], dtype=int32)
    """
    return call_op("route", **locals())
