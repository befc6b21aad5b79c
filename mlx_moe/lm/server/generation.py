"""Supervises mlx-lm's generation loop: admission, cancellation and recovery from failures."""

import logging
import queue
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from http import HTTPStatus
from typing import Any
from weakref import WeakSet

from mlx_lm import server
from mlx_lm.models.cache import LRUPromptCache

from mlx_moe.lm.compat import GenerationHooks
from mlx_moe.lm.server import translation
from mlx_moe.lm.server.provider import ModelInfo, ModelProvider
from mlx_moe.lm.server.schema import ApiError, ChatRequest, Request, TextRequest, make_server_error

POLL_INTERVAL_SECONDS = 0.1
RELOAD_INTERVAL_SECONDS = 10.0


class PromptCache(LRUPromptCache):
    def fetch_nearest_cache(self, model: Any, tokens: list[int]) -> tuple[Any, list[int]]:
        """Leaves at least one token uncached: generation fails on an empty remainder."""
        cache, remainder = super().fetch_nearest_cache(model, tokens)
        if remainder:
            return cache, remainder
        cache, remainder = super().fetch_nearest_cache(model, tokens[:-1])
        return cache, remainder + tokens[-1:]


class Job:
    """One request. mlx-lm uses it both as the request and as the queue for its results."""

    messages = ()  # mlx-lm looks for images here.

    def __init__(self, info: ModelInfo, tokenization: tuple[Any, ...]) -> None:
        self.info, self.tokenization = info, tokenization
        self.prompt, _, _, self.initial_state, _ = tokenization
        self.results = queue.SimpleQueue[Any]()
        self.context: Any = None
        self.error: Exception | None = None
        self.is_cancelled = False
        self.is_unbatched = False

    def put(self, result: Any) -> None:
        """Called by the generation thread, with a token, prefill progress, an error or None."""
        if isinstance(result, server.GenerationContext):
            self.context = result
        elif isinstance(result, Exception):
            self.error = result
            self.results.put(result if isinstance(result, ApiError) else make_server_error(result))
        else:
            self.results.put(result)
        if self.is_cancelled:
            self.cancel()
            # Outside a batch, mlx-lm does not check for cancellation during prefill.
            if self.is_unbatched and isinstance(result, tuple):
                raise ApiError("The request was cancelled.")

    def cancel(self) -> None:
        self.is_cancelled = True
        if self.context is not None:
            self.context.stop()


