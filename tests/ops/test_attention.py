"""The contract of `rope`, `scaled_dot_product_attention` and `cached_attention`."""

import numpy as np
import pytest
import torch
from support.attention import (
    CACHES,
    check_step,
    make_frequencies,
    make_options,
    make_step,
    run_step,
)
from support.backends import (
    ALL_TORCH,
    METAL_GPU,
    MLX_FALLBACK,
    MLX_KERNELS,
    TORCH_CPU,
    Torch,
    needs_gpu,
    on_backends,
)
from support.cases import BF16, DTYPES, F16, F32, assert_bitwise_equal, assert_close, make_normal
from support.views import LAYOUTS, make_view
from torch.nn import functional

from moe_core import reference

# Few SMs give each block several query tiles, and each split several key tiles.
CUDA_MMA = Torch("cuda", use_wgmma=False, use_pdl=False, sm_count=20)
KERNELS = [*MLX_KERNELS, *ALL_TORCH, pytest.param(CUDA_MMA, id="cuda-mma", marks=needs_gpu)]
on_all_backends = on_backends(KERNELS, MLX_FALLBACK, METAL_GPU)

LAYERS = {
    "qwen3": ((8, 1, 128, 128), BF16, {"norm": "head", "pair_count": 64}),
    "qwen3-next": ((8, 1, 256, 256), BF16, {"norm": "head", "pair_count": 32, "gate": True}),
    "gpt-oss": ((16, 2, 64, 64), F16, {"pair_count": 32, "rope_scale": 1.3, "sinks": True}),
    "sliding": ((4, 2, 64, 64), F16, {"pair_count": 32, "window": 128, "sinks": True}),
    "olmoe": ((3, 3, 128, 128), F16, {"norm": "all", "pair_count": 64, "eps": 0.1}),
    "glm": ((12, 1, 128, 128), F16, {"pair_count": 32, "interleaved": True, "scale": 0.05}),
    "latent": ((2, 2, 192, 128), BF16, {}),
    "wide-group": ((34, 1, 24, 40), F32, {"norm": "head", "pair_count": 3, "window": 301}),
    "odd-group": ((7, 1, 80, 80), F16, {"pair_count": 10, "gate": True, "scale": -0.1}),
    "float32": ((6, 2, 32, 8), F32, {"norm": "all", "pair_count": 16, "sinks": True, "gate": True}),
}


def make_layer(rng, name, positions, length, capacity):
    shape, dtype, options = LAYERS[name]
    arguments = make_step(rng, shape, positions, length, capacity, dtype)
    return arguments | make_options(rng, arguments, **options)


@on_all_backends
@pytest.mark.parametrize("layer", LAYERS)
def test_decoding_at_unequal_positions(backend, rng, layer):
    arguments = make_layer(rng, layer, [0, 15, 192, 700, -1], 1, 701)
    check_step(run_step(backend, arguments), arguments)


@on_all_backends
@pytest.mark.parametrize("layer", LAYERS)
def test_prompts_with_left_padding_and_later_chunks(backend, rng, layer):
    arguments = make_layer(rng, layer, [0, -20, 259], 45, 304)
    check_step(run_step(backend, arguments), arguments)


@on_all_backends
@pytest.mark.parametrize("length", [1, 5])
@pytest.mark.parametrize("dtype", ["int32", "int64", "uint64"])
def test_tokens_outside_the_cache_write_nothing(backend, rng, length, dtype):
    limits = np.iinfo(dtype)
    arguments = make_layer(rng, "qwen3", [7, 8, 9, 0, 3], length, 8)
    arguments["positions"] = np.array([7, 8, limits.max, limits.min, 3], dtype)
    check_step(run_step(backend, arguments), arguments)


@on_all_backends
@pytest.mark.parametrize("length", [1, 4])
def test_padding_tokens_may_hold_nan(backend, rng, length):
    arguments = make_layer(rng, "float32", [-length, 2, -1], length, 8)
    for name in ("q", "k", "v", "gate"):
        arguments[name][0] = arguments[name][2, 0] = np.nan
    check_step(actual := run_step(backend, arguments), arguments)
    assert not actual[0][0].any()


