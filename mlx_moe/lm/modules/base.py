"""The base class of the replacements, and helpers that build their test modules.

Test modules never read the real arrays, which may not fit in memory, or MLX's random state.
"""

import warnings
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten

from mlx_moe.devices import composition
from mlx_moe.weights import to_numpy
from moe_core.accuracy import compute_row_error
from moe_core.integration.replacement import (
    Replacement,
    UnsupportedModuleError,
    get_qualified_name,
)

TEST_WIDTH, TEST_TOKEN_COUNT = 8, 12
# Some GPUs round the inputs of a float32 matmul to 10 mantissa bits.
_TOLERANCES = {mx.cpu: 2e-5, mx.gpu: 1e-2}

Factories = Mapping[Any, Callable[[Any], Any]]
"""Maps the name of a child or parameter to a function from its value to the test module's."""


class FusedModule(Replacement, nn.Module):
    upstream_package = "mlx_lm.models"
    name_prefix = "Fused"

    def is_supported(self) -> bool:
        """Repeats `check_module`, since the module may have changed after `patch`."""
        try:
            self.check_module(self)
        except UnsupportedModuleError as error:
            warn_about_fallback(error)
            return False
        return True

    @classmethod
    def is_equivalent(cls, module: nn.Module) -> bool:
        with composition():  # The kernels have their own self-tests, and would need compiling.
            return super().is_equivalent(module)

    @classmethod
    def outputs_match(cls, actual: mx.array, expected: Any) -> bool:
        return (
            isinstance(expected, mx.array)
            and actual.shape == expected.shape
            and compute_row_error(to_numpy(actual), to_numpy(expected))
            <= _TOLERANCES[mx.default_device().type]
        )


def warn_about_fallback(error: UnsupportedModuleError) -> None:
    warnings.warn(f"A patched layer runs upstream code because {error}.", stacklevel=1)


def check_child_class(module: nn.Module, name: str, qualified_name: str) -> None:
    """Checks a child whose own `__call__` the replacement bypasses."""
    if get_original_name(child := module[name]) != qualified_name:
        raise UnsupportedModuleError(f"{name} is a {type(child).__name__}")


def get_original_name(module: object) -> str:
    """Returns the qualified name of the class that `module` had before `patch`."""
    cls = type(module)
    return get_qualified_name(
        cls.__bases__[-1] if issubclass(cls.__bases__[0], FusedModule) else cls
    )


def check_unsharded(module: nn.Module) -> None:
    if vars(module).get("sharding_group") is not None:
        raise UnsupportedModuleError("it is sharded")


def copy_module(module: nn.Module, cls: Any = None, /, **overrides: Any) -> nn.Module:
    """Returns a shallow copy of class `cls`, with `overrides` as children or parameters."""
    result: nn.Module = dict.__new__(cls or type(module))
    vars(result).update(vars(module))
    dict.update(result, module, **overrides)
    return result


def rebuild_module(module: nn.Module, factories: Factories) -> nn.Module:
    """Returns a copy in which `factories` have replaced every member that holds arrays."""
    overrides = {}
    for name, member in module.items():
        if name in factories and member is not None:
            overrides[name] = factories[name](member)
        elif any(isinstance(leaf[1], mx.array) for leaf in tree_flatten(member)):
            raise UnsupportedModuleError(f"{type(module).__name__} has an unknown member, {name}")
    return copy_module(module, **overrides)


def create_test_linear(seed: str, layer: nn.Module, *shape: int, cls: type = nn.Linear) -> Any:
    """Returns a layer with weights `[*shape, TEST_WIDTH]`, and a bias if `layer` has one."""
    arrays = {"weight": sample_matrix(seed, *shape)}
    if layer.get("bias") is not None:
        arrays["bias"] = sample_normal(f"{seed} bias", *shape)
    return copy_module(nn.Module(), cls, **arrays)  # The constructor would draw random numbers.


def sample_matrix(seed: str, *shape: int) -> mx.array:
    return sample_normal(seed, *shape, TEST_WIDTH) / TEST_WIDTH**0.5


def sample_normal(seed: str, *shape: int) -> mx.array:
    """Returns reproducible values. The seeds in use give no near ties between experts."""
    return mx.array(_sample_normal(seed, shape))


@cache
def _sample_normal(seed: str, shape: tuple[int, ...]) -> np.ndarray:
    return np.random.default_rng(list(seed.encode())).standard_normal(shape, np.float32)
