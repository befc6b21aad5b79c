"""One test backend for each `ExpertStore` implementation."""

from unittest import mock

import pytest

from cuda_moe.offload import device_cache
from support.backends import CUDA, MLX_KERNELS, TORCH_CPU, Torch, needs_gpu


class HostManagedTorch(Torch):
    """Forces the host-managed cache, as if the experts did not fit in host memory."""

    def activate(self):
        return mock.patch.object(device_cache, "MAX_GPU_MANAGED_EXPERTS", 0)


CUDA_FROM_DISK = [pytest.param(HostManagedTorch("cuda"), id="cuda-disk", marks=needs_gpu)]
DISK_STORES = [*MLX_KERNELS[:1], *TORCH_CPU, *CUDA_FROM_DISK]
ALL_STORES = [*DISK_STORES, *CUDA]


def get_device_option(backend):
    """Returns the keyword arguments that select the backend's device for a store."""
    return {"device": backend.device} if isinstance(backend, Torch) else {}


def open_store(backend, *arguments, **options):
    return backend.package.ExpertStore(*arguments, **get_device_option(backend), **options)
