"""Expert parallelism: the ops on experts that are sharded over `torch.distributed` ranks."""

import os
import socket
from collections.abc import Mapping
from functools import partial
from threading import Lock
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from cuda_moe.devices import Device, choose_device
from cuda_moe.interop import to_numpy
from moe_core.checkpoint import index as files
from moe_core.parallel import check_agreement, compare_checkpoints, compute_fingerprint

_collective_lock = Lock()


def get_local_world_size() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def join_process_group(device: Device) -> torch.device:
    """Joins the default process group, unless the caller has. Returns this rank's device."""
    ranks = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))
    if ranks == 1:
        raise ValueError("[load] expert_parallel needs several processes, started by torchrun.")
    gpus = torch.cuda.device_count()
    has_own_gpu = device is None and gpus >= get_local_world_size()
    if device is None and gpus:
        device = int(os.environ.get("LOCAL_RANK", 0)) % gpus
    chosen = choose_device("load", device)
    if not dist.is_initialized():
        _init_process_group("nccl" if has_own_gpu else "gloo", ranks)  # NCCL cannot share a GPU.
    return chosen


def _init_process_group(backend: str, world_size: int) -> None:
    """Binds the unauthenticated TCP store to MASTER_ADDR. torch would bind it to all interfaces."""
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        dist.init_process_group(backend)  # torchrun hosts the store, and every rank is a client.
        return
    if missing := [n for n in ("RANK", "MASTER_ADDR", "MASTER_PORT") if not os.environ.get(n)]:
        raise ValueError(f"[load] expert_parallel needs the environment variable {missing[0]}.")
    host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    rank, listener = int(os.environ["RANK"]), None
    if rank == 0:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family).detach()
    store = dist.TCPStore(
        host, port, world_size, rank == 0, dist.default_pg_timeout, master_listen_fd=listener
    )
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size)


def check_same_checkpoint(
    tensors: Mapping[str, files.Tensor], config: Mapping[str, Any], device: torch.device
) -> None:
    """A collective: raises `ValueError` on every rank if their checkpoints differ."""
    with _collective_lock:
        compare_checkpoints(tensors, config, partial(_all_gather, device=device))


def _all_gather(row: np.ndarray, device: torch.device) -> np.ndarray:
    local_row = torch.tensor(row, device=device)
    rows = [torch.empty_like(local_row) for _ in range(dist.get_world_size())]
    dist.all_gather(rows, local_row)
    return torch.stack(rows).numpy(force=True)


def run_sharded(operator: Any, *values: Any) -> Tensor:
    """Runs `operator` on the local experts, which skip other ranks' ids, and sums over ranks."""
    arguments = operator.check_arguments(values)
    op, x, shard = operator.name, arguments["x"], arguments["experts"]
    if torch.compiler.is_compiling() or (x.is_cuda and torch.cuda.is_current_stream_capturing()):
        raise ValueError(
            f"[{op}] Ranks compare their inputs on the host, so they cannot be compiled, or "
            "captured in a CUDA graph."
        )
    local = {"ids": arguments["ids"].long() - shard.first_id, "out_dtype": torch.float32}
    total = operator.call(*(shard.localize_arguments(arguments) | local).values())
    inputs = [to_numpy(tensor.cpu()) for tensor in shard.get_replicated_inputs(arguments)]
    local_fingerprint = compute_fingerprint(shard.name, inputs)
    with _collective_lock:
        # Before the sum, which would hang or abort on inputs of different sizes.
        check_agreement(op, _all_gather(local_fingerprint, x.device))
        dist.all_reduce(total)
    return total.to(arguments["out_dtype"] or x.dtype)
