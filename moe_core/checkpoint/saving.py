"""Replaces the model in a directory atomically, and preserves the directory's other files.

The directory itself is never renamed, since it may be a mount point, the working directory or in a
read-only parent. Instead, each file that changes becomes a symbolic link through one more link,
`WORK/current`, which points to `WORK/old`. Renaming that link to point to `WORK/new` commits the
save, and the links are then replaced by the files. Every intermediate state is a complete model.
"""

import fcntl
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from moe_core.checkpoint.errors import CheckpointError
from moe_core.checkpoint.index import index_files

_WORK_PREFIX = ".moe-save-"
_SINGLE_FILE = "model.safetensors"
_ONLY_SHARD = "model-00001-of-00001.safetensors"
_INDEX = "model.safetensors.index.json"
_WEIGHTS_GLOB = "model*.safetensors"
_WEIGHT_FILE = re.compile(
    r"model(\.safetensors)?(-\d+-of-\d+)?\.safetensors(\.index\.json)?"
    r"|pytorch_model(-\d+-of-\d+)?\.bin(\.index\.json)?"
)
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_COMPANION_FILES = {
    "config.json": ("generation_config.json", "hf_quant_config.json", "quantize_config.json"),
    "tokenizer_config.json": ("tokenizer.json", "chat_template.jinja"),
    "adapter_config.json": _ADAPTER_WEIGHTS,
}
"""Files that a loader merges with the key, and which are stale once the key is replaced."""
_EMPTY_SAFETENSORS = (8).to_bytes(8, "little") + b"{}".ljust(8)


