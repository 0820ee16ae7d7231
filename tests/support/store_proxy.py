"""An HTTP proxy in front of an object store, which counts what passes and injects faults."""

import contextlib
import os
import re
import socket
import threading
from dataclasses import dataclass
from urllib.parse import unquote, urlsplit

_STEP_BYTES = 2**20
_SLOW_DOWN = b"<Error><Code>SlowDown</Code><Message>Reduce your request rate.</Message></Error>"
_BY_HOST = (
    b"<Error><Code>SecondLevelDomainForbidden</Code>"
    b"<Message>Please use virtual hosted style to access.</Message></Error>"
)
_MOVED = b"HTTP/1.1 301 Moved\r\nx-amz-bucket-region: us-east-1\r\nContent-Length: 0\r\n\r\n"


@dataclass(frozen=True)
class Request:
    """`range` is the start and the size that were asked for, if any were."""

    method: str
    target: str
    range: tuple[int, int] | None
    host: str = ""


class StoreProxy:
    """A context manager. Its attributes may be set at any time.

    Attributes:
        delay: Seconds added to each request.
        fault: Called with each `Request`. It returns None, "503", "cut" (no answer), "cut body"
            (half of the body), "hang", "moved" (the bucket is in us-east-1), "by host" (the
            bucket must be named in the host) or "short pages" (of five names, if it is unsigned).
        requests: All that came, with those that got a fault.
        body_bytes: The size of the store's response bodies that were passed on.
    """

    def __init__(self, endpoint, delay=0.0):
        self.delay = delay
        self.fault = lambda request: None
        self.requests = []
        self.body_bytes = 0
        self._store = (urlsplit(endpoint).hostname, urlsplit(endpoint).port)
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=512)
        self.endpoint = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._clients = {}
        self._accepting = threading.Thread(target=self._accept, daemon=True)

    def __enter__(self):
        self._accepting.start()
        return self

    def __exit__(self, *_):
        self._closed.set()
        socket.create_connection(self._listener.getsockname()).close()
        self._accepting.join()
        self._listener.close()
        for client, thread in self._clients.copy().items():
            with contextlib.suppress(OSError):
                client.shutdown(socket.SHUT_RDWR)
            thread.join()

    def reset(self):
        with self._lock:
            self.requests, self.body_bytes = [], 0

    def _accept(self):
        while True:
            client, _ = self._listener.accept()
            if self._closed.is_set():
                client.close()
                return
            thread = threading.Thread(target=self._serve, args=(client,), daemon=True)
            self._clients[client] = thread
            thread.start()

    def _serve(self, client):
        with (
            contextlib.suppress(OSError, EOFError),
            client,
            socket.create_connection(self._store) as store,
            _copier() as copy,
        ):
            for end in (client, store):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while self._exchange(client, store, copy):
                pass
        del self._clients[client]

    def _exchange(self, client, store, copy):
        """One request and its answer. False ends the connection."""
        head = _read_until(client, b"\r\n\r\n")
        method, target = head.decode().split()[:2]
        span = re.search(rb"(?i)\nrange: bytes=(\d+)-(\d+)", head)
        asked = span and (int(span[1]), int(span[2]) - int(span[1]) + 1)
        host = re.search(rb"(?i)\nhost: *(\S+)", head)[1].decode()
        request = Request(method, unquote(target), asked, host)
        with self._lock:
            self.requests.append(request)
            fault = self.fault(request)
        if self.delay or fault == "hang":
            self._closed.wait(None if fault == "hang" else self.delay)
        if fault in ("cut", "hang"):
            return False
        if fault == "503":
            status = f"HTTP/1.1 503 Slow Down\r\nContent-Length: {len(_SLOW_DOWN)}\r\n\r\n"
            client.sendall(status.encode() + (b"" if method == "HEAD" else _SLOW_DOWN))
            return True
        if fault == "by host":
            status = f"HTTP/1.1 403 Forbidden\r\nContent-Length: {len(_BY_HOST)}\r\n\r\n"
            client.sendall(status.encode() + (b"" if method == "HEAD" else _BY_HOST))
            return True
        if fault == "moved":
            client.sendall(_MOVED)
            return True
        if fault == "short pages":
            head = head.replace(b"max-keys=1000", b"max-keys=5")
        store.sendall(head)
        copy(client, store, _length(head))
        answer = _read_until(store, b"\r\n\r\n")
        size = 0 if method == "HEAD" else _length(answer)
        size = size // 2 if fault == "cut body" else size
        # Counted first, so that the count is whole by the time the client has its answer.
        self._count(size)
        client.sendall(answer)
        copy(store, client, size)
        if fault == "cut body":
            return False
        if method != "HEAD" and b"\ntransfer-encoding: chunked" in answer.lower():
            size = None
            while size != 0:
                line = _read_until(store, b"\r\n")
                self._count(size := int(line, 16))
                client.sendall(line)
                copy(store, client, size + 2)
        return b"\nconnection: close" not in answer.lower()

    def _count(self, size):
        with self._lock:
            self.body_bytes += size


def _length(head):
    found = re.search(rb"(?i)\ncontent-length: *(\d+)", head)
    return int(found[1]) if found else 0


def _read_until(source, end):
    """Takes nothing after `end` from the socket, so that a body can be copied by the kernel."""
    data = b""
    while not data.endswith(end):
        if not (waiting := source.recv(4096, socket.MSG_PEEK)):
            raise EOFError
        found = (data + waiting).find(end)
        data += source.recv(len(waiting) if found < 0 else found + len(end) - len(data))
    return data


@contextlib.contextmanager
def _copier():
    """A function that moves bytes between sockets. On Linux they never enter this process."""
    reader, writer = os.pipe()
    if hasattr(os, "splice"):
        import fcntl

        with contextlib.suppress(OSError):
            fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, _STEP_BYTES)

    def step(source, target, most):
        if not hasattr(os, "splice"):
            target.sendall(data := source.recv(most))
            return len(data)
        left = size = os.splice(source.fileno(), writer, most)
        while left:
            left -= os.splice(reader, target.fileno(), left)
        return size

    def copy(source, target, size):
        while size:
            if not (moved := step(source, target, min(size, _STEP_BYTES))):
                raise EOFError
            size -= moved

    try:
        yield copy
    finally:
        os.close(reader)
        os.close(writer)
