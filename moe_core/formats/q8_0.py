"""GGUF's Q8_0, the format in which ds4 keeps dense weights, converted into MLX's layout."""

from typing import Any

import numpy as np

from moe_core.arrays import check_array

_GROUP_SIZE = 32
_BLOCK = np.dtype([("scale", "<f2"), ("codes", np.uint8, _GROUP_SIZE)])


def from_q8_0(blocks: np.ndarray) -> dict[str, Any]:
    """Returns `Projection`'s arguments for Q8_0 bytes, `[N, K / 32 * 34]` or `[E, N, ...]`."""
    check_array("from_q8_0", "blocks", blocks, np.ndarray, ("uint8",))
    if blocks.ndim not in (2, 3) or blocks.size == 0 or blocks.shape[-1] % _BLOCK.itemsize:
        raise ValueError(
            f"[from_q8_0] blocks must be [N, bytes] or [E, N, bytes], with rows of whole "
            f"{_BLOCK.itemsize}-byte blocks, but has shape {blocks.shape}."
        )
    fields = np.ascontiguousarray(blocks).view(_BLOCK)
    scales = fields["scale"].copy()
    # Flipping the sign bit adds 128 to a code, which the offset subtracts.
    codes = (fields["codes"] ^ 0x80).reshape(*blocks.shape[:-1], -1)
    fits_float16 = np.all(np.abs(scales) <= np.finfo(np.float16).max / 128)
    scales = scales if fits_float16 else scales.astype(np.float32)
    arrays = {"weight": codes.view(np.uint32), "scales": scales, "biases": scales * -128}
    return {**arrays, "group_size": _GROUP_SIZE, "bits": 8}
