"""Loads a checkpoint's tokenizer, with every end token that the checkpoint declares."""

import logging
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import TemplateSyntaxError
from mlx_lm import utils
from mlx_lm.tokenizer_utils import TokenizerWrapper

from moe_core.checkpoint.errors import CheckpointError
from moe_core.checkpoint.stop_tokens import read_stop_token_ids
from moe_core.checkpoint.text_files import normalize_text_files
from moe_core.integration.chat_template import raise_syntax_error
from moe_core.integration.replacement import set_class

logger = logging.getLogger("mlx_moe")

_TOKENIZER_FILE_PATTERNS = ("tokenizer*", "vocab*", "tekken.json", "*.model", "*.tiktoken")


class MissingTokenizer:
    """The tokenizer of a directory that has none. Any use raises `CheckpointError`."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise CheckpointError(self._directory, "has no tokenizer files, such as tokenizer.json")


class CheckpointTokenizer(TokenizerWrapper):
    def apply_chat_template(self, *args: Any, **kwargs: Any) -> Any:
        """Names the file of a template with a syntax error. Templates compile on first use."""
        try:
            return super().apply_chat_template(*args, **kwargs)
        except TemplateSyntaxError as error:
            raise_syntax_error(Path(self.name_or_path), error)


def load_tokenizer(
    directory: Path, options: dict[str, Any] | None, eos_token_ids: int | list[int] | None
) -> TokenizerWrapper | MissingTokenizer:
    """`options` are for transformers' tokenizer. `eos_token_ids` are added to the declared ones."""
    with normalize_text_files(directory) as normalized_directory:
        if not any(any(directory.glob(pattern)) for pattern in _TOKENIZER_FILE_PATTERNS):
            logger.warning("%s has no tokenizer files, so only the model is usable.", directory)
            return MissingTokenizer(directory)
        try:
            tokenizer = utils.load_tokenizer(normalized_directory, options, eos_token_ids)
        except (ImportError, MemoryError, Warning):
            raise
        except Exception as error:  # The tokenizers library raises plain `Exception`s.
            cause = " ".join(str(error).split()).removesuffix(".")
            raise CheckpointError(
                directory,
                "has no usable tokenizer.json or other tokenizer files: "
                f"{type(error).__name__}: {cause}",
            ) from error
    # Without a vocabulary file, transformers returns a tokenizer that has only special tokens.
    if tokenizer.get_vocab().keys() <= {
        *tokenizer.get_added_vocab(),
        *tokenizer.all_special_tokens,
    }:
        raise CheckpointError(directory, "has no tokenizer vocabulary, such as tokenizer.json")
    set_class(tokenizer, CheckpointTokenizer)
    tokenizer.name_or_path = str(directory)
    tokenizer.eos_token_ids |= set(read_stop_token_ids(directory, tokenizer))
    return tokenizer
