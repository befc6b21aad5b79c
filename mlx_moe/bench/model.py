"""Times a whole model under upstream mlx-lm, and again after `patch`."""

import contextlib
import itertools
import sys
import time
from collections.abc import Iterator

import mlx.core as mx
import mlx.nn as nn
from mlx_lm import utils
from mlx_lm.generate import generate_step, wired_limit

from mlx_moe.lm import compat
from mlx_moe.lm.patching import patch
from moe_core import Format
from moe_core.checkpoint.download import resolve_checkpoint_directory
from moe_core.integration.verify import read_passages

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
DECODE_TOKENS = 32
_MAX_DIVERGENCE = 0.5
"""In nats. Rounding can change a token's experts, so `mlx-moe verify` is the precise test."""


def _measure_rates(model: nn.Module, prompt: mx.array) -> tuple[float, float, mx.array]:
    """Returns the prefill and decode rates, and the log-probabilities of the first new token."""
    # Kernels are compiled on first use. On a GPU, the prompt's length selects them.
    warm_up_prompt = prompt if mx.default_device() == mx.gpu else prompt[:2]
    with wired_limit(model):
        list(generate_step(warm_up_prompt, model, max_tokens=2))
        start = time.perf_counter()
        steps = generate_step(prompt, model, max_tokens=DECODE_TOKENS + 1)
        (_, log_probabilities), prefill_end = next(steps), time.perf_counter()
        decode_rate = len(list(steps)) / (time.perf_counter() - prefill_end)
    normalized = nn.log_softmax(log_probabilities.astype(mx.float32))  # They are rounded.
    return prompt.size / (prefill_end - start), decode_rate, normalized


def generate_model_rows(name: str, format: Format, prompt_length: int) -> Iterator[str]:
    """Yields a Markdown table. An unquantized checkpoint is quantized to `format`."""
    directory = resolve_checkpoint_directory(name, None, compat.download_checkpoint)
    model, tokenizer, config = utils.load(str(directory), lazy=True, return_config=True)
    description = "as stored" if "quantization" in config else str(format)
    if "quantization" not in config:
        with contextlib.redirect_stdout(sys.stderr):  # mlx-lm prints a line of its own.
            utils.quantize_model(model, config, **format.keywords)
    for module in model.modules()[::-1]:  # Leaves first: one unquantized matrix at a time.
        mx.eval(module.parameters())
    tokens = itertools.cycle(tokenizer.encode(read_passages()[0]))
    prompt = mx.array(list(itertools.islice(tokens, prompt_length)))

    yield f"\n{name}, {description}\n"
    yield "| Phase | mlx_moe, tokens/s | mlx-lm, tokens/s | Speed-up |\n|---|--:|--:|--:|"
    *baselines, expected = _measure_rates(model, prompt)
    patch(model)
    *rates, actual = _measure_rates(model, prompt)
    phases = f"Prefill of {prompt_length} tokens", f"Decoding {DECODE_TOKENS} more"
    for phase, rate, baseline in zip(phases, rates, baselines, strict=True):
        yield f"| {phase} | {rate:.1f} | {baseline:.1f} | {rate / baseline:.2f}x |"
    divergence = float(mx.sum(mx.exp(expected) * (expected - actual)))
    verdict = "" if divergence <= _MAX_DIVERGENCE else " WRONG"
    yield f"\nKL divergence from mlx-lm at the first new token: {divergence:.0e}{verdict}"
