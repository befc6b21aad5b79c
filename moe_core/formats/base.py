"""The interface that every weight format implements."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import ml_dtypes
import numpy as np

Arrays = dict[str, np.ndarray]
"""The arrays of a `Projection`, by argument name."""


class ScaleArray(NamedTuple):
    """One level of scales or offsets, with one element per block of a weight matrix."""

    dtypes: tuple[str, ...]
    block_shape: tuple[int, int] | None
    """The rows and columns that share an element, or None for the whole matrix."""
    is_required: bool = True

    def compute_shape(self, weight_shape: tuple[int, ...]) -> tuple[int, ...]:
        """Returns this array's shape for decoded weights of shape `[..., N, K]`."""
        *experts, rows, columns = weight_shape
        if self.block_shape is None:
            return tuple(experts)
        return (*experts, -(-rows // self.block_shape[0]), -(-columns // self.block_shape[1]))


@dataclass(frozen=True)
class Format(ABC):
    """How a weight matrix is stored: a bit stream of codes per row, and its `scale_arrays`."""

    mode: ClassVar[str]
    is_quantized: ClassVar[bool] = True
    is_mlx_native: ClassVar[bool] = True
    """Whether `mx.quantize` and the quantized matmuls of MLX have this mode."""
    scale_code: ClassVar[str | None] = None
    """The number type of uint8 scales; None where scales are floats, or absent."""

    code: str
    """The number type of one element: uint, e2m1, e4m3 or a float dtype."""
    bits: int
    group_size: int

    @property
    @abstractmethod
    def scale_arrays(self) -> dict[str, ScaleArray]:
        """Every level of scales and offsets, by `Projection` argument."""

    @abstractmethod
    def decode(self, arrays: Arrays) -> np.ndarray:
        """Returns one matrix's `[N, K]` weights in float64. This defines the format."""

    @abstractmethod
    def generate_arrays(
        self,
        rng: np.random.Generator,
        shape: tuple[int, ...],
        scale_dtype: Any = ml_dtypes.bfloat16,
    ) -> Arrays:
        """Returns random weights of `shape`, with a standard deviation near `K ** -0.5`.

        They are generated directly as codes, so that gigabytes take seconds.
        """

    def generate_required_arrays(
        self, rng: np.random.Generator, shape: tuple[int, ...], scale_dtype: Any
    ) -> Arrays:
        """Like `generate_arrays`, without the optional scales. Override it if there are any."""
        return self.generate_arrays(rng, shape, scale_dtype)

    @property
    def decoder_name(self) -> str:
        """The name of this format's decoder in device code."""
        return f"{self.mode.title()}Decoder"

    @property
    def has_offsets(self) -> bool:
        return "biases" in self.scale_arrays

    @property
    def keywords(self) -> dict[str, Any]:
        """The arguments that select this format in `Projection` and `quantize`."""
        return {"group_size": self.group_size, "bits": self.bits, "mode": self.mode}

    def compute_bytes_per_weight(self, float_bytes: int) -> float:
        """Returns the storage size, where float scales and offsets take `float_bytes` each."""
        return self.bits / 8 + sum(
            (float_bytes if len(array.dtypes) > 1 else np.dtype(array.dtypes[0]).itemsize)
            / math.prod(array.block_shape)
            for array in self.scale_arrays.values()
            if array.block_shape
        )

    def __str__(self) -> str:
        return self.mode


def unpack_groups(format: Format, words: np.ndarray) -> np.ndarray:
    """Returns `[N, groups, group_size]` codes. Each row is a bit stream, lowest bit first."""
    stream = np.unpackbits(np.ascontiguousarray(words).view(np.uint8), axis=-1, bitorder="little")
    bits = stream.reshape(len(words), -1, format.group_size, format.bits)
    return bits @ (1 << np.arange(format.bits, dtype=np.uint8))


def generate_groups(
    format: Format, rng: np.random.Generator, shape: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """Returns random packed codes, and one random factor in [0.5, 1.5) per group."""
    *rows, columns = shape
    words = rng.integers(2**32, size=(*rows, columns * format.bits // 32), dtype=np.uint32)
    return words, 0.5 + rng.random((*rows, columns // format.group_size), np.float32)
