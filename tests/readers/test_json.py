import gzip
import json
import random

import pyarrow as pa
import pytest

from batchwire_service.core.errors import DataError, LimitError
from batchwire_service.readers.base import MAX_COLUMNS, MAX_DEPTH
from batchwire_service.readers.json import inference, reader
from support.random_tables import random_table
from support.rows import as_arrow, contents

ROWS = [
    {"id": 2**53 + 1, "text": 'café "},{" \\', "day": "2024-01-02", "x": [{"a": 1.5}, {"a": 2.0}]},
    {"id": None, "text": "00123", "day": "2024-01-03", "x": []},
]
FORMS = {
    "lines": lambda rows: "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows),
    "array": lambda rows: json.dumps(rows, ensure_ascii=False),
    "pretty": lambda rows: json.dumps(rows, indent=2),
    "flush": lambda rows: json.dumps(rows, indent=0),
    "objects": lambda rows: "".join(json.dumps(row, indent=2) for row in rows),
}
SAVED = {
    "A.JSON": str.encode,
    "bom.json": lambda text: text.encode("utf-8-sig"),
    "utf16.json": lambda text: text.encode("utf-16"),
    "crlf.jsonl": lambda text: text.replace("\n", "\r\n").encode(),
    "blank.jsonl": lambda text: ("\n " + text.replace("\n", " \n\n\t")).encode(),
    "unended.ndjson": lambda text: text.rstrip().encode(),
    "a.jsonl.gz": lambda text: gzip.compress(text.encode()),
    "a.json.zst": lambda text: pa.compress(text.encode(), "zstd", asbytes=True),
}


@pytest.fixture(autouse=True, params=[16, 2**20], ids=["small", "large"])
def blocks(request, monkeypatch):
    """Every result must hold for any block size, and when the sample is one row."""
    monkeypatch.setattr(reader, "BLOCK_BYTES", request.param)
    monkeypatch.setattr(reader, "SAMPLE_ROWS", 1)


@pytest.fixture
def load(prepared, tmp_path):
    def load(*texts, **settings):
        for name, text in zip("abc", texts, strict=False):
            (tmp_path / f"{name}.jsonl").write_text(text, "utf-8")
        return prepared(tmp_path, **settings)

    return load


def column(*values):
    return "".join(f'{{"x": {value}}}\n' for value in values)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", SAVED)
def test_files_as_saved(prepared, tmp_path, form, name):
    (tmp_path / name).write_bytes(SAVED[name](FORMS[form](ROWS)))
    assert as_arrow(prepared(tmp_path / name)).to_pylist() == ROWS


@pytest.mark.parametrize("seed", range(5))
def test_random_schemas_round_trip(load, seed):
    leaves = [pa.int64(), pa.uint64(), pa.float64(), pa.bool_(), pa.string()]
    rows = random_table(random.Random(seed), leaves, [pa.null()], ("list", "struct")).to_pylist()
    tables = [as_arrow(load(FORMS[form](rows))) for form in ("lines", "array", "pretty")]
    assert tables[0].to_pylist() == rows
    assert tables[0] == tables[1] == tables[2]


@pytest.mark.parametrize(
    ("values", "kind", "expected"),
    [
        ([1, 2, 2.5], pa.float64(), [1.0, 2.0, 2.5]),
        (["[]", "[null]", "[3]"], pa.list_(pa.int64()), [[], [None], [3]]),
        (["null", "true"], pa.bool_(), [None, True]),
        ([1, 2**64 - 1], pa.uint64(), [1, 2**64 - 1]),
        (["{}", '{"a": 1}'], pa.struct({"a": pa.int64()}), [{"a": None}, {"a": 1}]),
        ([1, "NaN", "-Infinity", "-0", "1e300"], pa.float64(), [1.0, "nan", "-inf", -0.0, 1e300]),
    ],
)
def test_later_rows_widen_the_type(load, values, kind, expected):
    found = as_arrow(load(column(*values)))["x"]
    assert found.type == kind
    assert repr(found.to_pylist()) == repr(expected).replace("'nan'", "nan").replace(
        "'-inf'", "-inf"
    )


