"""The other libraries' loaders: datasets, Lance, Arrow Flight, Grain, DALI and LitData."""

import contextlib
import functools
import itertools
import os
import subprocess
import sys
from collections import deque

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from pyarrow import flight
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import flight_server
import tensors
from flight_server import shuffled
from workloads import SIDE

os.environ.update(
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    AWS_EC2_METADATA_DISABLED="true",
    LITDATA_DISABLE_VERSION_CHECK="1",
)

LABEL_BYTES = 8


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
def grain(workload, folder, form, threads):
    """Grain, over a mapped file, with a whole batch as its element.

    Grain spends microseconds on each element, so it is given the row numbers that the other peers
    get, from a NumPy permutation, and maps one gather over each batch of them. Its own `shuffle`
    and `batch` work row by row, and are many times slower. Its threads decode in parallel, and
    `mp_prefetch` is left out because it is slower than they are.
    """
    import grain

    gather = {"records": mapped_records, "arrow": mapped_arrow}[form](workload, folder)
    options, epochs = grain.ReadOptions(threads, 2 * threads), itertools.count()

    def epoch():
        order = list(shuffled(workload.rows, workload.batch_size, next(epochs), 0, 1))
        return grain.MapDataset.source(order).map(gather).to_iter_dataset(options)

    yield Epochs(epoch), None


@contextlib.contextmanager
def dali(workload, _, threads, form):
    """DALI on the CPU, over files in RAM. Its resize antialiases, and its decoder can crop."""
    from nvidia.dali import fn, pipeline_def, types

    files, labels = pq.read_table(workload.parquet()).to_pydict().values()
    files, labels = [np.frombuffer(file, np.uint8) for file in files], np.array(labels)
    size, crop = [SIDE, SIDE], {"random_area": [0.08, 1.0], "random_aspect_ratio": [3 / 4, 4 / 3]}
    resize = {"size": size, "interp_type": types.INTERP_LINEAR, "antialias": True}
    epochs = itertools.count()

    @pipeline_def(batch_size=workload.batch_size, num_threads=threads, device_id=None)
    def pipeline():
        encoded = fn.external_source(name="files", no_copy=True)
        if form == "cropped decoding":
            images = fn.resize(fn.decoders.image_random_crop(encoded, **crop), **resize)
        else:
            images = fn.random_resized_crop(fn.decoders.image(encoded), **crop, **resize)
        return fn.flip(images, horizontal=fn.random.coin_flip())

    def plan():
        order = list(shuffled(workload.rows, workload.batch_size, next(epochs), 0, 1))
        return deque(enumerate(order))

    def run():
        """The next batch with its step. The pipeline is fed three ahead, also across epochs."""
        nonlocal planned
        while len(fed) < 3:
            planned = planned or plan()
            fed.append(planned.popleft())
            running.feed_input("files", [files[row] for row in fed[-1][1]])
        images, (step, rows) = running.run()[0].as_array(), fed.popleft()
        images = torch.from_numpy(images).permute(0, 3, 1, 2)
        return step, {"image": images, "label": torch.from_numpy(labels[rows])}

    def epoch():
        if fed and fed[0][0]:
            planned.clear()
        while (first := run())[0]:
            pass
        yield first[1]
        while fed[0][0]:
            yield run()[1]

    running, planned, fed = pipeline(), deque(), deque()
    running.build()
    yield Epochs(epoch), None


def litdata_items(workload, group):
    """What LitData's `optimize` stores of a row group."""
    table = pq.ParquetFile(workload.parquet()).read_row_group(group)
    if workload.name == "jpeg":
        for image, label in zip(*table.to_pydict().values(), strict=True):
            yield label.to_bytes(LABEL_BYTES, "little") + image
    elif workload.name == "ragged":
        lists = table[0].combine_chunks()
        values = lists.flatten().to_numpy()
        for start, end in itertools.pairwise(lists.offsets.to_pylist()):
            yield values[start:end].tobytes()
    else:
        yield tensors.to_records(table).reshape(-1)


def collate_photographs(rows):
    labels = [int.from_bytes(row[:LABEL_BYTES], "little") for row in rows]
    images = tensors.augmented([memoryview(row)[LABEL_BYTES:] for row in rows])
    return {"image": images, "label": torch.tensor(labels)}


def collate_lists(rows):
    lengths = np.fromiter(map(len, rows), np.int64, len(rows)) // 4
    return tensors.padded("input_ids", np.frombuffer(b"".join(rows), np.int32), lengths)


def collate_records(rows):
    """One tensor, so that a worker has only one to pass on."""
    return torch.from_numpy(np.concatenate(rows).reshape(len(rows), -1))


def write_litdata(workload, path, item_loader):
    import litdata

    os.environ["DATA_OPTIMIZER_CACHE_FOLDER"] = str(path.with_suffix(".chunks"))
    os.environ["DATA_OPTIMIZER_DATA_CACHE_FOLDER"] = str(path.with_suffix(".inputs"))
    with contextlib.redirect_stdout(None):
        litdata.optimize(
            functools.partial(litdata_items, workload),
            list(range(pq.read_metadata(workload.parquet()).num_row_groups)),
            str(path),
            chunk_bytes="64MB",
            item_loader=item_loader,
            num_workers=2,
            start_method="fork",
            verbose=False,
        )


@contextlib.contextmanager
def litdata(workload, folder, threads=0, workers=0):
    """LitData, over the uncompressed chunks of 64 MB that its `optimize` writes.

    It shuffles far less than the others. By default it shuffles the chunks, then blocks of 256
    neighbouring rows within a chunk, then the rows within a block. So a batch holds neighbours.

    LitData decodes every field apart, so each row is stored as one run of bytes. Rows of a fixed
    size are the blocks of a `TokensLoader`, which is its fastest reader.
    """
    import litdata

    path = folder / "data"
    collate = {"jpeg": collate_photographs, "ragged": collate_lists}.get(workload.name)
    record = None if collate else tensors.record_type(workload)
    if not path.exists():
        write_litdata(workload, path, None if collate else litdata.TokensLoader())
    item_loader = None if collate else litdata.TokensLoader(record.itemsize)
    batches = litdata.StreamingDataLoader(
        litdata.StreamingDataset(str(path), item_loader=item_loader, shuffle=True),
        batch_size=workload.batch_size,
        collate_fn=collate or collate_records,
        num_workers=threads or workers,
        backend="thread" if threads else "process",
        persistent_workers=bool(threads or workers),
        multiprocessing_context="fork" if workers else None,
    )
    if collate:
        yield batches, None
    else:
        yield Epochs(lambda: (tensors.from_records(record, b.numpy()) for b in batches)), None
