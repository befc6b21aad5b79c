"""The transformers integration. Importing it registers the experts implementation and quantizer."""

from cuda_moe.hf.generation import generate
from cuda_moe.hf.loading.model import load
from cuda_moe.hf.loading.quantizer import MoeConfig
from cuda_moe.hf.modules.patching import patch

__all__ = ["MoeConfig", "generate", "load", "patch"]
