"""Lossless converters from other libraries' quantized checkpoints to MLX's weight layout.

A dialect is a checkpoint's quantization method (`quant_method`), such as AWQ, GPTQ or ModelOpt.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from moe_core.arrays import format_choices
from moe_core.checkpoint.saved_format import check_format_version
from moe_core.checkpoint.text_files import read_json_object
from moe_core.dialects.base import Dialect, Settings, get_section
from moe_core.dialects.compressed_tensors import CompressedTensors
from moe_core.dialects.fp4 import GptOss, ModelOpt
from moe_core.dialects.fp8 import Fp8
from moe_core.dialects.gguf import Gguf
from moe_core.dialects.gptq import Gptq
from moe_core.dialects.integers import Awq
from moe_core.dialects.mlx import Mlx, Saved

__all__ = ["UNUSED_SUFFIXES", "Dialect", "dialect_of", "get_quantization_method", "read_config"]


def _create_auto_round(settings: Settings) -> Dialect:
    """AutoRound writes the tensors of the library that its `packing_format` names."""
    packing = settings.get("packing_format") or settings.get("backend") or "auto_round:auto_gptq"
    common = {key: value for key, value in settings.items() if key != "version"}
    match str(packing).removeprefix("auto_round:"):
        case "auto_gptq" | "gptq:exllamav2":
            return Gptq(common)
        case "auto_round" | "gptqmodel":  # Its zero points are not decremented.
            return Gptq(common | {"checkpoint_format": "gptq_v2"})
        case "auto_awq":
            return Awq(common)
        case "llm_compressor" | "fp8" | "fp8_static":
            return CompressedTensors(common)
    raise ValueError(f"[checkpoint] auto-round with packing_format {packing!r} is not supported.")


_CLASSES = (Dialect, Mlx, Saved, GptOss, Fp8, ModelOpt, CompressedTensors, Awq, Gptq, Gguf)
_DIALECTS: dict[str, Callable[[Settings], Dialect]] = {cls.name: cls for cls in _CLASSES}
_DIALECTS |= {"mxfp8": Fp8, "auto-round": _create_auto_round}

UNUSED_SUFFIXES = frozenset(Fp8.unused_suffixes)
"""Every dialect's scales for activations and the KV cache, which are never quantized."""


def dialect_of(config: Mapping[str, Any]) -> Dialect:
    """Returns the converter for the quantization method that a model config declares.

    Args:
        config: The parsed config.json, as from `read_config`. The settings are taken from
            `quantization` (MLX), or else from `quantization_config` at the top level or in
            `text_config`.

    Returns:
        The dialect, whose `convert` takes one layer's tensors. Its `name` is "unquantized" if
        `config` has no quantization settings.

    Raises:
        ValueError: A setting has the wrong type, or the method or one of its settings has no
            lossless conversion.

    Example:
        >>> dialect_of({"quantization_config": {"quant_method": "awq", "group_size": 128}}).name
        'awq'
    """
    method, settings = get_quantization_method(config)
    if method not in _DIALECTS:
        raise ValueError(
            f"[checkpoint] The quantization method {method!r} has no lossless conversion. "
            f"The checkpoint must be {format_choices(list(_DIALECTS))}."
        )
    return _DIALECTS[method](settings)


def get_quantization_method(config: Mapping[str, Any]) -> tuple[str, Settings]:
    """Returns the name of the quantization method, supported or not, and its settings."""
    # mlx-lm's key comes first: its converter can leave the source's other key behind.
    if settings := get_section(config, "quantization"):
        return Mlx.name, settings
    text_config = get_section(config, "text_config")
    settings = get_section(config, "quantization_config") or get_section(
        text_config, "quantization_config"
    )
    if not settings:
        return Dialect.name, {}
    nested = get_section(settings, "quantization") or settings  # As in ModelOpt's own file.
    if "quant_algo" in nested:
        return ModelOpt.name, nested
    return str(settings.get("quant_method", "unnamed")).lower(), settings


def read_config(directory: str | Path) -> dict[str, Any]:
    """Reads a checkpoint's model config, including its quantization settings.

    Args:
        directory: The checkpoint directory.

    Returns:
        The parsed config.json. If that declares no quantization, ModelOpt's hf_quant_config.json,
        where present, is added as `quantization_config`.

    Raises:
        OSError: config.json is missing, or a file is not a UTF-8 JSON object.
        ValueError: A setting has the wrong type, or `format_version` is unsupported.

    Example:
        >>> dialect = dialect_of(read_config("path/to/model"))
    """
    config = read_json_object(Path(directory, "config.json"))
    modelopt_path = Path(directory, "hf_quant_config.json")
    if get_quantization_method(config)[0] == Dialect.name and modelopt_path.exists():
        config["quantization_config"] = read_json_object(modelopt_path)
    method, settings = get_quantization_method(config)
    if method in (Saved.name, Mlx.name):
        check_format_version(settings)
    return config
