"""Parquet files."""

from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.parquet as pq

from batchwire_service.readers.base import CHUNK_BYTES, Chunk
from batchwire_service.sources import SourceFile

_FIRST_ROWS = 16
_MOST_ROWS = 131_072


def is_empty(file: SourceFile) -> bool:
    with file.open() as source:
        footer = pq.read_metadata(source)
    return not any(footer.row_group(i).num_rows for i in range(footer.num_row_groups))


def schema(file: SourceFile) -> pa.Schema:
    with file.open() as source, pq.ParquetFile(source) as parquet:
        return parquet.schema_arrow


def read(file: SourceFile, columns: Sequence[str]) -> Iterator[Chunk]:
    # A buffer size makes it read page by page, so a huge row group is never held whole.
    with (
        file.open() as source,
        pq.ParquetFile(
            source, buffer_size=2**18, pre_buffer=False, page_checksum_verification=True
        ) as parquet,
    ):
        footer = parquet.metadata
        groups = [footer.row_group(i) for i in range(footer.num_row_groups)]
        total = sum(group.num_rows for group in groups)
        done, rows = 0, _FIRST_ROWS
        for index, group in enumerate(groups):
            most = min(_MOST_ROWS, CHUNK_BYTES * group.num_rows // (group.total_byte_size + 1))
            rows = max(1, min(rows, most))
            for batch in parquet.iter_batches(rows, [index], list(columns)):
                done += len(batch)
                yield batch, done / max(total, done, 1)
                # The footer's sizes are of encoded pages, which may decode to far more.
                fitting = CHUNK_BYTES * len(batch) // (batch.get_total_buffer_size() + 1)
                rows = max(1, min(64 * rows, most, fitting))
                parquet.reader.set_batch_size(rows)
        if done != total:
            raise pa.ArrowInvalid(f"its footer counts {total} rows but it holds {done}")
