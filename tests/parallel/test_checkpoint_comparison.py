"""`compare_checkpoints`, with one thread per rank."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from support.expert_files import write_safetensors
from support.quantized_checkpoints import ModelOpt

from moe_core import parallel
from moe_core.checkpoint.index import index_safetensors

CONFIG = {"quantization_config": ModelOpt().config}
WEIGHT, INPUT_SCALE = "experts.3.up_proj.weight", "experts.3.up_proj.input_scale"
TENSORS = {WEIGHT: np.arange(250, dtype=np.uint8), INPUT_SCALE: np.ones((), np.float32)}


def write_tensors(directory, tensors):
    directory.mkdir()
    write_safetensors(directory / "model.safetensors", tensors)
    return directory


def compare_ranks(*checkpoints):
    """Takes a directory and a config per rank. Returns each rank's exception or None."""
    barrier, rows = threading.Barrier(len(checkpoints), timeout=60), [None] * len(checkpoints)

    def all_gather(rank, row):
        rows[rank] = row
        barrier.wait()
        gathered = np.stack(rows)
        barrier.wait()
        return gathered

    with ThreadPoolExecutor(len(checkpoints)) as executor:
        futures = [
            executor.submit(
                parallel.compare_checkpoints,
                index_safetensors(directory),
                config,
                partial(all_gather, rank),
            )
            for rank, (directory, config) in enumerate(checkpoints)
        ]
        return [future.exception() for future in futures]


def test_ranks_that_share_files_read_no_tensor(tmp_path, monkeypatch):
    directory = write_tensors(tmp_path / "model", TENSORS)
    monkeypatch.delattr("os.preadv")
    assert compare_ranks((directory, CONFIG), (directory, CONFIG)) == [None, None]


def test_copies_agree_despite_file_layout_and_unused_tensors(tmp_path):
    original = write_tensors(tmp_path / "original", TENSORS)
    copy = shutil.copytree(original, tmp_path / "copy")
    reordered = write_tensors(
        tmp_path / "other", {INPUT_SCALE: np.zeros(1), WEIGHT: TENSORS[WEIGHT]}
    )
    assert compare_ranks(*((path, CONFIG) for path in (original, copy, reordered))) == [None] * 3


@pytest.mark.parametrize(
    ("tensor_changes", "config_changes", "cause"),
    [
        *(({WEIGHT: TENSORS[WEIGHT] ^ (np.arange(250) == i)}, {}, "values") for i in (0, 100, 249)),
        ({WEIGHT: TENSORS[WEIGHT].reshape(2, -1)}, {}, "shapes or dtypes"),
        ({}, {"norm_topk_prob": True}, "config.json"),
    ],
)
def test_any_difference_raises_on_every_rank(
    tmp_path, monkeypatch, tensor_changes, config_changes, cause
):
    monkeypatch.setattr(parallel, "_CHUNK_BYTES", 64)
    original = write_tensors(tmp_path / "original", TENSORS), CONFIG
    changed = write_tensors(tmp_path / "changed", TENSORS | tensor_changes), CONFIG | config_changes
    for error in compare_ranks(original, original, changed):
        assert isinstance(error, ValueError)
        assert "Ranks 0 and 2 loaded different checkpoints" in str(error)
        assert cause in str(error)
