"""Runs the ops on CPU tensors with moe_core's C++ kernels."""

import ctypes
import logging
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import asdict
from functools import cache
from typing import Any

import torch
from torch import Tensor

from cuda_moe.backends import reference
from cuda_moe.descriptors import ExpertFetch, ExpertsDescriptor, WeightDescriptor
from moe_core import Activation
from moe_core.cpu import Argument, TensorLayout, load_library
from moe_core.weights import ARRAY_NAMES

_STRIDED_OPS = "rope", "scaled_dot_product_attention", "cached_attention"
_MAX_DIM = 2**31 - 1
_is_reference_expected = ContextVar("is_reference_expected", default=False)


def run_op(
    op: str, outputs: list[Any], inputs: list[Tensor] | None, /, **arguments: Any
) -> Callable[..., list[Any]] | None:
    """Writes `outputs`. Given `inputs`, may return a function that repeats the call on others."""
    name = op.rpartition(".")[2]
    if not load_library():
        if not _is_reference_expected.get():
            _warn_of_reference()
        reference.run_op(op, outputs, **arguments)
    elif "fetch" in arguments:
        _run_passes(*outputs, **arguments)
    elif name.endswith("_in_place"):
        _run_chain_in_place(name.removesuffix("_in_place"), *outputs, **arguments)
    elif name == "fused_moe_staged":
        ids = torch.arange(arguments["scores"].numel(), device="cpu")
        _run_kernel("fused_moe", outputs, ids=ids.view(arguments["scores"].shape), **arguments)
    else:
        call, addresses = _run_kernel(name, outputs, **arguments)
        # The addresses differ if an input was copied.
        if inputs and addresses == [tensor.data_ptr() for tensor in inputs]:
            return call.repeat
    return None


@contextmanager
def expect_reference() -> Iterator[None]:
    """Omits the warning for tiny internal checks, which use the CPU even if the model does not."""
    token = _is_reference_expected.set(True)
    try:
        yield
    finally:
        _is_reference_expected.reset(token)


@cache
def _warn_of_reference() -> None:
    logging.getLogger("cuda_moe").warning(
        "This installation has no CPU kernels, so CPU tensors run in the NumPy reference, which is "
        "very slow. To build the kernels, reinstall without MOE_CUDA_ONLY."
    )


class _KernelCall:
    """A call's arguments in the C interface's form. It holds no tensor and no address."""

    def __init__(
        self, op: str, outputs: list[Any], arguments: dict[str, Any], inputs: list[Tensor]
    ) -> None:
        """Appends the input tensors to `inputs`, in the order of `arguments`."""
        encoded = _encode_arguments(arguments, inputs)
        layouts = [*map(_encode_layout, inputs + outputs)]
        self._op, self._run = op, load_library().moe_run
        self._header = op.encode(), encoded, _make_array(TensorLayout, layouts)
        self._counts = len(inputs), len(outputs)
        self._pack_addresses = struct.Struct(f"{len(layouts)}P").pack
        self._output_specs = [None if out is None else (out.shape, out.dtype) for out in outputs]

    def write_outputs(self, addresses: list[int], outputs: list[Any]) -> None:
        output_addresses = [0 if out is None else out.data_ptr() for out in outputs]
        packed = self._pack_addresses(*addresses, *output_addresses)
        if error := self._run(*self._header, *self._counts, packed):
            raise RuntimeError(f"[{self._op}] {error.decode()}")

    def repeat(self, addresses: list[int], _: Any) -> list[Any]:
        outputs = [s and torch.empty(s[0], dtype=s[1], device="cpu") for s in self._output_specs]
        self.write_outputs(addresses, outputs)
        return outputs


def _run_kernel(op: str, outputs: list[Any], /, **arguments: Any) -> tuple[_KernelCall, list[int]]:
    """Returns the call, and the addresses of its inputs."""
    inputs: list[Tensor] = []
    prepared = {
        name: _prepare_tensor(op, name, value) if isinstance(value, Tensor) else value
        for name, value in arguments.items()
    }
    call = _KernelCall(op, outputs, prepared, inputs)
    call.write_outputs(addresses := [tensor.data_ptr() for tensor in inputs], outputs)
    for name in ("key_cache", "value_cache"):
        if prepared.get(name) is not arguments.get(name):
            arguments[name].copy_(prepared[name])
    return call, addresses


def _prepare_tensor(op: str, name: str, tensor: Tensor) -> Tensor:
    """Copies `tensor` only if the kernel cannot read it as it is."""
    tensor = tensor.float() if tensor.dtype == torch.float64 else tensor
    if name == "mask":
        mask = tensor[(None,) * (4 - tensor.ndim)]
        return mask.view(torch.uint8) if mask.dtype == torch.bool else mask
    has_heads = op in _STRIDED_OPS and tensor.ndim == 4
    return tensor if has_heads and tensor.stride(-1) == 1 else tensor.contiguous()


