"""Weights as MLX arrays."""

import copy
import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import ml_dtypes
import mlx.core as mx
import numpy as np

from mlx_moe.devices import Stream
from mlx_moe.extension import native
from mlx_moe.weights_module import ParameterField, WeightsModule
from moe_core import Activation, weights
from moe_core.arrays import check_instance, check_shape
from moe_core.formats import GGUF_FORMATS, GLOBAL_SCALE_DIVISOR, Format
from moe_core.formats.fp8 import E4M3_MAX, Fp8
from moe_core.validation import Validator
from moe_core.validation.base import check_count


class Projection(weights.Projection, WeightsModule):
    """One matrix per expert, `[E, N, K]`, or a single `[N, K]`, as `mx.quantize` returns them.

    The constructor evaluates the arrays. Later assignments into them do not affect it.

    Args:
        weight: A float matrix, or packed uint32 words `[..., N, K * bits / 32]`.
        scales, biases: Quantization scales and offsets, `[..., N, K / group_size]`.
        group_size, bits, mode: The format of a quantized `weight`, as in `quantize`. In mode
            fp8, `weight` may be E4M3 bytes, and `scales` per 128 x 128 block, row or matrix.
        global_scale: For nvfp4, a float32 `[E]`, or a scalar for one matrix.
        bias: The linear layer's float bias, `[..., N]`.

    Raises:
        TypeError, ValueError: The arrays' dtypes or shapes do not match the format.

    Example:
        >>> Projection(mx.random.normal((8, 32, 64)), bias=mx.zeros((8, 32)))
        Projection((8, 32, 64), float32, bias)
    """

    array_type, word_type = mx.array, mx.uint32
    weight, scales, biases, global_scale, bias = map(ParameterField.create, weights.ARRAY_NAMES)

    def __post_init__(self) -> None:
        WeightsModule.__init__(self)

    def __setitem__(self, name: str, array: mx.array) -> None:
        """Called by `update` and `load_weights` to replace an array."""
        check_instance("Projection", name, array, mx.array)
        check_shape("Projection", name, array, self[name].shape, "(its current shape)")
        dict.__setitem__(self, name, copy.copy(array))
        dict.__setitem__(self, "weight", copy.copy(self["weight"]))  # Invalidates the bindings.

    @property
    def native(self) -> Any:
        handle, weight = self._binding
        return handle if self.get("weight") is weight else self._bind()

    def _bind(self) -> Any:
        weights.Projection.__post_init__(self)
        arrays = (getattr(self, name) for name in weights.ARRAY_NAMES)
        dtypes = (f"{name}:{array.dtype}" for name, array in self.arrays.items())
        handle = native.Projection(to_native_format(self.format), *arrays)
        layout = f"{self.output_dims}x{self.input_dims} strides:{native.get_row_strides(handle)}"
        specialization = " ".join([str(self.format), layout, *dtypes])
        vars(self).update(_specialization=specialization, _binding=(handle, self.weight))
        return handle


class Experts(weights.Experts[Projection], WeightsModule):
    """The weights of E expert MLPs, each of which computes `down(activation(gate(x), up(x)))`.

    Args:
        gate, up: Projections `[E, I, H]`. `gate` is None for experts without gating.
        down: A projection `[E, H, I]`. Each projection may have its own format.
        activation: SwiGLU by default.

    Raises:
        TypeError, ValueError: The projections' types or shapes do not match.

    Example:
        >>> up, down = (quantize(mx.random.normal(s)) for s in [(8, 128, 64), (8, 64, 128)])
        >>> experts = Experts(None, up, down, Activation("relu2"))
    """

    projection_type = Projection
    gate, up, down = map(ParameterField.create, ("gate", "up", "down"))

    def __post_init__(self) -> None:
        WeightsModule.__init__(self)

    def __setitem__(self, name: str, projection: Projection) -> None:
        """Called by `update_modules` to replace a projection."""
        dataclasses.replace(self, **{name: projection})  # type: ignore[arg-type]  # Validates it.
        dict.__setitem__(self, name, projection)
        WeightsModule.__init__(self)

    @property
    def native(self) -> Any:
        handle, get_gate, gate, get_up, up, get_down, down = self._binding
        if get_gate("weight") is gate and get_up("weight") is up and get_down("weight") is down:
            return handle
        return self._bind()

    def _bind(self) -> Any:
        weights.Experts.__post_init__(self)
        handle = native.Experts(
            None if self.gate is None else self.gate.native,
            self.up.native,
            self.down.native,
            to_native_activation(self.activation),
        )
        parts = [projection.specialization for projection in self.projections.values()]
        projections = self.gate or self.up, self.up, self.down
        sources = (item for p in projections for item in (p.get, p.weight))
        specialization = ", ".join([*parts, repr(self.activation)])
        vars(self).update(_specialization=specialization, _binding=(handle, *sources))
        return handle

    @classmethod
    def synthetic(
        cls,
        hidden: int,
        intermediate: int,
        num_experts: int,
        *,
        seed: int = 0,
        activation: Activation = Activation(),
        **format: Any,
    ) -> Self:
        """Returns gated experts with random quantized weights, for benchmarks.

        Args:
            hidden, intermediate, num_experts, activation: H, I, E and the activation.
            seed: The same seed gives the same weights in `cuda_moe`.
            **format: `group_size`, `bits` and `mode`, as in `quantize`.

        Raises:
            ValueError: The format is unknown, or its group size does not divide H and I.

        Example:
            >>> experts = Experts.synthetic(64, 32, 8, mode="mxfp4")
        """
        sizes = (hidden, intermediate, num_experts)
        return cls._synthetic(from_numpy, *sizes, seed, activation, **format)


