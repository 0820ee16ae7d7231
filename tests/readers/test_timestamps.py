"""Times never overflow or lose digits: in Parquet's INT96, between files, or under `types`."""

import struct
from datetime import datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchwire import BatchwireError, Dataset
from batchwire_service.core.errors import DataError
from support.rows import as_arrow, contents, public_data, read_table, released_fingerprint, save
from support.servers import serve_all

NS, US = pa.timestamp("ns"), pa.timestamp("us")
LAST, FIRST = datetime(9999, 12, 31, 23, 59, 59, 999_999), datetime(1, 1, 1)
NEAR = datetime(1960, 5, 6, 7, 8, 9, 10)
EPOCH_DAY = 2_440_588


def int96(path, columns, **options):
    return save(path, columns, use_deprecated_int96_timestamps=True, **options)


def stored_as(path, *times):
    """A file with these Julian days and nanoseconds, which pyarrow's writer would never choose."""
    columns = {"id": range(len(times)), "t": pa.array(range(1, len(times) + 1), NS)}
    content = int96(path, columns, compression="none").read_bytes()
    for placeholder, (day, nanoseconds) in enumerate(times, 1):
        old = struct.pack("<qi", placeholder, EPOCH_DAY)
        content = content.replace(old, struct.pack("<qi", nanoseconds, day))
    path.write_bytes(content)
    return path


def ticks(table):
    column = as_arrow(table)["t"]
    return column.type.unit, column.cast(pa.int64()).to_pylist()


def nested():
    return pa.table(
        {
            "t": [NEAR, None, LAST],
            "list": [[FIRST, None], None, []],
            "struct": pa.array(
                [{"far": LAST, "fine": 1}, None, {"far": None, "fine": -1}],
                pa.struct({"far": US, "fine": NS}),
            ),
            "map": pa.array([[("k", LAST)], [], None], pa.map_(pa.string(), US)),
            "zoned": pa.array([LAST, NEAR, None], pa.timestamp("us", "UTC")),
        }
    )


@pytest.mark.parametrize("options", [{}, {"use_dictionary": False, "row_group_size": 1}])
def test_far_dates_at_any_depth(tmp_path, prepared, options):
    table = as_arrow(prepared(int96(tmp_path / "t.parquet", nested(), **options)))
    for name in table.column_names:
        assert table[name].cast(nested()[name].type).equals(nested()[name]), name
    assert table["struct"].type == nested()["struct"].type


def test_a_far_date_in_the_last_file_sets_the_unit_of_every_split(tmp_path, prepared):
    int96(tmp_path / "data/test.parquet", {"t": [NEAR], "near": [NEAR]})
    int96(tmp_path / "data/train.parquet", {"t": [LAST], "near": [NEAR]})
    for split, time in {"test": NEAR, "train": LAST}.items():
        table = prepared(tmp_path / "data", split=split)
        assert table.schema.types == [US, NS]
        assert contents(table)["t"] == [time]


def test_far_dates_in_a_store(tmp_path, prepared, s3):
    padding = [bytes(2**19)] * 2
    path = int96(tmp_path / "t.parquet", {"t": [LAST, FIRST], "x": padding}, compression="none")
    assert contents(prepared(s3.put("int96/t.parquet", path.read_bytes())))["t"] == [LAST, FIRST]


def test_sparks_own_file(prepared):
    assert ticks(
        prepared(public_data("parquet-testing/int96_from_spark.parquet"), rename={"a": "t"})
    ) == (
        "us",
        [
            1704141296123456,
            1704070800000000,
            253402225200000000,
            1735599600000000,
            None,
            9089380393200000000,
        ],
    )


def test_what_fits_nanoseconds_is_as_it_was(tmp_path, prepared):
    values = [-(2**63) + 1, -1, None, 2**63 - 1]
    lists = pa.array([[value] for value in values], pa.list_(NS))
    table = prepared(int96(tmp_path / "t.parquet", {"t": pa.array(values, NS), "list": lists}))
    assert ticks(table) == ("ns", values)
    assert released_fingerprint(table) == "04a6c1a59c45defc8d85254099888fb9"


