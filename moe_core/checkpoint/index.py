"""Indexes safetensors files: each tensor's file, byte offset, shape and dtype. Reads no values."""

from __future__ import annotations

import math
import os
import re
import stat
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple, Self

import ml_dtypes
import numpy as np

from moe_core.checkpoint.errors import CheckpointError, parse_json_object
from moe_core.checkpoint.text_files import read_text

MAX_JSON_BYTES = 100_000_000
"""The safetensors limit on the header size, applied to the shard index too."""

_SINGLE_FILE = "model.safetensors"
_MAX_NDIM, _MAX_TENSOR_BYTES = 32, 2**63 - 1

DTYPES = {
    "BOOL": np.dtype(bool),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
    "C64": np.dtype(np.complex64),
    **{f"{code.upper()}{8 * n}": np.dtype(f"{code}{n}") for code in "iu" for n in (1, 2, 4, 8)},
    **{f"F{8 * n}": np.dtype(f"f{n}") for n in (2, 4, 8)},
}
_SHARD = re.compile(r"(.*)-\d{5}-of-(\d{5})\.safetensors")


@dataclass(frozen=True)
class File:
    """A file's path and its identity when it was indexed, to detect later changes."""

    path: Path
    size: int
    modified_ns: int
    inode: int
    inode_changed_ns: int
    metadata: Mapping[str, Any] = field(default_factory=dict, compare=False)
    """The `__metadata__` of its safetensors header."""

    @classmethod
    def from_path(cls, path: Path) -> Self:
        if not path.exists():
            raise CheckpointError(path, "is missing")
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise CheckpointError(path, "is not a regular file")
        identity = status.st_ino, status.st_ctime_ns
        file = cls(path.absolute(), status.st_size, status.st_mtime_ns, *identity)
        if file.size < 1024 and path.read_bytes().startswith(b"version https://git-lfs"):
            raise CheckpointError(path, "is a Git LFS pointer, not weights; run `git lfs pull`")
        return file

    def check_unchanged(self, status: os.stat_result) -> None:
        # Neither test alone proves a replacement: exFAT and network drives assign a new inode
        # number after cache eviction, and a new hard link or mode changes the ctime.
        is_replaced = status.st_ino != self.inode and status.st_ctime_ns != self.inode_changed_ns
        if is_replaced or (status.st_size, status.st_mtime_ns) != (self.size, self.modified_ns):
            raise CheckpointError(self.path, "has changed since it was opened")


class Tensor(NamedTuple):
    """The location of a contiguous tensor in a file."""

    file: File
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype
    compute: Callable[[], np.ndarray] | None = None
    """If set, it returns the values, which derive from the stored ones. Experts never have it."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def select(self, index: int) -> Tensor:
        """Returns the location of `tensor[index]`."""
        offset = self.offset + index * (self.nbytes // self.shape[0])
        return Tensor(self.file, offset, self.shape[1:], self.dtype)


GGUF_INDEXES: dict[Path, dict[str, Tensor]] = {}
"""The tensors of each temporary directory that represents a GGUF model."""


def index_safetensors(directory: Path) -> dict[str, Tensor]:
    if directory in GGUF_INDEXES:
        return dict(GGUF_INDEXES[directory])
    return index_files(list_weight_files(directory))


def index_files(paths: Iterable[Path]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for path in paths:
        for name, tensor in _read_header(File.from_path(path)).items():
            if (other := tensors.setdefault(name, tensor)) is not tensor:
                raise CheckpointError(
                    path, f"holds {name}, as does {other.file.path.name}; keep only one of them"
                )
    return tensors


def index_remote_file(
    path: Path, metadata: Mapping[str, Any], entries: Mapping[str, Any]
) -> dict[str, Tensor]:
    """Indexes the header of a file that is not downloaded yet. The tensors cannot be read."""
    file = File(path, _MAX_TENSOR_BYTES, 0, 0, 0, metadata)
    return {name: _parse_entry(file, 0, name, entry) for name, entry in entries.items()}


def list_weight_files(directory: Path) -> list[Path]:
    """Returns the model's safetensors files, excluding stale shards that the index omits."""
    if not directory.is_dir():
        raise CheckpointError(directory, "is not a directory")
    present = {path.name for path in directory.glob("model*.safetensors")}
    names = _read_shard_index(directory)
    # mlx-lm downloads no other files, so auxiliary ones such as mtp.safetensors may be absent.
    names = {name for name in names if name.startswith("model") or (directory / name).exists()}
    # Converters often copy the source model's index, which then names none of their own files.
    if present and not any(os.path.lexists(directory / name) for name in names):
        names = present | _expand_shard_names(present)
    names |= present & {_SINGLE_FILE}  # transformers prefers it, so either may be the intended one.
    if not names:
        raise CheckpointError(directory, "holds no model*.safetensors to go with a config.json")
    return [directory / name for name in sorted(names)]