def test_one_schema_for_all_files(load):
    table = load('{"x": [], "y": 1}', "", '{"y": 0.5, "x": [3]}\n{"z": "a"}')
    assert contents(table) == {"x": [[], [3], None], "y": [1, 0.5, None], "z": [None, None, "a"]}


def test_files_without_keys_still_count(load):
    assert contents(load("{}\n{}", "[]", column(1))) == {"x": [None, None, 1]}
    with pytest.raises(DataError, match=r"a\.jsonl, line 1"):
        load("oops")


def test_files_that_disagree_are_both_named(load):
    with pytest.raises(DataError, match=r"string in .*a\.jsonl but int64 in .*b\.jsonl"):
        load(column('"a"'), column(1))


@pytest.mark.parametrize(("last", "passes"), [(2, 3), (2.5, 1 + 3 + 3)])
def test_passes_over_the_files(load, monkeypatch, last, passes):
    calls, pieces = [], reader._File.pieces
    monkeypatch.setattr(reader._File, "pieces", lambda file: calls.append(1) or pieces(file))
    assert contents(load(*[column(1, last)] * 3)) == {"x": [1, last] * 3}
    assert len(calls) == passes


@pytest.mark.parametrize(
    ("good", "bad", "problem"),
    [
        (1, '{"x": 1', "cut short"),
        (1, '{"x":', "cut short"),
        (1, '{"x": "a', "cut short"),
        (1, "{'x': 1}", "not valid JSON"),
        (1, '{"x": 1, "x": 2}', "'x' appears twice"),
        (1, "// note", "'// note' starts no JSON row"),
        (1, "[1]", "must be an object"),
        (1, "null", "must be an object"),
        (1, '{"new": 1, "x": "a"}', "'x' has text here but a number before.*`types`"),
        (1, '{"x": 1, "y": "\\ud800"}', "surrogate"),
        (1, column(2**64), "64 bits.*`types`"),
        (-1, column(2**63), "no one integer type.*`types`"),
        (0.5, column(2**53 + 1), "9007199254740993.*`types`"),
        (2**53 + 1, column(0.5), "9007199254740993.*`types`"),
        (0.5, column("1e999"), "too large"),
        (0.5, column("Inf"), "not valid JSON"),
    ],
)
@pytest.mark.parametrize("layout", ["\n{0}\n{1}\n{0}\n{0}", "[\n {0},\n {1},\n {0},\n {0}\n]"])
def test_a_malformed_row(load, caplog, good, bad, problem, layout):
    text = layout.format(column(good).strip(), bad.strip())
    with pytest.raises(DataError, match=rf"a\.jsonl, line 3: .*{problem}"):
        load(text)
    assert contents(load(text, on_error="skip")) == {"x": [good] * 3}
    assert caplog.text.count("Skipping") == 1


@pytest.mark.parametrize(
    "text",
    [
        '{"x": \n' + column(1, 2.5),
        column(1) + '{"x": 7}{"x\n' + column(2.5),
        column(1, 2.5) + '{"x": 3',
        '[{"x": 1}, {"x": 2.5}, {"x',
        '[{"x": 1}, {"x": 2.5},',
        '{\n "x": 1\n}\n{\n "x": [7\n{\n "x": 2.5\n}',
    ],
)
def test_damage_is_skipped_once(load, caplog, text):
    assert contents(load(text, on_error="skip")) == {"x": [1, 2.5]}
    assert caplog.text.count("Skipping") == 1


def test_rows_are_not_lost_behind_an_open_bracket(load):
    with pytest.raises(DataError, match="cannot be told apart"):
        load('[{"x": 1}, {"x": 2, {"x": 3}, {"x": 4}]', on_error="skip")


