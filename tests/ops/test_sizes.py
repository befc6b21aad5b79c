"""Sizes from empty inputs to weights that need 64-bit offsets."""

import numpy as np
import pytest
from support.backends import (
    CUDA,
    CUDA_PATHS,
    DEFAULT_KERNELS,
    METAL,
    MLX_FALLBACK,
    MLX_KERNELS,
    on_backends,
)
from support.cases import (
    BF16,
    F32,
    assert_bitwise_equal,
    assert_close,
    assert_layer_close,
    check_layer,
    make_experts,
    make_inputs,
    make_normal,
    make_projection,
    poison_freed_memory,
)

from moe_core import reference


@pytest.mark.parametrize("count", [6, 8])
def test_zero_tokens(backend, rng, count):
    experts = make_experts(rng, count=count)
    x, ids, scores = make_inputs(rng, experts, tokens=0)
    intermediate = make_normal(rng, 0, 2, 128)
    results = {
        ((0, 256), BF16): [
            backend.fused_moe(x, ids, scores, experts, shared=make_experts(rng, count=1)),
            backend.fused_moe_slots(x, ids, scores, experts, np.arange(3)),
            backend.fused_moe_staged(x, scores, experts),
            backend.reduce_pairs(make_normal(rng, 0, 2, 256), scores),
            backend.add_shared(x, x),
            backend.linear(x, make_projection(rng, (256, 256))),
        ],
        ((0, 2, 256), BF16): [backend.expert_outputs(x, ids, experts)],
        ((0, 256), F32): [
            backend.down_accumulate(intermediate, intermediate, ids, scores, experts.down)
        ],
    }
    for expected, arrays in results.items():
        assert [(a.shape, a.dtype) for a in arrays] == [expected] * len(arrays)


def test_zero_experts_per_token(backend, rng):
    experts = make_experts(rng)
    x, ids, scores = make_inputs(rng, experts, k=0)
    intermediate = make_normal(rng, 9, 0, 128)
    assert not check_layer(backend, x, ids, scores, experts).any()
    assert not backend.reduce_pairs(intermediate, scores).any()
    assert not backend.down_accumulate(intermediate, intermediate, ids, scores, experts.down).any()
    assert backend.expert_outputs(x, ids, experts).shape == (9, 0, 256)
    check_layer(backend, x, ids, scores, experts, shared=make_experts(rng, count=1))


@pytest.mark.parametrize("leading", [(), (2, 3), (1, 2, 1, 3)], ids=str)
def test_any_leading_axes(backend, rng, leading):
    experts = make_experts(rng)
    inputs = make_inputs(rng, experts, tokens=int(np.prod(leading)))
    x, ids, scores = (a.reshape(*leading, -1) for a in inputs)
    flat = backend.fused_moe(*inputs, experts)
    assert_bitwise_equal(backend.fused_moe(x, ids, scores, experts), flat.reshape(x.shape))
    assert backend.expert_outputs(x, ids, experts).shape == (*leading, 2, 256)


@pytest.mark.parametrize(
    ("hidden", "intermediate", "format"),
    [
        (96, 160, "affine4-g32"),
        (96, 160, "affine3-g32"),
        (32, 32, "affine1-g32"),
        (528, 48, "nvfp4"),
        (2880, 96, "mxfp4"),
        (96, 2880, "mxfp4"),
        (1, 1, "float32"),
        (37, 531, "bfloat16"),
        (64, 14336, "affine4-g64"),
    ],
)
def test_sizes_with_partial_tiles(backend, rng, hidden, intermediate, format):
    experts = make_experts(rng, hidden, intermediate, 2, format)
    for tokens in (1, 64):
        poison_freed_memory(backend, 4 * tokens * max(hidden, intermediate, 128))
        check_layer(backend, *make_inputs(rng, experts, tokens), experts)


def test_many_experts_per_token(backend, rng):
    experts = make_experts(rng, 64, 64, 1500)
    check_layer(backend, *make_inputs(rng, experts, tokens=2, k=1024), experts)


@on_backends(MLX_KERNELS[:1], CUDA_PATHS)
@pytest.mark.parametrize("tokens", [8191, 8192, 100_000])
def test_more_pairs_than_a_grid_axis_holds(backend, rng, tokens):
    experts, shared = make_experts(rng, 64, 64), make_experts(rng, 64, 32, 1)
    x, ids, scores = make_inputs(rng, experts, tokens, k=8)
    shared_options = {"shared": shared, "shared_gate": make_normal(rng, 64)}
    token_indices = np.r_[0:tokens:97, tokens - 1]
    actual = backend.fused_moe(x, ids, scores, experts, **shared_options)[token_indices]
    assert_layer_close(
        actual,
        x[token_indices],
        ids[token_indices],
        scores[token_indices],
        experts,
        **shared_options,
    )


@on_backends(MLX_KERNELS[:1], MLX_FALLBACK, METAL, CUDA)
def test_every_op_across_chunks(backend, rng, request):
    # Metal's chunks have 2,048 tokens, and the emulator is slow.
    token_count = 4101 if request.node.get_closest_marker("emulator") else 70_001
    experts, dense = make_experts(rng, 32, 32), make_projection(rng, (40, 32))
    x, ids, scores = make_inputs(rng, experts, token_count, dtype=F32)
    intermediate = make_normal(rng, *ids.shape, 32, dtype=F32)
    for op, *args in (
        ("expert_outputs", x, ids, experts),
        ("down_accumulate", intermediate, intermediate, ids, scores, experts.down),
        ("linear", x, dense),
        ("reduce_pairs", intermediate, scores),
    ):
        assert_close(getattr(backend, op)(*args), getattr(backend.oracle, op)(*args), F32)


@on_backends(DEFAULT_KERNELS)
def test_scratch_is_bounded_where_the_pairs_would_exceed_4_gb(backend, rng):
    tokens, experts = 52_430, make_experts(rng, 4096, 64, 16)
    x, ids, scores = make_inputs(rng, experts, 107, k=10)
    rows = backend.array(np.arange(tokens) % 107)
    args = [*(backend.array(a)[rows] for a in (x, ids, scores)), backend.convert(experts)]
    actual, scratch = backend.measure_peak_memory(backend.package.fused_moe, *args)
    assert scratch < 2**30
    for indices in (np.arange(64), np.arange(tokens - 64, tokens)):
        inputs = (a[indices % 107] for a in (x, ids, scores))
        assert_layer_close(backend.numpy(actual[backend.array(indices)]), *inputs, experts)


@on_backends(MLX_KERNELS[:1], METAL, CUDA_PATHS)
def test_weights_beyond_32_bit_offsets(backend, rng):
    count, small = 2049, make_experts(rng, 4096, 1024, 1, "affine4-g128")
    small = reference.Experts(small.up, small.up, small.down)
    last = backend.convert(small)

    def stack_experts(array):
        """Allocates 4.3 GB for up. For down, it broadcasts one expert."""
        if array.shape[1] != 1024:
            return backend.framework.broadcast_to(array, (count, *array.shape[1:]))
        zeros = backend.framework.broadcast_to(array * 0, (count - 1, *array.shape[1:]))
        return backend.framework.concatenate([zeros, array])

    up, down = (
        backend.package.Projection.from_weights(p, stack_experts) for p in (last.up, last.down)
    )
    x, ids, scores = make_inputs(rng, small, tokens=1, k=1)
    actual = backend.fused_moe(x, ids + count - 1, scores, backend.package.Experts(up, up, down))
    assert_bitwise_equal(actual, check_layer(backend, x, ids, scores, small))
