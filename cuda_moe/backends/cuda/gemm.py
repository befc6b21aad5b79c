"""Configures and launches the grouped GEMMs, and the kernels that sort and pack their input."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from cuda_moe.backends.cuda import common, heuristics
from cuda_moe.backends.cuda.codegen import (
    WARP_SIZE,
    Config,
    Kernel,
    balance_workers,
    ceil_div,
    create_kernel,
)
from cuda_moe.backends.cuda.common import BLOCK_K, MMA_COLUMNS, Routing
from cuda_moe.backends.cuda.gemm_problem import (
    GemmProblem,
    InputFormat,
    PersistentShape,
    SmallMShape,
    count_k_blocks,
    create_problems,
)
from cuda_moe.backends.cuda.runtime import Launcher
from cuda_moe.descriptors import ExpertsDescriptor, MlpLayout, WeightDescriptor

_PRODUCER_WARPS = 4
_PERSISTENT_STAGES = 4


def launch_gemms(
    launcher: Launcher,
    out: Tensor,
    x: Tensor,
    layers: Sequence[ExpertsDescriptor | WeightDescriptor],
    precision: torch.dtype,
    routing: Routing | None = None,
    pairs_per_row: int = 1,
) -> None:
    """Applies each layer's `mlp` in order to each pair. Without `routing`, all use expert 0."""
    device, mlps = launcher.device, tuple(layer.mlp for layer in layers)
    pair_count = x.numel() // mlps[0].up.columns * pairs_per_row
    problems = create_problems(mlps, pairs_per_row, precision, x.dtype, out.dtype)
    expert_count = routing.id_count if routing else 1
    shapes = heuristics.select_gemm_shapes(
        pair_count,
        expert_count,
        problems,
        device.architecture,
        device.sm_count,
        device.shared_bytes,
    )
    schedule = _sort_pairs(launcher, routing, pair_count, shapes[0].tile_m)
    is_packed, row_scales = False, None
    for layer, problem, shape in zip(layers, problems, shapes, strict=True):
        if not is_packed:
            x, row_scales = _pack_input(
                launcher, x, problem, routing is not None and layer is layers[0]
            )
        if isinstance(problem.out, MlpLayout):
            result = _allocate_packed(launcher, pair_count, problem.out, problem.input)
        elif layer is not layers[-1]:
            result = launcher.allocate(pair_count * layer.mlp.up.rows, problem.out)
        else:
            result = out
        if isinstance(shape, SmallMShape):
            interleaves_tiles = heuristics.should_interleave_tiles(problem.mlp)
            kernel = _configure_small_m(problem, shape, interleaves_tiles, device.shared_bytes)
            block_count = schedule["max_tiles"] * ceil_div(
                problem.warp_tile_count, shape.warp_tiles
            )
        else:
            kernel, block_count = _configure_persistent(problem, shape), device.sm_count
        launcher.defer(
            kernel,
            block_count,
            x={"data": x},
            row_scales=row_scales,
            schedule=schedule,
            mlp=common.get_mlp_arguments(layer),
            out={"data": result},
        )
        x, is_packed = result, isinstance(problem.out, MlpLayout)
    launcher.flush()


