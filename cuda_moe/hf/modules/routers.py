"""transformers' routers, as a matmul and one routing kernel. Outputs keep the upstream dtypes."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from cuda_moe.hf.modules.replacement import (
    TEST_HIDDEN_SIZE,
    TorchReplacement,
    copy_module,
    sample_normal,
)
from cuda_moe.ops.routing import route_with_dtypes

_TEST_TOKEN_COUNT = 16


class Router(TorchReplacement):
    """Takes the softmax over the top-k logits, or over all logits."""

    weight: Any
    top_k: Any
    has_reversed_outputs = False
    upstream_names: ClassVar[tuple[str, ...]] = (
        "GptOssTopKRouter",
        "OlmoeTopKRouter",
        "Qwen2MoeTopKRouter",
        "Qwen3MoeTopKRouter",
        "Qwen3NextTopKRouter",
        "Qwen3_5MoeTopKRouter",
    )

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, ...]:
        if not self.can_use_ops(hidden_states, self.weight):
            return self.run_upstream(hidden_states)
        x = hidden_states.reshape(-1, hidden_states.shape[-1])
        logits = self._compute_logits(x)
        dtypes = torch.int64, self._get_score_dtype(x, logits)
        ids, scores = route_with_dtypes(*dtypes, logits, self.top_k, **self.get_route_options())
        return (logits, scores, ids)[:: -1 if self.has_reversed_outputs else 1]

    def _compute_logits(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x, self.weight, getattr(self, "bias", None))

    def _get_score_dtype(self, x: Tensor, logits: Tensor) -> torch.dtype:
        return logits.dtype

    def get_route_options(self) -> dict[str, Any]:
        return {"normalize": bool(getattr(self, "norm_topk_prob", True))}

    @classmethod
    def create_test_module(cls, module: Any) -> nn.Module:
        expert_count = len(module.weight)
        factories = {
            "weight": lambda _: (
                sample_normal("router", expert_count, TEST_HIDDEN_SIZE) / TEST_HIDDEN_SIZE**0.5
            ),
            "bias": lambda _: sample_normal("bias", expert_count),
            "e_score_correction_bias": lambda _: sample_normal("selection", expert_count) / 8,
        }
        return copy_module(module, factories, hidden_dim=TEST_HIDDEN_SIZE)

    @classmethod
    def run_test_module(cls, module: Any) -> list[Tensor]:
        """Sorts ids and scores by id, since an upstream router may return them in any order."""
        outputs = list(module.forward(2 * sample_normal("x", _TEST_TOKEN_COUNT, TEST_HIDDEN_SIZE)))
        [ids] = (output for output in outputs if not output.is_floating_point())
        scores = outputs[1]
        outputs[1] = scores.gather(-1, ids.argsort())
        return [output.sort().values if output is ids else output for output in outputs]


class MixtralRouter(Router):
    upstream_names = ("MixtralTopKRouter",)

    def _get_score_dtype(self, x: Tensor, logits: Tensor) -> torch.dtype:
        return torch.float32


class GraniteRouter(Router):
    upstream_names = tuple(f"GraniteMoe{infix}TopKRouter" for infix in ("", "Hybrid", "Shared"))

    def _compute_logits(self, x: Tensor) -> Tensor:
        return super()._compute_logits(x).float()

    def _get_score_dtype(self, x: Tensor, logits: Tensor) -> torch.dtype:
        return x.dtype


class ReversedGraniteRouter(GraniteRouter):
    has_reversed_outputs = True  # In transformers 5.17.


class GroupedRouter(Router):
    upstream_names = ("DeepseekV3TopkRouter", "Glm4MoeLiteTopkRouter", "Glm4MoeTopkRouter")

    def _compute_logits(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x.float(), self.weight.float())

    def get_route_options(self) -> dict[str, Any]:
        return super().get_route_options() | {
            "scoring": "sigmoid",
            "bias": self.e_score_correction_bias,
            "groups": self.num_group,
            "top_groups": self.topk_group,
            "scale": self.routed_scaling_factor,
        }


class DeepseekV4Router(Router):
    upstream_names = ("DeepseekV4TopKRouter",)

    def get_route_options(self) -> dict[str, Any]:
        bias, scale = self.e_score_correction_bias, self.routed_scaling_factor
        return {"scoring": "sqrtsoftplus", "bias": bias, "scale": scale}


ROUTERS: tuple[type[Router], ...] = (Router, *Router.__subclasses__(), ReversedGraniteRouter)
