"""The names of routed experts' tensors, and their grouping into layers."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from moe_core.checkpoint.errors import CheckpointError
from moe_core.checkpoint.index import File, Tensor
from moe_core.dialects import UNUSED_SUFFIXES, Dialect
from moe_core.formats import Format, check_group_alignment
from moe_core.reference import Projection
from moe_core.weights import check_matrix_shape

PROJECTION_ROLES: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("gate_up_proj", "input_linear"), ("gate", "up")),
    **dict.fromkeys(("gate_proj", "w1"), ("gate",)),
    **dict.fromkeys(("up_proj", "w3", "fc1"), ("up",)),
    **dict.fromkeys(("down_proj", "w2", "fc2", "output_linear"), ("down",)),
}
"""Maps the name of a stored expert matrix to the projections that it holds, in row order."""

_LAYER = r"(?:^|\.)(?:layers|h)\.(?P<layer>\d{1,9})\."
_EXPERT = r"(?:(?<=\.experts)|(?<=\.moe\.mlp))\.(?P<expert>\d{1,9})"
_TENSOR_NAME = re.compile(
    rf"(?P<block>.*?{_LAYER}.+?)(?:{_EXPERT})?"
    rf"\.(?P<matrix>{'|'.join(PROJECTION_ROLES)})(?:[._](?P<suffix>\w+))?"
)
_AUXILIARY_MODEL = re.compile(r"(^|\.)(mtp|visual|vision|audio|talker)")
_RAW_NAME = re.compile(r"layer(\d{2,9})\.(gate|up|down)_proj\.(weight|scales|biases)\.bin")

_MTP_COUNT_KEYS = ("num_nextn_predict_layers", "num_mtp_layers", "num_mtp_modules")
_ROW_MAJOR_SUFFIXES = ("weight", "weight_packed", "packed")
_INTERLEAVED_MODEL_TYPES = {"gpt_oss"}

Tensors = dict[str, Tensor]
"""The tensors of one linear layer, by name suffix."""


@dataclass(frozen=True)
class ExpertMatrix:
    """One stored matrix of every expert: a single projection, or fused gate and up."""

    name: str
    roles: tuple[str, ...]
    experts: Sequence[Tensors]
    is_interleaved: bool = False
    is_transposed: bool = False
    dtype: str | None = None
    """The float dtype that an unquantized matrix is cast to when it is read."""

    @property
    def nbytes(self) -> int:
        return len(self.experts) * sum(tensor.nbytes for tensor in self.experts[0].values())


Layers = dict[int, list[ExpertMatrix]]


def parse_layer_index(name: str) -> int | None:
    """Returns the decoder layer index in a tensor or module name of the main model."""
    match = re.search(_LAYER, name)
    return int(match["layer"]) if match and not _AUXILIARY_MODEL.search(name) else None


def is_mtp_layer(
    index: int, layer_count: int, config: Mapping[str, Any], tensor_names: Iterable[str]
) -> bool:
    """Whether layer `index` is a multi-token prediction (MTP) head after `layer_count` layers."""
    sections = config, config.get("text_config") or {}
    counts = [section.get(key) for section in sections for key in _MTP_COUNT_KEYS]
    if any(type(count) is int and 0 <= index - layer_count < count for count in counts):
        return True
    # Converters may omit the setting. Only an MTP head has this projection.
    return any(".eh_proj." in name and parse_layer_index(name) == index for name in tensor_names)


def filter_used_tensors[T](names: Iterable[str], tensors: Mapping[str, T]) -> dict[str, T]:
    """Drops the tensors of layers and auxiliary models that no parameter or module name is in."""

    def get_component(name: str) -> int | str | None:
        # Auxiliary models (MTP, vision, audio) count as one, since a loader may rename them.
        return "auxiliary" if _AUXILIARY_MODEL.search(name) else parse_layer_index(name)

    components = set(map(get_component, names))
    return {name: tensor for name, tensor in tensors.items() if get_component(name) in components}


def match_expert_tensors(tensors: Mapping[str, Tensor]) -> dict[str, re.Match[str]]:
    """Matches the routed experts' tensors: those with an expert index or a leading expert axis."""
    matches = [match for match in map(_TENSOR_NAME.fullmatch, tensors) if match]
    stacked = {m.group("block", "matrix") for m in matches if len(tensors[m.string].shape) > 2}
    return {
        match.string: match
        for match in matches
        if (match["expert"] or match.group("block", "matrix") in stacked)
        and not _AUXILIARY_MODEL.search(match["block"])
        and "shared_expert" not in match["block"]  # Inkling stacks these too.
    }


