"""The parts of the contract that `route` and the `delta` and `hyper` ops have in common."""

import numpy as np
import pytest
from support.backends import (
    ALL_MLX,
    ALL_TORCH,
    CUDA,
    DEFAULT_MLX,
    METAL_EMULATED,
    MLX_FALLBACK,
    MLX_KERNELS,
    SMALL_OP_BACKENDS,
    Mlx,
    on_backends,
)
from support.cases import F32, assert_bitwise_equal, assert_close, make_normal
from support.optional_mlx import metal_emulator, mlx_moe, mx
from support.small_ops import OPS, check_small_op, make_arguments, run_op
from support.views import LAYOUTS, make_view

from moe_core import reference

pytestmark = pytest.mark.parametrize("op", OPS)
PARAMETER_NAMES = {"bias", "weight", "norm_weight", "scale", "base"}


def get_arrays(arguments):
    return {name: a for name, a in arguments.items() if isinstance(a, np.ndarray)}


def get_per_token_arrays(arguments):
    return {name: a for name, a in get_arrays(arguments).items() if name not in PARAMETER_NAMES}


def assert_all_bitwise_equal(actual, expected):
    for a, b in zip(actual, expected, strict=True):
        assert_bitwise_equal(a, b)


def bind_arguments(backend, op, arguments, names):
    """Returns `op` on MLX arrays, as a function of the arguments in `names`."""
    fixed = {name: backend.convert(value) for name, value in arguments.items()}
    mx.eval([value for value in fixed.values() if isinstance(value, mx.array)])
    return lambda *arrays: run_op(mlx_moe, op, fixed | dict(zip(names, arrays, strict=True)))


@on_backends(SMALL_OP_BACKENDS)
def test_views_are_bitwise_identical_to_copies(backend, rng, op):
    arguments = make_arguments(op, rng)
    expected = run_op(backend, op, arguments)
    for layout in LAYOUTS:
        views = {name: make_view(backend, a, layout) for name, a in get_arrays(arguments).items()}
        # Evaluated and lazy views differ: only the former have strides at call time.
        if isinstance(backend, Mlx) and layout != "transposed":
            mx.eval(views)
        assert_all_bitwise_equal(run_op(backend, op, arguments | views), expected)


@on_backends(SMALL_OP_BACKENDS)
def test_broadcast_inputs(backend, rng, op):
    arguments = make_arguments(op, rng, 1)
    rows = get_per_token_arrays(arguments).items()
    broadcast = backend.framework.broadcast_to
    views = {name: broadcast(backend.array(a), (3, *a.shape[1:])) for name, a in rows}
    copies = {name: a.repeat(3, 0) for name, a in rows}
    assert_all_bitwise_equal(
        *(run_op(backend, op, arguments | inputs) for inputs in (views, copies))
    )


@on_backends(ALL_MLX)
def test_reversed_inputs(backend, rng, op):
    arguments = make_arguments(op, rng)
    views = {
        name: backend.array(np.flip(a).copy())[(slice(None, None, -1),) * a.ndim]
        for name, a in get_arrays(arguments).items()
    }
    assert_all_bitwise_equal(run_op(backend, op, arguments | views), run_op(backend, op, arguments))


@on_backends(SMALL_OP_BACKENDS)
def test_zero_tokens(backend, rng, op):
    empty, nonempty = (
        run_op(backend, op, make_arguments(op, rng, token_count)) for token_count in (0, 3)
    )
    assert_all_bitwise_equal(empty, (a[:0] for a in nonempty))


@on_backends(MLX_KERNELS[:1], MLX_FALLBACK, CUDA)
def test_more_tokens_than_one_chunk(backend, rng, op):
    arguments = make_arguments(op, rng, 7, F32)
    tiled = {
        name: np.concatenate([a] * 1200) for name, a in get_per_token_arrays(arguments).items()
    }
    outputs = check_small_op(backend, op, arguments)
    for actual, expected in zip(run_op(backend, op, arguments | tiled), outputs, strict=True):
        assert_close(actual[-7:], expected.astype(float), F32)


@on_backends(SMALL_OP_BACKENDS)
def test_nan_affects_only_its_token(backend, rng, op):
    arguments = make_arguments(op, rng)
    clean = run_op(backend, op, arguments)
    for name, array in get_per_token_arrays(arguments).items():
        array[1] = np.nan if name != "keep" else 1
    corrupted = run_op(backend, op, arguments)
    assert np.isnan(corrupted[-1][1].astype(F32)).all()
    assert_all_bitwise_equal((a[::2] for a in corrupted), (a[::2] for a in clean))


