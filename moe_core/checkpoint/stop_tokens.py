"""The token ids that end generation.

Checkpoints declare them in several files, and each framework reads only some of those: the
end-of-turn token may be declared by the tokenizer alone.
"""

from pathlib import Path
from typing import Any

from moe_core.checkpoint.errors import CheckpointError
from moe_core.checkpoint.text_files import read_json_object

_CONFIG_NAMES = ("generation_config.json", "config.json")
_TOKENIZER_ATTRIBUTES = ("eos_token_id", "eot_token_id")


def read_stop_token_ids(directory: Path, tokenizer: Any = None) -> list[int]:
    """Returns every end token id that the checkpoint in `directory` or its `tokenizer` declares.

    The ids are unique, and those of the generation config come first: transformers pads finished
    sequences with the first one if there is no padding token.
    """
    token_ids: list[int] = []
    for path in filter(Path.exists, (directory / name for name in _CONFIG_NAMES)):
        config = read_json_object(path)
        for section in (config, config.get("text_config")):
            if isinstance(section, dict):
                token_ids += _parse_token_ids(path, section.get("eos_token_id"))
    declared = (getattr(tokenizer, name, None) for name in _TOKENIZER_ATTRIBUTES)
    token_ids += [token_id for token_id in declared if token_id is not None]
    return list(dict.fromkeys(token_ids))


def _parse_token_ids(path: Path, value: Any) -> list[int]:
    token_ids = [] if value is None else value if isinstance(value, list) else [value]
    if any(type(token_id) is not int for token_id in token_ids):
        raise CheckpointError(
            path, f"sets eos_token_id to {value!r}, expected an integer or a list of integers"
        )
    return token_ids
