"""Files that are rewritten at the same size and time, under stream mode and under shards."""

import contextlib
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from batchwire import BatchwireError, Dataset, Loader
from batchwire_service.config.dataset import DatasetSettings
from batchwire_service.config.server import Settings
from batchwire_service.datasets.catalog import Catalog
from batchwire_service.storage import places
from batchwire_service.tables.windowed import versions
from support.rows import read_table, save
from support.servers import serve_all
from support.shards import addresses, configure, serve_shards

ROWS = 20_000


def write(path, label=0):
    """All versions have one size, footer and modification time, and differ in a narrow column."""
    labels = (np.arange(ROWS) + label) % 2 == 1
    save(path, {"id": np.arange(ROWS), "label": labels}, compression="none", use_dictionary=False)
    os.utime(path, (1, 1))
    return path


@contextlib.contextmanager
def streamed(path, cache):
    datasets = {"a": DatasetSettings(path=str(path), mode="stream")}
    with contextlib.closing(Catalog(datasets, Settings(cache_dir=cache))) as catalog:
        catalog.prepare_all(lambda _: None)
        yield catalog.ready("a").require()


def first(dataset, column):
    return dataset.table.project([column]).take(np.array([0]))[0][0].as_py()


@pytest.fixture(params=["hashed whole", "sampled", "file://"])
def source(request, tmp_path, monkeypatch):
    """A file, and the dataset path that names it."""
    if request.param == "sampled":
        monkeypatch.setattr(versions, "_HASHED_BYTES", 0)
    path = write(tmp_path / "data/a.parquet")
    return path, path.as_uri() if request.param == "file://" else path


def test_a_streamed_file_that_is_replaced_is_named(source, tmp_path):
    (path, given), cache = source, tmp_path / "cache"
    with streamed(given, cache) as dataset:
        path.chmod(0o400)
        os.link(path, tmp_path / "backup")
        assert first(dataset, "id") == 0
        write(tmp_path / "new.parquet", 1).replace(path)
        with pytest.raises(BatchwireError, match=r"a\.parquet changed"):
            first(dataset, "label")
    with (
        pytest.raises(BatchwireError, match=r"a\.parquet has changed.*delete"),
        streamed(given, cache),
    ):
        pass
    next(cache.glob("*.versions")).unlink()
    with streamed(given, cache) as dataset:
        assert first(dataset, "label") is True


def test_a_faithful_copy_agrees(source, tmp_path):
    (path, given), cache = source, tmp_path / "cache"
    with streamed(given, cache) as original:
        shutil.copy(path, copy := tmp_path / "a.parquet")
    with streamed(copy, cache) as elsewhere:
        copy.replace(path)
    with streamed(given, cache) as in_place:
        assert first(in_place, "label") is False
    assert original.fingerprint == elsewhere.fingerprint == in_place.fingerprint


def test_states_and_replicas_tell_without_the_cache(tmp_path):
    with contextlib.ExitStack() as stack:

        def replica(name, label):
            datasets = {
                "a": {"path": write(tmp_path / name / "a.parquet", label), "mode": "stream"}
            }
            return stack.enter_context(serve_all(tmp_path / name, datasets)).address

        one, copy, other = replica("one", 0), replica("copy", 0), replica("other", 1)
        state = Loader(Dataset([one, copy]), 8).state_dict()
        loader = Loader(Dataset(other), 8)
        with pytest.raises(BatchwireError, match="a file has other bytes"):
            loader.load_state_dict(state)
        with pytest.raises(BatchwireError, match="a file has other bytes"):
            Dataset([one, other])
        # A released state has only the fingerprint.
        loader.load_state_dict(state | {"fingerprint": Dataset(one).fingerprint})


def test_a_streamed_object_that_is_replaced_between_starts(s3, tmp_path):
    for _ in range(2):
        url = s3.upload(write(tmp_path / "a.parquet"), "versions/a.parquet")
        with streamed(url, tmp_path / "cache"):
            pass
    s3.upload(write(tmp_path / "a.parquet", 1), "versions/a.parquet")
    with (
        pytest.raises(BatchwireError, match=r"a\.parquet has changed"),
        streamed(url, tmp_path / "cache"),
    ):
        pass


def test_shards_that_saw_different_versions(s3, tmp_path):
    def publish(label):
        for name in "all/0", "all/1", "own/1", *["own/0"] * (not label):
            write(tmp_path / f"{name}.parquet", label)
        return s3.upload(tmp_path / "all", "shard-versions")

    configure(tmp_path, {"all": tmp_path / "all", "own": tmp_path / "own", "s3": publish(0)})
    with serve_shards(tmp_path, ["0/2"]) as old:
        publish(1)
        with serve_shards(tmp_path, ["1/2"]) as new:
            for name in "all", "s3":
                with pytest.raises(BatchwireError, match=r"different versions.*Restart all"):
                    Dataset(addresses(old + new), name)
            labels = read_table(Dataset(addresses(old + new), "own"))["label"].to_pylist()
            assert labels[::ROWS] == [False, True]


@pytest.mark.parametrize(
    ("one", "other", "is_same"),
    [
        (
            "0:50 / /data rw - nfs4 h:/set rw",
            "0:61 /a\\040b /data/a\\040b rw - nfs4 h:/set rw",
            True,
        ),
        ("8:1 /one /data rw - ext4 /dev/sda1 rw", "8:1 /two /data rw - ext4 /dev/sda1 rw", False),
    ],
)
def test_a_folder_is_known_through_its_mount(tmp_path, one, other, is_same):
    def names(mount):
        (tmp_path / "mounts").write_text(f"1 0 0:1 / / rw - overlay overlay rw\n2 1 {mount}\n")
        return places._in_file_system(Path("/data/a b/train"), "host", tmp_path / "mounts")

    assert (names(one) == names(other)) == is_same
