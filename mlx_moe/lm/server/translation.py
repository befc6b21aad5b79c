"""Validates a request against the loaded model, and translates it into mlx-lm's arguments."""

import argparse
import inspect
import os
import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
from mlx_lm import server
from transformers import PreTrainedTokenizerBase

from mlx_moe.lm.server.provider import DEFAULT_MODEL_NAME, ModelInfo, get_accepted_names
from mlx_moe.lm.server.schema import ApiError, ChatRequest, Message, Request, TextRequest

_ROLES = {"system", "developer", "user", "assistant", "tool", "function", "ipython"}

# These control transformers, not the template: `chat_template` would run a client's Jinja code.
_RESERVED_TEMPLATE_KWARGS = {
    *inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters
} - {"documents"}

# Below this, temperature and top_p mean greedy decoding. mlx-lm's samplers would underflow.
_GREEDY_THRESHOLD = 1e-5


@dataclass
class GenerationArguments(server.GenerationArguments):
    sampler_seed: int | None
    vocabulary_size: int


def make_sampler(
    make_upstream_sampler: Callable[..., Any], arguments: GenerationArguments, tokenizer: Any
) -> Callable[[mx.array], mx.array]:
    """A sampler with its own random sequence, so that requests with a seed can share a batch.

    mlx-lm runs a request with a seed alone, which blocks all others until it ends.
    """
    sampler = make_upstream_sampler(arguments, tokenizer)
    seeds = random.Random(None if arguments.sampler_seed is None else str(arguments.sampler_seed))

    def sample_token(logprobs: mx.array) -> mx.array:
        mx.random.seed(seeds.getrandbits(63))
        # MLX would compile and cache kernels for each new temperature, top_p or min_p. On the
        # CPU that stalls the whole batch for seconds.
        mx.disable_compile()
        try:
            return sampler(logprobs[..., : arguments.vocabulary_size].astype(mx.float32))
        finally:
            if "MLX_DISABLE_COMPILE" not in os.environ:
                mx.enable_compile()

    return sample_token


def get_default_fields(cli_args: argparse.Namespace) -> dict[str, Any]:
    names = ("top_p", "top_k", "min_p")
    return {"temperature": cli_args.temp} | {name: getattr(cli_args, name) for name in names}


def check_model_names(request: Request, cli_args: argparse.Namespace) -> None:
    loaded_names = cli_args.model, cli_args.adapter_path, cli_args.draft_model
    for field, loaded_name in zip(("model", "adapters", "draft_model"), loaded_names, strict=True):
        name = getattr(request, field)
        if name not in {None, DEFAULT_MODEL_NAME, *get_accepted_names(loaded_name)}:
            message = f"This server was started with {field}={loaded_name!r}, not {name[:200]!r}."
            raise ApiError(message, field, code="model_not_found")


def check_token_ids(token_ids: Iterable[int], field: str, info: ModelInfo) -> None:
    if (token_id := max(token_ids, default=0)) >= info.vocabulary_size:
        message = f"{field} has token id {token_id}, but the vocabulary size is"
        raise ApiError(f"{message} {info.vocabulary_size}.", field)


def build_arguments(request: Request, info: ModelInfo, cli_args: argparse.Namespace) -> Any:
    """`max_tokens` of the result is the default until the length of the prompt is known."""
    logit_bias = {int(token_id): bias for token_id, bias in request.logit_bias.items()}
    check_token_ids(logit_bias, "logit_bias", info)
    top_logprob_count = request.top_logprob_count or 0
    for field, count in (("top_k", request.top_k), ("top_logprobs", top_logprob_count)):
        if count > info.vocabulary_size:
            size = info.vocabulary_size
            raise ApiError(f"{field} is {count}, but the vocabulary size is {size}.", field)
    draft_count = request.num_draft_tokens
    if draft_count and cli_args.draft_model is None:
        raise ApiError("num_draft_tokens needs a server with --draft-model.", "num_draft_tokens")
    is_greedy = min(request.temperature, request.top_p) < _GREEDY_THRESHOLD
    penalties = {
        name: getattr(request, name)
        for prefix in ("repetition", "presence", "frequency")
        for name in (f"{prefix}_penalty", f"{prefix}_context_size")
    }
    return GenerationArguments(
        model=server.ModelDescription(DEFAULT_MODEL_NAME, draft=DEFAULT_MODEL_NAME, adapter=None),
        sampling=server.SamplingArguments(
            temperature=0.0 if is_greedy else request.temperature,
            top_p=request.top_p,
            top_k=0 if request.top_k == info.vocabulary_size else request.top_k,
            min_p=request.min_p,
            xtc_probability=request.xtc_probability,
            xtc_threshold=request.xtc_threshold,
        ),
        logits=server.LogitsProcessorArguments(logit_bias=logit_bias, **penalties),
        stop_words=[stop for stop in request.stop if _can_match_token_ids(stop, info.tokenizer)],
        max_tokens=cli_args.max_tokens,
        num_draft_tokens=cli_args.num_draft_tokens if draft_count is None else draft_count,
        logprobs=request.top_logprob_count is not None,
        top_logprobs=top_logprob_count,
        seed=None,
        chat_template_kwargs=_build_template_kwargs(request, info.tokenizer),
        sampler_seed=request.seed,
        vocabulary_size=info.vocabulary_size,
    )


