"""Gives GGUF's tensors transformers' names, and reverts what llama.cpp's converter did to them."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import numpy as np

from moe_core.checkpoint.errors import CheckpointError
from moe_core.checkpoint.index import Tensor
from moe_core.dialects.gguf import get_value_head_order
from moe_core.gguf.config import Config, Metadata
from moe_core.gguf.header import FLOAT_TYPES

_Transform = Callable[[np.ndarray], np.ndarray]

_NAME = re.compile(r"(?:blk\.(?P<layer>\d{1,9})\.)?(?P<stem>[\w.]+?)(?:\.(?P<suffix>weight|bias))?")
_MODEL_NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
}
_LAYER_NAMES = {
    "attn_norm": "input_layernorm",
    **dict.fromkeys(("ffn_norm", "post_attention_norm"), "post_attention_layernorm"),
    **{f"attn_{name}": f"self_attn.{name}_proj" for name in "qkv"},
    **{f"attn_{name}_norm": f"self_attn.{name}_norm" for name in "qk"},
    "attn_output": "self_attn.o_proj",
    "attn_sinks": "self_attn.sinks",
    "ffn_gate_inp": "{block}.{router}",
    "exp_probs_b": "mlp.gate.e_score_correction_bias",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **{f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
    **{f"ffn_{name}_shexp": f"mlp.{{shared}}.{name}_proj" for name in ("gate", "up", "down")},
    **{f"ffn_{n}_exps": f"{{block}}.experts.{n}_proj" for n in ("gate", "up", "gate_up", "down")},
}
_PARAMETER_STEMS = ("attn_sinks", "exp_probs_b", "ssm_a", "ssm_dt")  # They are not modules.
_SAMPLE_SIZE = 4096


def _read_tensor(tensor: Tensor, count: int | None = None) -> np.ndarray:
    """Returns the stored tensor, or its first `count` elements."""
    with tensor.file.path.open("rb") as stream:
        tensor.file.check_unchanged(os.fstat(stream.fileno()))
        size = tensor.nbytes if count is None else min(tensor.nbytes, count * tensor.dtype.itemsize)
        data = np.fromfile(stream, np.uint8, size, offset=tensor.offset).view(tensor.dtype)
    return data if count else data.reshape(tensor.shape)


def _compute_array(source: Tensor, function: _Transform) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.ascontiguousarray(
            function(source.compute() if source.compute else _read_tensor(source))
        )


def _transform(source: Tensor, function: _Transform, **changes: object) -> Tensor:
    return source._replace(compute=partial(_compute_array, source, function), **changes)  # type: ignore[arg-type]


def _select_rows(source: Tensor, rows: np.ndarray) -> Tensor:
    return _transform(source, lambda array: array[rows], shape=(len(rows), *source.shape[1:]))


class _Translator:
    def __init__(self, metadata: Metadata, config: Config) -> None:
        self.path, self.architecture, self.config = metadata.path, metadata.architecture, config
        self.has_llama_layout = self.architecture in ("llama", "granitemoe")
        self.placeholders = {
            "block": "block_sparse_moe" if self.has_llama_layout else "mlp",
            "router": {"granitemoe": "router.layer", "gpt-oss": "router"}.get(
                self.architecture, "gate"
            ),
            "shared": "shared_experts" if self.architecture == "glm4moe" else "shared_expert",
        }

    def split_rows(self, name: str, tensor: Tensor, *counts: int) -> list[np.ndarray]:
        if sum(counts) != tensor.shape[0]:
            cause = f"has {tensor.shape[0]} rows in {name}, but its metadata implies {sum(counts)}"
            raise CheckpointError(self.path, cause)
        return np.split(np.arange(sum(counts)), np.cumsum(counts)[:-1])

    def translate_layer_tensor(self, layer: int, stem: str, tensor: Tensor) -> dict[str, Tensor]:
        """Returns the modules or parameters that a tensor holds, or nothing if it is unknown."""
        config, name = self.config, f"blk.{layer}.{stem}"
        layer_types = config.get("layer_types")
        if layer_types and layer_types[layer] == "linear_attention":
            parts = self.translate_delta_tensor(name, stem, tensor)
            if parts:
                return {f"linear_attn.{key}": part for key, part in parts.items()}
        head_dim = config["head_dim"]
        query_rows = config["num_attention_heads"] * head_dim * (2 if layer_types else 1)
        counts = {"q": query_rows} | dict.fromkeys("kv", config["num_key_value_heads"] * head_dim)
        if stem == "attn_qkv" or (self.has_llama_layout and stem in ("attn_q", "attn_k")):
            roles = stem.removeprefix("attn_")
            rows = dict(
                zip(
                    roles,
                    self.split_rows(name, tensor, *map(counts.__getitem__, roles)),
                    strict=True,
                )
            )
            for role in rows.keys() & {"q", "k"} if self.has_llama_layout else ():
                # llama.cpp's RoPE rotates adjacent rows, and transformers' the halves of a head.
                rows[role] = rows[role].reshape(-1, head_dim // 2, 2).mT.ravel()
            return {f"self_attn.{role}_proj": _select_rows(tensor, rows[role]) for role in roles}
        if stem == "ffn_gate_inp_shexp" and len(tensor.shape) == 1:
            tensor = tensor._replace(shape=(1, *tensor.shape))
        return (
            {_LAYER_NAMES[stem].format(**self.placeholders): tensor} if stem in _LAYER_NAMES else {}
        )

    def translate_delta_tensor(self, name: str, stem: str, tensor: Tensor) -> dict[str, Tensor]:
        """Qwen3-Next interleaves fused projections by key head. Qwen3.5 reorders value heads."""
        config = self.config
        key_heads, heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
        key_rows, value_rows = (
            key_heads * config["linear_key_head_dim"],
            heads * config["linear_value_head_dim"],
        )
        row_counts = {
            "in_proj_qkv": (key_rows, key_rows, value_rows),
            "conv1d": (key_rows, key_rows, value_rows),
            "in_proj_z": (value_rows,),
            **dict.fromkeys(("in_proj_b", "in_proj_a", "A_log", "dt_bias"), (heads,)),
        }
        if stem in ("ssm_norm", "ssm_out"):
            columns = get_value_head_order(config["quantization_config"], value_rows)
            if stem == "ssm_out" and tensor.dtype != np.uint8 and columns is not None:
                if tensor.shape[-1] != value_rows:
                    cause = f"has {tensor.shape[-1]} columns in {name}, expected {value_rows}"
                    raise CheckpointError(self.path, cause)
                tensor = _transform(tensor, lambda array: array[..., columns])
            return {"norm" if stem == "ssm_norm" else "out_proj": tensor}
        targets = _DELTA_TARGETS.get(stem, ())
        if not targets:
            return {}
        counts = [count for target in targets for count in row_counts[target]]
        sections = self.split_rows(name, tensor, *counts)
        if stem in ("ssm_in", "ssm_ba"):
            by_head = np.arange(sum(counts)).reshape(key_heads, -1)
            sections = [s.ravel() for s in np.hsplit(by_head, np.cumsum(counts)[:-1] // key_heads)]
        parts = {}
        for target in targets:
            *rows, values = [sections.pop(0) for _ in row_counts[target]]
            order = get_value_head_order(config["quantization_config"], len(values))
            parts[target] = _select_rows(
                tensor, np.concatenate([*rows, values if order is None else values[order]])
            )
        if stem == "ssm_a":
            parts["A_log"] = _transform(
                parts["A_log"], lambda a: np.log(-a.astype(float)).astype(a.dtype)
            )
        if stem == "ssm_conv1d":
            shape = (tensor.shape[0], 1, *tensor.shape[1:])
            parts["conv1d"] = _transform(parts["conv1d"], lambda array: array[:, None], shape=shape)
        return parts


_DELTA_TARGETS = {
    "attn_qkv": ("in_proj_qkv",),
    "attn_gate": ("in_proj_z",),
    "ssm_beta": ("in_proj_b",),
    "ssm_alpha": ("in_proj_a",),
    "ssm_conv1d": ("conv1d",),
    "ssm_a": ("A_log",),
    "ssm_dt": ("dt_bias",),
    **dict.fromkeys(("attn_qkv_gate", "ssm_in"), ("in_proj_qkv", "in_proj_z")),
    **dict.fromkeys(("ssm_beta_alpha", "ssm_ba"), ("in_proj_b", "in_proj_a")),
}


def translate_tensors(
    metadata: Metadata, config: Config, stored: Mapping[str, tuple[str, Tensor]]
) -> Iterator[tuple[str, Tensor]]:
    """`stored` has each tensor's type name. A quantized tensor's suffix becomes that name."""
    translator, layer_count = _Translator(metadata, config), config["num_hidden_layers"]
    for name, (type_name, tensor) in stored.items():
        match, parts = _NAME.fullmatch(name), {}
        layer, stem, suffix = match.groups() if match else (None, "", None)
        if layer is None:
            parts = {_MODEL_NAMES[stem]: tensor} if stem in _MODEL_NAMES else {}
        elif int(layer) < layer_count:
            parts = translator.translate_layer_tensor(int(layer), stem, tensor)
            parts = {f"model.layers.{int(layer)}.{key}": part for key, part in parts.items()}
        elif int(layer) < metadata.get(".block_count", int):
            continue  # A multi-token prediction head.
        is_quantized = type_name not in FLOAT_TYPES
        is_matrix = suffix == "weight" and stem not in _PARAMETER_STEMS and "norm" not in stem
        if not parts or (is_quantized and not is_matrix):
            cause = (
                f"holds the {type_name.upper()} tensor {name!r}, which {config['model_type']} lacks"
            )
            raise CheckpointError(metadata.path, cause)
        for target, part in parts.items():
            if "layer_types" in config and "norm" in stem and stem != "ssm_norm":
                part = _transform(part, lambda array: array - array.dtype.type(1))  # Zero-centered.
            suffix = type_name if is_quantized else suffix
            yield target if stem in _PARAMETER_STEMS else f"{target}.{suffix}", part


def narrow_floats(tensors: dict[str, Tensor]) -> str:
    """Returns the model's dtype, and casts to it the `tensors` that llama.cpp had widened.

    It is that of unquantized experts, or else the narrowest that holds the norms' weights.
    """

    def holds_values(dtype: np.dtype, tensor: Tensor) -> bool:
        is_small = tensor.compute is not None and len(tensor.shape) == 1
        values = (
            _compute_array(tensor, np.asarray) if is_small else _read_tensor(tensor, _SAMPLE_SIZE)
        )
        with np.errstate(all="ignore"):
            return bool((values.astype(dtype).astype(values.dtype) == values).all())

    norms = [tensor for name, tensor in tensors.items() if name.endswith("norm.weight")]
    experts = (t.dtype for n, t in tensors.items() if ".experts." in n and n.endswith(".weight"))
    narrow = (np.dtype(FLOAT_TYPES[name]) for name in ("bf16", "f16"))
    exact = (dtype for dtype in narrow if all(holds_values(dtype, norm) for norm in norms))
    dtype = next(experts, None) or next(exact, np.dtype(np.float32))
    for name, tensor in tensors.items():
        if (
            tensor.dtype not in (dtype, np.uint8)
            and ".experts." not in name
            and holds_values(dtype, tensor)
        ):
            tensors[name] = _transform(tensor, lambda array: array.astype(dtype), dtype=dtype)
    return dtype.name
