"""Derives an operator's schema from a function's annotations, and flattens weights to fit it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from types import SimpleNamespace
from typing import Any, get_args

import torch
from torch import Tensor

from cuda_moe.descriptors import get_logical_shape
from cuda_moe.offload.layer import OffloadedLayer, layers_by_key
from cuda_moe.weights import Experts, Projection
from moe_core import Activation
from moe_core.formats import DENSE_FORMATS, FORMATS_BY_NAME
from moe_core.offload.layer import StoreLayer
from moe_core.parallel import Shard
from moe_core.weights import ARRAY_NAMES

AnyExperts = Experts | StoreLayer | Shard
"""Resident experts, a layer of an `ExpertStore`, or this rank's shard of either."""

_FORMATS = FORMATS_BY_NAME | DENSE_FORMATS


@dataclass(frozen=True)
class ParameterType:
    """How one Python parameter maps to schema arguments."""

    declarations: tuple[str, ...]
    """With `{}` for the parameter's name."""
    flatten: Callable[[Any], list[Any]] = lambda value: [value]
    """Takes the value, or its descriptor if it is weights."""
    unflatten: Callable[..., Any] = lambda value: value
    unflatten_fake: Callable[..., Any] | None = None
    """For weights, since fake tensors have no addresses: keeps what shape inference reads."""


def _flatten_projection(descriptor: Any) -> list[Any]:
    return [[], None] if descriptor is None else [descriptor.arrays, descriptor.format_name]


def _unflatten_projection(arrays: list[Any], format_name: str | None) -> Any:
    if format_name is None:
        return None
    return Projection(
        **dict(zip(ARRAY_NAMES, arrays, strict=True)), **_FORMATS[format_name].keywords
    )


def _flatten_activation(activation: Activation) -> list[Any]:
    return [activation.kind, activation.limit, activation.alpha, activation.up_offset]


def _unflatten_activation(name: str, limit: Any, alpha: float, up_offset: float) -> Activation:
    return Activation(name, limit=limit, alpha=alpha, up_offset=up_offset)


def _flatten_experts(descriptor: Any) -> list[Any]:
    if descriptor is None or descriptor.layer_key is not None:
        # An operator that fills cache slots is still pure: their contents change no result.
        key = None if descriptor is None else descriptor.layer_key
        return [[], None, [], None, [], None, *_flatten_activation(Activation()), key]
    projections = descriptor.gate, descriptor.up, descriptor.down
    values = [value for projection in projections for value in _flatten_projection(projection)]
    return [*values, *_flatten_activation(descriptor.activation), None]


def _unflatten_experts(*values: Any) -> Experts | OffloadedLayer | None:
    if (layer_key := values[-1]) is not None:
        return layers_by_key[layer_key]
    gate, up, down = map(_unflatten_projection, values[0:6:2], values[1:6:2])
    return up and Experts(gate, up, down, _unflatten_activation(*values[6:-1]))


_PROJECTION = "Tensor?[] {}", "str? {}_format"
_PROJECTION_NAMES = "{}_gate_proj", "{}_up_proj", "{}_down_proj"
_ACTIVATION = "str {}", "float? {}_limit", "float {}_alpha", "float {}_up_offset"
_EXPERTS = ParameterType(
    (
        *(text.format(name) for name in _PROJECTION_NAMES for text in _PROJECTION),
        *(text.format("{}_activation") for text in _ACTIVATION),
        "SymInt? {}_layer_key",
    ),
    _flatten_experts,
    _unflatten_experts,
    lambda *_: None,
)
_SCHEMA_TYPES = {Tensor: "Tensor", int: "SymInt", torch.dtype: "ScalarType"}
_SCHEMA_TYPES |= {cls: cls.__name__ for cls in (float, bool, str)}
PARAMETER_TYPES: dict[Any, ParameterType] = {
    **{cls: ParameterType((name + " {}",)) for cls, name in _SCHEMA_TYPES.items()},
    **{cls | None: ParameterType((name + "? {}",)) for cls, name in _SCHEMA_TYPES.items()},
    int | Tensor: ParameterType(("Tensor {}",)),  # The public function converts the int.
    **dict.fromkeys((Experts, Experts | None, AnyExperts), _EXPERTS),
    Activation: ParameterType(_ACTIVATION, _flatten_activation, _unflatten_activation),
    Projection: ParameterType(
        _PROJECTION,
        _flatten_projection,
        _unflatten_projection,
        lambda arrays, name: SimpleNamespace(shape=get_logical_shape(arrays[0], _FORMATS[name])),
    ),
}


def format_schema(
    parameters: Mapping[str, ParameterType], result: Any, mutated: tuple[str, ...]
) -> str:
    """`result` is the return annotation, and `mutated` the names of the written tensors."""
    arguments = [
        f"Tensor({name}!) {name}" if name in mutated else declaration.format(name)
        for name, parameter in parameters.items()
        for declaration in parameter.declarations
    ]
    results = ["Tensor" if cls is Tensor else "Tensor?" for cls in get_args(result) or [result]]
    return f"({', '.join(arguments)}) -> ({', '.join(results)})"


def unflatten_arguments(
    parameters: Mapping[str, ParameterType], values: Iterable[Any], is_fake: bool = False
) -> dict[str, Any]:
    remaining, arguments = iter(values), {}
    for name, parameter in parameters.items():
        unflatten = (parameter.unflatten_fake if is_fake else None) or parameter.unflatten
        arguments[name] = unflatten(*islice(remaining, len(parameter.declarations)))
    return arguments
