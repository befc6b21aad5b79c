"""The `cuda-moe` command."""

import argparse
import importlib.util
import math
import pkgutil
import sys
from collections.abc import Sequence

import torch

import cuda_moe
from cuda_moe import bench
from moe_core import commands
from moe_core.accuracy import TOLERANCES
from moe_core.commands import COMMAND_SUMMARIES
from moe_core.formats import AFFINE_BITS, FORMATS_BY_NAME
from moe_core.integration import verify
from moe_core.shapes import SHAPES, Shape


def _parse_positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _parse_shape(text: str) -> tuple[str, Shape]:
    if text in SHAPES:
        return text, SHAPES[text]
    if text.count(",") != 3:
        raise argparse.ArgumentTypeError(f"{text!r} is neither H,I,E,k nor in {', '.join(SHAPES)}")
    shape = Shape(*map(_parse_positive, text.split(",")))
    if shape.top_k > shape.num_experts:
        raise argparse.ArgumentTypeError(f"{text!r} selects more experts than it has")
    return text, shape


def _parse_temperature(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not zero or a positive number")
    return float(text)


def _add_model_flags(parser: argparse.ArgumentParser) -> None:
    add = (group := parser.add_argument_group("loading")).add_argument
    add("--model", required=True, help="A directory, a Hugging Face repository or a GGUF file.")
    commands.add_gguf_flag(group)
    commands.add_format_flags(group)
    add(
        "--dense-bits",
        type=int,
        choices=AFFINE_BITS,
        help="Quantize attention, shared experts and the head to this many bits per weight.",
    )
    add("--device", help="cuda, cuda:INDEX or cpu (default: the GPU, if there is one).")
    commands.add_threads_flag(group)
    add("--trust-remote-code", action="store_true", help="Run code that comes with the model.")


def _add_decoding_flags(parser: argparse.ArgumentParser, max_tokens: int) -> None:
    add = parser.add_argument
    add("--memory", help="Stream the experts, and keep at most this much on the GPU (such as 8GB).")
    add("--host-memory", help="The maximum host memory to pin for streamed experts.")
    add(
        "--max-tokens",
        type=_parse_positive,
        default=max_tokens,
        help="The output limit (default: %(default)s).",
    )
    add("--temp", type=_parse_temperature, default=0.0, help="The temperature (default: 0).")
    add("--seed", type=int, help="The random seed for sampling.")


def _add_chat_flags(parser: argparse.ArgumentParser) -> None:
    _add_decoding_flags(parser, max_tokens=2048)
    parser.add_argument("--system-prompt", help="A system message to start the conversation with.")


def _add_generate_flags(parser: argparse.ArgumentParser) -> None:
    _add_decoding_flags(parser, max_tokens=100)
    add = parser.add_argument
    add("--prompt", required=True, help="The user's message.")
    add("--ignore-chat-template", action="store_true", help="Use the prompt as raw text.")
    add("--no-compile", action="store_true", help="Use model.generate, with no CUDA graphs.")


def _add_bench_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--shapes",
        nargs="+",
        type=_parse_shape,
        default=[_parse_shape("qwen3-30b")],
        help=f"{', '.join(SHAPES)}, or hidden,intermediate,experts,k (default: qwen3-30b).",
    )
    add(
        "--formats",
        nargs="+",
        choices=FORMATS_BY_NAME,
        default=["affine4-g64"],
        metavar="FORMAT",
        help=f"{', '.join(FORMATS_BY_NAME)} (default: affine4-g64).",
    )
    add(
        "--tokens",
        nargs="+",
        type=_parse_positive,
        default=[1, 4, 16, 64, 512, 4096],
        help="The token counts (default: %(default)s).",
    )
    add("--dtype", choices=TOLERANCES, default="bfloat16", help="The dtype of the activations.")
    add("--no-baseline", action="store_true", help="Do not time transformers' bfloat16 path.")


def _create_parser() -> argparse.ArgumentParser:
    parser = commands.create_parser("cuda-moe", cuda_moe.__doc__)
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, add_flags in (
        ("generate", _add_generate_flags),
        ("convert", commands.add_output_flag),
        ("chat", _add_chat_flags),
        ("verify", verify.add_arguments),
        ("bench", _add_bench_flags),
    ):
        summary = COMMAND_SUMMARIES[name]
        add_flags(command := subparsers.add_parser(name, help=summary, description=summary))
        if name != "bench":
            _add_model_flags(command)
    return parser


def _print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def _run_benchmark(args: argparse.Namespace) -> None:
    if not torch.cuda.is_available():
        raise ValueError("torch finds no NVIDIA GPU.")
    has_baseline = not args.no_baseline and importlib.util.find_spec("transformers") is not None
    if not (has_baseline or args.no_baseline):
        print("Install transformers to compare with its bf16 path.", file=sys.stderr)
    limits = bench.measure_limits()
    rates = f"{limits.bytes / 1e3:.0f} GB/s and {limits.operations / 1e6:.0f} TFLOP/s"
    print(f"{torch.cuda.get_device_name()}, measured at {rates}; {args.dtype} activations\n")
    columns = ["Tokens", "Graph, µs", "Eager, µs", "Floor / graph"]
    columns += ["transformers bf16 / graph"] * has_baseline
    _print_row("Shape", "Format", *columns)
    _print_row("---", "---", *["--:"] * len(columns))
    for name, shape in args.shapes:
        for format in args.formats:
            experts = cuda_moe.Experts.synthetic(*shape[:3], **FORMATS_BY_NAME[format].keywords)
            for tokens in args.tokens:
                calls = bench.create_cold_calls(
                    experts, tokens, shape.top_k, getattr(torch, args.dtype)
                )
                bench.check_output(calls[-1], cuda_moe.fused_moe(*calls[-1]))
                graph, eager = bench.time_graph_calls(calls), bench.time_eager_calls(calls)
                ratios = [f"{limits.estimate_min_time(calls) / graph:.0%}"]
                if has_baseline:
                    ratios.append(f"{bench.time_transformers_calls(calls) / graph:.1f}x")
                _print_row(name, format, tokens, f"{graph:.1f}", f"{eager:.0f}", *ratios)
                del calls  # Frees its copies of the weights before the next are allocated.


def main(argv: Sequence[str] | None = None) -> None:
    args = _create_parser().parse_args(argv)
    if getattr(args, "threads", None):
        torch.set_num_threads(args.threads)
    with commands.report_errors("cuda_moe", torch.OutOfMemoryError):
        if args.command == "bench":
            _run_benchmark(args)
        else:  # Resolved by name, since transformers takes seconds to import.
            pkgutil.resolve_name(f"cuda_moe.hf.commands:{args.command}")(args)
