"""Reading this process's memory and cores. A figure that cannot be read is None."""

import contextlib
import functools
import math
import os
from pathlib import Path, PurePosixPath

import psutil
from pydantic import BaseModel

# cgroup v1 writes "no limit" as a number near 2**63.
_UNLIMITED = 2**60
_STATUS = Path("/proc/self/status")


class ProcessMemory(BaseModel):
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
    """What ending this process would free. Page tables count, since a mapped cache needs many."""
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


def cgroup_limit(
    root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")
) -> int | None:
    """The tightest memory limit on this process's cgroup or any above it."""
    groups = {PurePosixPath()}
    with contextlib.suppress(OSError):
        for line in membership.read_text().splitlines():
            controllers, _, path = line.partition(":")[2].partition(":")
            if controllers in ("", "memory"):
                own = PurePosixPath(path.lstrip("/"))
                groups |= {own, *own.parents}
    limits = []
    for group in groups:
        for file in (
            root / group / "memory.max",
            root / "memory" / group / "memory.limit_in_bytes",
        ):
            with contextlib.suppress(OSError, ValueError):
                limits.append(int(file.read_text()))
    return min((limit for limit in limits if limit < _UNLIMITED), default=None)


@functools.cache
def cores() -> int:
    """The cores that this process may use: a container often sees far more."""
    affinity = getattr(os, "sched_getaffinity", None)
    count = len(affinity(0)) if affinity else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        count = min(count, math.ceil(int(quota) / int(period)))
    return count
