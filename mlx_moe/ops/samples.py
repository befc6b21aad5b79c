"""Small NumPy arguments that have the specialization of a call, for the Metal self-check."""

from collections.abc import Iterator
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_moe.extension import native
from mlx_moe.weights import Experts, Projection, from_numpy
from moe_core import reference
from moe_core.arrays import get_dtype_name

Arguments = dict[str, Any]

_MAX_KEPT_SIZE = 512
_TOP_K, _MAX_GEMV_TOP_K = 3, 32
# Of three experts, so 3 is invalid. At four tokens, expert 1 has more pairs than one M tile holds.
_IDS = (1, 2, 3, 1, 1, 0, 1, 1, 1, 1, 1, 1)


def create_samples(
    op: str, arguments: Arguments, token_count: int, keeps_column_counts: bool
) -> Iterator[Arguments]:
    """Yields calls that together run each kernel with its column count in `arguments`.

    The hidden size is the column count of gate and up, and the row count of down. So large experts
    take two samples: one shrinks the intermediate size, and the other the hidden size.
    """
    rng = np.random.default_rng(0)
    if "." in op or op == "route":
        specs = _get_small_op_specs(arguments, token_count)[op]
        yield {n: _create_small_op_argument(n, v, specs.get(n), rng) for n, v in arguments.items()}
        return
    experts = arguments.get("experts") or arguments.get("pool")
    keeps_intermediate = keeps_column_counts and op == "down_accumulate"
    keeps_hidden = keeps_column_counts and op != "down_accumulate"
    yield _ExpertSample(op, arguments, token_count, keeps_hidden, keeps_intermediate, rng).create()
    layers = (experts, arguments.get("shared"))
    if keeps_column_counts and any(e and e.intermediate > _MAX_KEPT_SIZE for e in layers):
        yield _ExpertSample(op, arguments, token_count, False, True, rng).create()


def get_top_k(arguments: Arguments) -> int:
    """Returns the number of experts per token, which is 1 for a linear layer."""
    pairs = arguments.get("ids", arguments.get("scores"))
    return arguments.get("k", 1) if pairs is None else pairs.shape[-1]


def convert_to_mlx(value: Any) -> Any:
    if isinstance(value, reference.Experts):
        return Experts.from_weights(value, _convert_view)
    if isinstance(value, reference.Projection):
        return Projection.from_weights(value, _convert_view)
    return from_numpy(value) if isinstance(value, np.ndarray) else value


def _shrink_size(size: int, is_kept: bool = False) -> int:
    """The remainder preserves divisibility by tiles and groups."""
    return size if is_kept or size <= _MAX_KEPT_SIZE else 256 + size % 256


class _ExpertSample:
    """A sample of an op that multiplies or sums rows. A linear layer counts as an up projection."""

    def __init__(
        self,
        op: str,
        arguments: Arguments,
        token_count: int,
        keeps_hidden: bool,
        keeps_intermediate: bool,
        rng: np.random.Generator,
    ) -> None:
        self._arguments, self._token_count, self._rng = arguments, token_count, rng
        self._keeps_hidden, self._keeps_intermediate = keeps_hidden, keeps_intermediate
        # The one-token kernels size their threadgroups by top_k.
        top_k = min(max(get_top_k(arguments), 1), _MAX_GEMV_TOP_K) if token_count == 1 else _TOP_K
        self._expert_count = token_count * top_k if op == "fused_moe_staged" else 3
        if router := arguments.get("router"):
            self._expert_count = top_k + 1 + (router.output_dims - top_k - 1) % 4
        # With several tokens a router selects every expert, so that rounding cannot change that.
        self._top_k = self._expert_count if router and token_count > 1 else top_k

    def create(self) -> Arguments:
        return {name: self._create_argument(name, v) for name, v in self._arguments.items()}

    def _create_argument(self, name: str, value: Any) -> Any:
        if isinstance(value, mx.array):
            return self._create_array(name, value.shape[-1]).astype(get_dtype_name(value.dtype))
        if isinstance(value, Experts):
            count = 1 if name == "shared" else self._expert_count
            gate = value.gate and self._create_matrices(value.gate, count)
            up, down = (
                self._create_matrices(value.up, count),
                self._create_matrices(value.down, count, True),
            )
            return reference.Experts(gate, up, down, value.activation)
        if name == "router":
            shape = (1, self._expert_count, _shrink_size(value.input_dims, self._keeps_hidden))
            return _create_projection(value, shape, self._rng)
        if isinstance(value, Projection):
            return self._create_matrices(
                value, self._expert_count if name == "down" else 1, name == "down"
            )
        scalars = {"k": self._top_k, "groups": None, "top_groups": None, "eps": 1e-3}
        return 0.75 if name == "scale" and value != 1 else scalars.get(name, value)

    def _create_matrices(self, source: Projection, count: int, is_down: bool = False) -> Any:
        kept = (self._keeps_intermediate, self._keeps_hidden)[:: -1 if is_down else 1]
        shape = map(_shrink_size, (source.output_dims, source.input_dims), kept)
        return _create_projection(source, (count, *shape), self._rng)

    def _create_array(self, name: str, width: int) -> np.ndarray:
        rng, pair_shape = self._rng, (self._token_count, self._top_k)
        is_intermediate = name in ("gate_out", "up_out") or (
            name == "residual" and "projection" in self._arguments
        )
        width = _shrink_size(
            width, self._keeps_intermediate if is_intermediate else self._keeps_hidden
        )
        match name:
            case "ids":
                return np.resize(_IDS, pair_shape)
            case "slot_map":
                return rng.permutation(self._expert_count)
            case "scores":
                return rng.uniform(0.5, 1, pair_shape)
            case "weight" | "norm_weight":
                return rng.uniform(0.5, 1.5, width)
            case "shared_gate" | "gate_weight":
                return rng.standard_normal(width) / width**0.5
            case "bias" if "router" in self._arguments:
                return rng.standard_normal(self._expert_count) / 4
            case "bias":
                return rng.standard_normal((self._expert_count, width))
            case "pairs" | "gate_out" | "up_out":
                return rng.standard_normal((*pair_shape, width))
        return rng.standard_normal((self._token_count, width)) / (4 if name == "residual" else 1)


