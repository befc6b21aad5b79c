"""`patch` on single layers, and `load`."""

import copy
import pickle

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.utils import tree_flatten
from mlx_lm.models.activations import SwigluOAI
from mlx_lm.models.deepseek_v41 import DeepseekV41SwiGLU
from mlx_lm.models.gemma4_text import GeGLU
from mlx_lm.models.muse_spark import PreciseSwiGLU
from mlx_lm.models.step3p5 import ClampedSwiGLU
from mlx_lm.models.switch_layers import SwiGLU, SwitchGLU, SwitchMLP
from mlx_lm.tuner.lora import LoRASwitchLinear
from mlx_lm.tuner.utils import linear_to_lora_layers
from support.cases import F32, assert_close
from support.tiny_mlx_models import make_tiny_model, save_tiny_model

import mlx_moe
from moe_core.accuracy import compute_row_error


@pytest.fixture(autouse=True)
def seed_cpu_stream():
    mx.random.seed(0)
    with mx.stream(mx.cpu):
        yield


def quantize_module(module, **format):
    nn.quantize(module, **format)
    return module


def make_routed_input():
    return mx.random.normal((2, 3, 64)) * 4, mx.random.randint(0, 4, (2, 3, 2))


def assert_matches_upstream(module, upstream, *inputs):
    assert_close(np.array(module(*inputs)), np.array(upstream(*inputs)), F32)


@pytest.mark.parametrize(
    ("cls", "activation"),
    [
        *((SwitchGLU, a) for a in (SwiGLU(), PreciseSwiGLU(), SwigluOAI(1.5, 1.0), GeGLU())),
        *((SwitchGLU, DeepseekV41SwiGLU(limit)) for limit in (0.0, 1.0)),
        *((SwitchMLP, nn.GELU(approx)) for approx in ("none", "precise", "tanh", "fast")),
        *((SwitchMLP, a) for a in (nn.ReLU(), nn.ReLU2(), nn.SiLU())),
    ],
    ids=lambda value: type(value).__name__,
)
def test_every_supported_activation_matches_upstream(cls, activation):
    module = quantize_module(cls(64, 128, 4, activation, bias=True))
    for layer in module.modules():
        if "bias" in layer:
            layer.bias = mx.random.normal(layer.bias.shape)
    upstream = copy.deepcopy(module)
    assert mlx_moe.patch(module).replaced == {"": cls.__name__}
    assert type(module) is not cls
    assert_matches_upstream(module, upstream, *make_routed_input())


def test_a_copy_of_a_patched_model_is_patched():
    model, upstream = (make_tiny_model("qwen3_next", quantization={}) for _ in range(2))
    report = mlx_moe.patch(model)
    assert {"QuantizedLinear", "QuantizedEmbedding"} < set(report.replaced.values())
    assert_matches_upstream(model, upstream, mx.random.randint(0, 64, (2, 7)))
    for model_copy in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert list(map(type, model_copy.modules())) == list(map(type, model.modules()))
        assert_matches_upstream(model_copy, upstream, mx.array([[1, 2]]))


def test_unsupported_modules_are_skipped_and_reported():
    class Custom(SwitchGLU):
        pass

    model = nn.Sequential(
        SwitchGLU(64, 64, 4, ClampedSwiGLU(1.0)), SwitchGLU(64, 64, 4), Custom(64, 64, 4)
    )
    model.layers[1].up_proj = LoRASwitchLinear.from_base(model.layers[1].up_proj)
    report = mlx_moe.patch(model)
    assert (report.replaced, report.skipped) == (
        {},
        {
            "layers.0": "its activation is a ClampedSwiGLU",
            "layers.1": "up_proj is a LoRASwitchLinear",
            "layers.2": "Custom extends SwitchGLU",
        },
    )
    assert "Skipped layers.1: up_proj is a LoRASwitchLinear." in str(report)


