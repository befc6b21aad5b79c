"""Writes tiny transformers models as GGUF files, in the layout of llama.cpp's converter."""

import itertools
import re

import numpy as np
import pytest
import torch

from moe_core.gguf.blocks import BLOCK_TYPES
from support.tiny_transformers import make_tiny_model

gguf = pytest.importorskip("gguf")

ARCHITECTURES = {
    "qwen3_moe": "qwen3moe",
    "qwen3_next": "qwen3next",
    "qwen3_5_moe": "qwen35moe",
    "gpt_oss": "gpt-oss",
    "mixtral": "llama",
    "glm4_moe": "glm4moe",
    "olmoe": "olmoe",
    "granitemoe": "granitemoe",
}
WIDTH = 256  # One super-block.
KEY_HEADS, VALUE_HEADS, VALUE_DIM = 2, 4, 128
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
_DELTA = {
    "linear_num_key_heads": KEY_HEADS,
    "linear_num_value_heads": VALUE_HEADS,
    "linear_value_head_dim": VALUE_DIM,
    "shared_expert_intermediate_size": WIDTH,
    "moe_intermediate_size": WIDTH,
}
_SETTINGS = {
    "qwen3_moe": {"moe_intermediate_size": WIDTH, "norm_topk_prob": True},
    "qwen3_next": _DELTA | {"norm_topk_prob": True},
    "qwen3_5_moe": _DELTA,
    "gpt_oss": {"rope_parameters": _YARN | {"rope_theta": 1e4, "truncate": True}},
    "glm4_moe": {"moe_intermediate_size": WIDTH, "attention_bias": True, "use_qk_norm": True},
    "mixtral": {"sliding_window": None},
    "olmoe": {"norm_topk_prob": False, "num_key_value_heads": 4},
    "granitemoe": {"tie_word_embeddings": True, "logits_scaling": 2.0, "residual_multiplier": 0.3},
}
_METADATA_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "expert_shared_count": "n_shared_experts",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "expert_weights_scale": "routed_scaling_factor",
    "expert_weights_norm": "norm_topk_prob",
    "leading_dense_block_count": "first_k_dense_replace",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
    "rope.freq_base": "rope_theta",
    "rope.scaling.factor": "factor",
    "rope.scaling.yarn_truncate": "truncate",  # mlx-lm ignores it, and always truncates.
    "rope.scaling.original_context_length": "original_max_position_embeddings",
}


def generate_blocks(rng, type_name, shape):
    """Returns random blocks for weights of `shape`, whose magnitude is near `K ** -0.5`."""
    block_type, ggml_type = BLOCK_TYPES[type_name], gguf.GGMLQuantizationType[type_name.upper()]
    data = rng.integers(256, size=gguf.quant_shape_to_byte_shape(shape, ggml_type), dtype=np.uint8)
    blocks = data.view(block_type.dtype)
    if type_name == "mxfp4":
        blocks["scale"] = 120 + blocks["scale"] % 3
        return data
    fields = [blocks[name] for name in ("scale", "offset", "factors") if name in blocks.dtype.names]
    halves = [field[..., None].view(np.float16) for field in fields]
    for half in halves:
        half[...] = rng.uniform(0.5, 1, half.shape) * rng.choice([-1, 1], half.shape)
    factor = shape[-1] ** -0.5 / gguf.dequantize(data, ggml_type).std()
    for half in halves:
        half *= factor
    return data


