"""Backend selection: the CPU kernels, the Metal kernels or the fallback to MLX's built-in ops."""

from collections.abc import Iterator
from contextlib import contextmanager

import mlx.core as mx

from mlx_moe.extension import native
from moe_core import cpu
from moe_core.validation.base import check_choice

Stream = mx.Stream | mx.ThreadLocalStream | mx.Device | mx.DeviceType | None

cpu.load_library()  # The extension has linked it. This sets its thread count.
_instruction_set = native.get_cpu_instruction_sets()[0]


def describe_backend(stream: Stream = None) -> str:
    """Returns a description of the backend that runs the ops on `stream`."""
    backend = native.get_backend(stream)
    if backend is native.Backend.metal:
        return "Metal kernels"
    if backend is not native.Backend.cpu:
        return "built-in MLX ops"
    return f"CPU kernels ({_instruction_set}, {cpu.get_thread_count()} threads)"


@contextmanager
def composition() -> Iterator[None]:
    """Returns a context manager that forces the fallback: a composition of MLX's built-in ops.

    It applies to the ops that this thread calls within the block, on every device. Use it as a
    baseline for the kernels' results and speed.

    Example:
        >>> with composition():
        ...     y = linear(mx.random.normal((3, 64)), quantize(mx.random.normal((32, 64))))
    """
    previous = native.force_fallback(True)
    try:
        yield
    finally:
        native.force_fallback(previous)


@contextmanager
def force_instruction_set(name: str) -> Iterator[None]:
    """Selects the CPU kernels in all threads, for tests and benchmarks. Evaluate within the block.

    `name` is one of `native.get_cpu_instruction_sets()`, whose first entry is the default.
    """
    global _instruction_set
    check_choice("force_instruction_set", "name", name, tuple(native.get_cpu_instruction_sets()))
    previous, _instruction_set = _instruction_set, name
    native.select_cpu_kernels(name)
    try:
        yield
    finally:
        _instruction_set = previous
        native.select_cpu_kernels(previous)
