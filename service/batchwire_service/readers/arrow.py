"""Arrow IPC files and streams, and Feather."""

import contextlib
import logging
from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.feather

from batchwire_service.core.errors import DataError
from batchwire_service.readers import diagnosis
from batchwire_service.readers.base import CHUNK_BYTES, Chunk
from batchwire_service.storage.base import SourceFile

log = logging.getLogger(__name__)

_MESSAGE = b"\xff\xff\xff\xff"
MAGIC = (b"ARROW1\0\0", b"FEA1", _MESSAGE)


def read(file: SourceFile, columns: Sequence[str]) -> Iterator[Chunk]:
    with pa.BufferReader(file.mapped()) as source:
        before = 0.0
        for stored, after in opened(source)[1]:
            batch = stored.select(columns)
            # The offsets come straight from the file. Damaged ones would crash the server.
            _validate(batch, file)
            rows = max(1, CHUNK_BYTES * len(batch) // (_decoded_bytes(batch) + 1))
            for start in range(0, len(batch), rows):
                piece = batch.slice(start, rows)
                yield piece, before + (after - before) * (start + len(piece)) / len(batch)
            before = after
        if _is_stream(source):
            _check_end(source, before == 1, file)


def opened(source: pa.BufferReader) -> tuple[pa.Schema, Iterator[Chunk]]:
    """The schema and the batches of a file in any of Arrow's three forms."""
    magic = source.read(6)
    source.seek(0)
    if magic == b"ARROW1":
        reader = pa.ipc.open_file(source)
        count = reader.num_record_batches
        return reader.schema, ((reader.get_batch(i), (i + 1) / count) for i in range(count))
    if magic.startswith(b"FEA1"):
        table = pyarrow.feather.read_table(source)
        return table.schema, ((batch, 1.0) for batch in table.to_batches())
    with _within(source):
        stream = pa.ipc.open_stream(source)
    return stream.schema, _batches(stream, source)


def _batches(stream: pa.RecordBatchReader, source: pa.BufferReader) -> Iterator[Chunk]:
    with _within(source):
        for batch in stream:
            yield batch, source.tell() / source.size()


@contextlib.contextmanager
def _within(source: pa.BufferReader) -> Iterator[None]:
    """Reports a stream that fails at the end of its file as cut short."""
    try:
        yield
    except (pa.ArrowInvalid, OSError) as error:
        if source.tell() < source.size() or not _is_stream(source):
            raise
        raise pa.ArrowInvalid("it is cut short, or is still being written") from error


def _is_stream(source: pa.BufferReader) -> bool:
    return bool(source.read_at(min(4, source.size()), 0) == _MESSAGE)


def _validate(batch: pa.RecordBatch, file: SourceFile) -> None:
    try:
        batch.validate(full=True)
    except pa.ArrowInvalid:
        for name, column in zip(batch.schema.names, batch.columns, strict=True):
            with diagnosis.column(name, file):
                column.validate(full=True)
        raise


def _check_end(source: pa.BufferReader, unmarked: bool, file: SourceFile) -> None:
    """Warns of a stream that lacks its optional end marker, and refuses a second stream."""
    if unmarked:
        log.warning(
            "%s lacks the marker that ends an Arrow stream, so it may be cut short. If rows are "
            "missing, copy it again, or close the writer that made it.",
            file,
        )
    elif source.read(4) == _MESSAGE:
        raise DataError(
            f"{file} has a second Arrow stream after the first. Write all batches with one "
            "writer, or each stream to a file of its own."
        )


def _decoded_bytes(batch: pa.RecordBatch) -> int:
    """About how large a batch is once its dictionaries and runs are expanded."""
    total: int = batch.get_total_buffer_size()
    for column in batch.columns:
        if isinstance(column, pa.DictionaryArray | pa.RunEndEncodedArray):
            values = column.dictionary if isinstance(column, pa.DictionaryArray) else column.values
            total += len(column) * values.get_total_buffer_size() // max(1, len(values))
    return total
