"""`cuda_moe.load(expert_parallel=True)`, in real processes on gloo."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support.backends import needs_gpu
from support.cases import F32, assert_close
from support.expert_files import copy_with_changed_expert
from support.tiny_transformers import one_thread, save_checkpoint  # noqa: F401
from support.torch_ranks import (
    compute_logits,
    find_free_port,
    launch_ranks,
    list_listeners,
    run_cases_and_faults,
    run_with_shared_expert,
)

import cuda_moe
from cuda_moe.hf.modules.experts import get_weights
from cuda_moe.parallel import join_process_group


@pytest.mark.parametrize(
    ("device", "expert_counts"),
    [("cpu", [4, 4]), ("cpu", [2, 3, 3]), pytest.param("cuda", [4, 4], marks=needs_gpu)],
    ids=["two", "three", "two-on-one-gpu"],
)
def test_ranks_shard_eight_experts_and_detect_faults(device, expert_counts, tmp_path):
    base_options = {
        "path_or_repo": str(save_checkpoint(tmp_path / "model", "qwen2_moe")),
        "device": device,
    }
    cases = [base_options, base_options | {"bits": 4}, base_options | {"memory": "100kB"}]
    copy_with_changed_expert(tmp_path / "model")
    rank_results = launch_ranks(len(expert_counts), tmp_path, run_cases_and_faults, cases)

    for i, options in enumerate(cases):
        model, _ = cuda_moe.load(**options)
        experts, store = get_weights(model.model.layers[1].mlp.experts), model.expert_store
        ranks = [results[i] for results, _ in rank_results]
        assert all(torch.equal(rank["logits"], ranks[0]["logits"]) for rank in ranks)
        assert_close(ranks[0]["logits"].numpy(), compute_logits(model).numpy(), F32)
        assert [8 * rank["nbytes"] / (store or experts).nbytes for rank in ranks] == expert_counts
        assert_close(ranks[-1]["op"].numpy(), run_with_shared_expert(experts, device).numpy(), F32)

    for rank, (_, outcomes) in enumerate(rank_results):
        checkpoint_error, values_error, length_error, control, *after_exit = outcomes
        assert "Ranks 0 and 1 loaded different checkpoints: the tensor values" in checkpoint_error
        assert values_error.startswith("ValueError [fused_moe] Rank 1 has different inputs from")
        assert "from rank 0" in values_error
        assert (length_error, control) == (values_error, "ok")
        assert [line.split()[0] for line in after_exit] == ([] if rank == 1 else ["RuntimeError"])


def test_the_store_listens_only_on_master_addr(tmp_path):
    port = find_free_port()
    listeners = launch_ranks(2, tmp_path, list_listeners, MASTER_PORT=port)
    assert ("127.0.0.1", port) in listeners[0]
    assert {host for addresses in listeners for host, _ in addresses} == {"127.0.0.1"}


def test_all_ranks_are_clients_of_the_agent_store(tmp_path):
    server = socket.create_server(("127.0.0.1", 0))
    address = server.getsockname()
    agent_store = dist.TCPStore(*address, is_master=True, master_listen_fd=server.detach())
    key_count = agent_store.num_keys()
    environment = {"MASTER_PORT": address[1], "TORCHELASTIC_USE_AGENT_STORE": True}
    for addresses in launch_ranks(2, tmp_path, list_listeners, **environment):
        assert address not in addresses
    assert agent_store.num_keys() > key_count


def test_a_missing_environment_variable_is_named(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "0")
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    with pytest.raises(ValueError, match="environment variable MASTER_ADDR"):
        join_process_group("cpu")


PRINT_LISTENERS = """
import os
import psutil
import torch.distributed as dist
from cuda_moe.parallel import join_process_group
join_process_group("cpu")
dist.barrier()
for process in psutil.Process(), psutil.Process().parent():
    for connection in process.net_connections():
        if connection.status == psutil.CONN_LISTEN:
            os.write(1, f"listener {connection.laddr.ip}\\n".encode())
dist.barrier()
dist.destroy_process_group()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the example names Linux's loopback interface")
def test_the_torchrun_example_listens_only_on_loopback(tmp_path):
    page = Path(__file__).parents[2].joinpath("docs/guide/expert-parallel.md").read_text()
    command, script = re.findall(r"```\w+\n(.*?)```", page.partition("## With")[2], re.S)[:2]
    (tmp_path / "run.py").write_text(script.partition("model, tokenizer")[0] + PRINT_LISTENERS)
    command = command.replace("torchrun", f"exec '{sys.executable}' -m torch.distributed.run")
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    output = subprocess.check_output(
        command, shell=True, cwd=tmp_path, env=environment, text=True, timeout=600
    )
    assert set(re.findall(r"listener (\S+)", output)) == {"127.0.0.1"}


def test_a_single_process_is_rejected(tmp_path):
    with pytest.raises(ValueError, match="needs several processes"):
        cuda_moe.load(tmp_path, expert_parallel=True)
