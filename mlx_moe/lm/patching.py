"""Replaces a model's modules with fused ones, in place."""

import mlx.core as mx
import mlx.nn as nn

from mlx_moe.lm.generation import install_generation_hook
from mlx_moe.lm.modules.block import FusedBlock
from mlx_moe.lm.modules.decoder import FusedDecoderLayer
from mlx_moe.lm.modules.delta import Qwen3NextLayer, Qwen35Layer
from mlx_moe.lm.modules.fast_ops import FusedFastOps
from mlx_moe.lm.modules.hyper import HyperLayer
from mlx_moe.lm.modules.linear import (
    FusedEmbedding,
    FusedFloatEmbedding,
    FusedFloatLinear,
    FusedLinear,
)
from mlx_moe.lm.modules.switch import FusedSwitch
from mlx_moe.lm.saving import install_save_hooks
from moe_core.arrays import check_instance
from moe_core.integration.patch_report import PatchReport
from moe_core.integration.replacement import replace_modules

REPLACEMENTS = (FusedBlock, FusedSwitch, HyperLayer, Qwen35Layer, Qwen3NextLayer)
CPU_REPLACEMENTS = (
    FusedLinear,
    FusedEmbedding,
    FusedFloatLinear,
    FusedFloatEmbedding,
    FusedFastOps,
)
"""MLX's dense layers and `mx.fast` are slow only on the CPU."""


def patch(model: nn.Module) -> PatchReport:
    """Makes every supported module of an mlx-lm model use the fused ops, in place.

    Parameters keep their names and are not evaluated. Each module whose code is replaced must first
    match its replacement on small random weights. Calling `patch` again changes nothing.

    Args:
        model: An mlx-lm model, or any `mlx.nn.Module` that contains its layers.

    Returns:
        A report whose `replaced` maps module paths to upstream class names, and whose `skipped`
        maps the paths of unsupported modules to the reason.

    Raises:
        TypeError: If `model` is not an `mlx.nn.Module`.

    Example:
        >>> from mlx_lm.models.switch_layers import SwitchGLU
        >>> print(mlx_moe.patch(SwitchGLU(64, 128, num_experts=4)))
        Replaced 1 SwitchGLU.
    """
    check_instance("patch", "model", model, nn.Module)
    install_save_hooks()
    report = PatchReport()
    modules = sorted(model.named_modules(), key=lambda item: item[0])
    replace_modules(modules, REPLACEMENTS, report)
    if mx.default_device() == mx.cpu:
        install_generation_hook()
        replace_modules(modules, CPU_REPLACEMENTS, report)
        replace_modules(modules, [FusedDecoderLayer], report)  # It uses its replaced children.
    return report
