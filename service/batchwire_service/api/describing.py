"""The answer to a Describe call."""

from batchwire_proto import batchwire_pb2 as pb
from batchwire_service.core.errors import DataError, PreparingError
from batchwire_service.datasets.catalog import Catalog

# A selection that takes longer is reported as being prepared, and the client asks again.
SELECTING_SECONDS = 0.5


def describe(catalog: Catalog, selection: pb.Selection) -> pb.Description:
    if not selection.HasField("shard"):
        refuse_on_shard(catalog, selection.dataset)
    try:
        entry = catalog.ready(selection.dataset)
        snapshot = entry.snapshot(selection, SELECTING_SECONDS)
        if snapshot.shard and (selection.shard.revise or not selection.shard.ByteSize()):
            return pb.Description(dataset=entry.name, shard=snapshot.shard)
        if not snapshot.lineage.is_found and not snapshot.shard and selection.snapshot:
            # Today's files need not have the selection's columns.
            fingerprint = snapshot.dataset.fingerprint
            return pb.Description(
                dataset=entry.name, fingerprint=fingerprint, lineage=snapshot.lineage
            )
        view = catalog.view(selection, SELECTING_SECONDS)
        longest = catalog.longest(selection, SELECTING_SECONDS) if selection.longest else None
    except PreparingError as error:
        part = catalog.find(error.name).shard
        shard = part and pb.Shard(index=part.number, count=part.total)
        progress = pb.Progress(fraction=error.fraction, ticks=catalog.ticks)
        return pb.Description(dataset=error.name, preparing=progress, shard=shard)
    answer = pb.Description(
        dataset=view.name,
        schema=view.schema.serialize().to_pybytes(),
        rows=view.table.rows,
        fingerprint=view.dataset.fingerprint,
        code=view.dataset.code_of_shard if entry.part else view.dataset.code,
        skipped_rows=view.table.stored.skipped,
        row_bytes=view.row_bytes,
        rows_at_once=view.rows_at_once,
        types=view.types,
        recognised=vars(entry.recognised) if entry.recognised else None,
        sampled=bool(selection.weights or selection.balance),
        row_groups=view.table.groups.message() if view.table.groups else None,
        lineage=snapshot.lineage if selection.snapshot else None,
        longest=longest,
        landmarks=None if view.staging else dict(view.table.stored.notes.get("landmarks", ())),
    )
    if snapshot.shard:
        answer.shard.CopyFrom(snapshot.shard)
        answer.shard.ClearField("manifest")
        answer.shard.row_ids = view.table.row_ids
    return answer


def refuse_on_shard(catalog: Catalog, name: str) -> None:
    """Refuses a client that knows no shards, which would take this shard's rows for all."""
    if catalog.shard and catalog.find(name).shard:
        raise DataError(
            f"This server is shard {catalog.shard}, and has only a part of each dataset. Read it "
            "with a new Dataset that has every shard's address, from a batchwire that knows "
            "shards: upgrade the trainer's if it is older than the server's."
        )
