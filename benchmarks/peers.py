"""The loaders that read Arrow data by row numbers: datasets, Lance and Arrow Flight."""

import contextlib
import itertools
import os
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import flight
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import flight_server
import tensors
from flight_server import shuffled

os.environ.update(
    HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", AWS_EC2_METADATA_DISABLED="true"
)


class Epochs:
    def __init__(self, make):
        self._make = make

    def __iter__(self):
        return iter(self._make())


class Batches(IterableDataset):
    """Whole batches are fetched at once, in this process or shared among workers."""

    def __init__(self, workload, place):
        self.shape, self.place = (workload.rows, workload.batch_size), place
        self.epoch, self.source = 0, None

    def __iter__(self):
        info, self.epoch = get_worker_info(), self.epoch + 1
        self.source = self.open() if self.source is None else self.source
        return self.read(
            *self.shape, self.epoch, *((info.id, info.num_workers) if info else (0, 1))
        )

    def on(self, workers, start="spawn"):
        options = {"persistent_workers": True, "multiprocessing_context": start}
        return DataLoader(self, None, num_workers=workers, **options) if workers else self


class FromDatasets(Batches):
    def open(self):
        import datasets

        # Its NumPy and torch formats are slower on every workload.
        return datasets.Dataset.from_file(self.place).with_format("arrow")

    def read(self, *order):
        tables = (self.source[rows] for rows in shuffled(*order))
        return (tensors.unflattened(tensors.from_arrow(table)) for table in tables)


class FromLance(Batches):
    def open(self):
        import lance

        return lance.dataset(self.place)

    def read(self, *order):
        return (tensors.from_arrow(self.source.take(rows)) for rows in shuffled(*order))


class FromFlight(Batches):
    def open(self):
        return flight.connect(self.place)

    def read(self, *order):
        stream = self.source.do_get(flight.Ticket(" ".join(map(str, order))))
        try:
            yield from (tensors.from_arrow(chunk.data) for chunk in stream)
        finally:
            stream.cancel()


def groups(workload):
    file = pq.ParquetFile(workload.parquet())
    return (file.read_row_group(group) for group in range(file.num_row_groups))


@contextlib.contextmanager
def datasets(workload, folder, workers):
    """Its cache is a mapped Arrow stream. It has no tensor type, so pixels are flat lists."""
    path = folder / "data.arrow"
    if not path.exists():
        plain = (
            table.cast(
                pa.schema((f.name, getattr(f.type, "storage_type", f.type)) for f in table.schema)
            )
            for table in groups(workload)
        )
        first = next(plain)
        with pa.ipc.new_stream(str(path), first.schema) as writer:
            for table in itertools.chain([first], plain):
                writer.write_table(table)
    yield FromDatasets(workload, str(path)).on(workers, "fork"), None


@contextlib.contextmanager
def lance(workload, folder, workers):
    import lance

    path = folder / "data.lance"
    if not path.exists():
        batches = (batch for table in groups(workload) for batch in table.to_batches())
        lance.write_dataset(batches, path, pq.read_schema(workload.parquet()))
    yield FromLance(workload, str(path)).on(workers), None


@contextlib.contextmanager
def over_flight(workload, _, workers):
    command = sys.executable, flight_server.__file__, workload.parquet()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            address = f"grpc://127.0.0.1:{int(server.stdout.readline())}"
            yield FromFlight(workload, address).on(workers), server.pid
        finally:
            server.kill()
