"""Floating-point codes with an 8-bit floating-point scale per group."""

from dataclasses import dataclass
from typing import Any, ClassVar

import ml_dtypes
import numpy as np

from moe_core.formats.base import Arrays, Format, ScaleArray, generate_groups, unpack_groups

GLOBAL_SCALE_DIVISOR = 6 * 448
"""An nvfp4 `global_scale` is the tensor's largest magnitude: the largest e2m1 times e4m3."""

_DTYPES = {
    "e2m1": ml_dtypes.float4_e2m1fn,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e8m0": ml_dtypes.float8_e8m0fnu,
}
_CODE_RMS = {"e2m1": 2.9, "e4m3": 78.0}


class Microscaling(Format):
    """`weight = code * scale`."""

    scale_code: ClassVar[str]

    @property
    def scale_arrays(self) -> dict[str, ScaleArray]:
        return {"scales": ScaleArray(("uint8",), (1, self.group_size))}

    def decode(self, arrays: Arrays) -> np.ndarray:
        codes = unpack_groups(self, arrays["weight"]).view(_DTYPES[self.code]).astype(np.float64)
        scales = arrays["scales"].view(_DTYPES[self.scale_code]).astype(np.float64)
        return (codes * scales[..., None]).reshape(len(codes), -1)

    def generate_arrays(
        self, rng: np.random.Generator, shape: tuple[int, ...], scale_dtype: Any = None
    ) -> Arrays:
        return self._generate_scaled(rng, shape, self._get_typical_scale(shape))

    def _get_typical_scale(self, shape: tuple[int, ...]) -> float:
        return float(shape[-1] ** -0.5 / _CODE_RMS[self.code])

    def _generate_scaled(
        self, rng: np.random.Generator, shape: tuple[int, ...], scale: float
    ) -> Arrays:
        weight, factors = generate_groups(self, rng, shape)
        scales = (factors * scale).astype(_DTYPES[self.scale_code])
        return {"weight": weight, "scales": scales.view(np.uint8)}


@dataclass(frozen=True)
class Mxfp4(Microscaling):
    mode, scale_code = "mxfp4", "e8m0"
    code: str = "e2m1"
    bits: int = 4
    group_size: int = 32


@dataclass(frozen=True)
class Mxfp8(Microscaling):
    mode, scale_code = "mxfp8", "e8m0"
    code: str = "e4m3"
    bits: int = 8
    group_size: int = 32

    def generate_arrays(
        self, rng: np.random.Generator, shape: tuple[int, ...], scale_dtype: Any = None
    ) -> Arrays:
        arrays = super().generate_arrays(rng, shape)
        # Codes that end in seven ones are NaN.
        arrays["weight"] &= ~(arrays["weight"] >> 6 & 0x01010101)
        return arrays


@dataclass(frozen=True)
class Nvfp4(Microscaling):
    """Two levels of scales: one per group, and optionally one per matrix."""

    mode, scale_code = "nvfp4", "e4m3"
    code: str = "e2m1"
    bits: int = 4
    group_size: int = 16

    @property
    def scale_arrays(self) -> dict[str, ScaleArray]:
        global_scale = ScaleArray(("float32",), None, is_required=False)
        return super().scale_arrays | {"global_scale": global_scale}

    def decode(self, arrays: Arrays) -> np.ndarray:
        global_scale = float(arrays.get("global_scale", GLOBAL_SCALE_DIVISOR))
        return super().decode(arrays) * (global_scale / GLOBAL_SCALE_DIVISOR)

    def generate_arrays(
        self, rng: np.random.Generator, shape: tuple[int, ...], scale_dtype: Any = None
    ) -> Arrays:
        arrays = self._generate_scaled(rng, shape, 1.0)
        factors = (0.5 + rng.random(shape[:-2])) * self._get_typical_scale(shape)
        return arrays | {"global_scale": np.asarray(factors * GLOBAL_SCALE_DIVISOR, np.float32)}

    def generate_required_arrays(
        self, rng: np.random.Generator, shape: tuple[int, ...], scale_dtype: Any
    ) -> Arrays:
        return super().generate_arrays(rng, shape)
