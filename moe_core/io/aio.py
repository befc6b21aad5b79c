"""Linux native AIO, with which one thread keeps many reads in flight. Python has no binding."""

import ctypes
import errno
import platform
import sys
import weakref
from ctypes import addressof, c_long

import numpy as np

QUEUE_DEPTH = 128

_SYSCALL_NUMBERS = {"x86_64": (206, 207, 208, 209), "aarch64": (0, 1, 4, 2)}
"""io_setup, io_destroy, io_getevents and io_submit."""
IS_SUPPORTED = sys.platform == "linux" and platform.machine() in _SYSCALL_NUMBERS

if IS_SUPPORTED:
    _libc = ctypes.CDLL(None, use_errno=True)


def _syscall(*arguments: int) -> int:
    return int(_libc.syscall(*map(c_long, arguments)))


class AioQueue:
    """One thread's AIO context. If AIO is unavailable, every read returns 0 bytes."""

    def __init__(self) -> None:
        context = c_long()
        if IS_SUPPORTED:
            numbers = _SYSCALL_NUMBERS[platform.machine()]
            io_setup, io_destroy, self._io_getevents, self._io_submit = numbers
            if _syscall(io_setup, QUEUE_DEPTH, addressof(context)) == 0:
                weakref.finalize(self, _syscall, io_destroy, context.value).atexit = False
        self._context = context.value
        # `struct iocb` has a tag in word 0, the descriptor in the upper half of word 2, and then
        # the address, size and offset. Zeros elsewhere select IOCB_CMD_PREAD.
        self._iocbs = iocbs = np.zeros((QUEUE_DEPTH, 8), np.int64)
        iocbs[:, 0] = np.arange(QUEUE_DEPTH)
        self._pointers = iocbs.ctypes.data + iocbs.strides[0] * np.arange(QUEUE_DEPTH)
        # `struct io_event` has the tag in word 0, and the number of bytes read in word 2.
        self._events = np.zeros((QUEUE_DEPTH, 4), np.int64)
        self._addresses = self._pointers.ctypes.data, self._events.ctypes.data

    def read_batch(self, descriptor: int, reads: np.ndarray) -> np.ndarray:
        """Takes up to `QUEUE_DEPTH` rows of (offset, size, address). Returns their byte counts."""
        byte_counts, (pointers, events) = np.zeros(len(reads), np.int64), self._addresses
        if not self._context:
            return byte_counts
        self._iocbs[:, 2] = descriptor << 32
        self._iocbs[: len(reads), 5:2:-1] = reads
        pending = _syscall(self._io_submit, self._context, len(reads), pointers)
        while pending > 0:
            completed = _syscall(self._io_getevents, self._context, pending, pending, events, 0)
            if completed > 0:
                byte_counts[self._events[:completed, 0]] = self._events[:completed, 2]
                pending -= completed
            elif completed < 0 and (code := ctypes.get_errno()) != errno.EINTR:
                raise OSError(code, errno.errorcode[code])
        return byte_counts
