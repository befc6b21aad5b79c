"""`mlx-moe serve`: validated OpenAI endpoints on mlx-lm's generation loop."""

import argparse
import logging
import os
import signal
import sys
from functools import partial
from typing import Any

from mlx_moe.lm import compat
from mlx_moe.lm.commands import ModelLoader
from mlx_moe.lm.server import translation
from mlx_moe.lm.server.generation import ResponseGenerator
from mlx_moe.lm.server.handler import RequestHandler
from mlx_moe.lm.server.listener import HttpServer
from mlx_moe.lm.server.provider import ModelInfo, ModelProvider
from mlx_moe.lm.server.schema import ApiError, TextRequest

logger = logging.getLogger("mlx_moe")


def get_replacements(loader: ModelLoader) -> dict[str, Any]:
    """Returns the attributes to replace in `mlx_lm.server` while its `main` runs."""
    provider, run = partial(ModelProvider, loader=loader), partial(_run_server, loader=loader)
    return compat.get_server_replacements(provider, translation.make_sampler, run)


def _run_server(host: str, port: int, provider: ModelProvider, loader: ModelLoader) -> None:
    generator = ResponseGenerator(provider)
    try:
        info = generator.first_load.result()
        _check_default_fields(provider.cli_args, info)
        with HttpServer(host, port, RequestHandler, generator) as http_server:
            message = "Listening on %s port %d, with a context length of %d tokens."
            logger.info(message, host, http_server.server_port, info.context_length)
            http_server.serve_forever()
    except KeyboardInterrupt:
        # One prefill step can take minutes, and neither it nor a load can be interrupted.
        # The server writes no files, so it exits without joining the generation thread.
        try:
            loader.print_cache_summary()
            sys.stdout.flush()
            sys.stderr.flush()
        finally:
            os._exit(128 + signal.SIGINT)
    finally:
        generator.stop_and_join()


def _check_default_fields(cli_args: argparse.Namespace, info: ModelInfo) -> None:
    """An invalid default would make every request fail."""
    fields = translation.get_default_fields(cli_args) | {"max_tokens": cli_args.max_tokens}
    try:
        request = TextRequest.parse_body(b'{"prompt": ""}', fields)
        translation.build_arguments(request, info, cli_args)
    except ApiError as error:
        raise ValueError(f"[serve] A flag sets an invalid default. {error}") from None
