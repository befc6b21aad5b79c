"""Decides whether a stored expert matrix is read directly into its slot, or converted first."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from moe_core.activations import Activation
from moe_core.checkpoint.expert_tensors import ExpertMatrix, get_tensor_specs, infer_input_dims
from moe_core.checkpoint.index import File
from moe_core.dialects import Dialect
from moe_core.formats import Format
from moe_core.io.alignment import BLOCK_BYTES
from moe_core.io.reader import Reader
from moe_core.reference import Projection

Quantize = Callable[[np.ndarray, Format], Projection]
_Arrays = dict[str, np.ndarray]
_Projections = dict[str, Projection]

_STAGING_FACTOR = 4
"""A conversion's peak memory is at most this multiple of the stored bytes."""


class LayerSource(NamedTuple):
    """One layer's experts in a checkpoint, and how to load them."""

    matrices: list[ExpertMatrix]
    activation: Activation
    formats: Mapping[str, Format]
    """Maps a role to the format to quantize it to."""

    @property
    def num_experts(self) -> int:
        return len(self.matrices[0].experts)


class SlotArray(NamedTuple):
    """One of a pool's arrays as bytes: `size` at `offset` in each slot's row of `stride`."""

    memory: memoryview
    stride: int
    offset: int
    size: int

    @property
    def rows(self) -> np.ndarray:
        """`[slot_count, size]`."""
        return np.asarray(self.memory).reshape(-1, self.stride)[:, self.offset :][:, : self.size]

    def view_slot(self, slot: int) -> memoryview:
        start = slot * self.stride + self.offset
        return self.memory[start : start + self.size]

    def is_padded_for(self, file_offset: int) -> bool:
        """Returns whether each row is a padded buffer for the data at `file_offset`."""
        return self.stride > self.size and (file_offset - self.offset) % BLOCK_BYTES == 0


ArrayKey = tuple[str, str]
"""A role and an array name, such as ("up", "scales")."""
SlotMemory = Mapping[ArrayKey, SlotArray]
Locations = dict[ArrayKey, list[tuple[File, int]]]
"""The file and offset of each expert's array."""


