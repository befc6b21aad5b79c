"""Reads the expert settings from a model config."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from moe_core.activations import Activation

_TOP_K_KEYS = (
    *("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "experts_per_token"),
    *("moe_top_k", "moe_topk", "moe_k"),
)
_EXPERT_COUNT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")

# `hidden_act` alone is not enough: gpt-oss declares "silu", but clamps and scales it.
_SWIGLU_MODEL_TYPES = {
    *("Klear", "afmoe", "bailing_hybrid", "bailing_moe", "bailing_moe_linear", "deepseek"),
    *("deepseek_v2", "deepseek_v3", "deepseek_v32", "dots1", "ernie4_5_moe", "exaone_moe"),
    *("glm4_moe", "glm4_moe_lite", "granitemoe", "granitemoehybrid", "hunyuan", "jamba", "kimi_k2"),
    *("kimi_linear", "laguna", "lfm2_moe", "llama4_text", "longcat_flash", "mellum", "minimax"),
    *("mimo_v2_flash", "minimax_m2", "mistral4", "mixtral", "olmoe", "phimoe", "qwen2_moe"),
    *("qwen3_moe", "qwen3_next", "qwen3_5_moe", "qwen3_5_moe_text", "qwen3_vl_moe_text"),
    "glm4v_moe_text",
}
_OTHER_ACTIVATIONS = {
    "gemma4_text": Activation("gelu_tanh"),
    "nemotron_h": Activation("relu2"),
}


def get_text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    nested = config.get("text_config")
    return {**config, **nested} if isinstance(nested, Mapping) else config


def get_activation(config: Mapping[str, Any]) -> Activation:
    config = get_text_config(config)
    model_type, hidden_act = str(config.get("model_type")), config.get("hidden_act") or "silu"
    if model_type == "gpt_oss":
        return Activation(limit=config.get("swiglu_limit", 7.0), alpha=1.702, up_offset=1.0)
    if model_type in ("deepseek_v4", "deepseek_v41"):
        return Activation(limit=config.get("swiglu_limit", 10.0) or None)
    if model_type in _OTHER_ACTIVATIONS:
        return _OTHER_ACTIVATIONS[model_type]
    limits = [key for key, value in config.items() if "swiglu_limit" in key and _has_limit(value)]
    if model_type in _SWIGLU_MODEL_TYPES and hidden_act == "silu" and not limits:
        return Activation()
    setting = limits[0] if limits else f"hidden_act {hidden_act!r}"
    raise ValueError(
        f"[ExpertStore] The activation of model type {model_type!r} with {setting} is not known. "
        "Pass activation=."
    )


def _has_limit(limit: Any) -> bool:
    """A list holds one limit per layer, where 0 means no limit."""
    return any(limit) if isinstance(limit, list) else bool(limit)


def get_top_k(config: Mapping[str, Any]) -> int | None:
    return next(_get_counts(config, _TOP_K_KEYS), None)


def get_layer_count(config: Mapping[str, Any]) -> int | None:
    """Excludes multi-token prediction layers, which some checkpoints number after these."""
    return next(_get_counts(config, ("num_hidden_layers",)), None)


def get_min_expert_count(config: Mapping[str, Any]) -> int:
    """Returns the number of routed experts per layer, or 0 if it is not declared."""
    return min(_get_counts(config, _EXPERT_COUNT_KEYS), default=0)


def _get_counts(config: Mapping[str, Any], keys: Iterable[str]) -> Iterator[int]:
    values = map(get_text_config(config).get, keys)
    return (value for value in values if type(value) is int and value > 0)
