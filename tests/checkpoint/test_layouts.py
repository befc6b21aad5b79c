"""The layouts of published checkpoints, in both loaders, against transformers on equal weights."""

import json
import re

import ml_dtypes
import numpy as np
import pytest
import torch
import transformers
from support.expert_files import write_safetensors
from support.optional_mlx import HAS_MLX, import_mlx_module, mlx_moe, mx
from support.quantized_checkpoints import (
    Awq,
    DeepseekFp4,
    Fp8,
    Gptq,
    Mixed,
    ModelOpt,
    Packed,
    PackedNvfp4,
)
from support.tiny_settings import save_tokenizer
from support.tiny_transformers import make_tiny_config, make_tiny_model, one_thread  # noqa: F401
from transformers.core_model_loading import revert_weight_conversion

import cuda_moe
from cuda_moe.hf.modules.experts import find_expert_modules

mlx_lm_utils = import_mlx_module("mlx_lm.utils")

TOKENS = [[1, 5, 9, 2, 7, 3]]
PACKAGES = (mlx_moe, cuda_moe) if HAS_MLX else (cuda_moe,)
EXPERTS, ATTENTION = r"\.experts\.", r"attn\.\w*proj(_[qzab]\w*)?\.|shared_expert\.\w+proj"
ROPE = {"rope_type": "default", "rope_theta": 1e4}
VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "patch_size": 2}
VISION |= {"out_hidden_size": 64, "num_position_embeddings": 16, "deepstack_visual_indexes": []}


def compute_logits(model):
    if isinstance(model, torch.nn.Module):
        with torch.no_grad():
            return model(torch.tensor(TOKENS, device=model.device)).logits.float().cpu().numpy()
    return np.array(model(mx.array(TOKENS)).astype(mx.float32))


def load_model(package, directory, **options):
    options = {"device": "cpu"} | options if package is cuda_moe else options
    return package.load(directory, **options)[0]


def split_experts(state):
    """Returns views of the same weights, with each expert as linear layers of its own."""
    tensors = {}
    for name, tensor in state.items():
        block, _, stack = name.rpartition(".")
        roles = {"gate_up_proj": ("gate", "up"), "down_proj": ("down",)}.get(stack, ())
        for expert, matrix in enumerate(tensor if roles else ()):
            parts = zip(roles, matrix.chunk(len(roles)), strict=True)
            tensors |= {f"{block}.{expert}.{role}_proj.weight": part for role, part in parts}
        tensors |= {} if roles else {name: tensor}
    return tensors


def quantize_tensors(tensors, mixed, rng):
    """Returns the stored arrays, and sets each of `tensors` to its decoded value."""
    arrays = {}
    for name, tensor in tensors.items():
        if (writer := mixed.select_writer(name)) is None or tensor.ndim < 2 or "conv" in name:
            arrays[name] = tensor.numpy()
            continue
        matrices = tensor.reshape(-1, *tensor.shape[-2:])
        layers, weights = zip(*(writer.make_layer(rng, *m.shape) for m in matrices), strict=True)
        tensor.copy_(torch.tensor(np.stack(weights)).view_as(tensor))
        for suffix in layers[0]:
            if tensor.ndim == 2:
                arrays[name.removesuffix("weight") + suffix] = layers[0][suffix]
            elif suffix != "weight_shape":
                stack = np.stack([layer[suffix] for layer in layers])
                arrays[name + suffix.removeprefix("weight")] = stack
    return arrays


def get_config(model):
    """Includes the settings that mlx-lm requires and transformers no longer writes."""
    config = json.loads(model.config.to_json_string(use_diff=False))
    legacy = {"full_attention_interval": 2, "head_dim": 32, "global_head_dim": 32, "num_experts": 8}
    return legacy | config.get("rope_parameters", {}) | config | {"dtype": "float32"}


def wrap_model(config, arrays, model_type, prefix="model.language_model.", section="text_config"):
    """Adds a tower and a projector, in a format that no dialect can convert."""
    wrapper = {"model_type": model_type, section: config, "vision_config": {}, "vocab_size": 64}
    wrapper["tie_word_embeddings"] = config["tie_word_embeddings"]
    renamed = {re.sub(r"^model\.", prefix, name): array for name, array in arrays.items()}
    others = ("model.vision_tower.encoder.layers.0.fc.qweight", "mm_projector.0.weight_scale")
    return wrapper, renamed | dict.fromkeys(others, np.ones(3, np.int8))


