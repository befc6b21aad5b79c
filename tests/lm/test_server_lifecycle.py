"""How `mlx-moe serve` starts, stops, cancels work and recovers from failures."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager
from http.client import IncompleteRead

import pytest
from support.servers import (
    CHAT_PATH,
    LONG_CONTEXT_FLAGS,
    TIMEOUT_SECONDS,
    UNBOUNDED_FIELDS,
    Client,
    check_error,
    run_server,
    wait_until,
)
from support.tiny_mlx_models import save_tiny_model

from mlx_moe import cli
from mlx_moe.lm.server import listener

UNBATCHED_FLAGS = ("--kv-bits", "8", "--kv-group-size", "32")
each_mode = pytest.mark.parametrize("flags", [(), UNBATCHED_FLAGS], ids=["batched", "unbatched"])


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"), "qwen3_moe")


@contextmanager
def intercept_forward(server, callback):
    """Calls `callback(token_ids)` before each forward pass of the server's model."""
    model_class = type(server.http_server.generator.model_provider.model)
    forward = model_class.__call__

    def call_forward(model, token_ids, *arguments, **options):
        callback(token_ids)
        return forward(model, token_ids, *arguments, **options)

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(model_class, "__call__", call_forward)
        yield


@each_mode
def test_disconnect_cancels_prefill_and_decoding(model_directory, flags):
    """The server has one slot, so the next request completes only after the cancellation."""
    flags += ("--decode-concurrency", "1", "--prompt-concurrency", "1", "--prefill-step-size", "2")
    with run_server("--model", model_directory, *LONG_CONTEXT_FLAGS, *flags) as server:
        expected_text = server.complete_text()
        for fields in ({}, {"stream": True}, {"prompt": [3] * 200_000}):
            is_running = threading.Event()
            with (
                intercept_forward(server, lambda _, event=is_running: event.set()),
                server.start_completion(**UNBOUNDED_FIELDS, **fields),
            ):
                assert is_running.wait(TIMEOUT_SECONDS)
                with server.start_completion(**UNBOUNDED_FIELDS):  # Disconnects while queued.
                    pass
            assert server.complete_text() == expected_text


def test_long_request_does_not_block_others(model_directory):
    with (
        run_server("--model", model_directory, *LONG_CONTEXT_FLAGS) as server,
        server.start_completion(stream=True, seed=1, **UNBOUNDED_FIELDS) as connection,
        connection.getresponse() as response,
    ):
        check_error(server.post_completion(prompt=""))
        assert server.complete_text() == server.complete_text(seed=2)
        for _ in range(100):
            assert b'"error"' not in response.readline()


@each_mode
def test_generation_failure_affects_only_running_requests(model_directory, flags):
    is_broken = threading.Event()

    def raise_for_token_9(token_ids):
        if is_broken.is_set() or 9 in token_ids.flatten().tolist():
            raise RuntimeError("out of memory")

    with run_server("--model", model_directory, *flags) as server:
        expected_text = server.complete_text()
        with intercept_forward(server, raise_for_token_9):
            error = check_error(server.post_completion(prompt="w9 w9"), 500)
            assert error["message"] == "out of memory"
            events = server.post_completion(logit_bias={"9": 100}, stream=True).text
            assert json.loads(events.rpartition("data: ")[2])["error"] == error
            assert server.get_health_status() == 200
            assert server.complete_text() == expected_text

            is_broken.set()
            check_error(server.post_completion(), 500)
            wait_until(lambda: server.get_health_status() == 503)
            check_error(server.post_completion(), 503)
            is_broken.clear()
        assert server.complete_text() == expected_text
        assert server.get_health_status() == 200