@on_all_backends
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("length", [1, 3])
def test_views_give_bitwise_identical_results(backend, rng, layout, length):
    arguments = make_layer(rng, "float32", [2, 0], length, 6)
    views = {name: make_view(backend, value, layout) for name, value in arguments.items()}
    for pair in zip(run_step(backend, views), run_step(backend, arguments), strict=True):
        assert_bitwise_equal(*pair)


@on_all_backends
def test_chunks_and_single_tokens_continue_one_sequence(backend, rng):
    whole = make_layer(rng, "float32", [0], 12, 12)
    expected, caches = reference.cached_attention(**whole)[0], [whole[name] for name in CACHES]
    for first, stop in ((0, 7), (7, 8), (8, 11), (11, 12)):
        chunk = {name: whole[name][:, first:stop] for name in ("q", "k", "v", "gate")}
        state = dict(zip(CACHES, caches, strict=True), positions=np.array([first]))
        out, *caches = run_step(backend, whole | chunk | state)
        assert_close(out, expected[:, first:stop], F32)


def make_mask(rng, name, shape):
    if name == "boolean":  # Some queries see no key.
        return (rng.random(shape) < 0.5) & (rng.random((*shape[:3], 1)) < 0.8)
    additive = make_normal(rng, shape[0], 1, 1, shape[3], dtype=F32)
    return np.where(additive < -1, -np.inf, additive) if name == "additive" else None


@on_all_backends
@pytest.mark.parametrize(("length", "key_count"), [(1, 600), (37, 290), (9, 4), (2, 0), (1, 0)])
@pytest.mark.parametrize(
    ("dtype", "mask", "options"),
    [
        (BF16, None, {}),
        (F16, None, {"causal": True, "window": 70, "sinks": np.arange(6, dtype=F32)}),
        (F16, "boolean", {"scale": 0.0}),
        (F32, "additive", {"causal": True}),
    ],
    ids=["plain", "window", "boolean", "additive"],
)
def test_scaled_dot_product_attention(backend, rng, length, key_count, dtype, mask, options):
    q = make_normal(rng, 2, 6, length, 48, dtype=dtype)
    k, v = (make_normal(rng, 2, 2, key_count, size, dtype=dtype) for size in (48, 64))
    options = options | {"mask": make_mask(rng, mask, (2, 6, length, key_count))}
    actual = backend.scaled_dot_product_attention(q, k, v, **options)
    assert actual.dtype == dtype
    assert_close(actual, reference.scaled_dot_product_attention(q, k, v, **options), dtype)


@on_all_backends
@pytest.mark.parametrize("length", [1, 20])
def test_large_logits_do_not_overflow(backend, rng, length):
    q = make_normal(rng, 1, 2, length, 64, dtype=F16)
    k, v = make_normal(rng, 2, 1, 1, 600, 64, dtype=F16)
    options = {"scale": 40.0, "sinks": np.array([-1e4, 500], F32)}
    expected = reference.scaled_dot_product_attention(q, k, v, **options)
    assert_close(backend.scaled_dot_product_attention(q, k, v, **options), expected, F16)


@on_backends(KERNELS)  # MLX's own RoPE computes its angles in float32.
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("size", "pair_count", "interleaved"), [(128, 64, False), (512, 32, True), (11, 3, False)]
)
def test_rope_is_accurate_at_large_positions(backend, rng, dtype, size, pair_count, interleaved):
    x, frequencies = make_normal(rng, 3, 5, 4, size, dtype=dtype), make_frequencies(pair_count)
    options = {"interleaved": interleaved, "scale": 1.25}
    for offset in (7, np.array([0, -3, 1_000_000])):
        actual = backend.rope(x, offset, frequencies, **options)
        assert_close(actual, reference.rope(x, offset, frequencies, **options), dtype)
        assert_bitwise_equal(actual[..., 2 * pair_count :], x[..., 2 * pair_count :])


@on_all_backends
@pytest.mark.parametrize(("positions", "length"), [([], 1), ([0], 0)])
def test_empty_inputs(backend, rng, positions, length):
    arguments = make_layer(rng, "qwen3", positions, length, 4)
    arguments["positions"] = arguments["positions"].astype(int)
    assert run_step(backend, arguments)[0].shape == (len(positions), length, 1024)


