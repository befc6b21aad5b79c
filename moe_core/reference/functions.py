"""Elementwise functions that several ops use."""

import numpy as np


def to_float64(a: np.ndarray) -> np.ndarray:
    return a.astype(np.float64)


def sigmoid(z: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -z))


def softmax(z: np.ndarray) -> np.ndarray:
    e = np.exp(z - z.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def silu(z: np.ndarray) -> np.ndarray:
    return z * sigmoid(z)


def rms_norm(a: np.ndarray, eps: float) -> np.ndarray:
    return a / np.sqrt((a * a).mean(-1, keepdims=True) + eps)
