"""Argument validation for the expert ops."""

import math
from typing import Any

from moe_core.activations import Activation
from moe_core.arrays import (
    ANY_FLOAT,
    FLOATS,
    INTEGERS,
    Array,
    check_instance,
    check_same_shape,
    check_shape,
    get_dtype_name,
)
from moe_core.formats import Format, check_group_alignment, find_target_format
from moe_core.validation.base import BaseValidator
from moe_core.weights import MAX_DIM, Experts, Projection, check_matrix_shape

MAX_TOP_K = 1024
"""Scratch is bounded by splitting calls into whole tokens, so one token must stay small."""


class MoeValidator(BaseValidator):
    def fused_moe(
        self,
        x: Array,
        ids: Array,
        scores: Array,
        experts: Experts[Any],
        shared: Experts[Any] | None,
        shared_gate: Array | None,
        out_dtype: object,
    ) -> None:
        op = "fused_moe"
        self._check_layer(op, x, "experts", experts, out_dtype)
        self._check_routing(op, x, ids, scores)
        self._check_shared(op, x, shared, shared_gate)

    def _check_shared(
        self, op: str, x: Array, shared: Experts[Any] | None, shared_gate: Array | None
    ) -> None:
        if shared is None:
            if shared_gate is not None:
                raise ValueError(f"[{op}] shared_gate was given without shared.")
            return
        self._check_layer(op, x, "shared", shared, None)
        if shared.num_experts != 1:
            raise ValueError(f"[{op}] shared must hold one expert but holds {shared.num_experts}.")
        if shared_gate is not None:
            self._check_column_vector(op, "shared_gate", shared_gate, x)

    def fused_moe_slots(
        self,
        x: Array,
        ids: Array,
        scores: Array,
        pool: Experts[Any],
        slot_map: Array | None,
        out_dtype: object,
    ) -> None:
        op = "fused_moe_slots"
        self._check_layer(op, x, "pool", pool, out_dtype)
        self._check_routing(op, x, ids, scores)
        if slot_map is not None:
            self._check_array(op, "slot_map", slot_map, INTEGERS)
            if slot_map.ndim != 1 or not 0 < slot_map.shape[0] <= MAX_DIM:
                raise ValueError(
                    f"[{op}] slot_map must have one entry per expert, from 1 to {MAX_DIM}, "
                    f"but has shape {tuple(slot_map.shape)}."
                )

    def fused_moe_staged(
        self, x: Array, scores: Array, experts: Experts[Any], out_dtype: object
    ) -> None:
        op = "fused_moe_staged"
        self._check_layer(op, x, "experts", experts, out_dtype)
        self._check_per_pair(op, x, "scores", scores, ANY_FLOAT)
        pairs = math.prod(scores.shape)
        if experts.num_experts < pairs:
            raise ValueError(
                f"[{op}] scores has shape {tuple(scores.shape)}, which needs {pairs} experts, "
                f"but experts holds {experts.num_experts}."
            )

    def expert_outputs(
        self, x: Array, ids: Array, experts: Experts[Any], out_dtype: object
    ) -> None:
        op = "expert_outputs"
        self._check_layer(op, x, "experts", experts, out_dtype)
        self._check_per_pair(op, x, "ids", ids, INTEGERS)

    def reduce_pairs(
        self, pairs: Array, scores: Array, bias: Array | None, ids: Array | None, out_dtype: object
    ) -> None:
        op = "reduce_pairs"
        self._check_pair_rows(op, "pairs", pairs, scores)
        self._check_out_dtype(op, pairs, out_dtype)
        if ids is not None:
            self._check_array(op, "ids", ids, INTEGERS)
            check_same_shape(op, "ids", ids, "scores", scores)
        if bias is not None:
            if ids is None:
                raise ValueError(f"[{op}] bias was given without ids.")
            self._check_array(op, "bias", bias, FLOATS)
            if bias.ndim != 2 or bias.shape[0] == 0 or bias.shape[1] != pairs.shape[-1]:
                raise ValueError(
                    f"[{op}] bias must have shape [E, {pairs.shape[-1]}] "
                    f"but has shape {tuple(bias.shape)}."
                )

    def down_accumulate(
        self,
        gate_out: Array | None,
        up_out: Array,
        ids: Array,
        scores: Array,
        down: Projection,
        activation: Activation,
    ) -> None:
        op = "down_accumulate"
        check_instance(op, "down", down, self.projection_type)
        check_instance(op, "activation", activation, Activation)
        self._check_pair_rows(op, "up_out", up_out, scores)
        self._check_input_width(op, "up_out", up_out, "down", down.input_dims)
        self._check_array(op, "ids", ids, INTEGERS)
        check_same_shape(op, "ids", ids, "scores", scores)
        if gate_out is None:
            activation.check_ungated(op)
        else:
            self._check_array(op, "gate_out", gate_out, FLOATS)
            check_same_shape(op, "gate_out", gate_out, "up_out", up_out)

    def add_shared(
        self, routed: Array, shared_out: Array, x: Array | None, gate_weight: Array | None
    ) -> None:
        op = "add_shared"
        self._check_array(op, "routed", routed, FLOATS)
        self._check_array(op, "shared_out", shared_out, FLOATS)
        check_same_shape(op, "routed", routed, "shared_out", shared_out)
        self._check_rank_and_width(op, "routed", routed, 1, "[..., H]")
        if (x is None) != (gate_weight is None):
            raise ValueError(f"[{op}] x and gate_weight must be given together.")
        if x is not None:
            self._check_array(op, "x", x, FLOATS)
            check_same_shape(op, "x", x, "routed", routed)
            self._check_column_vector(op, "gate_weight", gate_weight, x)

    def quantize(self, w: Array, group_size: int | None, bits: int | None, mode: str) -> Format:
        op = "quantize"
        format = find_target_format(op, group_size, bits, mode)
        self._check_array(op, "w", w, FLOATS)
        check_matrix_shape(op, "w", tuple(w.shape))
        check_group_alignment(op, format, w.shape[-1])
        return format

    def dequantize(self, projection: Projection) -> None:
        check_instance("dequantize", "projection", projection, self.projection_type)

    def _check_layer(
        self, op: str, x: Array, name: str, experts: Experts[Any], out_dtype: object
    ) -> None:
        check_instance(op, name, experts, self.experts_type)
        self._check_input_width(op, "x", x, name, experts.hidden)
        self._check_out_dtype(op, x, out_dtype)

    def _check_routing(self, op: str, x: Array, ids: Array, scores: Array) -> None:
        self._check_array(op, "scores", scores, ANY_FLOAT)
        self._check_per_pair(op, x, "ids", ids, INTEGERS)
        check_same_shape(op, "ids", ids, "scores", scores)

    def _check_per_pair(
        self, op: str, x: Array, name: str, array: Array, dtypes: tuple[str, ...]
    ) -> None:
        self._check_array(op, name, array, dtypes)
        if array.ndim != x.ndim or array.shape[:-1] != x.shape[:-1]:
            raise ValueError(
                f"[{op}] x has shape {tuple(x.shape)} but {name} has shape "
                f"{tuple(array.shape)}; they must agree in all but the last axis."
            )
        self._check_top_k(op, name, array)

    def _check_pair_rows(self, op: str, name: str, rows: Array, scores: Array) -> None:
        self._check_array(op, name, rows, FLOATS)
        self._check_array(op, "scores", scores, ANY_FLOAT)
        self._check_rank_and_width(op, name, rows, 2, "[..., k, width]")
        check_shape(op, "scores", scores, tuple(rows.shape[:-1]), f"(one per row of {name})")
        self._check_top_k(op, "scores", scores)

    def _check_top_k(self, op: str, name: str, array: Array) -> None:
        if array.shape[-1] > MAX_TOP_K:
            raise ValueError(
                f"[{op}] {name} has {array.shape[-1]} experts per token; the limit is {MAX_TOP_K}."
            )

    def _check_column_vector(self, op: str, name: str, vector: Array, x: Array) -> None:
        self._check_array(op, name, vector, FLOATS)
        check_shape(op, name, vector, (x.shape[-1],), "(one value per column of x)")

    def _check_out_dtype(self, op: str, x: Array, out_dtype: object) -> None:
        if out_dtype is None:
            return
        check_instance(op, "out_dtype", out_dtype, self.dtype_type)
        if out_dtype != x.dtype and get_dtype_name(out_dtype) != "float32":
            raise TypeError(
                f"[{op}] out_dtype must be float32 or the input's {get_dtype_name(x.dtype)} "
                f"but is {get_dtype_name(out_dtype)}."
            )
