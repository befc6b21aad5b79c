"""The GGUF reader: blocks, headers and tokenizers. It needs no model."""

import json
import os
import struct
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from support.gguf_files import create_model, generate_blocks, gguf, write_gguf
from tokenizers import Tokenizer

from moe_core import reference
from moe_core.checkpoint.download import find_gguf_file
from moe_core.checkpoint.index import index_safetensors
from moe_core.dialects import dialect_of, read_config
from moe_core.gguf import blocks, header
from moe_core.gguf.checkpoint import open_gguf
from moe_core.gguf.config import Metadata
from moe_core.gguf.tokenizer import create_tokenizer_files
from moe_core.io.reader import Reader

ROUNDS = int(os.environ.get("MOE_FUZZ_ROUNDS", "40"))


@pytest.mark.parametrize("type_name", blocks.BLOCK_TYPES)
def test_blocks_repack_exactly_and_compactly(rng, monkeypatch, type_name):
    monkeypatch.setattr(blocks, "_CHUNK_WEIGHTS", 768)
    data = generate_blocks(rng, type_name, (2, 5, 512))
    projection = reference.Projection(**blocks.BLOCK_TYPES[type_name].repack(data))
    expected = gguf.dequantize(data, gguf.GGMLQuantizationType[type_name.upper()])
    np.testing.assert_array_equal(reference.dequantize(projection).astype(np.float32), expected)
    assert projection.nbytes <= 1.1 * data.nbytes


def test_an_offset_that_overflows_is_rejected():
    block = np.frombuffer(struct.pack("<e32x", 600), np.uint8)[None]
    with pytest.raises(ValueError, match="overflows float16"):
        blocks.BLOCK_TYPES["q8_0"].repack(block)


def test_type_names_match_the_library():
    expected = {member.value: member.name.lower() for member in gguf.GGMLQuantizationType}
    assert all(expected.get(type_id, name) == name for type_id, name in header._TYPE_NAMES.items())


@pytest.fixture(scope="module")
def source():
    return create_model(np.random.default_rng(0), "qwen3_5_moe", ["q4_k", "q8_0"])[1:]


def convert_all_layers(path):
    directory = open_gguf(path)
    dialect, tensors = dialect_of(read_config(directory)), index_safetensors(directory)
    arrays = Reader().read_arrays(tensors)
    for layer, names in dialect.group_quantized_layers(tensors).items():
        dialect.convert({suffix: arrays[name] for suffix, name in names.items()}, layer=layer)
    return arrays


@pytest.mark.parametrize(
    ("metadata", "tensors", "cause"),
    [
        ({"general.architecture": "deepseek2"}, {}, "general.architecture 'deepseek2', expected"),
        ({"general.architecture": "llama"}, {}, "dense llama model"),
        ({"tokenizer.ggml.pre": "tekken"}, {}, "tokenizer.ggml.pre 'tekken'"),
        ({"qwen35moe.block_count": "2"}, {}, "invalid qwen35moe.block_count"),
        ({"qwen35moe.ssm.group_count": 1}, {}, r"rows in blk\.0\.\w+, but its metadata implies"),
        ({"split.count": 2}, {}, "part of a split model"),
        ({}, {"output.weight": ("iq2_xxs", np.zeros((4, 66), "u1"))}, "'output.weight' .* IQ2_XXS"),
        ({}, {"rope_freqs.weight": ("f32", np.zeros(4, "f4"))}, "F32 tensor 'rope_freqs.weight'"),
        ({}, {"blk.2.attn_norm.weight": ("f32", np.zeros(4, "f4"))}, "'blk.2.attn_norm.weight'"),
    ],
)
def test_unsupported_files_are_rejected_by_name(tmp_path, source, metadata, tensors, cause):
    path = write_gguf(tmp_path / "model.gguf", source[0] | metadata, source[1] | tensors)
    with pytest.raises(OSError, match=f"^{path} .*{cause}"):
        open_gguf(path)


