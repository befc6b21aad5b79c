"""A tiny random instance of every MoE architecture in mlx-lm, in memory or as a checkpoint."""

import contextlib
import copy
import importlib
import io
import json
import re
from pathlib import Path

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten, tree_map_with_path
from mlx_lm import utils

from support.tiny_settings import (
    COMMON,
    EXPERTS,
    HIDDEN,
    LAYERS,
    TOP_K,
    map_keys,
    save_tokenizer,
)

_WINDOWS = {"layer_types": ["sliding_attention", "full_attention"]}
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_KIMI = {
    "linear_attn_config": {
        "kda_layers": [1],
        "full_attn_layers": [2],
        "num_heads": 2,
        "head_dim": 32,
        "short_conv_kernel_size": 4,
    }
}
_LONGCAT = {
    "attention_method": "MLA",
    "zero_expert_type": "identity",
    "zero_expert_num": 2,
    "mla_scale_q_lora": True,
    "mla_scale_kv_lora": True,
    "ngram_vocab_size_ratio": 2,
    "emb_neighbor_num": 2,
    "emb_split_num": 2,
}
_MAMBA = {"mamba_d_conv": 4, "mamba_d_state": 32, "mamba_proj_bias": False}

_EXTRA_SETTINGS = {
    "Klear": {},
    "afmoe": _WINDOWS,
    "bailing_hybrid": {},
    "bailing_moe": {},
    "bailing_moe_linear": {},
    "bailing_moe_v3": {},
    "dbrx": {
        "d_model": HIDDEN,
        "n_layers": LAYERS,
        "n_heads": 2,
        "attn_config": {"kv_n_heads": 2, "clip_qkv": 8, "rope_theta": 1e4},
        "ffn_config": {"ffn_hidden_size": 64, "moe_num_experts": EXPERTS, "moe_top_k": TOP_K},
    },
    "deepseek": {},
    "deepseek_v2": {"topk_method": "group_limited_greedy", "rope_scaling": {"factor": 1.0}},
    "deepseek_v3": {},
    "deepseek_v32": {},
    "deepseek_v41": {
        "scoring_func": "sqrtsoftplus",
        "head_dim": 64,
        "o_groups": 2,
        "o_lora_rank": 32,
        "compress_ratios": [0, 0],
    },
    "dots1": {},
    "ernie4_5_moe": {},
    "exaone_moe": _WINDOWS | {"is_moe_layer": [True, True]},
    "gemma4_text": _WINDOWS
    | {
        "enable_moe_block": True,
        "global_head_dim": 32,
        "num_kv_shared_layers": 0,
        "hidden_size_per_layer_input": 0,
    },
    "glm4_moe": {"rope_scaling": None},
    "glm4_moe_lite": {},
    "glm_moe_dsa": {"rope_parameters": _ROPE},
    "gpt_oss": _WINDOWS,
    "granitemoe": {},
    "granitemoehybrid": _MAMBA
    | {
        "layer_types": ["mamba", "attention"],
        "mamba_n_heads": 2,
        "mamba_d_head": 32,
        "mamba_n_groups": 1,
    },
    "hunyuan": {
        "use_mixed_mlp_moe": True,
        "use_cla": False,
        "cla_share_factor": 1,
        "rope_scaling": {"type": "dynamic", "factor": 1.0, "alpha": 1.0},
    },
    "jamba": _MAMBA
    | {
        "attn_layer_offset": 1,
        "attn_layer_period": 2,
        "expert_layer_offset": 0,
        "expert_layer_period": 1,
        "mamba_expand": 2,
    },
    "kimi_k3": _KIMI,
    "kimi_linear": _KIMI,
    "laguna": _WINDOWS | {"mlp_layer_types": ["sparse", "sparse"]},
    "lfm2_moe": {
        "layer_types": ["conv", "full_attention"],
        "use_expert_bias": True,
        "conv_bias": False,
        "conv_L_cache": 3,
    },
    "llama4": {
        "num_experts_per_tok": 1,
        "attention_chunk_size": 64,
        "rope_scaling": None,
        "num_hidden_layers": 4,
        "interleave_moe_layer_step": 1,
    },
    "longcat_flash": _LONGCAT,
    "longcat_flash_ngram": _LONGCAT,
    "mellum": _WINDOWS | {"rope_parameters": dict.fromkeys(_WINDOWS["layer_types"], _ROPE)},
    "mimo_v2_flash": {
        **map_keys(2, "swa_num_attention_heads swa_num_key_value_heads"),
        **map_keys(32, "swa_head_dim swa_v_head_dim sliding_window_size"),
        **map_keys(True, "add_swa_attention_sink_bias add_full_attention_sink_bias"),
        "hybrid_layer_pattern": [1, 0],
        "moe_layer_freq": [1, 1],
        "swa_rope_theta": 1e4,
    },
    "minimax": {},
    "minimax_m3_vl": {"moe_layer_freq": [1, 1]},
    "mistral4": {
        "rope_parameters": _ROPE
        | {"llama_4_scaling_beta": 0.1, "original_max_position_embeddings": 64}
    },
    "mixtral": {},
    "muse_spark": _WINDOWS
    | {
        "rope_parameters": _ROPE,
        "layer_rope_theta": [1e4, 1e4],
        "final_logit_softcapping": 30.0,
        "output_multiplier": 1.0,
        "num_shared_experts": 0,
    },
    "nemotron_h": {
        "hybrid_override_pattern": "ME*E",
        "num_hidden_layers": 4,
        "mamba_num_heads": 2,
        "mamba_head_dim": 32,
        "mamba_proj_bias": False,
        "ssm_state_size": 32,
        "conv_kernel": 4,
        "n_groups": 1,
        "use_conv_bias": True,
    },
    "olmoe": {},
    "phimoe": {
        "rope_scaling": {
            **map_keys([1.0] * 16, "short_factor long_factor"),
            **map_keys(1.0, "short_mscale long_mscale"),
        }
    },
    "phixtral": {},
    "qwen2_moe": {},
    "qwen3_5": {},
    "qwen3_moe": {"tie_word_embeddings": False},
    "qwen3_next": {},
    "solar_open": {},
    "step3p5": _WINDOWS | {"moe_layers_enum": "0,1"},
}