@pytest.mark.parametrize("interleaved", [False, True])
def test_the_reference_agrees_with_torch(rng, interleaved):
    options = {"norm": "head", "pair_count": 4, "sinks": True, "gate": True, "window": 3}
    arguments = make_step(rng, (4, 2, 16, 8), [2], 5, 7, F32)
    arguments |= make_options(rng, arguments, **options)
    t = {name: torch.tensor(value) for name, value in arguments.items()}
    angles = torch.arange(2, 7)[:, None, None] * t["frequencies"]
    order = [0, 2, 4, 6, 1, 3, 5, 7] if interleaved else [*range(8)]
    q, k = (functional.rms_norm(t[name], (16,), t[f"{name}_norm"], 1e-6) for name in "qk")
    for x in (q, k):
        (a, b), cos, sin = x[..., order].chunk(2, -1), angles.cos(), angles.sin()
        x[..., order] = torch.cat([a * cos - b * sin, b * cos + a * sin], -1)
    # A sink is a zero key and a zero value, with the sink's logit in the mask.
    k, v = (
        functional.pad(torch.cat([t[name][:, :, :2], new.transpose(1, 2)], 2), (0, 0, 0, 1))
        for name, new in zip(CACHES, (k, t["v"]), strict=True)
    )
    mask = torch.ones(4, 5, 8).triu().tril(2).log()
    mask[..., 7] = t["sinks"][:, None]
    out = functional.scaled_dot_product_attention(q.transpose(1, 2), k, v, mask, enable_gqa=True)
    expected = (out.transpose(1, 2) * t["gate"].sigmoid()).flatten(2).numpy()
    assert_close(reference.cached_attention(**arguments, interleaved=interleaved)[0], expected, F32)


@on_backends(TORCH_CPU)
def test_invalid_arguments_name_their_cause(backend, rng):
    def zeros(*shape, dtype=BF16):
        return np.zeros(shape, dtype)

    q, k = zeros(1, 4, 3, 16), zeros(1, 2, 5, 16)
    valid = {
        "rope": {"x": q, "offset": 0, "frequencies": make_frequencies(8)},
        "scaled_dot_product_attention": {"q": q, "k": k, "v": k},
        "cached_attention": make_step(rng, (4, 2, 16, 16), [0], 3, 5),
    }
    invalid = {
        "rope": [
            ({"x": q[0]}, r"x must have shape \[B, heads, L, D\]"),
            ({"x": zeros(1, 1, 1, 1026)}, "head size of x must be from 1 to 1024"),
            ({"offset": 1.5}, "offset must be"),
            ({"offset": zeros(2, dtype=int)}, "offset has shape"),
            ({"frequencies": make_frequencies(9)}, "R from 2 to the head size 16"),
            ({"frequencies": zeros(8)}, "frequencies must be float32"),
        ],
        "scaled_dot_product_attention": [
            ({"q": q[:, :3]}, "3 query heads do not divide among 2"),
            ({"k": k.astype(F16)}, "k must be bfloat16"),
            ({"v": k[:, :, :4]}, "v has shape"),
            ({"v": zeros(1, 2, 5, 12)}, "head size of v must be a multiple of 8"),
            ({"window": 2}, "without causal=True"),
            ({"window": 0, "causal": True}, "window must be from 1"),
            ({"mask": zeros(2, 5)}, "does not broadcast"),
            ({"sinks": zeros(2)}, "sinks has shape"),
        ],
        "cached_attention": [
            ({name: zeros(1, 2, 2, 16) for name in CACHES}, "3 tokens but the caches hold only 2"),
            ({"value_cache": zeros(1, 2, 6, 16)}, "value_cache has shape"),
            ({"key_cache": k.astype(F32)}, "key_cache must be bfloat16"),
            ({"positions": zeros(1)}, "positions must be int32"),
            ({"q_norm": zeros(32)}, r"q_norm has shape .* \(16,\) or \(64,\)"),
            ({"eps": 1e-5}, "eps was given without"),
            ({"interleaved": True}, "without frequencies"),
            ({"gate": zeros(1, 3, 2, 16)}, "gate has shape"),
        ],
    }
    for op, cases in invalid.items():
        for changes, message in cases:
            with pytest.raises((TypeError, ValueError), match=rf"\[{op}\] .*{message}"):
                getattr(backend, op)(**valid[op] | changes)