def test_split_files_padded_shapes_and_a_prediction_head(tmp_path, source):
    metadata, tensors = source
    expected = convert_all_layers(write_gguf(tmp_path / "whole.gguf", metadata, tensors))
    metadata = metadata | {"qwen35moe.block_count": 3, "qwen35moe.nextn_predict_layers": 1}
    tensors = {name: (t, np.array(data, ndmin=4)) for name, (t, data) in tensors.items()}
    tensors = tensors | {"blk.2.nextn.enorm.weight": ("f32", np.zeros(4, np.float32))}
    write_gguf(tmp_path / "model.gguf", metadata, tensors, split_max_tensors=len(tensors) // 2 + 1)
    first, second = sorted(tmp_path.glob("model-*"))
    np.testing.assert_equal(convert_all_layers(second), expected)
    assert find_gguf_file(tmp_path, None, first.name) == first
    with pytest.raises(ValueError, match="gguf_file was given"):
        find_gguf_file(first, None, first.name)
    second.unlink()
    with pytest.raises(OSError, match=f"{second.name} is missing"):
        open_gguf(first)


@pytest.mark.parametrize(("value", "dtype"), [(1.5, "bfloat16"), (1.5 + 2**-10, "float16")])
def test_the_model_dtype_is_the_narrowest_that_holds_the_norms(tmp_path, source, value, dtype):
    metadata, tensors = source
    norms = {n: ("f32", np.full_like(a, value)) for n, (_, a) in tensors.items() if "norm" in n}
    path = write_gguf(tmp_path / "model.gguf", metadata, tensors | norms)
    arrays = convert_all_layers(path)
    assert read_config(open_gguf(path))["dtype"] == arrays["model.norm.weight"].dtype.name == dtype
    assert arrays["model.layers.0.linear_attn.A_log"].dtype == np.float32  # It would be rounded.


def test_each_mutation_of_the_header_is_read_or_rejected(tmp_path, rng, source):
    path = write_gguf(tmp_path / "model.gguf", *source)
    data = path.read_bytes()
    with path.open("rb") as stream:
        _, entries = header.read_header(path, stream, len(data))
    # A byte before two zeros is mostly part of a count, a type or a small value, not of a name.
    end = min(entry.offset for entry in entries.values())
    offsets = [
        offset for offset in range(end) if data[offset] and not any(data[offset + 1 : offset + 3])
    ]
    errors = []
    for index in range(ROUNDS):
        mutated = bytearray(data if index % 10 else data[: rng.integers(2 * end)].ljust(end, b"\0"))
        mutated[rng.choice(offsets) + rng.choice([0, 0, 0, 3, 7])] = rng.choice(
            [0, 1, 2, 9, 127, 255]
        )
        (path := tmp_path / f"{index}.gguf").write_bytes(mutated)
        try:
            with np.errstate(all="ignore"):
                convert_all_layers(path)
        except (OSError, ValueError) as error:
            errors.append(str(error))
        path.unlink()
    assert 0 < len(errors) < ROUNDS
    assert not [text for text in errors if not text.startswith(("[", str(tmp_path)))]


class Hub(BaseHTTPRequestHandler):
    """Serves the files of `server.directory` as the repository test/model."""

    def send_body(self, body, status=200):
        self.send_response(status)
        for name, value in {
            "X-Repo-Commit": "a" * 40,
            "ETag": len(body),
            "Content-Length": len(body),
        }.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def do_GET(self):
        directory = self.server.directory
        if "/resolve/" in self.path:
            data = (directory / self.path.rpartition("/")[2]).read_bytes()
            first, last = (
                self.headers.get("Range", f"0-{len(data)}").removeprefix("bytes=").split("-")
            )
            return self.send_body(
                data[int(first) : int(last) + 1], 206 if "Range" in self.headers else 200
            )
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        files = [
            {"type": "file", "path": p.name, "size": p.stat().st_size, "oid": "b"}
            for p in directory.glob("*.gguf")
        ]
        is_listing = "/tree/" in self.path or "/paths-info/" in self.path
        self.send_body(json.dumps(files if is_listing else {"id": "test/model"}).encode())

    do_HEAD = do_POST = do_GET


DOWNLOAD = """
from moe_core.checkpoint.download import find_gguf_file
print(find_gguf_file("test/model", None, "model-00002-of-00002.gguf").name)
find_gguf_file("test/model", None, "dense.gguf")
"""


def test_a_repository_file_is_checked_before_its_download(tmp_path, source):
    metadata, tensors = source
    write_gguf(tmp_path / "model.gguf", metadata, tensors, split_max_tensors=len(tensors) - 1)
    write_gguf(tmp_path / "dense.gguf", metadata | {"general.architecture": "qwen3"}, tensors)
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.directory = tmp_path
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        settings = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "cache"),
        }
        environment = {
            name: value for name, value in os.environ.items() if not name.startswith("HF_")
        }
        environment |= settings | {"HF_HUB_DISABLE_TELEMETRY": "1"}
        result = subprocess.run(
            [sys.executable, "-c", DOWNLOAD], env=environment, capture_output=True, text=True
        )
        server.shutdown()
    assert result.stdout == "model-00001-of-00002.gguf\n", result.stderr
    assert "test/model/dense.gguf has the unsupported general.architecture 'qwen3'" in result.stderr
    downloads = sorted(path.name for path in tmp_path.glob("cache/**/*.gguf"))
    assert downloads == [f"model-0000{number}-of-00002.gguf" for number in (1, 2)]


def create_tokenizer(**values):
    values = {f"tokenizer.ggml.{key}": value for key, value in values.items()}
    metadata = Metadata(None, {"general.architecture": "llama", "llama.expert_count": 2, **values})
    return Tokenizer.from_str(create_tokenizer_files(metadata)["tokenizer.json"])


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("qwen2", "getName|'s|Ġ|1|2|3|4|!Ċ"),
        ("glm4", "getName|'s|Ġ|123|4|!Ċ"),
        ("gpt-4o", "get|Name's|Ġ|123|4|!Ċ"),
        ("olmo", "getName|'s|Ġ1234|!|Ċ"),
        ("refact", "getName|'s|Ġ|1|2|3|4|!|Ċ"),
    ],
)
def test_byte_level_text_is_split_as_the_file_declares(name, expected):
    tokenizer = create_tokenizer(model="gpt2", pre=name, tokens=["a"], merges=[])
    pieces = tokenizer.pre_tokenizer.pre_tokenize_str("getName's 1234!\n")
    assert "|".join(piece for piece, _ in pieces) == expected


def test_sentencepiece_merges_by_score_and_falls_back_to_bytes():
    tokens = ["<s>", "<0x21>", "▁", "a", "b", "c", "ab", "bc", "▁a"]
    tokenizer = create_tokenizer(
        model="llama",
        tokens=tokens,
        scores=[0.0] * 6 + [-2.0, -1.0, -3.0],
        token_type=[3, 6] + [1] * 7,
        bos_token_id=0,
    )
    encoding = tokenizer.encode("abc!")
    assert encoding.tokens == ["<s>", "▁a", "bc", "<0x21>"]
    assert tokenizer.decode(encoding.ids) == "abc!"
