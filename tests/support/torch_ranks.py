"""Starts `torch.distributed` ranks on loopback, with the variables that torchrun would set."""

import multiprocessing
import os
import socket

import psutil
import torch
import torch.distributed as dist

import cuda_moe
from cuda_moe.parallel import join_process_group


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def launch_ranks(world_size, directory, scenario, *arguments, **environment):
    """Returns each rank's result. Unlike torchrun, this lets the others outlive a failed rank."""
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    environment = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": find_free_port(),
        "GLOO_SOCKET_IFNAME": loopback,
        "WORLD_SIZE": world_size,
        "LOCAL_WORLD_SIZE": world_size,
        **environment,
    }
    # Forks share one slow import, which on a GPU may already have initialized CUDA.
    context = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
    context.set_forkserver_preload(["cuda_moe.hf"])
    paths = [directory / f"{rank}.pt" for rank in range(world_size)]
    processes = [
        context.Process(target=run_rank, args=(rank, environment, path, scenario, arguments))
        for rank, path in enumerate(paths)
    ]
    for process in processes:
        process.start()
    try:
        for process in processes:
            process.join(600)
        return list(map(torch.load, paths))
    finally:
        for process in processes:
            process.kill()


def run_rank(rank, environment, output_path, scenario, arguments):
    environment |= {"RANK": rank, "LOCAL_RANK": rank}
    os.environ.update({name: str(value) for name, value in environment.items()})
    torch.set_num_threads(1)
    torch.save(scenario(rank, *arguments), output_path)
    os._exit(0)


def compute_logits(model, prompt=range(1, 20)):
    return model(torch.tensor([prompt], device=model.device)).logits.cpu()


def run_with_shared_expert(experts, device):
    """Calls the op directly, since transformers' models add their shared experts themselves."""
    torch.manual_seed(0)
    inputs = torch.randn(3, 64), torch.randint(-1, 9, (3, 2)), torch.rand(3, 2)
    x, ids, scores = (tensor.to(device) for tensor in inputs)
    shared = cuda_moe.Experts.synthetic(64, 64, 1, device=device)
    return cuda_moe.fused_moe(x, ids, scores, experts, shared=shared, shared_gate=x[0]).cpu()


def list_listeners(rank):
    """Joins the process group, and returns the addresses that this process listens on."""
    join_process_group("cpu")
    dist.barrier()
    connections = psutil.Process().net_connections()
    dist.barrier()
    return [tuple(c.laddr) for c in connections if c.status == psutil.CONN_LISTEN]


def run_cases_and_faults(rank, cases):
    """Runs each case. Then rank 1 has a different checkpoint, has different inputs, and exits."""
    results, outcomes = [], []
    models = [cuda_moe.load(**options, expert_parallel=True)[0] for options in cases]
    for model in models:
        shard, store = model.model.layers[1].mlp.experts.external_weights, model.expert_store
        results.append({"logits": compute_logits(model), "nbytes": (store or shard.local).nbytes})
        results[-1]["op"] = run_with_shared_expert(shard, model.device)
    try:
        directory = cases[0]["path_or_repo"] + "-changed" * (rank == 1)
        cuda_moe.load(**cases[0] | {"path_or_repo": directory}, expert_parallel=True)
        outcomes.append("ok")
    except ValueError as error:
        outcomes.append(str(error))
    for prompt in ([1, 2 + (rank == 1)], [1] * (1 + (rank == 1)), [1, 2], None):
        if prompt is None and rank == 1:
            break
        try:
            compute_logits(models[0], prompt or [1])
            outcomes.append("ok")
        except (ValueError, RuntimeError) as error:
            outcomes.append(f"{type(error).__name__} {error}")
    return results, outcomes
