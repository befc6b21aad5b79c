"""The router."""

import numpy as np

from moe_core.reference.functions import sigmoid, softmax, to_float64

_SCORINGS = {
    "softmax": softmax,
    "sigmoid": sigmoid,
    "sqrtsoftplus": lambda z: np.sqrt(np.logaddexp(0, z)),
}
_LOWEST = float(np.finfo(np.float32).min)


@np.errstate(invalid="ignore")
def route(
    logits: np.ndarray,
    k: int,
    *,
    scoring: str = "softmax",
    bias: np.ndarray | None = None,
    groups: int | None = None,
    top_groups: int | None = None,
    group_score: str = "top2",
    normalize: bool = True,
    scale: float = 1.0,
) -> tuple[np.ndarray, np.ndarray]:
    """The ids, in descending order of rank, and their scores. The bias only selects."""
    scores = _SCORINGS[scoring](to_float64(logits))
    if bias is None and groups == top_groups:
        keys = _clamp_keys(to_float64(logits))  # Logits still differ where scores have saturated.
    else:
        keys = _clamp_keys(scores if bias is None else scores + to_float64(bias))
    if groups is not None and top_groups is not None:
        grouped = keys.reshape(*keys.shape[:-1], groups, keys.shape[-1] // groups)
        group_scores = np.sort(grouped)[..., -2 if group_score == "top2" else -1 :].sum(-1)
        is_kept = np.argsort(_argsort_descending(_clamp_keys(group_scores))) < top_groups
        keys = np.where(is_kept[..., None], grouped, -np.inf).reshape(keys.shape)
    ids = _argsort_descending(keys)[..., :k]
    selected = np.take_along_axis(scores, ids, -1)
    if normalize:
        selected /= selected.sum(-1, keepdims=True) + 1e-20
    return ids.astype(np.int32), selected * scale


def _clamp_keys(keys: np.ndarray) -> np.ndarray:
    """NaN ranks with -infinity, and both above the experts of a dropped group."""
    return np.fmax(keys, _LOWEST)


def _argsort_descending(keys: np.ndarray) -> np.ndarray:
    return np.argsort(-keys, kind="stable")
