"""The expert ops, for E experts with hidden size H and intermediate size I, and top-k routing.

"Float" means bfloat16, float16 or float32. An id outside `[0, E)` contributes nothing.
"""

from collections.abc import Callable
from functools import partial

import mlx.core as mx

from mlx_moe import parallel
from mlx_moe.devices import Stream
from mlx_moe.offload import execution
from mlx_moe.ops.dispatch import call_op
from mlx_moe.weights import Experts, Projection
from moe_core import Activation
from moe_core.offload.layer import StoreLayer
from moe_core.parallel import Shard

AnyExperts = Experts | StoreLayer | Shard


def fused_moe(
    x: mx.array,
    ids: mx.array,
    scores: mx.array,
    experts: AnyExperts,
    *,
    shared: Experts | None = None,
    shared_gate: mx.array | None = None,
    out_dtype: mx.Dtype | None = None,
    stream: Stream = None,
) -> mx.array:
    """Applies a Mixture-of-Experts layer, and returns `[..., H]` in `out_dtype`.

    It is the sum over k of `scores * experts[ids](x)`, plus `sigmoid(x . shared_gate) * shared(x)`.

    Args:
        x: Float hidden states `[..., H]`.
        ids, scores: Integer top-k expert indices and float routing weights, `[..., k]`.
        experts: An `Experts`, or a layer of an `ExpertStore`.
        shared, shared_gate: An `Experts` with one shared expert, and its optional float gate `[H]`.
        out_dtype: The dtype of `x` by default, or float32 for the unrounded sum.
        stream: An MLX stream or device, or None for the default stream.

    Raises:
        TypeError, ValueError: A dtype or shape is invalid, or `shared_gate` lacks `shared`.

    Example:
        >>> experts, x = Experts.synthetic(64, 64, 8), mx.random.normal((3, 64))
        >>> y = fused_moe(x, *route(mx.random.normal((3, 8)), 2), experts)
    """
    return _select_runner(experts)("fused_moe", **locals())


def fused_moe_slots(
    x: mx.array,
    ids: mx.array,
    scores: mx.array,
    pool: Experts,
    slot_map: mx.array | None = None,
    *,
    out_dtype: mx.Dtype | None = None,
    stream: Stream = None,
) -> mx.array:
    """Returns `fused_moe`'s `[..., H]` for experts in a cache that the caller manages.

    Args:
        x, ids, scores, out_dtype: As in `fused_moe`.
        pool, slot_map: Expert `id` is `pool[slot_map[id]]`, or absent if the integer `[E]` has -1.
        stream: An MLX stream or device, or None for the default stream.

    Raises:
        TypeError, ValueError: A dtype or shape is invalid.

    Example:
        >>> pool, slot_map = Experts.synthetic(64, 64, 2), mx.array([1, -1, 0])
        >>> ids, scores = route(mx.random.normal((3, 3)), 2)
        >>> y = fused_moe_slots(mx.random.normal((3, 64)), ids, scores, pool, slot_map)
    """
    return call_op("fused_moe_slots", **locals())


def fused_moe_staged(
    x: mx.array,
    scores: mx.array,
    experts: Experts,
    *,
    out_dtype: mx.Dtype | None = None,
    stream: Stream = None,
) -> mx.array:
    """Returns `fused_moe`'s `[..., H]` for experts that are already gathered, one per pair.

    Args:
        x, scores, out_dtype: As in `fused_moe`.
        experts: Choice `s` of token `t` uses expert `t * k + s`.
        stream: An MLX stream or device, or None for the default stream.

    Raises:
        TypeError, ValueError: A dtype or shape is invalid, or there are more scores than experts.

    Example:
        >>> experts, x = Experts.synthetic(64, 64, 6), mx.random.normal((3, 64))
        >>> y = fused_moe_staged(x, mx.full((3, 2), 0.5), experts)
    """
    return call_op("fused_moe_staged", **locals())


