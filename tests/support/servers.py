"""Runs `mlx-moe serve` in this process, on a loopback port that the system assigns."""

import json
import queue
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from typing import NamedTuple

import pytest

from mlx_moe import cli
from mlx_moe.lm.server.listener import HttpServer
from support.tiny_settings import VOCABULARY

TEXT_PATH, CHAT_PATH = "/v1/completions", "/v1/chat/completions"
PROMPT = "w1 w2"
MESSAGES = [{"role": "user", "content": PROMPT}]
TIMEOUT_SECONDS = 60

LONG_CONTEXT_FLAGS = ("--context-length", "2000000")
UNBOUNDED_FIELDS = {"max_tokens": 1_000_000, "logit_bias": {str(VOCABULARY - 1): -100}}
"""With `LONG_CONTEXT_FLAGS`, a request that only cancellation can end within a test."""


class Response(NamedTuple):
    status: int
    headers: dict
    text: str

    @property
    def json(self):
        return json.loads(self.text)


class Client:
    def __init__(self, port, http_server=None):
        self.address, self.http_server = ("127.0.0.1", port), http_server

    def send_request(self, method, path, body=None, headers=None):
        with closing(HTTPConnection(*self.address, timeout=TIMEOUT_SECONDS)) as connection:
            connection.request(method, path, body, headers or {})
            response = connection.getresponse()
            return Response(response.status, dict(response.headers), response.read().decode())

    def post_completion(self, path=TEXT_PATH, headers=None, **fields):
        prompt = {"prompt": PROMPT} if path == TEXT_PATH else {"messages": MESSAGES}
        body = json.dumps(prompt | {"max_tokens": 5} | fields)
        return self.send_request("POST", path, body, headers)

    def complete_text(self, **fields):
        response = self.post_completion(**fields)
        assert response.status == 200, response.text
        return response.json["choices"][0]["text"]

    def get_health_status(self):
        return self.send_request("GET", "/health").status

    def open_socket(self):
        return socket.create_connection(self.address, TIMEOUT_SECONDS)

    def start_completion(self, **fields):
        """Sends a request, and returns its connection without reading the response."""
        connection = HTTPConnection(*self.address, timeout=TIMEOUT_SECONDS)
        connection.request("POST", TEXT_PATH, json.dumps({"prompt": PROMPT} | fields))
        return closing(connection)


@contextmanager
def run_server(*flags):
    """Yields a `Client`. An error at startup is raised here."""
    http_servers, serve_forever = queue.Queue(), HttpServer.serve_forever

    def publish_and_serve(http_server):
        http_servers.put(http_server)
        serve_forever(http_server, poll_interval=0.01)

    with ThreadPoolExecutor() as pool:
        with pytest.MonkeyPatch.context() as monkeypatch:
            monkeypatch.setattr(HttpServer, "serve_forever", publish_and_serve)
            command = pool.submit(cli.main, ["serve", "--port", "0", *map(str, flags)])
            command.add_done_callback(lambda _: http_servers.put(None))
            http_server = http_servers.get() or command.result()
        try:
            yield Client(http_server.server_port, http_server)
        finally:
            http_server.shutdown()
        command.result()


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def check_error(response, status=400):
    """Asserts OpenAI's error schema, and returns the error object."""
    assert response.status == status, response.text
    error = response.json["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    assert error["type"] == ("server_error" if status >= 500 else "invalid_request_error")
    assert error["message"]
    return error
