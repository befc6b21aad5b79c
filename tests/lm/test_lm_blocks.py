"""Whole sparse blocks: their results, the equivalence check, and mlx-lm's features on top."""

import copy
import json

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.utils import tree_flatten, tree_map
from mlx_lm import batch_generate, generate, utils
from mlx_lm.models import deepseek_v3, qwen3_moe, qwen3_next
from mlx_lm.models.activations import SwigluOAI
from mlx_lm.models.switch_layers import SwitchGLU, SwitchLinear
from mlx_lm.tuner.lora import LoRALinear
from mlx_lm.tuner.utils import linear_to_lora_layers
from support import metal_emulator
from support.cases import F32, assert_close
from support.tiny_mlx_models import list_primitives, make_tiny_model, save_tiny_model
from support.tiny_settings import HIDDEN

import mlx_moe
from mlx_moe.lm.loading.quantization import quantize_model
from mlx_moe.lm.modules.block import FusedBlock
from mlx_moe.lm.modules.block_specs import BLOCK_SPECS
from mlx_moe.lm.modules.switch import GATED_LAYER_NAMES
from mlx_moe.lm.modules.weights import to_projection
from mlx_moe.weights import to_numpy
from moe_core import QUANTIZED_FORMATS
from moe_core.accuracy import compute_row_error
from moe_core.integration.replacement import get_qualified_name

FAMILIES = ["qwen3_moe", "qwen3_next", "gpt_oss", "deepseek_v3", "mixtral", "granitemoe"]
WIDTHS = ["hidden_size", "moe_intermediate_size", "shared_expert_intermediate_size"]
TOKENS = [[1, 5, 9, 3, 7, 2]]


@pytest.fixture(autouse=True)
def seed_cpu_stream():
    mx.random.seed(0)
    with mx.stream(mx.cpu):
        yield


def make_upstream_block(model_type, **options):
    model = make_tiny_model(model_type, **options)
    names = {f"mlx_lm.models.{name}" for name in BLOCK_SPECS}
    return next(module for module in model.modules() if get_qualified_name(type(module)) in names)


def copy_and_patch(upstream):
    model_copy = copy.deepcopy(upstream)
    assert not mlx_moe.patch(model_copy).skipped
    assert any(isinstance(module, FusedBlock) for module in model_copy.modules())
    return model_copy


def assert_matches_upstream(module, upstream, x=None):
    x = mx.random.normal((2, 9, HIDDEN)) if x is None else x
    assert_close(np.array(module(x)), np.array(upstream(x)), F32)


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("qwen3_moe", {"num_experts": 128, "num_experts_per_tok": 8}),
        ("qwen3_moe", {"norm_topk_prob": False}),
        ("qwen3_next", {"num_experts": 512, "num_experts_per_tok": 10}),
        ("qwen3_next", {"shared_expert_intermediate_size": 96, "norm_topk_prob": False}),
        ("gpt_oss", {"num_local_experts": 128, "num_experts_per_tok": 4}),
        ("granitemoe", {"num_local_experts": 40, "num_experts_per_tok": 8}),
        ("deepseek_v2", {"topk_method": "greedy", "n_group": None, "topk_group": None}),
        (
            "deepseek_v3",
            {"n_routed_experts": 256, "num_experts_per_tok": 8, "n_group": 8, "topk_group": 4},
        ),
        ("deepseek_v3", {"num_experts_per_tok": 1, "n_shared_experts": None}),
        ("deepseek_v3", {"norm_topk_prob": False, "n_shared_experts": 2, "topk_group": 4}),
        ("glm4_moe", {"n_routed_experts": 160, "num_experts_per_tok": 8, "n_group": 1}),
        ("dots1", {"mlp_bias": True}),
        ("exaone_moe", {"num_shared_experts": 0}),
    ],
)
def test_published_router_configs_match_upstream(model_type, changes):
    upstream = make_upstream_block(model_type, num_hidden_layers=1, **changes)
    assert_matches_upstream(copy_and_patch(upstream), upstream)


