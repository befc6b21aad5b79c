"""`dense_bits`: quantizes attention, shared experts, dense MLPs and the head of a loaded model."""

from typing import Any

from torch import nn

from cuda_moe.hf import compat
from cuda_moe.hf.loading.conversion import ModuleWeights, replace_bias
from cuda_moe.hf.modules.packed import PackedLinear
from cuda_moe.weights import quantize
from moe_core.formats import AFFINE_BITS, Format, find_format

_GROUP_SIZES = 64, 32


def check_dense_bits(op: str, bits: int | None) -> None:
    if bits is not None and (type(bits) is not int or bits not in AFFINE_BITS):
        raise ValueError(f"[{op}] dense_bits must be one of {AFFINE_BITS}, not {bits!r}.")


def select_dense_layers(model: Any, bits: int) -> dict[str, Format]:
    """Returns an affine format for each of the language model's unquantized projections, by path.

    Routers and gates keep their dtype, as does the embedding, of which a step reads one row.
    """
    head, candidates = model.get_output_embeddings(), set(model.get_decoder().modules())
    formats = {}
    for path, module in model.named_modules():
        parent_path, _, name = path.rpartition(".")
        is_projection = module in candidates and "proj" in name and "router" not in path
        if type(module) is not nn.Linear or not (is_projection or module is head):
            continue
        group_size = next((n for n in _GROUP_SIZES if module.in_features % n == 0), None)
        parent_class = type(model.get_submodule(parent_path))
        if group_size and not compat.reads_weight_directly(parent_class, name):
            formats[path] = find_format("load", group_size, bits)
    return formats


def quantize_dense_layers(model: Any, bits: int) -> ModuleWeights:
    """Returns the weights of the selected layers, and unties the head."""
    weights: ModuleWeights = {}
    for path, format in select_dense_layers(model, bits).items():
        module = model.get_submodule(path)
        projection = quantize(module.weight, **format.keywords)
        weights[path] = {"weight": replace_bias(projection, module.bias)}
        compat.untie_weight(model, f"{path}.weight")
    if not weights:
        is_quantized = any(isinstance(module, PackedLinear) for module in model.modules())
        cause = "are already quantized" if is_quantized else "cannot be quantized"
        raise ValueError(f"[load] The model's dense layers {cause}. Omit dense_bits.")
    return weights
