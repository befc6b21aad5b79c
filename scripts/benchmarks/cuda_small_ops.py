"""Times `route`, `hyper` and `delta` on an NVIDIA GPU, beside `torch.compile` of the same results.

fla and Liger are timed too if they are installed. Each time is of one call in a CUDA graph of many,
each with inputs and results of its own, after L2 has been flushed. Every result is checked.
"""

import argparse
import importlib
import statistics
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, silu

import cuda_moe
from cuda_moe import delta, hyper
from moe_core.accuracy import compute_row_error

_EPS = 1e-6
_TOLERANCE = 2e-2  # Both sides round to bfloat16.
_GRAPH_BYTES, _FLUSH_BYTES = 1 << 30, 256 << 20

Step = Callable[..., Sequence[Any]]


class BenchmarkCase(NamedTuple):
    create_inputs: Callable[[], Sequence[Any]]
    baseline: Step
    """In plain torch. Every other step's first result is compared with this one's."""
    steps: dict[str, Step]


def sample_normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, dtype=dtype, device="cuda")


def sample_uniform(*shape: int) -> Tensor:
    return torch.rand(shape, device="cuda")


def compile_function(function: Callable[..., Any]) -> Any:
    return torch.compile(function, dynamic=False, fullgraph=True)


def create_route_case(tokens: int, experts: int = 512, k: int = 10) -> BenchmarkCase:
    def run_baseline(logits: Tensor) -> Sequence[Tensor]:
        scores, ids = logits.float().softmax(-1).topk(k)
        return scores / scores.sum(-1, keepdim=True), ids

    steps: dict[str, Step] = {"route": lambda logits: cuda_moe.route(logits, k)[::-1]}
    return BenchmarkCase(lambda: [sample_normal(tokens, experts)], run_baseline, steps)


def create_hyper_case(tokens: int, width: int = 4096, n: int = 4) -> BenchmarkCase:
    """One sub-layer's expansion and the next one's entry, with the norm."""
    size = n * (n + 2)

    def create_inputs() -> Sequence[Any]:
        expand_inputs = (
            sample_normal(tokens, width),
            sample_normal(tokens, n, width),
            sample_uniform(tokens, n),
        )
        weight = sample_normal(size, n * width, dtype=torch.float32) * (n * width) ** -0.5
        enter_inputs = (
            cuda_moe.Projection(weight),
            sample_uniform(3),
            sample_uniform(size),
            sample_normal(width),
        )
        return (
            *expand_inputs,
            sample_uniform(tokens, n, n),
            *enter_inputs,
            weight.T.bfloat16().contiguous(),
        )

    def run_baseline(*arguments: Any) -> Sequence[Tensor]:
        out, streams, post, comb, projection, scale, base, norm_weight, _ = arguments
        mixed = (comb[..., None] * streams[:, :, None]).sum(1)
        streams = (post[..., None] * out[:, None] + mixed).to(streams.dtype)
        flat = streams.flatten(1).float()
        mix = flat @ projection.weight.T * (flat.square().mean(-1, keepdim=True) + _EPS).rsqrt()
        parts = zip(mix.split([n, n, n * n], -1), scale, base.split([n, n, n * n]), strict=True)
        pre, post, comb = (part * factor + offset for part, factor, offset in parts)
        comb = comb.view(-1, n, n).softmax(-1) + _EPS
        for axis in [-2, *[-1, -2] * 19]:
            comb = comb / (comb.sum(axis, keepdim=True) + _EPS)
        y = ((pre.sigmoid() + _EPS)[..., None] * streams).sum(1)
        normed = rms_norm(y, [width], norm_weight.float(), _EPS).to(streams.dtype)
        return normed, streams, 2 * post.sigmoid(), comb

    def run_fused(*arguments: Any) -> Sequence[Any]:
        streams, y, *rest = hyper.expand_enter(*arguments[:7], norm_weight=arguments[7])
        return *rest, streams, y

    def run_separate(*arguments: Any) -> Sequence[Any]:
        streams = hyper.expand(*arguments[:4])
        y, *rest = hyper.enter(streams, *arguments[4:7], norm_weight=arguments[7])
        return *rest, streams, y

    def run_liger(*arguments: Any) -> Sequence[Tensor]:
        """Its weights are bfloat16, and its comb is the transpose of `hyper`'s."""
        ops = importlib.import_module("liger_kernel.transformers.functional")
        out, streams, post, comb, _, scale, base, norm_weight, weight = arguments
        streams = ops.liger_mhc_post_res(streams, out, post, comb.mT)
        pre, post, comb = ops.liger_mhc_coeffs(streams, weight, base, *scale, pre_eps=_EPS)
        y = ops.liger_mhc_pre(streams, pre).to(streams.dtype)
        return rms_norm(y, [width], norm_weight, _EPS), streams, post, comb

    steps = {"expand_enter": run_fused, "expand, enter": run_separate}
    return BenchmarkCase(
        create_inputs,
        run_baseline,
        steps | ({"Liger": run_liger} if find_spec("liger_kernel") else {}),
    )


