"""One layer of a real model at 4 bits, with the inputs that a real prompt gives it.

For a machine with no network: run `python tests/support/real_layer.py FILE` elsewhere, and set
MOE_TEST_LAYER=FILE there.
"""

import os
import sys
from functools import cache
from unittest import mock

from support.optional_mlx import mlx_moe, mx

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPT = (
    "The tide comes in twice a day because the Moon pulls on the near and far sides of the Earth."
)
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


def capture_layer():
    model, tokenizer = mlx_moe.load(MODEL, bits=4, lazy=True)
    del model.model.layers[4:]
    layer = model.layers[3]
    block, cls = layer.block_sparse_moe, type(layer)
    with mock.patch.object(cls, "__call__", autospec=True, side_effect=cls.__call__) as call:
        model(mx.array([tokenizer.encode(PROMPT)]))
    # The fused layer does not call its block, so this repeats its first half.
    _, x, *_ = call.call_args.args
    x = x + layer.self_attn(layer.input_layernorm(x), "causal") * layer.residual_multiplier
    x = layer.post_attention_layernorm(x)
    ids, scores = block.router(x)
    weights = {f"{p}.{name}": a for p in PROJECTIONS for name, a in block.switch_mlp[p].items()}
    return {"x": x[0], "ids": ids[0], "scores": scores[0], **weights}


@cache
def load_real_layer():
    """Returns x, ids, scores and the experts, as MLX arrays."""
    path = os.environ.get("MOE_TEST_LAYER")
    arrays = mx.load(path) if path else capture_layer()

    def create_projection(name):
        weight, scales, biases = (
            arrays[f"{name}.{part}"] for part in ("weight", "scales", "biases")
        )
        bits = weight.shape[-1] * 32 // (scales.shape[-1] * 64)
        return mlx_moe.Projection(weight, scales, biases, bits=bits)

    experts = mlx_moe.Experts(*map(create_projection, PROJECTIONS))
    return arrays["x"], arrays["ids"], arrays["scores"], experts


if __name__ == "__main__":
    mx.save_safetensors(sys.argv[1], capture_layer())
