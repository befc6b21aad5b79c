"""Dense layers. They are MLX's own classes, so they need no equivalence check."""

import mlx.core as mx
import mlx.nn as nn

from mlx_moe.extension import native
from mlx_moe.lm.modules.base import FusedModule
from mlx_moe.lm.modules.weights import WeightsView, check_linear, get_cached_view, to_projection
from mlx_moe.ops import layers
from moe_core.integration.replacement import create_mixin_class

FLOAT_DTYPES = {mx.bfloat16, mx.float16, mx.float32}


class _DenseLayer(FusedModule):
    upstream_package = "mlx.nn"

    def apply_linear(self, x: mx.array) -> mx.array:
        view = _get_view(self)
        return layers.linear(view.promote_input(x), view.weights)

    @classmethod
    def check_module(cls, module: nn.Module) -> None:
        check_linear("it", module, (type(module),))

    @classmethod
    def is_equivalent(cls, module: nn.Module) -> bool:
        return True


class FusedLinear(_DenseLayer):
    upstream_names = ("QuantizedLinear",)
    __call__ = _DenseLayer.apply_linear


class FusedEmbedding(_DenseLayer):
    upstream_names = ("QuantizedEmbedding",)
    as_linear = _DenseLayer.apply_linear

    def __call__(self, x: mx.array) -> mx.array:
        rows = find_rows(self, x, self["scales"].dtype) if self.mode == "affine" else None
        return super().__call__(x) if rows is None else rows


class FusedFloatLinear(_DenseLayer):
    """Training keeps MLX's matmul, since every update would rebuild the view of the weights."""

    upstream_names = ("Linear",)

    def __call__(self, x: mx.array) -> mx.array:
        return self.apply_linear(x) if _is_inference(self, x) else super().__call__(x)


class FusedFloatEmbedding(_DenseLayer):
    upstream_names = ("Embedding",)

    def as_linear(self, x: mx.array) -> mx.array:
        return self.apply_linear(x) if _is_inference(self, x) else x @ self["weight"].T


def _is_inference(layer: nn.Module, x: mx.array) -> bool:
    """Also checks that the kernels support the dtypes, and that the call is on the CPU."""
    is_cpu = native.get_backend(None) is native.Backend.cpu
    return is_cpu and not layer.training and {x.dtype, layer["weight"].dtype} <= FLOAT_DTYPES


def find_rows(embedding: nn.Module, ids: mx.array, dtype: mx.Dtype) -> mx.array | None:
    """Returns an embedding's output from the CPU kernel, or None if that does not apply.

    On the CPU, `mx.dequantize` is a graph of more nodes than all the decoder layers together.
    """
    is_integer = isinstance(ids, mx.array) and mx.issubdtype(ids.dtype, mx.integer)
    if not is_integer or native.get_backend(None) is not native.Backend.cpu:
        return None
    return native.embed(ids, _get_view(embedding).weights.native, dtype, None)


def _get_view(layer: nn.Module) -> WeightsView:
    return get_cached_view(layer, [layer], lambda: to_projection(layer))


FusedQuantizedLinear = create_mixin_class(FusedLinear, nn.QuantizedLinear)
DENSE_CLASSES = (
    nn.Linear,
    nn.QuantizedLinear,
    create_mixin_class(FusedFloatLinear, nn.Linear),
    FusedQuantizedLinear,
)
