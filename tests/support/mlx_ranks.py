"""Starts ranks on loopback. Each runs this file, with the name of a scenario and its arguments."""

import contextlib
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

if __name__ == "__main__":
    sys.modules["torch"] = None  # transformers would import it, which takes most of a rank's time.

import mlx.core as mx
from mlx_lm.models.cache import make_prompt_cache

import mlx_moe


def launch_ranks(directory, world_size, scenario, *arguments):
    """Returns what each rank printed. This sets the variables that mlx.launch would."""
    with contextlib.ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(world_size)
        ]
        hosts = [[f"127.0.0.1:{s.getsockname()[1]}"] for s in sockets]
    (directory / "hosts.json").write_text(json.dumps(hosts))
    command = [sys.executable, __file__, scenario, *map(str, arguments)]
    environment = os.environ | {
        "MLX_HOSTFILE": str(directory / "hosts.json"),
        "MLX_MOE_THREADS": "1",
    }
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    processes = [
        subprocess.Popen(command, env=environment | {"MLX_RANK": str(rank)}, **pipes)
        for rank in range(world_size)
    ]
    try:
        # Connecting times out after a few seconds, so the ranks wait until all have imported.
        for process in processes:
            process.stdout.readline()
        for process in processes:
            print(file=process.stdin, flush=True)
        return [process.communicate(timeout=600)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()


def compute_logits(model):
    """Returns the logits of a prompt and two decode steps."""
    cache = make_prompt_cache(model)
    steps = mx.arange(1, 20)[None], mx.array([[7]]), mx.array([[3]])
    return mx.concatenate([model(tokens, cache=cache) for tokens in steps], axis=1)


def compute_float32_logits(model):
    """In 16 bits, a different summation order changes the rounding, and then the routing."""
    model.model.embed_tokens.set_dtype(mx.float32)
    return compute_logits(model)


def save_logits(rank, output_directory, *cases):
    for i, options in enumerate(map(json.loads, cases)):
        before = mx.get_active_memory()
        model, _ = mlx_moe.load(**options, expert_parallel=True)
        print(mx.get_active_memory() - before)
        mx.save(Path(output_directory, f"{i}-{rank}.npy"), compute_float32_logits(model))
        del model


def inject_faults(rank, directory):
    try:
        mlx_moe.load(directory + "-changed" * (rank == 1), expert_parallel=True)
        print("ok", flush=True)
    except ValueError as error:
        print(error, flush=True)
    model, _ = mlx_moe.load(directory, expert_parallel=True)
    for prompt in ([1, 2 + (rank == 1)], [1] * (1 + (rank == 1)), [1, 2], None):
        if prompt is None and rank == 1:
            os._exit(1)
        try:
            mx.eval(model(mx.array([prompt or [1]])))
            print("ok", flush=True)
        except (ValueError, RuntimeError) as error:
            print(error, flush=True)


if __name__ == "__main__":
    print("ready", flush=True)
    input()
    mx.set_default_device(mx.cpu)
    globals()[sys.argv[1]](mx.distributed.init(strict=True).rank(), *sys.argv[2:])
