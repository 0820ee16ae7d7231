"""Shards whose files differ give the columns and the rows of one server, or refuse."""

import contextlib
from random import Random

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchwire_proto.errors import BatchwireError
from batchwire_service.ingest.parts.division import bounds
from support.folders import lines, write
from support.random_tables import random_table, random_value
from support.rows import save
from support.shard_tables import Fleets, assert_same

SEEDS = range(16)
NARROWER = {
    pa.int64(): [pa.int32(), pa.uint8()],
    pa.int32(): [pa.int8(), pa.uint16()],
    pa.uint32(): [pa.int16()],
    pa.float64(): [pa.float32(), pa.int32()],
    pa.float32(): [pa.int16()],
    pa.string(): [pa.large_string()],
    pa.large_string(): [pa.string()],
    pa.binary(): [pa.binary(3)],
    pa.timestamp("us", "UTC"): [pa.timestamp("s", "UTC")],
    pa.decimal128(30, 4): [pa.decimal128(9, 2)],
}


@pytest.fixture
def fleets(tmp_path):
    return Fleets(tmp_path / ".cache")


def varied(random, kind):
    """A type that another file might have for the same column."""
    if random.random() < 0.07:
        return pa.null()
    if pa.types.is_struct(kind):
        members = random.sample(list(kind), random.randint(1, kind.num_fields))
        return pa.struct({member.name: varied(random, member.type) for member in members})
    if pa.types.is_map(kind):
        return pa.map_(kind.key_type, varied(random, kind.item_type))
    if kind.num_fields:
        item, size = varied(random, kind.value_type), getattr(kind, "list_size", 2)
        return random.choice([pa.list_(item), pa.large_list(item), *[pa.list_(item, size)] * 3])
    return random.choice([kind, *NARROWER.get(kind, ())])


@pytest.mark.parametrize("seed", SEEDS)
def test_random_files_with_differing_schemas(tmp_path, fleets, seed):
    random = Random(seed)
    schema, files = random_table(random).schema, random.randint(3, 5)
    for number in range(files):
        rows, columns = random.choice([0, 1, 1, 2, 9]), {}
        for field in random.sample(list(schema), max(1, len(schema) - random.randint(0, 1))):
            kind = varied(random, field.type)
            style = random.choice([0, 0, 0, 0.3, 1]), random.choice([None, 2, 2])
            values = [random_value(random, kind, *style) for _ in range(rows)]
            columns[field.name] = pa.array(values, kind)
        save(tmp_path / f"d/{number}.arrow", columns)
    fleets.alike(tmp_path / "d/*", (1, 2, files))


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 2])
def test_random_text_is_read_as_on_one_server_or_refused(tmp_path, fleets, seed):
    random = Random(seed)
    kinds = [
        ["", "1", "-7", "2.5", "1.234", "1,234", "0,5", "NA", str(2**60)],
        ["", "2024-01-31", "01/02/2024", "13/02/2024", "02/13/2024", "2024-01-31 10:00:00"],
        ["", "NA", "word", "007", "true"],
    ]
    cells = random.sample(random.choice(kinds), 3)
    for number in range(3):
        rows = [f"{number}\t{cell}\n" for cell in random.choices(cells, k=random.randint(1, 2))]
        write(tmp_path / "d", **{f"{number}.tsv": "id\tx\n" + "".join(rows)})

    def attempt(count):
        try:
            return fleets.served(tmp_path / "d", count)["d"]
        except BatchwireError as error:
            return str(error)

    one, alone, *others = map(attempt, (None, 1, 2, 3))
    assert isinstance(one, str) == isinstance(alone, str)
    for shards in (alone, *others):
        if isinstance(shards, str):
            assert any(f"`{name}`" in shards for name in ("types", "decimal", "day_first"))
        else:
            assert_same(shards, one)
            assert shards.fingerprint == alone.fingerprint


def tensors(shape, kind="int32"):
    flat = pa.array([[1, 2, 3, 4]], pa.list_(pa.type_for_alias(kind), 4))
    return pa.fixed_shape_tensor(flat.type.value_type, shape).wrap_array(flat)


def labelled(*names):
    listed = ", ".join(f'"{name}"' for name in names)
    features = '{"info": {"features": {"y": {"_type": "ClassLabel", "names": [%s]}}}}'
    return pa.table({"y": [0, 1]}, metadata={"huggingface": features % listed})


def files(folder, suffix, contents):
    for number, content in enumerate(contents):
        path = folder / f"d/{number}.{suffix}"
        if isinstance(content, str):
            write(path.parent, **{path.name: content})
        else:
            save(path, content)
    return folder / "d"


