"""The `mlx-moe convert` command."""

import argparse
import logging
from functools import partial
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm import utils

from mlx_moe.lm import compat
from mlx_moe.lm.loading import quantization
from mlx_moe.lm.loading.builder import build_model, open_weights, reject_module_names
from mlx_moe.lm.loading.dialects import needs_conversion, select_used_tensors
from mlx_moe.lm.loading.loader import load, open_checkpoint
from mlx_moe.lm.loading.offload import describe_switch
from mlx_moe.lm.modules.switch import find_switches
from mlx_moe.offload.store import ExpertStore, quantize_on_device
from moe_core import Activation, Format
from moe_core.arrays import get_dtype_name
from moe_core.checkpoint.download import find_gguf_file
from moe_core.formats import find_format, find_requested_format
from moe_core.integration.convert import Conversion
from moe_core.integration.placement import ExpertModule, PlacementError
from moe_core.integration.source import Checkpoint

logger = logging.getLogger("mlx_moe")


def convert_checkpoint(args: argparse.Namespace) -> None:
    format = find_requested_format("convert", args.group_size, args.bits, args.mode)
    source = find_gguf_file(args.model, None, args.gguf_file) if args.gguf_file else args.model
    checkpoint = open_checkpoint(source, None, args.trust_remote_code)
    checkpoint.check_unquantized(format)
    model, formats, skipped = _build_lazy_model(checkpoint, format, args.trust_remote_code)

    def describe_experts() -> dict[str, ExpertModule]:
        if path := next(
            (path for path in skipped if ".experts." in path or ".switch_" in path), None
        ):
            raise PlacementError(f"mlx-lm reshapes {path}")
        if skipped:
            message = "%d layers stay unquantized, since mlx-lm reshapes them, such as %s."
            logger.warning(message, len(skipped), skipped[0])
        modules, has_model_file = {}, bool(checkpoint.config.get("model_file"))
        for path, switch in find_switches(model).items():
            modules[path] = describe_switch(path, switch, Activation(), has_model_file)
            if needs_conversion(checkpoint.config):  # The model has only its initial parameters.
                modules[path] = modules[path]._replace(check_weights=lambda *_: None)
        return modules

    def save_whole_model(staging: Path) -> None:
        options = {n: getattr(args, n) for n in ("bits", "group_size", "mode", "trust_remote_code")}
        model, _, config = load(checkpoint.directory, lazy=True, return_config=True, **options)
        utils.save_model(staging, model, donate_model=True)
        utils.save_config(config, staging / "config.json", keep_vision_config=True)

    Conversion(
        logger,
        select_used_tensors(model, checkpoint),
        describe_experts,
        formats,
        partial(quantize_on_device, mx.default_device()),
        _view_as_numpy,
        ExpertStore,
    ).write(args.output, save_whole_model)


def _view_as_numpy(array: mx.array) -> np.ndarray:
    return np.asarray(array.view(mx.uint8)).view(get_dtype_name(array.dtype))


def _build_lazy_model(
    checkpoint: Checkpoint, format: Format | None, trust_remote_code: bool
) -> tuple[nn.Module, dict[str, Format], list[str]]:
    """Returns the model and the layers that `load` would quantize, and reads no weights.

    Those are the format of each stored layer by name, and the paths of the reshaped layers.
    """
    directory, config = checkpoint.directory, checkpoint.config
    get_classes = partial(compat.import_model_classes, config, directory, trust_remote_code)
    if needs_conversion(config):  # `build_model` would read every dense layer.
        reject_module_names(directory, config)
        model_class, arguments_class = get_classes()
        return model_class(arguments_class.from_dict(config)), {}, []
    weights = open_weights(checkpoint)
    model, config = build_model(directory, config, dict(weights), get_classes)
    if format is None:
        return model, {}, []
    names = {id(array): name.removesuffix(".weight") for name, array in weights.items()}
    stored_names = {path: names.get(id(m.get("weight"))) for path, m in model.named_modules()}
    quantization.quantize_model(model, config, format)
    formats, skipped, stacked = {}, [], {} if checkpoint.is_mlx else find_switches(model)
    for path, layer in model.named_modules():
        if "scales" in layer and (name := stored_names[path]):
            formats[name] = find_format("convert", layer.group_size, layer.bits, layer.mode)
        elif "scales" in layer and path.rpartition(".")[0] not in stacked:
            skipped.append(path)
    return model, formats, sorted(skipped)
