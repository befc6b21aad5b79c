"""The checks that every family of ops shares."""

from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from moe_core.arrays import (
    FLOATS,
    INTEGERS,
    Array,
    check_array,
    check_instance,
    check_shape,
    format_choices,
)
from moe_core.weights import MAX_DIM, Experts, Projection

Shape = tuple[int, ...]

DEFAULT_EPS = 1e-6
_FLOAT32_MAX = 3.4e38


@dataclass(frozen=True)
class BaseValidator:
    array_type: type
    dtype_type: type
    projection_type: type[Projection]
    experts_type: type[Experts[Any]]

    def _check_array(self, op: str, name: str, array: Array, dtypes: tuple[str, ...]) -> None:
        check_array(op, name, array, self.array_type, dtypes)

    def _check_input_width(
        self, op: str, name: str, rows: Array, weights_name: str, inputs: int
    ) -> None:
        self._check_array(op, name, rows, FLOATS)
        if rows.ndim == 0 or rows.shape[-1] != inputs:
            raise ValueError(
                f"[{op}] {name} has shape {tuple(rows.shape)} "
                f"but {weights_name} takes rows of {inputs}."
            )

    def _check_rank_and_width(
        self, op: str, name: str, rows: Array, axes: int, pattern: str
    ) -> None:
        if rows.ndim < axes or not 0 < rows.shape[-1] <= MAX_DIM:
            raise ValueError(
                f"[{op}] {name} must have shape {pattern}, with rows of 1 to {MAX_DIM}, "
                f"but has shape {tuple(rows.shape)}."
            )

    def _check_single_matrix(
        self, op: str, projection: Projection, name: str = "projection"
    ) -> None:
        check_instance(op, name, projection, self.projection_type)
        if projection.num_experts != 1:
            raise ValueError(
                f"[{op}] {name} must hold one matrix but holds {projection.num_experts}."
            )

    def _check_float_shape(
        self, op: str, name: str, array: Array, shape: Shape, reason: str
    ) -> None:
        self._check_float_array(op, name, array)
        check_shape(op, name, array, shape, reason)

    def _check_indices(self, op: str, name: str, array: Array, shape: Shape, reason: str) -> None:
        self._check_array(op, name, array, INTEGERS)
        check_shape(op, name, array, tuple(shape), reason)

    def _check_float_array(self, op: str, name: str, array: Array) -> None:
        self._check_array(op, name, array, FLOATS)


def check_count(op: str, name: str, value: Any, maximum: int, reason: str = "") -> None:
    if type(value) is not int and (not isinstance(value, Integral) or isinstance(value, bool)):
        raise TypeError(f"[{op}] {name} must be an integer but is {value!r}.")
    if not 1 <= int(value) <= maximum:
        raise ValueError(f"[{op}] {name} must be from 1 to {maximum}{reason} but is {value}.")


def check_number(op: str, name: str, value: Any, minimum: float = -_FLOAT32_MAX) -> None:
    if type(value) is not float and (not isinstance(value, Real) or isinstance(value, bool)):
        raise TypeError(f"[{op}] {name} must be a number but is {value!r}.")
    if not minimum <= float(value) <= _FLOAT32_MAX:
        raise ValueError(f"[{op}] {name} must be from {minimum} to {_FLOAT32_MAX} but is {value}.")


def check_eps(op: str, name: str, value: Any, is_used: bool = True) -> None:
    if type(value) is float and value == DEFAULT_EPS:
        return
    check_number(op, name, value, 0)
    if not is_used:
        raise ValueError(f"[{op}] {name} was given without norm_weight.")


def check_choice(op: str, name: str, value: object, choices: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"[{op}] {name} must be {format_choices(choices)} but is {value!r}.")
