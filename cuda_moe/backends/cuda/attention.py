"""Launches the attention kernels, which read strided views without copies."""

from typing import Any

import torch
from torch import Tensor

from cuda_moe.backends.cuda import attention_kernels as kernels
from cuda_moe.backends.cuda import heuristics
from cuda_moe.backends.cuda.codegen import balance_workers, ceil_div
from cuda_moe.backends.cuda.common import get_dtype
from cuda_moe.backends.cuda.runtime import Launcher
from cuda_moe.descriptors import ensure_aligned, ensure_contiguous
from moe_core.validation.attention import MAX_LENGTH

Fields = dict[str, Any]

_HEADS_FIRST, _TOKENS_FIRST = (0, 1, 2), (0, 2, 1)
_SPLITS_PER_LANE, _MAX_MERGE_LANES = 8, 4
_PARTIAL_COLUMNS, _PARTIAL_BYTES = 16, 160
"""Those of a `PartialResult`."""


def _get_heads(tensor: Tensor | None, axes: tuple[int, ...] = _HEADS_FIRST) -> Fields:
    """Returns the fields of `Heads`. `axes` are those of the sequence, the head and the token."""
    if tensor is None:
        return dict(data=None, strides=(0, 0, 0))
    strides = (tensor := ensure_aligned(tensor)).stride()
    return dict(data=tensor, strides=tuple(strides[axis] for axis in axes))


def _get_packed_heads(tensor: Tensor, length: int, heads: int, size: int) -> Fields:
    """Returns the fields of `Heads` for a contiguous `[B, L, heads * size]`."""
    return dict(data=tensor, strides=(length * heads * size, size, heads * size))


def rope(
    launcher: Launcher,
    outputs: list[Tensor],
    x: Tensor,
    offset: Tensor,
    frequencies: Tensor,
    interleaved: bool,
    scale: float,
) -> None:
    batch_size, heads, length, size = x.shape
    transform = kernels.TransformSpec(len(frequencies), interleaved)
    launcher.launch(
        kernels.configure_rope(transform, heads, size, x.dtype, offset.dtype),
        batch_size * length,
        x=_get_heads(x),
        out=_get_heads(outputs[0]),
        offsets=offset.contiguous(),
        frequencies=ensure_contiguous(frequencies),
        length=length,
        scale=scale,
    )


def scaled_dot_product_attention(
    launcher: Launcher,
    outputs: list[Tensor],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool,
    **options: Any,
) -> None:
    spec, problem = _create_problem(q.shape, _get_heads(q), k, v, _get_heads(outputs[0]), **options)
    # A query sees the keys up to its position, which does not advance without `causal`.
    problem["default_position"] = k.shape[2] - (q.shape[2] if causal else 1)
    if q.shape[2] == 1:
        _launch_decode(launcher, spec, kernels.TransformSpec(), problem, _get_new_tokens())
    else:
        _launch_prefill(launcher, spec, problem, causal)