class ArraySpec(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class ProjectionSpec(NamedTuple):
    """The format and shapes of one expert's projection."""

    format: Format
    arrays: tuple[ArraySpec, ...]


_Options = tuple[int | None, tuple[Format | None, ...]]
"""The input size, if it is known, and the format to quantize each role to."""


class LoadPlan:
    """Converts one expert to find out how to load all matrices with the same storage layout."""

    def __init__(
        self, matrix: ExpertMatrix, options: _Options, dialect: Dialect, quantize: Quantize
    ) -> None:
        self._input_dims, self._formats = options
        self._dialect, self._quantize = dialect, quantize
        if unknown := [
            suffix for suffix in matrix.experts[0] if not dialect.resolve_suffix(suffix)
        ]:
            raise ValueError(
                f"[ExpertStore] {matrix.name} has a tensor {unknown[0]}, which is not part of a "
                f"linear layer in the {dialect.name} layout."
            )
        stored = Reader().read_arrays(matrix.experts[0])
        converted = self._convert_arrays(stored, matrix)
        self.specs = {role: _get_spec(projection) for role, projection in converted.items()}
        self._views = _find_views(stored, converted)
        stored_bytes = sum(array.nbytes for array in stored.values())
        # Decoding to float32 needs a temporary as large as its result.
        peak_bytes = max(
            _STAGING_FACTOR * stored_bytes, 3 * sum(p.nbytes for p in converted.values())
        )
        self.staging_bytes = 0 if self._views else peak_bytes

    def locate_arrays(self, matrix: ExpertMatrix) -> Locations:
        """The result is empty if the arrays need a conversion."""
        return {
            key: [(t[suffix].file, t[suffix].offset + offset) for t in matrix.experts]
            for key, (suffix, offset) in self._views.items()
        }

    def convert_expert(
        self, matrix: ExpertMatrix, expert: int, memory: SlotMemory, slot: int, reader: Reader
    ) -> int:
        """Fills `slot`, and returns the number of bytes read."""
        stored = reader.read_arrays(matrix.experts[expert])
        for role, projection in self._convert_arrays(stored, matrix).items():
            if _get_spec(projection) != self.specs[role]:
                raise ValueError(f"[ExpertStore] The experts of {matrix.name} differ in format.")
            for name, array in projection.arrays.items():
                target = memory[role, name].view_slot(slot)
                np.ndarray(array.shape, array.dtype, target)[...] = array
        return sum(array.nbytes for array in stored.values())

    def _convert_arrays(self, stored: _Arrays, matrix: ExpertMatrix) -> _Projections:
        if matrix.dtype:
            stored = {suffix: a.astype(matrix.dtype, copy=False) for suffix, a in stored.items()}
        if matrix.is_transposed:
            stored = {suffix: array.T for suffix, array in stored.items()}
        name, roles = matrix.name, matrix.roles
        whole = self._dialect.convert(stored, self._input_dims, layer=name)
        if whole.weight.ndim != 2 or whole.output_dims % len(roles):
            raise ValueError(
                f"[ExpertStore] Each expert of {name} is a {whole}, but must be one matrix with "
                f"the rows of {' and '.join(roles)}."
            )
        parts = _split_gate_up(whole, matrix.is_interleaved) if len(roles) > 1 else [whole]
        return {
            role: self._apply_format(part, format, name)
            for role, part, format in zip(roles, parts, self._formats, strict=True)
        }

    def _apply_format(self, projection: Projection, format: Format | None, name: str) -> Projection:
        if format is None or format == projection.format:
            return projection
        if projection.format.is_quantized:
            raise ValueError(
                f"[ExpertStore] {name} is already quantized as {projection.format}, and quantizing "
                f"it again as {format} would lose accuracy. Omit bits, group_size and mode."
            )
        quantized = self._quantize(projection.weight, format)
        return Projection(**quantized.arrays, **format.keywords, bias=projection.bias)


PlannedMatrix = tuple[ExpertMatrix, LoadPlan]


def plan_layers(
    layers: Mapping[int, LayerSource], dialect: Dialect, quantize: Quantize
) -> dict[int, list[PlannedMatrix]]:
    """Returns the layers in ascending order. Matrices with the same storage layout share a plan."""
    plans: dict[object, LoadPlan] = {}

    def plan_matrix(matrix: ExpertMatrix, layer: LayerSource) -> PlannedMatrix:
        formats = tuple(map(layer.formats.get, matrix.roles))
        options = infer_input_dims(matrix, layer.matrices), formats
        specs, declared = get_tensor_specs(matrix.experts[0]), dialect.settings.get(matrix.name)
        key = replace(matrix, name="", experts=()), specs, options, repr(declared)
        if key not in plans:
            plans[key] = LoadPlan(matrix, options, dialect, quantize)
        dialect.check_values(matrix.experts, Reader().read_arrays, matrix.name)
        return matrix, plans[key]

    return {i: [plan_matrix(m, layers[i]) for m in layers[i].matrices] for i in sorted(layers)}


def _get_spec(projection: Projection) -> ProjectionSpec:
    arrays = tuple(ArraySpec(name, a.shape, a.dtype) for name, a in projection.arrays.items())
    return ProjectionSpec(projection.format, arrays)


def _split_gate_up(fused: Projection, is_interleaved: bool) -> list[Projection]:
    def select_rows(rows: slice) -> Projection:
        return Projection.from_weights(fused, lambda array: array[rows] if array.ndim else array)

    half = fused.output_dims // 2
    slices = np.s_[::2, 1::2] if is_interleaved else np.s_[:half, half:]
    return [select_rows(rows) for rows in slices]


def _find_views(stored: _Arrays, converted: _Projections) -> dict[ArrayKey, tuple[str, int]]:
    """Returns each array's stored tensor and byte offset, if all arrays are contiguous views."""
    views = {}
    for role, projection in converted.items():
        for name, array in projection.arrays.items():
            suffix = next((s for s, t in stored.items() if np.may_share_memory(t, array)), None)
            if suffix is None or not array.flags.c_contiguous:
                return {}
            views[role, name] = suffix, array.ctypes.data - stored[suffix].ctypes.data
    return views
