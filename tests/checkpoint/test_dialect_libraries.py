"""Each converter against its format's own library. Optional libraries are skipped if absent."""

import importlib.util
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from support.quantized_checkpoints import (
    Awq,
    DeepseekFp4,
    Fp8,
    GptOss,
    Gptq,
    ModelOpt,
    make_compressed_config,
)

from cuda_moe.interop import to_numpy
from moe_core.dialects import dialect_of
from moe_core.reference import dequantize


def convert_and_dequantize(config, tensors):
    arrays = {
        name: t.view(torch.uint8).numpy().view("float8_e4m3fn")
        if t.dtype == torch.float8_e4m3fn
        else to_numpy(t)
        for name, t in tensors.items()
    }
    return dequantize(dialect_of({"quantization_config": config}).convert(arrays))


def load_source_file(package, path):
    """Runs one source file, since these packages cannot be imported with transformers 5."""
    if (spec := importlib.util.find_spec(package)) is None:
        pytest.skip(f"needs {package}")
    return runpy.run_path(str(Path(spec.origin).parent / path))


def make_random_tensors(writer, rng):
    return {name: torch.from_numpy(t) for name, t in writer.make_layer(rng, 32, 256)[0].items()}


def compress_and_decode(format, settings, tensors):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme

    scheme = QuantizationScheme(targets=["Linear"], weights=settings)
    compressor = BaseCompressor.get_value_from_registry(format)
    stored = compressor.compress(tensors, scheme)
    config = make_compressed_config(format, **scheme.weights.model_dump(mode="json"))
    return convert_and_dequantize(config, stored), compressor.decompress(stored, scheme)[
        "weight"
    ].float()


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("group_size", [64, -1])
def test_compressed_tensors_integers(bits, symmetric, group_size, rng):
    shape, middle = (20, 1 if group_size == -1 else 4), 2 ** (bits - 1)
    tensors = {
        "weight": torch.tensor(rng.normal(size=(20, 256))).float(),
        "weight_scale": torch.tensor(rng.uniform(1, 3, shape) / middle).half().float(),
        "weight_zero_point": torch.tensor(rng.integers(-middle, middle, shape, np.int8)),
    }
    tensors["weight_zero_point"] *= not symmetric
    settings = {"num_bits": bits, "symmetric": symmetric, "group_size": group_size}
    np.testing.assert_array_equal(*compress_and_decode("pack-quantized", settings, tensors))


@pytest.mark.parametrize(
    ("format", "settings", "shape"),
    [
        ("float-quantized", {"strategy": "tensor"}, (1,)),
        ("float-quantized", {"strategy": "channel"}, (160, 1)),
        ("float-quantized", {"strategy": "group", "group_size": 64}, (160, 4)),
        ("float-quantized", {"strategy": "block", "block_structure": [128, 128]}, (2, 2)),
        ("int-quantized", {"strategy": "channel"}, (160, 1)),
    ],
    ids=str,
)
def test_compressed_tensors_bytes(format, settings, shape, rng):
    tensors = {
        "weight": torch.tensor(rng.normal(size=(160, 256))).float(),
        "weight_scale": torch.tensor(rng.uniform(1, 2, shape) / 64).half().float(),
    }
    settings = settings | {"num_bits": 8, "type": format.partition("-")[0]}
    np.testing.assert_array_equal(*compress_and_decode(format, settings, tensors))


@pytest.mark.parametrize("writer", [Fp8(), DeepseekFp4()], ids=str)
def test_transformers_fp8(writer, rng):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    arrays = writer.make_layer(rng, 256, 384)[0]
    weight, scales = (
        torch.from_numpy(a.view(np.uint8)).view(getattr(torch, a.dtype.name))
        for a in arrays.values()
    )
    expected = Fp8Dequantize(None)._dequantize_one(weight, scales, torch.float32)
    actual = dequantize(dialect_of({"quantization_config": writer.config}).convert(arrays))
    np.testing.assert_array_equal(actual.astype(np.float32), expected)


def test_compressed_tensors_nvfp4(rng):
    tensors = {
        "weight": torch.tensor(rng.normal(size=(20, 64))).float(),
        "weight_scale": torch.tensor(rng.uniform(100, 448, (20, 4)))
        .to(torch.float8_e4m3fn)
        .float(),
        "weight_global_scale": torch.tensor([700.0]),
    }
    settings = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
    actual, expected = compress_and_decode("nvfp4-pack-quantized", settings, tensors)
    np.testing.assert_allclose(actual, expected, rtol=2**-8)  # The library returns bfloat16.


def test_compressed_tensors_mxfp4(rng):
    tensors = {
        "weight": torch.tensor(rng.normal(size=(20, 64))).float(),
        "weight_scale": torch.tensor(2.0 ** rng.integers(-3, 1, (20, 2))).float(),
    }
    settings = {"num_bits": 4, "type": "float", "group_size": 32, "scale_dtype": torch.uint8}
    np.testing.assert_array_equal(*compress_and_decode("mxfp4-pack-quantized", settings, tensors))


def test_transformers_mxfp4(rng):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    tensors = {name: t[None] for name, t in make_random_tensors(GptOss(), rng).items()}
    expected = convert_moe_packed_tensors(tensors["blocks"], tensors["scales"]).mT.float()
    np.testing.assert_array_equal(convert_and_dequantize(GptOss().config, tensors), expected)


def test_autoawq(rng):
    dequantize_gemm = load_source_file("awq", "utils/packing_utils.py")["dequantize_gemm"]
    tensors = make_random_tensors(Awq(), rng)
    expected = dequantize_gemm(
        tensors["qweight"], tensors["qzeros"], tensors["scales"].float(), 4, 32
    )
    np.testing.assert_array_equal(convert_and_dequantize(Awq().config, tensors), expected.T)


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_auto_gptq(bits, rng):
    cls = load_source_file("auto_gptq", "nn_modules/qlinear/qlinear_cuda.py")["QuantLinear"]
    layer = cls(bits, 32, 256, 32, False, weight_dtype=torch.float32)
    tensors = make_random_tensors(Gptq(bits), rng)
    layer.load_state_dict(tensors)
    np.testing.assert_array_equal(
        convert_and_dequantize(Gptq(bits).config, tensors), layer(torch.eye(256)).T
    )


def test_modelopt(rng):
    cls = pytest.importorskip("modelopt.torch.quantization.qtensor").NVFP4QTensor
    codes, scales, factor = cls.quantize(torch.tensor(rng.normal(size=(20, 64))).float(), 16)
    expected = codes.dequantize(scale=scales, double_scale=factor, block_sizes={-1: 16})
    tensors = {"weight": codes._quantized_data, "weight_scale": scales, "weight_scale_2": factor}
    np.testing.assert_allclose(
        convert_and_dequantize(ModelOpt().config, tensors), expected, rtol=2**-22
    )
