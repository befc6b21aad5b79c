"""Placeholders for external experts: those that are offloaded, or sharded across ranks.

MLX and mlx-lm skip missing arrays, so saving or changing such experts would appear to succeed.
"""

from typing import Any, NoReturn, Self

import mlx.nn as nn

from mlx_moe.lm.modules.weights import WeightsView
from moe_core.weights import ARRAY_NAMES


def raise_external_error(*_: object, **__: object) -> NoReturn:
    raise ValueError(
        "The model's experts are streamed or sharded across ranks, so they cannot be saved, "
        "counted or changed. Load it with lazy=True, and without memory or expert_parallel."
    )


class ExternalWeightsView(WeightsView):
    __reduce__ = raise_external_error

    def __deepcopy__(self, memo: object) -> Self:
        return self


class ReadOnlyModule(nn.Module):
    def __setitem__(self, name: str, value: Any) -> None:
        if name in self and value is not self[name]:
            raise_external_error()
        super().__setitem__(name, value)


class ExternalLinear(ReadOnlyModule):
    # mlx-lm reads these from every leaf module, before it saves or adapts any.
    bits, to_lora = property(raise_external_error), raise_external_error

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self["_is_external"] = True  # `leaf_modules` takes a parent of empty modules for a leaf.
        if hasattr(layer, "to_quantized"):
            self.to_quantized = raise_external_error

    def __contains__(self, name: object) -> bool:
        """`Module.update` calls this for each array that it is given."""
        return raise_external_error() if name in ARRAY_NAMES else super().__contains__(name)
