"""The cache of experts on the GPU, above a pool in host memory."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cuda_moe.descriptors import ExpertFetch
from cuda_moe.offload.streams import StreamSerializer
from cuda_moe.weights import Experts
from moe_core.byte_sizes import format_bytes
from moe_core.lazy_imports import LazyModule
from moe_core.offload import loader
from moe_core.offload.cache import SlotCache
from moe_core.offload.layer import (
    MAX_DECODE_TOKENS,
    LockedLayer,
    StoreLayer,
    check_capacity,
    list_unique_experts,
)

if TYPE_CHECKING:
    from cuda_moe.backends.cuda import offload
else:
    offload = LazyModule("cuda_moe.backends.cuda.offload")  # macOS has no CUDA bindings.

MAX_GPU_MANAGED_EXPERTS = 4096
"""Per layer, because the fetch kernel lists them in shared memory."""
_PREFILL_SLOT_FRACTION = 1 / 4
"""Each prefill pass then evicts the previous pass's experts, not those that decoding cached."""


@dataclass
class Stats(loader.Stats):
    """Hits, misses and resident bytes are those of the GPU's slots. `bytes_read` is from disk."""

    bytes_copied: int = 0
    """From host memory to the GPU."""

    def __str__(self) -> str:
        copied = format_bytes(self.bytes_copied / max(1, self.tokens))
        return f"{super().__str__()} The GPU copied {copied} per token from host memory."


class _CallContext(NamedTuple):
    """The values that all chunks of one call share."""

    op: str
    locked: LockedLayer
    is_decode: bool
    capacity: int


class DeviceCache(ABC):
    uses_kernel: bool

    def __init__(self, layers: Sequence[StoreLayer], slot_count: int, device: torch.device) -> None:
        """`layers` are all the layers of one host pool."""
        pool = layers[0].pool
        self.slot_count, self.device, self.expert_bytes = slot_count, device, pool.expert_bytes
        self.shape = pool.cache.expert_to_slot.shape
        self.slots = Experts.from_weights(
            layers[0].slots, lambda host: host.new_empty(slot_count, *host.shape[1:], device=device)
        )
        self.serializer = StreamSerializer(device)
        device_rows = {
            (role, name): array.view(slot_count, -1).view(torch.uint8)
            for role, projection in self.slots.projections.items()
            for name, array in projection.arrays.items()
        }
        self._arrays = [
            [(torch.from_numpy(layer.memory[key].rows), rows) for key, rows in device_rows.items()]
            for layer in layers
        ]

    def begin_call(self, op: str, locked: LockedLayer, ids: Tensor) -> ExpertFetch:
        """Orders a call on the current stream after earlier ones."""
        is_capturing = self.device.type == "cuda" and self.serializer.wait_for_last_stream()
        if is_capturing and not self.uses_kernel:
            raise ValueError(
                f"[{op}] Experts are read from disk as the ids become known, so they cannot be "
                "captured in a CUDA graph. That needs a host_memory that holds them all."
            )
        experts_per_token = min(ids.shape[-1], locked.layer.num_experts)
        check_capacity(op, experts_per_token, self.slot_count)
        is_decode = math.prod(ids.shape[:-1]) <= MAX_DECODE_TOKENS
        can_evict = self.slot_count < math.prod(self.shape)
        fraction = _PREFILL_SLOT_FRACTION if can_evict and not is_decode else 1
        capacity = max(1, experts_per_token, int(fraction * self.slot_count))
        run_passes = partial(self._run_passes, _CallContext(op, locked, is_decode, capacity))
        return ExpertFetch(self.shape[1], self.slot_count, capacity, run_passes, self.uses_kernel)

    @abstractmethod
    def _run_passes(self, call: _CallContext, launcher: Any, ids: Tensor) -> Iterator[Tensor]:
        pass

    @abstractmethod
    def get_stats(self) -> Stats:
        pass


class GpuManagedCache(DeviceCache):
    """The host pool holds every expert, in order. A pass is one kernel, with no host sync."""

    uses_kernel = True

    def __init__(self, layers: Sequence[StoreLayer], slot_count: int, device: torch.device) -> None:
        super().__init__(layers, slot_count, device)
        self._fetcher = offload.ExpertFetcher(self.shape, slot_count, device)

    def _run_passes(self, call: _CallContext, launcher: Any, ids: Tensor) -> Iterator[Tensor]:
        index, counts_tokens = call.locked.layer.pool_index, call.locked.layer.counts_tokens
        return self._fetcher.run_passes(
            launcher, self._arrays[index], ids, index, call.capacity, counts_tokens, call.is_decode
        )

    def get_stats(self) -> Stats:
        torch.cuda.synchronize(self.device)
        hits, misses, tokens, nanoseconds, _ = self._fetcher.counters.tolist()
        resident = int((self._fetcher.slot_to_expert >= 0).sum()) * self.expert_bytes
        return Stats(
            hits, misses, 0, resident, nanoseconds / 1e9, tokens, misses * self.expert_bytes
        )


