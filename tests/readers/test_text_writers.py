"""Every column type of polars, pandas, DuckDB and `datasets`, as each writes it to text."""

import csv
import datetime as dt
import json
from decimal import Decimal

import datasets
import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from batchwire_service.core.errors import DataError
from support.rows import as_arrow, contents

DAY, MOMENT = dt.date(2024, 1, 31), dt.datetime(2024, 1, 31, 13, 5, 7, 250000)
ZONED = MOMENT.replace(tzinfo=dt.UTC)
TEXT = 'Zoë, "said"\nso'
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FORMS = ["csv", "json", "jsonl"]


def check(prepared, path, expected, **settings):
    """`expected` has the values that must come typed. All others must be just as written."""
    found = contents(prepared(path, **settings))
    text = path.read_text("utf-8")
    if path.suffix == ".csv":
        rows = list(csv.DictReader(text.splitlines(keepends=True)))
        rows = [{name: cell or None for name, cell in row.items()} for row in rows]
    else:
        rows = json.loads(text) if text[0] == "[" else map(json.loads, text.splitlines())
    written = pa.Table.from_pylist([{k: row[k] for k in row.keys() - expected} for row in rows])
    wanted = written.to_pydict() | expected
    assert found.keys() == wanted.keys()
    for name, values in wanted.items():
        assert (name, comparable(found[name])) == (name, comparable(values))


def comparable(values):
    """Tells 1 from 1.0 and True, and takes NaN for NaN."""
    return [v.isoformat() if isinstance(v, dt.datetime) else repr(v) for v in values]


def with_null(values):
    return {name: [value, None] for name, value in values.items()}


@pytest.mark.parametrize("form", FORMS)
def test_polars(prepared, tmp_path, form):
    columns = {name: (7, getattr(pl, name.title().replace("Ui", "UI"))) for name in INTEGERS}
    columns |= {"int128": (7, pl.Int128), "uint128": (7, pl.UInt128), "bool": (True, pl.Boolean)}
    columns |= {f"float{n}": (1.5, getattr(pl, f"Float{n}")) for n in (16, 32, 64)}
    columns |= {"text": (TEXT, pl.String), "null": (None, pl.Null)}
    columns |= {"category": ("a", pl.Categorical), "enum": ("a", pl.Enum(["a"]))}
    expected = {name: value for name, (value, _) in columns.items()}
    times = {unit: (MOMENT, pl.Datetime(unit)) for unit in ("ms", "us", "ns")}
    times |= {"date": (DAY, pl.Date), "zoned": (ZONED, pl.Datetime("us", "Asia/Kolkata"))}
    columns |= times | {"time": (MOMENT.time(), pl.Time)}
    columns |= {"decimal": (Decimal("1.25"), pl.Decimal(9, 2))}
    if form == "csv":
        expected |= {name: value for name, (value, _) in times.items()} | {"decimal": 1.25}
    else:
        columns |= {"duration": (dt.timedelta(1), pl.Duration), "list": ([1], pl.List(pl.Int8))}
        columns |= {"array": ([1, 2], pl.Array(pl.Int8, 2))}
        columns |= {"struct": ({"a": 1}, pl.Struct({"a": pl.Int8}))}
    frame = pl.DataFrame([pl.Series(n, [v, None], t) for n, (v, t) in columns.items()])
    write = {"csv": "write_csv", "json": "write_json", "jsonl": "write_ndjson"}[form]
    getattr(frame.with_row_index(), write)(path := tmp_path / f"a.{form}")
    check(prepared, path, with_null(expected) | {"index": [0, 1]})


@pytest.mark.parametrize("form", FORMS)
def test_pandas(prepared, tmp_path, form):
    columns = {name: (7, name.title().replace("Ui", "UI")) for name in INTEGERS}
    columns |= {name: (1.5, name) for name in ("float16", "float32", "float64", "Float64")}
    columns |= {name: (TEXT, name) for name in ("str", "string", "object", "category")}
    columns |= {"boolean": (True, "boolean"), "arrow": (7, "int64[pyarrow]")}
    columns |= {"sparse": (1.5, "Sparse[float64]")}
    expected = {name: value for name, (value, _) in columns.items()}
    times = {unit: (MOMENT, f"datetime64[{unit}]") for unit in ("ms", "us", "ns")}
    times |= {"zoned": (ZONED, "datetime64[us, Asia/Kolkata]")}
    times |= {"s": (MOMENT.replace(microsecond=0), "datetime64[s]"), "date": (DAY, "object")}
    columns |= times | {"duration": (dt.timedelta(1), "timedelta64[us]")}
    columns |= {"time": (MOMENT.time(), "object"), "bytes": (b"ab", "object")}
    columns |= {"list": ([1], "object"), "dict": ({"a": 1}, "object")}
    columns |= {"period": ("2024Q1", "period[Q]"), "interval": (pd.Interval(0, 1), "interval")}
    frame = pd.DataFrame({n: pd.Series([v, None], dtype=t) for n, (v, t) in columns.items()})
    plain = {f"numpy {name}": [0, 7] for name in INTEGERS} | {"numpy bool": [False, True]}
    for name, values in plain.items():
        frame[name] = np.array(values, name.removeprefix("numpy "))
    path = tmp_path / f"a.{form}"
    if form == "csv":
        frame.assign(complex=[1j, 2j]).to_csv(path, index=False)
        expected |= {name: value for name, (value, _) in times.items()}
    else:
        options = {"lines": form == "jsonl", "date_format": "iso", "default_handler": str}
        frame.to_json(path, orient="records", **options)
    check(prepared, path, with_null(expected) | plain)


