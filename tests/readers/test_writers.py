"""Every column type of polars, pandas, DuckDB and `datasets`, from their writers to a batch."""

from decimal import Decimal

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from batchwire import Arrays, Dataset, Loader
from batchwire_service.core.errors import DataError
from support import written
from support.rows import as_arrow, contents, save
from support.servers import serve_all


def assert_holds(parent, key, expected):
    """Each number is where its mask is true, and the mask is true nowhere else."""
    got = parent[key]
    if isinstance(expected, dict):
        assert {name for name in got if not name.endswith("_mask")} == set(expected), key
        for name, values in expected.items():
            assert_holds(got, name, values)
    elif isinstance(got, list):
        assert got == expected, key
    else:
        got = np.asarray(got)
        mask = np.asarray(parent.get(f"{key}_mask", np.ones(got.shape, bool)))
        found = {tuple(index): got[tuple(index)].item() for index in np.argwhere(mask).tolist()}
        assert found == dict(numbered(expected)), key


def numbered(value, index=()):
    if isinstance(value, list):
        for position, item in enumerate(value):
            yield from numbered(item, (*index, position))
    elif value is not None:
        yield index, value


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("writers")
    return folder, {name: values for write in written.WRITERS for name, values in write(folder)}


def test_every_type_reaches_the_trainer_in_both_modes(files):
    folder, expected = files
    served = {name: {"path": folder / name} for name in expected}
    for name in [name for name in expected if name.endswith(".parquet")]:
        served[f"{name} streamed"] = served[name] | {"mode": "stream"}
    with serve_all(folder, served) as server:
        for name, settings in served.items():
            columns = expected[settings["path"].name]
            dataset = Dataset(server.address, name)
            assert set(dataset.schema.names) == set(columns), name
            (batch,) = Loader(dataset, 3)
            for column, values in columns.items():
                assert_holds(batch, column, values)
        assert Dataset(server.address, "datasets saved").classes == {"label": ["no", "yes"]}
        assert "cut short" not in server.log


def test_every_type_is_gathered_from_the_cache(files, prepared):
    folder, expected = files
    for name, columns in expected.items():
        batch = Arrays()(as_arrow(prepared(folder / name)).to_batches()[0])
        for column, values in columns.items():
            assert_holds(batch, column, values)


def test_categories_that_differ_between_files_and_writers(tmp_path, prepared):
    pl.DataFrame({"x": ["b", "a"]}, {"x": pl.Enum(["b", "a"])}).write_ipc(tmp_path / "0.arrow")
    pl.DataFrame({"x": ["c", None]}, {"x": pl.Categorical}).write_parquet(tmp_path / "1.parquet")
    pd.DataFrame({"x": pd.Categorical(["a", "d"], ["d", "a"])}).to_feather(tmp_path / "2.feather")
    assert contents(prepared(tmp_path)) == {"x": ["b", "a", "c", None, "a", "d"]}
    assert contents(prepared(tmp_path, encode=["x"])) == {"x": [1, 0, 2, -1, 0, 3]}


def test_periods_of_two_lengths_are_not_one_column(tmp_path, prepared):
    frames = {f: pd.DataFrame({"id": [1], "x": pd.PeriodIndex(["1970-02"], freq=f)}) for f in "DM"}
    for name, frame in frames.items():
        frame.to_parquet(tmp_path / f"{name}.parquet")
    with pytest.raises(DataError, match=r"'x' counts periods .*D.parquet.*M.parquet.*to_timestamp"):
        prepared(tmp_path)
    assert contents(prepared(tmp_path, columns=["id"])) == {"id": [1, 1]}
    for name, frame in frames.items():
        frame.assign(x=frame.x.dt.to_timestamp()).to_parquet(tmp_path / f"{name}.parquet")
    assert contents(prepared(tmp_path)) == {"id": [1, 1], "x": [pd.Timestamp("1970-02")] * 2}


@pytest.mark.parametrize("method", ["write_parquet", "write_ipc", "write_ipc_stream"])
@pytest.mark.parametrize("kind", [pl.Int128, pl.UInt128, pl.Struct({"a": pl.Int128})])
def test_128_bit_integers_of_polars_are_refused_by_name(tmp_path, prepared, method, kind):
    frame = pl.DataFrame({"id": [1], "big": [2**100]}, {"id": pl.Int64, "big": pl.Int128})
    big = pl.struct(a="big") if kind.is_nested() else pl.col("big").cast(kind)
    getattr(frame.with_columns(big=big), method)(path := tmp_path / "x")
    with pytest.raises(DataError, match=r"column 'big' holds 128-bit .* Decimal\(38, 0\)"):
        prepared(path)
    getattr(frame.cast({"big": pl.Decimal(38, 0)}), method)(path)
    assert contents(prepared(path)) == {"id": [1], "big": [2**100]}


