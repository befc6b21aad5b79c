"""Loaders, checkpoint writers and assertions for the tests of the transformers integration."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import cuda_moe
from cuda_moe.cli import main
from cuda_moe.hf.modules import experts
from support.optional_mlx import import_mlx_module, mx
from support.quantized_checkpoints import GptOss, save_tensors
from support.tiny_transformers import save_checkpoint

mlx_lm_utils = import_mlx_module("mlx_lm.utils")

PROMPT_IDS = [[1, 5, 9, 2, 7, 3]]


def assert_close(actual, expected, tolerance=1e-4):
    assert actual.dtype == expected.dtype
    assert (actual - expected).abs().max() <= tolerance * expected.abs().max()


def load_model(directory, **options):
    return cuda_moe.load(directory, device="cpu", **options)[0]


def load_quantized(directory, model_class=AutoModelForCausalLM, **settings):
    config = cuda_moe.MoeConfig(**settings)
    return model_class.from_pretrained(directory, quantization_config=config)


def run_command(command, directory, *options):
    main([command, "--model", str(directory), "--device", "cpu", *options])


def fake_quantize_experts(model, **settings):
    """Quantizes and dequantizes the experts of an unpatched model in place."""
    for module in experts.find_expert_modules(model).values():
        for name in experts.get_weight_names(module):
            weight = experts.orient_weight(module, getattr(module, name).data)
            weight.copy_(cuda_moe.dequantize(cuda_moe.quantize(weight, **settings)))
    return model


def update_json(path, **settings):
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def update_config(directory, **settings):
    update_json(directory / "config.json", **settings)


def edit_tensors(directory, edit):
    path = directory / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in edit(load_file(path)).items()}
    path.unlink()  # A model may have it mapped.
    save_file(tensors, path, {"format": "pt"})


def remove_tensors(directory, substring):
    edit_tensors(
        directory, lambda tensors: {n: t for n, t in tensors.items() if substring not in n}
    )


def save_gpt_oss(directory, rng):
    """Returns an MXFP4 checkpoint, and an unquantized one with the same values."""
    plain = save_checkpoint(directory / "plain", "gpt_oss")
    quantized = shutil.copytree(plain, directory / "quantized")
    dense = mx.load(str(quantized / "model.safetensors"))
    mx.eval(dense)
    packed = dict(dense)
    for name in [name for name in dense if name.endswith("_proj")]:
        expert_count, inputs, outputs = packed.pop(name).shape
        tensors, weights = GptOss().make_layer(rng, expert_count * outputs, inputs)
        dense[name] = mx.array(weights).reshape(expert_count, outputs, inputs).swapaxes(1, 2)
        for suffix, tensor in tensors.items():
            packed[f"{name}_{suffix}"] = tensor.reshape(expert_count, outputs, *tensor.shape[1:])
    save_tensors(plain, dense)
    save_tensors(quantized, packed)
    update_config(quantized, quantization_config=GptOss().config)
    return quantized, plain


def convert_with_mlx(source, target, **settings):
    """Returns mlx-lm's logits for `PROMPT_IDS`. Down projections get a different format."""

    def select_format(path, _):
        return {"bits": 8, "group_size": 32} if path.endswith("down_proj") else True

    model, config = mlx_lm_utils.load_model(source)
    if settings:
        settings["quant_predicate"] = select_format
        model, config = mlx_lm_utils.quantize_model(model, config, **settings)
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.safetensors"))
    mlx_lm_utils.save_model(target, model)
    mlx_lm_utils.save_config(config, target / "config.json")
    return model(mx.array(PROMPT_IDS))


@torch.no_grad()
def compute_logits(model):
    return model(torch.tensor(PROMPT_IDS)).logits
