"""Configures the attention kernels. No kernel depends on the batch size or on a length."""

import math
from functools import cache
from typing import Any, NamedTuple

import torch

from cuda_moe.backends.cuda.codegen import (
    WARP_SIZE,
    Config,
    Dtype,
    Kernel,
    ceil_div,
    create_kernel,
    name_members,
)
from cuda_moe.backends.cuda.common import MMA_ROWS

_DECODE_SHARED_BYTES = 144 << 10
"""Leaves L1 for the loads of the kernels that overlap this one."""
_PRODUCER_WARPS = 4
_BARRIER_BYTES = 1024


class AttentionSpec(NamedTuple):
    dtype: torch.dtype
    key_heads: int
    group_size: int
    head_size: int
    value_size: int
    has_gate: bool
    mask: Dtype
    sink: Dtype
    position: Dtype

    @property
    def config(self) -> dict[str, Any]:
        names = "T kKeyHeads kGroupSize kHeadSize kValueSize kHasGate Mask Sink Position"
        return name_members(names, *self)

    @property
    def row_bytes(self) -> tuple[int, int]:
        """The size of a key and of a value in shared memory, in whole 128-byte panels."""
        key, value = (self.dtype.itemsize * size for size in (self.head_size, self.value_size))
        return ceil_div(key, 128) * 128, ceil_div(value, 128) * 128


class TransformSpec(NamedTuple):
    """The rotation, and each norm's weight dtype and number of heads that share one RMS."""

    pair_count: int = 0
    interleaved: bool = False
    q_norm: tuple[Dtype, int] = (None, 1)
    k_norm: tuple[Dtype, int] = (None, 1)

    def create_config(self, head_size: int) -> dict[str, Any]:
        length = math.gcd(4, self.pair_count, head_size)
        lanes = 1 << (ceil_div(head_size, 2 * length) - 1).bit_length()
        return {
            "kPairs": self.pair_count,
            "kInterleaved": self.interleaved,
            "kVectorLength": length,
            "kLanesPerHead": min(lanes, WARP_SIZE),
            "QueryNorm": Config(Weight=self.q_norm[0], kHeads=self.q_norm[1]),
            "KeyNorm": Config(Weight=self.k_norm[0], kHeads=self.k_norm[1]),
        }


@cache
def configure_rope(transform: TransformSpec, heads: int, head_size: int, *dtypes: Dtype) -> Kernel:
    config = name_members("kHeads kHeadSize T Position", heads, head_size, *dtypes)
    config |= transform.create_config(head_size)
    return create_kernel("rope", "attention/rotary", 128, **config)


@cache
def configure_append(spec: AttentionSpec, transform: TransformSpec) -> Kernel:
    config = spec.config | transform.create_config(spec.head_size)
    return create_kernel("attention_append", "attention/rotary", 128, **config)


@cache
def configure_decode(
    spec: AttentionSpec, transform: TransformSpec, is_constant: bool, max_shared_bytes: int
) -> tuple[Kernel, int, int]:
    """Returns the kernel, the query heads per block, and the minimum number of keys per split."""
    rows = max(n for n in range(1, MMA_ROWS + 1) if spec.group_size % n == 0)
    for warps, stages in ((8, 2), (8, 1), (4, 1), (2, 1)):
        # The queries, weights and maxima have 16 rows, and a stage has 16 per warp.
        row_bytes = spec.row_bytes[0] + max(128, 16 * warps * spec.dtype.itemsize) + 4 * warps
        shared_bytes = MMA_ROWS * (row_bytes + stages * warps * sum(spec.row_bytes))
        if shared_bytes <= min(max_shared_bytes, _DECODE_SHARED_BYTES):
            break
    min_split_keys = min(MMA_ROWS * warps, 128 if sum(spec.row_bytes) <= 512 else 64)
    kernel = create_kernel(
        "attention_decode",
        "attention/decode",
        WARP_SIZE * warps,
        1 if spec.dtype is torch.float32 else 2,  # Leaves registers for the overlapping kernels.
        shared_bytes,
        kSharedBytes=shared_bytes,
        kRows=rows,
        kStages=stages,
        kMinSplitKeys=min_split_keys,
        kHasConstantWeights=is_constant,
        kFoldsScale=False,
        **spec.config,
        **transform.create_config(spec.head_size),
    )
    return kernel, rows, min_split_keys


