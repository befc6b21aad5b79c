"""Generates one sequence with `torch.compile`, for what `decoding` does not support.

transformers prepares each step in Python after the previous one has finished, which takes about as
long as a step with fused experts. Here a step is one CUDA graph, queued during the previous step.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import StaticCache
from transformers.cache_utils import StaticLayer

from cuda_moe.hf import compat

# The rest of a step is GEMVs and many small kernels. The first option compiles the GEMVs as tuned
# reductions, which fuse with adjacent ops. The second merges small kernels.
_COMPILE_OPTIONS: dict[str, Any] = {"coordinate_descent_tuning": True, "combo_kernels": True}


def generate(model: Any, prompt: Tensor, **options: Any) -> Tensor:
    """Calls `model.generate`, with the fastest loop that the model supports."""
    if _can_compile(model) and _can_replay_step(model):
        options["custom_generate"] = partial(_run_decode_loop, options["streamer"])
    elif _can_compile(model):
        options["cache_implementation"] = "static"
    return model.generate(prompt, **options)


def create_generate_options(
    prompt: Tensor, max_tokens: int, temperature: float, streamer: Any
) -> dict[str, Any]:
    """Returns keyword arguments for `model.generate`. The model's defaults apply to the others."""
    options: dict[str, Any] = {
        "attention_mask": torch.ones_like(prompt),
        "max_new_tokens": max_tokens,
        "streamer": streamer,
        "do_sample": temperature > 0,
        "return_dict_in_generate": False,
    }
    return options | ({"temperature": temperature} if temperature > 0 else {})


def _can_compile(model: Any) -> bool:
    quantizer = getattr(model, "hf_quantizer", None)
    return compat.can_compile_fullgraph(model) and (quantizer is None or quantizer.is_compileable)


def _can_replay_step(model: Any) -> bool:
    """A sliding window, a recurrent state and a dynamic RoPE each branch on the host."""
    config = model.config.get_text_config(decoder=True)
    rope = str(getattr(config, "rope_parameters", ""))
    return (
        model.generation_config.num_beams in (None, 1)
        and compat.supports_standard_cache(model)
        and not any(rope_type in rope for rope_type in ("dynamic", "longrope"))
        and all(type(layer) is StaticLayer for layer in StaticCache(config, max_cache_len=1).layers)
    )


def _create_cache(model: Any, length: int) -> dict[str, StaticCache]:
    return {compat.get_cache_keyword(model): StaticCache(model.config, max_cache_len=length)}


def _compute_logits(model: Any, tokens: Tensor, cache: dict[str, StaticCache]) -> Tensor:
    """The cache counts its tokens on the device, and positions and masks derive from that count."""
    output = model(tokens, **cache, use_cache=True, logits_to_keep=1)
    return output.logits[:, -1].float()


class _DecodeStep:
    """Maps a token to the next logits, which are valid until the next call."""

    def __init__(self, model: Any, cache: dict[str, StaticCache]) -> None:
        self._token = torch.empty(1, 1, dtype=torch.int64, device=model.device)
        forward = _compute_logits
        if self._token.is_cuda:
            forward = torch.compile(_compute_logits, fullgraph=True, options=_COMPILE_OPTIONS)
        self._bound_forward = partial(forward, model, self._token, cache)
        self._graph: torch.cuda.CUDAGraph | None = None

    def _run_forward(self) -> Tensor:
        with compat.enable_masked_gqa():
            return self._bound_forward()

    def __call__(self, token: Tensor) -> Tensor:
        self._token.copy_(token)
        if self._graph:
            self._graph.replay()
            return self._logits
        logits = self._run_forward()
        if token.is_cuda:
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph, stream=torch.cuda.Stream()):
                self._logits: Tensor = self._run_forward()
        return logits


def _run_decode_loop(
    streamer: Any,
    model: Any,
    sequence: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **_: Any,
) -> Tensor:
    cache = _create_cache(model, generation_config.max_length)
    with torch.cuda.device_of(sequence):
        step, logits = _DecodeStep(model, cache), _compute_logits(model, sequence, cache)
        is_last = False
        while not is_last:
            scores = logits_processor(sequence, logits)
            if generation_config.do_sample:
                token = torch.multinomial(scores.softmax(-1), 1)
            else:
                token = scores.argmax(-1, keepdim=True)
            sequence = torch.cat([sequence, token], dim=1)
            token_and_stop = torch.cat([token[0], stopping_criteria(sequence, None)])
            host_result = token_and_stop.to("cpu", non_blocking=True)
            copy_event = torch.cuda.current_stream().record_event() if sequence.is_cuda else None
            if sequence.shape[1] < generation_config.max_length:
                logits = step(token)  # Speculative: this token may be the last.
            if copy_event:
                copy_event.synchronize()
            is_last = bool(host_result[1])
            if streamer is not None:
                streamer.put(host_result[:1])
    if streamer is not None:
        streamer.end()
    return sequence
