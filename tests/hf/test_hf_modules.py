"""The routers, hyper-connections and gated delta layers that `cuda_moe.patch` replaces."""

import copy
import pickle
from collections import Counter

import pytest
import torch
from support.backends import ALL_TORCH, on_backends
from support.hf_helpers import assert_close
from support.tiny_transformers import make_tiny_model, one_thread  # noqa: F401
from transformers import CompileConfig

import cuda_moe
from cuda_moe.hf.modules.replacement import TorchReplacement
from cuda_moe.hf.modules.routers import ROUTERS, Router
from cuda_moe.ops.dispatch import Operator

TOKENS = torch.tensor([[1, 5, 9, 2, 7, 3], [0, 0, 8, 6, 1, 2]])
DELTA = {"delta.conv_chain_in_place": 1, "delta.state_chain_in_place": 1}
HYPER = dict.fromkeys(("hyper.enter", "hyper.expand_enter", "hyper.expand"), 2)
LAYERS = {"qwen3_next": DELTA, "qwen3_5_moe": DELTA, "deepseek_v4": HYPER}
ROUTED = [
    *LAYERS,
    *("deepseek_v3", "glm4_moe", "glm4_moe_lite", "gpt_oss", "mixtral", "olmoe", "qwen2_moe"),
    *("granitemoe", "granitemoehybrid", "granitemoeshared", "qwen3_moe"),
]
CONFIG_OVERRIDES = {"deepseek_v4": {"mlp_layer_types": ["hash_moe", "moe"]}}


def create_model(architecture, dtype=torch.float32, **overrides):
    model = make_tiny_model(
        architecture, dtype, **CONFIG_OVERRIDES.get(architecture, {}), **overrides
    )
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.normal_(0, 0.1)
    return model