def from_duckdb(path, *values, lossless=True):
    sql = f"SELECT 1 AS id, * FROM (VALUES {', '.join(f'({value})' for value in values)}) t(x)"
    with duckdb.connect(config={"arrow_lossless_conversion": lossless}) as database:
        if path.suffix != ".parquet":
            return save(path, database.sql(sql).to_arrow_table())
        database.sql(f"COPY ({sql}) TO '{path}'")
    return path


@pytest.mark.parametrize(
    ("name", "value", "message", "cast", "expected"),
    [
        ("x.parquet", "{a: 1}::VARIANT", "variant.* JSON", "JSON", '{"a":1}'),
        ("x.arrow", "{a: 1}::VARIANT", "variant.* JSON", "JSON", '{"a":1}'),
        ("x.arrow", "'101'::BIT", "of BIT.* VARCHAR", "VARCHAR", "101"),
        ("x.arrow", "7::BIGNUM", "of BIGNUM.* VARCHAR", "VARCHAR", "7"),
        ("x.arrow", "'01:00:00+02'::TIMETZ", "of TIME_TZ.* VARCHAR", "VARCHAR", "01:00:00+02"),
        ("x.arrow", "1::UNION(a INT, b TEXT)", "union", "VARCHAR", "1"),
        ("x.arrow", "'24:00:00'::TIME", "not within", "VARCHAR", "24:00:00"),
        ("x.parquet", "[1, 2]::INT[2]", "null ARRAY.* list", "INT[]", [1, 2]),
    ],
)
def test_what_duckdb_writes_and_is_refused(
    tmp_path, prepared, name, value, message, cast, expected
):
    path = from_duckdb(tmp_path / name, value, "NULL")
    with pytest.raises(DataError, match=f"olumn 'x'.*{message}.*`columns`"):
        prepared(path)
    assert contents(prepared(path, columns=["id"])) == {"id": [1, 1]}
    from_duckdb(path, f"({value})::{cast}", "NULL")
    assert contents(prepared(path))["x"] == [expected, None]


def test_the_ends_of_duckdbs_128_bit_integers(tmp_path, prepared):
    for kind, ends in {"HUGEINT": [-(2**127), 2**127 - 1], "UHUGEINT": [0, 2**128 - 1]}.items():
        path = from_duckdb(tmp_path / "x.arrow", *(f"'{end}'::{kind}" for end in ends))
        assert contents(prepared(path))["x"] == list(map(Decimal, ends))
    assert contents(prepared(path, types={"x": "bytes"}))["x"] == [bytes(16), b"\xff" * 16]
    from_duckdb(path, f"'{2**127 - 1}'::HUGEINT", lossless=False)
    with pytest.raises(DataError, match=r"column 'x'.* does not fit"):
        prepared(path)


def test_arrays_of_polars_and_duckdb_keep_their_shape(tmp_path, prepared):
    frame = pl.DataFrame({"x": written.GRID}, {"x": pl.Array(pl.Int8, (2, 3))})
    frame.write_parquet(tmp_path / "polars.parquet")
    from_duckdb(tmp_path / "duckdb.parquet", *(f"{grid}::INT[3][2]" for grid in written.GRID))
    for name in ("polars.parquet", "duckdb.parquet"):
        batch = Arrays()(as_arrow(prepared(tmp_path / name)).to_batches()[0])
        assert batch["x"].tolist() == written.GRID
        assert "x_mask" not in batch


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        (pa.array([10**6]), "float16"),
        (pa.array(["1e50"]), "float32"),
        (pa.array([Decimal(2**200)]), "float32"),
    ],
)
def test_no_cast_makes_a_number_infinite(tmp_path, prepared, values, kind):
    path = save(tmp_path / "x.arrow", {"x": values})
    with pytest.raises(DataError, match=r"Column 'x' .* does not fit"):
        prepared(path, types={"x": kind})
    assert contents(prepared(path, types={"x": "float64"})) == {"x": [float(values[0].as_py())]}
