"""`cuda_moe.load` consumes every tensor of the layers that it runs, or names it in an error."""

import importlib
import inspect
import re
import shutil

import pytest
import torch
from support.hf_helpers import edit_tensors, load_model, update_config
from support.quantized_checkpoints import Gptq, ModelOpt, write_quantized_checkpoint
from support.tiny_transformers import ARCHITECTURES, make_tiny_model, one_thread, save_checkpoint  # noqa: F401
from transformers.core_model_loading import revert_weight_conversion

import cuda_moe
from cuda_moe.hf import compat
from cuda_moe.hf.loading import accounting

TOKENS = torch.tensor([[1, 5, 9, 2]])
ATTENTION, EXPERTS = "model.layers.0.self_attn", "model.layers.1.mlp.experts"

resident_and_streamed = pytest.mark.parametrize("memory", [None, "200kB"])


@pytest.fixture(scope="module")
def source_directory(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("qwen3_moe"))


@pytest.fixture
def directory(source_directory, tmp_path):
    return shutil.copytree(source_directory, tmp_path / "model")


@resident_and_streamed
@pytest.mark.parametrize(
    "name",
    [
        f"{ATTENTION}.q_proj.weight_scale_inv",
        f"{ATTENTION}.q_proj.bias",
        f"{ATTENTION}.sinks",
        f"{EXPERTS}.3.up_proj.weight_scale",
        f"{EXPERTS}.gate_up_proj",
        "model.layers.1.mlp.shared_expert.up_proj.weight",
        "model.layers.2.input_layernorm.weight",
        "model.embed_tokens.weight_scale",
        "lm_head.bias",
        "layers.0.input_layernorm.weight",
    ],
)
def test_an_extra_tensor_is_named(name, memory, directory):
    edit_tensors(directory, lambda tensors: tensors | {name: torch.ones(64)})
    with pytest.raises(ValueError, match=".*".join(name.replace(".3.", ".").split("."))):
        load_model(directory, memory=memory)


@pytest.mark.parametrize("options", [{}, {"bits": 4}, {"memory": "200kB"}], ids=str)
@pytest.mark.parametrize("projection_name", ["q_proj", "up_proj"])
def test_fp8_weights_need_a_quantization_config(projection_name, options, directory):
    def cast_weights(tensors):
        return {
            n: t.to(torch.float8_e4m3fn) if projection_name in n else t for n, t in tensors.items()
        }

    edit_tensors(directory, cast_weights)
    with pytest.raises(ValueError, match=f"{projection_name}.*float8_e4m3fn"):
        load_model(directory, **options)


@resident_and_streamed
@pytest.mark.parametrize("copy_name", ["z_proj.", "q_proj."])
def test_a_quantized_layer_is_used_exactly_once(copy_name, memory, directory, rng):
    quantized, _ = write_quantized_checkpoint(directory, Gptq(), rng)

    def add_copy(tensors):
        if copy_name == "q_proj.":
            return tensors | {f"{ATTENTION}.q_proj.weight": torch.ones(64, 64)}
        return tensors | {n.replace("q_proj.", copy_name): t for n, t in tensors.items()}

    edit_tensors(quantized, add_copy)
    with pytest.raises(ValueError, match=re.escape(f"{ATTENTION}.{copy_name[:-1]}")):
        load_model(quantized, memory=memory)


@resident_and_streamed
def test_experts_in_a_dense_layer_are_named(memory, directory):
    update_config(directory, mlp_only_layers=[1])
    roles = ("gate", "up", "down")
    dense = {f"model.layers.1.mlp.{role}_proj.weight": torch.ones(64, 64) for role in roles}
    edit_tensors(directory, lambda t: {n: t[n] for n in t if ".1.mlp.gate." not in n} | dense)
    with pytest.raises(ValueError, match=re.escape(EXPERTS)):
        load_model(directory, memory=memory)


def test_a_gap_in_the_expert_indices_is_named(directory):
    edit_tensors(directory, lambda t: {n.replace("experts.2.", "experts.8."): t[n] for n in t})
    with pytest.raises(ValueError, match=r"no weights for .*experts\.2\."):
        load_model(directory)


