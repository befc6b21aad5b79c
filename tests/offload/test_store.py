"""Offloaded results are bitwise identical to resident ones, for any budget and layout."""

import gc
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.backends import METAL, MLX_KERNELS, on_backends
from support.cases import (
    BF16,
    DTYPES,
    F32,
    assert_bitwise_equal,
    make_experts,
    make_inputs,
    make_normal,
)
from support.expert_files import get_expert_bytes, make_layers, write_checkpoint, write_raw
from support.optional_mlx import import_mlx_module, mlx_moe, mx, native
from support.stores import ALL_STORES, get_device_option, open_store

from moe_core import Activation

execution = import_mlx_module("mlx_moe.offload.execution")

on_mlx_cpu = on_backends(MLX_KERNELS[:1])
on_all_stores = on_backends(ALL_STORES)


def create_store(backend, directory, layers, slots, **options):
    write_checkpoint(directory, layers)
    return open_store(backend, directory, slots * get_expert_bytes(layers[0]), **options)


def assert_matches_resident(backend, rng, store, layers, token_counts=(1, 3, 40)):
    for tokens in token_counts:
        for index, experts in layers.items() if isinstance(layers, dict) else enumerate(layers):
            inputs = make_inputs(rng, experts, tokens)
            actual = backend.fused_moe(*inputs, store.layer(index))
            assert_bitwise_equal(actual, backend.fused_moe(*inputs, experts))


@on_backends(ALL_STORES, METAL)
def test_results_are_independent_of_the_cache_size(backend, rng, tmp_path):
    layers = make_layers(rng, 2, 64)
    write_checkpoint(tmp_path, layers)
    resident, size = backend.convert(layers[1]), get_expert_bytes(layers[1])
    stores = [open_store(backend, tmp_path, n * size, top_k=6) for n in (6, 7, 16, 64, 200)]
    shared = {"shared": make_experts(rng, 64, 128, 1), "shared_gate": make_normal(rng, 64)}
    for tokens in (1, 0, 5, 20, 64, 1, 64):
        x, ids, scores = make_inputs(rng, layers[1], tokens, k=6)
        ids[1::3, 2], ids[2::5, 0], scores[1::3, 2] = -1, 64, np.nan
        for op, arguments, options in [
            ("fused_moe", (x, ids, scores), {}),
            ("fused_moe", (x, ids, scores), shared | {"out_dtype": F32}),
            ("expert_outputs", (x, ids), {}),
        ]:
            run = getattr(backend, op)
            expected = run(*arguments, resident, **options)
            for store in stores:
                assert_bitwise_equal(run(*arguments, store.layer(1), **options), expected)
    assert all(0 < store.stats.resident_bytes <= store.memory for store in stores)


@on_backends(MLX_KERNELS[:1], METAL)
def test_speculative_calls_update_the_statistics(backend, rng, tmp_path):
    (experts,) = layers = make_layers(rng, 1)
    store, (x, _, scores) = create_store(backend, tmp_path, layers, 4), make_inputs(rng, experts, 1)
    for ids in [[0, 1], [2, 3], *[[0, 1]] * 5, [4, 5], [1, 0], [0, 0], [0, -16], [16, 0]]:
        inputs = x, np.array([ids]), scores
        assert_bitwise_equal(*(backend.fused_moe(*inputs, e) for e in (store.layer(0), experts)))
    assert (store.stats.tokens, store.stats.misses, store.stats.hits) == (12, 6, 15)


@on_backends(MLX_KERNELS[:1], METAL)
@pytest.mark.parametrize("last_ids", [[1, 0], [1, 1], [0, 9], [0, -15], [17, 0], [0, 2**32 + 1]])
def test_failed_speculation_gives_the_correct_result(backend, rng, tmp_path, monkeypatch, last_ids):
    (experts,) = layers = make_layers(rng, 1)
    store, (x, _, scores) = create_store(backend, tmp_path, layers, 2), make_inputs(rng, experts, 1)
    launches, launch = [], execution._OffloadedCall._launch_speculatively
    monkeypatch.setattr(
        execution._OffloadedCall,
        "_launch_speculatively",
        lambda *a: launches.append(launch(*a)) or launches[-1],
    )
    shared = {"shared": make_experts(rng, 64, 128, 1), "shared_gate": make_normal(rng, 64)}
    for ids in [*[[0, 1]] * 6, last_ids]:
        inputs = x, mx.array([ids], mx.int64), scores
        results = (backend.fused_moe(*inputs, e, **shared) for e in (store.layer(0), experts))
        assert_bitwise_equal(*results)
    assert [result is not None for result in launches] == [False] * 5 + [True] * 2


