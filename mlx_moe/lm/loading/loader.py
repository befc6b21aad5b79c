"""Loads a checkpoint as a patched mlx-lm model, with resident, offloaded or sharded experts."""

import logging
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from tqdm import tqdm

from mlx_moe import devices
from mlx_moe.lm import compat
from mlx_moe.lm.loading import footprint, quantization
from mlx_moe.lm.loading.adapters import load_adapter
from mlx_moe.lm.loading.builder import build_model, open_weights
from mlx_moe.lm.loading.dialects import needs_conversion, select_used_tensors
from mlx_moe.lm.loading.offload import open_external_experts, read_resident_experts
from mlx_moe.lm.loading.tokenizer import load_tokenizer
from mlx_moe.lm.modules.switch import find_switches
from mlx_moe.lm.modules.weights import get_own_arrays
from mlx_moe.lm.patching import patch
from mlx_moe.lm.saving import install_save_hooks
from mlx_moe.offload.store import get_free_working_set
from mlx_moe.parallel import check_same_checkpoint
from moe_core.checkpoint.download import find_gguf_file, resolve_checkpoint_directory
from moe_core.formats import Format, find_requested_format
from moe_core.integration.placement import Placement, PlacementError
from moe_core.integration.source import Checkpoint
from moe_core.integration.text_model import drop_other_models, unwrap_text_model
from moe_core.resources import get_free_memory

logger = logging.getLogger("mlx_moe")


def load(
    path_or_repo: str | Path,
    *,
    bits: int | None = None,
    group_size: int | None = None,
    mode: str | None = None,
    memory: str | int | None = None,
    expert_parallel: bool = False,
    tokenizer_config: dict[str, Any] | None = None,
    model_config: dict[str, Any] | None = None,
    adapter_path: str | Path | None = None,
    lazy: bool = False,
    return_config: bool = False,
    revision: str | None = None,
    gguf_file: str | None = None,
    trust_remote_code: bool = False,
) -> tuple[Any, ...]:
    """Loads a checkpoint as a patched mlx-lm model. It replaces `mlx_lm.load`.

    Any of `bits`, `group_size` and `mode` quantizes an unquantized checkpoint while it loads,
    selecting layers as `mlx_lm.convert -q` does.

    Args:
        path_or_repo: A checkpoint directory, a Hugging Face repository or a GGUF file.
        bits: Bits per quantized weight. The default depends on `mode`.
        group_size: Weights per scale. The default depends on `mode`.
        mode: "affine" (the default), "fp8", "mxfp4", "mxfp8" or "nvfp4".
        memory: Offloads the routed experts to disk, with a cache of this size: a byte count or a
            string such as "8GB". By default, they are offloaded only if the model does not fit.
        expert_parallel: Whether to shard the routed experts across the ranks of `mx.distributed`.
        tokenizer_config: Keyword arguments for transformers' tokenizer.
        model_config: Settings that override those in config.json.
        adapter_path: The directory of an mlx-lm adapter: LoRA, DoRA or a full fine-tune.
        lazy: Whether to leave the parameters unevaluated. This disables automatic offloading.
        return_config: Whether to also return the config that describes the loaded model.
        revision: The repository's branch, tag or commit.
        gguf_file: The name of the GGUF file to load from the directory or repository.
        trust_remote_code: Whether to run the checkpoint's own `model_file`.

    Returns:
        `(model, tokenizer)`, or `(model, tokenizer, config)` with `return_config`.
        `model.expert_store` is the `ExpertStore` of offloaded experts, or None.

    Raises:
        OSError: If a file is missing, unreadable or malformed.
        ValueError: If an argument is invalid, the tensors do not match the architecture, or the
            model cannot be quantized, offloaded or sharded as requested.

    Example:
        Quantize a model to 4 bits while it loads, then generate text::

            model, tokenizer = mlx_moe.load("ibm-granite/granite-3.1-1b-a400m-instruct", bits=4)
            text = mlx_lm.generate(model, tokenizer, "Hello")
    """
    format = find_requested_format("load", group_size, bits, mode)
    placement = Placement.parse_budgets(logger, memory)
    placement = replace(placement, has_working_set=get_free_working_set() is not None)
    if expert_parallel:
        if (group := mx.distributed.init()).size() == 1:
            raise ValueError(
                "[load] expert_parallel needs several processes, started by mlx.launch."
            )
        placement = placement.shard_experts(group.rank(), group.size())
    if gguf_file is not None:
        path_or_repo, revision = find_gguf_file(path_or_repo, revision, gguf_file), None
    checkpoint = open_checkpoint(path_or_repo, revision, trust_remote_code, model_config)
    install_save_hooks()  # They also guard DoRA adapters, which are applied before `patch`.
    load_model = partial(
        _load_lazy_model, checkpoint, format, placement, adapter_path, trust_remote_code
    )
    try:
        model, config = load_model(_get_free_bytes() if memory is None and not lazy else None)
    except PlacementError as error:
        placement.report_failure(error)
        model, config = load_model(None)
    tokenizer = load_tokenizer(checkpoint.directory, tokenizer_config, config.get("eos_token_id"))
    vars(model)["_moe_is_lazy"] = lazy
    if not lazy:
        _evaluate_parameters(model)
    return (model, tokenizer, config) if return_config else (model, tokenizer)


