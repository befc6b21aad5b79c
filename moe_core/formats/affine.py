"""Unsigned integer codes with a float scale and offset per group."""

import math
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from moe_core.arrays import FLOATS
from moe_core.formats.base import Arrays, Format, ScaleArray, generate_groups, unpack_groups


@dataclass(frozen=True, kw_only=True)
class Affine(Format):
    """`weight = code * scale + offset`."""

    mode = "affine"
    code: str = "uint"

    @property
    def scale_arrays(self) -> dict[str, ScaleArray]:
        return dict.fromkeys(("scales", "biases"), ScaleArray(FLOATS, (1, self.group_size)))

    def decode(self, arrays: Arrays) -> np.ndarray:
        codes = unpack_groups(self, arrays["weight"])
        scales, offsets = (arrays[n].astype(np.float64)[..., None] for n in ("scales", "biases"))
        return (codes * scales + offsets).reshape(len(codes), -1)

    def generate_arrays(
        self,
        rng: np.random.Generator,
        shape: tuple[int, ...],
        scale_dtype: Any = ml_dtypes.bfloat16,
    ) -> Arrays:
        weight, factors = generate_groups(self, rng, shape)
        level_count = 2**self.bits
        signs = rng.choice(np.array([-1, 1], np.float32), factors.shape)
        scales = factors * signs * (shape[-1] ** -0.5 / math.sqrt((level_count**2 - 1) / 12))
        offsets = scales * (rng.random(factors.shape, np.float32) - level_count / 2)
        return {
            "weight": weight,
            "scales": scales.astype(scale_dtype),
            "biases": offsets.astype(scale_dtype),
        }

    def __str__(self) -> str:
        return f"affine{self.bits}-g{self.group_size}"
