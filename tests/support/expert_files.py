"""Writes reference experts as checkpoints, in the layouts that published models use."""

import json
import shutil
from pathlib import Path

import numpy as np

from moe_core.checkpoint.expert_tensors import match_expert_tensors
from moe_core.checkpoint.index import DTYPES, index_safetensors
from support.cases import make_experts

_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def make_layers(rng, layers=4, count=16, hidden=64, intermediate=64, **options):
    return [make_experts(rng, hidden, intermediate, count, **options) for _ in range(layers)]


def get_expert_bytes(experts):
    return experts.nbytes // experts.num_experts


def write_safetensors(path, tensors, misalignment=3, alignment=16):
    """Misaligns the data as some writers do. The safetensors library would align it."""
    entries, offset = {}, 0
    for name, array in tensors.items():
        span = [offset, offset := offset + array.nbytes]
        entries[name] = {
            "dtype": _DTYPE_NAMES[array.dtype],
            "shape": array.shape,
            "data_offsets": span,
        }
    header = json.dumps(entries).encode()
    header += b" " * ((misalignment - 8 - len(header)) % alignment)
    data = b"".join(array.tobytes() for array in tensors.values())
    path.write_bytes(len(header).to_bytes(8, "little") + header + data)


def build_tensors(layers, per_expert=False, fused=None):
    """`fused` is None, "halves" or "interleaved"."""
    tensors = {}
    for index, experts in enumerate(layers):
        matrices = {f"{role}_proj": p.arrays for role, p in experts.projections.items()}
        if fused:
            gate, up = matrices.pop("gate_proj"), matrices.pop("up_proj")
            axis = 1 if fused == "halves" else 2
            matrices["gate_up_proj"] = {
                name: np.stack([a, up[name]], axis).reshape(len(a), -1, *a.shape[2:])
                for name, a in gate.items()
            }
        block = f"model.layers.{index}.mlp.experts"
        for matrix, arrays in matrices.items():
            for name, array in arrays.items():
                if per_expert:
                    tensors |= {f"{block}.{e}.{matrix}.{name}": a for e, a in enumerate(array)}
                else:
                    tensors[f"{block}.{matrix}.{name}"] = array
    return tensors


def write_checkpoint(directory, layers, *, shards=2, config=(), **layout):
    directory.mkdir(exist_ok=True)
    tensors, weight_map = list(build_tensors(layers, **layout).items()), {}
    for shard in range(shards):
        name = f"model-{shard + 1:05}-of-{shards:05}.safetensors"
        write_safetensors(directory / name, shard_tensors := dict(tensors[shard::shards]))
        weight_map |= dict.fromkeys(shard_tensors, name)
    (directory / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    defaults = {"model_type": "qwen3_moe", "num_experts_per_tok": 2}
    if layers[0].up.format.is_quantized:
        defaults["quantization"] = layers[0].up.format.keywords
    (directory / "config.json").write_text(json.dumps(defaults | dict(config)))
    return directory


def copy_with_changed_expert(directory):
    """Writes `{directory}-changed`, in which one bit of one expert weight is flipped."""
    tensors = index_safetensors(Path(shutil.copytree(directory, f"{directory}-changed")))
    tensor = tensors[max(match_expert_tensors(tensors))]
    content = bytearray(tensor.file.path.read_bytes())
    content[tensor.offset + tensor.nbytes // 2] ^= 1
    tensor.file.path.write_bytes(content)


def write_raw(directory, layers):
    for index, experts in layers.items():
        for role, projection in experts.projections.items():
            for name, array in projection.arrays.items():
                (directory / f"layer{index:02}.{role}_proj.{name}.bin").write_bytes(array.tobytes())
    return directory