def expert_outputs(
    x: mx.array,
    ids: mx.array,
    experts: AnyExperts,
    *,
    out_dtype: mx.Dtype | None = None,
    stream: Stream = None,
) -> mx.array:
    """Returns the unweighted output of each (token, expert) pair, `[..., k, H]` in `out_dtype`.

    This is the result of mlx-lm's `SwitchGLU`.

    Args:
        x, ids, experts, out_dtype: As in `fused_moe`.
        stream: An MLX stream or device, or None for the default stream.

    Raises:
        TypeError, ValueError: A dtype or shape is invalid.

    Example:
        >>> experts, x = Experts.synthetic(64, 64, 8), mx.random.normal((3, 64))
        >>> pairs = expert_outputs(x, mx.random.randint(0, 8, (3, 2)), experts)
    """
    return _select_runner(experts)("expert_outputs", **locals())


def reduce_pairs(
    pairs: mx.array,
    scores: mx.array,
    *,
    bias: mx.array | None = None,
    ids: mx.array | None = None,
    out_dtype: mx.Dtype | None = None,
    stream: Stream = None,
) -> mx.array:
    """Returns the sum over k of `scores * (pairs + bias[ids])`, `[..., H]`: the MoE combine step.

    Args:
        pairs, scores: Float expert outputs `[..., k, H]` and routing weights `[..., k]`.
        bias, ids: Float `[E, H]` and integers `[..., k]`. Without `bias`, negative ids are skipped.
        out_dtype: The dtype of `pairs` by default, or float32.
        stream: An MLX stream or device, or None for the default stream.

    Raises:
        TypeError, ValueError: A dtype or shape is invalid, or `bias` lacks `ids`.

    Example:
        >>> y = reduce_pairs(mx.random.normal((3, 2, 64)), mx.full((3, 2), 0.5))
    """
    return call_op("reduce_pairs", **locals())


def down_accumulate(
    gate_out: mx.array | None,
    up_out: mx.array,
    ids: mx.array,
    scores: mx.array,
    down: Projection,
    activation: Activation = Activation(),
    *,
    stream: Stream = None,
) -> mx.array:
    """Returns the sum over k of `scores * down[ids](activation(gate_out, up_out))`, in float32.

    Args:
        gate_out, up_out: Float `[..., k, I]`. `gate_out` is None for experts without gating.
        ids, scores: As in `fused_moe`.
        down, activation: A projection `[E, H, I]`, for a result `[..., H]`. SwiGLU by default.
        stream: An MLX stream or device, or None for the default stream.

    Raises:
        TypeError, ValueError: A dtype or shape is invalid.

    Example:
        >>> (gate, up), down = mx.ones((2, 3, 2, 64)), quantize(mx.random.normal((8, 32, 64)))
        >>> y = down_accumulate(gate, up, *route(mx.random.normal((3, 8)), 2), down)
    """
    return call_op("down_accumulate", **locals())


def add_shared(
    routed: mx.array,
    shared_out: mx.array,
    *,
    x: mx.array | None = None,
    gate_weight: mx.array | None = None,
    stream: Stream = None,
) -> mx.array:
    """Returns `routed + sigmoid(x . gate_weight) * shared_out`, in the dtype of `shared_out`.

    Args:
        routed, shared_out: Float outputs of the routed experts and the shared expert, `[..., H]`.
        x, gate_weight: Float `[..., H]` and `[H]`. Without them, the gate is 1.
        stream: An MLX stream or device, or None for the default stream.

    Raises:
        TypeError, ValueError: A dtype or shape is invalid, or only `x` or `gate_weight` is given.

    Example:
        >>> y = add_shared(mx.random.normal((3, 64)), mx.random.normal((3, 64)))
    """
    return call_op("add_shared", **locals())


def _select_runner(experts: AnyExperts) -> Callable[..., mx.array]:
    if isinstance(experts, Shard):
        return partial(parallel.run_sharded, _select_runner(experts.local))
    return execution.run_offloaded if isinstance(experts, StoreLayer) else call_op
