"""The measure "origins": where each row comes from, or each document of a packed row."""

import numpy as np
import pyarrow as pa

from batchwire_proto import nesting

MEASURE = "origins"
# The type of its one column. `file` is null for a Python source.
ORIGINS = pa.list_(pa.struct({"file": pa.string(), "row": pa.int64()}))


def lines(origins: pa.Array, datasets: pa.Array) -> pa.Table:
    """A table with a line for each origin of some rows. `datasets` names each row's dataset."""
    counts, flat = nesting.unnest(origins)
    index = np.arange(len(origins)).repeat(counts)
    file, row = flat.flatten()
    return pa.table({"index": index, "dataset": datasets.take(index), "file": file, "row": row})
