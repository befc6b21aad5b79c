"""The formats of the GGUF types that no other format holds both exactly and as compactly.

They can be decoded, but not quantized to. `moe_core.gguf.blocks` repacks GGUF's blocks into them.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import ml_dtypes
import numpy as np

from moe_core.arrays import FLOATS
from moe_core.formats.base import Arrays, Format, ScaleArray, generate_groups, unpack_groups

FACTOR_COLUMNS = 128
"""Half of a GGUF super-block, so that a row can be permuted by heads of 128 columns."""

IQ4_VALUES = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113])


@dataclass(frozen=True)
class Symmetric(Format):
    """`weight = code_values[code] * scale`, with a float scale per group."""

    code: str = "uint"
    bits: int = 4
    group_size: int = 32
    mode: ClassVar[str] = "q4_0"
    is_mlx_native: ClassVar[bool] = False

    @property
    def code_values(self) -> np.ndarray:
        return IQ4_VALUES if self.code == "iq4" else np.arange(2**self.bits) - 2 ** (self.bits - 1)

    @property
    def scale_arrays(self) -> dict[str, ScaleArray]:
        return {"scales": ScaleArray(FLOATS, (1, self.group_size))}

    @property
    def decoder_name(self) -> str:
        return "GgufDecoder" if self.code == "uint" else "Iq4Decoder"

    def decode_scales(self, arrays: Arrays) -> np.ndarray:
        return arrays["scales"].astype(np.float64)

    def decode(self, arrays: Arrays) -> np.ndarray:
        values = self.code_values[unpack_groups(self, arrays["weight"])]
        return (values * self.decode_scales(arrays)[..., None]).reshape(len(values), -1)

    def generate_arrays(
        self,
        rng: np.random.Generator,
        shape: tuple[int, ...],
        scale_dtype: Any = ml_dtypes.bfloat16,
    ) -> Arrays:
        weight, factors = generate_groups(self, rng, shape)
        scales = factors * rng.choice([-1, 1], factors.shape) * self._get_typical_scale(shape)
        return {"weight": weight, "scales": scales.astype(scale_dtype)}

    def _get_typical_scale(self, shape: tuple[int, ...]) -> float:
        return float(shape[-1] ** -0.5 / self.code_values.std())


@dataclass(frozen=True)
class Iq4Nl(Symmetric):
    """`scales` holds float16 bits as int16, which distinguishes its saved arrays from Q4_0's."""

    mode = "iq4_nl"
    code: str = "iq4"

    @property
    def scale_arrays(self) -> dict[str, ScaleArray]:
        return {"scales": ScaleArray(("int16",), (1, self.group_size))}

    def decode_scales(self, arrays: Arrays) -> np.ndarray:
        return arrays["scales"].view(np.float16).astype(np.float64)

    def generate_arrays(
        self, rng: np.random.Generator, shape: tuple[int, ...], scale_dtype: Any = None
    ) -> Arrays:
        arrays = super().generate_arrays(rng, shape, np.float16)
        return arrays | {"scales": arrays["scales"].view(np.int16)}


class KQuant(Symmetric):
    """Two levels of scales: an int8 in `scales`, times a float16 factor per `FACTOR_COLUMNS`.

    `biases` holds the factors' bits as integers, so that casting a model does not round them.
    """

    mode = "kquant"

    @property
    def scale_arrays(self) -> dict[str, ScaleArray]:
        return {
            "scales": ScaleArray(("int8",), (1, self.group_size)),
            "biases": ScaleArray(("int16",), (1, FACTOR_COLUMNS)),
        }

    def decode_scales(self, arrays: Arrays) -> np.ndarray:
        return arrays["scales"] * self._expand_factors(arrays["biases"])

    def _expand_factors(self, bits: np.ndarray) -> np.ndarray:
        factors = bits.astype(np.int16).view(np.float16).astype(np.float64)
        return factors.repeat(FACTOR_COLUMNS // self.group_size, -1)

    def generate_arrays(
        self, rng: np.random.Generator, shape: tuple[int, ...], scale_dtype: Any = None
    ) -> Arrays:
        weight, groups = generate_groups(self, rng, shape)
        factors = groups[..., :: FACTOR_COLUMNS // self.group_size] * self._get_typical_scale(shape)
        limit = 128 if self.bits == 6 else 32  # As in GGUF, where every product fits a float32.
        return {
            "weight": weight,
            "scales": rng.integers(-limit, limit, groups.shape, np.int8),
            "biases": (factors * 3**0.5 / limit).astype(np.float16).view(np.int16),
        }

    def __str__(self) -> str:
        return f"q{self.bits}_k" if self.mode == KQuant.mode else self.mode


@dataclass(frozen=True)
class Iq4Xs(KQuant):
    mode = "iq4_xs"
    code: str = "iq4"


class AsymmetricKQuant(KQuant):
    """`weight = code * scale * scale_factor - minimum * minimum_factor`.

    An element of `scales` packs the unsigned scale in its low half and the minimum in its high
    half. An element of `biases` packs their two float16 factors likewise.
    """

    @property
    def scale_arrays(self) -> dict[str, ScaleArray]:
        return {
            "scales": ScaleArray((f"int{self.group_size // 2}",), (1, self.group_size)),
            "biases": ScaleArray(("int32",), (1, FACTOR_COLUMNS)),
        }

    def decode(self, arrays: Arrays) -> np.ndarray:
        width, packed, factors = self.group_size // 4, arrays["scales"], arrays["biases"]
        scales, minimums = (
            (packed >> half * width & 2**width - 1) * self._expand_factors(factors >> half * 16)
            for half in (0, 1)
        )
        codes = unpack_groups(self, arrays["weight"])
        return (codes * scales[..., None] - minimums[..., None]).reshape(len(codes), -1)

    def generate_arrays(
        self, rng: np.random.Generator, shape: tuple[int, ...], scale_dtype: Any = None
    ) -> Arrays:
        weight, groups = generate_groups(self, rng, shape)
        width = self.group_size // 4
        mean = min(2**width, 64) * 3 // 4  # GGUF's scales have at most 6 bits.
        scales, minimums = rng.integers(mean * 2 // 3, mean * 4 // 3, (2, *groups.shape), np.int16)
        factors = groups[..., :: FACTOR_COLUMNS // self.group_size] * self._get_typical_scale(shape)
        pairs = np.stack([factors, factors * (2**self.bits - 1) / 2], -1) / mean
        return {
            "weight": weight,
            "scales": (scales | minimums << width).astype(f"int{2 * width}"),
            "biases": pairs.astype(np.float16).view(np.int32)[..., 0],
        }


GGUF_FORMATS: tuple[Format, ...] = (
    AsymmetricKQuant(bits=4),
    AsymmetricKQuant(bits=5),
    AsymmetricKQuant(bits=2, group_size=16),
    KQuant(bits=3, group_size=16),
    KQuant(bits=6, group_size=16),
    Iq4Xs(),
    Iq4Nl(),
    Symmetric(),
)
