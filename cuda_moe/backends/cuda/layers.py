"""Launches the kernels of `rms_norm`, `linear` and `moe_block`."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from cuda_moe.backends.cuda import common, moe, routing
from cuda_moe.backends.cuda.codegen import (
    WARP_SIZE,
    Dtype,
    Kernel,
    balance_workers,
    ceil_div,
    create_kernel,
    name_members,
)
from cuda_moe.backends.cuda.common import MMA_ROWS, create_routing, get_dtype, split_tokens
from cuda_moe.backends.cuda.gemm import launch_gemms
from cuda_moe.backends.cuda.gemv import SharedExpert
from cuda_moe.backends.cuda.heuristics import (
    has_constant_weights,
    should_route_in_gemv,
    should_use_gemm,
)
from cuda_moe.backends.cuda.runtime import Launcher
from cuda_moe.descriptors import ExpertsDescriptor, WeightDescriptor, WeightLayout

_MAX_RESIDENT_TILES = 8
"""Up to this many GEMV tiles per SM, latency matters more than bandwidth."""
_MAX_FUSED_NORM_BYTES = 32 << 10
"""The GEMV keeps the normalized row in static shared memory."""


def rms_norm(launcher: Launcher, outputs: Any, x: Tensor, weight: Any, eps: float) -> None:
    kernel = _configure_rms_norm(x.shape[-1], x.dtype, get_dtype(weight))
    launcher.launch(kernel, x.shape[:-1].numel(), x=x, weight=weight, eps=eps, out=outputs[0])


def linear(
    launcher: Launcher,
    outputs: Any,
    x: Tensor,
    projection: WeightDescriptor,
    norm_weight: Tensor | None = None,
    eps: float = 0.0,
    residual: Tensor | None = None,
    scale: float = 1.0,
    normalized: Tensor | None = None,
) -> None:
    """With `norm_weight`, `normalized` receives the norm's output."""
    token_count, row_bytes = x.shape[:-1].numel(), x.shape[-1] * x.element_size()
    uses_gemm = should_use_gemm(token_count, token_count, 1, projection.mlp)
    can_fuse_norm = not uses_gemm and row_bytes <= _MAX_FUSED_NORM_BYTES and row_bytes % 16 == 0
    if norm_weight is not None and not can_fuse_norm:
        normalized = launcher.allocate(x.shape, x.dtype) if normalized is None else normalized
        rms_norm(launcher, [normalized], x, norm_weight, eps)
        x, norm_weight, normalized = normalized, None, None
    [out], layout = outputs, projection.layout
    if uses_gemm:
        return _run_gemm(launcher, out, x, projection, residual, scale)
    tile_count = token_count * ceil_div(layout.rows, MMA_ROWS)
    tiles_per_sm = min(ceil_div(tile_count, launcher.device.sm_count), _MAX_RESIDENT_TILES + 1)
    dtypes = map(get_dtype, (x, norm_weight, normalized, residual, out))
    kernel, block_rows = _configure_gemv(layout, tiles_per_sm, has_constant_weights.get(), *dtypes)
    launcher.launch(
        kernel,
        token_count * ceil_div(layout.rows, block_rows),
        x=x,
        token_count=token_count,
        norm_weight=norm_weight,
        eps=eps,
        normalized=normalized,
        matrix=common.get_weight_arguments(projection),
        residual=residual,
        scale=scale,
        out=out,
    )


