"""The transformers integration, compared with the upstream implementation on the same weights."""

import copy
import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from support.backends import needs_gpu
from support.hf_helpers import assert_close, fake_quantize_experts, load_quantized, remove_tensors
from support.tiny_transformers import (  # noqa: F401
    ARCHITECTURES,
    TOKENS,
    compute_output,
    make_tiny_model,
    one_thread,
    save_checkpoint,
)
from torch._inductor.cudagraph_trees import get_manager
from transformers import AutoModelForCausalLM, CompileConfig

import cuda_moe
from cuda_moe.hf.loading import quantizer
from cuda_moe.hf.modules import experts
from moe_core import QUANTIZED_FORMATS


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("qwen3_moe"))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_architecture_is_patched_quantized_and_saved(architecture, tmp_path):
    model = make_tiny_model(architecture)
    model.save_pretrained(
        tmp_path / "upstream", save_original_format=architecture != "ernie4_5_vl_moe"
    )
    model_class, expected = type(model), compute_output(model)
    fake_quantized = compute_output(fake_quantize_experts(copy.deepcopy(model), bits=3))

    report = cuda_moe.patch(model)
    assert report.replaced and not report.skipped
    assert_close(compute_output(model), expected)

    loaded = load_quantized(tmp_path / "upstream", model_class, bits=3)
    assert_close(compute_output(loaded), fake_quantized)
    assert all(map(experts.is_packed, experts.find_expert_modules(loaded).values()))

    loaded.save_pretrained(tmp_path / "saved")
    reloaded, info = model_class.from_pretrained(tmp_path / "saved", output_loading_info=True)
    assert not any(info.values())
    assert torch.equal(compute_output(reloaded), compute_output(loaded))


@pytest.mark.parametrize("format", QUANTIZED_FORMATS[-7:-5] + QUANTIZED_FORMATS[-4:], ids=str)
def test_each_mode_round_trips_in_16_bits(format, tmp_path):
    save_checkpoint(tmp_path, "gpt_oss", torch.bfloat16, hidden_size=128, intermediate_size=128)
    model = load_quantized(tmp_path, **format.keywords)
    model.save_pretrained(tmp_path / "saved", max_shard_size="200KB")
    reloaded = AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    assert reloaded.model.layers[0].mlp.experts.up_proj.format == format
    assert compute_output(reloaded).dtype == torch.bfloat16
    assert torch.equal(compute_output(reloaded), compute_output(model))


def test_patch_calls_moe_block_and_keeps_the_parameters(monkeypatch, tmp_path):
    model, calls = make_tiny_model("gpt_oss"), []
    before = copy.deepcopy(model.state_dict())
    report = "Replaced 2 GptOssExperts, 2 GptOssTopKRouter, 2 GptOssDecoderLayer."
    assert str(cuda_moe.patch(model)) == report
    monkeypatch.setattr(
        cuda_moe.ops, "moe_block", lambda *a, **k: calls.append(a) or cuda_moe.moe_block(*a, **k)
    )
    compute_output(model)
    assert [call[2].activation.up_offset for call in calls] == [1, 1]
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), before, rtol=0, atol=0)
    # Its weights are transposed, yet no second copy is kept.
    assert (
        calls[0][2].down.weight.data_ptr() == model.model.layers[0].mlp.experts.down_proj.data_ptr()
    )


def test_cuda_moe_is_a_registered_experts_implementation(directory):
    import cuda_moe.hf  # noqa: F401

    with torch.inference_mode():
        model = AutoModelForCausalLM.from_pretrained(directory, experts_implementation="cuda_moe")
        assert_close(compute_output(model), compute_output(make_tiny_model("qwen3_moe")))


def test_a_gradient_raises():
    model = make_tiny_model("qwen3_moe").requires_grad_()
    cuda_moe.patch(model)
    with pytest.raises(ValueError, match="requires a gradient"):
        compute_output(model)


