"""Everything that `compare.py` runs.

A contender is a context manager. It takes a workload, a folder for whatever it converts or caches,
and one of its settings. It gives an iterable of one shuffled epoch, and its server's process id.
"""

import contextlib
import multiprocessing
import socket

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, TensorDataset, default_collate

import batchwire
import batchwire_service
import peers
import tensors
from photographs import SIDE, augmented

MIB = 2**20


@contextlib.contextmanager
def remote(workload, folder):
    augment = workload.name == "jpeg"
    settings = {"image": {"random_resized_crop": SIDE, "flip": True}} if augment else {}
    with batchwire_service.local(workload.parquet(), cache_dir=folder, **settings) as server:
        dataset = batchwire.Dataset(server.address, augment=augment)
        yield batchwire.Loader(dataset, workload.batch_size, shuffle=True, device="cpu"), server.pid


class Epochs:
    def __init__(self, make):
        self._make = make

    def __iter__(self):
        return iter(self._make())


def in_ram(workload):
    columns = tensors.from_arrow(pq.read_table(workload.parquet()))
    columns = {
        name: column.clone(memory_format=torch.contiguous_format)
        for name, column in columns.items()
    }
    pa.default_memory_pool().release_unused()
    return columns


def pad(rows):
    ids = pad_sequence(rows, batch_first=True)
    lengths = torch.tensor([row.shape[0] for row in rows])
    return ids, torch.arange(ids.shape[1]) < lengths[:, None]


class Photographs:
    def __init__(self, table):
        self._rows = list(zip(*table.to_pydict().values(), strict=True))

    def __len__(self):
        return len(self._rows)

    def __getitem__(self, index):
        data, label = self._rows[index]
        return torch.from_numpy(augmented(data)), label


@contextlib.contextmanager
def dataloader(workload, _, workers):
    names, collate = pq.read_schema(workload.parquet()).names, default_collate
    if workload.name == "jpeg":
        rows = Photographs(pq.read_table(workload.parquet()))
    elif workload.name == "ragged":
        lists = pq.read_table(workload.parquet())[0].combine_chunks()
        rows = torch.from_numpy(lists.flatten().to_numpy()).split(np.diff(lists.offsets).tolist())
        names, collate = [*names, f"{names[0]}_mask"], pad
    else:
        rows = TensorDataset(*in_ram(workload).values())
    pa.default_memory_pool().release_unused()
    options = {"persistent_workers": True, "multiprocessing_context": "fork"} if workers else {}
    loader = DataLoader(
        rows, workload.batch_size, True, num_workers=workers, collate_fn=collate, **options
    )
    yield Epochs(lambda: (dict(zip(names, batch, strict=True)) for batch in loader)), None


@contextlib.contextmanager
def index_select(workload, _):
    """Lists are padded and images decoded in advance, so that only the gathering is left."""
    columns = in_ram(workload)
    lengths = columns["input_ids_mask"].sum(1) if workload.name == "ragged" else None

    def epoch():
        for rows in torch.randperm(workload.rows).split(workload.batch_size):
            if lengths is None:
                yield {name: column.index_select(0, rows) for name, column in columns.items()}
            else:
                size = int(lengths.index_select(0, rows).max())
                yield {name: c[:, :size].index_select(0, rows) for name, c in columns.items()}

    yield Epochs(epoch), None


def wire_bytes(workload):
    """An epoch as batchwire sends it: decoded, but not padded."""
    if workload.name == "jpeg":
        return workload.rows * (3 * SIDE * SIDE + 8)
    if workload.name == "ragged":
        return sum(table.nbytes for table in peers.groups(workload))
    first = next(peers.groups(workload))
    return first.nbytes // len(first) * workload.rows


def send(listener, size):
    block = memoryview(bytearray(np.random.default_rng(0).bytes(size)))
    while True:
        with listener.accept()[0] as peer, contextlib.suppress(OSError):
            for start in range(0, size, MIB):
                peer.sendall(block[start : start + MIB])


@contextlib.contextmanager
def raw_tcp(workload, _):
    """Another process sends as many bytes from RAM, into one reused buffer. Yields row counts."""
    size, buffer = wire_bytes(workload), bytearray(MIB)

    def epoch():
        with socket.create_connection(listener.getsockname()) as peer:
            while received := peer.recv_into(buffer):
                yield received * workload.rows / size

    with socket.create_server(("127.0.0.1", 0)) as listener:
        sender = multiprocessing.get_context("fork").Process(target=send, args=(listener, size))
        sender.start()
        try:
            yield Epochs(epoch), sender.pid
        finally:
            sender.kill()


WORKERS = [{"workers": 0}, {"workers": 2}]
FORMS = [{"form": form, **each} for form in ("numpy", "torch", "arrow") for each in WORKERS]

# Each with the settings that are tried for it.
CONTENDERS = {
    "batchwire": (remote, [{}]),
    "DataLoader": (dataloader, WORKERS),
    "datasets": (peers.datasets, FORMS),
    "Lance": (peers.lance, WORKERS),
    "Flight": (peers.over_flight, WORKERS),
    "index_select": (index_select, [{}]),
    "raw TCP": (raw_tcp, [{}]),
}
REFERENCES = ("index_select", "raw TCP")
