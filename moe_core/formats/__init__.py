"""The weight formats. Each is one class here, and one decoder per device language."""

from moe_core.arrays import FLOATS, format_choices
from moe_core.formats.affine import Affine
from moe_core.formats.base import Format
from moe_core.formats.dense import Dense
from moe_core.formats.fp8 import Fp8
from moe_core.formats.gguf import GGUF_FORMATS
from moe_core.formats.microscaling import GLOBAL_SCALE_DIVISOR, Mxfp4, Mxfp8, Nvfp4

__all__ = [
    "AFFINE_BITS",
    "DENSE_FORMATS",
    "FORMATS_BY_NAME",
    "GGUF_FORMATS",
    "GLOBAL_SCALE_DIVISOR",
    "QUANTIZED_FORMATS",
    "Format",
    "check_group_alignment",
    "find_format",
    "find_requested_format",
    "find_target_format",
]

# Within a mode, the first matching entry gives MLX's defaults.
QUANTIZED_FORMATS: tuple[Format, ...] = (
    *(
        Affine(bits=bits, group_size=group_size)
        for bits in (4, 1, 2, 3, 5, 6, 8)
        for group_size in (64, 32, 128)
    ),
    *(Fp8(group_size=group_size) for group_size in (128, 64, 32)),
    Mxfp4(),
    Mxfp8(),
    Nvfp4(),
)

AFFINE_BITS = sorted({format.bits for format in QUANTIZED_FORMATS if format.mode == "affine"})
FORMATS_BY_NAME = {str(format): format for format in (*QUANTIZED_FORMATS, *GGUF_FORMATS)}
"""Every packed format. Weights can be quantized only to `QUANTIZED_FORMATS`."""

DENSE_FORMATS: dict[str, Format] = {name: Dense(name, int(name[-2:]), 1) for name in FLOATS}


def find_format(
    op: str, group_size: int | None = None, bits: int | None = None, mode: str = "affine"
) -> Format:
    """Returns the packed format with these settings; None takes the mode's default."""
    return _select_format(op, (*QUANTIZED_FORMATS, *GGUF_FORMATS), group_size, bits, mode)


def find_target_format(op: str, group_size: int | None, bits: int | None, mode: str) -> Format:
    """Like `find_format`, among the formats that weights can be quantized to."""
    return _select_format(op, QUANTIZED_FORMATS, group_size, bits, mode)


def _select_format(
    op: str, formats: tuple[Format, ...], group_size: int | None, bits: int | None, mode: str
) -> Format:
    for name, value in (("mode", mode), ("bits", bits), ("group_size", group_size)):
        if value is None and name != "mode":
            continue
        choices = sorted({getattr(format, name) for format in formats})
        if value not in choices:
            scope = "" if name == "mode" else f" in mode {mode!r}"
            raise ValueError(
                f"[{op}] {name} must be {format_choices(choices)}{scope} but is {value!r}."
            )
        formats = tuple(format for format in formats if getattr(format, name) == value)
    return formats[0]


def find_requested_format(
    op: str, group_size: int | None, bits: int | None, mode: str | None
) -> Format | None:
    """Returns the format that a loader is asked to quantize to, if any setting is given."""
    if (group_size, bits, mode) == (None, None, None):
        return None
    return find_target_format(op, group_size, bits, mode or "affine")


def check_group_alignment(op: str, format: Format, input_dims: int) -> None:
    if input_dims % format.group_size:
        raise ValueError(
            f"[{op}] rows of {input_dims} weights do not divide into "
            f"{format.mode} groups of {format.group_size}."
        )
