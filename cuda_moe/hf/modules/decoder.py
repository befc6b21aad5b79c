"""Replaces the decoder layers of `fused.FAMILIES`, and finds what would prevent fusing one."""

import copy
import sys
from collections.abc import Hashable
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from cuda_moe.hf import compat
from cuda_moe.hf.modules import fused
from cuda_moe.hf.modules.delta import DeltaLayer
from cuda_moe.hf.modules.packed import PackedProjection, WeightCache, get_cached_weights
from cuda_moe.hf.modules.replacement import TorchReplacement, sample_normal
from cuda_moe.hf.modules.routers import Router
from moe_core.arrays import FLOATS, get_dtype_name
from moe_core.checkpoint.saved_format import QUANT_METHOD
from moe_core.integration.replacement import set_class

_TORCH_CLASSES = nn.Linear, nn.Conv1d, nn.Embedding, nn.ModuleList
_OWN_CLASSES = TorchReplacement, PackedProjection, WeightCache
_TEST_TOKENS, _TEST_STEP_COUNT = [[3, 1, 4, 7, 5]], 2
_TEST_SIZES = {
    **dict.fromkeys(("vocab_size", "head_dim", "linear_key_head_dim", "linear_value_head_dim"), 8),
    **dict.fromkeys(("intermediate_size", "moe_intermediate_size"), 8),
    **dict.fromkeys(("num_attention_heads", "linear_num_value_heads"), 4),
    **dict.fromkeys(("num_key_value_heads", "linear_num_key_heads"), 2),
    **dict.fromkeys(("num_hidden_layers", "decoder_sparse_step"), 1),
    "hidden_size": 32,
    "shared_expert_intermediate_size": 8,
}

_check_results: dict[Hashable, bool] = {}
"""A model's layers have few distinct settings, and one check takes about 50 ms."""


class DecoderLayer(TorchReplacement):
    upstream_names = tuple(f"{name}DecoderLayer" for name in fused.FAMILIES)
    input_layernorm: Any

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        # Inductor fuses the upstream code itself, around the replaced router and experts.
        needs_upstream = torch.compiler.is_compiling() or args or compat.is_recording_submodules()
        if (
            needs_upstream
            or torch.is_autocast_enabled(hidden_states.device.type)
            or not self.can_use_ops(hidden_states, self.input_layernorm.weight)
        ):
            return self.run_upstream(hidden_states, *args, **kwargs)
        layer = self.get_fused_layer()
        arguments = compat.get_delta_arguments(kwargs) if layer.is_recurrent else kwargs
        return layer.run_with_upstream_cache(hidden_states, {"attention_mask": None} | arguments)

    def get_fused_layer(self) -> fused.FusedLayer:
        with torch.no_grad():
            return get_cached_weights(self, fused.FusedLayer)

    def prepare(self) -> None:
        self.get_fused_layer()

    @staticmethod
    def get_unsupported_reason(module: Any) -> str | None:
        if reason := find_unfusable_descendant(module):
            return reason
        mixer, mlp = fused.get_mixer(module), fused.get_mlp(module)
        if hasattr(module, "linear_attn") and not isinstance(mixer, DeltaLayer):
            return "its gated delta layer is not replaced"
        if module.training and getattr(mlp, "jitter_noise", 0):
            return "it adds noise to the router's input in training mode"
        if (router := fused.get_router(mlp)) is not None:
            if not isinstance(router, Router):
                return "its router is not replaced"
            if compat.get_experts_implementation(mlp.experts) != QUANT_METHOD:
                return f"its experts implementation is not {QUANT_METHOD!r}"
            if not getattr(mlp.experts, "is_activation_fused", True):
                return "its experts have a custom activation"
        for child in (mlp, *mlp.children()):
            is_dense_mlp = hasattr(child, "act_fn") and not hasattr(child, "has_gate")
            if is_dense_mlp and not (name := type(child.act_fn).__name__).startswith("SiLU"):
                return f"its {type(child).__name__} has the activation {name}"
        return None

    @classmethod
    def is_equivalent(cls, module: Any) -> bool:
        """Compares a one-layer model, to cover the embedding, RoPE, the mask and the head too."""
        config = _create_test_config(module)
        key = repr(vars(config)), *((type(m), type(m).forward) for m in module.modules())
        if key not in _check_results:
            with torch.device("cpu"), torch.no_grad(), torch.random.fork_rng(devices=[]):
                _check_results[key] = cls._compare_test_model(module, config)
        return _check_results[key]

    @classmethod
    def _compare_test_model(cls, module: Any, config: Any) -> bool:
        source = sys.modules[_get_source_name(module)]
        model_class = getattr(source, f"{fused.get_family_name(module)}ForCausalLM")
        model = compat.build_eager_model(model_class, config).eval()
        for name, tensor in model.state_dict().items():
            scale = tensor.shape[-1] ** -0.5 if tensor.ndim > 1 else 0.5
            tensor.copy_(sample_normal(name, *tensor.shape) * scale + (tensor.ndim == 1))
        [layer], tokens = model.model.layers, torch.tensor(_TEST_TOKENS)
        if hasattr(layer, "linear_attn"):
            set_class(
                layer.linear_attn, type("Test", (_StatelessDelta, type(module.linear_attn)), {})
            )
        expected = model(tokens, use_cache=False).logits

        if (router := fused.get_router(fused.get_mlp(layer))) is not None:
            set_class(router, type(fused.get_router(fused.get_mlp(module))))
        fused_layer = fused.FusedLayer(layer)
        layer.forward = lambda x, **arguments: fused_layer.run_with_upstream_cache(x, arguments)
        outputs = [model(tokens, use_cache=False).logits]
        if not getattr(config, "clip_qkv", None):  # Only `forward` supports it.
            fused_model = fused.FusedModel(model, [fused_layer])
            outputs.append(fused_model.score_tokens(tokens, _TEST_STEP_COUNT))
        return all(cls.outputs_match(output, expected) for output in outputs)