@pytest.mark.parametrize("form", FORMS)
def test_duckdb(prepared, tmp_path, form):
    """Its own table of each type's least and greatest value, and ordinary dates beside them."""
    database = duckdb.connect(config={"autoinstall_known_extensions": False})
    times = {"date": DAY, "timestamp": MOMENT, "timestamp_ms": MOMENT, "timestamp_ns": MOMENT}
    times |= {"timestamp_s": MOMENT.replace(microsecond=0), "timestamptz": ZONED}
    usual = ", ".join(f"'{value}'::{kind} as usual_{kind}" for kind, value in times.items())
    database.sql(f"create table t as select *, {usual} from test_all_types()")
    path = tmp_path / f"a.{form}"
    options = {"csv": "format csv", "json": "format json, array true", "jsonl": "format json"}
    database.sql(f"copy t to '{path}' ({options[form]})")

    def select(names, expression):
        query = "select " + expression + " from t"
        return {n: [row[0] for row in database.sql(query.format(n)).fetchall()] for n in names}

    exact = ["bool", "tinyint", "smallint", "int", "bigint", "utinyint", "usmallint", "uint"]
    expected = select(exact, '"{}"')
    if form == "csv":
        reals = ["float", "double", "dec_4_1", "dec_9_4", "dec_18_6", "dec38_10"]
        expected |= select(reals, '"{}"::varchar::double')
        expected |= {f"usual_{kind}": [value] * 3 for kind, value in times.items()}
        check(prepared, path, expected)
        return
    with pytest.raises(DataError, match=r"'hugeint' .* does not fit 64 bits.*`types`"):
        prepared(path)
    huge = ["hugeint", "uhugeint", "bignum"]
    expected |= select(huge, '"{}"::varchar') | select(["ubigint"], '"{}"')
    expected["tuple"] = [[None, None], ["42", "🦆" * 6], None]
    check(prepared, path, expected, types=dict.fromkeys([*huge, "tuple"], "string"))


@pytest.mark.filterwarnings("ignore:.*epoch.*", "ignore:__array__ implementation")
@pytest.mark.parametrize("form", FORMS)
def test_datasets(prepared, tmp_path, form):
    value = datasets.Value
    columns = {name: (7, value(name)) for name in INTEGERS}
    columns |= {f"float{bits}": (1.5, value(f"float{bits}")) for bits in (16, 32, 64)}
    columns |= {name: (TEXT, value(name)) for name in ("string", "large_string", "string_view")}
    columns |= {"bool": (True, value("bool")), "null": (None, value("null"))}
    columns |= {"label": (1, datasets.ClassLabel(names=["a", "b"]))}
    expected = {name: given for name, (given, _) in columns.items()}
    times = {name: (DAY, value(name)) for name in ("date32", "date64")}
    times |= {unit: (MOMENT, value(f"timestamp[{unit}]")) for unit in ("ms", "us", "ns")}
    times |= {"zoned": (ZONED, value("timestamp[us, tz=UTC]"))}
    columns |= times | {name: (b"ab", value(name)) for name in ("binary", "large_binary")}
    columns |= {name: (dt.time(13, 5), value(name)) for name in ("time32[s]", "time64[us]")}
    columns |= {"duration": (dt.timedelta(1), value("duration[s]"))}
    decimals = {f"decimal{bits}": f"decimal{bits}(9, 2)" for bits in (128, 256)}
    columns |= {name: (Decimal("1.25"), value(kind)) for name, kind in decimals.items()}
    columns |= {
        "list": ([1, 2], datasets.List(value("int8"))),
        "large_list": ([1, 2], datasets.LargeList(value("int8"))),
        "fixed_list": ([1, 2], datasets.List(value("int8"), 2)),
        "struct": ({"a": 1}, {"a": value("int8")}),
        "array": ([[1, 2]], datasets.Array2D((1, 2), "int8")),
        "translation": ({"de": "ja", "en": "yes"}, datasets.Translation(["de", "en"])),
        "image": ({"bytes": None, "path": "a.png"}, datasets.Image(decode=False)),
    }
    features = datasets.Features({name: kind for name, (_, kind) in columns.items()})
    rows = datasets.Dataset.from_dict({n: [v, v] for n, (v, _) in columns.items()}, features)
    path = tmp_path / f"a.{form}"
    if form == "csv":
        rows.to_csv(path)
        expected |= {n: given for n, (given, _) in times.items()} | dict.fromkeys(decimals, 1.25)
    else:
        rows.to_json(path, lines=form == "jsonl")
    check(prepared, path, {name: [given] * 2 for name, given in expected.items()})


def test_types_brings_back_what_text_does_not_keep(prepared, tmp_path):
    frame = pl.DataFrame({"big": pl.Series([2**64 - 1], dtype=pl.UInt64), "day": [DAY]})
    frame.write_csv(tmp_path / "a.csv")
    frame.write_ndjson(tmp_path / "a.jsonl")
    for name in ("a.csv", "a.jsonl"):
        table = prepared(tmp_path / name, types={"big": "uint64", "day": "date"})
        assert as_arrow(table) == frame.to_arrow()
