"""The attention ops with torch's graphs and compiler, at large sizes, and under NVRTC."""

import numpy as np
import pytest
import torch
from support.attention import CACHES, check_step, make_options, make_step, run_step
from support.backends import ALL_TORCH, CUDA, Torch, on_backends
from support.cases import BF16, F16, F32

import cuda_moe


def make_layer(rng, positions, length, capacity, shape=(16, 2, 128, 128), dtype=F16):
    arguments = make_step(rng, shape, positions, length, capacity, dtype)
    return arguments | make_options(rng, arguments, norm="head", pair_count=shape[2] // 2)


def convert_arguments(backend, arguments):
    return {name: backend.convert(value.copy()) for name, value in arguments.items()}


@on_backends(CUDA)
@pytest.mark.parametrize(
    ("positions", "length"),
    [([32767], 1), ([4096], 1), ([*range(0, 1900, 100)], 1), ([300] * 150, 1), ([0, 77], 700)],
    ids=["long", "medium", "batch", "unsplit", "prompt"],
)
def test_large_calls_are_accurate_and_deterministic(backend, rng, positions, length):
    arguments = make_layer(rng, positions, length, max(positions) + length)
    check_step(actual := run_step(backend, arguments), arguments)
    tensors = convert_arguments(backend, arguments)
    for out in [cuda_moe.cached_attention(**tensors) for _ in range(50)]:
        np.testing.assert_array_equal(backend.numpy(out), actual[0])


@on_backends(CUDA)
def test_one_graph_serves_every_position_and_never_reads_stale_data(backend, rng):
    """Each call directly follows the call or the kernel that writes its cache row or position."""
    tensors = convert_arguments(backend, make_layer(rng, [3000, 3000], 1, 3000))
    start, positions = tensors["positions"].clone(), tensors["positions"]
    initial = {name: tensors[name].clone() for name in CACHES}

    def run_steps(synchronize):
        for name in CACHES:
            tensors[name].copy_(initial[name])
        following, outputs = [start + 2 * i + 1 for i in range(10)], []
        for i in range(10):
            torch.add(start, 2 * i, out=positions)
            for current in (positions, following[i]):
                synchronize()
                outputs.append(cuda_moe.cached_attention(**tensors | {"positions": current}))
        return torch.stack(outputs)

    run_steps(torch.cuda.synchronize)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        actual = run_steps(lambda: None)
    for values in ([0, 2900], [185, -5], [2000, 500], [370, 80]):
        start.copy_(torch.tensor(values))
        expected = run_steps(torch.cuda.synchronize)
        for _ in range(5):
            graph.replay()
            assert torch.equal(actual, expected)


@on_backends(CUDA)
def test_preloaded_caches_follow_a_changed_position(backend, rng):
    """The kernel before each call writes the positions, so the preload may use stale ones."""
    tensors = convert_arguments(backend, make_layer(rng, [5000], 1, 5001))
    schedule = torch.tensor([0, 100, 255, 256, 257, 900, 5000, -1, 5001, 30], device="cuda")

    def run_steps():
        outputs = []
        for position in schedule[:, None]:
            torch.add(torch.add(position, 1), -1, out=tensors["positions"])
            outputs.append(cuda_moe.cached_attention(**tensors))
        return torch.stack(outputs)

    run_steps()  # Afterwards, the steps rewrite the same cache rows with the same values.
    expected = run_steps()
    with cuda_moe.assume_constant_weights():
        run_steps()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            actual = run_steps()
    graph.replay()
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-3, equal_nan=True)


@on_backends(CUDA)
def test_concurrent_streams_do_not_share_partial_results(backend, rng):
    calls = [convert_arguments(backend, make_layer(rng, [p], 1, 9000)) for p in (8999, 700, 3000)]
    expected = [cuda_moe.cached_attention(**call) for call in calls]
    graphs, outputs = [torch.cuda.CUDAGraph() for _ in calls], []
    for graph, call in zip(graphs, calls, strict=True):
        with torch.cuda.graph(graph):
            outputs.append([cuda_moe.cached_attention(**call) for _ in range(300)])
    for graph in graphs:
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.replay()
    torch.cuda.synchronize()
    for results, out in zip(outputs, expected, strict=True):
        assert (torch.stack(results) == out).all()


