"""`cuda_moe`'s store: slots on the GPU, above pinned host memory, above the disk."""

import copy
import gc
import itertools
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import psutil
import pytest
import torch
from support.backends import CUDA, CUDA_PATHS, TORCH_CPU, needs_gpu, on_backends
from support.cases import (
    DTYPES,
    F32,
    assert_bitwise_equal,
    make_experts,
    make_inputs,
    make_normal,
    replace_arrays,
)
from support.expert_files import get_expert_bytes, make_layers, write_checkpoint
from support.stores import CUDA_FROM_DISK, open_store

import cuda_moe
from cuda_moe.ops import dispatch
from moe_core.offload.cache import SlotCache


def create_store(backend, directory, layers, slots, host_slots=None, **options):
    size = get_expert_bytes(layers[0])
    options["host_memory"] = host_slots and host_slots * size
    return open_store(backend, write_checkpoint(directory, layers), slots * size, **options)


def make_calls(backend, rng, layers, token_counts, k=2):
    """Returns a layer index and its inputs for each token count."""
    return [
        (step % len(layers), *map(backend.array, make_inputs(rng, layers[0], tokens, k)))
        for step, tokens in enumerate(token_counts)
    ]


def assert_matches_resident(backend, layers, calls, results):
    resident = list(map(backend.convert, layers))
    for (index, *inputs), result in zip(calls, results, strict=True):
        assert_bitwise_equal(backend.numpy(result), backend.fused_moe(*inputs, resident[index]))


def run_calls(store, calls):
    return [cuda_moe.fused_moe(*inputs, store.layer(index)) for index, *inputs in calls]


@on_backends(TORCH_CPU, CUDA)
@pytest.mark.parametrize(
    ("slots", "host_slots"), [(2, 2), (2, 48), (5, 17), (16, 2), (20, 9), (64, 40)]
)
def test_results_are_independent_of_both_budgets(backend, rng, tmp_path, slots, host_slots):
    layers = make_layers(rng)
    store = create_store(backend, tmp_path, layers, slots, host_slots)
    calls = make_calls(backend, rng, layers, [1, 2, 30, 70] * 6)
    assert_matches_resident(backend, layers, calls, run_calls(store, calls))
    assert store.reads_disk
    assert 0 < store.stats.bytes_read <= store.stats.bytes_copied


@on_backends(CUDA_PATHS)
@pytest.mark.parametrize("slots", [3, 32], ids=["multipass", "one-pass"])
@pytest.mark.parametrize("host_slots", [None, 6], ids=["host", "disk"])
def test_every_kernel_reads_slots(backend, rng, tmp_path, slots, host_slots):
    layers = make_layers(rng, 2)
    store = create_store(backend, tmp_path, layers, slots, host_slots)
    calls = make_calls(backend, rng, layers, [2, 300, 300])
    assert_matches_resident(backend, layers, calls, run_calls(store, calls))


@on_backends(TORCH_CPU, CUDA, CUDA_FROM_DISK)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_passes_copy_each_expert_once_and_skip_invalid_ids(backend, rng, tmp_path, dtype):
    layers = make_layers(rng, 1, 22)
    store, resident = create_store(backend, tmp_path, layers, 4), backend.convert(layers[0])
    x, ids, scores = make_inputs(rng, layers[0], 90, 2, dtype=dtype)
    ids[::7, 0], ids[3::7, 1], ids[(ids >= 8) & (ids < 12)] = -1, 22, 0
    shared = {"shared": make_experts(rng, 64, 64, 1), "shared_gate": make_normal(rng, 64)}
    variants = store.layer(0), resident
    assert_bitwise_equal(*(backend.fused_moe(x, ids, scores, e, **shared) for e in variants))
    assert store.stats.bytes_copied == 18 * get_expert_bytes(layers[0])
    assert_bitwise_equal(*(backend.expert_outputs(x, ids, e) for e in variants))
    assert store.stats.tokens == 180


@on_backends(TORCH_CPU, CUDA, CUDA_FROM_DISK)
@pytest.mark.parametrize("tokens", [12, 300])
def test_prefill_keeps_decode_experts_cached(backend, rng, tmp_path, tokens):
    layers = make_layers(rng, 2, 64)
    store = create_store(backend, tmp_path, layers, 16)
    x, _, scores = make_inputs(rng, layers[0], 1)

    def decode_tokens():
        for index, first in itertools.product(store.layers, (0, 2, 4)):
            backend.fused_moe(x, np.array([[first, first + 1]]), scores, store.layer(index))
        return store.stats.misses

    decode_tokens()
    calls = make_calls(backend, rng, layers, [tokens] * 2)
    assert_matches_resident(backend, layers, calls, run_calls(store, calls))
    assert store.stats.misses == decode_tokens()


