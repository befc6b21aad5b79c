"""The base class of the dialects, and helpers for their settings and packed tensors."""

import copy
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

import numpy as np

from moe_core.arrays import FLOATS, check_array, format_choices
from moe_core.checkpoint.index import Tensor
from moe_core.reference import Projection

Settings = Mapping[str, Any]
Tensors = dict[str, np.ndarray]
"""The tensors of one layer that have not been consumed yet, by suffix."""
ReadTensors = Callable[[dict[str, Tensor]], dict[str, np.ndarray]]
"""Reads tensors from the checkpoint's files, and returns the arrays under the same keys."""

_DECODED_WARNING = (
    "[checkpoint] Layers with activation order, or whose rows or groups are not a multiple of 32, "
    "are decoded to float32, and take 32 bits per weight."
)
_JSON_TYPES: dict[type, str] = {dict: "an object", int: "an integer"}


class Dialect:
    """The tensor layout of a linear layer under one quantization method.

    This base class handles unquantized checkpoints. Call `dialect_of` to get an instance.

    Args:
        settings: The quantization section of config.json.

    Raises:
        ValueError: A setting has the wrong type or no lossless conversion.

    Example:
        >>> dialect_of({"quantization_config": {"quant_method": "fp8"}}).suffixes
        ('weight_scale_inv', 'weight_scale', 'weight', 'bias')
    """

    name: ClassVar[str] = "unquantized"
    suffixes: ClassVar[tuple[str, ...]] = ("weight", "bias")
    """The name suffixes that a layer's tensors may have."""
    quantized_suffixes: ClassVar[tuple[str, ...]] = ()
    """The suffixes that only a quantized layer has."""
    unused_suffixes: ClassVar[tuple[str, ...]] = ()
    """The suffixes of activation and KV cache quantization parameters, which no op uses."""
    changes_size: ClassVar[bool] = False
    """Whether a converted layer may be larger than the stored one."""
    has_ambiguous_shapes = False
    """Whether a layer's header and config.json leave its number of inputs open."""
    reads_values = True
    """False during `describe`, whose tensors are zeros."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._descriptions: dict[object, Projection] = {}

    def resolve_suffix(self, suffix: str) -> str | None:
        """Returns its spelling in `suffixes`. Stacks, and DeepSeek's `scale`, omit `weight_`."""
        return next((s for s in (suffix, f"weight_{suffix}") if s in self.suffixes), None)

    def is_quantized(self, suffixes: Collection[str]) -> bool:
        found = set(self.quantized_suffixes).intersection(suffixes)
        # Without a weight, `scale` is an ordinary parameter.
        return bool(found if "weight" in suffixes else found - {"weight_scale"})

    def is_unused(self, tensor_name: str) -> bool:
        return tensor_name.rpartition(".")[2] in self.unused_suffixes

    def group_layers(self, tensor_names: Iterable[str]) -> dict[str, dict[str, str]]:
        """Groups `tensor_names` by layer name, then by suffix."""
        layers: dict[str, dict[str, str]] = {}
        for name in tensor_names:
            layer, _, stored_suffix = name.rpartition(".")
            if suffix := self.resolve_suffix(stored_suffix):
                layers.setdefault(layer, {})[suffix] = name
        return layers

    def group_quantized_layers(self, tensor_names: Iterable[str]) -> dict[str, dict[str, str]]:
        layers = self.group_layers(tensor_names)
        return {layer: names for layer, names in layers.items() if self.is_quantized(names)}

    def convert(
        self, tensors: Mapping[str, np.ndarray], input_dims: int | None = None, *, layer: str = ""
    ) -> Projection:
        """Converts one linear layer, quantized or not, to MLX's weight layout without loss.

        Args:
            tensors: The layer's tensors by name suffix, such as "qweight", in their stored shapes
                and dtypes, optionally stacked on a leading expert axis. 8-bit float scales may be
                given as uint8.
            input_dims: The expected number of input features, K. An MLX layer whose format is not
                the checkpoint's default needs either this or `layer`.
            layer: The layer's name, for error messages and MLX's per-layer settings.

        Returns:
            A `Projection` of NumPy arrays, with logical shape `[N, K]` or `[E, N, K]`. An array
            shares memory with an input only if it has the same bytes in the same order. A
            layer that no quantized format can hold is decoded to float32.

        Raises:
            ValueError: A tensor is missing, is not part of the format, or has the wrong shape or
                dtype; K differs from `input_dims`; or the layer has no lossless conversion.

        Example:
            >>> dialect = dialect_of({"quantization_config": {"quant_method": "awq"}})
            >>> dialect.convert({
            ...     "qweight": np.zeros((256, 8), np.int32),
            ...     "qzeros": np.zeros((2, 8), np.int32),
            ...     "scales": np.ones((2, 64), np.float16),
            ... })
            Projection((64, 256), affine4-g128)
        """
        used = [suffix for suffix in tensors if suffix not in self.unused_suffixes]
        remaining = {self.resolve_suffix(suffix) or suffix: tensors[suffix] for suffix in used}
        with self._add_error_context(layer):
            if len(remaining) < len(used):
                raise ValueError(f"it has one tensor under two of the names {', '.join(used)}.")
            if self.is_quantized(remaining):
                projection = self._convert_quantized(remaining, input_dims, layer)
                if not projection.format.is_quantized:
                    warnings.warn(_DECODED_WARNING, stacklevel=1)
            else:
                weight = pop_tensor(remaining, "weight", FLOATS)
                projection = Projection(weight, bias=remaining.pop("bias", None))
            if remaining:
                raise ValueError(
                    f"its tensor {min(remaining)} is not part of the format {projection.format}."
                )
            if input_dims not in (None, projection.input_dims):
                raise ValueError(f"it takes rows of {projection.input_dims}, not {input_dims}.")
        return projection

    def describe(
        self, tensors: Mapping[str, Tensor], input_dims: int | None, layer: str
    ) -> Projection:
        """Validates a layer from its header alone. The result has its format and shapes."""
        specs = frozenset((suffix, t.shape, t.dtype) for suffix, t in tensors.items())
        key = specs, input_dims, repr(self.settings.get(layer))
        if key not in self._descriptions:
            dialect = copy.copy(self)
            dialect.reads_values = False
            zeros = {suffix: np.zeros(t.shape, t.dtype) for suffix, t in tensors.items()}
            with np.errstate(all="ignore"):
                projection = dialect.convert(zeros, input_dims, layer=layer)
            self._descriptions[key] = Projection.from_weights(projection, broadcast_zero)
        return self._descriptions[key]

    def check_values(
        self, experts: Sequence[dict[str, Tensor]], read_tensors: ReadTensors, layer: str
    ) -> None:
        """Raises `ValueError` if `convert` would reject any expert, without reading weights."""

    @contextmanager
    def _add_error_context(self, layer: str) -> Iterator[None]:
        try:
            yield
        except (TypeError, ValueError) as error:
            cause = str(error).partition("] ")[2] if str(error).startswith("[") else error
            subject = f"the {self.name} layer {layer}".rstrip()
            raise ValueError(f"[checkpoint] Cannot load {subject}: {cause}") from error

    def _convert_quantized(
        self, tensors: Tensors, input_dims: int | None, layer: str
    ) -> Projection:
        raise NotImplementedError  # Unreachable while `quantized_suffixes` is empty.

    def _check_setting(self, setting: str, value: object, allowed: Sequence[object]) -> None:
        if value not in allowed:
            raise self._make_unsupported_error(
                f"{setting} {value!r} (it must be {format_choices(allowed)})"
            )

    def _make_unsupported_error(self, feature: str) -> ValueError:
        return ValueError(f"[checkpoint] {self.name} with {feature} has no lossless conversion.")


