"""`rms_norm`, `linear` with a norm and a residual, and `moe_block`."""

import numpy as np
import pytest
from support.backends import (
    ALL_TORCH,
    CUDA,
    CUDA_PATHS,
    DEFAULT_MLX,
    MLX_FALLBACK,
    RTX_LIMITS,
    Torch,
    on_backends,
)
from support.cases import (
    BF16,
    DTYPES,
    F16,
    F32,
    assert_bitwise_equal,
    assert_close,
    make_experts,
    make_normal,
    make_projection,
    poison_freed_memory,
    sum_magnitudes,
)

from moe_core import reference

BACKENDS = [*DEFAULT_MLX, *MLX_FALLBACK, *ALL_TORCH]
WITHOUT_PDL = [pytest.param(Torch("cuda", **RTX_LIMITS), id="cuda-rtx", marks=pytest.mark.gpu)]
ROUTING_OPTIONS = {
    "softmax": {},
    "unnormalized": {"normalize": False, "scale": 0.22},
    "grouped": {"scoring": "sigmoid", "groups": 4, "top_groups": 2, "scale": 2.5},
}


def make_norm_weight(rng, width, dtype=BF16):
    return rng.uniform(0.5, 2, width).astype(dtype)


@on_backends(BACKENDS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("width", [1, 37, 2880, 9000])
def test_rms_norm_matches_the_reference(backend, rng, width, dtype):
    x, weight = make_normal(rng, 2, 3, width, dtype=dtype), make_norm_weight(rng, width, F32)
    x[0, 0] = 0
    x[0, 1] *= 1000  # Its squares overflow float16.
    for arguments in (x,), (x, weight, 0.5):
        actual = backend.rms_norm(*arguments)
        assert actual.dtype == dtype
        assert_close(actual, reference.rms_norm(*arguments), dtype)


@on_backends(BACKENDS, CUDA_PATHS[:3], WITHOUT_PDL)
@pytest.mark.parametrize(
    ("format", "shape", "dtype"),
    [
        ("affine4-g64", (2200, 1088), BF16),
        ("affine3-g32", (50, 96), F16),
        ("mxfp4", (300, 2880), BF16),
        ("affine8-g64", (40, 8448), F32),
        ("bfloat16", (130, 4096), BF16),
        ("float16", (7, 35), F16),
        ("float32", (128, 64), F32),
    ],
    ids=str,
)
def test_linear_applies_the_norm_scale_and_residual(backend, rng, format, shape, dtype):
    projection = make_projection(rng, shape, format, bias=True)
    norm = {"norm_weight": make_norm_weight(rng, shape[1]), "eps": 0.25}
    for tokens in 1, 3:
        x = make_normal(rng, tokens, shape[1], dtype=dtype)
        update = {"residual": make_normal(rng, tokens, shape[0], dtype=dtype), "scale": 0.75}
        poison_freed_memory(backend)
        actual = backend.linear(x, projection, **norm, **update)
        assert actual.dtype == dtype
        assert_close(actual, reference.linear(x, projection, **norm, **update), dtype)
    unrounded = backend.linear(x, projection, out_dtype=F32)
    assert unrounded.dtype == F32
    assert_close(unrounded, reference.linear(x, projection), dtype)


@on_backends(CUDA)
@pytest.mark.parametrize("format", ["affine4-g64", "nvfp4", "bfloat16"])
@pytest.mark.parametrize("has_residual", [False, True])
def test_long_inputs_of_linear_match_the_reference(backend, rng, format, has_residual):
    projection = make_projection(rng, (1, 200, 320), format, bias=True)
    options = {"norm_weight": make_norm_weight(rng, 320), "scale": 0.75}
    for _ in range(2):  # The second call is cached.
        x = make_normal(rng, 2, 300, 320)
        options["residual"] = make_normal(rng, 2, 300, 200) if has_residual else None
        poison_freed_memory(backend, 2**17)
        actual = backend.linear(x, projection, **options)
        assert_close(actual, reference.linear(x, projection, **options), BF16)


def check_block(backend, rng, tokens, dtype, experts, k, **options):
    router = make_projection(rng, (experts.num_experts, experts.hidden), "bfloat16", bias=True)
    x = make_normal(rng, tokens, experts.hidden, dtype=dtype)
    actual = backend.moe_block(x, router, experts, k, residual=x, **options)
    assert actual.dtype == dtype
    routing = {
        name: options[name] for name in options.keys() - {"norm_weight", "shared", "shared_gate"}
    }
    h = (
        reference.rms_norm(x, options["norm_weight"]).astype(dtype)
        if "norm_weight" in options
        else x
    )
    ids, scores = reference.route(reference.linear(h, router), k, **routing)
    scale = np.abs(x) + sum_magnitudes(reference.expert_outputs(h, ids, experts), scores)
    assert_close(
        actual, reference.moe_block(x, router, experts, k, residual=x, **options), dtype, scale
    )


@on_backends(BACKENDS, CUDA_PATHS[:3], WITHOUT_PDL)
@pytest.mark.parametrize(
    ("routing", "dtype"), [*zip(ROUTING_OPTIONS, DTYPES, strict=True)], ids=str
)
def test_moe_block_matches_the_reference(backend, rng, routing, dtype):
    experts, options = make_experts(rng, count=40, bias=True), dict(ROUTING_OPTIONS[routing])
    if routing == "grouped":
        options["bias"] = rng.uniform(-0.2, 0.2, 40).astype(F32)
    else:
        options["norm_weight"] = make_norm_weight(rng, 256)
    if routing != "softmax":
        options["shared"] = make_experts(rng, intermediate=64, count=1)
        options["shared_gate"] = (make_normal(rng, 256) / 16).astype(dtype)
    for tokens in 1, 3, 21:
        check_block(backend, rng, tokens, dtype, experts, 5, **options)


@on_backends(BACKENDS)
def test_a_nan_stays_in_its_token(backend, rng):
    experts, router = make_experts(rng), make_projection(rng, (8, 256), "affine8-g64")
    x, weight = make_normal(rng, 3, 256), make_norm_weight(rng, 256)
    expected = backend.moe_block(x, router, experts, 2, norm_weight=weight)
    x[1, 7] = np.nan
    actual = backend.moe_block(x, router, experts, 2, norm_weight=weight)
    assert np.isnan(actual[1].astype(F32)).all()
    assert_bitwise_equal(actual[::2], expected[::2])


@on_backends(BACKENDS)
def test_no_tokens_give_empty_results(backend, rng):
    experts, router = make_experts(rng), make_projection(rng, (8, 256), "bfloat16")
    x, weight = make_normal(rng, 0, 256), make_norm_weight(rng, 256)
    assert backend.rms_norm(x, weight).shape == (0, 256)
    assert backend.linear(x, router, norm_weight=weight).shape == (0, 8)
    assert backend.moe_block(x, router, experts, 2, residual=x).shape == (0, 256)


@on_backends(DEFAULT_MLX[:1], ALL_TORCH)
def test_invalid_arguments_are_named(backend, rng):
    experts, router = make_experts(rng), make_projection(rng, (8, 256), "bfloat16")
    x, short = make_normal(rng, 3, 256), make_normal(rng, 255)
    for op, arguments, options, message in [
        ("rms_norm", (x, short), {}, "weight"),
        ("rms_norm", (x, None, -1.0), {}, "eps must be"),
        ("linear", (x, router), {"norm_weight": short}, "norm_weight"),
        ("linear", (x, router), {"eps": 0.1}, "without norm_weight"),
        ("linear", (x, router), {"residual": x}, "residual"),
        ("linear", (x, router), {"scale": np.inf}, "scale"),
        ("moe_block", (x, router, experts, 9), {}, "k must be"),
        ("moe_block", (x, experts.up, experts, 2), {}, "router must hold one matrix"),
        ("moe_block", (x, router, make_experts(rng, count=7), 2), {}, "router has 8 rows"),
        ("moe_block", (x, router, experts, 2), {"residual": x[:2]}, "residual"),
    ]:
        with pytest.raises(ValueError, match=rf"\[{op}\].*{message}"):
            getattr(backend, op)(*arguments, **options)
