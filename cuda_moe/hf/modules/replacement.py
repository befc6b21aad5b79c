"""The torch side of `moe_core.integration.replacement`, and helpers that build test modules."""

import copy
import warnings
import zlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from moe_core.accuracy import compute_row_error
from moe_core.integration.replacement import Replacement, UnsupportedModuleError

TEST_HIDDEN_SIZE = 8

_TOLERANCE = 1e-4


class TorchReplacement(Replacement, nn.Module):
    """The created class keeps the upstream name, which accelerate and transformers match on."""

    upstream_package = "transformers"

    @staticmethod
    def get_unsupported_reason(module: Any) -> str | None:
        """Runs on every call too, since hooks and children can change after `patch`."""
        return None

    def run_upstream(self, *args: Any, **kwargs: Any) -> Any:
        return super().forward(*args, **kwargs)

    def can_use_ops(self, x: Tensor, weight: Tensor) -> bool:
        """Gradients, float64 and offloaded weights need the upstream implementation."""
        if x.dtype is torch.float64 or weight.device != x.device or not (x.is_cuda or x.is_cpu):
            return False
        if torch.is_grad_enabled() and any(t.requires_grad for t in (x, *self.parameters())):
            return False
        reason = self.get_unsupported_reason(self)
        if reason and not torch.compiler.is_compiling():
            warnings.warn(f"{type(self).__name__} runs upstream code: {reason}.", stacklevel=1)
        return not reason

    @classmethod
    def check_module(cls, module: Any) -> None:
        if any(parameter.is_meta for parameter in module.parameters()):
            raise UnsupportedModuleError("its weights are offloaded")
        if any(hasattr(parameter, "device_mesh") for parameter in module.parameters()):
            raise UnsupportedModuleError("it is sharded across processes")
        if reason := cls.get_unsupported_reason(module):
            raise UnsupportedModuleError(reason)
        if "forward" in vars(module) and not isinstance(module, Replacement):
            raise UnsupportedModuleError("its forward method is wrapped")

    @classmethod
    def is_equivalent(cls, module: Any) -> bool:
        with torch.no_grad():
            return super().is_equivalent(module)

    @classmethod
    def outputs_match(cls, actual: Tensor, expected: Tensor) -> bool:
        if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
            return False
        error = compute_row_error(actual.cpu().numpy(), expected.double().cpu().numpy())
        return error <= _TOLERANCE


def get_unfusable_reason(module: nn.Module, child_name: str, class_suffix: str) -> str | None:
    """A fused child is never called, so it must have the upstream class and no hooks."""
    child = getattr(module, child_name)
    class_name = type(child).__name__
    is_upstream = type(child).__module__.startswith(("torch", "transformers"))
    if not (is_upstream and class_name.endswith(class_suffix)):
        return f"{child_name} is a {class_name}"
    if child._forward_hooks or child._forward_pre_hooks:
        return f"{child_name} has hooks"
    return None


def copy_module(
    module: nn.Module, factories: dict[str, Callable[[Any], Any]], **attributes: Any
) -> Any:
    """Returns a copy without hooks. `factories` must replace every member that holds tensors."""
    result = copy.copy(module)
    vars(result).update(vars(nn.Module()), training=module.training)
    vars(result).pop("forward", None)
    for name, member in (module._parameters | module._buffers | module._modules).items():
        if member is not None and name in factories:
            member = factories[name](member)
        elif isinstance(member, Tensor) or (member is not None and member.state_dict()):
            raise UnsupportedModuleError(f"{type(module).__name__} has an unknown member, {name}")
        vars(result)[name] = member
    vars(result).update(attributes)
    return result


def sample_normal(name: str, *shape: int) -> Tensor:
    """Seeded by `name`, so no run meets a tie by chance. torch's global generator is unused."""
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
