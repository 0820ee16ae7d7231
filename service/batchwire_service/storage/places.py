"""Names for a dataset's location, which tell whether two servers read the very same files.

A path cannot tell that: `/data` may be one network folder on two machines, or two copies.
"""

import contextlib
import os
import re
import socket
from pathlib import Path

from batchwire_service.storage import sources, urls
from batchwire_service.storage.base import Location

_MOUNTS = Path("/proc/self/mountinfo")
_BOOT = Path("/proc/sys/kernel/random/boot_id")
_NAMESPACE = Path("/proc/self/ns/mnt")
# Other network file systems name a server in their source, as in `host:/export` or `//host/share`.
_CLUSTERED = ("gpfs", "beegfs", "wekafs")
_LOOPBACK = re.compile(r"//(localhost|127\.|\[::1\])")


def names(location: Location) -> list[str]:
    """The names of a location. Two servers that share one list the same files, and not copies."""
    host, namespace = socket.gethostname(), 0
    with contextlib.suppress(OSError):
        host, namespace = _BOOT.read_text(), _NAMESPACE.stat().st_ino
    where = sources.identity(location).removeprefix("file://")
    if urls.scheme(where):
        return [f"{host} {where}" if _LOOPBACK.search(where) else where]
    # The first holds even if a link in the path has been pointed elsewhere since.
    return [f"{host} {namespace} {where}", *_in_file_system(Path(where).resolve(), host)]


def _in_file_system(path: Path, host: str, mounts: Path = _MOUNTS) -> list[str]:
    """Names a path by its file system and its place in that, whatever the mount point.

    The list has that one name, or is empty if the mounts cannot be read.
    """
    found: dict[int, str] = {}
    with contextlib.suppress(OSError, ValueError):
        for line in os.fsdecode(mounts.read_bytes()).splitlines():
            mount, _, system = line.partition(" - ")
            device, root, point = map(_unescaped, mount.split(" ")[2:5])
            kind, source = system.split(" ")[:2]
            if path.is_relative_to(point):
                is_shared = ":" in source or source.startswith("//") or kind in _CLUSTERED
                owner = source if is_shared else f"{host} {device}"
                found[len(point)] = f"{owner} {root / path.relative_to(point)}"
    return [found[max(found)]] if found else []


def _unescaped(field: str) -> str:
    """Decodes the octal escapes in a field of `mountinfo`."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)
