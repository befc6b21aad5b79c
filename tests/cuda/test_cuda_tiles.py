"""M tiles of every size, more tiles than the GPU has blocks, and weights of any magnitude."""

import dataclasses

import numpy as np
import pytest
import torch
from support.backends import CUDA, CUDA_PATHS, on_backends
from support.cases import (
    BF16,
    F16,
    assert_bitwise_equal,
    assert_close,
    check_layer,
    make_experts,
    make_inputs,
    make_normal,
    make_projection,
    replace_arrays,
)

from cuda_moe.backends.cuda import heuristics
from cuda_moe.backends.cuda.gemm_problem import create_problems
from moe_core import reference
from moe_core.accuracy import compute_row_error

LAYERS = pytest.mark.parametrize(
    ("format", "dtype", "intermediate"),
    [
        ("affine4-g64", BF16, 384),
        ("mxfp4", BF16, 352),
        (("affine2-g32", "affine8-g32", "affine1-g32"), F16, 160),
    ],
    ids=["simple", "ragged", "mixed"],
)


def check_pair_counts(backend, rng, experts, dtype, counts):
    x, _, scores = make_inputs(rng, experts, sum(counts), k=1, dtype=dtype)
    ids = rng.permutation(np.repeat(np.arange(len(counts)), counts))[:, None]
    actual = check_layer(backend, x, ids, scores, experts)
    # A token's output depends on neither the size of its M tile nor its index there.
    assert_bitwise_equal(
        backend.fused_moe(x[::-1].copy(), ids[::-1].copy(), scores[::-1].copy(), experts)[::-1],
        actual,
    )


@on_backends(CUDA_PATHS)
@LAYERS
def test_m_tiles_of_every_size(backend, rng, format, dtype, intermediate):
    counts = [0, 1, 8, 9, *range(15, 160, 16), *range(16, 160, 16), 145, 289, 700]
    experts = make_experts(rng, 640, intermediate, len(counts), format, bias=True)
    check_pair_counts(backend, rng, experts, dtype, counts)


@on_backends(CUDA)
@LAYERS
@pytest.mark.parametrize(("tile_m", "sm_count"), [(8, 1), (16, 1), (32, 1), (32, 500), (48, 1)])
def test_every_small_m_tile(backend, rng, tile_m, sm_count, format, dtype, intermediate):
    """K spans three scale stages, the last of them partial. Many SMs select a larger split-K."""
    counts = [0, 1, 8, 9, 17, 25, 33, 41, 48, 49]
    hidden = 33 * 128 + intermediate % 128
    experts = make_experts(rng, hidden, intermediate % 256, len(counts), format, bias=True)
    with heuristics.force_kernel("small_m", tile_m=tile_m, sm_count=sm_count):
        check_pair_counts(backend, rng, experts, dtype, counts)


@on_backends(CUDA)
@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@pytest.mark.parametrize(("format", "hidden"), [("affine4-g64", 768), ("mxfp4", 736)])
def test_tall_tiles(backend, rng, format, hidden, dtype):
    """There are more tiles than blocks. Selecting for one SM makes the tall shape the cheapest."""
    counts = [0, 1, *range(15, 82), 161, *[20] * 10]
    experts = make_experts(rng, hidden, hidden - 384, len(counts), format, bias=True)
    weights, precision = backend.convert(experts).descriptor, getattr(torch, dtype.name)
    problems = create_problems((weights.mlp, weights.down.mlp), 1, *[precision] * 3)
    with heuristics.force_kernel(sm_count=1):
        shapes = heuristics.select_gemm_shapes(
            sum(counts), len(counts), problems, 90, 132, 227 << 10
        )
        assert {shape.warp_tiles for shape in shapes} == {12}
        check_pair_counts(backend, rng, experts, dtype, counts)


@on_backends(CUDA)
def test_interleaved_m_tiles(backend, rng):
    counts = [0, 8, 9, 17, 64, 65, 83]
    projection, x = make_projection(rng, (160, 384)), make_normal(rng, 83, 384)
    with heuristics.force_kernel("small_m", tile_m=8, interleave_tiles=True):
        check_pair_counts(backend, rng, make_experts(rng, 384, 160, len(counts)), BF16, counts)
        assert_close(backend.linear(x, projection), reference.linear(x, projection), BF16)


