"""Finds the text model within a multimodal or otherwise wrapped checkpoint."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from moe_core.integration.source import Checkpoint

_TEXT_SECTIONS = ("thinker_config", "text_config", "llm_config", "language_config")
_INHERITED_KEYS = ("dtype", "torch_dtype", "quantization", "quantization_config", "eos_token_id")
_TEXT_TENSOR = re.compile(r"(?:model\.)?(?:language_model|language|thinker|llm)\.(?:model\.)?(.+)")

# For text, all three position axes of multimodal RoPE are equal, which makes it ordinary RoPE.
_EQUIVALENT_MODELS: dict[str, dict[str, Any]] = {
    "gemma4_text": {},
    "glm4v_moe_text": {"model_type": "glm4_moe", "use_qk_norm": False},
    "kimi_k2": {"model_type": "deepseek_v3"},
    "qwen3_omni_moe_text": {"model_type": "qwen3_moe"},
    "qwen3_vl_moe_text": {"model_type": "qwen3_moe", "norm_topk_prob": True},
}


def drop_other_models[T: Checkpoint](checkpoint: T) -> T:
    """Keeps only the text model's tensors, if their names set them apart."""
    if not (names := _rename_text_tensors(checkpoint)):
        return checkpoint
    return checkpoint.replace_tensors({name: checkpoint.tensors[name] for name in names})


def unwrap_text_model[T: Checkpoint](checkpoint: T) -> T | None:
    """Returns the checkpoint of the text model alone, if that is an architecture of its own."""
    wrapper, config = checkpoint.config, _find_text_section(checkpoint.config)
    model_type = config.get("model_type")
    if config is wrapper or not isinstance(model_type, str):
        return None
    if model_type.endswith("_text") and model_type not in _EQUIVALENT_MODELS:
        return None
    if not (names := _rename_text_tensors(checkpoint)):
        if any(map(_TEXT_TENSOR.fullmatch, checkpoint.tensors)):
            return None  # Only the wrapper's class knows these names.
        names = {name: name for name in checkpoint.tensors}
    inherited = {key: wrapper[key] for key in _INHERITED_KEYS if wrapper.get(key) is not None}
    config = {**config, **inherited, **_EQUIVALENT_MODELS.get(model_type, {})}
    config.pop("auto_map", None)
    # The two sections often disagree on this, and their defaults differ.
    config["tie_word_embeddings"] = not any(n.startswith("lm_head.") for n in names.values()) and (
        any(section.get("tie_word_embeddings", True) for section in (wrapper, config))
    )
    for key in ("rope_scaling", "rope_parameters"):
        if isinstance(rope := config.get(key), dict):
            config[key] = {
                k: v for k, v in rope.items() if not k.startswith(("mrope", "interleaved"))
            }
    for key in ("quantization", "quantization_config"):
        if isinstance(settings := config.get(key), dict):  # Some of its keys are layer names.
            config[key] = {_rename(name) or name: value for name, value in settings.items()}
    if len(stored_names := {new: old for old, new in names.items()}) < len(names):
        name = next(old for old, new in names.items() if stored_names[new] != old)
        raise ValueError(f"[load] The checkpoint has both {name} and {stored_names[names[name]]}.")
    tensors = {new: checkpoint.tensors[old] for new, old in stored_names.items()}
    return replace(checkpoint, config=config, tensors=tensors, stored_names=stored_names)


def _find_text_section(config: Mapping[str, Any]) -> Mapping[str, Any]:
    sections = (config[key] for key in _TEXT_SECTIONS if isinstance(config.get(key), dict))
    return config if (section := next(sections, None)) is None else _find_text_section(section)


def _rename_text_tensors(checkpoint: Checkpoint) -> dict[str, str]:
    """Maps stored names to those of a model without a wrapper. Empty if they have no prefix."""
    names = {name: _rename(name) for name in checkpoint.tensors}
    if not any(".layers." in name and renamed for name, renamed in names.items()):
        return {}
    return {name: renamed for name, renamed in names.items() if renamed}


def _rename(name: str) -> str | None:
    match = _TEXT_TENSOR.fullmatch(name)
    if (path := match[1] if match else name.removeprefix("model.")).startswith("lm_head"):
        return path
    if match is None:
        return None
    return path if path.startswith("backbone.") else f"model.{path}"
