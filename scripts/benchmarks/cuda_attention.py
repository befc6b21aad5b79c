"""Times `cached_attention` on an NVIDIA GPU, beside the fastest backend of torch's SDPA.

`cached_attention` also applies the q and k norms and RoPE, appends to the cache, and reads the
context length on the device. torch's time is for the attention alone, at a length that is fixed.
Each time is of one call in a CUDA graph of calls on different caches. Every output is checked.
"""

import argparse
import warnings
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import rms_norm, scaled_dot_product_attention

import cuda_moe
from cuda_moe.bench import time_steps
from moe_core.accuracy import TOLERANCES, compute_row_error

HEADS = {
    "qwen3-30b": (32, 4, 128),
    "qwen3-next": (16, 2, 256),
    "gpt-oss": (64, 8, 64),
    "mixtral": (32, 8, 128),
    "olmoe": (16, 16, 128),
}
"""The query heads, the KV heads and the head size."""
CASES = [
    *((1, 1, context) for context in (128, 400, 4096, 32768)),
    *((16, 1, context) for context in (400, 4096)),
    *((1, length, length) for length in (512, 4096)),
]
"""The batch size, the number of new tokens, and the context length that includes them."""
_COLD_BYTES = 400 << 20


def create_calls(model: str, batch_size: int, length: int, context: int) -> list[dict[str, Any]]:
    """Returns the arguments of several layers. A sequence has a capacity of 32,768 tokens."""
    (heads, key_heads, size), capacity = HEADS[model], max(context, 32768 // batch_size)
    sample = partial(torch.randn, dtype=torch.bfloat16, device="cuda")
    shared = {
        "positions": torch.full((batch_size,), context - length, device="cuda"),
        "frequencies": 1e6 ** -(torch.arange(size // 2, device="cuda") / (size // 2)),
        "q_norm": 1 + sample(size) / 8,
        "k_norm": 1 + sample(size) / 8,
    }
    layer_count = _COLD_BYTES // (4 * batch_size * key_heads * context * size)
    calls = []
    for _ in range(max(4, min(48 if length == 1 else 8, layer_count))):
        qkv = sample(batch_size, length, heads + 2 * key_heads, size)
        caches = sample(2, batch_size, key_heads, capacity, size)
        tensors = *qkv.split([heads, key_heads, key_heads], 2), *caches
        calls.append(dict(zip(("q", "k", "v", "key_cache", "value_cache"), tensors, strict=True)))
    return [call | shared for call in calls]


def get_torch_inputs(call: dict[str, Any], context: int) -> list[Tensor]:
    q = rms_norm(call["q"].float(), call["q_norm"].shape, call["q_norm"].float(), 1e-6)
    q = cuda_moe.rope(q.transpose(1, 2), call["positions"], call["frequencies"]).bfloat16()
    return [q, *(call[name][:, :, :context] for name in ("key_cache", "value_cache"))]


def run_torch(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return scaled_dot_product_attention(q, k, v, is_causal=q.shape[2] > 1, enable_gqa=True)


def time_attention(calls: list[dict[str, Any]], context: int) -> float:
    actual = cuda_moe.cached_attention(**calls[0])
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        expected = run_torch(*get_torch_inputs(calls[0], context)).transpose(1, 2).flatten(2)
    error = compute_row_error(*(out.float().cpu().numpy() for out in (actual, expected)))
    if not error <= TOLERANCES["bfloat16"]:
        raise RuntimeError(f"cached_attention differs from torch by {error:.2g}.")
    return time_steps([partial(cuda_moe.cached_attention, **call) for call in calls])


def time_torch(calls: list[dict[str, Any]], context: int) -> tuple[float, str]:
    steps, times = [partial(run_torch, *get_torch_inputs(call, context)) for call in calls], []
    for backend in (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION):
        with sdpa_kernel(backend), warnings.catch_warnings(action="ignore"):
            try:
                times.append((time_steps(steps), backend.name.split("_")[0].lower()))
            except RuntimeError:  # This backend does not support the shape.
                continue
    return min(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=HEADS, default=[*HEADS])
    models = parser.parse_args().models
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, bfloat16")
    print("| Heads | Batch | Tokens | Context | µs | Rate | torch, µs |\n|---|" + "--:|" * 6)
    for model in models:
        heads, key_heads, size = HEADS[model]
        for batch_size, length, context in CASES:
            calls = create_calls(model, batch_size, length, context)
            time, (torch_time, backend) = time_attention(calls, context), time_torch(calls, context)
            if length == 1:
                rate = f"{4e-3 * batch_size * key_heads * context * size / time:,.0f} GB/s"
            else:
                rate = f"{2e-6 * batch_size * heads * length**2 * size / time:.0f} TFLOP/s"
            cells = model, batch_size, length, context, f"{time:.1f}", rate
            print("|", *(f"{cell} |" for cell in cells), f"{torch_time:.1f} ({backend}) |")


if __name__ == "__main__":
    main()
