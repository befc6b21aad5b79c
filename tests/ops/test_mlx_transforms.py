"""The primitives under MLX's function transformations."""

import io

import mlx.core as mx
import numpy as np
import pytest
from support.backends import METAL, MLX_FALLBACK, MLX_KERNELS, on_backends
from support.cases import (
    F32,
    assert_bitwise_equal,
    make_experts,
    make_inputs,
    make_normal,
    make_projection,
)

import mlx_moe
from mlx_moe.bench.cases import OPS
from moe_core import reference

each_op = pytest.mark.parametrize("op", OPS)
on_kernels = on_backends(MLX_KERNELS[:1], METAL)


class OpCall:
    """One op as a function of its per-token float arguments."""

    def __init__(self, rng, op):
        experts = make_experts(rng, 64, 32, 12, ("nvfp4", "affine3-g32", "mxfp4"), bias=True)
        shared = make_experts(rng, 64, 32, 1, "bfloat16")
        x, ids, scores = make_inputs(rng, experts, tokens=6, dtype=F32)
        ids[1, 0] = -1
        gate, up = make_normal(rng, 2, 6, 2, 32, dtype=F32)
        gate_weight = make_normal(rng, 64, dtype=F32) / 8
        self.op = op
        self.arguments = {
            "fused_moe": dict(
                x=x, ids=ids, scores=scores, experts=experts, shared=shared, shared_gate=gate_weight
            ),
            "fused_moe_slots": dict(
                x=x, ids=ids, scores=scores, pool=experts, slot_map=np.arange(10, -2, -1)
            ),
            "fused_moe_staged": dict(x=x, scores=scores, experts=experts),
            "expert_outputs": dict(x=x, ids=ids, experts=experts),
            "reduce_pairs": dict(pairs=up, scores=scores, ids=ids, bias=make_normal(rng, 12, 32)),
            "down_accumulate": dict(
                gate_out=gate, up_out=up, ids=ids, scores=scores, down=experts.down
            ),
            "add_shared": dict(routed=x * 2, shared_out=x + 1, x=x, gate_weight=gate_weight),
            "linear": dict(x=x, projection=make_projection(rng, (40, 64), bias=True)),
        }[op]
        self.names = [
            name
            for name, value in self.arguments.items()
            if isinstance(value, np.ndarray) and value.dtype == F32 and len(value) == 6
        ]
        self.floats = [self.arguments[name] for name in self.names]

    def bind_package(self, package, convert=lambda value: value):
        fixed = {name: convert(value) for name, value in self.arguments.items()}
        function = getattr(package, self.op)
        return lambda *floats: function(**fixed | dict(zip(self.names, floats, strict=True)))

    def bind_mlx(self, backend):
        return self.bind_package(mlx_moe, backend.convert), [mx.array(a) for a in self.floats]


def export_graph(array):
    mx.export_to_dot(graph := io.StringIO(), array)
    return graph.getvalue()


@on_kernels
@each_op
def test_ops_are_lazy_primitives(backend, rng, op):
    function, floats = OpCall(rng, op).bind_mlx(backend)
    names = {"down_accumulate": "DownAccumulate", "linear": "Linear"}
    name = names.get(op, "Combine" if op in ("reduce_pairs", "add_shared") else "Moe")
    assert f'"{name}"' in export_graph(function(*floats))
    with mlx_moe.composition():
        assert f'"{name}"' not in export_graph(function(*floats))


@on_backends(MLX_KERNELS[:1], MLX_FALLBACK, METAL)
@each_op
def test_gradients_match_finite_differences_of_the_reference(backend, rng, op):
    call = OpCall(rng, op)
    function, floats = call.bind_mlx(backend)
    reference_function = call.bind_package(reference)
    cotangent = rng.standard_normal(reference_function(*call.floats).shape)
    _, gradients = mx.vjp(function, floats, [mx.array(cotangent.astype(F32))])
    for i, gradient in enumerate(gradients):
        step = 1e-6 * rng.standard_normal(gradient.shape)
        forward, backward = (
            reference_function(*call.floats[:i], call.floats[i] + s, *call.floats[i + 1 :])
            for s in (step, -step)
        )
        expected = np.sum((forward - backward) * cotangent) / 2
        terms = np.array(gradient) * step
        assert abs(terms.sum() - expected) < 1e-4 * np.linalg.norm(terms)


@on_kernels
def test_gradients_pass_through_a_router(backend, rng):
    experts = backend.convert(make_experts(rng))
    x, router = (mx.array(make_normal(rng, *shape, dtype=F32)) for shape in ((5, 256), (256, 8)))

    def compute_loss(x):
        logits = x @ router / 16
        ids = mx.argpartition(-logits, 2, axis=-1)[:, :2]
        scores = mx.take_along_axis(logits, mx.stop_gradient(ids), -1)
        return mlx_moe.fused_moe(x, ids, scores, experts).square().sum()

    with mlx_moe.composition():
        expected = mx.grad(compute_loss)(x)
    assert mx.allclose(mx.grad(compute_loss)(x), expected, atol=1e-4)


