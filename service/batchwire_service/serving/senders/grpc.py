"""Frames as the messages of the Read call.

gRPC sends only `bytes`, which a `BytesIO` can lend for writing and then give out without a copy. It
copies first if anything else still holds them, so a frame in flight is never overwritten.
"""

import io
from collections import deque
from collections.abc import Iterable

import numpy as np

from batchwire_proto import frames
from batchwire_service.serving.encoding import Message
from batchwire_service.serving.senders.base import Sender

# gRPC holds a frame until it has the next, and a run's frames come in two sizes.
_SPARES_KEPT = 3


class GrpcSender(Sender):
    """Hands gRPC serialized frames. Dense rows are gathered into an earlier frame's buffer."""

    name = "grpc"

    def __init__(self) -> None:
        # Earlier frames' buffers, each with the size of its body. The latest is last.
        self._spares: deque[tuple[int, io.BytesIO]] = deque(maxlen=_SPARES_KEPT)
        self._loaded: Iterable[bytes] = ()

    def load(self, message: Message) -> None:
        if message.data is not None:
            self._loaded = frames.encode(message.data, message.rows, message.seconds)
            return
        frame = self._spare(message.size)
        with frame.getbuffer() as memory:
            message.write(np.frombuffer(memory, np.uint8, offset=frames.HEADER_BYTES))
            frames.write_header(memory, message.rows, message.seconds)
        self._loaded = [frame.getvalue()]

    def send(self) -> Iterable[bytes]:
        loaded, self._loaded = self._loaded, ()
        return loaded

    def _spare(self, size: int) -> io.BytesIO:
        spare = next((each for each in list(self._spares)[:-1] if each[0] == size), None)
        if spare:
            self._spares.remove(spare)
        self._spares.append(spare or (size, io.BytesIO(bytes(frames.HEADER_BYTES + size))))
        return self._spares[-1][1]
