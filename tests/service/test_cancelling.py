"""A Read that is cancelled gives up its place and stops working, whatever it was doing."""

import socket

import grpc
import httpx
import numpy as np
import pytest

from batchwire import Dataset, Loader
from batchwire_proto import batchwire_pb2 as pb
from support.processes import eventually
from support.rows import ids, save
from support.servers import get, read_call, serve_all

ROWS = 400_000


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cancelling")
    few = save(folder / "few.arrow", {"id": [1, 2, 3]})
    text = save(folder / "text.parquet", {"text": np.arange(ROWS).astype(str)})
    datasets = {
        "plain": few,
        "stuck": {"path": few, "transform": "user_transforms:stuck", "transform_workers": 2},
        "cached": text,
        "streamed": {"path": text, "mode": "stream"},
    }
    with serve_all(folder, datasets, "--max-streams", 1) as server:
        yield server


def cancel_once_open(server, selection, runs, **order):
    """The stream is gone only once its thread has stopped working."""
    with grpc.insecure_channel(server.address) as channel:
        call = read_call(channel, selection, runs, **order)
        eventually(lambda: get(server, "/memory").json()["streams"])
        call.cancel()
        eventually(lambda: not get(server, "/memory").json()["streams"], 10)


def test_a_transform_that_hangs_locks_no_other_dataset_out(server):
    # More than the transform has threads, so that some never begin.
    for _ in range(4):
        cancel_once_open(
            server, pb.Selection(dataset="stuck", augment=True), pb.Runs(length=3, count=1)
        )
    assert ids(Loader(Dataset(server.address, "plain"), 2)) == [1, 2, 3]
    assert get(server, "/datasets/stuck").json()["serving_errors"] == 0


@pytest.mark.parametrize("route", ["/datasets/stuck/batch?", "/status/batch?dataset=stuck&"])
def test_an_http_caller_that_leaves_frees_its_thread_and_memory(server, route):
    def used():
        return get(server, "/memory").json()["budget"]["used_bytes"]

    before = used()
    with socket.create_connection(("127.0.0.1", httpx.URL(server.url).port)) as caller:
        caller.sendall(f"GET {route}batch_size=1&augment=true HTTP/1.1\r\nHost: a\r\n\r\n".encode())
        eventually(lambda: used() > before + 2**20)
    eventually(lambda: used() < before + 2**20, 10)


@pytest.mark.parametrize("name", ["cached", "streamed"])
def test_an_order_that_sorts_for_every_row(server, name):
    runs = pb.Runs(length=1, stride=ROWS, count=10**6)
    order = {"run_on": True, "shuffle": True, "group_by": "text", "group_rows": 2**22}
    cancel_once_open(server, pb.Selection(dataset=name), runs, **order)
