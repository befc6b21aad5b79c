"""What `mlx_moe` and `cuda_moe` share: formats, activations, validation and the reference."""

from moe_core.activations import Activation
from moe_core.formats import QUANTIZED_FORMATS, Format

__all__ = ["QUANTIZED_FORMATS", "Activation", "Format"]
