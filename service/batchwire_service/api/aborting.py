"""Ending a gRPC call with a status, a reason for programs and a message for the user."""

import contextlib
import logging
from collections.abc import Iterator
from typing import NoReturn

import grpc

from batchwire_proto import refusals
from batchwire_proto.errors import BatchwireError, OptionError
from batchwire_proto.refusals import Reason
from batchwire_service.core.errors import (
    FullError,
    LimitError,
    NotFoundError,
    NotReadyError,
    PreparingError,
    StoppingError,
    TicketError,
    UnreachableError,
)

log = logging.getLogger(__name__)

# The first that fits counts.
_REASONS = {
    OptionError: Reason.INVALID,
    NotFoundError: Reason.NOT_FOUND,
    PreparingError: Reason.PREPARING,
    StoppingError: Reason.STOPPING,
    NotReadyError: Reason.UNAVAILABLE,
    UnreachableError: Reason.UNAVAILABLE,
    TicketError: Reason.TICKET,
    FullError: Reason.FULL,
    LimitError: Reason.LIMIT,
    BatchwireError: Reason.DATA,
}
_CODES = {
    Reason.INVALID: grpc.StatusCode.INVALID_ARGUMENT,
    Reason.NOT_FOUND: grpc.StatusCode.NOT_FOUND,
    Reason.PREPARING: grpc.StatusCode.UNAVAILABLE,
    Reason.STOPPING: grpc.StatusCode.UNAVAILABLE,
    Reason.UNAVAILABLE: grpc.StatusCode.UNAVAILABLE,
    Reason.FULL: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Reason.LIMIT: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Reason.DATA: grpc.StatusCode.FAILED_PRECONDITION,
    Reason.TICKET: grpc.StatusCode.ABORTED,
    Reason.UNAUTHENTICATED: grpc.StatusCode.UNAUTHENTICATED,
    Reason.INTERNAL: grpc.StatusCode.INTERNAL,
}
# The message travels in a header, and a client drops headers past 8 KiB.
_MAX_MESSAGE_BYTES = 2000


def abort(context: grpc.ServicerContext, reason: Reason, message: str) -> NoReturn:
    """Ends the call with the status code of `reason`, which also goes in the trailing metadata."""
    context.set_trailing_metadata(((refusals.KEY, reason.value),))
    encoded = message.encode(errors="backslashreplace")
    context.abort(_CODES[reason], encoded[:_MAX_MESSAGE_BYTES].decode(errors="ignore"))


@contextlib.contextmanager
def translating(context: grpc.ServicerContext) -> Iterator[None]:
    """Aborts the call for any error that is raised inside."""
    try:
        yield
    except BatchwireError as error:
        reason = next(reason for kind, reason in _REASONS.items() if isinstance(error, kind))
        message = str(error)
    except Exception as error:
        log.exception("A call failed unexpectedly.")
        reason, message = Reason.INTERNAL, f"The server failed with {error!r}. See its log."
    else:
        return
    abort(context, reason, message)
