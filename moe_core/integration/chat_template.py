"""Attributes a chat template's errors to its file. Jinja only sees the template's text."""

from pathlib import Path
from typing import Any, NoReturn

from moe_core.checkpoint.errors import CheckpointError
from moe_core.checkpoint.text_files import read_json_object, read_text


def find_template_file(directory: Path, template: str | None) -> Path | None:
    """Returns None if no file of the checkpoint holds `template`."""
    for path in (*directory.glob("*.jinja"), *directory.glob("*/*.jinja")):
        if read_text(path) == template:
            return path
    for path in directory.glob("tokenizer_config.json"):
        stored = read_json_object(path).get("chat_template")
        templates = [entry["template"] for entry in stored] if type(stored) is list else [stored]
        if template in templates:
            return path
    return None


def raise_syntax_error(directory: Path, error: Any) -> NoReturn:
    """Raises a `TemplateSyntaxError` as a `CheckpointError` if a file holds the template."""
    if (path := find_template_file(directory, error.source)) is None:
        raise error
    cause = f"has a syntax error in line {error.lineno} of its chat template"
    raise CheckpointError(path, f"{cause}: {str(error.message).rstrip('.')}") from error
