"""Random layers and inputs as NumPy arrays, and the contract's comparisons."""

import dataclasses

import ml_dtypes
import numpy as np

from moe_core import QUANTIZED_FORMATS, Activation, reference
from moe_core.accuracy import TOLERANCES, compute_row_error
from moe_core.formats import DENSE_FORMATS, FORMATS_BY_NAME

BF16, F16, F32 = DTYPES = tuple(map(np.dtype, (ml_dtypes.bfloat16, np.float16, np.float32)))
FORMATS = {str(format): format for format in (*QUANTIZED_FORMATS, *DENSE_FORMATS.values())}
ACTIVATIONS = {
    "silu": Activation(),
    "clamped": Activation(limit=0.75),
    "gpt-oss": Activation(limit=1.5, alpha=1.702, up_offset=1.0),
    "gelu": Activation("gelu"),
    "gelu_tanh": Activation("gelu_tanh"),
    "relu": Activation("relu", limit=1.0),
    "relu2": Activation("relu2"),
}


def make_normal(rng, *shape, dtype=BF16):
    return rng.standard_normal(shape, np.float32).astype(dtype)


def make_projection(rng, shape, format="affine4-g32", bias=False, scale_dtype=BF16):
    format = (FORMATS | FORMATS_BY_NAME)[format]
    arrays = format.generate_arrays(rng, shape, scale_dtype)
    if bias:
        arrays["bias"] = make_normal(rng, *shape[:-1], dtype=scale_dtype)
    return reference.Projection(**arrays, **format.keywords)


def make_experts(
    rng,
    hidden=256,
    intermediate=128,
    count=8,
    format="affine4-g32",
    activation=Activation(),
    gated=True,
    **options,
):
    """`format` is one name, or those of gate, up and down."""
    formats = [format] * 3 if isinstance(format, str) else format
    shapes = [(count, intermediate, hidden)] * 2 + [(count, hidden, intermediate)]
    gate, up, down = (
        make_projection(rng, *pair, **options) for pair in zip(shapes, formats, strict=True)
    )
    return reference.Experts(gate if gated else None, up, down, activation)


def poison_freed_memory(backend, max_size=2**15):
    """Leaves NaN in freed buffers of each size, up to `max_size` values."""
    buffers = [
        np.full(size, np.nan, F32)
        for size in 2 ** np.arange(7, max_size.bit_length())
        for _ in range(4)
    ]
    for array in [backend.array(values) for values in buffers]:
        backend.numpy(array)


def make_inputs(rng, experts, tokens=9, k=2, dtype=BF16):
    ids = rng.integers(experts.num_experts, size=(tokens, k), dtype=np.int32)
    scores = rng.uniform(0.1, 1, (tokens, k)).astype(F32)
    return make_normal(rng, tokens, experts.hidden, dtype=dtype), ids, scores


def map_arrays(weights, function):
    return type(weights).from_weights(weights, function)


def replace_arrays(experts, name, **arrays):
    projection = dataclasses.replace(getattr(experts, name), **arrays)
    return dataclasses.replace(experts, **{name: projection})


def assert_close(actual, expected, dtype, scale=None):
    assert actual.shape == expected.shape
    assert compute_row_error(actual, expected, scale) <= TOLERANCES[dtype.name]


def assert_bitwise_equal(a, b):
    assert (a.dtype, a.shape) == (b.dtype, b.shape)
    np.testing.assert_array_equal(a.view(f"u{a.itemsize}"), b.view(f"u{b.itemsize}"))


def sum_magnitudes(pairs, scores):
    """Returns the sum of |score * pair|, to which the contract's error is relative."""
    return reference.reduce_pairs(np.abs(pairs), np.nan_to_num(np.abs(scores)))


def assert_layer_close(actual, x, ids, scores, experts, oracle=reference, **shared):
    scale = sum_magnitudes(reference.expert_outputs(x, ids, experts), scores)
    if shared:
        scale += np.abs(reference.fused_moe(x, ids[..., :0], scores[..., :0], experts, **shared))
    assert_close(actual, oracle.fused_moe(x, ids, scores, experts, **shared), x.dtype, scale)


def check_layer(backend, x, ids, scores, experts, **shared):
    actual = backend.fused_moe(x, ids, scores, experts, **shared)
    assert actual.dtype == x.dtype
    assert_layer_close(actual, x, ids, scores, experts, backend.oracle, **shared)
    return actual
