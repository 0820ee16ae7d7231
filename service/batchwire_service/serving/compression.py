"""A record batch as one IPC message, with its buffers compressed if the trainer asked."""

from collections.abc import Callable
from functools import partial

import pyarrow as pa

from batchwire_proto.errors import OptionError, choices
from batchwire_proto.frames import CODECS

Serialize = Callable[[pa.RecordBatch], pa.Buffer]


def serializer(schema: pa.Schema, codec: str) -> Serialize:
    if not codec:
        return lambda batch: batch.serialize()
    if codec not in CODECS:
        raise OptionError(f"This server has no compression {codec!r}. {choices(codec, CODECS)}")
    options = pa.ipc.IpcWriteOptions(compression=codec, use_threads=False)
    # The facts may hold whole vocabularies, and the schema is written again for every frame.
    return partial(_compressed, pa.schema(field.remove_metadata() for field in schema), options)


def _compressed(
    schema: pa.Schema, options: pa.ipc.IpcWriteOptions, batch: pa.RecordBatch
) -> pa.Buffer:
    """Only a stream writer compresses. Its schema message and its end marker are cut off."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, schema, options=options) as writer:
        writer.write_batch(batch)
        end = sink.tell()
    stream = sink.getvalue()
    start = 8 + int.from_bytes(stream[4:8], "little")
    return stream[start:end]
