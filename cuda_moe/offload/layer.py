"""One layer of an `ExpertStore`, as the ops receive it."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from torch import Tensor

from cuda_moe.descriptors import ExpertsDescriptor
from cuda_moe.offload.device_cache import DeviceCache
from moe_core.offload.layer import LockedLayer, StoreLayer


@dataclass(frozen=True, eq=False, repr=False)
class OffloadedLayer(StoreLayer):
    cache: DeviceCache
    descriptor: ExpertsDescriptor
    """The slots on the GPU. The inherited `slots` are those in host memory."""

    def __post_init__(self) -> None:
        layers_by_key[self.descriptor.layer_key] = self

    def run_backend(self, op: str, ids: Tensor, run: Callable[..., Any]) -> Any:
        """Calls `run(fetch=...)` with exclusive access to the slots.

        If that returns a cached launch, returns a function that repeats it with the same access.
        """
        launch = self.run_locked(lambda locked: run(fetch=self.cache.begin_call(op, locked, ids)))
        # The launch cache outlives stores, so the result must not reference the layer's memory.
        if self.cache.uses_kernel:
            serializer = self.cache.serializer
            return launch and partial(self.loader.lock.run_locked, serializer.run, launch)
        return launch and partial(_repeat_call, op, self.descriptor.layer_key, launch)

    def __deepcopy__(self, memo: object) -> Self:
        return self


layers_by_key = weakref.WeakValueDictionary[int | None, OffloadedLayer]()
"""A compiled graph refers to a layer by its key."""


def _repeat_call(op: str, layer_key: int | None, launch: Any, addresses: Any, values: Any) -> Any:
    """Repeats a call on a `HostManagedCache`. Both ops take `ids` as their second argument."""
    layer: Any = layers_by_key[layer_key]

    def run(locked: LockedLayer) -> Any:
        layer.cache.repeat_fetch(op, locked, values[1])
        return launch(addresses, values)

    return layer.run_locked(run)
