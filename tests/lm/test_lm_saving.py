"""A model saved through mlx-lm loads again with the same logits, or the save changes nothing."""

import errno
import json
from functools import partial
from types import SimpleNamespace

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx_lm import utils
from mlx_lm.tuner.utils import linear_to_lora_layers
from mlx_lm.utils import save, save_model  # Bound before mlx_moe installs its hooks, as in scripts.
from support.quantized_checkpoints import (
    MODEL_WRITERS,
    Awq,
    ModelOpt,
    rewrite_experts,
    to_mixtral_names,
    write_quantized_checkpoint,
)
from support.tiny_mlx_models import (
    MODEL_TYPES,
    NEEDS_METAL,
    make_tiny_config,
    make_tiny_model,
    save_tiny_model,
)

import mlx_moe
from mlx_moe.lm.modules.linear import FusedQuantizedLinear

LORA = {"rank": 2, "scale": 1.0, "dropout": 0.0, "keys": ["self_attn.q_proj"]}


def compute_logits(model):
    mx.eval(logits := model(mx.array([[1, 5, 9]])))
    return logits


def load_logits(directory, **options):
    return compute_logits(mlx_moe.load(directory, **options)[0])


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def save_quantized(directory, writer, rng):
    source = save_tiny_model(directory, "mixtral", dtype=mx.float16)
    rewrite_experts(source, "switch_mlp.", to_mixtral_names)
    return next(write_quantized_checkpoint(source, writer, rng))


@pytest.fixture
def source(tmp_path):
    return save_tiny_model(tmp_path / "source", "qwen3_moe")


@pytest.mark.parametrize("writer", MODEL_WRITERS, ids=str)
def test_every_dialect_round_trips(tmp_path, rng, writer):
    source = save_quantized(tmp_path / "source", writer, rng)
    model, tokenizer, config = mlx_moe.load(source, return_config=True)
    expected = compute_logits(model)
    save(tmp_path / "saved", source, model, tokenizer, config)
    for memory in (None, "1MB"):
        assert mx.array_equal(load_logits(tmp_path / "saved", memory=memory), expected)


@pytest.mark.parametrize("writer", [Awq(), ModelOpt()], ids=str)
def test_dense_layers_that_mlx_cannot_run_are_replaced_on_any_device(
    tmp_path, rng, writer, monkeypatch
):
    source = save_quantized(tmp_path / "source", writer, rng)
    save(source, source, *mlx_moe.load(source, return_config=True))
    monkeypatch.setattr("mlx_moe.lm.patching.CPU_REPLACEMENTS", ())  # As on a GPU.
    assert type(mlx_moe.load(source)[0].layers[0].self_attn.q_proj) is FusedQuantizedLinear


@pytest.mark.parametrize("model_type", sorted({*MODEL_TYPES} - NEEDS_METAL))
def test_every_architecture_passes_the_reload_check(tmp_path, model_type):
    model = make_tiny_model(model_type)
    vars(model)["_moe_is_lazy"] = False  # As `load` marks it.
    mlx_moe.patch(nn.Module())
    (tmp_path / "config.json").write_text(json.dumps(make_tiny_config(model_type)))
    save_model(tmp_path, model)
    assert (tmp_path / "model.safetensors").exists()


@pytest.mark.parametrize("bits", [None, 4])
def test_lazy_model_saves_into_its_sharded_source(source, monkeypatch, bits):
    def split_weights(weights, step):
        items = sorted(weights.items())[::step]
        return [dict(items[start : start + 8]) for start in range(0, len(items), 8)]

    monkeypatch.setattr(utils, "make_shards", partial(split_weights, step=1))
    save_model(source, mlx_moe.load(source)[0])
    expected = load_logits(source, bits=bits)
    # The first shard to be written now replaces a file whose tensors are still unread.
    monkeypatch.setattr(utils, "make_shards", partial(split_weights, step=-1))
    save(source, source, *mlx_moe.load(source, bits=bits, lazy=True, return_config=True))
    assert mx.array_equal(load_logits(source), expected)
    assert mx.allclose(compute_logits(utils.load(source)[0]), expected, atol=1e-4)


