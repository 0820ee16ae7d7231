"""Arrow IPC files and streams, and Feather."""

from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.feather

from batchwire_service.readers.base import CHUNK_BYTES, Chunk
from batchwire_service.storage.base import SourceFile

MAGIC = (b"ARROW1\0\0", b"FEA1", b"\xff\xff\xff\xff")


def read(file: SourceFile, columns: Sequence[str]) -> Iterator[Chunk]:
    with pa.BufferReader(file.mapped()) as source:
        before = 0.0
        for stored, after in opened(source)[1]:
            batch = stored.select(columns)
            # The offsets come straight from the file. Damaged ones would crash the server.
            batch.validate(full=True)
            rows = max(1, CHUNK_BYTES * len(batch) // (_decoded_bytes(batch) + 1))
            for start in range(0, len(batch), rows):
                piece = batch.slice(start, rows)
                yield piece, before + (after - before) * (start + len(piece)) / len(batch)
            before = after


def opened(source: pa.BufferReader) -> tuple[pa.Schema, Iterator[Chunk]]:
    magic = source.read(6)
    source.seek(0)
    if magic == b"ARROW1":
        reader = pa.ipc.open_file(source)
        count = reader.num_record_batches
        return reader.schema, ((reader.get_batch(i), (i + 1) / count) for i in range(count))
    if magic.startswith(b"FEA1"):
        table = pyarrow.feather.read_table(source)
        return table.schema, ((batch, 1.0) for batch in table.to_batches())
    stream = pa.ipc.open_stream(source)
    return stream.schema, ((batch, source.tell() / source.size()) for batch in stream)


def _decoded_bytes(batch: pa.RecordBatch) -> int:
    total: int = batch.get_total_buffer_size()
    for column in batch.columns:
        if isinstance(column, pa.DictionaryArray | pa.RunEndEncodedArray):
            values = column.dictionary if isinstance(column, pa.DictionaryArray) else column.values
            total += len(column) * values.get_total_buffer_size() // max(1, len(values))
    return total
