"""Runs the `mx.fast` calls of attention, RoPE and RMSNorm modules on the CPU kernels.

A replaced class has copies of the upstream methods, whose global `mx` is a proxy. So `mx.fast`
itself, and with it every unpatched model, is unchanged.
"""

import re
from functools import lru_cache
from types import FunctionType, SimpleNamespace
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_moe.devices import Stream
from mlx_moe.lm.modules.base import FusedModule
from mlx_moe.ops import attention, layers
from moe_core.integration.replacement import get_qualified_name

_CLASS_PATTERN = re.compile(
    r"mlx\.nn\..*\.(RMSNorm|RoPE)|mlx_lm\.models\..*\.\w*(Attention|MLA|RoPE|Rotary|RMS)\w*"
)


class FusedFastOps(FusedModule):
    """The methods are upstream's own code, so they need no equivalence check."""

    def __init_subclass__(cls) -> None:
        for name in dir(upstream_class := cls.__bases__[-1]):
            owner = next(base for base in upstream_class.__mro__ if name in vars(base))
            if owner is not nn.Module and isinstance(method := vars(owner)[name], FunctionType):
                setattr(cls, name, _copy_function(method))

    @classmethod
    def matches(cls, upstream_class: type) -> bool:
        return _CLASS_PATTERN.fullmatch(get_qualified_name(upstream_class)) is not None

    @classmethod
    def is_equivalent(cls, module: nn.Module) -> bool:
        return True


def _copy_function(function: FunctionType) -> FunctionType:
    namespace = _namespaces.get(id(function.__globals__))
    if namespace is None:
        namespace = _namespaces[id(function.__globals__)] = dict(function.__globals__)
        for name, value in namespace.items():
            if value is mx:
                namespace[name] = _MX_PROXY
            elif isinstance(value, FunctionType) and value.__module__.startswith("mlx_lm.models."):
                namespace[name] = _copy_function(value)
    result = FunctionType(
        function.__code__, namespace, None, function.__defaults__, function.__closure__
    )
    result.__kwdefaults__ = function.__kwdefaults__
    return result


def _apply_rms_norm(
    x: mx.array, weight: mx.array | None, eps: float, *, stream: Stream = None
) -> mx.array:
    if weight is not None:
        x = x.astype(mx.result_type(x, weight), stream=stream)
    return layers.rms_norm(x, weight, eps, stream=stream)


def _apply_rope(
    a: mx.array,
    dims: int,
    *,
    traditional: bool,
    base: float | None,
    scale: float,
    offset: int | mx.array,
    freqs: mx.array | None = None,
    stream: Stream = None,
) -> mx.array:
    if isinstance(offset, mx.array):
        offset = mx.broadcast_to(offset, a.shape[:1], stream=stream)
    frequencies = get_frequencies(dims, base, scale, freqs)
    x = a if a.ndim == 4 else a.reshape(a.shape[0], -1, *a.shape[-2:], stream=stream)
    y = attention.rope(x, offset, frequencies, interleaved=bool(traditional), stream=stream)
    return y.reshape(a.shape, stream=stream)


def get_frequencies(
    dims: int, base: float | None, scale: float, freqs: mx.array | None
) -> mx.array:
    """Converts the arguments of `mx.fast.rope`, whose `freqs` are positions per radian."""
    if freqs is None:
        return _compute_frequencies(dims, float(base or 0), scale)
    return scale / freqs.astype(mx.float32)


@lru_cache(64)
def _compute_frequencies(dims: int, base: float, scale: float) -> mx.array:
    return mx.array(scale * base ** -(np.arange(dims // 2) / (dims // 2)), mx.float32)


def _apply_attention(
    q: mx.array,
    k: mx.array,
    v: mx.array,
    *,
    scale: float,
    mask: Any = None,
    sinks: mx.array | None = None,
    stream: Stream = None,
) -> mx.array:
    if not q.dtype == k.dtype == v.dtype:
        q, k, v = (a.astype(mx.result_type(q, k, v), stream=stream) for a in (q, k, v))
    causal = isinstance(mask, str) and mask == "causal"
    return attention.scaled_dot_product_attention(
        q,
        k,
        v,
        scale=scale,
        mask=None if causal else mask,
        causal=causal,
        sinks=sinks,
        stream=stream,
    )


_FAST_OPS = {
    "rms_norm": _apply_rms_norm,
    "rope": _apply_rope,
    "scaled_dot_product_attention": _apply_attention,
}
_MX_PROXY = SimpleNamespace(**vars(mx) | {"fast": SimpleNamespace(**vars(mx.fast) | _FAST_OPS)})
_namespaces: dict[int, dict[str, Any]] = {}
"""The copy of each upstream module's globals, by the id of the original."""
