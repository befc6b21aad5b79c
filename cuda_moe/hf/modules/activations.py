"""Identifies an expert module's activation by comparing its outputs with each candidate's."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cuda_moe.hf import compat
from moe_core import Activation, reference
from moe_core.activations import KINDS

_MAGNITUDES = np.geomspace(0.05, 1e5, 40)  # They exceed any clamp limit that a model sets.


def apply_upstream_activation(module: Any, gate: Tensor | None, up: Tensor) -> Tensor:
    if gate is None:
        return module.act_fn(up)
    return compat.apply_gate(module, join_gate_up(module, gate, up, -1))


def join_gate_up(module: Any, gate: Tensor, up: Tensor, axis: int) -> Tensor:
    """Concatenates or interleaves along a negative `axis`, as in the module's gate_up_proj."""
    if module.is_concatenated:
        return torch.cat([gate, up], axis)
    return torch.stack([gate, up], axis).flatten(axis - 1, axis)


def identify_activation(module: Any) -> Activation | None:
    """Returns None if the kernels do not support the module's activation."""
    function = getattr(module, "act_fn", None)
    if isinstance(function, torch.nn.Module) and function.state_dict():
        return None  # Its learned parameters can change later.
    grid, up = np.meshgrid(*[np.concatenate([-_MAGNITUDES, _MAGNITUDES])] * 2)
    gate = grid if module.has_gate else None
    inputs: list[Any] = [a if a is None else torch.tensor(a, device="cpu") for a in (gate, up)]
    expected = apply_upstream_activation(module, *inputs).numpy()
    # Some modules compute in float32, so near zero their error is proportional to the inputs.
    tolerance = 1e-6 * (np.abs(expected) + np.minimum(np.abs(up), 10))
    for candidate in _iterate_candidates(module, function):
        if np.all(np.abs(reference.activate(gate, up, candidate) - expected) <= tolerance):
            return candidate
    return None


def _iterate_candidates(module: Any, function: object) -> Iterator[Activation]:
    attributes = [*vars(module).items(), *getattr(function, "__dict__", {}).items()]

    def find_constants(substring: str) -> list[float]:
        values = (value for name, value in attributes if substring in name)
        return [v for v in values if isinstance(v, int | float) and 0 < v < np.inf]

    limits = [None, *find_constants("limit")]
    offsets = [0.0, 1.0] if module.has_gate else [0.0]
    for kind in KINDS:
        alphas = [1.0, 1.702, *find_constants("alpha")] if kind == "silu" else [1.0]
        for limit, alpha, offset in itertools.product(limits, alphas, offsets):
            yield Activation(kind, limit=limit, alpha=alpha, up_offset=offset)
