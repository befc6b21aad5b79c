"""Whole decoder layers on the CPU, as two primitives: attention, and the MoE block.

A token's matmuls take less time than MLX needs to build and schedule the layer's usual graph.
"""

from contextlib import suppress
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import KVCache

from mlx_moe.extension import native
from mlx_moe.lm import compat
from mlx_moe.lm.modules.base import (
    TEST_WIDTH,
    FusedModule,
    check_child_class,
    check_unsharded,
    copy_module,
    create_test_linear,
    get_original_name,
    rebuild_module,
    sample_normal,
)
from mlx_moe.lm.modules.block import BlockBinding, FusedBlock
from mlx_moe.lm.modules.fast_ops import get_frequencies
from mlx_moe.lm.modules.linear import DENSE_CLASSES
from mlx_moe.lm.modules.weights import check_linear, get_cached_view, to_projection
from moe_core.integration.replacement import UnsupportedModuleError

_RMS_NORM = "mlx.nn.layers.normalization.RMSNorm"
_PROJECTION_NAMES = ("q_proj", "k_proj", "v_proj", "o_proj")
_NORM_NAMES = ("input_layernorm", "post_attention_layernorm")


class FusedDecoderLayer(FusedModule):
    """Each half calls its children instead if they are unsupported, as LoRA layers are."""

    upstream_names = (
        "glm4_moe.DecoderLayer",
        "gpt_oss.TransformerBlock",
        "granitemoe.GraniteMoeDecoderLayer",
        "mixtral.MixtralDecoderLayer",
        "olmoe.TransformerBlock",
        "qwen2_moe.Qwen2MoeDecoderLayer",
        "qwen3_moe.Qwen3MoeDecoderLayer",
    )

    def __call__(self, x: mx.array, mask: Any = None, cache: Any = None) -> mx.array:
        attend, apply_block = get_cached_view(self, [self], self._bind_halves).weights
        is_causal = mask == "causal" if isinstance(mask, str) else mask is None and x.shape[1] == 1
        if attend and is_causal and type(cache) is KVCache and attend.accepts(x, cache):
            x = attend(x, cache)
        else:
            x = self._add_residual(x, self.self_attn(self.input_layernorm(x), mask, cache))
        if apply_block and x.dtype == self["post_attention_layernorm"]["weight"].dtype:
            return apply_block(x, residual=x)
        return self._add_residual(x, self[_get_mlp_name(self)](self.post_attention_layernorm(x)))

    def _add_residual(self, x: mx.array, y: mx.array) -> mx.array:
        multiplier = vars(self).get("residual_multiplier")
        return x + y if multiplier is None else x + y * multiplier

    def _bind_halves(self) -> tuple[Any, Any]:
        attend = apply_block = None
        multiplier = vars(self).get("residual_multiplier", 1.0)
        with suppress(UnsupportedModuleError):
            attend = _AttentionHalf(self, multiplier)
        with suppress(UnsupportedModuleError):
            check_child_class(self, "post_attention_layernorm", _RMS_NORM)
            if isinstance(block := self[_get_mlp_name(self)], FusedBlock):
                apply_block = partial(
                    BlockBinding(block, self.post_attention_layernorm, multiplier).apply, block
                )
        return attend, apply_block

    @classmethod
    def create_test_module(cls, module: nn.Module) -> nn.Module:
        """Keeps the head size, which the RoPE module depends on, and the number of heads."""

        def create_norm(name: str, norm: nn.Module, size: int = TEST_WIDTH) -> nn.Module:
            return copy_module(norm, weight=sample_normal(name, size))

        def create_block(block: nn.Module) -> Any:
            return FusedBlock.create_test_module(block) if isinstance(block, FusedBlock) else mx.sin

        attention = module.self_attn
        sizes = {
            name: _get_base_layer(attention[name]).weight.shape[0] for name in _PROJECTION_NAMES
        }
        factories: dict[str, Any] = {
            name: lambda layer, n=name: create_test_linear(n, layer, sizes[n])
            for name in _PROJECTION_NAMES
        }
        factories["o_proj"] = lambda _: copy_module(
            nn.Module(),
            nn.Linear,
            weight=sample_normal("o", TEST_WIDTH, sizes["q_proj"]) / sizes["q_proj"] ** 0.5,
        )
        for name in ("q_norm", "k_norm"):
            factories[name] = lambda norm, name=name: create_norm(name, norm, norm.weight.size)
        factories["sinks"] = lambda sinks: sample_normal("sinks", sinks.size)
        factories["rope"] = lambda rope: rope
        children: dict[str, Any] = {name: partial(create_norm, name) for name in _NORM_NAMES}
        children["self_attn"] = partial(rebuild_module, factories=factories)
        return rebuild_module(module, children | {_get_mlp_name(module): create_block})

    @classmethod
    def run_test_module(cls, module: nn.Module) -> list[mx.array]:
        cache, x = KVCache(), sample_normal("x", 1, 4, TEST_WIDTH)
        cache.step = x.shape[1]
        outputs = [module(x[:, :3], "causal", cache), module(x[:, 3:], None, cache)]
        return [*outputs, *cache.keys_and_values()]

    @classmethod
    def check_module(cls, module: nn.Module) -> None:
        check_unsharded(module)


