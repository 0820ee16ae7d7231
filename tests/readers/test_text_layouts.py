"""Titles, stray cells and whole tables in CSV and JSON."""

import json
import re

import pandas as pd
import pytest

from batchwire_service.core.errors import DataError
from batchwire_service.readers.csv import reader as csv_reader
from batchwire_service.readers.json import reader as json_reader
from support.rows import contents, released_fingerprint

BODY = "id,name,price,count\n1,a,2.5,3\n2,b,3.5,4\n"
FRAME = pd.DataFrame({"x": [1, 2], "y": ["a", "b"]})


@pytest.fixture(params=[None, 16], ids=["one block", "tiny blocks"])
def read(request, prepared, tmp_path, monkeypatch):
    if request.param:
        monkeypatch.setattr(csv_reader, "BLOCK_BYTES", request.param)
        monkeypatch.setattr(csv_reader, "SAMPLE_BYTES", request.param)
        monkeypatch.setattr(json_reader, "BLOCK_BYTES", request.param)
        monkeypatch.setattr(json_reader, "SAMPLE_ROWS", 1)

    def read(text, suffix="csv", **settings):
        (tmp_path / f"a.{suffix}").write_bytes(text.encode())
        return prepared(tmp_path / f"a.{suffix}", **settings)

    return read


def lines(*values):
    return "".join(json.dumps({"x": value}) + "\n" for value in values)


@pytest.mark.parametrize("header", [False, ["a", "b", "c"]])
@pytest.mark.parametrize(
    "text", ["1,,\n2,3,4\n5,6,7\n", "NA,,\n2,3,4\n5,6,7\n", "x,,\ny,3,4\nz,6,7\n"]
)
def test_a_sparse_first_row_is_a_row(read, caplog, text, header):
    assert list(contents(read(text, header=header)).values())[2] == [None, 4, 7]
    assert not caplog.text


@pytest.mark.parametrize(
    ("text", "header"),
    [
        ("Report\n" + BODY, None),
        ("Report,,,\n" + BODY, True),
        ("# Report\n" + BODY, None),
        ("Report\nx,2,3\ny,5,6\n", False),
        ("Report,,\n1,2,3\n4,5,6\n", False),
        ("Report,,\n,,\nx,2,3\ny,5,6\n", False),
    ],
)
def test_a_title_is_logged(read, caplog, text, header):
    assert read(text, header=header).rows == 2
    assert re.search(r"above line [23] of .*a\.csv as a title: .*Report.*`skip_lines`", caplog.text)


@pytest.mark.parametrize("title", ["Details,,Values,", "Details,,,Values", ",,Values,Totals"])
def test_a_header_below_a_row_of_groups(read, title):
    with pytest.raises(DataError, match=r"a\.csv, line 1, .*`skip_lines` to 1.*`header` to true"):
        read(f"{title}\n{BODY}")
    assert contents(read(f"{title}\n{BODY}", skip_lines=1))["price"] == [2.5, 3.5]


def test_a_line_with_gaps_may_be_declared_the_header(read):
    assert read("Details,,Values,\n" + BODY, header=True).rows == 3


def test_a_header_may_leave_a_column_unnamed(read):
    assert contents(read("a,,c\nx,NA,NA\ny,1,2\n"))["column_1"] == [None, 1]


def test_rows_of_empty_fields_are_logged(read, caplog):
    assert read("a,b\n1,2\n\n,\n3,4\n,\n").rows == 2
    assert re.findall(r"only empty fields.*a\.csv, line (\d)", caplog.text) == ["4"]


def test_no_row_is_lost_before_a_line_feed_in_a_file_of_returns(read):
    assert contents(read('a,b\rx,1\r"p\nq",2\ry,3\r')) == {"a": ["x", "p\nq", "y"], "b": [1, 2, 3]}


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
@pytest.mark.parametrize(
    ("cells", "index"),
    [
        (["1.5", "NA", "$12.5", "2", "$3", "4"], 2),
        (["kg", "1.5", "2", "4"], 0),
        (["1.5", "2", "4", "Total"], 3),
        (["1.5", "2,5", "2", "4.0"], 1),
        (["1.5"] * 205 + ["x"], 205),
    ],
)
def test_a_stray_cell_is_named(read, caplog, suffix, cells, index):
    text = "i|x\n" + "".join(f"1|{c}\n" for c in cells) if suffix == "csv" else "\n" + lines(*cells)
    assert contents(read(text, suffix))["x"] == cells
    [message] = caplog.messages
    assert f"{cells[index]!r} in " in message
    assert re.search(rf"'x' is text.*a\.{suffix}, line {index + 2}\..*`types`", message)
    kept = contents(read(text, suffix, types={"x": "float64"}, on_error="skip"))["x"]
    assert set(kept) - {None} <= {1.5, 2, 4}
    caplog.clear()
    read(text, suffix, types={"x": "string"})
    assert not caplog.text


@pytest.mark.parametrize("cells", [["a", "b", "1"], ["007", "008", "9"], ["NA", "x"]])
def test_text_is_not_warned_of(read, caplog, cells):
    read("i,x\n" + "".join(f"1,{cell}\n" for cell in cells))
    read(lines(*cells), "jsonl")
    read(lines("1.5", "2"), "json")
    assert not caplog.text


