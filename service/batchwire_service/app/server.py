"""One server process: gRPC, HTTP and preparing, started and stopped together."""

import errno
import logging
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterable, Mapping

from batchwire_proto import channel
from batchwire_proto.errors import OptionError
from batchwire_service.api import grpc
from batchwire_service.api.access import Access
from batchwire_service.api.connections import ConnectionLimits
from batchwire_service.api.frame_listener import FrameListener
from batchwire_service.api.health import HealthService
from batchwire_service.api.http.app import make_app
from batchwire_service.api.http.listener import Listener
from batchwire_service.api.http.server import make_http_server
from batchwire_service.api.sweeper import Sweeper
from batchwire_service.config.dataset import DatasetSettings
from batchwire_service.config.server import Settings
from batchwire_service.core.errors import DataError
from batchwire_service.datasets.catalog import CatalogEntry
from batchwire_service.serving.state import ServerState

log = logging.getLogger(__name__)

# Time to say goodbye to idle connections, whose clients would otherwise log an error.
_GRACE_SECONDS = 1
# How long preparing gets to notice a stop. Nothing can interrupt a transform on the main thread.
_PREPARING_STOP_SECONDS = 5


class Server:
    """A whole server. It takes its ports at once, so that a busy one shows before data is read."""

    def __init__(self, settings: Settings, datasets: Mapping[str, DatasetSettings]) -> None:
        if not datasets:
            raise OptionError(
                "Nothing to serve. Give a path, as in `batchwire serve train.parquet`."
            )
        channel.keep_freed_memory()
        state = ServerState(settings, datasets)
        self.catalog = state.catalog
        self._prepared = threading.Event()
        access = Access.of(settings)
        limits = ConnectionLimits.claim()

        listening = _listen(settings, settings.http_port, "--http-port", access)
        self._socket = Listener(listening, limits.unproven)
        self.url = f"{'https' if access.cert else 'http'}://" + channel.host_port(
            settings.host, self._socket.getsockname()[1]
        )
        self._http = make_http_server(make_app(state), access, self._socket)

        self._frames = FrameListener(_socket_listener(settings, access), limits)

        # gRPC reports a failure to bind without its cause, and none if one of two addresses works.
        _listen(settings, settings.port, "--port", access).close()
        self._health = HealthService(self.catalog)
        self._sweeper = Sweeper(limits.unproven)
        self._grpc = grpc.make_server(
            state, access, self._health, self._sweeper, self._frames, limits.grpc
        )
        target, tls = channel.host_port(settings.host, settings.port), access.grpc_credentials()
        try:
            if tls:
                self._port = self._grpc.add_secure_port(target, tls)
            else:
                self._port = self._grpc.add_insecure_port(target)
        except RuntimeError:
            raise OptionError(f"Cannot listen on port {settings.port}. Change --port.") from None
        self.address = channel.host_port(settings.host, self._port)

    def run(
        self,
        watch: Callable[[CatalogEntry], None],
        on_ready: Callable[[], None],
        *,
        linger: bool = False,
    ) -> None:
        """Prepares and serves until SIGINT, SIGTERM or `stop`. Call it on the main thread.

        Args:
            watch: Called as each dataset is prepared, to show its progress.
            on_ready: Called once every dataset is ready or has failed.
            linger: Keeps `/ready` up for a moment, to say that the server is stopping.
        """
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: self.stop())
        http = threading.Thread(target=self._http.run, args=([self._socket],), daemon=True)
        http.start()
        threading.Thread(target=self._health.inform_watchers, daemon=True).start()
        sweeping = self._port, self.catalog.stopping
        threading.Thread(target=self._sweeper.run, args=sweeping, daemon=True).start()
        grpc_stopped = threading.Event()
        threading.Thread(target=self._frames.run, args=(grpc_stopped,), daemon=True).start()
        self._grpc.start()
        try:
            log.info("Listening on %s (gRPC) and %s", self.address, self.url)
            if port := self._frames.offer.socket_port:
                log.info("Frames are also offered over a plain socket, on port %d.", port)
            if shard := self.catalog.shard:
                log.info("This is shard %s. Trainers need the address of every shard.", shard)
            self.catalog.prepare_all(watch)
            self._prepared.set()
            _log_parts(self.catalog.entries.values())
            failures = self.catalog.failures()
            if len(failures) == len(self.catalog.entries):
                raise DataError("\n".join(failures))
            for failure in failures:
                log.error("%s", failure)
            if not self.catalog.stopping.is_set():
                on_ready()
            # Python runs signal handlers on this thread, but the kernel may wake another.
            while not self.catalog.stopping.wait(0.2):
                pass
        finally:
            # Each stream ends at its next frame, and its client asks another replica for the rest.
            self.catalog.stopping.set()
            stopped = self._grpc.stop(_GRACE_SECONDS)
            if linger:
                log.info("Stopping.")
                time.sleep(_GRACE_SECONDS)
            stopped.wait()
            grpc_stopped.set()
            self._http.should_exit = True
            self.catalog.close()
            http.join()

    def stop(self) -> None:
        """Makes `run` return soon. Any thread or signal handler may call it."""

        def interrupt() -> None:
            self.catalog.stopping.set()
            # The main thread may be waiting for a worker to make a source.
            self.catalog.workers.close()
            if not self._prepared.wait(_PREPARING_STOP_SECONDS):
                log.warning("Preparing did not stop, so the server exits without it.")
                os._exit(0)

        # From a signal handler, taking their locks here could deadlock with the main thread.
        threading.Thread(target=interrupt, daemon=True).start()


def _log_parts(entries: Iterable[CatalogEntry]) -> None:
    for entry in entries:
        if held := entry.part:
            files = f"{held.files:,} of {held.all_files:,}"
            log.info("Shard %d/%d has %s file(s) of %r.", held.index, held.count, files, entry.name)


def _socket_listener(settings: Settings, access: Access) -> socket.socket | None:
    """Listens on `--socket-port`, if that is set and safe."""
    if settings.socket_port is None:
        return None
    if access.cert:
        log.warning(
            "--socket-port stays closed, since it would send rows in the clear and this server has "
            "TLS. Trainers on other machines use gRPC."
        )
        return None
    return _listen(settings, settings.socket_port, "--socket-port", access)


def _listen(settings: Settings, port: int, flag: str, access: Access) -> socket.socket:
    """Listens on `port`, or raises an error that names the `flag` which chose it."""
    host = settings.host
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        access.refuse_open(str(address[0]), settings)
        # gRPC takes either wildcard for both families, and the probes' port must do as it does.
        if address[0] in ("0.0.0.0", "::") and socket.has_dualstack_ipv6():
            listener = socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
        else:
            listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        number = getattr(error, "errno", None) or 0
        if number == errno.EADDRINUSE:
            raise OptionError(
                f"Port {port} on {host} is already in use. Stop what holds it, or choose another "
                f"with {flag} (0 picks a free one)."
            ) from None
        reason = os.strerror(number) if number > 0 else "no such host"
        raise OptionError(
            f"Cannot listen on {channel.host_port(host, port)}: {reason}. Check --host and {flag}."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
