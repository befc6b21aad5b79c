"""`load(expert_parallel=True)`, in real processes on MLX's ring backend."""

import json

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten
from support.cases import F32, assert_bitwise_equal, assert_close
from support.expert_files import copy_with_changed_expert
from support.mlx_ranks import compute_float32_logits, launch_ranks
from support.real_layer import MODEL
from support.tiny_mlx_models import save_tiny_model

import mlx_moe


def run_cases(tmp_path, world_size, cases):
    """Yields each case's single-process model, the distributed logits and each rank's bytes."""
    stdout = launch_ranks(tmp_path, world_size, "save_logits", tmp_path, *map(json.dumps, cases))
    for i, options in enumerate(cases):
        results = [np.load(tmp_path / f"{i}-{rank}.npy") for rank in range(world_size)]
        for result in results[1:]:
            assert_bitwise_equal(result, results[0])
        with mx.stream(mx.cpu):
            yield mlx_moe.load(**options)[0], results[0], [int(p.split()[i]) for p in stdout]


def assert_sharded(model, rank_bytes, fractions):
    sizes = {name: array.nbytes for name, array in tree_flatten(model.parameters())}
    routed = sum(size for name, size in sizes.items() if "switch_mlp" in name)
    others = sum(sizes.values()) - routed
    np.testing.assert_allclose((np.array(rank_bytes) - others) / routed, fractions, atol=0.02)


def test_three_ranks_shard_eight_experts(tmp_path):
    # A gated shared expert in a fused block, and a model that does its own weighted sum.
    fused, unfused = (
        str(save_tiny_model(tmp_path / model_type, model_type))
        for model_type in ("qwen2_moe", "ernie4_5_moe")
    )
    cases = [
        {"path_or_repo": fused},
        {"path_or_repo": unfused, "bits": 4},
        {"path_or_repo": fused, "memory": "100kB"},
    ]
    for i, (model, result, rank_bytes) in enumerate(run_cases(tmp_path, 3, cases)):
        assert_close(result, np.array(compute_float32_logits(model)), F32)
        if i == 0:
            assert_sharded(model, rank_bytes, [2 / 8, 3 / 8, 3 / 8])


def test_different_inputs_and_an_exited_rank_raise_on_every_rank(tmp_path):
    copy_with_changed_expert(directory := save_tiny_model(tmp_path / "model"))
    first, exited, last = launch_ranks(tmp_path, 3, "inject_faults", directory)
    for stdout in (first, exited, last):
        checkpoint_error, values_error, length_error, control, *_ = stdout.splitlines()
        assert "Ranks 0 and 1 loaded different checkpoints: the tensor values" in checkpoint_error
        assert "Rank 1 has different inputs from rank 0" in values_error
        assert (length_error, control) == (values_error, "ok")
    assert all("connection to a peer was lost" in stdout for stdout in (first, last))


def test_a_single_process_is_rejected(tmp_path):
    with pytest.raises(ValueError, match="needs several processes"):
        mlx_moe.load(save_tiny_model(tmp_path), expert_parallel=True)


@pytest.mark.model
def test_granite_on_two_ranks(tmp_path):
    for model, result, rank_bytes in run_cases(tmp_path, 2, [{"path_or_repo": MODEL}]):
        assert_sharded(model, rank_bytes, [0.5, 0.5])
        assert_close(result, np.array(compute_float32_logits(model)), F32)