@on_backends(CUDA, CUDA_FROM_DISK)
def test_token_chunks_use_the_kernels_of_the_unchunked_call(backend, rng, tmp_path):
    """A one-token call would use more warps per row, and so another summation order."""
    layers = make_layers(rng, 1, 64, 2048, 256)
    store = create_store(backend, tmp_path, layers, 4)
    calls = make_calls(backend, rng, layers, [2, 5], k=4)
    assert_matches_resident(backend, layers, calls, run_calls(store, calls))


@on_backends(TORCH_CPU, CUDA)
def test_views_and_arrays_of_odd_sizes(backend, rng, tmp_path):
    experts = make_experts(rng, 48, 80, 300, "nvfp4")
    layers = [replace_arrays(experts, "up", global_scale=rng.uniform(1e3, 2e3, 300).astype(F32))]
    store, resident = create_store(backend, tmp_path, layers, 64), backend.convert(layers[0])
    x, ids, scores = map(backend.array, make_inputs(rng, experts, 60, dtype=DTYPES[1]))
    views = [t.reshape(6, 10, -1).transpose(0, 1)[::2] for t in (x, ids.short(), scores)]
    for inputs in (views, (x[0], ids[0], scores[0]), (x, ids[:, :0], scores[:, :0])):
        assert_bitwise_equal(*(backend.fused_moe(*inputs, e) for e in (store.layer(0), resident)))


@on_backends(TORCH_CPU, CUDA)
def test_the_statistics_count_each_tier(backend, rng, tmp_path):
    layers = make_layers(rng, 2)
    store, size = create_store(backend, tmp_path, layers, 4, 32), get_expert_bytes(layers[0])
    x, _, scores = make_inputs(rng, layers[0], 1)
    for ids in ([0, 1], [1, 1], [2, -1], [3, 0], [4, 5], [4, 5]):
        backend.fused_moe(x, np.array([ids]), scores, store.layer(0))
    stats = store.stats
    assert (stats.hits, stats.misses, stats.tokens) == (4, 6, 6)
    assert (stats.resident_bytes, stats.bytes_copied) == (4 * size, 6 * size)
    assert stats.bytes_read == (6 if store.reads_disk else 32) * size
    assert "40.0% hits" in str(stats)


@on_backends(CUDA)
def test_prefill_that_evicts_many_slots(backend, rng, tmp_path):
    """Each of the kernel's threads then evicts several slots."""
    layers = make_layers(rng, 2, 2048, 32, 32)
    store = create_store(backend, tmp_path, layers, 2300)
    calls = make_calls(backend, rng, layers, [3000, 3000, 1, 2, 2000])
    assert_matches_resident(backend, layers, calls, run_calls(store, calls))
    assert store.stats.resident_bytes == store.memory


@on_backends(CUDA)
def test_gpu_eviction_matches_the_host_policy(backend, rng, tmp_path):
    layers = make_layers(rng, 4, 64)
    store, cache, misses = create_store(backend, tmp_path, layers, 48), SlotCache(4, 64, 48), 0
    x, _, scores = map(backend.array, make_inputs(rng, layers[0], 1, 4))
    popularity = 1 / np.arange(1, 65)
    for step in range(1200):
        layer, ids = step % 4, rng.choice(64, 4, False, popularity / popularity.sum())
        cuda_moe.fused_moe(x, backend.array(ids[None]), scores, store.layer(layer))
        cache.record_access(layer, ids)
        slots = cache.expert_to_slot[layer, ids]
        if count := np.count_nonzero(slots < 0):
            cache.assign_slots(
                layer, ids[slots < 0], cache.claim_slots(layer, count, slots[slots >= 0])
            )
        misses += count
    assert store.stats.misses == pytest.approx(misses, rel=0.03)


