"""`cuda_moe.load`: builds a patched transformers model from a checkpoint in any dialect."""

import logging
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from huggingface_hub import snapshot_download
from transformers.utils import (
    ADAPTER_CONFIG_NAME,
    ADAPTER_SAFE_WEIGHTS_NAME,
)

from cuda_moe import parallel
from cuda_moe.devices import Device, choose_device
from cuda_moe.hf import adapters, compat
from cuda_moe.hf.loading import accounting, dense, mlx_layout, storage
from cuda_moe.hf.loading.checkpoint import Checkpoint
from cuda_moe.hf.loading.conversion import Tensors, convert_dense_layers
from cuda_moe.hf.loading.memory_map import map_tensors
from cuda_moe.hf.loading.placement import open_experts
from cuda_moe.hf.loading.quantizer import (
    MoeConfig,
    add_packed_weights,
    attach_quantizer,
    get_replaced_parameter_names,
)
from cuda_moe.hf.loading.skeleton import build_skeleton, create_text_only_class, name_file_in_errors
from cuda_moe.hf.loading.tokenizer import load_tokenizer, set_stop_tokens
from cuda_moe.hf.modules import experts
from cuda_moe.hf.modules.patching import patch
from moe_core.checkpoint.download import find_gguf_file, resolve_checkpoint_directory
from moe_core.checkpoint.expert_tensors import match_expert_tensors
from moe_core.checkpoint.text_files import normalize_text_files
from moe_core.dialects import Dialect
from moe_core.formats import Format, find_requested_format
from moe_core.integration.placement import Placement
from moe_core.integration.quantization_report import describe_quantization

logger = logging.getLogger("cuda_moe")

_DOWNLOAD_PATTERNS = ["*.json", "*.jinja", "*.model", "*.tiktoken", "*.txt"]
_DOWNLOAD_PATTERNS += ["model*.safetensors", ADAPTER_SAFE_WEIGHTS_NAME]


def load(
    path_or_repo: str | Path,
    *,
    bits: int | None = None,
    group_size: int | None = None,
    mode: str | None = None,
    dense_bits: int | None = None,
    memory: str | int | None = None,
    host_memory: str | int | None = None,
    expert_parallel: bool = False,
    device: Device = None,
    dtype: torch.dtype | None = None,
    revision: str | None = None,
    gguf_file: str | None = None,
    trust_remote_code: bool = False,
) -> tuple[Any, Any]:
    """Loads a Mixture-of-Experts causal language model onto one device, and patches it.

    The routed experts are streamed (offloaded) if `memory` or `host_memory` is given, or if the
    model does not fit on `device`. The model is frozen, and `model.expert_store` is its
    `ExpertStore` or None.

    Args:
        path_or_repo: A checkpoint directory, a Hugging Face repository or a GGUF file.
        bits: The bits per weight to quantize the experts of an unquantized checkpoint to.
        group_size: The number of weights that share a scale.
        mode: The quantization mode, as in `quantize`. Any of these three enables quantization.
        dense_bits: The bits per weight for unquantized attention, shared experts and the head.
        memory: The device memory for cached experts, in bytes or as text such as "8GB".
        host_memory: The pinned host memory for experts. The remainder is read from disk on demand.
        expert_parallel: Whether to shard the experts across the ranks of `torch.distributed`.
        device: The default is the current GPU, or the CPU if there is none.
        dtype: The dtype of unquantized weights and activations. The default is the checkpoint's.
        revision: The repository's branch, tag or commit.
        gguf_file: The name of the GGUF file to load from the directory or repository.
        trust_remote_code: Whether to run Python code that comes with the checkpoint.

    Returns:
        The model and its tokenizer, which is None if the checkpoint has no tokenizer files.

    Raises:
        ValueError: An option or config is invalid, a tensor is missing or unexpected, or
            the experts cannot be quantized, streamed or sharded as requested.
        OSError: A file is missing, unreadable or malformed.

    Example:
        model, tokenizer = cuda_moe.load("Qwen/Qwen3-30B-A3B", bits=4, memory="8GB")
    """
    format = find_requested_format("load", group_size, bits, mode)
    dense.check_dense_bits("load", dense_bits)
    placement = Placement.parse_budgets(logger, memory, host_memory)
    if expert_parallel:
        device = parallel.join_process_group(device)
        placement = placement.shard_experts(dist.get_rank(), dist.get_world_size())
    else:
        device = choose_device("load", device)
    if gguf_file is not None:
        path_or_repo, revision = find_gguf_file(path_or_repo, revision, gguf_file), None
    skeleton, checkpoint, _ = open_model(path_or_repo, revision, format, dtype, trust_remote_code)
    directory = checkpoint.directory
    has_adapter = adapters.contains_adapter(directory)

    with normalize_text_files(directory) as normalized_directory:
        if expert_parallel:
            parallel.check_same_checkpoint(checkpoint.tensors, checkpoint.config, device)
        if (tokenizer := load_tokenizer(directory, trust_remote_code)) is None:
            logger.warning("%s has no tokenizer files, so the tokenizer is None.", directory)
        model = _load_weights(skeleton, checkpoint, format, placement, device)
        if dense_bits is not None:
            add_packed_weights(model, dense.quantize_dense_layers(model, dense_bits))
        model.name_or_path = model.config.name_or_path = str(directory)
        compat.load_generation_config(model, normalized_directory, trust_remote_code)
        if has_adapter:
            with name_file_in_errors(directory / ADAPTER_CONFIG_NAME):
                loading_info = model.load_adapter(str(normalized_directory))
            accounting.reject_unconsumed(model, loading_info.unexpected_keys)
    set_stop_tokens(model, directory, tokenizer)

    report = patch(model.requires_grad_(False))
    if report.skipped:
        warnings.warn(str(report), stacklevel=2)
    for note in report.notes:
        logger.info("%s", note)
    logger.info("%s Running on %s.", str(report).partition("\n")[0], device)
    logger.info("%s", describe_quantization(storage.measure_layers(model)))
    return model, tokenizer


