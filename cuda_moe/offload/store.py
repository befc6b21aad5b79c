"""`ExpertStore` in three tiers: slots on the GPU, pinned host memory, and the checkpoint."""

import itertools
import math
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from cuda_moe.descriptors import ExpertsDescriptor
from cuda_moe.devices import Device, choose_device
from cuda_moe.interop import from_numpy, to_numpy
from cuda_moe.offload import device_cache
from cuda_moe.offload.layer import OffloadedLayer
from cuda_moe.weights import Experts, Projection, quantize
from moe_core import Format, reference
from moe_core.byte_sizes import parse_bytes
from moe_core.dialects import Dialect
from moe_core.io.alignment import allocate_aligned_rows
from moe_core.lazy_imports import LazyModule
from moe_core.offload import store
from moe_core.offload.budget import PoolDemand, compute_min_memory, divide_memory
from moe_core.offload.footprint import compute_host_budget, compute_shared_host_budget
from moe_core.offload.layer import LockedLayer
from moe_core.offload.load_plan import LayerSource, Quantize
from moe_core.offload.slot_pool import PaddedAllocator
from moe_core.resources import get_free_memory

if TYPE_CHECKING:
    from cuda_moe.backends.cuda import offload
else:
    offload = LazyModule("cuda_moe.backends.cuda.offload")  # macOS has no CUDA bindings.

_layer_keys = itertools.count()


class HostStore(store.ExpertStore):
    """The host memory and disk tiers."""

    experts_type = Experts

    def _open(self, *arguments: Any, **options: Any) -> None:
        self.device: torch.device = options.pop("device")
        super()._open(*arguments, **options)

    def _allocate_array(self, shape: tuple[int, ...], dtype: np.dtype) -> tuple[Tensor, np.ndarray]:
        memory = self._allocate_bytes(math.prod(shape) * dtype.itemsize)
        return from_numpy(memory.view(dtype).reshape(shape)), memory.reshape(shape[0], -1)

    def _allocate_bytes(self, size: int, is_for_disk: bool = False) -> np.ndarray:
        return np.empty(size, np.uint8)

    def _get_quantizer(self) -> Quantize:
        return partial(quantize_on_device, self.device)


