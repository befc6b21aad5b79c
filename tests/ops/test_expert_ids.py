"""Any ids and scores are safe, and tokens do not affect each other."""

import numpy as np
import pytest
from support.backends import CUDA_PATHS, MLX_KERNELS, on_backends
from support.cases import (
    BF16,
    DTYPES,
    F32,
    assert_bitwise_equal,
    assert_layer_close,
    check_layer,
    make_experts,
    make_inputs,
    make_normal,
    poison_freed_memory,
    replace_arrays,
)

from moe_core.arrays import INTEGERS


@pytest.mark.parametrize("tokens", [1, 9, 256])
def test_a_repeated_id_counts_each_time(backend, rng, tokens):
    experts = make_experts(rng)
    x = make_normal(rng, tokens, 256)
    ids, scores = np.tile([3, 3, 5, 3], (tokens, 1)), np.tile([0.1, 0.2, 0.3, 0.4], (tokens, 1))
    merged = np.tile([3, 5], (tokens, 1)), np.tile([0.7, 0.3], (tokens, 1))
    assert_layer_close(backend.fused_moe(x, ids, scores, experts), x, *merged, experts)


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int64, np.uint64])
@pytest.mark.parametrize("invalid_score", [0, 1, np.nan])
def test_invalid_ids_contribute_exactly_zero(backend, rng, dtype, invalid_score):
    experts = make_experts(rng, bias=True)
    x, _, scores = make_inputs(rng, experts, tokens=5)
    wraps_to_one = 2**32 + 1 if np.dtype(dtype).itemsize == 8 else -(2**31)
    ids = np.array([[0, -1], [-1, -1], [7, 8], [2**31 - 1, 1], [wraps_to_one, 2]])
    scores[(ids < 0) | (ids > 7)] = invalid_score
    results = []
    for _ in range(2):
        poison_freed_memory(backend)
        results.append(check_layer(backend, x, ids.astype(dtype), scores, experts))
    assert_bitwise_equal(*results)
    assert not results[0][1].any()
    poison_freed_memory(backend)
    assert not backend.expert_outputs(x, ids.astype(dtype), experts)[1].any()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_unused_weights_and_rows_are_not_read(backend, rng):
    experts = make_experts(rng)
    x, ids, scores = make_inputs(rng, experts)
    ids[ids == 0] = -1
    ids[4], x[4] = -1, np.nan
    scales = experts.down.scales.copy()
    scales[0] = np.nan
    actual = backend.fused_moe(x, ids, scores, replace_arrays(experts, "down", scales=scales))
    assert_bitwise_equal(actual, backend.fused_moe(x, ids, scores, experts))
    assert not actual[4].any()

    pairs = np.where(ids[..., None] < 0, np.nan, make_normal(rng, 9, 2, 128, dtype=F32))
    assert np.isfinite(backend.reduce_pairs(pairs, scores, ids=ids)).all()
    assert np.isfinite(backend.down_accumulate(pairs, pairs, ids, scores, experts.down)).all()


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_nan_affects_only_its_token(backend, rng, value):
    experts, shared = make_experts(rng, count=2), make_experts(rng, count=1)
    x, ids, scores = make_inputs(rng, experts)
    clean = backend.fused_moe(x, ids, scores, experts, shared=shared)
    x[3, 17], scores[5, 0] = value, value
    actual = backend.fused_moe(x, ids, scores, experts, shared=shared)
    assert not np.isfinite(actual[[3, 5]].astype(F32)).any()
    assert_bitwise_equal(np.delete(actual, [3, 5], 0), np.delete(clean, [3, 5], 0))


@pytest.mark.parametrize(
    ("ids_dtype", "scores_dtype"), list(zip(INTEGERS, [*DTYPES, np.float64] * 2, strict=True))
)
def test_any_dtype_of_ids_and_scores(backend, rng, ids_dtype, scores_dtype):
    experts = make_experts(rng)
    x, ids, scores = make_inputs(rng, experts)
    scores = (np.round(scores * 64) / 64).astype(F32)  # Exact in every dtype.
    expected = backend.fused_moe(x, ids, scores, experts)
    ids, scores = ids.astype(ids_dtype), scores.astype(scores_dtype)
    assert_bitwise_equal(backend.fused_moe(x, ids, scores, experts), expected)
    slot_map = np.arange(8).astype(ids_dtype)
    assert_bitwise_equal(backend.fused_moe_slots(x, ids, scores, experts, slot_map), expected)


@on_backends(MLX_KERNELS[:1], CUDA_PATHS)
def test_calls_are_deterministic(backend, rng):
    on_gpu = backend.framework.__name__ == "torch"
    tokens, repeat_count = (2048, 100) if on_gpu else (256, 20)
    experts = make_experts(rng, 1024, 512, 16)
    args = [backend.convert(a) for a in (*make_inputs(rng, experts, tokens, k=4), experts)]
    first = backend.fused_moe(*args, out_dtype=F32)
    for _ in range(repeat_count):
        assert_bitwise_equal(backend.fused_moe(*args, out_dtype=F32), first)


@on_backends(MLX_KERNELS)
@pytest.mark.parametrize("format", ["affine4-g64", "affine5-g32", "nvfp4"])
def test_cpu_kernels_are_batch_invariant(backend, rng, format):
    experts = make_experts(rng, 1152, 128, 4, format, bias=True)
    inputs = make_inputs(rng, experts, tokens=257, dtype=BF16)
    expected = backend.fused_moe(*inputs, experts, out_dtype=F32)
    for tokens in (1, 4, 16, 64):
        actual = backend.fused_moe(*(a[:tokens] for a in inputs), experts, out_dtype=F32)
        assert_bitwise_equal(actual, expected[:tokens])
