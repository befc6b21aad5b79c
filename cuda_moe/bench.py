"""Times whole layers in microseconds, with weights that are cold in L2, and checks the output."""

import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle, pairwise
from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch import Tensor

from cuda_moe.ops import dequantize, fused_moe
from cuda_moe.weights import Experts
from moe_core.accuracy import TOLERANCES, compute_row_error
from moe_core.arrays import get_dtype_name

_COLD_BYTES = 1.5e9  # Read between two uses of one expert: many times any GPU's L2 cache.


class LayerCall(NamedTuple):
    x: Tensor
    ids: Tensor
    scores: Tensor
    experts: Experts


class DeviceLimits(NamedTuple):
    """The measured throughput per microsecond, of an elementwise kernel and a large bf16 GEMM."""

    bytes: float
    operations: float

    def estimate_min_time(self, calls: Sequence[LayerCall]) -> float:
        """Returns the roofline time: to read each distinct expert once, or to do the FLOPs."""
        experts, pairs = calls[0].experts, calls[0].ids.numel()
        distinct = statistics.mean(len(call.ids.unique()) for call in calls)
        read_bytes = distinct * experts.nbytes / experts.num_experts
        operations = 6 * pairs * experts.hidden * experts.intermediate
        return max(read_bytes / self.bytes, operations / self.operations)


def measure_limits() -> DeviceLimits:
    size = 8192
    source, target = torch.zeros(2, 1 << 27, device="cuda")
    copy = time_steps([partial(torch.neg, source, out=target)] * 4)
    matrix = torch.randn(size, size, dtype=torch.bfloat16, device="cuda")
    gemm = time_steps([partial(torch.mm, matrix, matrix.T)])
    return DeviceLimits(2 * source.nbytes / copy, 2 * size**3 / gemm)


def create_cold_calls(
    experts: Experts, tokens: int, top_k: int, dtype: torch.dtype
) -> list[LayerCall]:
    """Returns a chain of layers, each with its own uniform routing and, if they fit, weights."""
    touched_bytes = experts.nbytes * min(1, tokens * top_k / experts.num_experts)
    layers = max(4, min(32, round(_COLD_BYTES / touched_bytes)))
    max_copies = torch.cuda.get_device_properties().total_memory // 5 // experts.nbytes
    copies = [
        experts,
        *(experts.from_weights(experts, torch.clone) for _ in range(min(layers, max_copies))),
    ]
    return [
        LayerCall(
            torch.randn(tokens, experts.hidden, dtype=dtype, device="cuda"),
            torch.rand(tokens, experts.num_experts, device="cuda").topk(top_k).indices.int(),
            torch.randn(tokens, top_k, device="cuda").softmax(-1),
            copies[layer % len(copies)],
        )
        for layer in range(layers)
    ]


def check_output(call: LayerCall, out: Tensor) -> None:
    """Compares the last token of `out` with float64 matmuls of the dequantized weights."""
    x, ids, scores, experts = call
    selected = experts.from_weights(experts, lambda tensor: tensor[ids[-1]])
    gate, up, down = (dequantize(p).double() for p in selected.projections.values())
    hidden = torch.nn.functional.silu(gate @ x[-1].double()) * (up @ x[-1].double())
    expected = torch.einsum("k,khi,ki->h", scores[-1].double(), down, hidden)
    error = compute_row_error(out[-1].double().cpu().numpy(), expected.cpu().numpy())
    if not error <= TOLERANCES[get_dtype_name(x.dtype)]:
        raise RuntimeError(f"The result is wrong: its error is {error:.1e}.")


def time_graph_calls(calls: Sequence[LayerCall]) -> float:
    return time_steps([partial(fused_moe, *call) for call in calls])


def time_eager_calls(calls: Sequence[LayerCall]) -> float:
    """Returns the wall time per call. Short calls are repeated to amortize the final sync."""
    calls = [*calls] * max(1, 256 // (len(calls) * len(calls[0].x)))
    times = []
    for _ in range(9):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for call in calls:
            fused_moe(*call)
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) * 1e6 / len(calls))
    return statistics.median(times)


def time_transformers_calls(calls: Sequence[LayerCall]) -> float:
    """Times the same routing through transformers' `grouped_mm` path, on random bf16 weights."""
    experts = calls[0].experts
    count, hidden, inner = experts.num_experts, experts.hidden, experts.intermediate

    def create_weights(rows: int, columns: int) -> Tensor:
        empty = torch.empty(count, rows, columns, dtype=torch.bfloat16, device="cuda")
        return empty.normal_(0, columns**-0.5)

    layer = SimpleNamespace(
        num_experts=count,
        has_gate=True,
        has_bias=False,
        is_transposed=False,
        gate_up_proj=create_weights(2 * inner, hidden),
        down_proj=create_weights(hidden, inner),
        _apply_gate=lambda gate_up: (
            torch.nn.functional.silu(gate_up[:, :inner]) * gate_up[:, inner:]
        ),
    )
    from transformers.integrations.moe import grouped_mm_experts_forward  # An optional dependency.

    forward: Callable[..., Tensor] = grouped_mm_experts_forward
    return time_steps(
        [partial(forward, layer, x.bfloat16(), ids.long(), s.bfloat16()) for x, ids, s, _ in calls]
    )


def time_steps(steps: Sequence[Callable[[], object]]) -> float:
    """Returns the median time per step, over replays of one CUDA graph of all the steps."""
    steps[0]()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for step in steps:
            step()
    return time_graphs([graph], 21)[0] / len(steps)


def time_graphs(graphs: Sequence[torch.cuda.CUDAGraph], rounds: int) -> list[float]:
    """Returns each graph's median time after one warm-up. Replays interleave, as clocks drift."""
    # Capturing frees torch's cached memory, and clearing that takes bandwidth for a while.
    time.sleep(0.2)
    events = [torch.cuda.Event(enable_timing=True) for _ in range(rounds * len(graphs))]
    for event, graph in zip(events, cycle(graphs)):
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    times = [0, *(1e3 * a.elapsed_time(b) for a, b in pairwise(events))]
    return [statistics.median(times[n :: len(graphs)][1:]) for n in range(len(graphs))]
