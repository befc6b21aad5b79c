"""Invalid arguments raise before anything runs, naming the op and the cause."""

import copy
import dataclasses
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
from support.backends import CUDA, MLX_KERNELS, TORCH_CPU, on_backends
from support.cases import (
    F16,
    F32,
    assert_bitwise_equal,
    make_experts,
    make_inputs,
    make_normal,
    make_projection,
)

from moe_core import Activation

pytestmark = on_backends(MLX_KERNELS[:1], TORCH_CPU, CUDA)

OFFSET = Activation(up_offset=1)

# The message, and a call that raises it. `m` is the package and `v` holds valid arguments.
VALUE_ERRORS = {
    "[fused_moe] ids has shape (9, 2) but scores has shape (9, 1).": lambda m, v: m.fused_moe(
        v.x, v.ids, v.scores[:, :1], v.experts
    ),
    "[fused_moe] x has shape (9, 128) but experts takes rows of 256": lambda m, v: m.fused_moe(
        v.x[:, :128], v.ids, v.scores, v.experts
    ),
    "x has shape () but": lambda m, v: m.fused_moe(v.x[0, 0], v.ids, v.scores, v.experts),
    "x has shape (4, 256) but ids has shape (9, 2)": lambda m, v: m.expert_outputs(
        v.x[:4], v.ids, v.experts
    ),
    "x has shape (256,) but ids has shape ()": lambda m, v: m.expert_outputs(
        v.x[0], v.ids[0, 0], v.experts
    ),
    "1025 experts per token; the limit is 1024": lambda m, v: m.expert_outputs(
        v.x, v.many_ids, v.experts
    ),
    "shared must hold one expert but holds 8": lambda m, v: m.fused_moe(*v.call, shared=v.experts),
    "shared_gate was given without shared": lambda m, v: m.fused_moe(*v.call, shared_gate=v.x[0]),
    "shared_gate has shape (255,) but must have shape (256,)": lambda m, v: m.fused_moe(
        *v.call, shared=v.shared, shared_gate=v.x[0, 1:]
    ),
    "slot_map must have one entry per expert": lambda m, v: m.fused_moe_slots(*v.call, v.ids),
    "needs 18 experts, but experts holds 8": lambda m, v: m.fused_moe_staged(
        v.x, v.scores, v.experts
    ),
    "[reduce_pairs] scores has shape (9, 1) but must have shape (9, 2)": lambda m, v: (
        m.reduce_pairs(v.intermediate, v.scores[:, :1])
    ),
    "bias was given without ids": lambda m, v: m.reduce_pairs(
        v.intermediate, v.scores, bias=v.intermediate[0]
    ),
    "bias must have shape [E, 128]": lambda m, v: m.reduce_pairs(
        v.intermediate, v.scores, bias=v.x, ids=v.ids
    ),
    "gate_out has shape (9, 1, 128) but up_out": lambda m, v: m.down_accumulate(
        v.intermediate[:, :1], v.intermediate, v.ids, v.scores, v.experts.down
    ),
    "up_out has shape (9, 2, 128) but down takes rows of 256": lambda m, v: m.down_accumulate(
        v.intermediate, v.intermediate, v.ids, v.scores, v.experts.up
    ),
    "[down_accumulate] up_offset is 1.0 but there is no gate": lambda m, v: m.down_accumulate(
        None, v.intermediate, v.ids, v.scores, v.experts.down, OFFSET
    ),
    "routed has shape (9, 256) but shared_out": lambda m, v: m.add_shared(v.x, v.x[:1]),
    "x and gate_weight must be given together": lambda m, v: m.add_shared(v.x, v.x, x=v.x),
    "must hold one matrix but holds 8": lambda m, v: m.linear(v.x, v.experts.up),
    "rows of 48 weights do not divide into affine groups of 64": lambda m, v: m.quantize(
        v.x[:, :48]
    ),
    "bits must be 1, 2, 3, 4, 5, 6 or 8 in mode 'affine' but is 7": lambda m, v: m.quantize(
        v.x, bits=7
    ),
    "group_size must be 16 in mode 'nvfp4' but is 32": lambda m, v: m.quantize(
        v.x, 32, mode="nvfp4"
    ),
    "mode must be affine, fp8, mxfp4, mxfp8 or nvfp4": lambda m, v: m.quantize(v.x, mode="int4"),
    "w must have shape [E, N, K] or [N, K]": lambda m, v: m.quantize(v.x[0]),
    "with sizes from 1 to": lambda m, v: m.Projection(v.x[:0]),
    "is quantized and needs scales": lambda m, v: m.Projection(v.up.weight),
    "bits was given, but a bfloat16 weight is unquantized": lambda m, v: m.Projection(v.x, bits=4),
    "scales has shape (8, 128, 8) but must have shape (8, 128, 4)": lambda m, v: m.Projection(
        v.up.weight, v.up.scales, v.up.biases
    ),
    "do not hold whole groups of 32 weights at 3 bits": lambda m, v: v.replace_up(bits=3),
    "mode 'affine' needs biases": lambda m, v: v.replace_up(biases=None),
    "biases has shape (1, 128, 8)": lambda m, v: v.replace_up(biases=v.up.biases[:1]),
    "bias has shape (9, 256) but must have shape (8, 128)": lambda m, v: v.replace_up(bias=v.x),
    "mode 'affine' takes no global_scale": lambda m, v: v.replace_up(global_scale=v.scores[:8, 0]),
    "down holds (experts, outputs, inputs) = (8, 128, 256)": lambda m, v: m.Experts(
        v.up, v.up, v.up
    ),
    "gate holds (experts, outputs, inputs) = (1, 128, 256)": lambda m, v: m.Experts(
        v.shared.up, v.up, v.experts.down
    ),
    "[Experts] up_offset is 1.0": lambda m, v: m.Experts(None, v.up, v.experts.down, OFFSET),
    "[Experts.synthetic] rows of 100 weights": lambda m, v: m.Experts.synthetic(100, 64, 2),
    "kind must be silu, gelu": lambda m, v: m.Activation("swish"),
    "alpha applies to silu only": lambda m, v: m.Activation("gelu", alpha=2),
    "limit must be positive": lambda m, v: m.Activation(limit=0),
    "limit must be finite": lambda m, v: m.Activation(limit=np.nan),
}

