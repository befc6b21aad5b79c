"""Every op, format, dtype and activation against the backend's oracle."""

import dataclasses

import numpy as np
import pytest
from support.backends import METAL_EMULATED, on_backends
from support.cases import (
    ACTIVATIONS,
    BF16,
    DTYPES,
    F16,
    F32,
    FORMATS,
    assert_bitwise_equal,
    assert_close,
    assert_layer_close,
    check_layer,
    make_experts,
    make_inputs,
    make_normal,
    make_projection,
    map_arrays,
)
from support.optional_mlx import metal_emulator

from moe_core import reference

each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


@each_dtype
@pytest.mark.parametrize("format", FORMATS)
def test_every_format(backend, rng, format, dtype):
    spec = FORMATS[format]
    # Each case compiles four shaders, so the emulator takes a Latin square of affine and fp8:
    # every pair of width, group size and dtype.
    is_in_square = (spec.bits + spec.group_size.bit_length()) % 3 == DTYPES.index(dtype)
    if (
        backend is METAL_EMULATED[0].values[0]
        and spec.mode in ("affine", "fp8")
        and not is_in_square
    ):
        pytest.skip("covered by the other dtypes")
    experts = make_experts(rng, 640, 128, 4, format, scale_dtype=dtype)
    for tokens in (1, 9):
        check_layer(backend, *make_inputs(rng, experts, tokens, dtype=dtype), experts)


@pytest.mark.parametrize("format", FORMATS)
def test_dequantize(backend, rng, format):
    for shape in ((2, 5, 256), (5, 256)):
        projection = make_projection(rng, shape, format)
        actual = backend.dequantize(projection)
        assert actual.dtype == F32
        np.testing.assert_allclose(actual, backend.oracle.dequantize(projection), rtol=3e-7, atol=0)