def open_model(
    path_or_repo: str | Path,
    revision: str | None,
    format: Format | None,
    dtype: torch.dtype | None,
    trust_remote_code: bool,
) -> tuple[Any, Checkpoint, Checkpoint]:
    """Returns the model without weights, the tensors that it uses, and the stored checkpoint."""
    if headers := Checkpoint.from_remote_headers(path_or_repo, revision, trust_remote_code):
        build_skeleton(headers, format, dtype, trust_remote_code)
    patterns = [*_DOWNLOAD_PATTERNS, "*.py"] if trust_remote_code else _DOWNLOAD_PATTERNS
    download = partial(snapshot_download, allow_patterns=patterns)
    stored = Checkpoint.from_directory(
        resolve_checkpoint_directory(path_or_repo, revision, download)
    )
    return *build_skeleton(stored, format, dtype, trust_remote_code), stored


def _load_weights(
    skeleton: Any,
    checkpoint: Checkpoint,
    format: Format | None,
    placement: Placement,
    device: torch.device,
) -> Any:
    store, routed, is_resident = open_experts(skeleton, checkpoint, format, placement, device)
    if routed:
        model = _load_converted(skeleton, checkpoint, device, routed, is_resident)
        reads_disk = store is not None and store.reads_disk
        model.hf_quantizer.needs_host_sync = reads_disk or placement.rank_count > 1
        if format is not None or checkpoint.quantization_method != Dialect.name:
            compat.mark_quantized(model.config)
    else:
        model = _load_state_dict(
            skeleton,
            accounting.check_tensors_consumed(
                skeleton, _map_upstream_tensors(skeleton, checkpoint)
            ),
            device_map={"": device},
            quantization_config=format and MoeConfig(**format.keywords),
        )
    model.expert_store = store
    return model


def _map_upstream_tensors(skeleton: Any, checkpoint: Checkpoint) -> Tensors:
    """Qwen3-VL stores its stacks transposed, which only its multimodal class would undo."""
    tensors = map_tensors(checkpoint.tensors)
    for path, module in experts.find_expert_modules(skeleton).items():
        stacks = {
            f"{path}.{name}": getattr(module, name) for name in experts.get_weight_names(module)
        }
        is_unwrapped = module.has_gate and stacks.keys() <= checkpoint.stored_names.keys()
        if is_unwrapped and all(tensors[name].shape == p.mT.shape for name, p in stacks.items()):
            tensors |= {name: tensors[name].mT for name in stacks}
    return tensors


def _load_state_dict(skeleton: Any, state: Tensors, **options: Any) -> Any:
    """Raises for a missing weight, which transformers would initialize randomly."""
    config = skeleton.config
    for section in (config, config.get_text_config()):
        for key in ("quantization", "quantization_config"):
            vars(section).pop(key, None)
    model_class = type(skeleton)
    if hasattr(skeleton.base_model, "language_model"):
        model_class = create_text_only_class(model_class)
    options |= {"output_loading_info": True, "ignore_mismatched_sizes": True}
    try:
        model, info = model_class.from_pretrained(
            None, config=config, state_dict=state, dtype=config.dtype, **options
        )
    except RuntimeError as error:
        if type(error) is not RuntimeError:  # Such as torch.OutOfMemoryError.
            raise
        raise ValueError(f"[load] transformers cannot load the tensors: {error}") from error
    for name, actual, expected in sorted(info["mismatched_keys"])[:1]:
        raise ValueError(
            f"[load] {name} has shape {tuple(actual)} but the model's has shape {tuple(expected)}."
        )
    if missing := sorted(info["missing_keys"]):
        others = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        raise ValueError(f"[load] The checkpoint has no weights for {missing[0]}{others}.")
    accounting.reject_unconsumed(model, info["unexpected_keys"])
    return model


def _load_converted(
    skeleton: Any,
    checkpoint: Checkpoint,
    device: torch.device,
    routed: dict[str, Any],
    is_resident: bool,
) -> Any:
    excluded = match_expert_tensors(checkpoint.tensors)
    dense = {name: tensor for name, tensor in checkpoint.tensors.items() if name not in excluded}
    weights, tensors = convert_dense_layers(skeleton, checkpoint.replace_tensors(dense), device)
    if checkpoint.is_mlx:
        mlx_layout.revert_conversion(checkpoint.config["model_type"], tensors)

    # Each parameter that will be replaced is loaded as one broadcast zero, and stays on the CPU.
    placeholders = {}
    for path in (*weights, *routed):
        module = skeleton.get_submodule(path)
        for name in get_replaced_parameter_names(module):
            parameter = getattr(module, name)
            zero = torch.zeros((), dtype=parameter.dtype)
            placeholders[f"{path}.{name}"] = zero.expand(parameter.shape)
    state = accounting.check_tensors_consumed(skeleton, tensors, placeholders)
    model = _load_state_dict(skeleton, state | placeholders)
    for path, layer in routed.items():
        if is_resident:
            weights[path] = {f"{role}_proj": p for role, p in layer.projections.items()}
        else:
            experts.set_external_weights(model.get_submodule(path), layer)
    attach_quantizer(model, weights)
    return model.to(device)
