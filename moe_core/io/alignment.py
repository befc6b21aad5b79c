"""Converts reads into block-aligned requests, which direct I/O requires.

A *padded buffer* has the same offset within a block as its data has in the file, and one block of
padding, so whole blocks can be read into it. A read whose offset, size and address are all
aligned needs none. Any other target is filled through a bounce buffer.
"""

from collections.abc import Callable, Iterator
from itertools import repeat

import numpy as np

Read = tuple[int, int, int]
"""A file offset, a size and a target address."""
Request = tuple[int, int, int, int]
"""A block-aligned `Read`, and how many of its bytes are required: the last block may be partial."""
OFFSET, SIZE, ADDRESS, REQUIRED = range(4)
"""The columns of a table of reads or requests."""

Buffer = tuple[int, int]
"""An address and a size."""
Extent = tuple[int, int, list[Buffer]]
"""The start and end of a contiguous range of a file, and the buffers that receive it, in order."""
Copy = tuple[int, int, int]
"""A source address, a target address and a size."""

BLOCK_BYTES, _HUGE_PAGE_BYTES = 4096, 2 << 20
MIN_BOUNCE_BYTES, MAX_BOUNCE_BYTES = 2 * BLOCK_BYTES, 4 << 20


def coalesce_reads(reads: list[Read]) -> list[Extent]:
    """Merges reads that are adjacent in the file, because a few large reads are faster."""
    extents: list[Extent] = []
    for offset, size, address in reads:
        if size:
            is_adjacent = extents and extents[-1][1] == offset
            start, _, targets = extents.pop() if is_adjacent else (offset, 0, [])
            targets.append((address, size))
            extents.append((start, offset + size, targets))
    return extents


def create_padded_request(offset: int, size: int, address: int) -> Request:
    """Returns the request that fills the padded buffer at `address`."""
    margin = offset % BLOCK_BYTES
    return offset - margin, size + BLOCK_BYTES, address - margin, size + margin


def remove_overlaps(padded: np.ndarray) -> tuple[np.ndarray, list[Copy]]:
    """Reads a block that two consecutive padded requests share only once, and then copies it.

    The requests become adjacent, so that the kernel can merge them.
    """
    offsets, sizes = padded[:, OFFSET], padded[:, SIZE]
    [overlapping] = (offsets[1:] - offsets[:-1] == sizes[:-1] - BLOCK_BYTES).nonzero()
    if not overlapping.size:
        return padded, []
    addresses, requests = padded[:, ADDRESS], padded.copy()
    requests[overlapping, REQUIRED] = sizes[overlapping]
    requests[overlapping + 1] += BLOCK_BYTES, -BLOCK_BYTES, BLOCK_BYTES, -BLOCK_BYTES
    sources, targets = (addresses + sizes - BLOCK_BYTES)[overlapping], addresses[overlapping + 1]
    return requests, [*zip(sources.tolist(), targets.tolist(), repeat(BLOCK_BYTES))]


def plan_bounce_reads(
    extents: list[Extent], bounce_address: int, capacity: int
) -> Iterator[tuple[list[Request], list[Copy]]]:
    """Yields batches of requests that fit the bounce buffer, each with the copies out of it."""
    requests: list[Request] = []
    copies: list[Copy] = []
    used = 0
    for offset, end, targets in extents:
        while offset < end:
            start = _align_down(offset)
            size = min(capacity - used, _align_down(end + BLOCK_BYTES - 1) - start)
            stop = min(end, start + size)
            requests.append((start, size, bounce_address + used, stop - start))
            copies += _scatter_bytes(bounce_address + used + offset - start, stop - offset, targets)
            offset, used = stop, used + size
            if used == capacity:
                yield requests, copies
                requests, copies, used = [], [], 0
    yield requests, copies


def _scatter_bytes(source: int, size: int, targets: list[Buffer]) -> Iterator[Copy]:
    """Yields the copies that fill the first `size` bytes of `targets`, and removes those bytes."""
    while size:
        target, capacity = targets[0]
        count = min(size, capacity)
        yield source, target, count
        source, size = source + count, size - count
        targets[:1] = [(target + count, capacity - count)] if capacity > count else []


def _align_down(offset: int) -> int:
    return offset // BLOCK_BYTES * BLOCK_BYTES


def allocate_aligned_rows(
    allocate: Callable[[int], np.ndarray], count: int, size: int, alignment: int = BLOCK_BYTES
) -> np.ndarray:
    """Returns `[count, size]` bytes from `allocate` that start at a multiple of `alignment`."""
    memory = allocate(count * size + alignment)
    return memory[-memory.ctypes.data % alignment :][: count * size].reshape(count, size)


def allocate_bounce_buffers(count: int, size: int) -> np.ndarray:
    """Uses one allocation, which NumPy backs with huge pages. Reads into those are much faster."""
    size = _align_down(size)
    alignment = _HUGE_PAGE_BYTES if count * size >= _HUGE_PAGE_BYTES else BLOCK_BYTES
    return allocate_aligned_rows(lambda total: np.empty(total, np.uint8), count, size, alignment)
