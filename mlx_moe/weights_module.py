"""Makes `Projection` and `Experts` frozen modules, so that their owner saves and loads them."""

import copy
import itertools
from typing import Any

import mlx.core as mx
from mlx import nn

_serial_numbers = itertools.count()
"""`native.get_call_key` identifies weights by serial number, since addresses can be reused."""


class ParameterField:
    """A dataclass field that is stored in the module's dict, where MLX looks for parameters."""

    def __init__(self, name: str) -> None:
        self._name = name

    @classmethod
    def create(cls, name: str) -> Any:
        return cls(name)

    def __get__(self, module: Any, owner: type | None = None) -> Any:
        return self if module is None else module.get(self._name)

    def __set__(self, module: Any, value: Any) -> None:
        # A shallow copy shares the buffer, but not the Python object that `a[i] = v` rebinds.
        if value is not None:
            value = copy.copy(value) if isinstance(value, mx.array) else value
            dict.__setitem__(module, self._name, value)


class WeightsModule(nn.Module):
    """A subclass's `native` property rebuilds the extension's handle if an array was replaced.

    `mx.compile(inputs=...)` replaces arrays without calling `__setitem__`, so it compares the
    identity of the `weight` arrays. Every op reads it, so the comparison is written inline.
    """

    __eq__, __ne__ = object.__eq__, object.__ne__
    __hash__ = object.__hash__  # type: ignore[assignment]
    native: Any

    def __init__(self) -> None:
        vars(self).update(_training=True, _serial=next(_serial_numbers))
        self._bind()

    def _bind(self) -> Any:
        """Validates the arrays, sets `_binding` and `_specialization`, and returns the handle."""
        raise NotImplementedError

    @property
    def specialization(self) -> Any:
        """The formats, layouts, dtypes and activation: all that a kernel is compiled for."""
        _ = self.native
        return self._specialization

    @property
    def _no_grad(self) -> set[str]:
        """A new set each time, so that `unfreeze` has no effect."""
        return set(self)
