"""Loads the CPU kernels' shared library, which both frameworks use, and sets its thread count."""

import ctypes
import os
from functools import cache
from importlib.util import find_spec
from typing import Any

from moe_core.resources import count_usable_cores

MAX_THREADS = 1024


class TensorLayout(ctypes.Structure):
    """This and `Argument` are defined in csrc/cpu/c_api.cpp."""

    _fields_ = (
        ("dtype", ctypes.c_char_p),
        ("ndim", ctypes.c_int),
        ("dims", ctypes.POINTER(ctypes.c_int)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
    )


class Argument(ctypes.Structure):
    pass


Argument._fields_ = (
    ("name", ctypes.c_char_p),
    ("text", ctypes.c_char_p),
    ("number", ctypes.c_double),
    ("input", ctypes.c_int),
    ("fields", ctypes.POINTER(Argument)),
)


def parse_thread_count(text: str, name: str = "The thread count") -> int:
    if not text.strip().isdecimal() or not 1 <= int(text) <= MAX_THREADS:
        raise ValueError(f"{name} must be from 1 to {MAX_THREADS} but is {text!r}.")
    return int(text)


@cache
def load_library() -> Any:
    """Returns the library with its default thread count set, or None in the pure Python wheel."""
    spec = find_spec("moe_core._cpu_kernels")
    if spec is None:
        return None
    library = ctypes.CDLL(spec.origin)
    library.moe_run.restype = ctypes.c_char_p
    setting = os.environ.get("MLX_MOE_THREADS")
    count = parse_thread_count(setting, "MLX_MOE_THREADS") if setting else count_usable_cores()
    library.moe_set_thread_count(count)
    return library


def get_thread_count() -> int:
    """Returns the number of threads that run the CPU kernels, the calling thread included."""
    return library.moe_get_thread_count() if (library := load_library()) else 1


def set_thread_count(count: int) -> None:
    """Sets the number of threads for later CPU kernels, in both frameworks."""
    count = parse_thread_count(str(count))
    if library := load_library():
        library.moe_set_thread_count(count)
