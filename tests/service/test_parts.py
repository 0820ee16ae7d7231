"""Preparing in parts: only what is new, the same on any number of cores, and through faults."""

import contextlib
import errno
import gc
import os
import shutil
import threading
from functools import partial
from itertools import count
from random import Random

import numpy as np
import pyarrow as pa
import pytest

from batchwire import BatchwireError, Dataset
from batchwire_service.cache.mapping import DamageError
from batchwire_service.cache.store import CacheStore
from batchwire_service.cache.volume import Volume
from batchwire_service.config.loading import dataset_settings
from batchwire_service.core import machine
from batchwire_service.ingest.discovery import discover
from batchwire_service.ingest.parts import building, crew, groups, making
from batchwire_service.ingest.prepare import Preparer
from support import chat, corpus
from support.folders import lines, write
from support.processes import eventually
from support.random_tables import random_table
from support.rows import as_arrow, contents, read_table, save
from support.servers import FREE_PORTS, serve
from support.shard_tables import Fleets, assert_same
from support.shards import serve_shards


@pytest.fixture(autouse=True)
def each_file_is_a_part(monkeypatch):
    monkeypatch.setattr(groups, "_LEAST_PART_BYTES", 0)
    monkeypatch.setattr(groups, "_PARTS_A_LANE", 10**9)


@pytest.fixture
def read(monkeypatch):
    """Gives the names of the files that have been prepared since it was last called."""
    names, make = [], making.PartMaker.__call__

    def noting(self, job, report):
        made = make(self, job, report)
        names.extend(group.name for group in job.groups if isinstance(made, Volume))
        return made

    def read():
        since, names[:] = sorted(names), []
        return since

    monkeypatch.setattr(making.PartMaker, "__call__", noting)
    return read


def numbered(folder, *numbers):
    for number in numbers:
        columns = {"id": [number] * 3, "text": ["w1", None if number == 3 else "w2 w3", ""]}
        save(folder / f"{number}.parquet", columns)
    return folder


def cached_bytes(tmp_path):
    files = tmp_path.glob(".cache/*.entry/*/*")
    return sum(file.stat().st_size for file in files if "journal" not in file.name)


@pytest.mark.parametrize("tokenize", [False, True])
def test_only_new_and_changed_files_are_read(tmp_path, prepared, read, tokenize):
    settings = {"tokenize": str(corpus.tokenizer(tmp_path / "tokenizer.json"))} if tokenize else {}
    path = numbered(tmp_path / "d", 1, 2, 4)

    def assert_reads(*names):
        gc.collect()
        table, size = as_arrow(prepared(path, **settings)), cached_bytes(tmp_path)
        assert read() == list(names)
        (tmp_path / ".cache").rename(tmp_path / "kept")
        assert table.equals(as_arrow(prepared(path, **settings)), check_metadata=True)
        assert size == cached_bytes(tmp_path)
        shutil.rmtree(tmp_path / ".cache")
        (tmp_path / "kept").rename(tmp_path / ".cache")
        read()

    assert_reads("1.parquet", "2.parquet", "4.parquet")
    assert_reads()
    numbered(path, 5)
    assert_reads("5.parquet")
    numbered(path, 0, 3)
    assert_reads("0.parquet", "3.parquet")
    save(path / "2.parquet", {"id": [0.5], "text": ["w4"], "more": [[1]]})
    assert_reads("2.parquet")
    for name in "2.parquet", "3.parquet":
        (path / name).unlink()
        assert_reads()


def test_only_new_images_are_checked(tmp_path, prepared, read):
    path = write(tmp_path / "d", "ant/0.png bee/0.png")
    prepared(path, image={})
    read()
    write(path, "ant/1.png cat/0.png")
    assert contents(prepared(path, image={}))["label"] == [0, 0, 1, 2]
    assert read() == ["ant/1.png", "cat/0.png"]


def test_a_table_of_files_is_read_again_only_if_one_of_its_own_changes(tmp_path, prepared, read):
    tables = {f"{name}/metadata.jsonl": lines({"file_name": "0.png"}) for name in "ab"}
    path = write(write(tmp_path / "d", "a/0.png b/0.png"), **tables)
    prepared(path)
    read()
    shutil.copy(path / "a/0.png", path / "b/0.png")
    first, second = contents(prepared(path))["image"]
    assert (first, read()) == (second, ["b/metadata.jsonl"])


