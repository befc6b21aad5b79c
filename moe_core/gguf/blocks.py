"""GGUF's quantized block types, and their lossless repacking into the weight formats."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from moe_core.formats.gguf import FACTOR_COLUMNS

_CHUNK_WEIGHTS = 1 << 18  # The temporaries of a chunk stay in the cache.


def _unpack(packed: np.ndarray, bits: int, run_length: int) -> np.ndarray:
    """Each run of bytes holds `8 // bits` runs of elements, the first in the lowest bits."""
    packed = np.ascontiguousarray(packed)
    runs = [(packed >> shift & 2**bits - 1).view(f"V{run_length}") for shift in range(0, 8, bits)]
    return np.stack(runs, -1).view(np.uint8).reshape(len(packed), -1)


def _pack(codes: np.ndarray, bits: int) -> np.ndarray:
    """Returns uint8 `codes` as a bit stream. Merges adjacent lanes until they hold whole bytes."""
    while bits % 8:
        pairs, lane_bits = codes.view(f"u{2 * codes.itemsize}"), 8 * codes.itemsize
        codes, bits = pairs & 2**bits - 1 | pairs >> lane_bits << bits, 2 * bits
    if bits == 8:
        return codes.astype(np.uint8, copy=False).view(np.uint32)
    low_bytes = np.ndarray(codes.shape, f"V{bits // 8}", codes, strides=codes.strides)
    return np.ascontiguousarray(low_bytes).view(np.uint8).view(np.uint32)


def _scale_offsets(scales: np.ndarray, zero_point: int) -> np.ndarray:
    if (np.abs(scales) > np.finfo(np.float16).max / zero_point).any():
        raise ValueError(f"a block's scale times its zero point {zero_point} overflows float16.")
    return scales * np.float16(-zero_point)


def _repeat_factors(factors: np.ndarray) -> np.ndarray:
    return factors[:, None].repeat(256 // FACTOR_COLUMNS, 1)


# Each function returns the codes, scales and biases of an array of blocks.
_Parts = tuple[np.ndarray, ...]


def _split_4_bit(blocks: np.ndarray) -> _Parts:
    return _unpack(blocks["low"], 4, 16), blocks["scale"]


def _split_q4_1(blocks: np.ndarray) -> _Parts:
    return *_split_4_bit(blocks), blocks["offset"]


def _split_5_bit(blocks: np.ndarray) -> _Parts:
    codes, scales = _split_4_bit(blocks)
    codes |= np.unpackbits(blocks["high"], -1, bitorder="little") << 4
    has_offsets = "offset" in (blocks.dtype.names or ())
    return codes, scales, blocks["offset"] if has_offsets else _scale_offsets(scales, 16)


def _split_q8_0(blocks: np.ndarray) -> _Parts:
    # Flipping the sign bit adds 128 to a code, which the offset subtracts.
    return blocks["codes"] ^ 0x80, blocks["scale"], _scale_offsets(blocks["scale"], 128)


def _split_q2_k(blocks: np.ndarray) -> _Parts:
    return _unpack(blocks["low"], 2, 32), blocks["scales"], _repeat_factors(blocks["factors"])


def _split_q3_k(blocks: np.ndarray) -> _Parts:
    codes = _unpack(blocks["low"], 2, 32) | _unpack(blocks["high"], 1, 32) << 2
    scales = _unpack(blocks["scales"], 4, 8) | _unpack(blocks["scales_high"], 2, 4) << 4
    return codes, scales.view(np.int8) - 32, _repeat_factors(blocks["factors"])


def _split_q4_k(blocks: np.ndarray) -> _Parts:
    """Twelve bytes hold eight 6-bit scales and minimums. The last four of each are split."""
    first, last = blocks["scales"], _unpack(blocks["scales_low"], 4, 4)
    halves = np.stack([first & 63, last | first >> 6 << 4], 1).reshape(-1, 2, 2, 4)
    pairs = halves[:, :, 0] | halves[:, :, 1].astype(np.int16) << 8
    return _unpack(blocks["low"], 4, 32), pairs, _repeat_factors(blocks["factors"])


def _split_q5_k(blocks: np.ndarray) -> _Parts:
    codes, *scales = _split_q4_k(blocks)
    return codes | _unpack(blocks["high"], 1, 32) << 4, *scales


def _split_q6_k(blocks: np.ndarray) -> _Parts:
    codes = _unpack(blocks["low"], 4, 64) | _unpack(blocks["high"], 2, 32) << 4
    return codes, blocks["scales"], _repeat_factors(blocks["factors"])


def _split_iq4_xs(blocks: np.ndarray) -> _Parts:
    scales = _unpack(blocks["scales"], 4, 1) | _unpack(blocks["scales_high"], 2, 1) << 4
    codes = _unpack(blocks["low"], 4, 16)
    return codes, scales.view(np.int8) - 32, _repeat_factors(blocks["factors"])


class BlockType(NamedTuple):
    weight_count: int
    dtype: np.dtype
    split_blocks: Callable[[np.ndarray], _Parts]
    keywords: dict[str, Any]
    """`Projection`'s arguments for the format that holds this type."""

    def repack(self, data: np.ndarray) -> dict[str, Any]:
        """Returns `Projection`'s arguments for uint8 `data`, whose rows are whole blocks."""
        if data.shape[-1] % self.dtype.itemsize:
            raise ValueError(
                f"rows of {data.shape[-1]} bytes are not whole {self.dtype.itemsize}-byte blocks."
            )
        blocks = np.ascontiguousarray(data).reshape(-1).view(self.dtype)
        arrays: dict[str, np.ndarray] = {}
        step = _CHUNK_WEIGHTS // self.weight_count
        for start in range(0, len(blocks), step):
            codes, *scales = self.split_blocks(blocks[start : start + step])
            parts = _pack(codes, self.keywords["bits"]), *scales
            for name, part in zip(("weight", "scales", "biases"), parts, strict=False):
                if not start:
                    arrays[name] = np.empty((len(blocks), *part.shape[1:]), part.dtype)
                arrays[name][start : start + step] = part
        return {n: a.reshape(*data.shape[:-1], -1) for n, a in arrays.items()} | self.keywords


