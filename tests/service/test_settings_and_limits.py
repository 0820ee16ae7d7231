"""The settings that reshape a dataset, and the limits on one."""

import datetime
import errno
import gzip
import hashlib
import itertools
import traceback
import zipfile
from pathlib import Path

import cramjam
import numpy as np
import pyarrow as pa
import pytest

from batchwire import BatchwireError, Dataset, Loader
from batchwire_service.readers.base import MAX_COLUMNS, MAX_DEPTH
from support.rows import contents, public_data, save
from support.servers import FREE_PORTS, get, serve, serve_all

COLUMNS = {
    "a": [1, 300],
    "flat": [[1, 2, 3, 4, 5, 6], None],
    "big": [1e300, 0.5],
    "when": [datetime.datetime(2024, 1, 1, 12), None],
    "word": ["x", "7"],
}


def assert_nothing_is_left(tmp_path):
    assert not list(tmp_path.glob(".cache/*.entry"))


def test_rename_columns_types_and_shape(tmp_path):
    settings = {
        "path": save(tmp_path / "t.parquet", COLUMNS),
        "rename": {"flat": "image", "a": "word", "word": "a"},
        "columns": ["image", "word"],
        "types": {"flat": "uint8", "word": "string"},
        "shape": {"image": [2, 3]},
    }
    with serve_all(tmp_path, {"t": settings}) as server:
        batch = Loader(Dataset(server.address), 2).batch_at(0)
    assert list(batch) == ["image", "image_mask", "word"]
    assert batch["image"].tolist() == [[[1, 2, 3], [4, 5, 6]], [[0, 0, 0], [0, 0, 0]]]
    assert (str(batch["image"].dtype), batch["word"]) == ("torch.uint8", ["1", "300"])


def test_rename_joins_columns_that_files_name_apart(tmp_path, prepared):
    save(tmp_path / "0.parquet", {"lab": [0]})
    save(tmp_path / "1.parquet", {"label": [1]})
    assert contents(prepared(tmp_path, rename={"lab": "label"})) == {"label": [0, 1]}


def test_skipping_every_row_is_an_error(tmp_path, prepared):
    path = save(tmp_path / "t.parquet", {"image": [b"no image"]})
    with pytest.raises(BatchwireError, match=r"Every row of .* is malformed"):
        prepared(path, image=True, rename={"image": "pixels"}, on_error="skip")


def test_types_settles_a_conflict_between_files(tmp_path, prepared):
    save(tmp_path / "0.parquet", {"x": ["a"]})
    save(tmp_path / "1.parquet", {"x": [1]})
    assert contents(prepared(tmp_path, types={"x": "string"})) == {"x": ["a", "1"]}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"types": {"a": "int8"}}, "'a' in .*t.parquet.*300"),
        ({"types": {"a": "bool"}}, "'a' in .*300 does not fit bool"),
        ({"types": {"big": "float32"}}, "'big' in .*does not fit float"),
        ({"types": {"when": "date"}}, "'when' in .*does not fit date32"),
        ({"types": {"when": "time64[us]"}}, "would drop the date"),
        ({"types": {"word": "int64"}}, "'word' in .*'x'"),
        ({"types": {"a": "integer"}}, "'types' of dataset.*such as string"),
        ({"types": {"wrod": "int64"}}, "`types` names no column 'wrod'. Did you mean 'word'"),
        ({"shape": {"flat": [2, 2]}}, "'flat' in .*has 6 values, but its `shape` needs 4"),
        ({"shape": {"a": [1]}}, "`shape` takes a flat list"),
        ({"rename": {"b": "c"}}, "`rename` names no column 'b'"),
        ({"rename": {"a": "word"}}, "two columns named 'word'"),
        ({"encode": ["big"]}, "`encode` takes text"),
        ({"format": "excel"}, "'format' of dataset.*'parquet'"),
    ],
)
def test_a_setting_that_cannot_be_met_is_named(tmp_path, prepared, settings, message):
    with pytest.raises(BatchwireError, match=message):
        prepared(save(tmp_path / "t.parquet", COLUMNS), **settings)
    assert_nothing_is_left(tmp_path)


@pytest.mark.parametrize("name", ["t.parquet", "t.arrow", "t.npy", "t.png"])
def test_the_size_of_a_row(tmp_path, prepared, name):
    path = tmp_path / name
    if name == "t.npy":
        np.save(path, np.zeros((3, 2000), np.uint8))
    elif name == "t.png":
        path.write_bytes(bytes(2000))
    else:
        save(path, {"x": [bytes(900)] * 20 + [bytes(2000), b""]})
    with pytest.raises(BatchwireError, match=rf"{name} has a row of over 1000 B.*`max_row_size`"):
        prepared(path, max_row_size=1000)
    assert_nothing_is_left(tmp_path)
    assert prepared(path, max_row_size=2100).rows


