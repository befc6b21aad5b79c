"""The reference against upstream code: MLX, mlx-lm and transformers."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
import torch
import transformers
from mlx_lm.models.activations import SwigluOAI
from mlx_lm.models.gemma4_text import GeGLU
from mlx_lm.models.switch_layers import SwiGLU, SwitchGLU, SwitchMLP
from support.cases import F32, assert_close, make_experts, make_inputs, make_normal, make_projection
from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4Experts
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextSparseMoeBlock

from moe_core import QUANTIZED_FORMATS, Activation, reference
from moe_core.accuracy import compute_row_error


@pytest.mark.parametrize("format", [f for f in QUANTIZED_FORMATS if f.is_mlx_native], ids=str)
def test_dequantize_matches_mlx(rng, format):
    p = make_projection(rng, (7, 384), str(format), scale_dtype=F32)
    arrays = {name: mx.array(array) for name, array in p.arrays.items()}
    expected = mx.dequantize(arrays.pop("weight"), **arrays, **format.keywords, dtype=mx.float32)
    assert compute_row_error(np.array(expected), reference.dequantize(p)) < 2e-7


@pytest.mark.parametrize(
    ("cls", "module", "activation"),
    [
        (SwitchGLU, SwiGLU(), Activation()),
        (SwitchGLU, SwigluOAI(limit=0.5), Activation(limit=0.5, alpha=1.702, up_offset=1)),
        (SwitchGLU, GeGLU(), Activation("gelu_tanh")),
        (SwitchMLP, nn.GELU(), Activation("gelu")),
        (SwitchMLP, nn.ReLU(), Activation("relu")),
        (SwitchMLP, nn.ReLU2(), Activation("relu2")),
    ],
    ids=lambda value: getattr(value, "kind", ""),
)
def test_expert_outputs_match_mlx_lm(rng, cls, module, activation):
    gated = cls is SwitchGLU
    experts = make_experts(rng, activation=activation, gated=gated, bias=True, scale_dtype=F32)
    upstream = cls(256, 128, 8, module, bias=True)
    nn.quantize(upstream, group_size=32, bits=4)
    names = ("gate_proj", "up_proj", "down_proj") if gated else ("fc1", "fc2")
    for name, projection in zip(names, experts.projections.values(), strict=True):
        upstream[name].update({key: mx.array(array) for key, array in projection.arrays.items()})
    x, ids, _ = make_inputs(rng, experts, dtype=F32)
    expected = np.array(upstream(mx.array(x), mx.array(ids)))
    assert_close(expected, reference.expert_outputs(x, ids, experts), F32)


def randomize_parameters(module):
    torch.manual_seed(0)
    module.double().requires_grad_(False)
    for parameter in module.parameters():
        parameter.copy_(torch.randn(parameter.shape) / 4)
    return module


def make_dense_projection(weight, bias=None):
    bias = None if bias is None else bias.float().numpy()
    return reference.Projection(weight.float().numpy(), bias=bias)


def test_shared_expert_matches_transformers(rng):
    config = transformers.Qwen3NextConfig(
        hidden_size=48,
        moe_intermediate_size=24,
        shared_expert_intermediate_size=40,
        num_experts=6,
        num_experts_per_tok=3,
        experts_implementation="eager",
    )
    block = randomize_parameters(Qwen3NextSparseMoeBlock(config))
    x = torch.from_numpy(rng.standard_normal((7, 48)))
    _, scores, ids = block.gate(x)
    mlp, routed = block.shared_expert, block.experts
    actual = reference.fused_moe(
        x.numpy(),
        ids.numpy(),
        scores.numpy(),
        reference.Experts(
            *map(make_dense_projection, (*routed.gate_up_proj.chunk(2, 1), routed.down_proj))
        ),
        shared=reference.Experts(
            *(make_dense_projection(p.weight) for p in (mlp.gate_proj, mlp.up_proj, mlp.down_proj))
        ),
        shared_gate=block.shared_expert_gate.weight[0].numpy(),
    )
    assert compute_row_error(actual, block(x[None])[0].numpy()) < 1e-12


def compare_with_module(module, experts, rng):
    x, ids, scores = make_inputs(rng, experts, dtype=np.float64)
    ids[:, 1] = (ids[:, 0] + 1) % experts.num_experts
    expected = module(*map(torch.from_numpy, (x, ids.astype(np.int64), scores))).numpy()
    assert compute_row_error(reference.fused_moe(x, ids, scores, experts), expected) < 1e-12
    return x, ids, scores, expected


def test_biases_and_clamps_match_transformers(rng):
    config = transformers.GptOssConfig(
        hidden_size=256, intermediate_size=24, num_local_experts=5, experts_implementation="eager"
    )
    module = randomize_parameters(GptOssExperts(config))
    gate, up = (
        make_dense_projection(module.gate_up_proj.mT[:, i::2], module.gate_up_proj_bias[:, i::2])
        for i in (0, 1)
    )
    activation = Activation(limit=7, alpha=1.702, up_offset=1)
    experts = reference.Experts(
        gate, up, make_dense_projection(module.down_proj.mT, module.down_proj_bias), activation
    )
    x, ids, scores, expected = compare_with_module(module, experts, rng)

    unbiased = reference.Experts(gate, up, make_dense_projection(module.down_proj.mT), activation)
    pairs = reference.expert_outputs(x, ids, unbiased)
    combined = reference.reduce_pairs(pairs, scores, bias=experts.down.bias, ids=ids)
    assert compute_row_error(combined, expected) < 1e-12


def test_down_accumulate_matches_transformers(rng):
    config = transformers.DeepseekV4Config(
        hidden_size=256,
        moe_intermediate_size=24,
        n_routed_experts=5,
        swiglu_limit=3.0,
        experts_implementation="eager",
    )
    module = randomize_parameters(DeepseekV4Experts(config))
    weights = (*module.gate_up_proj.chunk(2, 1), module.down_proj)
    experts = reference.Experts(*map(make_dense_projection, weights), Activation(limit=3))
    x, ids, scores, expected = compare_with_module(module, experts, rng)

    gate, up = (np.einsum("tkih,th->tki", w.numpy()[ids], x) for w in weights[:2])
    actual = reference.down_accumulate(gate, up, ids, scores, experts.down, experts.activation)
    assert compute_row_error(actual, expected) < 1e-12


def test_row_error_detects_every_mismatch(rng):
    expected = make_normal(rng, 3, 8, dtype=F32).astype(np.float64)
    expected[1] = 0
    assert compute_row_error(expected, expected) == 0
    assert compute_row_error(expected * 1.01, expected) == pytest.approx(0.01)
    for row, value in ((0, np.nan), (0, np.inf), (1, 1e-30)):
        corrupted = expected.copy()
        corrupted[row, 0] = value
        assert compute_row_error(corrupted, expected) == np.inf