def _sort_pairs(
    launcher: Launcher, routing: Routing | None, pair_count: int, tile_m: int
) -> dict[str, Any]:
    """Groups the pairs by expert into M tiles. Returns the fields of `TileSchedule`."""
    schedule: dict[str, Any] = dict(pair_count=pair_count, max_tiles=ceil_div(pair_count, tile_m))
    if routing is None:
        return schedule | dict(sorted_pairs=None, tiles=None)
    id_count = routing.id_count
    block_count = 16 if pair_count > max(1024, 4 * id_count) else 1
    schedule["max_tiles"] = min(pair_count, (pair_count + id_count * (tile_m - 1)) // tile_m)
    # A counter per block and id follows the sorted pairs.
    schedule["sorted_pairs"] = launcher.allocate(pair_count + block_count * id_count, torch.int32)
    schedule["tiles"] = launcher.allocate(4 * (schedule["max_tiles"] + 1), torch.int32)
    threads = 256 if max(pair_count // 4, id_count) <= 256 else 1024
    kernel = _configure_sort(routing.type, tile_m, threads, routing.follows_fetch)
    launcher.defer(kernel, block_count, routing=routing.arguments, **schedule)
    return schedule


@cache
def _configure_sort(
    routing: Config | str, tile_m: int, threads: int, follows_fetch: bool
) -> Kernel:
    config: dict[str, Any] = dict(Routing=routing, kTileM=tile_m)
    return create_kernel(
        "sort_pairs", "moe/sort_pairs", threads, **config, kFollowsFetch=follows_fetch
    )


def _allocate_packed(
    launcher: Launcher, row_count: int, mlp: MlpLayout, format: InputFormat
) -> Tensor:
    row_size = format.split_terms * count_k_blocks(mlp) * BLOCK_K
    return launcher.allocate(row_count * row_size, torch.int16)


def _pack_input(
    launcher: Launcher, x: Tensor, problem: GemmProblem, follows_sort: bool
) -> tuple[Tensor, Tensor | None]:
    """Returns `x` in the order and format that the GEMM reads, and its row scales."""
    mlp, format = problem.mlp, problem.input
    row_count = x.numel() // mlp.up.columns
    row_scales = launcher.allocate(row_count, torch.float32) if format.has_row_scales else None
    packed = _allocate_packed(launcher, row_count, mlp, format)
    kernel = _configure_pack(mlp, format, x.dtype, follows_sort)
    launcher.defer(kernel, row_count, x=x, out={"data": packed}, row_scales=row_scales)
    return packed, row_scales


@cache
def _configure_pack(
    mlp: MlpLayout, format: InputFormat, x: torch.dtype, follows_sort: bool
) -> Kernel:
    chunk_count = count_k_blocks(mlp) * BLOCK_K // common.CHUNK_SIZE
    threads = WARP_SIZE * balance_workers(ceil_div(chunk_count, WARP_SIZE), 4)
    config: dict[str, Any] = format.config | dict(Experts=common.create_mlp_config(mlp), X=x)
    return create_kernel(
        "pack_input", "moe/pack_input", threads, kFollowsSort=follows_sort, **config
    )


@cache
def _configure_small_m(
    problem: GemmProblem, shape: SmallMShape, interleaves_tiles: bool, sm_bytes: int
) -> Kernel:
    shared_bytes, fragments = shape.get_shared_bytes(problem), shape.tile_m // MMA_COLUMNS
    # `wgmma` takes as long for one fragment as for two.
    mma_sync_fragments = 1 if shape.uses_wgmma else fragments
    return create_kernel(
        "grouped_gemm_small_m",
        "moe/grouped_gemm_small_m",
        WARP_SIZE * shape.warp_tiles * shape.split_k,
        min(4, sm_bytes // shared_bytes),
        shared_bytes,
        "".join(_define_wgmma(n + 1, problem.input) for n in range(mma_sync_fragments, fragments)),
        kTileM=shape.tile_m,
        kSplitK=shape.split_k,
        kStages=shape.stages,
        kScaleStageBlocks=shape.scale_stage_blocks,
        kMaxMmaSyncFragments=mma_sync_fragments,
        kFragmentStep=1,
        kSharedBytes=shared_bytes,
        kInterleavesTiles=interleaves_tiles,
        **problem.config,
    )


@cache
def _configure_persistent(problem: GemmProblem, shape: PersistentShape) -> Kernel:
    input_bytes = _PERSISTENT_STAGES * problem.get_input_bytes(shape.tile_m)
    other_bytes = _PERSISTENT_STAGES * (problem.get_index_bytes(shape.tile_m) + 80)
    shared_bytes = input_bytes + 1024 * ceil_div(other_bytes, 1024)
    fragments = shape.tile_m // MMA_COLUMNS
    wgmma_widths = range(2, fragments + 1, 2) if shape.uses_wgmma else ()
    return create_kernel(
        "grouped_gemm_persistent",
        "moe/grouped_gemm_persistent",
        WARP_SIZE * (shape.warp_tiles + _PRODUCER_WARPS),
        shared_bytes=shared_bytes,
        definitions="".join(_define_wgmma(width, problem.input) for width in wgmma_widths),
        kMaxMmaSyncFragments=0 if shape.uses_wgmma else fragments,
        kFragmentStep=2,
        kTileM=shape.tile_m,
        kStages=_PERSISTENT_STAGES,
        kSharedBytes=shared_bytes,
        **problem.config,
    )


def _define_wgmma(fragments: int, format: InputFormat) -> str:
    """Inline PTX lists each accumulator register, so every width needs its own definition."""
    shape = f"m64n{MMA_COLUMNS * fragments}k16"
    types = "f16.f16" if format.uses_fp16 else "bf16.bf16"
    outputs = [f'"+f"(d[{i // 4}][{i // 2 % 2}][{i % 2}])' for i in range(4 * fragments)]
    *d, a0, a1, a2, a3, b = (f"%{i}" for i in range(len(outputs) + 5))
    return (
        f"template <> inline void wgmma<{fragments}>("
        "Accumulator* d, uint32 a0, uint32 a1, uint32 a2, uint32 a3, uint64 b) {\n"
        f'  asm volatile("wgmma.mma_async.sync.aligned.{shape}.f32.{types} '
        f'{{{", ".join(d)}}}, {{{a0}, {a1}, {a2}, {a3}}}, {b}, 1, 1, 1, 0;"\n'
        f'    : {", ".join(outputs)} : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "l"(b));\n}}\n'
    )