class ExpertStore(HostStore):
    """Offloaded experts, which are copied into a GPU cache when a call routes tokens to them.

    `store.layer(i)` replaces an `Experts` in `fused_moe` and `expert_outputs`, with bitwise
    identical results.

    Args:
        path: The directory of a safetensors checkpoint.
        memory: The GPU memory for cached experts, in bytes or as text such as "8GB".
        host_memory: The pinned host memory. Experts that exceed it are read from disk on demand.
            The default is 70% of the free memory. An integrated GPU's `memory` counts towards it.
        device: The default is the current GPU, or the CPU if there is none.
        activation: The default is the model's. It is required for an unknown model type.
        bits: With `group_size` and `mode`, the format to quantize unquantized experts to.
        group_size: The number of weights per scale.
        mode: The quantization mode, as for `quantize`.
        top_k: The experts per token, which sets the minimum budgets. The default is the model's.
        page_cache: Whether reads use the page cache. By default they do if the experts take less
            than half of the memory that `host_memory` leaves free.
        timeout: A call raises `TimeoutError` after this many seconds without a finished read.

    Attributes:
        memory: The GPU budget in bytes.
        host_memory: The host budget in bytes.
        nbytes: The size of all experts in memory.
        converts: Whether each expert is converted after it is read from disk.
        reads_disk: If false, every expert is in host memory, and calls never wait for the GPU.

    Raises:
        ValueError: A budget is too small for one token, or the checkpoint is invalid.
        OSError: A file cannot be read, or host memory cannot be pinned.

    Example:
        >>> store = ExpertStore("Qwen3-30B-A3B-4bit", "8GB")
        >>> y = fused_moe(x, ids, scores, store.layer(0))
    """

    _budget_name = "host_memory"

    @classmethod
    def load_resident(cls, source: LayerSource, dialect: Dialect, **options: Any) -> Experts:
        device = choose_device("ExpertStore", options["device"])
        experts = HostStore.load_resident(source, dialect, device=device)
        return Experts.from_weights(experts, lambda tensor: tensor.to(device))

    @property
    def stats(self) -> device_cache.Stats:
        """Cumulative cache statistics. Reading them synchronizes the GPU."""
        parts = [vars(cache.get_stats()) for cache in self._device_caches]
        totals = {name: sum(part[name] for part in parts) for name in parts[0]}
        return device_cache.Stats(**totals | {"bytes_read": self._loader.stats.bytes_read})

    def _open(
        self,
        sources: store.Sources,
        dialect: Dialect,
        memory: str | int,
        *,
        host_memory: str | int | None = None,
        device: Device = None,
        may_grow: bool = False,
        **options: Any,
    ) -> None:
        self._device_memory, self._may_grow = parse_bytes("ExpertStore", memory), may_grow
        device = choose_device("ExpertStore", device)
        if host_memory is None:
            host_memory = _choose_host_memory(device, self._device_memory)
            options["may_grow"] = device.type != "cuda"
        host_memory = parse_bytes("ExpertStore", host_memory, "host_memory")
        super()._open(sources, dialect, host_memory, device=device, **options)
        self.host_memory, self.memory = self.memory, self._device_memory

        self.reads_disk = device.type != "cuda" or any(
            pool.cache.slot_count < pool.cache.expert_to_slot.size
            or pool.cache.expert_to_slot.shape[1] > device_cache.MAX_GPU_MANAGED_EXPERTS
            for pool in self._pools
        )
        with torch.inference_mode(False):  # Inference tensors are writable only in that mode.
            self._create_device_caches()
        if not self.reads_disk:
            for layer in tqdm(self._layers.values(), "Reading", disable=None, leave=False, delay=2):
                layer.run_locked(LockedLayer.fetch_all)
            torch.cuda.synchronize(device)  # The first call may be on any stream.

    def _budget_device_cache(self, demands: Sequence[PoolDemand]) -> None:
        if self._may_grow:
            self._device_memory = max(self._device_memory, compute_min_memory(demands))
        self._device_slots, *_ = divide_memory(self._device_memory, demands)

    def _get_padded_allocator(self) -> PaddedAllocator:
        """Only uploads read host memory, and they take weights at any address."""
        return PaddedAllocator(self._allocate_aligned_rows, _view_at_offset)

    def _allocate_aligned_rows(self, count: int, size: int) -> tuple[Tensor, np.ndarray]:
        rows = allocate_aligned_rows(partial(self._allocate_bytes, is_for_disk=True), count, size)
        return from_numpy(rows), rows

    def _allocate_bytes(self, size: int, is_for_disk: bool = False) -> np.ndarray:
        if self.device.type != "cuda":
            return super()._allocate_bytes(size)
        return offload.allocate_pinned(size, self.device, is_for_disk)

    def _create_device_caches(self) -> None:
        cls = device_cache.HostManagedCache if self.reads_disk else device_cache.GpuManagedCache
        self._device_caches: list[device_cache.DeviceCache] = []
        for pool, slot_count in zip(self._pools, self._device_slots, strict=True):
            layers = [layer for layer in self._layers.values() if layer.pool is pool]
            self._device_caches.append(cache := cls(layers, slot_count, self.device))
            slots = cache.slots.descriptor
            for layer in layers:
                parts = slots.gate, slots.up, slots.down, layer.slots.activation
                descriptor = ExpertsDescriptor(*parts, layer_key=next(_layer_keys))
                self._layers[layer.index] = OffloadedLayer(
                    **vars(layer), cache=cache, descriptor=descriptor
                )


def _choose_host_memory(device: torch.device, device_memory: int) -> int:
    if device.type != "cuda":
        return 0
    budget = compute_host_budget(get_free_memory())
    if torch.cuda.get_device_properties(device).is_integrated:  # Both tiers use the same memory.
        return compute_shared_host_budget(budget, device_memory)
    return budget


def _view_at_offset(rows: Tensor, offset: int, shape: tuple[int, ...], dtype: np.dtype) -> Tensor:
    size = math.prod(shape[1:]) * dtype.itemsize
    return from_numpy(rows.numpy()[:, offset : offset + size].view(dtype).reshape(shape))


def quantize_on_device(
    device: torch.device, weight: np.ndarray, format: Format
) -> reference.Projection:
    """Uses the device that would quantize a resident model, for bitwise identical weights."""
    quantized: Projection = quantize(from_numpy(weight).to(device), **format.keywords)
    words, *others = (to_numpy(array.cpu()) for array in quantized.arrays.values())
    return reference.Projection(words.view(np.uint32), *others, **format.keywords)
