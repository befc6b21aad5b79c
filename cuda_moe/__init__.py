"""Fused, quantized Mixture-of-Experts layers for PyTorch on NVIDIA GPUs."""

import importlib.util
import sys
from typing import TYPE_CHECKING

if importlib.util.find_spec("torch") is None:
    raise ImportError(
        "cuda_moe needs torch. From the project's directory, run: pip install '.[cuda]'"
    )

from cuda_moe import nn
from cuda_moe.backends.cuda.heuristics import assume_constant_weights
from cuda_moe.offload.store import ExpertStore
from cuda_moe.ops import (
    add_shared,
    cached_attention,
    delta,
    dequantize,
    down_accumulate,
    expert_outputs,
    fused_moe,
    fused_moe_slots,
    fused_moe_staged,
    hyper,
    linear,
    moe_block,
    reduce_pairs,
    rms_norm,
    rope,
    route,
    scaled_dot_product_attention,
)
from cuda_moe.weights import Experts, Projection, quantize
from moe_core import Activation
from moe_core.lazy_imports import create_lazy_getattr
from moe_core.version import __version__

# As with `os.path`, this makes `from cuda_moe.hyper import enter` work.
sys.modules.update({f"{__name__}.delta": delta, f"{__name__}.hyper": hyper})

if TYPE_CHECKING:
    from cuda_moe.hf import MoeConfig, load, patch  # noqa: F401
else:
    # transformers is slow to import, and the ops do not need it.
    __getattr__ = create_lazy_getattr(
        __name__, dict.fromkeys(("MoeConfig", "load", "patch"), "cuda_moe.hf")
    )

__all__ = [
    "Activation",
    "ExpertStore",
    "Experts",
    "Projection",
    "__version__",
    "add_shared",
    "assume_constant_weights",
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
    "nn",
    "quantize",
    "reduce_pairs",
    "rms_norm",
    "rope",
    "route",
    "scaled_dot_product_attention",
]
