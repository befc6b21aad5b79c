"""The expert ops in float64 torch code, with the reference's signatures and none of its code.

The pure Python wheel runs CPU tensors through the reference, so that backend needs another oracle.
"""

import numpy as np
import torch
from torch.nn import functional

from moe_core import Activation

_E2M1_MAGNITUDES = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
_E2M1 = torch.tensor([sign * m for sign in (1, -1) for m in _E2M1_MAGNITUDES]).double()
_E4M3 = torch.arange(256).byte().view(torch.float8_e4m3fn).double()


def _to_tensor(array, dtype=np.float64):
    return None if array is None else torch.from_numpy(np.array(array).astype(dtype, order="C"))


def _decode_weights(projection):
    if projection.scales is None:
        return _to_tensor(projection.weight)
    words = _to_tensor(projection.weight, np.int64)
    first_bits = torch.arange(projection.input_dims) * projection.bits
    word_indices, shifts = first_bits // 32, first_bits % 32
    # A code can straddle two words.
    words = words | (words.roll(-1, -1) & 0xFF) << 32
    codes = words[..., word_indices] >> shifts & (1 << projection.bits) - 1
    scales = _to_tensor(projection.scales).repeat_interleave(projection.group_size, -1)
    match projection.mode:
        case "affine":
            offsets = _to_tensor(projection.biases).repeat_interleave(projection.group_size, -1)
            return codes * scales + offsets
        case "fp8":
            return _E4M3[codes] * scales
        case "mxfp4":
            return _E2M1[codes] * 2 ** (scales - 127)
        case "mxfp8":
            return _E4M3[codes] * 2 ** (scales - 127)
        case "nvfp4":
            weights, maximum = _E2M1[codes] * _E4M3[scales.long()], projection.global_scale
            if maximum is None:
                return weights
            return weights * _to_tensor(maximum)[..., None, None] / (6 * 448)


def _apply_experts(rows, ids, projection):
    """`rows` is `[..., K]` and `ids` is `[...]`. An id out of range gives zeros."""
    shape = projection.num_experts, projection.output_dims
    weights, bias = _decode_weights(projection).reshape(*shape, -1), _to_tensor(projection.bias)
    out = rows.new_zeros(*ids.shape, shape[1])
    for expert in ids.unique().tolist():
        if 0 <= expert < shape[0]:
            expert_bias = None if bias is None else bias.reshape(shape)[expert]
            mask = ids == expert
            out[mask] = functional.linear(rows[mask], weights[expert], expert_bias)
    return out


def _apply_activation(gate, up, activation):
    limit = activation.limit or torch.inf
    function = {
        "silu": lambda g: functional.silu(activation.alpha * g) / activation.alpha,
        "gelu": functional.gelu,
        "gelu_tanh": lambda g: functional.gelu(g, approximate="tanh"),
        "relu": functional.relu,
        "relu2": lambda g: functional.relu(g).square(),
    }[activation.kind]
    if gate is None:
        return function(up.clamp(max=limit))
    return function(gate.clamp(max=limit)) * (up.clamp(-limit, limit) + activation.up_offset)


def _sum_valid_pairs(pairs, scores, ids, expert_count):
    is_valid = (ids >= 0) & (ids < expert_count)
    return (pairs * _to_tensor(scores)[..., None]).where(is_valid[..., None], 0).sum(-2).numpy()


def dequantize(projection):
    return _decode_weights(projection).numpy()


def linear(x, projection):
    return _apply_experts(_to_tensor(x), torch.zeros(x.shape[:-1]).long(), projection).numpy()


def expert_outputs(x, ids, experts):
    ids = _to_tensor(ids, np.int64)
    rows = _to_tensor(x).unsqueeze(-2).expand(*ids.shape, experts.hidden)
    gate, up = (p and _apply_experts(rows, ids, p) for p in (experts.gate, experts.up))
    hidden = _apply_activation(gate, up, experts.activation)
    return _apply_experts(hidden, ids, experts.down).numpy()


def reduce_pairs(pairs, scores, *, bias=None, ids=None):
    ids = _to_tensor(np.zeros(scores.shape) if ids is None else ids, np.int64)
    if bias is None:
        return _sum_valid_pairs(_to_tensor(pairs), scores, ids, torch.inf)
    biased = _to_tensor(pairs) + _to_tensor(bias)[ids % len(bias)]
    return _sum_valid_pairs(biased, scores, ids, len(bias))


def down_accumulate(gate_out, up_out, ids, scores, down, activation=Activation()):
    ids = _to_tensor(ids, np.int64)
    hidden = _apply_activation(_to_tensor(gate_out), _to_tensor(up_out), activation)
    return _sum_valid_pairs(_apply_experts(hidden, ids, down), scores, ids, down.num_experts)


def add_shared(routed, shared_out, *, x=None, gate_weight=None):
    gate = 1
    if gate_weight is not None:
        gate = (_to_tensor(x) * _to_tensor(gate_weight)).sum(-1, keepdim=True).sigmoid()
    return (_to_tensor(routed) + gate * _to_tensor(shared_out)).numpy()


def fused_moe(x, ids, scores, experts, *, shared=None, shared_gate=None):
    pairs = _to_tensor(expert_outputs(x, ids, experts))
    routed = _sum_valid_pairs(pairs, scores, _to_tensor(ids, np.int64), experts.num_experts)
    if shared is None:
        return routed
    shared_out = expert_outputs(x, np.zeros((*x.shape[:-1], 1)), shared).squeeze(-2)
    return add_shared(routed, shared_out, x=x, gate_weight=shared_gate)
