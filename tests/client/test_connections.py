"""Connections are shared, and end when nothing uses them."""

import gc

import psutil

from batchwire import Arrays, Dataset, Loader
from support.processes import eventually


def connections(server):
    """How many the server has on its gRPC port."""
    port, process = int(server.address.rpartition(":")[2]), psutil.Process(server.process.pid)
    return sum(each.laddr.port == port and bool(each.raddr) for each in process.net_connections())


def test_datasets_share_connections_which_end_with_the_last(server):
    datasets = [Dataset(server.address, name) for name in ("wide", "n5") * 20]
    for dataset in datasets:
        with Loader(dataset, 4, collate_fn=Arrays()) as loader:
            next(iter(loader))
    assert 0 < connections(server) <= 2
    del datasets, dataset, loader
    eventually(lambda: gc.collect() >= 0 and not connections(server))


def test_passes_leave_nothing_behind(server):
    loader = Loader(Dataset(server.address, "wide"), 1, collate_fn=Arrays(), prefetch_bytes=0)

    def calls_after(passes):
        for _ in range(passes):
            next(iter(loader))
        gc.collect()
        return sum(type(each).__name__.endswith(("Tag", "CallState")) for each in gc.get_objects())

    before = calls_after(5)
    assert calls_after(40) < before + 10
