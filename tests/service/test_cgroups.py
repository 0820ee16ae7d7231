"""Limits on cores and memory, in the layouts that hosts and containers give their cgroups."""

import os

import pytest

from batchwire_service.core import machine

V1 = "4:memory:/job/step\n3:cpu,cpuacct:/job/step\n2:cpuset:/other\n0::/\n"


def v1(group, quota, memory):
    return {
        f"cpu,cpuacct/{group}/cpu.cfs_quota_us": quota,
        f"cpu,cpuacct/{group}/cpu.cfs_period_us": 100_000,
        f"memory/{group}/memory.limit_in_bytes": memory,
    }


def v2(group, quota, memory):
    return {f"{group}/cpu.max": f"{quota} 100000", f"{group}/memory.max": memory}


NO_LIMITS = -1, 2**63 - 4096
LAYOUTS = {
    "v2, on a parent": ("0::/job/step\n", v2("job", 250_000, 99) | v2("job/step", "max", "max")),
    "v2, in a container": ("0::/\n", v2(".", 250_000, 99)),
    "v1, on a parent": (V1, v1("job", 250_000, 99) | v1("job/step", *NO_LIMITS)),
    "v1, in a container": (V1, v1(".", 250_000, 99)),
    "v1, below a container's root": (V1, v1(".", *NO_LIMITS) | v1("step", 250_000, 99)),
    "v1, on a hidden parent": (
        V1,
        v1(".", 250_000, 2**62) | {"memory/memory.stat": "rss 5\nhierarchical_memory_limit 99"},
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_tightest_limit_is_followed(tmp_path, monkeypatch, layout):
    membership, files = LAYOUTS[layout]
    for name, content in {**files, **v1("other", 1, 1), "membership": membership.strip()}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert machine.cores(tmp_path, tmp_path / "membership") == 3
    assert machine.cgroup_limit(tmp_path, tmp_path / "membership") == 99
