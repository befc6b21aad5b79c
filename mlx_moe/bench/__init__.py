"""Times each op and a whole model beside mlx-lm, checks the results, and prints a report."""

import argparse
import platform
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from importlib.metadata import version

import mlx.core as mx
import numpy as np

from mlx_moe import devices
from mlx_moe.bench import model, small_ops
from mlx_moe.bench.cases import (
    OPS,
    Batch,
    BenchmarkCase,
    ExpertCases,
    create_cold_batches,
    get_baseline_format,
)
from mlx_moe.bench.timing import list_outputs, measure_read_bandwidth, time_functions
from mlx_moe.ops import self_check
from mlx_moe.weights import to_numpy
from moe_core.accuracy import TOLERANCES, compute_row_error
from moe_core.byte_sizes import format_bytes
from moe_core.commands import add_threads_flag
from moe_core.formats import FORMATS_BY_NAME
from moe_core.resources import get_total_memory
from moe_core.shapes import SHAPES, Shape
from moe_core.version import __version__

_OPS = (*OPS, *small_ops.OPS, "model")
GPU_TOKENS, CPU_TOKENS = (1, 4, 16, 32, 64, 512), (1, 4, 16)
"""mlx-lm's quantized matmuls would take hours on a CPU at the larger token counts."""


def _parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="mlx-moe bench", description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="qwen3-30b", help="the layer's sizes")
    parser.add_argument(
        "--ops", nargs="+", choices=_OPS, default=_OPS, metavar="OP", help=" ".join(_OPS)
    )
    parser.add_argument(
        "--formats",
        nargs="+",
        choices=FORMATS_BY_NAME,
        default=["affine4-g64"],
        metavar="FORMAT",
        help=" ".join(FORMATS_BY_NAME),
    )
    defaults = f"default: {GPU_TOKENS}, or on a CPU {CPU_TOKENS}"
    parser.add_argument("--tokens", nargs="+", type=int, help=f"token counts ({defaults})")
    parser.add_argument("--model", help=f"for the op 'model' (default: {model.DEFAULT_MODEL})")
    parser.add_argument("--cpu", action="store_true", help="use the CPU even if there is a GPU")
    add_threads_flag(parser)
    args = parser.parse_args(argv)
    if args.threads and not args.cpu and mx.default_device() != mx.cpu:
        parser.error("--threads needs --cpu")
    if args.tokens and min(args.tokens) < 1:
        parser.error("--tokens must be positive")
    if args.model and "model" not in args.ops:
        parser.error("--model needs 'model' among --ops")
    return args


def _compute_error(actual: mx.array, expected: mx.array) -> float:
    return compute_row_error(to_numpy(actual), to_numpy(expected).astype(np.float64))


def _format_cells(seconds: list[float], error: float, bandwidth_cell: str = "") -> str:
    cells = [*(f"{value * 1e3:.3f}" for value in seconds), ""][:3]
    cells += [f"{min(seconds[1:]) / seconds[0]:.1f}x", bandwidth_cell, f"{error:.0e}"]
    return " | ".join(cells) + " WRONG" * (error > TOLERANCES["bfloat16"])


def _benchmark_expert_op(case: BenchmarkCase, batches: list[Batch], bandwidth: float) -> str:
    """The error is that of the last two tokens, against the fallback in float32."""
    tail = {n: a[-2:] if n == "ids" else a[-2:].astype(mx.float32) for n, a in batches[0].items()}
    with devices.composition():
        expected = case.function(batches[0] if case.is_positional else tail)[-2:]
    error = _compute_error(case.function(batches[0])[-2:], expected)
    seconds = time_functions([case.function, *case.baselines], batches)
    expert_count = statistics.mean(len(np.unique(to_numpy(batch["ids"]))) for batch in batches)
    fraction = expert_count * case.expert_bytes / seconds[0] / bandwidth
    return _format_cells(seconds, error, f"{fraction:.0%}" if fraction else "")