@pytest.mark.parametrize("format", QUANTIZED_FORMATS, ids=str)
def test_every_format_matches_its_decoded_weights(format):
    upstream = make_upstream_block("qwen3_next", num_hidden_layers=1, **dict.fromkeys(WIDTHS, 128))
    if format.is_mlx_native:
        nn.quantize(upstream, **format.keywords)
    else:
        quantize_model(upstream, {}, format)
    block = copy_and_patch(upstream)
    # The reference uses the decoded weights, since upstream may not support this format.
    for layer, decoded in zip(block.modules(), upstream.modules(), strict=True):
        if "scales" in layer:
            decoded.__class__ = SwitchLinear if layer.weight.ndim == 3 else nn.Linear
            decoded.weight = mlx_moe.dequantize(to_projection(layer))
    assert_matches_upstream(block, upstream, mx.random.normal((1, 3, 128)))


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16], ids=str)
@pytest.mark.parametrize("model_type", FAMILIES)
def test_a_16_bit_block_keeps_its_dtype(model_type, dtype):
    upstream = make_upstream_block(model_type, dtype=dtype, quantization={})
    block, x = copy_and_patch(upstream), mx.random.normal((1, 1, HIDDEN)).astype(dtype)
    upstream.set_dtype(mx.float32)
    assert block(x).dtype == dtype
    assert_close(
        to_numpy(y := block(x)), np.array(upstream(x.astype(mx.float32))), to_numpy(y).dtype
    )


@pytest.mark.emulator
@pytest.mark.parametrize("model_type", FAMILIES)
def test_a_decode_step_on_metal_takes_three_dispatches(model_type):
    upstream = make_upstream_block(model_type, quantization={})
    block, x = copy_and_patch(upstream), mx.random.normal((1, 1, HIDDEN))
    mx.eval(x)
    with metal_emulator.emulating():
        mx.eval(block(x))  # Kernels check themselves at first use.
        y = block(x)
        graph = list_primitives(y)
        with metal_emulator.observing() as record:
            mx.eval(y)
    assert len(record.dispatches) == 3
    assert graph == ["MoeBlock"]  # No MLX kernel runs.
    assert_close(np.array(y), np.array(upstream(x)), F32)


def test_a_block_tracks_parameter_and_setting_changes():
    upstream = make_upstream_block("qwen3_next")
    block = copy_and_patch(upstream)
    changes = [
        lambda m: None,
        lambda m: setattr(m, "top_k", 3),
        lambda m: m.gate.weight.__imul__(-1),
        lambda m: m.shared_expert_gate.weight.__imul__(3),
        lambda m: m.shared_expert.up_proj.weight.__setitem__(1, 0.25),
        lambda m: m.switch_mlp.down_proj.weight.__imul__(2),
        lambda m: nn.quantize(m, bits=8),
    ]
    for change in changes:
        change(block)
        change(upstream)
        assert_matches_upstream(block, upstream)


