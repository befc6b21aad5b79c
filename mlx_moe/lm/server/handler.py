"""The HTTP endpoints. Each connection carries one request."""

import contextlib
import ipaddress
import json
import logging
import re
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any
from urllib.parse import unquote

from mlx_moe.lm.server.listener import HttpServer
from mlx_moe.lm.server.output import OutputParser, ResponseFormatter
from mlx_moe.lm.server.provider import get_accepted_names
from mlx_moe.lm.server.schema import ApiError, ChatRequest, Request, TextRequest, make_server_error
from mlx_moe.lm.server.translation import get_default_fields

MAX_BODY_BYTES = 8 << 20

_REQUEST_CLASSES: dict[str, type[Request]] = {
    "/v1/completions": TextRequest,
    "/v1/chat/completions": ChatRequest,
    "/chat/completions": ChatRequest,
}
_LOCAL_HOST_PATTERN = re.compile(r"localhost|[0-9.]+|\[[0-9a-f:.]+\]")


class RequestHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    server: HttpServer
    _origin: str | None = None
    _is_streaming = False

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError, TimeoutError):  # The client has disconnected.
            self.handle_one_request()

    def _handle_request(self) -> None:
        try:
            self._check_host()
            self._check_origin()
            self._route_request(self.path.partition("?")[0])
        except ApiError as error:
            self._send_error(error)
        except (ConnectionError, TimeoutError):
            raise
        except Exception as error:
            logging.exception("The request failed.")
            self._send_error(make_server_error(error))

    do_GET = do_POST = do_OPTIONS = _handle_request

    def send_error(self, code: int, message: str | None = None, explain: str | None = None) -> None:
        """Called by the base class for a malformed request or an unknown method."""
        self._send_error(ApiError(message or HTTPStatus(code).phrase, status=code))

    def _check_host(self) -> None:
        """A web page can reach a loopback server by rebinding its own domain name to it."""
        if not ipaddress.ip_address(self.server.socket.getsockname()[0]).is_loopback:
            return
        cli_args = self.server.generator.cli_args
        host = re.sub(r":[0-9]*$", "", self.headers.get("Host", "localhost")).lower()
        allowed_hosts = {name.lower() for name in (cli_args.host, *cli_args.allowed_hosts)}
        if not (_LOCAL_HOST_PATTERN.fullmatch(host) or allowed_hosts & {host, "*"}):
            message = f"Host {host!r} is not in --allowed-hosts."
            raise ApiError(message, status=HTTPStatus.FORBIDDEN)

    def _check_origin(self) -> None:
        """CORS headers alone only hide the response: a simple POST would still run."""
        origin = self.headers.get("Origin")
        allowed_origins = set(self.server.generator.cli_args.allowed_origins)
        if origin is not None and not allowed_origins & {origin, "*"}:
            message = f"Origin {origin!r} is not in --allowed-origins."
            raise ApiError(message, status=HTTPStatus.FORBIDDEN)
        self._origin = origin

    def _route_request(self, path: str) -> None:
        name, start_time = self.server.generator.cli_args.model, self.server.start_time
        model = {"id": name, "object": "model", "created": start_time, "owned_by": "mlx-moe"}
        model_paths = {f"/v1/models/{alias}" for alias in get_accepted_names(name)}
        if self.command == "OPTIONS":
            self._send_preflight_response()
        elif self.command == "POST" and path in _REQUEST_CLASSES:
            self._handle_completion(_REQUEST_CLASSES[path])
        elif self.command == "GET" and path == "/health":
            if reason := self.server.generator.get_unavailable_reason():
                status = HTTPStatus.SERVICE_UNAVAILABLE
                self._send_json({"status": "unavailable", "reason": reason}, status)
            else:
                self._send_json({"status": "ok"})
        elif self.command == "GET" and path.rstrip("/") == "/v1/models":
            self._send_json({"object": "list", "data": [model]})
        elif self.command == "GET" and unquote(path) in model_paths:
            self._send_json(model)
        else:
            raise ApiError(f"{self.command} {path} was not found.", status=HTTPStatus.NOT_FOUND)

    def _read_body(self) -> bytes:
        header = self.headers.get("Content-Length")
        if header is None or "Transfer-Encoding" in self.headers:
            raise ApiError("Content-Length is required.", status=HTTPStatus.LENGTH_REQUIRED)
        if not re.fullmatch(r"[0-9]{1,20}", header.strip()):
            raise ApiError(f"Content-Length must be a non-negative integer but is {header!r}.")
        if (size := int(header)) > MAX_BODY_BYTES:
            message = f"The request body has {size} bytes, but the limit is {MAX_BODY_BYTES}."
            raise ApiError(message, code="request_too_large")
        if len(body := self.rfile.read(size)) < size:
            raise ApiError(f"The request body ended after {len(body)} of {size} bytes.")
        return body

    def _handle_completion(self, request_class: type[Request]) -> None:
        body = self._read_body()
        if not self.server.completion_slots.acquire(blocking=False):
            message = "The server has reached its limit of concurrent requests."
            raise ApiError(message, status=HTTPStatus.TOO_MANY_REQUESTS)
        try:
            defaults = get_default_fields(self.server.generator.cli_args)
            request = request_class.parse_body(body, defaults)
            self.server.clear_deadline(self.connection)
            self._send_completion(request)
        finally:
            self.server.completion_slots.release()

    def _send_completion(self, request: Request) -> None:
        generator = self.server.generator
        job = generator.submit(request, self._check_client)
        try:
            parser = OutputParser(request, job)
            formatter = ResponseFormatter(request, job, generator.cli_args.model)
            while parser.finish_reason is None:
                result = generator.wait_for_result(job, self._check_client)
                if not isinstance(result, tuple):
                    parser.add_token(result)
                elif request.stream:  # Keeps the client's read timeout from expiring in prefill.
                    self._send_event(": keepalive {}/{}".format(*result))
                output = parser.output
                has_text = output.content or output.reasoning or output.tool_calls
                if request.stream and has_text and parser.finish_reason is None:
                    self._send_event(formatter.format_output(parser.take_output(), None))
        finally:
            job.cancel()
        response = formatter.format_output(parser.take_output(), parser.finish_reason)
        usage = formatter.format_usage(parser.token_count)
        if not request.stream:
            self._send_json(usage | response)
            return
        self._send_event(response)
        if request.stream_options.include_usage:
            self._send_event(usage)
        self._send_event("data: [DONE]", is_last=True)

    def _check_client(self) -> None:
        """Raises ConnectionError if the client has closed the connection."""
        with contextlib.suppress(BlockingIOError):
            timeout = self.connection.gettimeout()
            self.connection.setblocking(False)
            try:
                if not self.connection.recv(1 << 16):
                    raise ConnectionAbortedError
            finally:
                self.connection.settimeout(timeout)

    def _send_headers(self, status: int, headers: dict[str, str]) -> None:
        self.send_response(status)
        if self._origin is not None:
            headers = headers | {"Access-Control-Allow-Origin": self._origin}
        for name, value in (headers | {"Vary": "Origin", "Connection": "close"}).items():
            self.send_header(name, " ".join(value.split()))
        self.end_headers()

    def _send_preflight_response(self) -> None:
        headers = {
            "Access-Control-Allow-Methods": "GET, POST",
            # The wildcard does not cover Authorization, which OpenAI's clients send.
            "Access-Control-Allow-Headers": self.headers.get("Access-Control-Request-Headers", "*"),
        }
        self._send_headers(HTTPStatus.NO_CONTENT, headers if self._origin else {})

    def _send_json(self, value: dict[str, Any], status: int = HTTPStatus.OK) -> None:
        body = json.dumps(value).encode()
        headers = {"Content-Type": "application/json", "Content-Length": str(len(body))}
        self._send_headers(status, headers)
        self.wfile.write(body)

    def _send_error(self, error: ApiError) -> None:
        if self._is_streaming:
            self._send_event(error.body, is_last=True)
        else:
            self._send_json(error.body, error.status)

    def _send_event(self, event: str | dict[str, Any], *, is_last: bool = False) -> None:
        """Chunked encoding lets a client tell a complete stream from a truncated one."""
        is_chunked = self.request_version == "HTTP/1.1"
        if not self._is_streaming:
            self._is_streaming = True
            headers = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
            encoding = {"Transfer-Encoding": "chunked"} if is_chunked else {}
            self._send_headers(HTTPStatus.OK, headers | encoding)
        text = event if isinstance(event, str) else f"data: {json.dumps(event)}"
        data = f"{text}\n\n".encode()
        if is_chunked:
            data = b"%x\r\n%b\r\n%b" % (len(data), data, b"0\r\n\r\n" if is_last else b"")
        self.wfile.write(data)
