"""The gated delta ops against the reference, and the reference against real layers."""

import numpy as np
import pytest
import torch
import transformers
from support.backends import ALL_TORCH, CUDA, SMALL_OP_BACKENDS, on_backends
from support.cases import BF16, DTYPES, F16, F32, assert_bitwise_equal, assert_close, make_normal
from support.optional_mlx import import_mlx_module, mx
from support.small_ops import check_small_op, make_conv_arguments, make_state_arguments
from support.views import LAYOUTS, make_view
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet

from moe_core import reference
from moe_core.reference.functions import sigmoid

qwen3_5 = import_mlx_module("mlx_lm.models.qwen3_5")
mlx_cache = import_mlx_module("mlx_lm.models.cache")


@on_backends(SMALL_OP_BACKENDS)
@pytest.mark.parametrize(("dtype", "window"), [(BF16, BF16), (F16, F32), (F32, F32)], ids=str)
@pytest.mark.parametrize(
    ("tokens", "key_dim", "values", "taps"),
    [(1, 128, 512, 4), (8, 256, 3, 8), (5, 20, 47, 3), (2, 1, 0, 2)],
)
def test_conv_chain(backend, rng, dtype, window, tokens, key_dim, values, taps):
    arguments = make_conv_arguments(rng, 2, tokens, key_dim, values, taps, dtype, window)
    out, windows = check_small_op(backend, "delta.conv_chain", arguments)
    assert out.dtype == F32
    assert_bitwise_equal(windows, reference.delta.conv_chain(**arguments)[1].astype(window))


@on_backends(SMALL_OP_BACKENDS)
@pytest.mark.parametrize(
    ("state", "z"), [(F32, BF16), (F32, F32), (F16, None), (BF16, None)], ids=str
)
@pytest.mark.parametrize(
    ("tokens", "heads", "keys", "values"),
    [(1, (1, 2), 128, 128), (8, (2, 6), 20, 10), (2, (1, 1), 256, 3), (3, (2, 2), 7, 256)],
)
def test_state_chain(backend, rng, state, z, tokens, heads, keys, values):
    arguments = make_state_arguments(rng, 2, tokens, heads, keys, values, state, z)
    if z:
        arguments["eps"] = 0.01
    y, states = backend.delta.state_chain(**arguments)
    assert (y.dtype, states.dtype) == (z or F32, state)
    # Compares all heads of a token as one row, since the values of a small head can cancel.
    for actual, expected in zip((y, states), reference.delta.state_chain(**arguments), strict=True):
        rounding = actual.dtype if state == F32 else state
        assert_close(*(a.reshape(2, tokens, -1) for a in (actual, expected)), rounding)


@on_backends(SMALL_OP_BACKENDS)
@pytest.mark.parametrize("state", DTYPES, ids=str)
@pytest.mark.parametrize("op", ["conv_chain", "state_chain"])
def test_chain_is_bitwise_identical_to_single_steps_in_any_batch(backend, rng, op, state):
    if op == "conv_chain":
        arguments, state_name = make_conv_arguments(rng, 3, 8, dtype=state), "window"
    else:
        z = BF16 if state == F32 else None
        arguments, state_name = make_state_arguments(rng, 3, 8, state=state, z=z), "state"
    function = getattr(backend.delta, op)
    outputs, snapshots = function(**arguments)
    current = arguments.pop(state_name)[1:2]
    for t in range(8):
        step = {n: a[1:2, t : t + 1] if np.ndim(a) > 2 else a for n, a in arguments.items()}
        output, snapshot = function(**step, **{state_name: current})
        assert_bitwise_equal(output[0, 0], outputs[1, t])
        assert_bitwise_equal(snapshot[0, 0], snapshots[1, t])
        current = snapshot[:, 0]


@on_backends(SMALL_OP_BACKENDS)
@pytest.mark.parametrize(
    ("dtype", "count_dtype", "shape"),
    [(F32, np.int64, (3, 6000)), (BF16, np.int64, ()), (F16, np.int8, (7,))],
    ids=str,
)
def test_rollback_copies_exactly_and_clamps_counts(backend, rng, dtype, count_dtype, shape):
    history = make_normal(rng, 7, 5, *shape, dtype=dtype)
    history[2] = np.nan
    keep = np.array([0, 1, 2, 3, 4, np.iinfo(count_dtype).max, -1], count_dtype)
    restored = backend.delta.rollback(history[:, 0], history[:, 1:], keep)
    assert_bitwise_equal(restored, history[np.arange(7), [0, 1, 2, 3, 4, 4, 0]])


