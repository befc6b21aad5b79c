"""Grouped GEMM problems and tile shapes, and the shared memory that they need."""

from functools import cache
from typing import Any, NamedTuple

import torch

from cuda_moe.backends.cuda.codegen import ceil_div, name_members
from cuda_moe.backends.cuda.common import (
    BLOCK_K,
    MMA_ROWS,
    SPLIT_TERMS,
    create_mlp_config,
    get_intermediate_dtype,
)
from cuda_moe.descriptors import MlpLayout


def count_k_blocks(mlp: MlpLayout) -> int:
    return ceil_div(mlp.up.columns, BLOCK_K)


class InputFormat(NamedTuple):
    """The representation of a GEMM's packed input: split-bf16 terms, or fp16."""

    split_terms: int
    uses_fp16: bool = False
    has_row_scales: bool = False
    """Whether each row is scaled into the range of fp16."""

    @property
    def config(self) -> dict[str, Any]:
        return name_members("kSplitTerms kUsesFp16 kHasRowScales", *self)


class GemmProblem(NamedTuple):
    mlp: MlpLayout
    input: InputFormat
    pairs_per_row: int
    out: torch.dtype | MlpLayout
    """The output's dtype, or the next GEMM's layout if the output is its packed input."""
    follows_gemm: bool

    @property
    def warp_tile_count(self) -> int:
        """The number of warp tiles that cover the output, with its padding."""
        out = self.out
        width = count_k_blocks(out) * BLOCK_K if isinstance(out, MlpLayout) else self.mlp.up.rows
        return ceil_div(width, MMA_ROWS if self.mlp.gate else 2 * MMA_ROWS)

    def get_input_bytes(self, tile_m: int) -> int:
        """Returns the size of one K block of an M tile's input."""
        return tile_m * BLOCK_K * 2 * self.input.split_terms

    def get_index_bytes(self, tile_m: int) -> int:
        """Returns the size of an M tile's pair indices, with row scales or a padded placeholder."""
        return 8 * tile_m if self.input.has_row_scales else 4 * tile_m + 16

    @property
    def config(self) -> dict[str, Any]:
        return {
            "Experts": create_mlp_config(self.mlp),
            "Next": create_mlp_config(self.out) if isinstance(self.out, MlpLayout) else None,
            "Out": None if isinstance(self.out, MlpLayout) else self.out,
            "kPairsPerRow": self.pairs_per_row,
            "kFollowsGemm": self.follows_gemm,
            **self.input.config,
        }


@cache
def create_problems(
    mlps: tuple[MlpLayout, ...],
    pairs_per_row: int,
    precision: torch.dtype,
    x: torch.dtype,
    out: torch.dtype,
) -> tuple[GemmProblem, ...]:
    """Returns a chain of GEMMs, one per MLP, from input dtype `x` to output dtype `out`."""
    # Scales bound quantized weights, so those can be scaled into fp16. Wider floats cannot.
    uses_fp16 = precision is torch.float16 and all(
        layout.format.is_quantized or layout.format.code == "float16"
        for mlp in mlps
        for layout in mlp.layouts
    )
    problems: list[GemmProblem] = []
    for mlp, next_mlp in zip(mlps, [*mlps[1:], None], strict=True):
        terms = 1 if uses_fp16 else SPLIT_TERMS[precision]
        format = InputFormat(terms, uses_fp16, uses_fp16 and x is not precision)
        # A row scale depends on the whole row, which no block has, so fp16 is packed separately.
        x = get_intermediate_dtype(precision)
        output = out if next_mlp is None else x if uses_fp16 else next_mlp
        problems.append(GemmProblem(mlp, format, pairs_per_row, output, bool(problems)))
        pairs_per_row = 1
    return tuple(problems)


class PersistentShape(NamedTuple):
    """The block shape of `grouped_gemm_persistent`."""

    tile_m: int
    warp_tiles: int
    uses_wgmma: bool


class SmallMShape(NamedTuple):
    """The block shape of `grouped_gemm_small_m`."""

    tile_m: int
    warp_tiles: int
    split_k: int
    stages: int
    scale_stage_blocks: int
    """The number of K blocks whose scales are copied together."""
    uses_wgmma: bool

    def get_shared_bytes(self, problem: GemmProblem) -> int:
        """Includes padding. The kernel asserts that its buffers fit."""
        mlp, k_blocks = problem.mlp, self.stages * self.split_k
        scale_stages = 2 if count_k_blocks(mlp) > self.scale_stage_blocks else 1
        row_bytes = 0
        for layout in (mlp.gate or mlp.up, mlp.up):
            is_unaligned = layout.columns * layout.format.bits % 32 > 0
            row_bytes += k_blocks * (BLOCK_K * layout.format.bits // 8 + 4 * is_unaligned) + 1
            weight_count, specs = self.scale_stage_blocks * BLOCK_K, layout.format.scale_arrays
            scale_bytes = sum(
                weight_count // spec.block_shape[1] * array[0].itemsize + 4
                for spec, array in zip(specs.values(), layout.arrays[1:3], strict=False)
                if array and spec.block_shape
            )
            row_bytes += scale_stages * scale_bytes
        total = k_blocks * problem.get_input_bytes(self.tile_m)
        total += self.warp_tiles * MMA_ROWS * row_bytes + problem.get_index_bytes(self.tile_m)
        return 1024 * ceil_div(total, 1024)