@resident_and_streamed
def test_unused_tensors_are_not_decoded_or_compared(memory, directory, rng):
    quantized, _ = write_quantized_checkpoint(directory, ModelOpt(), rng)
    expected = load_model(quantized)(TOKENS).logits
    layers = ["mtp.layers.0.mlp.experts.5.up_proj", "model.visual.blocks.0.qkv", "projector.fc"]
    layers += ["model.layers.2.mlp.experts.1.up_proj", "model.layers.3.eh_proj"]
    names = [f"{layer}.{suffix}" for layer in layers for suffix in ("weight", "weight_scale")]
    names += [f"{EXPERTS}.3.up_proj.input_scale", f"{ATTENTION}.k_proj.k_scale"]
    names += [f"{ATTENTION}.rotary_emb.inv_freq"]
    malformed = dict.fromkeys(names, torch.ones(3, dtype=torch.int8))
    edit_tensors(quantized, lambda tensors: tensors | malformed)
    update_config(quantized, num_nextn_predict_layers=1)
    assert torch.equal(load_model(quantized, memory=memory)(TOKENS).logits, expected)


def test_activation_scales_are_ignored_in_any_format(directory):
    expected = load_model(directory)(TOKENS).logits
    edit_tensors(directory, lambda tensors: tensors | {f"{ATTENTION}.k_scale": torch.ones(())})
    assert torch.equal(load_model(directory)(TOKENS).logits, expected)


def test_an_upstream_pattern_does_not_hide_a_layer_that_runs():
    model = make_tiny_model("qwen3_moe")
    model._keys_to_ignore_on_load_unexpected = {r"model\.layers\.1.*"}
    tensors = model.state_dict() | {"model.layers.1.mlp.gate.weight_scale": torch.ones(1)}
    with pytest.raises(ValueError, match=r"gate\.weight_scale"):
        accounting.check_tensors_consumed(model, accounting.select_used_tensors(model, tensors))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_tensor_that_transformers_saves_is_accepted(architecture):
    model = make_tiny_model(architecture)
    tensors = revert_weight_conversion(model, model.state_dict())
    used = accounting.select_used_tensors(model, tensors)
    assert accounting.check_tensors_consumed(model, used).keys() == tensors.keys()


def test_weight_reads_agree_with_the_source_of_every_architecture():
    read_count = 0
    for name in ARCHITECTURES:
        module = importlib.import_module(f"transformers.models.{name}.modeling_{name}")
        for source in re.split(r"(?m)^(?=class |def )", inspect.getsource(module)):
            if match := re.match(r"class (\w+)", source):
                code = re.sub(r'(?s)""".*?"""|#[^\n]*', "", source)
                linears = set(re.findall(r"\bself\.(\w+) = \(?\s*(?:torch\.)?nn\.Linear", code))
                for child in linears.intersection(re.findall(r"\bself\.(\w+)\.weight\b", code)):
                    assert compat.reads_weight_directly(getattr(module, match[1]), child), match[1]
                    read_count += 1
    assert read_count > 10


def test_a_missing_upstream_name_is_an_error(monkeypatch):
    monkeypatch.delattr(compat.sdpa_attention, "use_gqa_in_sdpa")
    with (
        pytest.raises(RuntimeError, match=r"unsupported.*use_gqa_in_sdpa"),
        compat.enable_masked_gqa(),
    ):
        pass


def test_patch_fails_if_upstream_renames_the_gate_method(monkeypatch):
    model = make_tiny_model("qwen3_moe")
    monkeypatch.delattr(type(model.model.layers[0].mlp.experts), "_apply_gate")
    with pytest.raises(RuntimeError, match=r"unsupported.*_apply_gate"):
        cuda_moe.patch(model)


def test_loading_fails_if_upstream_renames_a_quantizer_hook(directory, monkeypatch):
    monkeypatch.delattr(compat.HfQuantizer, "_process_model_after_weight_loading")
    with pytest.raises(RuntimeError, match=r"unsupported.*_process_model_after_weight_loading"):
        load_model(directory, bits=4)
