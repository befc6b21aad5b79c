"""The public functions. Each has one `torch.library` operator; see `dispatch`."""

from cuda_moe.ops.attention import cached_attention, rope, scaled_dot_product_attention
from cuda_moe.ops.layers import linear, moe_block, rms_norm
from cuda_moe.ops.moe import (
    add_shared,
    dequantize,
    down_accumulate,
    expert_outputs,
    fused_moe,
    fused_moe_slots,
    fused_moe_staged,
    reduce_pairs,
)
from cuda_moe.ops.routing import route
from cuda_moe.ops.schema import AnyExperts

__all__ = [
    "AnyExperts",
    "add_shared",
    "cached_attention",
    "dequantize",
    "down_accumulate",
    "expert_outputs",
    "fused_moe",
    "fused_moe_slots",
    "fused_moe_staged",
    "linear",
    "moe_block",
    "reduce_pairs",
    "rms_norm",
    "rope",
    "route",
    "scaled_dot_product_attention",
]