class Doubled(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def __call__(self, *inputs):
        y = self.inner(*inputs)
        return (y[0], y[1] * 2) if isinstance(y, tuple | list) else y * 2


def wrap_child(module, name, wrapper=Doubled):
    module[name] = wrapper(module[name])


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(
    ("model_type", "change", "reason"),
    [
        ("qwen3_next", lambda m: wrap_child(m, "shared_expert"), "shared_expert is a Doubled"),
        ("qwen3_next", lambda m: wrap_child(m, "shared_expert_gate"), "expert's gate is a Doubled"),
        (
            "qwen3_next",
            lambda m: wrap_child(m.shared_expert, "up_proj", LoRALinear.from_base),
            "LoRA",
        ),
        ("qwen3_next", lambda m: setattr(m.shared_expert_gate, "bias", mx.ones(1)), "has a bias"),
        ("qwen3_moe", lambda m: wrap_child(m, "switch_mlp"), "switch_mlp is a Doubled"),
        ("qwen3_moe", lambda m: setattr(m, "sharding_group", mx.distributed.init()), "sharded"),
        ("deepseek_v3", lambda m: wrap_child(m, "gate"), "gate is a Doubled"),
    ],
)
def test_an_altered_block_runs_upstream_code_and_warns(model_type, change, reason, when):
    upstream = make_upstream_block(model_type)
    block = copy.deepcopy(upstream) if when == "before" else copy_and_patch(upstream)
    change(block)
    change(upstream)
    if when == "before":
        report = mlx_moe.patch(block)
        assert reason in report.skipped[""]
        assert set(report.replaced.values()) - {"Linear"} == {"SwitchGLU"}
        assert_matches_upstream(block, upstream)
    else:
        with pytest.warns(UserWarning, match=reason):
            assert_matches_upstream(block, upstream)


@pytest.mark.parametrize(
    ("model_type", "cls", "edit"),
    [
        ("qwen3_moe", qwen3_moe.Qwen3MoeSparseMoeBlock, lambda y: y * 1.001),
        ("qwen3_moe", qwen3_moe.Qwen3MoeSparseMoeBlock, lambda y: (y, y)),
        ("qwen3_next", qwen3_next.Qwen3NextMLP, lambda y: y * 1.001),
        ("deepseek_v3", deepseek_v3.MoEGate, lambda y: (y[0], y[1][..., ::-1])),
        ("mixtral", SwitchGLU, lambda y: y * 1.001),
        ("gpt_oss", SwigluOAI, lambda y: mx.minimum(y, 40)),
    ],
)
def test_a_changed_upstream_implementation_is_skipped(model_type, cls, edit, monkeypatch):
    block, call = make_upstream_block(model_type), cls.__call__
    monkeypatch.setattr(cls, "__call__", lambda *arguments: edit(call(*arguments)))
    report = mlx_moe.patch(block)
    assert "and its replacement give different outputs" in report.skipped[""]
    assert not isinstance(block, FusedBlock)
    assert ("SwitchGLU" in report.replaced.values()) == (cls not in (SwitchGLU, SwigluOAI))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda m: setattr(m.gate, "gain", mx.ones(1)), "MoEGate has an unknown member, gain"),
        (lambda m: setattr(m, "norm", nn.RMSNorm(HIDDEN)), "has an unknown member, norm"),
        (lambda m: setattr(m.switch_mlp.up_proj, "gain", mx.ones(1)), "up_proj has an unknown"),
        (lambda m: delattr(m.gate, "n_group"), "checking DeepseekV3MoE raised AttributeError"),
        (lambda m: setattr(m, "__class__", type("Own", (type(m),), {})), "Own extends"),
    ],
)
def test_a_block_of_another_structure_is_skipped(change, reason):
    change(block := make_upstream_block("deepseek_v3"))
    assert reason in mlx_moe.patch(block).skipped[""]


@pytest.mark.parametrize("model_type", FAMILIES)
def test_patch_reads_no_array_and_draws_no_random_number(model_type):
    model = make_tiny_model(model_type, quantization={})
    model.update(tree_map(mx.negative, model.parameters()))
    state = np.array(mx.random.state[0])
    assert not mlx_moe.patch(model).skipped
    np.testing.assert_array_equal(mx.random.state[0], state)
    for name, array in tree_flatten(model.parameters()):
        assert list_primitives(array) == ["Negative"], name


def test_a_block_accesses_its_experts_only_through_get_view():
    upstream = make_upstream_block("qwen3_next")
    block = copy_and_patch(upstream)
    view = block.switch_mlp.get_view()
    block.switch_mlp.__class__ = type(
        "Subclass", (type(block.switch_mlp),), {"get_view": lambda _: view}
    )
    for name in GATED_LAYER_NAMES:
        block.switch_mlp[name].clear()
    assert_matches_upstream(block, upstream)
    assert not mlx_moe.patch(block).skipped


def compute_gradients(model):
    _, tree = nn.value_and_grad(model, lambda: model(mx.array(TOKENS)).square().mean())()
    return {name: np.array(gradient).ravel() for name, gradient in tree_flatten(tree)}


def assert_same_gradients(model, upstream):
    actual, expected = compute_gradients(model), compute_gradients(upstream)
    assert actual.keys() == expected.keys()
    for name, gradient in expected.items():
        assert compute_row_error(actual[name], gradient) < 1e-3, name


