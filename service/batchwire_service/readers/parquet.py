"""Parquet files."""

from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.parquet as pq

from batchwire_service.readers import diagnosis, metadata
from batchwire_service.readers.base import CHUNK_BYTES, Chunk
from batchwire_service.readers.parquet_fetch import Fetcher
from batchwire_service.storage.base import SourceFile
from batchwire_service.storage.staging import RemoteFile

FIRST_ROWS = 16
_MAX_ROWS = 131_072
# A buffer size makes it read page by page, so a huge row group is never held whole.
BUFFER_BYTES = 2**18


def read(file: SourceFile, columns: Sequence[str], fetcher: Fetcher) -> Iterator[Chunk]:
    done, total, rows = 0, 0, FIRST_ROWS
    for parquet, indices in _opened(file, columns, fetcher):
        footer = parquet.metadata
        total = total or sum(footer.row_group(i).num_rows for i in range(footer.num_row_groups))
        for index in indices:
            group = footer.row_group(index)
            most = min(_MAX_ROWS, CHUNK_BYTES * group.num_rows // (group.total_byte_size + 1))
            rows = max(1, min(rows, most))
            for batch in batches(parquet, file, rows, index, columns):
                done += len(batch)
                yield batch, done / max(total, done, 1)
                rows = resize(parquet, batch, rows, most)
    if done != total:
        raise pa.ArrowInvalid(f"its footer counts {total} rows but it holds {done}")


def reader(
    source: object, footer: pq.FileMetaData | None = None, buffer: int = BUFFER_BYTES
) -> pq.ParquetFile:
    return pq.ParquetFile(
        source,
        metadata=footer,
        buffer_size=buffer,
        pre_buffer=False,
        page_checksum_verification=True,
    )


def batches(
    parquet: pq.ParquetFile,
    file: SourceFile,
    rows: int,
    group: int,
    columns: Sequence[str],
    threads: bool = True,
) -> Iterator[pa.RecordBatch]:
    """The batches of one row group. After an error, each column is tried alone, to name it."""
    try:
        yield from parquet.iter_batches(rows, [group], list(columns), threads)
    except (pa.ArrowInvalid, OSError) as error:
        if getattr(error, "errno", None):
            raise
        for name in columns:
            with diagnosis.column(name, file):
                for _ in parquet.iter_batches(rows, [group], [name], threads):
                    pass
        raise


def resize(parquet: pq.ParquetFile, last: pa.RecordBatch, rows: int, most: int) -> int:
    """Sizes the next batch by the bytes of the last, and gives its number of rows.

    The footer is a poor guide, since pages may decode to far more than is stored.
    """
    fitting: int = CHUNK_BYTES * len(last) // (last.get_total_buffer_size() + 1)
    rows = max(1, min(64 * rows, most, fitting))
    parquet.reader.set_batch_size(rows)
    return rows


def _opened(
    file: SourceFile, columns: Sequence[str], fetcher: Fetcher
) -> Iterator[tuple[pq.ParquetFile, range]]:
    """Opens a file as readers, each with the row groups that it can read. A local file has one."""
    if isinstance(file, RemoteFile):
        for run in fetcher.runs(file, columns):
            with reader(pa.BufferReader(run.content), run.footer) as parquet:
                yield parquet, range(run.start, run.stop)
    else:
        footer = metadata.footer(file, file.read([metadata.end_of(file)])[0], columns)
        with file.open() as source, reader(source, footer) as parquet:
            yield parquet, range(parquet.num_row_groups)
