"""The catalog while its datasets change: being prepared, touched, or short of disk."""

import contextlib
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from batchwire import Dataset, Loader
from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto.steps import Runs
from batchwire_service.config.dataset import DatasetSettings
from batchwire_service.config.server import Settings
from batchwire_service.core.errors import PreparingError
from batchwire_service.datasets.catalog import Catalog
from batchwire_service.serving.producer import Producer
from batchwire_service.serving.reading import Reading
from support.rows import ids, save
from support.servers import get, serve_all


def catalog_of(folder, datasets, **settings):
    given = {name: DatasetSettings(**each) for name, each in datasets.items()}
    return contextlib.closing(Catalog(given, Settings(cache_dir=folder / "cache", **settings)))


def splits(folder):
    for name, rows in {"test": [7], "train": [1, 2, 3], "validation": [8, 9]}.items():
        save(folder / name / "t.parquet", {"id": rows})
    return str(folder)


def test_an_entry_that_was_found_while_preparing_never_becomes_another_split(tmp_path):
    with catalog_of(tmp_path, {"t": {"path": splits(tmp_path / "t")}}) as catalog:
        early = catalog.find("t/train")
        catalog.prepare_all(lambda _: None)
        with pytest.raises(PreparingError):
            early.require()
        assert catalog.find("t/train").require().table.rows == 3


def test_a_cache_that_was_only_touched_is_served_on_without_its_source(tmp_path):
    with serve_all(tmp_path, {"t": splits(tmp_path / "t")}) as server:
        loader = Loader(Dataset(server.address, "t/train"), 2)
        shutil.rmtree(tmp_path / "t")
        for moment in (1, 2):
            for file in tmp_path.glob(".cache/*.entry/*/*"):
                os.utime(file, (moment, moment))
            assert ids(loader) == [1, 2, 3]
            assert ids(Loader(Dataset(server.address, "t/validation"), 2)) == [8, 9]
            assert server.log.count("was written to") == moment
        assert get(server, "/ready").status_code == 200


@pytest.mark.parametrize("deleted", ["a window", "another dataset's entry"])
def test_rows_are_gathered_while_a_slow_disk_deletes(tmp_path, monkeypatch, deleted):
    rows = 2**17
    options = {"row_group_size": rows // 4, "use_dictionary": False, "compression": "none"}
    path = str(save(tmp_path / "t.parquet", {"id": np.arange(8 * rows)}, **options))
    few = str(save(tmp_path / "few.parquet", {"id": [1, 2, 3]}))
    if deleted != "a window":
        with catalog_of(tmp_path, {"old": {"path": path, "columns": ["id"]}}) as earlier:
            earlier.prepare_all(lambda _: None)
    streamed = {"mode": "stream", "window": "1MiB"}
    datasets = {"few": {"path": few, **streamed}, "many": {"path": path, **streamed}}
    limit = "4MiB" if deleted == "a window" else "4.5MiB"
    deleting, released, rmtree = threading.Event(), threading.Event(), shutil.rmtree

    def slow(folder, **options):
        deleting.set()
        released.wait()
        rmtree(folder, **options)

    def producer(name):
        view = catalog.view(pb.Selection(dataset=name), 0)
        return Producer(Reading.in_order(view, pb.Order(version=1), lambda: None), catalog.budget)

    def read(producer, count):
        with producer.batches(Runs(0, count)) as batches:
            return ids(batches)

    with catalog_of(tmp_path, datasets, cache_limit=limit) as catalog, ThreadPoolExecutor() as pool:
        catalog.prepare_all(lambda _: None)
        assert read(steady := producer("few"), 3) == [1, 2, 3]
        monkeypatch.setattr(shutil, "rmtree", slow)
        many = pool.submit(read, producer("many"), 8 * rows)
        try:
            assert deleting.wait(30)
            assert pool.submit(read, steady, 3).result(10) == [1, 2, 3]
        finally:
            released.set()
        assert many.result() == list(range(8 * rows))
        catalog.stopping.set()
