"""Frames over the Read call itself."""

import os
from collections.abc import Generator
from typing import Any

import grpc

from batchwire._core.frames import ReceivedFrame
from batchwire._net.endpoint import Endpoint, serialized
from batchwire._net.transports.base import Read, Transport
from batchwire_proto import frames
from batchwire_proto.channel import SERVICE


class GrpcTransport(Transport):
    """Reads gRPC's own messages, and joins a large record batch from its pieces."""

    name = "grpc"

    def read(self, endpoint: Endpoint, read: Read) -> Generator[ReceivedFrame, None, None]:
        method: Any = endpoint.channel(read.window_bytes).unary_stream(f"/{SERVICE}/Read")
        call = method(serialized(read.request), metadata=endpoint.security.metadata)
        read.cancellation.watch(call)
        pieces, seconds, process = list[memoryview](), 0.0, os.getpid()
        try:
            for frame in map(frames.decode, call):
                pieces.append(frame.body)
                seconds += frame.server_seconds
                if not frame.remaining_bytes:
                    body = frame.body if len(pieces) == 1 else memoryview(b"".join(pieces))
                    pieces.clear()
                    yield ReceivedFrame(frame.rows, body, read.schema, seconds, self.name)
                    seconds = 0.0
        except grpc.RpcError as error:
            raise endpoint.translate(error) from error
        finally:
            call.cancel()
            if os.getpid() == process:
                _drain(call)


def _drain(call: Any) -> None:
    """Takes the events that are still due to an ended call.

    With `SingleThreadedUnaryStream`, grpcio leaves those of a cancelled call in its queue, where
    they keep the call and its connection for ever. It has no public way to take them.
    """
    while hasattr(call, "_consume_next_event") and call._state.due:
        call._consume_next_event()
