"""Whole sparse MoE blocks: the router, the routed experts and the shared expert, as `moe_block`."""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from typing import Any, ClassVar

import mlx.core as mx
import mlx.nn as nn

from mlx_moe.extension import native
from mlx_moe.lm.modules.base import (
    TEST_TOKEN_COUNT,
    TEST_WIDTH,
    FusedModule,
    check_unsharded,
    create_test_linear,
    rebuild_module,
    sample_matrix,
    sample_normal,
    warn_about_fallback,
)
from mlx_moe.lm.modules.block_specs import BLOCK_SPECS, BlockSpec, get_block_spec
from mlx_moe.lm.modules.linear import DENSE_CLASSES
from mlx_moe.lm.modules.switch import GATED_LAYER_NAMES, FusedSwitch
from mlx_moe.lm.modules.weights import WeightsView, check_linear, get_cached_view, to_projection
from mlx_moe.ops import layers
from mlx_moe.ops import moe as ops
from mlx_moe.ops.routing import route
from mlx_moe.weights import Experts, Projection, dequantize
from moe_core.integration.replacement import (
    UnsupportedModuleError,
    create_mixin_class,
    select_class,
    set_class,
)


class FusedBlock(FusedModule):
    upstream_names = tuple(BLOCK_SPECS)
    spec: ClassVar[BlockSpec]

    def __init_subclass__(cls) -> None:
        cls.spec = get_block_spec(cls)

    def __call__(self, x: mx.array) -> mx.array:
        try:
            binding = self.get_binding()
        except UnsupportedModuleError as error:
            warn_about_fallback(error)
            return super().__call__(x)
        return binding.apply(self, x)

    def route_tokens(self, x: mx.array) -> tuple[mx.array, mx.array]:
        return self.get_binding().route_tokens(self, x)

    def get_binding(self) -> BlockBinding:
        """Raises `UnsupportedModuleError` if the block has been modified in an unsupported way."""
        binding: BlockBinding = get_cached_view(self, [self], lambda: BlockBinding(self)).weights
        return binding

    @classmethod
    def check_module(cls, module: nn.Module) -> None:
        spec = get_block_spec(type(module))
        _check_structure(module, spec)
        _check_shared_layers(_get_shared_layers(module, spec))
        if select_class(switch := module[spec.switch], [FusedSwitch]) is None:
            raise UnsupportedModuleError(f"{spec.switch} is a {type(switch).__name__}")

    @classmethod
    def create_test_module(cls, module: nn.Module) -> nn.Module:
        spec = get_block_spec(type(module))
        router_layers = module[spec.router].modules()
        expert_count = next(layer.weight.shape[0] for layer in router_layers if "weight" in layer)
        router_factories = {
            "layer": lambda layer: create_test_linear("router", layer, expert_count),
            "weight": lambda _: sample_matrix("router", expert_count),
            # Positive, since upstream scores the experts of a dropped group as 0, and may then
            # select one. `route` never does.
            "e_score_correction_bias": lambda _: sample_normal("selection", expert_count).abs() / 8,
        }
        shared_factories = {
            name: lambda layer, name=name: create_test_linear(name, layer, TEST_WIDTH)
            for name in GATED_LAYER_NAMES
        }
        factories: dict[Any, Any] = {
            spec.switch: partial(FusedSwitch.create_test_module, expert_count=expert_count),
            spec.router: router_factories["layer"]
            if spec.router_kind == "linear"
            else partial(rebuild_module, factories=router_factories),
            spec.shared: partial(rebuild_module, factories=shared_factories),
            spec.shared_gate: lambda layer: create_test_linear("shared gate", layer, 1),
        }
        test_module = rebuild_module(module, factories)
        if isinstance(module, FusedBlock):
            _replace_switch(test_module)
        return test_module

    @classmethod
    def run_test_module(cls, module: nn.Module) -> list[mx.array]:
        if isinstance(module, FusedBlock):
            _replace_switch(module)
        return [module(sample_normal("x", 1, TEST_TOKEN_COUNT, TEST_WIDTH) * 2)]


