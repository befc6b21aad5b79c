"""A fake CUDA driver that records launches, with CPU tensors in place of GPU tensors."""

import ctypes
import re
from functools import cache
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch

from cuda_moe.ops import dispatch

jit = pytest.importorskip("cuda_moe.backends.cuda.jit", reason="needs the CUDA bindings")
runtime = pytest.importorskip("cuda_moe.backends.cuda.runtime")
get_cubin = jit.get_cubin

SHARED_KIB = {80: 163, 89: 99, 90: 227, 120: 99}


class Launch(NamedTuple):
    name: str
    source: str
    block_count: int
    shared_bytes: int
    uses_pdl: bool
    fields: dict


class FakeGpu:
    def __init__(self, monkeypatch, architecture=90, sm_count=132):
        self.architecture, self.launches, self.allocations = architecture, [], {}
        properties = SimpleNamespace(
            major=architecture // 10,
            minor=architecture % 10,
            multi_processor_count=sm_count,
            shared_memory_per_block_optin=SHARED_KIB[architecture] << 10,
        )
        functions = {
            **dict.fromkeys(("cuDeviceGet", "cuDevicePrimaryCtxRetain"), lambda _: (0, 0)),
            **{f"cuCtx{verb}Current": lambda *_: (0, 0) for verb in ("Get", "Push", "Pop")},
            "cuModuleLoadData": lambda source: (0, source),
            "cuModuleGetFunction": lambda source, name: (0, (name.decode(), source)),
            "cuFuncSetAttribute": lambda *_: (0,),
            "cuLaunchKernelEx": self._record_launch,
        }
        for name, function in functions.items():
            monkeypatch.setattr(runtime.driver, name, function)
        monkeypatch.setattr(jit, "get_cubin", lambda source, _: source)
        monkeypatch.setattr(runtime, "get_device", cache(runtime.Device))
        monkeypatch.setattr(runtime, "get_raw_stream", lambda _: 0)
        for verb, function in {"alloc": self._allocate, "delete": self.allocations.pop}.items():
            monkeypatch.setattr(torch._C, f"_cuda_cudaCachingAllocator_raw_{verb}", function)
        monkeypatch.setattr(dispatch, "launch_cache", {})
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
        monkeypatch.setattr(torch.Tensor, "is_cuda", True)

    def _allocate(self, size, _stream):
        buffer = torch.empty(0, dtype=torch.uint8).new_empty(size)
        self.allocations[buffer.data_ptr()] = buffer
        return buffer.data_ptr()

    def _record_launch(self, config, function, parameters, _):
        names = re.findall(r"CHECK_ARGUMENT\((\S+),", function[1])
        [address] = (ctypes.c_int64 * 1).from_address(parameters)
        fields = dict(zip(names, (ctypes.c_int64 * len(names)).from_address(address), strict=True))
        grid = config.gridDimX, config.sharedMemBytes, config.numAttrs > 0
        self.launches.append(Launch(*function, *grid, fields))
        return (0,)

    def compile_kernels(self):
        """Compiles all that was launched, and returns the kernels' names."""
        for launch in {launch.source: launch for launch in self.launches}.values():
            cubin = get_cubin(launch.source, self.architecture)
            assert cubin.startswith(b"\x7fELF") and launch.name.encode() in cubin
            assert launch.shared_bytes <= SHARED_KIB[self.architecture] << 10
        return {launch.name.removeprefix("moe_") for launch in self.launches}
