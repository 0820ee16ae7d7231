"""Finding files, joining their schemas, and the cache."""

import os
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pytest

from batchwire import BatchwireError, Dataset, Loader
from support.rows import contents, ids, released_fingerprint, save
from support.servers import FREE_PORTS, get, serve


def entries(tmp_path):
    return list((tmp_path / ".cache").glob("*.entry"))


def test_files_are_in_natural_order_and_clutter_is_ignored(tmp_path, prepared):
    names = ["a/part-2.parquet", "a/part-10.arrow", "a2/part-1.parquet", "a10/part-0.parquet"]
    for index, name in enumerate(names):
        save(tmp_path / "data" / name, {"id": [index]})
    for name in ["_SUCCESS", ".part-2.parquet.crc", ".DS_Store", "README.md", "__MACOSX/x.parquet"]:
        (tmp_path / "data" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "data" / name).write_text("clutter")
    (tmp_path / "data/a/loop").symlink_to(tmp_path / "data")
    (tmp_path / "data/0-latest").symlink_to(tmp_path / "data/a10")
    assert contents(prepared(tmp_path / "data")) == {"id": [0, 1, 2, 3]}
    assert contents(prepared(tmp_path / "data/a*/*.parquet")) == {"id": [0, 2, 3]}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_every_kind_of_arrow_file(tmp_path, prepared):
    table = pa.table({"id": [1, 2]})
    pyarrow.feather.write_feather(table, tmp_path / "1.feather", version=1)
    pyarrow.feather.write_feather(table, tmp_path / "2.FEATHER", compression="zstd")
    with pa.ipc.new_stream(tmp_path / "3.stream", table.schema) as stream:
        stream.write(table)
    save(tmp_path / "4.parquet", table).rename(tmp_path / "4")
    assert contents(prepared(tmp_path)) == {"id": [1, 2] * 4}


def test_one_schema_whichever_file_comes_first(tmp_path, prepared):
    a = {"x": pa.array([1], pa.int32()), "l": pa.array([[]]), "s": [{"p": 1}]}
    b = {"s": [{"q": "é"}], "l": [[3]], "x": [2**40], "extra": [0.5]}
    tables = []
    for folder, files in (("ab", [a, b]), ("ba", [b, a])):
        for index, columns in enumerate(files):
            save(tmp_path / folder / f"{index}.parquet", columns)
        tables.append(prepared(tmp_path / folder))
    assert tables[0].schema.equals(tables[1].schema, check_metadata=True)
    assert contents(tables[0]) == {
        "s": [{"p": 1, "q": None}, {"p": None, "q": "é"}],
        "l": [[], [3]],
        "x": [1, 2**40],
        "extra": [None, 0.5],
    }


def test_a_file_with_no_rows_has_no_say_in_the_types(tmp_path, prepared):
    save(tmp_path / "0.parquet", {"x": pa.array([], pa.float64())})
    save(tmp_path / "1.parquet", {"x": [2**60 + 1]})
    assert contents(prepared(tmp_path)) == {"x": [2**60 + 1]}


def test_a_tensor_does_not_merge_with_a_plain_list(tmp_path, prepared):
    save(
        tmp_path / "0.arrow", {"x": pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((1, 2, 3)))}
    )
    save(tmp_path / "1.arrow", {"x": [[1.0] * 6]})
    with pytest.raises(BatchwireError, match=r"'x' is .*tensor.*0.arrow but list.*1.arrow"):
        prepared(tmp_path)


def test_a_damaged_file_with_no_suffix_is_not_passed_over(tmp_path, prepared):
    save(tmp_path / "0.parquet", {"x": [1]}).rename(tmp_path / "part-0")
    (tmp_path / "part-1").touch()
    with pytest.raises(BatchwireError, match="part-1"):
        prepared(tmp_path)


def test_columns_that_do_not_fit_together_are_named(tmp_path, prepared):
    save(tmp_path / "a.parquet", {"x": ["one"], "y": [2**53 + 1], "z": [1]})
    save(tmp_path / "b.parquet", {"x": [2], "y": [0.5], "z": [2]})
    with pytest.raises(
        BatchwireError, match=r"'x' is string in .*a.parquet but int64 in .*b.parquet"
    ):
        prepared(tmp_path)
    with pytest.raises(BatchwireError, match=r"'y' in .*a.parquet.*9007199254740993"):
        prepared(tmp_path, columns=["y"])
    assert contents(prepared(tmp_path, columns=["z"])) == {"z": [1, 2]}


def test_chunks_that_end_at_different_rows_stay_aligned(tmp_path, prepared):
    columns = {
        "a": pa.chunked_array([[0], [1, 2, 3]]),
        "b": pa.chunked_array([["0", "1", "2"], ["3"]]),
    }
    assert contents(prepared(save(tmp_path / "t.arrow", columns))) == {
        "a": [0, 1, 2, 3],
        "b": list("0123"),
    }


