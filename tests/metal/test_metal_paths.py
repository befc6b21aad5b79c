"""The one-token and grouped paths: their results, dispatches and weight loads."""

import numpy as np
import pytest
from support import metal_emulator
from support.backends import METAL, METAL_EMULATED, on_backends
from support.cases import (
    BF16,
    F16,
    F32,
    FORMATS,
    assert_bitwise_equal,
    make_experts,
    make_inputs,
    make_normal,
    make_projection,
    poison_freed_memory,
)

from moe_core import reference

DECODERS = {(f.mode, f.bits): name for name, f in FORMATS.items() if f.is_quantized}


def make_block_arguments(rng, tokens):
    experts, x = make_experts(rng), make_normal(rng, tokens, 256)
    options = {
        "shared": make_experts(rng, count=1),
        "shared_gate": make_normal(rng, 256) / 16,
        "norm_weight": make_normal(rng, 256),
        "residual": make_normal(rng, tokens, 256),
        "bias": make_normal(rng, 8, dtype=F32) / 8,
        "scoring": "sigmoid",
        "groups": 4,
        "top_groups": 2,
    }
    return (x, make_projection(rng, (8, 256), "bfloat16"), experts, 3), options


@on_backends(METAL_EMULATED)
def test_block_is_three_dispatches_at_one_token(backend, rng):
    args, options = make_block_arguments(rng, 1)
    names = metal_emulator.list_dispatches(backend.moe_block, *args, **options)
    assert names == ["moe_router_gemv", "moe_gate_up_gemv", "moe_down_gemv"]


@on_backends(METAL)
def test_block_results_do_not_depend_on_the_batch(backend, rng):
    (x, *args), options = make_block_arguments(rng, 10)
    batch = backend.moe_block(x, *args, **options)
    for t in (0, 9):
        one_token = options | {"residual": options["residual"][t]}
        assert_bitwise_equal(backend.moe_block(x[t], *args, **one_token), batch[t])


@on_backends(METAL)
@pytest.mark.parametrize("tokens", [1, 9, 16])
def test_block_is_bitwise_identical_to_its_parts(backend, rng, tokens):
    """A block with offloaded experts runs these parts."""
    (x, router, experts, k), options = make_block_arguments(rng, tokens)
    expected = backend.moe_block(x, router, experts, k, **options)
    h, residual = backend.rms_norm(x, options.pop("norm_weight")), options.pop("residual")
    shared = {name: options.pop(name) for name in ("shared", "shared_gate")}
    routing = backend.route(backend.linear(h, router, out_dtype=F32), k, **options)
    y = backend.fused_moe(h, *routing, experts, **shared, out_dtype=F32)
    assert_bitwise_equal((y + residual.astype(F32)).astype(x.dtype), expected)


@on_backends(METAL)
@pytest.mark.parametrize("k", [2, 13, 32, 33])
def test_layer_results_do_not_depend_on_the_batch(backend, rng, k):
    """These top_k take one round of moe_down_gemv, two, three, and the grouped path."""
    experts = make_experts(rng, 64, 32, bias=True)
    inputs = make_inputs(rng, experts, 3, k)
    batch = backend.fused_moe(*inputs, experts, out_dtype=F32)
    assert_bitwise_equal(
        backend.fused_moe(*(a[1] for a in inputs), experts, out_dtype=F32), batch[1]
    )


@on_backends(METAL)
@pytest.mark.parametrize("tokens", [1, 9, 40])
def test_calls_are_repeatable(backend, rng, tokens):
    args, options = make_block_arguments(rng, tokens)
    first = backend.moe_block(*args, **options)
    for _ in range(3):
        poison_freed_memory(backend)
        assert_bitwise_equal(backend.moe_block(*args, **options), first)


@on_backends(METAL_EMULATED)
@pytest.mark.parametrize(("watched", "expected_count"), [("experts", 4), ("shared", 2)])
def test_weights_are_loaded_once_per_eight_tokens(backend, rng, watched, expected_count):
    """Three experts have 9, 8 and 1 tokens, and the shared expert has 9."""
    layers = {
        name: backend.convert(make_experts(rng, count=count))
        for name, count in (("experts", 8), ("shared", 1))
    }
    x, ids, scores = make_inputs(rng, layers["experts"], 9)
    ids[:], ids[4, 1] = (5, 2), 7
    backend.fused_moe(x, ids, scores, **layers)  # Runs the self-check.
    for projection in (layers[watched].up, layers[watched].down):
        with metal_emulator.observing(watch=projection.weight) as record:
            backend.fused_moe(x, ids, scores, **layers)
        assert record.watched_bytes == expected_count * projection.weight[0].nbytes


@on_backends(METAL_EMULATED)
def test_linear_loads_its_weights_once_for_eight_tokens(backend, rng):
    projection = backend.convert(make_projection(rng, (48, 256)))
    with metal_emulator.observing(watch=projection.weight) as record:
        backend.linear(make_normal(rng, 8, 256), projection)
    assert record.watched_bytes == projection.weight.nbytes


@on_backends(METAL_EMULATED)
@pytest.mark.parametrize("name", DECODERS.values())
def test_every_code_in_every_position_of_a_chunk(backend, rng, name):
    format = FORMATS[name]
    code_count = 2**format.bits
    codes = (np.arange(code_count)[:, None] + 7 * np.arange(128)) % code_count
    if format.code == "e4m3":
        codes[codes % 128 == 127] = 0  # A NaN would hide the rest of its row.
    bits = (codes[..., None] >> np.arange(format.bits) & 1).reshape(code_count, -1)
    arrays = format.generate_arrays(rng, codes.shape, F32)
    arrays["weight"] = np.packbits(bits, axis=-1, bitorder="little").view(np.uint32)
    projection = reference.Projection(**arrays, **format.keywords)
    expected, x = reference.dequantize(projection).T, np.eye(128, dtype=F32)
    assert metal_emulator.list_dispatches(backend.linear, x[:8], projection) == ["moe_grouped_gemv"]
    for rows in (slice(0, 8), slice(8, 16), slice(112, 120), slice(120, 128)):
        actual = backend.linear(x[rows], projection)
        np.testing.assert_allclose(actual, expected[rows], rtol=1e-6, atol=1e-6 * expected.std())


@on_backends(METAL)
@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_every_16_bit_weight(backend, dtype):
    """Apple GPUs flush float32 subnormals, which includes bfloat16's but not float16's."""
    values = np.arange(2**16, dtype=np.uint16).view(dtype)
    magnitudes = np.abs(values.astype(F32))
    weight = np.where(np.isfinite(magnitudes) & (magnitudes >= 2.0**-126), values, 0).astype(dtype)
    actual = backend.linear(np.eye(8, dtype=F32), reference.Projection(weight.reshape(-1, 8)))
    np.testing.assert_array_equal(actual.T.ravel(), weight.astype(F32))


@on_backends(METAL)
@pytest.mark.parametrize(
    ("name", "array", "byte"),
    [("mxfp4", "scales", 255), ("nvfp4", "scales", 127), ("mxfp8", "weight", 255)],
)
def test_nan_codes_give_nan(backend, rng, name, array, byte):
    arrays = FORMATS[name].generate_arrays(rng, (16, 128))
    arrays[array].view(np.uint8)[5, 2] = byte
    projection = reference.Projection(**arrays, **FORMATS[name].keywords)
    actual = backend.linear(make_normal(rng, 2, 128, dtype=F32), projection)
    assert (
        np.isnan(actual).all(0).tolist()
        == np.isnan(actual).any(0).tolist()
        == [i == 5 for i in range(16)]
    )
