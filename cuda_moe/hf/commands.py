"""The commands that run a model."""

import argparse
import contextlib
import sys
import time
from pathlib import Path
from typing import Any

import torch
from jinja2 import TemplateError
from transformers import TextStreamer

from cuda_moe.hf import compiled, generation
from cuda_moe.hf.convert import convert  # noqa: F401  A command.
from cuda_moe.hf.loading.model import load
from cuda_moe.hf.verify import compare_with_upstream
from moe_core.integration.chat_template import find_template_file
from moe_core.integration.verify import read_passages


def _load_model(args: argparse.Namespace, *extra: str) -> tuple[Any, Any]:
    names = ("bits", "group_size", "mode", "dense_bits", "gguf_file", "device", *extra)
    names += ("trust_remote_code",)
    model, tokenizer = load(args.model, **{name: getattr(args, name) for name in names})
    if tokenizer is None:
        raise ValueError(f"[load] {args.model} has no tokenizer files, such as tokenizer.json.")
    return model, tokenizer


def _apply_chat_template(tokenizer: Any, messages: list[dict[str, str]]) -> Any:
    try:
        return tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )
    except TemplateError as error:
        path = find_template_file(Path(tokenizer.name_or_path), tokenizer.get_chat_template())
        raise ValueError(f"[generate] The chat template in {path} failed: {error}") from error


def _load_for_generation(args: argparse.Namespace) -> tuple[Any, Any]:
    model, tokenizer = _load_model(args, "memory", "host_memory")
    if args.seed is not None:
        torch.manual_seed(args.seed)
    return model, tokenizer


def _create_streamer(tokenizer: Any) -> TextStreamer:
    return TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)


def generate(args: argparse.Namespace) -> None:
    model, tokenizer = _load_for_generation(args)
    if tokenizer.chat_template is None or args.ignore_chat_template:
        inputs = tokenizer(args.prompt, return_tensors="pt")
    else:
        inputs = _apply_chat_template(tokenizer, [{"role": "user", "content": args.prompt}])
    prompt = inputs["input_ids"].to(model.device)
    if not prompt.numel():
        raise ValueError("[generate] The prompt has no tokens.")

    request = prompt, args.max_tokens, args.temp, _create_streamer(tokenizer)
    start_time = time.perf_counter()
    if args.no_compile:
        output = model.generate(prompt, **compiled.create_generate_options(*request))
    else:
        output = generation.generate(model, *request)
    token_count, seconds = output.shape[1] - prompt.shape[1], time.perf_counter() - start_time
    print(
        f"{token_count} tokens in {seconds:.1f} s, including prefill and compilation.",
        file=sys.stderr,
    )
    if model.expert_store:
        print(model.expert_store.stats, file=sys.stderr)


def chat(args: argparse.Namespace) -> None:
    model, tokenizer = _load_for_generation(args)
    if tokenizer.chat_template is None:
        raise ValueError(f"[chat] {args.model} has no chat template. Use the generate command.")
    system = [{"role": "system", "content": args.system_prompt}] if args.system_prompt else []
    messages = system
    print("Enter r to reset the conversation, or q to quit.", file=sys.stderr)
    with contextlib.suppress(EOFError):
        while (line := input(">> ").strip()) != "q":
            if line == "r":
                messages = system
            elif line:
                request = [*messages, {"role": "user", "content": line}]
                if (reply := _generate_reply(model, tokenizer, request, args)) is not None:
                    messages = [*request, {"role": "assistant", "content": reply}]
    if model.expert_store:
        print(model.expert_store.stats, file=sys.stderr)


def _generate_reply(
    model: Any, tokenizer: Any, messages: list[dict[str, str]], args: argparse.Namespace
) -> str | None:
    """Returns None if the messages fill the model's context."""
    prompt = _apply_chat_template(tokenizer, messages)["input_ids"]
    length, limit = prompt.shape[1], generation.get_context_limit(model)
    if length >= limit:
        print(
            f"With this message, the conversation has {length} tokens, but the model's context "
            f"length is {limit}. Enter a shorter message, or r to reset.",
            file=sys.stderr,
        )
        return None
    request = prompt, min(args.max_tokens, limit - length), args.temp, _create_streamer(tokenizer)
    output = generation.generate(model, *request, reuse_cache=True)
    return tokenizer.decode(output[0, length:], skip_special_tokens=True)


def verify(args: argparse.Namespace) -> None:
    passages = read_passages(args.text)
    model, tokenizer = _load_model(args)
    print(result := compare_with_upstream(model, [*map(tokenizer.encode, passages)], args.tokens))
    if result.failures:
        sys.exit(1)
