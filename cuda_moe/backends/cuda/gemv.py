"""Configures and launches the GEMV kernels, which process unsorted (token, expert) pairs.

Kernels are configured for the token count of the whole call, not of a chunk, so chunked output is
bitwise identical to unchunked output.
"""

from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from cuda_moe.backends.cuda import common
from cuda_moe.backends.cuda.codegen import (
    WARP_SIZE,
    Config,
    Dtype,
    Kernel,
    balance_workers,
    ceil_div,
    create_kernel,
)
from cuda_moe.backends.cuda.common import MMA_ROWS, Routing, count_k_slices
from cuda_moe.backends.cuda.runtime import Launcher
from cuda_moe.descriptors import ExpertsDescriptor, MlpLayout, WeightDescriptor, WeightLayout

_BLOCK_SCALED_HALF = torch.int32
"""The host's placeholder for the kernels' `BlockScaledHalf`, which has the same size."""


class SharedExpert(NamedTuple):
    weights: ExpertsDescriptor
    gate: Tensor | None
    hidden: Tensor | None = None


def get_hidden_dtype(dtype: torch.dtype, down_layouts: Iterable[WeightLayout]) -> torch.dtype:
    """Returns the dtype of the intermediate between the two kernels."""
    uses_fp16 = dtype is torch.float16 and all(down.format.is_quantized for down in down_layouts)
    return _BLOCK_SCALED_HALF if uses_fp16 else common.get_intermediate_dtype(dtype)


def launch_gate_up(
    launcher: Launcher,
    out: Tensor,
    x: Tensor,
    routing: Routing,
    top_k: int,
    total_tokens: int,
    weights: ExpertsDescriptor,
    shared: SharedExpert | None,
) -> None:
    token_count = x.numel() // weights.mlp.up.columns
    tile_count = top_k * ceil_div(weights.mlp.up.rows, MMA_ROWS)
    if shared_weights := shared.weights if shared else None:
        tile_count += ceil_div(shared_weights.mlp.up.rows, MMA_ROWS)
    mlps = weights.mlp, shared_weights and shared_weights.mlp
    shares_sms = total_tokens * tile_count > launcher.device.sm_count
    launcher.launch(
        _configure_gate_up(*mlps, routing.type, top_k, shares_sms, x.dtype, out.dtype),
        token_count * tile_count,
        x=x,
        pair_count=token_count * top_k,
        routing=routing.arguments,
        routed=common.get_mlp_arguments(weights) | {"out": out},
        shared=common.get_mlp_arguments(shared_weights) | {"out": shared and shared.hidden},
    )


def launch_down(
    launcher: Launcher,
    out: Tensor,
    x: Tensor,
    hidden: Tensor,
    routing: Routing,
    scores: Tensor | None,
    top_k: int,
    total_rows: int,
    down: WeightDescriptor,
    shared: SharedExpert | None = None,
    residual: Tensor | None = None,
) -> None:
    shared_down = shared.weights.down if shared else None
    tile_count = ceil_div(down.layout.rows, MMA_ROWS)
    layouts = down.layout, shared_down and shared_down.layout
    blocks_per_sm = min(4, ceil_div(total_rows * tile_count, launcher.device.sm_count))
    dtypes = map(common.get_dtype, (x, hidden, scores, shared and shared.gate, residual, out))
    launcher.launch(
        _configure_down(*layouts, routing.type, top_k, blocks_per_sm, *dtypes),
        out.numel() // down.layout.rows * tile_count,
        routing=routing.arguments,
        scores=scores,
        down=common.get_weight_arguments(down),
        hidden=hidden,
        shared_down=common.get_weight_arguments(shared_down),
        shared_hidden=shared and shared.hidden,
        x=x,
        shared_gate=shared and shared.gate,
        residual=residual,
        out=out,
    )


def _get_hidden_type(dtype: torch.dtype) -> torch.dtype | str:
    return "BlockScaledHalf" if dtype is _BLOCK_SCALED_HALF else dtype


def _needs_few_registers(layout: WeightLayout) -> bool:
    return layout.format.bits == 4 and not layout.format.has_offsets


