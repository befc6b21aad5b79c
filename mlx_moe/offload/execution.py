"""Runs ops on a layer of an `ExpertStore`. Results are bitwise identical to resident experts'."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_moe.devices import Stream
from mlx_moe.extension import native
from mlx_moe.ops.dispatch import Arguments, run_validated, validate_call
from mlx_moe.weights import Experts
from moe_core.offload.layer import LockedLayer, StoreLayer, list_unique_experts

_MIN_CHUNK_BYTES, _MAX_CHUNK_BYTES, _CHUNK_FRACTION = 16 << 20, 128 << 20, 1 / 8
"""Limits on a chunk's pair outputs, the last relative to the pool. Each chunk rereads experts."""
_SPECULATION_TOKENS = 4
"""After this many times `top_k` consecutive cache hits, kernels launch speculatively."""


def run_offloaded(op: str, stream: Stream, experts: StoreLayer, **arguments: Any) -> mx.array:
    validate_call(op, arguments | {"experts": experts.slots})
    reject_tracing(op, "Experts are read from disk as the ids become known", arguments)
    experts.loader.lock.check_process()  # Before any evaluation, which can hang in a forked child.
    mx.async_eval(arguments["ids"])
    return experts.run_locked(lambda locked: _OffloadedCall(op, stream, locked).run(arguments))


def reject_tracing(op: str, reason: str, arguments: Arguments) -> None:
    if any(native.is_traced(a) for a in arguments.values() if isinstance(a, mx.array)):
        raise ValueError(
            f"[{op}] {reason}, so they cannot be used under mx.compile, mx.vmap or a gradient."
        )


