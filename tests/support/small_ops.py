"""Random arguments for `route` and the `delta` and `hyper` ops, by name."""

import inspect
from operator import attrgetter

import numpy as np

import cuda_moe
from moe_core import reference
from support.cases import BF16, F32, assert_close, make_normal, make_projection


def make_unit_rows(rng, *shape, dtype=F32):
    rows = rng.standard_normal(shape)
    return (rows / np.linalg.norm(rows, axis=-1, keepdims=True)).astype(dtype)


def make_conv_arguments(
    rng, batch=3, tokens=4, key_dim=20, values=47, taps=4, dtype=BF16, window=None
):
    channels = 4 * key_dim + values
    return {
        "x": make_normal(rng, batch, tokens, channels, dtype=dtype),
        "weight": make_normal(rng, channels, taps),
        "window": make_normal(rng, batch, taps - 1, channels, dtype=window or dtype),
        "key_heads": 2,
        "key_dim": key_dim,
    }


def make_state_arguments(
    rng, batch=3, tokens=4, heads=(2, 4), keys=20, values=10, state=F32, z=BF16
):
    rows = (batch, tokens, heads[1])
    gated = {
        "z": make_normal(rng, *rows, values, dtype=z or F32),
        "norm_weight": make_normal(rng, values),
    }
    return {
        "q": make_unit_rows(rng, batch, tokens, heads[0], keys),
        "k": make_unit_rows(rng, batch, tokens, heads[0], keys),
        "v": make_normal(rng, *rows, values, dtype=F32),
        "decay": rng.uniform(0.3, 1, rows).astype(F32),
        "beta": rng.uniform(0, 1, rows).astype(F32),
        "state": make_normal(rng, batch, heads[1], values, keys, dtype=state),
        **(gated if z else {}),
    }


def make_hyper_arguments(
    op, rng, tokens=(3,), n=4, width=64, dtype=BF16, format="float32", without=()
):
    """`op` is a name in `hyper`. It gets every optional array except those in `without`."""
    is_head, is_matmul = op == "head_weights", op == "matmul_expand"
    size = n if is_head else n * (n + 2)
    arrays = {
        "x": make_normal(rng, *tokens, 128 if is_matmul else width, dtype=dtype),
        "out": make_normal(rng, *tokens, width, dtype=dtype),
        "add": make_normal(rng, *tokens, width, dtype=dtype),
        "streams": make_normal(rng, *tokens, n, width, dtype=dtype),
        "mix": make_normal(rng, *tokens, size, dtype=F32),
        "scale": np.float32([0.7] if is_head else [0.7, 1.3, 1.9]),
        "base": make_normal(rng, size, dtype=F32),
        "weights": rng.uniform(0, 1, (*tokens, n)).astype(F32),
        "post": rng.uniform(0, 2, (*tokens, n)).astype(F32),
        "comb": rng.uniform(0, 1, (*tokens, n, n)).astype(F32),
        "norm_weight": make_normal(rng, width),
        "n": n,
    }
    names = inspect.signature(getattr(cuda_moe.hyper, op)).parameters.keys() - set(without)
    if "projection" in names:
        shape = (width, 128) if is_matmul else (size, n * width)
        arrays["projection"] = make_projection(rng, shape, format, bias=is_matmul)
    return {name: value for name, value in arrays.items() if name in names}


def make_arguments(op, rng, tokens=3, dtype=BF16):
    """For the delta ops, `tokens` counts sequences."""
    match op.split("."):
        case ["route"]:
            logits, bias = (
                make_normal(rng, tokens, 40, dtype=dtype),
                make_normal(rng, 40, dtype=F32) / 8,
            )
            return {"logits": logits, "k": 3, "scoring": "sigmoid", "bias": bias}
        case ["delta", "conv_chain"]:
            return make_conv_arguments(rng, tokens, dtype=dtype)
        case ["delta", "state_chain"]:
            return make_state_arguments(rng, tokens, z=dtype)
        case ["delta", "rollback"]:
            initial, snapshots = (
                make_normal(rng, tokens, *s, 5, dtype=dtype) for s in ((2,), (4, 2))
            )
            return {"initial": initial, "snapshots": snapshots, "keep": np.arange(tokens) * 2 % 5}
    return make_hyper_arguments(op.removeprefix("hyper."), rng, (tokens,), dtype=dtype)


OPS = [
    "route",
    *(f"delta.{name}" for name in cuda_moe.delta.__all__ if "in_place" not in name),
    *(f"hyper.{name}" for name in cuda_moe.hyper.__all__ if name != "from_q8_0"),
]


def run_op(backend, op, arguments):
    """Returns a tuple of outputs. `backend` may be the reference."""
    results = attrgetter(op)(backend)(**arguments)
    return results if isinstance(results, tuple) else (results,)


def check_small_op(backend, op, arguments, rounding=F32):
    """Compares with the reference, at the tolerance of `rounding` or else of the output dtype."""
    results = run_op(backend, op, arguments)
    for actual, expected in zip(results, run_op(reference, op, arguments), strict=True):
        assert (actual is None) == (expected is None)
        if actual is not None and actual.dtype == np.int32:
            np.testing.assert_array_equal(actual, expected)
        elif actual is not None:
            assert_close(actual, expected, actual.dtype if rounding == F32 else rounding)
    return results