def _create_projection(source: Projection, shape: tuple[int, ...], rng: np.random.Generator) -> Any:
    """Returns random weights of `shape`, with the format, dtypes and row strides of `source`."""
    format = source.format
    has_all_scales = format.scale_arrays.keys() <= source.arrays.keys()
    generate = format.generate_arrays if has_all_scales else format.generate_required_arrays
    generated = generate(rng, shape, np.float32)
    generated["bias"] = rng.standard_normal(shape[:-1]) / 4
    arrays: Arguments = {
        n: generated[n].astype(get_dtype_name(a.dtype)) for n, a in source.arrays.items()
    }
    strides = native.get_row_strides(source.native)
    for name, stride in zip(("weight", "scales", "biases"), strides, strict=True):
        if name in arrays and shape[-1] == source.input_dims:
            arrays[name] = _copy_with_row_stride(arrays[name], stride)
    return reference.Projection(**arrays, **format.keywords)


def _copy_with_row_stride(a: np.ndarray, stride: int) -> np.ndarray:
    """`a` is `[E, N, columns]`. Rows may overlap, as those of a broadcast do."""
    count, row_count, column_count = a.shape
    expert_stride = (row_count - 1) * stride + column_count
    strides = tuple(a.itemsize * s for s in (expert_stride, stride, 1))
    view = np.ndarray(a.shape, a.dtype, np.zeros(count * expert_stride, a.dtype), 0, strides)
    view[...] = a
    return view


def _convert_view(a: np.ndarray) -> mx.array:
    if a.base is None:
        return from_numpy(a)
    return mx.as_strided(from_numpy(a.base), a.shape, [s // a.itemsize for s in a.strides])


def _create_small_op_argument(name: str, value: Any, spec: Any, rng: np.random.Generator) -> Any:
    """Arrays have values in the range that a model has, so that no sum cancels or grows."""
    if isinstance(value, Projection):
        return _create_projection(value, (1, *spec), rng)
    if not isinstance(value, mx.array):
        return value if value is None or spec is None else spec
    if name == "keep":
        values = np.arange(spec[0], dtype=float)
    elif name in ("decay", "beta", "weights", "post", "comb", "scale"):
        values = rng.uniform(0.2, 1, spec)
    else:
        values = rng.uniform(-1, 1, spec) * (spec[-1] ** -0.5 if name in ("q", "k") else 1)
    return values.astype(get_dtype_name(value.dtype))


def _get_small_op_specs(arguments: Arguments, token_count: int) -> dict[str, Arguments]:
    """Returns the shape of each array and projection, and the value of each number.

    Sizes are not multiples of the vector width, and make some lanes run a second iteration.
    """
    n, width, input_dim = 3, 384, 0
    if projection := arguments.get("projection"):
        (n, width), input_dim = arguments["streams"].shape[-2:], projection.input_dims
        width = _shrink_size(width, "x" not in arguments)
    mix, key_dim = n * (n + 2), arguments["state"].shape[-1] if "state" in arguments else 0
    heads, keys = (2, token_count, 2), (2, token_count, 1, key_dim)
    split = {"scale": (3,), "base": (mix,), "iters": 3, "eps": 1e-3}
    streams = {"streams": (token_count, n, width)}
    collapse = {**streams, "weights": (token_count, n), "norm_weight": (width,), "norm_eps": 1e-3}
    expansion = {
        **streams,
        "post": (token_count, n),
        "comb": (token_count, n, n),
        "add": (token_count, width),
    }
    enter = {**split, **collapse, "projection": (mix, n * width)}
    return {
        "route": {
            "logits": (token_count, 72),
            "bias": (72,),
            "k": 5,
            "groups": 6,
            "top_groups": 3,
            "scale": 2.5,
        },
        "delta.conv_chain": {
            "x": (2, token_count, 130),
            "weight": (130, 4),
            "window": (2, 3, 130),
            "key_heads": 1,
            "key_dim": 40,
        },
        "delta.state_chain": {
            "q": keys,
            "k": keys,
            "v": (*heads, 35),
            "decay": heads,
            "beta": heads,
            "state": (2, 2, 35, key_dim),
            "z": (*heads, 35),
            "norm_weight": (35,),
            "eps": 1e-3,
        },
        "delta.rollback": {"initial": (3, 1100), "snapshots": (3, token_count, 1100), "keep": (3,)},
        "hyper.repeat": {"x": (token_count, width), "n": n},
        "hyper.split": {**split, "mix": (token_count, mix)},
        "hyper.head_weights": {"mix": (token_count, n), "scale": (1,), "base": (n,), "eps": 1e-3},
        "hyper.collapse": collapse,
        "hyper.split_collapse": {**split, **collapse, "mix": (token_count, mix)},
        "hyper.enter": enter,
        "hyper.expand": {**expansion, "out": (token_count, width)},
        "hyper.expand_enter": {**expansion, **enter, "out": (token_count, width)},
        "hyper.matmul_expand": {
            **expansion,
            "x": (token_count, input_dim),
            "projection": (width, input_dim),
        },
    }
