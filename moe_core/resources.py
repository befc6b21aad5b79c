"""The memory and cores that this process may use, within its cgroup limits."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

from moe_core.lazy_imports import LazyModule

psutil = LazyModule("psutil")  # It would add a tenth to the time that importing the ops takes.

_CGROUP_MEMBERSHIP, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")

# For cgroup versions 2 and 1: the limit, the usage, and how memory.stat names totals with children.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


def get_free_memory() -> int:
    """In bytes. The file cache counts as free, since it is reclaimable."""
    available = int(psutil.virtual_memory().available)
    return min([available, *(free for _, free in _read_memory_limits())])


def get_total_memory() -> int:
    """In bytes, without swap."""
    return min([int(psutil.virtual_memory().total), *(limit for limit, _ in _read_memory_limits())])


def _read_memory_limits() -> Iterator[tuple[int, int]]:
    """Yields each limit and its unused bytes."""
    for group in _list_cgroups("memory"):
        for limit_name, used_name, prefix in _MEMORY_FILES:
            match _read_integers(group / limit_name, group / used_name):
                case [limit, used]:
                    words = _read_words(group / "memory.stat")
                    stat = dict(zip(words[::2], map(int, words[1::2]), strict=True))
                    cached = sum(stat.get(f"{prefix}{k}_file", 0) for k in ("active", "inactive"))
                    yield limit, max(0, limit - used + cached)


def count_usable_cores() -> int:
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
    cores = len(allowed) or os.cpu_count() or 1
    for group in _list_cgroups("cpu"):
        version_1 = _read_integers(group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us")
        match _read_integers(group / "cpu.max") or version_1:
            case [quota, period]:
                cores = min(cores, math.ceil(quota / period))
    return cores


def _list_cgroups(controller: str) -> Iterator[Path]:
    """Yields this process's cgroup and its ancestors, whose limits also apply.

    A container may see its group's name on the host, yet have that group mounted as the root.
    """
    text = _CGROUP_MEMBERSHIP.read_text(errors="replace") if _CGROUP_MEMBERSHIP.exists() else ""
    for _, controllers, name in (line.split(":", 2) for line in text.splitlines()):
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            yield from (_CGROUP_ROOT / controllers / path for path in (group, *group.parents))


def _read_words(path: Path) -> list[str]:
    return path.read_text().split() if os.access(path, os.R_OK) else []


def _read_integers(*paths: Path) -> list[int]:
    """Without "max" and -1, which stand for no limit."""
    return [int(word) for path in paths for word in _read_words(path) if word.isdecimal()]
