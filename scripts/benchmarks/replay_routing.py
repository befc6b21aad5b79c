"""Records a model's routing while it generates, and replays it against several cache policies."""

import argparse

import mlx.core as mx
import mlx_lm
import numpy as np
from mlx_lm.sample_utils import make_sampler

import mlx_moe
from moe_core.offload.cache import SlotCache

# The policy's constants were chosen on other prompts.
PROMPTS = (
    "Summarize the causes of the French Revolution.",
    "Write a C function that reverses a linked list.",
    "Erkläre, wie eine Wärmepumpe funktioniert.",
    "A train covers 420 km in 3.5 hours. How far does it go in 50 minutes?",
    "Tell a short story about a lighthouse keeper.",
    "Give me a JSON object that describes three planets.",
)
RESIDENCIES = (0.12, 0.25, 0.5)


class RankedCache(SlotCache):
    """Evicts the experts with the highest `ranks`, which is all that the other policies change."""

    def __init__(self, layer_count: int, expert_count: int, slot_count: int) -> None:
        super().__init__(layer_count, expert_count, slot_count)
        self.ranks = np.zeros(layer_count * expert_count)

    def predict_reuse_distances(self, layer: int, keys: np.ndarray) -> np.ndarray:
        return self.ranks[keys]


def record_routing(path: str, max_tokens: int) -> tuple[np.ndarray, int]:
    """Returns the ids `[tokens, layers, k]` of all decode steps, and the number of experts."""
    model, tokenizer = mlx_moe.load(path, memory="1TB")
    layers = [model.expert_store.layer(index) for index in model.expert_store.layers]
    steps: list[np.ndarray] = []
    for layer in layers:  # Nothing is evicted, so the policy's hook is free to record instead.
        vars(layer.pool.cache)["record_access"] = lambda _, experts: steps.append(experts)
    mx.random.seed(0)
    for text in PROMPTS:
        messages = [{"role": "user", "content": text}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
        mlx_lm.generate(model, tokenizer, prompt, max_tokens=max_tokens, sampler=make_sampler(0.7))
    return np.reshape(steps, (-1, len(layers), len(steps[0]))), layers[0].num_experts


def compute_miss_rate(trace: np.ndarray, expert_count: int, slot_count: int, policy: str) -> float:
    layer_count, top_k = trace.shape[1:]
    steps, miss_count = trace.reshape(-1, top_k), 0
    keys = steps + np.arange(len(steps))[:, None] % layer_count * expert_count
    next_use, upcoming = np.empty(keys.shape), np.full(layer_count * expert_count, float(len(keys)))
    for i in reversed(range(len(keys))):
        next_use[i], upcoming[keys[i]] = upcoming[keys[i]], i

    cls = SlotCache if policy == "default" else RankedCache
    cache = cls(layer_count, expert_count, slot_count)
    for i, ids in enumerate(steps):
        cache.record_access(layer := i % layer_count, ids)
        if isinstance(cache, RankedCache):
            ranks = {"LRU": -i, "LFU": cache.ranks[keys[i]] - 1, "optimum": next_use[i]}
            cache.ranks[keys[i]] = ranks[policy]
        slots = cache.expert_to_slot[layer, ids]
        if (missing := ids[slots < 0]).size:
            claimed = cache.claim_slots(layer, missing.size, slots[slots >= 0])
            cache.assign_slots(layer, missing, claimed)
            miss_count += missing.size
    return miss_count / steps.size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=200, help="The maximum per prompt.")
    args = parser.parse_args()
    trace, expert_count = record_routing(args.model, args.tokens)
    print(f"Misses over {len(trace)} tokens, with {RESIDENCIES} of the experts resident:")
    slot_counts = [int(fraction * trace.shape[1] * expert_count) for fraction in RESIDENCIES]
    for policy in ("default", "LRU", "LFU", "optimum"):
        rates = (compute_miss_rate(trace, expert_count, count, policy) for count in slot_counts)
        print(policy, *(f"{rate:.1%}" for rate in rates))


if __name__ == "__main__":
    main()
