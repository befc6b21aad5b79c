"""`route`, `hyper` and `delta` with torch's graphs, compiler and autograd, and under NVRTC."""

from operator import attrgetter
from unittest import mock

import numpy as np
import pytest
import torch
from support.backends import ALL_TORCH, CUDA, Torch, on_backends
from support.cases import BF16, F16, F32
from support.small_ops import (
    OPS,
    make_arguments,
    make_conv_arguments,
    make_hyper_arguments,
    make_state_arguments,
    run_op,
)

import cuda_moe
from cuda_moe.ops import dispatch

IN_PLACE = ["delta.conv_chain_in_place", "delta.state_chain_in_place"]
every_op = pytest.mark.parametrize("op", [*(op for op in OPS if op != "hyper.repeat"), *IN_PLACE])


def create_arguments(backend, op, rng, tokens=3):
    arguments = make_arguments(op.removesuffix("_in_place"), rng, tokens)
    if op in IN_PLACE:
        pool = arguments.pop("window" if "conv" in op else "state")
        arguments |= {"pool": pool, "slots": np.arange(tokens)[::-1] - 1}
    return {name: backend.convert(value) for name, value in arguments.items()}


def run_with_pool(op, arguments):
    """Returns the outputs, and the pool afterwards."""
    return [*run_op(cuda_moe, op, arguments), *[arguments.get("pool")] * (op in IN_PLACE)]


def clone_arguments(arguments):
    return {name: a.clone() if torch.is_tensor(a) else a for name, a in arguments.items()}


def assert_all_equal(actual, expected):
    for a, b in zip(actual, expected, strict=True):
        assert torch.equal(a, b)


@on_backends(ALL_TORCH)
@pytest.mark.filterwarnings("error::UserWarning")
def test_every_op_compiles_as_one_graph(backend, rng):
    functions = {op: attrgetter(op)(cuda_moe) for op in (*OPS, *IN_PLACE)}

    def run_every_op(calls, eps):
        results = []
        for op, function in functions.items():
            result = function(**calls[op], **({"eps": eps} if "enter" in op else {}))
            results += result if isinstance(result, tuple) else [result]
        without_norm = cuda_moe.hyper.enter(**{**calls["hyper.enter"], "norm_weight": None})
        assert without_norm[1] is None
        return [*results, without_norm[0], *(calls[op]["pool"] for op in IN_PLACE)]

    torch.compiler.reset()
    compiler = "inductor" if backend.device == "cuda" else "aot_eager"
    compiled = torch.compile(run_every_op, fullgraph=True, backend=compiler)
    weights = {op: create_arguments(backend, op, rng).get("projection") for op in functions}
    for tokens, eps in ((3, 0.1), (5, 0.2), (7, 0.2)):
        calls = {op: create_arguments(backend, op, rng, tokens) for op in functions}
        for op in filter(weights.get, functions):
            calls[op]["projection"] = weights[op]
        copies = {op: clone_arguments(arguments) for op, arguments in calls.items()}
        assert_all_equal(compiled(calls, eps), run_every_op(copies, eps))


@on_backends(ALL_TORCH)
@every_op
def test_gradients_and_mixed_devices_are_rejected(backend, rng, op):
    arguments = create_arguments(backend, op, rng)
    expected = run_with_pool(op, clone_arguments(arguments))
    for name in (name for name, a in arguments.items() if torch.is_tensor(a)):
        with pytest.raises(ValueError, match=rf"\[{op}\] .*{name} is on meta"):
            run_with_pool(op, arguments | {name: arguments[name].to("meta")})
        if arguments[name].is_floating_point():
            (tracked := clone_arguments(arguments))[name].requires_grad_()
            with pytest.raises(ValueError, match=rf"\[{op}\] {name} requires a gradient"):
                run_with_pool(op, tracked)
            with torch.no_grad():
                assert_all_equal(run_with_pool(op, tracked), expected)


@on_backends(ALL_TORCH)
@pytest.mark.parametrize("op", IN_PLACE)
def test_autograd_detects_a_modified_pool(backend, rng, op):
    arguments = create_arguments(backend, op, rng)
    loss = (torch.ones_like(arguments["pool"], requires_grad=True) * arguments["pool"]).sum()
    run_with_pool(op, arguments)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@on_backends(CUDA)
