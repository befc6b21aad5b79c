"""A tiny random instance of each architecture that uses transformers' experts interface."""

import copy
import dataclasses
import importlib
import json
from pathlib import Path

import pytest
import torch
import transformers
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

from support.tiny_settings import COMMON, VOCABULARY, save_tokenizer

ARCHITECTURES = sorted(
    path.parent.name
    for path in Path(transformers.__file__).parent.glob("models/*/modeling_*.py")
    if b"@use_experts_implementation" in path.read_bytes()
)

_ONLY_MLX = ("rope_theta", "rope_scaling", "partial_rotary_factor", "mlp_only_layers")
_ONLY_MLX += ("topk_method", "scoring_func", "attention_bias")

# Each config class receives only the keys that it declares.
_COMMON = {
    **{name: value for name, value in COMMON.items() if name not in _ONLY_MLX},
    **dict.fromkeys(("pad_token_id", "bos_token_id"), 0),
    **dict.fromkeys(("swa_num_attention_heads", "swa_num_key_value_heads", "linear_num_heads"), 2),
    **dict.fromkeys(("swa_head_dim", "linear_head_dim", "hc_lowrank", "o_lora_rank"), 32),
    "eos_token_id": VOCABULARY - 1,
    "unpadded_vocab_size": VOCABULARY,
    "first_dense_intermediate_size": 64,
    "tie_word_embeddings": False,
}


def _create_rope_settings(**keys):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, **keys}}


_LINEAR = {"layer_types": ["linear_attention", "full_attention"]}
_SPARSE = {"mlp_layer_types": ["dense", "sparse"]}
_GEMMA = {"global_head_dim": 32, "layer_types": ["sliding_attention", "full_attention"]}
_INDEXER = {
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 32,
    "indexer_budget": 16,
    "indexer_compress_ratio": 4,
    "full_attention_interval": 2,
}
_ARCHITECTURE_SETTINGS = {
    "bailing_hybrid": {"expert_swiglu_limit_list": [0.5, 0]},
    "beam": _SPARSE,
    "deepseek_ocr2": _SPARSE,
    "diffusion_gemma": _GEMMA,
    "ernie4_5_vl_moe": _create_rope_settings(mrope_section=[6, 6, 4])
    | {"moe_intermediate_size": [64, 64]},
    "flint": {"mlp_only_layers": []},
    "gemma4": _GEMMA | {"enable_moe_block": True, "hidden_size_per_layer_input": 0},
    "glm4v_moe": _create_rope_settings(mrope_section=[2, 3, 3], partial_rotary_factor=0.5),
    "glm5_next": {"qk_rope_head_dim": 0, "num_hidden_layers": 4, "mlp_layer_types": ["sparse"] * 4},
    "gpt_oss": _create_rope_settings(),
    "granitemoehybrid": _LINEAR | {"mamba_n_heads": 2, "mamba_d_state": 32, "mamba_chunk_size": 8},
    "hy_v4_vl": _create_rope_settings(mrope_section=[6, 6, 4]),
    "inkling2_loop": {
        "num_hidden_layers": 3,
        "loop_layer_index_start": 1,
        "loop_layer_index_end": 2,
        "n_layers_per_attn_res_block": 1,
    },
    "jamba": {"attn_layer_offset": 1, "attn_layer_period": 2},
    "kimi_linear": _LINEAR,
    "kolibri1_1": {"index_num_heads": 1, "mlp_only_layers": []},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mimo_v2_flash": {"num_attention_heads": 4},
    "qwen3_5_moe": _LINEAR,
    "qwen3_next": _LINEAR,
    "qwen4_exp": _INDEXER,
    "qwen4_moe": _INDEXER,
    "step3p7": _SPARSE | {"swiglu_limits": [0.0, 0.5]},
    "unlimited_ocr": _SPARSE,
    "zaya": {"num_experts_per_tok": 1},
}


@pytest.fixture(autouse=True, scope="module")
def one_thread():
    """For test modules to import. On models this small, more threads only busy-wait."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)


def make_tiny_config(architecture, **overrides):
    """For a multimodal architecture, returns the config of its text model."""
    if architecture not in ARCHITECTURES:
        pytest.skip(f"transformers {transformers.__version__} has no {architecture}")
    names = (f"{architecture}_text", {"step3p7": "step3p5"}.get(architecture, architecture))
    config_class = next(CONFIG_MAPPING[name] for name in names if name in CONFIG_MAPPING)
    fields = {field.name for field in dataclasses.fields(config_class)}
    common = {name: value for name, value in _COMMON.items() if name in fields}
    return config_class(
        **copy.deepcopy(common | _ARCHITECTURE_SETTINGS.get(architecture, {}) | overrides)
    )


def _build_model(architecture, config):
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM.from_config(config)
    module = importlib.import_module(f"transformers.models.{architecture}.modeling_{architecture}")
    for suffix in ("TextModel", "Model"):
        for name, model_class in vars(module).items():
            if name.endswith(suffix) and "PreTrained" not in name:
                return model_class._from_config(config)


def make_tiny_model(architecture, dtype=torch.float32, **overrides):
    """Returns the causal language model if there is one, or else the base text model."""
    torch.manual_seed(0)
    model = _build_model(architecture, make_tiny_config(architecture, **overrides))
    with torch.no_grad():
        # Many routers and biases start as zeros, which would hide bugs and tie all expert scores.
        for parameter in model.parameters():
            if parameter.is_floating_point():
                scale = parameter.shape[-1] ** -0.5 if parameter.ndim > 1 else 0.1
                parameter.nan_to_num_().add_(torch.randn_like(parameter), alpha=scale)
    return model.to(dtype).eval().requires_grad_(False)


_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
FUSED_FAMILIES = {
    "glm4_moe": {"first_k_dense_replace": 1, "attention_bias": True},
    "gpt_oss": {"sliding_window": 3, **_create_rope_settings(**_YARN)},
    "granitemoe": {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "logits_scaling": 4.0},
    "mixtral": {"sliding_window": 4},
    "olmoe": {"norm_topk_prob": False, "num_attention_heads": 2, "num_key_value_heads": 1},
    "qwen3_5_moe": {},
    "qwen3_moe": {"mlp_only_layers": [0]},
    "qwen3_next": {"linear_num_value_heads": 4, "attention_bias": True},
}
"""The families whose decoder layers are fused, with settings that exercise their features."""


def make_family_model(architecture, **overrides):
    settings = {"num_attention_heads": 4} | FUSED_FAMILIES[architecture]
    return make_tiny_model(architecture, **settings | overrides)


def save_checkpoint(directory, architecture="qwen3_moe", dtype=torch.float32, **overrides):
    """Uses the tensor names of published checkpoints, and adds the tiny tokenizer."""
    save_tokenizer(directory)
    model = make_tiny_model(architecture, dtype, **overrides)
    model.save_pretrained(directory)
    # mlx-lm requires some settings that transformers 5 no longer writes.
    config = json.loads((directory / "config.json").read_text())
    legacy_settings = {
        "full_attention_interval": 2,
        "head_dim": 32,
        "num_experts": 8,
        "rope_scaling": overrides.get("rope_scaling"),
        **config.get("rope_parameters", {}),
    }
    config = legacy_settings | config
    if architecture == "qwen3_5_moe":  # It is published only as a part of a multimodal model.
        config = {"model_type": architecture, "text_config": config}
    (directory / "config.json").write_text(json.dumps(config))
    return directory


TOKENS = torch.tensor([[1, 5, 9, 2, 7, 3], [4, 4, 8, 6, 1, 2]])


def compute_output(model):
    return model(TOKENS.to(model.device))[0]
