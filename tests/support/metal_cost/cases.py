"""The kernels to count: our shaders as the host code specializes them, and MLX's GEMVs."""

from functools import partial
from operator import attrgetter
from typing import NamedTuple

import numpy as np

import mlx_moe
from mlx_moe.weights import from_numpy
from moe_core import reference
from moe_core.formats import DENSE_FORMATS, FORMATS_BY_NAME
from moe_core.shapes import SHAPES
from support import metal_emulator
from support.cases import (
    BF16,
    F16,
    make_experts,
    make_inputs,
    make_normal,
    make_projection,
)
from support.metal_cost.mlx_kernels import get_mlx_kernel
from support.metal_emulator.source import parse_kernels
from support.metal_emulator.toolchain import ROOT
from support.small_ops import (
    make_arguments,
    make_conv_arguments,
    make_hyper_arguments,
    make_state_arguments,
)

HIDDEN, INTERMEDIATE, _, TOP_K = SHAPES["qwen3-30b"]
TILE_SIZE = 8
FORMATS = FORMATS_BY_NAME | DENSE_FORMATS


class Case(NamedTuple):
    kernel: str
    variant: str
    source: str
    weight_count: int | None = None
    """A lane's multiply-adds in one iteration of the decode loop. None counts the whole kernel."""


def _convert_to_mlx(value):
    if isinstance(value, (reference.Experts, reference.Projection)):
        return getattr(mlx_moe, type(value).__name__).from_weights(value, from_numpy)
    return from_numpy(value) if isinstance(value, np.ndarray) else value


def _record_sources(op, *args, **options):
    """Returns the name and source of each distinct kernel that the op dispatches, in order."""
    args, options = map(_convert_to_mlx, args), {n: _convert_to_mlx(v) for n, v in options.items()}
    sources = metal_emulator.trace_kernels(
        partial(attrgetter(op)(mlx_moe), *args, **options)
    ).sources
    return [(name, source) for source in sources for name in parse_kernels(source)]


def _list_format_cases(rng, name, dtype):
    format, variant = FORMATS[name], f"{name}, {dtype}"
    if mlx_kernel := get_mlx_kernel(format, dtype.name):
        yield Case("MLX", variant, *mlx_kernel)
    weight_count = 4 * (16 if format.is_quantized else 8)
    up, down = (
        reference.Projection(**format.generate_arrays(rng, shape, dtype), **format.keywords)
        for shape in ((INTERMEDIATE, HIDDEN), (HIDDEN, INTERMEDIATE))
    )
    experts = reference.Experts(up, up, down)
    inputs = make_inputs(rng, experts, 2, TOP_K, dtype)
    for kernel, source in _record_sources("fused_moe", *(a[0] for a in inputs), experts):
        yield Case(kernel, variant, source, weight_count)
    _, (kernel, gate_up_source), *_ = _record_sources("fused_moe", *inputs, experts)
    yield Case(kernel, variant, gate_up_source, weight_count * TILE_SIZE)


def _list_whole_kernel_cases(rng):
    """Every shader, with all its options, at the sizes of a model that uses it."""
    experts, shared = (make_experts(rng, HIDDEN, INTERMEDIATE, n, "affine4-g64") for n in (4, 1))
    router = make_projection(rng, (4, HIDDEN), "affine8-g64")
    for tokens, dtype in ((1, BF16), (2, BF16), (16, F16)):
        x = make_normal(rng, tokens, HIDDEN, dtype=dtype)
        options = {"shared": shared, "shared_gate": x[0], "norm_weight": x[0], "residual": x}
        yield (
            f"block, {tokens} x {dtype}",
            _record_sources("moe_block", x, router, experts, 4, **options),
        )
    yield "conv_chain", _record_sources("delta.conv_chain", **make_conv_arguments(rng, key_dim=128))
    for key_dim in (96, 128, 256):
        arguments = make_state_arguments(rng, keys=key_dim, values=128)
        yield f"key_dim {key_dim}", _record_sources("delta.state_chain", **arguments)
    yield "rollback", _record_sources("delta.rollback", **make_arguments("delta.rollback", rng))
    yield "expand", _record_sources("hyper.expand", **make_hyper_arguments("expand", rng))
    for op in ("expand_enter", "matmul_expand"):
        for format in ("float32", "affine8-g32"):
            arguments = make_hyper_arguments(op, rng, width=4096, format=format)
            yield f"{op}, {format}", _record_sources(f"hyper.{op}", **arguments)


def list_cases():
    rng = np.random.default_rng(0)
    decoders = {(f.mode, f.code, f.bits): name for name, f in reversed(FORMATS.items())}
    for name in sorted(decoders.values()):
        yield from _list_format_cases(
            rng, name, BF16 if FORMATS[name].is_quantized else np.dtype(name)
        )
    for name in ("affine4-g64", "mxfp4"):
        yield from _list_format_cases(rng, name, F16)
    cases = {}
    for variant, sources in _list_whole_kernel_cases(rng):
        for index, (kernel, source) in enumerate(sources):
            cases.setdefault(source, Case(kernel, f"{variant} [{index}]", source))
    kernels = {name for path in ROOT.glob("metal/*/*") for name in parse_kernels(path.read_text())}
    if missing := kernels - {case.kernel for case in cases.values()}:
        raise LookupError(f"No case dispatches the kernels {sorted(missing)}.")
    yield from sorted(cases.values())
