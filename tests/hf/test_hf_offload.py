"""`cuda_moe.load(memory=)` gives outputs that are bitwise identical to a resident model's."""

import json
import logging
from types import SimpleNamespace

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file
from support.backends import needs_gpu
from support.hf_helpers import convert_with_mlx, run_command, save_gpt_oss
from support.quantized_checkpoints import Awq, ModelOpt, write_quantized_checkpoint
from support.tiny_transformers import compute_output, one_thread, save_checkpoint  # noqa: F401

import cuda_moe
from cuda_moe import cli
from cuda_moe.hf.loading import placement
from moe_core.integration.placement import Placement
from moe_core.offload.footprint import Footprint


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("qwen3_moe"))


def assert_matches_resident(directory, device="cpu", memory="200kB", **options):
    resident, _ = cuda_moe.load(directory, device=device, **options)
    streamed, _ = cuda_moe.load(directory, device=device, memory=memory, **options)
    assert resident.expert_store is None
    assert torch.equal(compute_output(streamed), compute_output(resident))
    assert not [name for name in streamed.state_dict() if ".experts." in name and "proj" in name]
    assert streamed.expert_store.stats.misses > 0


@pytest.mark.parametrize("bits", [None, 4])
@pytest.mark.parametrize(
    "architecture", ["gpt_oss", "granitemoe", "jamba", "mixtral", "nemotron_h", "qwen2_moe"]
)
def test_each_expert_layout_can_be_streamed(architecture, bits, tmp_path):
    assert_matches_resident(save_checkpoint(tmp_path, architecture), bits=bits)


@pytest.mark.parametrize("is_declared", [True, False])
@pytest.mark.parametrize("architecture", ["ergo", "qwen3_moe"])  # ergo begins with float32 weights.
def test_non_expert_weights_keep_their_dtype(architecture, is_declared, tmp_path):
    path = save_checkpoint(tmp_path, architecture, torch.bfloat16) / "config.json"
    if not is_declared:
        path.write_text(json.dumps(json.loads(path.read_text()) | {"dtype": None}))
    assert_matches_resident(tmp_path)


@pytest.mark.parametrize("bits", [None, 4])
@pytest.mark.parametrize(
    ("stored", "dtype"), [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float32)], ids=str
)
def test_experts_are_cast_to_the_model_dtype(stored, dtype, bits, tmp_path):
    directory = save_checkpoint(tmp_path, "gpt_oss", stored)
    assert_matches_resident(directory, memory="400kB", dtype=dtype, bits=bits)


@needs_gpu
def test_experts_are_quantized_on_the_gpu_as_resident_ones_are(directory):
    assert_matches_resident(directory, "cuda", bits=4)


def test_quantized_checkpoints_can_be_streamed(directory, tmp_path, rng):
    source = save_checkpoint(tmp_path / "source")
    for writer in (Awq(), ModelOpt()):
        copy = save_checkpoint(tmp_path / str(writer) / "source")
        quantized, _ = write_quantized_checkpoint(copy, writer, rng)
        assert_matches_resident(quantized, memory="60kB")
    assert_matches_resident(save_gpt_oss(tmp_path / "gpt_oss", rng)[0], memory="40kB")
    convert_with_mlx(source, tmp_path / "mlx", bits=4, group_size=64)
    assert_matches_resident(tmp_path / "mlx", memory="40kB")
    for part in cuda_moe.load(tmp_path / "mlx", device="cpu"):
        part.save_pretrained(tmp_path / "saved")
    assert_matches_resident(tmp_path / "saved", memory="40kB")


@pytest.mark.parametrize("memory", [None, "200kB"])
def test_a_saved_model_reloads_with_identical_outputs(memory, tmp_path):
    directory = save_checkpoint(tmp_path / "original", "jamba", torch.bfloat16)
    original = cuda_moe.load(directory, device="cpu", bits=4)
    for part in original:
        part.save_pretrained(tmp_path / "saved")
    model, _ = cuda_moe.load(tmp_path / "saved", device="cpu", memory=memory)
    assert torch.equal(compute_output(model), compute_output(original[0]))


