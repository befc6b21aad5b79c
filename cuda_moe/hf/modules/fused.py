"""A decoder layer and a language model as calls to the ops, on an upstream module's own tensors."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cuda_moe import ops, step
from cuda_moe.hf.modules import experts
from cuda_moe.hf.modules.linears import concatenate_linears, get_projection
from cuda_moe.weights import Experts, Projection


class Family(NamedTuple):
    """What the attributes of a family's modules do not reveal."""

    mlp_name: str = "mlp"
    has_window: bool = False
    """Whether `sliding_window` applies. Other families ignore that key of config.json."""
    has_output_gate: bool = False
    """Whether `q_proj` returns a gate after each query head."""
    has_zero_centered_norms: bool = False
    """Whether an RMSNorm multiplies by `1 + weight`."""


FAMILIES = {
    "Glm4Moe": Family(),
    "GptOss": Family(has_window=True),
    "GraniteMoe": Family(mlp_name="block_sparse_moe"),
    "Mixtral": Family(has_window=True),
    "Olmoe": Family(),
    "Qwen3Moe": Family(has_window=True),
    "Qwen3Next": Family(has_output_gate=True, has_zero_centered_norms=True),
    "Qwen3_5Moe": Family(has_output_gate=True, has_zero_centered_norms=True),
}
"""By the prefix of transformers' class names."""

LayerState = tuple[Tensor, Tensor]
"""A key cache and a value cache, or convolution windows and recurrent states, by sequence."""


def get_family_name(layer: Any) -> str:
    return type(layer).__name__.removesuffix("DecoderLayer")


def get_mixer(layer: Any) -> Any:
    """Returns the layer's attention or gated delta module."""
    return layer.linear_attn if hasattr(layer, "linear_attn") else layer.self_attn


def get_mlp(layer: Any) -> Any:
    return getattr(layer, FAMILIES[get_family_name(layer)].mlp_name)


def get_router(mlp: Any) -> Any:
    """Returns None for a dense MLP."""
    return getattr(mlp, "gate", None) or getattr(mlp, "router", None)


def get_window(layer: Any) -> int | None:
    if not FAMILIES[get_family_name(layer)].has_window:
        return None
    return getattr(layer.self_attn, "sliding_window", layer.self_attn.config.sliding_window)


class Norms:
    """Reads RMSNorm modules. Zero-centered weights need float32 copies, with 1 added."""

    def __init__(self, family: Family) -> None:
        self._is_zero_centered = family.has_zero_centered_norms
        self.copies: list[tuple[Tensor, Tensor]] = []

    def read_arguments(self, norm: Any) -> dict[str, Any]:
        weight = norm.weight.detach()
        if not self._is_zero_centered:
            return {"norm_weight": weight, "eps": norm.variance_epsilon}
        with torch.inference_mode(False):
            self.copies.append((weight.float() + 1, weight))
        return {"norm_weight": self.copies[-1][0], "eps": norm.eps}


def refresh_norm_copies(copies: Sequence[tuple[Tensor, Tensor]]) -> None:
    """A write to `weight.data` changes no version counter, so the copies are never trusted."""
    if copies:
        targets, sources = zip(*copies, strict=True)
        torch._foreach_copy_(targets, sources)
        torch._foreach_add_(targets, 1)


