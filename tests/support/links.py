"""A network link on loopback that can be reset or silenced."""

import contextlib
import math
import socket
import threading


class Link:
    """Leads to `address`. With `socket_port`, it leads to that port too, under the same number.

    With `socket_bytes`, a connection to that port falls silent once it has carried so many.
    """

    def __init__(self, address, socket_port=None, socket_bytes=math.inf):
        self._most = {socket_port: socket_bytes}
        host, port = address.rsplit(":", 1)
        near = "127.0.0.2" if socket_port else "127.0.0.1"
        ports = {0: int(port)} | ({socket_port: socket_port} if socket_port else {})
        self._listeners = [socket.create_server((near, own)) for own in ports]
        self.address = f"{near}:{self._listeners[0].getsockname()[1]}"
        self._flowing = threading.Event()
        self._flowing.set()
        self._held = threading.Event()
        self._sockets = []
        self._accepting = [
            threading.Thread(target=self._accept, args=(listener, (host, far)))
            for listener, far in zip(self._listeners, ports.values(), strict=True)
        ]
        for thread in self._accepting:
            thread.start()

    def silence(self):
        self._held.clear()
        self._flowing.clear()

    def mend(self):
        self._flowing.set()

    def is_holding_data(self):
        """Whether anything has come since it was silenced."""
        return self._held.is_set()

    def reset(self):
        while self._sockets:
            with contextlib.suppress(OSError), self._sockets.pop() as end:
                end.shutdown(socket.SHUT_RDWR)

    def close(self):
        for listener, thread in zip(self._listeners, self._accepting, strict=True):
            listener.shutdown(socket.SHUT_RDWR)
            thread.join()
            listener.close()
        self.reset()
        self.mend()

    def _accept(self, listener, target):
        with contextlib.suppress(OSError):
            while True:
                near = listener.accept()[0]
                try:
                    far = socket.create_connection(target)
                except OSError:
                    near.close()
                    continue
                most = self._most.get(target[1], math.inf)
                for end in near, far:
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                # From here on, a reset may close them.
                self._sockets += near, far
                for ends in ((near, far, most), (far, near, most)):
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, sink, most):
        with contextlib.suppress(OSError):
            while data := source.recv(2**18):
                if not self._flowing.is_set():
                    self._held.set()
                self._flowing.wait()
                if (most := most - len(data)) >= 0:
                    sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