def append_oversized_tensor(path, name="mtp.sparse"):
    """Adds a tensor that the model does not use, as a sparse region twice the size of memory."""
    size, stored = (
        2 * (psutil.virtual_memory().total + psutil.swap_memory().total),
        path.read_bytes(),
    )
    start = 8 + int.from_bytes(stored[:8], "little")
    header, data = json.loads(stored[8:start]), stored[start:]
    entry = {"dtype": "U8", "shape": [size], "data_offsets": [len(data), len(data) + size]}
    text = json.dumps(header | {name: entry}).encode()
    path.unlink()  # A model may have it mapped.
    with path.open("wb") as file:
        file.truncate(file.write(len(text).to_bytes(8, "little") + text + data) + size)


@pytest.mark.parametrize("memory", [None, "200kB"])
@pytest.mark.parametrize("variant", ["original", "quantized on loading", "saved quantized"])
def test_a_shard_may_be_larger_than_memory(variant, memory, tmp_path):
    directory, bits = save_checkpoint(tmp_path / "original"), None if variant == "original" else 4
    resident, tokenizer = cuda_moe.load(directory, device="cpu", bits=bits)
    if variant == "saved quantized":
        directory, bits = tmp_path / "saved", None
        for part in (resident, tokenizer):
            part.save_pretrained(directory)
    append_oversized_tensor(directory / "model.safetensors")
    model, _ = cuda_moe.load(directory, device="cpu", bits=bits, memory=memory)
    assert (model.expert_store is None) == (memory is None)
    assert torch.equal(compute_output(model), compute_output(resident))


@pytest.mark.parametrize("name", ["model.visual.blocks.0.weight", "model.layers.9.eh_proj.weight"])
def test_unused_tensors_do_not_count_toward_memory(name, tmp_path):
    append_oversized_tensor(save_checkpoint(tmp_path) / "model.safetensors", name)
    assert cuda_moe.load(tmp_path, device="cpu")[0].expert_store is None


def test_an_mtp_layer_may_be_incomplete(tmp_path):
    path = save_checkpoint(tmp_path, num_nextn_predict_layers=1) / "model.safetensors"
    extra = {"model.layers.2.mlp.experts.3.up_proj.weight": torch.ones(64, 64)}
    save_file(load_file(path) | extra, path, {"format": "pt"})
    assert_matches_resident(tmp_path)


@pytest.mark.parametrize("memory", [None, "200kB"])
@pytest.mark.parametrize("name", ["config.json", "generation_config.json"])
def test_generation_follows_the_checkpoints_settings(name, memory, tmp_path):
    settings = json.loads((save_checkpoint(tmp_path) / name).read_text())
    (tmp_path / "generation_config.json").unlink()
    (tmp_path / name).write_text(json.dumps(settings | {"repetition_penalty": 1.5}))
    model, _ = cuda_moe.load(tmp_path, device="cpu", memory=memory)
    assert model.generation_config.repetition_penalty == 1.5


def test_a_malformed_generation_config_is_named(tmp_path):
    (save_checkpoint(tmp_path) / "generation_config.json").write_text('{"top_k": 4,}')
    with pytest.raises(OSError, match=r"generation_config\.json is not valid JSON"):
        cuda_moe.load(tmp_path, device="cpu")


def test_a_model_that_does_not_fit_is_streamed(directory, monkeypatch, caplog):
    free_bytes = (directory / "model.safetensors").stat().st_size
    monkeypatch.setattr(placement, "get_free_memory", lambda: free_bytes)
    monkeypatch.setattr("moe_core.offload.footprint._MIN_SPARE_BYTES", 0)
    with caplog.at_level(logging.INFO, "cuda_moe"):
        store = cuda_moe.load(directory, device="cpu")[0].expert_store
    assert 0 < store.memory < store.nbytes
    assert "does not fit" in caplog.text and "Streaming 786 kB of experts" in caplog.text
    assert cuda_moe.load(directory, device="cpu", bits=4)[0].expert_store is None


@pytest.mark.parametrize(
    ("stored", "dtype", "free_ratio", "fits"),
    [(torch.float32, torch.bfloat16, 0.7, True), (torch.bfloat16, torch.float32, 1.5, False)],
)
def test_a_model_must_fit_in_the_requested_dtype(
    stored, dtype, free_ratio, fits, tmp_path, monkeypatch
):
    size = (save_checkpoint(tmp_path, dtype=stored) / "model.safetensors").stat().st_size
    monkeypatch.setattr(placement, "get_free_memory", lambda: int(free_ratio * size))
    monkeypatch.setattr("moe_core.offload.footprint._MIN_SPARE_BYTES", 0)
    model, _ = cuda_moe.load(tmp_path, device="cpu", dtype=dtype)
    assert (model.expert_store is None) == fits


