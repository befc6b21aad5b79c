"""Times a store's cold reads, interleaved with plain parallel reads. Needs Linux."""

import itertools
import os
import random
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from moe_core.io import aio
from moe_core.io.alignment import BLOCK_BYTES, allocate_bounce_buffers

_MIB, _TOTAL_MIB = 1 << 20, 600
_TOKEN_READ_SIZES = np.repeat([768, 48, 48] * 3, 8) << 10
"""The weights, scales and biases of eight Qwen3-30B-A3B experts at 4 bits."""

Cases = dict[str, Callable[[], int]]
"""Each function returns the number of bytes that it read."""


def compare_rates(files: Sequence[Path], store_cases: Cases, round_count: int) -> None:
    """Prints each median rate, and its ratio to the best case of each baseline."""
    memory = allocate_bounce_buffers(_TOTAL_MIB, _MIB)
    memory.fill(0)
    reused: Cases = {}
    distinct: Cases = {}
    for thread_count, size in (4, 1), (8, 1), (8, 4):
        name = f"Plain reads of {size} MiB on {thread_count} threads"
        buffers = memory.reshape(-1, size * _MIB)
        reused[f"{name}, into reused buffers"] = partial(
            _read_sequential, files, thread_count, buffers[:thread_count]
        )
        distinct[f"{name}, into distinct buffers"] = partial(
            _read_sequential, files, thread_count, buffers
        )
    read_scattered = partial(_read_scattered, files, aio.AioQueue(), memory)
    scattered: Cases = {"Plain scattered reads, one token's at a time": read_scattered}
    cases = reused | distinct | scattered | store_cases
    rates: dict[str, list[float]] = {name: [] for name in cases}
    for _ in range(round_count):
        for name, case in cases.items():
            start_time = time.perf_counter()
            rates[name].append(case() / (time.perf_counter() - start_time) / 1e9)
    baselines = reused, distinct, scattered
    best = [max(statistics.median(rates[name]) for name in baseline) for baseline in baselines]
    for name, values in rates.items():
        low, rate, high = statistics.quantiles(values)
        ratios = ", ".join(f"{rate / limit:.0%}" for limit in best)
        print(f"{name}: {rate:.2f} GB/s (quartiles {low:.2f} and {high:.2f}), {ratios}")


def _read_sequential(files: Sequence[Path], thread_count: int, buffers: np.ndarray) -> int:
    """Reads random files from their start, cycling through `buffers`."""
    size, descriptors = buffers.shape[1], []
    requests: list[tuple[int, int]] = []
    for path in random.sample(files, len(files)):
        if len(requests) * size < _TOTAL_MIB * _MIB:
            descriptors.append(os.open(path, os.O_RDONLY | os.O_DIRECT))
            requests += [
                (descriptors[-1], offset) for offset in range(0, path.stat().st_size, size)
            ]

    remaining = zip(requests[: _TOTAL_MIB * _MIB // size], itertools.cycle(buffers))

    def read_remaining(_: int) -> int:
        return sum(
            os.preadv(descriptor, [buffer.data], offset)
            for (descriptor, offset), buffer in remaining
        )

    with ThreadPoolExecutor(thread_count) as pool:
        total = sum(pool.map(read_remaining, range(thread_count)))
    for descriptor in descriptors:
        os.close(descriptor)
    return total


def _read_scattered(files: Sequence[Path], queue: aio.AioQueue, memory: np.ndarray) -> int:
    """Submits a token's reads at once, and waits for them before the next token's."""
    rng, size, total = np.random.default_rng(), _TOKEN_READ_SIZES.sum(), 0
    sizes = np.tile(_TOKEN_READ_SIZES, (memory.nbytes // size, 1))
    last_block = (min(path.stat().st_size for path in files) - sizes.max()) // BLOCK_BYTES
    offsets = BLOCK_BYTES * rng.integers(last_block, size=sizes.shape)
    addresses = memory.ctypes.data + sizes.cumsum().reshape(sizes.shape) - sizes
    for requests in np.stack([offsets, sizes, addresses], axis=-1):
        descriptor = os.open(random.choice(files), os.O_RDONLY | os.O_DIRECT)
        total += int(queue.read_batch(descriptor, requests).sum())
        os.close(descriptor)
    return total
