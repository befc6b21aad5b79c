"""A repository on a loopback hub is validated before any of its weights is downloaded."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants, hf_api
from support.hf_helpers import edit_tensors, update_config
from support.optional_mlx import mlx_moe
from support.quantized_checkpoints import Fp8, write_quantized_checkpoint
from support.tiny_transformers import one_thread, save_checkpoint  # noqa: F401

import cuda_moe

COMMIT = "a" * 40
on_both_packages = pytest.mark.parametrize("package", [mlx_moe, cuda_moe], ids=["mlx", "torch"])


class Hub(BaseHTTPRequestHandler):
    """Serves `server.directory` as any repository, and lists whole downloads in `downloaded`."""

    def do_GET(self):
        files = {path.name: path.read_bytes() for path in self.server.directory.iterdir()}
        digests = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}
        name = self.path.rpartition("/")[2]
        if "/tree/" in self.path:
            tree = [
                {"type": "file", "path": n, "size": len(files[n]), "oid": digests[n]} for n in files
            ]
            data = json.dumps(tree).encode()
        elif self.path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in files]
            data = json.dumps({"id": "test/model", "sha": COMMIT, "siblings": siblings}).encode()
        elif name not in files:
            return self.send_error(404)
        elif byte_range := self.headers.get("Range"):
            first, last = map(int, byte_range.removeprefix("bytes=").split("-"))
            data = files[name][first : last + 1]
        else:
            data = files[name]
            self.server.downloaded += [name] * (self.command == "GET")
        self.send_response(200)
        headers = {"X-Repo-Commit": COMMIT, "ETag": digests.get(name), "Content-Length": len(data)}
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()
        return self.wfile.write(data if self.command == "GET" else b"")

    do_HEAD = do_GET


@pytest.fixture
def hub(tmp_path, monkeypatch, rng):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        source = save_checkpoint(tmp_path / "model")
        server.directory, _ = write_quantized_checkpoint(source, Fp8(), rng)
        server.downloaded, endpoint = [], f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(hf_api.api, "endpoint", endpoint)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def load_repository(package):
    return package.load("test/model", **({"device": "cpu"} if package is cuda_moe else {}))


@on_both_packages
def test_a_valid_repository_is_downloaded_once(package, hub):
    for _ in range(2):
        assert load_repository(package)[1].eos_token_id == 63
    assert hub.downloaded.count("model.safetensors") == 1


def edit_tensor(name, edit):
    def change(tensors):
        return (
            tensors | {name: edit(tensors[name])}
            if edit
            else {n: t for n, t in tensors.items() if not n.startswith(name)}
        )

    return lambda directory: edit_tensors(directory, change)


@on_both_packages
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda path: update_config(path, quantization_config={"quant_method": "hqq"}), "'hqq'"),
        (lambda path: update_config(path, moe_intermediate_size=96), r"experts\.\w+_proj .*shape"),
        (
            edit_tensor(
                "model.layers.1.self_attn.v_proj.weight_scale_inv", lambda t: t.repeat(3, 3)
            ),
            r"1\.self_attn\.v_proj: scales has shape \(3, 3\)",
        ),
        (edit_tensor("model.norm.weight", lambda t: t[:3]), r"model\.norm\.weight"),
        (edit_tensor("model.layers.1.self_attn.o_proj", None), r"1\.self_attn\.o_proj\.weight"),
    ],
)
def test_an_unsupported_repository_fails_before_its_download(package, change, cause, hub):
    change(hub.directory)
    with pytest.raises(ValueError, match=cause):
        load_repository(package)
    assert "config.json" in hub.downloaded
    assert "model.safetensors" not in hub.downloaded
