"""The definition of every op: NumPy arrays in, float64 out. Optimized for readability."""

from moe_core.reference import delta, hyper
from moe_core.reference.attention import cached_attention, rope, scaled_dot_product_attention
from moe_core.reference.layers import linear, moe_block, rms_norm
from moe_core.reference.moe import (
    activate,
    add_shared,
    down_accumulate,
    expert_outputs,
    fused_moe,
    fused_moe_slots,
    fused_moe_staged,
    reduce_pairs,
)
from moe_core.reference.routing import route
from moe_core.reference.weights import Experts, Projection, dequantize

__all__ = [
    "Experts",
    "Projection",
    "activate",
    "add_shared",
    "cached_attention",
    "delta",
    "dequantize",
    "down_accumulate",
    "expert_outputs",
    "fused_moe",
    "fused_moe_slots",
    "fused_moe_staged",
    "hyper",
    "linear",
    "moe_block",
    "reduce_pairs",
    "rms_norm",
    "rope",
    "route",
    "scaled_dot_product_attention",
]
