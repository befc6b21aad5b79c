"""Downloads from a hub on loopback."""

import json
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants, hf_hub_download, snapshot_download

from moe_core.checkpoint.download import resolve_checkpoint_directory


class Hub(BaseHTTPRequestHandler):
    """Serves one config.json in the repository test/model, and 404 for any other."""

    def do_HEAD(self):
        self.send_response(200 if self.path.startswith("/test/model/") else 404)
        for name, value in {"X-Repo-Commit": "a" * 40, "ETag": "b", "Content-Length": 2}.items():
            self.send_header(name, value)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(b"{}")


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def options(server, tmp_path):
    return {"endpoint": f"http://127.0.0.1:{server.server_port}", "cache_dir": tmp_path}


def test_a_timeout_of_decades_does_not_overflow(options, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 1_500_000_000)
    download = partial(hf_hub_download, filename="config.json", **options)
    path = resolve_checkpoint_directory("test/model", None, download)
    assert json.loads(path.read_text()) == {}


@pytest.mark.parametrize(("is_running", "cause"), [(True, "404"), (False, "Connection refused")])
def test_a_failed_download_is_one_line_with_its_cause(server, options, is_running, cause):
    if not is_running:
        server.shutdown()
        server.server_close()
    with pytest.raises(OSError, match=f"'test/other' .* download failed: .*{cause}") as error:
        resolve_checkpoint_directory("test/other", None, partial(snapshot_download, **options))
    assert "\n" not in str(error.value)