@contextmanager
def replace_directory_atomically(destination: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields an empty staging directory, whose files replace the model in `destination` on exit.

    After an exception, a kill or a power loss at any point, `destination` holds either the whole
    old model or the whole new one. Files of the old model that a loader would read are removed, and
    all others are kept. No file is modified in place, so memory maps and link targets stay valid.
    """
    directory = Path(destination).expanduser().resolve()
    if directory.exists() and not directory.is_dir():
        raise NotADirectoryError(f"[save] The destination {directory} is not a directory.")
    created = [path for path in (directory, *directory.parents) if not path.exists()]
    directory.mkdir(parents=True, exist_ok=True)
    with _lock_directory(directory):
        work = directory / f"{_WORK_PREFIX}{uuid.uuid4().hex}"
        try:
            (staging := work / "new").mkdir(parents=True)
            has_model = any(map(_is_model_file, os.listdir(directory)))
            has_model |= any(directory.glob("*/adapter_config.json"))  # PEFT's named adapters.
            if has_model:
                _create_current_link(work)
            yield staging
            _sync_paths([*staging.rglob("*"), *(path.parent for path in created)])
            if has_model:
                _replace_model(directory, work)
            else:
                _move_files(staging, directory)
        finally:
            _remove_work_directory(directory, work)
            if not os.listdir(directory) and created:
                directory.rmdir()


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    """Serializes saves, and cleans up after any that was killed."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        except OSError:
            pass  # The filesystem has no locks, so another work directory may still be in use.
        else:
            for work in sorted(directory.glob(f"{_WORK_PREFIX}*")):
                _remove_work_directory(directory, work)
        yield
    finally:
        with suppress(OSError):  # Closing does not unlock while a forked child has the descriptor.
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def _is_model_file(name: str) -> bool:
    is_weights = Path(name).match(_WEIGHTS_GLOB) or _WEIGHT_FILE.fullmatch(name) is not None
    return is_weights or name in ("config.json", "adapter_config.json", *_ADAPTER_WEIGHTS)


def _create_current_link(work: Path) -> None:
    (work / "old").mkdir()
    try:
        (work / "current").symlink_to("old")
    except OSError as error:
        raise OSError(
            error.errno,
            f"[save] Replacing the model in {work.parent} needs a symbolic link, which cannot be "
            f"created there ({error.strerror}). Save to a new directory.",
        ) from error


def _move_files(staging: Path, directory: Path) -> None:
    """The first save needs no links: no loader accepts a directory until it has config.json."""
    order = {"adapter_config.json": 1, "config.json": 2}
    for name in sorted(_list_files(staging), key=lambda name: order.get(name, 0)):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        os.replace(staging / name, directory / name)
        _sync_paths([(directory / name).parent])


def _replace_model(directory: Path, work: Path) -> None:
    staging = work / "new"
    _find_stale_files(directory, staging)  # Raises before anything has changed.
    # No link can represent an absent model.safetensors: transformers would prefer an empty file to
    # the shards, and mlx-lm fails on a dangling link. So both models are sharded for the commit.
    has_weights = all(any(model_dir.glob(_WEIGHTS_GLOB)) for model_dir in (directory, staging))
    if has_weights and (directory / _SINGLE_FILE).exists() != (staging / _SINGLE_FILE).exists():
        _shard_single_file(directory, work / "old.index")
        _shard_single_file(staging, work / "new.index")
    names = sorted(_list_files(staging) | _find_stale_files(directory, staging))

    (work / "empty").write_bytes(_EMPTY_SAFETENSORS)
    for name in names:
        if (directory / name).exists():
            _link_file(directory / name, work / "old" / name)
        for path in (work / "old" / name, staging / name):
            if "/" not in name and path.match(_WEIGHTS_GLOB) and not path.exists():
                path.symlink_to("../empty")  # mlx-lm opens every file that matches.
    _sync_paths([work / "empty", *(p for p in work.rglob("*") if p.is_dir()), work, directory])

    for name in names:
        (parent := (directory / name).parent).mkdir(parents=True, exist_ok=True)
        target = os.path.relpath(work / "current" / name, parent.resolve())
        _replace_with_link(directory / name, target, work)
    _sync_paths({(directory / name).parent for name in names})
    _replace_with_link(work / "current", "new", work)


def _find_stale_files(directory: Path, staging: Path) -> set[str]:
    """Returns the old files that a loader would combine with, or prefer to, the staged files."""
    present, staged = set(os.listdir(directory)), _list_files(staging)
    stale = {name for key in staged for name in _COMPANION_FILES.get(key, ())}
    if any(staging.glob(_WEIGHTS_GLOB)):
        stale |= set(filter(_WEIGHT_FILE.fullmatch, present))
        if present.intersection(_ADAPTER_WEIGHTS):  # mlx-lm's adapters apply only on request.
            stale |= {"adapter_config.json", *_ADAPTER_WEIGHTS}
        matching = {path.name for path in directory.glob(_WEIGHTS_GLOB)}
        if unknown := matching - stale - staged:
            stale |= matching & _read_indexed_files(directory)
        if name := min(unknown - stale, default=None):
            raise FileExistsError(
                f"[save] {directory / name} is not part of the model there, but loaders read every "
                f"{_WEIGHTS_GLOB}. Move it, or save to another directory."
            )
    return stale & present


def _read_indexed_files(directory: Path) -> set[str]:
    with suppress(OSError, ValueError, KeyError):  # An unreadable index lists no files.
        return set(json.loads((directory / _INDEX).read_bytes())["weight_map"].values())
    return set()


def _shard_single_file(directory: Path, backup: Path) -> None:
    """Turns any model.safetensors into one shard. `backup` records the index that it had."""
    try:
        tensor_names = index_files([directory / _SINGLE_FILE])
    except (CheckpointError, FileNotFoundError):
        return  # It is absent, or too corrupt to load.
    if (directory / _INDEX).exists():
        _link_file(directory / _INDEX, backup)
    else:
        backup.mkdir()
    index = {"metadata": {}, "weight_map": dict.fromkeys(tensor_names, _ONLY_SHARD)}
    (temporary := backup.with_name("index")).write_text(json.dumps(index))
    _sync_paths([temporary, backup.parent])
    for source, name in ((temporary, _INDEX), (directory / _SINGLE_FILE, _ONLY_SHARD)):
        os.replace(source, directory / name)
        _sync_paths([directory])


def _unshard_single_file(directory: Path, backup: Path) -> None:
    """Undoes `_shard_single_file`, even if it was interrupted."""
    if not backup.exists():
        return
    if not (directory / _SINGLE_FILE).exists():
        if not (directory / _ONLY_SHARD).exists():
            return  # Another program has saved here since this save was killed.
        os.replace(directory / _ONLY_SHARD, directory / _SINGLE_FILE)
        _sync_paths([directory])
    if backup.is_dir():
        (directory / _INDEX).unlink(missing_ok=True)
    else:
        os.replace(backup, directory / _INDEX)


def _remove_work_directory(directory: Path, work: Path) -> None:
    """Replaces the links by the current model's files. This both completes and rolls back."""
    if (work / "current").is_symlink():
        _sync_paths([work])
        model_dir = work / os.readlink(work / "current")
        names = {*_list_files(work / "old"), *_list_files(work / "new"), *os.listdir(directory)}
        links = [n for n in sorted(names) if _is_link_into(directory / n, work)]
        for name in links:
            if (model_dir / name).exists() and not _is_placeholder(model_dir / name):
                os.replace(model_dir / name, directory / name)
            else:
                (directory / name).unlink()
        _sync_paths({directory, *((directory / name).parent for name in links)})
        _unshard_single_file(directory, model_dir.with_suffix(".index"))
        _sync_paths([directory])
        (work / "current").unlink()
    shutil.rmtree(work, ignore_errors=True)  # NFS keeps files that are still mapped.


def _is_link_into(path: Path, work: Path) -> bool:
    return path.is_symlink() and work.name in path.readlink().parts


def _is_placeholder(path: Path) -> bool:
    return path.is_symlink() and os.readlink(path) == "../empty"


def _link_file(source: Path, target: Path) -> None:
    """Gives `target` the contents of `source`, without copying them if possible."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_symlink():
        target.symlink_to(source.resolve())
        return
    try:
        os.link(source, target)
    except OSError:  # The filesystem has no hard links, or the file is another user's.
        shutil.copy2(source, target)
        _sync_paths([target])


def _replace_with_link(path: Path, target: str, work: Path) -> None:
    (work / "link").symlink_to(target)
    os.replace(work / "link", path)


def _list_files(directory: Path) -> set[str]:
    return {str(path.relative_to(directory)) for path in directory.rglob("*") if not path.is_dir()}


def _sync_paths(paths: Iterable[Path]) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
            if command := getattr(fcntl, "F_FULLFSYNC", None):  # macOS needs it to flush the drive.
                with suppress(OSError):
                    fcntl.fcntl(descriptor, command)
        except OSError:
            if not path.is_dir():  # Some network filesystems cannot sync a directory.
                raise
        finally:
            os.close(descriptor)
