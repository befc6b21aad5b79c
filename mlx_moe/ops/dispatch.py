"""Validates a call and dispatches it to the extension. On Metal, the self-check runs first."""

import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import mlx.core as mx

from mlx_moe.devices import Stream, composition
from mlx_moe.extension import native
from mlx_moe.ops import self_check
from mlx_moe.weights import Experts, Projection, to_native_activation, validator

_METAL, _NONE = native.Backend.metal, native.Backend.none
_MAX_CACHED_KEYS = 4096
_BUILT_IN_METAL_OPS = {"rope", "scaled_dot_product_attention", "cached_attention"}
"""On Metal these run MLX's own kernels, which need no self-check."""

Arguments = dict[str, Any]
_Runner = Callable[[Arguments, Stream], Any]

_validated_keys: set[bytes] = set()


def call_op(op: str, stream: Stream, **arguments: Any) -> Any:
    """A public op passes its `locals()`: its parameters, in the order of its `Validator` method."""
    validate_call(op, arguments)
    return run_validated(op, stream, arguments)


def validate_call(op: str, arguments: Arguments) -> None:
    """Validation takes longer than a small op, so it runs once per call key."""
    if (key := native.get_call_key(op, arguments)) not in _validated_keys:
        _VALIDATORS[op](**arguments)
        if len(_validated_keys) >= _MAX_CACHED_KEYS:
            _validated_keys.clear()
        if key:
            _validated_keys.add(key)


def run_validated(op: str, stream: Stream, arguments: Arguments) -> Any:
    """Runs `op` on arguments that are validated, or derived from validated ones."""
    if stream is not None and not isinstance(stream, Stream):
        raise TypeError(f"[{op}] stream must be an MLX stream or device but is {stream!r}.")
    run, backend = _RUNNERS[op], native.get_backend(stream)
    if backend is _METAL and op not in _BUILT_IN_METAL_OPS:
        if not self_check.verify_kernel(op, lambda **sample: run(sample, stream), arguments):
            with composition():
                return run(arguments, stream)
    elif backend is _NONE:
        _warn_about_fallback()
    return run(arguments, stream)


@cache
def _warn_about_fallback() -> None:
    warnings.warn(
        "mlx_moe has no kernels for this device and falls back to built-in MLX ops.",
        stacklevel=5,
    )


def _run_moe(
    x: mx.array,
    stream: Stream,
    out_dtype: mx.Dtype | None,
    ids: mx.array | None = None,
    scores: mx.array | None = None,
    experts: Experts | None = None,
    pool: Experts | None = None,
    slot_map: mx.array | None = None,
    shared: Experts | None = None,
    shared_gate: mx.array | None = None,
) -> mx.array:
    if ids is None and scores is not None:
        ids = mx.arange(scores.size, stream=stream).reshape(scores.shape, stream=stream)
    routed, shared = (e and e.native for e in (experts or pool, shared))
    return native.moe(x, ids, scores, routed, slot_map, shared, shared_gate, out_dtype, stream)


def _run_down_accumulate(*values: Any) -> mx.array:
    *arrays, down, activation, stream = values
    return native.down_accumulate(*arrays, down.native, to_native_activation(activation), stream)


def _run_route(logits: mx.array, k: int, scoring: str, *rest: Any) -> tuple[mx.array, ...]:
    return tuple(native.route(logits, k, _SCORINGS[scoring], *rest))


def _run_moe_block(
    x: mx.array, router: Projection, experts: Experts, k: int, scoring: str, *rest: Any
) -> mx.array:
    routing, shared = (k, _SCORINGS[scoring], *rest[:6]), rest[6] and rest[6].native
    return native.moe_block(x, router.native, experts.native, *routing, shared, *rest[7:])