@on_backends(DEFAULT_MLX)
def test_compile_and_vmap(backend, rng, op):
    arguments = make_arguments(op, rng)
    names = list(get_per_token_arrays(arguments))
    function = bind_arguments(backend, op, arguments, names)
    inputs = [backend.array(arguments[name]) for name in names]
    expected = backend.convert_results(function(*inputs))
    assert_all_bitwise_equal(backend.convert_results(mx.compile(function)(*inputs)), expected)
    mapped = mx.vmap(function, in_axes=1)(*(mx.stack([a[::-1], a], 1) for a in inputs))
    assert_all_bitwise_equal((a[1] for a in backend.convert_results(mapped)), expected)
    assert_all_bitwise_equal((a[0, ::-1] for a in backend.convert_results(mapped)), expected)


@on_backends(DEFAULT_MLX)
def test_a_shapeless_function_takes_other_token_counts(backend, rng, op):
    arguments = make_arguments(op, rng)
    names = list(get_per_token_arrays(arguments))
    function = bind_arguments(backend, op, arguments, names)
    shapeless = mx.compile(function, shapeless=True)
    for token_count in (2, 1, 3):
        inputs = [backend.array(arguments[name][:token_count]) for name in names]
        assert_all_bitwise_equal(
            backend.convert_results(shapeless(*inputs)), backend.convert_results(function(*inputs))
        )


@on_backends(MLX_KERNELS[:1], MLX_FALLBACK)
def test_gradients_match_finite_differences(backend, rng, op):
    arguments = make_arguments(op, rng, dtype=F32)
    floats = {n: a.astype(F32) for n, a in get_arrays(arguments).items() if n != "keep"}
    reference_outputs = run_op(reference, op, arguments)
    is_float = [a.dtype == np.float64 for a in reference_outputs]
    cotangents = [
        make_normal(rng, *a.shape, dtype=F32) * f
        for a, f in zip(reference_outputs, is_float, strict=True)
    ]
    for name, value in floats.items():
        direction = make_normal(rng, *value.shape, dtype=F32)
        function = bind_arguments(backend, op, arguments, [name])

        def compute_loss(array, function=function):
            return sum(
                (a * mx.array(f)).sum() for a, f in zip(function(array), cotangents, strict=True)
            )

        perturbed = [
            run_op(reference, op, arguments | {name: value + step * direction.astype(float)})
            for step in (1e-6, -1e-6)
        ]
        derivative = (
            sum(((a - b) * f).sum() for a, b, f in zip(*perturbed, cotangents, strict=True)) / 2e-6
        )
        expected = pytest.approx(derivative, rel=1e-3, abs=1e-4)
        assert (np.array(mx.grad(compute_loss)(mx.array(value))) * direction).sum() == expected, (
            name
        )
        if "projection" in arguments:  # MLX's gather matmuls have no jvp.
            continue
        assert (
            mx.jvp(compute_loss, [mx.array(value)], [mx.array(direction)])[1][0].item() == expected
        ), name


@on_backends(MLX_KERNELS[:1], ALL_TORCH)
def test_every_invalid_array_raises(backend, rng, op):
    arguments = make_arguments(op, rng)
    for name, a in get_arrays(arguments).items():
        invalid_values = [
            a.astype(np.complex64),
            a.tolist(),
            a[..., :0],
            a.ravel()[0:1].reshape(()),
        ]
        if op != "hyper.repeat":
            invalid_values += [a[..., None], np.concatenate([a, a[..., :1]], -1)]
        for value in invalid_values:
            if (op, name, np.ndim(value)) == ("hyper.head_weights", "scale", 0):
                continue
            with pytest.raises((TypeError, ValueError), match=rf"^\[{op}\] "):
                run_op(backend, op, arguments | {name: value})


DISPATCHES = {
    "route": ["moe_route"],
    "delta.conv_chain": ["delta_conv"],
    "delta.state_chain": ["delta_recurrence", "delta_gated_norm"],
    "delta.rollback": ["delta_rollback"],
    "hyper.repeat": [],
    "hyper.enter": ["hyper_mix", "hyper_enter"],
    "hyper.expand_enter": ["hyper_mix", "hyper_enter"],
    "hyper.expand": ["hyper_expand"],
    "hyper.matmul_expand": ["hyper_expand"],
}


@pytest.mark.emulator
def test_the_dispatches_and_their_shaders(rng, op):
    from support.metal_emulator.lint import lint

    arguments, sources = make_arguments(op, rng), set()
    with metal_emulator.emulating(edit=lambda source: sources.add(source) or source):
        run_op(Mlx(), op, arguments)
        with metal_emulator.observing() as record:
            run_op(Mlx(), op, arguments)
    assert [name for name, _, _ in record.dispatches] == DISPATCHES.get(op, ["hyper_enter"])
    for source in sources:
        assert lint(source) == set()


@on_backends(METAL_EMULATED)
def test_threadgroups_loop_when_the_grid_is_capped(backend, rng, op):
    arguments = make_arguments(op, rng)
    expected = run_op(backend, op, arguments)
    with metal_emulator.observing(lambda launch: setattr(launch, "threadgroups", 1)):
        assert_all_bitwise_equal(run_op(backend, op, arguments), expected)
