"""Fused, quantized Mixture-of-Experts layers for MLX."""

import sys
from typing import TYPE_CHECKING

from mlx_moe import extension  # noqa: F401  First, since it diagnoses a broken install.

# isort: split
from mlx_moe import nn
from mlx_moe.devices import composition
from mlx_moe.ops import delta, hyper
from mlx_moe.ops.attention import cached_attention, rope, scaled_dot_product_attention
from mlx_moe.ops.layers import linear, moe_block, rms_norm
from mlx_moe.ops.moe import (
    add_shared,
    down_accumulate,
    expert_outputs,
    fused_moe,
    fused_moe_slots,
    fused_moe_staged,
    reduce_pairs,
)
from mlx_moe.ops.routing import route
from mlx_moe.weights import Experts, Projection, dequantize, quantize
from moe_core import Activation
from moe_core.lazy_imports import create_lazy_getattr
from moe_core.version import __version__

if TYPE_CHECKING:
    from mlx_moe.lm import load, patch
    from mlx_moe.offload.store import ExpertStore
else:
    # mlx-lm takes seconds to import, and the ops need neither it nor the store.
    __getattr__ = create_lazy_getattr(
        __name__,
        {"load": "mlx_moe.lm", "patch": "mlx_moe.lm", "ExpertStore": "mlx_moe.offload.store"},
    )

# As with `os.path`, this makes `from mlx_moe.hyper import enter` work.
sys.modules.update({f"{__name__}.delta": delta, f"{__name__}.hyper": hyper})

__all__ = [
    "Activation",
    "ExpertStore",
    "Experts",
    "Projection",
    "__version__",
    "add_shared",
    "cached_attention",
    "composition",
    "delta",
    "dequantize",
    "down_accumulate",
    "expert_outputs",
    "fused_moe",
    "fused_moe_slots",
    "fused_moe_staged",
    "hyper",
    "linear",
    "load",
    "moe_block",
    "nn",
    "patch",
    "quantize",
    "reduce_pairs",
    "rms_norm",
    "rope",
    "route",
    "scaled_dot_product_attention",
]