BOTH, ONLY_X = {"x": [1], "y": ["b"]}, {"x": [2]}
MERGED = {
    "encode": ("parquet", [BOTH, ONLY_X, {"y": [None]}, {"y": ["a", None]}], {"encode": ["y"]}),
    "vocabulary": ("parquet", [ONLY_X, BOTH], {"encode": {"y": ["c", "b"]}}),
    "large classes": (
        "parquet",
        [{"y": pa.array([n], "uint64")} for n in (2**63, 1)],
        {"encode": ["y"]},
    ),
    "columns": ("parquet", [ONLY_X, BOTH | {"z": [0]}], {"columns": ["y", "x"]}),
    "rename": ("parquet", [ONLY_X, BOTH], {"rename": {"y": "a"}, "columns": ["y", "x"]}),
    "swap": (
        "parquet",
        [ONLY_X, {"y": [1]}],
        {"rename": {"x": "y", "y": "x"}, "types": {"x": "int8"}},
    ),
    "types": ("parquet", [ONLY_X, BOTH], {"types": {"y": "binary"}}),
    "shape": ("parquet", [ONLY_X, {"t": [None]}, {"t": [[1, 2, 3, 4]]}], {"shape": {"t": [2, 2]}}),
    "tensors": ("arrow", [ONLY_X, {"t": tensors([2, 2])}], {}),
    "class labels": ("parquet", [ONLY_X, labelled("no", "yes")], {}),
    "no rows": ("parquet", [{"x": pa.array([], "string"), "z": []}, BOTH], {"encode": ["y"]}),
    "csv numbers": ("csv", ["i,x\n0,\n", "i,x\n1,-0\n1,3\n", "i,x\n2,2.5\n", "i,x,y\n"], {}),
    "csv marks": ("tsv", ["x\n1.234\n", "x\n0,5\n"], {"decimal": ","}),
    "csv NA": ("csv", ["i,x\n0,NA\n", "i,x\n1,5\n"], {"types": {"x": "int64"}}),
    "csv times": (
        "csv",
        ["x\n2024-01-31\n", "x\n2024-01-31 10:00:00\n"],
        {"types": {"x": "timestamp[us]"}},
    ),
    "csv encode": ("csv", ["i,x\n0,\n", "i,x\n1,b\n"], {"encode": ["x"]}),
    "json": (
        "jsonl",
        [lines({"s": {"b": 1}, "l": []}), lines({"s": {"a": "t", "b": 0.5}, "l": [1]})],
        {},
    ),
    "csv codes": ("csv", ["x\n1\n", "x\n007\n"], {}),
    "csv dates and times": ("csv", ["x\n2024-01-31\n", "x\n2024-01-31 10:00:00\n"], {}),
    "csv mark from another": ("tsv", ["x\n1.234\n", "x\n0,5\n"], {}),
    "csv order from another": ("csv", ["x\n01/02/2024\n", "x\n13/02/2024\n"], {}),
    "csv long integers": ("csv", [f"x\n{2**60 + 1}\n", "x\n0.5\n"], {}),
    "csv only NA": ("csv", ["i,x\n0,NA\n", "i,x\n1,5\n", "i,x\n2,\n"], {}),
    "no column left": ("parquet", [ONLY_X, BOTH], {"columns": ["y"]}),
    "csv codes, and a column that one lacks": (
        "csv",
        ["a,b\n007,x\n", "a\n5\n"],
        {"columns": ["a", "b"]},
    ),
    "csv float32": (
        "csv",
        ["x\n1e39\n1\n", "x\n2\n"],
        {"types": {"x": "float32"}, "on_error": "skip"},
    ),
    "no keys": ("jsonl", ["{}\n", lines({"x": 1})], {}),
    "skipped": ("csv", ["x\n1\nb\n", "x\na\n"], {"on_error": "skip", "types": {"x": "int8"}}),
}


@pytest.mark.parametrize("case", MERGED)
def test_what_only_some_shards_have(tmp_path, fleets, case):
    suffix, contents, settings = MERGED[case]
    fleets.alike(files(tmp_path, suffix, contents) / "*", (1, len(contents)), **settings)


REFUSED = {
    "words and numbers": ("csv", ["x\n1\n", "x\na\n"], {}, r"[01]\.csv.*[01]\.csv.*`types`"),
    "long integers": (
        "arrow",
        [{"x": [2**60 + 1]}, {"x": [0.5]}],
        {},
        r"'x' in .*0\.arrow|'x' in this shard.*must be double",
    ),
    "classes": ("parquet", [labelled("a", "b"), labelled("b", "a")], {}, "other class names"),
    "shapes": ("arrow", [{"t": tensors([2, 2])}, {"t": tensors([1, 4])}], {}, "`shape`"),
    "in no shard": ("parquet", [ONLY_X, BOTH], {"columns": ["x", "z"]}, "names no column 'z'"),
    "only nulls": ("parquet", [{"y": [None]}] * 2, {"encode": ["y"]}, "'y' has nothing but nulls"),
    "no image": ("parquet", [ONLY_X, BOTH], {"image": {}}, "`image` works on the column 'image'"),
    "open order": ("csv", ["x\n01/02/2024\n"] * 2, {}, "whether the day or the month"),
    "all malformed": (
        "csv",
        ["x\na\n"] * 2,
        {"on_error": "skip", "types": {"x": "int8"}},
        "Every row",
    ),
}


