"""What `patch` does only on the CPU: whole decoder layers, and the `mx.fast` calls of the rest."""

import copy
import gc
import weakref

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx_lm.generate import generate_step
from mlx_lm.models import granitemoe, rope_utils
from mlx_lm.models.cache import KVCache, QuantizedKVCache, RotatingKVCache, make_prompt_cache
from mlx_lm.tuner.lora import LoRALinear
from support.cases import F32, assert_close
from support.tiny_mlx_models import list_primitives, make_tiny_model

import mlx_moe
from mlx_moe.lm.modules.decoder import FusedDecoderLayer
from mlx_moe.weights import to_numpy

FAMILIES = [name.partition(".")[0] for name in FusedDecoderLayer.upstream_names]
TOKENS = np.arange(32).reshape(2, 16)


@pytest.fixture(autouse=True)
def use_cpu_stream():
    mx.random.seed(0)
    mx.disable_compile()  # On the CPU, each compiled upstream function runs the C++ compiler.
    with mx.stream(mx.cpu):
        yield
    mx.enable_compile()


def make_models(model_type="granitemoe", **options):
    upstream = make_tiny_model(model_type, **options)
    model = copy.deepcopy(upstream)
    assert not mlx_moe.patch(model).skipped
    return model, upstream


def run_chunks(model, create_cache=KVCache):
    """Runs two prompt chunks and two steps. The caches grow in between."""
    caches = [create_cache() for _ in model.layers]
    for cache in caches:
        cache.step = 5
    chunks = mx.split(mx.array(TOKENS), [4, 14, 15], 1)
    return to_numpy(mx.concatenate([model(chunk, cache=caches) for chunk in chunks], 1))


@pytest.mark.parametrize("model_type", FAMILIES)
def test_a_layer_is_two_primitives(model_type):
    model, upstream = make_models(model_type, quantization={})
    assert_close(run_chunks(model), run_chunks(upstream), F32)
    layer, cache = model.layers[-1], KVCache()
    mx.eval(x := layer(mx.random.normal((1, 3, model.args.hidden_size)), "causal", cache))
    assert list_primitives(layer(x, "causal", cache)) == ["AttentionBlock", "MoeBlock"]


@pytest.mark.parametrize(
    "create_cache", [lambda: RotatingKVCache(8), lambda: QuantizedKVCache(32, 8)]
)
def test_other_caches_match_upstream(create_cache):
    model, upstream = make_models(num_attention_heads=2, num_key_value_heads=1)
    actual, expected = (run_chunks(m, create_cache) for m in (model, upstream))
    np.testing.assert_allclose(actual, expected, atol=0.01 * expected.std())


def test_a_copied_cache_keeps_its_tokens():
    model, _ = make_models()
    cache, tokens = make_prompt_cache(model), mx.array(TOKENS)
    expected = model(tokens, cache=make_prompt_cache(model))[:, 15:]
    mx.eval(model(tokens[:, :15], cache=cache))
    cache_copy = copy.deepcopy(cache)
    for layer_cache in cache:
        layer_cache.trim(5)
    mx.eval(model(tokens[:, :3], cache=cache))
    assert_close(to_numpy(model(tokens[:, 15:], cache=cache_copy)), to_numpy(expected), F32)


def add_adapter(attention):
    attention.v_proj = LoRALinear.from_base(attention.v_proj)
    attention.v_proj.update({"lora_a": mx.ones_like(attention.v_proj.lora_a)})
    attention.v_proj.lora_b += 0.001


def test_a_layer_tracks_parameter_and_setting_changes():
    model, upstream = make_models()
    scaling = {"rope_type": "yarn", "factor": 8, "original_max_position_embeddings": 4}
    changes = [
        lambda layer: setattr(layer, "residual_multiplier", 0.75),
        lambda layer: setattr(layer.self_attn, "scale", 0.5),
        lambda layer: layer.input_layernorm.weight.__imul__(2),
        lambda layer: setattr(layer.self_attn, "rope", nn.RoPE(4, True, 100, 0.5)),
        lambda layer: setattr(
            layer.self_attn, "rope", rope_utils.initialize_rope(8, 50, False, scaling)
        ),
        lambda layer: setattr(layer.self_attn, "rope", rope_utils.SuScaledRoPE(8)),
        lambda layer: setattr(layer, "post_attention_layernorm", nn.Tanh()),
        lambda layer: add_adapter(layer.self_attn),
    ]
    for change in changes:
        for m in (model, upstream):
            change(m.layers[0])
        assert_close(run_chunks(model), run_chunks(upstream), F32)


