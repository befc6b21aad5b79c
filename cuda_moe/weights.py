"""Weights as torch tensors."""

from typing import Any, Self

import torch

from cuda_moe.descriptors import ExpertsDescriptor, WeightDescriptor, ensure_aligned
from cuda_moe.interop import from_numpy
from cuda_moe.quantizers import quantize_weights
from cuda_moe.weights_module import WeightsModule
from moe_core import Activation, weights
from moe_core.validation import Validator


class Projection(weights.Projection, WeightsModule):
    """One matrix per expert, `[E, N, K]`, or a single `[N, K]`, in MLX's layout.

    Args:
        weight: A float matrix, or uint32 or int32 words `[..., N, K * bits / 32]`, held as int32.
        scales, biases: Quantization scales and offsets, `[..., N, K / group_size]`.
        group_size, bits, mode: The format of a quantized `weight`, as in `quantize`. In mode
            fp8, `weight` may be E4M3 bytes, and `scales` per 128 x 128 block, row or matrix.
        global_scale: For nvfp4, a float32 `[E]`, or a scalar for one matrix.
        bias: The linear layer's float bias, `[..., N]`.

    Raises:
        TypeError, ValueError: The tensors do not match the format, or are on different devices.

    Example:
        >>> Projection(torch.randn(8, 32, 64), bias=torch.zeros(8, 32))
        Projection((8, 32, 64), float32, bias)
    """

    array_type, word_type = torch.Tensor, torch.int32
    word_dtypes = ("uint32", "int32")
    descriptor: WeightDescriptor

    def __post_init__(self) -> None:
        super().__post_init__()
        WeightsModule.__init__(self)
        device, requires_grad = self.weight.device, False
        for name, tensor in self.arrays.items():
            if tensor.device != device:
                raise ValueError(
                    f"[Projection] weight is on {device} but {name} is on {tensor.device}."
                )
            requires_grad |= tensor.requires_grad
            # An alias keeps the memory alive if `Module.to` replaces the original's storage.
            alias = (
                tensor.detach().view(torch.int32)
                if tensor.dtype == torch.uint32
                else tensor.detach()
            )
            vars(self)[name] = ensure_aligned(alias) if alias.ndim else alias
        tensors = [getattr(self, name) for name in weights.ARRAY_NAMES]
        vars(self)["descriptor"] = WeightDescriptor(tensors, self.format, requires_grad)


class Experts(weights.Experts[Projection], WeightsModule):
    """The weights of E expert MLPs, each of which computes `down(activation(gate(x), up(x)))`.

    Args:
        gate, up: Projections `[E, I, H]`. `gate` is None for experts without gating.
        down: A projection `[E, H, I]`. Each projection may have its own format.
        activation: SwiGLU by default.

    Raises:
        TypeError, ValueError: The projections' types, shapes or devices do not match.

    Example:
        >>> up, down = quantize(torch.randn(8, 128, 64)), quantize(torch.randn(8, 64, 128))
        >>> experts = Experts(None, up, down, Activation("relu2"))
    """

    projection_type = Projection
    descriptor: ExpertsDescriptor

    def __post_init__(self) -> None:
        super().__post_init__()
        WeightsModule.__init__(self)
        device = self.up.weight.device
        for name, projection in self.projections.items():
            if projection.weight.device != device:
                raise ValueError(
                    f"[Experts] up is on {device} but {name} is on {projection.weight.device}."
                )
        gate = None if self.gate is None else self.gate.descriptor
        parts = gate, self.up.descriptor, self.down.descriptor
        vars(self)["descriptor"] = ExpertsDescriptor(*parts, self.activation)

    @classmethod
    def synthetic(
        cls,
        hidden: int,
        intermediate: int,
        num_experts: int,
        *,
        seed: int = 0,
        activation: Activation = Activation(),
        device: torch.device | str | int | None = None,
        **format: Any,
    ) -> Self:
        """Returns gated experts with random quantized weights, for benchmarks.

        Args:
            hidden, intermediate, num_experts, activation: H, I, E and the activation.
            seed: The same seed gives the same weights in `mlx_moe`.
            device: The default is the GPU, if there is one.
            **format: `group_size`, `bits` and `mode`, as in `quantize`.

        Raises:
            ValueError: The format is unknown, or its group size does not divide H and I.

        Example:
            >>> experts = Experts.synthetic(64, 32, 8, mode="mxfp4")
        """
        if device is None:
            device = "cuda" if torch.cuda.is_available() else "cpu"
        sizes = (hidden, intermediate, num_experts)
        return cls._synthetic(
            lambda a: from_numpy(a).to(device), *sizes, seed, activation, **format
        )


validator = Validator(torch.Tensor, torch.dtype, Projection, Experts)


def quantize(
    w: torch.Tensor, group_size: int | None = None, bits: int | None = None, mode: str = "affine"
) -> Projection:
    """Quantizes weights as `mx.quantize` does, and returns a `Projection` on their device.

    Args:
        w: bfloat16, float16 or float32 `[E, N, K]` or `[N, K]`.
        group_size, bits: None selects the mode's default, which for affine is 64 and 4.
        mode: "affine", "fp8", "mxfp4", "mxfp8" or "nvfp4".

    Raises:
        TypeError, ValueError: `w` or the format is invalid, or `group_size` does not divide K.

    Example:
        >>> quantize(torch.randn(32, 64), bits=8)
        Projection((32, 64), affine8-g64)
    """
    format = validator.quantize(w, group_size, bits, mode)
    return Projection(*quantize_weights(w.detach(), format), **format.keywords)
