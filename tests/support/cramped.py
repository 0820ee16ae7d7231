"""The server, on a disk of 6 MiB, where a window waits only briefly before it evicts another."""

import contextlib
import runpy
import shutil
from pathlib import Path
from types import SimpleNamespace

from batchwire_service.tables.windowed import cache


def disk_usage(path):
    free = 6 * 2**20
    for file in Path(path).glob("*/*/*"):
        with contextlib.suppress(OSError):
            free -= file.stat().st_size
    return SimpleNamespace(free=free)


if __name__ == "__main__":
    shutil.disk_usage = disk_usage
    cache._LINGER_SECONDS, cache._IDLE_SECONDS, cache._PATIENCE_SECONDS = 0.05, 0.1, 0.25
    runpy.run_module("batchwire_service", run_name="__main__")