def test_a_patched_module_tracks_parameter_and_activation_changes():
    module, upstream = SwitchGLU(64, 64, 4), SwitchGLU(64, 64, 4)
    upstream.update(copy.deepcopy(module.parameters()))
    mlx_moe.patch(module)
    inputs = make_routed_input()
    changes = [
        lambda m: None,
        lambda m: m.up_proj.update({"weight": m.up_proj.weight * 2}),
        lambda m: m.down_proj.weight.__setitem__(1, 0.25),
        lambda m: nn.quantize(m, bits=3),
        lambda m: m.gate_proj.scales.__imul__(3),
        lambda m: setattr(m.down_proj, "bias", mx.ones((4, 64))),
        lambda m: setattr(m, "activation", SwigluOAI(limit=1.0)),
        lambda m: setattr(m, "activation", SwigluOAI(limit=2.0)),
    ]
    for change in changes:
        change(module)
        change(upstream)
        assert_matches_upstream(module, upstream, *inputs)


def test_global_scales_and_parameters_that_are_none():
    module, decoded = SwitchGLU(64, 64, 4), SwitchGLU(64, 64, 4)
    for name in ("gate_proj", "up_proj", "down_proj"):
        layer = module[name] = module[name].to_quantized(16, 4, "nvfp4")
        layer.global_scale = mx.random.uniform(1000, 4000, (4,))
        dict.update(layer, biases=None, bias=None)
        codes = mx.dequantize(layer.weight, layer.scales, mode="nvfp4", dtype=mx.float32)
        decoded[name].weight = codes * layer.global_scale[:, None, None] / 2688
    dict.update(plain := copy.deepcopy(decoded).up_proj, scales=None, global_scale=None)
    module.up_proj = plain
    assert not mlx_moe.patch(module).skipped
    assert_matches_upstream(module, decoded, *make_routed_input())


def test_an_unsupported_format_is_skipped():
    module = quantize_module(SwitchGLU(64, 64, 4), bits=4)
    module.down_proj.group_size = 16
    assert mlx_moe.patch(module).skipped == {"": "down_proj is affine at 4 bits in groups of 16"}


def test_mixed_dtypes_promote_like_upstream():
    module = quantize_module(SwitchGLU(64, 64, 4))
    upstream = copy.deepcopy(module)
    mlx_moe.patch(module)
    x, ids = make_routed_input()
    assert_matches_upstream(module, upstream, x.astype(mx.bfloat16), ids)


def test_adapters_added_later_train_like_upstream():
    model = quantize_module(make_tiny_model(), group_size=32)
    upstream = copy.deepcopy(model)
    mlx_moe.patch(model)
    tokens = mx.random.randint(0, 64, (1, 6))

    def compute_gradients(m):
        mx.random.seed(1)
        m.freeze()
        keys = ["self_attn.q_proj", "block_sparse_moe.switch_mlp.up_proj"]
        linear_to_lora_layers(m, 2, {"rank": 2, "scale": 1.0, "dropout": 0.0, "keys": keys})
        _, tree = nn.value_and_grad(m, lambda: m(tokens).square().mean())()
        return np.concatenate([np.array(g).ravel() for _, g in tree_flatten(tree)])

    with pytest.warns(UserWarning, match="up_proj is a LoRASwitchLinear"):
        assert compute_row_error(compute_gradients(model), compute_gradients(upstream)) < 1e-4


def test_load_quantizes_like_mlx_lm(tmp_path, capsys):
    upstream = make_tiny_model()
    model, tokenizer = mlx_moe.load(save_tiny_model(tmp_path), bits=3, group_size=32)
    assert capsys.readouterr().out == ""
    assert tokenizer.encode("w5 w9") == [5, 9]
    nn.quantize(
        upstream,
        32,
        3,
        class_predicate=lambda p, m: hasattr(m, "to_quantized") and upstream.quant_predicate(p, m),
    )
    assert model.layers[0].block_sparse_moe.switch_mlp.up_proj.bits == 3
    assert_matches_upstream(model, upstream, mx.array([[1, 2, 3]]))


def test_load_never_quantizes_twice(tmp_path):
    upstream, directory = (
        make_tiny_model(quantization={}),
        save_tiny_model(tmp_path, quantization={}),
    )
    for bits in (None, 4):
        assert_matches_upstream(
            mlx_moe.load(directory, bits=bits)[0], upstream, mx.array([[1, 2, 3]])
        )
    with pytest.raises(ValueError, match="already quantized as affine4-g64"):
        mlx_moe.load(directory, bits=8)
