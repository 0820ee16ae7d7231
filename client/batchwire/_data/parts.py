"""Opening whatever some addresses hold, for `batchwire inspect` and `bench`.

A trainer's `Dataset` waits for all shards. Someone who gives one shard's address to these commands
wants to look at that shard, so they read it alone, and say so.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from batchwire._data.connecting import connect
from batchwire._data.dataset import Dataset
from batchwire._data.remote import DatasetSource
from batchwire._data.source import BaseDataset
from batchwire._net.addresses import ANSWER_SECONDS, Addresses, ask
from batchwire._net.backoff import Backoff
from batchwire._net.replicas import Replicas
from batchwire._net.security import Security, Tls
from batchwire._net.transports import choice
from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto.errors import BatchwireError


class ShardView(NamedTuple):
    """How much of a sharded dataset is seen. `shard` is None for all of them."""

    shard: int | None
    shards: int
    files: int
    all_files: int

    @classmethod
    def alone(cls, shard: pb.Shard) -> "ShardView":
        return cls(shard.index, shard.count, shard.files, shard.all_files)

    def __str__(self) -> str:
        files = f"{self.all_files:,} file{'s' * (self.all_files != 1)}"
        if self.shard is None:
            return f"all {self.shards} shard{'s' * (self.shards != 1)}: {files}"
        return f"shard {self.shard}/{self.shards} alone: {self.files:,} of {files}"


class _ShardAlone(Dataset):
    """One shard's files, as if they were the whole dataset."""

    def __init__(self, source: DatasetSource) -> None:
        BaseDataset.__init__(self, source)


def open_part(
    given: Sequence[str],
    name: str | None,
    tls: Tls,
    timeout: float,
    *,
    augment: bool = False,
    transport: Any = "auto",
) -> tuple[Dataset, ShardView | None]:
    """Opens a dataset, or one shard of it. If the servers are shards, also says which are seen."""
    chosen, addresses = choice.named(transport), Addresses(given, Security(None, tls), timeout)
    if _lead_to_one_shard(addresses, len(set(given)), name):
        selection = pb.Selection(dataset=name, augment=augment, shard=pb.ShardRequest(alone=True))
        source = connect(addresses, selection, None, chosen)
        return _ShardAlone(source), ShardView.alone(source.description.shard)
    dataset = Dataset(given, name, augment=augment, tls=tls, transport=transport, timeout=timeout)
    shard = dataset._source.description.shard
    part = ShardView(None, shard.count, shard.all_files, shard.all_files)
    return dataset, part if shard.count else None


def _lead_to_one_shard(addresses: Addresses, given: int, name: str | None) -> bool:
    """Whether the addresses lead to one shard of several. Raises if to some but not all."""
    if not (name or "").isprintable():
        return False
    selection, backoff = pb.Selection(dataset=name, shard={}), Backoff(addresses.timeout)
    first = Replicas(addresses, selection).connect(backoff)
    if (count := first.shard.count) < 2:
        return False
    seconds = min(addresses.timeout, ANSWER_SECONDS)
    answers = ask(addresses.resolve()[0], selection, seconds, backoff.cancellation)
    shards = {at: found.shard for at, found in answers if isinstance(found, pb.Description)}
    missing = sorted(set(range(count)) - {shard.index for shard in shards.values()})
    all_answer = len({endpoint.name for endpoint in shards}) == given
    if not missing or not all_answer or any(shard.count != count for shard in shards.values()):
        return False
    if len(missing) < count - 1:
        raise BatchwireError(
            f"Of the shards of {first.dataset!r}, these are missing at {addresses}: "
            f"{', '.join(f'{index}/{count}' for index in missing)}. "
            "Give the addresses of all, or of one to see it alone."
        )
    return True
