"""Launches the hyper-connection kernels."""

from typing import Any

import torch
from torch import Tensor

from cuda_moe.backends.cuda import common, heuristics, layers, moe
from cuda_moe.backends.cuda import hyper_kernels as kernels
from cuda_moe.backends.cuda.codegen import ceil_div
from cuda_moe.backends.cuda.common import MMA_ROWS, get_dtype
from cuda_moe.backends.cuda.runtime import Launcher
from cuda_moe.descriptors import WeightDescriptor

Outputs = list[Any]

_MAX_PREFETCH_BYTES = 4 << 20
"""Streams up to this size are prefetched into L2 while the preceding kernel finishes."""


def _count_tokens(streams: Tensor) -> int:
    return streams.shape[:-2].numel()


def _get_spec(streams: Tensor, *inputs: Tensor | None) -> kernels.StreamSpec:
    n, width = streams.shape[-2:]
    return kernels.StreamSpec(n, width, streams.dtype, *map(get_dtype, inputs))


def _get_expansion(expanded: Any, streams: Tensor, *inputs: Any) -> tuple[Any, dict[str, Any]]:
    """Returns the spec and the fields of `Expansion`. `inputs` are out, add, post and comb."""
    out, add, post, comb = inputs
    fields = dict(out=out, add=add, streams=streams, post=post, comb=comb, expanded=expanded)
    return _get_spec(streams, *inputs), fields


def _get_splitter(
    outputs: Outputs, scale: Any, base: Any, iters: int, eps: float
) -> dict[str, Any]:
    pre, post, comb = outputs
    return dict(scale=scale, base=base, iterations=iters, eps=eps, pre=pre, post=post, comb=comb)


def split(launcher: Launcher, outputs: Outputs, mix: Tensor, **rest: Any) -> None:
    _launch_split(launcher, "hyper_split", mix.shape[:-1].numel(), outputs, mix, **rest)


def head_weights(launcher: Launcher, outputs: Outputs, mix: Tensor, **rest: Any) -> None:
    outputs = [*outputs, None, None]
    _launch_split(launcher, "hyper_head_weights", mix.numel(), outputs, mix, iters=1, **rest)


def _launch_split(
    launcher: Launcher, name: str, count: int, outputs: Outputs, mix: Tensor, **rest: Any
) -> None:
    scale, base = rest.pop("scale").contiguous(), rest.pop("base").contiguous()
    kernel = kernels.configure_split(name, outputs[0].shape[-1], mix.dtype, scale.dtype, base.dtype)
    splitter = _get_splitter(outputs, scale, base, **rest)
    block_count = ceil_div(count, kernel.threads)
    launcher.launch(kernel, block_count, mix=mix.contiguous(), count=count, splitter=splitter)


def collapse(launcher: Launcher, outputs: Outputs, norm_weight: Tensor | None, **rest: Any) -> None:
    sums = [*outputs, None] if norm_weight is None else [None, *outputs]
    split_collapse(launcher, [*sums, None, None, None], None, norm_weight=norm_weight, **rest)


def split_collapse(
    launcher: Launcher,
    outputs: Outputs,
    mix: Tensor | None,
    streams: Tensor,
    weights: Tensor | None,
    norm_weight: Tensor | None,
    norm_eps: float,
    scale: Tensor | None = None,
    base: Tensor | None = None,
    iters: int = 1,
    eps: float = 0.0,
    slice_count: int = 0,
) -> None:
    """With `slice_count`, `mix` holds that many partial sums, and is not yet normalized."""
    dtypes = map(get_dtype, (mix, scale, base, weights, norm_weight))
    launcher.launch(
        kernels.configure_enter(_get_spec(streams), slice_count, *dtypes),
        _count_tokens(streams),
        **dict(streams=streams, mix=mix, weights=weights, norm_weight=norm_weight),
        norm_eps=norm_eps,
        y=outputs[0],
        normed=outputs[1],
        splitter=_get_splitter(outputs[2:], scale, base, iters, eps),
    )


def enter(launcher: Launcher, outputs: Outputs, **rest: Any) -> None:
    expand_enter(launcher, [None, *outputs], out=None, add=None, post=None, comb=None, **rest)


