"""Weights as NumPy arrays."""

import numpy as np

from moe_core import weights


class Projection(weights.Projection):
    array_type, word_type = np.ndarray, np.uint32


class Experts(weights.Experts[Projection]):
    projection_type = Projection


def dequantize(projection: Projection) -> np.ndarray:
    """Returns all of the projection's weights."""
    matrices = [decode_matrix(projection, expert) for expert in range(projection.num_experts)]
    return np.stack(matrices) if projection.weight.ndim == 3 else matrices[0]


def decode_matrix(projection: Projection, expert: int) -> np.ndarray:
    """Returns one expert's `[N, K]` weights."""
    return projection.format.decode(get_expert_arrays(projection, expert))


def get_expert_arrays(projection: Projection, expert: int) -> dict[str, np.ndarray]:
    if projection.weight.ndim == 2:
        return projection.arrays
    return {name: array[expert] for name, array in projection.arrays.items()}
