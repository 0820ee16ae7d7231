import csv
import datetime as dt
import gzip
import random

import pyarrow as pa
import pytest

from batchwire_service.core.errors import DataError, LimitError
from batchwire_service.readers.csv import reader
from support.random_tables import random_table
from support.rows import as_arrow, contents, public_data

CLEAN = "name,n,x\nZoë,1,1.5\nBo,2,-2.25\n"
ROWS = {"name": ["Zoë", "Bo"], "n": [1, 2], "x": [1.5, -2.25]}
DAY = dt.date(2024, 1, 31)


@pytest.fixture(params=[None, 7], ids=["one block", "tiny blocks"])
def read(request, tmp_path, prepared, monkeypatch):
    """Every case must give the same result whatever the size of the blocks and the sample."""
    if request.param:
        monkeypatch.setattr(reader, "BLOCK_BYTES", request.param)
        monkeypatch.setattr(reader, "SAMPLE_BYTES", request.param)

    def read(*texts, suffix=".csv", **settings):
        (tmp_path / "data").mkdir(exist_ok=True)
        for name, text in zip("abc", texts, strict=False):
            data = text.encode() if isinstance(text, str) else text
            (tmp_path / "data" / f"{name}{suffix}").write_bytes(data)
        return prepared(tmp_path / "data", **settings)

    return read


def column(*cells):
    return "i|v\n" + "".join(f"{i}|{cell}\n" for i, cell in enumerate(cells))


