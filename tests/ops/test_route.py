"""`route` against the reference, and the reference against the routers of real models."""

import ml_dtypes
import numpy as np
import pytest
import torch
import transformers
from support.backends import ALL_MLX, SMALL_OP_BACKENDS, on_backends
from support.cases import BF16, DTYPES, F32, assert_bitwise_equal, assert_close, make_normal
from support.optional_mlx import import_mlx_module, mlx_moe, mx
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3TopkRouter
from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4TopKRouter
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssTopKRouter

from moe_core import reference
from moe_core.validation.routing import MAX_EXPERTS, MAX_GROUPS

deepseek_v2 = import_mlx_module("mlx_lm.models.deepseek_v2")

BIAS = np.random.default_rng(1).uniform(-0.2, 0.2, 96).astype(F32)
ROUTERS = {
    "softmax after top-k": {},
    "softmax before top-k": {"normalize": False},
    "softmax, best of group": {"groups": 8, "top_groups": 3, "group_score": "max", "scale": 16},
    "softmax, bias": {"bias": BIAS / 10, "normalize": False},
    "sigmoid": {"scoring": "sigmoid"},
    "sigmoid, groups": {"scoring": "sigmoid", "bias": BIAS, "groups": 48, "top_groups": 4},
    "sigmoid, one group": {"scoring": "sigmoid", "bias": BIAS, "groups": 1, "top_groups": 1},
    "sqrtsoftplus": {"scoring": "sqrtsoftplus", "bias": BIAS, "scale": 1.5},
}
each_router = pytest.mark.parametrize("options", ROUTERS.values(), ids=ROUTERS)


def check_route(backend, logits, k, **options):
    ids, scores = backend.route(logits, k, **options)
    expected_ids, expected_scores = reference.route(logits, k, **options)
    assert_bitwise_equal(ids, expected_ids)
    assert scores.dtype == F32
    assert_close(scores, expected_scores, F32)
    return ids, scores


@on_backends(SMALL_OP_BACKENDS)
@each_router
def test_every_router(backend, rng, options):
    check_route(backend, 2 * make_normal(rng, 2, 5, 96, dtype=F32), 6, **options)


@on_backends(SMALL_OP_BACKENDS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("experts", "k"), [(1, 1), (5, 5), (61, 40), (MAX_EXPERTS, 3)])
def test_dtypes_and_sizes(backend, rng, dtype, experts, k):
    check_route(backend, make_normal(rng, 3, experts, dtype=dtype), k)


@on_backends(SMALL_OP_BACKENDS)
def test_numpy_scalars_are_numbers(backend, rng):
    groups = {"groups": np.int64(4), "top_groups": np.uint8(2)}
    check_route(
        backend, make_normal(rng, 2, 16, dtype=F32), np.int32(3), scale=np.float32(2), **groups
    )


@on_backends(SMALL_OP_BACKENDS)
def test_max_group_count(backend, rng):
    check_route(backend, make_normal(rng, 2, 1024, dtype=F32), 8, groups=MAX_GROUPS, top_groups=5)


@on_backends(SMALL_OP_BACKENDS)
@pytest.mark.parametrize("scoring", ["softmax", "sigmoid", "sqrtsoftplus"])
def test_each_score_is_accurate_far_from_zero(backend, scoring):
    logits = np.linspace(-40, 40, 161, dtype=F32)
    ids, scores = backend.route(logits, 161, scoring=scoring, normalize=False)
    assert ids.tolist() == list(range(160, -1, -1))
    expected = reference.route(logits, 161, scoring=scoring, normalize=False)[1]
    np.testing.assert_allclose(scores, expected, rtol=2e-5)