def decode_logits(model, **options):
    """Returns the logits of a padded batch."""
    prompt = TOKENS.to(model.device)
    options |= {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
    options |= {"attention_mask": (prompt > 0).long(), "max_new_tokens": 4, "min_new_tokens": 4}
    return torch.stack(model.generate(prompt, **options).logits)


@pytest.fixture
def calls(monkeypatch):
    counts, execute = Counter(), Operator.execute

    def count_call(operator, *args, **kwargs):
        if operator.name.startswith(("route", "moe_block", "hyper.", "delta.")):
            counts[operator.name] += 1
        return execute(operator, *args, **kwargs)

    monkeypatch.setattr(Operator, "execute", count_call)
    return counts


def test_every_known_router_is_tested():
    tested = {type(m).__name__ for name in ROUTED for m in create_model(name).modules()}
    assert tested >= {name for router in ROUTERS for name in router.upstream_names}


@pytest.mark.parametrize("architecture", ROUTED)
def test_routers_match_upstream_values_and_dtypes(architecture, calls):
    for dtype in (torch.bfloat16, torch.float32):
        model = create_model(architecture, dtype)
        assert not cuda_moe.patch(model).skipped
        router = next(m for m in model.modules() if isinstance(m, Router))
        x = torch.randn(9, 64).to(dtype)
        calls.clear()
        actual, expected = router(x), router.run_upstream(x)
        assert calls == {"route": 1}
        assert [(t.shape, t.dtype) for t in actual] == [(t.shape, t.dtype) for t in expected]

    def scatter_scores(results):
        [ids] = (result for result in results if result.dtype == torch.int64)
        return torch.zeros(9, len(router.weight)).scatter(1, ids, results[1])

    assert_close(scatter_scores(actual), scatter_scores(expected))


@on_backends(ALL_TORCH)
@pytest.mark.parametrize("architecture", [*LAYERS, "granitemoeshared"])
def test_decoding_matches_upstream_and_uses_the_fused_ops(backend, architecture, calls):
    model = create_model(architecture)
    expected, names = decode_logits(model), list(model.state_dict())
    report = cuda_moe.patch(model.to(backend.device))
    assert not report.skipped and report == cuda_moe.patch(model)
    assert list(model.state_dict()) == names
    calls.clear()
    assert_close(decode_logits(model).cpu(), expected, 1e-3)
    assert calls.pop("route", 0) + calls.pop("moe_block", 0) >= 4
    steps = 4 if architecture == "deepseek_v4" else 3  # Delta layers prefill with upstream code.
    assert calls == {op: steps * count for op, count in LAYERS.get(architecture, {}).items()}


@on_backends(ALL_TORCH)
def test_a_decode_step_compiles_as_one_graph(backend, calls):
    model = create_model("qwen3_next")
    expected = decode_logits(model)
    cuda_moe.patch(model.to(backend.device))
    config = CompileConfig(fullgraph=True)
    if backend.device == "cpu":
        config = CompileConfig(fullgraph=True, backend="aot_eager", mode=None)
        config._compile_all_devices = True
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    calls.clear()
    logits = decode_logits(model, cache_implementation="static", compile_config=config)
    assert_close(logits.cpu(), expected, 1e-3)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > 0
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    assert calls.keys() == {"route", "moe_block", *DELTA}  # The prompt runs eagerly.


@on_backends(ALL_TORCH)
def test_a_layer_with_hyper_connections_compiles_as_one_graph(backend, calls):
    layer = create_model("deepseek_v4").model.layers[1].to(backend.device)
    layer.self_attn.forward = lambda hidden_states, **_: (hidden_states, None)  # Slow to trace.
    streams = torch.randn(2, 1, layer.attn_hc.hc_mult, 64, device=backend.device)
    expected = layer(streams)
    cuda_moe.patch(layer)
    torch.compiler.reset()
    calls.clear()
    assert_close(torch.compile(layer, fullgraph=True, backend="aot_eager")(streams), expected)
    assert calls.keys() == {"route", *HYPER}


@pytest.mark.parametrize("architecture", LAYERS)
def test_bfloat16_models_match_upstream(architecture):
    """Every expert is selected, since rounding alone could change the routing."""
    model = create_model(architecture, torch.bfloat16, num_experts_per_tok=8)
    expected = decode_logits(model)[0]
    cuda_moe.patch(model)
    logits = decode_logits(model)
    assert logits.isfinite().all()
    assert_close(logits[0], expected, 0.1)


@pytest.mark.parametrize("architecture", ["qwen3_next", "deepseek_v4"])
def test_router_logits_and_gradients_match_upstream(architecture):
    upstream, model = create_model(architecture), create_model(architecture)
    cuda_moe.patch(model)
    actual, expected = (
        m(TOKENS, output_router_logits=True).router_logits for m in (model, upstream)
    )
    assert_close(torch.stack(actual), torch.stack(expected))

    for candidate in (model, upstream):
        candidate.set_experts_implementation("eager")  # The fused experts have no gradient.
        candidate.train().requires_grad_()(TOKENS, labels=TOKENS).loss.backward()
    for a, b in zip(model.parameters(), upstream.parameters(), strict=True):
        torch.testing.assert_close(a.grad, b.grad, rtol=0, atol=0)


def test_a_patched_module_can_be_copied_and_pickled():
    model = create_model("deepseek_v4")
    cuda_moe.patch(model)
    assert torch.equal(copy.deepcopy(model)(TOKENS).logits, model(TOKENS).logits)
    router = model.model.layers[1].mlp.gate
    assert type(pickle.loads(pickle.dumps(router))) is type(router)


@pytest.mark.parametrize(
    ("architecture", "path", "child"),
    [
        ("qwen3_moe", "model.layers.1.mlp.gate", ""),
        ("qwen3_next", "model.layers.0.linear_attn", "norm"),
        ("deepseek_v4", "model.layers.0", "ffn_hc"),
    ],
)
def test_a_module_that_fails_the_equivalence_check_is_skipped(
    monkeypatch, architecture, path, child
):
    model = create_model(architecture)
    module_class = type(model.get_submodule(path).get_submodule(child))

    def perturb_forward(*args, forward=module_class.forward):
        results = forward(*args)
        return (results[0] * 1.01, *results[1:]) if isinstance(results, tuple) else results * 1.01

    monkeypatch.setattr(module_class, "forward", perturb_forward)
    assert "give different outputs" in cuda_moe.patch(model).skipped[path]
    assert not isinstance(model.get_submodule(path), TorchReplacement)


def test_wrapped_hooked_and_unknown_children_are_not_bypassed():
    model, hook_calls = create_model("deepseek_v4"), []
    first, second = model.model.layers
    first.input_layernorm = torch.nn.Sequential(first.input_layernorm)
    second.mlp.gate.register_buffer("temperature", torch.ones(1))
    skipped = cuda_moe.patch(model).skipped
    assert skipped.pop("model.layers.0") == "input_layernorm is a Sequential"
    assert "unknown member, temperature" in skipped.pop("model.layers.1.mlp.gate")
    assert not skipped

    second.ffn_hc.register_forward_hook(lambda *_: hook_calls.append(1))
    with pytest.warns(UserWarning, match="ffn_hc has hooks"):
        model(TOKENS)
    assert hook_calls == [1]
