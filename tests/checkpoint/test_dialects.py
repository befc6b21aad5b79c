"""Each converter against the definition of its format."""

import json

import ml_dtypes
import mlx.core as mx
import numpy as np
import pytest
from support.quantized_checkpoints import (
    Awq,
    DeepseekFp4,
    Fp8,
    GptOss,
    Gptq,
    Int8,
    ModelOpt,
    Packed,
    PackedMxfp4,
    PackedNvfp4,
    pack_codes,
)

from mlx_moe.weights import to_numpy
from moe_core import QUANTIZED_FORMATS
from moe_core.dialects import dialect_of, read_config
from moe_core.reference import dequantize

WRITERS = [
    *(Awq(group_size=size) for size in (32, 128, -1)),
    *(Gptq(bits, 64, symmetric) for bits in (2, 3, 4, 8) for symmetric in (False, True)),
    *(Gptq(group_size=size, version="gptq_v2") for size in (96, 256, -1)),
    *(Packed(bits, 128, symmetric) for bits in (2, 3, 4, 5, 6, 8) for symmetric in (False, True)),
    Packed(8, -1, True, ml_dtypes.bfloat16),
    ModelOpt(),
    PackedNvfp4(),
    GptOss(),
    PackedMxfp4(),
    Int8(8, -1, True),
    Int8(8, 64),
    *(Fp8(block_shape) for block_shape in ((128, 128), (24, 64), (1, 32), (1, -1), (-1, -1))),
    Fp8(suffix="weight_scale", scale_dtype=ml_dtypes.bfloat16),
    *(Fp8((32, n), "scale", ml_dtypes.float8_e8m0fnu) for n in (32, 128)),
    DeepseekFp4(),
]


def make_dialect(writer, **changes):
    return dialect_of({"quantization_config": writer.config | changes})


@pytest.mark.parametrize("writer", WRITERS, ids=str)
@pytest.mark.parametrize("input_dims", [384, 192])  # 192 ends in a partial group of 128.
def test_conversion_is_lossless(writer, input_dims, rng):
    layers = [writer.make_layer(rng, 32, input_dims) for _ in range(3)]
    for tensors, _ in layers:
        tensors["bias"] = rng.normal(size=32).astype(np.float16)
    stacked = {name: np.stack([tensors[name] for tensors, _ in layers]) for name in layers[0][0]}
    rounding = 2**-24 if isinstance(writer, ModelOpt) else 0  # The global scale is float32.
    for tensors, weights in (layers[0], (stacked, np.stack([w for _, w in layers]))):
        projection = make_dialect(writer).convert(tensors, input_dims)
        np.testing.assert_allclose(dequantize(projection), weights, rtol=rounding, atol=0)
        assert projection.bias is tensors["bias"]
        assert projection.format.is_quantized


@pytest.mark.parametrize(
    ("writer", "input_dims"),
    [
        (Gptq(activation_order=True), 96),
        (Gptq(3, 64, True, activation_order=True), 160),
        (Packed(activation_order=True), 96),
        (Awq(group_size=48), 96),
        (Packed(3, 16), 80),
        (Gptq(group_size=-1), 40),
        (Fp8(scale_dtype=ml_dtypes.bfloat16), 136),
    ],
    ids=str,
)
def test_a_layer_that_no_format_holds_is_decoded_exactly(writer, input_dims, rng):
    tensors, weights = writer.make_layer(rng, 32, input_dims)
    with pytest.warns(UserWarning, match="decoded to float32"):
        projection = make_dialect(writer).convert(tensors)
    np.testing.assert_array_equal(projection.weight, weights)


