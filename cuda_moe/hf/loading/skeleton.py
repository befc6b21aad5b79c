"""Builds a checkpoint's text model on the meta device, and validates the headers against it."""

import contextlib
import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    GenerationConfig,
)
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME

from cuda_moe.hf.loading import accounting, mlx_layout
from cuda_moe.hf.loading.checkpoint import Checkpoint
from cuda_moe.hf.loading.quantizer import require_experts
from cuda_moe.hf.modules import experts
from moe_core.checkpoint.expert_tensors import match_expert_tensors, parse_layer_index
from moe_core.checkpoint.text_files import normalize_text_files
from moe_core.dialects.base import get_section
from moe_core.dialects.mlx import Mlx
from moe_core.formats import Format
from moe_core.integration.text_model import unwrap_text_model


def build_skeleton(
    checkpoint: Checkpoint,
    format: Format | None,
    dtype: torch.dtype | None,
    trust_remote_code: bool,
) -> tuple[Any, Checkpoint]:
    """Returns the model without weights, and the tensors that it uses. Reads no tensor."""
    if "transformers_weights" in checkpoint.config:
        raise ValueError("[load] config.json sets transformers_weights, which is unsupported.")
    checkpoint.check_unquantized(format)
    text_model, config = unwrap_text_model(checkpoint), None
    is_remote = trust_remote_code and "AutoModelForCausalLM" in get_section(
        checkpoint.config, "auto_map"
    )
    if text_model and not is_remote and text_model.config["model_type"] in CONFIG_MAPPING:
        with name_file_in_errors(checkpoint.directory / CONFIG_NAME):
            config_class = CONFIG_MAPPING[text_model.config["model_type"]]
            if _find_auto_class(config_class):
                checkpoint, config = (
                    text_model,
                    config_class.from_dict(copy.deepcopy(text_model.config)),
                )
    if checkpoint.is_mlx:
        mlx_layout.check_checkpoint(checkpoint)
        named = checkpoint.tensors.items()  # mlx-lm adds this prefix in a multimodal model.
        checkpoint = checkpoint.replace_tensors(
            {n.removeprefix("language_model."): t for n, t in named}
        )
    skeleton = _create_model(checkpoint, config, dtype, trust_remote_code)
    require_experts(skeleton)
    checkpoint = checkpoint.replace_tensors(
        accounting.select_used_tensors(skeleton, checkpoint.tensors)
    )
    _check_headers(skeleton, checkpoint)
    return skeleton, checkpoint


@contextlib.contextmanager
def name_file_in_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Invalid settings raise errors of many types.
        raise ValueError(f"[load] Cannot load {path}: {type(error).__name__}: {error}") from error


def create_text_only_class(model_class: Any) -> Any:
    """Returns a subclass that omits any towers and projectors, so that none is loaded."""

    def initialize(self: Any, *args: Any, **options: Any) -> None:
        model_class.__init__(self, *args, **options)
        self.__class__ = model_class
        _remove_other_models(self)

    attributes = {"__init__": initialize, "__module__": model_class.__module__}
    return type(model_class.__name__, (model_class,), attributes)


def _remove_other_models(model: Any) -> None:
    if "language_model" in (children := dict(model.base_model.named_children())):
        for name in children.keys() - {"language_model", "lm_head"}:
            delattr(model.base_model, name)


def _find_auto_class(config_class: type) -> Any:
    if config_class in MODEL_FOR_CAUSAL_LM_MAPPING:
        return AutoModelForCausalLM
    return (
        AutoModelForImageTextToText
        if config_class in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        else None
    )


def _create_model(
    checkpoint: Checkpoint, config: Any, dtype: torch.dtype | None, trust_remote_code: bool
) -> Any:
    trust = {"trust_remote_code": trust_remote_code}
    with normalize_text_files(checkpoint.directory) as directory:
        with name_file_in_errors(checkpoint.directory / CONFIG_NAME):
            config = config or AutoConfig.from_pretrained(directory, **trust)
            has_remote_class = "AutoModelForCausalLM" in getattr(config, "auto_map", {})
            auto_class = (
                AutoModelForCausalLM if has_remote_class else _find_auto_class(type(config))
            )
            if auto_class is None:
                raise ValueError(
                    f"transformers has no causal language model of type {config.model_type!r}. "
                    "Load its own class with from_pretrained(..., quantization_config=MoeConfig())."
                )
            dtype = dtype or config.dtype or config.get_text_config().dtype
            with torch.device("meta"):
                model = auto_class.from_config(
                    config, dtype=dtype or checkpoint.find_dominant_dtype(), **trust
                )
        if (path := checkpoint.directory / GENERATION_CONFIG_NAME).exists():
            with name_file_in_errors(path):
                GenerationConfig.from_pretrained(directory)
    _remove_other_models(model)
    return model


def _check_headers(model: Any, checkpoint: Checkpoint) -> None:
    modules = experts.find_expert_modules(model)
    if not checkpoint.has_upstream_layout:
        _check_expert_shapes(modules, checkpoint)
    if checkpoint.is_mlx or isinstance(checkpoint.dialect, Mlx):
        return  # A dense layer's format follows from the model's shape, when it is converted.
    routed = match_expert_tensors(checkpoint.tensors)
    tensors = {
        name: torch.empty(tensor.shape, dtype=getattr(torch, tensor.dtype.name), device="meta")
        for name, tensor in checkpoint.tensors.items()
        if name not in routed
    }
    for layer, (names, projection) in checkpoint.describe_dense_layers().items():
        for name in names:
            del tensors[name]
        tensors[f"{layer}.weight"] = torch.empty(projection.decoded_shape, device="meta")
    if not checkpoint.dialect.has_ambiguous_shapes:
        accounting.check_tensors_consumed(model, tensors)
        accounting.check_dense_parameters(model, tensors)


def _check_expert_shapes(modules: dict[str, Any], checkpoint: Checkpoint) -> None:
    layers = checkpoint.describe_experts()
    for path, module in modules.items():
        if (index := parse_layer_index(path)) is None or index not in layers:
            raise ValueError(f"[load] The checkpoint has no weights for {path}.")
        for matrix, projection in layers[index]:
            count, rows, columns = experts.get_weight_shape(module, f"{matrix.roles[0]}_proj")
            expected = count, rows * len(matrix.roles), columns
            if (actual := (len(matrix.experts), *projection.decoded_shape)) != expected:
                raise ValueError(
                    f"[load] {matrix.name} has shape {actual} but the model's has shape {expected}."
                )
