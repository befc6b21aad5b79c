"""`patch` on hyper-connection and gated delta layers."""

import copy
import pickle

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.utils import tree_flatten
from mlx_lm.models import deepseek_v41, qwen3_5, qwen3_next
from mlx_lm.models.cache import ArraysCache, make_prompt_cache
from mlx_lm.tuner.lora import LoRALinear
from support.backends import DEFAULT_MLX, METAL_EMULATED, MLX_KERNELS, on_backends
from support.cases import assert_bitwise_equal
from support.tiny_mlx_models import list_primitives, make_tiny_model
from support.tiny_settings import HIDDEN

import mlx_moe
from mlx_moe.lm import patching
from mlx_moe.lm.modules.base import FusedModule
from mlx_moe.lm.modules.delta import Qwen3NextLayer, Qwen35Layer
from mlx_moe.lm.modules.hyper import HyperLayer
from mlx_moe.lm.modules.linear import FusedLinear
from mlx_moe.weights import to_numpy

UPSTREAM_CLASSES = {
    "deepseek_v41": deepseek_v41.DecoderLayer,
    "qwen3_5": qwen3_5.GatedDeltaNet,
    "qwen3_next": qwen3_next.Qwen3NextGatedDeltaNet,
}
every_model = pytest.mark.parametrize("model_type", UPSTREAM_CLASSES)
delta_models = pytest.mark.parametrize("model_type", ["qwen3_5", "qwen3_next"])


@pytest.fixture(autouse=True)
def restrict_patched_layers(monkeypatch):
    monkeypatch.setattr(patching, "REPLACEMENTS", (HyperLayer, Qwen35Layer, Qwen3NextLayer))
    monkeypatch.setattr(patching, "CPU_REPLACEMENTS", ())
    mx.random.seed(0)
    mx.disable_compile()  # On the CPU, each compiled upstream function runs the C++ compiler.
    with mx.stream(mx.cpu):
        yield
    mx.enable_compile()


def make_model(model_type, **options):
    return make_tiny_model(model_type, linear_num_value_heads=4, **options)


def make_layer(model_type, **options):
    return next(
        m
        for m in make_model(model_type, **options).modules()
        if type(m) is UPSTREAM_CLASSES[model_type]
    )


def copy_and_patch(module):
    module = copy.deepcopy(module)
    report = mlx_moe.patch(module)
    assert report.replaced
    assert not report.skipped
    return module


def run_decoding(model):
    """Runs a prompt, then steps of several tokens and of one."""
    cache, tokens = make_prompt_cache(model), mx.arange(30).reshape(2, 15)
    return mx.concatenate(
        [model(part, cache=cache) for part in mx.split(tokens, [10, 13, 14], 1)], 1
    )


def assert_near(actual, expected, tolerance=1e-4):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert mx.linalg.norm((actual - expected).flatten()) <= tolerance * mx.linalg.norm(
        expected.flatten()
    )


@on_backends(DEFAULT_MLX)
@every_model
def test_decoding_matches_upstream(backend, model_type):
    upstream = make_model(model_type)
    model = copy_and_patch(upstream)
    assert_near(run_decoding(model), run_decoding(upstream))
    assert (
        dict(tree_flatten(model.parameters())).keys()
        == dict(tree_flatten(upstream.parameters())).keys()
    )


@every_model
def test_the_layers_call_the_fused_ops_and_survive_copying(model_type):
    model = copy_and_patch(make_model(model_type))
    expected = to_numpy(run_decoding(model))
    assert set(mlx_moe.patch(model).replaced.values()) == {UPSTREAM_CLASSES[model_type].__name__}
    assert {"Enter", "StateChain"} & set(list_primitives(run_decoding(model)))
    assert_bitwise_equal(to_numpy(run_decoding(copy.deepcopy(model))), expected)


@delta_models
def test_a_bfloat16_layer_matches_float32_within_the_contract(model_type):
    layer = pickle.loads(pickle.dumps(copy_and_patch(make_layer(model_type, dtype=mx.bfloat16))))
    exact = make_layer(model_type, dtype=mx.bfloat16)
    exact.set_dtype(mx.float32)
    x, cache = mx.random.normal((2, 4, HIDDEN), mx.bfloat16), ArraysCache(2)
    actual = layer(x, cache=cache)
    assert [a.dtype for a in (actual, cache[0], cache[1])] == [mx.bfloat16, mx.bfloat16, mx.float32]
    assert_near(actual.astype(mx.float32), exact(x.astype(mx.float32)), 1e-2)


@delta_models
@pytest.mark.parametrize("side", ["left", "right"])
def test_padded_batches_match_upstream(model_type, side):
    upstream, x = make_layer(model_type), mx.random.normal((3, 5, HIDDEN))
    results = []
    for layer in (copy_and_patch(upstream), upstream):
        cache = ArraysCache(2, left_padding=[0, 2, 5] if side == "left" else None)
        if side == "right":
            cache.prepare(lengths=[5, 2, 0])
        mask = cache.make_mask(5)
        out = layer(x, mask, cache) * mask[..., None]
        results.append((out, cache[0], cache[1], cache.make_mask(5).astype(mx.float32)))
    for actual, expected in zip(*results, strict=True):
        assert_near(actual, expected)


