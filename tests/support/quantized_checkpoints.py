"""Writes layers in other libraries' formats, from their definitions and one code at a time."""

import json
import re
import shutil
from dataclasses import dataclass, field
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import load_file, save_file

from support.optional_mlx import mlx_moe, mx

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def pack_codes(codes, bits):
    """Packs each row into int32 words, least significant bit first, with zero padding."""
    bit_array = (codes[..., None].astype(np.uint8) >> np.arange(bits, dtype=np.uint8)) & 1
    bit_array = bit_array.reshape(*codes.shape[:-1], -1)
    bit_array = np.pad(
        bit_array, [(0, 0)] * (bit_array.ndim - 1) + [(0, -bit_array.shape[-1] % 32)]
    )
    return np.ascontiguousarray(np.packbits(bit_array, axis=-1, bitorder="little")).view(np.int32)


@dataclass(frozen=True)
class IntegerWriter:
    """`layer` returns a random layer's tensors by suffix, and its weights in float64."""

    bits: int = 4
    group_size: int = 32
    symmetric: bool = False
    scale_dtype: type = np.float16
    activation_order: bool = field(default=False, kw_only=True, repr=False)

    def make_layer(self, rng, outputs, inputs):
        size = inputs if self.group_size == -1 else self.group_size
        groups, middle = np.arange(inputs) // size, 2 ** (self.bits - 1)
        shape = (outputs, groups[-1] + 1)
        groups = rng.permutation(groups) if self.activation_order else groups
        codes = rng.integers(0, 2 * middle, (outputs, inputs))
        zeros = rng.integers(middle - 1, middle + 2, shape)
        if self.symmetric:
            zeros[:] = middle
        scales = (rng.uniform(1, 2, shape) / middle / inputs**0.5).astype(self.scale_dtype)
        weights = (codes - zeros[:, groups]) * scales.astype(np.float64)[:, groups]
        tensors = self.pack_tensors(codes, zeros, scales, groups.astype(np.int32))
        return {name: np.ascontiguousarray(t) for name, t in tensors.items()}, weights


class Awq(IntegerWriter):
    @property
    def config(self):
        settings = {"bits": 4, "group_size": self.group_size, "version": "gemm"}
        return {"quant_method": "awq", "zero_point": True, **settings}

    def pack_tensors(self, codes, zeros, scales, groups):
        order = np.arange(len(codes)).reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].ravel()
        packed = {"qweight": pack_codes(codes[order].T, 4), "qzeros": pack_codes(zeros[order].T, 4)}
        return {**packed, "scales": scales.T}


@dataclass(frozen=True)
class Gptq(IntegerWriter):
    version: str = "gptq"

    @property
    def config(self):
        settings = {"bits": self.bits, "group_size": self.group_size, "sym": self.symmetric}
        settings["desc_act"] = self.activation_order
        return {"quant_method": "gptq", "checkpoint_format": self.version, **settings}

    def pack_tensors(self, codes, zeros, scales, groups):
        return {
            "qweight": pack_codes(codes, self.bits).T,
            "qzeros": pack_codes(zeros.T - (self.version == "gptq"), self.bits),
            "scales": scales.T,
            "g_idx": groups,
        }


def make_compressed_config(format, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}


class Packed(IntegerWriter):
    @property
    def config(self):
        grouping = {"strategy": "group", "group_size": self.group_size}
        if self.group_size == -1:
            grouping = {"strategy": "channel", "group_size": None}
        return make_compressed_config(
            "pack-quantized", num_bits=self.bits, type="int", symmetric=self.symmetric, **grouping
        )

    def pack_tensors(self, codes, zeros, scales, groups):
        return {
            "weight_packed": pack_codes(codes, self.bits),
            "weight_scale": scales,
            "weight_shape": np.array(codes.shape),
            **({"weight_g_idx": groups} if self.activation_order else {}),
            **({} if self.symmetric else {"weight_zero_point": pack_codes(zeros.T, self.bits).T}),
        }


