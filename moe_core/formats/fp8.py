"""E4M3 codes with float scales: the format of FP8 checkpoints."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from moe_core.arrays import FLOATS, Array
from moe_core.formats.base import Arrays, Format, ScaleArray
from moe_core.formats.microscaling import Mxfp8

E4M3_MAX = 448.0
DEFAULT_BLOCK_SIZE = 128


@dataclass(frozen=True, kw_only=True)
class Fp8(Format):
    """`weight = code * scale`."""

    mode, is_mlx_native = "fp8", False
    code: str = "e4m3"
    bits: int = 8

    @property
    def scale_arrays(self) -> dict[str, ScaleArray]:
        return {"scales": ScaleArray(FLOATS, (1, self.group_size))}

    def decode(self, arrays: Arrays) -> np.ndarray:
        codes = np.ascontiguousarray(arrays["weight"]).view(ml_dtypes.float8_e4m3fn)
        scales = arrays["scales"].astype(np.float64).repeat(self.group_size, -1)
        return codes.astype(np.float64) * scales

    def generate_arrays(
        self,
        rng: np.random.Generator,
        shape: tuple[int, ...],
        scale_dtype: Any = ml_dtypes.bfloat16,
    ) -> Arrays:
        arrays = Mxfp8().generate_arrays(rng, shape)
        powers = arrays["scales"][..., :: self.group_size // 32].view(ml_dtypes.float8_e8m0fnu)
        scales = powers.astype(np.float32) * (0.75 + rng.random(powers.shape, np.float32) / 2)
        return arrays | {"scales": scales.astype(scale_dtype)}

    def __str__(self) -> str:
        return f"fp8-g{self.group_size}"


def expand_scales(
    scales: Array,
    shape: tuple[int, ...],
    group_size: int,
    block_shape: Sequence[int] = (DEFAULT_BLOCK_SIZE, DEFAULT_BLOCK_SIZE),
) -> Array:
    """Repeats the scales of each block, row or matrix of `shape` for each row's groups.

    Kernels then need no division by the block height, and rows can be split or reordered.
    """
    *stack_shape, rows, columns = shape
    stored_shape = tuple(scales.shape)
    row_count, column_count = (*stored_shape[len(stack_shape) :], 1, 1)[:2]
    heights = [size for size in (1, rows, block_shape[0]) if -(-rows // size) == row_count]
    sizes = (group_size, columns, block_shape[1])
    widths = [n for n in sizes if -(-columns // n) == column_count and n % group_size == 0]
    has_stack_axes = list(stored_shape[: len(stack_shape)]) == stack_shape
    if not (heights and widths and has_stack_axes and len(stored_shape) <= len(shape)):
        raise ValueError(
            f"[Projection] scales has shape {stored_shape}, but fp8 weights of shape {shape} need "
            f"one scale per group of {group_size}, per block of {block_shape[0]} x "
            f"{block_shape[1]}, per row or per matrix."
        )
    if stored_shape == (*stack_shape, rows, columns // group_size):
        return scales
    column_indices = np.arange(0, columns, group_size) // widths[0]
    grid = scales.reshape(*stack_shape, row_count, column_count)[..., column_indices.tolist()]
    row_indices = np.arange(rows) // heights[0]  # MLX takes a list as an index, but no NumPy array.
    return (
        grid.take(row_indices, -2)
        if isinstance(grid, np.ndarray)
        else grid[..., row_indices.tolist(), :]
    )
