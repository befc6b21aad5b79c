"""Reads text files as UTF-8, with or without a byte-order mark, with LF or CRLF line endings."""

import contextlib
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from moe_core.checkpoint.errors import CheckpointError, parse_json_object

# Listed by name, so that a malformed file that no loader reads cannot fail a load.
_LOADED_FILE_PATTERNS = (
    *("config.json", "generation_config.json", "hf_quant_config.json", "adapter_config.json"),
    *("model.safetensors.index.json", "tokenizer.json", "tokenizer_config.json", "tekken.json"),
    *("special_tokens_map.json", "added_tokens.json", "vocab.json", "vocab.txt", "merges.txt"),
    *("*.tiktoken", "chat_template.json", "chat_template.jinja"),
    "additional_chat_templates/*.jinja",
)


def read_text(path: Path) -> str:
    """Returns the text with LF line endings and without a byte-order mark."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise CheckpointError(path, f"is not valid UTF-8: {error}") from None


def read_json_object(path: Path) -> dict[str, Any]:
    return parse_json_object(path, read_text(path), "is not valid JSON")


@contextlib.contextmanager
def normalize_text_files(directory: Path) -> Iterator[Path]:
    """Validates a model's or adapter's text files, and yields a directory for upstream loaders.

    That is `directory` itself, unless a file has a byte-order mark or CRLF. Then it is a temporary
    directory of normalized copies and symbolic links, whose paths are invalid after the context.
    """
    replacements = {}
    for pattern in _LOADED_FILE_PATTERNS:
        for path in filter(Path.is_file, directory.glob(pattern)):
            text = read_text(path)
            if path.suffix == ".json":
                parse_json_object(path, text, "is not valid JSON")
            if len(content := text.encode()) != path.stat().st_size:
                replacements[path] = content
    if not replacements:
        yield directory
        return
    with tempfile.TemporaryDirectory() as temporary_directory:
        # transformers derives the module name of remote code from the directory's name.
        mirror = Path(temporary_directory, directory.resolve().name or "model")
        _mirror_directory(directory, mirror, replacements)
        yield mirror


def _mirror_directory(source: Path, target: Path, replacements: Mapping[Path, bytes]) -> None:
    target.mkdir()
    for path in source.iterdir():
        if path in replacements:
            (target / path.name).write_bytes(replacements[path])
        elif any(replaced.parent == path for replaced in replacements):
            _mirror_directory(path, target / path.name, replacements)
        else:
            (target / path.name).symlink_to(path.absolute())
