"""A TCP proxy on loopback, in its own process, with a delay and a limit on its rate."""

import contextlib
import mmap
import multiprocessing
import queue
import socket
import threading
import time

_READ_BYTES = 2**20
# The bytes on the way. As on a real network, the sender waits once that many are.
_MAX_BYTES = 64 * 2**20


def _carry(source, sink, delay, rate):
    size = _READ_BYTES // 16 if rate else _READ_BYTES
    arriving, spare = queue.SimpleQueue(), queue.LifoQueue()
    for _ in range(4 if rate else _MAX_BYTES // size):
        # Untouched pages cost nothing, so a new connection does not wait for them.
        spare.put(mmap.mmap(-1, size, mmap.MAP_PRIVATE))

    def deliver():
        free = 0
        with contextlib.suppress(OSError):
            for due, buffer, count in iter(arriving.get, None):
                free = max(due, free) + (count / rate if rate else 0)
                if (wait := free - time.monotonic()) > 0:
                    time.sleep(wait)
                sink.sendall(memoryview(buffer)[:count])
                if isinstance(buffer, mmap.mmap):
                    spare.put(buffer)
            sink.shutdown(socket.SHUT_RDWR)

    threading.Thread(target=deliver, daemon=True).start()
    with contextlib.suppress(OSError):
        while count := source.recv_into(buffer := spare.get()):
            if count < size // 2 and not rate:
                # A short read must not take up a whole buffer's share of the link.
                spare.put(buffer)
                buffer = bytes(memoryview(buffer)[:count])
            arriving.put((time.monotonic() + delay, buffer, count))
    arriving.put(None)


def _serve(listener, target, delay, rate):
    while True:
        near, far = listener.accept()[0], socket.create_connection(target)
        for ends in ((near, far), (far, near)):
            ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=_carry, args=(*ends, delay, rate), daemon=True).start()


@contextlib.contextmanager
def link(address, host, socket_port=None, round_trip=0.0, bits_per_second=0):
    """Gives an address on the loopback `host` that leads to the server at `address`.

    A client looks for the socket transport on the host that it was given, so the proxy has the same
    ports as the server, on a host of its own.
    """
    target, grpc_port = address.rsplit(":", 1)
    with contextlib.ExitStack() as stack:
        for port in filter(None, (int(grpc_port), socket_port)):
            listener = stack.enter_context(socket.create_server((host, port)))
            arguments = listener, (target, port), round_trip / 2, bits_per_second / 8
            proxy = multiprocessing.get_context("spawn").Process(target=_serve, args=arguments)
            proxy.start()
            stack.callback(proxy.kill)
        yield f"{host}:{grpc_port}"