@pytest.mark.parametrize("case", REFUSED)
def test_what_cannot_be_merged_is_refused(tmp_path, fleets, case):
    suffix, contents, settings, message = REFUSED[case]
    for count in None, 2:
        with pytest.raises(BatchwireError, match=message):
            fleets.served(files(tmp_path, suffix, contents), count, **settings)


def test_an_order_of_dates_that_another_shard_contradicts(tmp_path, fleets):
    dates = ["01/02/2024", "13/02/2024", "02/13/2024", "02/14/2024"]
    with pytest.raises(BatchwireError, match=r"0\.csv has values such as.*`day_first`"):
        fleets.served(files(tmp_path, "csv", [f"x\n{date}\n" for date in dates]), 2)


def test_the_fingerprint_follows_the_rows(tmp_path, fleets):
    variants = [
        [[1, 2], [3]],
        [[1, 2], [4]],
        [[3], [1, 2]],
        [[1, None, 2], [3]],
        [[None, 1, 2], [3]],
        [[2**60, 2], [3]],
        [[2**60 + 1, 2], [3]],
    ]
    folders = [
        files(tmp_path / str(number), "arrow", [{"x": own} for own in variant])
        for number, variant in enumerate(variants)
    ]
    assert len({fleets.served(folder, 2)["d"].fingerprint for folder in folders}) == len(variants)


def test_the_fingerprint_never_changes(tmp_path, fleets):
    first = {"n": [1, None], "s": [{"a": [True]}, None], "c": ["b", "a"]}
    second = {"n": [0.5], "t": pa.array([10**6], pa.timestamp("ms")), "c": ["c"]}
    table = files(tmp_path, "arrow", [first, second])
    media = write(tmp_path / "m", **{"cat/0.wav": b"a", "dog/1.wav": b"b"})
    # Up to the first dash they are those of the shards of release e49fea3.
    for count in None, 2:
        served = fleets.served(table, count, encode=["c"])["d"]
        assert served.fingerprint == "14e72783fe43a08e5ddfa44d99f49d63-2-019fdf51655a72e3"
        assert fleets.served(media, count)["d"].fingerprint.startswith(
            "b472a32c9f33e71dca5bc40a7307af85-2-"
        )


@given(st.lists(st.integers(0, 9) | st.integers(0, 2**45), max_size=30), st.integers(1, 12))
def test_runs_are_consecutive_and_cover_all_files(sizes, runs):
    cuts = bounds(sizes, runs)
    assert (cuts[0], cuts[-1], len(cuts)) == (0, len(sizes), runs + 1)
    assert cuts == sorted(set(cuts) if len(sizes) >= runs else cuts)


def test_no_run_is_more_than_one_file_from_an_even_share():
    random = Random(0)
    for _ in range(200):
        runs = random.randint(1, 8)
        sizes = [random.randint(100, 1000) for _ in range(random.randint(10 * runs, 100))]
        cuts = bounds(sizes, runs)
        shares = [sum(sizes[cuts[run] : cuts[run + 1]]) for run in range(runs)]
        assert max(abs(share - sum(sizes) / runs) for share in shares) <= max(sizes)
    assert bounds([100, 10, 10, 10, 70], 2) == [0, 1, 5]
    assert bounds([0] * 6, 3) == [0, 2, 4, 6]


def test_replicas_at_other_paths_have_equal_manifests(tmp_path, fleets):
    """Otherwise each rank might bring another set, and a shard would merge again for each."""
    found = []
    for copy in tmp_path / "a", tmp_path / "b":
        copy.mkdir()
        (copy / "0.tsv").write_text("x\n1.234\n")
        (copy / "1.tsv").write_text("x\n0.125\n")
        with contextlib.closing(fleets.catalog(copy, "0/2")) as catalog:
            found.append(catalog.ready("d").part.manifest)
    assert b"0.tsv" in found[0]
    assert found[0] == found[1]


def test_a_transform_may_need_a_column_that_only_another_shard_has(tmp_path, fleets):
    save(tmp_path / "d/0.parquet", {"other": [1]})
    save(tmp_path / "d/1.parquet", {"id": [1]})
    fleets.alike(tmp_path / "d/*", [2], transform="support.shard_code:has_id")
    with pytest.raises(BatchwireError, match="KeyError"):
        fleets.served(tmp_path / "d/*", 2, transform="support.shard_code:has_id", columns=["other"])
