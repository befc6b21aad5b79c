"""Loads, launches and records kernels through the CUDA driver, on torch's current stream."""

from __future__ import annotations

import struct
import threading
from array import array
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, lru_cache, partial
from itertools import accumulate
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from cuda.bindings import driver
from torch import Tensor

from cuda_moe.backends.cuda import heuristics, jit
from cuda_moe.backends.cuda.codegen import Arguments, Kernel, ceil_div, generate_source
from cuda_moe.devices import get_raw_stream

_MIN_ARCHITECTURE, _MIN_PDL_ARCHITECTURE = 80, 90
_SCRATCH_ALIGNMENT = 512  # That of torch's allocator.

_dry_run_calls = ContextVar[dict[Any, list[Any]] | None]("dry_run_calls", default=None)


def _check_result(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise RuntimeError(f"The CUDA driver failed: {result[0].name}")
    return result[-1]


class Device:
    """A GPU and its loaded kernels. As a context manager, it makes its primary context current."""

    def __init__(self, index: int) -> None:
        properties: Any = torch.cuda.get_device_properties(index)
        self.index, self.architecture = index, 10 * properties.major + properties.minor
        if self.architecture < _MIN_ARCHITECTURE:
            raise ValueError(
                f"cuda_moe needs compute capability 8.0 or newer, but "
                f"{properties.name} has {properties.major}.{properties.minor}."
            )
        self.sm_count = properties.multi_processor_count
        self.shared_bytes = properties.shared_memory_per_block_optin
        handle = _check_result(driver.cuDeviceGet(index))
        self.context = _check_result(driver.cuDevicePrimaryCtxRetain(handle))
        self._functions: dict[tuple[Any, ...], Any] = {}

    def __enter__(self) -> None:
        _check_result(driver.cuCtxPushCurrent(self.context))

    def __exit__(self, *_: object) -> None:
        driver.cuCtxPopCurrent()

    def get_functions(self, calls: Sequence[tuple[Kernel, int, Arguments]]) -> list[Any]:
        """Returns each call's function. Those that are not loaded are compiled in parallel."""
        keys: list[Any] = [(kernel, *arguments) for kernel, _, arguments in calls]
        sources = {
            key: generate_source(kernel, arguments)
            for key, (kernel, _, arguments) in zip(keys, calls, strict=True)
            if key not in self._functions
        }
        if sources:
            with ThreadPoolExecutor() as pool:
                cubins = pool.map(jit.get_cubin, sources.values(), [self.architecture] * len(keys))
            for key, cubin in zip(sources, cubins, strict=True):
                self._functions.setdefault(key, _load_function(key[0], cubin))
        return [self._functions[key] for key in keys]


get_device = cache(Device)


def _load_function(kernel: Kernel, cubin: bytes) -> Any:
    module = _check_result(driver.cuModuleLoadData(cubin))
    function = _check_result(driver.cuModuleGetFunction(module, kernel.name.encode()))
    attribute = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    _check_result(driver.cuFuncSetAttribute(function, attribute, kernel.shared_bytes))
    return function


@lru_cache(maxsize=1024)
def _create_launch_config(kernel: Kernel, block_count: int, enable_pdl: bool, stream: int) -> Any:
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = block_count, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = kernel.threads, 1, 1
    config.hStream, config.sharedMemBytes = stream, kernel.shared_bytes
    if enable_pdl:
        attribute = driver.CUlaunchAttribute()
        attribute.id = (
            driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        )
        attribute.value.programmaticStreamSerializationAllowed = 1
        config.attrs, config.numAttrs = [attribute], 1
    return config


class _Launch(NamedTuple):
    config: tuple[Kernel, int, bool]
    """The arguments of `_create_launch_config`, without the stream."""
    function: Any
    fields: list[Any]
    """The words of the kernel's struct, with tensors in place of their addresses."""


def _flatten_fields(values: Iterable[Any], fields: list[Any]) -> list[Any]:
    for value in values:
        if value is None:
            fields.append(0)
        elif (cls := type(value)) is dict or cls is tuple:
            _flatten_fields(value.values() if cls is dict else value, fields)
        elif isinstance(value, float):
            fields += struct.unpack("q", struct.pack("d", value))
        else:
            fields.append(value)
    return fields


@contextmanager
def compile_without_launching() -> Iterator[None]:
    """Skips the launches of uncached calls, and then compiles all of their kernels in parallel."""
    collected: dict[Device, list[Any]] = {}
    token = _dry_run_calls.set(collected)
    try:
        yield
    finally:
        _dry_run_calls.reset(token)
    for device, calls in collected.items():
        with device:
            device.get_functions(calls)


class Launcher:
    """Launches the kernels of one call, within `with launcher.device`.

    Scratch comes from torch's allocator on every call, so streams, threads and captured graphs
    never share it.
    """

    def __init__(self, outputs: Sequence[Any], inputs: Sequence[Tensor] | None) -> None:
        """Records the launches, unless `inputs` is None."""
        self._first_output, self.device = outputs[0], get_device(outputs[0].get_device())
        self._stream = get_raw_stream(self.device.index)
        self._pending: list[tuple[Kernel, int, Arguments]] = []
        self.recorder = LaunchRecorder(inputs, outputs)

    def allocate(self, size: int | Sequence[int], dtype: torch.dtype) -> Tensor:
        """Returns uninitialized scratch, which only this launcher's kernels may write."""
        scratch = self._first_output.new_empty(size, dtype=dtype)
        self.recorder.add_scratch(scratch)
        return scratch

    def zero_output(self, output: Tensor) -> Tensor:
        """Fills an output, or a chunk of one, with zeros before any kernel writes it."""
        self.recorder.zeroes_outputs = True
        return output.zero_()

    def launch(self, kernel: Kernel, block_count: int, /, **arguments: Any) -> None:
        """Launches `kernel`. `arguments` are the fields of its struct; see `Arguments`."""
        self.defer(kernel, block_count, **arguments)
        self.flush()

    def defer(self, kernel: Kernel, block_count: int, /, **arguments: Any) -> None:
        """Postpones a launch until `flush`, so that several kernels can compile in parallel."""
        if block_count:
            self._pending.append((kernel, block_count, arguments))

    def flush(self) -> None:
        calls, self._pending = self._pending, []
        if (collected := _dry_run_calls.get()) is not None:
            collected.setdefault(self.device, []).extend(calls)
            return self.recorder.stop()
        functions = self.device.get_functions(calls)
        has_pdl = self.device.architecture >= _MIN_PDL_ARCHITECTURE and heuristics.overrides.use_pdl
        for (kernel, block_count, arguments), function in zip(calls, functions, strict=True):
            config = kernel, block_count, has_pdl and kernel.enable_pdl
            fields = _flatten_fields(arguments.values(), [])
            # The driver takes an array of pointers to parameters: here one, to the words after it.
            words = array("q", [0, *[f if isinstance(f, int) else f.data_ptr() for f in fields]])
            words[0] = (address := words.buffer_info()[0]) + 8
            driver_config = _create_launch_config(*config, self._stream)
            _check_result(driver.cuLaunchKernelEx(driver_config, function, address, 0))
            self.recorder.add_launch(config, function, fields)


class LaunchRecorder:
    """Records launches, with a relocation for each pointer to an input, an output or scratch.

    Tensors are matched by identity. Any other tensor, such as a copy or a slice, stops the
    recording, as does one tensor in two inputs.
    """

    def __init__(self, inputs: Sequence[Tensor] | None, outputs: Sequence[Any]) -> None:
        self._outputs, self._scratch_offsets, self.zeroes_outputs = outputs, [0], False
        self._launches: list[_Launch] = []
        self._constants: dict[int, Tensor] = {}
        # The tensors are held, which keeps their ids unique.
        tensors = [*(inputs or ()), *(output for output in outputs if output is not None)]
        self._relocatable = {id(tensor): tensor for tensor in tensors}
        self._is_recording = inputs is not None and len(self._relocatable) == len(tensors)

    def stop(self) -> None:
        """Marks the call as not cacheable, and releases its scratch."""
        self._is_recording, self._relocatable, self._launches = False, {}, []

    def add_constants(self, tensors: Iterable[Tensor]) -> None:
        """Declares tensors whose addresses are the same in every call with this key."""
        self._constants |= {id(tensor): tensor for tensor in tensors}

    def add_scratch(self, scratch: Tensor) -> None:
        if self._is_recording:
            self._relocatable[id(scratch)] = scratch
            size = ceil_div(scratch.nbytes, _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT
            self._scratch_offsets.append(self._scratch_offsets[-1] + size)

    def add_launch(self, config: Any, function: Any, fields: list[Any]) -> None:
        if self._is_recording:
            self._launches.append(_Launch(config, function, fields))
            tensor_ids = {id(field) for field in fields if not isinstance(field, int)}
            if tensor_ids.difference(self._relocatable, self._constants):
                self.stop()

    def finish(self) -> CachedLaunch | None:
        if not self._is_recording:
            return None
        buffers = self._outputs, self.zeroes_outputs, self._scratch_offsets
        return CachedLaunch(self._launches, self._relocatable, *buffers)


class CachedLaunch:
    """Repeats recorded launches on the addresses of another call. It holds no GPU memory."""

    def __init__(
        self,
        launches: Sequence[_Launch],
        tensor_ids: Iterable[int],
        outputs: Sequence[Any],
        zeroes_outputs: bool,
        scratch_offsets: Sequence[int],
    ) -> None:
        """`tensor_ids` lists inputs, outputs and scratch. `scratch_offsets` ends with the total."""
        self._device, self._lock = get_device(outputs[0].get_device()), threading.Lock()
        self._context = int(self._device.context)
        # `new_empty` is faster without a dtype argument, so each buffer has an empty prototype.
        method = "new_zeros" if zeroes_outputs else "new_empty"
        self._output_allocators = [
            t if t is None else partial(getattr(t.new_empty(0), method), size=tuple(t.shape))
            for t in outputs
        ]
        # Scratch is one allocation, since each costs about as much as a launch.
        *self._scratch_offsets, self._scratch_bytes = scratch_offsets

        # One `pack_into`, of words gathered from the addresses and constants, is faster than a loop
        # over the relocations. Zeros are padding.
        indices = {tensor_id: index for index, tensor_id in enumerate(tensor_ids)}
        self._constants: list[int] = []
        layout, sources = "", []
        for field in (field for launch in launches for field in launch.fields):
            if isinstance(field, int) and field == 0:
                layout += "8x"
                continue
            if (index := indices.get(id(field))) is None:
                index = len(indices) + len(self._constants)
                self._constants.append(field if isinstance(field, int) else field.data_ptr())
            layout += "q"
            sources.append(index)
        packer = struct.Struct(layout)
        self._gather_words, self._words = itemgetter(*sources), array("q", bytes(packer.size))
        self._pack_words = partial(packer.pack_into, self._words, 0)

        sizes = (8 * len(launch.fields) for launch in launches)
        self._parameters = array("q", accumulate(sizes, initial=self._words.buffer_info()[0]))
        self._launches = [
            (launch.config, launch.function, self._parameters.buffer_info()[0] + 8 * index)
            for index, launch in enumerate(launches)
        ]
        self._stream = -1
        self._driver_calls: list[tuple[Any, ...]] = []

    def run(self, addresses: list[int], _values: object = None) -> list[Any]:
        """Returns new outputs. `addresses` are those of the inputs, and the list is extended."""
        if int(driver.cuCtxGetCurrent()[1]) != self._context:
            with self._device:
                return self.run(addresses)
        outputs: list[Any] = [allocate and allocate() for allocate in self._output_allocators]
        addresses += [output.data_ptr() for output in outputs if output is not None]
        stream = get_raw_stream(self._device.index)
        # torch's allocator, without the cost of a tensor. It reuses a block only in stream order.
        scratch = self._scratch_bytes and torch._C._cuda_cudaCachingAllocator_raw_alloc(
            self._scratch_bytes, stream
        )
        try:
            addresses += [scratch + offset for offset in self._scratch_offsets]
            addresses += self._constants
            with self._lock:
                if stream != self._stream:
                    self._driver_calls = [
                        (_create_launch_config(*config, stream), function, parameters, 0)
                        for config, function, parameters in self._launches
                    ]
                    self._stream = stream
                self._pack_words(*self._gather_words(addresses))
                for call in self._driver_calls:
                    if (result := driver.cuLaunchKernelEx(*call))[0]:
                        _check_result(result)
        finally:
            if scratch:
                torch._C._cuda_cudaCachingAllocator_raw_delete(scratch)
        return outputs