@pytest.mark.parametrize("model_type", FAMILIES)
def test_every_parameter_gets_the_upstream_gradient(model_type):
    upstream = make_tiny_model(model_type).train()
    model = copy_and_patch(upstream)
    assert_same_gradients(model, upstream)
    assert_matches_upstream(model, upstream, mx.array(TOKENS))


def add_lora(model, keys):
    """Returns mlx-lm's adapter settings. With no keys it wraps every layer that it can."""
    mx.random.seed(1)
    settings = {"rank": 2, "scale": 1.0, "dropout": 0.0} | ({"keys": keys} if keys else {})
    linear_to_lora_layers(model.freeze(), 2, settings)
    trainable = model.trainable_parameters()
    model.update(tree_map(lambda a: mx.random.normal(a.shape) / 8, trainable))
    return {"num_layers": 2, "lora_parameters": settings}


@pytest.mark.filterwarnings("ignore:A patched layer runs upstream code")
@pytest.mark.parametrize("keys", [["self_attn.q_proj", "mlp.gate"], None], ids=["some", "all"])
def test_lora_added_after_patching_trains_like_upstream(keys):
    upstream = make_tiny_model("qwen2_moe", quantization={})
    model = copy_and_patch(upstream)
    assert_matches_upstream(model, upstream, mx.array(TOKENS))
    for m in (model, upstream):
        add_lora(m, keys)
    assert_same_gradients(model, upstream)


@pytest.mark.filterwarnings("ignore:(?s).*LoRA")
@pytest.mark.parametrize("keys", [["self_attn.q_proj", "mlp.gate"], None], ids=["some", "all"])
def test_load_applies_adapters(keys, tmp_path):
    directory = save_tiny_model(tmp_path, "qwen2_moe", quantization={})
    upstream = make_tiny_model("qwen2_moe", quantization={})
    (directory / "adapter_config.json").write_text(json.dumps(add_lora(upstream, keys)))
    adapters = dict(tree_flatten(upstream.trainable_parameters()))
    mx.save_safetensors(str(directory / "adapters.safetensors"), adapters)
    model, _ = mlx_moe.load(directory, adapter_path=str(directory))
    assert isinstance(model.layers[0].mlp, FusedBlock) == bool(keys)
    assert_matches_upstream(model, upstream, mx.array(TOKENS))


def test_upstream_mlx_lm_loads_what_a_patched_model_saves(tmp_path):
    source = save_tiny_model(tmp_path / "source", "qwen3_next")
    model, tokenizer, config = mlx_moe.load(source, bits=4, return_config=True)
    mx.eval(model(mx.array(TOKENS)))
    utils.save(tmp_path / "saved", source, model, tokenizer, config, donate_model=False)
    assert_matches_upstream(model, utils.load(str(tmp_path / "saved"))[0], mx.array(TOKENS))


def test_a_block_compiles():
    upstream = make_upstream_block("qwen3_next", quantization={})
    block = copy_and_patch(upstream)
    for inputs in (None, block.state):
        assert_matches_upstream(mx.compile(lambda x: block(x), inputs=inputs), upstream)
    assert_matches_upstream(block, upstream)


@pytest.mark.parametrize("model_type", ["qwen3_moe", "deepseek_v3"])
def test_batches_and_drafts_give_the_upstream_text(model_type, tmp_path):
    upstream, tokenizer = utils.load(str(save_tiny_model(tmp_path, model_type, quantization={})))
    model, prompts = copy_and_patch(upstream), [[1, 2, 3, 4, 5], [6], [7, 8]]
    expected = [generate(upstream, tokenizer, prompt, max_tokens=6) for prompt in prompts]
    assert batch_generate(model, tokenizer, prompts, max_tokens=6).texts == expected
    for draft in (model, copy_and_patch(make_tiny_model(model_type, seed=1))):
        assert (
            generate(model, tokenizer, prompts[0], max_tokens=6, draft_model=draft) == expected[0]
        )