def open_checkpoint(
    path_or_repo: str | Path,
    revision: str | None,
    trust_remote_code: bool,
    overrides: compat.Config | None = None,
) -> Checkpoint:
    """Returns the text model's checkpoint. It is validated before any weight is downloaded."""
    if headers := Checkpoint.from_remote_headers(
        path_or_repo, revision, trust_remote_code, overrides
    ):
        _check_headers(_select_text_model(headers), trust_remote_code)
    directory = resolve_checkpoint_directory(path_or_repo, revision, compat.download_checkpoint)
    checkpoint = _select_text_model(Checkpoint.from_directory(directory, overrides))
    if needs_conversion(checkpoint.config):  # Otherwise, building the model reads nothing anyway.
        _check_headers(checkpoint, trust_remote_code)
    return checkpoint


def _get_free_bytes() -> int:
    return get_free_memory() if (free := get_free_working_set()) is None else free


def _select_text_model(checkpoint: Checkpoint) -> Checkpoint:
    """Keeps a wrapper that mlx-lm has, so that mlx-lm can load the model once it is saved."""
    if "model_file" in checkpoint.config:
        return checkpoint
    try:
        compat.import_model_classes(checkpoint.config, checkpoint.directory, False)
    except (KeyError, TypeError, ValueError):
        return unwrap_text_model(checkpoint) or checkpoint
    return drop_other_models(checkpoint)


def _build_model(
    checkpoint: Checkpoint, trust_remote_code: bool
) -> tuple[nn.Module, compat.Config]:
    directory, config = checkpoint.directory, checkpoint.config
    weights = {} if needs_conversion(config) else open_weights(checkpoint)
    get_classes = partial(compat.import_model_classes, config, directory, trust_remote_code)
    return build_model(directory, config, weights, get_classes, checkpoint)


def _check_headers(checkpoint: Checkpoint, trust_remote_code: bool) -> None:
    """Builds the model from lazy zeros, which raises what loading would raise for its headers."""
    if not (needs_conversion(checkpoint.config) and checkpoint.dialect.has_ambiguous_shapes):
        _build_model(
            checkpoint.replace_tensors(checkpoint.tensors, has_values=False), trust_remote_code
        )


def _load_lazy_model(
    checkpoint: Checkpoint,
    format: Format | None,
    placement: Placement,
    adapter_path: str | Path | None,
    trust_remote_code: bool,
    free_bytes: int | None,
) -> tuple[nn.Module, compat.Config]:
    """Offloads the experts as `placement` requests, or if the model exceeds `free_bytes`."""
    is_converted = needs_conversion(checkpoint.config)
    model, config = _build_model(checkpoint, trust_remote_code)
    checkpoint = select_used_tensors(model, checkpoint)
    if placement.rank_count > 1:
        check_same_checkpoint(checkpoint.tensors, checkpoint.config)
    transient_bytes = 0 if is_converted else footprint.estimate_transient_bytes(model)
    if format is not None:
        config = quantization.quantize_model(model, config, format)
    storage_summary = quantization.describe_storage(model)
    # Only the model knows which layers it drops, or keeps at higher precision.
    if free_bytes is not None:
        size = footprint.compute_footprint(model, placement.rank_count, transient_bytes)
        placement = placement.fill_default_budgets(size, free_bytes)
    if is_converted and placement.is_resident and find_switches(model):
        read_resident_experts(model, placement, checkpoint)
    if adapter_path is not None:
        load_adapter(model, Path(adapter_path), has_external_experts=not placement.is_resident)
    report = patch(model)
    vars(model)["expert_store"] = None
    if not placement.is_resident:
        open_external_experts(model, placement, checkpoint)
    if report.skipped:
        warnings.warn(str(report), stacklevel=3)
    if not find_switches(model):
        logger.info("The model is dense: it has no MoE layers to replace.")
    logger.info("%s", storage_summary)
    logger.info("%s Running on %s.", str(report).partition("\n")[0], devices.describe_backend())
    return model, config


def _evaluate_parameters(model: nn.Module) -> None:
    """Evaluates one module at a time, so that only one unquantized tensor is in memory."""
    total = footprint.count_total_bytes(model)
    with tqdm(
        desc="Loading", total=total, unit="B", unit_scale=True, delay=2, disable=None, leave=False
    ) as progress:
        for module in model.modules():
            mx.eval(get_own_arrays([module]))
            progress.update(footprint.count_own_bytes(module))
    mx.clear_cache()
