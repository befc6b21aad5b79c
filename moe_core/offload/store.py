"""The framework-independent part of `ExpertStore`. A subclass supplies memory and a quantizer."""

import math
import sys
import warnings
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any, ClassVar, NoReturn, Self

import numpy as np
from tqdm import tqdm

from moe_core import dialects
from moe_core.activations import Activation
from moe_core.arrays import Array, check_instance
from moe_core.byte_sizes import format_bytes, parse_bytes
from moe_core.checkpoint import expert_tensors, model_config
from moe_core.checkpoint.errors import CheckpointError
from moe_core.checkpoint.expert_tensors import parse_layer_index
from moe_core.checkpoint.index import index_safetensors
from moe_core.formats import find_format, find_requested_format
from moe_core.gguf.checkpoint import open_gguf
from moe_core.io.workers import ReaderPool
from moe_core.offload.budget import PoolDemand, compute_min_memory, divide_memory
from moe_core.offload.cache import SlotCache
from moe_core.offload.layer import LockedLayer, StoreLayer
from moe_core.offload.load_plan import LayerSource, Quantize, plan_layers
from moe_core.offload.loader import Loader, Pool, Stats
from moe_core.offload.read_planner import ReadPlanner
from moe_core.offload.slot_pool import ExpertSpec, PaddedAllocator, SlotStorage, count_expert_bytes
from moe_core.parallel import Shard, get_rank_expert_range, get_resident_weights
from moe_core.resources import get_free_memory, get_total_memory
from moe_core.weights import Experts

_DEFAULT_TOP_K = 8
Sources = Mapping[int, LayerSource]
_ROLES = ("gate", "up", "down")


