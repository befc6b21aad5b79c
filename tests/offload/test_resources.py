"""Free memory and the core count respect cgroup limits."""

import os
from types import SimpleNamespace

import psutil
import pytest

from moe_core import resources

HOST_FREE_BYTES = 64_000
V2_STAT = "anon 500\nfile 350\nactive_file 100\ninactive_file 200\nshmem 50\n"
V1_STAT = "active_file 1\ninactive_file 2\ntotal_active_file 100\ntotal_inactive_file 200\n"


@pytest.fixture
def enter_cgroup(tmp_path, monkeypatch):
    memory = SimpleNamespace(available=HOST_FREE_BYTES, total=2 * HOST_FREE_BYTES)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    monkeypatch.setattr(resources, "_CGROUP_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(resources, "_CGROUP_ROOT", tmp_path)

    def write_files(membership, files):
        for name, text in {"membership": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return write_files


def make_v2_files(directory, limit):
    files = {"memory.max": limit, "memory.current": 900, "memory.stat": V2_STAT}
    return {f"{directory}/{name}": text for name, text in files.items()}


def make_v1_files(directory, limit):
    files = {"limit_in_bytes": limit, "usage_in_bytes": 900, "stat": V1_STAT}
    return {f"{directory}/memory.{name}": text for name, text in files.items()}


@pytest.mark.parametrize(
    ("membership", "files", "free"),
    [
        ("0::/", make_v2_files(".", 2000), 1400),
        ("0::/", make_v2_files(".", "max"), HOST_FREE_BYTES),
        ("0::/", make_v2_files(".", 10 * HOST_FREE_BYTES), HOST_FREE_BYTES),
        ("0::/", make_v2_files(".", 100), 0),
        ("0::/pod/a:b", make_v2_files("pod", 2000) | make_v2_files("pod/a:b", "max"), 1400),
        ("0::/pod/job", make_v2_files("pod", 3000) | make_v2_files("pod/job", 1000), 400),
        ("0::/job", make_v2_files("other", 1000), HOST_FREE_BYTES),
        ("4:memory:/docker/1f\n1:cpu:/\n0::/", make_v1_files("memory", 2000), 1400),
        ("4:memory:/job", make_v1_files("memory/job", 2**63 - 4096), HOST_FREE_BYTES),
    ],
)
def test_free_memory(enter_cgroup, membership, files, free):
    enter_cgroup(membership, files)
    assert resources.get_free_memory() == free


@pytest.mark.parametrize(("limit", "total"), [(2000, 2000), ("max", 2 * HOST_FREE_BYTES)])
def test_total_memory(enter_cgroup, limit, total):
    enter_cgroup(
        "0::/pod/job", make_v2_files("pod", limit) | make_v2_files("pod/job", 10 * HOST_FREE_BYTES)
    )
    assert resources.get_total_memory() == total


def make_quota_files(microseconds):
    return {"cpu,cpuacct/cpu.cfs_quota_us": microseconds, "cpu,cpuacct/cpu.cfs_period_us": 100_000}


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/job", {"cpu.max": "250000 100000", "job/cpu.max": "max 100000"}, 3),
        ("0::/", {"cpu.max": "9900000 100000"}, 16),
        ("2:cpu,cpuacct:/docker/1f", make_quota_files(10_000), 1),
        ("2:cpu,cpuacct:/", make_quota_files(-1), 16),
    ],
)
def test_usable_cores(enter_cgroup, membership, files, cores):
    enter_cgroup(membership, files)
    assert resources.count_usable_cores() == cores


def test_system_without_cgroups(enter_cgroup):
    assert (resources.get_free_memory(), resources.count_usable_cores()) == (HOST_FREE_BYTES, 16)