def find_layers(directory: Path, tensors: Mapping[str, Tensor], model_type: str) -> Layers:
    """Groups the routed experts' tensors by layer index and matrix."""
    grouped: dict[tuple[str, ...], list[re.Match[str]]] = defaultdict(list)
    for match in match_expert_tensors(tensors).values():
        if match["suffix"] not in UNUSED_SUFFIXES:
            grouped[match.group("layer", "block", "matrix")].append(match)
    layers: Layers = defaultdict(list)
    is_interleaved = model_type in _INTERLEAVED_MODEL_TYPES
    for (layer, block, matrix), matches in grouped.items():
        name = f"{block}.{matrix}"
        by_expert: dict[int | None, Tensors] = defaultdict(dict)
        for match in matches:
            expert = int(match["expert"]) if match["expert"] else None
            by_expert[expert][match["suffix"] or "weight"] = tensors[match.string]
        experts = _list_experts(directory, name, by_expert)
        layers[int(layer)].append(
            ExpertMatrix(name, PROJECTION_ROLES[matrix], experts, is_interleaved)
        )
    layers = _validate_layers(directory, layers)
    return {index: _mark_transposed(matrices) for index, matrices in layers.items()}


def check_expert_tensors(directory: Path, tensors: Mapping[str, Tensor]) -> None:
    """Rejects a tensor within a routed expert that `find_layers` would skip, such as a norm."""
    matches = match_expert_tensors(tensors)
    modules = {f"{m['block']}.{m['expert'] or m['matrix']}" for m in matches.values()}
    for name in sorted(tensors.keys() - matches.keys()):
        if not modules.isdisjoint(accumulate(name.split("."), "{}.{}".format)):
            raise CheckpointError(directory, f"holds {name}, an unsupported tensor of an expert")


def describe_matrices(
    matrices: list[ExpertMatrix], dialect: Dialect
) -> list[tuple[ExpertMatrix, Projection]]:
    """Validates one layer's headers, and pairs each matrix with one expert of it, as zeros."""

    def describe_matrix(matrix: ExpertMatrix) -> Projection:
        step = -1 if matrix.is_transposed else 1
        tensors = {s: t._replace(shape=t.shape[::step]) for s, t in matrix.experts[0].items()}
        return dialect.describe(tensors, infer_input_dims(matrix, matrices), matrix.name)

    return [(matrix, describe_matrix(matrix)) for matrix in matrices]


def infer_input_dims(matrix: ExpertMatrix, matrices: list[ExpertMatrix]) -> int | None:
    """Packed shapes may be ambiguous, but up's input is down's output, and vice versa."""
    role = "up" if matrix.roles == ("down",) else "down"
    source = next(other for other in matrices if role in other.roles)
    weight = next(filter(None, map(source.experts[0].get, _ROW_MAJOR_SUFFIXES)), None)
    if weight is None or not weight.shape or source.is_transposed:
        return None
    return weight.shape[0] // len(source.roles)


def _mark_transposed(matrices: list[ExpertMatrix]) -> list[ExpertMatrix]:
    """Detects fused matrices stored as `[H, 2I]` and `[I, H]` instead of `[2I, H]` and `[H, I]`."""
    shapes = {m.roles: w.shape for m in matrices if (w := m.experts[0].get("weight"))}
    match shapes.get(("gate", "up")), shapes.get(("down",)):
        case fused, (intermediate, hidden) if fused == (hidden, 2 * intermediate):
            return [replace(matrix, is_transposed=True) for matrix in matrices]
    return matrices


