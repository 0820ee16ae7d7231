"""Connecting to a selection, whether one server, replicas or shards have it."""

from batchwire._data import sharded
from batchwire._data.remote import DatasetSource, segment_of
from batchwire._data.routing import Routing
from batchwire._net import shards
from batchwire._net.addresses import Addresses
from batchwire._net.backoff import Backoff
from batchwire._net.replicas import Replicas
from batchwire._net.transports.base import Transport
from batchwire_proto import batchwire_pb2 as pb


def connect(
    addresses: Addresses, selection: pb.Selection, compression: str | None, transport: Transport
) -> DatasetSource:
    """The source of a selection. With `shard.alone`, one shard stands for the whole dataset."""
    selection.shard.SetInParent()
    replicas = Replicas(addresses, selection)
    found = replicas.connect(Backoff(addresses.timeout))
    if not selection.shard.alone:
        # A shard that takes a whole server's address later must refuse this selection.
        selection.ClearField("shard")
        if found.HasField("shard"):
            fleet = shards.gather(addresses, selection, found)
            return sharded.connect(fleet, selection, compression, transport)
    selection.dataset = found.dataset
    segment = segment_of(replicas, found, compression, transport)
    segment.is_drawn = found.sampled
    routing = Routing([[segment]], segment.schema, found.row_bytes)
    return DatasetSource(found, selection, routing, f"at {replicas}")