def test_a_cache_of_another_batch_size_is_an_error():
    model, _ = make_models()
    model(mx.array(TOKENS), cache=(cache := make_prompt_cache(model)))
    with pytest.raises(ValueError, match=r"x of shape \(1,1,\d+\) and caches of shapes \(2,"):
        model(mx.array([[1]]), cache=cache)


def test_a_changed_upstream_layer_is_skipped(monkeypatch):
    call = granitemoe.GraniteMoeDecoderLayer.__call__
    monkeypatch.setattr(granitemoe.GraniteMoeDecoderLayer, "__call__", lambda *a: call(*a) * 1.001)
    report = mlx_moe.patch(make_tiny_model("granitemoe"))
    assert "and its replacement give different outputs" in report.skipped["model.layers.0"]


def test_a_changed_upstream_attention_is_skipped(monkeypatch):
    class ScaledAttention(granitemoe.GraniteMoeAttention):
        __module__ = granitemoe.__name__

        def __call__(self, *inputs):
            return super().__call__(*inputs) * 1.01

    monkeypatch.setattr(granitemoe, "GraniteMoeAttention", ScaledAttention)
    assert "model.layers.0" in mlx_moe.patch(make_tiny_model("granitemoe")).skipped


@pytest.mark.parametrize("model_type", ["deepseek_v3", "gemma4_text", "qwen3_next"])
def test_only_the_patched_model_uses_the_kernels(model_type):
    model, upstream = make_models(model_type)
    expected = {"Attention", "Rope", "RmsNorm"}
    assert expected <= set(list_primitives(model(mx.array(TOKENS))))
    assert not expected & set(list_primitives(upstream(mx.array(TOKENS))))


def test_a_prompt_keeps_only_the_final_delta_state():
    model, _ = make_models("qwen3_next")
    model.eval()(mx.array(TOKENS), cache=(cache := make_prompt_cache(model)))
    assert list_primitives(cache[0][1])[-1] == "StateChain"


@pytest.mark.parametrize("extreme", [0, -np.inf, 200, np.inf, np.nan])
def test_generation_normalizes_only_a_patched_model_with_the_kernel(extreme):
    def sample(logprobs):
        primitives.append(list_primitives(logprobs))
        return mx.array([1])

    def edit_logits(_, logits):
        return mx.concatenate([logits, mx.array([[extreme, 1.0, 2.0]])], 1)

    primitives, options = [], {"sampler": sample, "logits_processors": [edit_logits]}
    actual, expected = (
        next(generate_step(mx.array([3]), model, max_tokens=1, **options))[1]
        for model in make_models()
    )
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    assert ["SoftmaxNormalizer" in names for names in primitives] == [True, True, False, False]


@pytest.mark.parametrize("bits", [3, 4, 8])
def test_an_embedding_lookup_is_one_primitive(bits):
    upstream, ids = nn.QuantizedEmbedding(9, 96, 32, bits), mx.array([[8, 0, -2], [3, 3, 1]])
    mlx_moe.patch(embedding := copy.deepcopy(upstream))
    assert list_primitives(embedding(ids)) == ["Embed"]
    assert_close(to_numpy(embedding(ids)), to_numpy(upstream(ids)), F32)
    assert mx.isnan(embedding(mx.array([9, -10]))).all()

    def compute_loss(scales):
        embedding.scales = scales
        return embedding(ids).sum()

    codes = mx.dequantize(upstream.weight, mx.ones((9, 3)), mx.zeros((9, 3)), 32, bits)
    expected = codes.reshape(9, 3, 32).sum(-1) * mx.array([1, 1, 0, 2, 0, 0, 0, 1, 1])[:, None]
    assert_close(to_numpy(mx.grad(compute_loss)(upstream.scales)), to_numpy(expected), F32)


def test_unquantized_layers_use_the_kernel_outside_training():
    model = nn.Sequential(nn.Linear(8, 5))
    expected = to_numpy(model(x := mx.random.normal((3, 8))))
    mlx_moe.patch(model)
    assert "Linear" not in list_primitives(model(x))
    assert list_primitives(model.eval()(x)) == ["Linear"]
    assert_close(to_numpy(model(x)), expected, F32)
    assert model(x.astype(mx.float64)).dtype == mx.float64


def test_a_model_is_freed_without_the_garbage_collector():
    model, _ = make_models()
    run_chunks(model)
    references = [weakref.ref(module) for module in model.modules()]
    gc.disable()
    try:
        del model
        assert not any(reference() is not None for reference in references)
    finally:
        gc.enable()
