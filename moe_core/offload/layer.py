"""One layer of a store, which loads the experts that a call needs into slots."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from moe_core.offload.load_plan import SlotMemory
from moe_core.offload.loader import ExpertGroup, Loader, PendingLoad, Pool
from moe_core.offload.read_planner import ReadPlanner
from moe_core.weights import Experts

MAX_DECODE_TOKENS = 8
"""A longer call is a prefill. It updates no access frequencies and uses only part of the cache."""

_PASS_BYTES, _PASS_FRACTION = 32 << 20, 1 / 16
_MAX_PASSES_IN_FLIGHT = 4
_LAST_PASS_DIVISOR = 4


def check_capacity(op: str, top_k: int, slot_count: int) -> None:
    if top_k > slot_count:
        raise ValueError(
            f"[{op}] A token needs {top_k} experts, but the store has {slot_count} slots. "
            f"Open it with top_k={top_k}, which reports the minimum memory."
        )


def list_unique_experts(ids: np.ndarray) -> np.ndarray:
    """Returns the distinct values of `ids` other than -1, sorted."""
    return np.bincount(ids.ravel() + 1)[1:].nonzero()[0]


@dataclass(frozen=True, eq=False, repr=False)
class StoreLayer:
    """One layer of an `ExpertStore`. The ops accept it instead of an `Experts`."""

    index: int
    """In the checkpoint."""
    planner: ReadPlanner
    pool: Pool
    pool_index: int
    """Among the layers that share the pool."""
    slots: Experts[Any]
    """The pool, as weights for the kernels."""
    memory: SlotMemory
    loader: Loader
    counts_tokens: bool

    @property
    def num_experts(self) -> int:
        return self.pool.cache.expert_to_slot.shape[1]

    @property
    def pass_size(self) -> int:
        """Enough experts to keep a disk busy, but only a small fraction of the pool."""
        by_bytes = -(-_PASS_BYTES // self.pool.expert_bytes)
        return max(1, min(by_bytes, int(self.pool.cache.slot_count * _PASS_FRACTION)))

    def run_locked[T](self, function: Callable[..., T], *arguments: Any) -> T:
        """Calls `function(locked_layer, *arguments)` with exclusive access to the store's slots."""
        return self.loader.lock.run_locked(function, LockedLayer(self), *arguments)

    def prefetch(self, experts: np.ndarray) -> None:
        """Starts to load as many of `experts` as fit. The store's next call waits for them."""
        self.run_locked(LockedLayer.start_prefetch, experts)

    def mask_invalid_ids(self, ids: np.ndarray) -> np.ndarray:
        """Returns an int64 copy with -1 for each id that is out of range."""
        ids = ids.astype(np.int64)
        ids[(ids < 0) | (ids >= self.num_experts)] = -1
        return ids

    def __repr__(self) -> str:
        return f"<layer {self.index} of an ExpertStore, with {self.num_experts} experts>"


