"""The memory that a model's arrays occupy once they are evaluated."""

import mlx.nn as nn

from mlx_moe.lm.modules.switch import find_switches
from mlx_moe.lm.modules.weights import get_own_arrays
from moe_core.offload.footprint import Footprint


def count_own_bytes(module: nn.Module) -> int:
    return sum(array.nbytes for array in get_own_arrays([module]))


def count_total_bytes(module: nn.Module) -> int:
    return sum(map(count_own_bytes, module.modules()))


def estimate_transient_bytes(model: nn.Module) -> int:
    """Takes the unquantized model. A module may be split or stacked from a copy of equal size."""
    return 2 * max(map(count_own_bytes, model.modules()))


def compute_footprint(model: nn.Module, rank_count: int, transient_bytes: int) -> Footprint:
    routed_bytes = sum(map(count_total_bytes, find_switches(model).values()))
    other_bytes = count_total_bytes(model) - routed_bytes
    return Footprint(routed_bytes / rank_count, other_bytes, transient_bytes)
