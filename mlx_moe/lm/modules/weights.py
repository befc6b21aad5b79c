"""Converts the parameters of upstream layers to the ops' weight types, without copying them."""

from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_moe.extension import native
from mlx_moe.weights import Projection
from moe_core.formats import find_format
from moe_core.integration.replacement import UnsupportedModuleError
from moe_core.weights import ARRAY_NAMES


class WeightsView:
    """Weights that alias the parameters of `layers`. Valid until one of those changes."""

    def __init__(self, weights: Any, layers: list[Any]) -> None:
        self.weights = weights
        self.is_current = native.Snapshot(layers).matches
        self._float_dtypes = {
            array.dtype
            for layer in layers
            # Only in MLX's affine mode do scales take part in type promotion.
            for name in ("weight", "bias", *["scales"] * (getattr(layer, "mode", "") == "affine"))
            if isinstance(array := getattr(layer, name, None), mx.array)
            and mx.issubdtype(array.dtype, mx.floating)
        }

    def promote_input(self, x: mx.array) -> mx.array:
        """Upstream layers compute in float32 if `x` and their parameters differ in dtype."""
        return x if self._float_dtypes <= {x.dtype} else x.astype(mx.float32)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A copied module creates its own view.


def get_own_arrays(layers: Sequence[Any]) -> list[mx.array]:
    """Returns the arrays of `layers`, excluding those of their children."""
    return [
        value
        for layer in layers
        if isinstance(layer, nn.Module)
        for value in layer.values()
        if isinstance(value, mx.array)
    ]


def get_cached_view(
    module: nn.Module, layers: list[Any], create_weights: Callable[[], Any]
) -> WeightsView:
    view: WeightsView | None = vars(module).get("_moe_weights")
    if view is None or not view.is_current(layers):
        view = vars(module)["_moe_weights"] = WeightsView(create_weights(), layers)
    return view


def check_linear(name: str, layer: nn.Module, classes: tuple[type, ...]) -> None:
    """Checks that `to_projection` captures all that `layer` computes. Evaluates no array."""
    if type(layer) not in classes:  # A subclass may compute anything.
        raise UnsupportedModuleError(f"{name} is a {type(layer).__name__}")
    for member, value in layer.items():
        if isinstance(value, mx.array) and member not in ARRAY_NAMES:
            raise UnsupportedModuleError(f"{name} has an unknown member, {member}")
    if layer.get("scales") is not None:
        try:
            find_format("patch", layer.group_size, layer.bits, layer.mode)
        except ValueError as error:
            raise UnsupportedModuleError(
                f"{name} is {layer.mode} at {layer.bits} bits in groups of {layer.group_size}"
            ) from error


def to_projection(layer: nn.Module) -> Projection:
    arrays: dict[str, Any] = {name: layer.get(name) for name in ARRAY_NAMES}
    if arrays["scales"] is None:
        return Projection(**arrays)
    return Projection(**arrays, group_size=layer.group_size, bits=layer.bits, mode=layer.mode)
