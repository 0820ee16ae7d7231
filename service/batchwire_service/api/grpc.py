"""The gRPC side: requests in, the server's errors out as status codes."""

import contextlib
import logging
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto import channel
from batchwire_proto.errors import BatchwireError, OptionError
from batchwire_service.api.access import Access
from batchwire_service.core.errors import (
    DataError,
    LimitError,
    NotFoundError,
    NotReadyError,
    PreparingError,
    UnreachableError,
)
from batchwire_service.serving.state import ServerState

log = logging.getLogger(__name__)

# The first that fits counts.
_CODES = {
    OptionError: grpc.StatusCode.INVALID_ARGUMENT,
    NotFoundError: grpc.StatusCode.NOT_FOUND,
    NotReadyError: grpc.StatusCode.UNAVAILABLE,
    UnreachableError: grpc.StatusCode.UNAVAILABLE,
    LimitError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    BatchwireError: grpc.StatusCode.FAILED_PRECONDITION,
}
# A selection that takes longer is reported as being prepared, and the client asks again.
_SELECTING_SECONDS = 0.5
# A stream holds a thread for as long as it is open. These are left for short calls.
_SPARE_THREADS = 64
# The message travels in a header, and a client drops headers past 8 KiB.
_MAX_MESSAGE_BYTES = 2000


class _Service:
    def __init__(self, state: ServerState) -> None:
        self._catalog, self._streams, self._trainers = state.catalog, state.streams, state.trainers
        self._id = uuid.uuid4().hex

    def list(self, request: pb.ListRequest, context: grpc.ServicerContext) -> pb.ListResponse:
        return pb.ListResponse(names=self._catalog.entries)

    def describe(self, selection: pb.Selection, context: grpc.ServicerContext) -> pb.Description:
        with _translating(context):
            try:
                view = self._catalog.view(selection, _SELECTING_SECONDS)
            except PreparingError as error:
                ticks = self._catalog.ticks + self._catalog.selections.ticks
                progress = pb.Progress(fraction=error.fraction, ticks=ticks)
                return pb.Description(dataset=error.name, preparing=progress)
            return pb.Description(
                dataset=view.name,
                schema=view.schema.serialize().to_pybytes(),
                rows=view.table.rows,
                fingerprint=view.dataset.fingerprint,
                row_bytes=view.row_bytes,
                server_id=self._id,
                rows_at_once=view.rows_at_once,
                types=view.types,
            )

    def report(self, report: pb.TrainerReport, context: grpc.ServicerContext) -> pb.ReportResponse:
        self._trainers.add(report)
        return pb.ReportResponse()

    def read(self, request: pb.ReadRequest, context: grpc.ServicerContext) -> Iterator[bytes]:
        with _translating(context):
            view = self._catalog.view(request.selection, _SELECTING_SECONDS)
            if request.fingerprint not in ("", view.dataset.fingerprint):
                raise DataError(
                    f"Dataset {view.name!r} is now different data: its fingerprint is "
                    f"{view.dataset.fingerprint}, not {request.fingerprint}. Serve the same files "
                    "again, or make a new Dataset."
                )
            if request.types not in ("", view.types):
                raise DataError(
                    f"Dataset {view.name!r} now has other Arrow types. Serve the same files again, "
                    "or make a new Dataset."
                )
            yield from self._streams.serve(view, request, context.peer(), context.is_active)


@contextlib.contextmanager
def _translating(context: grpc.ServicerContext) -> Iterator[None]:
    try:
        yield
    except BatchwireError as error:
        code = next(code for kind, code in _CODES.items() if isinstance(error, kind))
        message = str(error)
    except Exception as error:
        log.exception("A call failed unexpectedly.")
        code, message = grpc.StatusCode.INTERNAL, f"The server failed with {error!r}. See its log."
    else:
        return
    encoded = message.encode(errors="backslashreplace")
    context.abort(code, encoded[:_MAX_MESSAGE_BYTES].decode(errors="ignore"))


class _TokenCheck(grpc.ServerInterceptor):
    """Refuses a call before its request is read. Health stays open, for probes."""

    def __init__(self, access: Access) -> None:
        self._access = access

    def intercept_service(self, continuation: Any, details: grpc.HandlerCallDetails) -> Any:
        header = dict(details.invocation_metadata).get("authorization", "")
        scheme, _, token = str(header).partition(" ")
        is_probe = details.method == f"/{health.SERVICE_NAME}/Check"
        if is_probe or self._access.accepts(token.encode() if scheme.lower() == "bearer" else b""):
            return continuation(details)
        problem = "The server refused the token" if header else "The server needs a token"
        return grpc.stream_stream_rpc_method_handler(
            lambda _, context: context.abort(
                grpc.StatusCode.UNAUTHENTICATED, f"{problem}. Pass token=, or set BATCHWIRE_TOKEN."
            )
        )


def make_server(state: ServerState, access: Access) -> tuple[grpc.Server, Callable[[bool], None]]:
    """The server, and the function that sets what its health service answers."""
    service = _Service(state)
    unary = grpc.unary_unary_rpc_method_handler
    handlers: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
        "List": unary(service.list, pb.ListRequest.FromString, pb.ListResponse.SerializeToString),
        "Describe": unary(
            service.describe, pb.Selection.FromString, pb.Description.SerializeToString
        ),
        "Report": unary(
            service.report, pb.TrainerReport.FromString, pb.ReportResponse.SerializeToString
        ),
        # Frames are serialized already.
        "Read": grpc.unary_stream_rpc_method_handler(service.read, pb.ReadRequest.FromString),
    }
    server = grpc.server(
        ThreadPoolExecutor(state.settings.max_streams + _SPARE_THREADS, "batchwire-rpc"),
        [grpc.method_handlers_generic_handler(channel.SERVICE, handlers)],
        [_TokenCheck(access)],
        channel.server_options(),
    )
    status = health.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(status, server)
    names = channel.SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME
    reflection.enable_server_reflection(names, server)

    def set_ready(ready: bool) -> None:
        answers = health_pb2.HealthCheckResponse
        status.set(channel.SERVICE, answers.SERVING if ready else answers.NOT_SERVING)

    set_ready(False)
    return server, set_ready
