"""Parses and formats byte sizes such as "8GB"."""

import re
from fractions import Fraction
from numbers import Integral

_PREFIXES = "kmgt"
_SIZE = re.compile(rf"(\d+\.?\d*|\.\d+)\s*(?:([{_PREFIXES}])(ib?|b)?|b)", re.ASCII)


def parse_bytes(op: str, size: str | int, name: str = "memory") -> int:
    """An integer is a byte count. In a string, GB and G are 10^9 bytes, and GiB is 2^30."""
    if isinstance(size, Integral) and not isinstance(size, bool):
        return int(size)
    if not isinstance(size, str):
        raise TypeError(f"[{op}] {name} must be text such as '8GB', or bytes, but is {size!r}.")
    if not (match := _SIZE.fullmatch(" ".join(size.lower().split()))):
        raise ValueError(
            f"[{op}] {name} must be a number and a unit, such as 8GB or 512MiB, but is {size!r}."
        )
    number, prefix, suffix = match.groups("")
    exponent = _PREFIXES.index(prefix) + 1 if prefix else 0
    return int(Fraction(number) * (1024 if suffix.startswith("i") else 1000) ** exponent)


def format_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"
