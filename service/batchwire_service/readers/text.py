"""Plain text: one row for each line that is not blank."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchwire_service.readers import decoding
from batchwire_service.readers.base import Chunk, FileReader, numbered
from batchwire_service.storage.base import SourceFile


class Text(FileReader):
    """The reader of plain text, a line to a row."""

    def schema(self, file: SourceFile) -> pa.Schema:
        return pa.schema({"text": pa.string()})

    def read(self, file: SourceFile, columns: Sequence[str]) -> Iterator[Chunk]:
        for data, first, done in decoding.lines(file, self.context, decoding.BLOCK_BYTES):
            block = pa.array([data], pa.large_binary()).view(pa.large_string())
            lines = pc.ascii_rtrim(pc.split_pattern(block, "\n").values, "\r")
            sizes = pc.binary_length(lines)
            longest = int(sizes.to_numpy().argmax())
            self.context.check_row(sizes[longest].as_py(), f"{file}, line {first + longest},")
            kept = pc.and_not(pc.greater(sizes, 0), pc.utf8_is_space(lines))
            if kept.true_count:
                batch = pa.record_batch({"text": lines.filter(kept)})
                yield numbered(batch, first - 1 + np.flatnonzero(kept)), done
            else:
                self.context.tick()
