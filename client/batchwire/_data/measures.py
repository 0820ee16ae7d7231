"""Asking for a measure of rows, such as their lengths, in place of the rows."""

import copy
from collections.abc import Sequence

import pyarrow as pa

from batchwire._net.route import Segment
from batchwire._net.transports import choice
from batchwire_proto import batchwire_pb2 as pb


def measuring(
    segment: Segment, kind: str, schema: pa.Schema, following: Sequence[str] = (), types: str = ""
) -> Segment:
    """A segment's rows as their measure, in the one column of `schema`.

    So few bytes are not worth a connection of their own, so they come over gRPC.

    Args:
        following: The columns that will be read next.
        types: What the server must say of the measure's types, if anything.
    """
    source, found = copy.deepcopy(segment.source), segment.description
    source.selection.columns[:] = [*schema.names, *following]
    source.selection.shard.measure, source.types = kind, types
    brief = pb.Description(rows=found.rows, row_bytes=8, shard=pb.Shard(index=found.shard.index))
    transport = choice.named("grpc")
    return Segment(segment.replicas, brief, schema, source, transport, None, segment.is_drawn)
