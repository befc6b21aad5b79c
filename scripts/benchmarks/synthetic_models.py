"""A few full-size layers of large models with random 4-bit weights, for mlx-lm and for llama.cpp.

The embeddings are large and the other weights small, so that random tokens route uniformly.
"""

import importlib
from pathlib import Path
from typing import Any

import gguf
import mlx.core as mx
import mlx.nn as nn
import numpy as np
from gguf import GGMLQuantizationType as GgmlType

import mlx_moe
from mlx_moe.weights import from_numpy
from moe_core.formats import find_format

_COMMON = {"num_hidden_layers": 4, "vocab_size": 1024, "rms_norm_eps": 1e-6, "rope_theta": 1e6}
CONFIGS: dict[str, dict[str, Any]] = {
    "qwen3-30b": _COMMON
    | {
        "model_type": "qwen3_moe",
        "hidden_size": 2048,
        "intermediate_size": 768,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
        "norm_topk_prob": True,
        "tie_word_embeddings": False,
        "max_position_embeddings": 32768,
    },
    "gpt-oss-20b": _COMMON
    | {
        "model_type": "gpt_oss",
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_local_experts": 32,
        "num_experts_per_tok": 4,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "sliding_window": 128,
    },
}


def create_mlx_model(shape: str) -> Any:
    """gpt-oss has mxfp4 experts, as it is published. All other matrices are affine."""
    config, rng = CONFIGS[shape], np.random.default_rng(0)
    module = importlib.import_module(f"mlx_lm.models.{config['model_type']}")
    model = module.Model(module.ModelArgs.from_dict(config))
    model.set_dtype(mx.bfloat16)

    def select_format(path: str, layer: nn.Module) -> Any:
        is_mxfp4 = shape == "gpt-oss-20b" and ".experts." in path
        format = find_format("benchmark", mode="mxfp4" if is_mxfp4 else "affine")
        return hasattr(layer, "to_quantized") and format.keywords

    nn.quantize(model, class_predicate=select_format)  # Lazy, and replaced before it runs.
    for _, layer in model.named_modules():
        if "scales" in layer:
            format = find_format("benchmark", layer.group_size, layer.bits, layer.mode)
            arrays = format.generate_arrays(
                rng, (*layer.weight.shape[:-1], layer.weight.shape[-1] * 8)
            )
            factor = 1e4 if isinstance(layer, nn.QuantizedEmbedding) else 1
            for name, array in arrays.items():
                layer[name] = (
                    from_numpy(array) * factor
                    if name != "weight" and factor > 1
                    else from_numpy(array)
                )
    mx.eval(model.parameters())
    mlx_moe.patch(model)
    return model


def write_gguf_files(shape: str, directory: Path) -> list[Path]:
    """Q4_K needs rows that are multiples of 256, which gpt-oss lacks."""
    if shape == "gpt-oss-20b":
        return [_write_gguf(shape, directory / "MXFP4.gguf", GgmlType.Q4_0, GgmlType.MXFP4)]
    types = GgmlType.Q4_0, GgmlType.Q4_K
    return [_write_gguf(shape, directory / f"{t.name}.gguf", t, t) for t in types]


def _write_gguf(shape: str, path: Path, dense_type: GgmlType, expert_type: GgmlType) -> Path:
    config, rng, is_qwen = CONFIGS[shape], np.random.default_rng(0), shape == "qwen3-30b"
    hidden, width, head_size = (config[n] for n in ("hidden_size", "intermediate_size", "head_dim"))
    heads, key_heads = config["num_attention_heads"], config["num_key_value_heads"]
    expert_count = config["num_experts" if is_qwen else "num_local_experts"]
    writer = gguf.GGUFWriter(path, "qwen3moe" if is_qwen else "gpt-oss")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(32768)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(hidden)
    writer.add_feed_forward_length(width)
    writer.add_expert_feed_forward_length(width)
    writer.add_expert_count(expert_count)
    writer.add_expert_used_count(config["num_experts_per_tok"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(key_heads)
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    if not is_qwen:
        writer.add_sliding_window(config["sliding_window"])

    def add_matrix(name: str, ggml_type: GgmlType, *dims: int, scale: float = 1e-4) -> None:
        block_size, block_bytes = gguf.GGML_QUANT_SIZES[ggml_type]
        word_count = np.prod(dims) // block_size * block_bytes // 8
        data = rng.integers(2**64, size=word_count, dtype=np.uint64).view(np.uint8)
        # A block starts with its e8m0 scale, its fp16 scale, or its fp16 scale and minimum.
        headers: dict[GgmlType, np.ndarray] = {
            GgmlType.MXFP4: np.array([118], np.uint8),
            GgmlType.Q4_0: np.array([scale], np.float16),
            GgmlType.Q4_K: np.array([scale, 7.5 * scale], np.float16),
        }
        header = headers[ggml_type].view(np.uint8)
        data.reshape(-1, block_bytes)[:, : header.size] = header
        writer.add_tensor(f"{name}.weight", data.reshape(*dims[:-1], -1), raw_dtype=ggml_type)
        if not is_qwen and name.startswith("blk."):
            writer.add_tensor(f"{name}.bias", np.zeros(dims[:-1], np.float32))

    add_matrix("token_embd", GgmlType.Q4_0, config["vocab_size"], hidden, scale=1000)
    add_matrix("output", dense_type, config["vocab_size"], hidden)
    writer.add_tensor("output_norm.weight", np.ones(hidden, np.float32))
    vectors = {"attn_q_norm": head_size, "attn_k_norm": head_size, "ffn_norm": hidden}
    if not is_qwen:
        vectors = {"attn_sinks": heads, "post_attention_norm": hidden}
    for layer in (f"blk.{index}" for index in range(config["num_hidden_layers"])):
        for name, size in (vectors | {"attn_norm": hidden}).items():
            writer.add_tensor(f"{layer}.{name}.weight", np.ones(size, np.float32))
        for name, count in (("q", heads), ("k", key_heads), ("v", key_heads)):
            add_matrix(f"{layer}.attn_{name}", dense_type, count * head_size, hidden)
        add_matrix(f"{layer}.attn_output", dense_type, hidden, heads * head_size)
        router = rng.standard_normal((expert_count, hidden), np.float32) / hidden**0.5
        writer.add_tensor(f"{layer}.ffn_gate_inp.weight", router)
        if not is_qwen:
            writer.add_tensor(f"{layer}.ffn_gate_inp.bias", np.zeros(expert_count, np.float32))
        for name in ("gate", "up"):
            add_matrix(f"{layer}.ffn_{name}_exps", expert_type, expert_count, width, hidden)
        add_matrix(f"{layer}.ffn_down_exps", expert_type, expert_count, hidden, width)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
