"""Configures the hyper-connection kernels."""

from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch

from cuda_moe.backends.cuda import common
from cuda_moe.backends.cuda.codegen import (
    WARP_SIZE,
    Dtype,
    Kernel,
    balance_workers,
    ceil_div,
    create_kernel,
    name_members,
)
from cuda_moe.backends.cuda.common import ELEMENTS_PER_THREAD, MMA_COLUMNS, MMA_ROWS
from cuda_moe.descriptors import WeightLayout

_MAX_SMALL_M_TOKENS = 64
"""Up to this count, rereading the mix weights per 16 tokens costs less than staging them."""
_MIX_WARPS = 8
"""More warps scatter their stores over so many rows that bandwidth drops."""
_SPLIT_K_BYTES = 12 << 10
"""The shared memory for the split-K reduction."""


class StreamSpec(NamedTuple):
    """The shape of a token's residual streams, and the dtypes of the expansion's inputs."""

    n: int
    width: int
    dtype: torch.dtype
    out: Dtype = None
    add: Dtype = None
    post: Dtype = None
    comb: Dtype = None

    @property
    def config(self) -> dict[str, Any]:
        return name_members("kStreams kWidth Stream Out Add Post Comb", *self)

    @property
    def columns_per_lane(self) -> int:
        return 8 if self.n <= 4 and self.dtype.itemsize == 2 else 4

    @property
    def padded_mix_size(self) -> int:
        return ceil_div(self.n * (self.n + 2), MMA_COLUMNS) * MMA_COLUMNS


@cache
def configure_expand(streams: StreamSpec, gemm_output: Dtype, prefetches_inputs: bool) -> Kernel:
    warps = balance_workers(ceil_div(streams.width, WARP_SIZE * ELEMENTS_PER_THREAD), 4)
    config = dict(GemmOutput=gemm_output, kPrefetchesInputs=prefetches_inputs, **streams.config)
    return create_kernel("hyper_expand", "hyper/expand", WARP_SIZE * warps, **config)


@cache
def configure_gemv_expand(streams: StreamSpec, layout: WeightLayout, x: torch.dtype) -> Kernel:
    min_warps = ceil_div(MMA_ROWS * streams.n, WARP_SIZE)
    warps = max(balance_workers(common.count_k_slices(layout), 8), min_warps)
    config = dict(Layout=common.create_weight_config(layout), X=x, **streams.config)
    return create_kernel("hyper_gemv_expand", "hyper/gemv_expand", WARP_SIZE * warps, **config)


@lru_cache(maxsize=1024)
def select_mix(
    streams: StreamSpec, weight: torch.dtype, tile_count: int, sm_count: int, shared_bytes: int
) -> tuple[Kernel, int, int]:
    """Returns the kernel, its block count and its K slice count for tiles of 16 tokens.

    The slices do not depend on a fused expansion, so the mix is bitwise identical without one.
    """
    k_blocks = ceil_div(streams.width, 4 * streams.columns_per_lane)
    if tile_count * MMA_ROWS <= _MAX_SMALL_M_TOKENS:
        return _configure_mix(streams, weight, 1, is_small_m=True), tile_count * k_blocks, k_blocks
    # Wide slices leave fewer partial sums, but must fit shared memory and occupy the SMs.
    for slice_size in (8, 4, 2, 1):
        slice_count = ceil_div(k_blocks, slice_size)
        per_slice = max(1, min(tile_count, sm_count // slice_count))
        is_busy = 4 * slice_count * per_slice > 3 * sm_count and tile_count >= 4 * per_slice
        staged_bytes = slice_size * _get_k_block_bytes(streams, weight)
        if is_busy and staged_bytes <= shared_bytes - _SPLIT_K_BYTES:
            break
    kernel = _configure_mix(streams, weight, slice_size, is_small_m=False)
    return kernel, slice_count * per_slice, slice_count


def _count_weight_terms(streams: StreamSpec, weight: torch.dtype) -> int:
    """Two terms times two omits the smallest partial product, which fp32 outputs would expose."""
    return 3 if weight is streams.dtype is torch.float16 else common.SPLIT_TERMS[weight]


def _get_k_block_bytes(streams: StreamSpec, weight: torch.dtype) -> int:
    weight_count = streams.padded_mix_size * streams.n * 4 * streams.columns_per_lane
    return 2 * weight_count * _count_weight_terms(streams, weight)


@cache
def _configure_mix(
    streams: StreamSpec, weight: torch.dtype, slice_size: int, is_small_m: bool
) -> Kernel:
    config = {
        "Weight": weight,
        "kWeightSplitTerms": _count_weight_terms(streams, weight),
        "kColumnsPerLane": streams.columns_per_lane,
        "kBlocksPerSlice": slice_size,
        "kSlices": ceil_div(streams.width, 4 * streams.columns_per_lane * slice_size),
        **streams.config,
    }
    if is_small_m:
        threads = WARP_SIZE * streams.n
        return create_kernel("hyper_mix_small_m", "hyper/mix", threads, 16 // streams.n, **config)
    split_k = 2 if slice_size > 2 and streams.n <= 4 else 1
    config |= {"kSplitK": split_k, "kPrefetchDepth": min(slice_size // split_k, 2)}
    threads, shared_bytes = WARP_SIZE * _MIX_WARPS, slice_size * _get_k_block_bytes(streams, weight)
    return create_kernel("hyper_mix_large_m", "hyper/mix", threads, 1, shared_bytes, **config)


@cache
def configure_split(name: str, stream_count: int, *dtypes: Dtype) -> Kernel:
    """`name` is hyper_split or hyper_head_weights."""
    config = name_members("kStreams Mix Scale Base", stream_count, *dtypes)
    return create_kernel(name, "hyper/split", 64, **config)


@cache
def configure_enter(streams: StreamSpec, slice_count: int, *dtypes: Dtype) -> Kernel:
    """Blocks share an SM where registers allow, to hide the latency of the Sinkhorn iterations."""
    config = name_members("Mix Scale Base Weights NormWeight", *dtypes) | streams.config
    column_bytes = streams.n * streams.dtype.itemsize
    cached_iterations = 2 if column_bytes <= 16 else 1
    columns_per_warp = cached_iterations * WARP_SIZE * ELEMENTS_PER_THREAD
    warps = balance_workers(ceil_div(streams.width, columns_per_warp), 16)
    warps += config["Mix"] is not None
    blocks_per_sm = min(27 // warps, 8) if column_bytes <= 8 else 1
    config |= {"kSlices": slice_count, "kMaxCachedIterations": cached_iterations}
    return create_kernel("hyper_enter", "hyper/enter", WARP_SIZE * warps, blocks_per_sm, **config)