def cached_attention(
    launcher: Launcher,
    outputs: list[Tensor],
    q: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    interleaved: bool,
    **rest: Any,
) -> None:
    [out], (batch_size, length, heads, size) = outputs, q.shape
    options = {name: rest.pop(name) for name in ("scale", "window", "sinks", "gate", "positions")}
    spec, problem = _create_problem(
        (batch_size, heads, length, size),
        _get_heads(q, _TOKENS_FIRST),
        key_cache,
        value_cache,
        _get_packed_heads(out, length, heads, value_cache.shape[3]),
        **options,
    )
    tokens, frequencies = _get_new_tokens(**rest), rest["frequencies"]
    norms = [
        (None, 1) if weight is None else (weight.dtype, len(weight) // size)
        for weight in (rest["q_norm"], rest["k_norm"])
    ]
    pair_count = 0 if frequencies is None else len(frequencies)
    transform = kernels.TransformSpec(pair_count, interleaved, *norms)
    if length == 1:
        _launch_decode(launcher, spec, transform, problem, tokens)
    else:
        # A block reads its queries before it writes the same rows, so they can share the output.
        buffer = out if size == spec.value_size else launcher.allocate(q.numel(), q.dtype)
        queries = _get_packed_heads(buffer, length, heads, size)
        kernel = kernels.configure_append(spec, transform)
        launcher.defer(kernel, batch_size * length, problem=problem, tokens=tokens, queries=queries)
        _launch_prefill(launcher, spec, problem | {"q": queries}, is_causal=True)
    for cache, name in ((key_cache, "keys"), (value_cache, "values")):
        if problem[name]["data"] is not cache:  # Its rows are strided or misaligned.
            cache.copy_(problem[name]["data"])


def _create_problem(
    shape: tuple[int, ...],
    q: Fields,
    keys: Tensor,
    values: Tensor,
    out: Fields,
    scale: float | None,
    window: int | None,
    sinks: Tensor | None,
    mask: Tensor | None = None,
    gate: Tensor | None = None,
    positions: Tensor | None = None,
) -> tuple[kernels.AttentionSpec, Fields]:
    """Returns the spec and the fields of `AttentionProblem`. `shape` is `[B, Hq, L, D]`."""
    (_, heads, length, size), (_, key_heads, capacity, value_size) = shape, values.shape
    mask_strides = (0,) * 4 if mask is None else mask.expand(*shape[:3], capacity).stride()
    sizes, dtypes = (key_heads, heads // key_heads, size, value_size), (mask, sinks, positions)
    spec = kernels.AttentionSpec(keys.dtype, *sizes, gate is not None, *map(get_dtype, dtypes))
    return spec, dict(
        q=q,
        keys=_get_heads(keys),
        values=_get_heads(values),
        gate=_get_heads(gate, _TOKENS_FIRST),
        out=out,
        mask=dict(data=mask, strides=mask_strides),
        sinks=sinks if sinks is None else sinks.contiguous(),
        positions=positions if positions is None else positions.contiguous(),
        default_position=0,
        length=length,
        capacity=capacity,
        window=window or MAX_LENGTH,
        scale=size**-0.5 if scale is None else scale,
    )


def _get_new_tokens(rope_scale: float = 1.0, eps: float = 0.0, **tensors: Tensor | None) -> Fields:
    """Returns the fields of `NewTokens`."""
    heads = {name: _get_heads(tensors.get(name), _TOKENS_FIRST) for name in ("k", "v")}
    names = "frequencies", "q_norm", "k_norm"
    vectors = {name: ensure_contiguous(tensors.get(name)) for name in names}
    return heads | vectors | dict(rope_scale=rope_scale, eps=eps)


def _launch_decode(
    launcher: Launcher,
    spec: kernels.AttentionSpec,
    transform: kernels.TransformSpec,
    problem: Fields,
    tokens: Fields,
) -> None:
    device, is_constant = launcher.device, heuristics.has_constant_weights.get()
    kernel, rows, min_keys = kernels.configure_decode(
        spec, transform, is_constant, device.shared_bytes
    )
    head_count = len(problem["keys"]["data"]) * spec.key_heads * spec.group_size
    group_count = head_count // rows
    unit_count = head_count * ceil_div(spec.value_size, _PARTIAL_COLUMNS)
    # Five eighths of the SMs saturate DRAM, and a quarter merge. More blocks would start late.
    sm_count = heuristics.overrides.sm_count or device.sm_count
    max_workers, max_mergers = sm_count * 5 // 8, ceil_div(sm_count, 4)
    max_splits = ceil_div(min(problem["capacity"], problem["window"]), min_keys)
    split_count = min(max_workers // group_count, max_splits, _SPLITS_PER_LANE * _MAX_MERGE_LANES)
    split_count = split_count if split_count and max_splits > 2 else 1
    log2_lanes = (ceil_div(split_count, _SPLITS_PER_LANE) - 1).bit_length()
    merger_count, results = 0, None
    if split_count > 1:
        thread_count = unit_count * _PARTIAL_COLUMNS // 2 << log2_lanes
        merger_count = balance_workers(ceil_div(thread_count, kernel.threads), max_mergers)
        results = launcher.allocate(unit_count * split_count * _PARTIAL_BYTES, torch.uint8)
    merger = dict(results=results, unit_count=unit_count, split_count=split_count)
    launcher.launch(
        kernel,
        group_count * split_count + merger_count,
        problem=problem,
        tokens=tokens,
        merger=merger | {"log2_lanes": log2_lanes},
        group_count=group_count,
    )


def _launch_prefill(
    launcher: Launcher, spec: kernels.AttentionSpec, problem: Fields, is_causal: bool
) -> None:
    device, overrides = launcher.device, heuristics.overrides
    # The scale can move into the exponent only if it keeps the order of the scores.
    folds_scale = spec.mask is None and problem["scale"] > 1e-30
    has_wgmma = device.architecture == 90 and overrides.use_wgmma
    kernel, rows = kernels.configure_prefill(
        spec, is_causal, folds_scale, has_wgmma, device.shared_bytes
    )
    group_count = len(problem["keys"]["data"]) * spec.key_heads
    tile_count = ceil_div(problem["length"] * spec.group_size, rows)
    block_count = min(group_count * tile_count, overrides.sm_count or device.sm_count)
    launcher.launch(
        kernel, block_count, problem=problem, group_count=group_count, tiles_per_group=tile_count
    )
