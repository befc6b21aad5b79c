"""Every backend of the ops, behind one interface that takes and returns NumPy arrays."""

import contextlib
import types
import warnings

import numpy as np
import pytest
import torch

import cuda_moe
from cuda_moe import interop
from cuda_moe.backends.cuda.heuristics import force_kernel
from moe_core import reference
from support import torch_oracle
from support.optional_mlx import HAS_MLX, metal_emulator, mlx_moe, mx, native

HAS_GPU = torch.cuda.is_available()
needs_gpu = pytest.mark.gpu


class Backend:
    """`backend.fused_moe(...)` has the reference's signature, and runs on this backend."""

    oracle = reference
    """The implementation of the expert ops that computes expected results."""

    def convert(self, value):
        if isinstance(value, np.ndarray):
            return self.array(value)
        if isinstance(value, reference.Experts):
            return self.package.Experts.from_weights(value, self.array)
        if isinstance(value, reference.Projection):
            return self.package.Projection.from_weights(value, self.array)
        if isinstance(value, np.dtype):
            return getattr(self.framework, value.name)
        return value

    def __getattr__(self, op):
        return self.wrap_function(getattr(self.package, op))

    def convert_results(self, value):
        if isinstance(value, tuple):
            return tuple(map(self.convert_results, value))
        return None if value is None else self.numpy(value)

    def wrap_function(self, function):
        if isinstance(function, types.ModuleType):  # Such as `backend.hyper`.
            functions = {
                name: self.wrap_function(getattr(function, name)) for name in function.__all__
            }
            return types.SimpleNamespace(**functions)

        def call_function(*args, **kwargs):
            kwargs = {name: self.convert(value) for name, value in kwargs.items()}
            return self.convert_results(function(*map(self.convert, args), **kwargs))

        return call_function


class Mlx(Backend):
    def __init__(self, instruction_set=None):
        self.package, self.framework, self.instruction_set = mlx_moe, mx, instruction_set

    def array(self, value):
        return mlx_moe.weights.from_numpy(value)

    def numpy(self, array):
        return mlx_moe.weights.to_numpy(array)

    def as_strided(self, array, shape, strides, offset):
        return mx.as_strided(array, shape, strides, offset)

    def measure_peak_memory(self, function, *args):
        """Returns the result and the peak bytes, excluding it and earlier allocations."""
        mx.eval([arg for arg in args if isinstance(arg, mx.array)])
        mx.synchronize()
        before = mx.get_active_memory()
        mx.reset_peak_memory()
        mx.eval(result := function(*args))
        return result, mx.get_peak_memory() - before - result.nbytes

    @contextlib.contextmanager
    def activate(self):
        name, devices = self.instruction_set, mlx_moe.devices
        kernels = devices.force_instruction_set(name) if name else mlx_moe.composition()
        with mx.stream(mx.cpu), kernels:
            yield


class Metal(Mlx):
    """A failed self-check is an error here, since the fallback would pass every test."""

    def __init__(self, context):
        super().__init__()
        self.context = context

    @contextlib.contextmanager
    def activate(self):
        with self.context(), warnings.catch_warnings():
            warnings.filterwarnings("error", ".*self-check")
            yield


class Torch(Backend):
    def __init__(self, device, **forced):
        """`forced` holds the arguments of `force_kernel`."""
        self.package, self.framework, self.device, self.forced = cuda_moe, torch, device, forced
        self.oracle = torch_oracle if device == "cpu" else reference

    def array(self, value):
        return interop.from_numpy(value).to(self.device)

    def numpy(self, tensor):
        return interop.to_numpy(tensor.cpu())

    def as_strided(self, tensor, shape, strides, offset):
        return tensor.as_strided(shape, strides, offset)

    def measure_peak_memory(self, function, *args):
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        result = function(*args)
        return result, torch.cuda.max_memory_allocated() - before - result.nbytes

    def activate(self):
        return force_kernel(**self.forced)


def _create_parameter(name, backend, *marks):
    return pytest.param(backend, id=name, marks=marks)


INSTRUCTION_SETS = native.get_cpu_instruction_sets() if HAS_MLX else ["baseline"]
MLX_KERNELS = [
    _create_parameter(f"mlx-{name}", Mlx(name), pytest.mark.mlx) for name in INSTRUCTION_SETS
]
MLX_FALLBACK = [_create_parameter("mlx-fallback", Mlx(), pytest.mark.mlx)]
METAL_EMULATED = [
    _create_parameter("metal-emulated", Metal(metal_emulator.emulating), pytest.mark.emulator)
]
METAL_GPU = [_create_parameter("metal", Metal(lambda: mx.stream(mx.gpu)), pytest.mark.metal)]
METAL = [*METAL_EMULATED, *METAL_GPU]
TORCH_CPU = [_create_parameter("torch-cpu", Torch("cpu"))]
RTX_LIMITS = {"use_wgmma": False, "use_pdl": False, "shared_bytes": 99 << 10}
CUDA_PATHS = [
    _create_parameter(f"cuda-{name}", Torch("cuda", **forced), needs_gpu)
    for name, forced in {
        "gemv": {"kernel": "gemv"},
        "small-m": {"kernel": "small_m"},
        "persistent": {"kernel": "persistent"},
        "persistent-mma": {"kernel": "persistent", **RTX_LIMITS},
        "small-m-mma": {"kernel": "small_m", **RTX_LIMITS},
    }.items()
]
CUDA = [_create_parameter("cuda", Torch("cuda"), needs_gpu)]

ALL_BACKENDS = [*MLX_KERNELS, *MLX_FALLBACK, *METAL, *TORCH_CPU, *CUDA_PATHS]
ALL_MLX = [*MLX_KERNELS, *MLX_FALLBACK, *METAL]
ALL_TORCH = [*TORCH_CPU, *CUDA]
SMALL_OP_BACKENDS = [*ALL_MLX, *ALL_TORCH]
"""`route`, `hyper` and `delta` do not depend on the kernels that the expert ops select."""
DEFAULT_MLX = [*MLX_KERNELS[:1], *METAL]
DEFAULT_KERNELS = [*MLX_KERNELS[:1], *METAL_GPU, *CUDA]


def on_backends(*groups):
    """Runs a test on these backends instead of on all."""
    parameters = [parameter for group in groups for parameter in group]
    return pytest.mark.parametrize("backend", parameters, indirect=True)
