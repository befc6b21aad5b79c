"""Expert parallelism: the ops on experts that are sharded over `mx.distributed` ranks."""

from collections.abc import Callable, Mapping
from threading import Lock
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_moe.devices import Stream
from mlx_moe.offload import execution
from mlx_moe.weights import to_numpy
from moe_core.checkpoint.index import Tensor
from moe_core.parallel import Shard, check_agreement, compare_checkpoints, compute_fingerprint

_collective_lock = Lock()


def check_same_checkpoint(tensors: Mapping[str, Tensor], config: Mapping[str, Any]) -> None:
    """A collective: raises `ValueError` on every rank if their checkpoints differ."""
    with _collective_lock:
        compare_checkpoints(tensors, config, _all_gather)


def _all_gather(row: np.ndarray) -> np.ndarray:
    return to_numpy(mx.distributed.all_gather(mx.array(row[None])))


def run_sharded(
    compute: Callable[..., mx.array], op: str, stream: Stream, experts: Shard, **arguments: Any
) -> mx.array:
    """Runs `compute` on the local experts, which skip other ranks' ids, and sums over ranks."""
    execution.reject_tracing(op, "Ranks compare their inputs on the host", arguments)
    inputs = experts.get_replicated_inputs(arguments)
    ids = mx.subtract(arguments["ids"], mx.array(experts.first_id, mx.int64), stream=stream)
    local_arguments = experts.localize_arguments(arguments) | {"ids": ids, "out_dtype": mx.float32}
    mx.eval(inputs)
    mx.async_eval(partial_sum := compute(op, stream, **local_arguments))
    local_fingerprint = compute_fingerprint(experts.name, map(to_numpy, inputs))
    with _collective_lock:
        # Before the sum, which would hang on inputs of different sizes.
        check_agreement(op, _all_gather(local_fingerprint))
        mx.eval(total := mx.distributed.all_sum(partial_sum))
    return total.astype(arguments["out_dtype"] or arguments["x"].dtype, stream=stream)
