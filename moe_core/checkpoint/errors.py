"""Errors that name the checkpoint file at fault."""

import json
from pathlib import Path
from typing import Any


class CheckpointError(OSError):
    """A checkpoint file is missing, corrupt or unsupported."""

    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(f"{path} {cause}.")


def parse_json_object(path: Path, text: str | bytes, error_prefix: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(path, f"{error_prefix}: {error}") from None
    if not isinstance(value, dict):
        raise CheckpointError(path, f"{error_prefix}: it is not a JSON object")
    return value
