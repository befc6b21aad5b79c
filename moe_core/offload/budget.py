"""Divides a memory budget between slot pools and reader threads."""

from collections.abc import Sequence
from typing import NamedTuple

from moe_core.byte_sizes import format_bytes
from moe_core.io.alignment import MAX_BOUNCE_BYTES, MIN_BOUNCE_BYTES
from moe_core.resources import count_usable_cores

_MAX_THREADS = 8
_THREAD_FRACTION = 1 / 16
"""Additional threads may use this fraction of the memory above the minimum."""
_BOUNCE_DIVISOR = 4
"""Larger bounce buffers gain less than more threads, so they get a quarter of that fraction."""


class PoolDemand(NamedTuple):
    """The experts that have one shape and format, and therefore share a pool."""

    expert_bytes: int
    expert_count: int
    min_slots: int


def compute_min_memory(
    demands: Sequence[PoolDemand], staging_bytes: int = 0, bypasses_cache: bool = False
) -> int:
    slot_bytes = sum(demand.expert_bytes * demand.min_slots for demand in demands)
    return slot_bytes + staging_bytes + MIN_BOUNCE_BYTES * bypasses_cache


def divide_memory(
    memory: int,
    demands: Sequence[PoolDemand],
    staging_bytes: int = 0,
    bypasses_cache: bool = False,
    option_name: str = "memory",
) -> tuple[list[int], int, int]:
    """Returns the slot counts, the thread count, and the size of each thread's bounce buffer.

    Each thread needs `staging_bytes` for converting an expert.
    """
    minimum = compute_min_memory(demands, staging_bytes, bypasses_cache)
    if memory < minimum:
        raise ValueError(
            f"[ExpertStore] {option_name} is {format_bytes(memory)}, but the minimum, for one "
            f"token's experts, is {format_bytes(minimum)} ({minimum} bytes)."
        )
    bounce_bytes = MIN_BOUNCE_BYTES * bypasses_cache
    thread_budget = int((memory - minimum) * _THREAD_FRACTION)
    thread_count = min(_MAX_THREADS, count_usable_cores() + 1) if staging_bytes else _MAX_THREADS
    thread_count = min(thread_count, 1 + thread_budget // max(1, staging_bytes + bounce_bytes))
    if bypasses_cache:
        extra_bytes = thread_budget // _BOUNCE_DIVISOR // thread_count
        bounce_bytes = min(MAX_BOUNCE_BYTES, bounce_bytes + extra_bytes)

    # Every pool gets the same fraction of the slots that it could use above its minimum.
    available = memory - compute_min_memory(demands) - thread_count * (staging_bytes + bounce_bytes)
    usable = sum(d.expert_bytes * (d.expert_count - d.min_slots) for d in demands)
    slot_counts = [
        d.min_slots + (d.expert_count - d.min_slots) * min(available, usable) // max(1, usable)
        for d in demands
    ]
    return slot_counts, thread_count, bounce_bytes
