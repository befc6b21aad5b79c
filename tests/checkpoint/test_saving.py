"""`replace_directory_atomically`, on small safetensors files and without a framework."""

import errno
import itertools
import json
import mmap
import os
import shutil
import stat
import threading
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support.files import read_files

from moe_core.checkpoint.index import list_weight_files
from moe_core.checkpoint.saving import replace_directory_atomically

INDEX = "model.safetensors.index.json"
UNRELATED = {"README.md": b"notes", ".git/HEAD": b"ref", "tokenizer.json": b"{}"}
MUTATIONS = ("replace", "link", "symlink", "unlink", "mkdir", "rmdir")


def write_model(directory, version, shard_count=1, has_index=False, has_adapter=False):
    directory.mkdir(exist_ok=True)
    weight_map = {}
    for index in range(shard_count):
        name = f"model-{index + 1:05}-of-{shard_count:05}.safetensors"
        name = name if shard_count > 1 else "model.safetensors"
        tensors = {key: np.full(4, version) for key in "abc"[index::shard_count]}
        save_file(tensors, directory / name)
        weight_map |= dict.fromkeys(tensors, name)
    if shard_count > 1 or has_index:
        (directory / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    if has_adapter:
        save_file({"a": np.full(4, version)}, directory / "adapter_model.safetensors")
        (directory / "adapter_config.json").write_text("{}")
    (directory / "config.json").write_text(json.dumps([version, has_adapter]))


def write_unrelated_files(directory):
    for name, content in UNRELATED.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)


def save_model(directory, version, **layout):
    with replace_directory_atomically(directory) as staging:
        write_model(staging, version, **layout)


def read_version(directory):
    """Checks that the file selection of transformers, mlx-lm and moe_core gives one whole model."""
    version, has_adapter = json.loads((directory / "config.json").read_text())
    names = {"model.safetensors"}
    if not (directory / "model.safetensors").is_file():
        names = set(json.loads((directory / INDEX).read_text())["weight_map"].values())
    matching = [n for n in os.listdir(directory) if Path(n).match("model*.safetensors")]
    for files in (names, matching, list_weight_files(directory)):
        items = [item for name in files for item in load_file(directory / name).items()]
        assert sorted((key, value[0]) for key, value in items) == [(key, version) for key in "abc"]
    assert (directory / "adapter_config.json").exists() == has_adapter
    if has_adapter:
        assert load_file(directory / "adapter_model.safetensors")["a"][0] == version
    return version


def intercept_mutations(monkeypatch, callback):
    """Calls `callback` before each change to a directory."""

    def wrap(function):
        def call(*args, **options):
            callback()
            return function(*args, **options)

        return call

    for name in MUTATIONS:
        monkeypatch.setattr(os, name, wrap(getattr(os, name)))


LAYOUTS = {
    "single": {},
    "indexed": {"has_index": True},
    "two": {"shard_count": 2},
    "three": {"shard_count": 3, "has_adapter": True},
}
TRANSITIONS = [
    ("single", "single"),
    ("single", "three"),
    ("indexed", "two"),
    ("three", "single"),
    ("two", "indexed"),
    ("three", "two"),
]