def test_what_a_removed_file_gave_the_others_goes_with_it(tmp_path, prepared):
    path = write(tmp_path / "d", **{"k=1/0.jsonl": lines({"a": 1}), "k=2/0.jsonl": ""})
    assert contents(prepared(path)) == {"a": [1], "k": [1]}
    save(tmp_path / "e/0.parquet", {"a": [None]})
    classes = save(tmp_path / "e/1.parquet", {"a": ["b"]})
    save(tmp_path / "e/2.parquet", {"a": ["c"]})
    save(tmp_path / "e/3.parquet", {"a": ["d"]})
    fleets = Fleets(tmp_path / "shards")
    fleets.served(classes.parent, 2, encode=["a"])
    classes.unlink(), (tmp_path / "e/2.parquet").unlink()
    assert fleets.served(classes.parent, 2, encode=["a"])["d"].rows == [{"a": -1}, {"a": 0}]


def test_a_volume_that_is_being_served_is_copied_and_not_written_to(tmp_path, prepared, read):
    served = prepared(path := numbered(tmp_path / "d", 1, 2))
    assert contents(prepared(numbered(path, 3)))["id"] == [1, 1, 1, 2, 2, 2, 3, 3, 3]
    assert read() == ["1.parquet", "2.parquet", "3.parquet"]
    assert served.is_intact()
    assert contents(served)["id"] == [1, 1, 1, 2, 2, 2]


def test_a_change_needs_no_more_of_the_limit_than_the_rows_do(tmp_path, prepared):
    def saved(number, values):
        return save(tmp_path / f"d/{number}.arrow", {"id": values}).parent

    for number in range(5):
        path = saved(number, np.arange(10_000))
    prepared(path, limit=450_000)
    gc.collect()
    assert prepared(saved(4, np.arange(10_000) / 2), limit=450_000).rows == 50_000


