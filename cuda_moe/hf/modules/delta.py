"""Decode steps of the gated delta layers of Qwen3-Next and Qwen3.5. Prefill is unchanged.

The kernels update transformers' cache in place, through views with the axis order of the ops.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, LinearAttentionLayer

from cuda_moe.hf.modules.replacement import (
    TEST_HIDDEN_SIZE,
    TorchReplacement,
    copy_module,
    get_unfusable_reason,
    sample_normal,
)
from cuda_moe.ops import delta
from cuda_moe.step import compute_delta_gates


class DeltaLayer(TorchReplacement):
    upstream_names = ("Qwen3NextGatedDeltaNet", "Qwen3_5GatedDeltaNet", "Qwen3_5MoeGatedDeltaNet")
    conv1d: Any
    norm: Any

    def forward(self: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        arguments = dict(zip(("cache", "attention_mask"), args, strict=False)) | kwargs
        # transformers 5.17 names the argument cache_params.
        cache: Any = arguments.get("cache", arguments.get("cache_params"))
        is_decode_step = (
            hidden_states.shape[1] == 1
            and cache is not None
            and cache.has_previous_state(self.layer_idx)
            and not cache.layers[self.layer_idx].record_past
            and arguments.get("cu_seq_lens_q") is None
        )
        if not is_decode_step or not self.can_use_ops(hidden_states, self.conv1d.weight):
            return self.run_upstream(hidden_states, *args, **kwargs)
        if (mask := arguments.get("attention_mask")) is not None:
            hidden_states = (hidden_states * mask[:, :, None]).to(hidden_states.dtype)

        layer, inputs = cache.layers[self.layer_idx], self.compute_inputs(hidden_states)
        if hasattr(layer, "increase_count"):
            layer.increase_count(0)
        # The cache holds one more input than the convolution reads.
        pools = layer.conv_states[0][..., 1:].mT, layer.recurrent_states[0].mT
        return self.out_proj(self.run_recurrence(*inputs, *pools))

    def run_recurrence(
        self: Any,
        qkv: Tensor,
        z: Tensor,
        decay: Tensor,
        beta: Tensor,
        windows: Tensor,
        states: Tensor,
        slots: Tensor | None = None,
    ) -> Tensor:
        """Returns the input of `out_proj`, and advances `windows` and `states` in place."""
        sizes = {"key_heads": self.num_k_heads, "key_dim": self.head_k_dim}
        weight = self.conv1d.weight[:, 0]
        mixed = delta.conv_chain_in_place(qkv.to(windows.dtype), weight, windows, slots, **sizes)
        q, k, v = mixed.split([self.key_dim, self.key_dim, self.value_dim], -1)
        y = delta.state_chain_in_place(
            q.unflatten(-1, (-1, self.head_k_dim)),
            k.unflatten(-1, (-1, self.head_k_dim)),
            v.unflatten(-1, (-1, self.head_v_dim)),
            decay,
            beta,
            states,
            slots,
            z=z,
            norm_weight=self.norm.weight,
            eps=self.norm.variance_epsilon,
        )
        return y.flatten(2)

    def compute_inputs(self: Any, x: Tensor) -> tuple[Tensor, ...]:
        """Returns the first four arguments of `run_recurrence`."""
        qkv, z, b, a = self.project_inputs(x)
        return qkv, z, *compute_delta_gates(a, b, self.A_log, self.dt_bias)

    def project_inputs(self: Any, x: Tensor) -> tuple[Tensor, ...]:
        """Returns qkv, z split into heads, b and a."""
        if hasattr(self, "in_proj_qkv"):
            z = self.in_proj_z(x).unflatten(-1, (-1, self.head_v_dim))
            return self.in_proj_qkv(x), z, self.in_proj_b(x), self.in_proj_a(x)
        *qkv, z, b, a = self.fix_query_key_value_ordering(self.in_proj_qkvz(x), self.in_proj_ba(x))
        return torch.cat([part.flatten(2) for part in qkv], -1), z, b, a

    @staticmethod
    def get_unsupported_reason(module: Any) -> str | None:
        reason = get_unfusable_reason(module, "conv1d", "Conv1d")
        return reason or get_unfusable_reason(module, "norm", "RMSNormGated")

    @classmethod
    def create_test_module(cls, module: Any) -> nn.Module:
        """It is on the module's device, since upstream code may call device-specific kernels."""

        def sample_weight(name: str, *shape: int) -> Tensor:
            return sample_normal(name, *shape).to(module.A_log.device)

        def create_linear(name: str, output_dims: int, _: Any) -> Any:
            weight = sample_weight(name, TEST_HIDDEN_SIZE, output_dims)
            return lambda x: x @ weight / TEST_HIDDEN_SIZE**0.5

        heads = 2 * module.num_v_heads // module.num_k_heads
        keys, values = 2 * module.head_k_dim, heads * module.head_v_dim
        channels = 2 * keys + values
        output_sizes = {"qkv": channels, "z": values, "qkvz": channels + values}
        output_sizes |= {"b": heads, "a": heads, "ba": 2 * heads}
        conv_weight = {"weight": lambda weight: sample_weight("taps", channels, *weight.shape[1:])}
        norm_weight = {"weight": lambda weight: sample_weight("gain", len(weight))}
        factories: dict[str, Any] = {
            **{f"in_proj_{n}": partial(create_linear, n, size) for n, size in output_sizes.items()},
            "conv1d": lambda conv: copy_module(conv, conv_weight, groups=channels),
            "A_log": lambda _: sample_weight("A_log", heads) - 2,
            "dt_bias": lambda _: sample_weight("dt_bias", heads),
            "norm": lambda norm: copy_module(norm, norm_weight),
            "out_proj": lambda _: nn.Identity(),
        }
        sizes = {"key_dim": keys, "value_dim": values, "conv_dim": channels}
        sizes |= {"num_k_heads": 2, "num_v_heads": heads, "hidden_size": TEST_HIDDEN_SIZE}
        return copy_module(module, factories, layer_idx=0, **sizes)

    @classmethod
    def run_test_module(cls, module: Any) -> list[Tensor]:
        device = module.A_log.device
        layer: Any = LinearAttentionLayer()
        cache, state = Cache([layer]), (module.num_v_heads, module.head_k_dim, module.head_v_dim)
        window = sample_normal("window", 2, module.conv_dim, module.conv_kernel_size)
        cache.update_conv_state(window.to(device), 0)
        cache.update_recurrent_state(sample_normal("state", 2, *state).to(device), 0)
        x = sample_normal("x", 2, 2, 1, TEST_HIDDEN_SIZE).to(device)
        mask = torch.tensor([[1], [0]], device=device)
        outputs = [module.forward(x[0], cache, mask), module.forward(x[1], cache)]
        counters = [value.view(-1) for value in vars(layer).values() if isinstance(value, Tensor)]
        return [*outputs, layer.conv_states[0][..., 1:], layer.recurrent_states[0], *counters]