class Int8(Packed):
    @property
    def config(self):
        return super().config | {"format": "int-quantized"}

    def pack_tensors(self, codes, zeros, scales, groups):
        zero_points = {} if self.symmetric else {"weight_zero_point": (zeros - 128).astype(np.int8)}
        return {"weight": (codes - 128).astype(np.int8), "weight_scale": scales, **zero_points}


@dataclass(frozen=True)
class Fp8:
    """A `block_shape` of -1 along an axis means one scale for all of it."""

    block_shape: tuple[int, int] = (128, 128)
    suffix: str = "weight_scale_inv"
    scale_dtype: type = np.float32

    @property
    def config(self):
        block_shape = list(self.block_shape) if min(self.block_shape) > 0 else None
        return {"quant_method": "fp8", "weight_block_size": block_shape}

    def make_layer(self, rng, outputs, inputs):
        codes = rng.normal(0, 64, (outputs, inputs)).astype(ml_dtypes.float8_e4m3fn)
        rows, columns = (
            np.arange(length) // (length if size == -1 else size)
            for length, size in zip(codes.shape, self.block_shape, strict=True)
        )
        scales = rng.uniform(0.5, 2, (rows[-1] + 1, columns[-1] + 1)) / 64 / inputs**0.5
        scales = scales.astype(self.scale_dtype)
        weights = codes.astype(np.float64) * scales.astype(np.float64)[np.ix_(rows, columns)]
        stored = scales.reshape(()) if self.block_shape == (-1, -1) else scales
        return {"weight": codes, self.suffix: stored}, weights


