"""The expert ops, for E experts with hidden size H and intermediate size I, and top-k routing.

"Float" means bfloat16, float16 or float32. An id outside `[0, E)` contributes nothing. Every op
also raises `ValueError` for mixed devices, and for an input that requires a gradient.
"""

from typing import Any

import torch
from torch import Tensor

from cuda_moe.ops.dispatch import Operator, OutputSpec
from cuda_moe.ops.schema import AnyExperts
from cuda_moe.parallel import run_sharded
from cuda_moe.weights import Experts, Projection, validator
from moe_core import Activation
from moe_core.parallel import Shard


def fused_moe(
    x: Tensor,
    ids: Tensor,
    scores: Tensor,
    experts: AnyExperts,
    *,
    shared: Experts | None = None,
    shared_gate: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Applies a Mixture-of-Experts layer, and returns `[..., H]` in `out_dtype`.

    It is the sum over k of `scores * experts[ids](x)`, plus `sigmoid(x . shared_gate) * shared(x)`.

    Args:
        x: Float hidden states `[..., H]`.
        ids, scores: Integer top-k expert indices and float routing weights, `[..., k]`.
        experts: An `Experts`, or a layer of an `ExpertStore`.
        shared, shared_gate: An `Experts` with one shared expert, and its optional float gate `[H]`.
        out_dtype: The dtype of `x` by default, or float32 for the unrounded sum.

    Raises:
        TypeError, ValueError: A dtype or shape is invalid, or `shared_gate` lacks `shared`.

    Example:
        >>> experts = Experts.synthetic(64, 64, 8, device="cpu")
        >>> y = fused_moe(torch.randn(3, 64), *route(torch.randn(3, 8), 2), experts)
    """
    if type(experts) is Shard:
        return run_sharded(_fused_moe, x, ids, scores, experts, shared, shared_gate, out_dtype)
    return _fused_moe.call(x, ids, scores, experts, shared, shared_gate, out_dtype)


def fused_moe_slots(
    x: Tensor,
    ids: Tensor,
    scores: Tensor,
    pool: Experts,
    slot_map: Tensor | None = None,
    *,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Returns `fused_moe`'s `[..., H]` for experts in a cache that the caller manages.

    Args:
        x, ids, scores, out_dtype: As in `fused_moe`.
        pool, slot_map: Expert `id` is `pool[slot_map[id]]`, or absent if the integer `[E]` has -1.

    Raises:
        TypeError, ValueError: A dtype or shape is invalid.

    Example:
        >>> pool, slot_map = Experts.synthetic(64, 64, 2, device="cpu"), torch.tensor([1, -1, 0])
        >>> y = fused_moe_slots(torch.randn(3, 64), *route(torch.randn(3, 3), 2), pool, slot_map)
    """
    return _fused_moe_slots.call(x, ids, scores, pool, slot_map, out_dtype)


def fused_moe_staged(
    x: Tensor, scores: Tensor, experts: Experts, *, out_dtype: torch.dtype | None = None
) -> Tensor:
    """Returns `fused_moe`'s `[..., H]` for experts that are already gathered, one per pair.

    Args:
        x, scores, out_dtype: As in `fused_moe`.
        experts: Choice `s` of token `t` uses expert `t * k + s`.

    Raises:
        TypeError, ValueError: A dtype or shape is invalid, or there are more scores than experts.

    Example:
        >>> experts = Experts.synthetic(64, 64, 6, device="cpu")
        >>> y = fused_moe_staged(torch.randn(3, 64), torch.rand(3, 2), experts)
    """
    return _fused_moe_staged.call(x, scores, experts, out_dtype)


def expert_outputs(
    x: Tensor, ids: Tensor, experts: AnyExperts, *, out_dtype: torch.dtype | None = None
) -> Tensor:
    """Returns the unweighted output of each (token, expert) pair, `[..., k, H]` in `out_dtype`.

    Args:
        x, ids, experts, out_dtype: As in `fused_moe`.

    Raises:
        TypeError, ValueError: A dtype or shape is invalid.

    Example:
        >>> experts = Experts.synthetic(64, 64, 8, device="cpu")
        >>> pairs = expert_outputs(torch.randn(3, 64), torch.randint(8, (3, 2)), experts)
    """
    if type(experts) is Shard:
        return run_sharded(_expert_outputs, x, ids, experts, out_dtype)
    return _expert_outputs.call(x, ids, experts, out_dtype)


def reduce_pairs(
    pairs: Tensor,
    scores: Tensor,
    *,
    bias: Tensor | None = None,
    ids: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Returns the sum over k of `scores * (pairs + bias[ids])`, `[..., H]`: the MoE combine step.

    Args:
        pairs, scores: Float expert outputs `[..., k, H]` and routing weights `[..., k]`.
        bias, ids: Float `[E, H]` and integers `[..., k]`. Without `bias`, negative ids are skipped.
        out_dtype: The dtype of `pairs` by default, or float32.

    Raises:
        TypeError, ValueError: A dtype or shape is invalid, or `bias` lacks `ids`.

    Example:
        >>> y = reduce_pairs(torch.randn(3, 2, 64), torch.rand(3, 2))
    """
    return _reduce_pairs.call(pairs, scores, bias, ids, out_dtype)


def down_accumulate(
    gate_out: Tensor | None,
    up_out: Tensor,
    ids: Tensor,
    scores: Tensor,
    down: Projection,
    activation: Activation = Activation(),
) -> Tensor:
    """Returns the sum over k of `scores * down[ids](activation(gate_out, up_out))`, in float32.

    Args:
        gate_out, up_out: Float `[..., k, I]`. `gate_out` is None for experts without gating.
        ids, scores: As in `fused_moe`.
        down, activation: A projection `[E, H, I]`, for a result `[..., H]`. SwiGLU by default.

    Raises:
        TypeError, ValueError: A dtype or shape is invalid.

    Example:
        >>> (gate, up), down = torch.randn(2, 3, 2, 64), quantize(torch.randn(8, 32, 64))
        >>> y = down_accumulate(gate, up, *route(torch.randn(3, 8), 2), down)
    """
    return _down_accumulate.call(gate_out, up_out, ids, scores, down, activation)


def add_shared(
    routed: Tensor,
    shared_out: Tensor,
    *,
    x: Tensor | None = None,
    gate_weight: Tensor | None = None,
) -> Tensor:
    """Returns `routed + sigmoid(x . gate_weight) * shared_out`, in the dtype of `shared_out`.

    Args:
        routed, shared_out: Float outputs of the routed experts and the shared expert, `[..., H]`.
        x, gate_weight: Float `[..., H]` and `[H]`. Without them, the gate is 1.

    Raises:
        TypeError, ValueError: A dtype or shape is invalid, or only `x` or `gate_weight` is given.

    Example:
        >>> y = add_shared(torch.randn(3, 64), torch.randn(3, 64))
    """
    return _add_shared.call(routed, shared_out, x, gate_weight)


def dequantize(projection: Projection) -> Tensor:
    """Returns the weights as float32 `[E, N, K]` or `[N, K]`, without the linear bias.

    Args:
        projection: Weights in any format.

    Raises:
        TypeError: `projection` is not a `Projection`.

    Example:
        >>> w = dequantize(quantize(torch.randn(32, 64)))
    """
    return _dequantize.call(projection, torch.float32)


def dequantize_to(projection: Projection, out_dtype: torch.dtype) -> Tensor:
    """`dequantize`, rounded to `out_dtype`."""
    return _dequantize.call(projection, out_dtype)


def _infer_moe(x: Tensor, out_dtype: Any, **_: Any) -> list[OutputSpec]:
    return [(x.shape, out_dtype or x.dtype)]


_fused_moe = Operator("fused_moe", fused_moe, _infer_moe)
_fused_moe_slots = Operator("fused_moe_slots", fused_moe_slots, _infer_moe)
_fused_moe_staged = Operator("fused_moe_staged", fused_moe_staged, _infer_moe)
_expert_outputs = Operator(
    "expert_outputs",
    expert_outputs,
    lambda x, ids, out_dtype, **_: [((*ids.shape, x.shape[-1]), out_dtype or x.dtype)],
)
_reduce_pairs = Operator(
    "reduce_pairs",
    reduce_pairs,
    lambda pairs, out_dtype, **_: [
        ((*pairs.shape[:-2], pairs.shape[-1]), out_dtype or pairs.dtype)
    ],
)
_down_accumulate = Operator(
    "down_accumulate",
    down_accumulate,
    lambda ids, down, **_: [((*ids.shape[:-1], down.shape[-2]), torch.float32)],
)
_add_shared = Operator(
    "add_shared", add_shared, lambda shared_out, **_: [(shared_out.shape, shared_out.dtype)]
)
_dequantize = Operator(
    "dequantize",
    dequantize_to,
    lambda projection, out_dtype: [(projection.shape, out_dtype)],
    check=lambda projection, out_dtype: validator.dequantize(projection),
)