class BlockBinding:
    """A block's arguments to `moe_block`, optionally with the layer's norm and output multiplier.

    It does not refer to the block, which may therefore cache it without a reference cycle.
    """

    def __init__(self, block: FusedBlock, norm: Any = None, multiplier: float = 1.0) -> None:
        spec = block.spec
        _check_structure(block, spec)
        if not isinstance(switch := block[spec.switch], FusedSwitch):
            raise UnsupportedModuleError(f"{spec.switch} is a {type(switch).__name__}")
        shared_layers = _get_shared_layers(block, spec)
        if shared_layers and multiplier != 1:
            raise UnsupportedModuleError("the multiplier would not apply to its shared expert")
        self.routed = switch.get_view()
        self.shared = WeightsView(_convert_shared(shared_layers), shared_layers)
        self._routing = spec.get_route_options(block, block[spec.router])
        self._routing["scale"] = self._routing.get("scale", 1.0) * multiplier
        self._norm = {} if norm is None else {"norm_weight": norm.weight, "eps": norm.eps}
        self._options = self._routing | self._norm | self.shared.weights
        self._router = None  # If it has an adapter, for example.
        layer = spec.get_router_layer(block[spec.router])
        if spec.router_kind == "weight":
            self._router = Projection(layer.weight)
        else:
            with suppress(UnsupportedModuleError):
                check_linear("the router", layer, DENSE_CLASSES)
                self._router = to_projection(layer)

    def apply(self, block: FusedBlock, x: mx.array, residual: mx.array | None = None) -> mx.array:
        x = self.shared.promote_input(self.routed.promote_input(x))
        lookahead = vars(block).get("_moe_lookahead")
        if self._router is not None and lookahead is None:
            weights = self._router, self.routed.weights
            return layers.moe_block(x, *weights, **self._options, residual=residual)
        h = layers.rms_norm(x, *self._norm.values()) if self._norm else x
        out_dtype = None if residual is None else layers.get_addend_dtype()
        routing, run = (
            self.route_tokens(block, h),
            partial(self.run_experts, h, out_dtype=out_dtype),
        )
        y = run(*routing) if lookahead is None else lookahead.run_layer(run, h, routing)
        return y if residual is None else (y + residual).astype(x.dtype)

    def route_tokens(self, block: FusedBlock, x: mx.array) -> tuple[mx.array, mx.array]:
        if self._router is None:
            return route(block.spec.get_router_layer(block[block.spec.router])(x), **self._routing)
        return route(layers.linear(x, self._router, out_dtype=mx.float32), **self._routing)

    def run_experts(
        self, x: mx.array, ids: mx.array, scores: mx.array, out_dtype: Any = None
    ) -> mx.array:
        x = self.shared.promote_input(self.routed.promote_input(x))
        return ops.fused_moe(
            x, ids, scores, self.routed.weights, out_dtype=out_dtype, **self.shared.weights
        )


def _replace_switch(block: Any) -> None:
    switch = block[block.spec.switch]
    set_class(switch, create_mixin_class(FusedSwitch, switch.__class__))


def _check_structure(block: nn.Module, spec: BlockSpec) -> None:
    check_unsharded(block)
    if spec.router_kind != "linear":
        _check_upstream_child(spec.router, block[spec.router])


def _check_upstream_child(name: str, child: nn.Module) -> None:
    """Checks a child whose own `__call__` the block bypasses."""
    if not type(child).__module__.startswith("mlx_lm.models."):
        raise UnsupportedModuleError(f"{name} is a {type(child).__name__}")


def _get_shared_layers(block: nn.Module, spec: BlockSpec) -> list[nn.Module]:
    """Returns the shared expert's gate, up and down layers, then its output gate, if any."""
    if spec.shared is None or (mlp := block.get(spec.shared)) is None:
        return []
    _check_upstream_child(spec.shared, mlp)
    linears = [mlp[name] for name in GATED_LAYER_NAMES]
    if spec.shared_gate is not None:
        linears.append(block[spec.shared_gate])
    return linears


def _check_shared_layers(linears: list[nn.Module]) -> None:
    for name, layer in zip((*GATED_LAYER_NAMES, "gate"), linears, strict=False):
        check_linear(f"the shared expert's {name}", layer, DENSE_CLASSES)
    if any(gate.get("bias") is not None for gate in linears[3:]):
        raise UnsupportedModuleError("the shared expert's gate has a bias")


def _convert_shared(linears: list[nn.Module]) -> dict[str, Any]:
    if not linears:
        return {}
    _check_shared_layers(linears)
    gate, up, down, *output_gate = map(to_projection, linears)
    arguments: dict[str, Any] = {"shared": Experts(gate, up, down)}
    if output_gate:
        arguments["shared_gate"] = vector = dequantize(output_gate[0])[0]
        if not native.is_traced(vector):
            mx.eval(vector)  # A lazy array would belong to this thread's stream.
    return arguments
