"""Compares a patched model with the upstream one, for `mlx-moe verify`."""

import copy
import logging
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import make_prompt_cache

from mlx_moe.devices import composition
from mlx_moe.lm.modules.base import copy_module
from mlx_moe.lm.modules.block import FusedBlock
from mlx_moe.lm.modules.switch import FusedSwitch, get_layers
from mlx_moe.lm.modules.weights import to_projection
from mlx_moe.lm.patching import patch
from mlx_moe.weights import to_numpy
from moe_core.integration.replacement import get_upstream_class, set_class
from moe_core.integration.verify import Verification, split_into_windows

logger = logging.getLogger("mlx_moe")


def compare_with_upstream(
    model: nn.Module, passages: Sequence[Sequence[int]], token_count: int | None = None
) -> Verification:
    """Scores `token_count` tokens of `passages`, or by default enough for a significant result."""
    modules = dict(model.named_modules())
    switch_paths = sorted(path for path in modules if isinstance(modules[path], FusedSwitch))
    if not switch_paths:
        raise ValueError("[verify] The model is dense, or none of its expert layers is patched.")
    if vars(model).get("expert_store") is not None:
        raise ValueError(
            "[verify] Upstream mlx-lm needs the whole model, which does not fit in memory."
        )
    windows, result = split_into_windows(passages, token_count), Verification(to_numpy)
    upstream = _create_upstream_copy(model)
    upstream_modules = dict(upstream.named_modules())
    inputs = {path: _record_inputs(upstream_modules[path]) for path in switch_paths}
    for window in windows:
        scored_count = len(result.losses)
        logger.info("Scoring tokens %d to %d.", scored_count + 1, scored_count + len(window) - 1)
        with composition():
            expected = _compute_logits(upstream, window)
        result.add_logits(window, expected, _compute_logits(model, window))
        if not scored_count:
            logger.info("Checking %d layers against the reference.", len(inputs))
            for path, (x, ids) in inputs.items():
                parent = path.rpartition(".")[0]
                if isinstance(block := modules.get(parent), FusedBlock):
                    _check_block(result, parent, block, upstream_modules[parent], x, ids)
                else:
                    switch = modules[path]
                    result.add_layer(path, switch, switch.get_view().weights, x, ids)
        if token_count is None and result.is_conclusive:
            break
    return result


def _compute_logits(model: nn.Module, window: list[int]) -> mx.array:
    return model(mx.array([window[:-1]]), cache=make_prompt_cache(model))[0]


def _check_block(
    result: Verification,
    path: str,
    block: FusedBlock,
    upstream_block: nn.Module,
    x: mx.array,
    ids: mx.array,
) -> None:
    # An upstream block does not expose its scores. It returns them if slot s outputs unit vector s.
    top_k, spec = ids.shape[-1], block.spec
    overrides: dict[str, Any] = {spec.switch: lambda x, ids: mx.eye(top_k, x.shape[-1])}
    if spec.shared is not None:
        overrides[spec.shared] = mx.zeros_like
    scores = copy_module(upstream_block, **overrides)(x[None]).flatten(0, -2)[:, :top_k]

    binding = block.get_binding()
    weights, shared = binding.routed.weights, binding.shared.weights
    result.add_layer(path, binding.run_experts, weights, x, ids, scores, **shared)


def _create_upstream_copy(model: nn.Module) -> nn.Module:
    """Returns a copy with mlx-lm's own classes. It shares the arrays of `model`."""
    upstream, fallback_count = copy.deepcopy(model), 0
    modules = dict(upstream.named_modules())
    for path in patch(model).replaced:
        if _lacks_upstream_kernel(module := modules[path]):
            fallback_count += 1
        else:
            set_class(module, get_upstream_class(type(module)))
    if fallback_count:
        logger.info("mlx-lm cannot run %d layers here, so they use plain MLX ops.", fallback_count)
    return upstream


def _lacks_upstream_kernel(module: nn.Module) -> bool:
    """mlx-lm applies a global scale only to experts, and only on a GPU. It has no fp8."""
    if isinstance(module, FusedSwitch) and mx.default_device() == mx.cpu:
        return any(map(_lacks_upstream_kernel, get_layers(module).values()))
    if isinstance(module, nn.QuantizedLinear) and not to_projection(module).format.is_mlx_native:
        return True
    return module.get("global_scale") is not None


def _record_inputs(switch: nn.Module) -> list[mx.array]:
    """Returns a list that holds the layer's latest `x` and `indices`, with one row per token."""
    latest_inputs: list[mx.array] = []
    base_class: Any = type(switch)

    class RecordingSwitch(base_class):
        def __call__(self, x: mx.array, indices: mx.array) -> mx.array:
            latest_inputs[:] = x.flatten(0, -2), indices.flatten(0, -2)
            return super().__call__(x, indices)

    set_class(switch, RecordingSwitch)
    return latest_inputs
