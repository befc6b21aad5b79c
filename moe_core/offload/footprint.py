"""Estimates whether a checkpoint fits in memory, and chooses default budgets for its experts."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, Self

from moe_core.arrays import FLOATS
from moe_core.checkpoint.expert_tensors import describe_matrices, find_layers, match_expert_tensors
from moe_core.checkpoint.index import Tensor
from moe_core.dialects import Dialect
from moe_core.formats import Format
from moe_core.resources import get_total_memory

# Of the free memory. The remainder is for the KV cache, activations and other processes.
_RESIDENT_FRACTION, _LOADING_FRACTION, _POOL_FRACTION = 0.9, 0.95, 0.7
_MIN_SPARE_BYTES = 256_000_000
"""A tokenizer and a prompt's activations need about this much, however little memory is free."""
_HOST_TIER_DIVISOR = 8
"""On an integrated GPU the host tier is only a staging area, and needs 1/8 of the budget."""


class Footprint(NamedTuple):
    """The bytes that one rank loads."""

    routed: float
    others: float
    transient: float = 0
    """Allocated only while a resident model loads."""

    @classmethod
    def from_tensors(
        cls,
        tensors: Mapping[str, Tensor],
        dialect: Dialect,
        routed_format: Format | None,
        rank_count: int,
    ) -> Self:
        """`routed_format` is the format to quantize the experts to."""
        names = match_expert_tensors(tensors)
        factors = _compute_growth_factors(tensors, dialect) if dialect.changes_size else {}
        sizes = {
            name: _estimate_loaded_bytes(tensor, routed_format if name in names else None)
            * factors.get(name, 1)
            for name, tensor in tensors.items()
        }
        routed_bytes = sum(sizes[name] for name in names)
        other_bytes = sum(size for name, size in sizes.items() if name not in names)
        return cls(routed_bytes / rank_count, other_bytes)

    def needs_offloading(self, free: int, is_working_set: bool = False) -> bool:
        """A GPU's working set already leaves a reserve, which loading may use."""
        loaded_limit = free if is_working_set else _compute_usable_bytes(free, _RESIDENT_FRACTION)
        loading_memory = get_total_memory() if is_working_set else free
        fits_loading = sum(self) <= _compute_usable_bytes(loading_memory, _LOADING_FRACTION)
        return self.routed > 0 and not (self.routed + self.others <= loaded_limit and fits_loading)

    def compute_budget(self, free: int) -> int:
        return _compute_usable_bytes(free - self.others, _POOL_FRACTION)


def compute_host_budget(free: int) -> int:
    """For the host tier below a GPU cache. The other weights are not in host memory."""
    return _compute_usable_bytes(free, _POOL_FRACTION)


def compute_shared_host_budget(budget: int, device_memory: int | None) -> int:
    """Returns the host tier's part of the one `budget` that both tiers of an integrated GPU use."""
    remainder = 0 if device_memory is None else budget - device_memory
    return max(remainder, budget // _HOST_TIER_DIVISOR)


def _compute_usable_bytes(free: float, fraction: float) -> int:
    return max(0, int(min(fraction * free, free - _MIN_SPARE_BYTES)))


def _compute_growth_factors(tensors: Mapping[str, Tensor], dialect: Dialect) -> dict[str, float]:
    """Returns the factor by which conversion enlarges each tensor of a quantized layer."""
    routed = match_expert_tensors(tensors)
    expert_factors = {
        matrix.name: projection.nbytes * len(matrix.experts) / matrix.nbytes
        for matrices in find_layers(Path(), tensors, "").values()
        for matrix, projection in describe_matrices(matrices, dialect)
    }
    factors = {n: expert_factors.get(f"{m['block']}.{m['matrix']}", 0) for n, m in routed.items()}
    for layer, names in dialect.group_quantized_layers(tensors.keys() - routed.keys()).items():
        stored = {suffix: tensors[name] for suffix, name in names.items()}
        size = dialect.describe(stored, None, layer).nbytes
        factors |= dict.fromkeys(names.values(), size / sum(t.nbytes for t in stored.values()))
    return factors


def _estimate_loaded_bytes(tensor: Tensor, format: Format | None) -> float:
    if format is None or tensor.dtype.name not in FLOATS or len(tensor.shape) < 2:
        return tensor.nbytes
    return math.prod(tensor.shape) * format.compute_bytes_per_weight(tensor.dtype.itemsize)
