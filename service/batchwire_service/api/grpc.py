"""The gRPC side: the service's calls, and the token check before them."""

import uuid
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
import numpy as np
from google.protobuf.message import Message
from grpc_reflection.v1alpha import reflection

from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto import channel, code_identity
from batchwire_proto.errors import OptionError
from batchwire_proto.order.picks import Picks
from batchwire_proto.order.plan import ORDER_VERSION
from batchwire_proto.refusals import Reason
from batchwire_service.api import health
from batchwire_service.api.aborting import abort, translating
from batchwire_service.api.access import Access
from batchwire_service.api.describing import SELECTING_SECONDS, describe, refuse_on_shard
from batchwire_service.api.frame_listener import FrameListener
from batchwire_service.api.pools import on_pool
from batchwire_service.api.sweeper import Sweeper
from batchwire_service.core.errors import DataError, StoppingError
from batchwire_service.datasets.view import View
from batchwire_service.serving.senders.base import Sender
from batchwire_service.serving.senders.grpc import GrpcSender
from batchwire_service.serving.state import ServerState

# A stream holds a thread for as long as it is open. These are left for short calls.
_SPARE_THREADS = 64

_Context = grpc.ServicerContext


class _Service:
    """The handlers of the calls in `batchwire.proto`."""

    def __init__(self, state: ServerState, sweeper: Sweeper, listener: FrameListener) -> None:
        self._sweeper, self._listener = sweeper, listener
        self._catalog, self._streams, self._trainers = state.catalog, state.streams, state.trainers
        self._id = uuid.uuid4().hex

    def handler(self) -> grpc.GenericRpcHandler:
        handlers = {
            "List": self._unary(pb.ListRequest, self._list),
            "Describe": self._unary(pb.Selection, self._describe),
            "Report": self._unary(pb.TrainerReport, self._report),
            "Offer": self._unary(pb.OfferRequest, self._offer),
            "Deliver": self._unary(pb.DeliverRequest, self._deliver),
            # Frames are serialized already.
            "Read": grpc.unary_stream_rpc_method_handler(self._read, pb.ReadRequest.FromString),
        }
        return grpc.method_handlers_generic_handler(channel.SERVICE, handlers)

    def _unary(self, kind: type[Message], answer: Callable[[Any, _Context], Message]) -> Any:
        """The handler of a call that takes one message of this kind, and gives one."""

        def handle(request: Message, context: _Context) -> bytes:
            self._sweeper.keep(context.peer())
            with translating(context):
                return answer(request, context).SerializeToString()

        return grpc.unary_unary_rpc_method_handler(handle, kind.FromString)

    def _list(self, *_: object) -> pb.ListResponse:
        return pb.ListResponse(names=self._catalog.entries)

    def _describe(self, selection: pb.Selection, _: _Context) -> pb.Description:
        answer = describe(self._catalog, selection)
        answer.server_id, answer.order_version = self._id, ORDER_VERSION
        return answer

    def _report(self, report: pb.TrainerReport, _: _Context) -> pb.ReportResponse:
        self._trainers.add(report)
        return pb.ReportResponse()

    def _offer(self, *_: object) -> pb.Transports:
        if self._catalog.stopping.is_set():
            raise StoppingError
        return self._listener.offer

    def _deliver(self, request: pb.DeliverRequest, context: _Context) -> pb.DeliverResponse:
        with self._listener.tickets.redeem(request.ticket, context.add_callback) as sender:
            deque(self._serve(request.read, sender, context), 0)
        return pb.DeliverResponse()

    def _read(self, request: pb.ReadRequest, context: _Context) -> Iterator[bytes]:
        self._sweeper.keep(context.peer())
        with translating(context):
            yield from self._serve(request, GrpcSender(), context)

    def _serve(self, request: pb.ReadRequest, sender: Sender, context: _Context) -> Iterator[bytes]:
        picks = Picks.from_message(request.picks) if request.HasField("picks") else None
        if not request.sources:
            alone = {key: getattr(request, key) for key in ("selection", "fingerprint", "types")}
            seed, first_row = request.order.seed, request.picks.first_row
            request.sources.add(**alone, code=request.code, seed=seed, first_row=first_row)
        if picks is None and len(request.sources) > 1:
            raise OptionError("A Read by runs has one source. Give picks for several.")
        numbers = [0] if not picks or picks.sources is None else np.unique(picks.sources).tolist()
        if numbers[-1] >= len(request.sources):
            raise OptionError(f"The picks name source {numbers[-1]}, which the Read lacks.")
        meant = None if picks is None else request.picks.shard
        views = {number: self._view(request.sources[number], meant) for number in numbers}
        return self._streams.serve(views, request, picks, sender, context.peer(), context.is_active)

    def _view(self, source: pb.Source, meant: int | None) -> View:
        """The view of a source. Raises if the data has changed, or this is not shard `meant`."""
        selection, catalog = source.selection, self._catalog
        if not selection.shard.ByteSize():
            refuse_on_shard(catalog, selection.dataset)
        # All shards and a whole server have one fingerprint, so nothing below tells them apart.
        shard = catalog.find(selection.dataset).shard
        if shard and meant not in (None, shard.number):
            raise DataError(
                f"This server is shard {shard}, but was asked for rows of shard {meant}. "
                "Give each server an address of its own, with no load balancer between."
            )
        if not shard and (selection.shard.key or selection.shard.manifests):
            raise DataError(
                f"This server has no --shard, but was asked for rows of shard {meant or 0}. "
                "Give it that option again, or make a new Dataset."
            )
        view = catalog.view(selection, SELECTING_SECONDS)
        if source.fingerprint not in ("", view.dataset.fingerprint):
            raise DataError(
                f"Dataset {view.name!r} is now different data: its fingerprint is "
                f"{view.dataset.fingerprint}, not {source.fingerprint}. Serve the same files "
                "again, or make a new Dataset."
            )
        if difference := code_identity.difference(source.code, view.dataset.code):
            raise DataError(
                f"Dataset {view.name!r} is now different data: {difference}. Serve the same "
                "files and code again, or make a new Dataset."
            )
        if source.types not in ("", view.types):
            raise DataError(
                f"Dataset {view.name!r} now has other Arrow types. Serve the same files again, "
                "or make a new Dataset."
            )
        return view