class ExpertStore(ABC):
    """The subclasses in `mlx_moe` and `cuda_moe` document the arguments and attributes."""

    experts_type: ClassVar[type[Experts[Any]]]
    _budget_name: ClassVar[str] = "memory"
    """The option that limits the pools, for error messages."""

    def __init__(
        self,
        path: str | Path,
        memory: str | int,
        *,
        activation: Activation | None = None,
        bits: int | None = None,
        group_size: int | None = None,
        mode: str | None = None,
        **options: Any,
    ) -> None:
        path = Path(path).expanduser()
        layers, config = _read_layers(open_gguf(path) if path.is_file() else path)
        format = find_requested_format("ExpertStore", group_size, bits, mode)
        formats = {} if format is None else dict.fromkeys(_ROLES, format)
        if activation is None:
            activation = model_config.get_activation(config)
        sources = {i: LayerSource(matrices, activation, formats) for i, matrices in layers.items()}
        options.setdefault("top_k", model_config.get_top_k(config))
        self._open(sources, dialects.dialect_of(config), memory, **options)

    @classmethod
    def from_raw(
        cls,
        path: str | Path,
        *,
        hidden: int,
        intermediate: int,
        num_experts: int,
        memory: str | int,
        group_size: int = 64,
        bits: int = 4,
        activation: Activation = Activation(),
        **options: Any,
    ) -> Self:
        """Opens headerless files named `layerNN.{gate,up,down}_proj.{weight,scales,biases}.bin`.

        Each file holds one layer's experts contiguously, in MLX's affine layout: uint32 weights,
        and bfloat16 scales and biases.

        Args:
            path: The directory of the files.
            hidden: The model width H. Gate and up are `[I, H]`, and down is `[H, I]`.
            intermediate: The expert width I.
            num_experts: The number of experts per layer.
            memory: The budget, in bytes or as a string such as "8GB".
            group_size: The number of weights per scale in the files.
            bits: The bits per weight in the files.
            activation: The experts' activation.
            **options: `top_k`, `page_cache`, `timeout` and, in `cuda_moe`, `host_memory` and
                `device`, as for the constructor.

        Returns:
            A store whose layer indices are the NN of the file names.

        Raises:
            ValueError: The sizes or the format are invalid, or `memory` is out of range.
            OSError: A file is missing, or its size does not match the arguments.

        Example:
            >>> store = ExpertStore.from_raw(
            ...     "experts", hidden=2048, intermediate=768, num_experts=128, memory="8GB"
            ... )
        """
        format, directory = find_format("from_raw", group_size, bits), Path(path).expanduser()
        sizes = hidden, intermediate, num_experts
        layers = expert_tensors.find_raw_layers(directory, *sizes, format)
        sources = {i: LayerSource(matrices, activation, {}) for i, matrices in layers.items()}
        dialect = dialects.dialect_of({"quantization": format.keywords})
        return cls.from_sources(sources, dialect, memory, **options)

    @classmethod
    def from_sources(
        cls, sources: Sources, dialect: dialects.Dialect, memory: str | int, **options: Any
    ) -> Self:
        store = cls.__new__(cls)
        store._open(sources, dialect, memory, **options)
        return store

    @classmethod
    def load_resident(
        cls, source: LayerSource, dialect: dialects.Dialect, **options: Any
    ) -> Experts[Any]:
        """Reads all of one layer's experts, in order."""
        layer = cls.from_sources({0: source}, dialect, sys.maxsize, **options).layer(0)
        layer.run_locked(LockedLayer.fetch_all)
        return layer.slots

    @classmethod
    def open_layers(
        cls,
        sources: Sources,
        dialect: dialects.Dialect,
        memory: int | None,
        rank: int = 0,
        rank_count: int = 1,
        **options: Any,
    ) -> tuple[Self | None, dict[int, Any]]:
        """Returns a store unless `memory` is None, and each layer's `experts` for this rank."""
        local, first_ids = {}, {}
        for index, source in sources.items():
            ids = get_rank_expert_range(source.num_experts, rank, rank_count)
            subset = [replace(m, experts=m.experts[ids.start : ids.stop]) for m in source.matrices]
            local[index], first_ids[index] = source._replace(matrices=subset), ids.start
        store = None if memory is None else cls.from_sources(local, dialect, memory, **options)
        layers: dict[int, Any] = {}
        progress = tqdm(local.items(), "Reading", unit="layer", disable=None, leave=False, delay=2)
        for index, source in progress:
            experts = store.layer(index) if store else cls.load_resident(source, dialect, **options)
            formats = [str(p.format) for p in get_resident_weights(experts).projections.values()]
            shard = Shard(experts, first_ids[index], rank, f"{index} {formats} {source.activation}")
            layers[index] = shard if rank_count > 1 else experts
        return store, layers

    def layer(self, number: int) -> StoreLayer:
        """Returns one layer's offloaded experts.

        Args:
            number: The layer's index in the checkpoint, where dense layers count too.

        Returns:
            The `experts` argument for `fused_moe` or `expert_outputs`.

        Raises:
            ValueError: `number` is not in `layers`.

        Example:
            >>> y = fused_moe(x, ids, scores, store.layer(store.layers[0]))
        """
        if number not in self._layers:
            raise ValueError(f"[ExpertStore] Layer {number!r} has no experts; {self.layers} do.")
        return self._layers[number]

    @property
    def layers(self) -> list[int]:
        """The checkpoint's indices of the layers that have routed experts, in ascending order."""
        return list(self._layers)

    @property
    def stats(self) -> Stats:
        """A snapshot of the cache statistics since the store was opened."""
        resident_bytes = sum(pool.cache.cached_count * pool.expert_bytes for pool in self._pools)
        return replace(self._loader.stats, resident_bytes=resident_bytes)

    def __deepcopy__(self, memo: object) -> Self:
        return self  # Copies of a model share one cache.

    def __reduce__(self) -> NoReturn:
        raise TypeError("[ExpertStore] A store cannot be pickled. Open one in each process.")

    @abstractmethod
    def _allocate_array(self, shape: tuple[int, ...], dtype: np.dtype) -> tuple[Array, np.ndarray]:
        """Returns a new array, and its memory as `[shape[0], bytes]`."""

    @abstractmethod
    def _get_quantizer(self) -> Quantize:
        """Returns a function that any thread may call."""

    def _get_padded_allocator(self) -> PaddedAllocator | None:
        """Returns None unless the kernels that read the slots accept unaligned weights."""
        return None

    def _get_free_memory(self) -> int:
        return get_free_memory()

    def _get_max_array_bytes(self) -> int:
        return sys.maxsize

    def _budget_device_cache(self, demands: Sequence[PoolDemand]) -> None:
        """Budgets a cache above the pools. It runs first, because allocating the pools is slow."""
        return

    def _open(
        self,
        sources: Sources,
        dialect: dialects.Dialect,
        memory: str | int,
        *,
        top_k: int | None = None,
        page_cache: bool | None = None,
        timeout: float = 60.0,
        may_grow: bool = False,
    ) -> None:
        """With `may_grow`, a budget below the minimum is raised to the minimum."""
        self.memory = parse_bytes("ExpertStore", memory)
        _check_options(top_k, page_cache, timeout)
        planned = plan_layers(sources, dialect, self._get_quantizer())
        pool_layers: dict[tuple[ExpertSpec, int], list[int]] = defaultdict(list)
        for index, matrices in planned.items():
            specs = sorted(item for _, plan in matrices for item in plan.specs.items())
            pool_layers[tuple(specs), sources[index].num_experts].append(index)

        def list_demands(is_padded: bool) -> list[PoolDemand]:
            min_slots = top_k or _DEFAULT_TOP_K
            return [
                PoolDemand(count_expert_bytes(spec, is_padded), n * len(indices), min(min_slots, n))
                for (spec, n), indices in pool_layers.items()
            ]

        all_matrices = [pair for matrices in planned.values() for pair in matrices]
        staging_bytes = max(plan.staging_bytes for _, plan in all_matrices)
        self.converts = staging_bytes > 0
        self.nbytes = sum(d.expert_bytes * d.expert_count for d in list_demands(False))
        remaining_memory = self._check_system_memory()
        if page_cache is None:
            # A page cache that cannot hold the experts only slows reads and evicts other files.
            page_cache = sum(matrix.nbytes for matrix, _ in all_matrices) < remaining_memory / 2
        self._is_direct = not page_cache
        self._budget_device_cache(list_demands(False))
        # If all experts fit, each is read only once, and padding might keep them from fitting.
        needs_padding = not page_cache and self.memory < self.nbytes
        allocator = self._get_padded_allocator() if needs_padding else None
        requirements = list_demands(allocator is not None), staging_bytes, not page_cache
        if may_grow:
            self.memory = max(self.memory, compute_min_memory(*requirements))
        slot_counts, *readers = divide_memory(self.memory, *requirements, self._budget_name)

        self._loader = loader = Loader(ReaderPool(*readers), timeout)
        self._pools: list[Pool] = []
        layers, projection_type = {}, self.experts_type.projection_type
        for ((spec, count), indices), slots in zip(pool_layers.items(), slot_counts, strict=True):
            slots = self._limit_slot_count(spec, slots, min(top_k or _DEFAULT_TOP_K, count))
            pool = Pool(SlotCache(len(indices), count, slots), count_expert_bytes(spec))
            storage = SlotStorage(spec, slots, projection_type, self._allocate_array, allocator)
            self._pools.append(pool)
            for pool_index, i in enumerate(indices):
                projections, arrays = storage.get_layer_views(planned[i])
                gate, up, down = map(projections.get, _ROLES)
                weights = self.experts_type(gate, up, down, sources[i].activation)
                planner = ReadPlanner(planned[i], arrays, not page_cache)
                layers[i] = StoreLayer(
                    i, planner, pool, pool_index, weights, arrays, loader, i == min(planned)
                )
        self._layers = dict(sorted(layers.items()))

    def _limit_slot_count(self, spec: ExpertSpec, slot_count: int, min_count: int) -> int:
        """Each array of a pool is one buffer, whose size Metal limits."""
        array_bytes = max(array.nbytes for _, projection in spec for array in projection.arrays)
        if (max_count := self._get_max_array_bytes() // array_bytes) >= slot_count:
            return slot_count
        cause = f"[ExpertStore] The GPU's largest buffer holds {max_count} experts' weights"
        # A resident layer has an unlimited budget, and needs a slot for each expert.
        if max_count < (required := slot_count if self.memory == sys.maxsize else min_count):
            raise ValueError(f"{cause}, but a layer needs {required}.")
        warnings.warn(f"{cause}, so the cache has that many slots, not {slot_count}.", stacklevel=1)
        return max_count

    def _check_system_memory(self) -> int:
        """Returns the memory that full pools leave free.

        Pages are committed only as slots fill, so an excessive budget would fail much later.
        """
        required, free = min(self.memory, self.nbytes), self._get_free_memory()
        prefix = f"[ExpertStore] {self._budget_name} lets the experts take {format_bytes(required)}"
        if required > (total := get_total_memory()):
            raise ValueError(f"{prefix}, but this machine has {format_bytes(total)}.")
        if required > free:
            risk = "so the system may swap or kill this process"
            warnings.warn(f"{prefix}, but {format_bytes(free)} are free, {risk}.", stacklevel=1)
        return free - required


def _read_layers(directory: Path) -> tuple[expert_tensors.Layers, dict[str, Any]]:
    """Returns the expert layers and the config. With no model to validate them, the config does."""
    tensors, config = index_safetensors(directory), dialects.read_config(directory)
    if layer_count := model_config.get_layer_count(config):
        tensors = {n: t for n, t in tensors.items() if (parse_layer_index(n) or 0) < layer_count}
    layers = expert_tensors.find_layers(directory, tensors, str(config.get("model_type")))
    expert_tensors.check_expert_tensors(directory, tensors)
    expected_count = model_config.get_min_expert_count(config)
    for matrix, *_ in layers.values():
        # The ops skip an id that is out of range, so missing experts would go unnoticed.
        if (count := len(matrix.experts)) < expected_count:
            cause = f"holds {count} experts in {matrix.name}"
            raise CheckpointError(directory, f"{cause}, but config.json declares {expected_count}")
    return layers, config


def _check_options(top_k: int | None, page_cache: bool | None, timeout: float) -> None:
    if top_k is not None and (type(top_k) is not int or top_k < 1):
        raise ValueError(f"[ExpertStore] top_k must be a positive integer but is {top_k!r}.")
    if page_cache is not None:
        check_instance("ExpertStore", "page_cache", page_cache, bool)
    if not isinstance(timeout, Real) or not 0 < timeout < math.inf:
        raise ValueError(f"[ExpertStore] timeout must be a positive number but is {timeout!r}.")
