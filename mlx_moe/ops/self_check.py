"""Compares each path of each Metal specialization with the reference, before its first use.

A specialization is what the kernels are compiled for: dtypes, formats, options, and the weights'
column counts and row strides. Row counts, token counts and scalars are run-time parameters, so the
samples keep them small and still run the same compiled kernels.
"""

import math
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_moe.extension import native
from mlx_moe.ops import samples
from mlx_moe.weights import Experts, Projection, to_numpy
from moe_core import Activation, reference
from moe_core.accuracy import TOLERANCES, compute_row_error

_TOKEN_COUNTS = {"gemv": 1, "grouped": 4, "sorted": 16, "kernel": 2}
# MLX's GEMMs round each intermediate to 16 bits, and on M5 they round float32 operands to TF32.
_SORTED_TOLERANCES = {"bfloat16": 2.5e-2, "float16": 1e-2, "float32": 1e-2}
# Outputs may be rounded to the dtype of any of these arguments.
_ROUNDING_NAMES = ("x", "up_out", "pairs", "shared_out", "streams", "state", "z", "v")


class Verdict(NamedTuple):
    """The result of one self-check. Unless `error` is None, such calls use built-in MLX ops."""

    op: str
    path: str
    """"gemv", "grouped" or "sorted" for a matmul, and "kernel" for an op that has one path."""
    specialization: str
    error: str | None


_verdicts: dict[Hashable, Verdict] = {}


def get_verdicts() -> list[Verdict]:
    """Returns a verdict for each path and specialization that has been used so far."""
    return list(_verdicts.values())


@contextmanager
def use_result_cache(cache: dict[Hashable, Verdict]) -> Iterator[None]:
    """Keeps verdicts in `cache` within this block, for tests. An empty one forces new checks."""
    global _verdicts
    previous, _verdicts = _verdicts, cache
    try:
        yield
    finally:
        _verdicts = previous


def verify_kernel(op: str, run: Callable[..., Any], arguments: dict[str, Any]) -> bool:
    """Returns whether `run`, which is `op` on Metal, is correct for `arguments`, or warns once."""
    specialization = tuple(map(_get_specialization, arguments, arguments.values()))
    for path in _select_paths(op, arguments):
        if (verdict := _verdicts.get(key := (op, path, specialization))) is None:
            items = zip(arguments, specialization, strict=True)
            description = "; ".join(f"{name}: {s}" for name, s in items if s is not None)
            verdict = Verdict(op, path, description, _find_error(op, path, run, arguments))
            if verdict.error is not None:
                warnings.warn(
                    f"[{op}] A Metal kernel failed its self-check, so these calls fall back to "
                    f"built-in MLX ops, which are slower. Please report this: on the {path} path, "
                    f"{verdict.error}",
                    stacklevel=5,
                )
            _verdicts[key] = verdict
        if verdict.error is not None:
            return False
    return True


def _get_specialization(name: str, value: Any) -> Hashable:
    if isinstance(value, mx.array):
        return (value.dtype, value.shape[-1]) if name in ("state", "ids", "scores") else value.dtype
    if isinstance(value, (Projection, Experts)):
        return value.specialization
    if value is None or name == "k" or isinstance(value, (bool, str, mx.Dtype, Activation)):
        return value
    return 1 if name == "scale" and value == 1 else "number"  # The sorted path skips a scale of 1.


def _select_paths(op: str, arguments: dict[str, Any]) -> tuple[str, ...]:
    """Returns the paths that a call can take."""
    get = arguments.get
    weights = (
        get("experts") or get("pool") or get("down") or ("x" in arguments and get("projection"))
    )
    if not weights:
        return ("kernel",)
    if any(
        native.is_traced(arguments[name])
        for name in ("x", "up_out", "ids", "scores")
        if get(name) is not None
    ):
        return "gemv", "grouped", "sorted"  # vmap and shapeless compilation hide the token count.
    matrices = [w.up if isinstance(w, Experts) else w for w in (weights, get("shared")) if w]
    width = max(max(matrix.input_dims, matrix.output_dims) for matrix in matrices)
    expert_count = weights.num_experts if get("slot_map") is None else arguments["slot_map"].size
    token_count = math.prod(arguments["ids" if "ids" in arguments else "x"].shape[:-1])
    top_k, is_block = samples.get_top_k(arguments), op == "moe_block"
    path = native.select_metal_path(token_count, top_k, expert_count, width, is_block).name
    # The router's matmul takes the sorted path at fewer tokens than the experts do.
    return (path, "sorted") if is_block and token_count >= _TOKEN_COUNTS["sorted"] else (path,)


def _find_error(
    op: str, path: str, run: Callable[..., Any], arguments: dict[str, Any]
) -> str | None:
    tolerances = _SORTED_TOLERANCES if path == "sorted" else TOLERANCES
    for sample in samples.create_samples(op, arguments, _TOKEN_COUNTS[path], path != "sorted"):
        dtypes = [sample[n].dtype.name for n in _ROUNDING_NAMES if sample.get(n) is not None]
        tolerance = max(tolerances.get(name, 0) for name in ("float32", *dtypes))
        try:
            outputs = run(**{name: samples.convert_to_mlx(v) for name, v in sample.items()})
            outputs = outputs if isinstance(outputs, tuple) else (outputs,)
            actual = [None if a is None else to_numpy(a) for a in outputs]
        except (RuntimeError, ValueError) as failure:
            return str(failure)
        sample.pop("out_dtype", None)
        expected = attrgetter(op)(reference)(**sample)
        for a, e in zip(
            actual, expected if isinstance(expected, tuple) else [expected], strict=True
        ):
            if a is not None and (error := compute_row_error(a, e)) > tolerance:
                return f"the relative error is {error:.2g}, above {tolerance}."
    return None
