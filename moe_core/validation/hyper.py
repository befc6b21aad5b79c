"""Argument validation for the hyper-connection ops."""

from typing import Any

from moe_core.arrays import Array, check_shape
from moe_core.validation.base import BaseValidator, Shape, check_count, check_eps
from moe_core.weights import MAX_DIM, Projection

MAX_STREAMS, MAX_ITERS = 8, 1000

STREAM_COUNT_BY_MIX_WIDTH = {n * (n + 2): n for n in range(1, MAX_STREAMS + 1)}


class HyperValidator(BaseValidator):
    def repeat(self, x: Array, n: int) -> None:
        op = "hyper.repeat"
        self._check_float_array(op, "x", x)
        self._check_rank_and_width(op, "x", x, 1, "[..., D]")
        check_count(op, "n", n, MAX_STREAMS)

    def split(self, mix: Array, scale: Array, base: Array, iters: int, eps: float) -> None:
        op = "hyper.split"
        self._check_float_array(op, "mix", mix)
        if mix.ndim == 0 or mix.shape[-1] not in STREAM_COUNT_BY_MIX_WIDTH:
            raise ValueError(
                f"[{op}] mix must have shape [..., n * (n + 2)], with n from 1 to {MAX_STREAMS}, "
                f"but has shape {tuple(mix.shape)}."
            )
        self._check_split(op, mix.shape[-1], scale, base, iters, eps)

    def head_weights(self, mix: Array, scale: Array, base: Array, eps: float) -> None:
        op = "hyper.head_weights"
        self._check_float_array(op, "mix", mix)
        if mix.ndim == 0 or not 0 < (n := mix.shape[-1]) <= MAX_STREAMS:
            raise ValueError(
                f"[{op}] mix must have shape [..., n], with n from 1 to {MAX_STREAMS}, "
                f"but has shape {tuple(mix.shape)}."
            )
        self._check_float_array(op, "scale", scale)
        if scale.ndim:
            check_shape(op, "scale", scale, (1,), "or be a scalar")
        self._check_float_shape(op, "base", base, (n,), "(one value per column of mix)")
        check_eps(op, "eps", eps)

    def collapse(
        self, streams: Array, weights: Array, norm_weight: Array | None, norm_eps: float
    ) -> None:
        op = "hyper.collapse"
        self._check_float_array(op, "weights", weights)
        self._check_collapse(op, self._check_streams(op, streams), weights, norm_weight)
        check_eps(op, "norm_eps", norm_eps, is_used=norm_weight is not None)

    def split_collapse(self, mix: Array, streams: Array, **options: Any) -> None:
        op = "hyper.split_collapse"
        shape = self._check_streams(op, streams)
        size = shape[-2] * (shape[-2] + 2)
        self._check_float_shape(op, "mix", mix, (*shape[:-2], size), "to match streams")
        self._check_split_collapse(op, shape, **options)
        check_eps(op, "norm_eps", options["norm_eps"], options["norm_weight"] is not None)

    def enter(self, streams: Array, **arguments: Any) -> None:
        op = "hyper.enter"
        self._check_enter(op, self._check_streams(op, streams), **arguments)

    def expand(self, **arguments: Any) -> None:
        self._check_expand("hyper.expand", **arguments)

    def expand_enter(self, **arguments: Any) -> None:
        op, names = "hyper.expand_enter", ("out", "streams", "post", "comb", "add")
        shape = self._check_expand(op, **{name: arguments.pop(name) for name in names})
        self._check_enter(op, shape, **arguments)

    def matmul_expand(self, x: Array, projection: Projection, streams: Array, **rest: Any) -> None:
        op = "hyper.matmul_expand"
        shape = self._check_streams(op, streams)
        self._check_expansion_weights(op, shape, **rest)
        self._check_single_matrix(op, projection)
        if projection.output_dims != shape[-1]:
            raise ValueError(
                f"[{op}] projection has {projection.output_dims} rows "
                f"but streams has shape {shape}."
            )
        inputs = (*shape[:-2], projection.input_dims)
        self._check_float_shape(op, "x", x, inputs, "to match streams and projection")

    def _check_streams(self, op: str, streams: Array) -> Shape:
        self._check_float_array(op, "streams", streams)
        shape = tuple(streams.shape)
        if len(shape) < 2 or not (0 < shape[-2] <= MAX_STREAMS and 0 < shape[-1] <= MAX_DIM):
            raise ValueError(
                f"[{op}] streams must have shape [..., n, D], with n from 1 to {MAX_STREAMS} and "
                f"D from 1 to {MAX_DIM}, but has shape {shape}."
            )
        return shape

    def _check_split(
        self, op: str, size: int, scale: Array, base: Array, iters: int, eps: float
    ) -> None:
        self._check_float_shape(op, "scale", scale, (3,), "(for pre, post and comb)")
        self._check_float_shape(op, "base", base, (size,), "(one value per column of the mix)")
        check_count(op, "iters", iters, MAX_ITERS)
        check_eps(op, "eps", eps)

    def _check_collapse(
        self, op: str, shape: Shape, weights: Array | None, norm_weight: Array | None
    ) -> None:
        if weights is not None:
            self._check_float_shape(op, "weights", weights, shape[:-1], "(one value per stream)")
        if norm_weight is not None:
            self._check_float_shape(op, "norm_weight", norm_weight, shape[-1:], "to match streams")

    def _check_split_collapse(
        self,
        op: str,
        shape: Shape,
        weights: Array,
        norm_weight: Array,
        norm_eps: float,
        **split: Any,
    ) -> None:
        self._check_split(op, shape[-2] * (shape[-2] + 2), **split)
        self._check_collapse(op, shape, weights, norm_weight)
        check_eps(op, "norm_eps", norm_eps)

    def _check_enter(self, op: str, shape: Shape, projection: Projection, **options: Any) -> None:
        n, width = shape[-2:]
        self._check_single_matrix(op, projection)
        expected = (n * (n + 2), n * width)
        if (actual := (projection.output_dims, projection.input_dims)) != expected:
            raise ValueError(
                f"[{op}] projection has shape {actual} but must have shape {expected} "
                f"for streams of shape {shape}."
            )
        if projection.bias is not None:
            raise ValueError(f"[{op}] projection has a bias, but the mix has only base.")
        self._check_split_collapse(op, shape, **options)

    def _check_expand(self, op: str, out: Array, streams: Array, **rest: Any) -> Shape:
        shape = self._check_streams(op, streams)
        self._check_float_shape(op, "out", out, shape[:-2] + shape[-1:], "to match streams")
        self._check_expansion_weights(op, shape, **rest)
        return shape

    def _check_expansion_weights(
        self, op: str, shape: Shape, post: Array, comb: Array, add: Array | None
    ) -> None:
        self._check_float_shape(op, "post", post, shape[:-1], "(one value per stream)")
        self._check_float_shape(
            op, "comb", comb, (*shape[:-1], shape[-2]), "(one value per pair of streams)"
        )
        if add is not None:
            self._check_float_shape(op, "add", add, shape[:-2] + shape[-1:], "to match streams")
