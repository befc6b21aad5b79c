"""`SwitchGLU` and `SwitchMLP`, mlx-lm's modules for the routed experts of one layer."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.switch_layers import QuantizedSwitchLinear, SwitchGLU, SwitchLinear, SwitchMLP

from mlx_moe.lm import compat
from mlx_moe.lm.modules.base import (
    TEST_TOKEN_COUNT,
    TEST_WIDTH,
    FusedModule,
    copy_module,
    create_test_linear,
    sample_normal,
    warn_about_fallback,
)
from mlx_moe.lm.modules.external import ExternalLinear, ExternalWeightsView, ReadOnlyModule
from mlx_moe.lm.modules.weights import WeightsView, check_linear, get_cached_view, to_projection
from mlx_moe.ops import moe as ops
from mlx_moe.weights import Experts, dequantize
from moe_core import Activation
from moe_core.checkpoint.expert_tensors import PROJECTION_ROLES
from moe_core.integration.replacement import (
    UnsupportedModuleError,
    create_mixin_class,
    get_qualified_name,
    set_class,
)

GATED_LAYER_NAMES = ("gate_proj", "up_proj", "down_proj")
_TEST_EXPERT_COUNT = 4

_GELU_APPROXIMATIONS = {
    "none": Activation("gelu"),
    "precise": Activation("gelu_tanh"),
    "tanh": Activation("gelu_tanh"),
    "fast": Activation("silu", alpha=1.702),
}

# Keyed by class name, since importing every model file would be slow.
_GATED_ACTIVATIONS: dict[str, Callable[[Any], Activation]] = {
    "mlx_lm.models.switch_layers.SwiGLU": lambda _: Activation(),
    "mlx_lm.models.muse_spark.PreciseSwiGLU": lambda _: Activation(),
    "mlx_lm.models.deepseek_v41.DeepseekV41SwiGLU": lambda module: Activation(
        limit=module.limit if module.limit > 0 else None
    ),
    "mlx_lm.models.activations.SwigluOAI": lambda module: Activation(
        **compat.get_swiglu_oai_settings(module), up_offset=1.0
    ),
    "mlx_lm.models.gemma4_text.GeGLU": lambda _: Activation("gelu_tanh"),
}
_UNGATED_ACTIVATIONS: dict[str, Callable[[Any], Activation]] = {
    "mlx.nn.layers.activations.GELU": lambda module: _GELU_APPROXIMATIONS[
        compat.get_gelu_approximation(module)
    ],
    "mlx.nn.layers.activations.ReLU": lambda _: Activation("relu"),
    "mlx.nn.layers.activations.ReLU2": lambda _: Activation("relu2"),
    "mlx.nn.layers.activations.SiLU": lambda _: Activation(),
}


class PackedSwitchLinear(QuantizedSwitchLinear):
    """Experts in a format that `mx.gather_qmm` lacks. Only an unfused switch calls it."""

    def __call__(self, x: mx.array, indices: mx.array, sorted_indices: bool = False) -> mx.array:
        weight = dequantize(to_projection(self)).swapaxes(-1, -2)
        y = mx.gather_mm(x, weight, rhs_indices=indices, sorted_indices=sorted_indices)
        return (y + self.bias[indices][..., None, :] if "bias" in self else y).astype(x.dtype)


class FusedSwitch(FusedModule):
    upstream_names = ("switch_layers.SwitchGLU", "switch_layers.SwitchMLP")

    def __call__(self, x: mx.array, indices: mx.array) -> mx.array:
        try:
            view = self.get_view()
        except UnsupportedModuleError as error:
            warn_about_fallback(error)
            return super().__call__(x, indices)
        return ops.expert_outputs(view.promote_input(x), indices, view.weights)

    def get_view(self) -> WeightsView:
        """Returns the experts, which need not be parameters. Raises `UnsupportedModuleError`."""
        layers = [self.activation, *(self[name] for name in get_layer_names(self))]
        return get_cached_view(self, layers, self._create_experts)

    def _create_experts(self) -> Experts:
        self.check_module(self)
        projections = {role: to_projection(layer) for role, layer in get_layers(self).items()}
        up, down = projections["up"], projections["down"]
        return Experts(projections.get("gate"), up, down, get_activation(self))

    @classmethod
    def check_module(cls, module: nn.Module) -> None:
        for name in get_layer_names(module):
            check_linear(
                name,
                module[name],
                (SwitchLinear, QuantizedSwitchLinear, PackedSwitchLinear, ExternalLinear),
            )
        get_activation(module)

    @classmethod
    def create_test_module(cls, module: nn.Module, expert_count: int = _TEST_EXPERT_COUNT) -> Any:
        shape = expert_count, TEST_WIDTH
        layers = {
            name: create_test_linear(f"routed {name}", module[name], *shape, cls=SwitchLinear)
            for name in get_layer_names(module)
        }
        return copy_module(module, _get_switch_class(module), **layers)

    @classmethod
    def run_test_module(cls, module: nn.Module) -> list[mx.array]:
        x = sample_normal("x", 1, TEST_TOKEN_COUNT, TEST_WIDTH)
        x *= mx.linspace(1, 24, TEST_TOKEN_COUNT)[:, None]  # The last tokens reach any clamp.
        ids = mx.arange(2 * TEST_TOKEN_COUNT).reshape(1, -1, 2) % _TEST_EXPERT_COUNT
        return [module(x, ids)]


class ExternalSwitch(ReadOnlyModule, FusedSwitch):
    """Runs experts that are offloaded or sharded, and therefore not parameters."""

    name_prefix = "External"

    def get_view(self) -> WeightsView:
        view: WeightsView = vars(self)["_moe_weights"]
        return view


def attach_external_experts(switch: nn.Module, experts: Any) -> None:
    """Replaces the parameters of `switch`, which must not have been evaluated, with `experts`."""
    vars(switch)["_moe_weights"] = ExternalWeightsView(experts, list(get_layers(switch).values()))
    switch |= {name: ExternalLinear(switch[name]) for name in get_layer_names(switch)}
    set_class(switch, create_mixin_class(ExternalSwitch, _get_switch_class(switch)))


def find_switches(model: nn.Module) -> dict[str, nn.Module]:
    """Returns the expert modules by path, whether replaced or not."""
    return {
        path: module
        for path, module in model.named_modules()
        if isinstance(module, SwitchGLU | SwitchMLP)
    }


def get_layer_names(switch: nn.Module) -> tuple[str, ...]:
    return GATED_LAYER_NAMES if isinstance(switch, SwitchGLU) else ("fc1", "fc2")


def get_layers(switch: nn.Module) -> dict[str, nn.Module]:
    """Returns the linear layers by role: gate (if any), up and down."""
    return {PROJECTION_ROLES[name][0]: switch[name] for name in get_layer_names(switch)}


def get_activation(switch: nn.Module) -> Activation:
    activation_class = type(switch.activation)
    converters = _GATED_ACTIVATIONS if isinstance(switch, SwitchGLU) else _UNGATED_ACTIVATIONS
    if (convert := converters.get(get_qualified_name(activation_class))) is None:
        raise UnsupportedModuleError(f"its activation is a {activation_class.__name__}")
    return convert(switch.activation)


def _get_switch_class(switch: nn.Module) -> Any:
    return SwitchGLU if isinstance(switch, SwitchGLU) else SwitchMLP