def _expand_shard_names(names: set[str]) -> set[str]:
    """Returns every shard name implied by names such as model-00002-of-00003.safetensors."""
    series = {match.groups() for match in map(_SHARD.fullmatch, names) if match}
    shard_names = set()
    for stem, count in series:
        shards = [f"{stem}-{n:05}-of-{count}.safetensors" for n in range(int(count) + 1)]
        shard_names |= set(shards[:-1] if shards[0] in names else shards[1:])
    return shard_names


def _read_shard_index(directory: Path) -> set[str]:
    if not (path := directory / f"{_SINGLE_FILE}.index.json").exists():
        return set()
    if File.from_path(path).size > MAX_JSON_BYTES:
        raise CheckpointError(path, f"is over the limit of {MAX_JSON_BYTES} bytes")
    weight_map = parse_json_object(path, read_text(path), "is not a valid index").get("weight_map")
    if not isinstance(weight_map, dict) or not all(type(n) is str for n in weight_map.values()):
        raise CheckpointError(path, "has no weight_map from tensors to files")
    names = set(weight_map.values())
    for name in names:
        # Only the name is checked, since Hugging Face cache entries link out of the directory.
        # Windows path rules treat both slash and backslash as separators.
        if (parsed := PureWindowsPath(name)).anchor or ".." in parsed.parts or "\0" in name:
            raise CheckpointError(path, f"names {name!r}, which is outside its directory")
    return names


def _read_header(file: File) -> dict[str, Tensor]:
    with file.path.open("rb") as stream:
        length = int.from_bytes(stream.read(8), "little")
        if length > MAX_JSON_BYTES:
            raise CheckpointError(
                file.path, f"has a header of {length} bytes, over the limit of {MAX_JSON_BYTES}"
            )
        if 8 + length > file.size:
            raise CheckpointError(file.path, "is truncated within its header")
        entries = parse_json_object(file.path, stream.read(length), "has a corrupt header")
    if not isinstance(metadata := entries.pop("__metadata__", None) or {}, dict):
        raise CheckpointError(file.path, "has a corrupt header: __metadata__ is not a JSON object")
    file = replace(file, metadata=metadata)
    tensors = {name: _parse_entry(file, 8 + length, name, entry) for name, entry in entries.items()}
    extents = sorted((t.offset, t.nbytes, name) for name, t in tensors.items() if t.nbytes)
    for (offset, size, name), (next_offset, _, next_name) in pairwise(extents):
        if offset + size > next_offset:
            raise CheckpointError(
                file.path, f"has a corrupt header: the data of {name} and {next_name} overlap"
            )
    return tensors


def _parse_entry(file: File, data_start: int, name: str, entry: Any) -> Tensor:
    match entry:
        case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [begin, end]} if all(
            type(n) is int and n >= 0 for n in (*shape, begin, end)
        ):
            if dtype not in DTYPES:
                raise CheckpointError(file.path, f"holds {name} in the unknown type {dtype}")
            if not _is_addressable(shape, DTYPES[dtype]):
                raise CheckpointError(
                    file.path,
                    f"has a corrupt header entry for {name}: its shape exceeds {_MAX_NDIM} "
                    f"dimensions or {_MAX_TENSOR_BYTES} bytes",
                )
            tensor = Tensor(file, data_start + begin, tuple(shape), DTYPES[dtype])
            if tensor.nbytes == end - begin:
                if data_start + end > file.size:
                    raise CheckpointError(
                        file.path,
                        f"is truncated: it has {file.size} bytes but {name} ends at "
                        f"{data_start + end}",
                    )
                return tensor
    raise CheckpointError(file.path, f"has a corrupt header entry for {name}")


def _is_addressable(shape: list[int], dtype: np.dtype) -> bool:
    # Multiplying unbounded integers takes quadratic time, so bound the factors first.
    if len(shape) > _MAX_NDIM or max(shape, default=0) > _MAX_TENSOR_BYTES:
        return False
    # NumPy also rejects an empty array whose other dimensions overflow.
    return math.prod(filter(None, shape)) * dtype.itemsize <= _MAX_TENSOR_BYTES
