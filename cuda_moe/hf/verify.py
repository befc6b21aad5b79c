"""Compares a patched model with transformers' implementation, for `cuda-moe verify`."""

import contextlib
import copy
import functools
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cuda_moe import interop
from cuda_moe.hf import compat
from cuda_moe.hf.modules import decoder, experts
from cuda_moe.hf.modules.activations import join_gate_up
from cuda_moe.hf.modules.packed import PackedLinear
from cuda_moe.hf.modules.patching import patch
from cuda_moe.hf.modules.replacement import TorchReplacement
from cuda_moe.ops import dequantize
from moe_core.accuracy import TOLERANCES, compute_row_error
from moe_core.arrays import get_dtype_name
from moe_core.integration.verify import Verification, split_into_windows

logger = logging.getLogger("cuda_moe")

_TOKENS_PER_STEP = 8
"""The last eighth of each window runs as decode steps, which are slow on a CPU."""
_Inputs = dict[str, tuple[Tensor, Tensor, Tensor]]


@torch.no_grad()
def compare_with_upstream(
    model: Any, passages: Sequence[Sequence[int]], tokens: int | None = None
) -> Verification:
    """Scores `tokens` tokens of the passages, or by default enough for a conclusive result."""
    if getattr(model, "expert_store", None) is not None:
        raise ValueError(
            "[verify] transformers needs the whole model, which does not fit in memory."
        )
    modules = {path: model.get_submodule(path) for path in patch(model).replaced}
    result, inputs = Verification(_to_numpy), _Inputs()
    for window in split_into_windows(passages, tokens):
        logger.info("Scoring %d more tokens.", len(window) - 1)
        batch = torch.tensor([window[:-1]], device=model.device)
        with _use_upstream_code(modules, inputs):
            expected = model(batch).logits[0]
        step_count = batch.shape[1] // _TOKENS_PER_STEP
        result.add_logits(window, expected, _score_tokens(model, batch, step_count)[0])
        result.step_count += step_count
        for path in inputs.keys() - result.layer_errors.keys():
            _check_layer(result, path, modules[path], *inputs[path])
        if tokens is None and result.is_conclusive:
            break
    return result


def _score_tokens(model: Any, tokens: Tensor, step_count: int) -> Tensor:
    """Runs a prompt and then `step_count` decode steps, with the code that `generate` uses."""
    if not decoder.get_unsupported_model_reason(model):
        return decoder.create_fused_model(model).score_tokens(tokens, step_count)
    logits, options = [], dict[str, Any]()
    for chunk in tokens.split([tokens.shape[1] - step_count, *[1] * step_count], 1):
        output = model(chunk, use_cache=True, **options)
        options = {(keyword := compat.get_cache_keyword(model)): output[keyword]}
        logits.append(output.logits)
    return torch.cat(logits, 1)


def _to_numpy(tensor: Tensor) -> np.ndarray:
    is_packed = tensor.dtype == torch.int32  # Expert ids are int64 here.
    return interop.to_numpy((tensor.view(torch.uint32) if is_packed else tensor).cpu())


def _check_layer(
    result: Verification, path: str, module: Any, x: Tensor, ids: Tensor, scores: Tensor
) -> None:
    if experts.uses_fused_moe(module):
        result.add_layer(path, module, experts.get_weights(module), x, ids.long(), scores)
        return
    # The reference lacks this module's activation or norm, so compare with upstream in float32.
    rows = x.float().repeat_interleave(ids.shape[1], dim=0)
    pairs = _run_upstream_experts(module, rows, ids.reshape(-1, 1), scores.float().reshape(-1, 1))
    terms = _to_numpy(pairs).reshape(*ids.shape, -1)
    error = compute_row_error(_to_numpy(module(x, ids, scores)), terms.sum(1), np.abs(terms).sum(1))
    result.layer_errors[path] = error, TOLERANCES[get_dtype_name(x.dtype)]


@contextlib.contextmanager
def _use_upstream_code(modules: dict[str, Any], inputs: _Inputs) -> Iterator[None]:
    """Records each expert module's latest arguments in `inputs`."""

    def forward(path: str, *arguments: Any, **options: Any) -> Tensor:
        module, values = modules[path], (*arguments, *options.values())
        if isinstance(module, TorchReplacement):
            return module.run_upstream(*arguments, **options)
        if isinstance(module, PackedLinear):
            [x], weights = values, module.get_weights()
            bias = None if weights.bias is None else weights.bias.to(x.dtype)
            return nn.functional.linear(x, dequantize(weights).to(x.dtype), bias)
        inputs[path] = values
        return _run_upstream_experts(module, *values)

    for path, module in modules.items():
        module.forward = functools.partial(forward, path)
    try:
        yield
    finally:
        for module in modules.values():
            del module.forward


def _run_upstream_experts(module: Any, x: Tensor, ids: Tensor, scores: Tensor) -> Tensor:
    """Runs the module's eager code on a temporary copy of its weights in the dtype of `x`."""
    weights, dense_module = experts.get_weights(module), copy.copy(module)
    first, down = experts.get_weight_names(module)
    for name, parts in ((first, (weights.gate, weights.up)), (down, (None, weights.down))):
        for suffix, axis, read in (("", -2, dequantize), ("_bias", -1, lambda p: p.bias)):
            if suffix and not module.has_bias:
                continue
            *gate, up = (read(part).to(x.dtype) for part in parts if part is not None)
            fused = join_gate_up(module, gate[0], up, axis) if gate else up
            vars(dense_module)[name + suffix] = (
                fused if suffix else experts.orient_weight(module, fused)
            )
    return compat.get_eager_forward(module)(dense_module, x, ids, scores)
