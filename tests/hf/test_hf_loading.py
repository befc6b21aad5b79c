"""`cuda_moe.load` on other libraries' checkpoints, and the commands."""

import shutil

import numpy as np
import pytest
import torch
from support.hf_helpers import (
    compute_logits,
    convert_with_mlx,
    edit_tensors,
    load_model,
    remove_tensors,
    run_command,
    save_gpt_oss,
    update_config,
)
from support.optional_mlx import import_mlx_module
from support.quantized_checkpoints import (
    MODEL_WRITERS,
    Awq,
    Gptq,
    ModelOpt,
    save_tensors,
    write_quantized_checkpoint,
)
from support.tiny_transformers import make_tiny_model, one_thread, save_checkpoint  # noqa: F401
from transformers import AutoModelForCausalLM

import cuda_moe
from cuda_moe.hf.loading import mlx_layout
from cuda_moe.hf.modules import experts
from cuda_moe.hf.modules.packed import PackedLinear

tiny_mlx_models = import_mlx_module("support.tiny_mlx_models")


def assert_same_logits(model, plain):
    expected = compute_logits(AutoModelForCausalLM.from_pretrained(plain))
    np.testing.assert_allclose(compute_logits(model), expected, atol=1e-4)
    assert all(map(experts.is_packed, experts.find_expert_modules(model).values()))


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("qwen3_moe"))


@pytest.fixture
def source(directory, tmp_path):
    return shutil.copytree(directory, tmp_path / "model")


@pytest.mark.parametrize("writer", MODEL_WRITERS, ids=str)
def test_each_format_runs_without_loss_and_can_be_saved(writer, source, tmp_path, rng):
    quantized, plain = write_quantized_checkpoint(source, writer, rng)
    model = load_model(quantized)
    assert_same_logits(model, plain)
    assert isinstance(model.model.layers[0].self_attn.q_proj, PackedLinear)
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(
        compute_logits(AutoModelForCausalLM.from_pretrained(tmp_path / "saved")),
        compute_logits(model),
    )


@pytest.mark.parametrize("writer", [Awq(), ModelOpt()], ids=str)
@pytest.mark.parametrize(
    "architecture", ["deepseek_v3", "jamba", "mixtral", "nemotron_h", "qwen2_moe", "qwen3_next"]
)
def test_each_tensor_naming_scheme_loads(architecture, writer, tmp_path, rng):
    source = save_checkpoint(tmp_path / "model", architecture)
    quantized, plain = write_quantized_checkpoint(source, writer, rng, skip_pattern="conv|norm")
    assert_same_logits(load_model(quantized), plain)


def test_unquantized_projections_zero_biases_and_mtp_layers(source, rng):
    quantized, plain = write_quantized_checkpoint(
        source, Gptq(), rng, skip_pattern="embed|down_proj|o_proj"
    )

    def add_unused_tensors(tensors):
        layers = [name.removesuffix("scales") for name in tensors if name.endswith(".scales")]
        mtp_layer = {n.replace("layers.1", "layers.2"): t for n, t in tensors.items()}
        return mtp_layer | tensors | {f"{layer}bias": torch.zeros(64) for layer in layers}

    edit_tensors(quantized, add_unused_tensors)
    update_config(quantized, num_nextn_predict_layers=1)
    assert_same_logits(load_model(quantized), plain)


def test_gpt_oss_mxfp4_loads(tmp_path, rng):
    quantized, plain = save_gpt_oss(tmp_path, rng)
    assert_same_logits(load_model(quantized), plain)


YARN = {"type": "yarn", "factor": 1.0, "original_max_position_embeddings": 512}
# Settings of the published models, which mlx-lm assumes.
PUBLISHED_SETTINGS = {
    "deepseek_v2": {"rope_scaling": YARN, "norm_topk_prob": False},
    "granitemoe": {"tie_word_embeddings": True},
    "lfm2_moe": {"tie_word_embeddings": True},
    "qwen2_moe": {"norm_topk_prob": False},
}


@pytest.mark.parametrize("model_type", mlx_layout.MODEL_TYPES)
def test_mlx_checkpoints_give_mlx_lms_logits(model_type, tmp_path, rng):
    if model_type == "gpt_oss":
        source, _ = save_gpt_oss(tmp_path, rng)
    else:
        source = save_checkpoint(
            tmp_path / "source", model_type, **PUBLISHED_SETTINGS.get(model_type, {})
        )
    if model_type == "qwen3_5_moe":  # It is published with stacked experts.
        stacked = make_tiny_model(model_type).state_dict()
        save_tensors(source, {name: tensor.numpy() for name, tensor in stacked.items()})
    expected = convert_with_mlx(source, tmp_path / "mlx", bits=4, group_size=64)
    np.testing.assert_allclose(compute_logits(load_model(tmp_path / "mlx")), expected, atol=1e-3)


