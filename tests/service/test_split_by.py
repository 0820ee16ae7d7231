"""`split_by`: a row's place in a split comes from its value in a column."""

import datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from batchwire import BatchwireError, Dataset, Loader, Mixture
from batchwire_service.datasets.split_keys import keys
from support.rows import ids, save
from support.servers import get
from support.shards import addresses, configure, serve_shards

ROWS, HALF = 600, (0.0, 0.5)
PATIENTS = [row * 7 % 100 for row in range(ROWS)]
DAY, DAY_KEY = datetime.date(2024, 1, 31), 1706659200 * 10**9
MIDNIGHT = datetime.datetime(2024, 1, 31)
WORD_KEY = 15029658282704229166


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    """A whole server, and two shards whose own files differ in types and classes."""
    folder = tmp_path_factory.mktemp("split_by")
    for file, kind in enumerate([pa.int32(), pa.float64()]):
        rows = range(file * 300, file * 300 + 300)
        columns = {
            "id": rows,
            "patient": pa.array([PATIENTS[row] for row in rows], kind),
            "name": [str(PATIENTS[row]) for row in rows],
            "ward": [f"ward {row // 20}" for row in rows],
            "gaps": [None if row == 450 else str(row) for row in rows],
            "nans": [np.nan if row == 450 else 1.5 for row in rows],
            "input_ids": [[row + 1] * 3 for row in rows],
        }
        save(folder / f"table/{file}.parquet", columns, row_group_size=100)
        own = {"id": rows, "row_id": [0] * 300}
        save(folder / f"own/{file}.parquet", own)
    (folder / "csv").mkdir()
    lines = [f"{row},{patient}" for row, patient in enumerate(PATIENTS)]
    (folder / "csv/0.csv").write_text("\n".join(["id,patient", *lines, f"{ROWS},unknown"]))
    (folder / "csv/1.csv").write_text(f"id,patient\n{ROWS + 1},unknown")
    table = folder / "table"
    shared = {
        "plain": table,
        "coded": {"path": table, "encode": ["name", "ward", "gaps"]},
        "packed": {"path": table, "pack": {"length": 4, "end_token": 0}},
        "csv": folder / "csv",
        "own": folder / "own",
    }
    streamed = {"path": table, "mode": "stream", "window": 2000}
    configure(folder, shared | {"streamed": streamed, "source": {"source": "plainly:rows"}})
    (folder / "plainly.py").write_text("rows = [{'id': row} for row in range(9)]")
    (folder / "shards").mkdir()
    configure(folder / "shards", shared)
    with serve_shards(folder, [None]) as whole, serve_shards(folder / "shards", 2) as shards:
        yield {"whole": whole, "shards": shards}


@pytest.fixture
def connect(servers):
    def connect(name="plain", where="whole", **options):
        return Dataset(addresses(servers[where]), name, **{"columns": ["id"], **options})

    return connect


def members(dataset):
    return ids(Loader(dataset, 1000))


@pytest.fixture
def expected(connect):
    """The rows of the first half by patient. An integer has the place of the row of that number."""
    patients = set(members(connect(split=HALF)))
    return [row for row in range(ROWS) if PATIENTS[row] in patients]


@pytest.mark.parametrize(
    ("key", "value", "kinds"),
    [
        (12, 12, [pa.int8(), pa.uint64(), pa.float32(), pa.float64(), pa.decimal128(38, 0)]),
        (12, Decimal(12), [pa.decimal128(9, 2), pa.decimal256(60, 30)]),
        (12, "12", [pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.binary(2)]),
        (12, " +012.00 ", [pa.string()]),
        (0, -0.0, [pa.float64()]),
        (0, Decimal(0), [pa.decimal128(20, 10)]),
        (1, True, [pa.bool_()]),
        (-1, "-1", [pa.string()]),
        (-1, 2**64 - 1, [pa.uint64()]),
        (-1, str(2**64 - 1), [pa.string()]),
        (2**62 + 1, str(2**62 + 1), [pa.string()]),
        (4609434218613702656, 1.5, [pa.float32(), pa.float64()]),
        (4609434218613702656, "1.50", [pa.string()]),
        (4609434218613702656, Decimal("1.5"), [pa.decimal128(3, 1), pa.decimal128(20, 10)]),
        (0x7FF << 52, np.inf, [pa.float64()]),
        (WORD_KEY, "patient-7", [pa.string(), pa.large_string(), pa.large_binary()]),
        (0x2D06800538D394C2, "", [pa.string()]),
        (DAY_KEY, DAY, [pa.date32(), pa.date64()]),
        (DAY_KEY, MIDNIGHT, [pa.timestamp("s"), pa.timestamp("ns"), pa.timestamp("us", "UTC")]),
        (60 * 10**9, datetime.time(0, 1), [pa.time32("s"), pa.time64("us")]),
        (60 * 10**9, datetime.timedelta(minutes=1), [pa.duration("ms")]),
    ],
)
def test_keys_never_change_and_follow_no_type(key, value, kinds):
    for kind in kinds:
        assert keys(pa.array([value] * 3, kind)[1:]).view(np.uint64).tolist() == [key % 2**64] * 2


