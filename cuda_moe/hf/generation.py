"""`cuda_moe.hf.generate`: checks a request, and selects the loop that can run it."""

import logging
import math
import sys
from collections.abc import Sequence
from functools import partial
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from cuda_moe.hf import compat, compiled
from cuda_moe.hf.decoding import Decoder
from cuda_moe.hf.loading.tokenizer import get_stop_token_ids
from cuda_moe.hf.modules import decoder, packed
from cuda_moe.step import SamplingSettings

logger = logging.getLogger("cuda_moe")

_RANGES: dict[str, tuple[Any, float, float, str]] = {
    "max_tokens": (Integral, 1, math.inf, "a positive integer"),
    "temperature": (Real, 0, math.inf, "zero or a positive number"),
    "top_k": (Integral, 0, math.inf, "zero or a positive integer"),
    "top_p": (Real, 0, 1, "a number from 0 to 1"),
    "min_p": (Real, 0, 1, "a number from 0 to 1"),
    "repetition_penalty": (Real, math.ulp(0), math.inf, "a positive number"),
}
_SAMPLER_OPTIONS = {"top_k", "top_p", "min_p", "repetition_penalty", "eos_token_id", "pad_token_id"}
_RESERVED_OPTIONS = {"max_length", "max_new_tokens", "do_sample", "return_dict_in_generate"}
"""`generate` derives these from its own arguments."""
_IRRELEVANT_SETTINGS = {"temperature", "bos_token_id", "use_cache", "transformers_version"}


def generate(
    model: Any,
    prompt: Tensor | Sequence[Sequence[int] | Tensor],
    max_tokens: int,
    temperature: float = 0.0,
    streamer: Any = None,
    *,
    attention_mask: Tensor | None = None,
    reuse_cache: bool = False,
    **options: Any,
) -> Any:
    """Continues one or more prompts. Each decode step is one CUDA graph, including its sampling.

    That needs a model whose decoder layers `patch` has fused. Other models, and options other than
    those below, use transformers' logits processors and `torch.compile`; the `cuda_moe` logger
    gives the reason at level INFO. `torch.manual_seed` makes sampling reproducible.

    Args:
        model: A transformers causal language model. Its `generation_config` supplies the default
            options, and generation also stops at every end token of its checkpoint.
        prompt: Token ids: an integer tensor `[batch, length]`, or a list of prompts of any lengths.
        max_tokens: The maximum number of new tokens per prompt.
        temperature: The sampling temperature. 0 selects greedy decoding.
        streamer: A transformers streamer, which receives the prompts and then each step's tokens.
        attention_mask: For a padded `prompt` tensor, 0 at the padding and 1 elsewhere.
        reuse_cache: Whether one prompt skips the tokens that it shares with the previous call's
            prompt and output, as in a chat.
        **options: `top_k`, `top_p`, `min_p`, `repetition_penalty`, `eos_token_id`, `pad_token_id`,
            or any other keyword of `model.generate`.

    Returns:
        Each prompt followed by its new tokens, as int64 on the model's device. A tensor gives
        `[batch, length + new_token_count]`, in which rows that stop early are padded. A list gives
        a list of unpadded vectors.

    Raises:
        ValueError: A prompt is empty or has an invalid token id, an option is invalid, the tokens
            exceed the model's context length, or their cache does not fit in memory.

    Example:
        prompt = tokenizer("Hello", return_tensors="pt").input_ids
        print(tokenizer.decode(cuda_moe.hf.generate(model, prompt, 100)[0]))
    """
    if reserved := options.keys() & _RESERVED_OPTIONS:
        raise ValueError(
            f"[generate] {min(reserved)} is not an option. Pass max_tokens and temperature, or "
            "call model.generate."
        )
    settings = _merge_settings(model, {"eos_token_id": get_stop_token_ids(model) or None} | options)
    _check_ranges(settings | {"max_tokens": max_tokens, "temperature": temperature})
    eos, pad = settings["eos_token_id"], settings["pad_token_id"]
    stop_ids = [] if eos is None else torch.as_tensor(eos).flatten().tolist()
    pad_id = int(next(iter(stop_ids), 0) if pad is None else pad)
    ids, mask = _pad_prompts(prompt, attention_mask, pad_id)
    prompts = [row[is_token].numpy() for row, is_token in zip(ids, mask, strict=True)]
    _check_prompts(prompts, model.get_input_embeddings().weight.shape[0], reuse_cache)

    if isinstance(selected := _select_decoder(model, settings), str):
        logger.info("Decoding with transformers' code, since %s.", selected)
        ids, mask = ids.to(model.device), mask.to(model.device, torch.int64)
        arguments = compiled.create_generate_options(ids, max_tokens, temperature, streamer)
        arguments |= {"attention_mask": mask, "eos_token_id": stop_ids or None} | options
        is_plain = len(ids) == 1 and bool(mask.all()) and options.keys() <= _SAMPLER_OPTIONS
        run = partial(compiled.generate, model) if is_plain else model.generate
        output = run(ids, **arguments)
    else:
        if (length := max(map(len, prompts))) + max_tokens > (limit := get_context_limit(model)):
            raise ValueError(
                f"[generate] A prompt of {length} tokens plus max_tokens={max_tokens} exceeds the "
                f"model's context length of {limit}."
            )
        steps: list[list[int]] = []

        def emit_tokens(tokens: list[int | None]) -> None:
            steps.append([pad_id if token is None else token for token in tokens])
            if streamer is not None:
                streamer.put(torch.tensor(steps[-1], device="cpu"))

        if streamer is not None:
            streamer.put(ids)
        sampling = _create_sampling_settings(temperature, settings)
        selected.generate_tokens(
            prompts, max_tokens, sampling, set(stop_ids), emit_tokens, reuse_cache
        )
        if streamer is not None:
            streamer.end()
        output = torch.cat([ids, ids.new_tensor(steps).T], 1).to(model.device)
    return output if isinstance(prompt, Tensor) else _remove_padding(output, prompts, stop_ids)


