"""The mlx-lm integration."""

from mlx_moe.lm import compat  # noqa: F401  First, so that a failing mlx-lm explains itself.

# isort: split
from mlx_moe.lm.loading.loader import load
from mlx_moe.lm.patching import PatchReport, patch

__all__ = ["PatchReport", "load", "patch"]
