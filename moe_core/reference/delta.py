"""The gated delta net, with the state after every token. No intermediate is rounded."""

import numpy as np

from moe_core.reference.functions import rms_norm, silu, to_float64


def conv_chain(
    x: np.ndarray, weight: np.ndarray, window: np.ndarray, *, key_heads: int, key_dim: int
) -> tuple[np.ndarray, np.ndarray]:
    history = np.concatenate([to_float64(window), to_float64(x)], 1)
    windows = history[:, np.arange(x.shape[1])[:, None] + np.arange(weight.shape[1])]
    out = silu(np.einsum("bkwc,cw->bkc", windows, to_float64(weight)))
    for first in range(0, 2 * key_heads * key_dim, key_dim):
        head = out[..., first : first + key_dim]
        head /= np.sqrt((head * head).sum(-1, keepdims=True) + 1e-6)
    return out, windows[:, :, 1:]


def state_chain(
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    decay: np.ndarray,
    beta: np.ndarray,
    state: np.ndarray,
    *,
    z: np.ndarray | None = None,
    norm_weight: np.ndarray | None = None,
    eps: float = 1e-6,
) -> tuple[np.ndarray, np.ndarray]:
    q, k = (np.repeat(to_float64(a), v.shape[2] // a.shape[2], 2) for a in (q, k))
    states = np.empty((*v.shape, k.shape[-1]))
    for t in range(v.shape[1]):
        state = to_float64(decay)[:, t, :, None, None] * to_float64(state)
        error = to_float64(v[:, t]) - np.einsum("bhvk,bhk->bhv", state, k[:, t])
        state += np.einsum("bh,bhv,bhk->bhvk", to_float64(beta[:, t]), error, k[:, t])
        states[:, t] = state
    y = np.einsum("bthvk,bthk->bthv", states, q) * k.shape[-1] ** -0.5
    if z is not None and norm_weight is not None:
        y = rms_norm(y, eps) * to_float64(norm_weight) * silu(to_float64(z))
    return y, states


def rollback(initial: np.ndarray, snapshots: np.ndarray, keep: np.ndarray) -> np.ndarray:
    history = np.concatenate([to_float64(initial)[:, None], to_float64(snapshots)], 1)
    return history[np.arange(len(keep)), np.clip(keep.astype(np.int64), 0, snapshots.shape[1])]
