"""Speed of `cuda_moe.hf.generate`, on random weights in the shapes of published models.

The rows "decode", "bf16", "prompts" and "startup" use Qwen3-30B-A3B. "families" uses every model of
--models, at one sequence for each of --contexts and at the first context for each of --batches.
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

import cuda_moe
from cuda_moe import bench
from cuda_moe.backends.cuda.runtime import compile_without_launching
from cuda_moe.hf import generate
from cuda_moe.hf.generation import get_context_limit
from cuda_moe.hf.loading.dense import quantize_dense_layers
from cuda_moe.hf.loading.quantizer import add_packed_weights
from cuda_moe.hf.modules import experts, fused

DEVICE, MAIN_MODEL, SHORT_CONTEXT, CHECKED_TOKENS = "cuda", "qwen3-30b-a3b", 128, 32
ROWS = "decode", "bf16", "prompts", "startup", "families"
SIZE_NAMES = ["num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads"]
SIZE_NAMES += ["num_experts_per_tok", "vocab_size", "max_position_embeddings"]
_DELTA = {"head_dim": 256, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}
_GRANITE = {"embedding_multiplier": 12.0, "residual_multiplier": 0.22, "logits_scaling": 6.0}
_GLM = {"head_dim": 128, "intermediate_size": 10944, "attention_bias": True}
MODELS: dict[str, tuple[str, tuple[int, ...], dict[str, Any]]] = {
    MAIN_MODEL: (
        "qwen3_moe",
        (48, 2048, 32, 4, 8, 151936, 40960),
        {"head_dim": 128, "num_experts": 128, "moe_intermediate_size": 768, "norm_topk_prob": True},
    ),
    "qwen3-next-80b-a3b": (
        "qwen3_next",
        (48, 2048, 16, 2, 10, 151936, 262144),
        _DELTA | {"num_experts": 512},
    ),
    "qwen3.5-35b-a3b": (
        "qwen3_5_moe_text",
        (40, 2048, 16, 2, 8, 248320, 262144),
        _DELTA | {"num_experts": 256},
    ),
    "gpt-oss-20b": ("gpt_oss", (24, 2880, 64, 8, 4, 201088, 131072), {"num_local_experts": 32}),
    "gpt-oss-120b": ("gpt_oss", (36, 2880, 64, 8, 4, 201088, 131072), {"num_local_experts": 128}),
    "mixtral-8x7b": ("mixtral", (32, 4096, 32, 8, 2, 32000, 32768), {"intermediate_size": 14336}),
    "glm-4.5-air": (
        "glm4_moe",
        (46, 4096, 96, 8, 8, 151552, 131072),
        _GLM | {"n_routed_experts": 128, "moe_intermediate_size": 1408},
    ),
    "olmoe-1b-7b": ("olmoe", (16, 2048, 16, 16, 8, 50304, 4096), {"intermediate_size": 1024}),
    "granite-3.1-3b-a800m": (
        "granitemoe",
        (32, 1536, 24, 8, 8, 49155, 131072),
        _GRANITE
        | {"num_local_experts": 40, "intermediate_size": 512, "attention_multiplier": 1 / 64},
    ),
}
"""The model type, the values of `SIZE_NAMES`, and the other settings that are not defaults."""


def create_random_experts(shape: tuple[int, int, int], has_bias: bool, mode: str) -> Any:
    """Random codes with one expert's scales, since quantizing every expert takes much longer."""
    weight = torch.randn(shape[1:], dtype=torch.bfloat16, device=DEVICE) * shape[2] ** -0.5 / 4
    template = cuda_moe.quantize(weight, mode=mode)
    arrays: dict[str, Any] = {n: a.repeat(shape[0], 1, 1) for n, a in template.arrays.items()}
    arrays["weight"].view(torch.int64).random_(-(2**63), None)
    arrays["bias"] = weight.new_zeros(shape[:2]) if has_bias else None
    return cuda_moe.Projection(**arrays, **template.format.keywords)


