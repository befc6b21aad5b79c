"""Translates GGUF metadata into a config.json that transformers and mlx-lm both read."""

import math
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from moe_core.arrays import format_choices
from moe_core.checkpoint.errors import CheckpointError

Config = dict[str, Any]

# Qwen3-Next differs from Qwen3.5 only in fusing projections that GGUF stores separately, and often
# in different types. It therefore runs as the latter.
MODEL_TYPES = {
    "glm4moe": "glm4_moe",
    "gpt-oss": "gpt_oss",
    "granitemoe": "granitemoe",
    "llama": "mixtral",
    "olmoe": "olmoe",
    "qwen35moe": "qwen3_5_moe_text",
    "qwen3moe": "qwen3_moe",
    "qwen3next": "qwen3_5_moe_text",
}
_MAX_COUNT = 2**31


class Metadata:
    """Type-checked access to metadata. A key that starts with "." follows the architecture name."""

    def __init__(self, path: Path, values: dict[str, Any]) -> None:
        self.path, self.values, self.architecture = path, values, ""
        self.architecture = self.get_choice("general.architecture", MODEL_TYPES)
        if not self.get(".expert_count", int, 0):
            raise CheckpointError(path, f"is a dense {self.architecture} model: it has no experts")

    def get(self, key: str, value_type: type, default: Any = ...) -> Any:
        """Without a `default`, the key is required, and an integer must be positive."""
        key = self._expand_key(key)
        if (value := self.values.get(key)) is None:
            if default is ...:
                raise CheckpointError(self.path, f"lacks the metadata key {key}")
            return default
        if (
            (type(value) is int and not (default is ...) <= value < _MAX_COUNT)
            or (type(value) is float and not math.isfinite(value))
            or type(value) is not value_type
        ):
            raise CheckpointError(self.path, f"has an invalid {key}: {value!r:.80}")
        # The shortest decimal of a float32 is the value that the source config had.
        return float(str(np.float32(value))) if isinstance(value, float) else value

    def get_choice(self, key: str, choices: Collection[Any], default: Any = ...) -> Any:
        if (value := self.get(key, type(next(iter(choices))), default)) not in choices:
            raise CheckpointError(
                self.path,
                f"has the unsupported {self._expand_key(key)} {value!r:.80}, expected "
                f"{format_choices(list(choices))}",
            )
        return value

    def get_list(self, key: str, item_type: type, default: Any = ...) -> Any:
        if (items := self.get(key, list, default)) and type(items[0]) is not item_type:
            raise CheckpointError(self.path, f"has {key} of type {type(items[0]).__name__}")
        return items

    def _expand_key(self, key: str) -> str:
        return self.architecture + key if key.startswith(".") else key