@each_mode
def test_streamed_checkpoint_is_reloaded(flags, tmp_path):
    path, moved_path = save_tiny_model(tmp_path) / "model.safetensors", tmp_path / "moved"
    with run_server("--model", tmp_path, "--memory", "150kB", *flags) as server:
        expected_text = server.complete_text()
        os.utime(path, (0, 0))
        assert server.get_health_status() == 503
        wait_until(lambda: server.get_health_status() == 200)
        os.utime(path, (1, 1))
        assert server.complete_text() == expected_text

        with intercept_forward(server, lambda _: path.exists() and path.rename(moved_path)):
            error = check_error(server.post_completion(prompt="w5 w6 w7 w8"), 500)
        assert "model.safetensors" in error["message"]
        assert server.get_health_status() == 503
        check_error(server.post_completion(), 503)
        moved_path.rename(path)
        assert server.complete_text() == expected_text


def test_idle_and_slow_clients_are_disconnected(model_directory, monkeypatch):
    monkeypatch.setattr(listener, "MAX_PENDING_CONNECTION_COUNT", 4)
    monkeypatch.setattr(listener, "MAX_COMPLETION_COUNT", 1)
    with (
        run_server("--model", model_directory, *LONG_CONTEXT_FLAGS) as server,
        ExitStack() as stack,
    ):
        idle_sockets = [stack.enter_context(server.open_socket()) for _ in range(4)]
        with (
            server.start_completion(stream=True, **UNBOUNDED_FIELDS) as connection,
            connection.getresponse() as response,
        ):
            assert response.status == 200
            assert idle_sockets[0].recv(1) == b""
            check_error(server.post_completion(), 429)
            assert server.get_health_status() == 200

        monkeypatch.setattr(listener, "CLIENT_TIMEOUT_SECONDS", 0.2)
        with server.open_socket() as slow_socket, pytest.raises(ConnectionError):
            slow_socket.sendall(b"POST /v1/completions HTTP/1.1\r\nContent-Length: 99999\r\n\r\n")
            wait_until(lambda: slow_socket.sendall(b" "))


def test_model_without_a_chat_template(tmp_path):
    (save_tiny_model(tmp_path, "qwen3_moe") / "chat_template.jinja").unlink()
    messages = [{"role": "user", "content": [{"type": "text", "text": "w2"}]}]
    with run_server("--model", tmp_path) as server:
        response = server.post_completion(
            CHAT_PATH, messages=messages, role_mapping={"user": "w1 "}
        )
        assert response.json["choices"][0]["message"]["content"] == server.complete_text()


@pytest.mark.parametrize("flag", [("--temp", "-1"), ("--top-k", "1000"), ("--max-tokens", "0")])
def test_invalid_default_fails_at_startup(model_directory, flag):
    with (
        pytest.raises(SystemExit, match="invalid default"),
        run_server("--model", model_directory, *flag),
    ):
        pass


def test_port_in_use_fails_at_startup(model_directory):
    threads = {thread for thread in threading.enumerate() if not thread.daemon}
    with socket.create_server(("127.0.0.1", 0)) as occupied_socket:
        port = str(occupied_socket.getsockname()[1])
        with pytest.raises(SystemExit, match="in use"):
            cli.main(["serve", "--model", str(model_directory), "--port", port])
    assert {thread for thread in threading.enumerate() if not thread.daemon} <= threads


def test_ctrl_c_exits_during_a_request(model_directory):
    # A shell starts background jobs with SIGINT ignored, which a child process inherits.
    code = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    command = [sys.executable, "-c", f"{code}; import mlx_moe.__main__", "serve", "--port", "0"]
    command += [
        "--model",
        model_directory,
        "--memory",
        "1MB",
        *LONG_CONTEXT_FLAGS,
        *UNBATCHED_FLAGS,
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            matches = (re.search(r"Listening on \S+ port (\d+)", line) for line in process.stderr)
            server = Client(int(next(filter(None, matches))[1]))
            with server.start_completion(stream=True, seed=1, **UNBOUNDED_FIELDS) as connection:
                response = connection.getresponse()
                process.send_signal(signal.SIGINT)
                assert process.wait(TIMEOUT_SECONDS) == 130
                with response, pytest.raises((IncompleteRead, ConnectionError)):
                    response.read()
            assert "hits" in process.stderr.read()
        finally:
            process.kill()