@on_mlx_cpu
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_batches_views_and_chunks(backend, rng, tmp_path, monkeypatch, dtype):
    monkeypatch.setattr(execution, "_MAX_CHUNK_BYTES", 7 * 4 * 2 * 64)
    layers = make_layers(rng, 1)
    store, resident = create_store(backend, tmp_path, layers, 3), backend.convert(layers[0])
    x, ids, scores = map(backend.array, make_inputs(rng, layers[0], 60, dtype=dtype))
    batched = [a.reshape(6, 10, -1).swapaxes(0, 1)[::2] for a in (x, ids.astype(mx.uint8), scores)]
    for inputs in (batched, (x[0], ids[0], scores[0]), (x, ids[:, :0], scores[:, :0])):
        assert_bitwise_equal(*(backend.fused_moe(*inputs, e) for e in (store.layer(0), resident)))


@on_all_stores
@pytest.mark.parametrize("page_cache", [True, False], ids=["cached", "direct"])
@pytest.mark.parametrize(
    ("weights", "layout", "converts"),
    [
        ({}, {}, False),
        ({"bias": True}, {"per_expert": True, "shards": 5}, False),
        ({"bias": True}, {"fused": "halves"}, False),
        ({"format": "mxfp4"}, {"fused": "halves", "per_expert": True}, False),
        ({"format": ("affine3-g32", "nvfp4", "affine8-g64")}, {}, False),
        ({"format": "bfloat16", "gated": False}, {}, False),
        (
            {"bias": True, "activation": Activation(limit=7, alpha=1.702, up_offset=1)},
            {"fused": "interleaved", "config": {"model_type": "gpt_oss"}},
            True,
        ),
    ],
)
def test_layouts(backend, rng, tmp_path, weights, layout, converts, page_cache):
    layers = make_layers(rng, 2, hidden=192, intermediate=128, **weights)
    write_checkpoint(tmp_path, layers, **layout)
    store = open_store(backend, tmp_path, 8 * get_expert_bytes(layers[0]), page_cache=page_cache)
    assert (store.layers, store.converts) == ([0, 1], converts)
    assert_matches_resident(backend, rng, store, layers)


@on_all_stores
def test_layers_of_different_formats_share_the_budget(backend, rng, tmp_path):
    layers = [*make_layers(rng, 2), *make_layers(rng, 1, count=5, format="affine8-g64")]
    store = create_store(backend, tmp_path, layers, 12)
    assert_matches_resident(backend, rng, store, layers)
    assert 10 * get_expert_bytes(layers[0]) < store.stats.resident_bytes <= store.memory


@on_all_stores
@pytest.mark.parametrize("format", [{"bits": 3}, {"mode": "nvfp4"}], ids=str)
def test_quantizing_each_miss_equals_quantizing_first(backend, rng, tmp_path, format):
    (dense,) = make_layers(rng, 1, format="bfloat16")
    write_checkpoint(tmp_path, [dense], fused="halves")
    store = open_store(backend, tmp_path, 4 * get_expert_bytes(dense), **format)
    quantized = (
        backend.package.quantize(backend.array(p.weight), **format)
        for p in dense.projections.values()
    )
    assert store.converts
    assert_matches_resident(backend, rng, store, [backend.package.Experts(*quantized)])


@on_all_stores
def test_raw_files(backend, rng, tmp_path):
    layers = dict(zip((0, 7, 123), make_layers(rng, 3, hidden=96), strict=True))
    sizes = {"hidden": 96, "intermediate": 64, "num_experts": 16, "group_size": 32, "bits": 4}
    from_raw = backend.package.ExpertStore.from_raw
    store = from_raw(
        write_raw(tmp_path, layers), **sizes, **get_device_option(backend), memory="0.1MB"
    )
    assert (store.layers, store.converts) == ([0, 7, 123], False)
    assert_matches_resident(backend, rng, store, layers)


@on_backends(MLX_KERNELS[:1], METAL)
def test_unevaluated_results_keep_their_experts(backend, rng, tmp_path):
    layers = make_layers(rng)
    store, resident = create_store(backend, tmp_path, layers, 4), list(map(backend.convert, layers))
    # Each x depends on a slow matmul, so that the kernel runs long after the call returns.
    delay = mx.ones((300, 300))
    calls = [(step % 4, *map(backend.array, make_inputs(rng, layers[0], 2))) for step in range(64)]
    results = [
        mlx_moe.fused_moe(x * (delay @ delay).max().astype(x.dtype), *routing, store.layer(n))
        for n, x, *routing in calls
    ]
    for (n, x, *routing), result in zip(calls, results, strict=True):
        assert_bitwise_equal(
            backend.numpy(result), backend.fused_moe(x * 300, *routing, resident[n])
        )


