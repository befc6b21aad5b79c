"""The function between an expert's gate/up and down projections."""

import math
from dataclasses import KW_ONLY, dataclass
from numbers import Real

from moe_core.arrays import format_choices

KINDS = ("silu", "gelu", "gelu_tanh", "relu", "relu2")


@dataclass(frozen=True)
class Activation:
    """`f(min(gate, limit)) * (clip(up, -limit, limit) + up_offset)`, where `kind` names `f`.

    Experts without a gate compute `f(min(up, limit))`.

    Args:
        kind: "silu" (SwiGLU), "gelu" or "gelu_tanh" (GeGLU), "relu" or "relu2".
        limit: A positive clamp, or None for no clamp.
        alpha: For silu only, which is `g * sigmoid(alpha * g)`.
        up_offset: Added to the clamped up projection.

    Raises:
        TypeError: A parameter is not a number.
        ValueError: `kind` is unknown, a parameter is not finite, `limit` is not positive, or
            `alpha` is set for a `kind` other than silu.

    Example:
        >>> gpt_oss = Activation(limit=7.0, alpha=1.702, up_offset=1.0)
    """

    kind: str = "silu"
    _: KW_ONLY
    limit: float | None = None
    alpha: float = 1.0
    up_offset: float = 0.0

    def __post_init__(self) -> None:
        kind, limit, alpha = self.kind, self.limit, self.alpha
        if kind not in KINDS:
            raise ValueError(f"[Activation] kind must be {format_choices(KINDS)} but is {kind!r}.")
        for name in ("limit", "alpha", "up_offset")[limit is None :]:
            object.__setattr__(self, name, _parse_finite(name, getattr(self, name)))  # Frozen.
        if limit is not None and limit <= 0:
            raise ValueError(f"[Activation] limit must be positive or None but is {limit}.")
        if alpha != 1 and kind != "silu":
            raise ValueError(f"[Activation] alpha applies to silu only, but kind is {kind!r}.")

    @property
    def bound(self) -> float:
        """`limit` as a number that can always be applied."""
        return math.inf if self.limit is None else self.limit

    def check_ungated(self, op: str) -> None:
        if self.up_offset:
            raise ValueError(f"[{op}] up_offset is {self.up_offset} but there is no gate.")


def _parse_finite(name: str, value: object) -> float:
    if not isinstance(value, Real):
        raise TypeError(f"[Activation] {name} must be a number but is {value!r}.")
    if not math.isfinite(value):
        raise ValueError(f"[Activation] {name} must be finite but is {value}.")
    return float(value)
