"""The gRPC connection to one server, and what its errors mean."""

import math
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, cast

import grpc

from batchwire._net.cancellation import Cancellation, CancelledError
from batchwire._net.security import Security
from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto import refusals
from batchwire_proto.channel import SERVICE, client_options
from batchwire_proto.errors import BatchwireError, OptionError
from batchwire_proto.frames import FRAME_BYTES

_TRANSIENT = (
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.CANCELLED,
)
# gRPC reports these as transient too, but waiting will not mend them.
_BAD_CERTIFICATE = (
    "CERTIFICATE_VERIFY_FAILED",
    "is not in peer certificate",
    "Hostname Verification",
)
# A proxy that ends a stream leaves these in gRPC's message, under any of several codes.
_RESET = ("RST_STREAM", "Stream removed", "GOAWAY")
# A server that gives no reason says these of the limits that lift when another stream ends.
_FULL = ("--max-streams", "A new stream needs")

_grpc_process: int | None = None


class UnavailableError(BatchwireError):
    """A transient failure, such as a server that is restarting."""


class FullError(BatchwireError):
    """The server has no room for another stream now."""


class UnimplementedError(BatchwireError):
    """The server does not know the call."""


class TicketError(BatchwireError):
    """The call reached a server that does not have the connection which its ticket names."""


class Endpoint:
    """One server. `target` is its IP address and port, and `name` the address that led to it.

    Attributes:
        no_route_until: For each transport that has failed, when to try it again.
        warning: Taken for good by whoever first tells the user of such a failure.
    """

    def __init__(self, target: str, name: str, security: Security, timeout: float) -> None:
        self.target = target
        self.name = name
        self.security = security
        self.round_trip = float("inf")
        self.timeout = timeout
        self.no_route_until: dict[str, float] = {}
        self.warning = threading.Lock()
        self._offer: pb.Transports | None = None
        self._channels: dict[int, grpc.Channel] = {}

    def __str__(self) -> str:
        return self.target if self.target == self.name else f"{self.name} ({self.target})"

    @property
    def host(self) -> str:
        return self.target.rpartition(":")[0].strip("[]")

    @property
    def known_round_trip(self) -> float:
        """Seconds, or a guess that suits a data centre if it has not been measured."""
        return self.round_trip if math.isfinite(self.round_trip) else 0.05

    def offer(self, cancellation: Cancellation, *, again: bool = False) -> pb.Transports:
        """What the server has beside gRPC, as it last said. An older release has nothing."""
        if (offer := self._offer) is None or again:
            _, answer = self.start("Offer", pb.OfferRequest(), None, cancellation)
            try:
                offer = pb.Transports.FromString(answer())
            except UnimplementedError:
                offer = pb.Transports()
            if self._offer not in (None, offer):
                self.no_route_until.clear()
            self._offer = offer
        return offer

    def start(
        self, method: str, request: Any, seconds: float | None, cancellation: Cancellation
    ) -> tuple[Any, Callable[..., bytes]]:
        """Begins a call. Gives its future, and the function that waits for its answer."""
        unary: Any = self.channel(FRAME_BYTES).unary_unary(f"/{SERVICE}/{method}")
        call = unary.future(request.SerializeToString(), seconds, self.security.metadata)
        cancellation.watch(call)

        def answer(wait: float | None = None) -> bytes:
            try:
                return bytes(call.result(wait))
            except grpc.FutureCancelledError:
                raise CancelledError("The loader was closed.") from None
            except grpc.RpcError as error:
                raise self.translate(error) from error

        return call, answer

    def channel(self, window_bytes: int) -> grpc.Channel:
        """A channel that buffers up to `window_bytes` for each stream."""
        refuse_fork()
        # Each size needs a connection of its own, so sizes are rounded down to a few.
        window_bytes -= window_bytes % (1 << max(0, window_bytes.bit_length() - 3))
        if window_bytes not in self._channels:
            # The certificate is checked against the name, not the address behind it.
            options = client_options(window_bytes, self.timeout)
            options.append(("grpc.default_authority", self.name))
            if tls := self.security.credentials:
                made = grpc.secure_channel(self.target, tls, options)
            else:
                made = grpc.insecure_channel(self.target, options)
            self._channels.setdefault(window_bytes, made)
        return self._channels[window_bytes]

    def translate(self, error: grpc.RpcError) -> BatchwireError:
        code, details = error.code(), error.details() or error.code().name
        reason = details.rpartition("last error: ")[2].rstrip(".")
        if code in _TRANSIENT and any(text in details for text in _BAD_CERTIFICATE):
            return BatchwireError(
                f"The certificate of {self} was refused ({reason}). "
                "Give its CA with tls=, and connect by a name that it holds."
            )
        given = dict(cast(Any, error.trailing_metadata()) or ()).get(refusals.KEY)
        if code in _TRANSIENT or (not given and any(text in details for text in _RESET)):
            return UnavailableError(reason)
        if given == refusals.Reason.TICKET:
            return TicketError(details)
        if code == grpc.StatusCode.UNIMPLEMENTED:
            return UnimplementedError(f"{self} answers gRPC, but is not a batchwire server.")
        if "message larger than max" in details:
            return BatchwireError(f"The request is too large ({reason}). Use fewer filter values.")
        is_full = given == refusals.Reason.FULL if given else any(t in details for t in _FULL)
        if code == grpc.StatusCode.RESOURCE_EXHAUSTED and is_full:
            return FullError(details)
        kind = OptionError if code == grpc.StatusCode.INVALID_ARGUMENT else BatchwireError
        return kind(details)


_endpoints: weakref.WeakValueDictionary[object, Endpoint] = weakref.WeakValueDictionary()
_endpoints_lock = threading.Lock()


def shared_endpoint(target: str, name: str, security: Security, timeout: float) -> Endpoint:
    """Datasets that reach a server in the same way share connections, until the last is dropped."""
    key = target, name, security.identity, timeout
    with _endpoints_lock:
        return _endpoints.setdefault(key, Endpoint(target, name, security, timeout))


def refuse_fork() -> None:
    """gRPC's threads do not survive a fork, and a call made after one can hang."""
    global _grpc_process
    _grpc_process = _grpc_process or os.getpid()
    if _grpc_process != os.getpid():
        raise BatchwireError(
            "batchwire cannot be used in a process forked from one that has used it, because gRPC "
            "is not fork-safe. Iterate the Loader directly, with no DataLoader workers, or start "
            "processes with the 'spawn' method."
        )
