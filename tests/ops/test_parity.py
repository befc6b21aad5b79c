"""`mlx_moe` against `cuda_moe` directly, in one process."""

import numpy as np
import pytest
from support.backends import ALL_TORCH, CUDA_PATHS, METAL, MLX_KERNELS, TORCH_CPU, on_backends
from support.cases import (
    BF16,
    DTYPES,
    F32,
    assert_close,
    assert_layer_close,
    make_experts,
    make_inputs,
    make_normal,
    sum_magnitudes,
)
from support.real_layer import load_real_layer
from support.small_ops import OPS, make_arguments, run_op

from moe_core import reference


@pytest.fixture(params=[*MLX_KERNELS[:1], *METAL])
def mlx(request):
    with request.param.activate():
        yield request.param


@on_backends(TORCH_CPU, CUDA_PATHS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "formats", [("affine4-g64",) * 3, ("mxfp4", "nvfp4", "affine5-g32")], ids="+".join
)
def test_every_op_agrees(backend, mlx, rng, formats, dtype):
    experts = make_experts(rng, count=20, format=formats, bias=True)
    shared = make_experts(rng, count=1, format=formats)
    x, ids, scores = make_inputs(rng, experts, dtype=dtype)
    ids[0, 0] = -1
    gate, up = make_normal(rng, 2, 9, 2, 128, dtype=dtype)
    gate_weight = (make_normal(rng, 256) / 16).astype(dtype)
    for op, args, options in [
        ("fused_moe", (x, ids, scores, experts), {"shared": shared, "shared_gate": gate_weight}),
        ("fused_moe_slots", (x, ids, scores, experts, rng.permutation(20)), {}),
        ("fused_moe_staged", (x, scores, experts), {}),
        ("expert_outputs", (x, ids, experts), {}),
        ("reduce_pairs", (up, scores), {"bias": make_normal(rng, 20, 128), "ids": ids}),
        ("down_accumulate", (gate, up, ids, scores, experts.down), {}),
        ("add_shared", (x.astype(F32), x), {"x": x, "gate_weight": gate_weight}),
        ("linear", (x, shared.up), {}),
    ]:
        torch_result, mlx_result = (
            getattr(runner, op)(*args, **options) for runner in (backend, mlx)
        )
        assert torch_result.dtype == mlx_result.dtype
        assert_close(torch_result, mlx_result.astype(np.float64), dtype)


@on_backends(ALL_TORCH)
@pytest.mark.parametrize("op", OPS)
def test_every_small_op_agrees(backend, mlx, rng, op):
    arguments = make_arguments(op, rng)
    results = (run_op(runner, op, arguments) for runner in (backend, mlx))
    for torch_result, mlx_result in zip(*results, strict=True):
        assert torch_result.dtype == mlx_result.dtype
        # The split of `expand_enter` reads rounded streams.
        rounding = BF16 if torch_result.dtype == BF16 or op == "hyper.expand_enter" else F32
        assert_close(torch_result, mlx_result.astype(np.float64), rounding)


@on_backends(TORCH_CPU, CUDA_PATHS)
@pytest.mark.model
@pytest.mark.parametrize("tokens", [slice(-1, None), slice(None)], ids=["decode", "prompt"])
def test_a_real_layer_agrees(backend, mlx, tokens):
    *inputs, mlx_experts = load_real_layer()
    x, ids, scores = (mlx.numpy(array[tokens]) for array in inputs)
    experts = reference.Experts.from_weights(mlx_experts, mlx.numpy)
    torch_result, mlx_result = (
        backend.fused_moe(x, ids, scores, experts),
        mlx.fused_moe(x, ids, scores, mlx_experts),
    )
    scale = sum_magnitudes(reference.expert_outputs(x, ids, experts), scores)
    assert_close(torch_result, mlx_result.astype(np.float64), x.dtype, scale)
    for result in (torch_result, mlx_result):
        assert_layer_close(result, x, ids, scores, experts)
