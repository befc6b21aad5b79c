"""Checks on arrays of any framework. They read shapes and dtypes, never values."""

from collections.abc import Sequence
from typing import Any

Array = Any
"""A NumPy array, an MLX array or a torch tensor."""

FLOATS = ("bfloat16", "float16", "float32")
ANY_FLOAT = (*FLOATS, "float64")
INTEGERS = ("int32", "int64", "uint32", "uint64", "int16", "uint16", "int8", "uint8")


def get_dtype_name(dtype: object) -> str:
    """`mx.float32`, `torch.float32` and NumPy's float32 all give "float32"."""
    return str(dtype).rpartition(".")[2]


def format_choices(choices: Sequence[object]) -> str:
    *others, last = map(str, choices)
    return f"{', '.join(others)} or {last}" if others else last


def check_instance(op: str, name: str, value: object, expected: type) -> None:
    if not isinstance(value, expected):
        expected_name, actual_name = map(_get_qualified_name, (expected, type(value)))
        raise TypeError(f"[{op}] {name} must be {expected_name} but is {actual_name}.")


def check_array(op: str, name: str, array: Array, array_type: type, dtypes: Sequence[str]) -> None:
    check_instance(op, name, array, array_type)
    dtype = get_dtype_name(array.dtype)
    if dtype not in dtypes:
        raise TypeError(f"[{op}] {name} must be {format_choices(dtypes)} but is {dtype}.")


def check_shape(op: str, name: str, array: Array, shape: tuple[int, ...], reason: str) -> None:
    if array.shape != shape:
        raise ValueError(
            f"[{op}] {name} has shape {tuple(array.shape)} but must have shape {shape} {reason}."
        )


def check_same_shape(op: str, name: str, array: Array, other_name: str, other: Array) -> None:
    if array.shape != other.shape:
        raise ValueError(
            f"[{op}] {name} has shape {tuple(array.shape)} "
            f"but {other_name} has shape {tuple(other.shape)}."
        )


def _get_qualified_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__name__}".removeprefix("builtins.")