def _run_gemm(
    launcher: Launcher, out: Tensor, x: Tensor, weights: Any, residual: Any, scale: float
) -> None:
    width, has_epilogue = out.shape[-1], residual is not None or scale != 1
    max_tokens = moe.MAX_SCRATCH_BYTES // (moe.get_row_bytes(x) + has_epilogue * 4 * width)
    chunks = split_tokens((x, residual, out), x.shape[:-1], max_tokens)
    for _, (x, residual, out) in chunks:
        if not has_epilogue:
            launch_gemms(launcher, out, x, [weights], x.dtype)
            continue
        result = moe.allocate_pair_outputs(launcher, out.dtype, out.numel() // width, width)
        launch_gemms(launcher, result, x, [weights], x.dtype)
        epilogue: dict[str, Any] = {"residual": residual, "scale": scale}
        moe.launch_combine(launcher, out, result, 1, create_routing(), None, **epilogue)


def moe_block(
    launcher: Launcher,
    outputs: Any,
    x: Tensor,
    router: WeightDescriptor,
    experts: ExpertsDescriptor,
    shared: ExpertsDescriptor | None,
    shared_gate: Tensor | None,
    norm_weight: Tensor | None,
    eps: float,
    residual: Tensor | None,
    **options: Any,
) -> None:
    expert_count, top_k = router.layout.rows, options["k"]
    max_tokens = moe.MAX_SCRATCH_BYTES // (moe.get_row_bytes(x) + 4 * expert_count)
    chunks = split_tokens((x, residual, *outputs), x.shape[:-1], max_tokens)
    for _, (x, residual, out) in chunks:
        token_count = x.shape[:-1].numel()
        logits = launcher.allocate((token_count, expert_count), torch.float32)
        normalized = None if norm_weight is None else launcher.allocate(x.shape, x.dtype)
        linear(launcher, [logits], x, router, norm_weight, eps, normalized=normalized)
        x = x if normalized is None else normalized
        if should_route_in_gemv(token_count, top_k, expert_count, experts.mlp):
            top_k_router = routing.create_router(logits, **options)
            shared_expert = SharedExpert(shared, shared_gate) if shared else None
            layer = top_k, experts, shared_expert, residual
            moe.run_gemvs(launcher, out, x, top_k_router, None, *layer, token_count)
            continue
        ids = launcher.allocate((*x.shape[:-1], top_k), torch.int32)
        scores = launcher.allocate(ids.shape, torch.float32)
        routing.route(launcher, [ids, scores], logits=logits, **options)
        inputs = x, experts, ids, scores, None, shared, shared_gate
        moe.fused_moe(launcher, [out], *inputs, residual=residual)


@cache
def _configure_rms_norm(width: int, *dtypes: Dtype) -> Kernel:
    warps = balance_workers(ceil_div(width, WARP_SIZE * common.ELEMENTS_PER_THREAD), 8)
    config = name_members("kWidth X Weight", width, *dtypes)
    return create_kernel("rms_norm", "layers/rms_norm", WARP_SIZE * warps, **config)


@cache
def _configure_gemv(
    layout: WeightLayout, tiles_per_sm: int, is_constant: bool, x: torch.dtype, *dtypes: Dtype
) -> tuple[Kernel, int]:
    """Returns the kernel, and the rows per block.

    A small matrix gets one block per SM if possible. The GPU does not spread blocks evenly while
    another kernel is running, and the busiest SM determines the latency.
    """
    slice_count, is_resident = common.count_k_slices(layout), tiles_per_sm <= _MAX_RESIDENT_TILES
    slice_registers = common.get_slice_group_size(layout) * layout.format.bits // 8
    split_k = balance_workers(slice_count, 8 if tiles_per_sm <= 2 else 4)
    max_depth = 1 if x is torch.float32 else min(4, (128 if is_resident else 64) // slice_registers)
    depth = min(ceil_div(slice_count, split_k), max_depth)
    tiles = min(tiles_per_sm, 12 // split_k) if is_resident and depth * slice_registers <= 64 else 1
    tile_rows = MMA_ROWS // 2 if layout.rows <= 512 else MMA_ROWS
    kernel = create_kernel(
        "linear_gemv",
        "layers/linear_gemv",
        WARP_SIZE * split_k * tiles,
        Layout=common.create_weight_config(layout),
        kTiles=tiles,
        kTileRows=tile_rows,
        kPrefetchDepth=depth,
        kHasConstantWeights=is_constant,
        **name_members("X NormWeight Normalized Residual Out", x, *dtypes),
    )
    return kernel, tiles * tile_rows
