"""Configures and launches the gated delta kernels, which read strided views without copies."""

import math
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cuda_moe.backends.cuda.codegen import (
    WARP_SIZE,
    Config,
    Dtype,
    Kernel,
    ceil_div,
    create_kernel,
    name_members,
)
from cuda_moe.backends.cuda.common import get_dtype
from cuda_moe.backends.cuda.runtime import Launcher
from cuda_moe.descriptors import ensure_contiguous

_VECTOR_SIZE = 4
_ROLLBACK_PREFETCH_DEPTH = 4
_SPLIT_HEAD_WARPS, _MIN_WARPS = 2, 4
_VECTOR_TYPES = {2: "uint16", 4: "uint32", 8: "uint64", 16: "uint4"}


class SlotIndexer(NamedTuple):
    """The kernels' struct of that name. Without a pool, each token has its own snapshot."""

    token_count: int
    pool: Tensor | None = None
    slots: Tensor | None = None
    targets: Tensor | None = None

    @property
    def config(self) -> tuple[Dtype, Dtype, bool]:
        """The values of Slot, Target and kInPlace."""
        return get_dtype(self.slots), get_dtype(self.targets), self.pool is not None

    def get_arguments(self) -> dict[str, Any]:
        slots, targets = ensure_contiguous(self.slots), ensure_contiguous(self.targets)
        size = 0 if self.pool is None else len(self.pool)
        return dict(slots=slots, targets=targets, pool_size=size, token_count=self.token_count)

    def get_strides(self, snapshots: Tensor) -> tuple[int, ...]:
        """Returns the stride between slots, followed by the strides within one."""
        return snapshots.stride() if self.pool is not None else snapshots.stride()[1:]


def _get_states(outputs: list[Tensor], **state: Any) -> tuple[Tensor, Tensor, SlotIndexer]:
    """Returns the states to read and those to write: a pool, or the input and the snapshots."""
    if "pool" in state:
        return state["pool"], state["pool"], SlotIndexer(outputs[0].shape[1], **state)
    [initial] = state.values()
    return initial, outputs[1], SlotIndexer(outputs[0].shape[1])


def _get_strided_arguments(**tensors: Tensor) -> dict[str, Any]:
    return {name: dict(data=tensor, strides=tensor.stride()) for name, tensor in tensors.items()}


def conv_chain(
    launcher: Launcher,
    outputs: list[Tensor],
    x: Tensor,
    weight: Tensor,
    key_heads: int,
    key_dim: int,
    **state: Any,
) -> None:
    window, windows, indexer = _get_states(outputs, **state)
    (channels, taps), heads = weight.shape, 2 * key_heads
    dtypes = x.dtype, weight.dtype, window.dtype
    kernel = _configure_conv(channels, taps, heads, key_dim, *dtypes, *indexer.config)
    launcher.launch(
        kernel,
        len(x) * (heads + ceil_div(channels - heads * key_dim, kernel.threads)),
        **_get_strided_arguments(x=x, weight=weight, window=window),
        windows=dict(data=windows, strides=indexer.get_strides(windows)),
        indexer=indexer.get_arguments(),
        out=outputs[0],
    )


@cache
def _configure_conv(channels: int, taps: int, heads: int, head_dim: int, *rest: object) -> Kernel:
    names = "kChannels kTaps kHeads kHeadSize X Weight Window Slot Target kInPlace"
    config = name_members(names, channels, taps, heads, head_dim, *rest)
    threads = WARP_SIZE * ceil_div(head_dim, WARP_SIZE)
    return create_kernel("delta_conv", "delta/conv", threads, **config)


class HeadShape(NamedTuple):
    key_heads: int
    heads: int
    value_dim: int
    key_dim: int


StateLayout = tuple[tuple[int, ...], bool]
"""The strides within a state, and whether every state is aligned to a vector."""


def _get_state_layout(states: Tensor, strides: tuple[int, ...]) -> StateLayout:
    offset = states.data_ptr() // states.element_size()
    return strides[1:], (offset | strides[0]) % _VECTOR_SIZE == 0


def state_chain(
    launcher: Launcher,
    outputs: list[Tensor],
    z: Tensor | None,
    norm_weight: Tensor | None,
    eps: float,
    **rest: Any,
) -> None:
    inputs, y = {name: rest.pop(name) for name in ("q", "k", "v", "decay", "beta")}, outputs[0]
    state, states, indexer = _get_states(outputs, **rest)
    shape, strides = HeadShape(inputs["q"].shape[2], *state.shape[1:]), indexer.get_strides(states)
    # With few heads, more SMs store the snapshots sooner, despite the separate norm kernel.
    has_idle_sms = 2 * len(y) * shape.heads <= launcher.device.sm_count
    stores_snapshots = indexer.pool is None or indexer.targets is not None
    kernel, blocks_per_head, norm_kernel = _configure_recurrence(
        shape,
        has_idle_sms and indexer.token_count > 2 and stores_snapshots,
        (_get_state_layout(state, state.stride()), _get_state_layout(states, strides)),
        tuple(tensor.dtype for tensor in (*inputs.values(), state)),
        (get_dtype(z), get_dtype(norm_weight), y.dtype),
        indexer.config,
    )
    gate = dict(data=z, strides=(0,) * 4 if z is None else z.stride())
    norm = dict(z=gate, weight=ensure_contiguous(norm_weight), eps=eps, y=y)
    result = launcher.allocate(y.numel(), torch.float32) if norm_kernel else y
    slots = indexer.get_arguments()
    launcher.launch(
        kernel,
        len(y) * shape.heads * blocks_per_head,
        **_get_strided_arguments(**inputs),
        initial=dict(data=state, stride=state.stride(0)),
        snapshots=dict(data=states, stride=strides[0]),
        indexer=slots,
        norm=norm | {"y": result},
    )
    if norm_kernel:
        block_count = y.numel() // shape.value_dim
        launcher.launch(norm_kernel, block_count, outputs=result, indexer=slots, norm=norm)