@on_backends(CUDA, CUDA_FROM_DISK)
@pytest.mark.parametrize("threads", [1, 4])
def test_queued_work_on_many_streams_keeps_its_experts(backend, rng, tmp_path, threads):
    layers = make_layers(rng)
    store = create_store(backend, tmp_path, layers, 4)
    calls = make_calls(backend, rng, layers, [1, 2, 1, 12, 70] * 80)
    streams = [torch.cuda.Stream() for _ in range(3)]
    torch.cuda.synchronize()

    def run_step(step):
        with torch.cuda.stream(streams[step // 2 % 3]):
            torch.cuda._sleep(3_000_000 * (step % 7 == 0))
            return run_calls(store, [calls[step]])[0]

    with ThreadPoolExecutor(threads) as pool:
        results = list(pool.map(run_step, range(len(calls))))
    torch.cuda.synchronize()
    assert_matches_resident(backend, layers, calls, results)


@on_backends(CUDA)
def test_a_graph_fetches_for_the_ids_of_each_replay(backend, rng, tmp_path):
    layers = make_layers(rng)
    store, counts = create_store(backend, tmp_path, layers, 5), [1, 2, 70, 1] * 8
    calls = make_calls(backend, rng, layers, counts)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        main, branch = torch.cuda.current_stream(), torch.cuda.Stream()
        branch.wait_stream(main)
        results = run_calls(store, calls[:16])
        with torch.cuda.stream(branch):
            results += run_calls(store, calls[16:])
        main.wait_stream(branch)
    for _ in range(20):
        for call, new in zip(calls, make_calls(backend, rng, layers, counts), strict=True):
            torch._foreach_copy_(call[1:], new[1:])
        graph.replay()
        assert_matches_resident(backend, layers, calls, results)


@on_backends(CUDA)
def test_cached_launches_update_the_statistics(backend, rng, tmp_path):
    layers = make_layers(rng, 8)
    calls = make_calls(backend, rng, layers, [1, 9, 1, 70] * 12)
    store, uncached = (create_store(backend, tmp_path, layers, 64) for _ in range(2))
    with mock.patch.object(dispatch, "_compute_key", return_value=(None, [])):
        run_calls(uncached, calls * 3)
    run_calls(store, calls * 2)
    with mock.patch.object(dispatch.Operator, "_execute_uncached", side_effect=AssertionError):
        results = run_calls(store, calls)
    assert_matches_resident(backend, layers, calls, results)
    assert replace(store.stats, seconds_waited=0) == replace(uncached.stats, seconds_waited=0)


@on_backends(CUDA)
def test_sort_launched_with_pdl_sees_new_inputs_and_slots(backend, rng, tmp_path):
    layers = make_layers(rng, 7)
    store = create_store(backend, tmp_path, layers, 64)
    calls = make_calls(backend, rng, layers, [70] * 7)
    x, ids = (torch.empty_like(tensor) for tensor in calls[0][1:3])
    results = []
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):  # Leaves no gaps between kernels.
        for index, new_x, new_ids, scores in calls * 100:
            torch.mul(new_x, 1, out=x), torch.mul(new_ids, 1, out=ids)
            results.append(cuda_moe.fused_moe(x, ids, scores, store.layer(index)))
    graph.replay()
    assert_matches_resident(backend, layers, calls * 100, results)
    assert store.stats.misses > 700


@on_backends(CUDA)
def test_gpu_managed_cache_never_synchronizes(backend, rng, tmp_path, monkeypatch):
    layers = make_layers(rng)
    store, calls = (
        create_store(backend, tmp_path, layers, 4),
        make_calls(backend, rng, layers, [1, 9, 70]),
    )
    monkeypatch.delattr(os, "preadv")
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = run_calls(store, calls)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_matches_resident(backend, layers, calls, results)


@on_backends(CUDA)
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_reading_from_disk_cannot_be_captured(backend, rng, tmp_path):
    layers = make_layers(rng)
    store, calls = (
        create_store(backend, tmp_path, layers, 4, 16),
        make_calls(backend, rng, layers, [1]),
    )
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(ValueError, match="from disk"):
        run_calls(store, calls)
    assert_matches_resident(backend, layers, calls, run_calls(store, calls))


@on_backends(CUDA)
@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_a_store_that_is_collected_during_a_capture_is_freed_later(backend, rng, tmp_path):
    from cuda_moe.backends.cuda import offload

    layers, count = make_layers(rng), torch.zeros(1, device="cuda")
    store = create_store(backend, tmp_path, layers, 4)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        del store
        gc.collect()
        count += 1
    graph.replay()
    assert count.item() == 1 and offload._pending_frees
    offload.allocate_pinned(1, count.device)
    assert not offload._pending_frees


@on_backends(TORCH_CPU, CUDA)
def test_calls_compile_with_fullgraph(backend, rng, tmp_path):
    layers = make_layers(rng, 2)
    store = create_store(backend, tmp_path, layers, 4)
    shared = backend.convert(make_experts(rng, 64, 64, 1))
    gate = backend.array(make_normal(rng, 64))

    def run_model(x, ids, scores, first, second):
        x = cuda_moe.fused_moe(x, ids, scores, first, shared=shared, shared_gate=gate)
        return cuda_moe.expert_outputs(x, ids, second)

    torch.compiler.reset()
    options = {"mode": "reduce-overhead"} if gate.is_cuda else {"backend": "aot_eager"}
    compiled = torch.compile(run_model, fullgraph=True, **options)
    for _, *inputs in make_calls(backend, rng, layers, [1] * 6):
        actual = compiled(*inputs, store.layer(0), store.layer(1))
        assert torch.equal(actual, run_model(*inputs, *map(backend.convert, layers)))


@on_backends(TORCH_CPU, CUDA)
def test_invalid_arguments_are_rejected(backend, rng, tmp_path):
    layers = make_layers(rng)
    size = get_expert_bytes(layers[0])
    for slots, host_slots, name in (1, 16, ""), (4, 1, "host_"):
        with pytest.raises(ValueError, match=rf"\] {name}memory is .*\({2 * size} bytes\)"):
            create_store(backend, tmp_path, layers, slots, host_slots)
    with pytest.raises(ValueError, match="host_memory must be a number and a unit"):
        open_store(backend, tmp_path, "1MB", host_memory="8")
    with pytest.raises(ValueError, match="device must be the CPU or a GPU"):
        cuda_moe.ExpertStore(tmp_path, "1MB", device="meta")
    layer = (store := create_store(backend, tmp_path, layers, 4, 64)).layer(0)
    ((_, x, ids, scores),) = make_calls(backend, rng, layers, [1])
    with pytest.raises(ValueError, match="ids is on meta"):
        cuda_moe.fused_moe(x, ids.to("meta"), scores, layer)
    with pytest.raises(ValueError, match="needs 5 experts, but the store has 4 slots"):
        run_calls(store, make_calls(backend, rng, layers, [1], k=5))
    with pytest.raises(TypeError, match="ids"):
        cuda_moe.expert_outputs(x, scores, layer)
    with pytest.raises(ValueError, match="x requires a gradient"):
        cuda_moe.fused_moe(x.requires_grad_(), ids, scores, layer)
    assert copy.deepcopy(layer) is layer


@pytest.mark.parametrize(
    ("is_integrated", "memory", "host_memory", "expected"),
    [
        (False, "4GB", None, 7e9),
        (True, "4GB", None, 3e9),
        (True, "8GB", None, 7e9 / 8),
        (True, "4GB", "5GB", 5e9),
    ],
)
def test_default_host_memory_excludes_an_integrated_gpus_slots(
    rng, tmp_path, monkeypatch, is_integrated, memory, host_memory, expected
):
    write_checkpoint(tmp_path, make_layers(rng, 1))
    properties = SimpleNamespace(is_integrated=is_integrated)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    monkeypatch.setattr("cuda_moe.offload.store.get_free_memory", lambda: 10**10)
    # Stop before the pools are allocated, which needs a GPU.
    open_pools = mock.Mock(side_effect=InterruptedError)
    monkeypatch.setattr("moe_core.offload.store.ExpertStore._open", open_pools)
    with pytest.raises(InterruptedError):
        cuda_moe.ExpertStore(tmp_path, memory, host_memory=host_memory, device="cuda:0")
    assert open_pools.call_args.args[2] == expected


@needs_gpu
def test_both_budgets_are_respected_and_released(rng, tmp_path):
    write_checkpoint(tmp_path, make_layers(rng, 2, 36, 1024, 512, format="bfloat16"))
    cuda_moe.ExpertStore(tmp_path, "10MB")  # Excludes CUDA's initialization.

    def measure_memory():
        gc.collect()
        return np.array([torch.cuda.memory_allocated(), psutil.Process().memory_info().rss])

    before = measure_memory()
    store = cuda_moe.ExpertStore(tmp_path, "50MB", host_memory="150MB")
    # Rounding each array up to a power of two would take 201 MB.
    np.testing.assert_allclose(measure_memory() - before, [50e6, 150e6], rtol=0.1)
    del store
    assert (measure_memory() - before < [1, 15e6]).all()
