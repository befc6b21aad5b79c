"""The MoE ops."""

import math

import numpy as np

from moe_core.activations import Activation
from moe_core.reference.functions import sigmoid, to_float64
from moe_core.reference.weights import Experts, Projection, decode_matrix, get_expert_arrays


def activate(gate: np.ndarray | None, up: np.ndarray, activation: Activation) -> np.ndarray:
    limit = activation.bound
    g = np.minimum(to_float64(up if gate is None else gate), limit)
    match activation.kind:
        case "silu":
            a = g * sigmoid(activation.alpha * g)
        case "gelu":
            a = g * np.vectorize(math.erfc, otypes=[float])(-g / math.sqrt(2)) / 2
        case "gelu_tanh":
            a = g * (1 + np.tanh(math.sqrt(2 / math.pi) * (g + 0.044715 * g**3))) / 2
        case "relu":
            a = np.maximum(g, 0)
        case "relu2":
            a = np.maximum(g, 0) ** 2
    return (
        a if gate is None else a * (np.clip(to_float64(up), -limit, limit) + activation.up_offset)
    )


def apply_matrix(x: np.ndarray, projection: Projection, expert: int = 0) -> np.ndarray:
    bias = get_expert_arrays(projection, expert).get("bias", np.zeros(()))
    return to_float64(x) @ decode_matrix(projection, expert).T + to_float64(bias)


def expert_outputs(x: np.ndarray, ids: np.ndarray, experts: Experts) -> np.ndarray:
    rows = np.broadcast_to(x[..., None, :], (*ids.shape, x.shape[-1]))
    gate = None if experts.gate is None else _apply_routed_linear(rows, ids, experts.gate)
    up = _apply_routed_linear(rows, ids, experts.up)
    return _apply_routed_linear(activate(gate, up, experts.activation), ids, experts.down)


def reduce_pairs(
    pairs: np.ndarray,
    scores: np.ndarray,
    *,
    bias: np.ndarray | None = None,
    ids: np.ndarray | None = None,
) -> np.ndarray:
    if ids is None:
        return _sum_weighted(pairs, scores, np.ones(scores.shape, bool))
    if bias is None:
        return _sum_weighted(pairs, scores, ids.astype(np.int64) >= 0)
    is_valid = _is_in_range(ids, len(bias))
    return _sum_weighted(
        to_float64(pairs) + to_float64(bias)[np.where(is_valid, ids, 0)], scores, is_valid
    )


def add_shared(
    routed: np.ndarray,
    shared_out: np.ndarray,
    *,
    x: np.ndarray | None = None,
    gate_weight: np.ndarray | None = None,
) -> np.ndarray:
    if x is None or gate_weight is None:
        return to_float64(routed) + to_float64(shared_out)
    gate = sigmoid(to_float64(x) @ to_float64(gate_weight)[:, None])
    return to_float64(routed) + gate * to_float64(shared_out)


def down_accumulate(
    gate_out: np.ndarray | None,
    up_out: np.ndarray,
    ids: np.ndarray,
    scores: np.ndarray,
    down: Projection,
    activation: Activation = Activation(),
) -> np.ndarray:
    pairs = _apply_routed_linear(activate(gate_out, up_out, activation), ids, down)
    return _sum_weighted(pairs, scores, _is_in_range(ids, down.num_experts))


def fused_moe(
    x: np.ndarray,
    ids: np.ndarray,
    scores: np.ndarray,
    experts: Experts,
    *,
    shared: Experts | None = None,
    shared_gate: np.ndarray | None = None,
) -> np.ndarray:
    pairs = expert_outputs(x, ids, experts)
    return combine(x, ids, scores, pairs, experts.num_experts, shared, shared_gate)


def combine(
    x: np.ndarray,
    ids: np.ndarray,
    scores: np.ndarray,
    pairs: np.ndarray,
    num_experts: int,
    shared: Experts | None,
    shared_gate: np.ndarray | None,
) -> np.ndarray:
    """The rest of `fused_moe`, after `expert_outputs`."""
    routed = _sum_weighted(pairs, scores, _is_in_range(ids, num_experts))
    if shared is None:
        return routed
    shared_out = expert_outputs(x, np.zeros((*x.shape[:-1], 1), int), shared)[..., 0, :]
    return add_shared(routed, shared_out, x=x, gate_weight=shared_gate)


def fused_moe_slots(
    x: np.ndarray,
    ids: np.ndarray,
    scores: np.ndarray,
    pool: Experts,
    slot_map: np.ndarray | None = None,
) -> np.ndarray:
    return fused_moe(x, ids if slot_map is None else map_ids_to_slots(ids, slot_map), scores, pool)


def map_ids_to_slots(ids: np.ndarray, slot_map: np.ndarray) -> np.ndarray:
    is_valid = _is_in_range(ids, len(slot_map))
    return np.where(is_valid, slot_map.astype(np.int64)[np.where(is_valid, ids, 0)], -1)


def fused_moe_staged(x: np.ndarray, scores: np.ndarray, experts: Experts) -> np.ndarray:
    return fused_moe(x, np.arange(scores.size).reshape(scores.shape), scores, experts)


def _apply_routed_linear(rows: np.ndarray, ids: np.ndarray, projection: Projection) -> np.ndarray:
    """Each row times the matrix at its id; zeros where the id is out of range."""
    out = np.zeros((*ids.shape, projection.output_dims))
    for expert in np.unique(ids[_is_in_range(ids, projection.num_experts)]):
        out[ids == expert] = apply_matrix(rows[ids == expert], projection, expert)
    return out


def _sum_weighted(pairs: np.ndarray, scores: np.ndarray, is_valid: np.ndarray) -> np.ndarray:
    terms = to_float64(scores)[..., None] * to_float64(pairs)
    return np.sum(terms, axis=-2, where=is_valid[..., None])


def _is_in_range(ids: np.ndarray, count: int) -> np.ndarray:
    return (ids >= 0) & (ids < count)
