"""Calls to one server. This is the only module in which a `grpc.RpcError` is seen."""

import os
from collections.abc import Callable, Generator
from typing import Any

import grpc

from batchwire._net.backoff import Cancellation, CancelledError
from batchwire._net.security import Security
from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto import channel
from batchwire_proto.errors import BatchwireError, OptionError
from batchwire_proto.frames import FRAME_BYTES

_TRANSIENT = (
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.CANCELLED,
)
# gRPC reports these as passing too, but waiting will not mend them.
_BAD_CERTIFICATE = (
    "CERTIFICATE_VERIFY_FAILED",
    "is not in peer certificate",
    "Hostname Verification",
)
# Of the server's limits, these lift when another stream ends.
_FULL = ("--max-streams", "A new stream needs")

_grpc_process: int | None = None


class UnavailableError(BatchwireError):
    """A failure that may pass, such as a server that is restarting."""


class FullError(BatchwireError):
    """The server has no room for another stream now."""


class Endpoint:
    """`target` is an IP address and port. `name` is the address that resolved to it."""

    def __init__(self, target: str, name: str, security: Security, timeout: float) -> None:
        self.target = target
        self._name = name
        self._security = security
        self._timeout = timeout
        self._channels: dict[int, grpc.Channel] = {}

    def __str__(self) -> str:
        return self.target if self.target == self._name else f"{self._name} ({self.target})"

    def start(
        self, method: str, request: Any, seconds: float, cancellation: Cancellation
    ) -> tuple[Any, Callable[[], bytes]]:
        """Begins a call. Gives its future, and the function that waits for its answer."""
        unary: Any = self._channel(FRAME_BYTES).unary_unary(f"/{channel.SERVICE}/{method}")
        call = unary.future(request.SerializeToString(), seconds, self._security.metadata)
        cancellation.watch(call)

        def answer() -> bytes:
            try:
                return bytes(call.result())
            except grpc.FutureCancelledError:
                raise CancelledError("The loader was closed.") from None
            except grpc.RpcError as error:
                raise self._translate(error) from error

        return call, answer

    def read(
        self, request: pb.ReadRequest, window_bytes: int, cancellation: Cancellation
    ) -> Generator[bytes, None, None]:
        """The serialized frames of one call."""
        method: Any = self._channel(window_bytes).unary_stream(f"/{channel.SERVICE}/Read")
        call = method(request.SerializeToString(), metadata=self._security.metadata)
        cancellation.watch(call)
        try:
            yield from call
        except grpc.RpcError as error:
            raise self._translate(error) from error
        finally:
            call.cancel()

    def _channel(self, window_bytes: int) -> grpc.Channel:
        refuse_fork()
        if window_bytes not in self._channels:
            # The certificate is checked against the name, not the address behind it.
            options = [
                *channel.client_options(window_bytes, self._timeout),
                ("grpc.default_authority", self._name),
            ]
            tls = self._security.credentials
            made = (
                grpc.secure_channel(self.target, tls, options)
                if tls
                else grpc.insecure_channel(self.target, options)
            )
            self._channels.setdefault(window_bytes, made)
        return self._channels[window_bytes]

    def _translate(self, error: grpc.RpcError) -> BatchwireError:
        code, details = error.code(), error.details() or error.code().name
        reason = details.rpartition("last error: ")[2].rstrip(".")
        if code in _TRANSIENT and any(text in details for text in _BAD_CERTIFICATE):
            return BatchwireError(
                f"The certificate of {self} was refused ({reason}). "
                "Give its CA with tls=, and connect by a name that it holds."
            )
        if code in _TRANSIENT:
            return UnavailableError(reason)
        if code == grpc.StatusCode.UNIMPLEMENTED:
            return BatchwireError(f"{self} answers gRPC, but is not a batchwire server.")
        if "message larger than max" in details:
            return BatchwireError(f"The request is too large ({reason}). Use fewer filter values.")
        if code == grpc.StatusCode.RESOURCE_EXHAUSTED and any(text in details for text in _FULL):
            return FullError(details)
        return (OptionError if code == grpc.StatusCode.INVALID_ARGUMENT else BatchwireError)(
            details
        )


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