class _TokenCheck(grpc.ServerInterceptor):
    """Refuses a call that lacks the token, before its request is read. Health checks need none."""

    def __init__(self, access: Access) -> None:
        self._access = access
        # A refusal waits for nothing, so one thread is enough, and no trainer queues behind it.
        self._pool = ThreadPoolExecutor(1, "batchwire-refusal")

    def intercept_service(self, continuation: Any, details: grpc.HandlerCallDetails) -> Any:
        header = dict(details.invocation_metadata).get("authorization", "")
        scheme, _, token = str(header).partition(" ")
        is_probe = details.method == f"/{health.SERVICE}/Check"
        if is_probe or self._access.accepts(token.encode() if scheme.lower() == "bearer" else b""):
            return continuation(details)
        problem = "The server refused the token" if header else "The server needs a token"
        message = f"{problem}. Pass token=, or set BATCHWIRE_TOKEN."
        return grpc.stream_stream_rpc_method_handler(
            on_pool(self._pool, lambda _, context: abort(context, Reason.UNAUTHENTICATED, message))
        )


def make_server(
    state: ServerState,
    access: Access,
    probes: health.HealthService,
    sweeper: Sweeper,
    listener: FrameListener,
    max_connections: int,
) -> grpc.Server:
    server = grpc.server(
        ThreadPoolExecutor(state.settings.max_streams + _SPARE_THREADS, "batchwire-rpc"),
        [_Service(state, sweeper, listener).handler(), probes.handler()],
        [_TokenCheck(access)],
        channel.server_options(max_connections),
    )
    names = channel.SERVICE, health.SERVICE, reflection.SERVICE_NAME
    reflection.enable_server_reflection(names, server)
    return server