def save_checkpoint(directory, config, arrays):
    save_tokenizer(directory)
    write_safetensors(directory / "model.safetensors", arrays)
    (directory / "config.json").write_text(json.dumps(config))


def assert_loads(directory, expected, packages=PACKAGES, **options):
    """Returns the resident models."""
    models = []
    for package in packages:
        for memory in ("2MB", None):
            model = load_model(package, directory, memory=memory, **options)
            assert (model.expert_store is None) == (memory is None)
            np.testing.assert_allclose(compute_logits(model), expected, atol=2e-4)
        models.append(model)
    return models


def create_groups(**writers):
    groups = {name: writer.config for name, writer in writers.items()}
    return {n: c["config_groups"]["group_0"] | {"format": c["format"]} for n, c in groups.items()}


FLOAT_GROUP = {"format": "float-quantized", "weights": {"type": "float", "strategy": "channel"}}
MIXED_GROUPS = create_groups(a=PackedNvfp4(), b=Packed(4, 64), c=Packed(8, 32, True))
AUTO_ROUND = {"quant_method": "auto-round", "packing_format": "auto_round:auto_awq"}
AUTO_ROUND |= {"group_size": 64, "extra_config": {"model.layers.0.self_attn": {"group_size": 32}}}
LAYOUTS = {
    "fp8-blocks": ("qwen3_5_moe", Mixed(Fp8().config, {f"{EXPERTS}|{ATTENTION}": Fp8()})),
    "fp8-latent-attention": ("deepseek_v3", Mixed(Fp8((32, 32)).config, {"proj": Fp8((32, 32))})),
    "modelopt-mixed": (
        "qwen3_5_moe",
        Mixed(
            ModelOpt().config | {"quant_algo": "MIXED_PRECISION"},
            {r"0\.mlp\.experts": ModelOpt(), "proj": Fp8((-1, -1), "weight_scale")},
        ),
    ),
    "compressed-tensors-groups": (
        "qwen3_moe",
        Mixed(
            Packed().config
            | {"format": "mixed-precision", "config_groups": MIXED_GROUPS | {"d": FLOAT_GROUP}},
            {
                "gate_proj": PackedNvfp4(),
                "up_proj|k_proj": Packed(4, 64),
                "down_proj|q_proj": Packed(8, 32, True),
                "proj": Fp8((1, -1), "weight_scale"),
            },
        ),
    ),
    "gptq-dynamic-gates-and-fp8": (
        "qwen3_next",
        Mixed(
            Gptq(4, 64, True).config | {"dynamic": {r"+:.*down.*": {"bits": 8, "sym": False}}},
            {
                "down_proj": Gptq(8, 32),
                r"experts\.|gate\.": Gptq(4, 64, True, version="gptq_v2"),
                ATTENTION: Fp8(),
            },
        ),
    ),
    "gptq-activation-order": (
        "qwen3_moe",
        Mixed(Gptq(activation_order=True).config, {"proj": Gptq(activation_order=True)}),
    ),
    "auto-round": ("qwen3_moe", Mixed(AUTO_ROUND, {EXPERTS: Awq(group_size=64), "proj": Awq()})),
    "gemma4-per-expert": ("gemma4", Mixed(ModelOpt().config, {EXPERTS: ModelOpt()})),
    "gemma4-stacks": ("gemma4", Mixed(Packed(4, 32, True).config, {"_proj": Packed(4, 32, True)})),
}
SETTINGS = {
    "deepseek_v3": {"first_k_dense_replace": 1},
    "gemma4": {"tie_word_embeddings": True, "final_logit_softcapping": 30.0},
    "qwen3_5_moe": {"moe_intermediate_size": 160},  # Blocks of 128 end within its rows.
}