@on_backends(SMALL_OP_BACKENDS)
def test_zero_token_sequences(backend, rng):
    out, windows = backend.delta.conv_chain(**make_conv_arguments(rng, tokens=0))
    assert (out.shape, windows.shape) == ((3, 0, 127), (3, 0, 3, 127))
    arguments = make_state_arguments(rng, tokens=0)
    y, states = backend.delta.state_chain(**arguments)
    assert y.shape == (3, 0, 4, 10)
    assert_bitwise_equal(
        backend.delta.rollback(arguments["state"], states, np.arange(3)), arguments["state"]
    )


@on_backends(SMALL_OP_BACKENDS)
def test_invalid_arguments_raise(backend, rng):
    conv, state = make_conv_arguments(rng), make_state_arguments(rng)
    for arguments, message in [
        (conv | {"key_heads": 4}, "q and k need 160 channels but x has 127"),
        (conv | {"key_dim": 0}, "key_dim must be from 1 to 256"),
        (conv | {"x": conv["x"].astype(F32)}, "cannot hold the float32 values of x"),
        (make_conv_arguments(rng, taps=9), "W from 2 to 8"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            backend.delta.conv_chain(**arguments)
    for arguments, message in [
        (make_state_arguments(rng, heads=(2, 3)), "3 value heads do not divide among 2"),
        (make_state_arguments(rng, keys=257), r"at most \[16777216, 256\]"),
        (state | {"z": None}, "must be given together"),
        (state | {"eps": -1.0}, "eps must be from 0"),
        (make_state_arguments(rng, z=None) | {"eps": 1e-5}, "eps was given without norm_weight"),
    ]:
        with pytest.raises(ValueError, match=message):
            backend.delta.state_chain(**arguments)
    with pytest.raises(TypeError, match="snapshots must be float32 but is bfloat16"):
        backend.delta.rollback(np.zeros(2, F32), np.zeros((2, 1), BF16), np.arange(2))


@on_backends(CUDA)
@pytest.mark.parametrize("state", [F32, BF16], ids=str)
def test_head_is_bitwise_identical_in_one_block_and_in_several(backend, rng, state):
    arguments = make_state_arguments(rng, 25, 9, (2, 4), 128, 128, state)
    last_sequence = {name: a[-1:] if a.ndim > 2 else a for name, a in arguments.items()}
    results = (backend.delta.state_chain(**inputs) for inputs in (arguments, last_sequence))
    for batched, single in zip(*results, strict=True):
        assert_bitwise_equal(batched[-1:], single)


def make_pool(backend, values, layout):
    if layout == "keys first":  # The layout of transformers' cache.
        return backend.array(values.swapaxes(-1, -2).copy()).mT
    return make_view(backend, values, layout) if layout else backend.array(values.copy())


IN_PLACE_CASES = {
    "windows": ("conv_chain", make_conv_arguments, {}),
    "states": ("state_chain", make_state_arguments, {"values": 12}),
    "whole heads": (
        "state_chain",
        make_state_arguments,
        {"heads": (1, 2), "keys": 128, "values": 128},
    ),
    "split heads": (
        "state_chain",
        make_state_arguments,
        {"heads": (1, 1), "keys": 256, "values": 72},
    ),
    "bfloat16 without norm": (
        "state_chain",
        make_state_arguments,
        {"values": 12, "state": BF16, "z": None},
    ),
}


@on_backends(ALL_TORCH)
@pytest.mark.parametrize(
    ("case", "layout"),
    [
        *((case, layout) for case in IN_PLACE_CASES for layout in (None, "keys first")),
        *((case, layout) for case in ("windows", "states") for layout in LAYOUTS),
    ],
)
def test_in_place_is_bitwise_identical_and_writes_only_its_slots(backend, rng, case, layout):
    op, make_arguments, options = IN_PLACE_CASES[case]
    arguments, in_place = (
        make_arguments(rng, 4, 10, **options),
        getattr(backend.delta, f"{op}_in_place"),
    )
    outputs, snapshots = getattr(backend.delta, op)(**arguments)
    initial = arguments.pop("window" if op == "conv_chain" else "state")

    pool = make_pool(backend, initial, layout)
    assert_bitwise_equal(in_place(**arguments, pool=pool), outputs)
    assert_bitwise_equal(backend.numpy(pool), snapshots[:, -1])

    before = make_normal(rng, 6, *initial.shape[1:], dtype=initial.dtype)
    before[[5, 0]], slots = initial[[0, 2]], np.array([5, -1, 0, 2**32])
    for array in (a for a in arguments.values() if np.ndim(a) > 2):
        array[1::2], outputs[1::2] = np.nan, 0
    targets = np.full((4, 10), -1, np.int32)
    targets[0, [0, 3, 9]], targets[1], targets[2, 8:] = (5, 1, 6), 4, (2, 3)
    for target_slots, written in [
        (None, {5: (0, 9), 0: (2, 9)}),
        (targets, {5: (0, 0), 1: (0, 3), 2: (2, 8), 3: (2, 9)}),
    ]:
        pool, expected = make_pool(backend, before, layout), before.copy()
        assert_bitwise_equal(
            in_place(**arguments, pool=pool, slots=slots, targets=target_slots), outputs
        )
        for slot, token in written.items():
            expected[slot] = snapshots[token]
        assert_bitwise_equal(backend.numpy(pool), expected)


@on_backends(ALL_TORCH)
@pytest.mark.parametrize("case", ["windows", "states"])
def test_invalid_in_place_arguments_raise(backend, rng, case):
    op, make_arguments, _ = IN_PLACE_CASES[case]
    arguments = make_arguments(rng)
    pool, slots = arguments.pop("window" if case == "windows" else "state"), np.arange(3)
    for changes, message in [
        ({"pool": pool[:2]}, r"pool has shape \(2, .*\[B, "),
        ({"pool": pool[..., 1:], "slots": slots}, r"pool has shape .*\[slots, "),
        ({"pool": backend.array(pool[:1]).expand(pool.shape)}, "pool is broadcast"),
        ({"slots": slots[:2]}, "one slot per sequence"),
        ({"slots": slots.astype(F32)}, "slots must be int32"),
        ({"targets": slots}, "one slot per token"),
    ]:
        with pytest.raises((ValueError, TypeError), match=rf"\[delta.{op}_in_place\] .*{message}"):
            getattr(backend.delta, f"{op}_in_place")(**arguments | {"pool": pool} | changes)


SIZES = {
    "hidden_size": 48,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
}


def run_reference_layer(p, x):
    """Runs a Qwen3.5 layer with the parameters `p`, from an empty cache."""
    qkv, z, b, a = (x @ p[f"in_proj_{name}.weight"].T for name in ("qkv", "z", "b", "a"))
    weight, window = p["conv1d.weight"].reshape(96, 4), np.zeros((2, 3, 96))
    out, windows = reference.delta.conv_chain(qkv, weight, window, key_heads=2, key_dim=16)
    q, k, v = (
        a.reshape(2, 6, -1, d) for a, d in zip(np.split(out, 3, -1), (16, 16, 8), strict=True)
    )
    decay = np.exp(-np.exp(p["A_log"]) * np.logaddexp(0, a + p["dt_bias"]))
    norm = {"z": z.reshape(v.shape), "norm_weight": p["norm.weight"]}
    y, states = reference.delta.state_chain(
        q, k, v, decay, sigmoid(b), np.zeros((2, 4, 8, 16)), **norm
    )
    return y.reshape(2, 6, -1) @ p["out_proj.weight"].T, windows[:, -1], states[:, -1]


@torch.no_grad()
def test_the_reference_matches_transformers_and_mlx_lm(rng):
    layer = Qwen3_5GatedDeltaNet(transformers.Qwen3_5TextConfig(**SIZES), 0)
    p = {name: make_normal(rng, *a.shape, dtype=F32) / 4 for name, a in layer.state_dict().items()}
    layer.load_state_dict({name: torch.from_numpy(a) for name, a in p.items()})
    x = make_normal(rng, 2, 6, 48, dtype=F32)
    expected = run_reference_layer(p, x)
    assert_close(layer(torch.from_numpy(x)).numpy(), expected[0], F32)

    layer, cache = qwen3_5.GatedDeltaNet(qwen3_5.TextModelArgs(**SIZES)), mlx_cache.ArraysCache(2)
    p["conv1d.weight"] = p["conv1d.weight"].swapaxes(1, 2)
    layer.load_weights([(name, mx.array(a)) for name, a in p.items()])
    with mx.stream(mx.cpu):
        results = layer(mx.array(x), cache=cache), cache[0], cache[1]
    for actual, expected_output in zip(results, expected, strict=True):
        assert_close(np.array(actual), expected_output, F32)
