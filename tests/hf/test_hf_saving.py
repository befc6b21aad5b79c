"""`save_pretrained` is atomic, and what it writes loads again or is rejected before the write."""

import json
import resource
import shutil
import signal

import peft
import pytest
import torch
import transformers
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from support.files import read_files
from support.hf_helpers import load_model, load_quantized
from support.tiny_transformers import compute_output, make_tiny_model, one_thread, save_checkpoint  # noqa: F401
from transformers import AutoModel, AutoModelForCausalLM

import cuda_moe

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:peft")


def load_and_patch(directory):
    model = AutoModelForCausalLM.from_pretrained(directory).requires_grad_(False)
    cuda_moe.patch(model)
    return model


LOADERS = {
    "load": load_model,
    "load with bits": lambda directory: load_model(directory, bits=4),
    "MoeConfig": load_quantized,
    "patch": load_and_patch,
}


def assert_reloads(directory, model):
    for load in (load_model, load_and_patch):
        assert torch.equal(compute_output(load(directory)), compute_output(model))


def create_lora_config(**options):
    return peft.LoraConfig(r=4, init_lora_weights=False, target_modules=["q_proj"], **options)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("source"))


@pytest.fixture
def source(checkpoint, tmp_path):
    return shutil.copytree(checkpoint, tmp_path / "source")


def assert_failed_save_changes_nothing(model, directory):
    """A file size limit simulates a full disk."""
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    before = read_files(directory)
    with pytest.raises((OSError, SafetensorError), match="too large"):
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (3000, limits[1]))
            model.save_pretrained(directory)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            signal.signal(signal.SIGXFSZ, handler)
    assert read_files(directory) == before


@pytest.mark.parametrize("loader", LOADERS)
def test_save_into_the_source_directory(source, loader):
    model = LOADERS[loader](source)
    model.save_pretrained(source, max_shard_size="100kB")
    assert not (source / "model.safetensors").exists()
    assert_reloads(source, model)
    assert_failed_save_changes_nothing(model, source)
    assert_failed_save_changes_nothing(model.model, source)
    model.save_pretrained(source)
    assert [path.name for path in source.glob("model*")] == ["model.safetensors"]
    assert_reloads(source, model)


@pytest.mark.parametrize("architecture", ["qwen3_moe", "mixtral", "granitemoe"])
def test_base_model_loads_into_its_own_class(tmp_path, architecture):
    model = load_quantized(save_checkpoint(tmp_path, architecture)).model
    model.save_pretrained(tmp_path / "base")
    assert torch.equal(
        compute_output(AutoModel.from_pretrained(tmp_path / "base")), compute_output(model)
    )


def test_streamed_model_and_its_submodel_are_rejected(source, tmp_path):
    model = load_model(source, memory="200kB")
    for module in (model, model.model):
        with pytest.raises(ValueError, match="does not hold its experts"):
            module.save_pretrained(tmp_path / "saved")
    assert not (tmp_path / "saved").exists()


@pytest.mark.parametrize(
    ("bits", "options"),
    [
        (4, {}),
        (None, {"target_parameters": ["mlp.experts.down_proj", "mlp.experts.gate_up_proj"]}),
    ],
    ids=["quantized", "experts"],
)
def test_adapter_is_saved_with_its_base_model(source, tmp_path, bits, options):
    model = load_model(source, bits=bits)
    model.add_adapter(create_lora_config(**options))
    model.requires_grad_(False).save_pretrained(saved := tmp_path / "saved")
    for path in source.glob("tokenizer*"):
        shutil.copy(path, saved)
    assert_reloads(saved, model)
    model.disable_adapters()
    with pytest.raises(ValueError, match="merged or disabled"):
        model.save_pretrained(saved)
    (plain := load_model(source, bits=8)).save_pretrained(saved)
    assert_reloads(saved, plain)


def test_modules_to_save_load_again_or_are_rejected(source):
    model = load_model(source, bits=4)
    model.add_adapter(create_lora_config(modules_to_save=["lm_head"]))
    model.requires_grad_(False).lm_head.modules_to_save.default.weight.mul_(2)
    if transformers.__version__.startswith("5.17."):
        with pytest.raises(ValueError, match="modules_to_save"):
            model.save_pretrained(source)
    else:
        model.save_pretrained(source)
        assert_reloads(source, model)


def test_peft_model_saves_its_adapter_atomically(source, tmp_path):
    model = load_model(source, bits=4)
    wrapper = peft.get_peft_model(model, create_lora_config()).requires_grad_(False)
    wrapper.save_pretrained(saved := tmp_path / "adapter")
    assert_failed_save_changes_nothing(wrapper, saved)
    reloaded = peft.PeftModel.from_pretrained(load_model(source, bits=4), saved)
    assert torch.equal(compute_output(reloaded), compute_output(wrapper))
    with pytest.raises(ValueError, match="merge_and_unload"):
        model.save_pretrained(source)
    (merged := wrapper.merge_and_unload()).save_pretrained(source)
    assert_reloads(source, merged)