@pytest.mark.filterwarnings("ignore:.*decoded to float32")
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_quantized_layouts(layout, device, tmp_path, rng):
    architecture, mixed = LAYOUTS[layout]
    model = make_tiny_model(architecture, **SETTINGS.get(architecture, {}))
    state = model.state_dict()
    if model.config.tie_word_embeddings:
        del state["lm_head.weight"]
    arrays = quantize_tensors(state if "stacks" in layout else split_experts(state), mixed, rng)
    config = get_config(model)
    if config["model_type"].endswith("_text"):
        config, arrays = wrap_model(config, arrays, architecture)
    save_checkpoint(tmp_path, config | {"quantization_config": mixed.config}, arrays)
    options = {"packages": [cuda_moe], "device": device} if device == "cuda" else {}
    *_, loaded = assert_loads(tmp_path, compute_logits(model), **options)
    assert type(loaded) is type(model)
    experts = list(find_expert_modules(loaded).values())[-1]
    assert experts.up_proj.format.is_quantized != ("activation-order" in layout)


def test_deepseek_v4_has_fp4_experts_beside_fp8(tmp_path, rng):
    model = make_tiny_model("deepseek_v4")
    fp8 = Fp8(suffix="scale", scale_dtype=ml_dtypes.float8_e8m0fnu)
    mixed = Mixed(DeepseekFp4().config, {EXPERTS: DeepseekFp4(), r"\.w(\d|q_.|kv|o_.)\.": fp8})
    tensors = {n: t.clone() for n, t in revert_weight_conversion(model, model.state_dict()).items()}
    arrays = quantize_tensors(tensors, mixed, rng)
    save_checkpoint(tmp_path, get_config(model) | {"quantization_config": mixed.config}, arrays)
    upstream = type(model).from_pretrained(None, config=model.config, state_dict=tensors)
    [loaded] = assert_loads(tmp_path, compute_logits(upstream), [cuda_moe])
    layer = loaded.model.layers[1]
    assert (layer.mlp.experts.up_proj.format.mode, layer.self_attn.q_a_proj.format.mode) == (
        "mxfp4",
        "fp8",
    )


@pytest.mark.parametrize(
    ("architecture", "is_fp8"),
    [("qwen3_vl_moe", False), ("qwen3_vl_moe", True), ("glm4v_moe", False)],
)
def test_vision_language_models_run_as_their_text_model(architecture, is_fp8, tmp_path, rng):
    sections = {"mrope_section": [6, 6, 4]}
    overrides = {"rope_parameters": ROPE | sections} if architecture == "qwen3_vl_moe" else {}
    text_config = make_tiny_config(architecture, moe_intermediate_size=96, **overrides)
    config = transformers.AutoConfig.for_model(
        architecture,
        text_config=text_config.to_dict(),
        vision_config=VISION,
        tie_word_embeddings=False,
    )
    model = (
        transformers.AutoModelForImageTextToText.from_config(config).eval().requires_grad_(False)
    )
    for parameter in model.parameters():
        parameter.add_(torch.randn_like(parameter), alpha=parameter.shape[-1] ** -0.5)
    mixed = Mixed(Fp8((32, 32)).config, {EXPERTS: Fp8((32, 32))} if is_fp8 else {})
    if architecture == "qwen3_vl_moe":  # Its stacks and their scales are stored transposed.
        arrays = quantize_tensors(model.state_dict(), mixed, rng)
        arrays = {n: a.mT.copy() if ".experts." in n else a for n, a in arrays.items()}
    else:
        arrays = quantize_tensors(split_experts(model.state_dict()), mixed, rng)
    published = {"rope_scaling": None, "norm_topk_prob": True, "tie_word_embeddings": False}
    config = config.to_dict() | {"text_config": published | get_config(model.model.language_model)}
    save_checkpoint(
        tmp_path, config | ({"quantization_config": mixed.config} if is_fp8 else {}), arrays
    )
    *_, loaded = assert_loads(tmp_path, compute_logits(model))
    assert not [name for name in loaded.state_dict() if "visual" in name]