@on_backends(MLX_KERNELS, METAL_EMULATED)
@delta_models
def test_draft_and_accept_match_sequential_decoding(backend, model_type, monkeypatch):
    monkeypatch.setattr(patching, "CPU_REPLACEMENTS", (FusedLinear,))
    layer = copy_and_patch(make_layer(model_type, dtype=mx.bfloat16, quantization={"bits": 4}))
    text = mx.random.normal((3, 16, HIDDEN), mx.bfloat16)

    cache, position, outputs = ArraysCache(2), np.zeros(3, int), [[], [], []]
    for keep in ([0, 1, 4], [3, 0, 2], [4, 2, 0], [1, 1, 1]):
        correct = mx.stack([text[b, p : p + 4] for b, p in enumerate(position.tolist())])
        is_correct = mx.arange(4)[:, None] < mx.array(keep)[:, None, None]
        out, accept = layer.draft(mx.where(is_correct, correct, -correct), cache)
        accept(mx.array(keep))
        position += keep
        for b, count in enumerate(keep):
            outputs[b].append(out[b, :count])

    for b, length in enumerate(position.tolist()):
        plain = ArraysCache(2)
        steps = [layer(text[b : b + 1, t : t + 1], cache=plain)[0] for t in range(length)]
        pairs = (outputs[b], steps), ([cache[0][b]], [plain[0][0]]), ([cache[1][b]], [plain[1][0]])
        for pair in pairs:
            assert_bitwise_equal(*(to_numpy(mx.concatenate(arrays)) for arrays in pair))


def test_hyper_connections_train_and_track_parameter_changes():
    upstream = make_model("deepseek_v41")
    for layer in upstream.layers:
        layer.mlp = nn.Tanh()  # The upstream router has no gradient.
    model, tokens = copy_and_patch(upstream), mx.arange(6)[None]
    gradients = []
    for m in (model, upstream):
        m(tokens)
        m.layers[-1].ffn_hc.fn *= 2
        m.freeze()
        m.layers[-1].ffn_hc.unfreeze()
        _, tree = nn.value_and_grad(m, lambda m=m: m(tokens).square().mean())()
        gradients.append(dict(tree_flatten(tree)))
    assert len(gradients[0]) == 3
    for name, expected in gradients[1].items():
        assert_near(gradients[0][name], expected, 1e-3)


@delta_models
def test_a_lora_projection_is_applied(model_type):
    upstream, x = make_layer(model_type), mx.random.normal((1, 2, HIDDEN))
    name = "in_proj_z" if model_type == "qwen3_5" else "in_proj_qkvz"
    upstream[name] = LoRALinear.from_base(upstream[name])
    upstream[name].lora_b += 0.01
    assert_near(copy_and_patch(upstream)(x, cache=ArraysCache(2)), upstream(x))


@pytest.mark.parametrize(
    ("model_type", "owner", "name"),
    [
        ("deepseek_v41", deepseek_v41, "_expand"),
        ("deepseek_v41", deepseek_v41, "_sinkhorn"),
        ("qwen3_5", qwen3_next.Qwen3NextRMSNormGated, "__call__"),
        ("qwen3_next", nn.Conv1d, "__call__"),
    ],
)
def test_a_changed_upstream_implementation_is_skipped(model_type, owner, name, monkeypatch):
    layer, function = make_layer(model_type), getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: function(*a, **k) * 1.001)
    assert "and its replacement give different outputs" in mlx_moe.patch(layer).skipped[""]
    assert not isinstance(layer, FusedModule)


@pytest.mark.parametrize(
    ("model_type", "change", "reason"),
    [
        ("deepseek_v41", lambda m: setattr(m.ffn_hc, "extra", mx.ones(1)), "unknown member, extra"),
        ("deepseek_v41", lambda m: setattr(m.ffn_hc, "iters", 0), "0 Sinkhorn iterations"),
        ("deepseek_v41", lambda m: setattr(m.input_layernorm, "eps", 0.1), "differ in eps"),
        ("deepseek_v41", lambda m: delattr(m, "attn_hc"), "checking DecoderLayer raised KeyError"),
        ("qwen3_5", lambda m: setattr(m, "sharding_group", mx.distributed.init()), "sharded"),
        ("qwen3_5", lambda m: setattr(m, "head_k_dim", 512), "heads of 512"),
        ("qwen3_next", lambda m: setattr(m.conv1d, "bias", mx.ones(1)), "conv1d has a bias"),
        ("qwen3_next", lambda m: setattr(m, "norm", nn.RMSNorm(32)), "norm is a RMSNorm"),
        (
            "qwen3_next",
            lambda m: object.__setattr__(m, "__class__", type("Sub", (type(m),), {})),
            "Sub extends",
        ),
    ],
)
def test_an_unknown_layer_is_skipped(model_type, change, reason):
    change(layer := make_layer(model_type))
    assert reason in mlx_moe.patch(layer).skipped[""]


def test_a_layer_that_changes_after_patching_runs_upstream_code_and_warns():
    upstream, x = make_layer("qwen3_5"), mx.random.normal((1, 2, HIDDEN))
    layer = copy_and_patch(upstream)
    layer.conv1d.bias = upstream.conv1d.bias = mx.ones(upstream.conv_dim)
    with pytest.warns(UserWarning, match="runs upstream code because conv1d has a bias"):
        assert_near(layer(x, cache=ArraysCache(2)), upstream(x))
