"""A column of every type that polars, pandas, DuckDB and `datasets` have, and what it holds.

Each case has two values and then a null. It gives the writer's input, and the values that a trainer
gets, which are spelled out here and owe nothing to pyarrow's reading of the file.
"""

import datetime as dt
import struct
from decimal import Decimal as D
from uuid import UUID

import datasets
import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa

DAY, NOON = dt.date(2024, 2, 29), dt.datetime(2024, 2, 29, 12)
DAYS = 19_782
SECONDS = DAYS * 86_400 + 12 * 3600
EPOCH = dt.datetime(1970, 1, 1)
PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
ID = UUID("12345678-1234-5678-1234-567812345678")
INTEGERS = {
    name: [int(np.iinfo(name).min), int(np.iinfo(name).max)]
    for name in (f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
}
FLOATS = [-1.5, float("inf")]
TEXT, BYTES = ["", "é, and too long for a view to inline"], [b"", b"\0\xff" * 9]
GRID = [[[1, 2, 3], [4, 5, 6]], [[7, 8, 9], [10, 11, 12]]]
SMALL, WIDE = [D("-1.25"), D("99.99")], [D("-" + "9" * 28 + "." + "1" * 10), D(0)]
PAIRS = {"keys": [["a", "b"], [], None], "values": [[1, None], [], None]}


def capital(name):
    return name.capitalize().replace("Uint", "UInt")


def with_null(values):
    """A dict, for a struct or map, has its nulls already."""
    return values if isinstance(values, dict) else [*values, None]


def polars_files(folder):
    cases = {name: (getattr(pl, capital(name)), v) for name, v in INTEGERS.items()}
    cases |= {f"float{n}": (getattr(pl, f"Float{n}"), FLOATS) for n in (16, 32, 64)}
    for unit in ("ms", "us", "ns"):
        ticks = PER_SECOND[unit]
        cases[f"datetime {unit}"] = pl.Datetime(unit), [NOON, EPOCH], [SECONDS * ticks, 0]
        cases[f"duration {unit}"] = pl.Duration(unit), [dt.timedelta(0, -1), None], [-ticks, None]
    zoned = [NOON.replace(tzinfo=dt.UTC), None]
    cases |= {
        "bool": (pl.Boolean, [True, False]),
        "string": (pl.String, TEXT),
        "binary": (pl.Binary, BYTES),
        "decimal": (pl.Decimal(4, 2), SMALL, [-1.25, 99.99]),
        "wide decimal": (pl.Decimal(38, 10), WIDE),
        "date": (pl.Date, [DAY, dt.date(1, 1, 1)], [DAYS, -719_162]),
        "time": (pl.Time, [dt.time(0), dt.time(0, 0, 1)], [0, 10**9]),
        "zoned": (pl.Datetime("ms", "Asia/Tokyo"), zoned, [SECONDS * 1000, None]),
        "categorical": (pl.Categorical, TEXT),
        "enum": (pl.Enum(["z", *TEXT]), TEXT),
        "null": (pl.Null, [None, None]),
        "list": (pl.List(pl.Int32), [[1, None, 3], []]),
        "categories": (pl.List(pl.Categorical), [TEXT, [None]]),
        "array": (pl.Array(pl.Int16, (2, 3)), GRID),
        "text array": (pl.Array(pl.String, 2), [TEXT, ["a", None]]),
        "struct": (
            pl.Struct({"a": pl.Int8, "b": pl.String}),
            [{"a": 1, "b": None}, {"a": None, "b": "x"}],
            {"a": [1, None, None], "b": [None, "x", None]},
        ),
        "map": (pl.Map(pl.String, pl.Int8), [{"a": 1, "b": None}, {}], PAIRS),
    }
    frame = pl.DataFrame([pl.Series(n, [*c[1], None], c[0]) for n, c in cases.items()])
    frame = frame.with_columns(extension=pl.col("int8").ext.to(pl.Extension("my.type", pl.Int8)))
    expected = {name: with_null(case[-1]) for name, case in cases.items()}
    expected["extension"] = expected["int8"]
    writers = {
        "polars.parquet": frame.write_parquet,
        "polars.arrow": frame.write_ipc,
        "polars.arrows": frame.write_ipc_stream,
        "polars zstd.arrow": lambda path: frame.write_ipc(path, compression="zstd"),
        "polars old.arrow": lambda p: frame.write_ipc(p, compat_level=pl.CompatLevel.oldest()),
    }
    for name, write in writers.items():
        write(folder / name)
        yield name, expected


def pandas_files(folder):
    cases = {name: (capital(name), values) for name, values in INTEGERS.items()}
    cases |= {kind: (kind, FLOATS) for kind in ("float16", "float32", "Float32", "Float64")}
    for unit, ticks in PER_SECOND.items():
        cases[f"datetime {unit}"] = f"datetime64[{unit}]", [NOON, EPOCH], [SECONDS * ticks, 0]
        cases[f"delta {unit}"] = f"timedelta64[{unit}]", [dt.timedelta(0, -1), None], [-ticks, None]
    spans = [pd.Interval(0.0, 1.5), pd.Interval(1.5, 2.0)]
    ends = {"left": [0, 1.5, None], "right": [1.5, 2, None]}
    cases |= {
        "boolean": ("boolean", [True, False]),
        "str": ("str", TEXT),
        "string": ("string[python]", TEXT),
        "category": ("category", TEXT),
        "number category": (pd.CategoricalDtype([30, 20, 10], ordered=True), [10, 30]),
        "zoned": ("datetime64[ms, Asia/Tokyo]", [NOON, None], [(SECONDS - 9 * 3600) * 1000, None]),
        "period": ("period[M]", ["1970-01", "2024-02"], [0, 54 * 12 + 1]),
        "interval": ("interval[float64, right]", spans, ends),
        "bytes": (object, BYTES),
        "decimal": (object, WIDE),
        "date": (object, [DAY, None], [DAYS, None]),
        "time": (object, [dt.time(0), dt.time(0, 0, 1)], [0, 10**6]),
        "none": (object, [None, None]),
        "arrays": (object, [np.arange(3), np.arange(1)], [[0, 1, 2], [0]]),
        "dict": (object, [{"a": 1}, {"b": "x"}], {"a": [1, None, None], "b": [None, "x", None]}),
        "map": (pd.ArrowDtype(pa.map_(pa.string(), pa.int8())), [{"a": 1, "b": None}, {}], PAIRS),
        "view": (pd.ArrowDtype(pa.string_view()), TEXT),
    }
    frame = pd.DataFrame({n: pd.Series([*c[1], None], dtype=c[0]) for n, c in cases.items()})
    expected = {name: with_null(case[-1]) for name, case in cases.items()}
    frame.index = pd.MultiIndex.from_arrays([["a", "a", "b"], [5, 6, 7]], names=["key", None])
    expected |= {"key": ["a", "a", "b"], "__index_level_1__": [5, 6, 7]}
    frame.to_feather(folder / "pandas.feather")
    yield "pandas.feather", expected
    frame.to_parquet(folder / "pandas.parquet")
    # Parquet has no timestamps in seconds.
    yield "pandas.parquet", expected | {"datetime s": expected["datetime ms"]}
    levels = pd.DataFrame({("a", "x"): [1, 2, 3], ("a", "y"): [True, False, True]})
    levels.to_parquet(folder / "pandas levels.parquet")
    yield "pandas levels.parquet", {"('a', 'x')": [1, 2, 3], "('a', 'y')": [True, False, True]}


def duckdb_files(folder):
    names = "TINYINT SMALLINT INTEGER BIGINT UTINYINT USMALLINT UINTEGER UBIGINT".split()  # noqa: SIM905
    cases = {
        n: (f"'{v[0]}'", f"'{v[1]}'", v) for n, v in zip(names, INTEGERS.values(), strict=True)
    }
    for kind, unit in {"": "us", "_S": "s", "_MS": "ms", "_NS": "ns", "TZ": "us"}.items():
        cases[f"TIMESTAMP{kind}"] = f"'{NOON}+00'", "NULL", [SECONDS * PER_SECOND[unit], None]
    spans = [(14, 3, 5 * 10**9), (-1, -2, 0)]
    cases |= {
        "TIMESTAMPTZ_NS": (f"'{NOON}+01'", "NULL", [(SECONDS - 3600) * 10**9, None]),
        "BOOLEAN": ("true", "false", [True, False]),
        "FLOAT": ("-1.5", "'inf'", FLOATS),
        "DOUBLE": ("-1.5", "'inf'", FLOATS),
        "DECIMAL(4, 2)": ("-1.25", "99.99", [-1.25, 99.99]),
        "DECIMAL(18, 2)": ("-1.25", "99.99", SMALL),
        "DECIMAL(38, 10)": (f"'{WIDE[0]}'", "0", WIDE),
        "HUGEINT": (f"'{-(2**100)}'", "1", [-(2**100), 1]),
        "UHUGEINT": (f"'{2**100}'", "1", [2**100, 1]),
        "VARCHAR": ("''", f"'{TEXT[1]}'", TEXT),
        "BLOB": ("''", r"'\xFF'", [b"", b"\xff"]),
        "JSON": ("'{\"a\": 1}'", "'[]'", ['{"a": 1}', "[]"]),
        "UUID": (f"'{ID}'", "NULL", [ID.bytes, None]),
        "DATE": (f"'{DAY}'", "'infinity'", [DAYS, 2**31 - 1]),
        "TIME": ("'00:00:01'", "NULL", [10**6, None]),
        "TIME_NS": ("'00:00:01.000000001'", "NULL", [10**9 + 1, None]),
        "INTERVAL": ("'14 months 3 days 5 seconds'", "'1 day'", [spans[0], (0, 1, 0)]),
        "INTERVAL[]": ("['1 day', NULL]", "[]", [[(0, 1, 0), None], []]),
        "ENUM('b', 'a')": ("'a'", "'b'", ["a", "b"]),
        "INTEGER[]": ("[1, NULL, 3]", "[]", [[1, None, 3], []]),
        "INTEGER[3][2]": (str(GRID[0]), str(GRID[1]), GRID),
        "STRUCT(a INT)": ("{a: 1}", "{a: NULL}", {"a": [1, None, None]}),
        "MAP(VARCHAR, INT)": ("MAP {'a': 1, 'b': NULL}", "MAP {}", PAIRS),
        "GEOMETRY": ("'POINT(1 2)'", "NULL", [struct.pack("<BIdd", 1, 1, 1, 2), None]),
    }
    only_parquet = {
        "BIT": ("'101'", "'0'", ["101", "0"]),
        "BIGNUM": (f"'{10**50}'", "-1", [str(10**50), "-1"]),
        "TIMETZ": ("'02:00:01+02'", "NULL", [10**6, None]),
        "UNION(a INT, b VARCHAR)": (
            "1",
            "'x'",
            {"element1": [0, 1, None], "a": [1, None, None], "b": [None, "x", None]},
        ),
    }

    def query(cases):
        rows = [[f"({case[i]})::{kind}" for kind, case in cases.items()] for i in (0, 1)]
        rows = ", ".join(f"({', '.join(row)})" for row in [*rows, ["NULL"] * len(cases)])
        columns = ", ".join(f'"{kind}"' for kind in cases)
        expected = {kind: with_null(case[-1]) for kind, case in cases.items()}
        return f"FROM (VALUES {rows}) t({columns})", expected

    with duckdb.connect() as database:
        # pyarrow refuses DuckDB's null ARRAY, and its deltas between the ends of 32 bits.
        refused = {"V1": ["INTEGER[3][2]"], "V2": ["INTEGER[3][2]", "INTEGER", "UINTEGER"]}
        for version, left_out in refused.items():
            sql, expected = query(
                {k: c for k, c in (cases | only_parquet).items() if k not in left_out}
            )
            name = f"duckdb {version}.parquet"
            database.sql(f"COPY ({sql}) TO '{folder / name}' (PARQUET_VERSION {version})")
            yield name, expected | {"TIMESTAMP_S": expected["TIMESTAMP"]}
        sql, expected = query(cases)
        for lossless in (False, True):
            database.sql(f"SET arrow_lossless_conversion = {lossless}")
            table = database.sql(sql).to_arrow_table()
            with pa.ipc.new_stream(folder / f"duckdb {lossless}.arrows", table.schema) as writer:
                writer.write_table(table)
            text = {} if lossless else {"UUID": [str(ID), None, None]}
            yield f"duckdb {lossless}.arrows", expected | text


def datasets_files(folder):
    value = datasets.Value
    cases = {name: (value(name), values) for name, values in INTEGERS.items()}
    # Its input goes through int64.
    cases["uint64"] = value("uint64"), INTEGERS["uint32"]
    cases |= {f"float{n}": (value(f"float{n}"), FLOATS) for n in (16, 32, 64)}
    cases |= {kind: (value(kind), TEXT) for kind in ("string", "large_string", "string_view")}
    cases |= {kind: (value(kind), BYTES) for kind in ("binary", "large_binary", "binary_view")}
    for rank in (2, 3, 4, 5):
        shape = (*[1] * (rank - 2), 2, 3)
        grids = np.reshape(GRID, (2, *shape)).tolist()
        cases[f"array{rank}"] = getattr(datasets, f"Array{rank}D")(shape, "int16"), grids
    cases |= {
        "null": (value("null"), [None, None]),
        "bool": (value("bool"), [True, False]),
        "time32": (value("time32[ms]"), [dt.time(0), dt.time(0, 0, 1)], [0, 1000]),
        "time64": (value("time64[ns]"), [dt.time(0), dt.time(0, 0, 1)], [0, 10**9]),
        "timestamp": (value("timestamp[ms, tz=UTC]"), [NOON, EPOCH], [SECONDS * 1000, 0]),
        "date32": (value("date32"), [DAY, None], [DAYS, None]),
        "date64": (value("date64"), [DAY, None], [DAYS * 86_400_000, None]),
        "duration": (value("duration[s]"), [dt.timedelta(1), None], [86_400, None]),
        "decimal128": (value("decimal128(4, 2)"), SMALL, [-1.25, 99.99]),
        "decimal256": (value("decimal256(50, 10)"), WIDE),
        "label": (datasets.ClassLabel(names=["no", "yes"]), ["yes", -1], [1, -1]),
        "list": (datasets.List(value("int8")), [[1, None], []]),
        "sized list": (datasets.List(value("int8"), length=2), [[1, 2], [3, 4]]),
        "large list": (datasets.LargeList(value("string")), [TEXT, []]),
        "ragged array": (datasets.Array2D((None, 3), "int16"), [GRID[0], GRID[1][:1]]),
        "struct": ({"a": value("int8")}, [{"a": 1}, {"a": None}], {"a": [1, None, None]}),
        "translation": (
            datasets.Translation(["de", "en"]),
            [{"de": "ja", "en": "yes"}, {"de": None, "en": "no"}],
            {"de": ["ja", None, None], "en": ["yes", "no", None]},
        ),
    }
    features = datasets.Features({name: case[0] for name, case in cases.items()})
    columns = {name: [*case[1], None] for name, case in cases.items()}
    expected = {name: with_null(case[-1]) for name, case in cases.items()}
    # This feature takes no null.
    features["languages"] = datasets.TranslationVariableLanguages(["de", "en"])
    columns["languages"] = [{"en": ["a", "b"], "de": "c"}, {"en": "d"}, {"de": "e"}]
    expected["languages"] = {
        "language": [["de", "en", "en"], ["en"], ["de"]],
        "translation": [["c", "a", "b"], ["d"], ["e"]],
    }
    dataset = datasets.Dataset.from_dict(columns, features)
    dataset.save_to_disk(folder / "datasets saved")
    yield "datasets saved", expected
    dataset.to_parquet(folder / "datasets.parquet")
    # Parquet stores every date in days.
    yield "datasets.parquet", expected | {"date64": expected["date32"]}


def datasets_media_files(folder):
    """Apart from the rest, since `datasets` cannot save these beside a translation."""
    cases = {"json": (datasets.Json(), [{"a": 1}, [2]], ['{"a":1}', "[2]"])}
    files = [{"bytes": b"one", "path": None}, {"bytes": b"two", "path": None}]
    for kind in ("Image", "Video", "Pdf"):
        cases[kind] = getattr(datasets, kind)(decode=False), files, [b"one", b"two"]
    for kind in ("Nifti", "Mesh", "BioSequence", "BioStructure"):
        stored = {"bytes": [b"one", b"two", None], "path": [None] * 3}
        cases[kind] = getattr(datasets.features, kind)(decode=False), files, stored
    images = datasets.List(datasets.Image(decode=False))
    cases["images"] = images, [files, []], [[b"one", b"two"], []]
    features = datasets.Features({name: case[0] for name, case in cases.items()})
    dataset = datasets.Dataset.from_dict({n: [*c[1], None] for n, c in cases.items()}, features)
    expected = {name: with_null(case[-1]) for name, case in cases.items()}
    # Encoding audio takes a codec, and casting to it does not.
    dataset = dataset.add_column("Audio", [*files, None])
    dataset = dataset.cast_column("Audio", datasets.Audio(decode=False))
    expected["Audio"] = expected["Image"]
    dataset.save_to_disk(folder / "media saved")
    dataset.to_parquet(folder / "media.parquet")
    return [("media saved", expected), ("media.parquet", expected)]


WRITERS = [polars_files, pandas_files, duckdb_files, datasets_files, datasets_media_files]