def _can_match_token_ids(stop: str, tokenizer: Any) -> bool:
    """Whether mlx-lm may also match `stop`, which lets it keep the prompt cache.

    It matches token ids, which must decode to `stop`, and caches an automaton for them.
    """
    if len(stop) > 32:
        return False
    return tokenizer.decode(tokenizer.encode(stop, add_special_tokens=False)) == stop


def _build_template_kwargs(request: Request, tokenizer: Any) -> dict[str, Any] | None:
    if not isinstance(request, ChatRequest):
        return None
    field, template_kwargs = "chat_template_kwargs", dict(request.chat_template_kwargs)
    if reserved := sorted(template_kwargs.keys() & _RESERVED_TEMPLATE_KWARGS):
        raise ApiError(f"{field} cannot set {reserved[0]}.", field)
    if template_kwargs and not tokenizer.has_chat_template:
        raise ApiError(f"{field} needs a model with a chat template.", field)
    if request.reasoning_effort is not None:
        field = "reasoning_effort"
        if field not in str(tokenizer.chat_template):
            raise ApiError(f"The model's chat template does not use {field}.", field)
        template_kwargs[field] = request.reasoning_effort
    return template_kwargs


def build_chat_request(request: ChatRequest, tokenizer: Any) -> server.CompletionRequest:
    tools = request.enabled_tools
    if tools and not (tokenizer.has_tool_calling and tokenizer.has_chat_template):
        raise ApiError("tools is not supported: mlx-lm cannot parse this model's calls.", "tools")
    if request.role_mapping and tokenizer.has_chat_template:
        raise ApiError("role_mapping needs a model without a chat template.", "role_mapping")
    for index, message in enumerate(request.messages):
        if message.role not in _ROLES and message.role not in request.role_mapping:
            reason = f"{message.role[:200]!r} is not one of {sorted(_ROLES)}"
            raise ApiError(f"Invalid messages.{index}.role: {reason}.", "messages")
    messages = [_convert_message(message) for message in request.messages]
    return server.CompletionRequest("chat", "", messages, tools, request.role_mapping)


def _convert_message(message: Message) -> dict[str, Any]:
    # Most chat templates drop or reject "developer", OpenAI's newer name for "system".
    role = "system" if message.role == "developer" else message.role
    content = "".join(part.text for part in message.content or [])
    return message.model_dump(exclude_none=True) | {"role": role, "content": content}


def get_max_tokens(request: Request, prompt: list[int], info: ModelInfo, default: int) -> int:
    """Validates `prompt`, and returns how many tokens may follow it."""
    field = "prompt" if isinstance(request, TextRequest) else "messages"
    if not prompt:
        raise ApiError(f"{field} must encode to at least one token.", field)
    check_token_ids(prompt, field, info)
    capacity = info.context_length - len(prompt)
    max_tokens = request.max_completion_tokens or request.max_tokens
    if (max_tokens or 1) <= capacity:
        return max_tokens or min(default, capacity)
    if capacity > 0:
        field = "max_completion_tokens" if request.max_completion_tokens else "max_tokens"
    raise ApiError(
        f"The model's maximum context length is {info.context_length} tokens, but the request "
        f"needs {len(prompt)} for the prompt and {max_tokens or 1} for the completion.",
        field,
        code="context_length_exceeded",
    )
