"""Quantizes a model while it loads, and reports the formats that its layers really have."""

import contextlib
import io
import logging

import mlx.core as mx
import mlx.nn as nn
from mlx_lm import utils
from mlx_lm.models.switch_layers import QuantizedSwitchLinear, SwitchLinear

from mlx_moe.lm.compat import Config
from mlx_moe.lm.loading.footprint import count_own_bytes
from mlx_moe.lm.loading.layers import PACKED_CLASSES, set_layer_format
from mlx_moe.weights import quantize_arrays
from moe_core.formats import Format, find_format
from moe_core.integration.quantization_report import LayerStorage, describe_quantization

logger = logging.getLogger("mlx_moe")


def quantize_model(model: nn.Module, config: Config, format: Format) -> Config:
    """Returns the new config. Raises `ValueError` if any expert would stay unquantized."""
    if stored := config.get("quantization"):
        stored_name = _format_settings(
            stored["group_size"], stored["bits"], stored.get("mode", "affine")
        )
        if stored_name != str(format):
            raise _create_requantization_error(stored_name, format)
    else:
        logger.info("Quantizing to %s.", format)
        with contextlib.redirect_stdout(io.StringIO()):  # mlx-lm prints a line of its own.
            config = _quantize_layers(model, config, format)

    layers = _get_matrix_layers(model)
    experts = {path: layer for path, layer in layers.items() if _is_expert(path, layer)}
    for path, layer in experts.items():
        if "scales" not in layer:
            reason = (
                "the checkpoint quantizes only other layers. Leave out bits, group_size and mode"
                if stored
                else f"its rows have {layer.weight.shape[-1]} weights. Pass a group_size that "
                "divides them"
            )
            raise ValueError(f"[load] {path} cannot be quantized as {format}: {reason}.")
    # An architecture may keep some projections at higher precision, but not all of them.
    actual_formats = sorted(set(map(_get_format_name, (experts or layers).values())))
    if str(format) not in actual_formats:
        if stored:
            raise _create_requantization_error(" and ".join(actual_formats), format)
        raise ValueError(
            f"[load] mlx-lm does not quantize this model as {format}: its "
            f"{'experts' if experts else 'layers'} would be {' and '.join(actual_formats)}."
        )
    return config


def _quantize_layers(model: nn.Module, config: Config, format: Format) -> Config:
    if format.is_mlx_native:
        return dict(utils.quantize_model(model, config, **format.keywords)[1])
    # mlx-lm selects the layers, as for the affine format of the same size.
    weights = {path: layer.weight for path, layer in _get_matrix_layers(model).items()}
    config = utils.quantize_model(model, config, format.group_size, format.bits)[1]
    settings = config["quantization"] | format.keywords
    for path, layer in _get_matrix_layers(model).items():
        if type(layer) in PACKED_CLASSES and "scales" in layer and path not in settings:
            set_layer_format(layer, format, weights[path].shape, weights[path].dtype)
            layer.weight, layer.scales = quantize_arrays(weights[path], format)
            settings[path] = format.keywords
    return config | {"quantization": settings, "quantization_config": settings}


def describe_storage(model: nn.Module) -> str:
    """Returns the bits per weight of all weight matrices, and the layers that differ in format."""
    storage = {}
    for path, layer in _get_matrix_layers(model).items():
        weight_count = layer.weight.size * (32 / layer.bits if "scales" in layer else 1)
        storage[path] = LayerStorage(
            _get_format_name(layer), round(weight_count), count_own_bytes(layer)
        )
    return describe_quantization(storage)


def _get_matrix_layers(model: nn.Module) -> dict[str, nn.Module]:
    return {
        path: module
        for path, module in model.named_modules()
        if isinstance(weight := module.get("weight"), mx.array) and weight.ndim > 1
    }


def _is_expert(path: str, layer: nn.Module) -> bool:
    """DBRX's experts are separate dense layers."""
    return isinstance(layer, SwitchLinear | QuantizedSwitchLinear) or (
        ".experts." in path and isinstance(layer, nn.Linear | nn.QuantizedLinear)
    )


def _get_format_name(layer: nn.Module) -> str:
    if "scales" not in layer:
        return str(layer.weight.dtype).removeprefix("mlx.core.")
    return _format_settings(layer.group_size, layer.bits, layer.mode)


def _format_settings(group_size: int, bits: int, mode: str) -> str:
    try:
        return str(find_format("load", group_size, bits, mode))
    except ValueError:  # No kernel supports the format, so its layers run upstream code.
        return f"{mode}{bits}-g{group_size}"


def _create_requantization_error(stored: str, requested: Format) -> ValueError:
    return ValueError(
        f"[load] The checkpoint is already quantized as {stored}, and quantizing it again as "
        f"{requested} would lose accuracy. Leave out bits, group_size and mode."
    )
