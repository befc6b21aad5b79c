"""Generates with a `FusedModel`: prompts run eagerly, and each later step replays one CUDA graph.

The graph reads and advances the sampler's state on the device. The host queues a step before it
reads the previous step's tokens, so the GPU never waits for it.
"""

import copy
import math
import threading
from collections import deque
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from cuda_moe.backends.cuda.heuristics import assume_constant_weights
from cuda_moe.hf.modules.fused import FusedModel, LayerState, refresh_norm_copies
from cuda_moe.offload.layer import OffloadedLayer
from cuda_moe.step import Sampler, SamplingSettings
from cuda_moe.weights import Experts
from moe_core.byte_sizes import format_bytes
from moe_core.lazy_imports import LazyModule
from moe_core.resources import get_free_memory

if TYPE_CHECKING:
    from cuda_moe.backends.cuda import runtime
else:
    runtime = LazyModule("cuda_moe.backends.cuda.runtime")  # macOS has no CUDA bindings.

PROMPT_CHUNK_TOKENS = 4096
MIN_CAPACITY = 1024
_MAX_PADDED_TOKENS = 2048
"""Short prompts run as one padded batch, since the host would otherwise limit each pass."""
_SNAPSHOT_MARGIN = 16
"""A recurrent state cannot be truncated, so it is saved this many tokens before a prompt's end.
Chat templates end a prompt with a few tokens that they render differently in the next turn."""


class _Step:
    """The decode step of one batch size."""

    def __init__(self, model: FusedModel, states: Sequence[LayerState], batch_size: int) -> None:
        self.sampler = Sampler(batch_size, model.embedding, model.embedding_scale)
        self.states = _select_rows(states, slice(batch_size))
        self.graph: torch.cuda.CUDAGraph | None = None

    def sample_tokens(self, model: FusedModel, hidden: Tensor) -> None:
        self.sampler.sample_tokens(model.compute_logits(hidden)[:, 0])

    def run_eagerly(self, model: FusedModel) -> None:
        sampler = self.sampler
        hidden = model.run_layers(sampler.hidden, self.states, sampler.positions, sampler.slots)
        self.sample_tokens(model, hidden)

    def run_and_capture(self, model: FusedModel) -> None:
        """The eager step sets up cuBLAS for the stream of the capture.

        `torch.cuda.graph` would also collect garbage and empty the allocator's cache.
        """
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self.run_eagerly(model)
            stream.synchronize()
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                self.run_eagerly(model)
            finally:
                graph.capture_end()
        self.graph = graph


