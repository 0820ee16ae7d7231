"""Ending a gRPC call with a status, a reason for programs and a message for the user."""

import contextlib
import logging
from collections.abc import Iterator
from typing import NoReturn

import grpc

from batchwire_proto import refusals
from batchwire_proto.errors import BatchwireError, OptionError
from batchwire_proto.refusals import Reason
from batchwire_service.core import errors

log = logging.getLogger(__name__)

_Code = grpc.StatusCode
# Each reason's status code, and the errors that it stands for. The first that fits counts.
_REASONS: dict[Reason, tuple[grpc.StatusCode, *tuple[type[Exception], ...]]] = {
    Reason.UNAUTHENTICATED: (_Code.UNAUTHENTICATED,),
    Reason.INVALID: (_Code.INVALID_ARGUMENT, OptionError),
    Reason.NOT_FOUND: (_Code.NOT_FOUND, errors.NotFoundError),
    Reason.PREPARING: (_Code.UNAVAILABLE, errors.PreparingError),
    Reason.STOPPING: (_Code.UNAVAILABLE, errors.StoppingError),
    Reason.UNAVAILABLE: (_Code.UNAVAILABLE, errors.NotReadyError, errors.UnreachableError),
    Reason.TICKET: (_Code.ABORTED, errors.TicketError),
    Reason.FULL: (_Code.RESOURCE_EXHAUSTED, errors.FullError),
    Reason.LIMIT: (_Code.RESOURCE_EXHAUSTED, errors.LimitError),
    Reason.DATA: (_Code.FAILED_PRECONDITION, BatchwireError),
    Reason.INTERNAL: (_Code.INTERNAL,),
}
# The message travels in a header, and a client drops headers past 8 KiB.
_MAX_MESSAGE_BYTES = 2000


def abort(context: grpc.ServicerContext, reason: Reason, message: str) -> NoReturn:
    """Ends the call with the status code of `reason`, which also goes in the trailing metadata."""
    context.set_trailing_metadata(((refusals.KEY, reason.value),))
    encoded = message.encode(errors="backslashreplace")
    context.abort(_REASONS[reason][0], encoded[:_MAX_MESSAGE_BYTES].decode(errors="ignore"))


@contextlib.contextmanager
def translating(context: grpc.ServicerContext) -> Iterator[None]:
    """Aborts the call for any error that is raised inside."""
    try:
        yield
    except BatchwireError as error:
        reason = next(reason for reason, its in _REASONS.items() if isinstance(error, its[1:]))
        message = str(error)
    except Exception as error:
        log.exception("A call failed unexpectedly.")
        reason, message = Reason.INTERNAL, f"The server failed with {error!r}. See its log."
    else:
        return
    abort(context, reason, message)
