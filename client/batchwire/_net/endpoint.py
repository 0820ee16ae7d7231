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
from batchwire_proto.channel import MAX_REQUEST_BYTES, SERVICE, client_options
from batchwire_proto.errors import BatchwireError, OptionError
from batchwire_proto.frames import FRAME_BYTES
from batchwire_proto.refusals import Reason

# Without a reason, these codes mean that the connection or the stream was lost. gRPC reports a
# stream that a proxy resets under any of them, by its HTTP/2 error code and by gRPC's version.
_LOST = (
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.CANCELLED,
    grpc.StatusCode.INTERNAL,
    grpc.StatusCode.UNKNOWN,
    grpc.StatusCode.RESOURCE_EXHAUSTED,
    grpc.StatusCode.ABORTED,
)

_grpc_process: int | None = None


class UnavailableError(BatchwireError):
    """A transient failure, such as a server that is restarting."""


class ServerFullError(BatchwireError):
    """The server has no room for another stream now."""


class StaleTicketError(BatchwireError):
    """The call reached a server that does not have the connection which its ticket names."""


_ERRORS: dict[str, type[BatchwireError]] = dict.fromkeys(Reason, BatchwireError) | {
    Reason.FULL: ServerFullError,
    Reason.TICKET: StaleTicketError,
    Reason.INVALID: OptionError,
    Reason.PREPARING: UnavailableError,
    Reason.STOPPING: UnavailableError,
    Reason.UNAVAILABLE: UnavailableError,
}


class Endpoint:
    """The channels to one server. `target` is its IP address and port, `name` the user's address.

    Attributes:
        no_route_until: For each transport that has failed, the time at which to try it again.
        warning: A lock kept by the first thread to warn of such a failure, so that no other does.
    """

    def __init__(self, target: str, name: str, security: Security, timeout: float) -> None:
        self.target = target
        self.name = name
        self.security = security
        self.round_trip = float("inf")
        self.timeout = timeout
        self.no_route_until: dict[str, float] = {}
        self.warning = threading.Lock()
        self._has_answered = False
        self._offer: pb.Transports | None = None
        self._channels: dict[int, grpc.Channel] = {}

    def __str__(self) -> str:
        return self.target if self.target == self.name else f"{self.name} ({self.target})"

    @property
    def host(self) -> str:
        return _host(self.target)

    @property
    def known_round_trip(self) -> float:
        """The measured round trip in seconds, or until then a guess that suits a data centre."""
        return self.round_trip if math.isfinite(self.round_trip) else 0.05

    def offer(self, cancellation: Cancellation, *, again: bool = False) -> pb.Transports:
        """The transports that the server has beside gRPC. The answer is kept until `again`."""
        if (offer := self._offer) is None or again:
            _, answer = self.start("Offer", pb.OfferRequest(), None, cancellation)
            offer = pb.Transports.FromString(answer())
            if self._offer not in (None, offer):
                self.no_route_until.clear()
            self._offer = offer
        return offer

    def start(
        self, method: str, request: Any, seconds: float | None, cancellation: Cancellation
    ) -> tuple[Any, Callable[..., bytes]]:
        """Begins a unary call. Gives its future, and a function that waits for the answer."""
        unary: Any = self.channel(FRAME_BYTES).unary_unary(f"/{SERVICE}/{method}")
        call = unary.future(serialized(request), seconds, self.security.metadata)
        cancellation.watch(call)

        def answer(wait: float | None = None) -> bytes:
            try:
                response = bytes(call.result(wait))
            except grpc.FutureCancelledError:
                raise CancelledError("The loader was closed.") from None
            except grpc.RpcError as error:
                raise self.translate(error) from error
            self._has_answered = True
            return response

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
        """The exception for a failed call, chosen by the server's reason or else by the code."""
        code, details = error.code(), error.details() or error.code().name
        reason = dict(cast(Any, error.trailing_metadata()) or ()).get(refusals.KEY, "")
        if reason in _ERRORS:
            kind = _ERRORS[reason]
        elif code == grpc.StatusCode.UNIMPLEMENTED:
            return BatchwireError(f"{self} answers gRPC, but is not a batchwire server.")
        elif code == grpc.StatusCode.UNAVAILABLE and (fault := self._certificate_fault()):
            return BatchwireError(
                f"The certificate of {self} was refused ({fault}). "
                "Give its CA with tls=, and connect by a name that it holds."
            )
        else:
            kind = UnavailableError if code in _LOST else BatchwireError
        if kind is UnavailableError:
            # The cause is quoted within a longer message.
            details = details.rpartition("last error: ")[2].rstrip(".")
        return kind(details)

    def _certificate_fault(self) -> str | None:
        if self._has_answered:
            return None
        port = int(self.target.rpartition(":")[2])
        return self.security.certificate_fault((self.host, port), _host(self.name))


def serialized(request: Any) -> bytes:
    """Serializes a request, and refuses a large one, which gRPC would report as a lost stream."""
    message: bytes = request.SerializeToString()
    if len(message) > MAX_REQUEST_BYTES:
        raise BatchwireError(
            f"The request is too large ({len(message):,} bytes, and a server takes "
            f"{MAX_REQUEST_BYTES:,}). Use fewer filter values."
        )
    return message


def _host(address: str) -> str:
    return address.rpartition(":")[0].strip("[]")


_endpoints: weakref.WeakValueDictionary[object, Endpoint] = weakref.WeakValueDictionary()
_endpoints_lock = threading.Lock()


def shared_endpoint(target: str, name: str, security: Security, timeout: float) -> Endpoint:
    """Gives the one `Endpoint` for these arguments, so that datasets share their connections."""
    key = target, name, security.identity, timeout
    with _endpoints_lock:
        return _endpoints.setdefault(key, Endpoint(target, name, security, timeout))


def refuse_fork() -> None:
    """Raises in a process forked from one that has used gRPC, where a call could hang."""
    global _grpc_process
    _grpc_process = _grpc_process or os.getpid()
    if _grpc_process != os.getpid():
        raise BatchwireError(
            "batchwire cannot be used in a process forked from one that has used it, because gRPC "
            "is not fork-safe. Iterate the Loader directly, with no DataLoader workers, or start "
            "processes with the 'spawn' method."
        )
