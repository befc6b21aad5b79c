"""Wall-clock timing of lazy MLX functions."""

import ctypes
import itertools
import statistics
import time
import timeit
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import mlx.core as mx
import numpy as np

from moe_core import cpu

ROUND_SECONDS = 0.1
MIN_ROUND_COUNT = 5
BANDWIDTH_BYTES = 1 << 29
_SLOW_SECONDS = 0.5
"""A call that takes longer has little variance, and is timed once."""
_COMPILE_SECONDS = 7
"""If the first call takes longer, compilation is a small part, and no warm-up is needed."""


def _measure_min_seconds(function: Callable[[], object]) -> float:
    return min(timeit.repeat(function, number=1, repeat=MIN_ROUND_COUNT))


def list_outputs(result: mx.array | tuple[mx.array, ...]) -> list[mx.array]:
    return list(result) if isinstance(result, tuple) else [result]


def time_functions(functions: Sequence[Callable[[Any], Any]], batches: list[Any]) -> list[float]:
    """Returns median seconds per call. Rounds are interleaved, so noise affects all alike."""
    batch_cycle = itertools.cycle(batches)

    def time_chain(function: Callable[[Any], Any], call_count: int) -> float:
        """Each call depends on the previous one, as a model's layers do."""
        start = time.perf_counter()
        results: list[mx.array] = []
        for batch in itertools.islice(batch_cycle, call_count):
            arrays = mx.depends(list(batch.values()), results) if results else batch.values()
            results = list_outputs(function(dict(zip(batch, arrays, strict=True))))
        mx.eval(results)
        return (time.perf_counter() - start) / call_count

    seconds = []
    for function in functions:
        first = time_chain(function, 1)
        seconds.append(first if first > _COMPILE_SECONDS else time_chain(function, 1))
    estimates = {i: once for i, once in enumerate(seconds) if once < _SLOW_SECONDS}
    call_counts = {i: min(len(batches), int(ROUND_SECONDS / s) + 1) for i, s in estimates.items()}
    round_seconds = sum(estimates[i] * call_counts[i] for i in estimates) or _SLOW_SECONDS
    rounds = [
        {i: time_chain(functions[i], call_counts[i]) for i in estimates}
        for _ in range(max(MIN_ROUND_COUNT, int(ROUND_SECONDS * MIN_ROUND_COUNT / round_seconds)))
    ]
    for i in estimates:
        seconds[i] = statistics.median(times[i] for times in rounds)
    return seconds


def measure_read_bandwidth() -> float:
    """Returns the default device's memory read bandwidth, in bytes per second."""
    size = BANDWIDTH_BYTES
    if mx.default_device() != mx.cpu:
        mx.eval(ones := mx.ones(size // 4))
        return size / _measure_min_seconds(lambda: mx.eval(ones.sum()))
    parts = np.array_split(np.ones(size, np.uint8), cpu.get_thread_count())
    memchr = ctypes.CDLL(None).memchr  # Searching for an absent byte only reads.

    def read_buffer(part: np.ndarray) -> None:
        memchr(part.ctypes, 0, ctypes.c_size_t(part.size))

    with ThreadPoolExecutor(len(parts)) as pool:
        return size / _measure_min_seconds(lambda: list(pool.map(read_buffer, parts)))