def make_exhaustive_projection(format):
    """Returns a matrix with every code in each row, and one row for each scale byte."""
    spec = FORMATS[format]
    # Outside these, weights leave float32's normal range or are NaN.
    scales = np.r_[0:127, 128:255] if format == "nvfp4" else np.r_[20:235]
    codes = np.r_[0:127, 0, 128:255, 0] if format == "mxfp8" else np.r_[0:256:17]
    weight = np.tile(codes.astype(np.uint8), (len(scales), 1)).view(np.uint32)
    input_dims = len(codes) * 8 // spec.bits
    scales = np.repeat(scales.astype(np.uint8)[:, None], input_dims // spec.group_size, 1)
    return reference.Projection(weight, scales, **spec.keywords)


# From 16 tokens, Metal uses MLX's GEMM and its decoders instead of the GEMV kernels.
@pytest.mark.parametrize("tokens_per_call", [8, 256])
@pytest.mark.parametrize("format", ["mxfp4", "mxfp8", "nvfp4"])
def test_every_code_and_scale_byte(backend, format, tokens_per_call):
    projection = make_exhaustive_projection(format)
    identity, weights = np.eye(projection.input_dims, dtype=F32), backend.convert(projection)
    starts = range(0, len(identity), tokens_per_call)
    columns = [backend.linear(identity[i : i + tokens_per_call], weights) for i in starts]
    expected = backend.oracle.dequantize(projection)
    np.testing.assert_allclose(np.concatenate(columns).T, expected, rtol=2e-7, atol=0)


@on_backends(METAL_EMULATED)
@pytest.mark.parametrize("format", ["mxfp4", "mxfp8", "nvfp4"])
def test_eight_tokens_reach_the_metal_decoders(backend, format):
    projection = make_exhaustive_projection(format)
    x = np.eye(8, projection.input_dims, dtype=F32)
    assert metal_emulator.list_dispatches(backend.linear, x, projection) == ["moe_grouped_gemv"]


@pytest.mark.parametrize(
    "formats",
    [
        ("affine3-g64", "affine4-g32", "affine6-g64"),
        ("nvfp4", "bfloat16", "affine8-g128"),
        ("affine8-g32", "mxfp8", "mxfp4"),
    ],
    ids="+".join,
)
def test_each_projection_has_its_own_format(backend, rng, formats):
    experts = make_experts(rng, format=formats, bias=True)
    check_layer(backend, *make_inputs(rng, experts), experts)


@each_dtype
def test_scales_and_offsets_keep_their_own_dtypes(backend, rng, dtype):
    projection = make_projection(rng, (48, 256), scale_dtype=F32)
    projection = dataclasses.replace(projection, scales=projection.scales.astype(F16))
    x = make_normal(rng, 5, 256, dtype=dtype)
    assert_close(backend.linear(x, projection), backend.oracle.linear(x, projection), dtype)


@pytest.mark.parametrize("gated", [True, False], ids=["gated", "ungated"])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_every_activation(backend, rng, name, gated):
    activation = ACTIVATIONS[name]
    if not gated:
        activation = dataclasses.replace(activation, up_offset=0.0)
    experts = make_experts(rng, activation=activation, gated=gated, bias=True)
    check_layer(backend, *make_inputs(rng, experts, dtype=F32), experts)


@pytest.mark.parametrize("name", ["silu", "gelu", "gelu_tanh"])
def test_activations_far_from_zero(backend, name):
    gate = np.resize(np.array([-1e30, -1e4, -100, -20, 0, 1, 20, 100], F32), (1, 1, 32))
    down = reference.Projection(np.eye(32, dtype=F32))
    args = (gate, np.ones_like(gate), np.zeros((1, 1), np.int32), np.ones((1, 1), F32), down)
    expected = backend.oracle.down_accumulate(*args, ACTIVATIONS[name])
    assert_close(backend.down_accumulate(*args, ACTIVATIONS[name]), expected, F32)


@each_dtype
@pytest.mark.parametrize("with_gate", [True, False], ids=["gated", "plain"])
def test_shared_expert(backend, rng, with_gate, dtype):
    experts = make_experts(rng)
    shared = make_experts(rng, 256, 192, 1, "affine8-g64", ACTIVATIONS["gelu"], bias=True)
    gate = {"shared_gate": (make_normal(rng, 256) / 16).astype(dtype)} if with_gate else {}
    for tokens in (1, 9):
        inputs = make_inputs(rng, experts, tokens, dtype=dtype)
        check_layer(backend, *inputs, experts, shared=shared, **gate)


def test_shared_expert_from_2d_matrices(backend, rng):
    experts, shared = make_experts(rng), make_experts(rng, count=1, format="nvfp4", bias=True)
    inputs = make_inputs(rng, experts)
    assert_bitwise_equal(
        backend.fused_moe(*inputs, experts, shared=map_arrays(shared, lambda a: a[0, ...])),
        backend.fused_moe(*inputs, experts, shared=shared),
    )


@each_dtype
def test_expert_outputs(backend, rng, dtype):
    experts = make_experts(rng, bias=True)
    x, ids, _ = make_inputs(rng, experts, k=3, dtype=dtype)
    ids[2, 1] = -1
    actual = backend.expert_outputs(x, ids, experts)
    assert actual.dtype == dtype
    assert_close(actual, backend.oracle.expert_outputs(x, ids, experts), dtype)


@pytest.mark.parametrize("tokens", [1, 40])
def test_slots_are_bitwise_identical_to_resident_experts(backend, rng, tokens):
    experts = make_experts(rng, format="nvfp4", bias=True)
    x, ids, scores = make_inputs(rng, experts, tokens, k=3)
    pool = map_arrays(experts, lambda array: array[[6, 1, 3, 0]])
    slot_map = np.array([3, 1, -1, 2, 4, -7, 0, -1], np.int32)  # 4 and -7 are out of range.
    present = np.where(np.isin(ids, [6, 1, 3, 0]), ids, -1)
    actual = backend.fused_moe_slots(x, ids, scores, pool, slot_map)
    assert_bitwise_equal(actual, check_layer(backend, x, present, scores, experts))
    assert_bitwise_equal(backend.fused_moe_slots(x, present, scores, experts), actual)


def test_staged_pairs_use_their_own_experts(backend, rng):
    experts = make_experts(rng)
    x, _, scores = make_inputs(rng, experts, tokens=3)
    ids = np.arange(6, dtype=np.int32).reshape(3, 2)
    expected = check_layer(backend, x, ids, scores, experts)
    assert_bitwise_equal(backend.fused_moe_staged(x, scores, experts), expected)


@each_dtype
@pytest.mark.parametrize("width", [1, 37, 2560])
def test_reduce_pairs(backend, rng, width, dtype):
    pairs, scores = (
        make_normal(rng, 2, 5, 3, width, dtype=dtype),
        make_normal(rng, 2, 5, 3, dtype=F32),
    )
    ids, bias = rng.integers(-1, 5, (2, 5, 3)), make_normal(rng, 4, width)
    for options in ({}, {"ids": ids}, {"ids": ids, "bias": bias}):
        actual = backend.reduce_pairs(pairs, scores, **options)
        assert actual.dtype == dtype
        assert_close(actual, backend.oracle.reduce_pairs(pairs, scores, **options), dtype)


@each_dtype
def test_add_shared(backend, rng, dtype):
    routed, shared = (
        make_normal(rng, 2, 3, 200, dtype=F32),
        make_normal(rng, 2, 3, 200, dtype=dtype),
    )
    for gate in ({}, {"x": make_normal(rng, 2, 3, 200), "gate_weight": make_normal(rng, 200) / 8}):
        actual = backend.add_shared(routed, shared, **gate)
        assert actual.dtype == dtype
        assert_close(actual, backend.oracle.add_shared(routed, shared, **gate), dtype)


@each_dtype
@pytest.mark.parametrize("gated", [True, False], ids=["gated", "ungated"])
def test_down_accumulate(backend, rng, gated, dtype):
    down = make_projection(rng, (4, 72, 160), bias=True)
    gate, up = make_normal(rng, 2, 7, 3, 160, dtype=dtype)
    ids, scores = rng.integers(-1, 5, (7, 3)), make_normal(rng, 7, 3, dtype=F32)
    args = (gate if gated else None, up, ids, scores, down, ACTIVATIONS["clamped"])
    actual = backend.down_accumulate(*args)
    assert actual.dtype == F32
    assert_close(actual, backend.oracle.down_accumulate(*args), dtype)


def test_nvfp4_decode_step_from_unfused_ops(backend, rng):
    """Down projection with absent experts, the same for the shared expert, then the gated sum."""
    tokens, k, hidden, intermediate = 4, 4, 264, 80
    down, shared_down = (make_projection(rng, (e, hidden, intermediate), "nvfp4") for e in (6, 1))
    gate, up = make_normal(rng, 2, tokens, k, intermediate)
    shared_gate, shared_up = make_normal(rng, 2, tokens, 1, intermediate)
    ids = rng.integers(6, size=(tokens, k)).astype(np.uint32)
    ids[ids == 2] = np.uint32(2**32 - 1)  # Expert 2 is on another rank.
    scores = rng.dirichlet(np.ones(k), tokens).astype(F32)
    shared_routing = (np.zeros((tokens, 1), np.uint32), np.ones((tokens, 1), F32))
    x, gate_weight = make_normal(rng, tokens, hidden), make_normal(rng, hidden) / 16

    def run_step(ops):
        routed = ops.down_accumulate(gate, up, ids, scores, down)
        shared = ops.down_accumulate(shared_gate, shared_up, *shared_routing, shared_down).astype(
            BF16
        )
        return ops.add_shared(routed, shared, x=x, gate_weight=gate_weight)

    actual = run_step(backend)
    assert actual.dtype == BF16
    assert_close(actual, run_step(backend.oracle), BF16)


@each_dtype
@pytest.mark.parametrize("shape", [(1,), (2, 2), (130,), ()], ids=str)
def test_linear(backend, rng, shape, dtype):
    projection = make_projection(rng, (203, 4224), "affine4-g64", bias=True)
    x = make_normal(rng, *shape, 4224, dtype=dtype)
    actual = backend.linear(x, projection)
    assert actual.dtype == dtype
    assert_close(actual, backend.oracle.linear(x, projection), dtype)


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_float32_output_is_the_sum_before_rounding(backend, rng, dtype):
    experts = make_experts(rng)
    x, ids, scores = make_inputs(rng, experts, tokens=4, dtype=dtype)
    calls = [
        (backend.fused_moe, x, ids, scores, experts),
        (backend.fused_moe_slots, x, ids, scores, experts),
        (backend.fused_moe_staged, x, scores, experts),
        (backend.expert_outputs, x, ids, experts),
        (backend.reduce_pairs, make_normal(rng, 4, 2, 64, dtype=dtype), scores),
    ]
    for op, *args in calls:
        unrounded, rounded = op(*args, out_dtype=F32), op(*args)
        assert unrounded.dtype == F32
        assert (unrounded != rounded.astype(F32)).mean() > 0.9
        assert_bitwise_equal(unrounded.astype(dtype), rounded)


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_intermediates_may_exceed_float16(backend, dtype):
    def make_constant_projection(value, *shape):
        return reference.Projection(np.full((1, *shape), value, dtype))

    up = make_constant_projection(300 / 256, 128, 256)
    experts = reference.Experts(up, up, make_constant_projection(2**-10, 256, 128))
    x, ids = np.ones((3, 256), dtype), np.zeros((3, 1), np.int32)
    actual = check_layer(backend, x, ids, np.ones((3, 1), F32), experts)
    np.testing.assert_allclose(actual.astype(F32), 11250, rtol=1e-2)

    # Each pair's output is too large as well, until its score is applied.
    experts = reference.Experts(up, up, make_constant_projection(1, 256, 128))
    check_layer(backend, x, ids, np.full((3, 1), 2**-10, F32), experts)


def test_unfused_ops_match_the_fused_layer(backend, rng):
    experts = make_experts(rng)
    x, ids, scores = make_inputs(rng, experts)
    pairs = backend.expert_outputs(x, ids, experts)
    assert_layer_close(backend.reduce_pairs(pairs, scores), x, ids, scores, experts, backend.oracle)


@pytest.mark.parametrize("seed", range(24))
def test_random_layers(backend, seed):
    rng = np.random.default_rng(seed)
    formats = tuple(rng.choice(list(FORMATS), 3))
    gate_group, up_group, down_group = (FORMATS[name].group_size for name in formats)
    hidden, intermediate = (
        int(-(-rng.integers(32, 700) // group) * group)
        for group in (max(gate_group, up_group), down_group)
    )
    dtype, scale_dtype = (DTYPES[i] for i in rng.integers(3, size=2))
    activation = ACTIVATIONS[rng.choice(list(ACTIVATIONS))]
    expert_count, k, tokens = (int(rng.integers(1, bound)) for bound in (7, 6, 70))
    options = {"bias": rng.random() < 0.5, "scale_dtype": scale_dtype}
    experts = make_experts(rng, hidden, intermediate, expert_count, formats, activation, **options)
    x, _, scores = make_inputs(rng, experts, tokens, k, dtype)
    ids = np.minimum(rng.geometric(0.4, (tokens, k)) - 1, expert_count + 1) - (rng.random() < 0.5)
    check_layer(backend, x, ids, scores, experts)
