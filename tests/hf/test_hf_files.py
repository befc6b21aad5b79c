"""How `cuda_moe.load` treats a checkpoint's text files, tokenizer, shards and `bits`."""

import json
import logging
import pickle
import re
import resource
import shutil

import psutil
import pytest
import torch
from jinja2 import TemplateSyntaxError
from safetensors.torch import load_file, save_file
from support.hf_helpers import run_command, update_json
from support.tiny_transformers import one_thread, save_checkpoint  # noqa: F401
from transformers import AutoModelForCausalLM

import cuda_moe
from cuda_moe.hf import adapters, generate

PROMPT = torch.tensor([[1, 5, 9]])
TEXT_FILES = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"]


@pytest.fixture(scope="module")
def source_directory(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("qwen3_moe"))


@pytest.fixture
def directory(source_directory, tmp_path):
    return shutil.copytree(source_directory, tmp_path / "model")


def load_on_cpu(directory, **options):
    return cuda_moe.load(directory, device="cpu", **options)


def run_generate(directory, *options):
    run_command("generate", directory, "--prompt", "w1 w5 w9", "--max-tokens", "8", *options)


def save_adapter(directory):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(directory), config)
    model.save_pretrained(directory)


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "tokenizer_config.json"])
def test_generation_stops_at_an_end_token_from_any_file(name, directory, capsys):
    tokens = generate(load_on_cpu(directory)[0], PROMPT, 8)[0, 3:].tolist()
    stop_index = next(index for index, token in enumerate(tokens) if token != tokens[0])
    stop_token, expected = tokens[stop_index], tokens[: stop_index + 1]
    assert len(expected) < len(tokens)
    if name == "tokenizer_config.json":
        update_json(directory / name, eos_token=f"w{stop_token}")
    else:
        update_json(directory / name, eos_token_id=stop_token)

    model, _ = load_on_cpu(directory)
    assert model.generate(PROMPT, max_new_tokens=8)[0, 3:].tolist() == expected
    for candidate in (model, AutoModelForCausalLM.from_pretrained(directory)):
        assert generate(candidate, PROMPT, 8)[0, 3:].tolist() == expected
    for options in ([], ["--no-compile"]):
        capsys.readouterr()
        run_generate(directory, *options)
        assert capsys.readouterr().err.splitlines()[-1].startswith(f"{len(expected)} tokens")


def test_a_directory_without_tokenizer_files_has_no_tokenizer(directory, tmp_path):
    config = cuda_moe.MoeConfig(bits=4)
    original = AutoModelForCausalLM.from_pretrained(directory, quantization_config=config)
    original.save_pretrained(saved := tmp_path / "saved")
    for path in saved.glob("tokenizer*"):
        path.unlink()
    model, tokenizer = load_on_cpu(saved)
    assert tokenizer is None
    assert torch.equal(model(PROMPT).logits, original(PROMPT).logits)
    with pytest.raises(SystemExit, match="has no tokenizer files"):
        run_generate(saved)


@pytest.mark.parametrize("tokenizer_class", ["Qwen2Tokenizer", "LlamaTokenizer", "GemmaTokenizer"])
def test_a_tokenizer_without_a_vocabulary_is_rejected(tokenizer_class, directory):
    (directory / "tokenizer.json").unlink()
    update_json(directory / "tokenizer_config.json", tokenizer_class=tokenizer_class)
    with pytest.raises(ValueError, match=r"Cannot load the tokenizer .* tokenizer_config\.json"):
        load_on_cpu(directory)


def test_an_unknown_format_version_is_rejected(directory, tmp_path):
    load_on_cpu(directory, bits=4)[0].save_pretrained(saved := tmp_path / "saved")
    settings = json.loads((saved / "config.json").read_text())["quantization_config"]
    update_json(saved / "config.json", quantization_config=settings | {"format_version": 99})
    with pytest.raises(ValueError, match="format_version 99"):
        load_on_cpu(saved)


@pytest.mark.parametrize("memory", [None, "200kB"])
def test_byte_order_marks_and_crlf_change_nothing(memory, directory):
    save_adapter(directory)
    update_json(directory / "generation_config.json", repetition_penalty=1.5)
    (directory / "chat_template.jinja").write_text("w2\n{{ messages[0]['content'] }}\nw3")

    def collect_results():
        model, tokenizer = load_on_cpu(directory, memory=memory)
        chat = tokenizer.apply_chat_template([{"role": "user", "content": "w1"}], tokenize=False)
        paths = model.name_or_path, model.config.name_or_path, tokenizer.name_or_path
        settings = model.generation_config.to_dict()
        return model(PROMPT).logits.tolist(), chat, tokenizer.encode(chat), settings, paths

    expected = collect_results()
    for path in [*directory.glob("*.json"), directory / "chat_template.jinja"]:
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert collect_results() == expected


