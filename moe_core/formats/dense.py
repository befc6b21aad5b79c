"""Unquantized weights."""

from typing import Any

import numpy as np

from moe_core.formats.base import Arrays, Format, ScaleArray


class Dense(Format):
    """`weight = code`, where `code` is a float dtype."""

    mode, is_quantized = "dense", False

    @property
    def scale_arrays(self) -> dict[str, ScaleArray]:
        return {}

    @property
    def keywords(self) -> dict[str, Any]:
        return {}

    def decode(self, arrays: Arrays) -> np.ndarray:
        return arrays["weight"].astype(np.float64)

    def generate_arrays(
        self, rng: np.random.Generator, shape: tuple[int, ...], scale_dtype: Any = None
    ) -> Arrays:
        weight = rng.standard_normal(shape, np.float32) * shape[-1] ** -0.5
        return {"weight": weight.astype(self.code)}

    def __str__(self) -> str:
        return self.code
