"""A TCP proxy on loopback, in its own process, with a delay and a limit on its rate."""

import contextlib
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
        spare.put(bytearray(size))

    def deliver():
        free = 0
        with contextlib.suppress(OSError):
            for due, buffer, count in iter(arriving.get, None):
                free = max(due, free) + (count / rate if rate else 0)
                if (wait := free - time.monotonic()) > 0:
                    time.sleep(wait)
                sink.sendall(memoryview(buffer)[:count])
                if isinstance(buffer, bytearray):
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
def link(address, round_trip=0.0, bits_per_second=0):
    """Gives the address that leads to `address`."""
    host, port = address.rsplit(":", 1)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        arguments = listener, (host, int(port)), round_trip / 2, bits_per_second / 8
        proxy = multiprocessing.get_context("spawn").Process(target=_serve, args=arguments)
        proxy.start()
        try:
            yield f"127.0.0.1:{listener.getsockname()[1]}"
        finally:
            proxy.kill()
