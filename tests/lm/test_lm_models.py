"""Every MoE architecture in the installed mlx-lm, patched, against upstream."""

import re
from pathlib import Path

import mlx.core as mx
import mlx_lm.models
import numpy as np
import pytest
from mlx.utils import tree_flatten
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.models.switch_layers import SwitchGLU, SwitchMLP
from support import model_table
from support.cases import F32, assert_close
from support.tiny_mlx_models import MODEL_TYPES, NEEDS_METAL, PARTLY_PATCHED, make_tiny_model
from support.tiny_settings import EXPERTS, HIDDEN

import mlx_moe
from mlx_moe.lm.modules.block_specs import BLOCK_SPECS
from moe_core.integration.replacement import get_qualified_name

SKIP_REASONS = {"kimi_k3": "its activation is a SiTU"}
WITHOUT_SWITCH_LAYERS = {"dbrx"}
# A dense Qwen3.5 with packed linear layers.
NOT_MOE = {"prism_hadamard_qwen35"}


@pytest.fixture(autouse=True)
def use_cpu_stream():
    mx.disable_compile()  # On the CPU, each compiled upstream function runs the C++ compiler.
    with mx.stream(mx.cpu):
        yield
    mx.enable_compile()


def test_every_moe_architecture_has_a_tiny_model():
    directory = Path(mlx_lm.models.__file__).parent
    sources = {path.stem: path.read_text(encoding="utf-8") for path in directory.glob("*.py")}
    found = {name for name, text in sources.items() if re.search("(?i)expert|switch_layers", text)}
    for _ in range(3):  # Models that wrap those, and so on.
        imports = re.compile(
            r"from \.({0}) import|from \. import .*\b({0})\b".format("|".join(found))
        )
        found |= {name for name, text in sources.items() if imports.search(text)}
    assert found - {"switch_layers"} - NOT_MOE == set(MODEL_TYPES)


def run_prompt_and_one_token(model):
    cache = make_prompt_cache(model)
    steps = [model(mx.array(tokens), cache=cache) for tokens in ([[1, 5, 9, 3, 7]], [[2]])]
    return np.array(mx.concatenate(steps, axis=1))


def run_expert_layers(model):
    x = mx.random.normal((EXPERTS, HIDDEN), key=mx.random.key(0))
    ids = mx.arange(EXPERTS)[:, None]
    return np.stack([np.array(m(x, ids)) for m in model.modules() if isinstance(m, SwitchGLU)])


@pytest.mark.parametrize("quantization", [None, {"group_size": 32}], ids=["float", "quantized"])
@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_a_patched_model_matches_upstream(model_type, quantization):
    upstream = make_tiny_model(model_type, quantization=quantization)
    model = make_tiny_model(model_type, quantization=quantization)
    report = mlx_moe.patch(model)

    switches = {p for p, m in upstream.named_modules() if isinstance(m, SwitchGLU | SwitchMLP)}
    assert bool(switches) != (model_type in WITHOUT_SWITCH_LAYERS)
    if model_type in SKIP_REASONS:
        assert report.skipped == dict.fromkeys(switches, SKIP_REASONS[model_type])
    else:
        assert not report.skipped
        assert switches <= set(report.replaced)
    assert mlx_moe.patch(model) == report

    names = [[name for name, _ in tree_flatten(m.parameters())] for m in (model, upstream)]
    assert names[0] == names[1]
    run = run_expert_layers if model_type in NEEDS_METAL else run_prompt_and_one_token
    assert_close(run(model), run(upstream), F32)


@pytest.mark.parametrize(("model_type", "changes"), PARTLY_PATCHED.items())
def test_a_model_may_be_patched_in_part(model_type, changes):
    model, upstream = (make_tiny_model(model_type, **changes) for _ in range(2))
    report = mlx_moe.patch(model)
    assert list(report.replaced.values()).count("SwitchGLU") == len(report.skipped) == 1
    assert_close(run_prompt_and_one_token(model), run_prompt_and_one_token(upstream), F32)


def test_every_block_spec_has_a_tiny_model():
    classes = {type(module) for name in MODEL_TYPES for module in make_tiny_model(name).modules()}
    assert {f"mlx_lm.models.{name}" for name in BLOCK_SPECS} <= set(
        map(get_qualified_name, classes)
    )


def test_the_table_of_architectures_is_current():
    text = model_table.PAGE.read_text(encoding="utf-8")
    assert text == model_table.render_page(), "run: PYTHONPATH=tests python -m support.model_table"
