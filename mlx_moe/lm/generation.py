"""Speeds up mlx-lm's generation loop for models that were patched on the CPU.

MLX's `logsumexp` is scalar there. Over a vocabulary, it takes longer than a decoder layer.
"""

import importlib
from collections.abc import Callable
from functools import cache
from types import FunctionType, SimpleNamespace
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_moe.extension import native
from mlx_moe.lm import compat
from mlx_moe.lm.modules.fast_ops import FusedFastOps
from mlx_moe.lm.modules.linear import FLOAT_DTYPES


@cache
def install_generation_hook() -> None:
    compat.intercept_calls(importlib.import_module("mlx_lm.generate"), "generate_step", _generate)


def _generate(original: Callable[..., Any], model: nn.Module, **arguments: Any) -> Any:
    is_module = isinstance(model, nn.Module)
    if is_module and any(isinstance(module, FusedFastOps) for module in model.modules()):
        proxy = SimpleNamespace(**vars(mx) | {"logsumexp": _compute_logsumexp})
        original = FunctionType(original.__code__, original.__globals__ | {"mx": proxy})
    return original(model=model, **arguments)


def _compute_logsumexp(a: mx.array, axis: Any = None, keepdims: bool = False) -> mx.array:
    is_one_row = a.ndim > 0 and 0 < a.size == a.shape[-1] and a.dtype in FLOAT_DTYPES
    if is_one_row and axis is None and keepdims:
        return native.logsumexp(a, None)
    return mx.logsumexp(a, axis, keepdims)
