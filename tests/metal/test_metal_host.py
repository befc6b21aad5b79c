"""The host code's dispatches, and the detection of incorrect kernels and dispatches."""

import warnings
from functools import partial

import mlx.core as mx
import numpy as np
import pytest
from support import metal_emulator
from support.backends import METAL_EMULATED, Mlx, on_backends
from support.cases import (
    F32,
    assert_bitwise_equal,
    assert_layer_close,
    check_layer,
    make_experts,
    make_inputs,
    make_normal,
    make_projection,
    map_arrays,
)
from support.small_ops import check_small_op, make_arguments

import mlx_moe
from mlx_moe.ops import self_check
from moe_core import reference
from moe_core.accuracy import compute_row_error
from moe_core.shapes import SHAPES

pytestmark = pytest.mark.emulator
mlx = Mlx()


GEMV = ["moe_gate_up_gemv", "moe_down_gemv"]
GROUPED = ["moe_sort_pairs", "moe_grouped_gemv", "moe_grouped_gemv", "moe_combine"]
SORTED = ["moe_sort_pairs", "moe_activate", "moe_activate", "moe_combine"]
TOKEN_COUNTS = {"gemv": 1, "grouped": 3, "sorted": 16}


@pytest.fixture
def layer_arguments(rng):
    experts = make_experts(rng)
    return (*make_inputs(rng, experts, tokens=1), experts)


