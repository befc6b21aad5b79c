"""Builds an mlx-lm model from a config and tensors, and rejects what mlx-lm would misread."""

import os
import resource
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
from mlx_lm import utils

from mlx_moe.lm import compat
from mlx_moe.lm.compat import Arrays, Config
from mlx_moe.lm.loading import accounting
from mlx_moe.lm.loading.dialects import convert_weights, needs_conversion, read_array
from mlx_moe.lm.loading.layers import find_model_dtype, get_declared_formats, set_layer_formats
from mlx_moe.lm.modules.ernie import MODEL_OVERRIDES
from mlx_moe.lm.modules.linear import FusedQuantizedLinear
from moe_core.checkpoint.saved_format import CONVERTED_VERSION, QUANT_METHOD
from moe_core.dialects import dialect_of, get_quantization_method
from moe_core.dialects.base import get_section
from moe_core.formats import Format
from moe_core.integration.replacement import set_class
from moe_core.integration.source import Checkpoint

# With these, mlx-lm converts nothing itself, and infers each layer's format from its shapes.
_CONVERTED_SETTINGS = {"quantization": {"group_size": 64, "bits": 4}, "quantization_config": None}


def open_weights(checkpoint: Checkpoint) -> Arrays:
    """Returns lazy arrays. Each file stays open until all of its arrays are evaluated or freed."""
    tensors = checkpoint.tensors
    if not checkpoint.has_values:
        return {name: read_array(checkpoint, name) for name in tensors}
    paths = sorted({tensor.file.path for tensor in tensors.values()})
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if 0 <= limit < len(paths) + len(os.listdir("/dev/fd")):  # MLX would not name this cause.
        raise OSError(
            f"[load] The checkpoint's {len(paths)} weight files must be open at once, but the "
            f"limit on open files is {limit} (RLIMIT_NOFILE)."
        )
    weights: Arrays = {}
    for path in paths:
        try:
            weights.update(mx.load(path, format="safetensors"))  # type: ignore[arg-type]
        except RuntimeError as error:
            raise ValueError(f"[load] MLX cannot read {path}: {error}") from error
    return {name: weights[checkpoint.stored_names.get(name, name)] for name in tensors}


def build_model(
    directory: Path,
    config: Config,
    weights: Arrays,
    get_classes: Callable[[], compat.ModelClasses],
    checkpoint: Checkpoint | None = None,
) -> tuple[nn.Module, Config]:
    """Returns an unpatched, lazy model, and the config that describes it. Consumes `weights`.

    If `config` needs conversion, the tensors are read from `checkpoint` instead.
    """
    reject_module_names(directory, config)
    dialect = dialect_of(config) if needs_conversion(config) else None
    if dialect is not None and "model_file" in config:
        raise ValueError(f"[load] A custom model_file cannot load {dialect.name} weights.")
    settings = dict(get_section(config, "quantization"))
    packed_formats = get_declared_formats(settings)

    def get_weights(model: nn.Module) -> Arrays:
        sanitize = partial(accounting.sanitize_weights, model, config)
        if dialect is None:
            sanitized = sanitize(accounting.drop_auxiliary_models(model, config, weights))
        else:
            if checkpoint is None:
                raise ValueError(
                    f"[load] config.json says {dialect.name}, but no layer has that format."
                )
            used = accounting.drop_auxiliary_models(model, config, checkpoint.tensors)
            sanitized, formats = convert_weights(model, checkpoint.replace_tensors(used), sanitize)
            packed_formats.update({p: f for p, f in formats.items() if not f.is_mlx_native})
            sizes = Counter[Format]()
            for path, format in formats.items():
                sizes[format] += sanitized[f"{path}.weight"].size
            settings.update(*(format.keywords for format, _ in sizes.most_common(1)))
        if packed_formats:
            set_layer_formats(model, packed_formats, find_model_dtype(sanitized))
        _check_layer_formats(model, config, sanitized)
        return sanitized

    try:
        model_class, arguments_class = get_classes()
        classes = MODEL_OVERRIDES.get(model_class, model_class), arguments_class
        overrides = {} if dialect is None else _CONVERTED_SETTINGS
        if packed_formats:  # mlx-lm would try to quantize these layers itself.
            overrides = {
                "quantization": {k: v for k, v in settings.items() if k not in packed_formats}
            }
        model, final_config, sanitized = compat.create_model(
            config | overrides, classes, get_weights
        )
    except (OSError, ImportError, MemoryError, Warning, compat.IncompatibleVersionError):
        raise
    except Exception as error:
        if isinstance(error, ValueError) and str(error).startswith(("[load]", "[checkpoint]")):
            raise
        raise ValueError(
            f"[load] mlx-lm cannot build a model from the settings and tensors in {directory}: "
            f"{type(error).__name__}: {error}"
        ) from error
    finally:
        weights.clear()
    _extend_linear_layers(model, sanitized)
    accounting.assign_weights(model, config, sanitized)
    if dialect is not None or packed_formats:
        settings |= {path: format.keywords for path, format in packed_formats.items()}
        final_config["quantization"] = final_config["quantization_config"] = settings or None
        (final_config.get("text_config") or {}).pop("quantization_config", None)
    return model, final_config


def reject_module_names(directory: Path, config: Config) -> None:
    method, settings = get_quantization_method(config)
    if method == QUANT_METHOD and settings.get("format_version") != CONVERTED_VERSION:
        raise ValueError(
            f"[load] cuda_moe saved {directory} under transformers' module names. Open it with "
            "cuda_moe.load, or convert the checkpoint that it was made from."
        )


def _check_layer_formats(model: nn.Module, config: Config, weights: Arrays) -> None:
    """`mx.quantize` divides by `group_size` and `bits` unchecked, which kills the process."""
    declared = get_section(config, "quantization")
    formats = {path: settings for path, settings in declared.items() if isinstance(settings, dict)}
    for path, module in model.named_modules():
        if path not in formats and f"{path}.scales" in weights and hasattr(module, "to_quantized"):
            formats[path] = utils.infer_quant_config(path, module, weights)
    for path, settings in formats.items():
        for key in ("group_size", "bits"):
            if settings.get(key) == 0:
                raise ValueError(f"[load] The {key} of {path}, as declared or by its shapes, is 0.")


def _extend_linear_layers(model: nn.Module, weights: Arrays) -> None:
    """`QuantizedLinear` has no global scale, and computes in the dtype of its offsets."""
    for path, module in model.named_modules():
        if type(module) is not nn.QuantizedLinear:
            continue
        if module.mode == "nvfp4" and f"{path}.global_scale" in weights:
            module.global_scale = mx.ones(())
            module.freeze()
        names = (f"{path}.scales", f"{path}.biases")
        dtypes = {weights[name].dtype for name in names if name in weights}
        if "global_scale" in module or len(dtypes) > 1:
            set_class(module, FusedQuantizedLinear)