@pytest.mark.parametrize("has_indices", [False, True])
@pytest.mark.parametrize(("bits", "outputs"), [(4, 1), (8, 1), (4, 12), (3, 8)])
def test_gptq_layers_with_fewer_outputs_than_a_word(bits, outputs, has_indices, rng):
    writer = Gptq(bits, 64, True)
    tensors, weights = writer.make_layer(rng, outputs, 128)
    if not has_indices:
        del tensors["g_idx"]
    for word_count in (outputs * bits // 32, -(-outputs * bits // 32)):  # Truncated or padded.
        layer = tensors | {"qzeros": tensors["qzeros"][:, :word_count]}
        np.testing.assert_array_equal(dequantize(make_dialect(writer).convert(layer)), weights)


@pytest.mark.parametrize(
    ("packing", "writer"),
    [
        ("auto_round:auto_gptq", Gptq(8, 64)),
        ("auto_round", Gptq(2, 32, version="gptq_v2")),
        ("auto_round:gptqmodel", Gptq(4, 128, version="gptq_v2")),
        ("auto_round:auto_awq", Awq(group_size=64)),
        ("auto_round:llm_compressor", PackedNvfp4()),
    ],
    ids=str,
)
def test_auto_round_layers_may_override_the_settings(packing, writer, rng):
    tensors, weights = writer.make_layer(rng, 32, 256)
    tensors.pop("g_idx", None)
    override = {key: writer.config[key] for key in writer.config.keys() & {"bits", "group_size"}}
    extra = {"a.b": override | {"sym": False}, "a.gate": {"bits": 16, "data_type": "fp"}}
    settings = {"bits": 4, "group_size": 128, "sym": True, "extra_config": extra}
    settings |= {"quant_method": "auto-round", "packing_format": packing}
    projection = dialect_of({"quantization_config": settings}).convert(tensors)
    np.testing.assert_allclose(dequantize(projection), weights, rtol=2**-24, atol=0)


def test_modelopt_block_scales_have_four_axes(rng):
    tensors, weights = Fp8(suffix="weight_scale").make_layer(rng, 160, 256)
    tensors["weight_scale"] = tensors["weight_scale"][:, None, :, None]
    dialect = make_dialect(ModelOpt(), quant_algo="FP8_PB_WO")
    np.testing.assert_array_equal(dequantize(dialect.convert(tensors)), weights)


def test_schemes_with_equal_shapes_need_the_input_size(rng):
    groups = {
        str(w): w.config["config_groups"]["group_0"]
        for w in (Packed(4, 128, True), Packed(8, 64, True))
    }
    dialect = make_dialect(Packed(), config_groups=groups)
    tensors, weights = Packed(8, 64, True).make_layer(rng, 32, 128)
    np.testing.assert_array_equal(dequantize(dialect.convert(tensors)), weights)
    del tensors["weight_shape"]
    np.testing.assert_array_equal(dequantize(dialect.convert(tensors, 128)), weights)
    with pytest.raises(ValueError, match="more than one scheme"):
        dialect.convert(tensors)


def test_a_large_awq_layer_is_converted_in_blocks(rng):
    tensors, weights = Awq().make_layer(rng, 1000, 2208)  # Two full blocks and a partial one.
    stored = tensors["qweight"].copy()
    np.testing.assert_array_equal(dequantize(make_dialect(Awq()).convert(tensors)), weights)
    np.testing.assert_array_equal(tensors["qweight"], stored)


@pytest.mark.parametrize(
    ("writer", "views"),
    [
        (Awq(), set()),
        (Gptq(), set()),
        (Packed(), {"weight", "scales"}),
        (Packed(group_size=256), {"weight"}),
        (ModelOpt(), {"weight", "scales"}),
        (PackedNvfp4(), {"weight", "scales"}),
        (GptOss(), {"weight", "scales"}),
    ],
    ids=lambda value: str(sorted(value) if isinstance(value, set) else value),
)
def test_memory_is_shared_exactly_where_the_layout_is_unchanged(writer, views, rng):
    tensors, _ = writer.make_layer(rng, 32, 256)
    for name, array in make_dialect(writer).convert(tensors).arrays.items():
        sources = [t for t in tensors.values() if np.shares_memory(t, array)]
        assert [t.tobytes() for t in sources] == [array.tobytes()] * (name in views)
        assert array.flags.c_contiguous


@pytest.mark.parametrize("format", [f for f in QUANTIZED_FORMATS if f.is_mlx_native], ids=str)
def test_mlx_layers_have_their_own_formats(format, rng):
    arrays = mx.quantize(mx.array(rng.normal(size=(2, 4, 128))), **format.keywords)
    tensors = dict(zip(("weight", "scales", "biases"), map(to_numpy, arrays), strict=False))
    mixed = dialect_of({"quantization": {"bits": 4, "group_size": 64, "a.b": format.keywords}})
    for projection in (mixed.convert(tensors, 128), mixed.convert(tensors, layer="a.b")):
        assert projection.format == format
        assert all(np.shares_memory(projection.arrays[name], t) for name, t in tensors.items())
    expected = mx.dequantize(*arrays, **format.keywords, dtype=mx.float32)
    np.testing.assert_allclose(dequantize(projection), expected, atol=1e-6)


@pytest.mark.parametrize("writer", [Awq(), Gptq(), Packed(), ModelOpt(), GptOss()], ids=str)
def test_a_layer_may_be_left_unquantized(writer):
    weight = np.ones((3, 5), ml_dtypes.bfloat16)
    assert make_dialect(writer).convert({"weight": weight}).weight is weight


def test_a_tensor_beside_an_unquantized_weight_is_rejected():
    tensors = dict.fromkeys(("weight", "biases"), np.ones((3, 5), np.float32))
    with pytest.raises(ValueError, match=r"a\.b: its tensor biases is not part"):
        dialect_of({"quantization": {"bits": 4}}).convert(tensors, layer="a.b")


def test_gptq_layers_may_override_the_settings(rng):
    tensors, weights = Gptq(8, 64).make_layer(rng, 32, 128)
    mixed = make_dialect(Gptq(4, 128, True), dynamic={"+:.*": {"bits": 8, "sym": False}})
    np.testing.assert_array_equal(dequantize(mixed.convert(tensors)), weights)


def test_tensors_are_grouped_into_layers():
    names = ["a.weight", "a.scale", "a.input_scale", "b.weight", "router.scale", "sinks"]
    expected = {"a": {"weight": "a.weight", "weight_scale": "a.scale"}}
    assert make_dialect(Fp8()).group_quantized_layers(names) == expected


def test_the_dialect_is_read_from_a_directory(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    assert dialect_of(read_config(tmp_path)).name == "unquantized"
    modelopt_config = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "NVFP4"}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(modelopt_config))
    assert dialect_of(read_config(tmp_path)).name == "modelopt"
    assert dialect_of({"text_config": {"quantization_config": Awq().config}}).name == "awq"


