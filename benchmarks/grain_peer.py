"""Grain, over a mapped file, with a whole batch as its element.

Grain spends microseconds on each element, so it is given the row numbers that the other peers get,
from a NumPy permutation, and maps one gather over each batch of them. Its own `shuffle` and `batch`
work row by row, and are many times slower. Its threads decode in parallel, and `mp_prefetch` is
left out because it is slower than they are.
"""

import contextlib
import itertools

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import tensors
from flight_server import shuffled
from peers import Epochs, groups


def mapped_records(workload, folder):
    """Rows of a fixed size, one after another, so that a gather touches each row once."""
    path, record = folder / "data.npy", tensors.record_type(workload)
    if not path.exists():
        np.save(path, np.concatenate([tensors.to_records(table) for table in groups(workload)]))
    records = np.asarray(np.load(path, "r"))
    return lambda rows: tensors.from_records(record, records.take(rows, axis=0))


def mapped_arrow(workload, folder):
    path = folder / "data.arrow"
    if not path.exists():
        table = pq.read_table(workload.parquet()).combine_chunks()
        with pa.ipc.new_file(str(path), table.schema) as writer:
            writer.write_table(table)
    columns = pa.ipc.open_file(pa.memory_map(str(path))).get_batch(0)
    return lambda rows: tensors.from_arrow(columns.take(rows))


@contextlib.contextmanager
def loader(workload, folder, form, threads):
    import grain

    gather = {"records": mapped_records, "arrow": mapped_arrow}[form](workload, folder)
    options, epochs = grain.ReadOptions(threads, 2 * threads), itertools.count()

    def epoch():
        order = list(shuffled(workload.rows, workload.batch_size, next(epochs), 0, 1))
        return grain.MapDataset.source(order).map(gather).to_iter_dataset(options)

    yield Epochs(epoch), None
