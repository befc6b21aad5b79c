"""The decoders of the GGUF formats, on every backend."""

import numpy as np
import pytest
from support.cases import (
    BF16,
    F16,
    F32,
    assert_layer_close,
    make_experts,
    make_inputs,
    make_projection,
)

from moe_core import reference
from moe_core.formats import GGUF_FORMATS, find_requested_format

# Each projection has its own format, so that three layers cover all eight.
LAYERS = [("q4_k", "q4_k", "q6_k"), ("q2_k", "q3_k", "q5_k"), ("iq4_xs", "q4_0", "iq4_nl")]


@pytest.mark.parametrize(
    ("formats", "dtype"), [*zip(LAYERS, (BF16, F16, F32), strict=True)], ids=str
)
def test_layers(backend, rng, formats, dtype):
    experts = make_experts(rng, 640, 128, 4, formats, scale_dtype=F16)
    for tokens in (1, 40):
        inputs = make_inputs(rng, experts, tokens, dtype=dtype)
        assert_layer_close(backend.fused_moe(*inputs, experts), *inputs, experts)


def test_dequantize_is_exact(backend, rng):
    for format in GGUF_FORMATS:
        projection = make_projection(rng, (2, 5, 384), str(format), scale_dtype=F16)
        expected = reference.dequantize(projection).astype(F32)
        np.testing.assert_array_equal(backend.dequantize(projection), expected, str(format))


def test_weights_cannot_be_quantized_to_them():
    with pytest.raises(ValueError, match=r"mode must be affine, .* but is 'kquant'"):
        find_requested_format("load", None, 4, "kquant")