class MlxValidator(Validator):
    def _check_indices(self, op: str, name: str, array: Any, *expected: Any) -> None:
        if name != "positions" or type(array) is not int:  # MLX builds a graph for every step.
            super()._check_indices(op, name, array, *expected)

    def _check_head_size(self, op: str, name: str, size: int) -> None:
        """Unlike the CUDA kernels, the CPU kernels and `mx.fast` take any size."""
        check_count(op, f"the head size of {name}", size, weights.MAX_DIM)


validator = MlxValidator(mx.array, mx.Dtype, Projection, Experts)


def quantize(
    w: mx.array,
    group_size: int | None = None,
    bits: int | None = None,
    mode: str = "affine",
    *,
    stream: Stream = None,
) -> Projection:
    """Quantizes weights as `mx.quantize` does, and returns a `Projection`.

    Args:
        w: bfloat16, float16 or float32 `[E, N, K]` or `[N, K]`.
        group_size, bits: None selects the mode's default, which for affine is 64 and 4.
        mode: "affine", "fp8", "mxfp4", "mxfp8" or "nvfp4".
        stream: An MLX stream or device, or None for the default stream.

    Raises:
        TypeError, ValueError: `w` or the format is invalid, or `group_size` does not divide K.

    Example:
        >>> quantize(mx.random.normal((32, 64)), bits=8)
        Projection((32, 64), affine8-g64)
    """
    format = validator.quantize(w, group_size, bits, mode)
    return Projection(*quantize_arrays(w, format, stream), **format.keywords)


def quantize_arrays(w: mx.array, format: Format, stream: Stream = None) -> Sequence[mx.array]:
    """Returns the lazy packed words, scales and any offsets."""
    if format.is_mlx_native:
        return mx.quantize(w, **format.keywords, stream=stream)
    with mx.stream(stream or mx.default_device()):
        groups = mx.unflatten(w, -1, (-1, format.group_size)).astype(mx.float32)
        scales = (groups.abs().max(-1, keepdims=True) / E4M3_MAX).astype(mx.bfloat16)
        values = mx.clip(mx.where(scales == 0, 0, groups / scales), -E4M3_MAX, E4M3_MAX)
        return mx.to_fp8(values).reshape(w.shape).view(mx.uint32), scales[..., 0]


def dequantize(projection: Projection, *, stream: Stream = None) -> mx.array:
    """Returns the weights as float32 `[E, N, K]` or `[N, K]`, without the linear bias.

    Args:
        projection: Weights in any format.
        stream: An MLX stream or device, or None for the default stream.

    Raises:
        TypeError: `projection` is not a `Projection`.

    Example:
        >>> w = dequantize(quantize(mx.random.normal((32, 64))))
    """
    validator.dequantize(projection)
    with mx.stream(stream or mx.default_device()):
        return decode_arrays(projection.format, **projection.arrays)


def decode_arrays(format: Format, weight: mx.array, **arrays: mx.array) -> mx.array:
    """Like `dequantize`, but evaluates nothing."""
    if not format.is_quantized:
        return weight.astype(mx.float32)
    scales, biases = arrays["scales"], arrays.get("biases")
    if format.mode == Fp8.mode:
        codes = mx.from_fp8(weight.view(mx.uint8), mx.float32)
        return (codes.reshape(*scales.shape, -1) * scales[..., None]).reshape(codes.shape)
    if format in GGUF_FORMATS:
        return native.dequantize_gguf(to_native_format(format), weight, scales, biases, None)
    if biases is not None:  # MLX computes in the dtype of the scales.
        scales, biases = scales.astype(mx.float32), biases.astype(mx.float32)
    w = mx.dequantize(weight, scales, biases, **format.keywords, dtype=mx.float32)
    if (global_scale := arrays.get("global_scale")) is None:
        return w
    return w * (global_scale / GLOBAL_SCALE_DIVISOR)[..., None, None]


def to_native_format(format: Format) -> Any:
    return native.Format(native.FormatMode[format.mode], format.bits, format.group_size)


def to_native_activation(activation: Activation) -> Any:
    kind = native.ActivationKind[activation.kind]
    return native.Activation(kind, activation.bound, activation.alpha, activation.up_offset)


def to_numpy(array: mx.array) -> np.ndarray:
    mx.eval(array)  # The buffer protocol cannot propagate an evaluation error.
    if array.dtype == mx.bfloat16:
        return np.array(array.view(mx.uint16)).view(ml_dtypes.bfloat16)
    return np.array(array)


def from_numpy(array: np.ndarray) -> mx.array:
    """Like `mx.array`, but preserves every dtype, bfloat16 and float64 included."""
    if array.dtype.name == "bfloat16":
        return mx.array(array.view(np.uint16)).view(mx.bfloat16)
    if array.dtype.name.startswith("float8"):  # As in `mx.load`.
        return mx.array(array.view(np.uint8))
    return mx.array(array, dtype=getattr(mx, array.dtype.name.replace("bool", "bool_")))
