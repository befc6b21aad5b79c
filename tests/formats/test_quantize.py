"""`quantize` and `Experts.synthetic` are correct, and bitwise identical in both packages."""

import dataclasses

import numpy as np
import pytest
from support.backends import CUDA, MLX_KERNELS, TORCH_CPU, Mlx, on_backends
from support.cases import DTYPES, F32, assert_bitwise_equal, make_normal
from support.optional_mlx import mlx_moe, mx

from moe_core import QUANTIZED_FORMATS, reference

each_format = pytest.mark.parametrize("format", QUANTIZED_FORMATS, ids=str)
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def assert_same_weights(backend, projection, arrays):
    assert len(projection.arrays) == len(arrays)
    for actual, expected in zip(projection.arrays.values(), map(Mlx().numpy, arrays), strict=True):
        assert_bitwise_equal(backend.numpy(actual).view(expected.dtype), expected)


def make_weights(rng, dtype):
    """Returns rows of several magnitudes, with a zero, a constant and a positive one."""
    w = make_normal(rng, 2, 24, 256, dtype=F32) * rng.choice([0.02, 1, 30], (2, 24, 1))
    w[0, 0], w[0, 1], w[0, 2] = 0, 0.5, abs(w[0, 2]) + 3
    return w.astype(dtype)


def decode_every_code(projection):
    """Yields the weights of `projection` if all its codes were 0, 1 and so on."""
    bits, row_bytes = projection.bits, projection.weight.shape[-1] * 4
    for code in range(2**bits):
        eight_codes = sum(code << bits * i for i in range(8)).to_bytes(bits, "little")
        row = np.frombuffer(eight_codes * (row_bytes // bits), np.uint32)
        weight = np.broadcast_to(row, projection.weight.shape)
        yield reference.dequantize(dataclasses.replace(projection, weight=weight))


@on_backends(MLX_KERNELS[:1], TORCH_CPU, CUDA)
@each_format
def test_quantize_selects_the_nearest_code_and_covers_the_range(backend, rng, format):
    w = (make_normal(rng, 4, 256, dtype=F32) * [[0.2], [1], [5], [30]]).astype(F32)
    projection = backend.package.quantize(backend.array(w), **format.keywords)
    assert projection.format == format
    arrays = {name: backend.numpy(array) for name, array in projection.arrays.items()}
    arrays["weight"] = arrays["weight"].view(np.uint32)
    projection = reference.Projection(**arrays, **format.keywords)
    decoded = reference.dequantize(projection)

    min_error = np.nanmin([abs(values - w) for values in decode_every_code(projection)], axis=0)
    assert np.all(abs(decoded - w) <= min_error + 1e-6 * abs(w).max(-1, keepdims=True))
    actual, expected = (abs(a).reshape(-1, format.group_size).max(-1) for a in (decoded, w))
    # The coarsest spacing at the top of a range is that of e2m1, where 5 rounds to 4 or 6.
    np.testing.assert_allclose(actual, expected, rtol=0.2)


@on_backends(TORCH_CPU)
@each_format
@each_dtype
def test_quantize_is_bitwise_identical_in_torch_and_mlx(backend, rng, format, dtype):
    w = make_weights(rng, dtype)
    expected = mlx_moe.quantize(Mlx().array(w), **format.keywords, stream=mx.cpu)
    actual = backend.package.quantize(backend.array(w), **format.keywords)
    assert actual.format == expected.format == format
    assert_same_weights(backend, actual, expected.arrays.values())


@on_backends(CUDA)
@each_format
@each_dtype
def test_quantize_is_bitwise_identical_on_gpu_and_cpu(backend, rng, format, dtype):
    w = backend.array(make_weights(rng, dtype))
    actual, expected = (backend.package.quantize(a, **format.keywords) for a in (w, w.cpu()))
    assert actual.format == format
    assert actual.arrays.keys() == expected.arrays.keys()
    for name, tensor in actual.arrays.items():
        assert tensor.is_cuda
        assert_bitwise_equal(backend.numpy(tensor), backend.numpy(expected.arrays[name]))


@on_backends(MLX_KERNELS[:1], TORCH_CPU)
def test_default_settings_match_mlx(backend, rng):
    w = make_normal(rng, 8, 128)
    for mode in ("affine", "mxfp4", "mxfp8", "nvfp4"):
        actual = backend.package.quantize(backend.array(w), mode=mode)
        assert_same_weights(backend, actual, mx.quantize(Mlx().array(w), mode=mode))


@on_backends(TORCH_CPU)
@each_format
def test_synthetic_experts_agree_and_keep_the_scale_of_x(backend, rng, format):
    actual = backend.package.Experts.synthetic(256, 128, 3, seed=5, device="cpu", **format.keywords)
    expected = mlx_moe.Experts.synthetic(256, 128, 3, seed=5, **format.keywords)
    for name, projection in actual.projections.items():
        assert_same_weights(backend, projection, list(expected.projections[name].arrays.values()))
    assert 0.7 < backend.dequantize(actual.up).std() * 256**0.5 < 1.5
    assert np.isfinite(
        backend.expert_outputs(make_normal(rng, 1, 256), np.arange(3)[None], actual)
    ).all()
    other = mlx_moe.Experts.synthetic(256, 128, 3, seed=6, **format.keywords)
    assert not mx.array_equal(other.up.weight, expected.up.weight)
