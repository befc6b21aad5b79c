"""`load` accounts for every tensor, setting and text file of a checkpoint."""

import json
import logging
import os
import re
import resource
import subprocess
import sys
from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import pytest
import torch
import transformers
from jinja2 import TemplateSyntaxError
from mlx.utils import tree_flatten
from mlx_lm import generate, utils
from mlx_lm.tuner.utils import linear_to_lora_layers
from safetensors.torch import load_file, save_file
from support.quantized_checkpoints import (
    Awq,
    rewrite_experts,
    to_mixtral_names,
    write_quantized_checkpoint,
)
from support.tiny_mlx_models import make_tiny_config, save_tiny_model
from support.tiny_settings import VOCABULARY

import mlx_moe
from mlx_moe.lm import compat
from moe_core import QUANTIZED_FORMATS

OUTPUT_PROJECTION = "model.layers.0.self_attn.o_proj"
FP8_CONFIG = {"quant_method": "fp8", "weight_block_size": [128, 128]}
resident_and_streamed = pytest.mark.parametrize("memory", [None, "1MB"])


def load_logits(directory, **options):
    return np.array(mlx_moe.load(directory, **options)[0](mx.array([[1, 5, 9]])).astype(mx.float32))


def update_tensors(directory, tensors):
    path = directory / "model.safetensors"
    stored = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(stored | tensors, path)


def update_json(path, **settings):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | settings))


def save_adapter(directory, source, omitted="none"):
    settings = {"rank": 2, "scale": 1.0, "dropout": 0.0, "keys": ["self_attn.q_proj"]}
    linear_to_lora_layers(model := utils.load_model(source)[0], 1, settings)
    directory.mkdir()
    parameters = tree_flatten(model.parameters())
    arrays = {n: a + 1 for n, a in parameters if "lora_" in n and not n.endswith(omitted)}
    mx.save_safetensors(directory / "adapters.safetensors", arrays)
    update_json(directory / "adapter_config.json", num_layers=1, lora_parameters=settings)
    return directory


@pytest.fixture
def source(tmp_path):
    return save_tiny_model(tmp_path / "source", "qwen3_moe")


@resident_and_streamed
@pytest.mark.parametrize(
    ("model_type", "name"),
    [
        ("qwen3_moe", f"{OUTPUT_PROJECTION}.weight_scale_inv"),
        ("qwen3_moe", f"{OUTPUT_PROJECTION}.bias"),
        # `sanitize` drops these.
        ("deepseek_v3", f"{OUTPUT_PROJECTION}.weight_scale"),
        ("deepseek_v3", "model.embed_tokens.weight_scale"),
        ("ernie4_5_moe", "model.layers.1.mlp.gate.e_score_correction_bias"),
        ("glm4_moe", "model.layers.2.input_layernorm.weight"),
    ],
)
def test_unconsumed_tensor_is_named(tmp_path, model_type, name, memory):
    update_tensors(save_tiny_model(tmp_path, model_type), {name: torch.ones(8)})
    with pytest.raises(ValueError, match=f"does not consume {re.escape(name)}"):
        mlx_moe.load(tmp_path, memory=memory)


def test_ernie_routes_with_its_bias_as_transformers_does(tmp_path):
    source, saved = tmp_path / "source", tmp_path / "saved"
    settings = make_tiny_config("ernie4_5_moe", moe_layer_start_index=0, pad_token_id=0)
    del settings["partial_rotary_factor"]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**settings, initializer_range=0.1)
    reference = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    unbiased = reference(torch.tensor([[1, 5, 9]])).logits.numpy()
    for name, parameter in reference.named_parameters():
        if name.endswith("e_score_correction_bias"):
            parameter.normal_()
    expected = reference(torch.tensor([[1, 5, 9]])).logits.numpy()
    assert np.abs(expected - unbiased).max() > 1e-2
    reference.save_pretrained(source)
    (source / "config.json").write_text(json.dumps(settings))

    utils.save_model(saved, mlx_moe.load(source)[0])
    (saved / "config.json").write_text(json.dumps(settings))
    for directory, memory in (source, None), (source, "1MB"), (saved, None):
        np.testing.assert_allclose(load_logits(directory, memory=memory), expected, atol=1e-4)


def test_tensor_that_sanitize_overwrites_is_named(tmp_path):
    rewrite_experts(save_tiny_model(tmp_path, "mixtral"), "switch_mlp.", to_mixtral_names)
    name = "model.layers.0.block_sparse_moe.switch_mlp.up_proj.weight"
    update_tensors(tmp_path, {name: torch.ones(8, 64, 64)})
    with pytest.raises(ValueError, match=f"does not consume {re.escape(name)}"):
        mlx_moe.load(tmp_path)


def test_fp8_tensor_without_scales_is_named(source):
    name = f"{OUTPUT_PROJECTION}.weight"
    update_tensors(source, {name: torch.ones(64, 64).to(torch.float8_e4m3fn)})
    with pytest.raises(ValueError, match=f"{re.escape(name)} is stored as FP8"):
        mlx_moe.load(source)