@on_backends(CUDA_PATHS)
@pytest.mark.parametrize(
    ("format", "dtype", "exponents"),
    [
        ("affine4-g64", BF16, (-90, 0, 90)),
        ("mxfp4", BF16, (-90, 0, 90)),
        ("affine4-g64", F16, (-18, 0, 18)),
        ("mxfp4", F16, (-18, 0, 18)),
    ],
    ids=str,
)
def test_extreme_weights_whose_magnitude_grows_along_k(backend, rng, format, dtype, exponents):
    unscaled = make_projection(rng, (48, 1536), format)
    for exponent in exponents:
        # Each row grows at its own rate, so rows are rescaled in different K blocks.
        growth = rng.uniform(0, 12, (48, 1)) * np.linspace(-1, 0, unscaled.scales.shape[-1])
        shifts = exponent + 5 + growth.astype(int)
        if unscaled.biases is None:
            arrays = {"scales": (unscaled.scales + shifts).astype(np.uint8)}
        else:
            arrays = {
                name: np.ldexp(getattr(unscaled, name).astype(float), shifts).astype(BF16)
                for name in ("scales", "biases")
            }
        projection = dataclasses.replace(unscaled, **arrays)
        x = (make_normal(rng, 20, 1536, dtype=float) * 2.0 ** (-2 * exponent // 3)).astype(dtype)
        assert_close(backend.linear(x, projection), reference.linear(x, projection), dtype)


def scale_weights(experts, name, factors):
    projection = getattr(experts, name)
    arrays = {n: (getattr(projection, n) * factors).astype(BF16) for n in ("scales", "biases")}
    return replace_arrays(experts, name, **arrays)


@on_backends(CUDA_PATHS)
@pytest.mark.parametrize("exponent", [-24, 24])
def test_fp16_intermediates_of_extreme_magnitude(backend, rng, exponent):
    experts = scale_weights(
        scale_weights(make_experts(rng), "up", 2.0**exponent), "down", 2.0**-exponent
    )
    check_layer(backend, *make_inputs(rng, experts, tokens=40, dtype=F16), experts)


@on_backends(CUDA_PATHS)
def test_fp16_intermediates_of_mixed_magnitudes(backend, rng):
    """Each group of down cancels most of its intermediates' magnitude, so all contribute."""
    experts = make_experts(rng, 128, 352, format="affine4-g32")
    groups = rng.integers(-6, 7, 11)
    rows = np.repeat(groups, 32) + np.repeat(rng.integers(3, size=22), 16)
    experts = scale_weights(
        scale_weights(experts, "up", 2.0 ** rows[:, None]), "down", 2.0**-groups
    )
    check_layer(backend, *make_inputs(rng, experts, tokens=5, dtype=F16), experts)


@on_backends(CUDA)
@pytest.mark.parametrize("tokens", [3, 70, 700])
def test_all_tokens_on_one_of_many_experts(backend, rng, tokens):
    experts = make_experts(rng, 128, 256, 64)
    x, ids, scores = make_inputs(rng, experts, tokens)
    check_layer(backend, x, np.full_like(ids, 63), scores, experts)


@on_backends(CUDA)
def test_more_experts_than_the_sort_counts_in_shared_memory(backend, rng):
    experts = make_experts(rng, 32, 32, 4100)
    check_layer(backend, *make_inputs(rng, experts, tokens=4200, k=4), experts)


@on_backends(CUDA_PATHS)
@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@pytest.mark.parametrize("format", ["mxfp8", "fp8-g128"])
def test_a_nan_code_affects_only_its_row(backend, rng, format, dtype):
    projection = make_projection(rng, (32, 256), format)
    codes = projection.weight.view(np.uint8)
    codes[3, 17], codes[20, 254] = 0x7F, 0xFF
    is_nan = np.isnan(
        backend.linear(make_normal(rng, 20, 256, dtype=dtype), projection).astype(float)
    )
    assert (is_nan == np.isin(np.arange(32), [3, 20])).all()


@on_backends(CUDA_PATHS)
@pytest.mark.parametrize(
    "format", ["affine1-g64", "affine4-g128", "affine8-g32", "nvfp4", "mxfp8", "fp8-g128"]
)
def test_fp16_activations_of_any_magnitude(backend, rng, format):
    """Codes are fp16 subnormals too, and tensor cores truncate terms far below the largest one."""
    projection = make_projection(rng, (32, 1024), format)
    x = make_normal(rng, 3, 1024, dtype=float) * [[2.0**-12], [1], [2.0**10]]
    x[:, ::100] *= 15
    x = x.astype(F16)
    assert_close(backend.linear(x, projection), reference.linear(x, projection), F16)


@on_backends(CUDA_PATHS)
@pytest.mark.parametrize("exponent", [-80, -31, 0, 18, 90])
def test_fp16_pair_outputs_of_any_magnitude(backend, rng, exponent):
    """Some outputs are a thousand times their neighbours, with which they share an exponent."""
    experts = make_experts(rng)
    factors = 2.0**exponent * np.where(np.arange(experts.hidden) % 7, 1, 1024)[:, None]
    experts = scale_weights(experts, "down", factors)
    x, ids, scores = make_inputs(rng, experts, tokens=40, dtype=F16)
    inputs = x, ids, (scores.astype(float) * 2.0**-exponent).astype(np.float32), experts
    small = np.s_[:, np.arange(experts.hidden) % 7 > 0]
    actual, expected = check_layer(backend, *inputs)[small], reference.fused_moe(*inputs)[small]
    assert compute_row_error(actual, expected) < 1024 * 2.0**-16