conv_chain_in_place, state_chain_in_place = conv_chain, state_chain


@cache
def _configure_recurrence(
    shape: HeadShape,
    splits_heads: bool,
    layouts: tuple[StateLayout, StateLayout],
    input_dtypes: tuple[Dtype, ...],
    norm_dtypes: tuple[Dtype, ...],
    indexer: tuple[object, ...],
) -> tuple[Kernel, int, Kernel | None]:
    """Returns the kernel, its blocks per head, and a norm kernel if a head spans several blocks."""
    key_heads, heads, value_dim, key_dim = shape
    lanes = 8 if key_dim <= 128 else 16  # Sets the summation order, so it depends on nothing else.
    values_per_warp = WARP_SIZE // lanes * _VECTOR_SIZE
    max_warps = _SPLIT_HEAD_WARPS if splits_heads else 16 if key_dim <= 128 else 8
    warps = min(ceil_div(value_dim, values_per_warp), max_warps)
    blocks_per_head, norm_kernel = ceil_div(value_dim, warps * values_per_warp), None
    config = name_members("kHeads kValueDim Slot Target kInPlace", heads, value_dim, *indexer)
    if blocks_per_head > 1 and norm_dtypes[0]:
        norm = config | name_members("Z NormWeight Y", *norm_dtypes)
        norm_kernel = create_kernel("delta_gated_norm", "delta/gated_norm", WARP_SIZE, **norm)
        norm_dtypes = None, None, torch.float32
    kernel = create_kernel(
        "delta_recurrence",
        "delta/recurrence",
        WARP_SIZE * max(warps, _MIN_WARPS),
        2 if warps == 8 else 1,
        kStateThreads=WARP_SIZE * warps,
        kKeyDim=key_dim,
        kHeadsPerKeyHead=heads // key_heads,
        kLanesPerValue=lanes,
        kIsRagged=key_dim % (lanes * _VECTOR_SIZE) > 0 or value_dim % (warps * values_per_warp) > 0,
        kQueryScale=key_dim**-0.5,
        Initial=_create_state_config(shape, *layouts[0]),
        Snapshots=_create_state_config(shape, *layouts[1]),
        **config,
        **name_members("Q K V Decay Beta State Z NormWeight Y", *input_dtypes, *norm_dtypes),
    )
    return kernel, blocks_per_head, norm_kernel


def _create_state_config(shape: HeadShape, strides: tuple[int, ...], is_aligned: bool) -> Config:
    head, value, key = strides
    axis = "VectorAxis::none"
    if is_aligned and key == 1 and math.gcd(head, value, shape.key_dim) % _VECTOR_SIZE == 0:
        axis = "VectorAxis::keys"
    elif is_aligned and value == 1 and math.gcd(head, key, shape.value_dim) % _VECTOR_SIZE == 0:
        axis = "VectorAxis::values"
    return Config(kHeadStride=head, kValueStride=value, kKeyStride=key, kVectorAxis=axis)


def rollback(
    launcher: Launcher, outputs: list[Tensor], initial: Tensor, snapshots: Tensor, keep: Tensor
) -> None:
    [out], (batch_size, token_count) = outputs, snapshots.shape[:2]
    initial, snapshots = _ensure_contiguous_rows(initial, 1), _ensure_contiguous_rows(snapshots, 2)
    strides = [out.itemsize * stride for stride in (initial.stride(0), *snapshots.stride()[:2])]
    row_bytes = out.nbytes // batch_size
    vector_bytes = math.gcd(16, row_bytes, initial.data_ptr(), snapshots.data_ptr(), *strides)
    kernel, vector_count = _configure_rollback(vector_bytes, keep.dtype), row_bytes // vector_bytes
    blocks_per_sequence = ceil_div(vector_count, kernel.threads * _ROLLBACK_PREFETCH_DEPTH)
    launcher.launch(
        kernel,
        batch_size * blocks_per_sequence,
        initial=initial,
        snapshots=snapshots,
        **name_members("initial_stride sequence_stride token_stride", *strides),
        keep=ensure_contiguous(keep),
        token_count=token_count,
        vector_count=vector_count,
        blocks_per_sequence=blocks_per_sequence,
        out=out,
    )


def _ensure_contiguous_rows(tensor: Tensor, outer_axes: int) -> Tensor:
    is_usable = tensor.is_contiguous() or tensor[(0,) * outer_axes].is_contiguous()
    return tensor if is_usable else tensor.contiguous()


@cache
def _configure_rollback(vector_bytes: int, keep: torch.dtype) -> Kernel:
    values = _VECTOR_TYPES[vector_bytes], keep, _ROLLBACK_PREFETCH_DEPTH
    config = name_members("Vector Count kPrefetchDepth", *values)
    return create_kernel("delta_rollback", "delta/rollback", 256, **config)