@pytest.fixture
def skip_fsync(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.mark.usefixtures("skip_fsync")
@pytest.mark.parametrize(("old", "new"), TRANSITIONS)
def test_kill_at_any_step_leaves_one_whole_model(tmp_path, monkeypatch, old, new):
    write_model(directory := tmp_path / "model", 1, **LAYOUTS[old])
    write_model(expected := tmp_path / "expected", 3)
    write_unrelated_files(directory)
    write_unrelated_files(expected)
    snapshots, copying = [], threading.Lock()

    def take_snapshot():
        if copying.acquire(blocking=False):
            snapshots.append(tmp_path / str(len(snapshots)))
            shutil.copytree(directory, snapshots[-1], symlinks=True)
            copying.release()

    with monkeypatch.context() as patch:
        intercept_mutations(patch, take_snapshot)
        save_model(directory, 2, **LAYOUTS[new])
    versions = [read_version(snapshot) for snapshot in snapshots]
    assert versions == sorted(versions)
    assert set(versions) == {1, 2}
    for snapshot in snapshots:  # The next save removes what the killed one left.
        save_model(snapshot, 3)
        assert read_files(snapshot) == read_files(expected)
        assert sorted(os.listdir(snapshot)) == sorted(os.listdir(expected))


@pytest.mark.usefixtures("skip_fsync")
@pytest.mark.parametrize(("old", "new"), TRANSITIONS)
def test_interrupt_at_any_step_leaves_one_whole_model(tmp_path, monkeypatch, old, new):
    write_model(expected := tmp_path / "expected", 2, **LAYOUTS[new])
    for step in itertools.count():
        write_model(directory := tmp_path / str(step), 1, **LAYOUTS[old])
        before, counter = read_files(directory), itertools.count()

        def interrupt(counter=counter, step=step):
            if next(counter) == step:
                raise KeyboardInterrupt

        try:
            with monkeypatch.context() as patch:
                intercept_mutations(patch, interrupt)
                save_model(directory, 2, **LAYOUTS[new])
        except KeyboardInterrupt:
            assert read_version(directory) == 2 or read_files(directory) == before
        else:
            break
    assert step > 5
    assert read_files(directory) == read_files(expected)


def test_first_save_is_invisible_until_complete(tmp_path, monkeypatch):
    directory = tmp_path / "parent" / "model"

    def check_directory():
        assert not (directory / "config.json").exists() or read_version(directory) == 1

    intercept_mutations(monkeypatch, check_directory)
    save_model(directory, 1, **LAYOUTS["three"])
    assert read_version(directory) == 1


def test_failed_first_save_leaves_no_directory(tmp_path):
    with pytest.raises(OSError, match="full"), replace_directory_atomically(tmp_path / "model"):
        raise OSError(errno.ENOSPC, "full")
    assert not os.listdir(tmp_path)


def test_files_are_synced_before_they_become_visible(tmp_path, monkeypatch):
    write_model(tmp_path, 1)
    synced = set()

    def record_sync(descriptor):
        if read_version(tmp_path) == 1:
            synced.add(os.fstat(descriptor).st_ino)

    monkeypatch.setattr(os, "fsync", record_sync)
    save_model(tmp_path, 2, shard_count=2)
    assert {path.stat().st_ino for path in (tmp_path, *tmp_path.iterdir())} <= synced


def test_link_targets_and_memory_maps_are_unchanged(tmp_path):
    write_model(blobs := tmp_path / "blobs", 1)
    (snapshot := tmp_path / "snapshot").mkdir()
    for name in os.listdir(blobs):
        (snapshot / name).symlink_to(f"../blobs/{name}")
    save_model(snapshot, 2)
    with (snapshot / "model.safetensors").open("rb") as stream:
        memory = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
    before = memory[:]
    save_model(snapshot, 3)
    assert (read_version(blobs), read_version(snapshot), memory[:]) == (1, 3, before)


def test_destination_keeps_its_identity(tmp_path, monkeypatch):
    """The destination may be a link, the working directory or a mount point."""
    write_model(directory := tmp_path / "model", 1)
    (tmp_path / "link").symlink_to("model")
    inode = directory.stat().st_ino
    monkeypatch.chdir(directory)
    tmp_path.chmod(stat.S_IRUSR | stat.S_IXUSR)
    try:
        for version, destination in enumerate((".", tmp_path / "link"), 2):
            save_model(destination, version)
            assert read_version(Path()) == version
    finally:
        tmp_path.chmod(stat.S_IRWXU)
    assert (tmp_path / "link").is_symlink()
    assert directory.stat().st_ino == inode


def test_stale_settings_are_removed_and_subdirectories_merged(tmp_path):
    write_model(tmp_path, 1)
    write_unrelated_files(tmp_path)
    for name in ("hf_quant_config.json", "generation_config.json"):
        (tmp_path / name).write_text("{}")
    with replace_directory_atomically(tmp_path) as staging:
        write_model(staging, 2)
        (staging / ".git").mkdir()
        (staging / ".git" / "new").write_text("")
    assert set(read_files(tmp_path)) == {*UNRELATED, ".git/new", "config.json", "model.safetensors"}


def test_unknown_weight_file_is_neither_deleted_nor_mixed_in(tmp_path):
    write_model(tmp_path, 1)
    shutil.copy(tmp_path / "model.safetensors", tmp_path / "model_backup.safetensors")
    before = read_files(tmp_path)
    with pytest.raises(FileExistsError, match="model_backup"):
        save_model(tmp_path, 2)
    assert read_files(tmp_path) == before


def test_file_as_destination_is_rejected(tmp_path):
    (tmp_path / "file").write_text("data")
    with pytest.raises(NotADirectoryError, match="file"):
        save_model(tmp_path / "file", 1)


def raise_unsupported(*args, **options):
    raise OSError(errno.EPERM, "Operation not permitted")


def test_filesystem_without_links(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "link", raise_unsupported)
    save_model(tmp_path, 1)
    save_model(tmp_path, 2)
    monkeypatch.setattr(os, "symlink", raise_unsupported)
    with pytest.raises(OSError, match="Save to a new directory"):
        save_model(tmp_path, 3)
    save_model(tmp_path / "new", 3)
    assert (read_version(tmp_path), read_version(tmp_path / "new")) == (2, 3)


def test_concurrent_saves_are_serialized(tmp_path):
    threads = [
        threading.Thread(target=save_model, args=(tmp_path, count), kwargs={"shard_count": count})
        for count in (1, 2, 3)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(list(tmp_path.glob("*.safetensors"))) == read_version(tmp_path)