def test_nesting_depth(tmp_path, prepared):
    value = 1
    for _ in range(MAX_DEPTH):
        value = [value]
    assert contents(prepared(save(tmp_path / "t.arrow", {"x": [value]}))) == {"x": [value]}
    with pytest.raises(BatchwireError, match=f"'x' in .*t.arrow is nested over {MAX_DEPTH}"):
        prepared(save(tmp_path / "t.arrow", {"x": [[value]]}))


def test_the_number_of_columns(tmp_path, prepared):
    column = pa.array([1])
    path = save(tmp_path / "t.arrow", {f"c{i}": column for i in range(MAX_COLUMNS + 1)})
    with pytest.raises(BatchwireError, match=r"t.arrow has over 20,000 columns.*`columns`"):
        prepared(path)
    assert contents(prepared(path, columns=["c7"])) == {"c7": [1]}


def test_a_decompression_bomb(tmp_path, prepared):
    (tmp_path / "t.bin.gz").write_bytes(gzip.compress(bytes(2**22)))
    with pytest.raises(
        BatchwireError, match=r"t.bin.gz decompresses to over 1 MiB.*`max_decompressed_size`"
    ):
        prepared(tmp_path, dtype="uint8", max_decompressed_size="1MiB")
    # By default, and from its directory alone: this archive says that it holds 2 GiB.
    with zipfile.ZipFile(tmp_path / "t.npz", "w") as archive:
        archive.writestr("x.npy", b"")
        archive.infolist()[0].file_size = 2**31 - 1
    with pytest.raises(BatchwireError, match=r"t.npz decompresses to over 1 GiB"):
        prepared(tmp_path / "t.npz")
    assert_nothing_is_left(tmp_path)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="there is no /dev/full")
def test_a_full_disk(tmp_path, prepared):
    def fill_the_disk(done):
        for file in tmp_path.glob(".cache/*.entry/*/*"):
            file.unlink()
            file.symlink_to("/dev/full")

    with pytest.raises(BatchwireError, match=r"No space left.*--cache-dir") as caught:
        prepared(save(tmp_path / "t.parquet", {"x": np.arange(10_000)}), progress=fill_the_disk)
    assert caught.value.__cause__.errno == errno.ENOSPC
    assert_nothing_is_left(tmp_path)


def test_a_snappy_stream_that_is_cut_short_too_large_or_interrupted(tmp_path, prepared):
    path, stream = tmp_path / "t.bin.sz", bytes(cramjam.snappy.compress(bytes(2**22)))
    path.write_bytes(stream[:-5])
    with pytest.raises(BatchwireError, match=r"Cannot read .*t.bin.sz"):
        prepared(path, dtype="uint8")
    path.write_bytes(stream)
    with pytest.raises(BatchwireError, match=r"t.bin.sz decompresses to over 1 MiB"):
        prepared(path, dtype="uint8", max_decompressed_size="1MiB")
    calls = itertools.count()

    def stop(done):
        if next(calls) == 3:
            raise InterruptedError(done)

    with pytest.raises(BatchwireError) as caught:
        prepared(path, dtype="uint8", progress=stop)
    assert "_snappy_stream" in "".join(traceback.format_exception(caught.value))
    assert_nothing_is_left(tmp_path)
    assert prepared(path, dtype="uint8").rows == 2**22


def test_sources_are_never_modified_and_may_change_during_an_epoch(tmp_path):
    path = tmp_path / "x.npy"
    np.save(path, np.arange(4_000_000))
    before = hashlib.sha256(path.read_bytes()).digest(), path.stat().st_mtime_ns
    with serve(tmp_path, path, *FREE_PORTS) as server:
        batches = iter(Loader(Dataset(server.address), 100_000, prefetch_bytes=0))
        first = next(batches)
        assert (hashlib.sha256(path.read_bytes()).digest(), path.stat().st_mtime_ns) == before
        path.write_bytes(b"")
        assert np.array_equal(
            np.concatenate([b["x"] for b in [first, *batches]]), np.arange(4_000_000)
        )


def test_skipped_rows_are_counted_and_stay_out_of_vocabularies(tmp_path):
    (tmp_path / "t.csv").write_text("kind,n\na,1\nb,2,extra\nc,3\n")
    settings = {"path": "t.csv", "on_error": "skip", "encode": ["kind"]}
    with serve_all(tmp_path, {"t": settings, "strict": "t.csv"}) as server:
        info = get(server, "/datasets/t").json()
        assert (info["rows"], info["skipped_rows"], info["classes"]) == (2, 1, {"kind": ["a", "c"]})
        assert "t.csv, line 3" in get(server, "/datasets/strict").json()["error"]


def test_penguins_and_banking77_are_served_as_they_are(tmp_path):
    datasets = {
        "penguins": {"path": public_data("penguins"), "encode": ["species"]},
        "train": {"path": public_data("banking77/train.csv"), "encode": ["category"]},
        "test": {"path": public_data("banking77/test.csv"), "encode": ["category"]},
    }
    with serve_all(tmp_path, datasets) as server:
        served = [Dataset(server.address, name) for name in datasets]
    counts = [(len(dataset), *map(len, dataset.classes.values())) for dataset in served]
    assert counts == [(344, 3), (10_003, 77), (3080, 77)]
