"""Selects kernels and tile shapes from the shapes and the device, never from the values of ids."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import torch

from cuda_moe.backends.cuda.codegen import ceil_div
from cuda_moe.backends.cuda.common import CHUNK_SIZE
from cuda_moe.backends.cuda.gemm_problem import (
    GemmProblem,
    PersistentShape,
    SmallMShape,
    count_k_blocks,
)
from cuda_moe.descriptors import MlpLayout
from moe_core.arrays import get_dtype_name
from moe_core.validation.base import check_choice

Problems = tuple[GemmProblem, ...]

KERNELS = "gemv", "small_m", "persistent"
_SMALL_M_TILES = {8: 4, 16: 9, 32: 23, 48: 36}
"""For each tile size, the maximum mean of pairs per expert at which few need a second tile."""
_MAX_SMALL_M_SHARED_BYTES = 96 << 10
"""A deeper pipeline gains nothing."""
_MIN_CUBLAS_TOKENS = 256
_TALL_BLOCK_COST = 1.25
"""The time of a K block with 12 warp tiles, relative to one with 8."""
_L2_WEIGHT_BYTES = 16 << 20
"""An expert's weights up to this size stay in L2 between its M tiles."""


@dataclass(frozen=True, eq=False)
class Overrides:
    """See `force_kernel`. The launch cache's key includes the current object."""

    kernel: str | None = None
    tile_m: int | None = None
    sm_count: int | None = None
    shared_bytes: int | None = None
    interleave_tiles: bool = False
    use_wgmma: bool = True
    use_pdl: bool = True
    hyper_scratch_bytes: int = 256 << 20


overrides = Overrides()
has_constant_weights = ContextVar("has_constant_weights", default=False)


@contextmanager
def assume_constant_weights() -> Iterator[None]:
    """Promises that the two kernels before each call in this thread do not write its weights.

    `linear` and `moe_block` then load their first weights while the previous kernel is still
    running. For `cached_attention`, the promise also covers `frequencies` and the rows already in
    the caches, and consecutive calls of it count as one kernel. Use it around the warm-up and the
    capture of a CUDA graph.

    Returns:
        A context manager.

    Example:
        >>> x, projection = torch.randn(1, 64), quantize(torch.randn(32, 64))
        >>> with assume_constant_weights():
        ...     y = linear(rms_norm(x), projection)
    """
    token = has_constant_weights.set(True)
    try:
        yield
    finally:
        has_constant_weights.reset(token)


@contextmanager
def force_kernel(kernel: str | None = None, **options: Any) -> Iterator[None]:
    """Overrides kernel selection in all threads, for tests and benchmarks.

    Args:
        kernel: One of `KERNELS`, or None to select it as usual.
        **options: `tile_m` (8, 16, 32 or 48) limits small-M tiles to that size. `sm_count` and
            `shared_bytes` select GEMM tiles for a GPU with those limits. `interleave_tiles=True`
            treats every expert as too large for L2. `use_wgmma=False` and `use_pdl=False` disable
            those features of Hopper.
            `hyper_scratch_bytes` bounds the scratch of one chunk in the `hyper` ops.

    Raises:
        ValueError: `kernel` or `tile_m` is not one of the choices.
        TypeError: An option is unknown.

    Example:
        >>> with force_kernel("persistent", use_wgmma=False):
        ...     pass
    """
    global overrides
    if kernel is not None:
        check_choice("force_kernel", "kernel", kernel, KERNELS)
    if (tile_m := options.get("tile_m")) not in (None, *_SMALL_M_TILES):
        raise ValueError(f"[force_kernel] tile_m must be in {[*_SMALL_M_TILES]} but is {tile_m}.")
    previous, overrides = (
        overrides,
        replace(overrides, kernel=kernel or overrides.kernel, **options),
    )
    try:
        yield
    finally:
        overrides = previous


def should_use_gemm(token_count: int, pair_count: int, expert_count: int, mlp: MlpLayout) -> bool:
    """The GEMV kernels have less latency, but lower bandwidth, and read an expert once per pair."""
    if overrides.kernel:
        return overrides.kernel != "gemv"
    weight_count = pair_count * mlp.up.rows * mlp.up.columns
    # For small experts, sorting and packing take longer than reading the weights repeatedly.
    is_small = pair_count <= 128 and weight_count * max(4, mlp.up.format.bits) < 2**27
    if token_count == 1 or pair_count <= 2 or is_small:
        return False
    return 3 * pair_count > expert_count or weight_count > 2**26