@pytest.mark.parametrize(
    ("values", "kept"),
    [
        (["n/a", 1.25, 3.5], [1.25, 3.5]),
        ([0, "a", "b"], ["a", "b"]),
        (["", [1], [2]], [[1], [2]]),
        ([{"y": "n/a"}, {"y": 1}, {"y": 2}], [{"y": 1}, {"y": 2}]),
        ([["n/a"], [1], [2]], [[1], [2]]),
        (["a", 1], ["a"]),
        (["a", "b", "c", 1, 2], ["a", "b", "c"]),
    ],
)
def test_skipping_keeps_the_commonest_kind(read, caplog, values, kept):
    table = read(lines(*values), "jsonl", on_error="skip")
    assert (contents(table)["x"], table.skipped) == (kept, len(values) - len(kept))
    assert caplog.text.count("Skipping") == table.skipped


def test_a_row_of_units_is_skipped(read):
    text = '{"a": "kg", "b": "m"}\n{"a": 1, "b": 2}\n{"a": 3, "b": 4}'
    assert contents(read(text, "jsonl", on_error="skip")) == {"a": [1, 3], "b": [2, 4]}


def test_the_error_names_an_odd_first_value(prepared, tmp_path):
    (tmp_path / "a.jsonl").write_text(lines("n/a", 1.25, 3.5))
    with pytest.raises(DataError, match="line 1: the key 'x' has text here but a number in most"):
        prepared(tmp_path / "a.jsonl")


@pytest.mark.parametrize("indent", [0, 2])
@pytest.mark.parametrize("orient", ["columns", "index", "split", "table", "values"])
def test_a_pandas_table_names_orient(read, orient, indent):
    with pytest.raises(DataError, match=r'a\.json.*`orient`.*"records"'):
        read(FRAME.to_json(orient=orient, indent=indent), "json")


@pytest.mark.parametrize("as_lines", [False, True])
def test_pandas_records(read, as_lines):
    text = FRAME.to_json(orient="records", lines=as_lines)
    assert contents(read(text, "json")) == FRAME.to_dict("list")


@pytest.mark.parametrize(
    "frame",
    [
        FRAME.set_index(pd.date_range("2024", periods=2)),
        FRAME.set_index(["x", "y"], drop=False),
        pd.DataFrame({"x": range(30_000)}),
    ],
)
def test_a_pandas_table_with_any_index_of_numbers(read, frame):
    with pytest.raises(DataError, match='`orient` "columns"'):
        read(frame.to_json(date_format="iso"), "json")


@pytest.mark.parametrize(
    ("text", "remedy"),
    [
        (FRAME.assign(z=0).set_index("y").to_json(), "orient"),
        (json.dumps(FRAME.to_dict("list")), "orient"),
        ('{"version": 1, "data": [{"x": 1}, {"x": 2}]}', """jq -c '.["data"][]'"""),
        ('{"questions": [{"x": 1}, {"x": 2}]}', """jq -c '.["questions"][]'"""),
    ],
)
def test_a_table_in_one_object_is_refused(read, text, remedy):
    with pytest.raises(DataError, match=rf"a\.json is one JSON object.*{re.escape(remedy)}"):
        read(text, "json")
    assert read(text, "json", format="jsonl").rows == 1


def test_a_file_for_each_row(tmp_path, prepared, caplog):
    for number in range(4):
        (tmp_path / f"{number}.json").write_text('{"boxes": [{"x": 1}, {"x": 2}]}')
    assert prepared(tmp_path).rows == 4
    assert caplog.text.count("is one JSON object") == 1


def test_rows_may_look_like_pandas_tables(read, caplog):
    assert read('[{"x": {"0": 1}}]', "json").rows == 1
    assert read('{"x": {"0": 1}}\n{"x": {"0": 2}}', "jsonl").rows == 2
    assert not caplog.text


def test_a_row_that_looks_like_a_table_can_be_declared_one(read, tmp_path, prepared):
    table = read('{"x": {"0": 1, "1": 2}}', "json", format="jsonl")
    assert contents(table) == {"x": [{"0": 1, "1": 2}]}
    assert released_fingerprint(prepared(tmp_path, format="jsonl")) == released_fingerprint(table)


def test_quotes_that_are_just_text(read):
    values = ['"Hello there', "plain", 'He said bye"', '"Quoted" start', '"whole"', '"']
    rows = [f"{number}\t{value}\t0\n" for number, value in enumerate(values)]
    assert contents(read("id\ts\ty\n" + "".join(rows), "tsv", quoting=False))["s"] == values
    with pytest.raises(DataError, match=r"line 2: a quote opens.*quoting = false"):
        read("id\ts\ty\n" + "".join(rows[:2]), "tsv")
    paired = "id\ts\ty\n" + "".join(rows[:4])
    with pytest.raises(DataError, match=r"a\.tsv, line 2: quotes join lines.*`quoting`"):
        read(paired, "tsv", on_error="skip")
    assert contents(read(paired, "tsv", quoting=True))["id"] == [0, 3]


def test_a_quoted_value_may_hold_tabs_and_lines(read):
    frame = pd.DataFrame({"id": [1, 2], "s": ["a\tb\nc", "d"], "y": [0, 1]})
    assert contents(read(frame.to_csv(sep="\t", index=False), "tsv")) == frame.to_dict("list")