def _benchmark_small_op(op: str, shape: Shape, token_count: int) -> str:
    x, function, baseline = small_ops.create_case(op, shape, token_count)
    with devices.composition():
        expected = list_outputs(function(x))
    error = max(map(_compute_error, list_outputs(function(x)), expected))
    functions = [lambda batch: function(batch["x"]), lambda batch: baseline(batch["x"])]
    return _format_cells(time_functions(functions, [{"x": x}] * max(2, 64 // token_count)), error)


def _generate_op_rows(args: argparse.Namespace) -> Iterator[str]:
    shape, bandwidth = SHAPES[args.shape], measure_read_bandwidth()
    yield f"\n{args.shape}: {shape}, bfloat16. Memory reads at {bandwidth / 1e9:.0f} GB/s.\n"
    yield (
        "| Op | Format | Tokens | mlx_moe, ms | mlx-lm, ms | mlx-lm, fused gate_up, ms "
        "| Speed-up | Of read bandwidth | Error |\n|---|---|" + "--:|" * 7
    )
    expert_ops = [op for op in args.ops if op in OPS]
    for format in args.formats if expert_ops else ():
        layer = ExpertCases(shape, FORMATS_BY_NAME[format])
        if (baseline := str(get_baseline_format(FORMATS_BY_NAME[format]))) != format:
            format += f" (mlx-lm: {baseline})"
        for token_count in args.tokens:
            batches = create_cold_batches(shape, token_count)
            for op in expert_ops:
                if op != "fused_moe_staged" or token_count * shape.top_k <= shape.num_experts:
                    cells = _benchmark_expert_op(getattr(layer, op)(), batches, bandwidth)
                    yield f"| {op} | {format} | {token_count} | {cells} |"
    for token_count in args.tokens:
        for op in (op for op in args.ops if op in small_ops.OPS):
            if token_count <= small_ops.MAX_DELTA_TOKENS or "delta" not in op:
                yield f"| {op} | | {token_count} | {_benchmark_small_op(op, shape, token_count)} |"


def _generate_verdict_rows() -> Iterator[str]:
    """There are verdicts only on Metal, for the kernels that this run used."""
    if not (verdicts := self_check.get_verdicts()):
        return
    yield "\n| Op | Path | Passed the self-check | Fell back |\n|---|---|--:|--:|"
    counts = Counter((v.op, v.path, v.error is None) for v in verdicts)
    for op, path in dict.fromkeys(key[:2] for key in counts):
        yield f"| {op} | {path} | {counts[op, path, True]} | {counts[op, path, False]} |"
    for op, path, specialization, error in verdicts:
        if error is not None:
            yield f"\nFELL BACK: {op}, {path} path, {specialization}:\n```\n{error}\n```"


def _generate_report(args: argparse.Namespace) -> Iterator[str]:
    memory = format_bytes(get_total_memory())
    yield f"- {mx.device_info()['device_name']}, {memory}, {platform.platform()}"
    yield f"- mlx_moe {__version__}, MLX {version('mlx')}, mlx-lm {version('mlx-lm')}"
    yield f"- {devices.describe_backend()}"
    if set(args.ops) != {"model"}:
        yield from _generate_op_rows(args)
    if "model" in args.ops:
        format = get_baseline_format(FORMATS_BY_NAME[args.formats[0]])
        yield from model.generate_model_rows(
            args.model or model.DEFAULT_MODEL, format, max(args.tokens)
        )
    yield from _generate_verdict_rows()


def main(argv: Sequence[str]) -> None:
    args = _parse_arguments(argv)
    if args.cpu:
        mx.set_default_device(mx.cpu)
    args.tokens = args.tokens or (CPU_TOKENS if mx.default_device() == mx.cpu else GPU_TOKENS)
    report = ""
    for line in _generate_report(args):
        print(line, flush=True)
        report += line
    if "WRONG" in report:
        raise ValueError("[bench] A result is outside the accuracy contract: see WRONG above.")
    if "FELL BACK" in report:
        raise ValueError("[bench] A Metal kernel failed its self-check: see FELL BACK above.")
