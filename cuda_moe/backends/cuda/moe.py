"""The expert ops: splits long inputs into chunks, and launches the GEMV or GEMM kernels."""

from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from cuda_moe.backends.cuda import common, gemv
from cuda_moe.backends.cuda.codegen import (
    WARP_SIZE,
    Config,
    Dtype,
    Kernel,
    balance_workers,
    ceil_div,
    create_kernel,
    name_members,
)
from cuda_moe.backends.cuda.common import Routing, create_routing, get_dtype, split_tokens
from cuda_moe.backends.cuda.gemm import launch_gemms
from cuda_moe.backends.cuda.gemv import SharedExpert
from cuda_moe.backends.cuda.heuristics import should_use_gemm
from cuda_moe.backends.cuda.runtime import Launcher
from cuda_moe.descriptors import ExpertFetch, ExpertsDescriptor, WeightDescriptor, WeightLayout
from moe_core import Activation

MAX_SCRATCH_BYTES = 512 << 20


def fused_moe(
    launcher: Launcher,
    outputs: list[Tensor],
    x: Tensor,
    experts: ExpertsDescriptor,
    ids: Tensor | None = None,
    scores: Tensor | None = None,
    slot_map: Tensor | None = None,
    shared: ExpertsDescriptor | None = None,
    shared_gate: Tensor | None = None,
    fetch: ExpertFetch | None = None,
    residual: Tensor | None = None,
) -> None:
    """Without `ids`, pair p uses expert p. Without `scores`, the output has a row per pair."""
    [out], token_shape = outputs, x.shape[:-1]
    top_k, token_count = out.shape[-2] if scores is None else scores.shape[-1], token_shape.numel()
    slot_count = fetch.expert_count if fetch else experts.up.expert_count
    pair_count, id_count = token_count * top_k, slot_count if slot_map is None else len(slot_map)
    uses_gemm = top_k and should_use_gemm(token_count, pair_count, id_count, experts.mlp)
    row_bytes = get_row_bytes(x)
    token_bytes = row_bytes + top_k * (get_row_bytes(x, experts.up.layout.rows) + row_bytes)
    token_bytes += get_row_bytes(x, shared.up.layout.rows) + row_bytes if shared else 0
    max_tokens = MAX_SCRATCH_BYTES // token_bytes
    if fetch and not uses_gemm and min(pair_count, id_count) > fetch.capacity:
        max_tokens = min(max_tokens, fetch.capacity // top_k)  # The GEMVs allow only one pass.
    shared_expert = SharedExpert(shared, shared_gate) if shared else None
    chunks = split_tokens((x, ids, scores, residual, out), token_shape, max_tokens)
    for first_token, (x, ids, scores, residual, out) in chunks:
        routing = create_routing(ids, slot_map, slot_count, first_token * top_k, 1)
        passes: Iterable[Routing] = [routing]
        if fetch and ids is not None:
            passes = (
                create_routing(ids, pass_map, fetch.slot_count, follows_fetch=fetch.uses_kernel)
                for pass_map in fetch.run_passes(launcher, ids)
            )
        layer = scores, top_k, experts, shared_expert, residual
        if uses_gemm:
            _run_gemms(launcher, out, x, routing, passes, *layer)
        else:
            [routing] = passes
            run_gemvs(launcher, out, x, routing, *layer, token_count, scores is not None)


expert_outputs = fused_moe_staged = fused_moe


def fused_moe_slots(launcher: Launcher, outputs: Any, pool: ExpertsDescriptor, **rest: Any) -> None:
    fused_moe(launcher, outputs, experts=pool, **rest)


def run_gemvs(
    launcher: Launcher,
    out: Tensor,
    x: Tensor,
    routing: Routing,
    scores: Tensor | None,
    top_k: int,
    experts: ExpertsDescriptor,
    shared: SharedExpert | None,
    residual: Tensor | None,
    total_tokens: int,
    sums_pairs: bool = True,
) -> None:
    token_count = x.numel() // x.shape[-1]
    layers = (experts, shared.weights) if shared else (experts,)
    dtype = gemv.get_hidden_dtype(x.dtype, (layer.down.layout for layer in layers))
    hidden = launcher.allocate(token_count * top_k * experts.mlp.up.rows, dtype)
    if shared:
        shared_size = token_count * shared.weights.mlp.up.rows
        shared = shared._replace(hidden=launcher.allocate(shared_size, dtype))
    gemv.launch_gate_up(launcher, hidden, x, routing, top_k, total_tokens, experts, shared)
    rows = (top_k, total_tokens) if sums_pairs else (1, total_tokens * top_k)
    gemv.launch_down(
        launcher, out, x, hidden, routing, scores, *rows, experts.down, shared, residual
    )


def _run_gemms(
    launcher: Launcher,
    out: Tensor,
    x: Tensor,
    routing: Routing,
    passes: Iterable[Routing],
    scores: Tensor | None,
    top_k: int,
    experts: ExpertsDescriptor,
    shared: SharedExpert | None,
    residual: Tensor | None,
) -> None:
    """Each pair that is valid in `routing` has a slot in exactly one of the `passes`."""
    token_count, width = x.numel() // x.shape[-1], x.shape[-1]
    if scores is None:
        pair_outputs = launcher.zero_output(out)  # No kernel writes the rows of invalid pairs.
    else:
        pair_outputs = allocate_pair_outputs(launcher, x.dtype, token_count * top_k, width)
    for current in passes:
        launch_gemms(launcher, pair_outputs, x, [experts, experts.down], x.dtype, current, top_k)
    if scores is None:
        return
    shared_out = None
    if shared:
        shared_out = allocate_pair_outputs(launcher, x.dtype, token_count, width)
        launch_gemms(launcher, shared_out, x, [shared.weights, shared.weights.down], x.dtype)
    addend = shared_out, x, shared and shared.gate, residual
    launch_combine(
        launcher, out, pair_outputs, top_k, routing, scores, None, *addend, follows_gemm=True
    )


def down_accumulate(
    launcher: Launcher,
    outputs: list[Tensor],
    gate_out: Tensor | None,
    up_out: Tensor,
    ids: Tensor,
    scores: Tensor,
    down: WeightDescriptor,
    activation: Activation,
) -> None:
    [out], token_shape, top_k, dtype = outputs, ids.shape[:-1], ids.shape[-1], up_out.dtype
    token_count, hidden_dtype = token_shape.numel(), common.get_intermediate_dtype(dtype)
    kernel = _configure_activate(activation, get_dtype(gate_out), dtype, hidden_dtype)
    uses_gemm = top_k and should_use_gemm(token_count, ids.numel(), down.expert_count, down.mlp)
    token_bytes = max(1, top_k * (2 * get_row_bytes(up_out) + get_row_bytes(out)))
    tensors = gate_out, up_out, ids, scores, out
    for _, chunk in split_tokens(tensors, token_shape, MAX_SCRATCH_BYTES // token_bytes):
        gate, up, ids, scores, out = chunk
        routing, size = create_routing(ids, None, down.expert_count), up.numel()
        hidden = launcher.allocate(size, hidden_dtype)
        block_count = ceil_div(size, kernel.threads)
        launcher.launch(kernel, block_count, gate=gate, up=up, count=size, out=hidden)
        if uses_gemm:
            pair_outputs = allocate_pair_outputs(launcher, dtype, ids.numel(), out.shape[-1])
            launch_gemms(launcher, pair_outputs, hidden, [down], dtype, routing)
            launch_combine(launcher, out, pair_outputs, top_k, routing, scores, follows_gemm=True)
        else:
            gemv.launch_down(launcher, out, up, hidden, routing, scores, top_k, token_count, down)


def reduce_pairs(
    launcher: Launcher, outputs: Any, pairs: Tensor, scores: Tensor, bias: Any, ids: Any
) -> None:
    routing = create_routing(ids, None, torch.iinfo(torch.int64).max if bias is None else len(bias))
    launch_combine(launcher, outputs[0], pairs, scores.shape[-1], routing, scores, bias)


def add_shared(
    launcher: Launcher, outputs: Any, routed: Tensor, shared_out: Tensor, x: Any, gate_weight: Any
) -> None:
    launch_combine(
        launcher, outputs[0], routed, 1, create_routing(), None, None, shared_out, x, gate_weight
    )


def dequantize(launcher: Launcher, outputs: Any, projection: WeightDescriptor) -> None:
    layout, matrix = projection.layout, common.get_weight_arguments(projection)
    kernel = _configure_dequantize(layout, outputs[0].dtype)
    count = projection.expert_count * layout.rows * ceil_div(layout.columns, common.CHUNK_SIZE)
    block_count = ceil_div(count, kernel.threads)
    launcher.launch(kernel, block_count, matrix=matrix, chunk_count=count, out=outputs[0])


def get_row_bytes(x: Tensor, width: int = 0) -> int:
    """Returns an upper bound for a scratch row of `width` elements, by default as many as `x`."""
    padded_width = ceil_div(width or x.shape[-1], common.BLOCK_K) * common.BLOCK_K
    return 2 * common.SPLIT_TERMS[x.dtype] * padded_width


def allocate_pair_outputs(launcher: Launcher, dtype: torch.dtype, rows: int, width: int) -> Tensor:
    """To the kernels, four int16 are one block-scaled quad."""
    is_block_scaled = dtype is torch.float16 and width % 4 == 0
    dtype = torch.int16 if is_block_scaled else common.get_intermediate_dtype(dtype)
    return launcher.allocate(rows * width, dtype)


def launch_combine(
    launcher: Launcher,
    out: Tensor,
    pair_outputs: Tensor,
    top_k: int,
    routing: Routing,
    scores: Tensor | None,
    bias: Tensor | None = None,
    shared_output: Tensor | None = None,
    x: Tensor | None = None,
    shared_gate: Tensor | None = None,
    residual: Tensor | None = None,
    scale: float = 1.0,
    follows_gemm: bool = False,
) -> None:
    tensors = dict(pair_outputs=pair_outputs, scores=scores, bias=bias, shared_output=shared_output)
    tensors |= dict(x=x, shared_gate=shared_gate, residual=residual, out=out)
    width, dtypes = out.shape[-1], map(get_dtype, tensors.values())
    kernel = _configure_combine(width, top_k, routing.type, follows_gemm, *dtypes)
    blocks_per_row = ceil_div(width, kernel.threads * common.ELEMENTS_PER_THREAD)
    block_count = out.numel() // width * blocks_per_row
    launcher.launch(kernel, block_count, routing=routing.arguments, **tensors, scale=scale)


@cache
def _configure_combine(
    width: int, top_k: int, routing: Config | str, follows_gemm: bool, *dtypes: Dtype
) -> Kernel:
    warps = balance_workers(ceil_div(width, WARP_SIZE * common.ELEMENTS_PER_THREAD), 8)
    config = name_members("kWidth kFollowsGemm kTopK Routing", width, follows_gemm, top_k, routing)
    config |= name_members("PairOutput Score Bias SharedOutput X SharedGate Residual Out", *dtypes)
    return create_kernel("combine", "moe/combine", WARP_SIZE * warps, **config)


@cache
def _configure_activate(activation: Activation, *dtypes: Dtype) -> Kernel:
    function = common.create_activation_config(activation)
    config = name_members("Activation Gate Up Out", function, *dtypes)
    return create_kernel("activate", "moe/activate", 256, enable_pdl=False, **config)


@cache
def _configure_dequantize(layout: WeightLayout, out: torch.dtype) -> Kernel:
    config = common.create_weight_config(layout)
    return create_kernel("dequantize", "moe/dequantize", 128, Layout=config, Out=out)
