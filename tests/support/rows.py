"""Writing test data, and reading rows back."""

import contextlib
import io
import os
import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import batchwire


def public_data(name):
    folder = os.environ.get("BATCHWIRE_TEST_DATA")
    if not folder:
        pytest.skip("BATCHWIRE_TEST_DATA is unset")
    return Path(folder, name)


def save(path, columns, **options):
    """Write a table as Parquet or as an Arrow file, by the path's suffix."""
    table = columns if isinstance(columns, pa.Table) else pa.table(columns)
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pq.write_table(table, path, **options)
    else:
        with pa.ipc.new_file(path, table.schema) as writer:
            writer.write_table(table, **options)
    return path


def save_tar(path, members):
    """Write pairs of a name and its bytes as a tar file."""
    with tarfile.open(path, "w") as tar:
        for name, content in members:
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return path


def remove_large_files(folder):
    """Soon after they were written, this spares the disk, and the next files reuse their memory."""
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):
                if (path := Path(parent, name)).lstat().st_size > 2**18:
                    path.unlink()


def as_arrow(table):
    """All rows of a cached table."""
    # The client's tests also run where the server cannot be imported.
    from batchwire_service.cache.rows import CachedColumns

    arrays = CachedColumns(table, table.schema.names).take(np.arange(table.rows))
    return pa.table(arrays, schema=table.schema)


def contents(table):
    return as_arrow(table).to_pydict()


def as_is(batch):
    return batch


def read_table(dataset, batch_size=1000, **options):
    loader = batchwire.Loader(dataset, batch_size, collate_fn=as_is, **options)
    return pa.Table.from_batches(list(loader), dataset.schema)


def ids(batches, key="id"):
    return [value for batch in batches for value in batch[key].tolist()]


def released_fingerprint(table):
    """What a server of release e49fea3 called these cached rows."""
    from batchwire_service.tables.holdings import released

    return released.contents(table, np.array([table.rows]), lambda: None, {})[0][1]
