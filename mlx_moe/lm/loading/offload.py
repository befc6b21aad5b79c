"""Connects a model's expert modules to offloaded or sharded experts from its checkpoint."""

import itertools
from functools import partial

import mlx.core as mx
import mlx.nn as nn

from mlx_moe.lm.modules.block import FusedBlock
from mlx_moe.lm.modules.lookahead import Lookahead
from mlx_moe.lm.modules.switch import (
    FusedSwitch,
    attach_external_experts,
    find_switches,
    get_activation,
    get_layers,
)
from mlx_moe.offload.store import ExpertStore
from mlx_moe.weights import Experts
from moe_core import Activation
from moe_core.checkpoint.expert_tensors import ExpertMatrix, parse_layer_index
from moe_core.formats import find_format
from moe_core.integration.placement import ExpertModule, Placement, PlacementError
from moe_core.integration.replacement import UnsupportedModuleError, select_class
from moe_core.integration.source import Checkpoint


def read_resident_experts(model: nn.Module, placement: Placement, checkpoint: Checkpoint) -> None:
    """Replaces the zeros that `convert_weights` gave the experts."""
    switches = find_switches(model)
    modules = {
        path: describe_switch(path, switch, Activation()) for path, switch in switches.items()
    }
    source = checkpoint.directory, checkpoint.config, checkpoint.tensors
    try:
        _, experts = placement.open_experts(ExpertStore, modules, *source)
    except PlacementError as error:
        raise ValueError(f"[load] Cannot load the routed experts: {error}.") from error
    for path, switch in switches.items():
        for role, layer in get_layers(switch).items():
            layer.update(experts[path].projections[role].arrays)


def open_external_experts(model: nn.Module, placement: Placement, checkpoint: Checkpoint) -> None:
    """Removes the experts from the model's parameters, and sets `model.expert_store`.

    They must not have been evaluated. Raises `PlacementError`.
    """
    if not (switches := find_switches(model)):
        raise PlacementError("it has no SwitchGLU or SwitchMLP layers, so it may be dense")
    modules = {}
    for path, switch in switches.items():
        try:
            select_class(switch, [FusedSwitch])
        except UnsupportedModuleError as error:
            raise PlacementError(f"{path} cannot be replaced: {error}") from None
        has_model_file = bool(checkpoint.config.get("model_file"))
        modules[path] = describe_switch(path, switch, get_activation(switch), has_model_file)
    source = checkpoint.directory, checkpoint.config, checkpoint.tensors
    store, experts = placement.open_experts(ExpertStore, modules, *source)
    for path, switch in switches.items():
        attach_external_experts(switch, experts[path])
    if store is not None and placement.rank_count == 1:
        _install_lookahead(model, store)
    vars(model)["expert_store"] = store


def describe_switch(
    path: str, switch: nn.Module, activation: Activation, has_model_file: bool = False
) -> ExpertModule:
    def check_matrix(matrix: ExpertMatrix) -> ExpertMatrix:
        if len(matrix.roles) > 1 and has_model_file:
            raise PlacementError("only its model_file knows how gate and up are fused")
        return matrix

    formats = {
        role: find_format("load", layer.group_size, layer.bits, layer.mode)
        for role, layer in get_layers(switch).items()
        if "scales" in layer
    }
    check_weights = partial(_check_array_specs, path, switch)
    return ExpertModule(activation, formats, check_matrix, check_weights)


def _check_array_specs(path: str, switch: nn.Module, experts: Experts, expert_count: int) -> None:
    """Detects a `sanitize` that changes the shape or dtype of the checkpoint's experts."""
    expected = {
        (role, name): (array.shape, array.dtype)
        for role, layer in get_layers(switch).items()
        for name, array in layer.items()
        if isinstance(array, mx.array)
    }
    actual = {
        (role, name): ((expert_count, *array.shape[1:]), array.dtype)
        for role, projection in experts.projections.items()
        for name, array in projection.arrays.items()
    }
    if mismatches := sorted(key for key, _ in expected.items() ^ actual.items()):
        raise PlacementError(
            f"mlx-lm changes the {' '.join(mismatches[0])} of {path} while loading"
        )


def _install_lookahead(model: nn.Module, store: ExpertStore) -> None:
    blocks = {
        parse_layer_index(f"{path}."): module
        for path, module in model.named_modules()
        if isinstance(module, FusedBlock)
    }
    for index, next_index in itertools.pairwise(store.layers):
        if index in blocks and next_index in blocks:
            lookahead = Lookahead(blocks[next_index].route_tokens, store.layer(next_index))
            vars(blocks[index])["_moe_lookahead"] = lookahead
