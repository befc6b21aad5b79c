"""Switches a model's modules to the ops of `cuda_moe`, in place."""

import copy

from torch import nn

from cuda_moe.backends.cpu import expect_reference
from cuda_moe.hf import compat
from cuda_moe.hf.modules import delta, experts, fused, hyper, routers
from cuda_moe.hf.modules.decoder import DecoderLayer
from cuda_moe.hf.modules.packed import PackedLinear
from moe_core.arrays import check_instance
from moe_core.checkpoint.saved_format import QUANT_METHOD
from moe_core.integration.patch_report import PatchReport
from moe_core.integration.replacement import Replacements, replace_modules

_REPLACEMENTS: Replacements = (*routers.ROUTERS, hyper.HyperLayer, delta.DeltaLayer)


def patch(model: nn.Module) -> PatchReport:
    """Runs a model's decoder layers, or else their experts and routers, with fused ops.

    The parameters keep their names, values and dtypes. Experts have no gradient, so call the model
    under `torch.no_grad()`. After moving the model, call `patch` again before `torch.compile`.

    Args:
        model: A transformers model, or any submodule of one. It is modified in place.

    Returns:
        A report. `replaced` maps module paths to class names, and `skipped` maps the paths of
        modules that still run transformers' code to the reason. `notes` names the decoder layers
        that have no replacement as a whole.

    Raises:
        TypeError: `model` is not a `torch.nn.Module`.
        RuntimeError: The installed transformers release is unsupported.

    Example:
        model = AutoModelForCausalLM.from_pretrained("Qwen/Qwen3-30B-A3B", device_map="cuda")
        print(cuda_moe.patch(model))
    """
    check_instance("patch", "model", model, nn.Module)
    if hasattr(model, "decoder_cache"):
        del model.decoder_cache  # Frees the KV cache and the graphs of `generate`.
    report, modules = PatchReport(), experts.find_expert_modules(model)
    for path, module in modules.items():
        reason = experts.get_unsupported_reason(module)
        if any(parameter.is_meta for parameter in module.parameters()):
            reason = "its weights are offloaded"
        if reason:
            report.skipped[path] = reason
            module.config = copy.copy(module.config)  # The shared config is switched below.
    for path, module in modules.items():
        if path not in report.skipped:
            experts.get_weights(module)
            compat.set_experts_implementation(module, QUANT_METHOD)
            note = "" if module.is_activation_fused else " (unfused, for its custom activation)"
            report.replaced[path] = type(module).__name__ + note
    named_modules = list(model.named_modules())
    for path, module in named_modules:
        if isinstance(module, PackedLinear):
            module.get_weights()
            report.replaced[path] = nn.Linear.__name__
    with expect_reference():
        replace_modules(named_modules, _REPLACEMENTS, report)
        replace_modules(named_modules, [DecoderLayer], report)  # It requires the replaced children.
    handled = report.replaced | report.skipped
    names = {type(module).__name__ for path, module in named_modules if path not in handled}
    report.notes += [
        f"{name} is not fused as a whole, since that needs one of these families: "
        f"{', '.join(fused.FAMILIES)}."
        for name in sorted(names)
        if name.endswith("DecoderLayer")
    ]
    return report
