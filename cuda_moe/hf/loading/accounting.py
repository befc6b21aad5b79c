"""Accounts for every tensor of a checkpoint: it is loaded, provably unused, or an error.

transformers ignores tensors that match no parameter, such as the scales of FP8 weights.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from cuda_moe.hf import compat
from moe_core.checkpoint.expert_tensors import is_mtp_layer
from moe_core.dialects import UNUSED_SUFFIXES

_FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_NUMBERED_EXPERT = re.compile(r"(.*\.experts)\.(\d{1,9})\.(.+)\.\w+")


def select_used_tensors[T](model: Any, tensors: Mapping[str, T]) -> dict[str, T]:
    """Drops activation scales, MTP layers, and submodels that `model` lacks. Reads no values.

    Raises `ValueError` for any other layer that the model lacks, and for a missing expert.
    """
    renamer, modules = compat.TensorRenamer(model), dict(model.named_modules())
    # Some patterns name the MTP layer of one model size, which is a regular layer in a larger one.
    ignored = [
        pattern
        for pattern in map(re.compile, compat.get_ignored_tensor_patterns(model))
        if not any(map(pattern.search, renamer.parameters))
    ]
    used, surplus_layers = {}, {}
    for name, tensor in tensors.items():
        target, _ = renamer.rename(name)
        if target not in renamer.parameters and (
            target.rpartition(".")[2] in UNUSED_SUFFIXES or any(p.search(target) for p in ignored)
        ):
            continue
        if target.partition(".")[0] not in modules:  # Saved from the base model.
            target = f"{model.base_model_prefix}.{target}"
        ancestors, child = _find_ancestors(modules, target)
        lists = [module for module in ancestors if isinstance(module, nn.ModuleList)]
        if lists == ancestors[-1:] and child.isdecimal():
            surplus_layers[int(child), len(lists[0])] = name
        elif (
            lists
            or not _is_container(ancestors[-1], child)
            or renamer.rename(name, convert=True)[0] in renamer.parameters
        ):
            used[name] = tensor
    for (index, layer_count), name in sorted(surplus_layers.items()):
        if not is_mtp_layer(index, layer_count, model.config.to_dict(), tensors):
            raise ValueError(
                f"[load] The checkpoint has {name}, but config.json declares only {layer_count} "
                "layers."
            )
    _check_expert_indices(used)
    return used


def check_tensors_consumed(
    model: Any, tensors: Mapping[str, torch.Tensor], replaced: Collection[str] = ()
) -> dict[str, torch.Tensor]:
    """Returns `tensors` without redundant zero biases, if each loads into its own parameter.

    `replaced` names the parameters whose values come from other tensors.
    """
    renamer = compat.TensorRenamer(model)
    sources: dict[str, list[str]] = defaultdict(list)
    unconsumed, direct_targets = [], set()
    for name in sorted(tensors):
        target, pattern = renamer.rename(name, convert=True)
        if target in renamer.parameters and target not in replaced:
            sources[target].append(name)
            if pattern is None:
                direct_targets.add(target)
        elif not name.endswith(".bias") or (
            not tensors[name].is_meta and tensors[name].float().any()
        ):
            unconsumed.append(name)
    reject_unconsumed(model, unconsumed)
    for target, names in sources.items():
        if target in direct_targets and len(names) > 1:
            raise ValueError(f"[load] The checkpoint has both {names[0]} and {names[-1]}.")
        for name in names if renamer.parameters[target].is_floating_point() else ():
            if tensors[name].dtype not in _FLOAT_DTYPES:
                raise ValueError(
                    f"[load] {name} has dtype {tensors[name].dtype}, but config.json declares no "
                    "quantization format that decodes it."
                )
    return {name: tensors[name] for names in sources.values() for name in names}


def check_dense_parameters(model: Any, tensors: Mapping[str, torch.Tensor]) -> None:
    """Finds a wrong shape or a missing weight before transformers does, which reads every tensor.

    `tensors` lacks the routed experts.
    """
    renamer, tied = compat.TensorRenamer(model), model.all_tied_weights_keys
    present, converted_blocks = {*tied, *tied.values()}, set()
    for name, tensor in tensors.items():
        target, pattern = renamer.rename(name, convert=True)
        present.add(target)
        if pattern is not None:  # It may be split into the parameters of several modules.
            converted_blocks.add(target.rsplit(".", 2)[0])
        elif target in renamer.parameters and tensor.shape != (
            shape := renamer.parameters[target].shape
        ):
            raise ValueError(
                f"[load] {target} has shape {tuple(tensor.shape)} but the model's has shape "
                f"{tuple(shape)}."
            )
    optional = compat.get_attribute(model, "_keys_to_ignore_on_load_missing") or ()
    for name in sorted(renamer.parameters.keys() - present):
        is_required = name.endswith(".weight") and not any(re.search(p, name) for p in optional)
        if is_required and not name.startswith(tuple(converted_blocks)):
            raise ValueError(f"[load] The checkpoint has no weights for {name}.")


def reject_unconsumed(model: Any, names: Collection[str]) -> None:
    if names:
        others = f" (and {len(names) - 1} more tensors)" if len(names) > 1 else ""
        raise ValueError(
            f"[load] {type(model).__name__} has no parameter for {min(names)}{others}, and would "
            "give wrong results without it. The checkpoint does not match its config, or uses an "
            "unsupported quantization format."
        )


def _find_ancestors(modules: Mapping[str, nn.Module], name: str) -> tuple[list[nn.Module], str]:
    """Returns the modules along a dotted `name`, and its first component that is not a module."""
    ancestors, parts = [modules[""]], name.split(".")
    while len(ancestors) < len(parts) and (path := ".".join(parts[: len(ancestors)])) in modules:
        ancestors.append(modules[path])
    return ancestors, parts[len(ancestors) - 1]


def _is_container(module: nn.Module, child: str) -> bool:
    """Whether `child` could be an optional submodel of `module`, such as a vision tower."""
    return any(True for _ in module.children()) and not hasattr(module, child)


def _check_expert_indices(names: Iterable[str]) -> None:
    """transformers stacks experts in the order of their names, regardless of gaps."""
    blocks: dict[str, dict[str, set[int]]] = defaultdict(lambda: defaultdict(set))
    for match in filter(None, map(_NUMBERED_EXPERT.fullmatch, names)):
        blocks[match[1]][match[3]].add(int(match[2]))
    for block, projections in blocks.items():
        expert_count = 1 + max(map(max, projections.values()))
        for projection, indices in projections.items():
            if len(indices) < expert_count:
                index = min(set(range(len(indices) + 1)) - indices)
                raise ValueError(
                    f"[load] The checkpoint has no weights for {block}.{index}.{projection}."
                )