def create_config(metadata: Metadata, tensor_names: Collection[str]) -> Config:
    """Returns the text model's settings. llama.cpp hard-codes those that have no key."""
    get, model_type = metadata.get, MODEL_TYPES[metadata.architecture]

    def has_tensor(suffix: str) -> bool:
        return any(name.endswith(suffix) for name in tensor_names)

    hidden, head_count = get(".embedding_length", int), get(".attention.head_count", int)
    layer_count = get(".block_count", int) - get(".nextn_predict_layers", int, 0)
    if not 0 < layer_count <= len(tensor_names):
        cause = f"declares {layer_count} layers and has {len(tensor_names)} tensors"
        raise CheckpointError(metadata.path, cause)
    head_dim = get(".attention.key_length", int, 0) or max(hidden // head_count, 1)
    if head_dim % 2:
        raise CheckpointError(metadata.path, f"has attention heads of the odd size {head_dim}")
    expert_width = get(".expert_feed_forward_length", int, 0) or get(".feed_forward_length", int)
    expert_count, rope = get(".expert_count", int), _get_rope_settings(metadata)
    config = {
        "model_type": model_type,
        "vocab_size": len(metadata.get_list("tokenizer.ggml.tokens", str)),
        "hidden_size": hidden,
        "intermediate_size": expert_width,
        "num_hidden_layers": layer_count,
        "num_attention_heads": head_count,
        "num_key_value_heads": get(".attention.head_count_kv", int, 0) or head_count,
        "head_dim": head_dim,
        "num_experts_per_tok": get(".expert_used_count", int),
        "max_position_embeddings": get(".context_length", int),
        "rms_norm_eps": get(".attention.layer_norm_rms_epsilon", float),
        "rope_theta": get(".rope.freq_base", float, 10000.0),
        "rope_scaling": rope or None,
        "attention_bias": has_tensor("attn_q.bias") or has_tensor("attn_qkv.bias"),
        "tie_word_embeddings": "output.weight" not in tensor_names,
    }
    rotary_fraction = get(".rope.dimension_count", int, head_dim) / head_dim
    if model_type != "glm4_moe":
        metadata.get_choice(".expert_weights_scale", (0.0, 1.0), 1.0)
    if model_type in ("qwen3_moe", "qwen3_5_moe_text"):
        config |= {"num_experts": expert_count, "moe_intermediate_size": expert_width}
        config |= {"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": []}
    match model_type:
        case "mixtral":
            config |= {"num_local_experts": expert_count}
        case "olmoe":
            config |= {"num_experts": expert_count, "norm_topk_prob": False}
        case "gpt_oss":
            window = get(".attention.sliding_window", int)
            config |= {"num_local_experts": expert_count, "sliding_window": window}
        case "granitemoe":
            config |= {
                "num_local_experts": expert_count,
                "attention_multiplier": get(".attention.scale", float, head_dim**-0.5),
                "embedding_multiplier": get(".embedding_scale", float, 1.0),
                "residual_multiplier": get(".residual_scale", float, 1.0),
                "logits_scaling": get(".logit_scale", float),
            }
        case "glm4_moe":
            metadata.get_choice(".expert_gating_func", (0, 2), 2)  # Unset, or sigmoid.
            config |= {
                "n_routed_experts": expert_count,
                "n_shared_experts": get(".expert_shared_count", int),
                "n_group": get(".expert_group_count", int, 1),
                "topk_group": get(".expert_group_used_count", int, 1),
                "intermediate_size": get(".feed_forward_length", int),
                "moe_intermediate_size": expert_width,
                "first_k_dense_replace": get(".leading_dense_block_count", int, 0),
                "routed_scaling_factor": get(".expert_weights_scale", float, 1.0),
                "norm_topk_prob": get(".expert_weights_norm", bool, False),
                "use_qk_norm": has_tensor("attn_q_norm.weight"),
                "partial_rotary_factor": rotary_fraction,
            }
        case "qwen3_5_moe_text":
            # Text has the same position on all axes of multimodal RoPE, so its sections are moot.
            rope = {"rope_type": "default", "rope_theta": config.pop("rope_theta")} | rope
            del config["rope_scaling"]
            config["rope_parameters"] = rope | {"partial_rotary_factor": rotary_fraction}
            config |= _get_delta_settings(metadata, layer_count)
    return config


def _get_rope_settings(metadata: Metadata) -> Config:
    factor = metadata.get(".rope.scaling.factor", float, 0.0)
    rope_type = metadata.get_choice(".rope.scaling.type", ("none", "linear", "yarn"), "linear")
    if rope_type == "none" or not factor:
        return {}
    settings = {"rope_type": rope_type, "factor": factor}
    if rope_type == "yarn":
        length = metadata.get(".rope.scaling.original_context_length", int)
        truncate = metadata.get(
            ".rope.scaling.yarn_truncate", bool, metadata.architecture != "gpt-oss"
        )
        settings |= {"original_max_position_embeddings": length, "truncate": truncate}
        names = {
            "beta_fast": "beta_fast",
            "beta_slow": "beta_slow",
            "attn_factor": "attention_factor",
        }
        for key, name in names.items():
            if value := metadata.get(f".rope.scaling.yarn_{key}", float, None):
                settings[name] = value
    return settings


def _get_delta_settings(metadata: Metadata, layer_count: int) -> Config:
    get = metadata.get
    interval = get(".full_attention_interval", int, 0) or 4
    key_head_count, value_head_count = get(".ssm.group_count", int), get(".ssm.time_step_rank", int)
    value_dim, remainder = divmod(get(".ssm.inner_size", int), value_head_count)
    if remainder or value_head_count % key_head_count:
        cause = (
            f"has {value_head_count} value heads, which do not fit ssm.inner_size and group_count"
        )
        raise CheckpointError(metadata.path, cause)
    return {
        "shared_expert_intermediate_size": get(".expert_shared_feed_forward_length", int),
        "full_attention_interval": interval,
        "layer_types": [
            "linear_attention" if (index + 1) % interval else "full_attention"
            for index in range(layer_count)
        ],
        "linear_conv_kernel_dim": get(".ssm.conv_kernel", int),
        "linear_num_key_heads": key_head_count,
        "linear_key_head_dim": get(".ssm.state_size", int),
        "linear_num_value_heads": value_head_count,
        "linear_value_head_dim": value_dim,
    }
