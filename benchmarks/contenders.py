"""The loaders and references that `compare` measures.

A contender starts as a context manager. It takes a workload, a folder for whatever it converts or
caches, and one of its settings. It gives an iterable of one shuffled epoch, and its server's
process id.
"""

import contextlib
import enum
import functools
import multiprocessing
import socket
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, TensorDataset, default_collate

import peers
import tensors
from harness import MIB, loader_for, serve
from peers import Epochs
from workloads import SIDE, WORKLOADS


@contextlib.contextmanager
def served(workload, folder, transport, **image):
    settings = {"image": workload.settings["image"] | image} if workload.augment else {}
    with serve(workload.parquet(), cache_dir=folder, **settings) as server:
        yield loader_for(workload, server.address, transport), server.pid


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


def decode(rows, exact):
    files, labels = zip(*rows, strict=True)
    return tensors.augmented(files, exact), torch.tensor(labels)


@contextlib.contextmanager
def dataloader(workload, _, workers, exact=False):
    names, collate = pq.read_schema(workload.parquet()).names, default_collate
    if workload.name == "jpeg":
        columns = pq.read_table(workload.parquet()).to_pydict().values()
        rows, collate = list(zip(*columns, strict=True)), functools.partial(decode, exact=exact)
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


class Kind(enum.StrEnum):
    REMOTE = "remote"
    SAME_HOST = "same host"
    PEER = "peer"
    REFERENCE = "reference"


@dataclass(frozen=True)
class Contender:
    """One row of a table.

    Attributes:
        start: The context manager.
        kind: REMOTE and SAME_HOST are batchwire's transports.
        choices: The settings to try, by workload. Those that are always far behind are left out.
        store: Names its converted copy of the data, if it has one. Several may share a copy.
        cached_pixels: Whether batchwire keeps the photographs decoded, so that it decodes none.
    """

    start: Callable
    kind: Kind
    choices: dict[str, list[dict]]
    store: str | None = None
    cached_pixels: bool = False


def everywhere(choices, **exceptions):
    return dict.fromkeys(WORKLOADS, choices) | exceptions


def transport_name(transport, cached_pixels=False):
    return f"batchwire, {transport}" + ", cached pixels" * cached_pixels


def transport(name, cached_pixels):
    option, kind = TRANSPORTS[name]
    start = functools.partial(served, transport=option)
    if cached_pixels:
        start = functools.partial(start, cache="decoded")
        return Contender(start, kind, {"jpeg": [{}]}, "batchwire-decoded", cached_pixels)
    return Contender(start, kind, everywhere([{}]), "batchwire")


TRANSPORTS = {
    "gRPC": ("grpc", Kind.REMOTE),
    "socket": ("socket", Kind.REMOTE),
    "shared memory": ("shared_memory", Kind.SAME_HOST),
}
ALONE, WORKERS, THREADS = {"workers": 0}, {"workers": 2}, {"threads": 2}
EITHER = everywhere([ALONE, WORKERS], jpeg=[WORKERS])
RECORDS, ARROW = ([{"form": form, "threads": n} for n in (0, 2)] for form in ("records", "arrow"))
GRAIN = everywhere(RECORDS, ragged=ARROW, pixels=ARROW, jpeg=ARROW[1:])
LITDATA = everywhere(
    [ALONE], tabular=[ALONE, WORKERS], pixels=[ALONE, THREADS, WORKERS], jpeg=[THREADS, WORKERS]
)
DALI = [{"threads": 2, "form": form} for form in ("whole decoding", "cropped decoding")]
EXACT = "DataLoader, exact decoding"

CONTENDERS = {
    **{
        transport_name(name, cached_pixels): transport(name, cached_pixels)
        for cached_pixels in (False, True)
        for name in TRANSPORTS
    },
    "DataLoader": Contender(dataloader, Kind.PEER, EITHER),
    EXACT: Contender(functools.partial(dataloader, exact=True), Kind.PEER, {"jpeg": [WORKERS]}),
    "DALI": Contender(peers.dali, Kind.PEER, {"jpeg": DALI}),
    "datasets": Contender(peers.datasets, Kind.PEER, EITHER, "datasets"),
    "Grain": Contender(peers.grain, Kind.PEER, GRAIN, "grain"),
    "LitData": Contender(peers.litdata, Kind.PEER, LITDATA, "litdata"),
    "Lance": Contender(peers.lance, Kind.PEER, EITHER, "lance"),
    "Flight": Contender(peers.over_flight, Kind.PEER, everywhere([ALONE], jpeg=[WORKERS])),
    "index_select": Contender(index_select, Kind.REFERENCE, everywhere([{}])),
    "raw TCP": Contender(raw_tcp, Kind.REFERENCE, everywhere([{}])),
}
