"""Modules for a model of your own."""

import mlx.core as mx
from mlx import nn

from mlx_moe.ops.moe import fused_moe
from mlx_moe.weights import Experts
from moe_core.arrays import check_instance

__all__ = ["MoE"]


class MoE(nn.Module):
    """A sparse expert layer. Calling it with `x`, `ids` and `scores` runs `fused_moe`.

    The weights are frozen parameters, which the parent module saves, loads and updates.

    Args:
        experts: The routed experts.
        shared: An `Experts` with one expert, which every token uses.
        shared_gate: `[H]`. The shared expert's output is scaled by `sigmoid(x @ shared_gate)`.

    Raises:
        TypeError: `experts` is not an `Experts`. The first call validates the other arguments.

    Example:
        >>> layer = MoE(Experts.synthetic(64, 64, 8))
        >>> layer(mx.ones((3, 64)), *route(mx.random.normal((3, 8)), 2)).shape
        (3, 64)
    """

    def __init__(
        self,
        experts: Experts,
        *,
        shared: Experts | None = None,
        shared_gate: mx.array | None = None,
    ) -> None:
        check_instance("MoE", "experts", experts, Experts)
        super().__init__()
        self.experts, self.shared, self.shared_gate = experts, shared, shared_gate
        self.freeze()

    def __call__(self, x: mx.array, ids: mx.array, scores: mx.array) -> mx.array:
        shared, gate = self.shared, self.shared_gate
        return fused_moe(x, ids, scores, self.experts, shared=shared, shared_gate=gate)