def broadcast_zero(like: np.ndarray | Tensor) -> np.ndarray:
    """Returns zeros that take no memory."""
    return np.broadcast_to(np.zeros((), like.dtype), like.shape)


def get_setting[Value](settings: Settings, key: str, default: Value) -> Value:
    """Returns `settings[key]`, which must have the type of `default`, or `default` if unset."""
    if (value := settings.get(key)) is None:
        return default
    if type(value) is not type(default):
        raise ValueError(
            f"[checkpoint] The setting {key} must be {_JSON_TYPES[type(default)]} but is {value!r}."
        )
    return value


def get_section(settings: Settings, key: str) -> Settings:
    return get_setting(settings, key, {})


def get_subsections(settings: Settings, key: str) -> list[Settings]:
    """Returns the values of `settings[key]`, each of which must be a JSON object."""
    parent = get_section(settings, key)
    return [get_section(parent, name) for name in parent]


def pop_tensor(
    tensors: Tensors,
    suffix: str,
    dtypes: Sequence[str],
    min_ndim: int = 2,
    may_be_empty: bool = False,
) -> np.ndarray:
    """Removes a tensor from `tensors`, validates it and returns it."""
    if suffix not in tensors:
        raise ValueError(f"it has no {suffix} tensor.")
    tensor = tensors.pop(suffix)
    check_array("checkpoint", suffix, tensor, np.ndarray, dtypes)
    if tensor.ndim < min_ndim or not (tensor.size or may_be_empty):
        raise ValueError(f"{suffix} has shape {tensor.shape}.")
    return tensor


def view_as_words(packed: np.ndarray) -> np.ndarray:
    """Reinterprets rows of packed codes, of any integer dtype, as uint32."""
    if packed.strides[-1] != packed.itemsize:
        packed = np.ascontiguousarray(packed)
    return packed.view(np.uint32)


def unpack_codes(words: np.ndarray, bits: int) -> np.ndarray:
    """Returns the `bits`-wide codes of each packed row as uint8."""
    packed = view_as_words(words).view(np.uint8)
    if 8 % bits == 0:
        fields = [packed >> shift & 2**bits - 1 for shift in range(0, 8, bits)]
        return np.stack(fields, -1).reshape(*packed.shape[:-1], packed.shape[-1] * 8 // bits)
    start, shift = np.divmod(np.arange(packed.shape[-1] * 8 // bits) * bits, 8)
    low, high = (packed.take(start + i, axis=-1, mode="clip").astype(np.uint16) for i in (0, 1))
    return (((low | high << 8) >> shift.astype(np.uint16)) & (2**bits - 1)).astype(np.uint8)
