"""The parts of a decode step that are not public ops: sampling, and a gated delta layer's gates.

CPU tensors run the definitions here, and the kernels in `kernels/step` compute the same.
"""

import math
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from moe_core.lazy_imports import LazyModule

if TYPE_CHECKING:
    from cuda_moe.backends.cuda import step as kernels
else:
    kernels = LazyModule("cuda_moe.backends.cuda.step")  # macOS has no CUDA bindings.

_SEEN_FLAG, _STOP_FLAG = 1, 2
_RING_SIZE = 4


def compute_delta_gates(a: Tensor, b: Tensor, log_rates: Tensor, bias: Tensor) -> list[Tensor]:
    """Returns decay and beta. `log_rates` and `bias` are transformers' `A_log` and `dt_bias`."""
    rates = log_rates.float().exp() * torch.nn.functional.softplus(a.float() + bias)
    return [(-rates).exp(), b.float().sigmoid()]


def unpack_delta_inputs(
    x: Tensor, columns: Tensor, log_rates: Tensor, bias: Tensor
) -> list[Tensor]:
    """Returns the channels, decay and beta. `x[..., columns]` has the channels, then b, then a."""
    if x.is_cuda:
        return kernels.unpack_delta_inputs(x, columns, log_rates, bias)
    channels, b, a = x[..., columns].tensor_split([-2 * len(bias), -len(bias)], -1)
    return [channels, *compute_delta_gates(a, b, log_rates, bias)]


class SamplingSettings(NamedTuple):
    """transformers' settings of these names. The kernels' struct has the same order."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    seed: int = 0
    """Below 2^53, since it is passed as a float64."""


class Sampler:
    """Selects each sequence's next token, and prepares the inputs of the step that consumes it.

    All state is in tensors at fixed addresses, so one CUDA graph serves every prompt and setting.

    Attributes:
        hidden: `[B, 1, H]`, the scaled embedding of the latest token.
        positions, slots: int32 `[B]`: that token's position, and the row's index. Both become -1
            at a stop token, so that later steps leave the row's caches unchanged.
    """

    def __init__(self, batch_size: int, embedding: Tensor, embedding_scale: float) -> None:
        self.embedding, self.embedding_scale = embedding.contiguous(), embedding_scale
        create_zeros, (vocabulary_size, hidden_size) = embedding.new_zeros, embedding.shape
        self.hidden = create_zeros(batch_size, 1, hidden_size)
        self.positions, self.slots = (create_zeros(batch_size, dtype=torch.int32) for _ in range(2))
        self.flags = create_zeros(batch_size, vocabulary_size, dtype=torch.uint8)
        self.settings = create_zeros(len(SamplingSettings()), dtype=torch.float64)
        # The kernel writes tokens directly to host memory, at their position modulo the size.
        self.ring = torch.zeros(batch_size, _RING_SIZE, dtype=torch.int32, device="cpu")
        if embedding.device.type == "cuda":
            self.ring = self.ring.pin_memory()
        self._host_ring = self.ring.numpy()

    def reset_state(
        self, prompts: Sequence[np.ndarray], settings: SamplingSettings, stop_ids: Collection[int]
    ) -> None:
        """The next call to `sample_tokens` must get the logits of each prompt's last token."""
        flags = np.zeros(self.flags.shape, np.uint8)
        flags[:, [token for token in stop_ids if 0 <= token < flags.shape[1]]] = _STOP_FLAG
        for row, prompt in zip(flags, prompts, strict=True):
            row[prompt] |= _SEEN_FLAG
        for tensor, values in (
            (self.settings, np.array(settings, np.float64)),
            (self.positions, np.array([len(prompt) - 1 for prompt in prompts], np.int32)),
            (self.slots, np.arange(len(prompts), dtype=np.int32)),
            (self.flags, flags),
        ):
            source = torch.from_numpy(values)  # A large copy from pageable memory would block.
            tensor.copy_(source.pin_memory() if tensor.is_cuda else source, non_blocking=True)

    def disable_rows(self) -> None:
        self.positions.fill_(-1)
        self.slots.fill_(-1)

    def read_token(self, row: int, position: int) -> int:
        """The `sample_tokens` call that selected it must be complete, and at most 3 calls old."""
        return int(self._host_ring[row, position % _RING_SIZE])

    def sample_tokens(self, logits: Tensor) -> None:
        """`logits` are contiguous floats `[B, vocabulary]`."""
        if logits.shape != self.flags.shape:
            raise ValueError(
                f"[generate] The logits have shape {tuple(logits.shape)}, but the batch and the "
                f"embedding require {tuple(self.flags.shape)}."
            )
        if logits.is_cuda:
            return kernels.sample_tokens(self, logits)
        settings = SamplingSettings(*self.settings.tolist())
        for row, previous in enumerate(self.positions.tolist()):
            if previous < 0:
                continue
            flags, position = self.flags[row].numpy(), previous + 1
            noise = generate_gumbel_noise(int(settings.seed), row, position, len(flags))
            scores = filter_logits(logits[row].float().numpy(), flags & _SEEN_FLAG > 0, settings)
            token = int(np.argmax(scores + settings.temperature * noise))
            self.ring[row, position % _RING_SIZE], self.positions[row] = token, position
            self.hidden[row, 0] = self.embedding[token] * self.embedding_scale
            flags[token] |= _SEEN_FLAG
            if flags[token] & _STOP_FLAG:
                self.positions[row] = self.slots[row] = -1
        return None


def filter_logits(
    logits: np.ndarray, is_seen: np.ndarray, settings: SamplingSettings
) -> np.ndarray:
    """Applies the penalty, top-k, top-p and min-p in that order. Ties at a threshold are kept."""
    temperature, top_k, top_p, min_p, penalty, _ = settings
    logits = np.where(is_seen, np.where(logits < 0, logits * penalty, logits / penalty), logits)
    if temperature == 0:
        return logits
    ranked = np.sort(logits).astype(np.float64)[::-1]
    if top_k:
        ranked = ranked[ranked >= ranked[: int(top_k)][-1]]
    cumulative = np.exp((ranked - ranked[:1]) / temperature).cumsum()
    if top_p < 1:
        ranked = ranked[: np.searchsorted(cumulative, top_p * cumulative[-1:].sum()) + 1]
    threshold = ranked[-1:].sum()  # NaN logits leave nothing ranked.
    if min_p:
        threshold = max(threshold, ranked[:1].sum() + temperature * math.log(min_p))
    return np.where(logits < threshold, -np.inf, logits)


def generate_gumbel_noise(seed: int, row: int, position: int, count: int) -> np.ndarray:
    """Returns a value per token. The largest `logit + temperature * noise` is a softmax sample."""

    def mix_bits(state: np.ndarray, counter: np.ndarray | int) -> np.ndarray:
        """SplitMix64: returns output number `counter` of the stream that starts at `state`."""
        z = state + np.array(counter, np.uint64, ndmin=1) * np.uint64(0x9E3779B97F4A7C15)
        for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            z = (z ^ z >> np.uint64(shift)) * np.uint64(multiplier)
        return z ^ z >> np.uint64(31)

    stream = mix_bits(np.array([seed], np.uint64), row << 32 | position)
    uniform = ((mix_bits(stream, np.arange(count)) >> np.uint64(32)) + 0.5) / 2**32
    return -np.log(-np.log1p(-uniform))
