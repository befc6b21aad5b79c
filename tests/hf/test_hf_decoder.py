"""Whole decoder layers under transformers' own loop, and `dense_bits`."""

import copy
import pickle
from collections import Counter

import pytest
import torch
from safetensors.torch import save_model
from support.backends import ALL_TORCH, on_backends
from support.hf_helpers import assert_close, load_model, load_quantized, run_command
from support.tiny_transformers import (  # noqa: F401
    FUSED_FAMILIES,
    TOKENS,
    compute_output,
    make_family_model,
    make_tiny_model,
    one_thread,
    save_checkpoint,
)
from transformers import AutoModelForCausalLM

import cuda_moe
from cuda_moe.hf import generate
from cuda_moe.hf.modules import fused
from cuda_moe.hf.modules.decoder import DecoderLayer
from cuda_moe.hf.modules.packed import PackedLinear
from cuda_moe.hf.verify import compare_with_upstream


@pytest.fixture
def calls(monkeypatch):
    counts = Counter()
    for name in ("linear", "moe_block"):

        def count_call(*args, name=name, **kwargs):
            counts[name] += 1
            return getattr(cuda_moe, name)(*args, **kwargs)

        monkeypatch.setattr(cuda_moe.ops, name, count_call)
    return counts


def create_pair(architecture="qwen3_next"):
    """Returns a patched model and an upstream one."""
    model, upstream = make_family_model(architecture), make_family_model(architecture)
    report = cuda_moe.patch(model)
    assert not report.skipped and not report.notes
    return model, upstream


def test_every_family_is_tested():
    layers = (make_family_model(name).model.layers[0] for name in FUSED_FAMILIES)
    assert {*map(fused.get_family_name, layers)} == fused.FAMILIES.keys()


@on_backends(ALL_TORCH)
@pytest.mark.parametrize("architecture", FUSED_FAMILIES)
def test_a_layer_is_three_calls_with_upstream_caches_and_masks(backend, architecture, calls):
    model, upstream = create_pair(architecture)
    mask = torch.tensor([[1] * 6, [0, 0, 1, 1, 1, 1]])
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    expected = upstream.generate(TOKENS, attention_mask=mask, **options).logits
    model.to(backend.device)
    calls.clear()
    actual = model.generate(
        TOKENS.to(model.device), attention_mask=mask.to(model.device), **options
    )
    assert_close(torch.stack(actual.logits).cpu(), torch.stack(expected), 1e-3)
    assert calls == {"linear": 3 * 2 * 2, "moe_block": 3 * 2}


def test_projections_are_stored_once_and_keep_their_names(tmp_path):
    model, upstream = create_pair()
    for candidate in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_close(compute_output(candidate), compute_output(upstream))
        attention = candidate.model.layers[1].self_attn
        q, k, v = (getattr(attention, f"{name}_proj").weight for name in "qkv")
        assert (k.data_ptr(), v.data_ptr()) == (q.data_ptr() + q.nbytes, k.data_ptr() + k.nbytes)
    torch.testing.assert_close(model.state_dict(), upstream.state_dict(), rtol=0, atol=0)
    save_model(model, tmp_path / "model.safetensors")  # It rejects tensors that share a storage.


@pytest.mark.parametrize("method", ["load_state_dict", "assign", "data", "cast"])
def test_changed_weights_apply_to_forward_and_generate(method):
    model, upstream = create_pair()
    generate(model, TOKENS[:1], 2)
    for candidate in (model, upstream):
        torch.manual_seed(0)
        state = {n: t + torch.randn_like(t) / 8 for n, t in candidate.state_dict().items()}
        if method == "data":
            for name, parameter in candidate.named_parameters():
                parameter.data.copy_(state[name])
        elif method == "cast":
            candidate.bfloat16().float()
        else:
            candidate.load_state_dict(state, assign=method == "assign")
    assert torch.equal(
        generate(model, TOKENS[:1], 4), upstream.generate(TOKENS[:1], max_new_tokens=4)
    )
    assert_close(compute_output(model), compute_output(upstream))


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", ["attentions", "hidden_states", "router_logits"])
def test_recorded_outputs_match_and_do_not_disable_fusion(name, calls):
    model, upstream = create_pair("gpt_oss")
    actual, expected = (m(TOKENS, **{f"output_{name}": True})[name] for m in (model, upstream))
    assert_close(torch.stack(actual), torch.stack(expected))
    calls.clear()
    model(TOKENS)
    assert calls["moe_block"] == 2


@pytest.mark.parametrize("path", ["model.layers.1.self_attn.k_proj", "model.layers.0", "lm_head"])
def test_hooks_run_in_forward_and_generate(path, recwarn):
    model, upstream = create_pair("granitemoe")
    generate(model, TOKENS[:1], 2)
    for candidate in (model, upstream):
        candidate.get_submodule(path).register_forward_hook(lambda *values: values[2].flip(-1))
    assert_close(compute_output(model), compute_output(upstream))
    assert torch.equal(
        generate(model, TOKENS[:1], 4), upstream.generate(TOKENS[:1], max_new_tokens=4)
    )
    assert any("k_proj has hooks" in str(w.message) for w in recwarn) == path.endswith("k_proj")


