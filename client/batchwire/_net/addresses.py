"""From a dataset's addresses to servers, and what those say of a selection."""

import ipaddress
import queue
import re
import socket
import time
from collections.abc import Iterator, Sequence
from typing import Any

from batchwire._core import checks
from batchwire._net.backoff import Backoff
from batchwire._net.cancellation import Cancellation, CancelledError
from batchwire._net.endpoint import Endpoint, UnavailableError, refuse_fork, shared_endpoint
from batchwire._net.security import Security
from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto import channel
from batchwire_proto.errors import BatchwireError, OptionError
from batchwire_proto.order.plan import ORDER_VERSION

# How long an answer may take, and how long the others get once one has come.
ANSWER_SECONDS, _STRAGGLER_SECONDS = 10, 1
_MAX_SHOWN = 6

Answer = pb.Description | BatchwireError
# The servers, and what could not be resolved.
Resolved = tuple[list[Endpoint], list[str]]


class Addresses:
    """Some `host:port`, each of which may lead to several servers, and how to connect to those."""

    def __init__(self, given: Any, security: Security, timeout: float) -> None:
        self._names = checks.names("address", given)
        self._hosts = [_split(address) for address in self._names or [""]]
        if not isinstance(timeout, int | float) or not 0 < timeout < float("inf"):
            raise OptionError(f"timeout must be a positive number of seconds, not {timeout!r}.")
        self.timeout, self._security = timeout, security
        self.may_be_several = len(self._hosts) > 1 or not _is_ip(self._hosts[0][0])
        self._known: dict[str, Endpoint] = {}
        self._latest: tuple[float, Resolved] = -float("inf"), ([], [])

    def __reduce__(self) -> tuple[Any, ...]:
        return Addresses, (self._names, self._security, self.timeout)

    def __str__(self) -> str:
        more = len(self._names) - _MAX_SHOWN
        return ", ".join(self._names[:_MAX_SHOWN]) + (f" and {more} more" if more > 0 else "")

    @property
    def identity(self) -> object:
        """Equal for any two that lead to the same servers in the same way."""
        return frozenset(self._names), self._security.identity, self.timeout

    def resolve(self, max_age: float = 0) -> Resolved:
        """The servers that the addresses lead to. DNS answers are kept for `max_age` seconds."""
        refuse_fork()
        if time.monotonic() - self._latest[0] < max_age:
            return self._latest[1]
        found: dict[str, Endpoint] = {}
        unresolved = []
        for name, (host, port) in zip(self._names, self._hosts, strict=True):
            try:
                records = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
            except (OSError, UnicodeError) as error:
                unresolved.append(f"cannot resolve {host}: {error}")
                continue
            for record in records:
                target = channel.host_port(str(record[4][0]), port)
                fresh = shared_endpoint(target, name, self._security, self.timeout)
                found.setdefault(target, self._known.get(target, fresh))
        # While a name does not resolve, the servers that it last gave are still worth trying.
        self._known = known = {**self._known, **found} if unresolved else found
        self._latest = time.monotonic(), (resolved := (list(known.values()), unresolved))
        return resolved

    def dataset_names(self) -> list[str]:
        backoff, request = Backoff(self.timeout), pb.ListRequest()
        while True:
            endpoints, unresolved = self.resolve()
            failures = list(unresolved)
            for endpoint in endpoints:
                try:
                    _, answer = endpoint.start("List", request, self.timeout, Cancellation())
                    return list(pb.ListResponse.FromString(answer()).names)
                except UnavailableError as error:
                    failures.append(str(error))
            self.wait_after(failures[0], backoff)

    def wait_after(self, failure: str, backoff: Backoff) -> None:
        backoff.wait(
            f"Cannot reach a batchwire server at {self}",
            failure,
            "Check that `batchwire serve` runs there, that this is its gRPC port, "
            "and that tls= fits it.",
        )


def ask(
    endpoints: Sequence[Endpoint],
    selection: pb.Selection,
    seconds: float,
    cancellation: Cancellation,
) -> Iterator[tuple[Endpoint, Answer]]:
    """Each server's description, or its error, as they come."""
    done: queue.SimpleQueue[Endpoint] = queue.SimpleQueue()
    calls = {e: e.start("Describe", selection, seconds, cancellation) for e in endpoints}
    for endpoint, (call, _) in calls.items():
        call.add_done_callback(lambda _, endpoint=endpoint: done.put(endpoint))
    wait = seconds + 1
    while calls:
        try:
            endpoint = done.get(timeout=wait)
        except queue.Empty:
            break
        answer: Answer
        try:
            answer = pb.Description.FromString(calls.pop(endpoint)[1]())
            _check_version(endpoint, answer)
            wait = _STRAGGLER_SECONDS
        except CancelledError:
            raise
        except BatchwireError as error:
            answer = error
        yield endpoint, answer
    for endpoint, (call, _) in calls.items():
        call.cancel()
        yield endpoint, UnavailableError("no answer")


def _check_version(endpoint: Endpoint, answer: pb.Description) -> None:
    if answer.order_version < ORDER_VERSION:
        raise BatchwireError(
            f"The server at {endpoint} is older than this client. Upgrade the server first: "
            "a new server also serves older clients."
        )


def _split(address: str) -> tuple[str, int]:
    match = re.fullmatch(r"(?:\[([^\]]+)\]|([^\s:/@]+)):([0-9]{1,5})", address)
    if not match or not 0 < int(match[3]) < 65536:
        raise OptionError(
            f"address must be like 'data-host:50051', or a list of such, not {address!r}."
        )
    return match[1] or match[2], int(match[3])


def _is_ip(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True
