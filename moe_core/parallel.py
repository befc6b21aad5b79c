"""Expert parallelism: each rank's shard, and checks that all ranks hold the same data."""

import hashlib
import json
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from moe_core.arrays import Array
from moe_core.checkpoint.index import Tensor
from moe_core.dialects import dialect_of
from moe_core.io.reader import Reader
from moe_core.offload.layer import StoreLayer

AllGather = Callable[[np.ndarray], np.ndarray]
"""Takes this rank's int32 vector, and returns a matrix with one row per rank."""

_CHUNK_BYTES, _THREAD_COUNT = 4 << 20, 8


@dataclass(frozen=True, eq=False)
class Shard:
    """This rank's contiguous range of one layer's experts."""

    local: Any
    """`Experts`, or a layer of a store."""
    first_id: int
    rank: int
    name: str
    """Identifies the layer, its formats and its activation. Equal on all ranks."""

    def localize_arguments(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Substitutes the local experts. Only rank 0 adds the shared expert."""
        omitted = arguments.keys() & {"shared", "shared_gate"} if self.rank > 0 else ()
        return {**arguments, "experts": self.local, **dict.fromkeys(omitted)}

    @staticmethod
    def get_replicated_inputs(arguments: Mapping[str, Any]) -> list[Array]:
        """Returns the arguments that must be bitwise identical on all ranks."""
        return [a for a in map(arguments.get, ("x", "ids", "scores")) if a is not None]


def get_resident_weights(experts: Any) -> Any:
    """Returns the in-memory `Experts` behind a shard or an offloaded layer, or else `experts`."""
    local = experts.local if isinstance(experts, Shard) else experts
    return local.slots if isinstance(local, StoreLayer) else local


def get_rank_expert_range(expert_count: int, rank: int, world_size: int) -> range:
    if world_size > expert_count:
        raise ValueError(
            f"[load] {expert_count} experts cannot be divided between {world_size} ranks."
        )
    return range(expert_count * rank // world_size, expert_count * (rank + 1) // world_size)


def compute_fingerprint(label: str, inputs: Iterable[np.ndarray]) -> np.ndarray:
    """Returns a hash as four int32. The fixed size lets ranks with different shapes exchange it."""
    digest = hashlib.sha256(label.encode())
    for array in inputs:
        digest.update(f"{array.shape} {array.dtype}".encode())
        digest.update(array.tobytes())
    return np.frombuffer(digest.digest(), np.int32, 4)


def _find_differing_rank(fingerprints: np.ndarray) -> int:
    """Returns the first rank whose row of `fingerprints` differs from rank 0's, or else 0."""
    return int((fingerprints != fingerprints[0]).any(axis=1).argmax())


def check_agreement(op: str, fingerprints: np.ndarray) -> None:
    """Raises `ValueError` unless `fingerprints`, one row per rank, are all equal."""
    if rank := _find_differing_rank(fingerprints):
        raise ValueError(
            f"[{op}] Rank {rank} has different inputs from rank 0. All ranks need the same model, "
            "prompt, random seed and processor type."
        )


def compare_checkpoints(
    tensors: Mapping[str, Tensor], config: Mapping[str, Any], all_gather: AllGather
) -> None:
    """Raises `ValueError` on every rank unless all have the same `config` and tensor values.

    Ranks that opened the same files read nothing. Ranks with separate copies hash every tensor.
    """

    def compare_across_ranks(value: object) -> int:
        text = json.dumps(value, sort_keys=True, default=str)
        return _find_differing_rank(all_gather(compute_fingerprint(text, ())))

    def require_equal(description: str, value: object) -> None:
        if rank := compare_across_ranks(value):
            raise ValueError(
                f"[load] Ranks 0 and {rank} loaded different checkpoints: the {description} "
                "differ. All ranks need the same model."
            )

    require_equal("settings in config.json", config)
    dialect = dialect_of(config)
    used = {name: tensors[name] for name in sorted(tensors) if not dialect.is_unused(name)}
    specs = {name: (tensor.shape, tensor.dtype.name) for name, tensor in used.items()}
    require_equal("tensor names, shapes or dtypes", specs)
    files = {tensor.file for tensor in used.values()}
    identities = sorted((f.inode, f.inode_changed_ns, f.modified_ns, f.size) for f in files)
    if compare_across_ranks(identities):
        with ThreadPoolExecutor(_THREAD_COUNT) as executor:
            require_equal("tensor values", list(executor.map(_hash_tensor, used.values())))


def _hash_tensor(tensor: Tensor) -> str:
    digest, reader = hashlib.sha256(), Reader()
    for start in range(0, tensor.nbytes, _CHUNK_BYTES):
        chunk = np.empty(min(_CHUNK_BYTES, tensor.nbytes - start), np.uint8)
        reader.read(tensor.file, [(tensor.offset + start, chunk.size, chunk.ctypes.data)])
        digest.update(chunk.data)
    return digest.hexdigest()
