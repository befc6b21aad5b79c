"""The commands that load a model. Those that mlx-lm has run its `main` with `mlx_moe.load`."""

import argparse
import contextlib
import gc
import sys
from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx

from mlx_moe.lm import compat
from mlx_moe.lm.convert import convert_checkpoint
from mlx_moe.lm.loading.loader import load
from mlx_moe.lm.verify import compare_with_upstream
from moe_core.commands import (
    COMMAND_SUMMARIES,
    add_format_flags,
    add_gguf_flag,
    add_output_flag,
    add_threads_flag,
)
from moe_core.integration.verify import add_arguments, read_passages


class ModelLoader:
    """Parses the loading flags, and applies them to each call of `load`."""

    def __init__(self, command: str) -> None:
        self.command = command
        self.config: dict[str, Any] = {}
        self._options: dict[str, Any] = {}
        self._model: Any = None

    def parse_arguments(
        self, parser: argparse.ArgumentParser, argv: Sequence[str]
    ) -> argparse.Namespace:
        parser.prog = f"mlx-moe {self.command}"
        parser.description = f"With fused MoE kernels, {COMMAND_SUMMARIES[self.command]}."
        group = parser.add_argument_group("loading")
        help_text = "A checkpoint directory, a Hugging Face repository or a GGUF file."
        # The --prompt-cache-file of generate can name the model.
        group.add_argument("--model", required=self.command != "generate", help=help_text)
        help_text = "Run Python code that comes with the model or its tokenizer."
        group.add_argument("--trust-remote-code", action="store_true", help=help_text)
        add_threads_flag(group)
        flags = [add_gguf_flag(group), *add_format_flags(group)]
        if self.command not in ("verify", "convert"):
            help_text = "Stream experts from disk, with a cache of this size (such as 8GB)."
            flags.append(group.add_argument("--memory", help=help_text))
        args = argparse.ArgumentParser.parse_args(parser, argv)
        if not (args.model or getattr(args, "prompt_cache_file", None)):
            parser.error("--model is required")
        if getattr(args, "pipeline", False):
            parser.error("--pipeline is not supported: the command runs in one process")
        if args.threads and mx.default_device() != mx.cpu:
            parser.error("--threads applies to the CPU, but the model runs on the GPU")
        self._options = {flag.dest: getattr(args, flag.dest) for flag in flags}
        return args

    def load(self, path: str, **options: Any) -> Any:
        if not options:  # mlx-lm passes none for a draft model, which is used as stored.
            return load(path)
        if self._model is not None:  # The server is reloading: free the previous copy first.
            self.release_model()
            gc.collect()
        load_options: dict[str, Any] = {**self._options, **options, "return_config": True}
        model, tokenizer, self.config = load(path, **load_options)
        self._model = model
        return (model, tokenizer, self.config)[: 3 if options.get("return_config") else 2]

    def print_cache_summary(self) -> None:
        if self._model is not None and (store := self._model.expert_store) is not None:
            print(store.stats, file=sys.stderr)

    def release_model(self) -> None:
        self.print_cache_summary()
        self._model = None


def _run_upstream_main(
    loader: ModelLoader,
    argv: Sequence[str],
    add_flags: Callable[[argparse.ArgumentParser], None],
    **replacements: Any,
) -> None:
    """Runs mlx-lm's command with `replacements`. `add_flags` may redefine upstream flags."""

    def parse_arguments(parser: argparse.ArgumentParser) -> argparse.Namespace:
        add_flags(parser)
        return loader.parse_arguments(parser, argv)

    command = "server" if loader.command == "serve" else loader.command
    try:
        compat.run_command(command, parse_arguments, loader.load, **replacements)
    finally:
        loader.release_model()


def _parse_positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive integer but is {text!r}")
    return int(text)


def _parse_list(text: str) -> list[str]:
    return [item.strip() for item in text.split(",")]


def _add_kv_cache_flags(parser: argparse.ArgumentParser) -> None:
    text = "Quantize the KV cache to this many bits. This disables batching."
    parser.add_argument("--kv-bits", type=int, choices=(2, 3, 4, 5, 6, 8), help=text)
    text = "Values per scale in a quantized KV cache (default: %(default)s)."
    parser.add_argument("--kv-group-size", type=int, choices=(32, 64, 128), default=64, help=text)


def _hide_pipeline_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--pipeline", action="store_true", help=argparse.SUPPRESS)


def _add_server_flags(parser: argparse.ArgumentParser) -> None:
    _add_kv_cache_flags(parser)
    _hide_pipeline_flag(parser)
    text = "Comma-separated web origins that may send requests, or * (default: none)."
    parser.add_argument("--allowed-origins", type=_parse_list, default=[], help=text)
    text = "Comma-separated Host names that a loopback server accepts besides localhost, or *."
    parser.add_argument("--allowed-hosts", type=_parse_list, default=[], help=text)
    text = "Maximum tokens in a prompt and its completion (default: from config.json)."
    parser.add_argument("--context-length", type=_parse_positive_integer, help=text)
    # With 0, mlx-lm's generation loop would never finish a request.
    for flag, text in {
        "--decode-concurrency": "Maximum requests decoded in one batch (default: %(default)s).",
        "--prompt-concurrency": "Maximum prompts prefilled in one batch (default: %(default)s).",
        "--prefill-step-size": "Prompt tokens per prefill step (default: %(default)s).",
    }.items():
        default = parser.get_default(flag[2:].replace("-", "_"))
        parser.add_argument(flag, type=_parse_positive_integer, default=default, help=text)


def generate(argv: Sequence[str]) -> None:
    _run_upstream_main(ModelLoader("generate"), argv, _add_kv_cache_flags)


def chat(argv: Sequence[str]) -> None:
    with contextlib.suppress(EOFError):  # Ctrl-D, or the end of a pipe.
        _run_upstream_main(ModelLoader("chat"), argv, _hide_pipeline_flag)


def serve(argv: Sequence[str]) -> None:
    from mlx_moe.lm import server  # The other commands do not need its imports.

    loader = ModelLoader("serve")
    _run_upstream_main(loader, argv, _add_server_flags, **server.get_replacements(loader))


def convert(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser()
    add_output_flag(parser)
    convert_checkpoint(ModelLoader("convert").parse_arguments(parser, argv))


def verify(argv: Sequence[str]) -> None:
    parser, loader = argparse.ArgumentParser(), ModelLoader("verify")
    add_arguments(parser)
    args = loader.parse_arguments(parser, argv)
    passages = read_passages(args.text)
    options = {"trust_remote_code": args.trust_remote_code}
    model, tokenizer = loader.load(args.model, tokenizer_config=options, **options)
    result = compare_with_upstream(
        model, [tokenizer.encode(text) for text in passages], args.tokens
    )
    print(result)
    if result.failures:
        sys.exit(1)