@pytest.mark.parametrize("shortfall", [1, 0])
def test_a_model_must_fit_while_it_is_quantized(directory, shortfall, monkeypatch):
    original, quantized = (
        cuda_moe.load(directory, device="cpu", bits=bits)[0] for bits in (None, 4)
    )
    needed = sum(tensor.nbytes for tensor in quantized.state_dict().values())
    needed += 2 * original.model.layers[0].mlp.experts.gate_up_proj.nbytes
    monkeypatch.setattr(placement, "get_free_memory", lambda: 256_000_000 + needed - shortfall)
    assert (cuda_moe.load(directory, device="cpu", bits=4)[0].expert_store is not None) == shortfall


def test_the_default_budget_grows_to_one_tokens_experts(directory, monkeypatch):
    monkeypatch.setattr(placement, "get_free_memory", lambda: 100_000_000)
    store = cuda_moe.load(directory, device="cpu")[0].expert_store
    with pytest.raises(ValueError, match=rf"the minimum, .* \({store.memory} bytes\)"):
        cuda_moe.load(directory, device="cpu", memory=store.memory - 1)


@pytest.mark.parametrize(
    ("memory", "host_memory"), [(None, None), (200_000, None), (None, 100_000)]
)
@pytest.mark.parametrize("is_integrated", [True, False])
def test_shared_memory_is_budgeted_once(is_integrated, memory, host_memory, monkeypatch):
    free_bytes, footprint = 800_000, Footprint(786_432, 150_000)
    monkeypatch.setattr(placement, "get_free_memory", lambda: free_bytes)
    monkeypatch.setattr("moe_core.offload.footprint._MIN_SPARE_BYTES", 0)
    for name, value in {
        "get_device_properties": SimpleNamespace(is_integrated=is_integrated),
        "mem_get_info": (free_bytes, free_bytes),
        "device_count": 1,
        "memory_reserved": 0,
        "memory_allocated": 0,
    }.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    requested = Placement(logging.getLogger("cuda_moe"), memory, host_memory)
    result = placement.fill_default_budgets(requested, footprint, torch.device("cuda"))
    budgets, budget = (result.memory, result.host_memory), int(0.7 * (free_bytes - 150_000))
    if is_integrated:
        assert result.memory + result.host_memory == budget
        assert min(result.memory, result.host_memory) > 0
        assert (memory or result.memory, host_memory or result.host_memory) == budgets
    else:
        assert budgets == (memory or budget, host_memory or int(0.7 * free_bytes))


def test_verify_rejects_a_model_that_does_not_fit(directory, monkeypatch):
    monkeypatch.setattr(placement, "get_free_memory", lambda: 0)
    with pytest.raises(SystemExit, match="needs the whole model, which does not fit"):
        cli.main(["verify", "--model", str(directory), "--device", "cpu"])


def test_host_memory_alone_streams_too(directory):
    model, _ = cuda_moe.load(directory, device="cpu", host_memory="0.5MB")
    assert model.expert_store.host_memory == 500_000


def test_unsupported_streaming_requests_are_rejected(directory, tmp_path):
    with pytest.raises(ValueError, match="cannot be streamed: memory is 1 kB, but the minimum"):
        cuda_moe.load(directory, device="cpu", memory="1kB")
    with pytest.raises(ValueError, match="does not hold its experts"):
        cuda_moe.load(directory, device="cpu", memory="1MB")[0].save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"cannot be streamed: .* has a custom activation"):
        cuda_moe.load(save_checkpoint(tmp_path, "bailing_hybrid"), device="cpu", memory="1MB")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_generate_prints_the_same_tokens_and_cache_statistics(directory, device, capsys):
    options = ["--prompt", "w1 w5", "--max-tokens", "5", "--device", device]
    run_command("generate", directory, *options, "--no-compile")
    expected = capsys.readouterr().out
    run_command("generate", directory, *options, "--memory", "0.2MB", "--host-memory", "0.5MB")
    printed = capsys.readouterr()
    assert printed.out == expected
    assert "% hits" in printed.err.splitlines()[-1]