class LockedLayer:
    """The operations on a layer's slots. It and the slots are valid only within `run_locked`."""

    def __init__(self, layer: StoreLayer) -> None:
        self.layer, self._loader, self._cache = layer, layer.loader, layer.pool.cache
        self.expert_to_slot = self._cache.expert_to_slot[layer.pool_index]
        """Each expert's slot, or -1."""

    def begin_call(self, op: str, ids: np.ndarray, may_be_decode: bool = True) -> np.ndarray:
        """Records a call with `[tokens, k]` ids, and returns them with the invalid ones masked."""
        layer = self.layer
        check_capacity(op, min(ids.shape[1], layer.num_experts), self._cache.slot_count)
        ids = layer.mask_invalid_ids(ids)
        self._finish_prefetch(ids)
        self._loader.drain_tasks()
        if may_be_decode and 0 < len(ids) <= MAX_DECODE_TOKENS:
            self._cache.record_access(layer.pool_index, ids[ids >= 0])
        if layer.counts_tokens:
            self._loader.stats.tokens += len(ids)
        return ids

    def fits_one_pass(self, experts: np.ndarray, token_count: int) -> bool:
        if token_count <= MAX_DECODE_TOKENS:
            return experts.size <= self._cache.slot_count
        return bool((self.expert_to_slot[experts] >= 0).all())

    def are_cached(self, ids: np.ndarray) -> bool:
        """Returns whether a few `ids` are all valid and cached. Updates no statistics."""
        slots = self.expert_to_slot
        return all(0 <= id < slots.size and slots[id] >= 0 for id in ids.ravel().tolist())

    def fetch_experts(self, experts: np.ndarray, ids: np.ndarray) -> np.ndarray:
        """Loads all of `experts` at once, and returns the slots of `ids`."""
        hits, missing = self._look_up_experts(experts)
        if missing.size:
            self._loader.finish_load(self._start_load(missing, [hits]))
        slots = self.expert_to_slot
        self._loader.last_fetched[self.layer.pool] = ExpertGroup(experts, slots[experts])
        return np.where(ids < 0, -1, slots[ids])

    def fetch_in_passes(self, experts: np.ndarray) -> Iterator[ExpertGroup]:
        """Yields each expert once, in groups, and reads ahead while the caller computes.

        The caller must be done with a group's slots when it requests the next group.
        """
        hits, missing = self._look_up_experts(experts)
        ready, pass_size = [hits] if hits.experts.size else [], self.layer.pass_size
        in_flight: deque[PendingLoad] = deque()
        # More than two passes in flight keep a disk busier, but only a large pool has the slots.
        spare_slots = int(2 * self._cache.slot_count * _PASS_FRACTION)
        depth = min(_MAX_PASSES_IN_FLIGHT, max(2, spare_slots // pass_size))
        is_multipass = missing.size > pass_size
        # Half of the passes load concurrently, so that the disk has work when one of them ends.
        thread_count = max(1, self._loader.thread_count // (depth // 2)) if is_multipass else None
        # The disk is idle while the last group is computed, so groups shrink towards the end.
        min_size = -(-pass_size // (_LAST_PASS_DIVISOR if is_multipass else 1))
        while ready or in_flight or missing.size:
            busy = [*ready, *(load.group for load in in_flight)]
            size = min(pass_size, max(min_size, missing.size // 2), missing.size)
            if len(in_flight) < depth and (count := min(size, self._count_available_slots(busy))):
                in_flight.append(self._start_load(missing[:count], busy, thread_count))
                missing = missing[count:]
            else:
                yield ready.pop() if ready else self._loader.finish_load(in_flight.popleft())

    def fetch_all(self) -> None:
        """Requires a pool that holds all its layers. Their experts are stored in order."""
        experts = np.arange(self.layer.num_experts)
        slots = self.layer.pool_index * experts.size + experts
        self._loader.finish_load(self._submit_reads(ExpertGroup(experts, slots)))

    def start_prefetch(self, experts: np.ndarray) -> None:
        if self._loader.pending_prefetch is not None:  # Another thread started one.
            return
        self._loader.drain_tasks()
        hits, missing = self._partition_experts(experts)
        busy = [hits, self._loader.last_fetched.get(self.layer.pool, hits)]
        if (count := min(self._count_available_slots(busy), missing.size)) > 0:
            self._loader.pending_prefetch = self._start_load(missing[:count], busy)

    def _finish_prefetch(self, ids: np.ndarray) -> None:
        load, self._loader.pending_prefetch = self._loader.pending_prefetch, None
        if load is None:
            return
        group = self._loader.finish_load(load)
        if (load.pool, load.pool_index) == (self.layer.pool, self.layer.pool_index):
            # The call will count these as hits, although they were read for it.
            used_count = len({*group.experts.tolist()} & {*ids.ravel().tolist()})
            self._loader.stats.hits -= used_count
            self._loader.stats.misses += used_count

    def _partition_experts(self, experts: np.ndarray) -> tuple[ExpertGroup, np.ndarray]:
        """Returns the hits and the misses."""
        slots = self.expert_to_slot[experts]
        is_hit = slots >= 0
        return ExpertGroup(experts[is_hit], slots[is_hit]), experts[~is_hit]

    def _look_up_experts(self, experts: np.ndarray) -> tuple[ExpertGroup, np.ndarray]:
        hits, missing = self._partition_experts(experts)
        self._loader.stats.hits += hits.experts.size
        self._loader.stats.misses += missing.size
        self._loader.consecutive_hits += hits.experts.size
        return hits, missing

    def _count_available_slots(self, busy: list[ExpertGroup]) -> int:
        return self._cache.slot_count - sum(group.slots.size for group in busy)

    def _start_load(
        self, experts: np.ndarray, busy: list[ExpertGroup], thread_count: int | None = None
    ) -> PendingLoad:
        busy_slots = np.concatenate([np.empty(0, int), *(group.slots for group in busy)])
        slots = self._cache.claim_slots(self.layer.pool_index, experts.size, busy_slots)
        return self._submit_reads(ExpertGroup(experts, slots), thread_count)

    def _submit_reads(self, group: ExpertGroup, thread_count: int | None = None) -> PendingLoad:
        layer, loader = self.layer, self._loader
        tasks = layer.planner.create_tasks(*group, thread_count or loader.thread_count)
        return PendingLoad(layer.pool, layer.pool_index, group, loader.submit_tasks(tasks))