@on_all_stores
def test_threads_share_a_store(backend, rng, tmp_path):
    layers = make_layers(rng)
    store, resident = create_store(backend, tmp_path, layers, 4), list(map(backend.convert, layers))
    calls = [(n % 4, make_inputs(rng, layers[0], (1, 2, 12)[n % 3])) for n in range(300)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda c: backend.fused_moe(*c[1], store.layer(c[0])), calls))
    for (n, inputs), result in zip(calls, results, strict=True):
        assert_bitwise_equal(result, backend.fused_moe(*inputs, resident[n]))


@on_mlx_cpu
def test_store_does_not_wait_on_the_returned_array(backend, rng, tmp_path):
    """MLX can hang, rarely, when two threads wait for one array."""
    layer = create_store(backend, tmp_path, make_layers(rng, 1), 4).layer(0)
    result = mlx_moe.expert_outputs(mx.ones((1, 64)), mx.array([[1, 2]]), layer)
    assert not native.Snapshot([result]).matches([layer.loader.last_output])


@on_mlx_cpu
def test_prefill_reads_each_expert_once_and_keeps_decode_experts(backend, rng, tmp_path):
    layers = make_layers(rng, 4, 32)
    store = create_store(backend, tmp_path, layers, 32)
    x, _, scores = make_inputs(rng, layers[0], 200)

    def decode_tokens():
        for ids in np.arange(6).reshape(3, 1, 2):
            for index in range(4):
                backend.fused_moe(x[:1], ids, scores[:1], store.layer(index))
        return store.stats

    assert decode_tokens().misses == 24
    for index in range(4):
        backend.fused_moe(x, np.arange(400).reshape(200, 2) % 32, scores, store.layer(index))
    stats = store.stats
    assert (stats.hits, stats.misses, stats.tokens) == (24, 128, 203)
    assert stats.bytes_read == sum(experts.nbytes for experts in layers)
    assert decode_tokens().misses == 128


@on_mlx_cpu
@pytest.mark.parametrize("bits", [None, 4])
def test_the_budget_covers_pools_and_staging(backend, rng, tmp_path, bits):
    (dense,) = make_layers(rng, 1, 32, 512, 512, format="bfloat16")
    write_checkpoint(tmp_path, [dense], fused="halves")
    inputs = [make_inputs(rng, dense, tokens) for tokens in (1, 1, 12)]
    gc.collect()
    mx.synchronize()
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    tracemalloc.start()
    try:
        store = mlx_moe.ExpertStore(tmp_path, "7MB", bits=bits)
        for call in inputs:
            backend.fused_moe(*call, store.layer(0))
        staging = tracemalloc.get_traced_memory()[1] if bits else 0
    finally:
        tracemalloc.stop()
    assert 3e6 < mx.get_peak_memory() - before + staging < 7e6 * 1.1


@on_mlx_cpu
@pytest.mark.parametrize(
    "transform",
    [mx.compile, mx.vmap, lambda f: mx.grad(lambda x: f(x).sum())],
    ids=["compile", "vmap", "grad"],
)
def test_transformations_raise(backend, rng, tmp_path, transform):
    layer = create_store(backend, tmp_path, make_layers(rng, 1), 4).layer(0)

    def run_layer(x):
        ids = mx.zeros((*x.shape[:-1], 2), mx.int32)
        return mlx_moe.fused_moe(x, ids, ids.astype(mx.float32), layer)

    with pytest.raises(ValueError, match=r"cannot be used under mx\.compile, mx\.vmap or a grad"):
        transform(run_layer)(backend.array(make_normal(rng, 3, 64, dtype=BF16)))


@on_mlx_cpu
def test_deleted_store_frees_its_threads_and_memory(backend, rng, tmp_path):
    layers, existing_threads = make_layers(rng), set(threading.enumerate())
    gc.collect()
    before = mx.get_active_memory()
    store = create_store(backend, tmp_path, layers, 64)
    mx.eval(mlx_moe.expert_outputs(mx.ones((1, 64)), mx.array([[1, 2]]), store.layer(0)))
    readers = set(threading.enumerate()) - existing_threads
    del store
    for thread in readers:
        thread.join(60)
    mx.synchronize()
    assert readers
    assert not any(thread.is_alive() for thread in readers)
    assert mx.get_active_memory() - before < get_expert_bytes(layers[0])
