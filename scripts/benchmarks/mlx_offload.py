"""Measures MLX expert offloading. Each subcommand prints one table of docs/benchmarks.md.

`disk` and `memory` need Linux.
"""

import argparse
import itertools
import json
import os
import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any
from unittest import mock

import disk_rates
import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm.generate import generate_step
from mlx_lm.models import qwen3_moe
from mlx_lm.utils import load_tokenizer

import mlx_moe
from mlx_moe.lm.modules import lookahead
from mlx_moe.lm.modules.block import FusedBlock
from mlx_moe.offload.store import ExpertStore
from moe_core.byte_sizes import format_bytes, parse_bytes
from moe_core.offload.layer import LockedLayer, StoreLayer

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
QWEN3_30B = {
    **{"model_type": "qwen3_moe", "vocab_size": 49155},
    **{"hidden_size": 2048, "intermediate_size": 6144, "moe_intermediate_size": 768},
    **{"num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True},
    **{"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128},
    **{"decoder_sparse_step": 1, "mlp_only_layers": [], "tie_word_embeddings": True},
    **{"rms_norm_eps": 1e-6, "rope_theta": 1e6, "max_position_embeddings": 40960},
    "quantization": {"group_size": 64, "bits": 4},
}
_TOKEN_COUNTS = 1, 16, 64


def write_checkpoint(args: argparse.Namespace) -> None:
    """Writes a checkpoint of random weights, of 21 GB by default."""
    directory, rng, layers = Path(args.model), np.random.default_rng(0), args.layers
    config = QWEN3_30B | {"num_hidden_layers": layers}
    model = qwen3_moe.Model(qwen3_moe.ModelArgs.from_dict(config))
    model.set_dtype(mx.bfloat16)
    nn.quantize(model)
    load_tokenizer(GRANITE).save_pretrained(directory)
    (directory / "config.json").write_text(json.dumps(config))

    def create_values(name: str, like: mx.array) -> mx.array:
        if like.dtype == mx.uint32:
            return mx.array(rng.integers(2**32, size=like.shape, dtype=np.uint32))
        fill = {"scales": 0.004, "biases": -0.03, "weight": 1.0}[name.rpartition(".")[2]]
        return mx.full(like.shape, fill, like.dtype)

    parameters, shards = list(dict(tree_flatten(model.parameters())).items()), layers
    for i, indices in enumerate(np.array_split(range(len(parameters)), shards), 1):
        tensors = {parameters[j][0]: create_values(*parameters[j]) for j in indices}
        mx.save_safetensors(directory / f"model-{i:05}-of-{shards:05}.safetensors", tensors)
    os.sync()


def measure_disk(args: argparse.Namespace) -> None:
    """Times cold calls on that checkpoint's layers, interleaved with plain parallel reads."""
    files, rng = sorted(Path(args.model).glob("*.safetensors"))[1:-1], np.random.default_rng(0)
    store = ExpertStore(args.model, args.memory, page_cache=False)
    layers = map(store.layer, itertools.cycle(store.layers))

    def count_bytes_read(run: Callable[[StoreLayer], object], calls: int) -> int:
        before = store.stats.bytes_read
        for layer in itertools.islice(layers, calls):
            run(layer)
        return store.stats.bytes_read - before

    def read_layer(layer: StoreLayer) -> None:
        layer.run_locked(lambda locked: list(locked.fetch_in_passes(np.arange(layer.num_experts))))

    def shuffle_misses_first(layer: StoreLayer) -> np.ndarray:
        is_cached = layer.run_locked(lambda locked: locked.expert_to_slot >= 0)
        return np.argsort(rng.random(layer.num_experts) + is_cached)

    def read_for_token(layer: StoreLayer) -> None:
        experts = np.sort(shuffle_misses_first(layer)[:8])
        layer.run_locked(LockedLayer.fetch_experts, experts, experts)

    def run_call(tokens: int, layer: StoreLayer) -> None:
        _run_moe(layer, shuffle_misses_first(layer), tokens)

    cases: disk_rates.Cases = {
        "Whole layers into slots": partial(count_bytes_read, read_layer, 2),
        "One token's experts into slots": partial(
            count_bytes_read, read_for_token, _get_call_count(1)
        ),
        **{
            f"{n}-token calls": partial(count_bytes_read, partial(run_call, n), _get_call_count(n))
            for n in _TOKEN_COUNTS
        },
        **{
            f"{n}-token compute only": partial(_run_resident_calls, store, n, rng)
            for n in _TOKEN_COUNTS
        },
    }
    while store.stats.bytes_read < min(store.memory, store.nbytes):  # Touches every slot's pages.
        count_bytes_read(read_layer, 2)
    disk_rates.compare_rates(files, cases, args.rounds or 25)


def _run_resident_calls(store: ExpertStore, tokens: int, rng: np.random.Generator) -> int:
    """Runs the same calls directly on the slots. Returns the bytes of the experts used."""
    layer = store.layer(store.layers[0])
    count = min(layer.num_experts, 8 * tokens)
    for _ in range(_get_call_count(tokens)):
        _run_moe(layer.slots, rng.permutation(layer.slots.num_experts)[:count], tokens)
    return _get_call_count(tokens) * count * layer.pool.expert_bytes


def _get_call_count(tokens: int) -> int:
    return 32 if tokens == 1 else 2


def _run_moe(experts: Any, order: np.ndarray, tokens: int) -> None:
    x, ids = mx.ones((tokens, 2048), mx.bfloat16), mx.array(np.resize(order, (tokens, 8)))
    mx.eval(mlx_moe.fused_moe(x, ids, mx.ones(ids.shape), experts))


def measure_memory(args: argparse.Namespace) -> None:
    """Compares the peak RSS of loading and generating with the budget."""
    with ProcessPoolExecutor(mp_context=get_context("spawn"), max_tasks_per_child=1) as pool:
        baseline = pool.submit(_measure_peak_without_experts, args).result()
    model, _ = mlx_moe.load(args.model, memory=args.memory, bits=args.bits)
    prompt, generation = _measure_speeds(model, args.prompt_tokens, args.tokens)
    store, peak = model.expert_store, _get_peak_memory()
    sizes = {"experts": store.nbytes, "budget": store.memory, "without experts": baseline}
    print(", ".join(f"{name} {format_bytes(size)}" for name, size in sizes.items()))
    print(f"Peak: {format_bytes(peak)}, {peak / (store.memory + baseline):.0%} of the last two.")
    print(f"Prompt {prompt:.1f} tokens/s, generation {generation:.2f}. {store.stats}")


def _measure_peak_without_experts(args: argparse.Namespace) -> int:
    """Returns the peak RSS of the libraries, dense weights and attention, without MoE blocks."""
    model, _ = mlx_moe.load(args.model, bits=args.bits, lazy=True)
    for module in model.modules():
        module |= {name: nn.Identity() for name, m in module.items() if isinstance(m, FusedBlock)}
    mx.eval(model.parameters())
    _measure_speeds(model, args.prompt_tokens, args.tokens)
    return _get_peak_memory()


def _get_peak_memory() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def measure_cached(args: argparse.Namespace) -> None:
    """Measures speed with every expert cached, interleaved with the resident model."""
    models = [mlx_moe.load(args.model, memory=m, bits=args.bits)[0] for m in (None, args.memory)]
    rounds = [
        [_measure_speeds(model, args.prompt_tokens, args.tokens) for model in models]
        for _ in range((args.rounds or 15) + 1)
    ]
    for name, (resident, offloaded) in zip(
        ("Prompt", "Generation"), np.array(rounds[1:]).T, strict=True
    ):
        speeds = f"{np.median(offloaded):.1f} tokens/s, resident {np.median(resident):.1f}"
        ratio = np.median(offloaded / resident)
        print(f"{name}: {speeds}; the median ratio within a round is {ratio:.0%}")


def measure_prefetch(args: argparse.Namespace) -> None:
    """Times decode steps from a cold disk, alternately with and without prefetching."""
    free = parse_bytes("prefetch", args.memory)
    # `load` has no `page_cache` option. With no memory to spare, the store bypasses the cache.
    with mock.patch("moe_core.offload.store.get_free_memory", return_value=free):
        model, tokenizer = mlx_moe.load(args.model, memory=args.memory, bits=args.bits)
    request = [{"role": "user", "content": "Tell a long story about a lighthouse keeper."}]
    prompt = mx.array(tokenizer.apply_chat_template(request, add_generation_prompt=True))
    steps, store = generate_step(prompt, model, max_tokens=-1), model.expert_store
    next(steps)
    thresholds = {"With": lookahead.MIN_MISS_RATE, "Without": 1.0}
    rows: dict[str, list[tuple[float, ...]]] = {name: [] for name in thresholds}
    for _ in range(args.tokens):
        for name, lookahead.MIN_MISS_RATE in thresholds.items():
            before, start_time = store.stats, time.perf_counter()
            next(steps)
            seconds, after = time.perf_counter() - start_time, store.stats
            waited = after.seconds_waited - before.seconds_waited
            rows[name].append((seconds, waited, after.bytes_read - before.bytes_read))
    for name, values in rows.items():
        seconds, waited, read = np.mean(values, axis=0)
        print(f"{name}: {seconds * 1e3:.0f} ms, {waited * 1e3:.0f} waiting, {format_bytes(read)}")


def _measure_speeds(model: nn.Module, prompt_tokens: int, tokens: int) -> tuple[float, float]:
    prompt = mx.array(np.random.default_rng(0).integers(1000, 20000, prompt_tokens))
    times = [time.perf_counter()]
    times += [time.perf_counter() for _ in generate_step(prompt, model, max_tokens=tokens + 1)]
    return prompt_tokens / (times[1] - times[0]), tokens / (times[-1] - times[1])


def main() -> None:
    commands = {
        "write": write_checkpoint,
        "disk": measure_disk,
        "memory": measure_memory,
        "cached": measure_cached,
        "prefetch": measure_prefetch,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=commands)
    parser.add_argument("model", help="A checkpoint directory.")
    parser.add_argument("--memory", default="2GB")
    parser.add_argument("--bits", type=int)
    parser.add_argument("--layers", type=int, default=60)
    parser.add_argument("--prompt-tokens", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int)
    args = parser.parse_args()
    commands[args.command](args)


if __name__ == "__main__":
    main()
