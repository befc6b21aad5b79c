"""The hyper-connection ops against the reference, and the reference against real layers."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from support.backends import CUDA, METAL, MLX_FALLBACK, MLX_KERNELS, SMALL_OP_BACKENDS, on_backends
from support.cases import (
    BF16,
    DTYPES,
    F16,
    F32,
    FORMATS,
    assert_bitwise_equal,
    assert_close,
    make_normal,
    make_projection,
)
from support.optional_mlx import import_mlx_module, mlx_moe, mx
from support.small_ops import OPS, check_small_op, make_hyper_arguments, run_op
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as v4

import cuda_moe
from cuda_moe.backends.cuda.heuristics import force_kernel
from moe_core import reference
from moe_core.formats.q8_0 import from_q8_0

deepseek_v41 = import_mlx_module("mlx_lm.models.deepseek_v41")

each_op = pytest.mark.parametrize("op", [op[6:] for op in OPS if op.startswith("hyper.")])


def check_op(backend, op, arguments):
    # The second half of expand_enter reads rounded streams.
    rounding = arguments["streams"].dtype if op == "expand_enter" else F32
    if op == "matmul_expand":
        rounding = arguments["x"].dtype
    return check_small_op(backend, f"hyper.{op}", arguments, rounding)


@on_backends(SMALL_OP_BACKENDS)
@each_op
@pytest.mark.parametrize(
    ("tokens", "n", "width"), [((), 4, 4096), ((2, 3), 1, 5), ((2,), 3, 2101), ((2,), 8, 130)]
)
def test_sizes(backend, rng, op, tokens, n, width):
    check_op(backend, op, make_hyper_arguments(op, rng, tokens, n, width, F32))


@on_backends(SMALL_OP_BACKENDS)
@each_op
@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_16_bit_streams(backend, rng, op, dtype):
    optional = () if dtype == BF16 else ("add", "norm_weight", *["weights"] * (op != "collapse"))
    results = check_op(backend, op, make_hyper_arguments(op, rng, dtype=dtype, without=optional))
    for result in results:
        assert result is None or result.dtype == (dtype if result.shape[-1] == 64 else F32)


@on_backends(SMALL_OP_BACKENDS)
def test_16_bit_outputs_with_float32_streams(backend, rng):
    arguments = make_hyper_arguments("expand", rng, dtype=F32)
    rounded = {"out": arguments["out"].astype(F16), "add": arguments["add"].astype(BF16)}
    assert check_op(backend, "expand", arguments | rounded)[0].dtype == F32


@on_backends(SMALL_OP_BACKENDS)
@pytest.mark.parametrize("iters", [1, 2, 20])
def test_non_default_iters_and_eps(backend, rng, iters):
    arguments = make_hyper_arguments("enter", rng, dtype=F32)
    check_op(backend, "enter", arguments | {"iters": iters, "eps": 0.01, "norm_eps": 0.3})


@on_backends(SMALL_OP_BACKENDS)
def test_large_logits_do_not_overflow(backend, rng):
    arguments = make_hyper_arguments("split", rng)
    arguments["base"] = np.repeat(F32.type([0, 96]), [8, 16])
    comb = check_op(backend, "split", arguments)[2]
    np.testing.assert_allclose(comb.sum(-2), 1, atol=1e-5)


@on_backends(SMALL_OP_BACKENDS)
@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_expand_enter_is_bitwise_identical_to_unfused_ops(backend, rng, dtype):
    compare_with_unfused(backend, make_hyper_arguments("expand_enter", rng, width=300, dtype=dtype))


def compare_with_unfused(backend, arguments):
    """Also changes `arguments` into those of `enter` on the new streams."""
    fused = run_op(backend, "hyper.expand_enter", arguments)
    expand_arguments = {
        name: arguments.pop(name) for name in ("out", "streams", "post", "comb", "add")
    }
    streams = arguments["streams"] = backend.hyper.expand(**expand_arguments)
    for a, b in zip(fused, (streams, *backend.hyper.enter(**arguments)), strict=True):
        assert_bitwise_equal(a, b)


@on_backends(CUDA)
@pytest.mark.parametrize(
    ("tokens", "n", "width", "dtype", "format"),
    [
        (100, 4, 4096, BF16, "float32"),
        (1100, 4, 4096, BF16, "float32"),
        (300, 4, 1000, BF16, "bfloat16"),
        (131, 3, 2101, F16, "float16"),
        (150, 8, 130, F32, "float32"),
        (2, 2, 20_001, BF16, "float16"),
    ],
    ids=str,
)
def test_long_and_wide_streams(backend, rng, tokens, n, width, dtype, format):
    arguments = make_hyper_arguments("expand_enter", rng, (tokens,), n, width, dtype, format)
    check_op(
        backend, "expand", {k: arguments[k] for k in ("out", "streams", "post", "comb", "add")}
    )
    compare_with_unfused(backend, arguments)
    check_op(backend, "enter", arguments)


@on_backends(CUDA)
@pytest.mark.parametrize("op", ["expand_enter", "matmul_expand"])
def test_chunks_of_tokens(backend, rng, op):
    with force_kernel(hyper_scratch_bytes=1):
        check_op(backend, op, make_hyper_arguments(op, rng, (5, 9), 3, 50, F32))


@on_backends(CUDA)
@pytest.mark.parametrize("format", FORMATS)
def test_every_format_on_cuda(backend, rng, format):
    dtype = DTYPES[list(FORMATS).index(format) % 3]
    for op, tokens in (("matmul_expand", (1,)), ("enter", (3,))):
        check_op(backend, op, make_hyper_arguments(op, rng, tokens, 4, 288, dtype, format))


@on_backends(MLX_KERNELS, MLX_FALLBACK)
@pytest.mark.parametrize("op", ["enter", "matmul_expand"])
def test_every_format(backend, rng, op):
    for format in FORMATS:
        check_op(backend, op, make_hyper_arguments(op, rng, width=288, dtype=F32, format=format))


@on_backends(METAL)
@pytest.mark.parametrize("op", ["enter", "matmul_expand"])
@pytest.mark.parametrize("format", ["affine3-g128", "nvfp4"])
def test_quantized_weights_on_metal(backend, rng, op, format):
    check_op(backend, op, make_hyper_arguments(op, rng, width=288, dtype=F32, format=format))


@on_backends(SMALL_OP_BACKENDS)
def test_matmul_expand_with_many_tokens(backend, rng):
    check_op(backend, "matmul_expand", make_hyper_arguments("matmul_expand", rng, (50,)))


@on_backends(SMALL_OP_BACKENDS)
def test_invalid_arguments_raise(backend, rng):
    for op, changes, message in [
        ("repeat", {"n": 9}, "n must be from 1 to 8"),
        ("split", {"iters": 0}, "iters must be from 1"),
        ("split", {"eps": np.inf}, "eps must be from 0"),
        ("collapse", {"norm_weight": None, "norm_eps": 1e-5}, "given without norm_weight"),
        ("collapse", {"streams": np.zeros((3, 9, 64), F32)}, "n from 1 to 8"),
        ("enter", {"projection": np.zeros((24, 256), F32)}, "projection must be .*Projection"),
        ("enter", {"projection": make_projection(rng, (24, 128))}, r"shape \(24, 256\)"),
        ("enter", {"projection": make_projection(rng, (24, 256), bias=True)}, "has a bias"),
        ("expand_enter", {"projection": make_projection(rng, (2, 24, 256))}, "one matrix"),
        ("matmul_expand", {"projection": make_projection(rng, (32, 128))}, "has 32 rows"),
    ]:
        with pytest.raises((ValueError, TypeError), match=rf"\[hyper.{op}\] .*{message}"):
            run_op(backend, f"hyper.{op}", make_hyper_arguments(op, rng) | changes)


@pytest.mark.parametrize("magnitude", [1e-6, 1, 1e6])
def test_q8_0_converts_exactly(rng, magnitude):
    gguf = pytest.importorskip("gguf")
    quantization_type = gguf.GGMLQuantizationType.Q8_0
    blocks = gguf.quants.quantize(
        make_normal(rng, 2, 6, 96, dtype=F32) * magnitude, quantization_type
    )
    blocks[0, 0, 2] = 128  # -128, which the quantizer never produces.
    expected = gguf.quants.dequantize(blocks, quantization_type)
    np.testing.assert_array_equal(
        reference.dequantize(reference.Projection(**from_q8_0(blocks))), expected
    )
    np.testing.assert_array_equal(
        mlx_moe.dequantize(mlx_moe.hyper.from_q8_0(blocks[0, ::2])), expected[0, ::2]
    )
    np.testing.assert_array_equal(
        cuda_moe.dequantize(cuda_moe.hyper.from_q8_0(blocks[0, ::2])), expected[0, ::2]
    )
    with pytest.raises(ValueError, match="whole 34-byte blocks"):
        from_q8_0(blocks[..., 1:])


def randomize_parameters(rng, module):
    """Gives a torch module random parameters, and returns them."""
    arrays = [make_normal(rng, *p.shape, dtype=F32) / 4 for p in module.parameters()]
    for parameter, array in zip(module.parameters(), arrays, strict=True):
        parameter.copy_(torch.from_numpy(array))
    return arrays


@pytest.mark.parametrize(("n", "iters"), [(4, 20), (2, 3)])
@torch.no_grad()
def test_the_reference_matches_transformers(rng, n, iters):
    config = transformers.DeepseekV4Config(hidden_size=32, hc_mult=n, hc_sinkhorn_iters=iters)
    layer = v4.DeepseekV4DecoderLayer.__new__(v4.DeepseekV4DecoderLayer)
    torch.nn.Module.__init__(layer)  # Simple functions replace its attention and experts.
    layer.attn_hc, layer.ffn_hc = (v4.DeepseekV4HyperConnection(config) for _ in range(2))
    layer.input_layernorm, layer.post_attention_layernorm = map(v4.DeepseekV4RMSNorm, (32, 32))
    layer.self_attn = lambda hidden_states, **_: (hidden_states.flip(-1), None)
    layer.mlp = lambda hidden, **_: hidden * hidden
    head = v4.DeepseekV4HyperHead(config)

    def make_enter_arguments(connection, norm):
        fn, base, scale = randomize_parameters(rng, connection)
        named = {"projection": reference.Projection(fn), "scale": scale, "base": base}
        return named | {"norm_weight": randomize_parameters(rng, norm)[0], "iters": iters}

    x = make_normal(rng, 2, 3, n, 32, dtype=F32)
    _, y, _, *mixing = reference.hyper.enter(
        x, **make_enter_arguments(layer.attn_hc, layer.input_layernorm)
    )
    second = make_enter_arguments(layer.ffn_hc, layer.post_attention_layernorm)
    streams, _, y, _, *mixing = reference.hyper.expand_enter(y[..., ::-1], x, *mixing, **second)
    expected = reference.hyper.expand(y * y, streams, *mixing)
    assert_close(layer(torch.from_numpy(x)).numpy(), expected, F32)

    fn, base, scale = randomize_parameters(rng, head)
    mix = head.input_norm(torch.from_numpy(x).flatten(2)).numpy() @ fn.T
    expected = reference.hyper.collapse(x, reference.hyper.head_weights(mix, scale, base))
    assert_close(head(torch.from_numpy(x)).numpy(), expected, F32)


def test_the_reference_matches_mlx_lm(rng):
    settings = {"hc_mult": 4, "hc_sinkhorn_iters": 20, "hc_eps": 1e-6, "rms_norm_eps": 1e-6}
    upstream = deepseek_v41.HyperConnection(SimpleNamespace(hidden_size=64, **settings))
    arguments = make_hyper_arguments("enter", rng, (2, 3), dtype=F32, without=["norm_weight"])
    upstream.fn, upstream.scale, upstream.base = map(
        mx.array, (arguments["projection"].weight, arguments["scale"], arguments["base"])
    )
    y, _, *parts = reference.hyper.enter(**arguments)
    expected = (*parts, y, reference.hyper.expand(y, arguments["streams"], *parts[1:]))
    with mx.stream(mx.cpu):
        coefficients = upstream(streams := mx.array(arguments["streams"]))
        collapsed = deepseek_v41._collapse(streams, mx.array(arguments["weights"]))
        results = (
            *coefficients,
            collapsed,
            deepseek_v41._expand(collapsed, streams, *coefficients[1:]),
        )
    for actual, expected_output in zip(results, expected, strict=True):
        assert_close(np.array(actual), expected_output, F32)
