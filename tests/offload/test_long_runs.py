"""Memory stays flat over many decode steps, and bounded over a long offloaded prefill."""

import gc

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models.cache import KVCache, RotatingKVCache, make_prompt_cache
from support.backends import MLX_KERNELS, on_backends
from support.cases import assert_bitwise_equal, make_inputs
from support.expert_files import get_expert_bytes, make_layers, write_checkpoint
from support.tiny_mlx_models import save_tiny_model

import mlx_moe
from moe_core.io import reader
from moe_core.offload.loader import Loader

pytestmark = on_backends(MLX_KERNELS[:1])


@pytest.fixture
def exact_buffers():
    """A recycled buffer may be larger than its array, depending on what was freed just before."""
    limit = mx.set_cache_limit(0)
    mx.clear_cache()
    yield
    mx.set_cache_limit(limit)


@pytest.mark.parametrize("memory", [None, "42kB"])
@pytest.mark.parametrize("model_type", ["qwen3_moe", "qwen3_next"])
def test_decoding_leaks_no_memory(backend, exact_buffers, tmp_path, model_type, memory):
    """Only the logits are evaluated, so lazy bookkeeping would keep a few bytes of each step."""
    save_tiny_model(tmp_path, model_type, dtype=mx.bfloat16, quantization={"bits": 4})
    model, _ = mlx_moe.load(tmp_path, memory=memory)
    cache = [RotatingKVCache(8) if type(c) is KVCache else c for c in make_prompt_cache(model)]

    def measure_after_decoding(steps):
        for token in range(steps):
            mx.eval(model(mx.array([[token % 60]]), cache))
        mx.synchronize()
        gc.collect()
        return mx.get_active_memory(), len(gc.get_objects())

    (early_bytes, early_objects), (late_bytes, late_objects) = (
        measure_after_decoding(24),
        measure_after_decoding(200),
    )
    assert late_bytes - early_bytes < 200
    assert late_objects - early_objects < 200


def test_long_prefill_has_bounded_peak_memory(backend, rng, tmp_path):
    (experts,) = make_layers(rng, 1, 32, 1024, 32)
    store = mlx_moe.ExpertStore(write_checkpoint(tmp_path, [experts]), "1MB", top_k=8)
    inputs = make_inputs(rng, experts, 2000, k=8)  # Its pair outputs take 66 MB.
    result, peak = backend.measure_peak_memory(backend.fused_moe, *inputs, store.layer(0))
    assert_bitwise_equal(result, backend.fused_moe(*inputs, experts))
    assert peak < 40e6


@pytest.mark.parametrize(("slots", "depth"), [(8, 2), (24, 3), (64, 4)])
def test_read_ahead_depth_scales_with_the_pool(backend, rng, tmp_path, monkeypatch, slots, depth):
    monkeypatch.setattr("moe_core.offload.layer._PASS_BYTES", 1)
    (experts,) = make_layers(rng, 1, 128)
    directory = write_checkpoint(tmp_path, [experts])
    store = mlx_moe.ExpertStore(directory, slots * get_expert_bytes(experts), page_cache=True)
    layer, loads, submit = store.layer(0), [], Loader.submit_tasks
    monkeypatch.setattr(Loader, "submit_tasks", lambda *a: loads.append(a) or submit(*a))

    def measure_depth(locked):
        groups = locked.fetch_in_passes(np.arange(128))
        return max(len(loads) - finished for finished, _ in enumerate(groups))

    assert layer.run_locked(measure_depth) == depth
    inputs = make_inputs(rng, experts, 200)
    assert_bitwise_equal(backend.fused_moe(*inputs, layer), backend.fused_moe(*inputs, experts))


def test_direct_reads_of_long_and_short_tensors(backend, rng, tmp_path):
    (experts,) = make_layers(rng, 1, 16, 1024, 512)
    assert experts.up.scales[0].nbytes < reader._SHORT_COPY_BYTES < experts.up.weight[0].nbytes
    directory = write_checkpoint(tmp_path, [experts])
    layer = mlx_moe.ExpertStore(directory, "12MB", page_cache=False).layer(0)
    for tokens in (1, 40):
        inputs = make_inputs(rng, experts, tokens)
        assert_bitwise_equal(backend.fused_moe(*inputs, layer), backend.fused_moe(*inputs, experts))


def test_chained_large_outputs_reuse_buffers(backend):
    streams, out, post = mx.ones((32, 4, 4096)), mx.ones((32, 4096)), mx.ones((32, 4))
    comb = mx.full((32, 4, 4), 0.25)

    def run_chain(streams, *mixing):
        for _ in range(200):
            streams = mlx_moe.hyper.expand(out, streams, *mixing)
        return streams

    result, peak = backend.measure_peak_memory(run_chain, streams, post, comb)
    assert mx.all(result == 201).item()
    assert peak < 20 * streams.nbytes