@pytest.mark.parametrize("seed", range(6))
def test_parts_give_what_one_pass_does(tmp_path, monkeypatch, seed):
    random = Random(seed)
    table = random_table(random)
    for number in range(5):
        own = [name for name in table.column_names if random.random() < 0.8] or table.column_names
        save(tmp_path / f"d/{number}.arrow", table.slice(number * len(table) // 5, 6).select(own))
    apart = Fleets(tmp_path / "apart").served(tmp_path / "d/*")["d"]
    monkeypatch.setattr(groups, "_LEAST_PART_BYTES", 2**30)
    together = Fleets(tmp_path / "together").served(tmp_path / "d/*")["d"]
    assert_same(apart, together)
    assert apart.fingerprint == together.fingerprint


def test_workers_give_what_one_core_does(tmp_path, monkeypatch, read):
    tokenizer = chat.save_tokenizer(tmp_path / "t", chat_template=chat.unmarked(chat.CHATML))
    rows = {
        f"{n}.jsonl": lines(*[{"messages": chat.turns("the", "cat"), "n": n}] * n)
        for n in range(1, 9)
    }
    path, settings = write(tmp_path / "d", **rows), {"tokenizer": str(tokenizer), "chat": True}
    monkeypatch.setattr(machine, "cores", lambda: 1)
    one = Fleets(tmp_path / "one").served(path, tokenize=settings)["d"]
    assert len(read()) == 8
    monkeypatch.setattr(machine, "cores", lambda: 2)
    monkeypatch.setattr(crew, "_SURELY_LONG_BYTES", 0)
    monkeypatch.setattr(crew, "_LANES_WITH_A_LOCAL_ONE", 0)
    two = Fleets(tmp_path / "two").served(path, tokenize=settings)["d"]
    assert not read()
    assert_same(two, one)
    assert two.fingerprint == one.fingerprint
    with contextlib.closing(Fleets(tmp_path / "three").catalog(path, tokenize=settings)) as catalog:
        assert not catalog.workers.snapshot()
    write(path, **{"9.jsonl": "{", "10.jsonl": rows["1.jsonl"]})
    with pytest.raises(BatchwireError, match=r"9\.jsonl, line 1"):
        Fleets(tmp_path / "two").served(path, tokenize=settings)


def test_a_warm_start_verifies_only_what_is_used_and_serves_no_damaged_byte(
    tmp_path, prepared, monkeypatch
):
    monkeypatch.setattr(building.Wanted.__init__, "__defaults__", ((), None, False, 0))
    texts = [f"{row:010}" for row in range(500_000)]
    path = save(tmp_path / "t.arrow", {"text": texts, "id": range(500_000)})
    for name, at in (
        ("0.values", 10 * 250_000),
        ("0.offsets", 8 * 250_000),
        ("group-0", 8 * 250_000),
    ):
        shutil.rmtree(tmp_path / ".cache", ignore_errors=True)
        prepared(path)
        (file,) = tmp_path.glob(f".cache/*.entry/*/{name}")
        with file.open("r+b") as opened:
            opened.seek(at)
            opened.write(b"\xff" * 8)
        table = prepared(path)
        assert table.reused
        assert table.project(["text"]).take(np.array([7]))[0].to_pylist() == [texts[7]]
        with pytest.raises(DamageError):
            table.project(["text", "id"]).take(np.array([250_000]))
        assert not table.is_intact()


def test_damage_from_before_a_start_is_mended_while_a_trainer_reads(tmp_path):
    path = save(tmp_path / "t.arrow", {"id": np.arange(2**22)})
    for is_damaged in False, True:
        with serve(tmp_path, path, *FREE_PORTS) as server:
            assert ("Reused" in server.log) == is_damaged
            assert np.array_equal(
                read_table(Dataset(server.address), 2**18)["id"], np.arange(2**22)
            )
            assert ("is damaged" in server.log) == is_damaged
        with next(tmp_path.glob(".cache/*.entry/*/group-0")).open("r+b") as file:
            file.seek(30 * 2**20)
            file.write(b"damage")


class KilledError(BaseException):
    """Ends a start at one of its writes. Nothing that it does after that reaches the disk."""


WIDE = {f"c{n}": ["a"] for n in range(20)}


def index_of(path, cache):
    settings = dataset_settings("d", {"path": f"{path}/*"})
    found = discover(settings, threading.Event())
    return Preparer(found, settings, CacheStore(cache, 2**40)).prepare(lambda _: None)


@pytest.mark.parametrize("fault", ["kill", "full disk"])
def test_a_fault_at_any_write_loses_only_the_part_under_way(tmp_path, monkeypatch, read, fault):
    """The files take every step: appending, widening, copying, and joining many buffers."""
    path, cache, kept = numbered(tmp_path / "d", 1, 2, 3), tmp_path / "cache", tmp_path / "kept"
    save(path / "4.parquet", {"id": [0.5], "text": ["w4"]} | WIDE)
    expected, write_some = as_arrow(index_of(path, tmp_path / "other").splits[""].rows()), os.write
    random = Random(fault)

    def write_until(step, descriptor, data):
        if next(writes) < step:
            return write_some(descriptor, data)
        write_some(descriptor, data[: len(data) // 2])
        if fault == "full disk":
            raise OSError(errno.ENOSPC, "No space left on device")
        shutil.copytree(cache, kept)
        raise KilledError

    for step in (step for step in count() if random.random() < (0.5 if step < 30 else 0.03)):
        writes, failing = count(), partial(write_until, step)
        read()
        with monkeypatch.context() as patch:
            patch.setattr(os, "write", failing)
            try:
                index_of(path, cache)
                break
            except KilledError:
                shutil.rmtree(cache)
                kept.rename(cache)
            except BatchwireError as error:
                assert "No space left" in str(error)
        finished = read()
        assert as_arrow(index_of(path, cache).splits[""].rows()).equals(
            expected, check_metadata=True
        )
        # An entry that has never been whole gives a full disk its room back.
        assert fault == "full disk" or not set(read()) & set(finished)
        shutil.rmtree(cache)
    assert next(writes) > 100


def test_two_servers_on_one_cache_survive_a_kill_and_prepare_each_part_once(tmp_path):
    save(tmp_path / "data/0.parquet", {"id": np.arange(1000)})
    for index in range(1, 1500):
        os.link(tmp_path / "data/0.parquet", tmp_path / f"data/{index}.parquet")

    with serve(tmp_path, "data", *FREE_PORTS, ready=False):
        eventually(lambda: list(tmp_path.glob(".cache/*/*/journal*")))
    with serve_shards(tmp_path, [None, None], "data") as servers:
        assert any("Reused" in server.log for server in servers)
        for server in servers:
            column = read_table(Dataset(server.address), 100_000)["id"]
            assert np.array_equal(column, np.tile(np.arange(1000), 1500))
    assert cached_bytes(tmp_path) == pa.array(np.arange(1000)).nbytes * 1500