def get_context_limit(model: Any) -> int:
    """Users enable YaRN with a factor, and may leave `max_position_embeddings` as it was."""
    config = model.config.get_text_config(decoder=True)
    rope = getattr(config, "rope_parameters", None) or {}
    limit = getattr(config, "max_position_embeddings", sys.maxsize)
    original_limit = rope.get("original_max_position_embeddings") or limit
    return max(limit, int(original_limit * rope["factor"])) if rope.get("factor") else limit


def _merge_settings(model: Any, options: dict[str, Any]) -> dict[str, Any]:
    """Like transformers, ignores keys of generation_config.json that it does not define."""
    defaults, configured = compat.get_generation_defaults(), vars(model.generation_config)
    return (
        defaults | {n: configured[n] for n in defaults if configured.get(n) is not None} | options
    )


def _check_ranges(settings: dict[str, Any]) -> None:
    for name, (cls, low, high, description) in _RANGES.items():
        if (value := settings[name]) is None and name in _SAMPLER_OPTIONS:
            continue
        if not (isinstance(value, cls) and low <= value <= high and math.isfinite(value)):
            raise ValueError(f"[generate] {name} must be {description}, not {value!r}.")


def _create_sampling_settings(temperature: float, settings: dict[str, Any]) -> SamplingSettings:
    names = _SAMPLER_OPTIONS.intersection(SamplingSettings._fields)
    seed = int(torch.randint(2**53, (), device="cpu")) if temperature else 0
    values = {name: settings[name] for name in names if settings[name] is not None}
    return SamplingSettings(temperature, seed=seed, **values)


