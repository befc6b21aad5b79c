"""Compares whole models on the CPU with llama.cpp, with the same threads, in one run.

A real model needs its GGUF files, from llama.cpp's converter and `llama-quantize`. `--shape`
generates a few layers of random weights for both engines instead.
"""

import argparse
import json
import math
import re
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import mlx_lm
import numpy as np
import synthetic_models
from mlx.utils import tree_flatten
from mlx_lm.generate import generate_step

import mlx_moe
from mlx_moe.bench.timing import measure_read_bandwidth
from moe_core import cpu
from moe_core.commands import add_threads_flag
from moe_core.integration.verify import SAMPLE_PATH

PERPLEXITY_WINDOW = 512


def load_model(name: str, bits: int | None) -> Any:
    """`load(bits=...)` keeps some layers at 8 bits, and would exceed the size of the GGUF files."""
    if bits is None:
        return mlx_moe.load(name)
    model, tokenizer = mlx_lm.load(name, lazy=True)
    nn.quantize(
        model,
        bits=bits,
        class_predicate=lambda path, layer: (
            hasattr(layer, "to_quantized") and not re.search(r"router|\.gate$", path)
        ),
    )
    mx.eval(model.parameters())
    mlx_moe.patch(model)
    return model, tokenizer


def run_llama_tool(tool: Path, gguf: Path, *options: object) -> subprocess.CompletedProcess[str]:
    command = [tool, "-m", gguf, "-t", cpu.get_thread_count(), *options]
    return subprocess.run([*map(str, command)], capture_output=True, text=True, check=True)


def measure_llama(args: argparse.Namespace, gguf: Path, context: int) -> list[float]:
    """Returns tokens per second for a prompt, and for generation after it."""
    rates = []
    for test in (("-p", context, "-n", 0), ("-p", 0, "-n", args.generate, "-d", context)):
        repetitions = count_repetitions(args, context) if test[1] else args.repetitions
        # The warm-up would repeat the whole prompt.
        options = ["--no-warmup"] if test[1] > 512 else []
        result = run_llama_tool(
            args.llama_bench, gguf, *test, "-r", repetitions, "-o", "json", *options
        )
        rates.append(statistics.median(json.loads(result.stdout)[0]["samples_ts"]))
    return rates


def count_repetitions(args: argparse.Namespace, context: int) -> int:
    return args.repetitions if context <= 512 else 1


def measure_ours(args: argparse.Namespace, model: Any, context: int) -> list[float]:
    """As in `llama-bench`, the prompt is random. Unlike there, generation includes sampling."""
    prompt_rates, generation_rates = [], []
    for seed in range(count_repetitions(args, context)):
        prompt = np.random.default_rng(seed).integers(model.args.vocab_size, size=context)
        start = time.perf_counter()
        steps = generate_step(mx.array(prompt), model, max_tokens=args.generate + 1)
        times = [time.perf_counter() for _ in steps]
        prompt_rates.append(context / (times[0] - start))
        generation_rates.append(args.generate / (times[-1] - times[0]))
    return [statistics.median(rates) for rates in (prompt_rates, generation_rates)]


def compare_speed(args: argparse.Namespace, model: Any, files: list[Path]) -> None:
    arrays: Any = tree_flatten(model.parameters())
    size = sum(array.nbytes for _, array in arrays)
    columns = [f"mlx_moe, {size / 1e6:.0f} MB"]
    columns += [f"{file.stem}, {file.stat().st_size / 1e6:.0f} MB" for file in files]
    bandwidth = measure_read_bandwidth() / 1e9
    print(f"{mlx_moe.devices.describe_backend()}; memory reads at {bandwidth:.1f} GB/s\n")
    print(f"| Tokens/s | {' | '.join(columns)} | Speedup |\n|---|--:|{'--:|' * len(columns)}")
    measure_ours(args, model, 16)
    for context in args.contexts:
        results = [measure_ours(args, model, context)]
        results += [measure_llama(args, file, context) for file in files]
        for name, *rates in zip(("Prompt of", "Generation after"), *results, strict=True):
            cells = " | ".join(f"{rate:.1f}" for rate in rates)
            ratio = f"{rates[0] / max(rates[1:]):.2f}x" if files else ""
            print(f"| {name} {context:,} | {cells} | {ratio} |", flush=True)


def compare_perplexity(args: argparse.Namespace, model: Any, tokenizer: Any) -> None:
    """Scores the second half of each window, as `llama-perplexity` does."""
    tokens, half, losses = tokenizer.encode(args.perplexity.read_text()), PERPLEXITY_WINDOW // 2, []
    for end in range(PERPLEXITY_WINDOW, len(tokens) + 1, PERPLEXITY_WINDOW):
        window = mx.array(tokens[end - PERPLEXITY_WINDOW : end])
        logits = model(window[None])[0, half:-1].astype(mx.float32)
        targets = mx.take_along_axis(logits, window[half + 1 :, None], -1)[:, 0]
        losses += np.array(mx.logsumexp(logits, -1) - targets).tolist()
    print(f"Perplexity of {len(losses)} tokens\nOurs: {math.exp(statistics.fmean(losses)):.2f}")
    tool = args.llama_bench.with_name("llama-perplexity")
    for file in args.gguf:
        result = run_llama_tool(tool, file, "-f", args.perplexity, "-c", PERPLEXITY_WINDOW)
        [value] = re.findall(r"PPL = ([\d.]+)", result.stdout + result.stderr)
        print(f"{file.stem}: {float(value):.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("llama_bench", type=Path, help="the path of llama-bench, built for this processor")
    add("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    add("--bits", type=int, help="quantize every matrix but the routers, in groups of 64")
    add("--gguf", nargs="*", type=Path, default=[], help="the model's files for llama.cpp")
    add("--shape", choices=synthetic_models.CONFIGS, help="replaces the three options above")
    add("--contexts", nargs="+", type=int, default=[128, 1024, 4096], help="prompt lengths")
    add("--generate", type=int, default=32, help="tokens to generate")
    add("--repetitions", type=int, default=3, help="prompts above 512 tokens run once")
    add("--perplexity", nargs="?", type=Path, const=SAMPLE_PATH, help="score a text instead")
    add_threads_flag(parser)
    args = parser.parse_args()
    if args.shape and (args.bits or args.gguf or args.perplexity):
        parser.error("--shape takes none of --bits, --gguf and --perplexity")

    mx.set_default_device(mx.cpu)
    if args.shape:
        with tempfile.TemporaryDirectory() as directory:
            files = synthetic_models.write_gguf_files(args.shape, Path(directory))
            compare_speed(args, synthetic_models.create_mlx_model(args.shape), files)
        return
    model, tokenizer = load_model(args.model, args.bits)
    if args.perplexity:
        compare_perplexity(args, model, tokenizer)
    else:
        compare_speed(args, model, args.gguf)


if __name__ == "__main__":
    main()