@on_kernels
def test_other_derivatives_are_correct_or_raise(backend, rng):
    x, w, tangent = (mx.array(make_normal(rng, n, 64, dtype=F32)) for n in (3, 5, 3))
    gradient = mx.grad(lambda w: mlx_moe.linear(x, mlx_moe.Projection(w)).square().sum())(w)
    assert mx.allclose(gradient, mx.grad(lambda w: (x @ w.T).square().sum())(w), atol=1e-3)
    _, [output_tangent] = mx.jvp(lambda routed: mlx_moe.add_shared(routed, x), [x], [tangent])
    assert mx.array_equal(output_tangent, tangent)
    quantized = mlx_moe.quantize(w)
    _, [output_tangent] = mx.jvp(lambda x: mlx_moe.linear(x, quantized), [x], [tangent])
    assert mx.allclose(output_tangent, tangent @ mlx_moe.dequantize(quantized).T, atol=1e-3)


@on_kernels
@each_op
def test_vmap_matches_a_loop(backend, rng, op):
    function, (first, *others) = OpCall(rng, op).bind_mlx(backend)
    batch = mx.stack([first, first * -3], axis=1)
    expected = mx.stack([function(batch[:, i], *others) for i in range(2)])
    mapped = mx.vmap(lambda a: function(a, *others), in_axes=1)
    assert mx.array_equal(mapped(batch), expected)
    # Rounding may depend on the token count, so compare with a single vmap of the same size.
    nested = mx.vmap(mapped)(mx.stack([batch, -batch]))
    assert mx.array_equal(nested.flatten(0, 1), mapped(mx.concatenate([batch, -batch], axis=1)))


@on_kernels
def test_vmap_over_tokens_and_not_over_weights(backend, rng):
    source = make_experts(rng)
    *inputs, experts = map(backend.convert, (*make_inputs(rng, source), source))
    mapped = mx.vmap(lambda *token: mlx_moe.fused_moe(*token, experts))(*inputs)
    assert mx.array_equal(mapped, mlx_moe.fused_moe(*inputs, experts))
    with pytest.raises(ValueError, match="not weights"):
        mx.vmap(lambda w: mlx_moe.linear(inputs[0], mlx_moe.Projection(w)))(mx.ones((2, 4, 256)))


@on_kernels
@each_op
def test_compile(backend, rng, op):
    function, floats = OpCall(rng, op).bind_mlx(backend)
    compiled = mx.compile(function)
    for arguments in (floats, [-a for a in floats]):
        assert_bitwise_equal(np.array(compiled(*arguments)), np.array(function(*arguments)))


@on_kernels
def test_shapeless_compile_varies_only_the_token_count(backend, rng):
    source = make_experts(rng)
    experts = backend.convert(source)
    compiled = mx.compile(lambda *inputs: mlx_moe.fused_moe(*inputs, experts), shapeless=True)
    for tokens in (3, 11):
        x, ids, scores = map(backend.array, make_inputs(rng, source, tokens))
        assert mx.array_equal(compiled(x, ids, scores), mlx_moe.fused_moe(x, ids, scores, experts))
    for invalid in ((x[:, :32], ids, scores), (x, ids[:2], scores)):
        with pytest.raises(ValueError, match="shapeless"):
            compiled(*invalid)


@on_kernels
def test_weights_can_be_created_while_tracing(backend, rng):
    x, w = (mx.array(make_normal(rng, n, 64, dtype=F32)) for n in (3, 5))
    captured = mx.compile(lambda x: mlx_moe.linear(x, mlx_moe.quantize(w)))
    traced = mx.compile(lambda x, w: mlx_moe.linear(x, mlx_moe.quantize(w)))
    expected = mlx_moe.linear(x, mlx_moe.quantize(w))
    assert mx.array_equal(captured(x), expected)
    assert mx.array_equal(traced(x, w), expected)


@on_kernels
def test_streams_and_reversed_views(backend, rng):
    x, w = (mx.array(make_normal(rng, n, 64, dtype=F32)) for n in (3, 5))
    projection = mlx_moe.Projection(w[::-1])
    expected = mlx_moe.linear(mx.contiguous(x[::-1]), mlx_moe.Projection(mx.contiguous(w[::-1])))
    device = mx.default_device()
    for stream in (None, device, device.type, mx.new_stream(device)):
        assert mx.array_equal(mlx_moe.linear(x[::-1], projection, stream=stream), expected)
    with pytest.raises(TypeError, match=r"\[linear\] stream"):
        mlx_moe.linear(x, projection, stream="cpu")


@on_kernels
def test_later_assignments_do_not_affect_validated_weights(backend):
    w = mx.ones((2, 4))
    projection = mlx_moe.Projection(w)
    w[0] = 5
    assert mlx_moe.linear(mx.ones(4), projection).tolist() == [4, 4]
    assert mlx_moe.dequantize(projection).sum() == 8