class ResponseGenerator(GenerationHooks, server.ResponseGenerator):
    def __init__(self, provider: ModelProvider) -> None:
        self.first_load = Future[ModelInfo]()
        self._state_changed = threading.Condition()
        self._info: ModelInfo | None = None  # None while the model must be loaded.
        self._unavailable_reason = "The model is loading."
        self._load_count = 0
        self._is_stopping = False
        self._load_requested = threading.Event()
        self._tokenizer_lock = threading.Lock()
        self._started_jobs = WeakSet[Job]()
        super().__init__(provider, prompt_cache=None)  # Starts the generation thread.

    def get_unavailable_reason(self) -> str | None:
        """Returns None if a request would be accepted. A changed checkpoint schedules a reload."""
        if self._is_stopping or not self.generation_available():
            return "The generation thread has stopped."
        if (info := self._info) is None:
            return self._unavailable_reason
        try:
            info.check_files()
        except OSError as error:
            self._invalidate_model(info, error)
            return self._unavailable_reason
        return None

    def submit(self, request: Request, check_client: Callable[[], None]) -> Job:
        """Validates, tokenizes and enqueues `request`. `check_client` raises to abandon it.

        Runs on the HTTP thread, so that a long or invalid prompt does not stall generation.
        """
        translation.check_model_names(request, self.cli_args)
        info = self._wait_for_model(check_client)
        with self._tokenizer_lock:
            check_client()
            arguments = translation.build_arguments(request, info, self.cli_args)
            job = Job(info, self._tokenize_request(request, arguments, info.tokenizer))
        default = self.cli_args.max_tokens
        arguments.max_tokens = translation.get_max_tokens(request, job.prompt, info, default)
        self.requests.put((job, job, arguments))
        return job

    def wait_for_result(self, job: Job, check_client: Callable[[], None]) -> Any:
        """Returns a token's `Response`, prefill progress as a tuple, or None at the end."""
        while True:
            check_client()
            if self._is_stopping or not self.generation_available():
                raise make_server_error("The server is stopping.", HTTPStatus.SERVICE_UNAVAILABLE)
            try:
                result = job.results.get(timeout=POLL_INTERVAL_SECONDS)
            except queue.Empty:
                continue
            if isinstance(result, Exception):
                raise result
            return result

    def stop_and_join(self) -> None:
        self._is_stopping = True
        self._load_requested.set()
        super().stop_and_join()

    def _wait_for_model(self, check_client: Callable[[], None]) -> ModelInfo:
        """If the model must be reloaded, waits for the result of one attempt."""
        with self._state_changed:
            load_count = self._load_count
            while reason := self.get_unavailable_reason():
                if self._load_count > load_count or not self.generation_available():
                    raise make_server_error(reason, HTTPStatus.SERVICE_UNAVAILABLE)
                check_client()
                self._load_requested.set()
                self._state_changed.wait(POLL_INTERVAL_SECONDS)
            assert self._info is not None
            return self._info

    def _tokenize_request(self, request: Request, arguments: Any, tokenizer: Any) -> Any:
        if isinstance(request, TextRequest):
            prompt = request.prompt
            token_ids = tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
            return token_ids, [token_ids], ["assistant"], "normal", None
        assert isinstance(request, ChatRequest)
        chat_request = translation.build_chat_request(request, tokenizer)
        try:
            return self.tokenize_chat(tokenizer, chat_request, arguments)
        except Exception as error:  # A template can raise any type.
            raise ApiError(f"The chat template rejected the request: {error}", "messages") from None

    def _invalidate_model(self, info: ModelInfo | None, cause: Exception) -> None:
        with self._state_changed:
            if self._info is info:
                self._info, self._unavailable_reason = None, f"The model is unavailable: {cause}"
                logging.error("%s", self._unavailable_reason)

    # The remaining methods run on the generation thread.

    def run_loop(self, run_upstream_loop: Callable[[], None]) -> None:
        """mlx-lm's loop ends at its first exception. This one fails the started jobs instead."""
        while not self._is_stopping:
            if self._info is None and not self._load_model():
                if self.first_load.exception() is not None:
                    return
                self._load_requested.wait(RELOAD_INTERVAL_SECONDS)
                continue
            try:
                run_upstream_loop()
            except Exception as error:
                self._recover_from_failure(error)
            finally:
                self._started_jobs.clear()

    def _load_model(self) -> bool:
        # With a draft model, mlx-lm caches one token fewer than the key that it stores, so a
        # cache hit would drop a token of the prompt.
        cache_size = 0 if self.cli_args.draft_model else self.cli_args.prompt_cache_size
        max_bytes = self.cli_args.prompt_cache_bytes
        self.prompt_cache = PromptCache(cache_size, sys.maxsize if max_bytes is None else max_bytes)
        info = None
        try:
            info = self.model_provider.reload()
        except Exception as error:
            if not self.first_load.done():
                self.first_load.set_exception(error)
                return False
            self._invalidate_model(None, error)
        with self._state_changed:
            self._info, self._load_count = info, self._load_count + 1
            if not self._is_stopping:
                self._load_requested.clear()
            self._state_changed.notify_all()
        if info is not None and not self.first_load.done():
            self.first_load.set_result(info)
        return info is not None

    def _recover_from_failure(self, error: Exception) -> None:
        if isinstance(error, OSError):  # Streamed experts could not be read.
            self._invalidate_model(self._info, error)
        elif not isinstance(error, ApiError):
            logging.error("Generation failed.", exc_info=error)
            try:
                self.model_provider.probe_generation()
            except Exception as probe_error:
                self._invalidate_model(self._info, probe_error)
        for job in self._started_jobs:
            job.put(make_server_error(error))

    def take_request(self, dequeue: Callable[..., Any], timeout: float | None = None) -> Any:
        if self._info is None:
            raise make_server_error(self._unavailable_reason)
        if request := dequeue(timeout):
            self._started_jobs.add(request[0])
        return request

    def get_tokenization(self, _tokenizer: Any, job: Job, _arguments: Any) -> tuple[Any, ...]:
        """mlx-lm calls this before any work on a request, and skips the request if it raises."""
        if job.is_cancelled:
            raise ApiError("The request was cancelled.")
        if job.info is not self._info:
            message = "The model was reloaded while the request was queued."
            raise make_server_error(message, HTTPStatus.SERVICE_UNAVAILABLE)
        return job.tokenization

    def run_unbatched(self, run_request: Callable[..., None], request: Any, stream: Any) -> None:
        job = request[0]
        job.is_unbatched = True
        run_request(request, stream)
        error, job.error = job.error, None
        if error is not None and not isinstance(error, ApiError):
            raise error