def test_one_row_may_list_objects_line_by_line(load):
    assert contents(load('{"x": [\n{"a": 1},\n{"a": 2}\n]}')) == {"x": [[{"a": 1}, {"a": 2}]]}


def test_whole_objects_on_one_line_are_rows(load):
    assert contents(load('{"x": 1}\n{"x": 2}{"x": 3}')) == {"x": [1, 2, 3]}


@pytest.mark.parametrize("text", ["[1, 2]", '["a"]', "[[1], [2]]", "[1]\n[2]", '"a"\n"b"'])
def test_rows_must_be_objects(load, text):
    with pytest.raises(DataError, match="line 1: a row must be an object"):
        load(text)


@pytest.mark.parametrize(
    ("kind", "values", "expected"),
    [
        ("string", ["1.50", '"a"', "true", 2**70], ["1.50", "a", "true", str(2**70)]),
        ("string", ["[1]", '{"a": 1}', "null"], ["[1]", '{"a": 1}', None]),
        ("string", ['[1, "a"]', "[]"], [["1", "a"], []]),
        ("float64", [0.5, 2**53 + 1, '"2"'], [0.5, 2.0**53, 2.0]),
        ("int8", [1, '"2"', 3.0], [1, 2, 3]),
        ("bool", ["true", 0, '"True"'], [True, False, True]),
    ],
)
def test_declared_types(load, kind, values, expected):
    assert contents(load(column(*values), types={"x": kind})) == {"x": expected}


def test_declared_dates_and_misfits(load):
    assert str(contents(load(column('"2024-01-02"'), types={"x": "date"}))["x"][0]) == "2024-01-02"
    with pytest.raises(DataError, match=r"line 2: .*'300'.*int8"):
        load(column(1, 300), types={"x": "int8"})


def test_unwanted_columns_may_hold_anything(load):
    text = column(1, '"a"', 2**70, "[" * 50 + "]" * 50) + '{"x": {}, "y": 1}'
    table = load(text, column("[]"), columns=["z"], rename={"y": "z"})
    assert contents(table) == {"z": [None, None, None, None, 1, None]}


@pytest.mark.parametrize("layout", ['{"x": []}\n{"x": %s}', '[{"x": []},\n{"x": %s}]'])
@pytest.mark.parametrize("depth", [MAX_DEPTH + 1, 100_000])
def test_depth_is_limited(load, monkeypatch, layout, depth):
    # The deepest row still spans hundreds of small blocks.
    monkeypatch.setattr(reader, "BLOCK_BYTES", max(reader.BLOCK_BYTES, depth // 100))
    assert load(layout % ("[" * MAX_DEPTH + "]" * MAX_DEPTH)).rows == 2
    with pytest.raises(LimitError, match=r"line 2: .*nested"):
        load(layout % ("[" * depth + "]" * depth))


@pytest.mark.parametrize("row", ["%s", '{"x": %s}'])
def test_keys_are_limited(load, monkeypatch, row):
    # The real limit takes seconds to reach, so one case does that.
    limit = MAX_COLUMNS if row != "%s" and reader.BLOCK_BYTES > 16 else 200
    for module in reader, inference:
        monkeypatch.setattr(module, "MAX_COLUMNS", limit)
    maps = [{f"{i}-{j}": 1 for j in range(limit // 4)} for i in range(5)]
    with pytest.raises(LimitError, match=r"line 5: .*`columns`"):
        load("\n".join(row % json.dumps(each) for each in maps))


@pytest.mark.parametrize("form", ["lines", "array"])
def test_the_size_limit_is_for_a_row(load, form):
    rows = [{"x": "a" * 100}] * 50
    assert load(FORMS[form](rows), max_row_size=1000).rows == 50
    with pytest.raises(LimitError, match="max_row_size"):
        load(FORMS[form]([*rows, {"x": "a" * 2000}]), max_row_size=1000)
