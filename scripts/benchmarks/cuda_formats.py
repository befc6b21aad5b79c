"""Times a Qwen3-30B-A3B layer in each format on a GPU, without and with a shared expert.

Beside each time is its ratio to 4-bit weights with bfloat16 activations: for as many bytes where
the layer is memory-bound, and for the same layer at 4096 tokens.
"""

import argparse
from functools import partial

import numpy as np
import torch

import cuda_moe
from cuda_moe import bench
from cuda_moe.backends.cuda.heuristics import KERNELS, force_kernel
from moe_core.formats import FORMATS_BY_NAME
from moe_core.shapes import SHAPES

HIDDEN, INTERMEDIATE, EXPERTS, TOP_K = SHAPES["qwen3-30b"]
BASE = "affine4-g64"
FORMATS = [
    *(f"affine{bits}-g64" for bits in (1, 2, 3, 4, 5, 6, 8)),
    *("affine4-g32", "affine4-g128", "mxfp4", "nvfp4", "mxfp8", "fp8-g128"),
    *("affine4-g64/affine4-g64/affine8-g64", "affine2-g64/affine3-g64/affine6-g64"),
]
TOKENS = 1, 16, 4096
_BASE_WIDTHS = 256, INTERMEDIATE, 1536
_DISTINCT_EXPERTS = 8


def create_layer(formats: str, width: int = INTERMEDIATE) -> cuda_moe.Experts:
    """`formats` is one name, or gate's, up's and down's with slashes between them."""
    names = (formats.split("/") * 3)[:3]
    by_format = {
        name: cuda_moe.Experts.synthetic(
            HIDDEN, width, _DISTINCT_EXPERTS, **FORMATS_BY_NAME[name].keywords
        )
        for name in set(names)
    }
    distinct = cuda_moe.Experts(
        by_format[names[0]].gate, by_format[names[1]].up, by_format[names[2]].down
    )
    return distinct.from_weights(
        distinct, lambda tensor: torch.cat([tensor] * (EXPERTS // len(tensor)))
    )


def create_steps(calls: list[bench.LayerCall], has_shared: bool) -> list[partial[torch.Tensor]]:
    """Checks the last step. A shared expert is a copy of expert 0, with a gate."""
    x, ids, scores, experts = calls[-1]
    steps = [partial(cuda_moe.fused_moe, *call) for call in calls]
    if has_shared:
        gate = torch.randn_like(x[0]) * HIDDEN**-0.5
        shared = (experts.from_weights(experts, lambda tensor: tensor[:1].clone()) for _ in calls)
        steps = [partial(m, shared=s, shared_gate=gate) for m, s in zip(steps, shared, strict=True)]
        ids = torch.nn.functional.pad(ids, (0, 1))
        scores = torch.column_stack([scores, (x.float() @ gate.float()).sigmoid()])
    bench.check_output(bench.LayerCall(x, ids, scores, experts), steps[-1]())
    return steps


def time_layer(experts: cuda_moe.Experts, dtype: torch.dtype) -> np.ndarray:
    """Returns microseconds, `[without or with a shared expert, tokens]`."""
    times = []
    for tokens in TOKENS:
        torch.manual_seed(0)
        calls = bench.create_cold_calls(experts, tokens, TOP_K, dtype)
        times.append([bench.time_steps(create_steps(calls, shared)) for shared in (False, True)])
    return np.array(times).T


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", default=FORMATS)
    parser.add_argument("--dtypes", nargs="+", default=["bfloat16", "float16"])
    parser.add_argument("--kernel", choices=KERNELS, help="force it for all but the baseline")
    args = parser.parse_args()
    bases = [create_layer(BASE, width) for width in _BASE_WIDTHS]
    base_bytes = [base.nbytes for base in bases]
    base_times = np.array([time_layer(base, torch.bfloat16) for base in bases])
    print(f"{torch.cuda.get_device_name()}\n")
    print("| Weights | x |", " | ".join(f"{n}{s}" for s in ("", ", shared") for n in TOKENS), "|")
    print("|---|---|" + "--:|" * 2 * len(TOKENS))
    for dtype in args.dtypes:
        for formats in args.formats:
            experts = create_layer(formats)
            with force_kernel(args.kernel):
                times = time_layer(experts, getattr(torch, dtype))
            interpolate_time = partial(np.interp, experts.nbytes, base_bytes)
            base = np.apply_along_axis(interpolate_time, 0, base_times)
            base[:, -1] = base_times[_BASE_WIDTHS.index(INTERMEDIATE), :, -1]
            cells = (f"{t:.1f} ({t / b:.2f})" for t, b in zip(times.flat, base.flat, strict=True))
            print(f"| {formats} | {dtype} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
