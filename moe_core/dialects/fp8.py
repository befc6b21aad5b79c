"""FP8 checkpoints. Every other dialect that may have FP8 layers beside its own extends this one."""

from typing import ClassVar

import numpy as np

from moe_core.arrays import FLOATS
from moe_core.dialects.base import Dialect, Settings, Tensors, pop_tensor, view_as_words
from moe_core.formats.fp8 import DEFAULT_BLOCK_SIZE, expand_scales
from moe_core.reference import Projection

_E4M3, _E8M0 = "float8_e4m3fn", "float8_e8m0fnu"
_FP4_SCALE_DTYPES = {"mxfp4": ("uint8", _E8M0), "nvfp4": ("uint8", _E4M3)}
GROUP_SIZES = (128, 64, 32)
"""Those of the affine and fp8 formats."""


class Fp8(Dialect):
    """E4M3 weights times a scale per block, row or matrix, and DeepSeek-V4's MXFP4 experts."""

    name = "fp8"
    quantized_suffixes: ClassVar[tuple[str, ...]] = ("weight_scale_inv", "weight_scale")
    suffixes = (*quantized_suffixes, "weight", "bias")
    unused_suffixes = (
        *("activation_scale", "input_global_scale", "kv_scale", "k_bias", "v_bias"),
        *(f"{activation}_scale" for activation in ("input", "output", *"qkv")),
        *(f"{activation}_zero_point" for activation in ("input", "output", *"qkv")),
    )
    changes_size = True

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.block_shapes = [(DEFAULT_BLOCK_SIZE, DEFAULT_BLOCK_SIZE), (1, 32)]
        """The candidates for a layer's blocks, with the declared ones first."""
        self._add_block_shape("weight_block_size", settings.get("weight_block_size"))

    def _add_block_shape(self, setting: str, value: object) -> None:
        match value:
            case [int(rows), int(columns)] if min(rows, columns) > 0:
                self.block_shapes.insert(0, (rows, columns))
            case _ if value is not None:
                raise ValueError(
                    f"[checkpoint] The setting {setting} must be two positive integers but is "
                    f"{value!r}."
                )

    def _convert_quantized(
        self, tensors: Tensors, input_dims: int | None, layer: str
    ) -> Projection:
        if "weight" in tensors and tensors["weight"].dtype.name.startswith("float8"):
            return self._convert_fp8(tensors)
        return self._convert_packed(tensors, input_dims)

    def _convert_packed(self, tensors: Tensors, input_dims: int | None) -> Projection:
        """Converts a quantized layer that is not FP8."""
        codes = pop_tensor(tensors, "weight", (_E4M3, "int8", "uint8"))
        return build_fp4_projection(tensors, codes, _get_scales_suffix(tensors), "mxfp4")

    def _convert_fp8(self, tensors: Tensors) -> Projection:
        codes = pop_tensor(tensors, "weight", (_E4M3,))
        scales = pop_tensor(tensors, _get_scales_suffix(tensors), (*FLOATS, _E8M0, "uint8"), 0)
        if "weight_zero_point" in tensors and not tensors["weight_zero_point"].any():
            del tensors["weight_zero_point"]
        if scales.ndim == codes.ndim + 2 and scales.shape[-3::2] == (1, 1):  # As ModelOpt's blocks.
            scales = scales[..., 0, :, 0]
        counts = (*scales.shape[codes.ndim - 2 :], 1, 1)[:2]
        block_shape = self._find_block_shape(codes.shape[-2:], counts)
        columns, bias = codes.shape[-1], tensors.pop("bias", None)
        width = columns if counts[1] == 1 else block_shape[1]
        group_size = next((n for n in GROUP_SIZES if columns % n == width % n == 0), 1)
        if scales.itemsize == 1 and (width, group_size) != (32, 32):
            scales = scales.view(_E8M0).astype("bfloat16")  # It has the same exponents.
        scales = np.ascontiguousarray(expand_scales(scales, codes.shape, group_size, block_shape))
        if group_size == 1:
            return Projection(codes.astype(np.float32) * scales.astype(np.float32), bias=bias)
        words = view_as_words(codes)
        if scales.itemsize == 1:
            return Projection(words, scales.view(np.uint8), mode="mxfp8", bias=bias)
        return Projection(words, scales, group_size=group_size, mode="fp8", bias=bias)

    def _find_block_shape(self, shape: tuple[int, ...], counts: tuple[int, ...]) -> tuple[int, int]:
        """Returns the first candidate that gives `counts` scales, or else the very first."""
        for block_shape in self.block_shapes:
            axes = zip(shape, counts, block_shape, strict=True)
            if all(count in (1, length, -(-length // size)) for length, count, size in axes):
                return block_shape
        return self.block_shapes[0]


def _get_scales_suffix(tensors: Tensors) -> str:
    """Both are factors: `weight_scale_inv` is the inverse of the one that quantized the weight."""
    return "weight_scale" if "weight_scale" in tensors else "weight_scale_inv"


def build_fp4_projection(
    tensors: Tensors,
    codes: np.ndarray,
    scales_suffix: str,
    mode: str,
    global_scale: np.ndarray | None = None,
) -> Projection:
    return Projection(
        view_as_words(codes),
        pop_tensor(tensors, scales_suffix, _FP4_SCALE_DTYPES[mode]).view(np.uint8),
        mode=mode,
        global_scale=None if global_scale is None else np.asarray(global_scale, np.float32),
        bias=tensors.pop("bias", None),
    )
