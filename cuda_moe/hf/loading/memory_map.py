"""Memory-maps a checkpoint's tensors as torch tensors, which are read on first access."""

import ctypes
import mmap
import os
import sys
import weakref
from collections.abc import Mapping
from typing import Any

import torch

from cuda_moe.interop import from_numpy
from moe_core.checkpoint.index import File, Tensor

# Before Python 3.13, `mmap.mmap` keeps a descriptor open per file and lacks this flag.
_MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)


def map_tensors(tensors: Mapping[str, Tensor]) -> dict[str, torch.Tensor]:
    buffers = {file: _map_file(file) for file in {tensor.file for tensor in tensors.values()}}
    return {name: _view_tensor(buffers[tensor.file], tensor) for name, tensor in tensors.items()}


def _map_file(file: File) -> Any:
    """safetensors would reserve memory for the whole file, which may exceed physical memory."""
    protection, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_NORESERVE
    with file.path.open("rb") as stream:
        file.check_unchanged(os.fstat(stream.fileno()))
        address = _libc.mmap(None, file.size, protection, flags, stream.fileno(), 0)
        if address == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(file.path))
    buffer = (ctypes.c_char * file.size).from_address(address)
    weakref.finalize(buffer, _libc.munmap, address, file.size).atexit = False
    return buffer


def _view_tensor(buffer: Any, tensor: Tensor) -> torch.Tensor:
    dtype, count = getattr(torch, tensor.dtype.name), tensor.nbytes // tensor.dtype.itemsize
    if not count:
        return torch.empty(tensor.shape, dtype=dtype)
    if tensor.compute is not None:
        return from_numpy(tensor.compute())
    flat = torch.frombuffer(buffer, dtype=dtype, count=count, offset=tensor.offset)
    return flat.view(tensor.shape)
