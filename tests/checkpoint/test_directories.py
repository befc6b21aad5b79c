"""Every loader selects the same weight files in a directory with stale or missing files."""

import json

import numpy as np
import pytest
from support.mlx_ranks import compute_logits
from support.tiny_transformers import compute_output, make_tiny_model, one_thread, save_checkpoint  # noqa: F401

import cuda_moe
import mlx_moe

INDEX = "model.safetensors.index.json"

pytestmark = [
    pytest.mark.parametrize("memory", [None, "200kB"]),
    pytest.mark.parametrize("package", [mlx_moe, cuda_moe], ids=["mlx", "torch"]),
]


def load_and_run(package, directory, memory):
    if package is mlx_moe:
        return np.array(compute_logits(mlx_moe.load(directory, memory=memory)[0]))
    return compute_output(cuda_moe.load(directory, memory=memory, device="cpu")[0]).numpy()


def add_shards(directory, shard_size, factor=1):
    model = make_tiny_model("qwen3_moe")
    for parameter in model.parameters():
        parameter.mul_(factor)
    model.save_pretrained(source := directory.parent / shard_size, max_shard_size=shard_size)
    for path in source.glob("model*"):
        path.replace(directory / path.name)


@pytest.mark.parametrize(
    "scenario", ["old shards", "old index", "bare index", "no index", "auxiliary model", "brackets"]
)
def test_stale_files_do_not_change_the_output(tmp_path, package, memory, scenario):
    directory = save_checkpoint(tmp_path / "model")
    expected = load_and_run(package, directory, memory)
    (directory / "model.safetensors").unlink()
    if scenario == "old shards":
        add_shards(directory, "100kB", factor=2)
    add_shards(directory, "300kB")
    index = json.loads((directory / INDEX).read_text())
    if scenario == "old index":
        index["weight_map"] = dict.fromkeys(index["weight_map"], "model-00001-of-00099.safetensors")
    if scenario == "bare index":
        del index["metadata"]
    if scenario == "auxiliary model":
        index["weight_map"]["mtp.weight"] = "mtp.safetensors"
    (directory / INDEX).write_text(json.dumps(index))
    if scenario == "no index":
        (directory / INDEX).unlink()
    if scenario == "brackets":
        directory = directory.rename(tmp_path / "model [new]")
    np.testing.assert_array_equal(load_and_run(package, directory, memory), expected)


def test_two_complete_checkpoints_are_rejected(tmp_path, package, memory):
    add_shards(directory := save_checkpoint(tmp_path / "model"), "300kB", factor=2)
    with pytest.raises(OSError, match=r"model\.safetensors holds .* as does model-00001-of"):
        load_and_run(package, directory, memory)