def _list_experts(
    directory: Path, name: str, by_expert: dict[int | None, Tensors]
) -> list[Tensors]:
    """Returns each expert's tensors. The key None holds tensors with a leading expert axis."""
    if list(by_expert) == [None]:
        counts = {t.shape[:1] if t.nbytes else () for t in by_expert[None].values()}
        if len(counts) > 1 or not (leading_shape := counts.pop()):
            shapes = ", ".join(f"{suffix} {t.shape}" for suffix, t in by_expert[None].items())
            raise CheckpointError(
                directory, f"does not hold one of each tensor per expert in {name}: {shapes}"
            )
        return _unstack_tensors(by_expert[None], leading_shape[0])
    for expert in range(len(by_expert)):
        if expert not in by_expert:
            raise CheckpointError(directory, f"lacks expert {expert} of {name}")
        if difference := get_tensor_specs(by_expert[expert]) ^ get_tensor_specs(by_expert[0]):
            suffixes = ", ".join(sorted({str(suffix) for suffix, *_ in difference}))
            raise CheckpointError(
                directory, f"stores experts 0 and {expert} of {name} differently: {suffixes}"
            )
    return [by_expert[expert] for expert in range(len(by_expert))]


def get_tensor_specs(tensors: Tensors) -> frozenset[tuple[object, ...]]:
    return frozenset((suffix, t.shape, t.dtype) for suffix, t in tensors.items())


def _unstack_tensors(tensors: Tensors, expert_count: int) -> list[Tensors]:
    check_matrix_shape("ExpertStore", "a stack of experts", (expert_count, 1, 1))
    return [{suffix: t.select(i) for suffix, t in tensors.items()} for i in range(expert_count)]


def _validate_layers(directory: Path, layers: Layers) -> Layers:
    if not layers:
        raise CheckpointError(directory, "holds no routed experts with recognized tensor names")
    for layer, matrices in layers.items():
        roles = sorted(role for matrix in matrices for role in matrix.roles)
        names = ", ".join(matrix.name for matrix in matrices)
        if roles not in (["down", "gate", "up"], ["down", "up"]):
            raise CheckpointError(
                directory, f"does not have exactly one set of experts in layer {layer}: {names}"
            )
        if len({len(matrix.experts) for matrix in matrices}) > 1:
            raise CheckpointError(directory, f"has different numbers of experts in {names}")
    return dict(sorted(layers.items()))


def find_raw_layers(
    directory: Path, hidden: int, intermediate: int, expert_count: int, format: Format
) -> Layers:
    """Indexes a directory of headerless `layerNN.ROLE_proj.SUFFIX.bin` files."""
    check_matrix_shape("from_raw", "a projection", (expert_count, intermediate, hidden))
    for width in (hidden, intermediate):
        check_group_alignment("from_raw", format, width)
    matches = [match for path in directory.iterdir() if (match := _RAW_NAME.fullmatch(path.name))]
    if not matches:
        raise CheckpointError(directory, "holds no files such as layer00.up_proj.weight.bin")

    def index_matrix(digits: str, role: str) -> ExpertMatrix:
        name = f"layer{digits}.{role}_proj"
        rows, columns = (hidden, intermediate) if role == "down" else (intermediate, hidden)
        scales = (rows, columns // format.group_size), np.dtype(ml_dtypes.bfloat16)
        weight = (rows, columns * format.bits // 32), np.dtype(np.uint32)
        specs, tensors = {"weight": weight, "scales": scales, "biases": scales}, {}
        for suffix, (shape, dtype) in specs.items():
            file = File.from_path(directory / f"{name}.{suffix}.bin")
            tensors[suffix] = tensor = Tensor(file, 0, (expert_count, *shape), dtype)
            if file.size != tensor.nbytes:
                raise CheckpointError(
                    file.path,
                    f"has {file.size} bytes, but {expert_count} experts of {rows} x {columns} in "
                    f"{format} take {tensor.nbytes}",
                )
        return ExpertMatrix(name, (role,), _unstack_tensors(tensors, expert_count))

    layers: Layers = defaultdict(list)
    for digits in {match[1] for match in matches}:
        layers[int(digits)] += [index_matrix(digits, role) for role in ("gate", "up", "down")]
    return _validate_layers(directory, layers)