class Decoder:
    """Holds a model's caches and graphs between calls."""

    def __init__(self, model: FusedModel) -> None:
        self.model, self._device, self._lock = model, model.embedding.device, threading.Lock()
        # Experts on disk or on other ranks make the host wait for the router.
        self._can_capture = self._device.type == "cuda" and all(
            isinstance(e, Experts) or (isinstance(e, OffloadedLayer) and e.cache.uses_kernel)
            for e in (layer.experts for layer in model.layers)
        )
        self._states: list[LayerState] = []
        self._row_count = self._capacity = 0
        self._steps: dict[int, _Step] = {}
        self._compiled_sizes: set[tuple[int, ...]] = set()
        self._cached_tokens = np.zeros(0, np.int64)
        """The tokens that the first row's caches hold."""
        self._snapshot: tuple[int, list[Tensor]] = 0, []
        """A number of those tokens, and the recurrent layers' tensors after them."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A copy of the model builds its own.

    def generate_tokens(
        self,
        prompts: Sequence[np.ndarray],
        max_tokens: int,
        settings: SamplingSettings,
        stop_ids: Collection[int],
        emit_tokens: Callable[[list[int | None]], None],
        reuse_cache: bool,
    ) -> None:
        """Calls `emit_tokens` after each step, with None for the rows that stopped earlier."""
        device = torch.cuda.device_of(self.model.embedding)
        with self._lock, device, torch.inference_mode(), assume_constant_weights():
            self._reserve_states(len(prompts), max(map(len, prompts)) + max_tokens, reuse_cache)
            if (step := self._steps.get(len(prompts))) is None:
                step = self._steps[len(prompts)] = _Step(self.model, self._states, len(prompts))
            groups = _group_prompts([*map(len, prompts)])
            if self._can_capture:
                self._compile_kernels(step, groups)
            refresh_norm_copies(self.model.norm_copies)
            # They are restored only on success, since an interrupted call leaves unknown states.
            cached_tokens = self._cached_tokens if reuse_cache else None
            self._cached_tokens = self._cached_tokens[:0]
            try:
                for rows, length in groups:
                    hidden = self._run_prompts(rows, prompts[rows], length, cached_tokens)
                    step.sampler.hidden[rows] = hidden[:, -1:]
                step.sampler.reset_state(prompts, settings, stop_ids)
                step.sample_tokens(self.model, step.sampler.hidden)
                tokens = self._run_steps(step, prompts, max_tokens, stop_ids, emit_tokens)
            finally:
                if event := self._record_event():  # The next call may be on another stream.
                    event.synchronize()
            self._cached_tokens = np.array([*prompts[0].tolist(), *tokens[:-1]])

    def _reserve_states(self, batch_size: int, length: int, keeps_contents: bool) -> None:
        if batch_size <= self._row_count and length <= self._capacity:
            return

        def count_bytes(capacity: int) -> int:
            specs = (spec for layer in self.model.list_state_specs(capacity) for spec in layer)
            return batch_size * sum(math.prod(shape) * dtype.itemsize for shape, dtype in specs)

        free_bytes = _get_free_bytes(self._device)
        held_bytes = sum(tensor.nbytes for state in self._states for tensor in state)
        if count_bytes(length) > free_bytes + held_bytes:
            raise ValueError(
                f"[generate] The cache for {batch_size} x {length} tokens needs "
                f"{format_bytes(count_bytes(length))}, but {self._device} has "
                f"{format_bytes(free_bytes + held_bytes)} free. Reduce max_tokens, the prompt "
                "length or the batch size."
            )
        # Spare capacity lets later calls replay the same graph.
        capacity = max(MIN_CAPACITY, 1 << (length - 1).bit_length())
        if 2 * count_bytes(capacity) > free_bytes + held_bytes:
            capacity = length
        previous, self._states, self._row_count = self._states, [], 0
        cached_tokens, self._cached_tokens = self._cached_tokens, self._cached_tokens[:0]
        self._steps.clear()
        if not keeps_contents or count_bytes(capacity) > free_bytes:
            previous.clear()
        self._states = self.model.create_states(batch_size, capacity)
        self._row_count, self._capacity = batch_size, capacity
        for old_state, new_state in zip(previous, self._states, strict=False):
            for old, new in zip(old_state, new_state, strict=True):
                new[:1, :, : old.shape[2]] = old[:1]
            self._cached_tokens = cached_tokens

    def _compile_kernels(self, step: _Step, groups: Sequence[tuple[slice, int]]) -> None:
        """Compiles in parallel what the first launches would compile one at a time."""
        shapes = [(rows.stop - rows.start, min(n, PROMPT_CHUNK_TOKENS)) for rows, n in groups]
        shapes.append((len(step.sampler.hidden), 0))  # The decode step.
        sizes = {(self._capacity, count, n.bit_length()): (count, n) for count, n in shapes}
        if not (new_sizes := sizes.keys() - self._compiled_sizes):
            return
        model, dry_step = copy.copy(self.model), copy.copy(step)
        indices = {layer.kernel_key: i for i, layer in enumerate(model.layers)}.values()
        model.layers = [model.layers[i] for i in indices]
        dry_step.states = [step.states[i] for i in indices]
        step.sampler.disable_rows()  # Cached launches do run, so every token is padding.
        with runtime.compile_without_launching():
            for count, length in (sizes[size] for size in new_sizes):
                if not length:
                    dry_step.run_eagerly(model)
                    continue
                hidden = model.embedding.new_zeros(count, length, model.embedding.shape[1])
                indexing = (hidden.new_full([count], -n, dtype=torch.int32) for n in (length, 1))
                model.run_layers(hidden, _select_rows(dry_step.states, slice(count)), *indexing)
        self._compiled_sizes |= new_sizes

    def _run_prompts(
        self, rows: slice, prompts: Sequence[np.ndarray], length: int, cached: np.ndarray | None
    ) -> Tensor:
        """Returns the last chunk's hidden states. One prompt reuses what it can of `cached`."""
        is_whole = rows == slice(0, self._row_count)
        states = self._states if is_whole else _select_rows(self._states, rows)
        pairs = zip(self.model.layers, states, strict=True)
        recurrent = [tensor for layer, state in pairs if layer.is_recurrent for tensor in state]
        start = 0 if cached is None else self._rewind_cache(recurrent, prompts[0], cached)
        if recurrent and not start:
            torch._foreach_zero_(recurrent)
        self._snapshot, snapshot_length = (0, []), None
        if recurrent and cached is not None:
            snapshot_length = max(start, length - _SNAPSHOT_MARGIN)
        padded = np.zeros((len(prompts), length), np.int64)
        for row, prompt in zip(padded, prompts, strict=True):
            row[-len(prompt) :] = prompt
        tokens = torch.from_numpy(padded).to(self._device, non_blocking=True)
        starts = sorted({*range(start, length, PROMPT_CHUNK_TOKENS), snapshot_length or start})
        for first, end in zip(starts, [*starts[1:], length], strict=True):
            if first == snapshot_length:
                self._snapshot = first, [tensor.clone() for tensor in recurrent]
            positions = [first + len(prompt) - length for prompt in prompts]
            hidden = self.model.run_tokens(tokens[:, first:end], states, positions)
        return hidden

    def _rewind_cache(self, recurrent: list[Tensor], prompt: np.ndarray, cached: np.ndarray) -> int:
        """Returns the number of tokens that need not run again. The last one always does."""
        limit = min(len(cached), len(prompt) - 1)
        common_length = int(np.append(cached[:limit] != prompt[:limit], True).argmax())
        if not recurrent or common_length == len(cached):
            return common_length
        length, saved = self._snapshot
        if not 0 < length <= common_length:
            return 0
        torch._foreach_copy_(recurrent, saved)
        return length

    def _run_steps(
        self,
        step: _Step,
        prompts: Sequence[np.ndarray],
        max_tokens: int,
        stop_ids: Collection[int],
        emit_tokens: Callable[[list[int | None]], None],
    ) -> list[int]:
        """Starts after the first tokens were sampled. Returns those of the first row."""
        active_rows, events = set(range(len(prompts))), deque([self._record_event()])
        first_row_tokens = []
        for index in range(max_tokens):
            if not events:  # There is no graph yet.
                (step.run_and_capture if self._can_capture else step.run_eagerly)(self.model)
                events.append(self._record_event())
            if step.graph and index + 1 < max_tokens:
                step.graph.replay()  # It changes nothing in a row that has stopped.
                events.append(self._record_event())
            if event := events.popleft():
                event.synchronize()
            tokens = [
                step.sampler.read_token(row, len(prompt) + index) if row in active_rows else None
                for row, prompt in enumerate(prompts)
            ]
            if tokens[0] is not None:
                first_row_tokens.append(tokens[0])
            emit_tokens(tokens)
            if not (active_rows := {row for row in active_rows if tokens[row] not in stop_ids}):
                break
        return first_row_tokens

    def _record_event(self) -> Any:
        return torch.cuda.current_stream().record_event() if self._device.type == "cuda" else None


def _group_prompts(lengths: Sequence[int]) -> list[tuple[slice, int]]:
    """Returns ranges of prompts that run together, and the padded length of each range."""
    groups, start = [], 0
    for end in range(1, len(lengths) + 1):
        extended = lengths[start : end + 1]
        if end == len(lengths) or len(extended) * max(extended) > _MAX_PADDED_TOKENS:
            groups.append((slice(start, end), max(lengths[start:end])))
            start = end
    return groups


def _select_rows(states: Sequence[LayerState], rows: slice) -> list[LayerState]:
    return [(first[rows], second[rows]) for first, second in states]


def _get_free_bytes(device: torch.device) -> int:
    is_cuda = device.type == "cuda"
    unused = (
        torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device) if is_cuda else 0
    )
    if not is_cuda or torch.cuda.get_device_properties(device).is_integrated:
        return get_free_memory() + unused
    return torch.cuda.mem_get_info(device)[0] + unused