@every_op
def test_a_graph_never_reads_stale_inputs(backend, rng, op):
    """Kernels launch with PDL, directly after those that overwrite their inputs."""
    static = create_arguments(backend, op, rng)
    names = [name for name, a in static.items() if torch.is_tensor(a)]
    versions = [create_arguments(backend, op, rng) for _ in range(3)]
    if op in IN_PLACE:
        versions[1]["slots"] += 1
    expected = [run_with_pool(op, static | {n: new[n].clone() for n in names}) for new in versions]
    results = []
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for i in range(60):
            for name in np.roll(names, i // 3):
                torch.mul(versions[i % 3][name], 1, out=static[name])
            results.append([result.clone() for result in run_with_pool(op, static)])
    for _ in range(2):
        graph.replay()
        for i, actual in enumerate(results):
            assert_all_equal(actual, expected[i % 3])


@on_backends(CUDA)
@every_op
def test_a_cached_call_is_still_validated_and_uses_its_own_arguments(backend, rng, monkeypatch, op):
    monkeypatch.setattr(dispatch, "launch_cache", {})
    first, second = (create_arguments(backend, op, rng, 1) for _ in range(2))
    expected = run_with_pool(op, clone_arguments(second))
    dispatch.launch_cache.clear()
    run_with_pool(op, first)
    with mock.patch.object(dispatch.Operator, "_execute_uncached", side_effect=AssertionError):
        assert_all_equal(run_with_pool(op, clone_arguments(second)), expected)

    name = next(iter(second))
    shifted = torch.cat([second[name].flatten()[:1], second[name].flatten()])[1:]
    for _ in range(2):
        misaligned = clone_arguments(second) | {name: shifted.view(second[name].shape)}
        assert_all_equal(run_with_pool(op, misaligned), expected)
    with pytest.raises(TypeError, match=name):
        run_with_pool(op, second | {name: second[name].double()})
    with pytest.raises(ValueError, match="requires a gradient"):
        run_with_pool(op, second | {name: second[name].requires_grad_()})


@on_backends(CUDA)
def test_arguments_with_one_address_are_not_confused_later(backend, rng, monkeypatch):
    monkeypatch.setattr(dispatch, "launch_cache", {})
    arguments = create_arguments(backend, "hyper.expand", rng)
    expected = run_with_pool("hyper.expand", arguments)
    dispatch.launch_cache.clear()
    run_with_pool("hyper.expand", arguments | {"add": arguments["out"]})
    assert_all_equal(run_with_pool("hyper.expand", arguments), expected)


@on_backends(CUDA)
def test_offsets_past_32_bits(backend):
    def randn(*shape):
        return torch.randn(*shape, device="cuda", dtype=torch.bfloat16)

    def check_last_row(function, *per_token):
        batched = function(*(a.expand(count, *a.shape[1:]) for a in per_token))
        for last, single in zip(batched, function(*per_token), strict=True):
            torch.testing.assert_close(last[-1:], single, rtol=2e-2, atol=2e-2)

    if torch.cuda.mem_get_info()[0] < 16 << 30:
        pytest.skip("needs 16 GB of free GPU memory")
    torch.manual_seed(0)
    count, mixing = 2**17 + 3, (cuda_moe.Projection(randn(24, 16384) / 128), randn(3), randn(24))
    inputs = randn(1, 4096), randn(1, 4, 4096), randn(1, 4), randn(1, 4, 4)
    check_last_row(
        lambda *a: cuda_moe.hyper.expand_enter(*a, *mixing, norm_weight=inputs[0][0]), *inputs
    )
    count, heads = 2**12 + 3, (1, 1, 32)
    inputs = *randn(3, *heads, 128) / 8, *randn(2, *heads), randn(1, 32, 128, 128)
    check_last_row(cuda_moe.delta.state_chain, *inputs)


def generate_calls(rng):
    limited = {"logits": np.zeros((2, 72), F32), "k": 5, "groups": 6, "top_groups": 3}
    yield from ((op, make_arguments(op, rng, 1)) for op in OPS if op != "hyper.enter")
    yield "route", limited | {"scoring": "sqrtsoftplus"}
    yield "route", {"logits": np.zeros(512, BF16), "k": 10}
    yield "hyper.expand_enter", make_hyper_arguments("expand_enter", rng, (600,), 4, 1024)
    yield "hyper.enter", make_hyper_arguments("enter", rng, (600,), 8, 515, F16)
    yield "delta.state_chain", make_state_arguments(rng, 1, 1, (1, 1), 256, 256, F16)
    arguments = make_conv_arguments(rng, 1, 1)
    indexing = {
        "pool": arguments.pop("window"),
        "slots": np.arange(1),
        "targets": np.eye(1, dtype=int),
    }
    yield "delta.conv_chain_in_place", arguments | indexing


@pytest.mark.parametrize("architecture", [80, 89, 90, 120])
def test_every_kernel_compiles(rng, monkeypatch, tmp_path, architecture):
    from support.fake_gpu import FakeGpu  # Skips without the CUDA bindings.

    gpu = FakeGpu(monkeypatch, architecture, sm_count=8)
    monkeypatch.setenv("CUDA_MOE_CACHE", str(tmp_path))
    for op, arguments in generate_calls(rng):
        run_op(Torch("cpu"), op, arguments)
    assert len(gpu.compile_kernels()) == 12
