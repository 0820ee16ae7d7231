"""Calls to one server. This is the only module in which a `grpc.RpcError` is seen."""

import logging
import os
import re
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import grpc

from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto import channel
from batchwire_proto.errors import BatchwireError, OptionError
from batchwire_proto.frames import FRAME_BYTES

log = logging.getLogger("batchwire")

_PASSING = (
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.CANCELLED,
)
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 0.5

_grpc_process: int | None = None


class UnavailableError(BatchwireError):
    """A failure that may pass, such as a server that is restarting."""


class CancelledError(BatchwireError):
    """The work was called off by its own `Cancellation`."""


class Cancellation:
    """Lets one thread end whatever calls or pause another is in."""

    def __init__(self) -> None:
        self._event = threading.Event()
        self._calls: weakref.WeakSet[Any] = weakref.WeakSet()
        self._lock = threading.Lock()

    def cancel(self) -> None:
        self._event.set()
        with self._lock:
            calls = list(self._calls)
        for call in calls:
            call.cancel()

    def watch(self, call: Any) -> None:
        with self._lock:
            self._calls.add(call)
        if self._event.is_set():
            call.cancel()

    def pause(self, seconds: float) -> None:
        if self._event.wait(seconds):
            raise CancelledError("The loader was closed.")


class Patience:
    """Backs off between tries, and gives up after `timeout` seconds without progress."""

    def __init__(self, timeout: float, cancellation: Cancellation | None = None) -> None:
        self.cancellation = cancellation or Cancellation()
        self._timeout = timeout
        self._logged: set[str] = set()
        self.reset()

    def reset(self) -> None:
        self._deadline: float | None = None
        self._pause = _FIRST_PAUSE

    def left(self) -> float:
        if self._deadline is None:
            self._deadline = time.monotonic() + self._timeout
        return self._deadline - time.monotonic()

    def wait(self, problem: str, detail: str, remedy: str) -> None:
        self.cancellation.pause(max(0, min(self._pause, self.left())))
        if self.left() <= 0:
            raise BatchwireError(
                f"{problem} ({detail}). Gave up after {self._timeout:g} s. {remedy}"
            )
        if problem not in self._logged:
            self._logged.add(problem)
            log.warning("%s (%s). Waiting for it.", problem, detail)
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)


class Connection:
    def __init__(self, address: str, timeout: float) -> None:
        match = re.fullmatch(r"(?:\[[^\]]+\]|[^\s:/]+):([0-9]{1,5})", str(address))
        if not match or not 0 < int(match[1]) < 65536:
            raise OptionError(f"address must be like 'data-host:50051', not {address!r}.")
        if not isinstance(timeout, int | float) or not 0 < timeout < float("inf"):
            raise OptionError(f"timeout must be a positive number of seconds, not {timeout!r}.")
        self.address = address
        self.timeout = timeout
        self._channels: dict[int, grpc.Channel] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Connection, (self.address, self.timeout)

    def names(self) -> list[str]:
        patience = Patience(self.timeout)
        return list(
            self._call("List", pb.ListRequest(), pb.ListResponse.FromString, patience).names
        )

    def describe(self, selection: pb.Selection, patience: Patience) -> pb.Description:
        """Waits for a dataset that is being prepared, for as long as the server gets on."""
        ticks = None
        while True:
            answer: pb.Description = self._call(
                "Describe", selection, pb.Description.FromString, patience
            )
            if not answer.HasField("preparing"):
                return answer
            if answer.preparing.ticks != ticks:
                ticks = answer.preparing.ticks
                patience.reset()
            patience.wait(
                f"The server at {self.address} is still preparing {answer.dataset!r}",
                f"{answer.preparing.fraction:.0%} done",
                "It made no progress in that time: see its log, or raise timeout=.",
            )

    def read(
        self, request: pb.ReadRequest, window_bytes: int, cancellation: Cancellation
    ) -> Iterator[bytes]:
        """The serialized frames of one call."""
        method: Any = self._channel(window_bytes).unary_stream(f"/{channel.SERVICE}/Read")
        call = method(request.SerializeToString())
        cancellation.watch(call)
        try:
            yield from call
        except grpc.RpcError as error:
            raise self._translate(error) from error
        finally:
            call.cancel()

    def report(self, report: pb.TrainerReport) -> None:
        method: Any = self._channel(FRAME_BYTES).unary_unary(f"/{channel.SERVICE}/Report")
        try:
            method(report.SerializeToString(), timeout=1)
        except grpc.RpcError as error:
            raise self._translate(error) from error

    def wait_after(self, error: UnavailableError, patience: Patience) -> None:
        patience.wait(
            f"Cannot reach a batchwire server at {self.address}",
            str(error),
            "Check that `batchwire serve` is running there, and that this is its gRPC port.",
        )

    def _call(
        self, name: str, request: Any, parse: Callable[[bytes], Any], patience: Patience
    ) -> Any:
        method: Any = self._channel(FRAME_BYTES).unary_unary(f"/{channel.SERVICE}/{name}")
        while True:
            call = method.future(request.SerializeToString(), timeout=max(patience.left(), 0.1))
            patience.cancellation.watch(call)
            try:
                return parse(call.result())
            except grpc.FutureCancelledError:
                raise CancelledError("The loader was closed.") from None
            except grpc.RpcError as error:
                failure = self._translate(error)
                if not isinstance(failure, UnavailableError):
                    raise failure from error
            self.wait_after(failure, patience)

    def _channel(self, window_bytes: int) -> grpc.Channel:
        refuse_fork()
        if window_bytes not in self._channels:
            options = channel.client_options(window_bytes, self.timeout)
            self._channels[window_bytes] = grpc.insecure_channel(self.address, options)
        return self._channels[window_bytes]

    def _translate(self, error: grpc.RpcError) -> BatchwireError:
        code, details = error.code(), error.details() or error.code().name
        if code in _PASSING:
            return UnavailableError(details.rpartition("last error: ")[2].rstrip("."))
        if code == grpc.StatusCode.UNIMPLEMENTED:
            return BatchwireError(f"{self.address} answers gRPC, but is not a batchwire server.")
        kind = OptionError if code == grpc.StatusCode.INVALID_ARGUMENT else BatchwireError
        return kind(details)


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
