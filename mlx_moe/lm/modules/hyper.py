"""DeepSeek-V4.1's decoder layer, with its hyper-connections and norms fused into three ops."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_moe import hyper
from mlx_moe.lm.compat import HYPER_CONNECTION_CONSTANTS
from mlx_moe.lm.modules.base import (
    TEST_WIDTH,
    FusedModule,
    check_child_class,
    rebuild_module,
    sample_normal,
)
from mlx_moe.lm.modules.weights import get_cached_view
from mlx_moe.weights import Projection
from moe_core.integration.replacement import UnsupportedModuleError
from moe_core.validation.hyper import MAX_ITERS, MAX_STREAMS

_NORM_NAMES = {"attn_hc": "input_layernorm", "ffn_hc": "post_attention_layernorm"}


class HyperLayer(FusedModule):
    upstream_names = ("deepseek_v41.DecoderLayer",)

    def __call__(
        self, streams: mx.array, pre_mix: mx.array, **attention: Any
    ) -> tuple[mx.array, mx.array]:
        if not self.is_supported():
            return super().__call__(streams, pre_mix, **attention)
        # Each sub-layer mixes the residual streams with the previous sub-layer's `pre` weights.
        first, second = (
            _get_enter_arguments(self[hc], self[norm]) for hc, norm in _NORM_NAMES.items()
        )
        _, x, pre, post, comb = hyper.enter(streams, weights=pre_mix, **first)
        out = self.self_attn(_promote_dtype(x, first), **attention)
        streams, _, x, pre, post, comb = hyper.expand_enter(
            out, streams, post, comb, weights=pre, **second
        )
        return hyper.expand(self.mlp(_promote_dtype(x, second)), streams, post, comb), pre

    @classmethod
    def check_module(cls, module: nn.Module) -> None:
        for name, norm in _NORM_NAMES.items():
            check_child_class(module, name, "mlx_lm.models.deepseek_v41.HyperConnection")
            check_child_class(module, norm, "mlx.nn.layers.normalization.RMSNorm")
            connection = module[name]
            if connection.norm_eps != module[norm].eps:
                raise UnsupportedModuleError(f"{name} and {norm} differ in eps")
            if connection.hc > MAX_STREAMS or not 1 <= connection.iters <= MAX_ITERS:
                raise UnsupportedModuleError(
                    f"it has {connection.hc} streams and {connection.iters} Sinkhorn iterations"
                )

    @classmethod
    def create_test_module(cls, module: nn.Module) -> nn.Module:
        def create_connection(name: str, original: nn.Module) -> nn.Module:
            factories = dict.fromkeys(HYPER_CONNECTION_CONSTANTS, lambda constant: constant)
            factories["fn"] = lambda fn: (
                sample_normal(name, fn.shape[0], original.hc * TEST_WIDTH) / TEST_WIDTH
            )
            factories["base"] = factories["scale"] = lambda vector: sample_normal(name, vector.size)
            return rebuild_module(original, factories)

        factories: dict[str, Any] = {
            "self_attn": lambda _: lambda x, **settings: x[..., ::-1] * sum(settings.values()),
            "mlp": lambda _: mx.square,
        }
        for name, norm in _NORM_NAMES.items():
            factories[name] = lambda original, name=name: create_connection(name, original)
            gain = {"weight": lambda _, norm=norm: sample_normal(norm, TEST_WIDTH)}
            factories[norm] = lambda original, gain=gain: rebuild_module(original, gain)
        return rebuild_module(module, factories)

    @classmethod
    def run_test_module(cls, module: nn.Module) -> tuple[mx.array, ...]:
        shape = (2, 3, module.attn_hc.hc)
        streams, pre = sample_normal("streams", *shape, TEST_WIDTH), sample_normal("pre", *shape)
        return module(streams, pre, start_pos=1, window_idx=0.5, cache=0.25, shared=0.125)


def _get_enter_arguments(connection: nn.Module, norm: nn.Module) -> dict[str, Any]:
    view = get_cached_view(connection, [connection], lambda: Projection(connection.fn))
    return {
        "projection": view.weights,
        "scale": connection.scale,
        "base": connection.base,
        "norm_weight": norm.weight,
        "norm_eps": norm.eps,
        "iters": connection.iters,
        "eps": connection.hc_eps,
    }


def _promote_dtype(normed: Any, arguments: dict[str, Any]) -> mx.array:
    """Casts to the dtype that the upstream norm would return."""
    return normed.astype(mx.result_type(normed, arguments["norm_weight"]))