@resident_and_streamed
def test_unused_tensors_are_ignored(source, memory):
    expected = load_logits(source)
    names = [
        "mtp.layers.0.mlp.experts.0.up_proj.weight",
        "model.visual.blocks.0.attn.qkv.weight_scale_inv",
        "model.layers.2.mlp.experts.0.up_proj.weight",
        "model.layers.0.self_attn.rotary_emb.inv_freq",
        "model.layers.0.self_attn.k_scale",
        f"{OUTPUT_PROJECTION}.input_scale",
    ]
    update_tensors(source, {name: torch.full((3,), torch.nan) for name in names})
    update_json(source / "config.json", num_nextn_predict_layers=1)
    np.testing.assert_array_equal(load_logits(source, memory=memory), expected)


def test_missing_tensor_is_named(source):
    with pytest.raises(ValueError, match=r"lacks model\.layers\.2\.input_layernorm\.weight"):
        mlx_moe.load(source, model_config={"num_hidden_layers": 3})


@resident_and_streamed
def test_bits_quantizes_every_expert_or_raises(tmp_path, memory):
    save_tiny_model(tmp_path, "qwen3_moe", moe_intermediate_size=96)
    with pytest.raises(ValueError, match=r"down_proj cannot be quantized .* 96 weights"):
        mlx_moe.load(tmp_path, bits=4, memory=memory)
    difference = load_logits(tmp_path, bits=4, group_size=32, memory=memory) - load_logits(tmp_path)
    assert np.abs(difference).max() > 1e-3


def test_bits_is_compared_with_the_stored_experts(tmp_path, rng):
    source = save_tiny_model(tmp_path / "source", "mixtral", quantization={"bits": 8})
    update_json(source / "config.json", quantization={"bits": 4, "group_size": 64})
    with pytest.raises(ValueError, match="already quantized as affine8-g64"):
        mlx_moe.load(source, bits=4)

    source = save_tiny_model(tmp_path / "unquantized", "mixtral", dtype=mx.float16)
    quantized, _ = write_quantized_checkpoint(source, Awq(), rng, skip_pattern=r"embed|gate\.")
    with pytest.raises(ValueError, match="quantizes only other layers"):
        mlx_moe.load(quantized, bits=4, group_size=32)


@resident_and_streamed
def test_real_bits_per_weight_are_logged(tmp_path, caplog, memory):
    model, _ = mlx_moe.load(save_tiny_model(tmp_path, "granitemoe", dtype=mx.bfloat16), bits=4)
    with caplog.at_level(logging.INFO, "mlx_moe"):
        mlx_moe.load(tmp_path, bits=4, memory=memory)
    logged = float(re.search(r"([\d.]+) bits per weight: affine4-g64, except", caplog.text)[1])
    assert logged == pytest.approx(utils.compute_bits_per_weight(model), abs=0.05)  # Norms differ.
    assert re.search(r"affine8-g64 in .*layers\.\*\.\S*down_proj \(2\)", caplog.text)


def test_format_without_a_kernel_loads_and_is_reported(tmp_path, caplog, monkeypatch):
    save_tiny_model(tmp_path, "qwen3_moe", quantization={"bits": 3})
    expected = load_logits(tmp_path)
    # Every format of the installed MLX has a kernel, so one is removed.
    remaining_formats = tuple(format for format in QUANTIZED_FORMATS if format.bits != 3)
    monkeypatch.setattr("moe_core.formats.QUANTIZED_FORMATS", remaining_formats)
    with (
        caplog.at_level(logging.INFO, "mlx_moe"),
        pytest.warns(UserWarning, match="gate_proj is affine at 3 bits"),
    ):
        np.testing.assert_allclose(load_logits(tmp_path), expected, atol=1e-4)
    assert "bits per weight: affine3-g64" in caplog.text
    with pytest.raises(ValueError, match="already quantized as affine3-g64"):
        mlx_moe.load(tmp_path, bits=4)


@pytest.mark.parametrize("declared_in", ["config", "text_config", "generation_config", "tokenizer"])
def test_generation_stops_at_every_declared_end_token(source, declared_in):
    def count_upwards(tokens, logits):
        return mx.where(mx.arange(VOCABULARY) == tokens[-1] + 1, 0.0, -1e9)[None]

    stop_word, stop_id = "w5", 5
    update_json(source / "generation_config.json", eos_token_id=VOCABULARY - 1)
    name, settings = {
        "config": ("config", {"eos_token_id": stop_id}),
        "text_config": ("config", {"text_config": {"eos_token_id": [stop_id]}}),
        "generation_config": ("generation_config", {"eos_token_id": [0, stop_id]}),
        "tokenizer": ("tokenizer_config", {"eos_token": stop_word}),
    }[declared_in]
    update_json(source / f"{name}.json", **settings)
    text = generate(*mlx_moe.load(source), "w1", max_tokens=8, logits_processors=[count_upwards])
    assert text.split() == ["w2", "w3", "w4"]


def test_model_without_tokenizer_loads_and_encoding_raises(source):
    expected = load_logits(source)
    for path in source.glob("tokenizer*"):
        path.unlink()
    np.testing.assert_array_equal(load_logits(source), expected)
    with pytest.raises(OSError, match="has no tokenizer files"):
        generate(*mlx_moe.load(source), "w1")


