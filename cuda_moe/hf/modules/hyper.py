"""DeepSeek-V4's decoder layer, with its hyper-connections and norms fused into three ops."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from cuda_moe.hf.modules.packed import get_cached_weights
from cuda_moe.hf.modules.replacement import (
    TEST_HIDDEN_SIZE,
    TorchReplacement,
    copy_module,
    get_unfusable_reason,
    sample_normal,
)
from cuda_moe.ops import hyper
from cuda_moe.weights import Projection

_NORM_BY_CONNECTION = {"attn_hc": "input_layernorm", "ffn_hc": "post_attention_layernorm"}


class HyperLayer(TorchReplacement):
    upstream_names = ("DeepseekV4DecoderLayer",)
    attn_hc: Any
    self_attn: Any
    mlp: Any

    def forward(
        self, hidden_states: Tensor, input_ids: Tensor | None = None, *args: Any, **kwargs: Any
    ) -> Tensor:
        if args or not self.can_use_ops(hidden_states, self.attn_hc.fn):
            return self.run_upstream(hidden_states, input_ids, *args, **kwargs)
        first, second = (self._get_enter_arguments(*names) for names in _NORM_BY_CONNECTION.items())
        _, x, _, post, comb = hyper.enter(hidden_states, **first)
        out, _ = self.self_attn(x, **kwargs)
        streams, _, x, _, post, comb = hyper.expand_enter(out, hidden_states, post, comb, **second)
        return hyper.expand(self.mlp(x, input_ids=input_ids), streams, post, comb)

    def _get_enter_arguments(self, name: str, norm_name: str) -> dict[str, Any]:
        connection, norm = getattr(self, name), getattr(self, norm_name)
        return {
            "projection": _get_projection(connection),
            "scale": connection.scale,
            "base": connection.base,
            "norm_weight": norm.weight,
            "norm_eps": norm.variance_epsilon,
            "iters": connection.hc_sinkhorn_iters,
            "eps": connection.hc_eps,
        }

    def prepare(self) -> None:
        for name in _NORM_BY_CONNECTION:
            _get_projection(getattr(self, name))

    @staticmethod
    def get_unsupported_reason(module: Any) -> str | None:
        for name, norm in _NORM_BY_CONNECTION.items():
            for child in ((name, "Connection"), (norm, "RMSNorm")):
                if reason := get_unfusable_reason(module, *child):
                    return reason
            if getattr(module, name).fn.dtype is torch.float64:
                return f"{name} has dtype float64"
        return None

    @classmethod
    def create_test_module(cls, module: Any) -> nn.Module:
        def run_attention(hidden_states: Tensor, **settings: Any) -> tuple[Tensor, None]:
            return hidden_states.flip(-1) * sum(filter(None, settings.values())), None

        factories: dict[str, Any] = {
            "self_attn": lambda _: run_attention,
            "mlp": lambda _: lambda x, input_ids: x * x + input_ids,
        }
        for name, norm in _NORM_BY_CONNECTION.items():
            factories[name] = partial(_create_test_connection, name)
            weight: Any = {"weight": lambda _, seed=norm: sample_normal(seed, TEST_HIDDEN_SIZE)}
            factories[norm] = partial(copy_module, factories=weight)
        return copy_module(module, factories)

    @classmethod
    def run_test_module(cls, module: Any) -> list[Tensor]:
        # The first sequence has such small values that every eps affects the output.
        streams = sample_normal("streams", 2, 3, module.attn_hc.hc_mult, TEST_HIDDEN_SIZE)
        streams[0] /= 1000
        return [module.forward(streams, input_ids=0.5, position_ids=1, attention_mask=0.25)]


def _get_projection(connection: Any) -> Projection:
    return get_cached_weights(connection, lambda module: Projection(module.fn))


def _create_test_connection(name: str, original: Any) -> nn.Module:
    input_dims = original.hc_mult * TEST_HIDDEN_SIZE
    factories = {
        "fn": lambda fn: sample_normal(name, len(fn), input_dims) / TEST_HIDDEN_SIZE,
        "base": lambda base: sample_normal(f"{name} base", len(base)),
        "scale": lambda _: sample_normal(f"{name} scale", 3),
    }
    return copy_module(original, factories)
