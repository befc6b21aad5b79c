"""`load(memory=...)` gives logits that are bitwise identical to the resident model's."""

import copy
import json
import logging
import pickle
from unittest import mock

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.utils import tree_flatten
from mlx_lm import generate, utils
from mlx_lm.tuner.utils import linear_to_lora_layers
from support.mlx_ranks import compute_logits
from support.quantized_checkpoints import (
    Awq,
    Gptq,
    ModelOpt,
    Packed,
    rewrite_experts,
    to_mixtral_names,
    write_quantized_checkpoint,
)
from support.real_layer import MODEL
from support.tiny_mlx_models import MODEL_TYPES, NEEDS_METAL, save_tiny_model

import mlx_moe
from mlx_moe.lm.loading import loader
from mlx_moe.offload.store import ExpertStore

NOT_STREAMED = {"dbrx": "no SwitchGLU or SwitchMLP", "kimi_k3": "its activation is a SiTU"}
NEEDS_EXPLICIT_ACTIVATION = {
    *("bailing_moe_v3", "glm_moe_dsa", "llama4", "longcat_flash_ngram", "minimax_m3_vl"),
    *("phixtral", "qwen3_5", "qwen3_5_moe", "solar_open", "step3p5"),
}
"""A standalone `ExpertStore` cannot infer the activation from these tiny configs."""


@pytest.fixture(autouse=True)
def use_cpu_stream():
    with mx.stream(mx.cpu):
        yield


def assert_streams_like_resident(directory, memory, **options):
    resident, streamed = (mlx_moe.load(directory, memory=m, **options)[0] for m in (None, memory))
    assert mx.array_equal(compute_logits(streamed), compute_logits(resident))
    store = streamed.expert_store
    assert store.stats.resident_bytes < store.nbytes
    sizes = [sum(a.nbytes for _, a in tree_flatten(m.parameters())) for m in (resident, streamed)]
    assert sizes[0] - sizes[1] == store.nbytes
    with pytest.raises(ValueError, match="cannot be saved"):
        utils.save_model(directory / "copy", streamed)
    return streamed


@pytest.mark.parametrize("model_type", sorted({*MODEL_TYPES} - NEEDS_METAL - {*NOT_STREAMED}))
def test_every_architecture_streams_like_resident(tmp_path, model_type):
    save_tiny_model(
        tmp_path, model_type, dtype=mx.bfloat16, quantization={"bits": 4}, mamba_expand=1
    )
    store = assert_streams_like_resident(tmp_path, "42kB").expert_store
    assert not store.converts
    if model_type in NEEDS_EXPLICIT_ACTIVATION:
        with pytest.raises(ValueError, match="Pass activation="):
            ExpertStore(tmp_path, "42kB")
    else:
        actual, expected = (
            [each.layer(index).slots.activation for index in each.layers]
            for each in (ExpertStore(tmp_path, "42kB"), store)
        )
        assert actual == expected


def test_a_layer_that_the_model_drops_may_be_incomplete(tmp_path):
    save_tiny_model(tmp_path, "deepseek_v3", dtype=mx.bfloat16, quantization={"bits": 4})
    mx.eval(tensors := mx.load(path := tmp_path / "model.safetensors"))
    unused = {"model.layers.61.mlp.experts.3.up_proj.weight": mx.ones((64, 64))}
    mx.save_safetensors(path, tensors | unused, {"format": "mlx"})
    assert_streams_like_resident(tmp_path, "42kB")


def test_projections_and_layers_that_override_the_format(tmp_path):
    formats = {"gate_proj": (3, 64), "up_proj": (4, 32), "down_proj": (6, 64)}

    def get_format(path, _):
        if ".0." not in path or (format := formats.get(path.rpartition(".")[2])) is None:
            return "switch_mlp" not in path
        return dict(zip(("bits", "group_size"), format, strict=True))

    upstream, config = utils.load_model(save_tiny_model(tmp_path, "qwen3_moe"))
    upstream, config = utils.quantize_model(upstream, config, 64, 4, quant_predicate=get_format)
    (tmp_path / "model.safetensors").unlink()
    utils.save_model(tmp_path, upstream)
    utils.save_config(config, tmp_path / "config.json")
    model = assert_streams_like_resident(tmp_path, "150kB")
    pools = [model.expert_store.layer(n).slots.projections.values() for n in (0, 1)]
    assert [[p.format.bits for p in pool] for pool in pools] == [[3, 4, 6], [32, 32, 32]]
    assert mx.allclose(compute_logits(model), compute_logits(upstream), atol=1e-4)


