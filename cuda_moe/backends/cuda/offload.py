"""Pinned host memory, and the kernels that copy experts from it into GPU slots."""

import ctypes
import math
import mmap
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from cuda.bindings import driver
from torch import Tensor

from cuda_moe.backends.cuda.codegen import WARP_SIZE, Kernel, ceil_div, create_kernel, name_members
from cuda_moe.backends.cuda.runtime import Launcher, get_device
from moe_core.offload.cache import DECAYS, GAINS

ArrayPairs = Sequence[tuple[Tensor, Tensor]]
"""Each weight array in host memory and on the GPU, as bytes with one row per slot."""

# Enough reads in flight to saturate PCIe. Four times as many made copies a tenth slower.
_COPY_WARPS = 128
_FETCH_BLOCKS = 16
"""An upload instead spreads its warps over all SMs, because its stores may be narrow."""
_READ_ALIGNMENT = 16

_SHARES_ADDRESSES = (
    driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM
)

_Deleter = Callable[[], object]
_pending_frees: list[tuple[_Deleter, torch.device]] = []


def allocate_pinned(size: int, device: torch.device, is_for_disk: bool = False) -> np.ndarray:
    """Returns `size` bytes that kernels can read. torch would round up to a power of two.

    `is_for_disk` requires Linux.
    """
    _free_pinned()
    padded_size = _READ_ALIGNMENT * ceil_div(size, _READ_ALIGNMENT)
    with get_device(device.index):
        _, handle = driver.cuCtxGetDevice()
        if is_for_disk and driver.cuDeviceGetAttribute(_SHARES_ADDRESSES, handle)[1]:
            status, address, deleter = _register_huge_pages(padded_size)
        else:
            status, address = driver.cuMemHostAlloc(padded_size, driver.CU_MEMHOSTALLOC_DEVICEMAP)
            deleter = partial(driver.cuMemFreeHost, address)
    if status:
        raise OSError(f"[ExpertStore] Cannot pin host memory ({status.name}). Lower host_memory.")
    memory = (ctypes.c_uint8 * size).from_address(address)
    weakref.finalize(memory, _free_pinned, (deleter, device)).atexit = False
    return np.frombuffer(memoryview(memory), np.uint8)


def _register_huge_pages(size: int) -> tuple[Any, int, _Deleter]:
    """Disk reads are faster into huge pages than into the driver's small ones."""
    pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with suppress(OSError):  # Linux can be built without huge pages.
        pages.madvise(mmap.MADV_HUGEPAGE)
    address = np.frombuffer(pages, np.uint8).ctypes.data
    [status] = driver.cuMemHostRegister(address, size, driver.CU_MEMHOSTREGISTER_DEVICEMAP)

    def unregister_pages() -> None:
        driver.cuMemHostUnregister(address)
        pages.close()

    return status, address, unregister_pages


def _free_pinned(*allocations: tuple[_Deleter, torch.device]) -> None:
    """Freeing would invalidate a graph capture, so it is deferred until none is in progress."""
    _pending_frees.extend(allocations)
    with suppress(IndexError):  # Other threads also pop.
        while not torch.cuda.is_current_stream_capturing():
            deleter, device = _pending_frees.pop()
            torch.cuda.synchronize(device)
            with get_device(device.index):
                deleter()


def upload_experts(arrays: ArrayPairs, copies: Tensor) -> None:
    """Each row of the int32 tensor `copies` is a host slot and the GPU slot to copy it to."""
    kernel, fields = _configure_upload(len(arrays)), _get_array_arguments(arrays)
    launcher = Launcher([copies], None)  # The copies depend on the ids, so they are not recorded.
    with launcher.device:
        launcher.launch(kernel, _COPY_WARPS, copies=copies, copy_count=len(copies), arrays=fields)


class ExpertFetcher:
    """The state of the `fetch_experts` kernel, which looks up, evicts and copies experts."""

    def __init__(self, shape: tuple[int, int], slot_count: int, device: torch.device) -> None:
        """`shape` is the number of layers and the number of experts in each."""
        self.expert_to_slot = torch.full(shape, -1, dtype=torch.int32, device=device)
        self.slot_to_expert = self.expert_to_slot.new_full((slot_count,), -1)
        self.access_frequency = torch.zeros(*shape, 2, dtype=torch.float32, device=device)
        self.counters = torch.zeros(5, dtype=torch.int64, device=device)

    def run_passes(
        self,
        launcher: Launcher,
        arrays: ArrayPairs,
        ids: Tensor,
        layer: int,
        capacity: int,
        counts_tokens: bool,
        is_decode: bool,
    ) -> Iterator[Tensor]:
        """The host does not read `ids`, so each pass covers a range of `capacity` experts."""
        (layer_count, expert_count), slot_map = (
            self.expert_to_slot.shape,
            self.expert_to_slot[layer],
        )
        tables = vars(self)  # Named and ordered as the kernel's fields.
        constants = *tables.values(), *(tensor for pair in arrays for tensor in pair), slot_map
        launcher.recorder.add_constants(constants)
        pass_size, pass_map = expert_count if ids.numel() <= capacity else capacity, None
        if pass_size < expert_count:
            launcher.recorder.stop()  # The copies take longer than planning does.
            slot_map = pass_map = launcher.allocate(expert_count, torch.int32)
        fields = _get_array_arguments(arrays)
        for first_id in range(0, expert_count, pass_size):
            launcher.launch(
                _configure_fetch(len(arrays), expert_count, ids.dtype),
                _FETCH_BLOCKS,
                ids=ids,
                pair_count=ids.numel(),
                layer=layer,
                layer_count=layer_count,
                slot_count=len(self.slot_to_expert),
                counted_tokens=math.prod(ids.shape[:-1]) if counts_tokens and first_id == 0 else 0,
                is_decode=is_decode,
                first_id=first_id,
                end_id=min(first_id + pass_size, expert_count),
                pass_map=pass_map,
                **tables,
                arrays=fields,
            )
            yield slot_map


def _get_array_arguments(arrays: ArrayPairs) -> tuple[dict[str, Any], ...]:
    return tuple(
        dict(host=host, host_stride=host.stride(0), device=slots, bytes=slots.stride(0))
        for host, slots in arrays
    )


@cache
def _configure_upload(array_count: int) -> Kernel:
    header = "offload/upload_experts"
    return create_kernel("upload_experts", header, WARP_SIZE, enable_pdl=False, kArrays=array_count)


@cache
def _configure_fetch(array_count: int, expert_count: int, ids: torch.dtype) -> Kernel:
    names = "kArrays kExperts Id kFastDecay kSlowDecay kFastGain kSlowGain"
    policy = *DECAYS.tolist(), *GAINS.tolist()
    config = name_members(names, array_count, expert_count, ids, *policy)
    threads = WARP_SIZE * _COPY_WARPS // _FETCH_BLOCKS
    return create_kernel("fetch_experts", "offload/fetch_experts", threads, **config)
