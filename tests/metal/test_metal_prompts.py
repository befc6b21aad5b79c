"""Metal's sorted path, for many tokens, satisfies the same contract as the others."""

import mlx.core as mx
import numpy as np
import pytest
from support.backends import METAL, on_backends
from support.cases import (
    DTYPES,
    F16,
    F32,
    assert_close,
    assert_layer_close,
    check_layer,
    make_experts,
    make_inputs,
)

import mlx_moe
from moe_core import reference

pytestmark = on_backends(METAL)

TOKEN_COUNT = 40


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_option_with_invalid_ids(backend, rng, dtype):
    formats = ("nvfp4", "affine3-g64", "bfloat16")
    experts, shared = (make_experts(rng, count=n, format=formats, bias=True) for n in (8, 1))
    x, ids, scores = make_inputs(rng, experts, TOKEN_COUNT, dtype=dtype)
    ids[::3, 0], ids[3], scores[3] = 8, -1, np.nan
    assert not check_layer(backend, x, ids, scores, experts)[3].any()
    check_layer(backend, x, ids, scores, experts, shared=shared, shared_gate=x[0] / 16)
    pairs = backend.expert_outputs(x, ids, experts)
    assert_close(pairs, reference.expert_outputs(x, ids, experts), dtype)
    args = (pairs[..., :128], pairs[..., 128:], ids, scores, experts.down)
    assert_close(backend.down_accumulate(*args), reference.down_accumulate(*args), dtype)


def test_float16_intermediates_do_not_overflow(backend):
    up, down = np.full((1, 128, 256), 300 / 256, F16), np.full((1, 256, 128), 2**-10, F16)
    experts = reference.Experts(*map(reference.Projection, (up, up, down)))
    routing = np.zeros((TOKEN_COUNT, 1), np.int32), np.ones((TOKEN_COUNT, 1), F32)
    check_layer(backend, np.ones((TOKEN_COUNT, 256), F16), *routing, experts)


@pytest.mark.parametrize("magnitude", [2**-9, 2**13])
def test_float16_rows_are_scaled_into_range(backend, rng, magnitude):
    """The activations are near 2^-19 or 2^26, both outside float16's normal range."""
    experts = make_experts(rng, scale_dtype=F16)
    x, ids, scores = make_inputs(rng, experts, TOKEN_COUNT, dtype=F32)
    x = (x * magnitude).astype(F16)
    assert_layer_close(
        backend.fused_moe(x, ids, scores, experts, out_dtype=F32), x, ids, scores, experts
    )


def test_compile_vmap_and_vjp(backend, rng):
    source = make_experts(rng, 64, 64, format=("affine4-g32", "nvfp4", "mxfp8"), bias=True)
    x, ids, scores, experts = map(
        backend.convert, (*make_inputs(rng, source, TOKEN_COUNT, dtype=F32), source)
    )

    def layer(x, scores):
        return mlx_moe.fused_moe(x, ids, scores, experts)

    assert mx.array_equal(mx.compile(layer)(x, scores), layer(x, scores))
    mapped = mx.vmap(layer, (0, None))(mx.stack([-x, x]), scores)
    assert_close(backend.numpy(mapped[1]), backend.numpy(layer(x, scores)), F32)
    _, gradients = mx.vjp(layer, [x, scores], [x])
    with mlx_moe.composition():
        _, expected = mx.vjp(layer, [x, scores], [x])
    for actual, expected_gradient in zip(gradients, expected, strict=True):
        assert_close(backend.numpy(actual), backend.numpy(expected_gradient), F32)
