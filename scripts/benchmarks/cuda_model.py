"""Tokens per second of `model.generate`, on random weights of Qwen3-30B-A3B's shape.

A variant that ends in "+loop" decodes with `cuda_moe.hf.generate`, as `cuda-moe generate` does.
Each variant has its own process. They all compile at once, and are then timed one at a time.
"""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from multiprocessing.connection import Connection
from typing import Any

import torch
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen3MoeConfig
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

import cuda_moe
from cuda_moe.hf import compat, compiled, generation
from cuda_moe.hf.modules import experts
from moe_core.commands import format_one_line

RESIDENT = ("cuda_moe", "grouped_mm", "batched_mm", "eager", "deepgemm", "sonicmoe")
OFFLOADED = ("streamed-4bit", "streamed-bf16", "accelerate")
UNCOMPILED = {"eager": 16, "accelerate": 4}
"""Token counts. eager selects experts on the host, and offloaded models are not compiled."""
LOOP = "+loop"
# Quantized models run first, which frees GPU memory for the other models' experts.
VARIANTS = [
    name + suffix
    for name in OFFLOADED + RESIDENT
    for suffix in ("", LOOP)
    if not (suffix and name in UNCOMPILED)
]

DEVICE, PROMPT_LENGTH, GPU_FRACTION = "cuda", 16, 0.25
SHAPE: dict[str, Any] = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
}


def create_random_model(layers: int) -> Any:
    """Its layers share experts until `unshare_experts`, so that many models fit on the GPU."""
    torch.manual_seed(0)
    config = Qwen3MoeConfig(num_hidden_layers=layers, **SHAPE)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    state, shared = {}, {}
    for name, template in model.state_dict().items():
        key = name.partition(".experts.")[2] or name
        if key not in shared:
            # Large embeddings make routing follow the token, and so change at every step.
            mean, deviation = float("norm" in name), 1.0 if "embed" in name else 0.02
            shared[key] = torch.empty_like(template, device=DEVICE).normal_(mean, deviation)
        state[name] = shared[key].detach()
    model.load_state_dict(state, assign=True)
    model.model.rotary_emb = type(model.model.rotary_emb)(config).to(DEVICE)
    return model.eval().requires_grad_(False)


def unshare_experts(model: Any) -> None:
    for name, parameter in model.named_parameters():
        if ".experts." in name:
            parameter.data = torch.empty_like(parameter).normal_(0, 0.02)


def write_checkpoint(layers: int, directory: str) -> None:
    unshare_experts(model := create_random_model(layers))
    model.save_pretrained(directory, max_shard_size="2GB", save_original_format=False)
    tokenizer = Tokenizer(models.WordLevel({"word": 0}, "word"))
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(directory)


def create_resident_model(variant: str, layers: int) -> Any:
    model = create_random_model(layers)
    if variant == "cuda_moe":
        for module in experts.find_expert_modules(model).values():
            dense = {name: getattr(module, name) for name in experts.get_weight_names(module)}
            packed = {n: cuda_moe.quantize(w.normal_(0, 0.02), bits=4) for n, w in dense.items()}
            experts.set_packed_weights(module, packed)
        cuda_moe.patch(model)
        return model
    if variant == "grouped_mm":  # Under its own name, `generate` decodes with batched_mm instead.
        ALL_EXPERTS_FUNCTIONS.register(variant := "grouped", ALL_EXPERTS_FUNCTIONS["grouped_mm"])
    compat.set_experts_implementation(model, variant)
    return model


def load_offloaded_model(variant: str, layers: int, directory: str) -> Any:
    """The GPU holds `GPU_FRACTION` of the experts and all other weights."""
    if variant == "accelerate":
        device_map = dict.fromkeys(
            ("lm_head", "model.embed_tokens", "model.norm", "model.rotary_emb"), DEVICE
        )
        for n in range(layers):
            dense_modules = "self_attn", "input_layernorm", "post_attention_layernorm", "mlp.gate"
            device_map |= {f"model.layers.{n}.{name}": DEVICE for name in dense_modules}
            device_map[f"model.layers.{n}.mlp.experts"] = (
                DEVICE if n < GPU_FRACTION * layers else "cpu"
            )
        return AutoModelForCausalLM.from_pretrained(directory, device_map=device_map)
    bits = 4 if variant == "streamed-4bit" else None
    weight_count = (
        3 * layers * SHAPE["num_experts"] * SHAPE["hidden_size"] * SHAPE["moe_intermediate_size"]
    )
    memory = int(GPU_FRACTION * weight_count * (4.5 / 8 if bits else 2))
    return cuda_moe.load(directory, bits=bits, memory=memory, device=DEVICE)[0]


