"""Other libraries' checkpoints under mlx-lm, against the same weights stored unquantized."""

import json
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import ml_dtypes
import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
import torch
import transformers
from mlx_lm import utils
from support.quantized_checkpoints import (
    MODEL_WRITERS,
    Awq,
    Gptq,
    ModelOpt,
    Packed,
    save_tensors,
    write_quantized_checkpoint,
)
from support.tiny_transformers import one_thread, save_checkpoint  # noqa: F401

import mlx_moe
from mlx_moe.lm.loading.footprint import compute_footprint
from moe_core.checkpoint.index import index_safetensors
from moe_core.dialects import dialect_of
from moe_core.offload.footprint import Footprint

TOKENS = mx.array([[1, 5, 9, 2, 7, 3]])


def save_quantized(tmp_path, writer, rng, model_type="qwen3_moe", dtype=torch.float32, **options):
    source = save_checkpoint(tmp_path / "model", model_type, dtype)
    return write_quantized_checkpoint(source, writer, rng, **options)


pytestmark = pytest.mark.filterwarnings("error:Replaced")  # No layer may be skipped.


def load_model(directory):
    return mlx_moe.load(directory)[0]


def assert_same_logits(model, plain):
    np.testing.assert_allclose(model(TOKENS), utils.load_model(plain)[0](TOKENS), atol=1e-4)


@pytest.mark.parametrize("writer", MODEL_WRITERS, ids=str)
def test_each_format_runs_quantized_and_without_loss(writer, tmp_path, rng):
    quantized, plain = save_quantized(tmp_path, writer, rng)
    model = load_model(quantized)
    assert_same_logits(model, plain)
    layer = model.layers[0]
    assert (
        layer.mlp.switch_mlp.up_proj.weight.dtype
        == layer.self_attn.q_proj.weight.dtype
        == mx.uint32
    )


@pytest.mark.parametrize("writer", [Awq(), ModelOpt()], ids=str)
@pytest.mark.parametrize(
    "model_type", ["deepseek_v3", "glm4_moe", "mixtral", "qwen2_moe", "qwen3_5_moe", "qwen3_next"]
)
def test_sanitize_renames_and_reshapes_converted_tensors(model_type, writer, tmp_path, rng):
    quantized, plain = save_quantized(tmp_path, writer, rng, model_type)
    if model_type == "qwen3_5_moe":  # mlx-lm reads its experts only stacked.
        upstream = transformers.AutoModelForCausalLM.from_pretrained(plain)
        save_tensors(
            plain, {name: tensor.numpy() for name, tensor in upstream.state_dict().items()}
        )
    assert_same_logits(load_model(quantized), plain)


@pytest.mark.parametrize(
    ("writer", "dtype"),
    [
        (Awq(), "float16"),
        (Packed(scale_dtype=ml_dtypes.bfloat16), "bfloat16"),
        (ModelOpt(), "bfloat16"),
    ],
    ids=str,
)
def test_activations_keep_their_dtype(writer, dtype, tmp_path, rng):
    quantized, _ = save_quantized(tmp_path, writer, rng, "deepseek_v3", getattr(torch, dtype))
    assert load_model(quantized)(TOKENS).dtype == getattr(mx, dtype)


def test_whole_projections_may_be_unquantized(tmp_path, rng):
    quantized, plain = save_quantized(
        tmp_path, Awq(), rng, skip_pattern="embed|down_proj|self_attn"
    )
    model = load_model(quantized)
    assert_same_logits(model, plain)
    assert isinstance(model.lm_head, nn.QuantizedLinear)


def test_a_single_unquantized_expert_is_rejected(tmp_path, rng):
    quantized, _ = save_quantized(tmp_path, Awq(), rng, skip_pattern=r"embed|experts\.3\.")
    with pytest.raises(OSError, match=r"stores experts 0 and 3 of .* differently"):
        load_model(quantized)


def test_biases_of_zeros_that_the_model_lacks_are_dropped(tmp_path, rng):
    quantized, plain = save_quantized(tmp_path, Gptq(), rng)
    tensors = mx.load(str(quantized / "model.safetensors"))
    layers = [name.removesuffix("scales") for name in tensors if name.endswith(".scales")]
    save_tensors(quantized, tensors | {f"{layer}bias": mx.zeros(64) for layer in layers})
    assert_same_logits(load_model(quantized), plain)


@pytest.mark.parametrize("writer", [Awq(), Gptq(), Packed(4, 32, True), ModelOpt()], ids=str)
def test_the_footprint_is_the_converted_size(writer, tmp_path, rng):
    quantized, _ = save_quantized(tmp_path, writer, rng)
    dialect = dialect_of({"quantization_config": writer.config})
    expected = Footprint.from_tensors(index_safetensors(quantized), dialect, None, 1)
    assert expected == pytest.approx(compute_footprint(load_model(quantized), 1, 0), rel=0.01)


def test_unused_tensors_are_neither_counted_nor_converted(tmp_path, rng, monkeypatch):
    quantized, plain = save_quantized(tmp_path, Awq(), rng, "qwen3_next")
    size = int(sum(compute_footprint(load_model(quantized), 1, 0)))
    unused = {"mtp.fc.weight": mx.ones(size), "mtp.without_scales.qweight": mx.ones(8, mx.int32)}
    mx.eval(tensors := mx.load(quantized / "model.safetensors"))
    save_tensors(quantized, tensors | unused)
    monkeypatch.setattr("moe_core.offload.footprint._MIN_SPARE_BYTES", 0)
    for free_bytes, is_streamed in (2 * size, False), (size, True):
        monkeypatch.setattr(
            "mlx_moe.lm.loading.loader._get_free_bytes", Mock(return_value=free_bytes)
        )
        assert_same_logits(model := load_model(quantized), plain)
        assert (model.expert_store is not None) == is_streamed


def test_a_config_with_too_few_layers_is_rejected(tmp_path, rng):
    quantized, _ = save_quantized(tmp_path, Awq(), rng)
    path = quantized / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"num_hidden_layers": 1}))
    with pytest.raises(ValueError, match=r"does not consume model\.layers\.1\."):
        load_model(quantized)


def test_threads_may_load_different_checkpoints(tmp_path, rng):
    directories, names = [*save_quantized(tmp_path, Awq(), rng)], dict(vars(utils))
    with ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(
            lambda directory: np.array(load_model(directory)(TOKENS)), 4 * directories
        )
    np.testing.assert_allclose(others, 7 * [first], atol=1e-4)
    assert vars(utils) == names