@pytest.mark.parametrize(
    "text",
    [
        *(CLEAN.replace(",", mark) for mark in (",", ";", "\t", "|", " , ")),
        *(CLEAN.replace("\n", end) for end in ("\r\n", "\r", "\n\n", "\n,,\n \n", ",,\n")),
        *(CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-32")),
        *(top + CLEAN for top in ("Report\n", "Report,,\n,,\n", "By me, today\n\n", "# a, b\n")),
        CLEAN.replace(",", ";").replace(".", ","),
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.rstrip(),
        ' "name", "n", "x"\n "Zoë" , "1", "1,5"\n"Bo", 2, "-2,25"\n',
        ",name,n,x\n0,Zoë,1,1.5\n1,Bo,2,-2.25\n",
    ],
)
def test_files_as_they_are_saved(read, text):
    assert contents(read(text)) == ROWS


@pytest.mark.parametrize(
    ("suffix", "pack"),
    [
        (".CSV", bytes),
        (".csv.gz", gzip.compress),
        (".tsv.zst", lambda data: pa.compress(data, "zstd", asbytes=True)),
    ],
)
def test_suffixes(read, suffix, pack):
    assert contents(read(pack(CLEAN.encode()), suffix=suffix)) == ROWS


@pytest.mark.parametrize(
    ("cells", "kind", "expected"),
    [
        ([2**53 + 1, ""], "int64", [2**53 + 1, None]),
        ([1, "NA", "null", "#DIV/0!", "+3"], "int64", [1, None, None, None, 3]),
        ([1, 2, 2.5, "1e-05", "inf"], "double", [1, 2, 2.5, 1e-5, float("inf")]),
        (["1,234,567", "1,234", 5], "int64", [1234567, 1234, 5]),
        (["1.234", "1.234,5"], "double", [1234, 1234.5]),
        (["1 234,5", "1'000"], "double", [1234.5, 1000]),
        (["TRUE", "false", "NA"], "bool", [True, False, None]),
        (["", ""], "null", [None, None]),
        (["a", "null", "NA", ""], "string", ["a", "null", "NA", None]),
        (['5" nail', '"a\nb ""c"""', '"Hi" all'], "string", ['5" nail', 'a\nb "c"', '"Hi" all']),
        (
            ["2024-01-31 00:00:00", "1960-01-31T00:00:01.25"],
            "timestamp[us]",
            [dt.datetime(2024, 1, 31), dt.datetime(1960, 1, 31, 0, 0, 1, 250000)],
        ),
        (["2024-01-31", "NA"], "date32[day]", [DAY, None]),
        (["2024/01/31", "31 Jan 2024", "Jan 31, 2024", "1/31/2024"], "date32[day]", [DAY] * 4),
        (["01.02.2024", "31.01.2024"], "date32[day]", [dt.date(2024, 2, 1), DAY]),
        (
            ["2024-01-31", "1/31/2024 1:05 PM"],
            "timestamp[us]",
            [dt.datetime(2024, 1, 31), dt.datetime(2024, 1, 31, 13, 5)],
        ),
        (
            ["2024-01-31T01:00:00.5+01:00"],
            "timestamp[us, tz=UTC]",
            [dt.datetime(2024, 1, 31, 0, 0, 0, 500000, dt.UTC)],
        ),
    ],
)
def test_types(read, cells, kind, expected):
    values = as_arrow(read(column(*cells)))["v"]
    assert (str(values.type), values.to_pylist()) == (kind, expected)


@pytest.mark.parametrize(
    "cells",
    [
        *([1, 2, odd] for odd in ("00123", "-01", "0x1F", 2**63, "true")),
        *([1.5, 2, odd] for odd in ("007", 2**53 + 1, "+4930123456", "1e999", "nan(1)", "1,5")),
        [2**53 + 1, 2, 0.5],
        ["2024-01-31", "2024-02-30"],
        ["10.100.200.123"],
    ],
)
def test_what_a_number_would_change_stays_text(read, cells):
    assert contents(read(column(*cells)))["v"] == list(map(str, cells))


def test_a_late_fraction_makes_all_rows_float(tmp_path, prepared):
    (tmp_path / "a.csv").write_text("v\n" + "12345\n" * 899_999 + "2.5\n7\n")
    values = as_arrow(prepared(tmp_path / "a.csv"))["v"]
    assert (values.type, len(values)) == (pa.float64(), 900_001)
    assert values[-3:].to_pylist() == [12345, 2.5, 7]


def test_a_clean_file_takes_one_pass(read, monkeypatch):
    monkeypatch.delattr(reader.Csv, "_survey")
    assert contents(read(CLEAN)) == ROWS


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["v\n123\n", "v\n00123\n"], {"v": ["123", "00123"]}),
        (["v\n1\n", "v\nNA\n", "v\n2.5\n"], {"v": [1, None, 2.5]}),
        (["a,b\n1,2\n", "b;a\n3;4\n"], {"a": [1, 4], "b": [2, 3]}),
        (["", "a,b\n", "a,b\n1,2\n"], {"a": [1], "b": [2]}),
        (["v\nwords\nmore words\n1\n", "v\n2\n"], {"v": ["words", "more words", "1", "2"]}),
        (["a,b\n"], {"a": [], "b": []}),
        (['v\nup, down\nleft\n\n""\nright\n'], {"v": ["up, down", "left", None, "right"]}),
        (["v\n1,5\n2,25\n"], {"v": [1.5, 2.25]}),
        (["a;b\n1.234;0,5\n"], {"a": [1234], "b": [0.5]}),
    ],
)
def test_whole_datasets(read, texts, expected):
    assert contents(read(*texts)) == expected


def test_words_and_numbers_conflict(read):
    with pytest.raises(DataError, match=r"'v' is string in .*a.csv but int64 in .*b.csv"):
        read(column("x"), column("", "", 1))
    assert contents(read(types={"v": "string"}))["v"] == ["x", None, None, "1"]
    assert contents(read(columns=["i"])) == {"i": [0, 0, 1, 2]}


@pytest.mark.parametrize(
    ("text", "setting", "value", "expected"),
    [
        (column("01/02/2024"), "day_first", True, {"i": [0], "v": [dt.date(2024, 2, 1)]}),
        (column("01/02/2024"), "day_first", False, {"i": [0], "v": [dt.date(2024, 1, 2)]}),
        (column("1,234"), "decimal", ",", {"i": [0], "v": [1.234]}),
        (column("1,234"), "decimal", ".", {"i": [0], "v": [1234]}),
        ("1,2\n3,4\n", "header", False, {"column_0": [1, 3], "column_1": [2, 4]}),
        ("1,2\n3,4\n", "header", True, {"1": [3], "2": [4]}),
        ("x,2\ny,4\n", "header", ["a", "b"], {"a": ["x", "y"], "b": [2, 4]}),
    ],
)
def test_a_setting_decides_what_is_ambiguous(read, text, setting, value, expected):
    with pytest.raises(DataError, match=rf"a\.csv.*`{setting}`"):
        read(text)
    assert contents(read(**{setting: value})) == expected


