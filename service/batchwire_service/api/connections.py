"""How many connections each port keeps, and which are dropped when there are too many.

A connection is unproven until it has carried a request with the token.
"""

import contextlib
import resource
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Self, TypeVar

# Linux's own ceiling by default, and what is asked for where the hard limit is infinite.
_MOST = 2**20
_MAX_UNPROVEN = 512

K = TypeVar("K")


@dataclass(frozen=True)
class ConnectionLimits:
    """How many connections of each kind the server keeps. Its other descriptors are for files.

    Attributes:
        grpc: All connections to the gRPC port.
        unproven: Connections that have not shown the token, on each port.
        idle: Socket and shared-memory connections that are between two Reads.
    """

    grpc: int
    unproven: int
    idle: int

    @classmethod
    def claim(cls) -> Self:
        """Raises the limit on open files, often only 1,024, as far as allowed, and divides it."""
        soft, hard = (
            _MOST if limit == resource.RLIM_INFINITY else limit
            for limit in resource.getrlimit(resource.RLIMIT_NOFILE)
        )
        if soft < hard:
            # macOS refuses more than a limit of its own.
            with contextlib.suppress(ValueError, OSError):
                unchanged = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
                resource.setrlimit(resource.RLIMIT_NOFILE, (hard, unchanged))
                soft = hard
        soft = min(soft, _MOST)
        return cls(grpc=soft * 5 // 8, unproven=min(soft // 8, _MAX_UNPROVEN), idle=soft // 32)


def surplus(hosts: Mapping[K, str], limit: int) -> Iterator[K]:
    """The connections to drop, given the host of each, oldest first.

    The host that has the most loses its oldest, so that a crowd pushes out only its own.
    """
    by_host = defaultdict[str, deque[K]](deque)
    for connection, host in hosts.items():
        by_host[host].append(connection)
    queues = list(by_host.values())
    excess = len(hosts) - limit
    while excess > 0:
        most = max(map(len, queues))
        for queue in [queue for queue in queues if len(queue) == most][:excess]:
            yield queue.popleft()
            excess -= 1