def _run_enter(
    output_index: int | slice,
    stream: Stream,
    out: mx.array | None = None,
    post: mx.array | None = None,
    comb: mx.array | None = None,
    add: mx.array | None = None,
    streams: mx.array | None = None,
    mix: mx.array | None = None,
    projection: Projection | None = None,
    scale: mx.array | None = None,
    base: mx.array | None = None,
    weights: mx.array | None = None,
    norm_weight: mx.array | None = None,
    iters: int = 1,
    eps: float = 0,
    norm_eps: float = 0,
) -> Any:
    """`output_index` selects from the new streams, the sum, its RMSNorm, pre, post and comb."""
    operands = streams, mix, projection and projection.native, scale, base, weights, norm_weight
    outputs = native.enter(out, post, comb, add, *operands, iters, eps, norm_eps, stream)
    return tuple(outputs)[output_index]


def _run_collapse(**arguments: Any) -> mx.array:
    return _run_enter(1 if arguments["norm_weight"] is None else 2, **arguments)


def _run_matmul_expand(x: mx.array, projection: Projection, *rest: Any) -> tuple[mx.array, ...]:
    return tuple(native.expand(x, projection.native, *rest))


def _run_repeat(x: mx.array, n: int, stream: Stream) -> mx.array:
    # Unlike broadcast_to, this records no token count, so it works with shapeless compilation.
    column = mx.zeros((n, 1), stream=stream)
    return mx.broadcast_arrays(mx.expand_dims(x, -2, stream=stream), column, stream=stream)[0]


def _wrap_positional(function: Callable[..., Any]) -> _Runner:
    """Faster than `_wrap_keyword`, which copies the arguments."""
    return lambda arguments, stream: function(*arguments.values(), stream)


def _wrap_keyword(function: Callable[..., Any], *leading: Any) -> _Runner:
    return lambda arguments, stream: function(*leading, **arguments, stream=stream)


def _wrap_chain(function: Callable[..., Any], needs_snapshots: bool) -> _Runner:
    return lambda arguments, stream: tuple(function(*arguments.values(), needs_snapshots, stream))


_SCORINGS = dict(native.Scoring.__members__)

_RUNNERS: dict[str, _Runner] = {
    "route": _wrap_positional(_run_route),
    "fused_moe": _wrap_keyword(_run_moe),
    "fused_moe_slots": _wrap_keyword(_run_moe),
    "fused_moe_staged": _wrap_keyword(_run_moe),
    "expert_outputs": _wrap_keyword(_run_moe),
    "down_accumulate": _wrap_positional(_run_down_accumulate),
    "reduce_pairs": _wrap_positional(native.reduce_pairs),
    "add_shared": _wrap_positional(native.add_shared),
    "linear": _wrap_positional(
        lambda x, projection, *rest: native.linear(x, projection.native, *rest)
    ),
    "rms_norm": _wrap_positional(native.rms_norm),
    "moe_block": _wrap_positional(_run_moe_block),
    "rope": _wrap_positional(native.rope),
    "scaled_dot_product_attention": _wrap_positional(native.attention),
    "cached_attention": _wrap_positional(lambda *values: tuple(native.cached_attention(*values))),
    "delta.conv_chain": _wrap_chain(native.conv_chain, needs_snapshots=True),
    "delta.state_chain": _wrap_chain(native.state_chain, needs_snapshots=True),
    "delta.rollback": _wrap_positional(native.rollback),
    "hyper.repeat": _wrap_positional(_run_repeat),
    "hyper.split": _wrap_keyword(_run_enter, slice(3, None)),
    "hyper.head_weights": _wrap_positional(native.head_weights),
    "hyper.collapse": _wrap_keyword(_run_collapse),
    "hyper.split_collapse": _wrap_keyword(_run_enter, slice(1, None)),
    "hyper.enter": _wrap_keyword(_run_enter, slice(1, None)),
    "hyper.expand_enter": _wrap_keyword(_run_enter, slice(None)),
    "hyper.expand": _wrap_positional(lambda out, *rest: native.expand(out, None, *rest)[0]),
    "hyper.matmul_expand": _wrap_positional(_run_matmul_expand),
    # For mlx_moe.lm on the CPU: only the final state of a chain.
    "lm.conv_chain": _wrap_chain(native.conv_chain, needs_snapshots=False),
    "lm.state_chain": _wrap_chain(native.state_chain, needs_snapshots=False),
}
_VALIDATORS = {op: getattr(validator, op.rpartition(".")[2]) for op in _RUNNERS}