def test_words_and_numbers_may_share_a_chunk():
    found = keys(pa.array([b"7", b"patient-7", b"1.5", b"7", b"\xff"])).view(np.uint64)
    assert found[:4].tolist() == [7, WORD_KEY, 4609434218613702656, 7]


def test_equal_values_stay_together_and_ranges_are_each_others_rest(connect, expected):
    rest = members(connect(split=(0.5, 1.0), split_by="patient"))
    assert sorted(expected + rest) == list(range(ROWS))
    assert 200 < len(rest) < 400
    assert not {PATIENTS[row] for row in rest} & {PATIENTS[row] for row in expected}
    assert len(connect(split=(0, 1), split_by="patient")) == ROWS


@pytest.mark.parametrize(
    ("name", "column", "where"),
    [
        *[
            (name, column, where)
            for name, column in [("plain", "patient"), ("coded", "name"), ("csv", "patient")]
            for where in ("whole", "shards")
        ],
        ("plain", "name", "whole"),
        ("streamed", "patient", "whole"),
    ],
)
def test_members_follow_no_type_mode_or_division(connect, expected, name, column, where):
    found = members(connect(name, where, split=HALF, split_by=column))
    assert [row for row in found if row < ROWS] == expected


def test_shards_with_their_own_classes_agree_with_the_text(connect):
    options = {"split": HALF, "split_by": "ward"}
    assert members(connect("coded", "shards", **options)) == members(connect(**options))


@pytest.mark.parametrize("where", ["whole", "shards"])
def test_packing_places_documents(connect, expected, where):
    dataset = connect("packed", where, columns=["input_ids"], split=HALF, split_by="patient")
    tokens = {token for row in ids(Loader(dataset, 1000), "input_ids") for token in row}
    assert sorted(tokens - {0}) == [row + 1 for row in expected]


@pytest.mark.parametrize("where", ["whole", "shards"])
def test_with_filters_draws_and_mixtures(connect, expected, where):
    def half(**options):
        return connect("plain", where, split=HALF, split_by="patient", **options)

    assert members(half(filters=[("id", ">=", 400)])) == [row for row in expected if row >= 400]
    few = half(filters=[("patient", "<", 50)])
    assert members(few) == [row for row in expected if PATIENTS[row] < 50]
    for drawn in (half(weights="id"), half(balance="ward"), Mixture([(half(), 1), (few, 1)])):
        assert set() < set(members(drawn)) <= set(expected)


@pytest.mark.parametrize(
    ("name", "column", "where"),
    [("plain", "gaps", "whole"), ("plain", "nans", "whole"), ("coded", "gaps", "shards")],
)
def test_a_missing_value_is_refused_unless_it_is_filtered_out(connect, name, column, where):
    options = {"split": (0, 1), "split_by": column}
    with pytest.raises(
        BatchwireError, match=rf"Row 450 \(.*\) has a null or NaN .* '{column}'.*filters="
    ):
        connect(name, where, filters=[("id", ">", 310)], **options)
    assert len(connect(name, where, filters=[("id", "!=", 450)], **options)) == ROWS - 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split_by": "patient"}, "split_by='patient' needs a split"),
        ({"split_by": "row_id"}, "split_by='row_id' needs a split"),
        ({"split": HALF, "split_by": ["id"]}, "split_by must be the name"),
        ({"split": HALF, "split_by": ""}, "split_by must be the name"),
        ({"split": (0, 1), "split_by": "patent"}, "no stored column 'patent'. Did you mean"),
        ({"split": HALF, "split_by": "input_ids"}, "single .* 'input_ids' is list"),
        ({"split": HALF, "split_by": "id", "name": "source"}, "split_by reads a stored column"),
    ],
)
def test_a_bad_split_by_is_named(connect, options, message):
    with pytest.raises(BatchwireError, match=message):
        connect(**options)


@pytest.mark.parametrize("name", ["plain", "own", "source"])
def test_row_id_is_the_rule_without_split_by(connect, name):
    without, named = connect(name, split=HALF), connect(name, split=HALF, split_by="row_id")
    assert members(named) == members(without)
    assert Loader(named, 1).state_dict() == Loader(without, 1).state_dict()
    assert named._source.selection.split_by == "row_id"


def test_a_state_and_the_repr_name_the_column(connect):
    dataset = connect(split=HALF, split_by="patient")
    state = Loader(dataset, 1).state_dict()
    assert state["selection"]["split_by"] == "patient"
    assert "split_by='patient'" in repr(dataset)
    with pytest.raises(BatchwireError, match="another selection: it has split_by="):
        Loader(connect(split=HALF, split_by="name"), 1).load_state_dict(state)


def test_the_batch_route_takes_it(servers, expected):
    route = "/datasets/plain/batch?batch_size=600&limit=0&split_by=patient"
    assert get(servers["whole"][0], route + "&split=0,0.5").json()["row_ids"] == expected
    assert "needs a split" in get(servers["whole"][0], route).text