def test_encode_refuses_a_value_outside_its_vocabulary(tmp_path, prepared):
    path = save(tmp_path / "t.parquet", {"label": ["b", "a", "c"]})
    assert contents(prepared(path, encode=["label"])) == {"label": [1, 0, 2]}
    with pytest.raises(BatchwireError, match=r"'label' in .*t.parquet.*'c' is not in"):
        prepared(path, encode={"label": ["a", "b"]})


SAMPLE = {
    "id": [1, None, 3],
    "text": ["a", None, "ccc"],
    "list": [[0.5], None, [1.5, None]],
    "box": [{"on": True}, None, {"on": False}],
}


def test_the_released_fingerprint_follows_content_alone(tmp_path, prepared):
    table = pa.table(SAMPLE)
    save(tmp_path / "split/0.arrow", table.slice(0, 1))
    save(tmp_path / "split/1.parquet", table.slice(1), row_group_size=1, compression="gzip")
    # Stored states hold this value, so it may never change.
    for path in (save(tmp_path / "whole.parquet", table), tmp_path / "split"):
        assert released_fingerprint(prepared(path)) == "5de939ce3a127d46a65e57b51eaeb077"
    changes = [
        {"id": [1, 0, 3]},
        {"id": [3, None, 1]},
        {"id": pa.array([1, None, 3], pa.uint64())},
        {"text": ["ac", None, "cc"]},
        {"list": [[0.5], [], [1.5, None]]},
        {"box": [{"off": True}, None, {"off": False}]},
    ]
    others = {
        released_fingerprint(prepared(save(tmp_path / "x.parquet", SAMPLE | change)))
        for change in changes
    }
    assert len(others - {released_fingerprint(prepared(tmp_path / "split"))}) == len(changes)


def test_a_change_rebuilds_the_cache_even_with_the_same_size_and_time(tmp_path, prepared):
    path = save(tmp_path / "t.arrow", {"id": [1, 2]})
    assert [prepared(path).reused for _ in range(2)] == [False, True]
    before = path.stat()
    save(path, {"id": [1, 3]})
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert contents(prepared(path)) == {"id": [1, 3]}
    assert len(entries(tmp_path)) == 1


@pytest.mark.parametrize("damage", ["flip", "truncate", "delete"])
def test_damage_to_any_cache_file_rebuilds_it(tmp_path, prepared, damage):
    path = save(tmp_path / "t.parquet", SAMPLE)
    prepared(path)
    for name in [file.name for file in entries(tmp_path)[0].glob("*/*")]:
        (file,) = entries(tmp_path)[0].glob(f"*/{name}")
        data = file.read_bytes()
        file.unlink()
        if damage != "delete":
            file.write_bytes(data[:-1] + (bytes([data[-1] ^ 1]) if damage == "flip" else b""))
        table = prepared(path)
        assert not table.reused
        assert contents(table) == SAMPLE


def test_a_file_that_changes_while_it_is_read_is_refused(tmp_path, prepared):
    save(tmp_path / "d/0.parquet", {"id": [0]})

    def writer(name):
        return lambda done: done and save(tmp_path / "d" / name, {"id": [1, 2]})

    with pytest.raises(BatchwireError, match=r"0\.parquet changed while it was read"):
        prepared(tmp_path / "d", progress=writer("0.parquet"))
    # One that arrives meanwhile waits for the next start.
    assert contents(prepared(tmp_path / "d", progress=writer("1.parquet"))) == {"id": [1, 2]}


def test_the_cache_limit_evicts_old_entries_or_refuses(tmp_path, prepared):
    a, b = (save(tmp_path / f"{name}.arrow", {"id": np.arange(10_000)}) for name in "ab")
    prepared(a, limit=100_000)
    prepared(b, limit=100_000)
    assert len(entries(tmp_path)) == 1
    with pytest.raises(BatchwireError, match="--cache-limit"):
        prepared(a, limit=50_000)
    assert not entries(tmp_path)


def test_preparing_holds_a_small_part_of_a_huge_row_group(tmp_path, prepared):
    values = pa.FixedSizeListArray.from_arrays(np.random.default_rng(0).random(2**25), 256)
    path = save(tmp_path / "t.parquet", {"x": values}, use_dictionary=False, compression="none")
    before, held = pa.total_allocated_bytes(), []
    prepared(path, progress=lambda _: held.append(pa.total_allocated_bytes() - before))
    assert 0 < max(held) < values.nbytes / 4


def test_deleting_sources_and_cache_does_not_disturb_a_server(tmp_path):
    path = save(tmp_path / "t.parquet", {"id": [1, 2, 3]})
    with serve(tmp_path, path, *FREE_PORTS) as server:
        path.unlink()
        shutil.rmtree(tmp_path / ".cache")
        assert ids(Loader(Dataset(server.address), 2)) == [1, 2, 3]
        assert get(server, "/ready").status_code == 200
