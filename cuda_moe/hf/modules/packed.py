"""Modules that hold projections, so that torch moves, copies and saves them with the model."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import filterfalse
from operator import attrgetter
from typing import Any, Self

import torch
from torch import Tensor, nn

from cuda_moe import ops
from cuda_moe.weights import Projection
from cuda_moe.weights_module import apply_without_cast


class WeightCache(nn.Module):
    """A module, so that `.to(device)` reaches it and it releases the old tensors immediately."""

    def __init__(self) -> None:
        super().__init__()
        self.entry: tuple[Any, Any] = None, None
        """The weights, and the key of the tensors that they were created from."""

    def _apply(self, *_: Any, **__: Any) -> Self:
        self.entry = None, None
        return self


def get_cached_weights(module: Any, create_weights: Callable[[Any], Any]) -> Any:
    """Returns `create_weights(module)`, which runs again only if the module's tensors change."""
    if not hasattr(module, "weight_cache"):
        module.weight_cache = WeightCache()
    weights, key = module.weight_cache.entry
    if torch.compiler.is_compiling():  # Compiled code cannot create weight objects.
        if weights is None:
            raise ValueError(
                "[compile] The model is unpatched or has moved. Call cuda_moe.patch first."
            )
    elif weights is None or key != _compute_cache_key(module):
        weights = create_weights(module)
        if descriptor := getattr(weights, "descriptor", None):
            for tensor in descriptor.tensors:  # A CUDA graph would copy it before each replay.
                torch._dynamo.mark_static_address(tensor, guard=False)
        module.weight_cache.entry = weights, _compute_cache_key(module)
    return weights


def list_modules(root: nn.Module) -> list[Any]:
    """Like `root.modules()`, but several times faster. Shared modules are repeated."""
    modules: list[Any] = [root]
    for module in modules:
        if module._modules:
            modules += [child for child in module._modules.values() if child is not None]
    return modules


def compute_tensor_key(modules: Iterable[nn.Module]) -> list[Any]:
    """Changes when a tensor of the modules is replaced, moved or written, except through `data`."""
    members = [d for module in modules for d in (module._parameters, module._buffers) if d]
    tensors = [tensor for d in members for tensor in d.values() if tensor is not None]
    versioned = filterfalse(Tensor.is_inference, tensors)
    return [
        *map(Tensor.data_ptr, tensors),
        *map(attrgetter("_version", "requires_grad"), versioned),
    ]


def _compute_cache_key(module: nn.Module) -> list[Any]:
    return compute_tensor_key(list_modules(module))


class PackedProjection(nn.Module):
    """A projection's arrays, as buffers of the same names."""

    def __init__(self, projection: Projection) -> None:
        super().__init__()
        self.format = projection.format
        for name, tensor in projection.arrays.items():
            self.register_buffer(name, tensor.contiguous())

    def to_projection(self) -> Projection:
        arrays: dict[str, Any] = self._buffers
        return Projection(**arrays, **self.format.keywords)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        return super()._apply(partial(apply_without_cast, fn), recurse)

    def extra_repr(self) -> str:
        return str(self.format)


class PackedLinear(PackedProjection):
    """Replaces an `nn.Linear` that the checkpoint stores quantized."""

    def __init__(self, projection: Projection) -> None:
        super().__init__(projection)
        self.in_features, self.out_features = projection.input_dims, projection.output_dims

    def get_weights(self) -> Projection:
        return get_cached_weights(self, PackedProjection.to_projection)

    def forward(self, x: Tensor) -> Tensor:
        return ops.linear(x, self.get_weights())