def test_changed_weights_invalidate_the_weight_cache():
    upstream, model = make_tiny_model("gpt_oss"), make_tiny_model("gpt_oss")
    cuda_moe.patch(model)
    for candidate in (upstream, model):
        first, second = (layer.mlp.experts for layer in candidate.model.layers)
        first.gate_up_proj_bias.add_(1)
        second.down_proj = torch.nn.Parameter(second.down_proj * 2, requires_grad=False)
    assert_close(compute_output(model), compute_output(upstream))
    assert_close(compute_output(copy.deepcopy(model)), compute_output(upstream))


def test_an_unsupported_expert_module_is_skipped_and_reported():
    model = make_tiny_model("qwen3_moe")
    module = model.model.layers[1].mlp.experts
    torch.nn.utils.parametrize.register_parametrization(module, "down_proj", torch.nn.Tanh())
    expected, report = compute_output(model), cuda_moe.patch(model)
    assert "mlp.experts is a torch" in report.skipped.pop("model.layers.1")
    assert report.skipped == {"model.layers.1.mlp.experts": "down_proj is not a plain parameter"}
    assert [path for path in report.replaced if "experts" in path] == ["model.layers.0.mlp.experts"]
    assert_close(compute_output(model), expected)


@pytest.mark.parametrize("architecture", ["qwen3_moe", "inkling2", "muse_spark"])
def test_an_out_of_range_expert_id_contributes_nothing(architecture):
    model = make_tiny_model(architecture)
    module = model.get_submodule(next(iter(cuda_moe.patch(model).replaced)))
    x, ids, scores = torch.randn(1, 64), torch.tensor([[3, 8]]), torch.tensor([[0.5, 0.5]])
    assert torch.equal(module(x, ids, scores), module(x, ids[:, :1], scores[:, :1]))


def test_experts_are_quantized_one_parameter_at_a_time(directory, monkeypatch):
    element_counts, convert = [], quantizer._QuantizeOp.convert

    def record_convert(self, *arguments, model, **options):
        parameters = (p for name, p in model.named_parameters() if ".experts." in name)
        element_counts.append(sum(p.numel() for p in parameters if not p.is_meta))
        return convert(self, *arguments, model=model, **options)

    monkeypatch.setattr(quantizer._QuantizeOp, "convert", record_convert)
    load_quantized(directory, bits=4)
    assert element_counts == [0] * 4


def test_saved_config_and_tensors_match_the_format(directory, tmp_path):
    load_quantized(directory, bits=4).save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["quantization_config"] == {
        "quant_method": "cuda_moe",
        "format_version": 1,
        "bits": 4,
        "group_size": 64,
        "mode": "affine",
    }
    tensors = load_file(tmp_path / "model.safetensors")
    weight = make_tiny_model("qwen3_moe").model.layers[1].mlp.experts.gate_up_proj[:, 64:]
    for name, expected in cuda_moe.quantize(weight).arrays.items():
        assert torch.equal(tensors[f"model.layers.1.mlp.experts.up_proj.{name}"], expected)


def test_a_newer_saved_format_is_rejected(directory, tmp_path):
    model = load_quantized(directory)
    model.config.quantization_config.format_version = 2
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="format_version 2"):
        AutoModelForCausalLM.from_pretrained(tmp_path)


@pytest.mark.filterwarnings("ignore:You passed `quantization_config`")
def test_a_quantized_save_accepts_only_its_own_settings(directory, tmp_path):
    model = load_quantized(directory, bits=4)
    model.save_pretrained(tmp_path)
    for model_class in (AutoModelForCausalLM, type(model)):
        for settings in ({"bits": 8}, {"group_size": 32}, {"mode": "mxfp4"}):
            with pytest.raises(ValueError, match="already quantized as affine4-g64"):
                load_quantized(tmp_path, model_class, **settings)
    assert torch.equal(compute_output(load_quantized(tmp_path, bits=4)), compute_output(model))


def test_transformers_without_cuda_moe_rejects_a_saved_model(directory, tmp_path):
    load_quantized(directory).save_pretrained(tmp_path)
    code = (
        "import sys, cuda_moe; assert 'transformers' not in sys.modules; import transformers;"
        "transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])"
    )
    result = subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True, text=True)
    assert '"cuda_moe"` is not supported' in result.stderr.splitlines()[-1]