def test_changed_router_settings_apply():
    model, upstream = create_pair("qwen3_moe")
    generate(model, TOKENS[:1], 2)
    decoder = model.decoder_cache.entry[0]
    for layer in (model.model.layers[1], upstream.model.layers[1]):
        layer.mlp.gate.top_k = 5
    assert_close(compute_output(model), compute_output(upstream))
    generate(model, TOKENS[:1], 2)
    assert model.decoder_cache.entry[0] is not decoder


def test_a_layer_that_fails_the_equivalence_check_is_skipped(monkeypatch):
    model = make_family_model("mixtral")
    layer_class = type(model.model.layers[0])
    forward = layer_class.forward
    monkeypatch.setattr(layer_class, "forward", lambda *a, **k: forward(*a, **k) + 0.01)
    random_state = torch.get_rng_state()
    assert "give different outputs" in cuda_moe.patch(model).skipped["model.layers.0"]
    assert not isinstance(model.model.layers[0], DecoderLayer)
    assert torch.equal(torch.get_rng_state(), random_state)


def test_the_report_explains_why_another_family_is_not_fused():
    report = cuda_moe.patch(make_tiny_model("minimax_m2"))
    assert not report.skipped
    assert "MiniMaxM2DecoderLayer is not fused as a whole" in str(report)


@pytest.mark.parametrize(
    ("architecture", "overrides", "load", "options"),
    [
        ("qwen3_next", {}, load_model, {"bits": 4}),
        ("granitemoe", {"tie_word_embeddings": True}, load_quantized, {"bits": 4}),
        ("gpt_oss", {"tie_word_embeddings": True}, load_model, {}),
    ],
)
def test_dense_bits_quantizes_projections_and_survives_saving(
    architecture, overrides, load, options, tmp_path, calls
):
    source = save_checkpoint(tmp_path / "source", architecture, **overrides)
    model, reference = load(source, dense_bits=8, **options), load(source, **options)
    linears = {p: m for p, m in model.named_modules() if isinstance(m, torch.nn.Linear)}
    assert all(path.endswith("shared_expert_gate") for path in linears)
    for path, module in model.named_modules():
        if isinstance(module, PackedLinear):
            weight = reference.get_submodule(path).weight
            dequantized = cuda_moe.dequantize(cuda_moe.quantize(weight, bits=8))
            reference.get_submodule(path).weight = torch.nn.Parameter(dequantized, False)
    calls.clear()
    expected = compute_output(model)
    assert calls["linear"] == 2 * 2 + 1
    assert_close(expected, compute_output(reference))
    assert torch.equal(generate(model, TOKENS, 3), generate(reference, TOKENS, 3))

    model.save_pretrained(saved := tmp_path / "saved")
    for loaded in (load_model(saved), AutoModelForCausalLM.from_pretrained(saved)):
        assert torch.equal(compute_output(loaded), expected)
    with pytest.raises(ValueError, match="dense layers are already quantized"):
        load_model(saved, dense_bits=4)


def test_verify_detects_an_error_in_decode_steps_alone(monkeypatch):
    model, _ = create_pair("qwen3_moe")
    passages = [generate(model, TOKENS[:1, :1], 32, eos_token_id=None)[0].tolist()]
    result = compare_with_upstream(model, passages)
    assert not result.failures and "of 32 tokens (4 in decode steps)" in str(result)

    def attend_incorrectly(q, *args, **options):
        return cuda_moe.cached_attention(q, *args, **options) * (-3 if q.shape[1] == 1 else 1)

    monkeypatch.setattr(cuda_moe.ops, "cached_attention", attend_incorrectly)
    assert compare_with_upstream(model, passages).failures == ["perplexity rises by more than 1%"]


def test_convert_takes_dense_bits(tmp_path):
    source, output = save_checkpoint(tmp_path / "source"), tmp_path / "output"
    run_command("convert", source, "--bits", "4", "--dense-bits", "6", "--output", str(output))
    expected = compute_output(load_model(source, bits=4, dense_bits=6))
    assert torch.equal(compute_output(load_model(output)), expected)


def test_projections_of_different_formats_are_separate_calls(calls):
    model, upstream = create_pair("qwen3_5_moe")
    weight = upstream.model.layers[0].linear_attn.in_proj_z.weight
    model.model.layers[0].linear_attn.in_proj_z = PackedLinear(packed := cuda_moe.quantize(weight))
    weight.copy_(cuda_moe.dequantize(packed))
    calls.clear()
    assert_close(compute_output(model), compute_output(upstream))
    assert calls["linear"] == 2 * 2 + 2


def test_invalid_dense_bits_are_rejected(tmp_path):
    with pytest.raises(ValueError, match=r"dense_bits must be one of .*, not 7"):
        cuda_moe.load(tmp_path, dense_bits=7)
    load_quantized(save_checkpoint(tmp_path / "source")).save_pretrained(tmp_path / "saved")
    with pytest.raises(ValueError, match="saved with dense_bits=None"):
        load_quantized(tmp_path / "saved", dense_bits=4)
