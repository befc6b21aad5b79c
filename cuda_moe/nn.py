"""Modules for a model of your own."""

from torch import Tensor, nn

from cuda_moe.ops import fused_moe
from cuda_moe.weights import Experts
from moe_core.arrays import check_instance

__all__ = ["MoE"]


class MoE(nn.Module):
    """A sparse expert layer. Calling it with `x`, `ids` and `scores` runs `fused_moe`.

    The weights are in the state dict, and `.to(device)` moves them. They have no gradients.

    Args:
        experts: The routed experts.
        shared: An `Experts` with one expert, which every token uses.
        shared_gate: `[H]`. The shared expert's output is scaled by `sigmoid(x @ shared_gate)`.

    Raises:
        TypeError: `experts` is not an `Experts`. The first call validates the other arguments.

    Example:
        >>> layer = MoE(Experts.synthetic(64, 64, 8, device="cpu"))
        >>> layer(torch.ones(3, 64), *route(torch.randn(3, 8), 2)).shape
        torch.Size([3, 64])
    """

    shared_gate: Tensor | None

    def __init__(
        self, experts: Experts, *, shared: Experts | None = None, shared_gate: Tensor | None = None
    ) -> None:
        check_instance("MoE", "experts", experts, Experts)
        super().__init__()
        self.experts, self.shared = experts, shared
        self.register_buffer("shared_gate", shared_gate)

    def forward(self, x: Tensor, ids: Tensor, scores: Tensor) -> Tensor:
        shared, gate = self.shared, self.shared_gate
        return fused_moe(x, ids, scores, self.experts, shared=shared, shared_gate=gate)