@pytest.mark.parametrize(
    ("model_type", "prefix", "section"),
    [
        ("custom_chat", "language_model.model.", "llm_config"),
        ("qwen3_omni_moe", "thinker.model.", "thinker_config"),
    ],
)
def test_a_wrapper_needs_no_class_of_its_own(model_type, prefix, section, tmp_path):
    model = make_tiny_model("qwen3_moe")
    arrays = {name: tensor.numpy() for name, tensor in split_experts(model.state_dict()).items()}
    arrays[f"{prefix.removesuffix('model.')}lm_head.weight"] = arrays.pop("lm_head.weight")
    arrays |= {f"talker.{name}": array for name, array in arrays.items() if ".experts." in name}
    config, arrays = wrap_model(get_config(model), arrays, model_type, prefix, section)
    if section == "thinker_config":
        config[section] = {"text_config": config[section] | {"model_type": f"{model_type}_text"}}
    config["auto_map"] = {"AutoConfig": "custom.Config"}
    save_checkpoint(tmp_path, config, arrays)
    assert_loads(tmp_path, compute_logits(model))


@pytest.mark.parametrize("package", [mlx_moe, cuda_moe], ids=["mlx", "torch"])
@pytest.mark.parametrize("writer", [Fp8(), Gptq(activation_order=True)], ids=["fp8", "decoded"])
@pytest.mark.filterwarnings("ignore:.*decoded to float32")
def test_a_16_bit_model_is_saved_without_loss(package, writer, tmp_path, rng):
    model, is_fp8 = make_tiny_model("qwen3_moe"), isinstance(writer, Fp8)
    mixed = Mixed(writer.config, {"proj|lm_head|embed" if is_fp8 else "proj": writer})
    arrays = quantize_tensors(split_experts(model.state_dict()), mixed, rng)
    arrays = {
        n: a.astype("bfloat16") if a.dtype == np.float32 and "scale" not in n else a
        for n, a in arrays.items()
    }
    config = get_config(model) | {"quantization_config": mixed.config, "dtype": "bfloat16"}
    save_checkpoint(source := tmp_path / "source", config, arrays)
    if package is cuda_moe:
        (loaded := load_model(package, source)).save_pretrained(tmp_path / "saved")
        assert loaded(torch.tensor(TOKENS)).logits.dtype == torch.bfloat16
        reloaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
        np.testing.assert_array_equal(compute_logits(reloaded), compute_logits(loaded))
    else:
        loaded, tokenizer, config = mlx_moe.load(source, return_config=True)
        mlx_lm_utils.save(tmp_path / "saved", source, loaded, tokenizer, config, donate_model=False)
        assert loaded(mx.array(TOKENS)).dtype == (mx.bfloat16 if is_fp8 else mx.float32)
    for reader, memory in dict.fromkeys([(package, None), (package, "2MB"), (cuda_moe, None)]):
        actual = compute_logits(load_model(reader, tmp_path / "saved", memory=memory))
        np.testing.assert_allclose(
            actual, compute_logits(loaded), atol=0 if reader is package else 0.2
        )


def test_a_wrapper_without_a_text_class_loads_no_tower(tmp_path):
    config = transformers.AutoConfig.for_model(
        "aria",
        text_config=make_tiny_config("aria").to_dict(),
        vision_config={
            "model_type": "idefics3_vision",
            "hidden_size": 32,
            "intermediate_size": 32,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
        },
    )
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    model.save_pretrained(tmp_path)
    loaded = load_model(cuda_moe, tmp_path)
    assert type(loaded) is type(model)
    assert [name for name, _ in loaded.model.named_children()] == ["language_model"]
    np.testing.assert_allclose(compute_logits(loaded), compute_logits(model), atol=1e-5)


@pytest.mark.parametrize("package", [mlx_moe, cuda_moe], ids=["mlx", "torch"])
def test_load_quantizes_to_fp8(package, tmp_path):
    model = make_tiny_model("qwen3_moe")
    arrays = {name: tensor.numpy() for name, tensor in split_experts(model.state_dict()).items()}
    save_checkpoint(tmp_path, get_config(model), arrays)
    resident, streamed = (
        compute_logits(load_model(package, tmp_path, mode="fp8", group_size=32, memory=memory))
        for memory in (None, "1MB")
    )
    np.testing.assert_array_equal(streamed, resident)
    assert 1e-3 < np.median(abs(resident - compute_logits(model))) < 0.15