def make_packed_config(**changes):
    config = Packed().config
    config["config_groups"]["group_0"]["weights"].update(changes)
    return config


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quant_method": "fp8", "weight_block_size": [128, 0]}, "weight_block_size"),
        ({"quant_method": "auto-round", "packing_format": "mlx"}, "'mlx'"),
        (ModelOpt().config | {"quantized_layers": {"a.b": {"quant_algo": "INT4"}}}, "a.b: .*INT4"),
        ({"quant_method": "bitsandbytes"}, "'bitsandbytes'"),
        (Gptq(version="marlin").config, "'marlin'"),
        (Awq().config | {"version": "GEMV"}, "'gemv'"),
        (ModelOpt().config | {"quant_algo": "NVFP4_AWQ"}, "'NVFP4_AWQ'"),
        (Packed().config | {"format": "marlin-24"}, "'marlin-24'"),
        (Packed().config | {"transform_config": {"config_groups": {}}}, "rotations"),
        (Packed().config | {"sparsity_config": {"format": "sparse-bitmask"}}, "'sparse-bitmask'"),
        (make_packed_config(num_bits=7), "num_bits 7"),
        (make_packed_config(strategy="token"), "'token'"),
    ],
)
def test_unsupported_checkpoints_are_rejected_with_the_cause(config, cause):
    with pytest.raises(ValueError, match=rf"^\[checkpoint\] .*{cause}"):
        dialect_of({"quantization_config": config})


@pytest.mark.parametrize(
    ("writer", "changes", "cause"),
    [
        (Gptq(), {"g_idx": np.arange(96, dtype=np.int32) % 3}, "activation order"),
        (Packed(), {"weight_g_idx": np.arange(96, dtype=np.int32) % 4}, "indices from 0 to 2"),
        (Gptq(symmetric=True), {"qzeros": pack_codes(np.full((3, 32), 5), 4)}, "sym is true"),
        (Gptq(), {"weight": np.ones((32, 96), np.float16)}, "tensor weight is not part"),
        (PackedMxfp4(), {"weight_zero_point": np.ones((32, 3))}, "weight_zero_point is not part"),
        (Packed(), {"weight_global_scale": np.ones(1)}, "weight_global_scale is not part"),
        (Packed(), {"weight_zero_point": None}, "no weight_zero_point"),
        (Gptq(activation_order=True), {"g_idx": None}, "no g_idx"),
        (Gptq(), {"qzeros": np.zeros((3, 0), np.int32)}, "qzeros .* does not match"),
        (Fp8(), {"weight_scale_inv": np.ones((2, 2), np.float32)}, "scales has shape"),
        (Fp8(), {"weight": np.zeros((32, 96), ml_dtypes.float8_e5m2)}, "float8_e5m2"),
        (Fp8(), {"scale_inv": np.ones((1, 1), np.float32)}, "two of the names"),
        (Packed(3), {"weight_packed": np.zeros((32, 10), np.int32)}, "unpadded"),
        (Awq(), {"qzeros": None}, "no qzeros"),
        (Awq(), {"scales": np.ones((1, 32), np.float16)}, "scales has shape"),
        (
            ModelOpt(),
            {"weight": np.zeros((32, 96), ml_dtypes.float8_e4m3fn)},
            "weight_scale must be",
        ),
        (ModelOpt(), {"weight_scale_2": np.ones(2, np.float32)}, "one value per matrix"),
    ],
)
def test_unsupported_layers_are_rejected_with_the_cause(writer, changes, cause, rng):
    tensors = {
        n: t for n, t in (writer.make_layer(rng, 32, 96)[0] | changes).items() if t is not None
    }
    with pytest.raises(ValueError, match=rf"^\[checkpoint\] .* a\.b: .*{cause}"):
        make_dialect(writer).convert(tensors, layer="a.b")