def create_matmul_case(
    tokens: int, width: int = 4096, inner: int = 2048, n: int = 4
) -> BenchmarkCase:
    """The kernel's weights have 8 bits, and torch's are the same in bfloat16."""

    def create_inputs() -> Sequence[Any]:
        projection = cuda_moe.quantize(sample_normal(width, inner) * inner**-0.5, bits=8)
        expand_inputs = (
            sample_normal(tokens, n, width),
            sample_uniform(tokens, n),
            sample_uniform(tokens, n, n),
        )
        weight = cuda_moe.dequantize(projection).bfloat16()
        return sample_normal(tokens, inner), projection, *expand_inputs, weight

    def run_baseline(*arguments: Any) -> Sequence[Tensor]:
        x, _, streams, post, comb, weight = arguments
        mixed, gemm_output = (comb[..., None] * streams[:, :, None]).sum(1), x @ weight.T
        return (post[..., None] * gemm_output[:, None] + mixed).to(streams.dtype), gemm_output

    return BenchmarkCase(
        create_inputs, run_baseline, {"matmul_expand": lambda *a: hyper.matmul_expand(*a[:5])}
    )


def create_delta_case(
    batch: int, tokens: int = 4, key_heads: int = 16, heads: int = 32, size: int = 128
) -> BenchmarkCase:
    """The convolution, the recurrence and the norm, with a snapshot after every token."""
    widths, taps = [key_heads * size] * 2 + [heads * size], 4
    channels, rows = sum(widths), (batch, tokens, heads)

    def create_inputs() -> Sequence[Any]:
        conv = sample_normal(batch, tokens, channels), sample_normal(channels, taps)
        state = sample_normal(batch, heads, size, size, dtype=torch.float32)
        decay, gates = (
            sample_uniform(*rows),
            (sample_uniform(*rows), state, sample_normal(*rows, size), sample_normal(size)),
        )
        # fla takes the logarithm of the decay, and is fastest with the keys first.
        for_fla = decay.log(), state.mT.contiguous()
        return *conv, sample_normal(batch, taps - 1, channels), decay, *gates, *for_fla

    def split_heads(mixed: Tensor) -> list[Tensor]:
        return [part.unflatten(-1, (-1, size)) for part in mixed.split(widths, -1)]

    def convolve(x: Tensor, weight: Tensor, window: Tensor) -> Sequence[Tensor]:
        """q, k and v with the tokens first, and the windows."""
        recent = torch.cat([window, x], 1).unfold(1, taps, 1)
        q, k, v = split_heads(silu((recent.float() * weight).sum(-1)).transpose(0, 1))
        q, k = (a * (a.square().sum(-1, keepdim=True) + _EPS).rsqrt() for a in (q, k))
        return [a.contiguous() for a in (q, k, v, recent[..., 1:].mT)]

    def apply_gated_norm(outputs: list[Tensor], z: Tensor, norm_weight: Tensor) -> Tensor:
        y = rms_norm(torch.cat(outputs, 1), [size], norm_weight.float(), _EPS)
        return (y * silu(z.float())).to(z.dtype)

    def run_baseline(*arguments: Any) -> Sequence[Tensor]:
        decay, beta, state, z, norm_weight = arguments[3:8]
        *qk, v, windows = convolve(*arguments[:3])
        q, k = (a.repeat_interleave(heads // key_heads, 2)[..., None, :] for a in qk)
        outputs, states = [], []
        for t in range(tokens):
            state = state * decay[:, t, :, None, None]
            error = (v[t] - (state * k[t]).sum(-1)) * beta[:, t, :, None]
            states.append(state := state + error[..., None] * k[t])
            outputs.append((state * q[t]).sum(-1)[:, None] * size**-0.5)
        return apply_gated_norm(outputs, z, norm_weight), windows, *states

    def run_kernels(*arguments: Any) -> Sequence[Tensor]:
        mixed, windows = delta.conv_chain(*arguments[:3], key_heads=key_heads, key_dim=size)
        z, norm_weight = arguments[6:8]
        y, states = delta.state_chain(
            *split_heads(mixed), *arguments[3:6], z=z, norm_weight=norm_weight
        )
        return y, windows, states, mixed

    fast_convolve, fast_gate = compile_function(convolve), compile_function(apply_gated_norm)

    def run_fla(*arguments: Any) -> Sequence[Tensor]:
        """It returns only its last state, so snapshots take a call for each token."""
        rule = importlib.import_module("fla.ops.gated_delta_rule").fused_recurrent_gated_delta_rule
        beta, _, z, norm_weight, log_decay, state = arguments[4:]
        *qkv, windows = fast_convolve(*arguments[:3])
        gates = [a.transpose(0, 1).contiguous() for a in (log_decay, beta)]
        outputs, states = [], []
        for t in range(tokens):
            q, k, v, g, b = (a[t, :, None] for a in (*qkv, *gates))
            y, state = rule(q, k, v, g=g, beta=b, initial_state=state, output_final_state=True)
            outputs.append(y)
            states.append(state)
        return fast_gate(outputs, z, norm_weight), windows, *states

    steps = {"conv_chain, state_chain": run_kernels}
    return BenchmarkCase(
        create_inputs,
        run_baseline,
        steps | ({"fla and torch": run_fla} if find_spec("fla") else {}),
    )


CASES: dict[str, Callable[..., BenchmarkCase]] = {
    "route": create_route_case,
    "hyper": create_hyper_case,
    "matmul_expand": create_matmul_case,
    "delta": create_delta_case,
}


def check_step(name: str, case: BenchmarkCase, step: Step, inputs: Sequence[Any]) -> None:
    actual, expected = (
        f(*inputs)[0].flatten(1)[-64:].double().cpu() for f in (step, case.baseline)
    )
    if not (error := compute_row_error(actual.numpy(), expected.numpy())) <= _TOLERANCE:
        raise RuntimeError(f"The result of {name} is wrong: its error is {error:.1e}.")


def create_input_sets(case: BenchmarkCase) -> list[Sequence[Any]]:
    first = case.create_inputs()
    size = sum(value.nbytes for value in first)
    return [first, *(case.create_inputs() for _ in range(max(3, min(99, _GRAPH_BYTES // size))))]


def time_step(step: Step, sets: Sequence[Sequence[Any]]) -> float:
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = [step(*inputs) for inputs in sets]
    flushed, times = torch.zeros(_FLUSH_BYTES // 4, device="cuda"), []
    for _ in range(15):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        for _ in range(4):  # Long enough for the host to queue the graph behind it.
            flushed.sum()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(1e3 * start.elapsed_time(end) / len(results))
    return statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("op", choices=CASES)
    parser.add_argument(
        "sizes",
        nargs="+",
        type=lambda text: [int(size) for size in text.split(",")],
        help="route: tokens[,experts,k]; hyper: tokens[,width,streams]; "
        "matmul_expand: tokens[,width,inputs]; delta: batch[,tokens,key heads,value heads,size]",
    )
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("torch finds no NVIDIA GPU.")
    print(torch.cuda.get_device_name(), "in microseconds")
    for sizes in args.sizes:
        torch.compiler.reset()
        case = CASES[args.op](*sizes)
        sets = create_input_sets(case)
        for name, step in (case.steps | {"torch.compile": compile_function(case.baseline)}).items():
            check_step(name, case, step, sets[0])
            print(f"{sizes!s:<24}{name:<26}{time_step(step, sets):9.1f}", flush=True)


if __name__ == "__main__":
    main()