@dataclass(frozen=True)
class ModelOpt:
    @property
    def config(self):
        return {"quant_method": "modelopt", "quant_algo": "NVFP4"}

    def make_layer(self, rng, outputs, inputs):
        codes = rng.integers(0, 16, (outputs, inputs))
        scales = rng.uniform(100, 448, (outputs, inputs // 16)).astype(ml_dtypes.float8_e4m3fn)
        factor = rng.uniform(0.5, 2) / 1000 / inputs**0.5
        tensors, factor = self.pack_tensors(pack_codes(codes, 4).view(np.uint8), scales, factor)
        return tensors, E2M1[codes] * scales.astype(np.float64).repeat(16, axis=1) * factor

    def pack_tensors(self, codes, scales, factor):
        stored = np.array(factor, np.float32)
        tensors = {"weight": codes, "weight_scale": scales, "weight_scale_2": stored}
        return {**tensors, "input_scale": np.ones((), np.float32)}, float(stored)


class PackedNvfp4(ModelOpt):
    @property
    def config(self):
        settings = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
        return make_compressed_config("nvfp4-pack-quantized", **settings)

    def pack_tensors(self, codes, scales, factor):
        stored = np.array([1 / factor], np.float32)
        tensors = {"weight_packed": codes, "weight_scale": scales, "weight_global_scale": stored}
        return {**tensors, "input_global_scale": np.ones(1, np.float32)}, 1 / stored.item()


@dataclass(frozen=True)
class GptOss:
    @property
    def config(self):
        return {"quant_method": "mxfp4"}

    def make_layer(self, rng, outputs, inputs):
        codes = rng.integers(0, 16, (outputs, inputs))
        scales = rng.integers(120, 123, (outputs, inputs // 32), np.uint8)
        weights = E2M1[codes] * 2.0 ** (scales.astype(int) - 127).repeat(32, axis=1)
        return self.pack_tensors(pack_codes(codes, 4).view(np.uint8), scales), weights

    def pack_tensors(self, codes, scales):
        return {"blocks": codes.reshape(len(codes), -1, 16), "scales": scales}


class PackedMxfp4(GptOss):
    @property
    def config(self):
        settings = {"num_bits": 4, "type": "float", "strategy": "group", "group_size": 32}
        return make_compressed_config("mxfp4-pack-quantized", **settings)

    def pack_tensors(self, codes, scales):
        return {"weight_packed": codes, "weight_scale": scales}


class DeepseekFp4(GptOss):
    @property
    def config(self):
        return Fp8().config | {"scale_fmt": "ue8m0"}

    def pack_tensors(self, codes, scales):
        return {"weight": codes.view(np.int8), "scale": scales.view(ml_dtypes.float8_e8m0fnu)}


class Mixed:
    """Writes each layer with the first of `writers` whose key is a pattern in its name."""

    def __init__(self, config, writers):
        self.config, self._writers = config, writers

    def select_writer(self, name):
        return next((w for pattern, w in self._writers.items() if re.search(pattern, name)), None)


MODEL_WRITERS = [
    Awq(),
    Gptq(3),
    Gptq(8, -1, True, version="gptq_v2"),
    Packed(4, 64),
    Packed(8, 32, True),
    ModelOpt(),
    PackedNvfp4(),
    PackedMxfp4(),
    Fp8((32, 32)),
]


def write_quantized_checkpoint(
    source, writer, rng, skip_pattern=r"embed|lm_head|gate\.|router|conv|norm"
):
    """Writes two copies of the unquantized checkpoint `source`, with random matrices.

    The first is in the writer's format. The second holds the same weights unquantized. Tensors
    whose names match the regular expression `skip_pattern` are copied unchanged.
    """
    quantized, dequantized = {}, {}
    for name, array in load_file(source / "model.safetensors").items():
        quantized[name] = dequantized[name] = array
        is_matrix = name.endswith(".weight") and array.ndim == 2
        if isinstance(writer, Mixed):
            layer_writer = writer.select_writer(name)
        else:
            is_skipped = any(size % 32 for size in array.shape) or re.search(skip_pattern, name)
            layer_writer = None if is_skipped else writer
        if is_matrix and layer_writer:
            tensors, weights = layer_writer.make_layer(rng, *array.shape)
            dequantized[name] = np.ascontiguousarray(weights, np.float32).astype(array.dtype)
            del quantized[name]
            quantized.update({name.removesuffix("weight") + s: t for s, t in tensors.items()})
    config = json.loads((source / "config.json").read_text())
    directories = [
        shutil.copytree(source, f"{source}-{suffix}") for suffix in ("quantized", "plain")
    ]
    for directory, tensors in zip(directories, (quantized, dequantized), strict=True):
        save_tensors(directory, tensors)
    config["quantization_config"] = writer.config
    Path(directories[0], "config.json").write_text(json.dumps(config))
    return map(Path, directories)


def rewrite_experts(directory, block, matrices):
    """Replaces each layer's stacked projections under `block` by `matrices(gate, up, down)`."""
    path = str(directory / "model.safetensors")
    mx.eval(tensors := mx.load(path))
    for prefix in {name.partition(block)[0] for name in tensors if block in name}:
        parts = {"gate_proj": {}, "up_proj": {}, "down_proj": {}}
        for name in [name for name in tensors if name.startswith(prefix + block)]:
            *_, role, suffix = name.split(".")
            parts[role][suffix] = tensors.pop(name)
        tensors |= {prefix + name: array for name, array in matrices(*parts.values()).items()}
    mx.save_safetensors(path, tensors)


def to_mixtral_names(*projections):
    named = zip(("w1", "w3", "w2"), projections, strict=True)
    return {f"experts.{e}.{n}.weight": w for n, p in named for e, w in enumerate(p["weight"])}


def save_tensors(directory, tensors):
    arrays = {
        n: t
        if isinstance(t, np.ndarray | np.generic)
        else mlx_moe.weights.to_numpy(mx.contiguous(t))
        for n, t in tensors.items()
    }
    save_file(arrays, Path(directory, "model.safetensors"), {"format": "pt"})
