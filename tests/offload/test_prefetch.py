"""Prefetching changes no result, corrupts no slot and does not inflate the hit rate."""

import errno
import os
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models.cache import make_prompt_cache
from support.backends import METAL, MLX_KERNELS, on_backends
from support.cases import assert_bitwise_equal, make_inputs
from support.expert_files import get_expert_bytes, make_layers, write_checkpoint
from support.tiny_mlx_models import save_tiny_model

import mlx_moe
from moe_core.offload.layer import StoreLayer

on_mlx_cpu = on_backends(MLX_KERNELS[:1])


def create_store(directory, layers, slots):
    memory = slots * get_expert_bytes(layers[0])
    return mlx_moe.ExpertStore(write_checkpoint(directory, layers), memory, page_cache=True)


@on_mlx_cpu
@pytest.mark.parametrize(("slots", "prefetched_count"), [(2, 0), (3, 1), (4, 2), (9, 3)])
def test_prefetch_does_not_evict_the_running_calls_slots(
    backend, rng, tmp_path, slots, prefetched_count
):
    layers = make_layers(rng, 2)
    store = create_store(tmp_path, layers, slots)
    x, _, scores = make_inputs(rng, layers[0], 1)
    backend.fused_moe(x, np.array([[1, 2]]), scores, store.layer(0))
    store.layer(1).prefetch(np.array([4, 5, 6]))
    backend.fused_moe(x, np.array([[1, 2]]), scores, store.layer(0))
    stats = store.stats
    assert (stats.hits, stats.bytes_read) == (
        2,
        (2 + prefetched_count) * get_expert_bytes(layers[0]),
    )


@on_mlx_cpu
def test_correct_prefetch_counts_as_a_miss_and_is_read_once(backend, rng, tmp_path):
    layers = make_layers(rng, 1)
    store = create_store(tmp_path, layers, 8)
    x, _, scores = make_inputs(rng, layers[0], 1)
    store.layer(0).prefetch(np.array([4, 5]))
    results = [
        backend.fused_moe(x, np.array([[4, 7]]), scores, e) for e in (store.layer(0), *layers)
    ]
    assert_bitwise_equal(*results)
    stats = store.stats
    assert (stats.hits, stats.misses, stats.bytes_read) == (0, 2, 3 * get_expert_bytes(layers[0]))


@on_mlx_cpu
def test_a_failed_prefetch_is_reported_and_fills_no_slot(backend, rng, tmp_path, monkeypatch):
    layers = make_layers(rng, 1)
    layer = create_store(tmp_path, layers, 8).layer(0)
    x, _, scores = make_inputs(rng, layers[0], 1)
    inputs = x, np.array([[4, 5]]), scores

    def raise_io_error(*_):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    with monkeypatch.context() as patch:
        patch.setattr(os, "preadv", raise_io_error)
        layer.prefetch(np.array([4, 5]))
        with pytest.raises(OSError, match="could not be read"):
            backend.fused_moe(*inputs, layer)
    assert_bitwise_equal(*(backend.fused_moe(*inputs, e) for e in (layer, *layers)))


def decode_tokens(model, steps=12):
    cache = make_prompt_cache(model)
    return np.array(mx.stack([model(mx.array([[t]]), cache) for t in range(steps)]))


@pytest.fixture
def prefetches(monkeypatch):
    calls, prefetch = [], StoreLayer.prefetch
    monkeypatch.setattr(StoreLayer, "prefetch", lambda *a: calls.append(a[1]) or prefetch(*a))
    return calls


@on_backends(MLX_KERNELS[:1], METAL)
def test_model_prefetches_only_at_a_high_miss_rate(backend, tmp_path, prefetches):
    save_tiny_model(tmp_path, "qwen3_moe", quantization={"bits": 4}, num_hidden_layers=3)
    resident, small, large = (mlx_moe.load(tmp_path, memory=m)[0] for m in (None, "42kB", "1GB"))
    expected = decode_tokens(resident)
    assert_bitwise_equal(decode_tokens(small), expected)
    assert len(prefetches) > 12
    decode_tokens(large)
    prefetches.clear()
    assert_bitwise_equal(decode_tokens(large), expected)
    assert len(prefetches) <= 2


@on_mlx_cpu
def test_threads_share_a_prefetching_model(backend, tmp_path, prefetches):
    save_tiny_model(tmp_path, "qwen3_moe", quantization={"bits": 4}, num_hidden_layers=3)
    resident, offloaded = (mlx_moe.load(tmp_path, memory=m)[0] for m in (None, "42kB"))

    def decode_on_thread(_):
        with mx.stream(mx.cpu):
            return decode_tokens(offloaded, 30)

    expected = decode_tokens(resident, 30)
    with ThreadPoolExecutor(3) as pool:
        for result in pool.map(decode_on_thread, range(3)):
            assert_bitwise_equal(result, expected)
    assert prefetches
