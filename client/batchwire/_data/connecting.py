"""Connecting to a selection, whether one server, replicas or shards have it."""

from batchwire._data import sharded
from batchwire._data.remote import DatasetSource
from batchwire._net import shards
from batchwire._net.addresses import Addresses
from batchwire._net.backoff import Backoff
from batchwire._net.replicas import Replicas
from batchwire._net.transports.base import Transport
from batchwire_proto import batchwire_pb2 as pb


def connect(
    addresses: Addresses, selection: pb.Selection, compression: str | None, transport: Transport
) -> DatasetSource:
    selection.shard.SetInParent()
    replicas = Replicas(addresses, selection)
    found = replicas.connect(Backoff(addresses.timeout))
    # A shard that takes a whole server's address later must refuse this selection.
    selection.ClearField("shard")
    if not found.HasField("shard"):
        return DatasetSource.on_replicas(replicas, found, compression, transport)
    fleet = shards.gather(addresses, selection, found)
    return sharded.connect(fleet, selection, compression, transport)