@pytest.mark.parametrize("tokenizer_class", ["Qwen2Tokenizer", "PreTrainedTokenizerFast"])
def test_tokenizer_without_vocabulary_is_rejected(source, tokenizer_class):
    (source / "tokenizer.json").unlink()
    update_json(source / "tokenizer_config.json", tokenizer_class=tokenizer_class)
    with pytest.raises(OSError, match=r"has no .*tokenizer\.json"):
        mlx_moe.load(source)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quantization": {"bits": 4, "group_size": 64, "format_version": 3}}, "format_version 3"),
        ({"quantization_config": {"quant_method": "cuda_moe"}}, r"cuda_moe\.load"),
        ({"model_file": "own.py"}, "trust_remote_code"),
    ],
)
def test_unsupported_settings_are_rejected(source, settings, message):
    update_json(source / "config.json", **settings)
    with pytest.raises(ValueError, match=message):
        mlx_moe.load(source)


@pytest.fixture
def text_files(tmp_path, source):
    adapter = save_adapter(tmp_path / "adapter", source)
    update_json(source / "generation_config.json", eos_token_id=7)
    weight_map = dict.fromkeys(mx.load(source / "model.safetensors"), "model.safetensors")
    update_json(source / "model.safetensors.index.json", weight_map=weight_map)
    (source / "chat_template.jinja").write_text("w2\n{{ messages[0]['content'] }}")
    return [*source.glob("*.j*"), adapter / "adapter_config.json"]


@resident_and_streamed
def test_byte_order_marks_and_crlf_change_nothing(tmp_path, source, text_files, memory):
    def load_outputs():
        model, tokenizer = mlx_moe.load(source, adapter_path=tmp_path / "adapter", memory=memory)
        prompt = tokenizer.apply_chat_template([{"role": "user", "content": "w5"}], tokenize=False)
        logits = model(mx.array([tokenizer.encode(prompt)])).tolist()
        return prompt, logits, tokenizer.eos_token_ids, tokenizer.name_or_path

    expected = load_outputs()
    for path in text_files:
        path.write_text(path.read_text() + "\n", encoding="utf-8-sig", newline="\r\n")
    assert load_outputs() == expected


def test_parse_errors_name_the_file(tmp_path, source, text_files):
    for path in text_files:
        content = path.read_bytes()
        path.write_bytes(b"{" if path.suffix == ".json" else b"\xff")
        with pytest.raises(OSError, match=re.escape(str(path))):
            mlx_moe.load(source, adapter_path=tmp_path / "adapter")
        path.write_bytes(content)


@pytest.mark.parametrize(
    "name",
    ["chat_template.jinja", "additional_chat_templates/default.jinja", "tokenizer_config.json"],
)
def test_chat_template_syntax_error_names_the_file(source, name):
    path, template = source / name, "w1\n{% for %}"
    (source / "chat_template.jinja").unlink()
    if path.suffix == ".json":
        update_json(path, chat_template=template)
    else:
        path.parent.mkdir(exist_ok=True)
        path.write_text(template)
    tokenizer, messages = mlx_moe.load(source)[1], [{"role": "user", "content": "w5"}]
    with pytest.raises(OSError, match=f"{re.escape(str(path))} has a syntax error in line 2"):
        tokenizer.apply_chat_template(messages)
    with pytest.raises(TemplateSyntaxError):  # The checkpoint is not blamed for the caller's.
        tokenizer.apply_chat_template(messages, chat_template="{% if %}")


def test_incomplete_adapter_is_rejected(tmp_path, source):
    adapter = save_adapter(tmp_path / "adapter", source, omitted="lora_a")
    with pytest.raises(OSError, match=r"lacks .*q_proj\.lora_a"):
        mlx_moe.load(source, adapter_path=adapter)


def test_too_many_open_files_is_named(source):
    for index in range(400):
        mx.save_safetensors(source / f"model-{index}.safetensors", {f"mtp.{index}": mx.ones(1)})
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    mlx_moe.load(source)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        with pytest.raises(OSError, match=r"401 weight files .* open files is 256"):
            mlx_moe.load(source)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_low_hard_limit_on_open_files_is_named():
    script = (
        "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256));"
        "import mlx_moe; mlx_moe.load"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    if os.geteuid() == 0 and result.returncode == 0:
        pytest.skip("This process may raise its hard limit.")
    assert "open files, but it is 256" in result.stderr


def test_replace_attributes_restores_them_and_rejects_unknown_names():
    target = SimpleNamespace(known=1)
    with compat.replace_attributes(target, known=2):
        assert target.known == 2
    with pytest.raises(RuntimeError, match="unknown"):
        compat.replace_attributes(target, known=3, unknown=4).__enter__()
    assert vars(target) == {"known": 1}


def test_intercept_calls_rejects_a_changed_signature():
    target = SimpleNamespace(save=lambda destination: None)
    with pytest.raises(RuntimeError, match=r"save\(path\)"):
        compat.intercept_calls(target, "save", lambda original, path, **arguments: None)