def expand_enter(
    launcher: Launcher,
    outputs: Outputs,
    out: Tensor | None,
    streams: Tensor,
    post: Tensor | None,
    comb: Tensor | None,
    projection: WeightDescriptor,
    add: Tensor | None,
    weights: Tensor | None,
    **rest: Any,
) -> None:
    matrix, mix_size = projection.tensors[0], _get_spec(streams).padded_mix_size
    row_stride = matrix.stride(-2)
    if projection.layout.format.is_quantized:  # Rare: models keep these few rows in floats.
        row_stride = projection.layout.columns
        matrix = launcher.allocate(projection.layout.rows * row_stride, torch.float32)
        moe.dequantize(launcher, [matrix], projection)
    limits = launcher.device.sm_count, launcher.device.shared_bytes
    token_bytes = 4 * mix_size * ceil_div(streams.shape[-1], 16)  # A K slice is at least 16 wide.
    for _, chunk in _split_tokens(token_bytes, streams, out, add, post, comb, weights, *outputs):
        streams, *inputs, weights, expanded = chunk[:7]
        token_count = _count_tokens(streams)
        spec, expansion = _get_expansion(expanded, streams, *inputs)
        tile_count = ceil_div(token_count, MMA_ROWS)
        kernel, block_count, slices = kernels.select_mix(spec, matrix.dtype, tile_count, *limits)
        partials = launcher.allocate(token_count * slices * mix_size, torch.float32)
        mixer = dict(expansion=expansion, weights=matrix, weight_stride=row_stride)
        mixer |= dict(token_count=token_count, partials=partials)
        launcher.launch(kernel, block_count, mixer=mixer)
        streams = streams if expanded is None else expanded
        split_collapse(launcher, chunk[7:], partials, streams, weights, slice_count=slices, **rest)


def expand(
    launcher: Launcher, outputs: Outputs, out: Any, streams: Any, post: Any, comb: Any, add: Any
) -> None:
    """An optional second output receives `out`, rounded to its dtype."""
    expanded, gemm_output = outputs[0], outputs[1] if len(outputs) > 1 else None
    spec, expansion = _get_expansion(expanded, streams, out, add, post, comb)
    prefetches_inputs = expanded.nbytes <= _MAX_PREFETCH_BYTES
    kernel = kernels.configure_expand(spec, get_dtype(gemm_output), prefetches_inputs)
    blocks_per_token = ceil_div(spec.width, kernel.threads * common.ELEMENTS_PER_THREAD)
    block_count = _count_tokens(streams) * blocks_per_token
    launcher.launch(kernel, block_count, expansion=expansion, gemm_output=gemm_output)


def matmul_expand(
    launcher: Launcher,
    outputs: Outputs,
    x: Tensor,
    projection: WeightDescriptor,
    streams: Tensor,
    post: Tensor,
    comb: Tensor,
    add: Tensor | None,
) -> None:
    """The fused kernel reads the weights once per token, so `linear` is faster for several."""
    (expanded, gemm_output), width = outputs, streams.shape[-1]
    if _count_tokens(streams) == 1:
        spec, expansion = _get_expansion(expanded, streams, None, add, post, comb)
        return launcher.launch(
            kernels.configure_gemv_expand(spec, projection.layout, x.dtype),
            ceil_div(width, MMA_ROWS),
            expansion=expansion,
            x=x,
            matrix=common.get_weight_arguments(projection),
            gemm_output=gemm_output,
        )
    for _, chunk in _split_tokens(4 * width, streams, post, comb, add, x, expanded, gemm_output):
        *inputs, x, expanded, gemm_output = chunk
        out = launcher.allocate(gemm_output.shape, torch.float32)
        layers.linear(launcher, [out], x, projection)
        expand(launcher, [expanded, gemm_output], out, *inputs)


def _split_tokens(token_bytes: int, streams: Tensor, *tensors: Any) -> list[tuple[int, Any]]:
    """Chunks hold whole M tiles, which keeps their slices aligned."""
    max_tokens = heuristics.overrides.hyper_scratch_bytes // token_bytes
    return common.split_tokens((streams, *tensors), streams.shape[:-2], max_tokens, MMA_ROWS)
