"""Round-to-nearest quantization in torch ops, with the same codes and scales as MLX."""

import torch

from moe_core import Format
from moe_core.formats.fp8 import E4M3_MAX, Fp8

Tensor = torch.Tensor

_GPU_BLOCK_WEIGHTS, _CPU_BLOCK_WEIGHTS = 1 << 24, 1 << 19
_E2M1_MIDPOINTS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)
_E2M1_MAX = 6.0


def quantize_weights(w: Tensor, format: Format) -> list[Tensor]:
    """Returns the packed words, the scales and, if the format has them, the offsets."""
    rows = w.reshape(-1, w.shape[-1])
    # A few rows at a time, since the temporaries are many times their size.
    max_weights = _CPU_BLOCK_WEIGHTS if w.is_cpu else _GPU_BLOCK_WEIGHTS
    step = max(1, max_weights // w.shape[-1])
    results: list[Tensor] = []
    for first in range(0, len(rows), step):
        block = rows[first : first + step]
        parts = [part.reshape(len(block), -1) for part in _quantize_rows(block, format)]
        # Keeping the parts until the end would fragment memory.
        results = results or [part.new_empty(len(rows), part.shape[1]) for part in parts]
        for result, part in zip(results, parts, strict=True):
            result[first : first + step] = part
    return [result.reshape(*w.shape[:-1], -1) for result in results]


def _quantize_rows(rows: Tensor, format: Format) -> list[Tensor]:
    groups = rows.float().reshape(-1, format.group_size)
    if format.has_offsets:
        codes, scales, offsets = _quantize_affine(groups, format.bits)
        return [_pack_codes(codes, format.bits), scales.to(rows.dtype), offsets.to(rows.dtype)]
    if format.mode == Fp8.mode:  # bfloat16 has the range, and the codes absorb its rounding.
        scales = _divide_exactly(groups.abs().amax(dim=1, keepdim=True), E4M3_MAX).bfloat16()
        return [
            _encode_e4m3(torch.where(scales == 0, 0, groups / scales)).view(torch.int32),
            scales,
        ]
    codes, scales = _quantize_floats(groups, format)
    return [_pack_codes(codes, format.bits), scales]


def _divide_exactly(a: Tensor, b: float) -> Tensor:
    return a / a.new_full((), b)  # On a GPU, dividing by a Python number multiplies by its inverse.


def _quantize_affine(groups: Tensor, bits: int) -> tuple[Tensor, Tensor, Tensor]:
    """Code 0 is the extreme of larger magnitude, and the step is adjusted so that zero is exact."""
    low, high = groups.aminmax(dim=1, keepdim=True)
    if bits == 1:  # Two levels can only be the extremes themselves.
        step = (high - low).clamp(min=1e-7)
        return ((groups - low) / step).round().clamp(0, 1), step, low
    max_code = 2**bits - 1
    starts_low = low.abs() > high.abs()
    extreme = torch.where(starts_low, low, high)
    step = _divide_exactly(high - low, max_code).clamp(min=1e-7)
    step = torch.where(starts_low, step, -step)
    steps_to_zero = (extreme / step).round()
    step = torch.where(steps_to_zero == 0, step, extreme / steps_to_zero)
    offset = torch.where(steps_to_zero == 0, 0, extreme)
    return ((groups - offset) / step).round().clamp(0, max_code), step, offset


def _quantize_floats(groups: Tensor, format: Format) -> tuple[Tensor, Tensor]:
    if format.code not in _CODE_ENCODERS or format.scale_code not in _SCALE_ENCODERS:
        raise ValueError(f"[quantize] Cannot encode {format.code} with {format.scale_code} scales.")
    encode_codes, max_value = _CODE_ENCODERS[format.code]
    encode_scales, scale_dtype = _SCALE_ENCODERS[format.scale_code]
    scale_codes = encode_scales(_divide_exactly(groups.abs().amax(dim=1, keepdim=True), max_value))
    scales = scale_codes.view(scale_dtype).float()
    return encode_codes(torch.where(scales == 0, 0, groups / scales)), scale_codes


def _encode_e8m0(values: Tensor) -> Tensor:
    """Rounds up to a power of two. Zero becomes the smallest one."""
    mantissas, exponents = values.frexp()
    exponents = torch.where(values == 0, -127, exponents - (mantissas == 0.5).int())
    return (exponents.clamp(-127, 127) + 127).to(torch.uint8)


def _encode_e4m3(values: Tensor) -> Tensor:
    return values.clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn).view(torch.uint8)


def _encode_e2m1(values: Tensor) -> Tensor:
    codes, magnitude = (values < 0).to(torch.uint8) * 8, values.abs()
    for lower_code, midpoint in enumerate(_E2M1_MIDPOINTS):  # A tie goes to the even code.
        codes += magnitude >= midpoint if lower_code % 2 else magnitude > midpoint
    return codes


_CODE_ENCODERS = {"e2m1": (_encode_e2m1, _E2M1_MAX), "e4m3": (_encode_e4m3, E4M3_MAX)}
_SCALE_ENCODERS = {
    "e4m3": (_encode_e4m3, torch.float8_e4m3fn),
    "e8m0": (_encode_e8m0, torch.float8_e8m0fnu),
}


def _pack_codes(codes: Tensor, bits: int) -> Tensor:
    """Eight codes fill `bits` bytes, lowest bit first."""
    shifts = torch.arange(8, device=codes.device) * bits
    packed = (codes.reshape(-1, 8).long() << shifts).sum(dim=1, keepdim=True)
    return packed.view(torch.uint8)[:, :bits].reshape(-1).clone().view(torch.int32)
