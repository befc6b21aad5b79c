"""Times 4-bit layers of several shapes under uniform and skewed routing, on a GPU."""

import argparse

import torch

import cuda_moe
from cuda_moe import bench
from cuda_moe.backends.cuda.heuristics import KERNELS, force_kernel

SHAPES = [
    (1024, 512, 32, 8),
    (2048, 1024, 64, 8),
    (2560, 1536, 64, 6),
    (4096, 1408, 128, 8),
    (4096, 6400, 16, 2),
    (7168, 2048, 96, 8),
]
TOKENS = 1, 3, 11, 43, 150, 570, 2300, 16383
_HOT_EXPERTS = 4


def route_to_hot_experts(call: bench.LayerCall) -> bench.LayerCall:
    """The hot experts together are about as likely as all the others."""
    (tokens, top_k), count = call.ids.shape, call.experts.num_experts
    weights = torch.ones(count, device="cuda")
    weights[torch.randperm(count)[:_HOT_EXPERTS]] = count / _HOT_EXPERTS
    return call._replace(ids=weights.expand(tokens, -1).multinomial(top_k).int())


def route_to_one_expert(call: bench.LayerCall) -> bench.LayerCall:
    return call._replace(ids=call.ids[:1, :1].expand_as(call.ids).contiguous())


def capture_checked_graph(calls: list[bench.LayerCall]) -> torch.cuda.CUDAGraph:
    bench.check_output(calls[0], cuda_moe.fused_moe(*calls[0]))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for call in calls:
            cuda_moe.fused_moe(*call)
    return graph


def measure_cell(experts: cuda_moe.Experts, tokens: int, top_k: int) -> str:
    """Returns microseconds with uniform routing, and the ratio of the slower skewed one to that."""
    uniform = bench.create_cold_calls(experts, tokens, top_k, torch.bfloat16)
    routings = [
        uniform,
        *([*map(skew, uniform)] for skew in (route_to_hot_experts, route_to_one_expert)),
    ]
    graphs = [capture_checked_graph(calls) for calls in routings]
    time, *skewed = bench.time_graphs(graphs, 7)
    time_per_call = time / len(uniform)
    return f"{time_per_call:.{1 if time_per_call < 100 else 0}f} ({max(skewed) / time:.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernel", choices=KERNELS, help="force it at every token count")
    args = parser.parse_args()
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}\n")
    print("| H, I, E, k", *TOKENS, sep=" | ", end=" |\n")
    print("|---" + "|--:" * len(TOKENS) + "|")
    for shape in SHAPES:
        experts = cuda_moe.Experts.synthetic(*shape[:3], bits=4)
        with force_kernel(args.kernel):
            cells = [measure_cell(experts, tokens, shape[3]) for tokens in TOKENS]
        print(f"| {', '.join(map(str, shape))}", *cells, sep=" | ", end=" |\n", flush=True)


if __name__ == "__main__":
    main()