@cache
def configure_prefill(
    spec: AttentionSpec, is_causal: bool, folds_scale: bool, has_wgmma: bool, max_shared_bytes: int
) -> tuple[Kernel, int]:
    """Returns the kernel, and the number of rows in a query tile."""
    is_half, is_narrow = spec.dtype.itemsize == 2, spec.value_size <= 128
    uses_wgmma = has_wgmma and is_half and spec.head_size % 16 == spec.value_size % 64 == 0
    # Only wgmma kernels can move registers from the producers, which 8 wide consumers would need.
    warps = 8 if uses_wgmma or (is_half and is_narrow and spec.head_size <= 128) else 4
    max_keys = (128 if is_narrow and folds_scale else 64) if uses_wgmma else 64 if is_half else 16
    query_bytes, key_bytes = warps * MMA_ROWS * spec.row_bytes[0], sum(spec.row_bytes)
    candidates = [
        (keys, query_stages, stages, query_stages * query_bytes + stages * keys * key_bytes)
        for keys in (128, 64, 32, 16)
        for query_stages, stages in ((2, 2), (1, 2))
        if keys <= max_keys
    ]
    keys, query_stages, stages, shared_bytes = next(
        (
            candidate
            for candidate in candidates
            if candidate[3] + _BARRIER_BYTES <= max_shared_bytes
        ),
        (16, 1, 1, query_bytes + 16 * key_bytes),
    )
    kernel = create_kernel(
        "attention_prefill",
        "attention/prefill",
        WARP_SIZE * (warps + _PRODUCER_WARPS),
        1,
        shared_bytes,
        _define_wgmma(spec, keys) if uses_wgmma else "",
        **name_members("kKeys kQueryStages kStages", keys, query_stages, stages),
        kSharedBytes=shared_bytes,
        kUsesWgmma=uses_wgmma,
        kIsCausal=is_causal,
        kFoldsScale=folds_scale,
        **spec.config,
    )
    return kernel, warps * MMA_ROWS


def _define_wgmma(spec: AttentionSpec, key_count: int) -> str:
    """Defines the two functions that `prefill.cuh` declares. Values are a transposed operand."""
    types = "f16.f16" if spec.dtype is torch.float16 else "bf16.bf16"

    def define(signature: str, columns: int, operands: str, *inputs: str) -> str:
        outputs = [f'"+f"(d[{i // 4}][{i // 2 % 2}][{i % 2}])' for i in range(columns // 2)]
        names = [f"%{i}" for i in range(len(outputs) + len(inputs))]
        return (
            f'void {signature} {{\n  asm volatile("{{ .reg .pred p; setp.ne.b32 p, {names[-1]}, 0; '
            f"wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{types} "
            f"{{{', '.join(names[: len(outputs)])}}}, {operands.format(*names[len(outputs) :])}; "
            f'}}"\n    : {", ".join(outputs)} : {", ".join(inputs)});\n}}\n'
        )

    return define(
        "wgmma_scores(Accumulator* d, uint64 a, uint64 b, int accumulates)",
        key_count,
        "{}, {}, p, 1, 1, 0, 0",
        *('"l"(a)', '"l"(b)', '"r"(accumulates)'),
    ) + define(
        "wgmma_values(Accumulator* d, uint32 a0, uint32 a1, uint32 a2, uint32 a3, uint64 b)",
        spec.value_size,
        "{{{}, {}, {}, {}}}, {}, p, 1, 1, 1",
        *(*(f'"r"(a{i})' for i in range(4)), '"l"(b)', '"r"(1)'),
    )