def test_casting_a_model_does_not_cast_packed_weights(directory):
    model = load_quantized(directory).to(torch.bfloat16)
    assert model.model.layers[0].mlp.experts.up_proj.biases.dtype == torch.float32
    assert compute_output(model).dtype == torch.bfloat16


def test_quantizing_rejects_invalid_settings_and_missing_weights(directory, tmp_path):
    with pytest.raises(ValueError, match="bits must be"):
        cuda_moe.MoeConfig(bits=7)
    with pytest.raises(ValueError, match=r"experts\.gate_up_proj has rows of 64"):
        load_quantized(directory, group_size=128)
    with pytest.raises(ValueError, match="offloads"):
        AutoModelForCausalLM.from_pretrained(
            directory,
            quantization_config=cuda_moe.MoeConfig(),
            device_map={"lm_head": "disk", "": "cpu"},
        )
    remove_tensors(save_checkpoint(tmp_path), "layers.1.mlp.experts")
    with pytest.raises(ValueError, match=r"no weights for model\.layers\.1\.mlp\.experts"):
        load_quantized(tmp_path)


@pytest.mark.parametrize("architecture", ["gpt_oss", "inkling2"])
def test_experts_compile_as_one_graph_with_static_weights(architecture, tmp_path):
    model = make_tiny_model(architecture)
    model.save_pretrained(tmp_path)
    module = next(iter(experts.find_expert_modules(load_quantized(tmp_path, type(model))).values()))
    inputs, static = (torch.randn(3, 64), TOKENS.T[:3] % 8, torch.rand(3, 2)), []

    def capture_graph(graph, examples):
        static.extend(t for t in examples if hasattr(t, "_dynamo_static_input_type"))
        return graph

    torch.compiler.reset()
    assert torch.equal(
        torch.compile(module, fullgraph=True, backend=capture_graph)(*inputs), module(*inputs)
    )
    assert len(static) == len(list(module.buffers()))


def decode_logits(model, **options):
    prompt = TOKENS[:1].to(model.device)
    options |= {"output_logits": True, "return_dict_in_generate": True}
    return torch.stack(model.generate(prompt, max_new_tokens=4, do_sample=False, **options).logits)


def test_generate_compiles_its_decode_step_as_one_graph(directory):
    model, graphs = load_quantized(directory), []

    def capture_graph(graph, _, **__):
        graphs.append(graph.code)
        return graph

    config = CompileConfig(fullgraph=True, backend=capture_graph, mode=None)
    config._compile_all_devices = True
    torch.compiler.reset()
    assert_close(
        decode_logits(model, cache_implementation="static", compile_config=config),
        decode_logits(model),
    )
    assert [code.count("torch.ops.cuda_moe.fused_moe") for code in graphs] == [2]


@pytest.mark.model
def test_the_first_layer_of_granite_matches_upstream():
    options = {"num_hidden_layers": 1, "dtype": torch.float32}
    name, config = "ibm-granite/granite-3.1-1b-a400m-instruct", cuda_moe.MoeConfig(bits=4)
    upstream = fake_quantize_experts(AutoModelForCausalLM.from_pretrained(name, **options), bits=4)
    model = AutoModelForCausalLM.from_pretrained(name, quantization_config=config, **options)
    assert_close(compute_output(model), compute_output(upstream))


@needs_gpu
def test_generate_through_cuda_graphs(directory):
    model, _ = cuda_moe.load(directory, bits=4)
    expected = decode_logits(load_quantized(directory))
    assert_close(decode_logits(model).cpu(), expected, 1e-3)
    torch.compiler.reset()
    with torch._inductor.config.patch({"triton.cudagraph_or_error": True}):
        assert_close(decode_logits(model, cache_implementation="static").cpu(), expected, 1e-3)
    assert get_manager(0, create_if_none_exists=False).current_node.graph


@needs_gpu
def test_a_model_moves_to_the_gpu(directory):
    model = load_quantized(directory)
    expected = compute_output(model)
    assert_close(compute_output(model.cuda()).cpu(), expected, 1e-3)
