"""Runs Metal shaders on the CPU, dispatched by the extension's own host code."""

import contextlib
import ctypes
import platform
from functools import cache
from importlib.util import find_spec
from types import SimpleNamespace

import mlx.core as mx
import numpy as np

from mlx_moe.extension import native
from mlx_moe.ops import self_check

IS_SUPPORTED = (platform.system(), platform.machine()) == ("Linux", "x86_64") and bool(
    find_spec("ziglang")
)


class Kernel(ctypes.Structure):
    _fields_ = (("entry", ctypes.c_void_p), ("begin", ctypes.c_void_p), ("end", ctypes.c_void_p))


class Binding(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("bytes", ctypes.c_size_t),
        ("is_written", ctypes.c_bool),
    )


class Launch(ctypes.Structure):
    _fields_ = (
        ("kernel", ctypes.c_void_p),
        ("threadgroups", ctypes.c_uint32),
        ("threads", ctypes.c_uint32),
        ("bindings", ctypes.POINTER(Binding)),
        ("binding_count", ctypes.c_size_t),
    )


Compile = ctypes.CFUNCTYPE(
    ctypes.c_void_p, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_void_p, ctypes.c_size_t
)
Observe = ctypes.CFUNCTYPE(None, ctypes.POINTER(Launch))

_kernel_names = {}
"""The name of the kernel at each address."""
_kernels = {}


@cache
def _load_library():
    from support.metal_emulator import toolchain

    library = ctypes.CDLL(toolchain.build_emulator(), ctypes.RTLD_GLOBAL)
    library.emulator_driver.restype = ctypes.c_void_p
    library.emulator_observe.restype = ctypes.c_size_t
    library.emulator_run.restype = ctypes.c_char_p
    return library


def compile_kernel(name, text):
    from support.metal_emulator import source, toolchain

    if (name, text) in _kernels:
        return _kernels[name, text]
    _load_library()
    library = ctypes.CDLL(toolchain.build_kernel(source.translate_to_cpp(text, name)))
    symbols = (library.entry, library.entry, library["_end"])
    kernel = Kernel(*(ctypes.cast(symbol, ctypes.c_void_p) for symbol in symbols))
    # The host caches the address, so concurrent compilations must all return the cached object.
    kernel = _kernels.setdefault((name, text), kernel)
    _kernel_names[ctypes.addressof(kernel)] = name
    return kernel


def run_kernel(name, text, inputs, outputs, threadgroups, threads):
    """Runs one kernel on NumPy arrays, given by buffer index. Raises RuntimeError on a fault."""
    arrays = inputs | outputs
    bindings = (Binding * len(arrays))(
        *(Binding(a.ctypes.data, a.nbytes, i in outputs) for i, a in sorted(arrays.items()))
    )
    kernel = ctypes.addressof(compile_kernel(name, text))
    launch = Launch(kernel, threadgroups, threads, bindings, len(arrays))
    if fault := _load_library().emulator_run(ctypes.byref(launch)):
        raise RuntimeError(fault.decode())


_edits = [str]


@Compile
def _compile_edited(name, text, error, capacity):
    try:
        return ctypes.addressof(compile_kernel(name.decode(), _edits[-1](text.decode())))
    except RuntimeError as failure:
        message = str(failure).encode()[: capacity - 1]
        ctypes.memmove(error, message, len(message))
        return None


class _PassingVerdicts(dict):
    def get(self, key):
        return self_check.Verdict(*key, None)


_verdicts = {}


@contextlib.contextmanager
def emulating(edit=None, verify=True):
    """CPU streams use the Metal backend. `edit(source)` modifies shaders and resets self-checks."""
    verdicts = ({} if edit else _verdicts) if verify else _PassingVerdicts()
    _edits.append(edit or str)
    native.set_metal_emulator(_load_library().emulator_driver(_compile_edited))
    try:
        with mx.stream(mx.cpu), self_check.use_result_cache(verdicts):
            yield
    finally:
        native.set_metal_emulator(0)
        _edits.pop()


def trace_kernels(function, verify=False):
    """Returns the `sources` and `grids` of the kernels of `function`, and runs none of them."""
    from support.metal_emulator.source import parse_kernels

    trace = SimpleNamespace(sources=[], grids=[])

    def replace_kernel(source):
        (name,) = parse_kernels(source)
        trace.sources.append(source)
        return f"[[kernel]] void {name}(unsigned i [[thread_position_in_grid]]) {{}}"

    def record_launch(launch):
        trace.grids.append((launch.threadgroups, launch.threads))
        launch.threadgroups = 1
        for binding in launch.bindings[: launch.binding_count]:
            if binding.is_written:  # Zeros, since MLX's GEMM reads some outputs as indices.
                ctypes.memset(binding.data, 0, binding.bytes)
                binding.is_written = False

    with emulating(replace_kernel, verify), observing(record_launch):
        mx.eval(function())
    return trace


@contextlib.contextmanager
def observing(tamper=lambda launch: None, watch=None):
    """Yields a record of the block's dispatches. `tamper(launch)` may modify each beforehand.

    `bytes_read` sums the distinct bytes that each dispatch loads. `watched_bytes` counts every load
    from the array `watch`.
    """
    record = SimpleNamespace(dispatches=[], bytes_read=0)
    watched_bytes = ctypes.c_size_t.in_dll(_load_library(), "watched_bytes")
    watched_buffer = ctypes.c_void_p.in_dll(_load_library(), "watched_buffer")
    watched_bytes.value = 0
    watched_buffer.value = None if watch is None else np.asarray(watch).ctypes.data

    @Observe
    def observe(pointer):
        tamper(launch := pointer.contents)
        record.dispatches.append((get_kernel_name(launch), launch.threadgroups, launch.threads))

    _load_library().emulator_observe(observe)
    try:
        yield record
    finally:
        record.bytes_read = _load_library().emulator_observe(None)
        record.watched_bytes = watched_bytes.value // 2  # Each dispatch runs in two orders.


def list_dispatches(op, *args, **options):
    """Returns the names of the kernels that a call dispatches, apart from the self-check's."""
    with self_check.use_result_cache(_PassingVerdicts()), observing() as record:
        op(*args, **options)
    return [name for name, _, _ in record.dispatches]


def get_kernel_name(launch):
    return _kernel_names[launch.kernel]
