"""GPTQ zero points, encoded as each producer's source does, decode exactly or are rejected."""

import itertools
import json

import numpy as np
import pytest
from support.expert_files import write_safetensors
from support.quantized_checkpoints import Gptq, pack_codes

import cuda_moe
from moe_core.dialects import dialect_of

every_bit_width = pytest.mark.parametrize("bits", [2, 3, 4, 8])


def encode_fieldwise(zeros, bits):
    return pack_codes((zeros - 1) % 2**bits, bits)


def encode_wordwise(zeros, bits):
    offsets = pack_codes(np.ones_like(zeros), bits).view(np.uint32)
    if bits == 3:  # The constants of the first and third words were swapped.
        offsets = offsets.reshape(-1, 3)[:, ::-1].reshape(offsets.shape)
    return (pack_codes(zeros, bits).view(np.uint32) - offsets).view(np.int32)


def encode_auto_gptq(zeros, bits):
    """AutoGPTQ ORs unmasked 32-bit values into a word. At 3 bits, only fields 0 to 9 may be 0."""
    words = encode_fieldwise(zeros, bits).view(np.uint32)
    for row, column in np.argwhere(zeros == 0).tolist():
        word, shift = divmod(column * bits, 32)
        words[row, word] |= (0xFFFFFFFF << shift) & 0xFFFFFFFF
    return words.view(np.int32)


def decode_zeros(qzeros, bits, quantizer=None, **settings):
    tensors = {
        "qweight": np.zeros((2 * bits, 64), np.int32),
        "qzeros": qzeros,
        "scales": np.ones((2, 64), np.float16),
    }
    settings |= {"quant_method": "gptq", "group_size": 32, "meta": {"quantizer": quantizer}}
    return -dialect_of({"quantization_config": settings}).convert(tensors).biases.T


@pytest.fixture
def zeros(rng, bits):
    zeros = rng.integers(0, 2**bits, (2, 64))
    zeros[:, 0] = 0
    return zeros


@every_bit_width
@pytest.mark.parametrize(
    ("quantizer", "wordwise_bit_widths"),
    [
        ("gptqmodel:0.9.0", (2, 3, 4, 8)),
        (["optimum:1.24.0", "gptqmodel:2.2.0"], (2, 3, 4, 8)),
        (["gptqmodel:4.0.0-dev", "gptqmodel:6.0.3"], (2, 3, 4, 8)),
        (["gptqmodel:7.0.0"], (2, 4, 8)),
        (["gptqmodel:7.7.0"], (2, 4, 8)),
        (["gptqmodel:7.8.0+cu130"], ()),
        (["gptqmodel:7.15.0"], ()),
    ],
    ids=str,
)
def test_gptqmodel_zeros_decode_exactly(zeros, bits, quantizer, wordwise_bit_widths):
    encode = encode_wordwise if bits in wordwise_bit_widths else encode_fieldwise
    np.testing.assert_array_equal(decode_zeros(encode(zeros, bits), bits, quantizer), zeros)


@every_bit_width
def test_v2_zeros_decode_exactly(zeros, bits):
    actual = decode_zeros(
        pack_codes(zeros, bits), bits, "gptqmodel:2.2.0", checkpoint_format="gptq_v2"
    )
    np.testing.assert_array_equal(actual, zeros)


@every_bit_width
def test_auto_gptq_zeros_are_rejected_only_after_an_underflow(zeros, bits):
    zeros = np.maximum(zeros, 1)
    np.testing.assert_array_equal(decode_zeros(encode_auto_gptq(zeros, bits), bits), zeros)
    zeros[1, 1] = 0
    with pytest.raises(ValueError, match=r"qzeros is ambiguous: .* underflowed"):
        decode_zeros(encode_auto_gptq(zeros, bits), bits)


@pytest.mark.parametrize(
    ("bits", "quantizer"),
    [
        (4, ["gptqmodel:6.0.3", "gptqmodel:7.9.0"]),
        (4, ["gptqmodel:7.8.0.dev0"]),
        (3, ["gptqmodel:7.0.0-dev"]),
        (4, ["gptqmodel:unknown"]),
    ],
    ids=str,
)
def test_an_ambiguous_producer_is_rejected(zeros, bits, quantizer):
    with pytest.raises(ValueError, match="qzeros is ambiguous"):
        decode_zeros(encode_wordwise(zeros, bits), bits, quantizer)


@every_bit_width
@pytest.mark.parametrize("encode", [encode_fieldwise, encode_wordwise, pack_codes])
def test_symmetric_zeros_are_the_middle_code_in_any_encoding(bits, encode):
    zeros = np.full((2, 64), 2 ** (bits - 1))
    np.testing.assert_array_equal(decode_zeros(encode(zeros, bits), bits, sym=True), zeros)
    zeros[1, 5] += 1
    with pytest.raises(ValueError, match="sym is true, but qzeros is not"):
        decode_zeros(encode(zeros, bits), bits, sym=True)


@pytest.mark.parametrize(
    ("quantizer", "symmetric", "suffix", "cause"),
    [
        (None, False, "qzeros", "qzeros is ambiguous"),
        (["gptqmodel:6.0.3", "gptqmodel:7.9.0"], False, "qzeros", "qzeros is ambiguous"),
        ("gptqmodel:7.9.0", False, "qzeros", None),
        ("gptqmodel:7.9.0", True, "qzeros", "sym is true"),
        (None, True, "g_idx", "g_idx does not hold consecutive groups"),
    ],
    ids=str,
)
def test_a_store_checks_every_expert_when_it_opens(
    tmp_path, rng, quantizer, symmetric, suffix, cause
):
    writer = Gptq(symmetric=symmetric)
    tensors = {
        f"model.layers.{layer}.mlp.experts.{expert}.{role}_proj.{suffix}": tensor
        for layer, expert, role in itertools.product(range(2), range(3), ("gate", "up", "down"))
        for suffix, tensor in writer.make_layer(rng, 32, 32)[0].items()
    }
    settings = writer.config | {"meta": {"quantizer": quantizer}}
    config = {"model_type": "qwen3_moe", "quantization_config": settings}
    (tmp_path / "config.json").write_text(json.dumps(config))

    def open_store():
        write_safetensors(tmp_path / "model.safetensors", tensors)
        return cuda_moe.ExpertStore(tmp_path, "1MB", device="cpu")

    assert open_store().layers == [0, 1]
    tensors[f"model.layers.1.mlp.experts.2.up_proj.{suffix}"].flat[0] |= 0xF  # A zero point of 0.
    if cause:
        with pytest.raises(ValueError, match=rf"layers\.1\..*up_proj: {cause}"):
            open_store()
    else:
        assert open_store().layers == [0, 1]
