"""Argument validation for the ops that make up a decoder layer, apart from attention."""

from typing import Any

from moe_core.arrays import Array
from moe_core.parallel import Shard, get_resident_weights
from moe_core.validation.base import DEFAULT_EPS, check_count, check_eps, check_number
from moe_core.validation.moe import MAX_TOP_K, MoeValidator
from moe_core.validation.routing import RoutingValidator
from moe_core.weights import Experts, Projection


class LayerValidator(MoeValidator, RoutingValidator):
    def rms_norm(self, x: Array, weight: Array | None, eps: float) -> None:
        op = "rms_norm"
        self._check_float_array(op, "x", x)
        self._check_rank_and_width(op, "x", x, 1, "[..., H]")
        check_eps(op, "eps", eps)
        if weight is not None:
            self._check_column_vector(op, "weight", weight, x)

    def linear(
        self,
        x: Array,
        projection: Projection,
        norm_weight: Array | None = None,
        eps: float = DEFAULT_EPS,
        residual: Array | None = None,
        scale: float = 1.0,
        out_dtype: object = None,
    ) -> None:
        op = "linear"
        self._check_single_matrix(op, projection)
        self._check_input_width(op, "x", x, "projection", projection.input_dims)
        self._check_norm_and_residual(op, x, norm_weight, eps, residual, projection.output_dims)
        self._check_out_dtype(op, x, out_dtype)
        check_number(op, "scale", scale)

    def moe_block(
        self,
        x: Array,
        router: Projection,
        experts: Any,
        k: int,
        shared: Experts[Any] | None,
        shared_gate: Array | None,
        norm_weight: Array | None,
        eps: float,
        residual: Array | None,
        **routing: Any,
    ) -> None:
        op = "moe_block"
        self._check_layer(op, x, "experts", get_resident_weights(experts), None)
        self._check_single_matrix(op, router, "router")
        self._check_input_width(op, "x", x, "router", router.input_dims)
        if not isinstance(experts, Shard) and experts.num_experts != router.output_dims:
            raise ValueError(
                f"[{op}] router has {router.output_dims} rows "
                f"but experts holds {experts.num_experts}."
            )
        self._check_route_options(op, router.output_dims, k, **routing)
        check_count(op, "k", k, MAX_TOP_K)
        self._check_shared(op, x, shared, shared_gate)
        self._check_norm_and_residual(op, x, norm_weight, eps, residual, x.shape[-1])

    def _check_norm_and_residual(
        self,
        op: str,
        x: Array,
        weight: Array | None,
        eps: float,
        residual: Array | None,
        width: int,
    ) -> None:
        check_eps(op, "eps", eps, weight is not None)
        if weight is not None:
            self._check_column_vector(op, "norm_weight", weight, x)
        if residual is not None:
            shape = (*x.shape[:-1], width)
            self._check_float_shape(op, "residual", residual, shape, "(that of the result)")