def should_use_cublas(token_count: int, dtype: torch.dtype, mlp: MlpLayout) -> bool:
    """Whether a dense layer is faster in cuBLAS, including the time to dequantize its weights."""
    format, weight_count = mlp.up.format, mlp.up.rows * mlp.up.columns
    if overrides.kernel or not should_use_gemm(token_count, token_count, 1, mlp):
        return False
    if not format.is_quantized:  # fp32 would depend on torch's TF32 setting.
        return dtype is not torch.float32 and format.code == get_dtype_name(dtype)
    # Weights can exceed the range of fp16, and a large head the limit on scratch memory.
    return dtype is torch.bfloat16 and token_count >= _MIN_CUBLAS_TOKENS and weight_count <= 2**27


def should_route_in_gemv(token_count: int, top_k: int, expert_count: int, mlp: MlpLayout) -> bool:
    """Every block then repeats the top-k. With many waves of blocks, one more kernel is faster."""
    weight_count = top_k * mlp.up.rows * mlp.up.columns
    is_small = token_count == 1 and weight_count <= 2**25 and top_k <= 32 and expert_count <= 512
    return is_small and not should_use_gemm(token_count, top_k, expert_count, mlp)


def should_interleave_tiles(mlp: MlpLayout) -> bool:
    """Whether to interleave the M tiles of one expert, for L2 reuse."""
    weight_bits = sum(m.rows * m.columns * m.format.bits for m in mlp.layouts)
    return overrides.interleave_tiles or weight_bits > 8 * _L2_WEIGHT_BYTES


class _Workload(NamedTuple):
    """The estimates assume uniform routing."""

    pair_count: int
    expert_count: int
    sm_count: int

    def count_blocks(self, problem: GemmProblem, tile_m: int, warp_tiles: int) -> int:
        tile_count = self.expert_count * ceil_div(self.pair_count, self.expert_count * tile_m)
        return min(self.pair_count, tile_count) * ceil_div(problem.warp_tile_count, warp_tiles)

    def count_serial_k_blocks(self, problems: Problems, shape: PersistentShape) -> int:
        """Returns the number of K blocks that the busiest SM processes."""
        return sum(
            ceil_div(self.count_blocks(problem, shape.tile_m, shape.warp_tiles), self.sm_count)
            * count_k_blocks(problem.mlp)
            for problem in problems
        )


def select_gemm_shapes(
    pair_count: int,
    expert_count: int,
    problems: Problems,
    architecture: int,
    sm_count: int,
    shared_bytes: int,
) -> list[SmallMShape] | list[PersistentShape]:
    """Returns a block shape per problem. They share one sort, and therefore `tile_m`."""
    # `wgmma` cannot accumulate outside the tensor core, which fp32 accuracy requires.
    uses_wgmma = architecture == 90 and overrides.use_wgmma and problems[0].input.split_terms < 3
    workload = _Workload(pair_count, expert_count, overrides.sm_count or sm_count)
    tile_m = _get_max_tile_m(problems, uses_wgmma)
    # Smaller tiles decode the weights more often, but provide more blocks for idle SMs.
    if 2 * workload.count_blocks(problems[0], tile_m, 8) <= workload.sm_count:
        tile_m = min(tile_m, 64)
    if _should_use_small_m(workload, workload.count_blocks(problems[0], tile_m, 8)):
        return _select_small_m_shapes(
            workload, problems, uses_wgmma, overrides.shared_bytes or shared_bytes
        )
    shape = PersistentShape(tile_m, 8, uses_wgmma)
    tall = _get_tall_shape(problems) if uses_wgmma else None
    # A fifth of each tile is reserved for uneven routing.
    if tall and pair_count <= 0.8 * tall.tile_m * expert_count:
        tall_cost, cost = (workload.count_serial_k_blocks(problems, s) for s in (tall, shape))
        shape = tall if _TALL_BLOCK_COST * tall_cost < cost else shape
    return [shape] * len(problems)


def _should_use_small_m(workload: _Workload, persistent_tiles: int) -> bool:
    """Whether the GEMM is memory-bound, or persistent tiles would leave many SMs idle."""
    if overrides.kernel:
        return overrides.kernel == "small_m"
    pair_count, expert_count, sm_count = workload
    # With so few tiles, one more M tile can add half to the time of the persistent kernel.
    has_few_tiles, max_tile_m = persistent_tiles < 2 * sm_count, max(_SMALL_M_TILES)
    max_pairs = max_tile_m if has_few_tiles else _SMALL_M_TILES[max_tile_m]
    return pair_count <= max_pairs * expert_count or 2 * persistent_tiles < sm_count