class _OffloadedCall:
    def __init__(self, op: str, stream: Stream, locked: LockedLayer) -> None:
        self._op, self._stream, self._locked, self._layer = op, stream, locked, locked.layer

    def run(self, arguments: Arguments) -> mx.array:
        locked, loader = self._locked, self._layer.loader
        launched = self._launch_speculatively(arguments)
        # In a model the ids depend on the last output, so waiting for it costs nothing.
        mx.eval(arguments["ids"], loader.last_output)
        ids = np.asarray(arguments["ids"])
        ids = ids.reshape(math.prod(ids.shape[:-1]), ids.shape[-1])
        if launched is not None and locked.are_cached(ids):
            out, loader.last_output = launched
            ids = locked.begin_call(self._op, ids)
            locked.fetch_experts(list_unique_experts(ids), ids)
        else:
            out = self._compute_output(arguments, locked.begin_call(self._op, ids))
            out, loader.last_output = self._launch_output(out)
        return out

    def _launch_speculatively(self, arguments: Arguments) -> tuple[mx.array, mx.array] | None:
        """Queues one token's kernels behind its ids, so that the device does not wait for the host.

        The result is valid only if all those ids are cache hits.
        """
        layer, ids, s = self._layer, arguments["ids"], self._stream
        is_one_token = 0 < ids.size == ids.shape[-1]
        if not is_one_token or layer.loader.consecutive_hits < _SPECULATION_TOKENS * ids.size:
            return None
        if self._should_sort(1, ids.size, layer.num_experts):
            return None
        in_range = mx.remainder(ids.astype(mx.uint32, stream=s), layer.num_experts, stream=s)
        slots = mx.take(mx.array(self._locked.expert_to_slot), in_range, stream=s)
        return self._launch_output(self._run_on_slots(arguments, slots))

    def _launch_output(self, out: mx.array) -> tuple[mx.array, mx.array]:
        """Returns `out` and a dependent array. Two threads that wait for one array can hang."""
        mx.async_eval(out, dependent := mx.stop_gradient(out, stream=self._stream))
        return out, dependent

    def _compute_output(self, arguments: Arguments, ids: np.ndarray) -> mx.array:
        layer, (token_count, top_k) = self._layer, ids.shape
        on_metal = native.get_backend(self._stream) is native.Backend.metal
        if on_metal and not self._should_sort(token_count, top_k, layer.num_experts):
            return self._run_by_tokens(arguments, ids)
        experts = list_unique_experts(ids)
        if not on_metal and self._locked.fits_one_pass(experts, token_count):
            return self._run_one_pass(arguments, experts, ids)
        chunk_bytes = max(_MIN_CHUNK_BYTES, int(layer.slots.nbytes * _CHUNK_FRACTION))
        token_bytes = 4 * max(1, top_k) * layer.slots.hidden
        chunk_size = max(1, min(_MAX_CHUNK_BYTES, chunk_bytes) // token_bytes)
        compute_pairs = self._compute_sorted_pairs if on_metal else self._compute_pairs
        run_chunk = partial(self._run_by_experts, compute_pairs)
        return self._run_in_chunks(run_chunk, chunk_size, arguments, ids)

    def _run_one_pass(self, arguments: Arguments, experts: np.ndarray, ids: np.ndarray) -> mx.array:
        slots = self._locked.fetch_experts(experts, ids).reshape(arguments["ids"].shape)
        return self._run_on_slots(arguments, mx.array(slots))

    def _run_on_slots(self, arguments: Arguments, slots: mx.array) -> mx.array:
        return self._call_op(self._op, **arguments | {"ids": slots, "experts": self._layer.slots})

    def _run_by_tokens(self, arguments: Arguments, ids: np.ndarray) -> mx.array:
        """Metal's unsorted path has its own summation order, so a token's pairs stay together."""
        experts, slot_count = list_unique_experts(ids), self._layer.slots.num_experts
        token_count, top_k = ids.shape
        if token_count <= 1 or (
            experts.size <= slot_count and not self._should_sort(token_count, top_k, slot_count)
        ):
            return self._run_one_pass(arguments, experts, ids)
        return self._run_in_chunks(self._run_by_tokens, -(-token_count // 2), arguments, ids)

    def _run_by_experts(
        self, compute_pairs: Callable[..., mx.array], arguments: Arguments, ids: np.ndarray
    ) -> mx.array:
        """Keeps each pair's float32 output, and sums them once, in the fused kernel's order."""
        layer, x, s = self._layer, arguments["x"], self._stream
        pairs = mx.zeros((*ids.shape, x.shape[-1]), mx.float32, stream=s)
        mx.eval(pairs)
        rows, expert_to_slot = np.asarray(pairs), np.empty(layer.num_experts + 1, np.int32)
        for experts, slots in self._locked.fetch_in_passes(list_unique_experts(ids)):
            expert_to_slot[:], expert_to_slot[experts] = -1, slots
            for batch in np.array_split(slots, -(-slots.size // layer.pass_size)):
                selected = np.nonzero(np.isin(expert_to_slot[ids], batch))
                out = compute_pairs(x, selected[0], expert_to_slot[ids[selected]], layer.slots)
                mx.eval(out)
                rows[selected] = np.asarray(out)[: selected[0].size, 0]
        dtype = arguments["out_dtype"] or x.dtype
        if self._op == "expert_outputs":
            return pairs.astype(dtype, stream=s)
        routing = {"scores": arguments["scores"], "bias": None, "ids": mx.array(ids)}
        total = self._call_op("reduce_pairs", pairs=pairs, **routing, out_dtype=None)
        if (shared := arguments["shared"]) is not None:
            tokens = np.arange(len(ids))
            shared_out = compute_pairs(x, tokens, np.zeros_like(tokens), shared)[: len(ids), 0]
            gate = arguments["shared_gate"]
            gating = {"x": None if gate is None else x, "gate_weight": gate}
            total = self._call_op("add_shared", routed=total, shared_out=shared_out, **gating)
        return total.astype(dtype, stream=s)

    def _compute_pairs(
        self, x: mx.array, tokens: np.ndarray, slots: np.ndarray, pool: Experts
    ) -> mx.array:
        """Returns float32 `[pairs, 1, H]`."""
        x, ids = self._take_rows(x, tokens), mx.array(slots[:, None], mx.int32)
        return self._call_op("expert_outputs", x=x, ids=ids, experts=pool, out_dtype=mx.float32)

    def _compute_sorted_pairs(
        self, x: mx.array, tokens: np.ndarray, slots: np.ndarray, pool: Experts
    ) -> mx.array:
        """Metal selects its sorted path, and MLX its matmul, only with many pairs per expert."""
        used, slots = np.unique(slots, return_inverse=True)
        if used.size < pool.num_experts:
            pool = Experts.from_weights(pool, lambda array: self._take_rows(array, used))
        padding = 0
        while not self._should_sort(slots.size + padding, 1, used.size):
            padding += used.size
        slots = np.pad(slots, (0, padding), constant_values=-1)
        return self._compute_pairs(x, np.pad(tokens, (0, padding)), slots, pool)

    def _run_in_chunks(
        self, run_chunk: Callable[..., mx.array], size: int, arguments: Arguments, ids: np.ndarray
    ) -> mx.array:
        s, results = self._stream, []
        flat = {
            name: arguments[name].reshape(len(ids), arguments[name].shape[-1], stream=s)
            for name in arguments.keys() & {"x", "ids", "scores"}
        }
        for start in range(0, len(ids), size):
            chunk = {name: array[start : start + size] for name, array in flat.items()}
            results.append(run_chunk(arguments | chunk, ids[start : start + size]))
            mx.eval(results[-1])  # The next chunk may overwrite its slots.
        shape = (*arguments["x"].shape[:-1], *results[0].shape[1:])
        return mx.concatenate(results, stream=s).reshape(shape, stream=s)

    def _take_rows(self, array: mx.array, rows: np.ndarray) -> mx.array:
        return mx.take(array, mx.array(rows), axis=0, stream=self._stream)

    def _should_sort(self, token_count: int, top_k: int, expert_count: int) -> bool:
        width = max(self._layer.slots.hidden, self._layer.slots.intermediate)
        path = native.select_metal_path(token_count, top_k, expert_count, width, False)
        return path is native.MetalPath.sorted

    def _call_op(self, op: str, **arguments: Any) -> mx.array:
        return run_validated(op, self._stream, arguments)
