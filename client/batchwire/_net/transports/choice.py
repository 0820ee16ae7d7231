"""Choosing a transport for each server: the one that was named, or the fastest that works."""

import logging
import time
from collections.abc import Generator, Sequence

from batchwire._core.frames import ReceivedFrame
from batchwire._net.endpoint import Endpoint, UnavailableError
from batchwire._net.transports.base import NoRouteError, Read, SilenceError, Transport
from batchwire._net.transports.grpc import GrpcTransport
from batchwire._net.transports.shared_memory import SharedMemoryTransport
from batchwire._net.transports.socket import SocketTransport
from batchwire_proto.errors import BatchwireError, OptionError, choices

log = logging.getLogger("batchwire")

# The fastest comes first, and the last always works.
KINDS: tuple[Transport, ...] = (SharedMemoryTransport(), SocketTransport(), GrpcTransport())

# A firewall may be opened, or a server restarted with a socket.
_RETRY_SECONDS = 60


class Fastest(Transport):
    """The transport "auto", which reads over the first of `KINDS` that can reach the server."""

    name = "auto"

    def read(self, endpoint: Endpoint, read: Read) -> Generator[ReceivedFrame, None, None]:
        for kind in KINDS:
            if time.monotonic() < endpoint.no_route_until.get(kind.name, 0):
                continue
            try:
                return (yield from kind.read(endpoint, read))
            except NoRouteError as error:
                endpoint.no_route_until[kind.name] = time.monotonic() + _RETRY_SECONDS
                if error.surprising and endpoint.warning.acquire(blocking=False):
                    log.warning("%s Going on over gRPC.", error)
            except SilenceError:
                # Frames may have come, so it is the caller who asks again, from the exact row.
                endpoint.no_route_until[kind.name] = time.monotonic() + _RETRY_SECONDS
                raise
        return None


class Only(Transport):
    """A transport that the user named. If its route is cut, that counts as a transient failure."""

    def __init__(self, kind: Transport) -> None:
        self.name, self._kind = kind.name, kind

    def check(self, endpoint: Endpoint) -> None:
        self._kind.check(endpoint)

    def read(self, endpoint: Endpoint, read: Read) -> Generator[ReceivedFrame, None, None]:
        try:
            yield from self._kind.read(endpoint, read)
        except NoRouteError as error:
            if error.surprising:
                raise UnavailableError(str(error).rstrip(".")) from error
            raise _refusal(self, error) from error


def named(name: object) -> Transport:
    known = {each.name: each for each in (Fastest(), *map(Only, KINDS))}
    if not isinstance(name, str) or name not in known:
        raise OptionError(f"There is no transport {name!r}. {choices(str(name), known)}")
    return known[name]


def check(transport: Transport, endpoints: Sequence[Endpoint]) -> None:
    """Raises if all of these servers are up, and none can be read over `transport`."""
    refusals = []
    for endpoint in endpoints:
        try:
            return transport.check(endpoint)
        except UnavailableError:
            return None
        except NoRouteError as error:
            refusals.append(_refusal(transport, error))
    if refusals:
        raise refusals[0]
    return None


def _refusal(transport: Transport, error: NoRouteError) -> BatchwireError:
    return BatchwireError(
        f"transport={transport.name!r} is not to be had. {error} "
        'transport="auto" would use what there is.'
    )