def to_granite_layout(gate, up, down):
    fused = mx.concatenate([gate["weight"], up["weight"]], axis=1)
    return {"input_linear.weight": fused, "output_linear.weight": down["weight"]}


def to_qwen3_5_layout(*projections):
    fused, down = to_granite_layout(*projections).values()
    return {"experts.gate_up_proj": fused, "experts.down_proj": down}


def to_llama4_layout(*projections):
    return {name: weight.swapaxes(1, 2) for name, weight in to_qwen3_5_layout(*projections).items()}


@pytest.mark.parametrize("bits", [None, 4])
@pytest.mark.parametrize(
    ("model_type", "block", "matrices"),
    [
        ("granitemoe", "switch_mlp.", to_granite_layout),
        ("mixtral", "switch_mlp.", to_mixtral_names),
        ("qwen3_5_moe", "switch_mlp.", to_qwen3_5_layout),
        ("llama4", "experts.", to_llama4_layout),
        ("qwen3_vl_moe", "switch_mlp.", to_llama4_layout),
    ],
)
def test_original_layouts(tmp_path, caplog, model_type, block, matrices, bits):
    rewrite_experts(save_tiny_model(tmp_path, model_type, dtype=mx.bfloat16), block, matrices)
    memory = "130kB" if bits is None else "95kB"
    store = assert_streams_like_resident(tmp_path, memory, bits=bits).expert_store
    assert store.converts == (bits is not None or matrices is to_llama4_layout)
    assert ("Each miss is converted, which is slower" in caplog.text) == store.converts


def test_fused_matrices_of_a_custom_model_file_are_rejected(tmp_path):
    directory = save_tiny_model(tmp_path)
    (directory / "own.py").write_text("from mlx_lm.models.granitemoe import Model, ModelArgs")
    options = {"model_config": {"model_file": "own.py"}, "trust_remote_code": True}
    assert_streams_like_resident(directory, "150kB", **options)
    rewrite_experts(directory, "switch_mlp.", to_granite_layout)
    with pytest.raises(ValueError, match="cannot be streamed: only its model_file knows"):
        mlx_moe.load(directory, memory="150kB", **options)


def test_the_minimum_memory_depends_on_model_config(tmp_path):
    options = {"memory": "150kB", "model_config": {"num_experts_per_tok": 7}}
    with pytest.raises(ValueError, match="the minimum"):
        mlx_moe.load(save_tiny_model(tmp_path, "qwen3_moe"), **options)


def test_the_original_gpt_oss_layout(tmp_path):
    def to_gpt_oss_layout(gate, up, down):
        fused = {name: mx.stack([gate[name], up[name]], axis=2).flatten(1, 2) for name in gate}
        tensors = {}
        for matrix, arrays in {"gate_up_proj": fused, "down_proj": down}.items():
            arrays["blocks"] = mx.unflatten(arrays.pop("weight").view(mx.uint8), -1, (-1, 16))
            tensors |= {f"experts.{matrix}_{name}": array for name, array in arrays.items()}
        return tensors

    save_tiny_model(tmp_path, "gpt_oss", dtype=mx.bfloat16)
    rewrite_experts(
        tmp_path,
        "experts.",
        lambda *projections: to_gpt_oss_layout(
            *(p | mlx_moe.quantize(p["weight"], mode="mxfp4").arrays for p in projections)
        ),
    )
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "mxfp4"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_streams_like_resident(tmp_path, "50kB")


