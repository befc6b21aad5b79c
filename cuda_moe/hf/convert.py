"""The `cuda-moe convert` command."""

import argparse
import copy
import dataclasses
import logging
from collections.abc import Container
from functools import partial
from pathlib import Path
from typing import Any

from cuda_moe.devices import choose_device
from cuda_moe.hf import compat
from cuda_moe.hf.loading.checkpoint import Checkpoint
from cuda_moe.hf.loading.dense import select_dense_layers
from cuda_moe.hf.loading.model import load, open_model
from cuda_moe.hf.loading.placement import describe_modules
from cuda_moe.hf.modules import experts
from cuda_moe.interop import to_numpy
from cuda_moe.offload.store import HostStore, quantize_on_device
from moe_core.checkpoint.download import find_gguf_file
from moe_core.checkpoint.expert_tensors import match_expert_tensors
from moe_core.formats import find_requested_format
from moe_core.integration.convert import Conversion
from moe_core.integration.placement import PlacementError

logger = logging.getLogger("cuda_moe")


def convert(args: argparse.Namespace) -> None:
    format = find_requested_format("convert", args.group_size, args.bits, args.mode)
    device = choose_device("convert", args.device)
    path = find_gguf_file(args.model, None, args.gguf_file) if args.gguf_file else args.model
    skeleton, used, source = open_model(path, None, format, None, args.trust_remote_code)
    locations = set(used.tensors.values())  # `open_model` may have renamed the tensors.
    tensors = {name: tensor for name, tensor in source.tensors.items() if tensor in locations}
    # A text model within a wrapper is written alone, unless its tensors are only copied.
    is_rewritten = format or args.dense_bits or not source.has_upstream_layout
    checkpoint = used if used.stored_names and is_rewritten else source.replace_tensors(tensors)
    if not any(module.has_bias for module in experts.find_expert_modules(skeleton).values()):
        checkpoint = checkpoint.drop_zero_expert_biases()

    selected = select_dense_layers(skeleton, args.dense_bits) if args.dense_bits else {}
    checkpoint = _untie_head(checkpoint, skeleton, selected)
    renamer, formats, input_dims = compat.TensorRenamer(skeleton), {}, {}
    for layer, suffixes in checkpoint.dialect.group_layers(checkpoint.tensors).items():
        target, pattern = renamer.rename(f"{layer}.weight", convert=True)
        if pattern is None and target in renamer.parameters:
            input_dims[layer] = renamer.parameters[target].shape[-1]
            dense_format = selected.pop(target.removesuffix(".weight"), None)
            if dense_format and not checkpoint.dialect.is_quantized(suffixes):
                formats[layer] = dense_format
    if args.dense_bits and not (formats or selected):
        raise ValueError("[convert] The model has no dense layer to quantize. Omit --dense-bits.")
    if format is not None and checkpoint.is_mlx:
        names = match_expert_tensors(checkpoint.tensors)
        formats |= {n.removesuffix(".weight"): format for n in names if n.endswith(".weight")}

    def describe_experts() -> Any:
        if selected:
            raise PlacementError(f"{min(selected)} is not stored as one unquantized tensor")
        return describe_modules(skeleton, used, format, is_resident=True)

    def save_whole_model(staging: Path) -> None:
        names = "bits", "group_size", "mode", "dense_bits", "device", "trust_remote_code"
        model, _ = load(checkpoint.directory, **{name: getattr(args, name) for name in names})
        model.save_pretrained(staging)

    Conversion(
        logger,
        checkpoint,
        describe_experts,
        formats,
        partial(quantize_on_device, device),
        to_numpy,
        HostStore,
        {"device": device},
        input_dims,
    ).write(args.output, save_whole_model)


def _untie_head(checkpoint: Checkpoint, skeleton: Any, selected: Container[str]) -> Checkpoint:
    """Gives a tied head that will be quantized its own copy of an unquantized embedding."""
    renamer, dialect = compat.TensorRenamer(skeleton), checkpoint.dialect
    quantized = dialect.group_quantized_layers(checkpoint.tensors)
    stored = {
        renamer.rename(name)[0]: tensor
        for name, tensor in checkpoint.tensors.items()
        if name.removesuffix(".weight") not in quantized
    }
    for head, embedding in skeleton.all_tied_weights_keys.items():
        if head.removesuffix(".weight") in selected and embedding in stored:
            config = copy.deepcopy(checkpoint.config)
            for section in (config, config.get("text_config") or {}):
                section["tie_word_embeddings"] = False
            tensors = checkpoint.tensors | {head: stored[embedding]}
            return dataclasses.replace(checkpoint, config=config, tensors=tensors)
    return checkpoint
