"""CSV text is served as its writer had it, and records that are no data are not served."""

import csv
from pathlib import Path

import duckdb
import polars as pl
import pyarrow as pa
import pyarrow.csv
import pytest

from batchwire import BatchwireError
from batchwire_service.readers.csv import reader
from support.rows import contents

TEXTS = [" blue", "end ", " ", "a\r\nb", "a\nb", '"hi"', "C:\\dir, x\\", 'a\\"b', "NA", "", None]
TABLE = pa.table({"text": TEXTS, "id": range(len(TEXTS)), "last": TEXTS[::-1]})
SALES = "shop,n,price\na,1,1.5\nb,20,2.25\nc,300,4\n"


@pytest.fixture(params=[None, 9], ids=["one block", "tiny blocks"])
def read(request, tmp_path, prepared, monkeypatch):
    if request.param:
        monkeypatch.setattr(reader, "BLOCK_BYTES", request.param)
        monkeypatch.setattr(reader, "SAMPLE_BYTES", request.param)

    def read(text=None, name="a.csv", **settings):
        if text is not None:
            (tmp_path / name).write_bytes(text.encode())
        return prepared(tmp_path / name, **settings)

    return read


def with_csv(path, **options):
    with Path(path).open("w", newline="") as file:
        rows = (row.values() for row in TABLE.to_pylist())
        csv.writer(file, **options).writerows([TABLE.column_names, *rows])


# Each writer, and whether it tells an empty text from a null.
WRITERS = {
    "pandas": (lambda path: TABLE.to_pandas().to_csv(path, index=False), False),
    "csv": (with_csv, False),
    "csv, all quoted": (lambda path: with_csv(path, quoting=csv.QUOTE_ALL), False),
    "polars": (lambda path: pl.from_arrow(TABLE).write_csv(path), True),
    "duckdb": (lambda path: duckdb.from_arrow(TABLE).write_csv(path), True),
    "pyarrow": (lambda path: pyarrow.csv.write_csv(TABLE, path), True),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_text_comes_back_as_it_was(read, tmp_path, writer):
    write, has_empty = WRITERS[writer]
    write(str(tmp_path / "a.csv"))
    texts = TEXTS if has_empty else [text or None for text in TEXTS]
    found = contents(read())
    assert (found["text"], found["last"]) == (texts, texts[::-1])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('a,b\n"The sky is"," blue"\n', [" blue"]),
        ("a,b\nThe sky is, blue\n", [" blue"]),
        ('a, b\nx, y \nx, " y "\nx, 5" nail\n', ["y", " y ", '5" nail']),
        ("a,n,b\nx, 1, y\n", ["y"]),
        ('"","b","n"\n"1","NA",1\n"2",NA,2\n"3","",3\n"4","x",NA\n', ["NA", None, "", "x"]),
        ("a,b\nx,\\N\ny,NA\n", [None, "NA"]),
        ('a,b\n5" nail,"C:\\dir\\"\nx,"\\\\host\\"\n', ["C:\\dir\\", "\\\\host\\"]),
    ],
)
def test_padding_nulls_and_backslashes(read, text, expected):
    assert contents(read(text))["b"] == expected


# As Spark 4.3 writes each value.
SPARK = {
    'she said "hi" twice': r'"she said \"hi\" twice"',
    'end"': r'"end\""',
    'x", y': r'"x\", y"',
    'a"\nb': '"a\\"\nb"',
    'a\nb "c"': '"a\nb \\"c\\""',
    'a\\"b': r'"a\\\"b"',
    "C:\\dir, x\\": r'"C:\\dir, x\\"',
}


@pytest.mark.parametrize("value", SPARK)
def test_sparks_escapes(read, value):
    text = f"t,id\nC:\\dir\\,0\n{SPARK[value]},1\nplain,2\n"
    name = "a.csv" if '"' in value else f"part-00000-{'0' * 36}-c000.csv"
    with pytest.raises(BatchwireError, match=r"csv, line 3, .*backslash.*`escape`"):
        read(text, name, on_error="skip")
    assert contents(read(name=name, escape=True))["t"] == ["C:\\dir\\", value, "plain"]