TYPE_ERRORS = {
    "but is numpy.ndarray": lambda m, v: m.fused_moe(np.zeros((9, 256)), *v.call[1:]),
    "ids must be int32, int64": lambda m, v: m.fused_moe(v.x, v.scores, v.scores, v.experts),
    "scores must be bfloat16": lambda m, v: m.fused_moe(v.x, v.ids, v.ids, v.experts),
    "x must be bfloat16, float16 or float32 but is int32": lambda m, v: m.linear(
        v.ids, v.shared.up
    ),
    "Experts but is NoneType": lambda m, v: m.fused_moe(v.x, v.ids, v.scores, None),
    "out_dtype must be float32 or the input's bfloat16": lambda m, v: m.fused_moe(
        *v.call, out_dtype=v.float16
    ),
    "but is str": lambda m, v: m.fused_moe(*v.call, out_dtype="float32"),
    "scales must be uint8 but is bfloat16": lambda m, v: v.replace_up(mode="mxfp4", biases=None),
    "weight must be uint32": lambda m, v: v.replace_up(weight=v.intermediate),
    "[Experts] up must be": lambda m, v: m.Experts(None, v.up.weight, v.experts.down),
    "activation must be": lambda m, v: m.Experts(v.up, v.up, v.experts.down, "silu"),
    "[dequantize] projection must be": lambda m, v: m.dequantize(v.experts),
}


@pytest.fixture
def valid(backend, rng):
    experts = make_experts(rng)
    x, ids, scores = make_inputs(rng, experts)
    values = {
        "x": x,
        "ids": ids,
        "scores": scores,
        "experts": experts,
        "up": experts.up,
        "shared": make_experts(rng, count=1),
        "intermediate": make_normal(rng, 9, 2, 128),
        "many_ids": np.zeros((9, 1025), np.int32),
        "float16": F16,
    }
    v = SimpleNamespace(**{name: backend.convert(value) for name, value in values.items()})
    v.call = (v.x, v.ids, v.scores, v.experts)
    v.replace_up = lambda **changes: dataclasses.replace(v.up, **changes)
    return v


@pytest.mark.parametrize("message", [*VALUE_ERRORS, *TYPE_ERRORS])
def test_error_message(backend, valid, message):
    backend.package.fused_moe(*valid.call)
    for _ in range(2):  # Neither a valid call nor this failure may be cached as valid.
        with pytest.raises(ValueError if message in VALUE_ERRORS else TypeError) as caught:
            (VALUE_ERRORS | TYPE_ERRORS)[message](backend.package, valid)
        assert message in str(caught.value)


@pytest.mark.parametrize(
    "change",
    [
        {"k": True},
        {"k": 1.0},
        {"k": object()},
        {"k": 2**64 + 1},
        {"scoring": "softmaz"},
        {"scoring": "\ud800"},
        {"scale": float("inf")},
        {"bias": np.zeros(8, np.int32)},
        {"bias": np.zeros((8, 1), F32)},
    ],
    ids=lambda change: "-".join(change),
)
def test_validation_cache_distinguishes_similar_calls(backend, rng, change):
    logits = make_normal(rng, 2, 8, dtype=F32)
    settings = {"k": 1, "scoring": "softmax", "scale": 1.0, "bias": np.zeros(8, F32)}
    backend.route(logits, **settings)
    with pytest.raises((TypeError, ValueError), match=rf"\[route\] {next(iter(change))} "):
        backend.route(logits, **settings | change)


def test_validation_cache_distinguishes_new_and_freed_weights(backend, rng):
    x = make_normal(rng, 64, dtype=F32)
    for _ in range(20):
        backend.linear(x, make_projection(rng, (8, 64)))
        with pytest.raises(ValueError, match="takes rows of 128"):
            backend.linear(x, make_projection(rng, (8, 128)))


def test_weights_are_immutable(backend, valid):
    with pytest.raises(AttributeError):
        valid.experts.down = valid.up
    with pytest.raises(AttributeError):
        valid.up.weight = valid.x


def test_weights_survive_copying_and_pickling(backend, rng):
    source = make_experts(rng, format=("nvfp4", "affine3-g64", "float16"), bias=True)
    inputs, experts = make_inputs(rng, source), backend.convert(source)
    expected = backend.fused_moe(*inputs, experts)
    copies = [copy.deepcopy(experts), pickle.loads(pickle.dumps(experts))]
    del experts
    for duplicate in copies:
        assert_bitwise_equal(backend.fused_moe(*inputs, duplicate), expected)


def test_a_rejected_call_leaves_the_weights_usable(backend, rng):
    projection = backend.convert(make_projection(rng, (8, 64)))
    x = make_normal(rng, 64, dtype=F32)
    before = backend.linear(x, projection)
    with pytest.raises(ValueError, match="takes rows of 64"):
        backend.linear(x[:32], projection)
    assert_bitwise_equal(backend.linear(x, projection), before)
