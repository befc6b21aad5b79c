"""A PEFT adapter has the same effect as on the upstream model, or is rejected."""

import copy
import gc
import pickle
import shutil
import weakref

import peft
import pytest
import torch
from safetensors.torch import save_file
from support.hf_helpers import assert_close, fake_quantize_experts
from support.tiny_transformers import compute_output, one_thread, save_checkpoint  # noqa: F401
from transformers import AutoModelForCausalLM

import cuda_moe

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:peft")

RANK = 4
LOAD_OPTIONS = {"resident": {}, "streamed": {"memory": "200kB"}, "quantized": {"bits": 4}}

every_method = pytest.mark.parametrize("method", ["peft", "transformers", "same directory"])


def save_adapter(directory, parameters, **quantization):
    """Adapts attention and `parameters`. Returns the adapted upstream model's output."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(directory.parent)
    if quantization:
        fake_quantize_experts(model, **quantization)
    targets = {"target_modules": ["q_proj"], "target_parameters": parameters}
    model = peft.get_peft_model(model, peft.LoraConfig(r=RANK, init_lora_weights=False, **targets))
    model.save_pretrained(directory)
    return compute_output(model.requires_grad_(False))


def load_adapted(directory, method, **options):
    if method == "same directory":
        for path in directory.glob("adapter*"):
            shutil.copy(path, directory.parent)
    model, _ = cuda_moe.load(directory.parent, device="cpu", **options)
    if method == "transformers":
        model.load_adapter(str(directory))
    return peft.PeftModel.from_pretrained(model, directory) if method == "peft" else model


@pytest.fixture
def directory(tmp_path):
    return save_checkpoint(tmp_path) / "adapter"


@every_method
@pytest.mark.parametrize("placement", LOAD_OPTIONS)
def test_attention_and_routers_can_be_adapted(directory, placement, method):
    expected = save_adapter(
        directory,
        ["mlp.gate.weight"],
        **LOAD_OPTIONS[placement] if placement == "quantized" else {},
    )
    assert_close(
        compute_output(load_adapted(directory, method, **LOAD_OPTIONS[placement])), expected
    )


@every_method
@pytest.mark.parametrize("names", [["down_proj"], ["gate_up_proj", "down_proj"]], ids=str)
def test_unquantized_experts_can_be_adapted(directory, names, method):
    expected = save_adapter(directory, [f"mlp.experts.{name}" for name in names])
    assert_close(compute_output(load_adapted(directory, method)), expected)


@every_method
@pytest.mark.parametrize("placement", ["streamed", "quantized"])
def test_an_adapter_for_streamed_or_quantized_experts_is_rejected(directory, placement, method):
    save_adapter(directory, ["mlp.experts.down_proj"])
    with pytest.raises(ValueError, match=r"Cannot load .*experts\.lora_A.* Merge it"):
        load_adapted(directory, method, **LOAD_OPTIONS[placement])


@pytest.mark.parametrize("method", ["peft", "transformers"])
@pytest.mark.parametrize(
    ("architecture", "block", "name"),
    [("qwen3_moe", "mlp", "down_proj"), ("mixtral", "block_sparse_moe", "w2")],
)
def test_a_per_expert_adapter_for_quantized_experts_is_rejected(
    tmp_path, architecture, block, name, method
):
    upstream = AutoModelForCausalLM.from_pretrained(save_checkpoint(tmp_path, architecture))
    expert_count, hidden, intermediate = upstream.model.layers[0].mlp.experts.down_proj.shape
    shapes = {"A": (RANK, intermediate), "B": (hidden, RANK)}
    tensors = {
        f"base_model.model.model.layers.{i}.{block}.experts.{e}.{name}.lora_{factor}.weight": (
            torch.ones(shape)
        )
        for i in range(len(upstream.model.layers))
        for e in range(expert_count)
        for factor, shape in shapes.items()
    }
    peft.LoraConfig(r=RANK, target_modules=["q_proj", name]).save_pretrained(tmp_path / "adapter")
    save_file(tensors, tmp_path / "adapter" / "adapter_model.safetensors")
    with pytest.raises(ValueError, match=r"Cannot load .*experts\..* Merge it"):
        load_adapted(tmp_path / "adapter", method, bits=4)


@pytest.mark.parametrize("placement", LOAD_OPTIONS)
def test_a_pickled_adapter_is_rejected(directory, placement):
    peft.LoraConfig(target_modules=["q_proj"]).save_pretrained(directory)
    torch.save({}, directory / "adapter_model.bin")
    with pytest.raises(
        OSError, match=r"has adapter_config\.json but no adapter_model\.safetensors"
    ):
        load_adapted(directory, "same directory", **LOAD_OPTIONS[placement])


def test_load_state_dict_rejects_weights_for_streamed_experts(directory):
    resident, streamed = (
        cuda_moe.load(directory.parent, device="cpu", memory=memory)[0]
        for memory in (None, "200kB")
    )
    streamed.load_state_dict(streamed.state_dict())
    with pytest.raises(ValueError, match=r"Cannot load model\.layers\.0\.mlp\.experts\.down_proj"):
        streamed.load_state_dict(resident.state_dict(), strict=False)


def test_load_adapter_applies_to_a_copied_model(directory):
    expected = save_adapter(directory, [], bits=4)
    model, _ = cuda_moe.load(directory.parent, device="cpu", bits=4)
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    del model
    for model_copy in copies:
        model_copy.load_adapter(str(directory))
        assert_close(compute_output(model_copy), expected)


def test_a_deleted_model_is_freed_without_garbage_collection(directory):
    model, _ = cuda_moe.load(directory.parent, device="cpu", bits=4)
    gc.collect()  # transformers' loader leaves cycles that refer to it.
    reference = weakref.ref(model)
    del model
    assert reference() is None
