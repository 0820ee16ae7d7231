"""The answer to a Describe call."""

from batchwire_proto import batchwire_pb2 as pb
from batchwire_service.core.errors import DataError, PreparingError
from batchwire_service.datasets.catalog import Catalog

# A selection that takes longer is reported as being prepared, and the client asks again.
SELECTING_SECONDS = 0.5


def describe(catalog: Catalog, selection: pb.Selection, server_id: str) -> pb.Description:
    if not selection.HasField("shard"):
        refuse_on_shard(catalog)
    try:
        entry = catalog.ready(selection.dataset)
        if entry.part and not selection.shard.ByteSize():
            answer = pb.Description(dataset=entry.name, shard=entry.part.described)
            answer.shard.manifest = entry.part.manifest
            return answer
        view = catalog.view(selection, SELECTING_SECONDS)
    except PreparingError as error:
        ticks = catalog.ticks + catalog.selections.ticks
        shard = catalog.shard and pb.Shard(index=catalog.shard.number, count=catalog.shard.total)
        progress = pb.Progress(fraction=error.fraction, ticks=ticks)
        return pb.Description(dataset=error.name, preparing=progress, shard=shard)
    answer = pb.Description(
        dataset=view.name,
        schema=view.schema.serialize().to_pybytes(),
        rows=view.table.rows,
        fingerprint=view.dataset.fingerprint,
        code=view.dataset.code_of_shard if entry.part else view.dataset.code,
        skipped_rows=view.table.stored.skipped,
        row_bytes=view.row_bytes,
        server_id=server_id,
        rows_at_once=view.rows_at_once,
        types=view.types,
        recognised=vars(entry.recognised) if entry.recognised else None,
        sampled=bool(selection.weights or selection.balance),
    )
    if entry.part:
        answer.shard.CopyFrom(entry.part.described)
        answer.shard.row_ids = view.table.row_ids
    return answer


def refuse_on_shard(catalog: Catalog) -> None:
    """Raises on a shard, whose rows a client that knows no shards would take for all."""
    if catalog.shard:
        raise DataError(
            f"This server is shard {catalog.shard}, and has only a part of each dataset. Read it "
            "with a new Dataset that has every shard's address, from a batchwire that knows "
            "shards: upgrade the trainer's if it is older than the server's."
        )
