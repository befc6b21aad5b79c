"""Accepts connections, and limits how many threads and file descriptors they can hold."""

import contextlib
import socket
import threading
import time
from http.server import ThreadingHTTPServer
from typing import Any

from mlx_moe.lm.server.generation import ResponseGenerator

CLIENT_TIMEOUT_SECONDS = 30.0
"""For a client to send a whole request, and to accept each write of the response."""

# Together they stay below macOS's default of 256 descriptors, since streaming opens files too.
MAX_COMPLETION_COUNT = 128
MAX_PENDING_CONNECTION_COUNT = 64
_EVICTION_TIMEOUT_SECONDS = 1.0


class HttpServer(ThreadingHTTPServer):
    """A connection is pending, and has a deadline, until its completion request is admitted."""

    request_queue_size = socket.SOMAXCONN

    def __init__(self, host: str, port: int, handler: Any, generator: ResponseGenerator) -> None:
        self.generator = generator
        self.start_time = int(time.time())
        self.completion_slots = threading.BoundedSemaphore(MAX_COMPLETION_COUNT)
        self._accept_times: dict[socket.socket, float] = {}
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        address: Any
        self.address_family, _, _, _, address = addresses[0]
        super().__init__(address, handler)

    def process_request(self, request: Any, client_address: Any) -> None:
        while len(self._accept_times) >= MAX_PENDING_CONNECTION_COUNT:
            self._disconnect_pending(_EVICTION_TIMEOUT_SECONDS)
            time.sleep(0.01)
        request.settimeout(CLIENT_TIMEOUT_SECONDS)
        self._accept_times[request] = time.monotonic()
        super().process_request(request, client_address)

    def service_actions(self) -> None:
        self._disconnect_pending(CLIENT_TIMEOUT_SECONDS)

    def clear_deadline(self, connection: socket.socket) -> None:
        self._accept_times.pop(connection, None)

    def shutdown_request(self, request: Any) -> None:
        if request in self._accept_times:
            # Closing with unread data resets the connection, which discards an error response.
            with contextlib.suppress(OSError):
                request.shutdown(socket.SHUT_WR)
                while request in self._accept_times and request.recv(1 << 16):
                    pass
            self.clear_deadline(request)
        super().shutdown_request(request)

    def _disconnect_pending(self, timeout_seconds: float) -> None:
        for connection, accept_time in self._accept_times.copy().items():
            if time.monotonic() - accept_time > timeout_seconds:
                self.clear_deadline(connection)
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)