def _define_type(mode: str, bits: int, split_blocks: Any, **fields: str) -> BlockType:
    """`fields` are those of one block, in byte order, with their NumPy types."""
    dtype = np.dtype(list(fields.items()))
    group_size = 16 if mode == "kquant" and bits in (2, 3, 6) else 32
    keywords = {"mode": mode, "bits": bits, "group_size": group_size}
    return BlockType(256 if "factors" in fields else 32, dtype, split_blocks, keywords)


_Q4_K_SCALES = {"factors": "i4", "scales": "8u1", "scales_low": "4u1"}

BLOCK_TYPES = {
    "q4_0": _define_type("q4_0", 4, _split_4_bit, scale="f2", low="16u1"),
    "q4_1": _define_type("affine", 4, _split_q4_1, scale="f2", offset="f2", low="16u1"),
    "q5_0": _define_type("affine", 5, _split_5_bit, scale="f2", high="4u1", low="16u1"),
    "q5_1": _define_type(
        "affine", 5, _split_5_bit, scale="f2", offset="f2", high="4u1", low="16u1"
    ),
    "q8_0": _define_type("affine", 8, _split_q8_0, scale="f2", codes="32u1"),
    "q2_k": _define_type("kquant", 2, _split_q2_k, scales="16i1", low="64u1", factors="i4"),
    "q3_k": _define_type(
        "kquant",
        3,
        _split_q3_k,
        high="32u1",
        low="64u1",
        scales="8u1",
        scales_high="4u1",
        factors="i2",
    ),
    "q4_k": _define_type("kquant", 4, _split_q4_k, **_Q4_K_SCALES, low="128u1"),
    "q5_k": _define_type("kquant", 5, _split_q5_k, **_Q4_K_SCALES, high="32u1", low="128u1"),
    "q6_k": _define_type(
        "kquant", 6, _split_q6_k, low="128u1", high="64u1", scales="16i1", factors="i2"
    ),
    "iq4_nl": _define_type("iq4_nl", 4, _split_4_bit, scale="i2", low="16u1"),
    "iq4_xs": _define_type(
        "iq4_xs", 4, _split_iq4_xs, factors="i2", scales_high="2u1", scales="4u1", low="128u1"
    ),
    "mxfp4": _define_type("mxfp4", 4, _split_4_bit, scale="u1", low="16u1"),
}