def create_random_model(name: str, dense_bits: int | None) -> Any:
    """The embedding dominates the hidden states, so that routing changes with every token."""
    model_type, sizes, settings = MODELS[name]
    config = AutoConfig.for_model(
        model_type, **dict(zip(SIZE_NAMES, sizes, strict=True)), **settings
    )
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    torch.manual_seed(0)
    for module in experts.find_expert_modules(model).values():
        mode = "mxfp4" if model_type == "gpt_oss" else "affine"
        projections = {
            role: create_random_experts(
                experts.get_weight_shape(module, role), module.has_bias, mode
            )
            for role in experts.get_packed_names(module)
        }
        experts.set_packed_weights(module, projections)
    state, family = {}, fused.FAMILIES[fused.get_family_name(model.model.layers[0])]
    for key, template in model.state_dict().items():
        if template.is_meta:
            state[key] = tensor = torch.zeros_like(template, device=DEVICE)
            if tensor.ndim > 1:
                gain = (
                    0.2
                    if key.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight"))
                    else 1
                )
                tensor.normal_(0, 1 if "embed" in key else gain * tensor.shape[-1] ** -0.5)
            elif "norm" in key and ("linear_attn" in key or not family.has_zero_centered_norms):
                tensor += 1
    model.load_state_dict(state, strict=False, assign=True)
    model.model.rotary_emb = type(model.model.rotary_emb)(config).to(DEVICE)
    model.eval().requires_grad_(False).generation_config.eos_token_id = None
    if dense_bits:
        add_packed_weights(model, quantize_dense_layers(model, dense_bits))
    if (report := cuda_moe.patch(model)).skipped:
        raise RuntimeError(str(report))
    return model


class TimestampStreamer(list[float]):
    """Records when it receives the prompts and each step's tokens."""

    def put(self, _: object) -> None:
        self.append(time.perf_counter())

    def end(self) -> None:
        pass


def create_prompts(model: Any, batch_size: int, length: int) -> list[Tensor]:
    """Each prompt is one token shorter than the previous one."""
    return [torch.randint(model.config.vocab_size, (length - row,)) for row in range(batch_size)]


def time_first_token(model: Any, length: int) -> float:
    prompts, timestamps = create_prompts(model, 1, length), TimestampStreamer()
    start_time = time.perf_counter()
    generate(model, prompts, 1, streamer=timestamps)
    return timestamps[1] - start_time


def time_startup() -> float:
    model = create_random_model(MAIN_MODEL, 4)
    torch.cuda.synchronize()
    return time_first_token(model, SHORT_CONTEXT)


def check_output(
    model: Any, sequences: list[Tensor], token_count: int
) -> tuple[float, float, float]:
    """Reruns the first tokens through transformers' layers, which the hooks select.

    Returns the fraction of them that those also predict, and the mean number of distinct experts in
    one layer: per step, and over all the steps.
    """
    routed: list[Tensor] = []
    hooks = [
        module.register_forward_pre_hook(
            lambda _, inputs: routed.append(inputs[1][-CHECKED_TOKENS:])
        )
        for module in experts.find_expert_modules(model).values()
    ]
    matches = []
    with warnings.catch_warnings(action="ignore"):
        sequences = [s[: len(s) - token_count + CHECKED_TOKENS] for s in sequences]
        with compile_without_launching():
            model(sequences[0][None, :-1], use_cache=False)
        routed.clear()
        for sequence in sequences:
            logits = model(sequence[None, :-1], use_cache=False).logits[0, -CHECKED_TOKENS:]
            matches += (logits.argmax(-1) == sequence[-CHECKED_TOKENS:]).tolist()
    for hook in hooks:
        hook.remove()
    ids = torch.stack(routed).unflatten(0, (len(sequences), -1)).permute(1, 2, 0, 3).cpu()
    per_step = statistics.mean(len(step.unique()) for layer in ids for step in layer)
    return statistics.mean(matches), per_step, statistics.mean(len(i.unique()) for i in ids)


def count_step_bytes(model: Any, batch_size: int, context: int, experts_per_step: float) -> float:
    """Returns the bytes of the weights and caches that a step must read, or write."""
    total = 0.0
    for name, tensor in model.state_dict().items():
        if ".experts." in name:
            total += experts_per_step * tensor[0].nbytes
        elif "embed_tokens" not in name:
            total += tensor.nbytes
    for layer in (module.get_fused_layer() for module in model.model.layers):
        specs = layer.list_state_specs(min(context, layer.window or context), model.dtype)
        size = sum(torch.Size(shape).numel() * dtype.itemsize for shape, dtype in specs)
        total += batch_size * size * (2 if layer.is_recurrent else 1)
    return total


