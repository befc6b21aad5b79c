"""Divides the reads that fill a layer's slots into tasks for the reader threads."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise

import numpy as np

from moe_core.checkpoint.index import File
from moe_core.io import aio
from moe_core.io.alignment import (
    ADDRESS,
    BLOCK_BYTES,
    OFFSET,
    REQUIRED,
    SIZE,
    Read,
    create_padded_request,
)
from moe_core.io.reader import Reader
from moe_core.io.workers import ReadTask
from moe_core.offload.load_plan import PlannedMatrix, SlotMemory

_MIN_TASK_BYTES, _MAX_TASK_BYTES = 1 << 20, 16 << 20
"""Approximate. Python overhead dominates smaller tasks; larger ones report progress too rarely."""
_SEEK_BYTES = 128 << 10
"""A nonsequential read costs about as much as this many additional bytes."""
_FILE, _STRIDE, _COLUMN_COUNT = range(REQUIRED + 1, REQUIRED + 4)


class ReadPlanner:
    """Precomputes one layer's reads, because the disk is idle while a call plans them."""

    def __init__(
        self, matrices: Sequence[PlannedMatrix], memory: SlotMemory, is_direct: bool
    ) -> None:
        self._memory = memory  # The table holds only its addresses.
        self._converted = [(matrix, plan) for matrix, plan in matrices if plan.staging_bytes]
        file_indices: dict[File, int] = {}
        rows = []
        for matrix, plan in matrices:
            for key, locations in plan.locate_arrays(matrix).items():
                array = memory[key]
                address = np.asarray(array.view_slot(0)).ctypes.data
                for file, offset in locations:
                    read = offset, array.size, address
                    if array.is_padded_for(offset):
                        request = create_padded_request(*read)
                    else:
                        is_aligned = math.gcd(*read, array.stride) % BLOCK_BYTES == 0
                        request = *read, array.size * (is_direct and is_aligned)
                    file_index = file_indices.setdefault(file, len(file_indices))
                    rows.append((*request, file_index, array.stride))
        self._files, expert_count = list(file_indices), len(matrices[0][0].experts)
        self._table = np.array(rows, np.int64).reshape(-1, expert_count, _COLUMN_COUNT)
        """Per array and expert: a `Request` for slot 0, a file index and the slot stride. An
        array that needs a bounce buffer has a `Read` and a zero instead of the request."""
        self._is_all_padded = bool(self._table[..., REQUIRED].all())

    def create_tasks(
        self, experts: np.ndarray, slots: np.ndarray, thread_count: int
    ) -> Iterator[ReadTask]:
        selected = self._table.take(experts, axis=1)
        selected[..., ADDRESS] += selected[..., _STRIDE] * slots
        table = selected.reshape(-1, _COLUMN_COUNT)
        padded = table if self._is_all_padded else table[table[:, REQUIRED] > 0]
        for file_index, requests in _batch_padded_requests(padded, thread_count):
            file = self._files[file_index]
            yield ReadTask(partial(self._read_padded, file, requests), [file])
        if len(padded) < len(table):
            for file_index, reads in _batch_reads(table[table[:, REQUIRED] == 0], thread_count):
                file = self._files[file_index]
                yield ReadTask(partial(self._read_unpadded, file, reads), [file])
        for expert, slot in zip(experts.tolist(), slots.tolist(), strict=True):
            for matrix, plan in self._converted:
                convert = partial(plan.convert_expert, matrix, expert, self._memory, slot)
                yield ReadTask(convert, [tensor.file for tensor in matrix.experts[expert].values()])

    # These are methods so that a running task keeps the target memory alive.
    def _read_padded(self, file: File, requests: np.ndarray, reader: Reader) -> int:
        reader.read_padded(file, requests)
        rows = requests.tolist()
        return sum([size - BLOCK_BYTES * (required < size) for _, size, _, required in rows])

    def _read_unpadded(self, file: File, reads: list[Read], reader: Reader) -> int:
        reader.read(file, reads)
        return sum([size for _, size, _ in reads])


def _batch_padded_requests(
    table: np.ndarray, thread_count: int
) -> Iterator[tuple[int, np.ndarray]]:
    """With AIO, one thread keeps many reads in flight, and more would contend for the GIL."""
    min_batch_count = 1 if aio.IS_SUPPORTED else thread_count
    for index in (files := set(table[:, _FILE].tolist())):
        requests = table[table[:, _FILE] == index, :_FILE] if len(files) > 1 else table[:, :_FILE]
        batch_count = max(min_batch_count, round(sum(requests[:, SIZE].tolist()) / _MAX_TASK_BYTES))
        batch_size = -(-len(requests) // batch_count)
        for start in range(0, len(requests), batch_size):
            yield index, requests[start : start + batch_size]


def _batch_reads(table: np.ndarray, thread_count: int) -> Iterator[tuple[int, list[Read]]]:
    """Yields batches of similar cost. Adjacent reads stay together, so they can be coalesced."""
    table = table[np.lexsort((table[:, OFFSET], table[:, _FILE]))]
    files, offsets, sizes = table[:, _FILE], table[:, OFFSET], table[:, SIZE]
    costs = sizes + _SEEK_BYTES
    batch_cost = min(_MAX_TASK_BYTES, max(_MIN_TASK_BYTES, int(costs.sum()) // thread_count + 1))
    costs[1:] -= _SEEK_BYTES * (offsets[1:] == (offsets + sizes)[:-1])
    batch_ids = files + (costs.cumsum() - costs) // batch_cost  # Either term starts a new batch.
    starts = (batch_ids[1:] != batch_ids[:-1]).nonzero()[0] + 1
    reads = table[:, :REQUIRED].tolist()
    for start, end in pairwise([0, *starts.tolist(), len(reads)]):
        yield files[start], reads[start:end]
