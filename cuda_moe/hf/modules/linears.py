"""Reads linear layers as projections, and concatenates those that share an input."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from cuda_moe.hf.modules.packed import PackedLinear
from cuda_moe.weights import Projection


def get_projection(module: Any) -> Projection:
    """`module` is a `PackedLinear`, or has a float `weight` and an optional `bias`."""
    if isinstance(module, PackedLinear):
        return module.get_weights()
    return Projection(module.weight, bias=getattr(module, "bias", None))


def concatenate_linears(modules: Sequence[Any]) -> list[Projection]:
    """Returns one projection for each run of modules that have the same format.

    The modules' tensors become slices of the result, so the weights are stored once.
    """
    return [_concatenate_rows(list(run)) for _, run in groupby(modules, _get_row_layout)]


def _get_row_layout(module: Any) -> list[Any]:
    projection = get_projection(module)
    arrays = projection.arrays.items()
    return [
        projection.format,
        *((n, a.dtype, a.shape[1:] if a.ndim else a.item()) for n, a in arrays),
    ]


def _concatenate_rows(modules: Sequence[Any]) -> Projection:
    first = get_projection(modules[0])
    if len(modules) == 1:
        return first
    arrays: dict[str, Any] = first.arrays
    for name in [name for name, array in arrays.items() if array.ndim]:
        parts: list[Tensor] = [getattr(module, name) for module in modules]
        with torch.inference_mode(parts[0].is_inference()):
            arrays[name] = torch.cat([part.detach() for part in parts])
            for part, rows in zip(parts, arrays[name].split([*map(len, parts)]), strict=True):
                # DLPack gives each slice its own storage object. safetensors rejects plain views,
                # and `torch.save` would write the whole matrix for one of them.
                part.data = torch.from_dlpack(rows)
    for module in modules:
        get_projection(module)  # Releases a cached projection of the previous tensors.
    return Projection(**arrays, **first.format.keywords)