def _select_small_m_shapes(
    workload: _Workload, problems: Problems, uses_wgmma: bool, shared_bytes: int
) -> list[SmallMShape]:
    pair_count, expert_count, sm_count = workload
    sizes = [size for size in _SMALL_M_TILES if size * problems[0].input.split_terms <= 48]
    tile_m = next((n for n in sizes if pair_count <= _SMALL_M_TILES[n] * expert_count), sizes[-1])
    tile_m, min_blocks = min(overrides.tile_m or tile_m, sizes[-1]), 1.5 * sm_count
    if any(workload.count_blocks(problem, tile_m, 4) < min_blocks for problem in problems):
        tile_m = min(tile_m, 32)
    shapes = []
    for problem in problems:
        # Split-K warps read longer contiguous ranges and finish sooner, but each needs its own
        # input buffer, and several iterations to amortize its prologue.
        k_blocks = count_k_blocks(problem.mlp)
        max_split_k = 4 if k_blocks >= 12 else 2 if k_blocks >= 8 else 1
        split_k = min(max_split_k, 4 if tile_m == 16 and k_blocks > 64 else max(1, 32 // tile_m))
        if problem.mlp.up.format.bits < 4:  # Decode-bound, and each prologue adds to that.
            split_k = min(split_k, 2)
        while split_k < max_split_k:
            if workload.count_blocks(problem, tile_m, 4 // split_k) >= min_blocks:
                break
            split_k *= 2
        # Large tiles gain more from occupancy than from a deeper pipeline.
        is_saturated = tile_m > 32 and workload.count_blocks(problem, tile_m, 4) >= 8 * sm_count
        pipeline = tile_m, split_k, 2 if is_saturated else 3, uses_wgmma
        shapes.append(_fit_small_m(problem, *pipeline, shared_bytes))
    return shapes


@cache
def _fit_small_m(
    problem: GemmProblem,
    tile_m: int,
    split_k: int,
    max_stages: int,
    uses_wgmma: bool,
    shared_bytes: int,
) -> SmallMShape:
    """Returns the deepest pipeline that leaves an SM space for a second block, if any does.

    It has four warps if possible.
    """
    max_bytes = min(shared_bytes // 2, _MAX_SMALL_M_SHARED_BYTES)
    k_blocks, warp_tiles = 4 * ceil_div(count_k_blocks(problem.mlp), 4), 4 // split_k
    pipelines = (max_stages, k_blocks if k_blocks <= 32 else 16), (max_stages, 8), (2, 8), (2, 4)
    while warp_tiles:
        for stages, scale_blocks in pipelines:
            pipeline = split_k, stages, min(scale_blocks, k_blocks)
            shape = SmallMShape(tile_m, warp_tiles, *pipeline, uses_wgmma and warp_tiles == 4)
            if shape.get_shared_bytes(problem) <= max_bytes:
                return shape
        warp_tiles, split_k = (warp_tiles, split_k // 2) if split_k > 1 else (warp_tiles // 2, 1)
    return shape


@cache
def _get_max_tile_m(problems: Problems, uses_wgmma: bool) -> int:
    split_terms = problems[0].input.split_terms
    if not uses_wgmma:
        return 64 >> (split_terms - 1)
    # A lane holds an accumulator register per pair of the tile, and two K blocks of weights.
    # With too few free registers, the assembler serializes the `wgmma` instructions.
    bits = max(layout.format.bits for problem in problems for layout in problem.mlp.layouts)
    return 144 if bits <= 4 else 128 if bits <= 8 else max(32, 1024 // (bits * split_terms))


@cache
def _get_tall_shape(problems: Problems) -> PersistentShape | None:
    """A third consumer warpgroup hides more decode latency, if 160 registers per lane suffice."""
    format, *others = {layout.format for problem in problems for layout in problem.mlp.layouts}
    if problems[0].input.split_terms > 1 or others or format.bits > 4:
        return None
    has_one_scale_per_chunk = not format.has_offsets and format.group_size >= CHUNK_SIZE
    return PersistentShape(80 if has_one_scale_per_chunk else 64, 12, True)
