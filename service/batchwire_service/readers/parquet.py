"""Parquet files."""

from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.parquet as pq

from batchwire_service.readers.base import CHUNK_BYTES, Chunk
from batchwire_service.readers.parquet_fetch import Fetcher
from batchwire_service.storage.base import SourceFile
from batchwire_service.storage.staging import RemoteFile

FIRST_ROWS = 16
_MAX_ROWS = 131_072
# A buffer size makes it read page by page, so a huge row group is never held whole.
BUFFER_BYTES = 2**18


def read(
    file: SourceFile, columns: Sequence[str], fetcher: Fetcher, int96_unit: str = "ns"
) -> Iterator[Chunk]:
    done, total, rows = 0, 0, FIRST_ROWS
    for parquet, indices in _opened(file, columns, fetcher, int96_unit):
        footer = parquet.metadata
        total = total or sum(footer.row_group(i).num_rows for i in range(footer.num_row_groups))
        for index in indices:
            group = footer.row_group(index)
            most = min(_MAX_ROWS, CHUNK_BYTES * group.num_rows // (group.total_byte_size + 1))
            rows = max(1, min(rows, most))
            for batch in parquet.iter_batches(rows, [index], list(columns)):
                done += len(batch)
                yield batch, done / max(total, done, 1)
                rows = resize(parquet, batch, rows, most)
    if done != total:
        raise pa.ArrowInvalid(f"its footer counts {total} rows but it holds {done}")


def reader(
    source: object,
    footer: pq.FileMetaData | None = None,
    buffer: int = BUFFER_BYTES,
    int96_unit: str = "ns",
) -> pq.ParquetFile:
    return pq.ParquetFile(
        source,
        metadata=footer,
        buffer_size=buffer,
        pre_buffer=False,
        page_checksum_verification=True,
        coerce_int96_timestamp_unit=int96_unit,
    )


def resize(parquet: pq.ParquetFile, last: pa.RecordBatch, rows: int, most: int) -> int:
    """Sets the rows of the next batch by the last, as pages may decode to far more than stored."""
    fitting: int = CHUNK_BYTES * len(last) // (last.get_total_buffer_size() + 1)
    rows = max(1, min(64 * rows, most, fitting))
    parquet.reader.set_batch_size(rows)
    return rows


def _opened(
    file: SourceFile, columns: Sequence[str], fetcher: Fetcher, int96_unit: str
) -> Iterator[tuple[pq.ParquetFile, range]]:
    """Readers, each with the row groups that it is good for."""
    if isinstance(file, RemoteFile):
        for run in fetcher.runs(file, columns):
            with reader(pa.BufferReader(run.content), run.footer, int96_unit=int96_unit) as parquet:
                yield parquet, range(run.start, run.stop)
    else:
        with file.open() as source, reader(source, int96_unit=int96_unit) as parquet:
            yield parquet, range(parquet.num_row_groups)