@pytest.mark.parametrize("writer", [Awq(), Gptq(3), Packed(8, 32, True), ModelOpt()], ids=str)
def test_other_libraries_checkpoints(tmp_path, rng, writer):
    source = save_tiny_model(tmp_path / "model", "mixtral", dtype=mx.float16)
    rewrite_experts(source, "switch_mlp.", to_mixtral_names)
    quantized, _ = write_quantized_checkpoint(source, writer, rng)
    assert_streams_like_resident(quantized, "60kB")


@pytest.mark.parametrize(("model_type", "cause"), [*NOT_STREAMED.items(), ("llama", "no Switch")])
def test_unsupported_architectures_are_rejected(tmp_path, model_type, cause):
    with pytest.raises(ValueError, match=f"cannot be streamed: .*{cause}"):
        mlx_moe.load(save_tiny_model(tmp_path, model_type, tie_word_embeddings=False), memory="1GB")


def test_a_model_is_streamed_only_if_it_does_not_fit(tmp_path, caplog):
    size = (save_tiny_model(tmp_path) / "model.safetensors").stat().st_size
    for free_fraction, bits, is_streamed in [(2, None, False), (0.7, None, True), (0.7, 4, False)]:
        caplog.clear()
        with (
            mock.patch.object(loader, "_get_free_bytes", return_value=int(free_fraction * size)),
            mock.patch("moe_core.offload.footprint._MIN_SPARE_BYTES", 0),
            caplog.at_level(logging.INFO, "mlx_moe"),
        ):
            model, _ = mlx_moe.load(tmp_path, bits=bits)
        assert (model.expert_store is not None) == is_streamed
        assert ("does not fit" in caplog.text) == ("Streaming" in caplog.text) == is_streamed
        assert not is_streamed or model.expert_store.memory < 0.5 * size


@pytest.mark.parametrize("missing_bytes", [1, 0])
def test_a_model_must_fit_during_and_after_quantization(tmp_path, missing_bytes):
    """Granite keeps its down projections at 8 bits."""
    stored = mx.load(save_tiny_model(tmp_path, "granitemoe") / "model.safetensors").values()
    model, _ = mlx_moe.load(tmp_path, bits=4)
    needed = sum(array.nbytes for _, array in tree_flatten(model.parameters()))
    needed += 2 * max(array.nbytes for array in stored)
    with mock.patch.object(
        loader, "_get_free_bytes", return_value=256_000_000 + needed - missing_bytes
    ):
        assert (mlx_moe.load(tmp_path, bits=4)[0].expert_store is not None) == missing_bytes


def test_without_free_memory_a_model_gets_one_tokens_experts(tmp_path):
    resident, _ = mlx_moe.load(save_tiny_model(tmp_path))
    with mock.patch.object(loader, "_get_free_bytes", return_value=100_000_000):
        model, _ = mlx_moe.load(tmp_path)
    assert mx.array_equal(compute_logits(model), compute_logits(resident))
    with pytest.raises(ValueError, match="the minimum"):
        mlx_moe.load(tmp_path, memory=model.expert_store.memory - 1)


def test_a_streamed_model_can_be_copied_and_patched_again(tmp_path):
    model, _ = mlx_moe.load(save_tiny_model(tmp_path, "qwen3_moe"), memory="150kB")
    model_copy = copy.deepcopy(model)
    assert not mlx_moe.patch(model_copy).skipped
    assert mx.array_equal(compute_logits(model_copy), compute_logits(model))
    assert "% hits" in str(model.expert_store.stats)


@pytest.mark.parametrize("bits", [None, 4])
def test_a_streamed_model_is_not_saved_without_its_experts(tmp_path, bits):
    model, _ = mlx_moe.load(save_tiny_model(tmp_path / "model"), memory="1MB", bits=bits)
    for each in (model, copy.deepcopy(model)):
        with pytest.raises(ValueError, match="cannot be saved"):
            utils.save_model(tmp_path, each, donate_model=True)
        with pytest.raises(ValueError, match="cannot be saved"):
            each.save_weights(str(tmp_path / "weights.safetensors"))
        with pytest.raises(ValueError, match="cannot be saved"):
            pickle.dumps(each)
    assert [path.name for path in tmp_path.iterdir()] == ["model"]
    utils.save_model(tmp_path, mlx_moe.load(tmp_path / "model", bits=bits, lazy=True)[0])
    assert any("switch_mlp" in name for name in mx.load(tmp_path / "model.safetensors"))


