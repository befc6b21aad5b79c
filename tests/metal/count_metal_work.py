"""Prints the dispatches and bytes read of one sparse block, for moe_block and for mlx-lm."""

import math
from types import SimpleNamespace
from typing import NamedTuple

import mlx.core as mx
import numpy as np
from mlx import nn
from mlx_lm.models.qwen3_next import Qwen3NextSparseMoeBlock
from support import metal_emulator

import mlx_moe
from moe_core.shapes import SHAPES, Shape

# These share their input's buffer on Metal.
VIEWS = {
    "Broadcast",
    "ExpandDims",
    "Flatten",
    "Reshape",
    "Slice",
    "Split",
    "Squeeze",
    "StopGradient",
    "Transpose",
}


class Work(NamedTuple):
    dispatch_count: int
    byte_count: int
    """The sum of the distinct bytes that each dispatch reads, as with a perfect cache."""
    decode_count: float | None = None
    """How many times a routed expert's up projection is loaded and decoded, outside MLX's GEMM."""
    gemm_input_bytes: int = 0


def make_block(shape, dtype):
    """Returns mlx-lm's block with a gated shared expert, at 4 bits."""
    mx.random.seed(0)
    sizes = {
        "hidden_size": shape.hidden,
        "moe_intermediate_size": shape.intermediate,
        "shared_expert_intermediate_size": shape.intermediate,
        "num_experts": shape.num_experts,
        "num_experts_per_tok": shape.top_k,
    }
    block = Qwen3NextSparseMoeBlock(SimpleNamespace(**sizes, norm_topk_prob=True))
    block.set_dtype(dtype)
    nn.quantize(block, class_predicate=lambda path, _: path.endswith("_proj"))
    mx.eval(block.parameters())
    return block


def count_upstream_work(block, x, used_fraction):
    """Counts one dispatch per primitive of MLX's graph that is not a view."""
    nodes = []
    mx.export_function(nodes.append, block, x)
    sizes, producers, dispatch_count, byte_count = {}, {}, 0, 0
    for node in (node for node in nodes if node["type"] == "primitive"):
        inputs = [sizes.get(n, math.prod(shape) * dtype.size) for n, shape, dtype in node["inputs"]]
        if node["name"] == "Broadcast":
            sizes[node["outputs"][0][0]] = inputs[0]
        if node["name"] == "GatherQMM":
            inputs[1:4] = [round(size * used_fraction) for size in inputs[1:4]]
        # mlx-lm compiles its activation into one kernel: count only its final multiply.
        is_fused = "Sigmoid" in (node["name"], *(producers.get(n) for n, _, _ in node["inputs"]))
        producers[node["outputs"][0][0]] = node["name"]
        if node["name"] not in VIEWS and not is_fused:
            dispatch_count, byte_count = dispatch_count + 1, byte_count + sum(inputs)
    return Work(dispatch_count, byte_count)


def convert_mlp(mlp):
    layers = mlp.gate_proj, mlp.up_proj, mlp.down_proj
    return mlx_moe.Experts(
        *(mlx_moe.Projection(m.weight, m.scales, m.biases, group_size=64, bits=4) for m in layers)
    )


def count_work(block, token_count):
    """Returns our work and mlx-lm's. Our kernels are counted in the emulator."""
    router, experts, shared = (
        mlx_moe.Projection(block.gate.weight),
        convert_mlp(block.switch_mlp),
        convert_mlp(block.shared_expert),
    )
    x = mx.random.normal((token_count, experts.hidden)).astype(router.weight.dtype)
    ids, _ = mlx_moe.route(mlx_moe.linear(x, router, out_dtype=mx.float32), block.top_k)
    used_fraction = np.unique(ids).size / experts.num_experts
    options = {"shared": shared, "shared_gate": block.shared_expert_gate.weight[0]}
    gemm_inputs = []

    def record_gemm_input(launch):
        if metal_emulator.get_kernel_name(launch) == "moe_activate":
            gemm_inputs.append(next(b.bytes for b in launch.bindings[:13] if b.is_written))

    with (
        metal_emulator.emulating(verify=False),
        metal_emulator.observing(record_gemm_input, experts.up.weight) as record,
    ):
        mx.eval(mlx_moe.moe_block(x, router, experts, block.top_k, **options))
    dispatch_count, byte_count = len(record.dispatches), record.bytes_read
    if token_count >= 16:  # MLX's ops multiply by the router in float32.
        is_cast = x.dtype != mx.float32
        dispatch_count += 1 + 2 * is_cast
        byte_count += (x.size + router.weight.size) * (4 + 2 * is_cast)
    if gemm_inputs:
        # Six GEMMs, and an arange for each gathered one. Gate and up read the same rows.
        dispatch_count += 6 + 3
        byte_count += round(experts.nbytes * used_fraction) + shared.nbytes + 3 * 8 * ids.size
        byte_count += (
            sum(gemm_inputs)
            + ids.size * x[0].nbytes
            + x.nbytes * (1 if x.dtype == mx.float16 else 2)
        )
    decode_count = record.watched_bytes / experts.up.weight[0].nbytes or None
    work = Work(dispatch_count, byte_count, decode_count, sum(gemm_inputs))
    return work, count_upstream_work(block, x, used_fraction)


def main():
    hidden, intermediate, *routing = SHAPES["qwen3-30b"]
    block = make_block(Shape(hidden // 4, intermediate // 4, *routing), mx.bfloat16)
    print("| Tokens | Dispatches | mlx-lm | MB read | mlx-lm | Experts decoded | mlx-lm |")
    for token_count in (1, 2, 4, 8, 16, 32, 63, 64, 128, 256):
        actual, upstream = count_work(block, token_count)
        decodes = (
            (f"{actual.decode_count:.0f}", token_count * block.top_k)
            if actual.decode_count
            else ("GEMM",) * 2
        )
        megabytes = (f"{work.byte_count / 1e6:.2f}" for work in (actual, upstream))
        cells = token_count, actual.dispatch_count, upstream.dispatch_count, *megabytes, *decodes
        print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