def test_unwanted_columns_are_not_judged(read):
    assert contents(read(column("01/02/2024"), columns=["i"])) == {"i": [0]}


def test_layout_settings(read):
    text = "x:y\nname:n\nЖ:1\n".encode("cp1251")
    table = read(text, encoding="cp1251", delimiter=":", skip_lines=1)
    assert contents(table) == {"name": ["Ж"], "n": [1]}


def test_declared_types(read):
    types = {"a": "string", "b": "int8", "c": "bool", "d": "float32"}
    table = read("a,b,c,d\n 1.50,007,yes,2\n", types=types)
    assert contents(table) == {"a": [" 1.50"], "b": [7], "c": [True], "d": [2.0]}


@pytest.mark.parametrize("kind", ["int16", "int64"])
@pytest.mark.parametrize("row", ["x", "x,1,2", '"x,1', "x,one", "x,0x1F", f"x,{2**70}"])
def test_malformed_rows(read, caplog, row, kind):
    text = f'Title\na,b\n"p\nq",1\n\n{row}\n"r",2\ns,3\nt,4\n'
    with pytest.raises(DataError, match=r"a\.csv, line 6: "):
        read(text, types={"b": kind})
    table = read(types={"b": kind}, on_error="skip")
    assert contents(table) == {"a": ["p\nq", "r", "s", "t"], "b": [1, 2, 3, 4]}
    assert table.skipped == 1
    assert caplog.text.count("line 6") == 1


def test_a_row_is_skipped_once_although_the_schema_is_revised(read, caplog):
    table = read("a,b\n1,2\n3\n" + "4,5\n" * 9 + "6,0.5\n", on_error="skip")
    assert (table.rows, table.skipped, caplog.text.count("line 3")) == (11, 1, 1)


def test_a_value_beyond_its_declared_type(read):
    with pytest.raises(DataError, match="line 3: '300' in column 'v' is not int8"):
        read(column(1, 300), types={"v": "int8"})


@pytest.mark.parametrize("rows", [2, 200_000])
def test_an_unclosed_quote_in_the_header(tmp_path, prepared, rows):
    (tmp_path / "a.csv").write_text('a,"b\n' + "x,y\n" * rows)
    with pytest.raises(DataError, match="line 1: a quote in the header does not close"):
        prepared(tmp_path / "a.csv", on_error="skip")


def test_limits(read):
    with pytest.raises(LimitError, match=r"line 3, where a quote opens"):
        read('a,b\n1,2\n"3,4\n' + "5,6\n" * 100, max_row_size=100)
    with pytest.raises(LimitError, match="over 20,000 columns"):
        read("a," * 20_001 + "\n")


@pytest.mark.parametrize("seed", range(12))
def test_random_tables_round_trip(tmp_path, prepared, monkeypatch, seed):
    chance = random.Random(seed)
    monkeypatch.setattr(reader, "BLOCK_BYTES", chance.choice([200, 2**20]))
    monkeypatch.setattr(reader, "SAMPLE_BYTES", chance.choice([20, 2**20]))
    leaves = [pa.int64(), pa.uint16(), pa.float64(), pa.bool_(), pa.string()]
    table = random_table(chance, leaves, [pa.date32(), pa.timestamp("us", "UTC")], nests=())
    table = table.append_column("id", pa.array(range(len(table))))
    with (tmp_path / "a.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, delimiter=chance.choice(",;\t|"))
        writer.writerows([table.column_names, *(row.values() for row in table.to_pylist())])
    assert contents(prepared(tmp_path / "a.csv")) == table.to_pydict()


def test_penguins(prepared):
    table = as_arrow(prepared(public_data("penguins/penguins.csv")))
    assert len(table) == 344
    assert (table["body_mass_g"].type, table["body_mass_g"].null_count) == (pa.int64(), 2)


@pytest.mark.parametrize(("name", "rows"), [("train", 10_003), ("test", 3_080)])
def test_banking77(prepared, name, rows):
    labels = contents(prepared(public_data(f"banking77/{name}.csv")))["category"]
    assert (len(labels), len(set(labels))) == (rows, 77)