def test_unquantized_mlx_checkpoints(directory, tmp_path):
    convert_with_mlx(directory, tmp_path / "mlx")
    assert_same_logits(load_model(tmp_path / "mlx"), directory)
    assert torch.equal(
        compute_logits(load_model(tmp_path / "mlx", bits=4)),
        compute_logits(load_model(directory, bits=4)),
    )


def test_stacked_shared_experts_are_not_routed_ones(tmp_path):
    model = load_model(save_checkpoint(tmp_path / "source", "inkling"), bits=4)
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(compute_logits(load_model(tmp_path / "saved")), compute_logits(model))


def test_load_reads_what_save_pretrained_wrote(directory, tmp_path):
    model, tokenizer = cuda_moe.load(directory, bits=4, device="cpu")
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    assert torch.equal(compute_logits(load_model(tmp_path)), compute_logits(model))
    with pytest.raises(ValueError, match="already quantized"):
        load_model(tmp_path, bits=8)


@pytest.mark.parametrize(
    ("substring", "cause"),
    [
        ("experts.7.", r"has shape \(7, 64, 64\)"),
        ("up_proj", "exactly one set of experts"),
        ("0.self_attn.v_proj", r"no weights for .*v_proj"),
        ("q_proj.qzeros", "no qzeros"),
    ],
)
def test_a_missing_tensor_is_rejected(substring, cause, source, rng):
    quantized, _ = write_quantized_checkpoint(source, Awq(), rng)
    remove_tensors(quantized, substring)
    with pytest.raises((OSError, ValueError), match=cause):
        load_model(quantized)


def change_config(**settings):
    return lambda directory: update_config(directory, **settings)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (shutil.rmtree, "does not exist"),
        (
            lambda path: (path / "model.safetensors").rename(path / "pytorch_model.bin"),
            r"no model\*\.safetensors",
        ),
        (lambda path: (path / "model.safetensors").write_bytes(b"truncated"), "model.safetensors"),
        (change_config(transformers_weights="adapter_model.bin"), "transformers_weights"),
        (lambda path: remove_tensors(path, "experts.7.up_proj"), r"experts\.7\.up_proj"),
        (change_config(model_type="qwen3"), "dense model"),
        (change_config(model_type="qwen3_omni_moe"), "no causal language model"),
        (lambda path: tiny_mlx_models.save_tiny_model(path, "qwen3"), "dense model"),
        (
            change_config(model_type="custom", auto_map={"AutoConfig": "custom.Config"}),
            "trust_remote_code",
        ),
        (change_config(quantization_config={"quant_method": "hqq"}), "'hqq'"),
        (change_config(model_type="mellum", quantization={"bits": 4}), "type 'mellum'"),
        (change_config(vocab_size=65), r"has shape \(64, 64\)"),
    ],
)
def test_commands_report_an_error_in_one_line(change, cause, source):
    change(source)
    with pytest.raises(SystemExit, match=f"^cuda-moe: .*{cause}.*$"):
        run_command("generate", source, "--prompt", "w1")


@pytest.mark.parametrize("options", [[], ["--no-compile"]])
def test_generate_prints_the_upstream_models_tokens(directory, options, capsys):
    run_command("generate", directory, "--prompt", "w1 w5", "--max-tokens", "5", *options)
    upstream = AutoModelForCausalLM.from_pretrained(directory)
    ids = upstream.generate(torch.tensor([[1, 5]]), max_new_tokens=5)[0, 2:].tolist()
    assert capsys.readouterr().out.split() == [f"w{i}" for i in ids]


@pytest.fixture
def text_options(tmp_path, rng):
    (tmp_path / "text").write_text(" ".join(f"w{i}" for i in rng.integers(1, 63, 40)))
    return ["--text", str(tmp_path / "text")]


@pytest.mark.parametrize("architecture", ["gpt_oss", "bailing_hybrid", "ergo"])
def test_verify_passes(architecture, tmp_path, text_options, capsys):
    run_command(
        "verify", save_checkpoint(tmp_path / "model", architecture), "--bits", "4", *text_options
    )
    assert "100.0% of 39 tokens" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("op", "cause"), [("fused_moe", "outside the tolerance"), ("linear", "perplexity rises")]
)
def test_verify_detects_an_incorrect_op(op, cause, source, text_options, rng, capsys, monkeypatch):
    quantized, _ = write_quantized_checkpoint(source, ModelOpt(), rng, skip_pattern="embed")
    run_command("verify", quantized, *text_options)
    original_op = getattr(cuda_moe, op)
    monkeypatch.setattr(cuda_moe.ops, op, lambda *a, **k: original_op(*a, **k) * 1.5)
    with pytest.raises(SystemExit, match=r"^1$"):
        run_command("verify", quantized, *text_options)
    assert cause in capsys.readouterr().out