def _make_array(element_type: Any, values: Any) -> Any:
    return (element_type * len(values))(*values)


def _encode_layout(tensor: Tensor | None) -> TensorLayout:
    if tensor is None:
        return TensorLayout()
    if max(tensor.shape, default=0) > _MAX_DIM:
        raise ValueError(f"On the CPU, an axis is at most {_MAX_DIM} long: {tuple(tensor.shape)}.")
    dtype = str(tensor.dtype).removeprefix("torch.").encode()
    dims = _make_array(ctypes.c_int, tensor.shape)
    return TensorLayout(dtype, tensor.ndim, dims, _make_array(ctypes.c_int64, tensor.stride()))


def _encode_arguments(arguments: dict[str, Any], inputs: list[Tensor]) -> Any:
    encoded = []
    for name, value in arguments.items():
        if value is None:
            continue
        encoded.append(argument := Argument(name.encode(), input=-1))
        if isinstance(value, Tensor):
            argument.input = len(inputs)
            inputs.append(value)
        elif isinstance(value, str):
            argument.text = value.encode()
        elif isinstance(value, (Activation, WeightDescriptor, ExpertsDescriptor)):
            argument.fields = _encode_arguments(_get_fields(value), inputs)
        else:
            argument.number = value
    return _make_array(Argument, [*encoded, Argument()])


def _get_fields(value: Activation | WeightDescriptor | ExpertsDescriptor) -> dict[str, Any]:
    if isinstance(value, Activation):
        return asdict(value)
    if isinstance(value, ExpertsDescriptor):
        return {name: getattr(value, name) for name in ("gate", "up", "down", "activation")}
    arrays = [a if a is None or len(value.shape) == 3 else a[None] for a in value.arrays]
    format = value.layout.format
    fields = {"mode": format.mode, "bits": format.bits, "group_size": format.group_size}
    return fields | dict(zip(ARRAY_NAMES, arrays, strict=True))


def _run_passes(
    out: Tensor,
    fetch: ExpertFetch,
    x: Tensor,
    ids: Tensor,
    experts: ExpertsDescriptor,
    scores: Tensor | None = None,
    shared: ExpertsDescriptor | None = None,
    shared_gate: Tensor | None = None,
) -> None:
    """Sums the pairs only after the last pass, so that the result is that of resident experts."""

    def compute_pairs(ids: Tensor, **weights: Any) -> Tensor:
        pairs = x.new_empty((*ids.shape, x.shape[-1]), dtype=torch.float32)
        _run_kernel("expert_outputs", [pairs], x=x, ids=ids, **weights)
        return pairs

    passes = (compute_pairs(ids, experts=experts, slot_map=m) for m in fetch.run_passes(None, ids))
    pairs = next(passes)
    for other_pairs in passes:
        pairs += other_pairs
    if scores is None:
        out.copy_(pairs)
        return
    ids = ids.long()
    shared_out = shared and compute_pairs(torch.zeros_like(ids[..., :1]), experts=shared)
    terms = {"pairs": pairs, "scores": scores, "ids": ids.where(ids < fetch.expert_count, -1)}
    _run_kernel("reduce_pairs", [out], **terms, shared_out=shared_out, x=x, gate_weight=shared_gate)


def _run_chain_in_place(
    op: str, out: Tensor, pool: Tensor, slots: Any, targets: Any, **arguments: Any
) -> None:
    """The kernels write only the final states if that output has no token axis."""
    state_name, (batch_size, token_count) = "window" if "x" in arguments else "state", out.shape[:2]
    if slots is None and targets is None and (states := pool[:batch_size]).is_contiguous():
        _run_kernel(op, [out, states], **arguments, **{state_name: states})
        return
    slots = torch.arange(batch_size, device="cpu") if slots is None else slots.long()
    is_active = (slots >= 0) & (slots < len(pool))
    states = pool[slots.where(is_active, 0)].contiguous()
    if targets is None:
        results, targets = states, slots
    else:
        results = states.new_empty((batch_size, token_count, *states.shape[1:]))
        targets = targets.long().where(is_active[:, None], -1)
    _run_kernel(op, [out, results], **arguments, **{state_name: states})
    out[~is_active] = 0
    # In order, since the last of several writes to one slot must remain.
    for target, state in zip(
        targets.flatten().tolist(), results.flatten(0, targets.ndim - 1), strict=True
    ):
        if 0 <= target < len(pool):
            pool[target] = state
