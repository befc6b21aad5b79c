"""The ops that make up a decoder layer, apart from attention."""

from typing import Any

import numpy as np

from moe_core.reference import functions
from moe_core.reference.functions import to_float64
from moe_core.reference.moe import apply_matrix, fused_moe
from moe_core.reference.routing import route
from moe_core.reference.weights import Experts, Projection


def rms_norm(x: np.ndarray, weight: np.ndarray | None = None, eps: float = 1e-6) -> np.ndarray:
    return functions.rms_norm(to_float64(x), eps) * (1 if weight is None else to_float64(weight))


def linear(
    x: np.ndarray,
    projection: Projection,
    *,
    norm_weight: np.ndarray | None = None,
    eps: float = 1e-6,
    residual: np.ndarray | None = None,
    scale: float = 1.0,
) -> np.ndarray:
    y = scale * apply_matrix(
        x if norm_weight is None else rms_norm(x, norm_weight, eps), projection
    )
    return y if residual is None else to_float64(residual) + y


def moe_block(
    x: np.ndarray,
    router: Projection,
    experts: Experts,
    k: int,
    *,
    shared: Experts | None = None,
    shared_gate: np.ndarray | None = None,
    norm_weight: np.ndarray | None = None,
    eps: float = 1e-6,
    residual: np.ndarray | None = None,
    **routing: Any,
) -> np.ndarray:
    """The norm's output is rounded to the dtype of `x`, since that can decide the routing."""
    h = x if norm_weight is None else rms_norm(x, norm_weight, eps).astype(x.dtype)
    ids, scores = route(linear(h, router), k, **routing)
    y = fused_moe(h, ids, scores, experts, shared=shared, shared_gate=shared_gate)
    return y if residual is None else to_float64(residual) + y