def _tile_value_heads(indices, axis=0):
    moved = np.moveaxis(indices, axis, 0)
    tiled = moved.reshape(KEY_HEADS, VALUE_HEADS // KEY_HEADS, -1).swapaxes(0, 1)
    return np.moveaxis(tiled.reshape(moved.shape), 0, axis)


def _convert_layout(architecture, config, name, indices):
    """Returns the parameter's element indices as GGUF stores them, by transformers-like name."""
    if match := re.fullmatch(r"(.*)\.(?:mlp|block_sparse_moe)\.experts\.(\w+)_proj(_bias)?", name):
        layer, role, suffix = match[1].removeprefix("model.layers."), match[2], match[3]
        is_gpt_oss = architecture == "gpt_oss"
        parts = [indices.mT if is_gpt_oss and not suffix else indices]
        if role == "gate_up":
            parts = [parts[0][:, i::2] for i in (0, 1)] if is_gpt_oss else np.split(indices, 2, 1)
        names = (
            f"blk.{layer}.ffn_{r}_exps.{'bias' if suffix else 'weight'}" for r in role.split("_")
        )
        return dict(zip(names, parts, strict=True))
    if architecture in ("mixtral", "granitemoe") and re.search(r"\.[qk]_proj", name):
        heads = indices.reshape(-1, 2, WIDTH // config.num_attention_heads // 2, WIDTH)
        indices = heads.swapaxes(1, 2).reshape(indices.shape)
    if "in_proj_qkvz" in name:
        boundaries = np.cumsum([config.linear_key_head_dim] * 2 + [2 * VALUE_DIM])
        *qkv, z = (
            p.reshape(-1, WIDTH)
            for p in np.split(indices.reshape(KEY_HEADS, -1, WIDTH), boundaries, 1)
        )
        return {name.replace("qkvz", "qkv"): np.concatenate(qkv), name.replace("qkvz", "z"): z}
    if architecture == "qwen3_5_moe" and "linear_attn" in name and ".norm." not in name:
        if "out_proj" in name:
            indices = _tile_value_heads(indices, 1)
        else:
            start = max(0, len(indices) - VALUE_HEADS * VALUE_DIM)
            indices = np.concatenate([indices[:start], _tile_value_heads(indices[start:])])
    return {name: indices.squeeze()}


def _get_stored_name(name_map, architecture, name):
    """The library's map has several entries for some names, and published names for routers."""
    renames = {
        r"\w+\.(?:gate|router|router\.layer)\.(weight|bias)": r"ffn_gate_inp.\2",
        "linear_attn.dt_bias": "ssm_dt.bias",
        "self_attn.sinks": "attn_sinks.weight",
        "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
    }
    for pattern, replacement in renames.items():
        name = re.sub(rf"model\.layers\.(\d+)\.{pattern}", rf"blk.\1.{replacement}", name)
    return name_map.get_name(name, (".weight", ".bias"))


def create_model(rng, architecture, type_names):
    """Returns a float32 model, its GGUF metadata, and its tensors as `(type name, data)`.

    Matrices take the types in `type_names` in turn. The model holds their decoded values.
    """
    settings = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_attention_heads": 4}
    settings |= {"num_key_value_heads": 2, "head_dim": WIDTH // 4}
    model = make_tiny_model(architecture, **settings | _SETTINGS.get(architecture, {}))
    config, tensors, types = model.config, {}, itertools.cycle(type_names)
    [arch] = (a for a, n in gguf.MODEL_ARCH_NAMES.items() if n == ARCHITECTURES[architecture])
    name_map = gguf.get_tensor_name_map(arch, config.num_hidden_layers)
    for name, parameter in model.state_dict().items():
        if name == "lm_head.weight" and config.tie_word_embeddings:
            continue
        values, indices = (
            parameter.numpy().reshape(-1),
            np.arange(parameter.numel()).reshape(parameter.shape),
        )
        for part_name, part in _convert_layout(architecture, config, name, indices).items():
            stored_name, type_name, data = (
                _get_stored_name(name_map, architecture, part_name),
                "f32",
                values[part],
            )
            if part.ndim > 1 and not re.search("gate_inp|conv1d|bias", stored_name):
                type_name = next(types)
                ggml_type = gguf.GGMLQuantizationType[type_name.upper()]
                is_float = type_name not in BLOCK_TYPES
                data = (
                    gguf.quantize(data, ggml_type)
                    if is_float
                    else generate_blocks(rng, type_name, part.shape)
                )
                values[part] = gguf.dequantize(data, ggml_type)
            elif "A_log" in name:
                data = -np.exp(data)
            elif _DELTA.items() <= _SETTINGS.get(architecture, {}).items() and re.search(
                r"(?<!linear_attn\.)norm\.weight", name
            ):
                data = data + 1
            tensors[stored_name] = type_name, data
    return model, _create_metadata(architecture, config, tensors), tensors


def _create_metadata(architecture, config, tensors):
    settings = config.to_dict() | config.rope_parameters
    values = {key: settings.get(name) for key, name in _METADATA_KEYS.items()} | {
        "expert_count": len(tensors["blk.1.ffn_gate_inp.weight"][1]),
        "full_attention_interval": 2,
        "ssm.inner_size": VALUE_HEADS * VALUE_DIM,
        "rope.dimension_count": int(WIDTH // 4 * settings.get("partial_rotary_factor", 1)),
        "rope.scaling.type": "yarn" if "factor" in settings else None,
    }
    prefix = ARCHITECTURES[architecture]
    return {f"{prefix}.{key}": value for key, value in values.items() if value is not None} | {
        "general.architecture": prefix,
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "qwen2",
        "tokenizer.ggml.tokens": [
            "a",
            "b",
            "ab",
            "<|im_end|>",
            *(f"w{i}" for i in range(4, config.vocab_size)),
        ],
        "tokenizer.ggml.token_type": [1, 1, 1, 3] + [1] * (config.vocab_size - 4),
        "tokenizer.ggml.merges": ["a b"],
        "tokenizer.ggml.eos_token_id": config.vocab_size - 1,
        "tokenizer.chat_template": "{{ messages[0].content }}<|im_end|>",
    }


def write_gguf(path, metadata, tensors, **options):
    writer = gguf.GGUFWriter(path, metadata["general.architecture"], **options)
    for key, value in metadata.items():
        if key != "general.architecture":
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, (type_name, data) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType[type_name.upper()])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def compute_logits(model, tokens):
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].float().numpy()