# These wrap another architecture, which is described under "text_config".
_WRAPPERS = {
    "gemma4": "gemma4_text",
    "kimi_k25": "deepseek_v3",
    "kimi_vl": "deepseek_v3",
    "mistral3": "mistral4",
    "qwen3_5_moe": "qwen3_5",
    "qwen3_vl_moe": "qwen3_moe",
    **{name: name for name in ("kimi_k3", "llama4", "minimax_m3_vl", "muse_spark", "qwen3_5")},
}

MODEL_TYPES = sorted({*_EXTRA_SETTINGS, *_WRAPPERS}, key=str.lower)
NEEDS_METAL = {"muse_spark"}
"""mlx-lm builds these anywhere, but runs them only on an Apple GPU."""
PARTLY_PATCHED = {"step3p5": {"swiglu_limits": [0, 1.0]}}
"""Changes to the config that give a layer an unsupported activation."""


def make_tiny_config(model_type, **changes):
    """Returns config.json's content. Also accepts any model type that needs no extra keys."""
    inner = _WRAPPERS.get(model_type, model_type)
    text = copy.deepcopy(COMMON | _EXTRA_SETTINGS.get(inner, {}) | {"model_type": inner} | changes)
    if model_type not in _WRAPPERS:
        return text
    return {"model_type": model_type, "vocab_size": text["vocab_size"], "text_config": text}


def make_tiny_model(
    model_type="granitemoe", *, seed=0, dtype=mx.float32, quantization=None, **changes
):
    """Returns an unpatched model. `quantization` holds bits, group_size or mode."""
    return _build_model(model_type, seed, dtype, quantization, changes)[0]


def save_tiny_model(
    directory, model_type="granitemoe", *, seed=0, dtype=mx.float32, quantization=None, **changes
):
    """Saves what `make_tiny_model` returns for the same arguments, and returns the directory."""
    directory = Path(directory)
    directory.mkdir(parents=True, exist_ok=True)
    model, config = _build_model(model_type, seed, dtype, quantization, changes)
    weights = dict(tree_flatten(model.parameters()))
    mx.save_safetensors(str(directory / "model.safetensors"), weights, metadata={"format": "mlx"})
    (directory / "config.json").write_text(json.dumps(config))
    save_tokenizer(directory)
    return directory


def _build_model(model_type, seed, dtype, quantization, changes):
    config = make_tiny_config(model_type, **changes)
    module = importlib.import_module(f"mlx_lm.models.{model_type}")
    model = module.Model(module.ModelArgs.from_dict(copy.deepcopy(config)))
    rng = np.random.default_rng(seed)

    def randomize_array(path, array):
        # Many routers and biases start as zeros, which would hide mistakes and tie every expert.
        if not mx.issubdtype(array.dtype, mx.floating):
            return array
        noise = rng.standard_normal(array.shape, np.float32)
        if array.ndim > 1:
            return mx.array(noise * array.shape[-1] ** -0.5, dtype)
        return mx.array(noise * 0.1 + ("bias" not in path), dtype)

    model.update(tree_map_with_path(randomize_array, model.parameters()))
    if quantization is not None:
        settings = {"group_size": None, "bits": None} | quantization
        with contextlib.redirect_stdout(io.StringIO()):
            model, config = utils.quantize_model(model, config, **settings)
    model.eval()
    mx.eval(model.parameters())
    return model, config


def list_primitives(array):
    """Returns the primitives that evaluating `array` would run."""
    graph = io.StringIO()
    mx.export_to_dot(graph, array)
    return re.findall(r'label ="(\w+)"', graph.getvalue())
