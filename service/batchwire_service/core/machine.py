"""Reading this process's memory and cores. A figure that cannot be read is None."""

import contextlib
import functools
import math
import os
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import psutil

# cgroup v1 writes "no limit" as a number near 2**63.
_UNLIMITED = 2**60
_STATUS = Path("/proc/self/status")
_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


@dataclass(frozen=True)
class ProcessMemory:
    """A process's resident memory: what it really holds, and what only maps files."""

    rss_bytes: int | None
    anonymous_bytes: int | None
    file_backed_bytes: int | None


def _sizes(status: Path) -> dict[str, int]:
    sizes = {}
    with contextlib.suppress(OSError, ValueError):
        for line in status.read_text().splitlines():
            if line.startswith(("Rss", "VmRSS", "VmPTE")):
                key, kibibytes, _ = line.split()
                sizes[key] = int(kibibytes) * 1024
    if "VmRSS:" not in sizes:
        with contextlib.suppress(psutil.Error, OSError):
            sizes["VmRSS:"] = psutil.Process().memory_info().rss
    return sizes


def private_bytes() -> int | None:
    """The bytes that ending this process would free, with its page tables for a mapped cache."""
    sizes = _sizes(_STATUS)
    return (
        sizes["RssAnon:"] + sizes.get("VmPTE:", 0) if "RssAnon:" in sizes else sizes.get("VmRSS:")
    )


def process_memory(status: Path = _STATUS) -> ProcessMemory:
    sizes = _sizes(status)
    mapped = sizes.get("RssFile:")
    return ProcessMemory(
        rss_bytes=sizes.get("VmRSS:"),
        anonymous_bytes=sizes.get("RssAnon:"),
        file_backed_bytes=None if mapped is None else mapped + sizes.get("RssShmem:", 0),
    )


def cgroup_limit(root: Path = _CGROUPS, membership: Path = _MEMBERSHIP) -> int | None:
    """The tightest memory limit on this process's cgroup or any above it."""
    limits = []
    for group in _groups("memory", root, membership):
        for name in "memory.max", "memory.limit_in_bytes":
            with contextlib.suppress(OSError, ValueError):
                limits.append(int((group / name).read_text()))
        # In v1, this also tells of the groups above a container's, which it cannot see.
        with contextlib.suppress(OSError, ValueError, KeyError):
            stats = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
            limits.append(int(stats["hierarchical_memory_limit"]))
    return min((limit for limit in limits if limit < _UNLIMITED), default=None)


@functools.cache
def cores(root: Path = _CGROUPS, membership: Path = _MEMBERSHIP) -> int:
    """The cores that this process may use, by its affinity and by the tightest cgroup quota."""
    affinity = getattr(os, "sched_getaffinity", None)
    count = len(affinity(0)) if affinity else os.cpu_count() or 1
    for group in _groups("cpu", root, membership):
        for names in ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]:
            # No quota is "max" in v2, and -1 in v1.
            with contextlib.suppress(OSError, ValueError):
                quota, period = map(int, " ".join((group / n).read_text() for n in names).split())
                count = min(count, math.ceil(quota / period)) if quota > 0 else count
    return count


def _groups(controller: str, root: Path, membership: Path) -> set[Path]:
    """The folders in which this process's cgroup and those above it may lie, in v1 and v2.

    A container may see only its own subtree, mounted as the root, while `membership` has the path
    from the host's root. So the path is also tried without its first parts.
    """
    groups = {root, root / controller}
    with contextlib.suppress(OSError):
        for line in membership.read_text().splitlines():
            controllers, _, path = line.partition(":")[2].partition(":")
            if controllers and controller not in controllers.split(","):
                continue
            parts = PurePosixPath(path).parts[1:]
            for mount in {root / controllers, root / controller if controllers else root}:
                tails = (parts[start:] for start in range(len(parts)))
                own = next((tail for tail in tails if mount.joinpath(*tail).is_dir()), ())
                groups |= {mount.joinpath(*own[:end]) for end in range(len(own) + 1)}
    return groups
