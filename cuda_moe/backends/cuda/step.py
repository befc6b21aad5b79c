"""Launches the kernels of `cuda_moe.step`. Graphs replay them, so they skip the launch cache."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from cuda_moe.backends.cuda.codegen import WARP_SIZE, Kernel, ceil_div, create_kernel, name_members
from cuda_moe.backends.cuda.runtime import Launcher

_CHUNK_SIZE, _CHUNK_BYTES = 128, 16
_THREADS, _HISTOGRAM_BINS = 256, 1024


@cache
def _configure_kernel(name: str, header: str, threads: int, members: str, *values: Any) -> Kernel:
    return create_kernel(name, f"step/{header}", threads, **name_members(members, *values))


def unpack_delta_inputs(
    x: Tensor, columns: Tensor, log_rates: Tensor, bias: Tensor
) -> list[Tensor]:
    (*token_shape, width), heads = x.shape, len(bias)
    channels = x.new_empty(*token_shape, width - 2 * heads)
    decay, beta = (x.new_empty(*token_shape, heads, dtype=torch.float32) for _ in range(2))
    config = "kWidth kHeads X Rate Bias", width, heads, x.dtype, log_rates.dtype, bias.dtype
    kernel = _configure_kernel("unpack_delta_inputs", "delta_inputs", _THREADS, *config)
    launcher = Launcher([channels], None)
    with launcher.device:
        launcher.launch(
            kernel,
            x.numel() // width * ceil_div(width, _THREADS),
            **dict(x=x, columns=columns, log_rates=log_rates, bias=bias),
            **dict(channels=channels, decay=decay, beta=beta),
        )
    return [channels, decay, beta]


def sample_tokens(sampler: Any, logits: Tensor) -> None:
    batch_size, vocabulary_size = logits.shape
    chunk_count, embedding = ceil_div(vocabulary_size, _CHUNK_SIZE), sampler.embedding
    sizes = vocabulary_size, _CHUNK_SIZE
    config = "kVocabulary kChunkSize Logit", *sizes, logits.dtype
    summarize = _configure_kernel("summarize_logits", "summarize_logits", _THREADS, *config)
    members = "kVocabulary kChunkSize kHidden kRingSize Embedding"
    values = *sizes, embedding.shape[1], sampler.ring.shape[1], embedding.dtype
    select = _configure_kernel("select_token", "select_token", _HISTOGRAM_BINS, members, *values)
    launcher = Launcher([logits], None)
    with launcher.device:
        chunks = launcher.allocate(batch_size * chunk_count * _CHUNK_BYTES, torch.uint8)
        penalized = launcher.allocate(logits.shape, torch.float32)
        batch = dict(logits=penalized, flags=sampler.flags, settings=sampler.settings)
        batch |= dict(positions=sampler.positions, chunks=chunks)
        block_count = batch_size * ceil_div(chunk_count, _THREADS // WARP_SIZE)
        launcher.defer(summarize, block_count, batch=batch, input=logits)
        launcher.launch(
            select,
            batch_size,
            **dict(batch=batch, embedding=embedding, embedding_scale=sampler.embedding_scale),
            **dict(hidden=sampler.hidden, slots=sampler.slots, ring=sampler.ring),
        )
