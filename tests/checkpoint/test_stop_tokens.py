"""The union of the end tokens that a checkpoint and its tokenizer declare."""

import json
from types import SimpleNamespace

import pytest

from moe_core.checkpoint.errors import CheckpointError
from moe_core.checkpoint.stop_tokens import read_stop_token_ids


def test_every_source_counts_once_and_the_generation_config_comes_first(tmp_path):
    config = {"eos_token_id": 0, "text_config": {"eos_token_id": [3, 7]}}
    (tmp_path / "config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [7, 5]}')
    tokenizer = SimpleNamespace(eos_token_id=9, eot_token_id=11)
    assert read_stop_token_ids(tmp_path, tokenizer) == [7, 5, 0, 3, 9, 11]


def test_absent_and_null_declarations(tmp_path):
    (tmp_path / "config.json").write_text('{"eos_token_id": null, "text_config": null}')
    assert read_stop_token_ids(tmp_path, SimpleNamespace(eos_token_id=None)) == []


@pytest.mark.parametrize("value", ["</s>", [1, "2"], True, 1.5])
def test_a_malformed_id_names_its_file(value, tmp_path):
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": value}))
    with pytest.raises(CheckpointError, match=r"generation_config\.json sets eos_token_id"):
        read_stop_token_ids(tmp_path)
