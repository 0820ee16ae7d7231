"""gRPC's standard health service, which says what `/ready` says."""

import contextlib
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2

from batchwire_proto import channel
from batchwire_proto.refusals import Reason
from batchwire_service.api.aborting import abort
from batchwire_service.api.http.models import Readiness
from batchwire_service.api.pools import on_pool
from batchwire_service.datasets.catalog import Catalog

SERVICE: str = health.SERVICE_NAME

_Request, _Response = health_pb2.HealthCheckRequest, health_pb2.HealthCheckResponse
# A probe's request comes with its call, so only a few real ones ever wait at once.
_MAX_WAITING_CHECKS = 32
_WATCH_SECONDS = 0.1


class HealthService:
    """Answers health checks: as `/health` does for the service "", and as `/ready` for batchwire.

    Anyone may call `Check`, and a call holds a thread until its request comes, which may be never.
    So checks have threads of their own, and the one that has waited longest gives way to a new one.
    """

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._watchers = health.HealthServicer()
        self._watchers.set(channel.SERVICE, _Response.NOT_SERVING)
        self._waiting: list[grpc.ServicerContext] = []
        self._lock = threading.Lock()

    def handler(self) -> grpc.GenericRpcHandler:
        pool = ThreadPoolExecutor(_MAX_WAITING_CHECKS + 1, "batchwire-health")
        codec = _Request.FromString, _Response.SerializeToString
        handlers: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            # The same on the wire as a unary call, whose handler would not see the wait.
            "Check": grpc.stream_unary_rpc_method_handler(on_pool(pool, self._check), *codec),
            "Watch": grpc.unary_stream_rpc_method_handler(self._watchers.Watch, *codec),
        }
        return grpc.method_handlers_generic_handler(SERVICE, handlers)

    def inform_watchers(self) -> None:
        """Sends each change to the `Watch` calls, until the server stops."""
        sent, stopping = _Response.NOT_SERVING, False
        while not stopping:
            stopping = self._catalog.stopping.wait(_WATCH_SECONDS)
            if (status := self._status()) != sent:
                self._watchers.set(channel.SERVICE, sent := status)

    def _status(self) -> Any:
        return _Response.SERVING if Readiness.of(self._catalog).ready else _Response.NOT_SERVING

    def _check(self, requests: Iterator[Any], context: grpc.ServicerContext) -> Any:
        with self._giving_way(context):
            request = next(requests, None)
        if request is None:
            abort(context, Reason.INVALID, "A health check needs a request. Send one.")
        if request.service not in ("", channel.SERVICE):
            abort(context, Reason.NOT_FOUND, f"No such service. Ask about {channel.SERVICE!r}.")
        return _Response(status=self._status() if request.service else _Response.SERVING)

    @contextlib.contextmanager
    def _giving_way(self, context: grpc.ServicerContext) -> Iterator[None]:
        """Counts a check as waiting for its request, and cancels the oldest if too many wait."""
        with self._lock:
            self._waiting.append(context)
            if len(self._waiting) > _MAX_WAITING_CHECKS:
                self._waiting.pop(0).cancel()
        try:
            yield
        finally:
            with self._lock, contextlib.suppress(ValueError):
                self._waiting.remove(context)