@on_backends(SMALL_OP_BACKENDS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_ties_go_to_the_lowest_id(backend, dtype):
    logits = np.zeros(96, dtype)
    logits[[70, 38, 6, 37]], logits[0] = 1, -0.0
    assert backend.route(logits, 6)[0].tolist() == [6, 37, 38, 70, 0, 1]
    limited = backend.route(logits, 4, groups=8, top_groups=2, group_score="max")
    assert limited[0].tolist() == [6, 37, 38, 0]


@on_backends(SMALL_OP_BACKENDS)
@each_router
def test_rows_that_are_not_finite_give_distinct_valid_ids(backend, rng, options):
    clean = make_normal(rng, 7, 96, dtype=F32)
    logits = clean.copy()
    logits[0], logits[1], logits[2] = np.nan, -np.inf, np.inf
    logits[3, 50], logits[4, ::2], logits[5, 3:] = np.inf, np.nan, -np.inf
    ids, scores = backend.route(logits, 6, **options)
    assert all(len(set(row) & set(range(96))) == 6 for row in ids.tolist())
    assert np.isnan(scores[0]).all()
    assert_close(scores[5], reference.route(logits[5], 6, **options)[1], F32)
    for actual, expected in zip((ids, scores), backend.route(clean, 6, **options), strict=True):
        assert_bitwise_equal(actual[6], expected[6])


@on_backends(SMALL_OP_BACKENDS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_order_of_extreme_logits(backend, dtype):
    limits = ml_dtypes.finfo(dtype)
    logits = np.array([np.nan, -np.inf, -1, limits.max, np.inf, 0, limits.min / 2, np.nan], dtype)
    assert backend.route(logits, 8)[0].tolist() == [4, 3, 5, 2, 6, 0, 1, 7]


@on_backends(SMALL_OP_BACKENDS)
def test_a_dropped_group_is_never_selected_over_negative_keys(backend, rng):
    options = {"scoring": "sigmoid", "bias": BIAS - 3, "groups": 8, "top_groups": 1}
    ids, _ = check_route(backend, make_normal(rng, 4, 96, dtype=F32), 12, **options)
    assert (ids // 12 == ids[:, :1] // 12).all()


@on_backends(SMALL_OP_BACKENDS)
@pytest.mark.parametrize(
    ("shape", "k", "options", "message"),
    [
        ((), 1, {}, "logits must have shape"),
        ((2, MAX_EXPERTS + 1), 1, {}, "1 to 4096 experts"),
        ((2, 8), 0, {}, "k must be from 1 to 8"),
        ((2, 8), 9, {}, "k must be from 1 to 8"),
        ((2, 8), 2.0, {}, "k must be an integer"),
        ((2, 8), 2, {"scoring": "tanh"}, "scoring must be softmax, sigmoid or sqrtsoftplus"),
        ((2, 8), 2, {"bias": BIAS}, r"bias has shape \(96,\)"),
        ((2, 8), 2, {"groups": 2}, "must be given together"),
        ((2, 8), 2, {"group_score": "max"}, "without groups"),
        ((2, 8), 2, {"groups": 3, "top_groups": 1}, "do not divide"),
        ((2, 8), 2, {"groups": 2, "top_groups": 3}, "top_groups must be from 1 to 2"),
        ((2, 8), 3, {"groups": 4, "top_groups": 1}, "the experts in the kept groups"),
        ((2, 8), 2, {"groups": 8, "top_groups": 4}, "each group has one expert"),
        ((2, 8), 2, {"scale": np.nan}, "scale must be from"),
        ((2, 8), 2, {"normalize": "yes"}, "normalize must be bool"),
    ],
)
def test_invalid_arguments_raise(backend, shape, k, options, message):
    with pytest.raises((ValueError, TypeError), match=rf"\[route\] .*{message}"):
        backend.route(np.zeros(shape, BF16), k, **options)


@on_backends(ALL_MLX)
@each_router
def test_the_gradient_of_the_scores(backend, rng, options):
    logits, direction = make_normal(rng, 2, 3, 96, dtype=F32)
    logits[0, :8] = -200
    values = make_normal(rng, 96, dtype=F32)

    def compute_loss(logits):
        ids, scores = mlx_moe.route(
            logits, 6, **{n: backend.convert(v) for n, v in options.items()}
        )
        return (mx.array(values)[ids] * scores).sum()

    def compute_reference_loss(step):
        ids, scores = reference.route(logits + step * direction.astype(float), 6, **options)
        return (values[ids] * scores).sum()

    derivative = pytest.approx(
        (compute_reference_loss(1e-6) - compute_reference_loss(-1e-6)) / 2e-6, rel=1e-3
    )
    assert (np.array(mx.grad(compute_loss)(mx.array(logits))) * direction).sum() == derivative
    assert (
        mx.jvp(compute_loss, [mx.array(logits)], [mx.array(direction)])[1][0].item() == derivative
    )


def assert_same_routing(ids, scores, logits, **options):
    """Upstream routers do not sort their ids."""
    reference_result = reference.route(logits, 6, **options)
    dense = np.zeros((2, *logits.shape))
    for row, (indices, values) in zip(dense, (reference_result, (ids, scores)), strict=True):
        np.put_along_axis(row, np.array(indices), np.array(values), -1)
    assert_close(dense[1], dense[0], F32)


@pytest.mark.parametrize(
    ("router", "config", "options"),
    [
        (GptOssTopKRouter, transformers.GptOssConfig, {}),
        (
            DeepseekV3TopkRouter,
            transformers.DeepseekV3Config,
            {"scoring": "sigmoid", "bias": BIAS, "groups": 8, "top_groups": 4, "scale": 2.5},
        ),
        (DeepseekV4TopKRouter, transformers.DeepseekV4Config, ROUTERS["sqrtsoftplus"]),
    ],
    ids=["gpt-oss", "deepseek-v3", "deepseek-v4"],
)
@torch.no_grad()
def test_the_reference_matches_transformers(rng, router, config, options):
    module = router(config(hidden_size=128, num_local_experts=96, num_experts_per_tok=6))
    module.weight.copy_(torch.eye(96, 128))
    if "bias" in options:
        module.e_score_correction_bias.copy_(torch.from_numpy(BIAS))
    x = make_normal(rng, 20, 128, dtype=F32)
    _, scores, ids = module(torch.from_numpy(x))
    assert_same_routing(ids.numpy(), scores.numpy(), x[:, :96], **options)


def test_the_reference_matches_deepseek_v2_in_mlx_lm(rng):
    gate = deepseek_v2.MoEGate(
        deepseek_v2.ModelArgs(
            hidden_size=96,
            n_routed_experts=96,
            num_experts_per_tok=6,
            topk_method="group_limited_greedy",
            n_group=8,
            topk_group=3,
            routed_scaling_factor=16,
        )
    )
    gate.weight, logits = mx.eye(96), make_normal(rng, 1, 20, 96, dtype=F32)
    options = ROUTERS["softmax, best of group"]
    assert_same_routing(*gate(mx.array(logits)), logits, normalize=False, **options)