@pytest.mark.parametrize("change", ["weights", "array", "projection", "lora", "quantize"])
def test_a_change_to_streamed_experts_is_rejected(tmp_path, change):
    directory = save_tiny_model(tmp_path, "qwen3_moe")
    resident, streamed = (mlx_moe.load(directory, memory=memory)[0] for memory in (None, "150kB"))
    streamed_switch, resident_switch = (
        model.layers[0].mlp.switch_mlp for model in (streamed, resident)
    )
    lora = {"rank": 2, "scale": 1.0, "dropout": 0.0}
    with pytest.raises(ValueError, match=r"experts are streamed .* or changed"):
        {
            "weights": lambda: streamed.load_weights(str(directory / "model.safetensors"), False),
            "array": lambda: setattr(
                streamed_switch.up_proj, "weight", resident_switch.gate_proj.weight
            ),
            "projection": lambda: setattr(streamed_switch, "up_proj", resident_switch.gate_proj),
            "lora": lambda: linear_to_lora_layers(streamed, 1, lora),
            "quantize": lambda: nn.quantize(streamed),
        }[change]()
    assert mx.array_equal(compute_logits(streamed), compute_logits(resident))


def test_the_rest_of_a_streamed_model_can_be_changed(tmp_path):
    directory, results = save_tiny_model(tmp_path, "qwen3_moe"), []
    for memory in (None, "150kB"):
        model, _ = mlx_moe.load(directory, memory=memory, bits=4)
        nn.quantize(model)
        arrays = tree_flatten(model.parameters())
        model.load_weights([(n, a[::-1]) for n, a in arrays if "switch_mlp" not in n], strict=False)
        results.append(compute_logits(model))
    assert mx.array_equal(*results)


@pytest.mark.parametrize("bits", [None, 4])
@pytest.mark.parametrize("tuned", ["switch_mlp.up_proj", "self_attn"])
def test_a_full_fine_tune_is_never_lost(tmp_path, tuned, bits):
    directory = save_tiny_model(tmp_path, "qwen3_moe")
    arrays = tree_flatten(mlx_moe.load(directory, bits=bits)[0].parameters())
    changed = {name: array[::-1] for name, array in arrays if tuned in name}
    mx.save_safetensors(directory / "adapters.safetensors", changed)
    (directory / "adapter_config.json").write_text(json.dumps({"fine_tune_type": "full"}))
    options = {"adapter_path": str(directory), "bits": bits}
    resident, _ = mlx_moe.load(directory, **options)
    with mock.patch.object(loader, "_get_free_bytes", return_value=0):
        model, _ = mlx_moe.load(directory, **options)
    assert mx.array_equal(compute_logits(model), compute_logits(resident))
    assert (model.expert_store is not None) == (tuned == "self_attn")
    if tuned != "self_attn":
        with pytest.raises(ValueError, match="cannot be streamed: the adapter replaces"):
            mlx_moe.load(directory, memory="1MB", **options)


def test_invalid_paths_name_the_cause(tmp_path):
    with pytest.raises(OSError, match="does not exist"):
        mlx_moe.load(str(tmp_path / "absent"))
    with pytest.raises(OSError, match=r"holds no model\*\.safetensors"):
        mlx_moe.load(tmp_path)


@pytest.mark.model
def test_granite_generates_the_same_text():
    prompt = "The capital of France is"
    resident, streamed = (mlx_moe.load(MODEL, memory=memory) for memory in (None, "300MB"))
    texts = [generate(*loaded, prompt, max_tokens=4) for loaded in (resident, streamed)]
    assert texts[0] == texts[1]
    assert "Paris" in texts[1]
