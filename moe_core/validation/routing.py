"""Argument validation for `route`."""

from typing import Any

from moe_core.arrays import Array, check_instance
from moe_core.validation.base import BaseValidator, check_choice, check_count, check_number

SCORINGS = ("softmax", "sigmoid", "sqrtsoftplus")
GROUP_SCORES = ("top2", "max")

MAX_EXPERTS, MAX_GROUPS = 4096, 256
"""One token's ranking must fit in a GPU's shared memory."""


class RoutingValidator(BaseValidator):
    def route(self, logits: Array, *options: Any, **named_options: Any) -> None:
        self._check_float_array("route", "logits", logits)
        if logits.ndim == 0 or not 0 < logits.shape[-1] <= MAX_EXPERTS:
            raise ValueError(
                f"[route] logits must have shape [..., E], with 1 to {MAX_EXPERTS} experts, "
                f"but has shape {tuple(logits.shape)}."
            )
        self._check_route_options("route", logits.shape[-1], *options, **named_options)

    def _check_route_options(
        self,
        op: str,
        experts: int,
        k: int,
        scoring: str,
        bias: Array | None,
        groups: int | None,
        top_groups: int | None,
        group_score: str,
        normalize: bool,
        scale: float,
    ) -> None:
        check_count(op, "the number of experts", experts, MAX_EXPERTS)
        check_count(op, "k", k, experts, ", the number of experts,")
        check_choice(op, "scoring", scoring, SCORINGS)
        check_choice(op, "group_score", group_score, GROUP_SCORES)
        check_instance(op, "normalize", normalize, bool)
        check_number(op, "scale", scale)
        if bias is not None:
            self._check_float_shape(op, "bias", bias, (experts,), "(one value per expert)")
        if groups is not None and top_groups is not None:
            _check_groups(op, experts, k, groups, top_groups, group_score)
        elif groups is not None or top_groups is not None:
            raise ValueError(f"[{op}] groups and top_groups must be given together.")
        elif group_score != "top2":
            raise ValueError(f"[{op}] group_score was given without groups.")


def _check_groups(op: str, experts: int, k: int, groups: int, top: int, group_score: str) -> None:
    check_count(op, "groups", groups, MAX_GROUPS)
    check_count(op, "top_groups", top, groups, ", the number of groups,")
    if experts % groups:
        raise ValueError(f"[{op}] {experts} experts do not divide into {groups} equal groups.")
    if group_score == "top2" and groups == experts and top < groups:
        raise ValueError(f"[{op}] group_score is top2 but each group has one expert.")
    check_count(op, "k", k, experts // groups * top, ", the experts in the kept groups,")
