"""Configures and launches top-k routing."""

from functools import cache
from typing import Any

from torch import Tensor

from cuda_moe.backends.cuda.codegen import WARP_SIZE, Config, Kernel, create_kernel, name_members
from cuda_moe.backends.cuda.common import Routing, get_dtype
from cuda_moe.backends.cuda.runtime import Launcher


def create_router(
    logits: Tensor,
    k: int,
    scoring: str,
    bias: Tensor | None,
    groups: int | None,
    top_groups: int | None,
    group_score: str,
    normalize: bool,
    scale: float,
) -> Routing:
    """Returns the routing of kernels that select the experts themselves."""
    expert_count, group_limit = (
        logits.shape[-1],
        (groups or 1, top_groups or 1, group_score == "top2"),
    )
    options = expert_count, k, f"Scoring::{scoring}", *group_limit, normalize
    config = _configure_router(*options, logits.dtype, get_dtype(bias))
    return Routing(config, {"logits": logits, "bias": bias, "scale": scale}, expert_count)


def route(launcher: Launcher, outputs: list[Tensor], **arguments: Any) -> None:
    (ids, scores), router = outputs, create_router(**arguments)
    kernel = _configure_route(router.type, ids.dtype, scores.dtype)
    launcher.launch(kernel, ids.shape[:-1].numel(), router=router.arguments, ids=ids, scores=scores)


@cache
def _configure_router(*values: Any) -> Config:
    names = "kExperts kTopK kScoring kGroups kTopGroups kSumsTopTwo kNormalizes Logit Bias"
    return Config("TopKRouter", **name_members(names, *values))


@cache
def _configure_route(*values: Any) -> Kernel:
    return create_kernel(
        "route", "moe/route", WARP_SIZE, **name_members("Router Id Score", *values)
    )
