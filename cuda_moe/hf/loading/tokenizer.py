"""Loads a checkpoint's tokenizer, and finds the tokens that end generation."""

import logging
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache
from jinja2 import TemplateSyntaxError
from transformers import AutoTokenizer

from cuda_moe.hf import compat
from moe_core.checkpoint.stop_tokens import read_stop_token_ids
from moe_core.checkpoint.text_files import normalize_text_files
from moe_core.integration.chat_template import raise_syntax_error

logger = logging.getLogger("cuda_moe")

_TOKENIZER_PATTERNS = ("tokenizer*", "vocab.*", "tekken.json", "*.model", "*.tiktoken")


def load_tokenizer(directory: Path, trust_remote_code: bool) -> Any:
    """Returns None if `directory` has no tokenizer files.

    Without a vocabulary, transformers builds a tokenizer that encodes all text as no tokens.
    """
    names = sorted({p.name for pattern in _TOKENIZER_PATTERNS for p in directory.glob(pattern)})
    if not names:
        return None
    failure = f"[load] Cannot load the tokenizer of {directory} from {', '.join(names)}"
    with normalize_text_files(directory) as normalized_directory:
        try:
            tokenizer = AutoTokenizer.from_pretrained(
                normalized_directory, trust_remote_code=trust_remote_code
            )
        except Exception as error:  # The tokenizers library raises the base class.
            raise ValueError(f"{failure}: {type(error).__name__}: {error}") from error
    # The default vocabulary of some classes has one regular token, for a word boundary.
    if len(tokenizer.get_vocab().keys() - tokenizer.get_added_vocab().keys()) <= 1:
        raise ValueError(f"{failure}: it has no vocabulary. Is tokenizer.json missing?")
    tokenizer.name_or_path = str(directory)
    _name_template_file_in_errors(tokenizer)
    return tokenizer


def _name_template_file_in_errors(tokenizer: Any) -> None:
    """A tokenizer with an invalid chat template still encodes raw text, so it is not rejected."""
    templates = getattr(tokenizer, "chat_template", None) or {}
    try:
        for template in [templates] if isinstance(templates, str) else templates.values():
            compat.compile_chat_template(template)
    except TemplateSyntaxError:
        method = partial(_apply_chat_template, tokenizer)
        compat.replace_attribute(tokenizer, "apply_chat_template", method)


def _apply_chat_template(tokenizer: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        return type(tokenizer).apply_chat_template(tokenizer, *args, **kwargs)
    except TemplateSyntaxError as error:
        raise_syntax_error(Path(tokenizer.name_or_path), error)


def set_stop_tokens(model: Any, directory: Path, tokenizer: Any) -> None:
    """Makes `model.generate` stop at every end token of the checkpoint and its tokenizer."""
    if token_ids := read_stop_token_ids(directory, tokenizer):
        model.generation_config.eos_token_id = token_ids
    model.extra_stop_token_ids = []


def get_stop_token_ids(model: Any) -> list[int]:
    """Returns the generation config's end tokens, and any that `from_pretrained` did not read."""
    if not hasattr(model, "extra_stop_token_ids"):
        model.extra_stop_token_ids = _read_declared_stop_tokens(model.name_or_path)
    configured = model.generation_config.eos_token_id
    token_ids = [configured] if isinstance(configured, int) else configured or []
    return list(dict.fromkeys([*token_ids, *model.extra_stop_token_ids]))


def _read_declared_stop_tokens(name_or_path: str) -> list[int]:
    if not name_or_path:
        return []
    directory = Path(name_or_path)
    try:
        if not directory.is_dir():
            config_path = try_to_load_from_cache(name_or_path, "config.json")
            if not isinstance(config_path, str):
                return []
            directory = Path(config_path).parent
        tokenizer = load_tokenizer(directory, trust_remote_code=False)
    except ValueError as error:  # The directory was deleted, or the tokenizer needs remote code.
        logger.warning("Cannot read the tokenizer's end tokens: %s", error)
        tokenizer = None
    return read_stop_token_ids(directory, tokenizer)