class FusedLayer:
    """`linear` with a norm, attention or the gated delta rule, `linear`, and `moe_block`."""

    def __init__(self, layer: Any) -> None:
        family, mixer = FAMILIES[get_family_name(layer)], get_mixer(layer)
        self.mixer, self.is_recurrent = mixer, hasattr(layer, "linear_attn")
        self.window, self.norms = get_window(layer), Norms(family)
        self._has_output_gate = family.has_output_gate
        self._input_norm = self.norms.read_arguments(layer.input_layernorm)
        self._mlp_norm = self.norms.read_arguments(layer.post_attention_layernorm)
        self._head_norms = {
            name: self.norms.read_arguments(getattr(mixer, name))
            for name in ("q_norm", "k_norm")
            if hasattr(mixer, name)
        }
        self._residual_scale = float(getattr(layer, "residual_multiplier", 1))

        self._output_name = "out_proj" if self.is_recurrent else "o_proj"
        self._output = get_projection(getattr(mixer, self._output_name))
        names = [name for name, _ in mixer.named_children() if name.startswith("in_proj")]
        inputs = {name: getattr(mixer, name) for name in names or ("q_proj", "k_proj", "v_proj")}
        self._inputs = concatenate_linears(list(inputs.values()))
        ends = [0, *accumulate(module.out_features for module in inputs.values())]
        self._columns = dict(zip(inputs, map(slice, ends, ends[1:]), strict=True))
        self._delta_columns: Tensor | None = None
        self._read_mlp(get_mlp(layer))
        self.kernel_key = self.is_recurrent, self.window, self._router_module is None
        """Layers with equal keys launch the same kernels, unless their formats differ."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A copy would duplicate the concatenated weights, so it is rebuilt.

    def _read_mlp(self, mlp: Any) -> None:
        self._router_module, self._shared = get_router(mlp), dict[str, Any]()
        if self._router_module is None:  # A dense MLP is one expert, whose score is always 1.
            self.experts = _read_expert(mlp)
            self._router = Projection(self._mlp_norm["norm_weight"][None] * 0)
            return
        self.experts = experts.get_weights(mlp.experts)
        self._router = get_projection(self._router_module)
        if shared := getattr(mlp, "shared_expert", None) or getattr(mlp, "shared_experts", None):
            self._shared["shared"] = _read_expert(shared)
        if hasattr(mlp, "shared_expert_gate"):
            gate = get_projection(mlp.shared_expert_gate)
            weight = ops.dequantize(gate) if gate.format.is_quantized else gate.weight
            self._shared["shared_gate"] = weight[0]

    def get_routing(self) -> dict[str, Any]:
        """Read on each call, since users change a router's settings after loading."""
        if (router := self._router_module) is None:
            return {"k": 1}
        options = router.get_route_options()
        return options | {
            "k": router.top_k,
            "scale": options.get("scale", 1) * self._residual_scale,
        }

    def _project_input(self, x: Tensor) -> Tensor:
        outputs = [ops.linear(x, projection, **self._input_norm) for projection in self._inputs]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, -1)

    def _finish_layer(self, x: Tensor, mixed: Tensor) -> Tensor:
        x = ops.linear(mixed, self._output, residual=x, scale=self._residual_scale)
        options = self.get_routing() | self._shared | self._mlp_norm
        return ops.moe_block(x, self._router, self.experts, residual=x, **options)

    def _create_mixer_view(self) -> Any:
        """Returns a shallow copy of the mixer that maps `_project_input` to `_finish_layer`."""
        view = object.__new__(type(self.mixer))
        members = vars(view)
        members.update(vars(self.mixer), **{self._output_name: lambda mixed: mixed})
        for name, columns in self._columns.items():
            members[name] = lambda projected, columns=columns: projected[..., columns]
        for name, norm in self._head_norms.items():
            members[name] = partial(ops.rms_norm, weight=norm["norm_weight"], eps=norm["eps"])
        return view

    def run_with_upstream_cache(self, x: Tensor, arguments: dict[str, Any]) -> Tensor:
        """Leaves RoPE, the cache and the mask to the mixer's `forward`, which takes `arguments`."""
        refresh_norm_copies(self.norms.copies)
        mixed = self._create_mixer_view().forward(self._project_input(x), **arguments)
        return self._finish_layer(x, mixed if self.is_recurrent else mixed[0])

    def list_state_specs(self, capacity: int, dtype: torch.dtype) -> list[tuple[Any, torch.dtype]]:
        """Returns the shape and dtype of one sequence's row in each tensor of `LayerState`."""
        m = self.mixer
        if self.is_recurrent:
            window, state = (m.conv_kernel_size - 1, m.conv_dim), (m.head_v_dim, m.head_k_dim)
            return [(window, dtype), ((m.num_v_heads, *state), torch.float32)]
        return [((m.k_proj.out_features // m.head_dim, capacity, m.head_dim), dtype)] * 2

    def run_with_state(
        self, x: Tensor, state: LayerState, positions: Tensor, slots: Tensor, rope: dict[str, Any]
    ) -> Tensor:
        """Advances `state` in place. `positions` and `slots` are -1 for a padding row."""
        projected = self._project_input(x)
        if self.is_recurrent:
            if min(x.shape[:2]) > 1:  # Zeros before a prompt leave its empty state unchanged.
                is_padding = torch.arange(x.shape[1], device=x.device) < -positions[:, None]
                projected.masked_fill_(is_padding[..., None], 0)
            inputs = self._unpack_delta_inputs(projected)
            return self._finish_layer(x, self.mixer.run_recurrence(*inputs, *state, slots))
        heads, kv_head_count = projected.unflatten(-1, (-1, self.mixer.head_dim)), state[0].shape[1]
        q, k, v = heads.split([heads.shape[2] - 2 * kv_head_count, *[kv_head_count] * 2], 2)
        options: Any = rope | {"window": self.window, "sinks": getattr(self.mixer, "sinks", None)}
        if self._has_output_gate:
            q, options["gate"] = q[:, :, 0::2], q[:, :, 1::2]
        for name, norm in self._head_norms.items():
            options[name], options["eps"] = norm["norm_weight"], norm["eps"]
        mixed = ops.cached_attention(
            q, k, v, *state, positions, scale=self.mixer.scaling, **options
        )
        return self._finish_layer(x, mixed)

    def _unpack_delta_inputs(self, projected: Tensor) -> tuple[Tensor, ...]:
        mixer = self.mixer
        if self._delta_columns is None:  # Upstream's own reshapes, applied to column indices.
            indices = torch.arange(projected.shape[-1], dtype=torch.int32, device=projected.device)
            parts = self._create_mixer_view().project_inputs(indices[None, None])
            self._delta_columns = torch.cat([part.flatten() for part in parts])
        parameters = self._delta_columns, mixer.A_log, mixer.dt_bias
        channels, decay, beta = step.unpack_delta_inputs(projected, *parameters)
        qkv, z = channels.split([mixer.conv_dim, mixer.value_dim], -1)
        return qkv, z.unflatten(-1, (-1, mixer.head_v_dim)), decay, beta


def _read_expert(mlp: Any) -> Experts:
    gate, up, down = map(get_projection, (mlp.gate_proj, mlp.up_proj, mlp.down_proj))
    return Experts(gate, up, down)


class FusedModel:
    """The embedding, layers and head of a causal language model. It holds no state."""

    def __init__(self, model: Any, layers: Sequence[FusedLayer]) -> None:
        base, self.layers = model.model, layers
        self.embedding: Tensor = base.embed_tokens.weight.detach()
        self.embedding_scale = float(getattr(base, "embedding_multiplier", 1))
        norms = Norms(FAMILIES[get_family_name(base.layers[0])])
        self._head, self._head_options = (
            get_projection(model.lm_head),
            norms.read_arguments(base.norm),
        )
        if hasattr(model, "logits_scaling"):
            self._head_options["scale"] = 1 / model.config.logits_scaling
        self.norm_copies = norms.copies + [pair for layer in layers for pair in layer.norms.copies]
        frequencies, scale = base.rotary_emb.inv_freq.float(), base.rotary_emb.attention_scaling
        self._rope = {"frequencies": frequencies, "rope_scale": float(scale)}

    def list_state_specs(self, capacity: int) -> list[list[tuple[Any, torch.dtype]]]:
        return [layer.list_state_specs(capacity, self.embedding.dtype) for layer in self.layers]

    def create_states(self, batch_size: int, capacity: int) -> list[Any]:
        """Returns an empty `LayerState` for each layer."""
        create_zeros = self.embedding.new_zeros
        return [
            tuple(create_zeros(batch_size, *shape, dtype=dtype) for shape, dtype in specs)
            for specs in self.list_state_specs(capacity)
        ]

    def run_layers(
        self, x: Tensor, states: Sequence[LayerState], positions: Tensor, slots: Tensor
    ) -> Tensor:
        for layer, state in zip(self.layers, states, strict=True):
            x = layer.run_with_state(x, state, positions, slots, self._rope)
        return x

    def run_tokens(
        self, tokens: Tensor, states: Sequence[LayerState], positions: Sequence[int]
    ) -> Tensor:
        """Maps `[B, L]` to the last layer's `[B, L, H]`. A negative position is left padding."""
        x = torch.embedding(self.embedding, tokens)
        if self.embedding_scale != 1:
            x *= self.embedding_scale
        rows = (
            torch.tensor(positions, dtype=torch.int32, device="cpu"),
            torch.arange(len(x), device="cpu"),
        )
        indexing = (row.to(x.device, torch.int32, non_blocking=True) for row in rows)
        return self.run_layers(x, states, *indexing)

    def compute_logits(self, x: Tensor) -> Tensor:
        return ops.linear(x, self._head, **self._head_options)

    def score_tokens(self, tokens: Tensor, step_count: int) -> Tensor:
        """Returns `[1, L, vocabulary]` logits. The last `step_count` tokens are decode steps."""
        length = tokens.shape[1]
        states, starts = self.create_states(1, length), [0, *range(length - step_count, length)]
        chunks = zip(tokens.tensor_split(starts[1:], 1), starts, strict=True)
        outputs = [self.compute_logits(self.run_tokens(c, states, [start])) for c, start in chunks]
        return torch.cat(outputs, 1)
