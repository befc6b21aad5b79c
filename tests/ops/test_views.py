"""Results for a view are bitwise identical to those for its contiguous copy."""

import numpy as np
import pytest
from support.backends import DEFAULT_KERNELS, on_backends
from support.cases import (
    F32,
    assert_bitwise_equal,
    make_experts,
    make_inputs,
    make_normal,
    make_projection,
    map_arrays,
)
from support.views import LAYOUTS, make_view

from moe_core import reference


@pytest.mark.parametrize("layout", LAYOUTS)
def test_views_of_inputs(backend, rng, layout):
    experts, shared = make_experts(rng), make_experts(rng, count=1)
    x, ids, scores = make_inputs(rng, experts)
    gate, up = make_normal(rng, 2, 9, 2, 128)
    vector = make_normal(rng, 256)
    calls = [
        ("fused_moe", (x, ids, scores, experts), {"shared": shared, "shared_gate": vector}),
        ("fused_moe_slots", (x, ids, scores, experts, np.arange(8)[::-1].copy()), {}),
        ("expert_outputs", (x, ids, experts), {}),
        ("reduce_pairs", (up, scores), {"bias": make_normal(rng, 8, 128), "ids": ids}),
        ("down_accumulate", (gate, up, ids, scores, experts.down), {}),
        ("add_shared", (x.astype(F32), x), {"x": x, "gate_weight": vector}),
        ("linear", (x, shared.up), {"norm_weight": vector, "residual": up[:, 0]}),
        ("rms_norm", (x, vector), {}),
        ("moe_block", (x, make_projection(rng, (8, 256)), experts, 2), {"residual": x}),
    ]

    def convert_to_view(value):
        return make_view(backend, value, layout) if isinstance(value, np.ndarray) else value

    for name, args, options in calls:
        op = getattr(backend, name)
        actual = op(
            *map(convert_to_view, args),
            **{key: convert_to_view(value) for key, value in options.items()},
        )
        assert_bitwise_equal(actual, op(*args, **options))


def test_broadcast_inputs(backend, rng):
    experts = make_experts(rng)
    inputs = make_inputs(rng, experts, tokens=1)
    views = [backend.framework.broadcast_to(backend.array(a), (5, a.shape[1])) for a in inputs]
    copies = [np.repeat(a, 5, 0) for a in inputs]
    assert_bitwise_equal(backend.fused_moe(*views, experts), backend.fused_moe(*copies, experts))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("format", ["affine4-g32", "nvfp4", "bfloat16"])
def test_views_of_weights(backend, rng, format, layout):
    experts = make_experts(rng, format=format, bias=True)
    inputs = make_inputs(rng, experts)
    views = backend.package.Experts.from_weights(experts, lambda a: make_view(backend, a, layout))
    assert_bitwise_equal(backend.fused_moe(*inputs, views), backend.fused_moe(*inputs, experts))


HALVES = {
    "stacked": (slice(0, 512), slice(512, None)),
    "interleaved": (slice(0, None, 2), slice(1, None, 2)),
}


def split_gate_up(package, gate_up, down, halves):
    gate, up = (map_arrays(gate_up, lambda a, rows=rows: a[:, rows]) for rows in HALVES[halves])
    return package.Experts(gate, up, down)


@pytest.mark.parametrize("halves", HALVES)
def test_halves_of_a_fused_gate_up(backend, rng, halves):
    fused = [make_projection(rng, shape, bias=True) for shape in ((4, 1024, 64), (4, 64, 512))]
    copies = map_arrays(split_gate_up(reference, *fused, halves), np.ascontiguousarray)
    views = split_gate_up(backend.package, *map(backend.convert, fused), halves)
    inputs = make_inputs(rng, copies)
    assert_bitwise_equal(backend.fused_moe(*inputs, views), backend.fused_moe(*inputs, copies))


@on_backends(DEFAULT_KERNELS)
@pytest.mark.parametrize("halves", HALVES)
def test_halves_are_not_copied(backend, rng, halves):
    shapes = ((8, 1024, 1024), (8, 1024, 512))
    gate_up, down = (backend.convert(make_projection(rng, shape)) for shape in shapes)
    x, ids, scores = (backend.array(a) for a in make_inputs(rng, make_experts(rng, 1024), 1))

    def run_layer():
        experts = split_gate_up(backend.package, gate_up, down, halves)
        return backend.package.fused_moe(x, ids, scores, experts)

    assert backend.measure_peak_memory(run_layer)[1] < gate_up.scales.nbytes / 2
