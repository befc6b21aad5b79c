"""Benchmark cases for the ops without experts. The baselines follow mlx-lm's models.

The router has the selected shape. The others have those of Granite (attention), Qwen3-Next and
DeepSeek-V4-Flash.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import deepseek_v41, gated_delta
from mlx_lm.models.activations import precise_swiglu

from mlx_moe import delta, hyper
from mlx_moe.ops import attention, layers
from mlx_moe.ops.routing import route
from mlx_moe.weights import Experts, Projection
from moe_core.shapes import Shape

STREAM_COUNT, WIDTH, SHARED_WIDTH = 4, 4096, 2048
KEY_HEADS, VALUE_HEADS, HEAD_SIZE, CONV_WIDTH = 16, 32, 128, 4
QUERY_HEADS, KV_HEADS, ATTENTION_HEAD_SIZE, CACHED_TOKENS = 16, 8, 64, 1024
CHAIN_LENGTH = 4
"""Longer inputs to the delta ops are batches of chains of this many tokens."""
MAX_DELTA_TOKENS = 256
"""Each token has a 2 MB snapshot."""

_DELTA_OPS = "conv_chain state_chain rollback"
_HYPER_OPS = "split head_weights collapse split_collapse enter expand expand_enter matmul_expand"
OPS = ["route", "rms_norm", "rope", "scaled_dot_product_attention"]
OPS += [f"delta.{name}" for name in _DELTA_OPS.split()]
OPS += [f"hyper.{name}" for name in _HYPER_OPS.split()]

Case = tuple[mx.array, Callable[[mx.array], Any], Callable[[mx.array], Any]]
"""The input that the previous op produces in a model, the op, and its baseline."""


def create_case(op: str, shape: Shape, token_count: int, dtype: mx.Dtype = mx.bfloat16) -> Case:
    """Arrays are lazy, so the cases that are not returned cost nothing."""
    mx.random.seed(token_count)
    if op == "route":
        logits = _draw_normal(token_count, shape.num_experts, dtype=dtype)
        return logits, lambda x: route(x, shape.top_k), partial(_route_unfused, k=shape.top_k)
    family, _, name = op.rpartition(".")
    factories = {
        "": _create_attention_cases,
        "delta": _create_delta_cases,
        "hyper": _create_hyper_cases,
    }
    return factories[family](token_count, dtype)[name]


def _draw_normal(*shape: int, dtype: mx.Dtype = mx.float32) -> mx.array:
    return mx.random.normal(shape, dtype)


def _route_unfused(logits: mx.array, k: int) -> tuple[mx.array, mx.array]:
    gates = mx.softmax(logits, axis=-1, precise=True)
    ids = mx.argpartition(gates, kth=-k, axis=-1)[..., -k:]
    scores = mx.take_along_axis(gates, ids, axis=-1)
    return ids, scores / scores.sum(-1, keepdims=True)


def _create_attention_cases(token_count: int, dtype: mx.Dtype) -> dict[str, Case]:
    size, base, scale = ATTENTION_HEAD_SIZE, 10000, ATTENTION_HEAD_SIZE**-0.5
    q = _draw_normal(1, QUERY_HEADS, token_count, size, dtype=dtype)
    k, v = (
        _draw_normal(1, KV_HEADS, CACHED_TOKENS + token_count, size, dtype=dtype) for _ in range(2)
    )
    weight = _draw_normal(QUERY_HEADS * size, dtype=dtype)
    frequencies = mx.array([base ** (-i / size) for i in range(0, size, 2)])
    return {
        "rms_norm": (
            _draw_normal(token_count, weight.size, dtype=dtype),
            lambda x: layers.rms_norm(x, weight),
            lambda x: mx.fast.rms_norm(x, weight, 1e-6),
        ),
        "rope": (
            q,
            lambda x: attention.rope(x, CACHED_TOKENS, frequencies),
            lambda x: mx.fast.rope(
                x, size, traditional=False, base=base, scale=1, offset=CACHED_TOKENS
            ),
        ),
        "scaled_dot_product_attention": (
            q,
            lambda x: attention.scaled_dot_product_attention(x, k, v, causal=True),
            lambda x: mx.fast.scaled_dot_product_attention(x, k, v, scale=scale, mask="causal"),
        ),
    }


def _create_delta_cases(token_count: int, dtype: mx.Dtype) -> dict[str, Case]:
    tokens = batch_size, length = -(-token_count // CHAIN_LENGTH), min(token_count, CHAIN_LENGTH)
    key_width, scale = KEY_HEADS * HEAD_SIZE, HEAD_SIZE**-0.5
    channels = 2 * key_width + VALUE_HEADS * HEAD_SIZE
    weight = _draw_normal(channels, CONV_WIDTH, dtype=dtype)
    window = _draw_normal(batch_size, CONV_WIDTH - 1, channels, dtype=dtype)
    q, k = (_draw_normal(*tokens, KEY_HEADS, HEAD_SIZE) * scale for _ in range(2))
    decay, beta = (mx.sigmoid(_draw_normal(*tokens, VALUE_HEADS)) for _ in range(2))
    initial = _draw_normal(batch_size, VALUE_HEADS, HEAD_SIZE, HEAD_SIZE)
    snapshots = _draw_normal(*tokens, *initial.shape[1:])
    z = _draw_normal(*tokens, VALUE_HEADS, HEAD_SIZE, dtype=dtype)
    norm_weight, sequences = _draw_normal(HEAD_SIZE, dtype=dtype), mx.arange(batch_size)
    conv_weight, scaled, is_cpu = weight[..., None], q * scale, mx.default_device() == mx.cpu
    step = gated_delta.gated_delta_ops if is_cpu else gated_delta.gated_delta_kernel

    def run_conv(x: mx.array) -> tuple[mx.array, ...]:
        history = mx.concatenate([window, x], 1)
        out = nn.silu(mx.conv1d(history, conv_weight, groups=channels))
        *qk, v = mx.split(out, [key_width, 2 * key_width], -1)
        heads = (mx.unflatten(a, -1, (KEY_HEADS, HEAD_SIZE)) for a in qk)
        normalized = (mx.fast.rms_norm(a, None, 1e-6 / HEAD_SIZE) * scale for a in heads)
        windows = mx.stack([history[:, t + 1 : t + CONV_WIDTH] for t in range(length)], 1)
        return mx.concatenate([*(a.flatten(2) for a in normalized), v], -1), windows

    def run_recurrence(v: mx.array) -> tuple[mx.array, ...]:
        """One call per token, since mlx-lm's op returns only the last state."""
        outputs, states = [], [initial]
        for t in range(length):
            y, state = step(*(a[:, t : t + 1] for a in (scaled, k, v, decay, beta)), states[-1])
            outputs.append(y)
            states.append(state)
        y = mx.fast.rms_norm(mx.concatenate(outputs, 1), norm_weight, 1e-6)
        return precise_swiglu(z, z, y), mx.stack(states[1:], 1)

    def run_rollback(keep: mx.array) -> mx.array:
        kept = snapshots[sequences, mx.maximum(keep - 1, 0)]
        return mx.where(keep.reshape(-1, 1, 1, 1) > 0, kept, initial)

    def conv_chain(x: mx.array) -> Any:
        return delta.conv_chain(x, weight, window, key_heads=KEY_HEADS, key_dim=HEAD_SIZE)

    def state_chain(v: mx.array) -> Any:
        return delta.state_chain(q, k, v, decay, beta, initial, z=z, norm_weight=norm_weight)

    keep = (sequences + 1) % (length + 1)
    return {
        "conv_chain": (_draw_normal(*tokens, channels, dtype=dtype), conv_chain, run_conv),
        "state_chain": (_draw_normal(*z.shape), state_chain, run_recurrence),
        "rollback": (keep, partial(delta.rollback, initial, snapshots), run_rollback),
    }


