"""Runs the manual's code fragments, which leave their inputs undefined, on small inputs."""

import re
from pathlib import Path

import mlx.core as mx
import pytest
import torch
from mlx_lm.models.cache import ArraysCache
from support.tiny_mlx_models import make_tiny_model

import cuda_moe
import mlx_moe

DOCS_DIRECTORY = Path(__file__).parents[2] / "docs"


def make_arrays(make_array=mx.ones, **shapes):
    return {name: make_array(shape) for name, shape in shapes.items()}


def make_routing_inputs():
    experts = mlx_moe.Experts.synthetic(64, 64, 16)
    return make_arrays(x=(3, 64), router=(16, 64)) | {"mlx_moe": mlx_moe, "experts": experts}


def make_hyper_inputs():
    shapes = {"fn": (24, 256), "scale": 3, "base": 24, "gain": 64}
    shapes |= {f"{name}2": shape for name, shape in shapes.items()}
    arrays = make_arrays(embeddings=(3, 64), **shapes)
    return arrays | vars(mlx_moe) | {"attention": mx.sin, "moe": mx.cos}


def make_delta_arrays(make_array):
    channel_count, key_shape, value_shape = 3 * 16 * 128, (1, 2, 1, 8), (1, 2, 2, 8)
    return make_arrays(
        make_array,
        x=(1, 2, channel_count),
        weight=(channel_count, 4),
        window=(1, 3, channel_count),
        q=key_shape,
        k=key_shape,
        v=value_shape,
        z=value_shape,
        decay=value_shape[:3],
        beta=value_shape[:3],
        gain=8,
        state=(1, 2, 8, 8),
    )


def make_delta_inputs():
    return make_delta_arrays(mx.ones) | {"delta": mlx_moe.delta, "keep": mx.array([1])}


def make_in_place_delta_inputs():
    inputs = make_delta_arrays(torch.ones) | {"delta": cuda_moe.delta, "slots": torch.tensor([0])}
    return inputs | {"windows": inputs["window"], "states": inputs["state"]}


def make_draft_inputs():
    mlx_moe.patch(model := make_tiny_model("qwen3_next"))
    x = mx.ones((3, 4, model.args.hidden_size))
    return {"mx": mx, "layer": model.layers[0].linear_attn, "x": x, "cache": ArraysCache(2)}


# Each key is a substring of exactly one fragment.
INPUT_FACTORIES = {
    "mlx_moe.route(": make_routing_inputs,
    "hyper.repeat(": make_hyper_inputs,
    "delta.conv_chain(": make_delta_inputs,
    "delta.conv_chain_in_place(": make_in_place_delta_inputs,
    "layer.draft(": make_draft_inputs,
}


@pytest.mark.parametrize("substring", INPUT_FACTORIES)
def test_fragment_returns_finite_arrays(substring):
    text = "".join(page.read_text() for page in DOCS_DIRECTORY.rglob("*.md"))
    code_blocks = re.findall(r"^```python\n(.*?)^```", text, re.M | re.S)
    (code,) = (block for block in code_blocks if substring in block)
    exec(code, INPUT_FACTORIES[substring](), assigned := {})
    results = [value for value in assigned.values() if not callable(value)]
    assert results
    assert all((abs(value) < float("inf")).all() for value in results)