@on_backends(CUDA)
@pytest.mark.parametrize("length", [1, 40])
def test_cache_offsets_past_32_bits(backend, rng, length):
    if torch.cuda.mem_get_info()[0] < 12 << 30:
        pytest.skip("needs 12 GB of free GPU memory")
    arguments = make_layer(rng, [400, 400], length, 440)
    views = torch.empty(2, 2, 2**23 + 1, 128, dtype=torch.float16, device="cuda")[:, :, :880]
    caches = {
        name: view.copy_(backend.convert(arguments[name]))
        for name, view in zip(CACHES, views.chunk(2, 2), strict=True)
    }
    check_step(run_step(backend, arguments | caches), arguments)


@on_backends(CUDA)
def test_a_prompt_allocates_only_its_output(backend):
    q, k, v = torch.randn(1, 8192, 12, 128, device="cuda").half().split([8, 2, 2], 2)
    state = *q.new_empty(2, 1, 2, 8192, 128), torch.zeros(1, dtype=torch.int32, device="cuda")
    assert backend.measure_peak_memory(cuda_moe.cached_attention, q, k, v, *state)[1] == 0


@on_backends(ALL_TORCH)
def test_the_ops_compile_as_one_graph(backend, rng):
    def run_ops(tensors):
        q = cuda_moe.rope(tensors["q"], 3, tensors["frequencies"])
        gate = cuda_moe.scaled_dot_product_attention(q, q, q, causal=True)
        return cuda_moe.cached_attention(**tensors, gate=gate), *(tensors[name] for name in CACHES)

    torch.compiler.reset()
    compiled = torch.compile(run_ops, fullgraph=True, backend="aot_eager")
    arguments = make_layer(rng, [2], 3, 5, (4, 2, 16, 16))
    results = (run(convert_arguments(backend, arguments)) for run in (compiled, run_ops))
    assert all(map(torch.equal, *results))


@on_backends(ALL_TORCH)
def test_caches_that_cannot_be_written_are_rejected(backend, rng):
    tensors = convert_arguments(backend, make_layer(rng, [2], 1, 5))
    keys = tensors["key_cache"]
    for values, message in ((keys, "same tensor"), (keys[:, :1].expand_as(keys), "is broadcast")):
        with pytest.raises(ValueError, match=message):
            cuda_moe.cached_attention(**tensors | {"value_cache": values})


@pytest.mark.parametrize(
    ("architecture", "dtype", "size"),
    [(80, F32, 24), (89, F16, 256), (90, BF16, 64), (120, BF16, 8)],
)
def test_three_kernels_serve_every_length_and_compile(
    rng, monkeypatch, tmp_path, architecture, dtype, size
):
    from support.fake_gpu import FakeGpu  # Skips without the CUDA bindings.

    gpu, backend = FakeGpu(monkeypatch, architecture), Torch("cpu")
    monkeypatch.setenv("CUDA_MOE_CACHE", str(tmp_path))
    for positions, length, capacity in (
        ([0], 1, 900),
        ([0] * 3, 1, 8),
        ([0], 2, 8),
        ([0, 0], 70, 99),
    ):
        arguments = make_layer(rng, positions, length, capacity, (4, 2, size, size), dtype)
        run_step(backend, arguments | make_options(rng, arguments, sinks=True, gate=True))
    assert len({launch.source for launch in gpu.launches}) == 3
    if size == 8:
        q, mask = arguments["q"], np.ones(4, bool)
        backend.rope(q, 0, arguments["frequencies"])
        for queries in (q, q[:, :, :1]):
            backend.scaled_dot_product_attention(queries, q, q, mask=mask)
    assert gpu.compile_kernels() - {"rope"} == {
        f"attention_{n}" for n in ("decode", "append", "prefill")
    }
