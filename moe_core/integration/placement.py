"""Decides whether a model's routed experts are resident, offloaded or sharded, and opens them."""

import dataclasses
import logging
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

from moe_core.activations import Activation
from moe_core.byte_sizes import format_bytes, parse_bytes
from moe_core.checkpoint.errors import CheckpointError
from moe_core.checkpoint.expert_tensors import ExpertMatrix, find_layers, parse_layer_index
from moe_core.checkpoint.index import Tensor
from moe_core.checkpoint.model_config import get_top_k
from moe_core.dialects import dialect_of
from moe_core.formats import Format
from moe_core.offload.footprint import Footprint, compute_host_budget, compute_shared_host_budget
from moe_core.offload.load_plan import LayerSource
from moe_core.offload.store import ExpertStore
from moe_core.parallel import get_resident_weights


class PlacementError(ValueError):
    """The experts cannot be offloaded or sharded. The message is a clause that gives the reason."""


class ExpertModule(NamedTuple):
    """What a model's module requires of the experts that replace its parameters."""

    activation: Activation
    formats: Mapping[str, Format]
    """The format to quantize each role to."""
    adapt_matrix: Callable[[ExpertMatrix], ExpertMatrix]
    """Applies what only the model knows about a stored matrix, or raises `ValueError`."""
    check_weights: Callable[[Any, int], None]
    """Given an `Experts` and the layer's expert count, raises `ValueError` on a mismatch."""


@dataclasses.dataclass(frozen=True)
class Placement:
    """Where one rank keeps its routed experts. Budgets are in bytes."""

    logger: logging.Logger
    memory: int | None = None
    host_memory: int | None = None
    rank: int = 0
    rank_count: int = 1
    may_grow: bool = False
    """Whether `memory` is a default, which the store may raise to fit one token's experts."""
    has_working_set: bool = False
    """Whether free memory is that of an Apple GPU's working set, all of which a model may use."""

    @classmethod
    def parse_budgets(
        cls, logger: logging.Logger, memory: str | int | None, host_memory: str | int | None = None
    ) -> Self:
        return cls(
            logger,
            None if memory is None else parse_bytes("load", memory),
            None if host_memory is None else parse_bytes("load", host_memory, "host_memory"),
        )

    def shard_experts(self, rank: int, rank_count: int) -> Self:
        return dataclasses.replace(self, rank=rank, rank_count=rank_count)

    @property
    def is_resident(self) -> bool:
        """Whether all the experts remain parameters of the model."""
        return self.memory is None and self.host_memory is None and self.rank_count == 1

    def fill_default_budgets(
        self,
        footprint: Footprint,
        free_bytes: int,
        *,
        free_host_bytes: int | None = None,
        is_integrated: bool = False,
    ) -> Self:
        """Chooses any unset budget if one is set, or if the model exceeds `free_bytes`.

        A store with a host cache needs `free_host_bytes` for a discrete GPU, or `is_integrated`.
        """
        memory, host_memory = self.memory, self.host_memory
        if memory is None:
            if footprint.needs_offloading(free_bytes, self.has_working_set):
                self.logger.warning(
                    "The model does not fit in %s of free memory.", format_bytes(free_bytes)
                )
            elif host_memory is None:
                return self
        budget = footprint.compute_budget(free_bytes)
        if is_integrated:  # Both caches and the other weights share the same physical memory.
            if host_memory is None:
                host_memory = compute_shared_host_budget(budget, memory)
            budget = max(0, budget - host_memory)
        elif free_host_bytes is not None and host_memory is None:
            host_memory = compute_host_budget(free_host_bytes)
        if memory is None:
            return dataclasses.replace(self, memory=budget, host_memory=host_memory, may_grow=True)
        return dataclasses.replace(self, host_memory=host_memory)

    def report_failure(self, error: ValueError) -> None:
        """Raises unless this placement, as the caller requested it, allows a resident model."""
        if not self.is_resident:
            action = "sharded across ranks" if self.rank_count > 1 else "streamed"
            raise ValueError(f"[load] The model cannot be {action}: {error}.") from None
        self.logger.warning("Loading the whole model, since it cannot be streamed: %s.", error)

    def open_experts[Store: ExpertStore](
        self,
        store_type: type[Store],
        modules: Mapping[str, ExpertModule],
        directory: Path,
        config: Mapping[str, Any],
        tensors: Mapping[str, Tensor],
        **store_options: Any,
    ) -> tuple[Store | None, dict[str, Any]]:
        """Returns the store, if there is a budget, and the experts for each path in `modules`.

        `tensors` excludes the layers that the model does not use. Raises `PlacementError`.
        """
        if self.host_memory is not None:
            store_options["host_memory"] = self.host_memory
        try:
            layers = find_layers(directory, tensors, str(config.get("model_type")))
            paths = _match_layers(modules, layers)
            sources = {}
            for index, path in paths.items():
                activation, formats, adapt_matrix, _ = modules[path]
                matrices = list(map(adapt_matrix, layers[index]))
                sources[index] = LayerSource(matrices, activation, formats)
            store_options |= {"top_k": get_top_k(config), "may_grow": self.may_grow}
            dialect = dialect_of(config)
            store, experts = store_type.open_layers(
                sources, dialect, self.memory, self.rank, self.rank_count, **store_options
            )
            for index, path in paths.items():
                weights = get_resident_weights(experts[index])
                modules[path].check_weights(weights, sources[index].num_experts)
        except (CheckpointError, ValueError) as error:
            # The store's messages are sentences that start with the operation in brackets.
            raise PlacementError(re.sub(r"^\[\w+\] |\.$", "", str(error))) from error
        if store is not None:
            self._log_store(store)
        return store, {path: experts[index] for index, path in paths.items()}

    def _log_store(self, store: Any) -> None:
        reads_disk, limits = getattr(store, "reads_disk", True), format_bytes(store.memory)
        if hasattr(store, "host_memory"):
            limits += f" and {format_bytes(min(store.host_memory, store.nbytes))} on the host"
        source = "disk" if reads_disk else "host memory"
        size = format_bytes(store.nbytes)
        self.logger.info("Streaming %s of experts from %s, within %s.", size, source, limits)
        if reads_disk and store.converts:
            self.logger.warning(
                "Each miss is converted, which is slower than reading an MLX checkpoint."
            )


def _match_layers(
    modules: Mapping[str, ExpertModule], layers: Mapping[int, list[ExpertMatrix]]
) -> dict[int, str]:
    """Returns the module path for each checkpoint layer. The mapping must be one-to-one."""
    paths: dict[int, str] = {}
    for path in modules:
        if (index := parse_layer_index(path)) is None or index in paths:
            raise ValueError(f"{path} is not the only expert module of a numbered layer")
        if index not in layers:
            raise ValueError(f"the checkpoint has no expert tensors with known names for {path}")
        paths[index] = path
    if unmatched := layers.keys() - paths.keys():
        raise ValueError(f"the model has no expert module for {layers[min(unmatched)][0].name}")
    return paths
