"""The memory of a pool, and each layer's views of it.

Direct I/O transfers whole, aligned blocks, but a tensor can start anywhere in its file. So a slot
may have one block of padding per large array. It receives all blocks that overlap the array, and
each layer views the array at the offset that the layer's file gives it.
"""

import statistics
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from moe_core.arrays import Array
from moe_core.io.alignment import BLOCK_BYTES
from moe_core.offload.load_plan import (
    ArraySpec,
    Locations,
    PlannedMatrix,
    ProjectionSpec,
    SlotArray,
    SlotMemory,
)

ExpertSpec = tuple[tuple[str, ProjectionSpec], ...]
"""Each role and its projection."""

Allocate = Callable[[tuple[int, ...], np.dtype], tuple[Array, np.ndarray]]
_Views = tuple[dict[str, Any], SlotMemory]

_MIN_PADDED_BYTES = 8 * BLOCK_BYTES


class PaddedAllocator(NamedTuple):
    allocate: Callable[[int, int], tuple[Array, np.ndarray]]
    """Takes a row count and a row size in bytes, and returns block-aligned rows."""
    create_view: Callable[[Array, int, tuple[int, ...], np.dtype], Array]
    """Takes those rows, a byte offset within each, and the view's shape and dtype."""


def count_expert_bytes(spec: ExpertSpec, is_padded: bool = False) -> int:
    return sum(a.nbytes + is_padded * _get_padding(a) for _, p in spec for a in p.arrays)


def _get_padding(array: ArraySpec) -> int:
    is_eligible = array.nbytes >= _MIN_PADDED_BYTES and array.nbytes % BLOCK_BYTES == 0
    return BLOCK_BYTES if is_eligible else 0


class SlotStorage:
    """Without a `padded_allocator` there is no padding, and all layers share the same views."""

    def __init__(
        self,
        spec: ExpertSpec,
        slot_count: int,
        projection_type: type,
        allocate: Allocate,
        padded_allocator: PaddedAllocator | None,
    ) -> None:
        self._spec, self._projection_type = spec, projection_type
        self._allocator = allocator = padded_allocator
        arrays = {(role, a.name): a for role, projection in spec for a in projection.arrays}
        padded = {
            k: a.nbytes + n for k, a in arrays.items() if allocator and (n := _get_padding(a))
        }
        *starts, row_bytes = accumulate(padded.values(), initial=0)
        self._starts = dict(zip(padded, starts, strict=True))
        # Padded arrays share one allocation, because every allocation has small pages at its ends,
        # and reads into those are slower than into huge pages.
        shared = allocator.allocate(slot_count, row_bytes) if allocator and padded else None
        self._buffers = {
            key: shared if shared and key in padded else allocate((slot_count, *a.shape), a.dtype)
            for key, a in arrays.items()
        }
        self._shared_views = None if allocator else self._create_views({})

    def get_layer_views(self, matrices: Sequence[PlannedMatrix]) -> _Views:
        """Returns a layer's projections by role, and the memory of their arrays."""
        return self._shared_views or self._create_views(
            dict(item for matrix, plan in matrices for item in plan.locate_arrays(matrix).items())
        )

    def _create_views(self, locations: Locations) -> _Views:
        projections, memory = {}, {}
        for role, (format, specs) in self._spec:
            arrays = {}
            for spec in specs:
                array, rows = self._buffers[key := (role, spec.name)]
                offset = 0
                if self._allocator and key in self._starts:
                    # Experts with another offset than the most common one use a bounce buffer.
                    offsets = [start % BLOCK_BYTES for _, start in locations.get(key, [])]
                    offset = self._starts[key] + statistics.mode(offsets or [0])
                    shape = len(rows), *spec.shape
                    array = self._allocator.create_view(array, offset, shape, spec.dtype)
                arrays[spec.name] = array
                memory[key] = SlotArray(rows.reshape(-1).data, rows.shape[1], offset, spec.nbytes)
            projections[role] = self._projection_type(**arrays, **format.keywords)
        return projections, memory
