"""The gated delta layers of Qwen3-Next and Qwen3.5. On a GPU, prompts run upstream code."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import ArraysCache
from mlx_lm.models.gated_delta import compute_g

from mlx_moe import delta
from mlx_moe.extension import native
from mlx_moe.lm.modules.base import (
    TEST_WIDTH,
    FusedModule,
    check_child_class,
    check_unsharded,
    create_test_linear,
    rebuild_module,
    sample_normal,
)
from mlx_moe.ops.dispatch import call_op
from moe_core.integration.replacement import UnsupportedModuleError
from moe_core.validation.delta import MAX_HEAD_SIZE, MAX_TAPS

MAX_STEP_TOKENS = 8
"""On Metal the ops write a state snapshot per token, which would be wasted on a longer input."""

Snapshots = tuple[mx.array, mx.array]
"""A cache entry before the step, and after each of its tokens."""


class DeltaLayer(FusedModule):
    def __call__(
        self, inputs: mx.array, mask: mx.array | None = None, cache: Any = None
    ) -> mx.array:
        token_count, is_cpu = inputs.shape[1], native.get_backend(None) is native.Backend.cpu
        is_step = cache is not None and token_count <= MAX_STEP_TOKENS
        is_prompt = is_cpu and not self.training
        if not (token_count and (is_step or is_prompt) and self.is_supported()):
            return super().__call__(inputs, mask, cache)
        cache = ArraysCache(2) if cache is None else cache
        is_padded = cache.lengths is not None
        conv_op = "lm.conv_chain" if is_cpu and not is_padded else "delta.conv_chain"
        state_op = "lm.state_chain" if is_cpu else "delta.state_chain"
        out, windows, states = self._run_chain(inputs, mask, cache, conv_op, state_op)
        cache[0] = delta.rollback(*windows, cache.lengths) if is_padded else _get_final(*windows)
        cache[1] = _get_final(*states)
        cache.advance(token_count)
        return out

    def draft(self, inputs: mx.array, cache: Any) -> tuple[mx.array, Callable[[mx.array], None]]:
        """Runs draft tokens for speculative decoding, without advancing the cache.

        Args:
            inputs: `[B, K, H]` hidden states in the model's dtype, without padding.
            cache: The layer's `ArraysCache`.

        Returns:
            The `[B, K, H]` outputs, and a function `accept(keep)`. It takes `[B]` integers, and
            advances each sequence's cache by that many of the K tokens.

        Raises:
            ValueError: If the layer was modified after `patch` in an unsupported way.

        Example:
            Accept a different number of tokens in each of three sequences::

                out, accept = layer.draft(x, cache)
                accept(mx.array([4, 0, 2]))
        """
        self.check_module(self)
        out, windows, states = self._run_chain(
            inputs, None, cache, "delta.conv_chain", "delta.state_chain"
        )

        def accept(keep: mx.array) -> None:
            cache[0], cache[1] = delta.rollback(*windows, keep), delta.rollback(*states, keep)
            cache.advance(mx.clip(keep, 0, inputs.shape[1]))

        return out, accept

    def _run_chain(
        self, inputs: mx.array, mask: mx.array | None, cache: Any, conv_op: str, state_op: str
    ) -> tuple[mx.array, Snapshots, Snapshots]:
        """Returns the outputs, and snapshots of the convolution window and the recurrent state."""
        batch_size, token_count, _ = inputs.shape
        key_shape = self.num_k_heads, self.head_k_dim
        value_shape = self.num_v_heads, self.head_v_dim
        qkv, z, b, a = self._project_inputs(inputs)
        decay, beta = compute_g(self.A_log, a, self.dt_bias), mx.sigmoid(b)
        if mask is not None:  # With these gates, padding does not change the state.
            qkv, decay, beta = (
                mx.where(mask[..., None], *pair) for pair in ((qkv, 0), (decay, 1), (beta, 0))
            )
        weight, window, state = self.conv1d.weight, cache[0], cache[1]
        if window is None:
            window = mx.zeros((batch_size, self.conv_kernel_size - 1, self.conv_dim), inputs.dtype)
        if state is None:
            state = mx.zeros((batch_size, *value_shape, self.head_k_dim))
        window = window.astype(mx.result_type(window, qkv))
        heads = {"key_heads": self.num_k_heads, "key_dim": self.head_k_dim}
        mixed, windows = call_op(
            conv_op, None, x=qkv, weight=weight.squeeze(-1), window=window, **heads
        )
        q, k, v = mx.split(mixed, [self.key_dim, 2 * self.key_dim], -1)
        q, k = (part.reshape(batch_size, token_count, *key_shape) for part in (q, k))
        v, z = (part.reshape(batch_size, token_count, *value_shape) for part in (v, z))
        z = z.astype(mx.result_type(window, weight))  # The dtype of upstream's result.
        norm = {"z": z, "norm_weight": self.norm.weight, "eps": self.norm.eps}
        y, states = call_op(
            state_op, None, q=q, k=k, v=v, decay=decay, beta=beta, state=state, **norm
        )
        return self.out_proj(y.flatten(2)), (window, windows), (state, states)

    def _project_inputs(self, inputs: mx.array) -> tuple[mx.array, ...]:
        """Returns qkv, z, b and a."""
        raise NotImplementedError

    @classmethod
    def check_module(cls, module: nn.Module) -> None:
        check_unsharded(module)
        check_child_class(module, "conv1d", "mlx.nn.layers.convolution.Conv1d")
        check_child_class(module, "norm", "mlx_lm.models.qwen3_next.Qwen3NextRMSNormGated")
        if "bias" in module.conv1d:
            raise UnsupportedModuleError("conv1d has a bias")
        head_size, taps = max(module.head_k_dim, module.head_v_dim), module.conv_kernel_size
        if head_size > MAX_HEAD_SIZE or not 2 <= taps <= MAX_TAPS:
            raise UnsupportedModuleError(
                f"it has heads of {head_size} and a convolution of width {taps}"
            )

    @classmethod
    def create_test_module(cls, module: nn.Module) -> nn.Module:
        key_heads, key_head_dim, value_head_dim = 2, 6, 5
        value_heads = key_heads * module.num_v_heads // module.num_k_heads
        key_dim, value_dim = key_heads * key_head_dim, value_heads * value_head_dim
        conv_dim = 2 * key_dim + value_dim
        row_counts = {"qkv": conv_dim, "z": value_dim, "qkvz": conv_dim + value_dim}
        row_counts |= {"b": value_heads, "a": value_heads, "ba": 2 * value_heads}
        taps = {"weight": lambda weight: sample_normal("taps", conv_dim, *weight.shape[1:])}
        gain = {"weight": lambda _: sample_normal("gain", value_head_dim)}
        factories: dict[str, Any] = {
            "conv1d": lambda conv: rebuild_module(conv, taps),
            "A_log": lambda _: sample_normal("A_log", value_heads) - 2,
            "dt_bias": lambda _: sample_normal("dt_bias", value_heads),
            "norm": lambda norm: rebuild_module(norm, gain),
            "out_proj": lambda _: nn.Identity(),
        } | {
            f"in_proj_{name}": lambda layer, n=name: create_test_linear(n, layer, row_counts[n])
            for name in row_counts
        }
        test_module = rebuild_module(module, factories)
        settings = vars(test_module)
        settings.update(num_k_heads=key_heads, head_k_dim=key_head_dim, key_dim=key_dim)
        settings.update(num_v_heads=value_heads, head_v_dim=value_head_dim, value_dim=value_dim)
        settings.update(conv_dim=conv_dim, hidden_size=TEST_WIDTH)
        test_module.conv1d.groups = conv_dim
        return test_module

    @classmethod
    def run_test_module(cls, module: nn.Module) -> list[mx.array]:
        cache, x = ArraysCache(2), sample_normal("x", 2, 4, TEST_WIDTH)
        outputs = [module(chunk, None, cache) for chunk in mx.split(x, [3], 1)]
        return [*outputs, cache[0], cache[1].flatten(1)]


def _get_final(initial: mx.array, result: mx.array) -> mx.array:
    """`result` is the state after each token, or already the final one."""
    return result[:, -1] if result.ndim > initial.ndim else result


class Qwen35Layer(DeltaLayer):
    upstream_names = ("qwen3_5.GatedDeltaNet",)

    def _project_inputs(self, inputs: mx.array) -> tuple[mx.array, ...]:
        return tuple(self[f"in_proj_{name}"](inputs) for name in ("qkv", "z", "b", "a"))


class Qwen3NextLayer(DeltaLayer):
    upstream_names = ("qwen3_next.Qwen3NextGatedDeltaNet",)

    def _project_inputs(self, inputs: mx.array) -> tuple[mx.array, ...]:
        projections = self.in_proj_qkvz(inputs), self.in_proj_ba(inputs)
        *qkv, z, b, a = self.fix_query_key_value_ordering(*projections)
        return mx.concatenate([part.flatten(2) for part in qkv], -1), z, b, a
