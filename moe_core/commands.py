"""The flags, help text and error reporting that both commands share."""

import argparse
import logging
import signal
import sys
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from moe_core import cpu
from moe_core.formats import QUANTIZED_FORMATS
from moe_core.version import __version__

COMMAND_SUMMARIES = {
    "generate": "generate text from a prompt",
    "chat": "chat with a model in the terminal",
    "serve": "serve a model over an OpenAI-compatible HTTP API",
    "convert": "write a checkpoint, optionally quantized, that both packages load quickly",
    "verify": "compare a model's output with the upstream implementation's",
    "bench": "time the ops on this machine, and check their output",
}

_MAX_MESSAGE_LENGTH = 1000  # Some errors list every tensor of a checkpoint.


def create_parser(program: str, description: str | None) -> argparse.ArgumentParser:
    """Returns a top-level parser with `--version`."""
    epilog = f"Run '{program} COMMAND --help' for a command's options."
    parser = argparse.ArgumentParser(prog=program, description=description, epilog=epilog)
    parser.add_argument("--version", action="version", version=f"{program} {__version__}")
    return parser


def add_gguf_flag(group: argparse._ArgumentGroup) -> argparse.Action:
    return group.add_argument("--gguf-file", help="The GGUF file to load from --model.")


def add_format_flags(group: argparse._ArgumentGroup) -> list[argparse.Action]:
    """Adds the flags that select a quantized format, and returns them."""
    descriptions = {
        "bits": "Quantize to this many bits per weight.",
        "group_size": "The number of weights per scale (default: 64 for affine, else the mode's).",
        "mode": "The quantization mode (default: affine).",
    }
    flags = []
    for name, description in descriptions.items():
        choices = sorted({getattr(format, name) for format in QUANTIZED_FORMATS})
        flag = "--" + name.replace("_", "-")
        flags.append(
            group.add_argument(flag, type=type(choices[0]), choices=choices, help=description)
        )
    return flags


def add_output_flag(parser: argparse.ArgumentParser) -> None:
    help_text = "The directory to write. A model that is already there is replaced."
    parser.add_argument("--output", required=True, type=Path, help=help_text)


class _ThreadsAction(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, value: Any, option: str | None = None) -> None:
        try:
            namespace.threads = cpu.parse_thread_count(value, "--threads")
        except ValueError as error:
            parser.error(str(error))
        cpu.set_thread_count(namespace.threads)


def add_threads_flag(parser: argparse._ActionsContainer) -> None:
    """Adds `--threads`, which takes effect when it is parsed."""
    text = "The number of threads on the CPU (default: MLX_MOE_THREADS, or every usable core)."
    parser.add_argument("--threads", action=_ThreadsAction, help=text)


def format_one_line(error: BaseException) -> str:
    return textwrap.shorten(str(error), _MAX_MESSAGE_LENGTH)


@contextmanager
def report_errors(package: str, *error_types: type[Exception]) -> Iterator[None]:
    """Sends the package's log to stderr, and exits with one line on an error in the input."""
    logger, handler = logging.getLogger(package), logging.StreamHandler()
    level, propagate = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False  # A server may give the root logger a handler too.
    input_errors: tuple[type[Exception], ...] = (OSError, ValueError, *error_types)
    try:
        yield
    except input_errors as error:
        program = package.replace("_", "-")
        sys.exit(f"{program}: {format_one_line(error)}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate
