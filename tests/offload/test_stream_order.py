"""`StreamSerializer` orders calls across streams. The tests use fake CUDA streams."""

from contextlib import contextmanager
from types import SimpleNamespace

import torch

from cuda_moe.offload import streams


def test_each_call_waits_for_the_previous_stream(monkeypatch):
    state, waits, queries = SimpleNamespace(handle=0, capturing=set()), [], []

    def get_stream():
        handle = state.handle
        return SimpleNamespace(
            cuda_stream=handle, wait_stream=lambda last: waits.append((handle, last.cuda_stream))
        )

    @contextmanager
    def use_stream(stream):
        previous, state.handle = state.handle, stream.cuda_stream
        yield
        state.handle = previous

    def is_capturing():
        queries.append(state.handle)
        return state.handle in state.capturing

    monkeypatch.setattr(streams, "get_raw_stream", lambda _: state.handle)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "current_stream", get_stream)
    monkeypatch.setattr(torch.cuda, "stream", use_stream)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", is_capturing)
    serializer = streams.StreamSerializer(torch.device("cuda", 0))

    def run_calls(*handles):
        waits.clear(), queries.clear()
        for state.handle in handles:
            assert serializer.run(divmod, 7, 2) == (3, 1)
        return waits

    assert run_calls(0, 5, 5, 0, 0, 6, 5, 0) == [(5, 0), (0, 5), (6, 0), (5, 6), (0, 5)]
    assert run_calls(0, 0) == queries == []
    state.capturing = {7, 8}
    assert run_calls(7, 0, 8, 0, 5) == [(8, 7), (5, 0)]