class _AttentionHalf:
    """`x + multiplier * self_attn(input_layernorm(x))`. Raises `UnsupportedModuleError`."""

    def __init__(self, layer: nn.Module, multiplier: float) -> None:
        attention, norm = layer.self_attn, layer.input_layernorm
        check_child_class(layer, "input_layernorm", _RMS_NORM)
        if not get_original_name(attention).startswith("mlx_lm.models."):
            raise UnsupportedModuleError(f"self_attn is a {type(attention).__name__}")
        for name in _PROJECTION_NAMES:
            check_linear(name, attention[name], DENSE_CLASSES)
        head_norms = [attention.get(name) for name in ("q_norm", "k_norm")]
        for name in attention.keys() & {"q_norm", "k_norm"}:
            check_child_class(attention, name, _RMS_NORM)
            if attention[name].eps != norm.eps:
                raise UnsupportedModuleError(f"{name} and input_layernorm differ in eps")
        if not (
            rope := compat.get_rope_settings(attention.rope, get_original_name(attention.rope))
        ):
            raise UnsupportedModuleError(f"rope is a {type(attention.rope).__name__}")
        *arguments, is_interleaved, rope_scale = rope
        frequencies, settings = get_frequencies(*arguments), vars(attention)
        if not native.is_traced(frequencies):
            mx.eval(frequencies)  # A lazy array would belong to this thread's stream.
        q, k, v, o = (to_projection(attention[name]) for name in _PROJECTION_NAMES)
        arrays = [a for p in (q, k, v, o) for a in p.arrays.values()]
        arrays += [n.weight for n in (norm, *head_norms) if n is not None]
        # With mixed dtypes, upstream would promote the activations.
        self._dtypes = {a.dtype for a in arrays if mx.issubdtype(a.dtype, mx.floating)}
        self._head_size = settings.get("head_dim") or q.output_dims // attention.n_heads
        self._key_heads = k.output_dims // self._head_size
        self._operands = (
            *(norm.weight, norm.eps, q.native, k.native, v.native, o.native, multiplier),
            *(frequencies, bool(is_interleaved), rope_scale),
            settings.get("scale", settings.get("sm_scale")),
            *(n and n.weight for n in head_norms),
            attention.get("sinks"),
        )

    def accepts(self, x: mx.array, cache: KVCache) -> bool:
        has_dtype = self._dtypes == {x.dtype} and (
            cache.keys is None or cache.keys.dtype == x.dtype
        )
        return has_dtype and native.get_backend(None) is not native.Backend.metal

    def __call__(self, x: mx.array, cache: KVCache) -> mx.array:
        (batch_size, token_count, _), offset = x.shape, cache.offset
        if cache.keys is None or offset + token_count > cache.keys.shape[2]:
            rows = mx.zeros((batch_size, self._key_heads, token_count, self._head_size), x.dtype)
            cache.update_and_fetch(rows, rows)  # Grows it.
        y, cache.keys, cache.values = native.attention_block(
            x, cache.keys, cache.values, offset, *self._operands, None
        )
        cache.offset = offset + token_count
        return y


def _get_mlp_name(layer: nn.Module) -> str:
    return "mlp" if "mlp" in layer else "block_sparse_moe"


def _get_base_layer(layer: nn.Module) -> nn.Module:
    """Returns `layer`, or the linear layer that an adapter wraps."""
    return next(module for module in layer.modules() if "weight" in module)