class TimestampStreamer(list[float]):
    """A streamer that records when it receives the prompt and each token."""

    def put(self, _: object) -> None:
        self.append(time.perf_counter())

    def end(self) -> None:
        pass


def time_generation(model: Any, variant: str, tokens: int) -> tuple[float, torch.Tensor]:
    """Returns tokens/s and the sequence. The first quarter captures the graph and is not timed."""
    prompt, timestamps = (
        torch.randint(SHAPE["vocab_size"], (1, PROMPT_LENGTH), device=DEVICE),
        TimestampStreamer(),
    )
    if variant.endswith(LOOP):
        sequence = generation.generate(model, prompt, tokens, streamer=timestamps)
    else:
        cache = None if variant in UNCOMPILED else "static"
        options = compiled.create_generate_options(prompt, tokens, 0, timestamps)
        sequence = model.generate(prompt, **options, cache_implementation=cache)
    timed = timestamps[1 + tokens // 4 :]
    return (len(timed) - 1) / (timed[-1] - timed[0]), sequence


@torch.no_grad()
def compute_agreement(model: Any, sequence: torch.Tensor) -> float:
    """Returns the fraction of the first 32 tokens that one uncompiled pass also selects."""
    sequence = sequence[:, : PROMPT_LENGTH + 32]
    selected = model(sequence[:, :-1]).logits[:, PROMPT_LENGTH - 1 :].argmax(-1)
    return (selected == sequence[:, PROMPT_LENGTH:]).float().mean().item()


def measure_variant(model: Any, variant: str, tokens: int) -> str:
    if variant.removesuffix(LOOP) in RESIDENT:
        unshare_experts(model)
    torch.cuda.reset_peak_memory_stats()
    run_count = 1 if variant in UNCOMPILED else 3
    rates, sequences = zip(
        *(time_generation(model, variant, tokens) for _ in range(run_count)), strict=True
    )
    peak, store = torch.cuda.max_memory_allocated(), getattr(model, "expert_store", None)
    hits = f"{store.stats.hit_rate:.0%}" if store else ""
    cells = f"{statistics.median(rates):.1f} | {peak / 1e9:.1f} | {hits}"
    return f"{cells} | {compute_agreement(model, sequences[0]):.0%}"


def run_worker(variant: str, args: argparse.Namespace, directory: str, parent: Connection) -> None:
    start_time, tokens = time.perf_counter(), UNCOMPILED.get(variant, args.tokens)
    try:
        if (name := variant.removesuffix(LOOP)) in RESIDENT:
            model = create_resident_model(name, args.layers)
        else:
            model = load_offloaded_model(name, args.layers, directory)
        time_generation(model, variant, tokens)
    except (ImportError, ValueError, RuntimeError, OSError) as error:
        parent.send(f"does not run: {format_one_line(error)}")
        return
    torch.cuda.empty_cache()
    parent.send(None)
    startup_seconds = time.perf_counter() - start_time
    parent.recv()
    parent.send(f"{measure_variant(model, variant, tokens)} | {startup_seconds:.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("variants", nargs="+", choices=VARIANTS)
    parser.add_argument("--layers", type=int, default=48)
    parser.add_argument("--tokens", type=int, default=128)
    args, context = parser.parse_args(), multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as directory:
        if any(variant.startswith(OFFLOADED) for variant in args.variants):
            (
                writer := context.Process(target=write_checkpoint, args=(args.layers, directory))
            ).start()
            writer.join()
        workers = {}
        for variant in sorted(set(args.variants), key=VARIANTS.index):
            parent_end, child_end = context.Pipe()
            (
                process := context.Process(
                    target=run_worker, args=(variant, args, directory, child_end)
                )
            ).start()
            child_end.close()
            workers[variant] = process, parent_end
        failures = {variant: pipe.recv() for variant, (_, pipe) in workers.items()}
        print("| Experts | Tokens/s | Peak GB | Hits | Agreement | Seconds to start |")
        print("|---|--:|--:|--:|--:|--:|")
        for variant, (process, pipe) in workers.items():
            if not failures[variant]:
                pipe.send(None)
            print(f"| {variant} | {failures[variant] or pipe.recv()} |", flush=True)
            process.join()


if __name__ == "__main__":
    main()