def _pad_prompts(prompt: Any, mask: Tensor | None, pad_id: int) -> tuple[Tensor, Tensor]:
    """Returns int64 ids and a boolean mask, on the CPU. A list is padded on the left."""
    if not isinstance(prompt, Tensor):
        rows = [torch.as_tensor(row, device="cpu") for row in prompt]
        if mask is not None or not rows or any(row.ndim != 1 or not len(row) for row in rows):
            raise ValueError(
                "[generate] A list must hold one or more non-empty lists of token ids, and takes "
                "no attention_mask."
            )
        prompt = pad_sequence(rows, True, pad_id, "left")
        mask = pad_sequence([*map(torch.ones_like, rows)], True, 0, "left")
    if prompt.ndim != 2 or not prompt.numel() or prompt.is_floating_point():
        raise ValueError(
            f"[generate] prompt must hold integers in shape [batch, length], not {prompt.dtype} in "
            f"shape {tuple(prompt.shape)}."
        )
    if mask is not None and mask.shape != prompt.shape:
        raise ValueError(
            f"[generate] attention_mask has shape {tuple(mask.shape)}, but prompt has shape "
            f"{tuple(prompt.shape)}."
        )
    ids = prompt.to("cpu", torch.int64)
    return ids, (torch.ones_like(ids) if mask is None else mask.cpu()).bool()


def _check_prompts(prompts: Sequence[np.ndarray], vocabulary_size: int, reuse_cache: bool) -> None:
    if reuse_cache and len(prompts) > 1:
        raise ValueError(f"[generate] reuse_cache needs one prompt, not {len(prompts)}.")
    for index, tokens in enumerate(prompts):
        if not tokens.size:
            raise ValueError(f"[generate] attention_mask excludes every token of prompt {index}.")
        if (invalid := tokens[(tokens < 0) | (tokens >= vocabulary_size)]).size:
            raise ValueError(
                f"[generate] Prompt {index} has token id {invalid[0]}, but the vocabulary has "
                f"{vocabulary_size} tokens."
            )


def _remove_padding(output: Tensor, prompts: Sequence[Any], stop_ids: list[int]) -> list[Tensor]:
    """With `num_return_sequences`, `output` has several consecutive rows per prompt."""
    width, rows = max(map(len, prompts)), []
    for index, new_tokens in enumerate(output[:, width:].tolist()):
        start = width - len(prompts[index * len(prompts) // len(output)])
        ends = (width + 1 + i for i, token in enumerate(new_tokens) if token in stop_ids)
        rows.append(output[index, start : next(ends, None)])
    return rows


def _select_decoder(model: Any, settings: dict[str, Any]) -> Decoder | str:
    """Returns the model's `Decoder`, or the reason why it cannot serve this request."""
    defaults = compat.get_generation_defaults()
    for name in sorted(
        settings.keys() - _SAMPLER_OPTIONS - _RESERVED_OPTIONS - _IRRELEVANT_SETTINGS
    ):
        value, default = settings[name], defaults.get(name)
        is_default = value is None or (isinstance(value, int | float | str) and value == default)
        is_disabled = value is False and name in defaults
        if not (is_default or is_disabled or name.startswith("_")):
            return f"the sampling kernel lacks the option {name}"
    cache = getattr(model, "decoder_cache", None)
    instance, key = cache.entry if cache else (None, None)
    if instance is not None and key == _compute_model_key(model, instance):
        return instance
    if cache:
        cache.entry, instance = (None, None), None  # Frees the caches and any replaced weights.
    if reason := decoder.get_unsupported_model_reason(model):
        return reason
    instance = Decoder(decoder.create_fused_model(model))
    model.decoder_cache = packed.WeightCache()
    model.decoder_cache.entry = instance, _compute_model_key(model, instance)
    return instance


def _compute_model_key(model: Any, instance: Decoder) -> tuple[Any, ...]:
    """Changes with whatever makes the graphs stale. It is far cheaper than checking the model."""
    modules = packed.list_modules(model)
    routing = (value for layer in instance.model.layers for value in layer.get_routing().values())
    return (
        packed.compute_tensor_key(modules),
        [*map(type, modules)],
        compat.count_interceptors(modules),
        [value for value in routing if not isinstance(value, Tensor)],
        (model.training, compat.get_experts_implementation(model), compat.has_global_hooks()),
    )