@on_backends(METAL_EMULATED)
@pytest.mark.parametrize(
    ("tokens", "expected"), [(1, GEMV), (2, GROUPED), (15, GROUPED), (16, SORTED)]
)
def test_token_count_selects_the_path(backend, rng, tokens, expected):
    experts = make_experts(rng)
    inputs = make_inputs(rng, experts, tokens)
    assert metal_emulator.list_dispatches(backend.fused_moe, *inputs, experts) == expected


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_one_token_launches_at_least_512_simdgroups(shape):
    up = mlx_moe.Projection(
        mx.broadcast_to(mx.zeros(shape.hidden), (shape.intermediate, shape.hidden))
    )
    down = mlx_moe.Projection(
        mx.broadcast_to(mx.zeros(shape.intermediate), (shape.hidden, shape.intermediate))
    )
    routing = mx.zeros((1, shape.top_k), mx.int32), mx.ones((1, shape.top_k))
    call = partial(
        mlx_moe.fused_moe, mx.zeros((1, shape.hidden)), *routing, mlx_moe.Experts(up, up, down)
    )
    grids = metal_emulator.trace_kernels(call).grids
    assert [groups * threads // 32 >= 512 for groups, threads in grids] == [True, True]


def swap_buffers(first, second):
    def tamper(launch):
        a, b = (
            metal_emulator.Binding.from_buffer_copy(launch.bindings[i]) for i in (first, second)
        )
        launch.bindings[first], launch.bindings[second] = b, a

    return tamper


def shorten_grid(launch):
    launch.threadgroups -= 1


def drop_parameters(launch):
    launch.binding_count -= 1


@on_backends(METAL_EMULATED)
@pytest.mark.parametrize(
    ("tamper", "error", "message"),
    [
        (swap_buffers(0, 1), AssertionError, "<= 0.01"),
        (swap_buffers(4, 5), RuntimeError, "out of bounds"),
        (shorten_grid, AssertionError, "inf <="),
        (drop_parameters, RuntimeError, "nothing is bound at buffer 29"),
    ],
    ids=["x and ids", "weights and scales", "short grid", "missing buffer"],
)
def test_incorrect_dispatch_is_detected(backend, layer_arguments, tamper, error, message):
    check_layer(backend, *layer_arguments)
    with metal_emulator.observing(tamper), pytest.raises(error, match=message):
        check_layer(backend, *layer_arguments)
    check_layer(backend, *layer_arguments)


MUTATIONS = {
    "undeclared identifier 'simd_total'": ("gemv", "simd_sum(sums[t])", "simd_total(sums[t])"),
    "gemv path, the relative error is": ("gemv", "fma(dots[r],", "fma(1.05f * dots[r],"),
    "grouped path, the relative error": ("grouped", "t == 0 || t < count", "t < min(count, 7)"),
    "sorted path, the relative error is": ("sorted", "index : rows[index]", "index : 0"),
    "depends on the order": ("gemv", "mem_flags::mem_threadgroup", "mem_flags::mem_none"),
}


def mutate_kernels(original, mutated):
    return metal_emulator.emulating(edit=lambda source: source.replace(original, mutated))


@pytest.mark.parametrize("cause", MUTATIONS)
def test_incorrect_kernel_warns_once_and_uses_fallback(rng, cause):
    path, *mutation = MUTATIONS[cause]
    experts = make_experts(rng)
    arguments = (*make_inputs(rng, experts, TOKEN_COUNTS[path]), experts)
    with mutate_kernels(*mutation):
        with pytest.warns(UserWarning, match=r"\[fused_moe\] A Metal kernel failed") as caught:
            first = check_layer(mlx, *arguments)
        assert len(caught) == 1
        assert cause in str(caught[0].message)
        assert caught[0].filename.endswith("backends.py")
        with warnings.catch_warnings(action="error"), metal_emulator.observing() as record:
            assert_bitwise_equal(check_layer(mlx, *arguments), first)
        assert record.dispatches == []


def test_each_path_has_its_own_verdict(rng):
    experts = make_experts(rng)
    with mutate_kernels("index : rows[index]", "index : 0"):
        with pytest.warns(UserWarning, match="on the sorted path"):
            check_layer(mlx, *make_inputs(rng, experts, 16), experts)
        for tokens in (1, 3):
            check_layer(mlx, *make_inputs(rng, experts, tokens), experts)
        verdicts = {verdict.path: verdict.error is None for verdict in self_check.get_verdicts()}
    assert verdicts == {"sorted": False, "gemv": True, "grouped": True}


def test_sorted_path_passes_with_tf32_operands(rng):
    """An M5's GEMM keeps 10 bits of each float32 mantissa. Here the rows are truncated to that."""
    experts = make_experts(rng)
    x, ids, scores = make_inputs(rng, experts, 16, dtype=F32)
    store = "*(device packed_float4*)(data + 4 * index) = values;"
    truncate = "for (int i = 0; i < 4; ++i) "
    truncate += "values[i] = as_type<float>(as_type<uint>(float(values[i])) & ~0x1fffu);"
    with mutate_kernels(store, truncate + store):
        actual = mlx.fused_moe(x, ids, scores, experts)
        assert [verdict.error for verdict in self_check.get_verdicts()] == [None]
    assert 5e-4 < compute_row_error(actual, reference.fused_moe(x, ids, scores, experts)) < 5e-3


@pytest.mark.parametrize("tokens", [1, 2])
def test_self_check_runs_the_kernels_of_the_call(rng, tokens, monkeypatch):
    """Both sizes are large enough to be shrunk, and gate and up have interleaved rows."""
    hidden, intermediate, top_k = 1056, 544, 13
    gate_up = mlx.convert(make_projection(rng, (14, 2 * intermediate, hidden)))
    gate, up = (map_arrays(gate_up, lambda a, i=i: a[:, i::2]) for i in (0, 1))
    experts = mlx_moe.Experts(
        gate, up, mlx.convert(make_projection(rng, (14, hidden, intermediate)))
    )
    x, router = (
        mlx.convert(make_normal(rng, tokens, hidden)),
        mlx.convert(make_projection(rng, (14, hidden), "bfloat16")),
    )
    options = {
        "norm_weight": x[0],
        "residual": x,
        "shared": mlx.convert(make_experts(rng, hidden, 64, 1)),
    }
    call = partial(mlx_moe.moe_block, x, router, experts, top_k, **options)
    called = set(metal_emulator.trace_kernels(call).sources)

    def run_only_self_check():
        call()  # Its result is lazy, and is discarded.
        return []

    # Traced kernels compute nothing, so the comparison is disabled.
    monkeypatch.setattr(self_check, "compute_row_error", lambda actual, expected: 0)
    assert called < set(metal_emulator.trace_kernels(run_only_self_check, verify=True).sources)


@pytest.mark.parametrize(
    "transform", [mx.compile, mx.vmap, lambda f: lambda x: mx.vjp(f, [x], [x])[0][0]]
)
def test_self_check_runs_under_tracing_and_preserves_rng_state(layer_arguments, transform):
    *inputs, experts = layer_arguments
    x, ids, scores = (a.repeat(3, 0) for a in inputs)
    weights = mlx.convert(experts)

    def layer(rows):
        routing = (mx.array(a if rows.ndim == 2 else a[0]) for a in (ids, scores))
        return mlx_moe.fused_moe(rows, *routing, weights)

    mx.random.seed(3)
    np.random.seed(3)
    with metal_emulator.emulating(edit=str), metal_emulator.observing() as record:
        result = mlx.numpy(transform(layer)(mlx.array(x)))
    assert [name for name, _, _ in record.dispatches] == GEMV + GROUPED + SORTED + GROUPED
    assert_layer_close(result, x, ids, scores, experts)
    draws = mx.random.uniform().item(), np.random.random()
    mx.random.seed(3)
    np.random.seed(3)
    assert draws == (mx.random.uniform().item(), np.random.random())


@pytest.mark.parametrize(
    ("op", "original", "mutated"),
    [
        ("route", "keys[best_id] = -INFINITY", "keys[best_id] *= 0.99f"),
        ("delta.state_chain", "fma(-decay,", "fma(-1.0f,"),
        ("hyper.expand", "* shape.stream_count + target", "* shape.stream_count"),
    ],
)
def test_self_check_covers_route_delta_and_hyper(rng, op, original, mutated):
    with (
        mutate_kernels(original, mutated),
        pytest.warns(UserWarning, match=rf"\[{op}\] A Metal kernel failed"),
    ):
        check_small_op(mlx, op, make_arguments(op, rng))
