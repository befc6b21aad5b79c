"""Parses a GGUF header: its metadata, and each tensor's type and location.

`gguf.GGUFReader` takes seconds for a vocabulary, needs the whole file, and does not terminate if
an array's length is corrupt.
"""

import math
import struct
from dataclasses import dataclass
from itertools import dropwhile, pairwise
from pathlib import Path
from typing import IO, Any, NamedTuple

import ml_dtypes
import numpy as np

from moe_core.checkpoint.errors import CheckpointError
from moe_core.gguf.blocks import BLOCK_TYPES

FLOAT_TYPES = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}

_TYPE_NAMES = {
    **dict(enumerate(("f32", "f16", "q4_0", "q4_1"))),
    **dict(enumerate(("q5_0", "q5_1", "q8_0", "q8_1", "q2_k", "q3_k", "q4_k", "q5_k", "q6_k"), 6)),
    **dict(enumerate(("q8_k", "iq2_xxs", "iq2_xs", "iq3_xxs", "iq1_s", "iq4_nl", "iq3_s"), 15)),
    **dict(enumerate(("iq2_s", "iq4_xs", "i8", "i16", "i32", "i64", "f64", "iq1_m", "bf16"), 22)),
    **dict(enumerate(("tq1_0", "tq2_0"), 34)),
    **dict(enumerate(("mxfp4", "nvfp4", "q1_0", "q2_0", "f8_e4m3"), 39)),
}
_STRING, _ARRAY = 8, 9
_SCALAR_CODES = dict(zip((*range(8), 10, 11, 12), "BbHhIif?Qqd", strict=True))
_MAX_HEADER_BYTES = 100_000_000
_MAX_NDIM = 4


class Entry(NamedTuple):
    """A stored tensor. A quantized one is uint8, and its last dimension counts bytes."""

    type_name: str
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype


@dataclass
class _Parser:
    path: Path
    stream: IO[bytes]
    size: int
    position: int = 0

    def read_bytes(self, count: int) -> bytes:
        self.position += count
        if self.position > min(self.size, _MAX_HEADER_BYTES):
            raise CheckpointError(self.path, "is truncated or corrupt within its header")
        return self.stream.read(count)

    def read_scalar(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.read_bytes(struct.calcsize(code)))[0]

    def read_string(self) -> str:
        return self.read_bytes(self.read_scalar("Q")).decode(errors="replace")

    def read_value(self, key: str) -> Any:
        value_type, count = self.read_scalar("I"), 1
        if is_array := value_type == _ARRAY:
            value_type, count = self.read_scalar("I"), self.read_scalar("Q")
        if value_type == _STRING:
            values = [self.read_string() for _ in range(count)]
        elif code := _SCALAR_CODES.get(value_type):
            values = np.frombuffer(self.read_bytes(count * struct.calcsize(code)), code).tolist()
        else:
            raise CheckpointError(self.path, f"has the unsupported type {value_type} for {key!r}")
        return values if is_array else values[0]

    def read_entry(self, name: str) -> Entry:
        if not 0 < (ndim := self.read_scalar("I")) <= _MAX_NDIM:
            raise CheckpointError(self.path, f"gives {name!r} {ndim} dimensions")
        *rows, columns = reversed([self.read_scalar("Q") for _ in range(ndim)])
        rows = list(dropwhile(lambda size: size == 1, rows))  # llama-quantize pads to four axes.
        type_id, offset = self.read_scalar("I"), self.read_scalar("Q")
        type_name = _TYPE_NAMES.get(type_id, str(type_id))
        if type_name in FLOAT_TYPES:
            return Entry(type_name, offset, (*rows, columns), np.dtype(FLOAT_TYPES[type_name]))
        if (block := BLOCK_TYPES.get(type_name)) is None:
            raise CheckpointError(
                self.path,
                f"holds {name!r} in the unsupported type {type_name.upper()}. The supported types "
                f"are {', '.join([*BLOCK_TYPES, *FLOAT_TYPES]).upper()}",
            )
        block_count, remainder = divmod(columns, block.weight_count)
        if remainder:
            cause = (
                f"has rows of {columns} in {name!r}, which are not whole {type_name.upper()} blocks"
            )
            raise CheckpointError(self.path, cause)
        shape = (*(rows or [1]), block_count * block.dtype.itemsize)
        return Entry(type_name, offset, shape, np.dtype(np.uint8))


def read_header(
    path: Path, stream: IO[bytes], size: int
) -> tuple[dict[str, Any], dict[str, Entry]]:
    """Returns the metadata and the tensors of a file of `size` bytes. `path` is for messages."""
    parser = _Parser(path, stream, size)
    if size < 4 or parser.read_bytes(4) != b"GGUF":
        raise CheckpointError(path, "is neither a directory nor a GGUF file")
    if (version := parser.read_scalar("I")) not in (2, 3):
        raise CheckpointError(path, f"has GGUF version {version}, expected little-endian 2 or 3")
    tensor_count, key_count = parser.read_scalar("Q"), parser.read_scalar("Q")

    def read_items(count: int, read_item: Any) -> dict[str, Any]:
        items = {}
        for _ in range(count):
            if (name := parser.read_string()) in items:
                raise CheckpointError(path, f"has two header entries named {name!r}")
            items[name] = read_item(name)
        return items

    metadata = read_items(key_count, parser.read_value)
    entries = read_items(tensor_count, parser.read_entry)
    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1:
        raise CheckpointError(path, f"sets general.alignment to {alignment!r}")
    data_start = parser.position + -parser.position % alignment
    entries = {name: e._replace(offset=data_start + e.offset) for name, e in entries.items()}
    extents = sorted((entry.offset, name) for name, entry in entries.items())
    for (offset, name), (next_offset, next_name) in pairwise([*extents, (size, "")]):
        byte_count = math.prod(entries[name].shape) * entries[name].dtype.itemsize
        if offset + byte_count > size:
            cause = f"it has {size} bytes but {name!r} ends at {offset + byte_count}"
            raise CheckpointError(path, f"is truncated: {cause}")
        if not byte_count or offset % alignment or offset + byte_count > next_offset:
            cause = f"{name!r} is empty, is misaligned or overlaps {next_name!r}"
            raise CheckpointError(path, f"has a corrupt header: {cause}")
    return metadata, entries
