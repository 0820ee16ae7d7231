"""Frames over the Read call itself."""

from collections.abc import Generator
from dataclasses import dataclass
from typing import Any

import grpc
import pyarrow as pa

from batchwire._core.frames import ReceivedFrame
from batchwire._net.cancellation import Cancellation
from batchwire._net.endpoint import Endpoint
from batchwire._net.transport import Transport
from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto import frames
from batchwire_proto.channel import SERVICE


@dataclass(frozen=True)
class GrpcTransport(Transport):
    """Reads gRPC's own messages, and joins a large record batch from its pieces."""

    schema: pa.Schema
    window_bytes: int

    def read(
        self, endpoint: Endpoint, request: pb.ReadRequest, cancellation: Cancellation
    ) -> Generator[ReceivedFrame, None, None]:
        method: Any = endpoint.channel(self.window_bytes).unary_stream(f"/{SERVICE}/Read")
        call = method(request.SerializeToString(), metadata=endpoint.security.metadata)
        cancellation.watch(call)
        pieces, seconds = list[memoryview](), 0.0
        try:
            for frame in map(frames.decode, call):
                pieces.append(frame.body)
                seconds += frame.server_seconds
                if not frame.remaining_bytes:
                    body = frame.body if len(pieces) == 1 else memoryview(b"".join(pieces))
                    pieces.clear()
                    yield ReceivedFrame(frame.rows, body, self.schema, seconds)
                    seconds = 0.0
        except grpc.RpcError as error:
            raise endpoint.translate(error) from error
        finally:
            call.cancel()
