"""gpt-oss's MXFP4 and ModelOpt's NVFP4, whose codes and scales already have MLX's layout."""

import numpy as np

from moe_core.arrays import FLOATS
from moe_core.dialects.base import Dialect, Settings, Tensors, get_section, pop_tensor
from moe_core.dialects.fp8 import Fp8, build_fp4_projection
from moe_core.formats import GLOBAL_SCALE_DIVISOR
from moe_core.reference import Projection

_MODELOPT_ALGORITHMS = (
    *("NVFP4", "W4A16_NVFP4", "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO"),
    *("FP8_BLOCK_SCALES", "MXFP8", "MIXED_PRECISION"),
)


class GptOss(Dialect):
    """Experts are stacked, and the rows of gate_up_proj stay interleaved."""

    name = "mxfp4"
    suffixes = ("blocks", "scales", "weight", "bias")
    quantized_suffixes = ("blocks", "scales")

    def _convert_quantized(
        self, tensors: Tensors, input_dims: int | None, layer: str
    ) -> Projection:
        blocks = pop_tensor(tensors, "blocks", ("uint8",), min_ndim=3)
        return build_fp4_projection(
            tensors, blocks.reshape(*blocks.shape[:-2], -1), "scales", "mxfp4"
        )


class ModelOpt(Fp8):
    name = "modelopt"
    quantized_suffixes = ("weight_scale_2", *Fp8.quantized_suffixes)
    suffixes = (*quantized_suffixes, "weight", "bias")

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        layers = get_section(settings, "quantized_layers")
        rules = {f"{layer}: ": get_section(layers, layer) for layer in layers}
        for prefix, rule in ({"": settings} | rules).items():
            algorithm = rule.get("quant_algo")
            self._check_setting(f"{prefix}quant_algo", algorithm, _MODELOPT_ALGORITHMS)
            if str(algorithm).endswith("NVFP4"):
                self._check_setting(f"{prefix}group_size", rule.get("group_size") or 16, (16,))
            if encoding := rule.get("weight_scale_encoding"):
                raise self._make_unsupported_error(f"{prefix}weight_scale_encoding {encoding!r}")

    def _convert_packed(self, tensors: Tensors, input_dims: int | None) -> Projection:
        codes = pop_tensor(tensors, "weight", ("uint8",))
        factor = pop_global_scales(tensors, "weight_scale_2", codes)
        return build_fp4_projection(
            tensors, codes, "weight_scale", "nvfp4", GLOBAL_SCALE_DIVISOR * factor
        )


def pop_global_scales(tensors: Tensors, suffix: str, codes: np.ndarray) -> np.ndarray:
    """Returns one float64 per matrix in `codes`. A single one is stored with shape () or (1,)."""
    values = pop_tensor(tensors, suffix, FLOATS, min_ndim=0)
    if values.size != np.prod(codes.shape[:-2]):
        raise ValueError(f"{suffix} has shape {values.shape}, which is not one value per matrix.")
    return values.astype(np.float64).reshape(codes.shape[:-2])
