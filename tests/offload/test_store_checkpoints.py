"""Which tensors of a checkpoint an `ExpertStore` uses, ignores or rejects."""

import json

import numpy as np
import pytest
import torch
from support.expert_files import write_safetensors
from support.optional_mlx import mlx_moe
from support.quantized_checkpoints import ModelOpt
from support.tiny_transformers import one_thread, save_checkpoint  # noqa: F401

import cuda_moe
from cuda_moe.hf.modules.experts import get_weights

BLOCK = "model.layers.0.mlp.experts"


@pytest.fixture
def tensors(rng):
    return {
        f"{BLOCK}.{expert}.{role}_proj.{suffix}": tensor
        for expert in range(4)
        for role in ("gate", "up", "down")
        for suffix, tensor in ModelOpt().make_layer(rng, 32, 32)[0].items()
    }


def open_store(directory, tensors):
    config = {"model_type": "qwen3_moe", "num_hidden_layers": 1, "num_experts": 4}
    config["quantization_config"] = ModelOpt().config
    (directory / "config.json").write_text(json.dumps(config))
    write_safetensors(directory / "model.safetensors", tensors)
    return cuda_moe.ExpertStore(directory, "1MB", device="cpu")


def run_every_expert(experts, expert_count=4, hidden=32):
    x = torch.linspace(-1, 1, hidden)[None]
    return cuda_moe.expert_outputs(x, torch.arange(expert_count)[None], experts)


def test_unused_tensors_are_not_read_or_compared(tmp_path, tensors):
    complete = open_store(tmp_path, tensors)
    expected = run_every_expert(complete.layer(0))
    del tensors[f"{BLOCK}.0.up_proj.input_scale"]
    tensors[f"{BLOCK}.2.up_proj.input_scale"] = np.ones(1000)
    for prefix in ("model.layers.1", "mtp.layers.0"):  # Incomplete multi-token prediction layers.
        tensors[f"{prefix}.mlp.experts.2.up_proj.weight"] = np.ones(3)
    store = open_store(tmp_path, tensors)
    assert store.layers == [0]
    assert torch.equal(run_every_expert(store.layer(0)), expected)
    used = [t for n, t in tensors.items() if n.startswith(BLOCK) and "input_scale" not in n]
    assert store.stats.bytes_read == sum(tensor.nbytes for tensor in used)


@pytest.mark.parametrize("experts", [[0], [2], range(4)], ids=str)
@pytest.mark.parametrize("name", ["up_proj.pre_quant_scale", "up_proj.lora_A.weight", "act.scales"])
def test_unsupported_expert_tensor_is_rejected(tmp_path, tensors, experts, name):
    tensors |= {f"{BLOCK}.{expert}.{name}": np.ones(32, np.float32) for expert in experts}
    with pytest.raises((OSError, ValueError), match=name.replace(".", ".*")):
        open_store(tmp_path, tensors)


def test_a_missing_last_expert_is_rejected(tmp_path, tensors):
    tensors = {name: tensor for name, tensor in tensors.items() if ".experts.3." not in name}
    with pytest.raises(OSError, match=r"holds 3 experts in .* config\.json declares 4"):
        open_store(tmp_path, tensors)


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("qwen3_moe", {"bits": 3}),
        ("mixtral", {"mode": "nvfp4"}),
        ("gpt_oss", {"mode": "mxfp4"}),
        ("granitemoe", {"bits": 8, "group_size": 32}),
    ],
)
def test_the_saved_format_gives_bitwise_identical_results(tmp_path, architecture, options):
    source = save_checkpoint(tmp_path / "source", architecture)
    model, _ = cuda_moe.load(source, device="cpu", **options)
    model.save_pretrained(saved := tmp_path / "saved")
    store = cuda_moe.ExpertStore(saved, "1MB", device="cpu", top_k=8)
    modules = [module for name, module in model.named_modules() if name.endswith(".experts")]
    for index, experts in zip(store.layers, map(get_weights, modules), strict=True):
        shape = experts.num_experts, experts.hidden
        actual = run_every_expert(store.layer(index), *shape)
        assert torch.equal(actual, run_every_expert(experts, *shape))
    assert mlx_moe.ExpertStore(saved, "1MB").nbytes == store.nbytes


@pytest.mark.parametrize("version", [0, 3, "1", True, None])
def test_another_format_version_is_rejected(tmp_path, tensors, version):
    write_safetensors(tmp_path / "model.safetensors", tensors)
    settings = {"quant_method": "cuda_moe", "format_version": version}
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": settings}))
    with pytest.raises(ValueError, match=f"format_version {version!r}"):
        cuda_moe.ExpertStore(tmp_path, "1MB", device="cpu")
