"""Writes docs/reference/models.md from what `patch` does to each tiny model."""

from pathlib import Path

import mlx_moe
from mlx_moe.lm.modules.block import FusedBlock
from mlx_moe.lm.modules.delta import DeltaLayer
from mlx_moe.lm.modules.hyper import HyperLayer
from mlx_moe.lm.modules.switch import FusedSwitch
from support.tiny_mlx_models import MODEL_TYPES, NEEDS_METAL, PARTLY_PATCHED, make_tiny_model

PAGE = Path(__file__).parents[2] / "docs" / "reference" / "models.md"

_INTRODUCTION = """\
# mlx-lm's architectures

These are all the MoE architectures in mlx-lm, by the `model_type` in `config.json`, with what
[`patch`](patching.md#mlx-lm) replaces in each. The suite compares a tiny random instance of each
with upstream on the CPU, unquantized and at 4 bits. It runs every quantized [format](formats.md)
through a `qwen3_next` block. On the CPU, dense layers, attention and norms are replaced too.

`PYTHONPATH=tests python -m support.model_table` generates this page, and a test checks it.

| `model_type` | Replaced | Notes |
|---|---|---|
"""


def render_row(model_type):
    report = mlx_moe.patch(
        model := make_tiny_model(model_type, **PARTLY_PATCHED.get(model_type, {}))
    )
    notes = [f"A layer is skipped if {reason}." for reason in sorted(set(report.skipped.values()))]
    if blocks := [module for module in model.modules() if isinstance(module, FusedBlock)]:
        replaced = "the whole block"
        if shared := blocks[0].get_binding().shared.weights:
            gate = " and its gate are" if "shared_gate" in shared else " is"
            notes.append(f"The shared expert{gate} fused too.")
    elif any(isinstance(module, FusedSwitch) for module in model.modules()):
        replaced = "the experts"
    else:
        replaced = "nothing"
        notes = notes or ["Its experts are separate dense layers."]
    for cls, name in {DeltaLayer: "gated delta layers", HyperLayer: "hyper-connections"}.items():
        if any(isinstance(module, cls) for module in model.modules()):
            notes.append(f"Its {name} are replaced.")
    if model_type in NEEDS_METAL:
        notes.append("mlx-lm runs it only on an Apple GPU, so only its experts are compared.")
    return f"| `{model_type}` | {replaced} | {' '.join(notes)} |\n"


def render_page():
    return _INTRODUCTION + "".join(map(render_row, MODEL_TYPES))


if __name__ == "__main__":
    PAGE.write_text(render_page(), encoding="utf-8")
