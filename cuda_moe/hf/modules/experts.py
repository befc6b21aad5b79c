"""The `cuda_moe` implementation of transformers' experts interface.

An expert module keeps its upstream class. Its weights are its original parameters, packed
projections, or external: offloaded or sharded, and so not among its tensors.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, grouped_mm_experts_forward

from cuda_moe import ops
from cuda_moe.hf import compat
from cuda_moe.hf.modules.activations import apply_upstream_activation, identify_activation
from cuda_moe.hf.modules.packed import PackedProjection, get_cached_weights
from cuda_moe.weights import Experts, Projection
from moe_core import Activation
from moe_core.arrays import FLOATS, get_dtype_name
from moe_core.checkpoint.saved_format import QUANT_METHOD

_RELU = Activation("relu")


def find_expert_modules(model: nn.Module) -> dict[str, Any]:
    """Returns the modules that use transformers' experts interface, by path."""
    return {path: m for path, m in model.named_modules() if compat.is_expert_module(m)}


def get_weight_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def get_parameter_names(module: Any) -> list[str]:
    suffixes = ("", "_bias") if module.has_bias else ("",)
    return [name + suffix for name in get_weight_names(module) for suffix in suffixes]


def get_packed_names(module: Any) -> tuple[str, ...]:
    return ("gate_proj", "up_proj", "down_proj")[0 if module.has_gate else 1 :]


def is_packed(module: Any) -> bool:
    return isinstance(module.down_proj, PackedProjection)


def is_external(module: Any) -> bool:
    return hasattr(module, "external_weights")


def get_weight_shape(module: Any, name: str) -> tuple[int, int, int]:
    """Returns `[E, N, K]` for a weight name or a packed name. `module` must not be packed."""
    expert_count, hidden, intermediate = orient_weight(module, module.down_proj).shape
    if name == "down_proj":
        return expert_count, hidden, intermediate
    return expert_count, intermediate * (2 if name == "gate_up_proj" else 1), hidden


def orient_weight(module: Any, weight: Tensor) -> Tensor:
    """Converts between the module's weight layout and `[E, N, K]`, in either direction."""
    return weight.mT if module.is_transposed else weight


def get_unsupported_reason(module: Any) -> str | None:
    """Returns None if the ops can run the module."""
    if is_external(module) or is_packed(module):
        return None
    if compat.is_expert_parallel(module):
        return "it is sharded across processes"
    parameters = dict(module.named_parameters(recurse=False))
    for name in get_parameter_names(module):
        parameter = parameters.pop(name, None)
        if type(parameter) is not nn.Parameter:
            return f"{name} is not a plain parameter"
        if get_dtype_name(parameter.dtype) not in FLOATS:
            return f"{name} has dtype {get_dtype_name(parameter.dtype)}"
    return f"it has an unknown parameter, {next(iter(parameters))}" if parameters else None


def split_gate_up(module: Any, projections: Mapping[str, Projection]) -> dict[str, Projection]:
    """Replaces any gate_up_proj with views of its halves."""
    result = dict(projections)
    if (fused := result.pop("gate_up_proj", None)) is not None:
        middle = fused.output_dims // 2
        halves = slice(0, None, 2), slice(1, None, 2)
        if module.is_concatenated:
            halves = slice(middle), slice(middle, None)
        for name, rows in zip(("gate_proj", "up_proj"), halves, strict=True):
            arrays: dict[str, Any] = {
                key: array[:, rows] if array.ndim > 1 else array.clone()
                for key, array in fused.arrays.items()
            }
            result[name] = Projection(**arrays, **fused.format.keywords)
    return result


def set_packed_weights(module: Any, projections: Mapping[str, Projection]) -> None:
    """Replaces the module's parameters. `projections` has weight names or packed names as keys."""
    separate = split_gate_up(module, projections)
    for name in get_parameter_names(module):
        delattr(module, name)
    for name in get_packed_names(module):
        packed = PackedProjection(separate[name])
        if "gate_up_proj" in projections:  # safetensors cannot save views of one tensor.
            packed._apply(torch.clone)
        setattr(module, name, packed)


def set_external_weights(module: Any, weights: ops.AnyExperts) -> None:
    vars(module)["external_weights"] = weights  # Not a submodule, even for an `Experts`.
    module.is_activation_fused, module.num_experts = True, len(module.down_proj)
    for name in get_parameter_names(module):
        delattr(module, name)


def get_weights(module: Any) -> Any:
    if is_external(module):
        return module.external_weights
    return get_cached_weights(module, _create_weights)


def _create_weights(module: Any) -> Experts:
    if reason := get_unsupported_reason(module):
        raise ValueError(f"[cuda_moe] Cannot run {type(module).__name__}: {reason}.")
    if is_packed(module):
        projections = {n: getattr(module, n).to_projection() for n in get_packed_names(module)}
    else:
        dense = {name: _create_dense_projection(module, name) for name in get_weight_names(module)}
        projections = split_gate_up(module, dense)
    activation = identify_activation(module)
    module.is_activation_fused = activation is not None
    gate, up, down = projections.get("gate_proj"), projections["up_proj"], projections["down_proj"]
    return Experts(gate, up, down, activation or Activation())


def _create_dense_projection(module: Any, name: str) -> Projection:
    weight = getattr(module, name)
    # Kernels read contiguous rows. Changing the parameter's strides avoids keeping a second copy.
    with torch.inference_mode(weight.is_inference()):
        weight.data = orient_weight(module, orient_weight(module, weight.data).contiguous())
    return Projection(orient_weight(module, weight), bias=getattr(module, f"{name}_bias", None))


def run_experts(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    x, ids, scores = hidden_states, top_k_index, top_k_weights
    if is_parametrized(module):  # PEFT parametrizes it for the duration of each call.
        return grouped_mm_experts_forward(module, x, ids, scores)
    experts = get_weights(module)
    if uses_fused_moe(module):
        return ops.fused_moe(x, ids, scores, experts)
    if module.is_activation_fused:
        pairs = ops.expert_outputs(x, ids, experts)
    else:
        rows = x[..., None, :].expand(*ids.shape, -1)
        gate = None if experts.gate is None else _apply_routed_linear(rows, ids, experts.gate)
        up = _apply_routed_linear(rows, ids, experts.up)
        pairs = _apply_routed_linear(apply_upstream_activation(module, gate, up), ids, experts.down)
    ids = torch.where(ids < (module if is_external(module) else experts).num_experts, ids, -1)
    if compat.has_post_expert_norm(module):
        flat = compat.apply_post_expert_norm(module, pairs.flatten(0, -2), ids.flatten().clamp(0))
        pairs = flat.reshape(pairs.shape)
    return ops.reduce_pairs(pairs, scores, ids=ids).to(x.dtype)


def uses_fused_moe(module: Any) -> bool:
    return bool(module.is_activation_fused) and not compat.has_post_expert_norm(module)


def _apply_routed_linear(rows: Tensor, ids: Tensor, projection: Projection) -> Tensor:
    """Multiplies each row by its expert's matrix: a top-1 down projection gated by `relu(1)`."""
    rows, ids = rows[..., None, :], ids[..., None]
    gate, scores = torch.ones_like(rows), rows.new_ones(ids.shape)
    return ops.down_accumulate(gate, rows, ids, scores, projection, _RELU).to(rows.dtype)


ALL_EXPERTS_FUNCTIONS.register(QUANT_METHOD, run_experts)