@pytest.mark.parametrize(
    ("name", "content"),
    [
        *((name, b'{"key": 1,}') for name in TEXT_FILES),
        ("config.json", b'{"model_type": "qwen3_moe", "hidden_size": "wide"}'),
        ("generation_config.json", b'{"max_new_tokens": -1}'),
        ("tokenizer.json", b"{}"),
        ("chat_template.jinja", b"{% for %}"),
        ("chat_template.jinja", b"{{ raise_exception('no user role') }}"),
        ("chat_template.jinja", b"\xff\xfe"),
    ],
)
def test_a_parse_error_names_its_file(name, content, directory):
    (directory / name).write_bytes(content)
    with pytest.raises(SystemExit, match=rf"^cuda-moe: .*[/ ]{re.escape(name)}"):
        run_generate(directory)


@pytest.mark.parametrize(
    "name",
    ["chat_template.jinja", "additional_chat_templates/tools.jinja", "tokenizer_config.json"],
)
def test_a_chat_template_syntax_error_names_its_file(name, directory):
    (directory / "chat_template.jinja").unlink()
    (path := directory / name).parent.mkdir(exist_ok=True)
    if path.suffix == ".json":
        update_json(path, chat_template="w1\n{% for %}")
    else:
        path.write_text("w1\n{% for %}")
    _, tokenizer = load_on_cpu(directory)
    assert tokenizer.encode("w1 w5") == [1, 5]
    messages, options = [{"role": "user", "content": "w1"}], {}
    if path.stem == "tools":
        options["chat_template"] = "tools"
    for candidate in (tokenizer, pickle.loads(pickle.dumps(tokenizer))):
        with pytest.raises(OSError, match=f"{re.escape(str(path))} has a syntax error in line 2"):
            candidate.apply_chat_template(messages, **options)
    with pytest.raises(TemplateSyntaxError):
        tokenizer.apply_chat_template(messages, chat_template="{% if %}")


def test_an_adapter_is_applied_in_full_or_rejected(directory, monkeypatch):
    save_adapter(directory)
    path = directory / "adapter_model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    name = min(tensors)
    save_file(tensors | {name.replace("q_proj", "k_proj"): tensors[name].clone()}, path)
    with pytest.raises(ValueError, match=r"k_proj\.lora_A"):
        load_on_cpu(directory)
    monkeypatch.setattr(adapters, "is_peft_available", lambda: False)
    with pytest.raises(ValueError, match="Install peft"):
        load_on_cpu(directory)


def test_more_shards_than_the_open_file_limit(directory):
    expected = load_on_cpu(directory)[0](PROMPT).logits
    tensors = load_file(directory / "model.safetensors")
    for index, (name, tensor) in enumerate(tensors.items(), 1):
        path = directory / f"model-{index:05}-of-{len(tensors):05}.safetensors"
        save_file({name: tensor}, path, {"format": "pt"})
    (directory / "model.safetensors").unlink()
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + len(tensors) // 2, limits[1])
    )
    try:
        logits = load_on_cpu(directory)[0](PROMPT).logits
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert torch.equal(logits, expected)


@pytest.mark.parametrize("memory", [None, "200kB"])
@pytest.mark.parametrize("header_format", ["pt", "mlx"])
def test_bits_raises_if_the_group_size_does_not_divide_the_rows(header_format, memory, tmp_path):
    path = save_checkpoint(tmp_path, moe_intermediate_size=96) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(tensors, path, {"format": header_format})
    with pytest.raises(ValueError, match=r"96.* 64|64.* 96"):
        load_on_cpu(tmp_path, bits=4, memory=memory)


def test_bits_quantizes_fused_stacks_in_an_mlx_checkpoint(directory):
    stacked = AutoModelForCausalLM.from_pretrained(directory).state_dict()
    stacked = {name: tensor.clone() for name, tensor in stacked.items()}
    save_file(stacked, directory / "model.safetensors", {"format": "mlx"})
    experts = load_on_cpu(directory, bits=4)[0].model.layers[1].mlp.experts
    expected = cuda_moe.quantize(stacked["model.layers.1.mlp.experts.gate_up_proj"][:, 64:])
    assert torch.equal(experts.up_proj.weight, expected.weight)


@pytest.mark.parametrize("memory", [None, "200kB"])
def test_the_log_gives_the_real_bits_per_weight(memory, source_directory, caplog):
    stored = load_file(source_directory / "model.safetensors").values()
    resident = load_on_cpu(source_directory, bits=4)[0].state_dict().values()
    weight_count = sum(tensor.numel() for tensor in stored if tensor.ndim > 1)
    bits = 8 * sum(tensor.nbytes for tensor in resident if tensor.ndim > 1) / weight_count
    with caplog.at_level(logging.INFO, "cuda_moe"):
        load_on_cpu(source_directory, bits=4, memory=memory)
    assert f"{bits:.2f} bits per weight: affine4-g64, except float32 in lm_head" in caplog.text
