"""Times a Qwen3-30B-A3B layer on `cuda_moe.ExpertStore` beside the resident one, on a GPU."""

import argparse
import json
import os
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import disk_rates
import torch
from safetensors.torch import save_file

import cuda_moe
from cuda_moe.bench import time_graphs, time_steps
from moe_core.shapes import SHAPES

HIDDEN, INTERMEDIATE, EXPERTS, TOP_K = SHAPES["qwen3-30b"]
LAYERS = 16
_ROUND_BYTES = 500e6
"""From disk. Calls differ in how much they read, since host memory holds some of the experts."""


def write_layers(directory: Path) -> list[cuda_moe.Experts]:
    first = cuda_moe.Experts.synthetic(HIDDEN, INTERMEDIATE, EXPERTS, bits=4)
    layers = [first]
    while len(layers) < LAYERS:
        layers.append(first.from_weights(layers[-1], lambda tensor: tensor.roll(1, 0)))
    for number, experts in enumerate(layers):
        tensors = {
            f"model.layers.{number}.mlp.switch_mlp.{role}_proj.{name}": tensor
            for role, projection in experts.projections.items()
            for name, tensor in projection.arrays.items()
        }
        save_file(tensors, directory / f"model-{number + 1:05}-of-{LAYERS:05}.safetensors")
    config = {"model_type": "qwen3_moe", "quantization": first.up.format.keywords}
    (directory / "config.json").write_text(json.dumps(config))
    return layers


def create_calls(tokens: int, top_k: int) -> list[tuple[Any, ...]]:
    """Together they use every expert of every layer in turn, so none stays in the L2 cache."""
    order = torch.rand(tokens, EXPERTS, device="cuda").argsort().int()
    x = torch.randn(tokens, HIDDEN, dtype=torch.bfloat16, device="cuda")
    scores = torch.rand(tokens, top_k, device="cuda")
    choices = order.split(top_k, dim=1)[: max(1, EXPERTS // (tokens * top_k))]
    return [(n, x, ids.contiguous(), scores) for ids in choices for n in range(LAYERS)]


def run_calls(layers: Sequence[Any], calls: list[tuple[Any, ...]]) -> list[torch.Tensor]:
    return [cuda_moe.fused_moe(x, ids, scores, layers[number]) for number, x, ids, scores in calls]


def capture_calls(
    layers: Sequence[Any], calls: list[tuple[Any, ...]]
) -> tuple[Any, list[torch.Tensor]]:
    run_calls(layers, calls)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = run_calls(layers, calls)
    return graph, results


def check_results(results: list[torch.Tensor], expected: list[torch.Tensor]) -> None:
    if not all(torch.equal(*pair) for pair in zip(results, expected, strict=True)):
        raise RuntimeError("The store's results differ from the resident ones.")


def compare_with_resident(
    resident: list[cuda_moe.Experts], store: Any, tokens: int, top_k: int
) -> str:
    calls, layers = create_calls(tokens, top_k), [store.layer(n) for n in store.layers]
    (base_graph, expected), (graph, results) = (
        capture_calls(resident, calls),
        capture_calls(layers, calls),
    )
    graphs = base_graph, graph
    time_graphs(graphs, 9)  # Fills the slots, and warms up the eviction policy.
    before, times, after = store.stats, time_graphs(graphs, 12), store.stats
    base, offloaded = (total / len(calls) for total in times)
    check_results(results, expected)
    misses = (after.misses - before.misses) * tokens
    misses /= (after.tokens - before.tokens) * LAYERS
    rate = misses * store.nbytes / (LAYERS * EXPERTS) / (offloaded - base) / 1e3
    cells = f"{misses:.1f} | {base:.1f} | {offloaded:.1f} | {f'{rate:.1f}' if misses else ''}"
    return f"| {store.memory * LAYERS * EXPERTS // store.nbytes} | {tokens} | {top_k} | {cells} |"


def measure_copy_rate() -> float:
    """Returns GB/s from pinned host memory, which differs between machines with the same GPU."""
    host = torch.zeros(1 << 28, dtype=torch.uint8).pin_memory()
    copy = partial(torch.empty_like(host, device="cuda").copy_, host, non_blocking=True)
    return host.nbytes / time_steps([copy]) / 1e3


def create_disk_reader(
    resident: list[cuda_moe.Experts], store: Any, tokens: int
) -> Callable[[], int]:
    """Makes a few of the calls at a time, which wait for the disk and so cannot be in a graph."""
    calls, layers = create_calls(tokens, TOP_K), [store.layer(n) for n in store.layers]
    check_results(run_calls(layers, calls[:LAYERS]), run_calls(resident, calls[:LAYERS]))
    repeated_calls = cycle(calls)

    def read_round() -> int:
        before = store.stats.bytes_read
        while store.stats.bytes_read < before + _ROUND_BYTES:
            run_calls(layers, [*islice(repeated_calls, LAYERS if tokens == 1 else 1)])
        torch.cuda.synchronize()
        return int(store.stats.bytes_read - before)

    return read_round


def time_disk(resident: list[cuda_moe.Experts], directory: Path) -> None:
    os.sync()  # Otherwise the first reads would wait for the files to be written.
    reads = {}
    for slots, tokens in (EXPERTS, 1), (EXPERTS, 512), (TOP_K, 512):
        memory = slots * resident[0].nbytes // EXPERTS
        store = cuda_moe.ExpertStore(directory, memory, host_memory="2GB", page_cache=False)
        reads[f"{tokens}-token calls, {slots} slots"] = create_disk_reader(resident, store, tokens)
    disk_rates.compare_rates([*directory.glob("*.safetensors")], reads, 11)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, plain copies at {measure_copy_rate():.1f} GB/s\n")
    print("| Slots | Tokens | k | Misses | Resident, µs | Store, µs | Misses, GB/s |")
    print("|--:" * 7 + "|")
    cases = {
        LAYERS * EXPERTS: [(1, TOP_K), (16, TOP_K), (512, TOP_K)],
        1536: [(1, TOP_K)],
        512: [(1, 1), (1, TOP_K), (512, TOP_K)],
        64: [(16, TOP_K), (512, TOP_K), (4096, TOP_K)],
        TOP_K: [(4, TOP_K), (16, TOP_K), (512, TOP_K), (4096, TOP_K)],
    }
    with tempfile.TemporaryDirectory() as directory:
        resident = write_layers(Path(directory))
        for slots, sizes in cases.items():
            store = cuda_moe.ExpertStore(directory, slots * resident[0].nbytes // EXPERTS)
            for tokens, top_k in sizes:
                print(compare_with_resident(resident, store, tokens, top_k), flush=True)
            del store
        print()
        time_disk(resident, Path(directory))


if __name__ == "__main__":
    main()
