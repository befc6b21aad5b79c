"""The state that all layers of a store share: its lock, its pending reads and its statistics."""

import os
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from threading import Lock
from typing import Any, NamedTuple

import numpy as np

from moe_core.byte_sizes import format_bytes
from moe_core.io.workers import ReaderPool, ReadTask
from moe_core.offload.cache import SlotCache

_POLL_SECONDS = 0.1
"""Short, because Python handles a SIGINT that arrives just before a wait only after the wait."""

_process_id = os.getpid()
"""Cached, since a system call is a measurable part of a cached CUDA launch."""
os.register_at_fork(after_in_child=lambda: globals().update(_process_id=os.getpid()))


@dataclass
class Stats:
    """A snapshot of a store's counters. `str(stats)` is a one-line summary.

    Attributes:
        hits: Lookups that found the expert cached. An expert counts once per call that uses it.
        misses: Lookups that did not, including those of experts that were prefetched for the call.
        bytes_read: Bytes read from the checkpoint.
        resident_bytes: The size of the experts that are cached now.
        seconds_waited: The time that calls waited for missing experts.
        tokens: Tokens that have passed through the first layer.
    """

    hits: int = 0
    misses: int = 0
    bytes_read: int = 0
    resident_bytes: int = 0
    seconds_waited: float = 0.0
    tokens: int = 0

    @property
    def hit_rate(self) -> float:
        """The fraction of lookups that were hits, or 0 before the first."""
        return self.hits / max(1, self.hits + self.misses)

    def __str__(self) -> str:
        return (
            f"Experts: {self.hit_rate:.1%} hits, "
            f"{format_bytes(self.bytes_read / max(1, self.tokens))} read per token, "
            f"{self.seconds_waited:.2f} s lost to misses."
        )


@dataclass(frozen=True, eq=False)
class Pool:
    cache: SlotCache
    expert_bytes: int


class ExpertGroup(NamedTuple):
    experts: np.ndarray
    slots: np.ndarray


class PendingLoad(NamedTuple):
    """Experts that are being read into their slots, which stay unmapped until it finishes."""

    pool: Pool
    pool_index: int
    group: ExpertGroup
    tasks: list[ReadTask]


class StoreLock:
    """Serializes the calls on one store."""

    def __init__(self) -> None:
        self._lock, self._process_id = Lock(), _process_id

    def run_locked[T](self, function: Callable[..., T], *arguments: Any) -> T:
        """Takes a callback, because Ctrl-C in a Python context manager could leak the lock."""
        if self._process_id != _process_id:  # Inline, to save a call.
            self.check_process()
        with self._lock:
            return function(*arguments)

    def check_process(self) -> None:
        """A forked child has no reader threads, and may have inherited a held lock."""
        if self._process_id != _process_id:
            raise RuntimeError(
                f"[ExpertStore] The store was opened in process {self._process_id} and cannot be "
                "used after fork(). Open the store, or load the model, in each process."
            )


class Loader:
    """Submits reads and waits for them. Its methods require `lock`."""

    def __init__(self, readers: ReaderPool, timeout: float) -> None:
        self.lock, self.stats = StoreLock(), Stats()
        self.consecutive_hits = 0
        """Since the last read was submitted."""
        self.last_output: Any = None
        """For a lazy framework: the only result whose kernels may still be reading slots."""
        self.last_fetched: dict[Pool, ExpertGroup] = {}
        """The slots that those kernels read."""
        self.pending_prefetch: PendingLoad | None = None
        self.thread_count, self._readers, self._timeout = readers.thread_count, readers, timeout
        self._unfinished: set[ReadTask] = set()

    def submit_tasks(self, tasks: Iterable[ReadTask]) -> list[ReadTask]:
        self.consecutive_hits, submitted = 0, []
        for task in tasks:
            submitted.append(task)
            self._unfinished.add(task)  # First, so that an interrupt cannot hide a running task.
            self._readers.submit(task)
        return submitted

    def finish_load(self, load: PendingLoad) -> ExpertGroup:
        """Waits for the reads, and maps the slots if all succeeded."""
        start_time = time.perf_counter()
        self._wait_for_tasks(load.tasks)
        self.stats.seconds_waited += time.perf_counter() - start_time
        self.stats.bytes_read += sum(task.get_byte_count() for task in load.tasks)
        load.pool.cache.assign_slots(load.pool_index, *load.group)
        return load.group

    def drain_tasks(self) -> None:
        """Tasks abandoned by an error or an interrupt could still write to reclaimed slots."""
        if self._unfinished:
            self._unfinished = {task for task in self._unfinished if not task.cancel()}
            self._wait_for_tasks([*self._unfinished])

    def _wait_for_tasks(self, tasks: list[ReadTask]) -> None:
        pending, idle_polls = tasks, 0
        while pending_count := len(pending):
            pending[-1].wait(_POLL_SECONDS)
            pending = [task for task in pending if task.result is None]
            # Count polls, because the clock keeps running while the process is suspended.
            idle_polls = idle_polls + 1 if len(pending) == pending_count else 0
            if idle_polls * _POLL_SECONDS >= self._timeout:
                stalled = max(pending, key=lambda task: task.has_started)
                paths = sorted({str(file.path) for file in stalled.files})
                raise TimeoutError(
                    f"{', '.join(paths)} stalled: no read finished in {self._timeout:g} s."
                )
        self._unfinished.difference_update(tasks)
