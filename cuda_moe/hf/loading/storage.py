"""The format and size of each weight matrix of a loaded model."""

from typing import Any

from cuda_moe.hf.modules import experts
from cuda_moe.hf.modules.packed import PackedProjection
from moe_core.arrays import get_dtype_name
from moe_core.integration.quantization_report import LayerStorage
from moe_core.parallel import get_resident_weights


def measure_layers(model: Any) -> dict[str, LayerStorage]:
    """Streamed and sharded experts count in full."""
    layers = {
        name.removesuffix(".weight"): LayerStorage(get_dtype_name(p.dtype), p.numel(), p.nbytes)
        for name, p in model.named_parameters()
        if p.ndim > 1 and not name.endswith("bias")
    }
    for path, module in model.named_modules():
        if isinstance(module, PackedProjection):
            layers[path] = _measure_projection(module.to_projection())
        elif experts.is_external(module):
            for role, projection in _get_projections(module).items():
                layers[f"{path}.{role}_proj"] = _measure_projection(projection, module.num_experts)
    return layers


def _get_projections(module: Any) -> Any:
    return get_resident_weights(experts.get_weights(module)).projections


def _measure_projection(projection: Any, expert_count: int | None = None) -> LayerStorage:
    """With `expert_count`, `projection` holds cache slots or one rank's experts."""
    weight, format = projection.weight, projection.format
    weight_count = weight.shape[:-1].numel() * projection.input_dims
    byte_count = sum(array.nbytes for name, array in projection.arrays.items() if name != "bias")
    if expert_count is not None:
        weight_count = weight_count // len(weight) * expert_count
        byte_count = byte_count // len(weight) * expert_count
    name = str(format) if format.is_quantized else get_dtype_name(weight.dtype)
    return LayerStorage(name, weight_count, byte_count)
