"""`Projection` and `Experts`, validated on construction. Each framework subclasses both."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, ClassVar, Self

import numpy as np

from moe_core.activations import Activation
from moe_core.arrays import FLOATS, Array, check_array, check_instance, check_shape, get_dtype_name
from moe_core.formats import DENSE_FORMATS, Format, check_group_alignment, find_format
from moe_core.formats.fp8 import Fp8, expand_scales

ARRAY_NAMES = ("weight", "scales", "biases", "global_scale", "bias")

MAX_DIM = 2**24
"""The maximum number of experts, rows or columns: kernels index each of them with 32 bits."""


@dataclass(frozen=True, eq=False, repr=False)
class Projection:
    """One matrix per expert, `[E, N, K]`, or a single `[N, K]`, in MLX's layout.

    `biases` are the quantization offsets; `bias` is the linear layer's.
    """

    array_type: ClassVar[type]
    word_dtypes: ClassVar[tuple[str, ...]] = ("uint32",)
    word_type: ClassVar[Any]
    """The dtype object of the framework for packed words."""

    weight: Array
    scales: Array | None = None
    biases: Array | None = None
    _: KW_ONLY
    group_size: int | None = None
    bits: int | None = None
    mode: str = "affine"
    global_scale: Array | None = None
    bias: Array | None = None

    format: Format = field(init=False)
    num_experts: int = field(init=False)
    output_dims: int = field(init=False)
    input_dims: int = field(init=False)

    def __post_init__(self) -> None:
        check_instance("Projection", "weight", self.weight, self.array_type)
        shape = tuple(self.weight.shape)
        check_matrix_shape("Projection", "weight", shape)
        if self.mode == Fp8.mode and self.scales is not None:
            shape = self._normalize_fp8_arrays()
        format = self._find_dense_format() if self.scales is None else self._find_quantized_format()
        vars(self).update(
            format.keywords,
            format=format,
            num_experts=shape[0] if len(shape) == 3 else 1,
            output_dims=shape[-2],
            input_dims=shape[-1] * 32 // format.bits if format.is_quantized else shape[-1],
        )
        if self.bias is not None:
            self._check_array("bias", FLOATS, shape[:-1], "(one value per row of weight)")
        self._check_scale_arrays()

    def _normalize_fp8_arrays(self) -> tuple[int, ...]:
        """Accepts codes and scales as FP8 checkpoints store them. Returns the shape in words."""
        format = find_format("Projection", self.group_size, self.bits, self.mode)
        check_array("Projection", "scales", self.scales, self.array_type, FLOATS)
        has_bytes = get_dtype_name(self.weight.dtype) in ("float8_e4m3fn", "uint8")
        shape = (*self.weight.shape[:-1], self.weight.shape[-1] * (1 if has_bytes else 4))
        check_group_alignment("Projection", format, shape[-1])
        if has_bytes:
            object.__setattr__(self, "weight", self.weight.view(self.word_type))
        if (scales := expand_scales(self.scales, shape, format.group_size)) is not self.scales:
            object.__setattr__(self, "scales", scales)
        return tuple(self.weight.shape)

    def _find_dense_format(self) -> Format:
        dtype = get_dtype_name(self.weight.dtype)
        if dtype in self.word_dtypes:
            raise ValueError(f"[Projection] a {dtype} weight is quantized and needs scales.")
        check_array("Projection", "weight", self.weight, self.array_type, FLOATS)
        unused = [n for n in ("biases", "group_size", "bits") if getattr(self, n) is not None]
        if unused or self.mode != "affine":
            name = unused[0] if unused else "mode"
            raise ValueError(f"[Projection] {name} was given, but a {dtype} weight is unquantized.")
        return DENSE_FORMATS[dtype]

    def _find_quantized_format(self) -> Format:
        format = find_format("Projection", self.group_size, self.bits, self.mode)
        check_array("Projection", "weight", self.weight, self.array_type, self.word_dtypes)
        if (word_count := self.weight.shape[-1]) * 32 % (format.bits * format.group_size):
            raise ValueError(
                f"[Projection] rows of {word_count} words do not hold whole groups of "
                f"{format.group_size} weights at {format.bits} bits."
            )
        return format

    def _check_scale_arrays(self) -> None:
        specs, shape = self.format.scale_arrays, tuple(self.weight.shape)
        for name in ("scales", "biases", "global_scale"):
            spec = specs.get(name)
            if getattr(self, name) is None:
                if spec and spec.is_required:
                    raise ValueError(f"[Projection] mode {self.format.mode!r} needs {name}.")
            elif spec is None:
                raise ValueError(f"[Projection] mode {self.format.mode!r} takes no {name}.")
            else:
                reason = f"for a weight of shape {shape} in format {self.format}"
                expected = spec.compute_shape((*shape[:-1], self.input_dims))
                self._check_array(name, spec.dtypes, expected, reason)

    def _check_array(
        self, name: str, dtypes: tuple[str, ...], shape: tuple[int, ...], reason: str
    ) -> None:
        check_array("Projection", name, getattr(self, name), self.array_type, dtypes)
        check_shape("Projection", name, getattr(self, name), shape, reason)

    @property
    def arrays(self) -> dict[str, Array]:
        """The arrays that are present, by argument name."""
        return {n: getattr(self, n) for n in ARRAY_NAMES if getattr(self, n) is not None}

    @property
    def decoded_shape(self) -> tuple[int, ...]:
        """`[E, N, K]` or `[N, K]`."""
        return (*self.weight.shape[:-1], self.input_dims)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays.values())

    @classmethod
    def from_weights(cls, source: Projection, convert: Callable[[Array], Array]) -> Self:
        """Returns a copy of `source`, of any framework, with `convert` applied to each array."""
        arrays = {name: convert(array) for name, array in source.arrays.items()}
        return cls(**arrays, **source.format.keywords)

    def __reduce__(self) -> tuple[Any, ...]:
        # Copies go through the constructor, since subclasses cache addresses.
        return _rebuild, (type(self), {**self.arrays, **self.format.keywords})

    def __repr__(self) -> str:
        bias = "" if self.bias is None else ", bias"
        return f"Projection({self.decoded_shape}, {self.format}{bias})"


@dataclass(frozen=True, eq=False)
class Experts[P: Projection]:
    """`down(activation(gate(x), up(x)))` for each expert. `gate=None` means not gated."""

    projection_type: ClassVar[type[Projection]]

    gate: P | None
    up: P
    down: P
    activation: Activation = Activation()

    def __post_init__(self) -> None:
        check_instance("Experts", "activation", self.activation, Activation)
        if self.gate is None:
            self.activation.check_ungated("Experts")
        for name, projection in self.projections.items():
            check_instance("Experts", name, projection, self.projection_type)
        for name, projection in self.projections.items():
            dims = (self.intermediate, self.hidden)
            expected = (self.num_experts, *(reversed(dims) if name == "down" else dims))
            shape = (projection.num_experts, projection.output_dims, projection.input_dims)
            if shape != expected:
                raise ValueError(
                    f"[Experts] {name} holds (experts, outputs, inputs) = {shape} "
                    f"but must hold {expected} to match up."
                )

    @property
    def projections(self) -> dict[str, P]:
        gate = {} if self.gate is None else {"gate": self.gate}
        return {**gate, "up": self.up, "down": self.down}

    @property
    def arrays(self) -> dict[str, Array]:
        """The arrays that are present, under names such as "up.scales"."""
        return {
            f"{prefix}.{name}": array
            for prefix, projection in self.projections.items()
            for name, array in projection.arrays.items()
        }

    @property
    def num_experts(self) -> int:
        return self.up.num_experts

    @property
    def hidden(self) -> int:
        return self.up.input_dims

    @property
    def intermediate(self) -> int:
        return self.up.output_dims

    @property
    def nbytes(self) -> int:
        return sum(projection.nbytes for projection in self.projections.values())

    @classmethod
    def from_weights(cls, source: Experts[Any], convert: Callable[[Array], Array]) -> Self:
        """Returns a copy of `source`, of any framework, with `convert` applied to each array."""
        projections: dict[str, Any] = {
            name: cls.projection_type.from_weights(projection, convert)
            for name, projection in source.projections.items()
        }
        return cls(
            projections.get("gate"), projections["up"], projections["down"], source.activation
        )

    @classmethod
    def _synthetic(
        cls,
        convert: Callable[[Array], Array],
        hidden: int,
        intermediate: int,
        num_experts: int,
        seed: int,
        activation: Activation,
        **settings: Any,
    ) -> Self:
        format = find_format("Experts.synthetic", **settings)
        rng = np.random.default_rng(seed)

        def create_projection(outputs: int, inputs: int) -> Any:
            shape = (num_experts, outputs, inputs)
            check_matrix_shape("Experts.synthetic", "a projection", shape)
            check_group_alignment("Experts.synthetic", format, inputs)
            arrays = {n: convert(a) for n, a in format.generate_arrays(rng, shape).items()}
            return cls.projection_type(**arrays, **format.keywords)

        gate, up = (create_projection(intermediate, hidden) for _ in range(2))
        return cls(gate, up, create_projection(hidden, intermediate), activation)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.gate, self.up, self.down, self.activation)


def _rebuild[P: Projection](cls: type[P], arguments: dict[str, Any]) -> P:
    """Pickles refer to this function by name, so renaming it would break stored ones."""
    return cls(**arguments)


def check_matrix_shape(op: str, name: str, shape: tuple[int, ...]) -> None:
    if len(shape) not in (2, 3) or not all(0 < size <= MAX_DIM for size in shape):
        raise ValueError(
            f"[{op}] {name} must have shape [E, N, K] or [N, K], with sizes from 1 to "
            f"{MAX_DIM}, but has shape {shape}."
        )
