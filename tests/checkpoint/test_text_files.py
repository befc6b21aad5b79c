"""A byte-order mark or CRLF changes nothing, and every parse error names its file."""

import pytest

from moe_core.checkpoint.text_files import normalize_text_files

TEXT_FILES = {
    "config.json": '{\n "name": "café\\r\\n"\n}\n',
    "generation_config.json": "{\n}",
    "adapter_config.json": "{\n}",
    "model.safetensors.index.json": "{\n}",
    "tokenizer.json": "{\n}",
    "tokenizer_config.json": "{\n}",
    "merges.txt": "#version: 0.2\na b\n",
    "chat_template.jinja": "{{ text }}\n\n",
    "additional_chat_templates/tool_use.jinja": "{{ tools }}\n",
}
OTHER_FILES = {"tokenizer.model": b"\xef\xbb\xbf\r\n\xff", "results.json": b"{\r\n\xff"}


def write_files(directory, encoding="utf-8", newline="\n"):
    (directory / "additional_chat_templates").mkdir()
    for name, text in TEXT_FILES.items():
        (directory / name).write_text(text, encoding, newline=newline)
    for name, content in OTHER_FILES.items():
        (directory / name).write_bytes(content)


def read_files(directory):
    return {name: (directory / name).read_bytes() for name in (*TEXT_FILES, *OTHER_FILES)}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_loaders_see_normalized_files_and_the_originals_are_unchanged(tmp_path, encoding, newline):
    write_files(tmp_path)
    expected = read_files(tmp_path)
    (directory := tmp_path / "model").mkdir()
    write_files(directory, encoding, newline)
    original = read_files(directory)
    with normalize_text_files(directory) as normalized_directory:
        assert read_files(normalized_directory) == expected
    assert read_files(directory) == original
    assert (normalized_directory == directory) == (original == expected)
    assert normalized_directory.exists() == (original == expected)


@pytest.mark.parametrize("name", TEXT_FILES)
def test_a_parse_error_names_the_file(tmp_path, name):
    cases = {"é".encode("cp1252"): "UTF-8", "{}".encode("utf-16"): "UTF-8"}
    if name.endswith(".json"):
        cases |= dict.fromkeys((b"", b"[]", b'{"a": 1,}'), "JSON")
    write_files(tmp_path)
    for content, syntax in cases.items():
        (tmp_path / name).write_bytes(content)
        with (
            pytest.raises(OSError, match=f"{tmp_path / name} is not valid {syntax}"),
            normalize_text_files(tmp_path),
        ):
            pass
