"""The torch side of `moe_core.integration.placement`: free memory and weight layouts."""

import dataclasses
from functools import partial
from typing import Any

import torch

from cuda_moe import parallel
from cuda_moe.backends.cuda.codegen import ceil_div
from cuda_moe.hf import compat
from cuda_moe.hf.loading.checkpoint import Checkpoint
from cuda_moe.hf.modules import experts
from cuda_moe.hf.modules.activations import identify_activation
from cuda_moe.offload.store import ExpertStore
from cuda_moe.ops import AnyExperts
from cuda_moe.weights import Experts
from moe_core import Activation
from moe_core.arrays import FLOATS, get_dtype_name
from moe_core.checkpoint.expert_tensors import match_expert_tensors
from moe_core.formats import Format
from moe_core.integration.placement import ExpertModule, Placement, PlacementError
from moe_core.offload.footprint import Footprint
from moe_core.resources import get_free_memory


def open_experts(
    skeleton: Any,
    checkpoint: Checkpoint,
    format: Format | None,
    requested: Placement,
    device: torch.device,
) -> tuple[ExpertStore | None, dict[str, AnyExperts], bool]:
    """Returns any store, the experts by module path, and whether they are resident.

    There are none if transformers can load them itself. `format` is the one to quantize to.
    """
    if not any(module.has_bias for module in experts.find_expert_modules(skeleton).values()):
        checkpoint = checkpoint.drop_zero_expert_biases()
    source = checkpoint.directory, checkpoint.config, checkpoint.tensors
    footprint = estimate_footprint(skeleton, checkpoint, format, requested.rank_count)
    placement = fill_default_budgets(requested, footprint, device)
    if not placement.is_resident:
        try:
            modules = describe_modules(skeleton, checkpoint, format, is_resident=False)
            return *placement.open_experts(ExpertStore, modules, *source, device=device), False
        except PlacementError as error:
            requested.report_failure(error)
    if checkpoint.has_upstream_layout:
        return None, {}, True
    try:
        modules = describe_modules(skeleton, checkpoint, format, is_resident=True)
        return *requested.open_experts(ExpertStore, modules, *source, device=device), True
    except PlacementError as error:
        raise ValueError(f"[load] Cannot load the routed experts: {error}.") from error


def estimate_footprint(
    skeleton: Any, checkpoint: Checkpoint, format: Format | None, rank_count: int
) -> Footprint:
    tensors = checkpoint.get_tensors_as_loaded(skeleton.config.dtype)
    footprint = Footprint.from_tensors(tensors, checkpoint.dialect, format, rank_count)
    if not checkpoint.has_upstream_layout or rank_count > 1:
        return footprint
    # transformers holds a stack of experts and its pieces at once, and only then is it quantized.
    modules = experts.find_expert_modules(skeleton).values()
    max_bytes = max(stack.nbytes for module in modules for stack in module.parameters())
    return footprint._replace(transient=max_bytes if format is None else 2 * max_bytes)


def fill_default_budgets(
    requested: Placement, footprint: Footprint, device: torch.device
) -> Placement:
    """The ranks on one machine get equal shares of its free memory."""
    local_rank_count = parallel.get_local_world_size() if requested.rank_count > 1 else 1
    free_bytes = free_host_bytes = get_free_memory() // local_rank_count
    if device.type != "cuda":
        return requested.fill_default_budgets(footprint, free_bytes)
    is_integrated = bool(torch.cuda.get_device_properties(device).is_integrated)
    if not is_integrated:  # Otherwise, CUDA would not count the reclaimable page cache as free.
        ranks_per_gpu = ceil_div(local_rank_count, torch.cuda.device_count())
        free_bytes = torch.cuda.mem_get_info(device)[0] // ranks_per_gpu
    free_bytes += torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return requested.fill_default_budgets(
        footprint, free_bytes, free_host_bytes=free_host_bytes, is_integrated=is_integrated
    )


def describe_modules(
    skeleton: Any, checkpoint: Checkpoint, format: Format | None, *, is_resident: bool
) -> dict[str, ExpertModule]:
    if checkpoint.has_upstream_layout:
        _check_unquantized_experts(skeleton, checkpoint)
    formats = {} if format is None else dict.fromkeys(("gate", "up", "down"), format)
    modules = {}
    for path, module in experts.find_expert_modules(skeleton).items():
        if reason := experts.get_unsupported_reason(module):
            raise PlacementError(f"{path} is unsupported: {reason}")
        if (activation := Activation() if is_resident else identify_activation(module)) is None:
            raise PlacementError(f"{path} has a custom activation")
        layout: dict[str, Any] = {"is_interleaved": not module.is_concatenated}
        if checkpoint.has_upstream_layout:  # A resident model's experts are cast too.
            layout["dtype"] = get_dtype_name(skeleton.config.dtype)
            if module.is_transposed or not checkpoint.stored_names:  # Otherwise, the shapes tell.
                layout["is_transposed"] = module.is_transposed
        adapt_matrix = partial(dataclasses.replace, **layout)
        check_weights = partial(_check_shapes, path, module)
        modules[path] = ExpertModule(activation, formats, adapt_matrix, check_weights)
    return modules


def _check_unquantized_experts(skeleton: Any, checkpoint: Checkpoint) -> None:
    """A transposed square matrix, or FP8 codes cast without scales, would load unnoticed."""
    if transform := compat.TensorRenamer(skeleton).find_expert_transform():
        raise PlacementError(f"transformers applies {transform} to its experts")
    for name in match_expert_tensors(checkpoint.tensors):
        if (dtype := checkpoint.tensors[name].dtype.name) not in (*FLOATS, "float64"):
            raise PlacementError(
                f"{name} has dtype {dtype}, but config.json declares no quantization"
            )


def _check_shapes(path: str, module: Any, weights: Experts, expert_count: int) -> None:
    actual = {
        f"{role}_proj": (expert_count, p.output_dims, p.input_dims, p.bias is not None)
        for role, p in weights.projections.items()
    }
    expected = {
        name: (*experts.get_weight_shape(module, name), module.has_bias)
        for name in experts.get_packed_names(module)
    }
    if name := min((name for name, _ in actual.items() ^ expected.items()), default=None):
        raise ValueError(
            f"{path}.{name} has (experts, outputs, inputs, bias) = {actual.get(name)} but the "
            f"model's has {expected.get(name)}"
        )
