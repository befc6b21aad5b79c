"""Serializes calls that share GPU memory across streams."""

from collections.abc import Callable
from typing import Any

import torch

from cuda_moe.devices import get_raw_stream


class StreamSerializer:
    """Captured calls are ordered among themselves, and so are eager calls.

    The methods require the store's lock.
    """

    def __init__(self, device: torch.device) -> None:
        self._index = device.index
        self._last_streams: dict[bool, torch.cuda.Stream] = {}
        self._last_eager_handle = -1

    def run(self, launch: Callable[[Any, Any], Any], addresses: Any, values: Any) -> Any:
        # The default stream, whose handle is 0, cannot capture. It needs no query of the driver.
        if self._last_eager_handle or get_raw_stream(self._index):
            self.wait_for_last_stream()
        return launch(addresses, values)

    def wait_for_last_stream(self) -> bool:
        """Returns whether the current stream is capturing a graph."""
        if torch.cuda.current_device() != self._index:
            with torch.cuda.device(self._index):
                return self.wait_for_last_stream()
        is_capturing = torch.cuda.is_current_stream_capturing()
        last = self._last_streams.get(is_capturing)
        if last is None or last.cuda_stream != get_raw_stream(self._index):
            stream = self._last_streams[is_capturing] = torch.cuda.current_stream()
            if not is_capturing:
                self._last_eager_handle = stream.cuda_stream
            if last is not None and _is_capturing(last) == is_capturing:
                stream.wait_stream(last)
        return is_capturing


def _is_capturing(stream: torch.cuda.Stream) -> bool:
    with torch.cuda.stream(stream):
        return torch.cuda.is_current_stream_capturing()