def _create_hyper_cases(token_count: int, dtype: mx.Dtype) -> dict[str, Case]:
    n, size = STREAM_COUNT, STREAM_COUNT * (STREAM_COUNT + 2)
    streams = _draw_normal(1, token_count, n, WIDTH, dtype=dtype)
    out, shared = (_draw_normal(1, token_count, w, dtype=dtype) for w in (WIDTH, SHARED_WIDTH))
    mix, norm_weight = _draw_normal(1, token_count, size), _draw_normal(WIDTH, dtype=dtype)
    mix_weight = _draw_normal(size, n * WIDTH) * (n * WIDTH) ** -0.5
    scale, base, head_scale, head_base = map(_draw_normal, (3, size, 1, n))
    sections, eps = mx.array([0] * n + [1] * n + [2] * n**2), mx.array([1e-6])
    pre, post, comb = hyper.split(mix, scale, base)
    expansion, entry = (streams, post, comb), (Projection(mix_weight), scale, base)
    down = Experts.synthetic(WIDTH, SHARED_WIDTH, 1, bits=8, group_size=32).down
    down_arrays = [array[0] for array in down.arrays.values()]

    def split(mix: mx.array) -> tuple[mx.array, ...]:
        pre, post, comb = mx.split(mix * scale[sections] + base, [n, 2 * n], -1)
        comb = mx.softmax(mx.unflatten(comb, -1, (n, n)), axis=-1) + 1e-6
        comb = deepseek_v41._sinkhorn(comb, iters=20, eps=eps)
        return mx.sigmoid(pre) + 1e-6, 2 * mx.sigmoid(post), comb

    def split_collapse(mix: mx.array, streams: mx.array) -> tuple[mx.array, ...]:
        y = deepseek_v41._collapse(streams, (parts := split(mix))[0])
        return y, mx.fast.rms_norm(y, norm_weight, 1e-6), *parts

    def enter(streams: mx.array) -> tuple[mx.array, ...]:
        flat = mx.fast.rms_norm(streams.flatten(2).astype(mx.float32), None, 1e-6)
        return split_collapse(flat @ mix_weight.T, streams)

    def expand(out: mx.array) -> mx.array:
        return deepseek_v41._expand(out, *expansion)

    def matmul_expand(x: mx.array) -> tuple[mx.array, mx.array]:
        y = mx.quantized_matmul(x, *down_arrays, **down.format.keywords)
        return expand(y + out), y

    return {
        "split": (mix, lambda x: hyper.split(x, scale, base), split),
        "head_weights": (
            pre,
            lambda x: hyper.head_weights(x, head_scale, head_base),
            lambda x: mx.sigmoid(x * head_scale + head_base) + 1e-6,
        ),
        "collapse": (
            streams,
            lambda x: hyper.collapse(x, pre, norm_weight=norm_weight),
            lambda x: mx.fast.rms_norm(deepseek_v41._collapse(x, pre), norm_weight, 1e-6),
        ),
        "split_collapse": (
            streams,
            lambda x: hyper.split_collapse(mix, x, scale, base, norm_weight=norm_weight),
            partial(split_collapse, mix),
        ),
        "enter": (streams, lambda x: hyper.enter(x, *entry, norm_weight=norm_weight), enter),
        "expand": (out, lambda x: hyper.expand(x, *expansion), expand),
        "expand_enter": (
            out,
            lambda x: hyper.expand_enter(x, *expansion, *entry, norm_weight=norm_weight),
            lambda x: (expanded := expand(x), *enter(expanded)),
        ),
        "matmul_expand": (
            shared,
            lambda x: hyper.matmul_expand(x, down, *expansion, add=out),
            matmul_expand,
        ),
    }