class _StatelessDelta:
    """Upstream's prompt code may need a GPU. `DeltaLayer` has already passed its own check."""

    def forward(self: Any, hidden_states: Tensor, **_: Any) -> Tensor:
        window = torch.zeros(1, self.conv_kernel_size - 1, self.conv_dim)
        state = torch.zeros(1, self.num_v_heads, self.head_v_dim, self.head_k_dim)
        return self.out_proj(
            self.run_recurrence(*self.compute_inputs(hidden_states), window, state)
        )


def _get_source_name(module: Any) -> str:
    """Returns the Python module that defines the upstream class."""
    return next(
        c for c in type(module).__mro__ if c.__module__.startswith("transformers")
    ).__module__


def _create_test_config(layer: Any) -> Any:
    """Returns the settings of `layer` alone, with small sizes."""
    mixer, mlp = fused.get_mixer(layer), fused.get_mlp(layer)
    is_dense = fused.get_router(mlp) is None
    config = copy.copy((mlp if is_dense else mlp.experts).config)
    settings: dict[str, Any] = _TEST_SIZES | {
        "mlp_only_layers": [0] * is_dense,
        "first_k_dense_replace": int(is_dense),
        "sliding_window": 2 if getattr(config, "sliding_window", None) else None,
        "layer_types": (getattr(config, "layer_types", None) or [])[mixer.layer_idx :][:1] or None,
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "architectures", "dtype")),
    }
    members = vars(config)
    members.update({name: value for name, value in settings.items() if name in members})
    for name in ("quantization_config", "experts_implementation"):
        members.pop(name, None)
    config.name_or_path = ""
    return config


def _list_layers(model: Any) -> list[Any]:
    return list(model.model.layers)[: model.config.num_hidden_layers]


@torch.no_grad()
def create_fused_model(model: Any) -> fused.FusedModel:
    return fused.FusedModel(model, [layer.get_fused_layer() for layer in _list_layers(model)])


def get_unsupported_model_reason(model: Any) -> str | None:
    """Returns None if a `FusedModel` computes the same as `model`."""
    name = type(model).__name__
    is_upstream = type(model).__module__.startswith("transformers.models.")
    if not is_upstream or name not in {f"{family}ForCausalLM" for family in fused.FAMILIES}:
        return f"{name} is not the causal language model of {', '.join(fused.FAMILIES)}"
    if compat.has_user_hooks(model) or "forward" in vars(model):
        return "the model has hooks"
    if reason := find_unfusable_descendant(model):
        return reason
    for index, layer in enumerate(_list_layers(model)):
        if not isinstance(layer, DecoderLayer):
            return f"cuda_moe.patch has not replaced layer {index}"
        if reason := layer.get_unsupported_reason(layer):
            return f"layer {index} is not fused: {reason}"
        if (head_dim := getattr(fused.get_mixer(layer), "head_dim", 8)) % 8 or head_dim > 256:
            return f"cached_attention does not support head_dim={head_dim}"
    if (rope_type := model.model.rotary_emb.rope_type) in ("dynamic", "longrope"):
        return f"the frequencies of rope_type={rope_type!r} depend on the length"
    if getattr(model.config, "clip_qkv", None):
        return "cached_attention does not support clip_qkv"
    if model.training and model.config.attention_dropout:
        return "the model applies dropout in training mode"
    if len({tensor.device for tensor in chain(model.parameters(), model.buffers())}) > 1:
        return "the model is on several devices"
    return None if model.device.type in ("cpu", "cuda") else f"the model is on {model.device}"


def find_unfusable_descendant(root: nn.Module) -> str | None:
    """Fused modules are never called, so they must be the upstream ones, with no hooks."""
    source_name = _get_source_name(root)
    if compat.has_global_hooks():
        return "a hook is registered for all modules"
    for path, module in root.named_modules():
        if module is root:
            continue
        cls = type(module)
        is_known = cls.__module__ == source_name or cls in _TORCH_CLASSES
        if not (is_known or isinstance(module, _OWN_CLASSES) or path.endswith("act_fn")):
            return f"{path} is a {cls.__module__}.{cls.__name__}"
        if compat.has_user_hooks(module):
            return f"{path} has hooks"
        if "forward" in vars(module):
            return f"the forward method of {path} is wrapped"
        for name, tensor in module.named_parameters(recurse=False):
            if type(tensor) is not nn.Parameter or get_dtype_name(tensor.dtype) not in FLOATS:
                return f"{path}.{name} is not a plain bfloat16, float16 or float32 parameter"
    return None