@pytest.mark.parametrize("function", ["save", "save_model", "save_weights"])
@pytest.mark.parametrize("cause", ["bits", "dialect", "adapter", "streamed"])
def test_unloadable_save_raises_before_writing(tmp_path, source, rng, function, cause):
    if cause == "dialect":
        source = save_quantized(tmp_path / "awq", Awq(), rng)
    options = {"bits": {"bits": 4}, "streamed": {"memory": "1MB"}}.get(cause, {})
    model, tokenizer = mlx_moe.load(source, **options)
    if cause == "adapter":
        linear_to_lora_layers(model, 1, LORA)
    stored_config = json.loads((source / "config.json").read_text())
    files, expected = read_files(tmp_path), compute_logits(model)
    with pytest.raises(ValueError, match=r"\[save\]|cannot be saved"):
        {
            "save": lambda: save(tmp_path / "saved", source, model, tokenizer, stored_config),
            "save_model": lambda: save_model(source, model, donate_model=True),
            "save_weights": lambda: model.save_weights(str(source / "model.safetensors")),
        }[function]()
    assert read_files(tmp_path) == files
    assert mx.array_equal(compute_logits(model), expected)


def test_submodule_of_streamed_model_is_not_saved(tmp_path, source):
    model, _ = mlx_moe.load(source, memory="1MB")
    with pytest.raises(ValueError, match="cannot be saved"):
        model.layers[0].save_weights(str(tmp_path / "layer.npz"))


def test_pipeline_stage_is_not_saved(tmp_path):
    model, _ = mlx_moe.load(save_tiny_model(tmp_path / "source", "deepseek_v3"))
    model.model.pipeline(SimpleNamespace(rank=lambda: 0, size=lambda: 2))
    with pytest.raises(ValueError, match="sharded"):
        save_model(tmp_path / "saved", model)


def test_tensor_that_sanitize_would_corrupt_is_not_saved(tmp_path):
    changes = {"norm_head": True, "tie_word_embeddings": False}
    model, _ = mlx_moe.load(save_tiny_model(tmp_path / "source", "bailing_moe", **changes), bits=4)
    with pytest.raises(ValueError, match=r"would change or drop lm_head\.weight"):
        save_model(tmp_path / "saved", model)


def test_full_disk_keeps_the_directory_and_the_model(source, monkeypatch):
    def raise_disk_full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    model, tokenizer, config = mlx_moe.load(source, bits=4, return_config=True)
    files, expected = read_files(source), compute_logits(model)
    monkeypatch.setattr(utils, "save_config", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        save(source, source, model, tokenizer, config)
    assert read_files(source) == files
    assert mx.array_equal(compute_logits(model), expected)


@pytest.mark.parametrize("name", ["weights.npz", "weights.safetensors", "model.safetensors"])
def test_save_weights_round_trips(source, name):
    model, _ = mlx_moe.load(source, lazy=True)
    model.lm_head.weight *= 2
    model.save_weights(str(source / name))
    reloaded_model = mlx_moe.load(source)[0].load_weights(str(source / name))
    assert mx.array_equal(compute_logits(reloaded_model), compute_logits(model))


def test_save_weights_adds_no_file_that_loaders_would_mix_in(source):
    with pytest.raises(ValueError, match="would mix"):
        mlx_moe.load(source)[0].save_weights(str(source / "model-tuned.safetensors"))


def test_other_models_are_saved_by_mlx_lm_alone(source):
    mlx_moe.load(source)
    save_model(source, make_tiny_model("mixtral"))
    assert any("block_sparse_moe" in name for name in mx.load(source / "model.safetensors"))


@pytest.mark.parametrize("operation", ["dequantize", "fuse", "dora"])
def test_global_scales_are_never_dropped(tmp_path, rng, operation):
    model, _ = mlx_moe.load(save_quantized(tmp_path / "source", ModelOpt(), rng))
    if operation == "fuse":
        linear_to_lora_layers(model, 1, LORA)
    with pytest.raises(ValueError, match="global_scale"):
        {
            "dequantize": lambda: utils.dequantize_model(model),
            "fuse": lambda: model.layers[-1].self_attn.q_proj.fuse(),
            "dora": lambda: linear_to_lora_layers(model, 1, LORA, use_dora=True),
        }[operation]()
