"""The cache is private, is never served once damaged, and gives way before the disk fills."""

import contextlib
import errno
import os
import pickle
import shutil
import time
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest

from batchwire import Dataset, Loader
from batchwire_service.cache.mapping import DamageError
from batchwire_service.cache.store import CacheStore
from batchwire_service.cache.volume import Volume
from batchwire_service.config.dataset import DatasetSettings
from batchwire_service.config.server import Settings
from batchwire_service.core.errors import DataError, MovedError
from batchwire_service.datasets.catalog import Catalog
from support.processes import eventually
from support.rows import as_is, contents, save
from support.servers import memory, serve_all

MIB = 2**20


def entry(root, name, size=MIB, between=lambda folder: None):
    """The rows of an entry with one buffer of `size` bytes, which is written unless it is there."""

    def build(entry):
        volume = next(filter(None, map(Volume.load, entry.folders())), None)
        if not (reused := bool(volume)):
            volume = Volume.create(entry.path / "rows", pa.schema({"x": pa.uint8()}))
            writer = volume.writer(entry.claim)
            for is_first in True, False:
                writer.append(0, pa.array(np.ones(size // 2, np.uint8)))
                writer.end_chunk()
                if is_first:
                    between(volume.path / "group-0")
            volume.commit(writer, None)
        rows = volume.rows()
        rows.reused = reused
        rows.buffers.files.verify()
        return rows

    return CacheStore(root, 2**40).open(name, build, lambda: None)


def overwrite(path):
    with path.open("r+b") as file:
        file.write(b"\x07")


def open_to_others(root):
    return [path for path in root.rglob("*") if path.stat().st_mode & 0o077]


def test_nothing_in_the_cache_is_open_to_others(tmp_path):
    path, root = save(tmp_path / "a.parquet", {"id": range(9)}), tmp_path / ".cache"
    datasets = {mode: DatasetSettings(path=str(path), mode=mode) for mode in ("prepare", "stream")}
    with contextlib.ExitStack() as stack:
        stack.callback(os.umask, os.umask(0))
        catalog = stack.enter_context(
            contextlib.closing(Catalog(datasets, Settings(cache_dir=root)))
        )
        catalog.prepare_all(lambda _: None)
        catalog.ready("stream").require().table.project(["id"]).take(np.array([5]))
        assert list(root.glob("*.entry/*/*"))
        assert list(root.glob("*.scratch/*/*"))
        assert open_to_others(root) == []


def test_the_folders_of_a_deleted_cache_come_back_private(tmp_path):
    store = CacheStore(tmp_path / "above/cache", MIB)
    with contextlib.ExitStack() as stack:
        stack.callback(os.umask, os.umask(0))
        store.open("a", lambda _: None, lambda: None)
        assert open_to_others(tmp_path) == []
        shutil.rmtree(tmp_path / "above")
        store.open("a", lambda _: None, lambda: None)
        assert open_to_others(tmp_path) == []


def test_entries_that_were_left_readable_are_closed_and_other_files_are_not(tmp_path):
    for name in "old.entry", "not ours":
        (tmp_path / name).mkdir()
        (tmp_path / name / "rows").touch()
    for path in tmp_path.rglob("*"):
        path.chmod(0o755)
    CacheStore(tmp_path, MIB)
    assert sorted(open_to_others(tmp_path)) == [tmp_path / "not ours", tmp_path / "not ours/rows"]


def test_users_who_share_a_folder_have_their_own_entries(tmp_path, monkeypatch):
    assert [entry(tmp_path, "a").reused for _ in range(2)] == [False, True]
    monkeypatch.setattr(os, "geteuid", lambda: 54321)
    assert not entry(tmp_path, "a").reused
    assert len(list(tmp_path.glob("*.entry"))) == 2


@pytest.mark.parametrize("then", ["rebuilt", "deleted", "moved", "its time is restored"])
def test_damage_is_seen_whatever_becomes_of_the_path(prepared, tmp_path, then):
    source = save(tmp_path / "a.parquet", {"id": range(9)})
    table = prepared(source)
    (file,) = tmp_path.glob(".cache/*.entry/*/*group-0")
    before = file.stat()
    overwrite(file)
    if then == "rebuilt":
        assert contents(prepared(source)) == {"id": list(range(9))}
        with pytest.raises(MovedError):
            pickle.loads(pickle.dumps(table))
    elif then == "deleted":
        shutil.rmtree(tmp_path / ".cache")
    elif then == "moved":
        (tmp_path / ".cache").rename(tmp_path / "elsewhere")
    else:
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert not table.is_intact()


def test_a_wide_table_is_checked_whole_each_time(prepared, tmp_path):
    columns = {f"c{n}": [f"{n} {row}" for row in range(3)] for n in range(2000)}
    table = prepared(save(tmp_path / "a.arrow", columns))
    assert contents(pickle.loads(pickle.dumps(table))) == columns
    file = max(tmp_path.glob(".cache/*.entry/*/[!j]*"), key=lambda path: path.stat().st_size)
    assert table.is_intact()
    overwrite(file)
    assert not table.is_intact()


def test_damage_while_an_entry_is_written(tmp_path):
    with pytest.raises(DamageError):
        entry(tmp_path, "a", between=overwrite)
    assert entry(tmp_path, "b", between=lambda file: os.utime(file, (1, 1))).rows == MIB


def test_a_file_that_is_cut_mid_epoch_costs_no_row_and_no_server(tmp_path):
    rows = np.arange(10_000)
    table = pa.table({"x": pa.FixedSizeListArray.from_arrays(np.repeat(rows, 512), 512)})
    with serve_all(tmp_path, {"a": save(tmp_path / "a.arrow", table)}) as server:
        loader = Loader(
            Dataset(server.address, timeout=10), 100, prefetch_bytes=0, collate_fn=as_is
        )
        batches = iter(loader)
        first = next(batches)
        (file,) = tmp_path.glob(".cache/*.entry/*/*.values")
        eventually(lambda: is_waiting(server))
        os.truncate(file, 0)
        shutil.rmtree(tmp_path / ".cache")
        assert pa.Table.from_batches([first, *batches])["x"].equals(table["x"])


def is_waiting(server):
    """Whether the server's stream is stuck behind its trainer, and so between two frames."""
    before = [stream["rows_sent"] for stream in memory(server)["streams"]]
    time.sleep(0.2)
    return before == [stream["rows_sent"] for stream in memory(server)["streams"]]


@pytest.fixture
def small_disk(tmp_path, monkeypatch):
    """Makes the disk of `tmp_path` seem to have 4 MiB."""

    def disk_usage(_):
        free = 4 * MIB
        for file in tmp_path.glob(".cache/**/*"):
            with contextlib.suppress(OSError):
                free -= file.stat().st_size * file.is_file()
        return SimpleNamespace(free=free)

    monkeypatch.setattr(shutil, "disk_usage", disk_usage)
    return tmp_path / ".cache"


def test_the_oldest_unused_entry_goes_before_the_disk_fills(small_disk):
    in_use = entry(small_disk, "in use")
    for name in "older", "newer":
        entry(small_disk, name)
    entry(small_disk, "new")
    store = CacheStore(small_disk, 2**40)
    kept = [store.path_of(name, ".entry").exists() for name in ("in use", "older", "newer")]
    assert kept == [True, False, True]
    assert in_use.is_intact()


def test_unused_entries_give_way_to_windows(small_disk, tmp_path):
    entry(small_disk, "unused", 3 * MIB)
    path = str(save(tmp_path / "a.parquet", {"id": np.arange(MIB // 4)}))
    datasets = {"a": DatasetSettings(path=path, mode="stream")}
    with contextlib.closing(Catalog(datasets, Settings(cache_dir=small_disk))) as catalog:
        catalog.prepare_all(lambda _: None)
        (ids,) = catalog.ready("a").require().table.project(["id"]).take(np.array([5]))
    assert ids.to_pylist() == [5]
    assert not list(small_disk.glob("*.entry"))


def test_a_disk_that_is_full_without_warning(tmp_path):
    def fail_while_crowded(_):
        if len(list(tmp_path.glob("*.entry"))) > 1:
            raise OSError(errno.EDQUOT, "Disk quota exceeded")

    entry(tmp_path, "unused")
    in_use = entry(tmp_path, "a", between=fail_while_crowded)
    with pytest.raises(DataError, match=r"quota exceeded. Make room"):
        entry(tmp_path, "b", between=fail_while_crowded)
    assert in_use.rows == MIB
