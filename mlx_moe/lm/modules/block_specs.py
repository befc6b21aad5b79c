"""The sparse MoE blocks that are replaced whole: their children's names, and their routing."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from moe_core.integration.replacement import get_qualified_name

Options = dict[str, Any]


@dataclass(frozen=True)
class BlockSpec:
    get_route_options: Callable[[Any, Any], Options]
    """Takes the block and its router, and returns the arguments of `route` after the logits."""
    router_kind: Literal["linear", "layer", "weight"] = "linear"
    """The router is a linear layer, has one named `layer`, or multiplies by its own `weight`."""
    router: str = "gate"
    switch: str = "switch_mlp"
    shared: str | None = None
    """The shared expert, a SwiGLU MLP. An instance of the block may omit it."""
    shared_gate: str | None = None

    def get_router_layer(self, router: Any) -> Any:
        return router["layer"] if self.router_kind == "layer" else router


def _get_qwen_options(block: Any, _: Any) -> Options:
    return {"k": block.top_k, "normalize": block.norm_topk_prob}


def _get_mixtral_options(block: Any, _: Any) -> Options:
    """A softmax over the top k is the normalized top k of a softmax."""
    return {"k": block.num_experts_per_tok}


def _get_group_options(source: Any) -> Options:
    if source.n_group in (1, source.topk_group):
        return {}
    return {"groups": source.n_group, "top_groups": source.topk_group}


def _get_deepseek_v2_options(_: Any, router: Any) -> Options:
    options = {"k": router.top_k, "normalize": False, "scale": router.routed_scaling_factor}
    if router.topk_method == "group_limited_greedy" and (groups := _get_group_options(router)):
        options |= {**groups, "group_score": "max"}
    return options


def _get_deepseek_v3_options(_: Any, router: Any) -> Options:
    return {
        "k": router.top_k,
        "scoring": "sigmoid",
        "bias": router["e_score_correction_bias"],
        "normalize": bool(router.norm_topk_prob) and router.top_k > 1,
        "scale": router.routed_scaling_factor,
        **_get_group_options(router),
    }


def _get_mistral4_options(block: Any, _: Any) -> Options:
    return {
        "k": block.num_experts_per_tok,
        "normalize": block.args.norm_topk_prob,
        "scale": block.args.routed_scaling_factor,
        **_get_group_options(block.args),
    }


_GRANITE = BlockSpec(lambda _, router: {"k": router.top_k}, "layer", router="router")
_DEEPSEEK_V3 = BlockSpec(_get_deepseek_v3_options, "weight", shared="shared_experts")

# Keyed by class name within mlx_lm.models, since importing every model file would be slow.
BLOCK_SPECS = {
    "deepseek.DeepseekMoE": BlockSpec(
        lambda _, router: {"k": router.top_k, "normalize": False},
        "weight",
        shared="shared_experts",
    ),
    "deepseek_v2.DeepseekV2MoE": BlockSpec(
        _get_deepseek_v2_options, "weight", shared="shared_experts"
    ),
    "deepseek_v3.DeepseekV3MoE": _DEEPSEEK_V3,
    "deepseek_v32.DeepseekV32MoE": _DEEPSEEK_V3,
    "dots1.Dots1MoE": BlockSpec(
        _get_deepseek_v3_options, "weight", switch="experts", shared="shared_experts"
    ),
    "exaone_moe.MoE": _DEEPSEEK_V3,
    "glm4_moe.MoE": _DEEPSEEK_V3,
    "glm4_moe_lite.Glm4MoeLiteMoE": _DEEPSEEK_V3,
    "gpt_oss.MLPBlock": BlockSpec(_get_mixtral_options, router="router", switch="experts"),
    "granitemoe.GraniteMoeMoE": _GRANITE,
    "granitemoehybrid.GraniteMoeHybridMoE": _GRANITE,
    "jamba.JambaSparseMoeBlock": BlockSpec(_get_mixtral_options, router="router"),
    "mellum.MellumSparseMoeBlock": BlockSpec(_get_qwen_options),
    "mimo_v2_flash.MoE": _DEEPSEEK_V3,
    "mistral4.Mistral4MoE": BlockSpec(_get_mistral4_options, shared="shared_experts"),
    "mixtral.MixtralSparseMoeBlock": BlockSpec(_get_mixtral_options),
    "olmoe.OlmoeSparseMoeBlock": BlockSpec(_get_qwen_options),
    "qwen2_moe.Qwen2MoeSparseMoeBlock": BlockSpec(
        lambda block, _: {"k": block.top_k, "normalize": False},
        shared="shared_expert",
        shared_gate="shared_expert_gate",
    ),
    "qwen3_moe.Qwen3MoeSparseMoeBlock": BlockSpec(_get_qwen_options),
    "qwen3_next.Qwen3NextSparseMoeBlock": BlockSpec(
        _get_qwen_options, shared="shared_expert", shared_gate="shared_expert_gate"
    ),
}


def get_block_spec(cls: type) -> BlockSpec:
    """Returns the spec of a class in `BLOCK_SPECS`, or of a subclass of one."""
    names = (get_qualified_name(base).removeprefix("mlx_lm.models.") for base in cls.__mro__)
    return next(BLOCK_SPECS[name] for name in names if name in BLOCK_SPECS)
