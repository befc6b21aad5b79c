"""Reads tensors into memory that the caller owns."""

import ctypes
import errno
import os
import sys
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property, partial

import numpy as np

from moe_core.checkpoint.errors import CheckpointError
from moe_core.checkpoint.index import File, Tensor
from moe_core.io import aio
from moe_core.io.alignment import (
    BLOCK_BYTES,
    REQUIRED,
    Buffer,
    Copy,
    Read,
    coalesce_reads,
    plan_bounce_reads,
    remove_overlaps,
)
from moe_core.lazy_imports import LazyModule

fcntl = LazyModule("fcntl")  # Windows has none.

# To bypass the page cache, Linux has a flag and macOS a command. Both need aligned reads: Linux
# rejects any other, and macOS serves it through the cache.
_O_DIRECT = getattr(os, "O_DIRECT", 0)
_F_NOCACHE = fcntl.F_NOCACHE if sys.platform == "darwin" else 0
_SHORT_COPY_BYTES = 128 << 10
_MAX_BUFFERS, _MAX_READ_BYTES = 512, 1 << 30
"""Per system call. macOS rejects a read of over 2 GB."""

_UnboundedArray = ctypes.c_ubyte * sys.maxsize
"""One type for all views, because ctypes would create a class for each size."""

_ReadFunction = Callable[[int, bool], None]
"""Takes a descriptor and whether it bypasses the page cache."""


class Reader:
    """One thread's file reader. With a `bounce_buffer`, it bypasses the page cache.

    All readers share the GIL, so they work on addresses, which are cheaper than memoryviews.
    """

    def __init__(self, bounce_buffer: np.ndarray | None = None) -> None:
        self._bounce_buffer = buffer = bounce_buffer
        self._bounce_range = None if buffer is None else (buffer.ctypes.data, buffer.nbytes)

    def read_arrays(self, tensors: dict[str, Tensor]) -> dict[str, np.ndarray]:
        arrays = {
            n: t.compute() if t.compute else np.empty(t.shape, t.dtype) for n, t in tensors.items()
        }
        by_file: dict[File, list[Read]] = defaultdict(list)
        for name, tensor in tensors.items():
            if tensor.compute is None:
                by_file[tensor.file].append(
                    (tensor.offset, tensor.nbytes, arrays[name].ctypes.data)
                )
        for file, reads in by_file.items():
            self.read(file, sorted(reads))
        return arrays

    def read(self, file: File, reads: list[Read]) -> None:
        """`reads` are sorted by offset. The caller keeps their target memory alive."""
        self._read_file(file, partial(self._read_extents, reads))

    def read_padded(self, file: File, requests: np.ndarray) -> None:
        """Each row of `requests` is from `create_padded_request`, or an aligned read."""
        requests, copies = remove_overlaps(requests)
        self._read_file(file, partial(self._read_blocks, requests))
        _run_copies(copies)

    def _read_file(self, file: File, read: _ReadFunction) -> None:
        is_direct = self._bounce_range is not None
        try:
            try:
                self._open_and_read(file, read, is_direct)
            except OSError as error:
                # Some file systems lack O_DIRECT, or require a larger alignment than BLOCK_BYTES.
                if not is_direct or error.errno != errno.EINVAL:
                    raise
                self._open_and_read(file, read, False)
        except CheckpointError:
            raise
        except (OSError, EOFError) as error:
            cause = getattr(error, "strerror", error)
            raise CheckpointError(file.path, f"could not be read: {cause}") from error

    def _open_and_read(self, file: File, read: _ReadFunction, is_direct: bool) -> None:
        """Keeps no descriptor, because a checkpoint can have more files than RLIMIT_NOFILE."""
        descriptor = os.open(file.path, os.O_RDONLY | _O_DIRECT * is_direct)
        try:
            if is_direct and _F_NOCACHE:
                fcntl.fcntl(descriptor, _F_NOCACHE, 1)
            try:
                read(descriptor, is_direct)
            finally:  # After the read, to detect a concurrent write too.
                file.check_unchanged(os.fstat(descriptor))
        finally:
            os.close(descriptor)

    def _read_extents(self, reads: list[Read], descriptor: int, is_direct: bool) -> None:
        extents = coalesce_reads(reads)
        if is_direct and self._bounce_range:
            for requests, copies in plan_bounce_reads(extents, *self._bounce_range):
                self._read_blocks(np.array(requests), descriptor, is_direct)
                _run_copies(copies)
        else:
            for extent in extents:
                _read_fully(descriptor, *extent, 1)

    def _read_blocks(self, requests: np.ndarray, descriptor: int, is_direct: bool) -> None:
        """`preadv` repeats each request that AIO did not complete, and raises its error."""
        alignment = BLOCK_BYTES if is_direct else 1
        for start in range(0, len(requests), aio.QUEUE_DEPTH):
            batch = requests[start : start + aio.QUEUE_DEPTH]
            if is_direct and len(batch) > 1:
                byte_counts = self._queue.read_batch(descriptor, batch[:, :REQUIRED])
                batch = batch[byte_counts < batch[:, REQUIRED]]
            for offset, size, address, required in batch.tolist():
                _read_fully(descriptor, offset, offset + required, [(address, size)], alignment)

    @cached_property
    def _queue(self) -> aio.AioQueue:
        return aio.AioQueue()


def _view_memory(address: int, size: int) -> memoryview:
    return memoryview(_UnboundedArray.from_address(address)).cast("B")[:size]


def _read_fully(
    descriptor: int, offset: int, end: int, targets: list[Buffer], alignment: int
) -> None:
    """Resumes a short read at a multiple of `alignment`."""
    buffers = [_view_memory(*target) for target in targets]
    while True:
        is_large = end - offset >= _MAX_READ_BYTES
        batch = [buffers[0][:_MAX_READ_BYTES]] if is_large else buffers[:_MAX_BUFFERS]
        count = os.preadv(descriptor, batch, offset)
        if offset + count >= end:
            return
        if not (count := count // alignment * alignment):
            raise EOFError(f"unexpected EOF, expected {end - offset} bytes at offset {offset}")
        offset += count
        while count >= len(buffers[0]):
            count -= len(buffers.pop(0))
        buffers[0] = buffers[0][count:]


def _run_copies(copies: list[Copy]) -> None:
    for source, target, size in copies:
        _copy_bytes(_view_memory(source, size), _view_memory(target, size))


def _copy_bytes(source: memoryview, target: memoryview) -> None:
    if len(target) < _SHORT_COPY_BYTES:
        target[:] = source  # NumPy would release the GIL, and reacquiring it takes longer.
    else:
        # As fast as an assignment, whose memcpy is up to five times slower on AMD processors when
        # the target's page offset is a few bytes above the source's.
        np.positive(np.asarray(source), out=np.asarray(target))