@cache
def _configure_gate_up(
    mlp: MlpLayout,
    shared: MlpLayout | None,
    routing: Config | str,
    top_k: int,
    shares_sms: bool,
    x: torch.dtype,
    out: torch.dtype,
) -> Kernel:
    """A block that has an SM to itself gets more warps, to keep more loads in flight."""
    matrix_count, slice_count = (
        2 if mlp.gate or (shared and shared.gate) else 1,
        count_k_slices(mlp.up),
    )
    split_k = balance_workers(slice_count, 4 if shares_sms else 16 // matrix_count)
    threads = WARP_SIZE * split_k * matrix_count
    layouts = *mlp.layouts, *(shared.layouts if shared else ())
    # A loop over K slices needs more registers than one slice does. The loop for 5-bit and 6-bit
    # codes is not unrolled, and fits, as do two slices of short 4-bit groups.
    is_light = all(_needs_few_registers(m) or m.format.bits in (5, 6) for m in layouts)
    has_short_groups = all(m.format.bits == 4 and m.format.group_size == 32 for m in layouts)
    is_light |= has_short_groups and slice_count <= 2 * split_k
    threads_per_sm = 768 if slice_count == split_k or is_light else 512
    has_one_term = x is torch.bfloat16 or (
        x is torch.float16 and all(layout.format.is_quantized for layout in layouts)
    )
    return create_kernel(
        "gate_up_gemv",
        "moe/gate_up_gemv",
        threads,
        threads_per_sm // threads if has_one_term else 1,
        Experts=common.create_mlp_config(mlp),
        Shared=common.create_mlp_config(shared or mlp),
        kHasShared=shared is not None,
        Routing=routing,
        kTopK=top_k,
        X=x,
        Out=_get_hidden_type(out),
    )


@cache
def _configure_down(
    down: WeightLayout,
    shared: WeightLayout | None,
    routing: Config | str,
    top_k: int,
    blocks_per_sm: int,
    x: torch.dtype,
    hidden: torch.dtype,
    scores: Dtype,
    shared_gate: Dtype,
    residual: Dtype,
    out: torch.dtype,
) -> Kernel:
    """One block per SM prefetches all that it can. Several prefetch less, for higher occupancy."""
    slice_count = top_k * count_k_slices(down)
    slice_registers = common.get_slice_group_size(down) * down.format.bits // 8
    # With an odd number of groups, scales cannot load in pairs, and take a register each.
    has_odd_groups = down.columns // down.format.group_size % 2 == 1
    if hidden is torch.float32 or slice_registers > 32:
        depth, max_warps, occupancy = 1, 12, 1
    elif blocks_per_sm <= 1:
        depth = min(ceil_div(slice_count, 16), 64 // max(slice_registers, 16))
        max_warps, occupancy = 16, 1
    elif slice_registers <= 16 and blocks_per_sm > 3 and not shared and down.format.bits <= 4:
        depth, max_warps, occupancy = 1, 8, 4
    elif slice_registers <= 16:
        is_light = _needs_few_registers(down) and _needs_few_registers(shared or down)
        depth, max_warps, occupancy = 1, 16 if is_light else 12, 2
    elif slice_count <= 24:
        depth, max_warps, occupancy = 1, 8 if has_odd_groups else 12, 2
    else:
        depth, max_warps, occupancy = 2, 8, 2
    warps = balance_workers(ceil_div(slice_count, depth), max_warps)
    if blocks_per_sm <= 1 and 8 < warps < 12:
        warps = 12  # Otherwise two blocks would share the first free SM, and leave one idle.
    return create_kernel(
        "down_gemv",
        "moe/down_gemv",
        WARP_SIZE * warps,
        occupancy,
        Down=common.create_weight_config(down),
        SharedDown=common.create_weight_config(shared or down),
        kHasShared=shared is not None,
        Routing=routing,
        kTopK=top_k,
        kPrefetchDepth=depth,
        kSplitTerms=common.SPLIT_TERMS[x],
        X=x,
        Hidden=_get_hidden_type(hidden),
        Score=scores,
        SharedGate=shared_gate,
        Residual=residual,
        Out=out,
    )