@pytest.mark.parametrize("loader", ["MoeConfig", "patch"])
def test_save_that_would_not_load_is_rejected(source, loader):
    model, before = LOADERS[loader](source), read_files(source)
    with pytest.raises(ValueError, match="variant='fp32'"):
        model.save_pretrained(source, variant="fp32")
    with pytest.raises(NotADirectoryError):
        model.save_pretrained(source / "config.json")
    state = {name: t for name, t in model.state_dict().items() if "1.mlp.experts.down" not in name}
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.experts\.down_proj.* is missing"):
        model.save_pretrained(source, state_dict=state)
    del model.model.layers[1]
    with pytest.raises(ValueError, match=r"layers\.1\..* is missing"):
        model.save_pretrained(source)
    assert read_files(source) == before


def test_push_to_hub_follows_the_local_save(source, monkeypatch):
    model, calls = load_quantized(source), []
    monkeypatch.setattr(model, "push_to_hub", lambda **options: calls.append(options))
    model.save_pretrained(source, push_to_hub=True, private=True)
    assert calls == [{"repo_id": "source", "private": True}]
    assert_reloads(source, model)


def test_other_models_keep_the_upstream_method(tmp_path):
    make_tiny_model("qwen3_moe").save_pretrained(tmp_path, variant="fp32")
    assert (tmp_path / "model.fp32.safetensors").exists()


@pytest.mark.parametrize("is_saved", [False, True])
def test_device_map_counts_packed_weights(source, is_saved):
    model, options = load_quantized(source, bits=8), {"device_map": "auto"}
    byte_count = sum(tensor.nbytes for tensor in model.state_dict().values())
    if is_saved:
        model.save_pretrained(source)
    else:
        options["quantization_config"] = cuda_moe.MoeConfig(bits=8)
    with pytest.raises(ValueError, match="offloads"):
        AutoModelForCausalLM.from_pretrained(source, max_memory={"cpu": byte_count - 1}, **options)
    # transformers keeps the size of one layer free.
    max_memory = {"cpu": byte_count * 3 // 2}
    loaded = AutoModelForCausalLM.from_pretrained(source, max_memory=max_memory, **options)
    assert torch.equal(compute_output(loaded), compute_output(model))
    assert dict(loaded.named_buffers()).keys() == dict(model.named_buffers()).keys()


@pytest.mark.parametrize("is_saved", [False, True])
def test_from_pretrained_accounts_for_the_tensors_of_its_layers(source, is_saved):
    if is_saved:
        load_quantized(source).save_pretrained(source)
    load = AutoModelForCausalLM.from_pretrained if is_saved else load_quantized
    path, expected = source / "model.safetensors", compute_output(load(source))
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    layer = "model.layers.1"
    expert = f"{layer}.mlp.experts.up_proj" if is_saved else f"{layer}.mlp.experts.0.up_proj"
    for name in (f"{layer}.self_attn.q_proj", expert, "lm_head"):
        save_file(tensors | {f"{name}.weight_scale_inv": torch.ones(1, 1)}, path)
        with pytest.raises(ValueError, match=r"no parameter for .*_scale_inv"):
            load(source)
    save_file({name: t for name, t in tensors.items() if "1.self_attn.o_proj" not in name}, path)
    with pytest.raises(ValueError, match=r"no weights for model\.layers\.1\.self_attn\.o_proj"):
        load(source)
    unused = ("mtp.fc.weight", "model.layers.2.eh_proj.weight", f"{layer}.self_attn.k_proj.k_scale")
    save_file(tensors | {name: torch.ones(1) for name in unused}, path)
    assert torch.equal(compute_output(load(source)), expected)


def test_from_pretrained_accepts_pickled_weights_and_fewer_layers(source):
    options = {"quantization_config": cuda_moe.MoeConfig(), "num_hidden_layers": 1}
    expected = compute_output(AutoModelForCausalLM.from_pretrained(source, **options))
    torch.save(load_file(source / "model.safetensors"), source / "pytorch_model.bin")
    (source / "model.safetensors").unlink()
    assert torch.equal(
        compute_output(AutoModelForCausalLM.from_pretrained(source, **options)), expected
    )


@pytest.mark.parametrize("version", [0, 3, "1", True, None], ids=repr)
def test_every_loader_checks_format_version(source, version):
    load_quantized(source).save_pretrained(source)
    config = json.loads((source / "config.json").read_text())
    config["quantization_config"]["format_version"] = version
    (source / "config.json").write_text(json.dumps(config))
    for load in (load_model, load_and_patch):
        with pytest.raises(ValueError, match=f"format_version {version!r}"):
            load(source)