def print_profile(model: Any, prompts: list[Tensor], token_count: int, **options: Any) -> None:
    """Prints how long after the previous kernel each one ends, since their executions overlap."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        generate(model, prompts, token_count, **options)
    events = sorted(
        (e for e in profiler.events() if e.device_type.name == "CUDA"),
        key=lambda e: e.time_range.end,
    )
    if token_count > 1:  # The last step alone.
        previous_step, last_step = [i for i, e in enumerate(events) if "select_token" in e.name][
            -2:
        ]
        events = events[previous_step : last_step + 1]
    times, counts = Counter[str](), Counter[str]()
    for index, event in enumerate(events[1:]):
        name = f"{event.name[:40]} after {events[index].name[:40]}".replace("moe_", "")
        times[name] += event.time_range.end - events[index].time_range.end
        counts[name] += 1
    for name, total in times.most_common(20):
        print(f"    {total:8.1f} µs = {counts[name]:3} x {total / counts[name]:6.1f}  {name}")


def print_decode_rows(
    name: str, model: Any, cases: list[tuple[int, int]], args: argparse.Namespace, bandwidth: float
) -> None:
    """`cases` are batch sizes and contexts. A batch size's first context has its output checked."""
    checks: dict[int, tuple[float, float, float]] = {}
    options: dict[str, Any] = {"temperature": args.temperature, "top_k": 20, "top_p": 0.95}
    for batch_size, context in cases:
        if context > (limit := get_context_limit(model)):
            continue
        length, timestamps = min(context, limit - args.tokens), TimestampStreamer()
        prompts = create_prompts(model, batch_size, length)
        sequences = generate(model, prompts, args.tokens, streamer=timestamps, **options)
        timed = timestamps[1 + args.tokens // 4 :]  # The first steps capture the graph.
        seconds = (timed[-1] - timed[0]) / (len(timed) - 1)
        if batch_size not in checks:
            checks[batch_size] = check_output(model, sequences, args.tokens)
        agreement, per_step, overall = checks[batch_size]
        step_bytes = count_step_bytes(model, batch_size, length + args.tokens // 2, per_step)
        cells = f"{batch_size / seconds:.0f} | {step_bytes / bandwidth / seconds:.0%}"
        cells += f" | {per_step:.1f} | {overall:.0f} | {agreement:.0%}"
        print(f"| {name} | {batch_size} | {context} | {cells} |", flush=True)
        if args.profile:
            print_profile(model, prompts, 4, **options)


def print_prompt_rates(model: Any, args: argparse.Namespace) -> None:
    for length in args.prompts:
        seconds = statistics.median([time_first_token(model, length) for _ in range(8)][1:])
        print(f"Prompt of {length}: {length / seconds:.0f} tokens/s, {1e3 * seconds:.1f} ms")
        if args.profile:
            print_profile(model, create_prompts(model, 1, length), 1)


def print_startup_times() -> None:
    with tempfile.TemporaryDirectory() as directory:
        os.environ["CUDA_MOE_CACHE"] = directory
        for state in ("an empty", "a filled"):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                seconds = pool.submit(time_startup).result()
            print(f"First token with {state} kernel cache: {seconds:.1f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("rows", nargs="*", choices=ROWS, help="The default is all of them.")
    add("--models", nargs="+", choices=MODELS, default=list(MODELS))
    add("--contexts", nargs="+", type=int, default=[SHORT_CONTEXT, 4096, 32768])
    add("--batches", nargs="*", type=int, default=[3, 13])
    add("--prompts", nargs="+", type=int, default=[512, 4096])
    add("--tokens", type=int, default=128, help=f"New tokens, at least {CHECKED_TOKENS}.")
    add("--temperature", type=float, default=0.0, help="Samples with top-k 20 and top-p 0.95.")
    add("--profile", action="store_true", help="Print the kernels' times after each row.")
    args = parser.parse_args()
    rows, bandwidth = args.rows or ROWS, bench.measure_limits().bytes * 1e6
    print(f"{torch.cuda.get_device_name()}, measured at {bandwidth / 1e9:.0f} GB/s\n")
    columns = "Sequences | Context | Tokens/s | Of the memory limit | Experts per step"
    print(
        f"| Model | {columns} | Experts in {CHECKED_TOKENS} steps | Agreement |\n|---|{'--:|' * 7}"
    )
    short = [(1, SHORT_CONTEXT)]
    family_cases = [(1, n) for n in args.contexts] + [(n, args.contexts[0]) for n in args.batches]
    runs = [(name, 4, family_cases) for name in args.models if "families" in rows]
    runs += [(MAIN_MODEL, 0, short)] if "bf16" in rows else []
    if "decode" in rows or "prompts" in rows:
        runs += [(MAIN_MODEL, 4, [*short, (1, 4096), (16, SHORT_CONTEXT)] * ("decode" in rows))]
    model = None
    for name, dense_bits, cases in runs:
        model = None  # Frees the previous model first.
        model = create_random_model(name, dense_bits)
        label = name if dense_bits else f"{name}, bf16 dense"
        print_decode_rows(label, model, cases, args, bandwidth)
    print()
    if "prompts" in rows:
        print_prompt_rates(model, args)
    if "startup" in rows:
        print_startup_times()


if __name__ == "__main__":
    main()
