"""Every tensor of a layer that the model runs becomes a parameter, or raises an error.

An architecture's `sanitize` may drop any tensor, and `load_weights` compares no dtypes.
"""

import io
import re
from collections.abc import Iterable, Mapping

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from mlx_moe.lm.compat import Arrays, Config
from moe_core.checkpoint.expert_tensors import filter_used_tensors, is_mtp_layer, parse_layer_index
from moe_core.dialects import UNUSED_SUFFIXES

_UNUSED_TENSOR = re.compile(
    r"""
      (activation|_input)_scale$ | \.(input|output)_(min|max)$  # Activation quantization
    | rotary | \.inv_freq$ | \.(attn|attention)\.(masked_)?bias$  # Buffers derived from the config
    | \.bias_vl$  # The router's bias for image tokens
    """,
    re.VERBOSE,
)
_KEY_VALUE_TENSOR = re.compile(r"\.self_attn\.(k_proj|v_proj|k_norm)\.")
_LISTED_NAME_COUNT = 5


def drop_auxiliary_models[T](
    model: nn.Module, config: Config, weights: Mapping[str, T]
) -> dict[str, T]:
    """Returns `weights` without MTP heads and vision or audio towers, unless `model` has one.

    Raises `ValueError` if the checkpoint has more decoder layers than `config` declares.
    """
    paths = [path for path, _ in (*model.named_modules(), *tree_flatten(model.parameters()))]
    unused = {
        name: parse_layer_index(name)
        for name in weights.keys() - filter_used_tensors(paths, weights).keys()
    }
    layer_count = 1 + max((n for n in map(parse_layer_index, paths) if n is not None), default=-1)
    indices = {index for index in unused.values() if index is not None}
    mtp_layers = {n for n in indices if is_mtp_layer(n, layer_count, config, unused)}
    next_layer = max({layer_count - 1, *mtp_layers}) + 1
    if layer_count:  # Otherwise, the model's layers have other names than the checkpoint's.
        _reject_unconsumed([name for name in unused if unused[name] == next_layer], config)
    dropped = {name for name, index in unused.items() if index is None or index in mtp_layers}
    return {name: tensor for name, tensor in weights.items() if name not in dropped}


def sanitize_weights(model: nn.Module, config: Config, weights: Arrays) -> Arrays:
    """Runs `model.sanitize`. Raises `ValueError` if it drops a tensor of a layer that it keeps."""
    sanitized: Arrays = getattr(model, "sanitize", dict)(dict(weights))
    dropped = _find_dropped_tensors(weights, sanitized)
    kept_layers = {_get_layer_prefix(name) for name in weights.keys() - dropped}
    unconsumed = [
        name
        for name in dropped
        if _get_layer_prefix(name) in kept_layers
        and not _is_unused(name, weights[name])
        and not _is_shared_key_value(name, config)
    ]
    _reject_unconsumed(unconsumed, config)
    # MLX reads E8M0 as uint8. Unless they become `scales`, they are used as integer factors.
    if not any(name.endswith(".scales") for name in sanitized):
        exponents = (name for name, array in weights.items() if array.dtype == mx.uint8)
        _reject_unconsumed([name for name in exponents if name.endswith("_scale_inv")], config)
    return sanitized


def assign_weights(model: nn.Module, config: Config, weights: Arrays) -> None:
    """Sets every parameter of `model` from the sanitized `weights`."""
    parameters = dict(tree_flatten(model.parameters()))
    surplus = weights.keys() - parameters.keys()
    _reject_unconsumed([name for name in surplus if not _is_unused(name, weights[name])], config)
    if missing := parameters.keys() - weights.keys():
        raise ValueError(f"[load] The checkpoint lacks {_format_names(missing)}.")
    for name, parameter in parameters.items():
        if _is_floating(parameter) and not _is_floating(weights[name]):
            raise ValueError(
                f"[load] {name} is stored as FP8 or integers ({weights[name].dtype}), but the "
                "checkpoint has no quantization config and scales that decode it."
            )
    model.load_weights([(name, weights[name]) for name in parameters])


def _find_dropped_tensors(inputs: Arrays, outputs: Arrays) -> set[str]:
    """Returns the names of the inputs on which no output depends. Evaluates nothing."""
    used_ids = set(map(id, outputs.values()))
    # Labeled by id, since the placeholders of streamed experts share arrays.
    labeled = {f"input{id(array)}": array for array in inputs.values() if id(array) not in used_ids}
    if not labeled:
        return set()
    # The DOT export is MLX's only view of a lazy graph. The identity op gives each output an edge.
    graph = io.StringIO()
    mx.export_to_dot(graph, *map(mx.stop_gradient, outputs.values()), **labeled)
    # An evaluated input is a source node. Its consumers may have been evaluated and detached.
    consumed = re.findall(r'(?:^|rank=source; )"input(\d+)"', graph.getvalue(), re.MULTILINE)
    used_ids.update(map(int, consumed))
    return {name for name, array in inputs.items() if id(array) not in used_ids}


def _get_layer_prefix(name: str) -> str:
    """Returns the path of the tensor's numbered layer, or else of its module."""
    if (index := parse_layer_index(name)) is None:
        return name.rpartition(".")[0]
    return f"{name.partition(f'.{index}.')[0]}.{index}"


def _is_unused(name: str, array: mx.array) -> bool:
    if name.rpartition(".")[2] in UNUSED_SUFFIXES or _UNUSED_TENSOR.search(name):
        return True
    # Some quantizers give every layer a bias, of zeros where the model has none.
    return name.endswith("bias") and not array.any()


def _is_shared_key_value(name: str, config: Config) -> bool:
    """Gemma's last layers reuse the keys and values of earlier ones, but store projections."""
    text_config = config.get("text_config") or config
    return str(text_config.get("model_type")).startswith("gemma") and bool(
        _KEY_VALUE_TENSOR.search(name)
    )


def _is_floating(array: mx.array) -> bool:
    return mx.issubdtype(array.dtype, mx.floating)


def _reject_unconsumed(names: list[str], config: Config) -> None:
    if not names:
        return
    model_type = config.get("model_type")
    message = f"[load] mlx-lm's {model_type} model does not consume {_format_names(names)}."
    if any(name.endswith(("weight_scale", "_scale_inv")) for name in names):
        message += " It cannot read these FP8 weights; use a checkpoint in another format."
    raise ValueError(message)


def _format_names(names: Iterable[str]) -> str:
    ordered = sorted(names)
    listed, remaining_count = ordered[:_LISTED_NAME_COUNT], len(ordered) - _LISTED_NAME_COUNT
    return ", ".join(listed) + (f" and {remaining_count} more" if remaining_count > 0 else "")