def test_a_negative_time_of_day(tmp_path, prepared):
    path = stored_as(tmp_path / "t.parquet", (EPOCH_DAY, -1000))
    assert ticks(prepared(path)) == ("ns", [-1000])
    stored_as(path, (EPOCH_DAY, -1000), (EPOCH_DAY + 10**6, 0))
    assert ticks(prepared(path)) == ("us", [-1, 86_400 * 10**12])


def test_a_day_beyond_microseconds(tmp_path, prepared):
    path = stored_as(tmp_path / "t.parquet", (EPOCH_DAY + 10**9, 10**6))
    assert ticks(prepared(path)) == ("ms", [86_400 * 10**12 + 1])


def test_range_and_nanoseconds_together_are_refused(tmp_path, prepared):
    path = stored_as(tmp_path / "t.parquet", (EPOCH_DAY, 1), (EPOCH_DAY + 10**6, 0))
    for settings in ({}, {"types": {"t": "timestamp[us]"}}):
        with pytest.raises(DataError, match=r"'t' .*1970-01-01T00:00:00.000000001 has more digits"):
            prepared(path, **settings)
    assert contents(prepared(path, columns=["id"])) == {"id": [0, 1]}


def test_types_on_far_dates(tmp_path, prepared):
    path = int96(tmp_path / "t.parquet", {"t": [FIRST]})
    assert contents(prepared(path, types={"t": "date"})) == {"t": [FIRST.date()]}
    assert ticks(prepared(path, types={"t": "timestamp[s]"})) == ("s", [-62_135_596_800])
    with pytest.raises(DataError, match=r"Column 't' .* out of bounds"):
        prepared(path, types={"t": "timestamp[ns]"})


def test_stream_mode_asks_for_the_unit(tmp_path):
    path = int96(tmp_path / "t.parquet", nested(), row_group_size=2)
    near = int96(tmp_path / "near.parquet", {"t": pa.array([1, None], NS)})
    typed = {"columns": ["t", "list"], "types": dict.fromkeys(["t", "list"], "timestamp[us]")}
    settings = {
        "plain": {"path": path, "columns": ["t"]},
        "struct": {"path": path, "columns": ["struct"]},
        "typed": {"path": path, **typed},
        "near": {"path": near},
    }
    with serve_all(tmp_path, {n: s | {"mode": "stream"} for n, s in settings.items()}) as server:
        with pytest.raises(BatchwireError, match=r'9999-12-31 .*types = { t = "timestamp\[us\]" }'):
            read_table(Dataset(server.address, "plain"))
        with pytest.raises(BatchwireError, match=r"'struct' .*9999-12-31 .*Leave `mode` out"):
            read_table(Dataset(server.address, "struct"))
        got = read_table(Dataset(server.address, "typed"))
        assert got.to_pydict() == nested().select(["t", "list"]).to_pydict()
        assert read_table(Dataset(server.address, "near")).equals(pq.read_table(near))


@pytest.mark.parametrize("name", ["timestamp", "duration"])
def test_units_that_differ_between_files(tmp_path, prepared, name):
    kind = getattr(pa, name)
    save(tmp_path / "a.arrow", {"t": pa.array([10**11], kind("s"))})
    save(tmp_path / "b.arrow", {"t": pa.array([1000], kind("ns"))})
    with pytest.raises(DataError, match=r"Column 't' in .*a.arrow .* out of bounds.*`types`"):
        prepared(tmp_path)
    assert ticks(prepared(tmp_path, types={"t": f"{name}[us]"})) == ("us", [10**17, 1])
    with pytest.raises(DataError, match=r"Column 't' in .*b.arrow .* lose data"):
        prepared(tmp_path, types={"t": f"{name}[s]"})


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        (pa.array([86_400 * 2**33], pa.timestamp("s")), "date32"),
        (pa.array([86_400 * 2**40], pa.timestamp("s")), "date64"),
        (pa.array([2**62], pa.timestamp("s")), "string"),
        (pa.array([2**31 - 1], pa.date32()), "string"),
        (pa.array([2**31 - 1], pa.date32()), "timestamp[us]"),
        (pa.array(["9999-12-31"]), "timestamp[ns]"),
    ],
)
def test_a_cast_that_overflows_is_refused(tmp_path, prepared, values, kind):
    with pytest.raises(DataError, match=r"Column 't' in .*t.arrow"):
        prepared(save(tmp_path / "t.arrow", {"t": values}), types={"t": kind})