def test_a_backslash_before_a_quote_may_be_text(read):
    assert contents(read('id,t\n1,say \\"hi\\"\n', escape=False))["t"] == ['say \\"hi\\"']
    assert contents(read("id,t\n1,\\N\n2,\\nu\n", escape=False))["t"] == ["\\N", "\\nu"]


def test_the_text_format_of_databases(read):
    text = 'id\tt\n1\t"a\\tb\\nc\n2\t\\N\n3\t\\\\N\n4\tx\\\ny\\\tz\n'
    with pytest.raises(BatchwireError, match=r"`escape` to true, and `quoting` to false"):
        read(text.replace('"', ""), "a.tsv")
    table = read(text, "a.tsv", escape=True, quoting=False)
    assert contents(table)["t"] == ['"a\tb\nc', None, "\\N", "x\ny\tz"]
    with pytest.raises(BatchwireError, match="line 7: expected 2 fields"):
        read(text + "5\n", "a.tsv", escape=True, quoting=False)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (SALES + "Total,321,7.75\n", "line 5: .*totals"),
        (SALES + "Grand total:,321,2.58\n,,\n\n", "line 5: .*totals"),
        (SALES + ",321,\n", "line 5: .*totals"),
        (SALES + "Yhteensä,321,7.75\n", "line 5: .*totals"),
        (SALES + "x,Total,7.75\n", "line 5: .*totals"),
        ((SALES + "Summe,321,7.75\n").replace(",", ";").replace(".", ","), "line 5: .*totals"),
        (SALES + "\nSource: our books,,\n", "line 6: .*note"),
        (SALES.replace("b,", "\ufeffshop,n,price\nb,"), "line 3: .*repeats the header"),
        (SALES.replace("a,", ",pieces,EUR\na,"), "line 2: .*units"),
    ],
)
def test_a_record_that_is_no_data_is_malformed(read, text, problem):
    with pytest.raises(BatchwireError, match=problem):
        read(text)
    table = read(on_error="skip")
    assert contents(table) == {"shop": [*"abc"], "n": [1, 20, 300], "price": [1.5, 2.25, 4]}
    assert table.skipped == 1


def test_a_row_that_is_taken_for_no_data_is_served_when_moved_as_advised(read):
    with pytest.raises(BatchwireError, match="move it higher up"):
        read("firm,n\nShell,10\nBP,20\nTotal,30\n")
    assert read("firm,n\nShell,10\nTotal,30\nBP,20\n").rows == 3


def test_totals_of_many_blocks_with_a_note_below(tmp_path, prepared, monkeypatch):
    monkeypatch.setattr(reader, "BLOCK_BYTES", 2**12)
    rows = "".join(f'{i},"two\nlines",{i}\n' for i in range(2000))
    (tmp_path / "a.csv").write_text(f"id,t,n\n{rows}Total,,{sum(range(2000))}\nUnaudited,,\n")
    table = prepared(tmp_path / "a.csv", on_error="skip")
    assert (contents(table)["id"], table.skipped) == (list(range(2000)), 2)


@pytest.mark.parametrize(
    "text",
    [
        SALES + "Total,5,6\n",
        SALES + "d,321,6\n",
        SALES + "d,,\n",
        "t,y\na,0\nb,0\nTotal,0\n",
        "t,y\ngood,1\nbad,0\nall,1\n",
        "id,t\n1,Who?\n2,Why?\n3,Total number of cats?\n",
        "lr,ms\n" + "".join(f"{2**i / 1000},{2**i / 10}\n" for i in range(10)),
        "t,a,b\nx,1,10\ny,2,20\nz,3,30\n",
        "t,a,b\nx,?,?\ny,1,2\ny,2,3\ny,4,4\n",
    ],
)
def test_rows_that_only_resemble_those_are_served(read, text):
    assert read(text).rows == text.count("\n") - 1


def test_lines_that_stray_quotes_join_are_counted_in_the_error(read):
    text = "id|raw|text\n" + "1|a|a\n" * 3 + '2|"Well|"Well\n3|b|b\n4|all."|all."\n'
    with pytest.raises(BatchwireError, match=r"line 5: .* in 3 lines .* quoting = false"):
        read(text)
    assert read(quoting=False).rows == 6