class HostManagedCache(DeviceCache):
    """The host waits for the ids, and launches a pass once its experts have been read."""

    uses_kernel = False

    def __init__(self, layers: Sequence[StoreLayer], slot_count: int, device: torch.device) -> None:
        super().__init__(layers, slot_count, device)
        self._cache, self._stats = SlotCache(*self.shape, slot_count), Stats()
        self._slot_map = torch.empty(self.shape[1], dtype=torch.int32, device=device)

    def repeat_fetch(self, op: str, locked: LockedLayer, ids: Tensor) -> None:
        """Does the host's part of a cached launch, which reads the persistent slot map."""
        [_] = self.begin_call(op, locked, ids).run_passes(None, ids)

    def _run_passes(self, call: _CallContext, launcher: Any, ids: Tensor) -> Iterator[Tensor]:
        """Disk reads overlap with the queued passes. The last upload is asynchronous."""
        layer, (ready, missing) = call.locked.layer, self._look_up_experts(call, ids)
        remaining, expert_to_slot = missing.size, self._cache.expert_to_slot[layer.pool_index]
        max_ready = min(self.slot_count, ready.size + call.capacity)  # Hits evict nothing.
        start_time = time.perf_counter()
        for group in call.locked.fetch_in_passes(missing) if remaining else ():
            for start in range(0, group.experts.size, call.capacity):
                experts, host_slots = (array[start : start + call.capacity] for array in group)
                if ready.size + experts.size > max_ready:
                    yield self._copy_to_device(_create_slot_map(ready, expert_to_slot))
                    ready, max_ready = ready[:0], call.capacity
                busy = expert_to_slot[ready]
                slots = self._cache.claim_slots(layer.pool_index, experts.size, busy)
                self._upload_experts(layer, np.array([host_slots, slots]).T)
                self._cache.assign_slots(layer.pool_index, experts, slots)
                ready = np.concatenate([ready, experts])
            if remaining := remaining - group.experts.size:
                self._wait_for_uploads()
        self._stats.seconds_waited += time.perf_counter() - start_time
        slot_map = _create_slot_map(ready, expert_to_slot)
        if min(ids.numel(), layer.num_experts) > call.capacity:
            yield self._copy_to_device(slot_map)
            return
        # Any ids of this shape take one pass, so a fixed address makes the launches cacheable.
        if launcher:
            launcher.recorder.add_constants([self._slot_map])
        yield self._slot_map.copy_(torch.from_numpy(slot_map), non_blocking=True)

    def _look_up_experts(self, call: _CallContext, ids: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """Returns the hits and the misses."""
        op, locked, is_decode, _ = call
        layer = locked.layer
        self._wait_for_uploads()
        rows = ids.numpy(force=True).reshape(math.prod(ids.shape[:-1]), ids.shape[-1])
        rows = layer.mask_invalid_ids(rows)
        experts = list_unique_experts(rows)
        expert_to_slot = self._cache.expert_to_slot[layer.pool_index]
        is_hit = expert_to_slot[experts] >= 0
        hits, missing = experts[is_hit], experts[~is_hit]
        # The host pool sees only the misses, so that it caches what the GPU does not.
        locked.begin_call(op, np.where(expert_to_slot[rows] < 0, rows, -1), is_decode)
        if is_decode:
            self._cache.record_access(layer.pool_index, experts)
        self._stats.hits += hits.size
        self._stats.misses += missing.size
        self._stats.tokens += len(rows) * layer.counts_tokens
        return hits, missing

    def _upload_experts(self, layer: StoreLayer, slot_pairs: np.ndarray) -> None:
        arrays, copies = self._arrays[layer.pool_index], self._copy_to_device(slot_pairs)
        if self.device.type == "cuda":
            return offload.upload_experts(arrays, copies)
        for host, slots in arrays:
            slots[copies[:, 1]] = host[copies[:, 0]]

    def _copy_to_device(self, indices: np.ndarray) -> Tensor:
        """The driver stages pageable memory immediately, so this does not wait for the GPU."""
        return torch.from_numpy(indices.astype(np.int32, "C")).to(self.device, non_blocking=True)

    def _wait_for_uploads(self) -> None:
        """They read host slots, which the next disk reads may overwrite."""
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()

    def get_stats(self) -> Stats:
        counts = {"resident_bytes": self._cache.cached_count, "bytes_copied": self._stats.misses}
        return replace(self._stats, **{name: n * self.expert_bytes for name, n in counts.items()})


def _create_slot_map(experts: np.ndarray, expert_to_slot: np.ndarray) -> np.ndarray:
    slot_map = np.full(expert_to_slot.shape, -1, np.int32)
    slot_map[experts] = expert_to_slot[experts]
    return slot_map
