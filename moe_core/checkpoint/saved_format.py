"""The name and versions of the checkpoint format that `save_pretrained` and `convert` write.

Add a version when an older reader would misread the config or the tensors.
"""

from collections.abc import Mapping
from typing import Any

QUANT_METHOD = "cuda_moe"

FORMAT_VERSION = 1
"""From `save_pretrained`: transformers' module names, and formats that follow from the shapes."""
CONVERTED_VERSION = 2
"""From `convert`: the source checkpoint's tensor names, and a declared format for each layer."""


def check_format_version(settings: Mapping[str, Any], newest: int = CONVERTED_VERSION) -> None:
    """Raises `ValueError` if the quantization settings declare an unsupported `format_version`."""
    version = settings.get("format_version", FORMAT_VERSION)
    if type(version) is not int or not FORMAT_VERSION <= version <= newest:
        remedy = "Use cuda_moe.load" if version == CONVERTED_VERSION else "Upgrade mlx-moe-kernels"
        raise ValueError(
            f"[checkpoint] The checkpoint has format_version {version!r}, but this loader reads "
            f"none above {newest}. {remedy}."
        )
