"""Finds, downloads and opens the files of a GGUF model."""

import json
import re
import tempfile
from functools import cache
from pathlib import Path

from moe_core.checkpoint.errors import CheckpointError
from moe_core.checkpoint.index import GGUF_INDEXES, File, Tensor
from moe_core.dialects.gguf import Gguf
from moe_core.gguf.config import Metadata, create_config
from moe_core.gguf.header import read_header
from moe_core.gguf.tensors import narrow_floats, translate_tensors
from moe_core.gguf.tokenizer import create_tokenizer_files, get_stop_token_ids

_SHARD = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")


def list_shard_names(name: str) -> list[str]:
    """Returns the names of all files of a model, given any of them."""
    if not (match := _SHARD.fullmatch(name)) or not int(match[2]):
        return [name]
    return [f"{match[1]}-{index + 1:05}-of-{match[2]}.gguf" for index in range(int(match[2]))]


def open_gguf(path: Path) -> Path:
    """Returns a directory with config.json and tokenizer files, which lasts until exit.

    `index_safetensors` returns the model's tensors for it.
    """
    paths = map(path.with_name, list_shard_names(path.name))
    directory, _ = _open_files(tuple(map(File.from_path, paths)))
    return directory


def download_gguf(repository: str, revision: str | None, name: str) -> Path:
    """Checks the architecture and the types, by range requests, before it fetches weights."""
    import huggingface_hub as hub

    names, file_system = list_shard_names(name), hub.HfFileSystem()
    for shard_name in names:
        if not hub.is_offline_mode() and not hub.try_to_load_from_cache(
            repository, shard_name, revision=revision
        ):
            path = f"{repository}/{shard_name}"
            with file_system.open(path, revision=revision) as stream:
                values, _ = read_header(Path(path), stream, stream.size)
            if shard_name == names[0]:
                Metadata(Path(path), values)
    paths = [hub.hf_hub_download(repository, n, revision=revision) for n in names]
    return Path(paths[0])


@cache
def _open_files(files: tuple[File, ...]) -> tuple[Path, object]:
    """The second result owns the directory, and the cache keeps it alive."""
    stored: dict[str, tuple[str, Tensor]] = {}
    for index, file in enumerate(files):
        with file.path.open("rb") as stream:
            values, entries = read_header(file.path, stream, file.size)
        if index == 0:
            metadata = Metadata(file.path, values)
        if (values.get("split.no", 0), values.get("split.count") or 1) != (index, len(files)):
            cause = (
                "is part of a split model, but its name does not match its split.no and split.count"
            )
            raise CheckpointError(file.path, cause)
        for name, entry in entries.items():
            stored[name] = entry.type_name, Tensor(file, entry.offset, entry.shape, entry.dtype)
    if len(stored) != (count := metadata.get("split.tensors.count", int, len(stored))):
        raise CheckpointError(metadata.path, f"declares {count} tensors, but has {len(stored)}")

    config = create_config(metadata, stored)
    settings = config["quantization_config"] = {"quant_method": Gguf.name}
    if metadata.architecture == "qwen35moe":
        settings |= {f"tiled_{n}_heads": config[f"linear_num_{n}_heads"] for n in ("key", "value")}
    tensors: dict[str, Tensor] = {}
    for name, tensor in translate_tensors(metadata, config, stored):
        if tensors.setdefault(name, tensor) is not tensor:
            raise CheckpointError(metadata.path, f"has two tensors for {name}")
    config |= {
        "dtype": narrow_floats(tensors),
        "eos_token_id": get_stop_token_ids(metadata) or None,
    }
    config |= {"bos_token_id": metadata.get("tokenizer.ggml.bos_token_id", int, None)}
    if config["model_type"] == "qwen3_5_moe_text":  # mlx-lm knows only the multimodal wrapper.
        outer = {key: config[key] for key in ("dtype", "eos_token_id", "tie_word_embeddings")}
        outer["quantization_config"] = config.pop("quantization_config")
        config = {"model_type": "qwen3_5_moe", "text_config": config, **outer}

    text_files = create_tokenizer_files(metadata) | {"config.json": json.dumps(config)}
    parent = tempfile.TemporaryDirectory()
    (directory := Path(parent.name, metadata.path.name)).mkdir()  # Errors then name the file.
    for name, text in text_files.items():
        (directory / name).write_text(text, encoding="utf-8")
    GGUF_INDEXES[directory] = tensors
    return directory, parent
