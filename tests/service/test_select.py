"""Filters, splits and length grouping."""

import datetime

import numpy as np
import pyarrow.parquet as pq
import pytest

from batchwire import Arrays, BatchwireError, Dataset, Loader
from support import corpus
from support.processes import eventually
from support.rows import ids, save
from support.servers import FREE_PORTS, get, serve, serve_all


@pytest.mark.parametrize(
    "filters",
    [
        [("id", "<", 10)],
        [("kind", "==", "bee"), ("score", ">=", np.float32(9.5))],
        [[("id", "in", {1, 2, 99})], [("kind", "not in", ["ant", "bee"])]],
        [("score", "!=", 3.0)],
        [("score", "not in", [3.0])],
        [("day", ">", datetime.date(2024, 2, 20))],
        [("id", ">", 1000)],
    ],
)
def test_filters_keep_what_pyarrow_keeps(get_dataset, tmp_path, filters):
    expected = pq.read_table(save(tmp_path / "t.parquet", corpus.table()), filters=filters)[
        "id"
    ].to_pylist()
    dataset = get_dataset("plain", filters=filters, columns=["input_ids"], row_ids=True)
    assert len(dataset) == len(expected)
    assert ids(Loader(dataset, 7), "row_id") == expected
    assert sorted(ids(Loader(dataset, 7, shuffle=True), "row_id")) == expected


@pytest.mark.parametrize(
    "condition", [("=", "bee"), ("=", 1), ("not in", ["ant", "cat"]), ("in", ["bee"])]
)
def test_an_encoded_column_is_filtered_by_class_or_by_code(get_dataset, condition):
    assert ids(Loader(get_dataset("coded", filters=[("kind", *condition)]), 99)) == list(
        range(1, 61, 3)
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"filters": [("idd", "=", 1)]}, "no column 'idd'. Did you mean 'id'"),
        ({"filters": [("id", "=", "x")]}, "'id' is int64"),
        ({"filters": [("id", "like", 1)]}, "'like'"),
        ({"filters": [("id", "in", 1)]}, "needs a list"),
        ({"filters": [("input_ids", "=", 1)]}, "single values"),
        ({"filters": [("kind", "=", "dog")]}, "no class 'dog'"),
        ({"filters": [("day", "=", np.datetime64(1001, "ns"))]}, "microseconds"),
        ({"filters": "id > 1"}, "filters must be like"),
        ({"filters": [("id", "in", range(350_000))]}, "over 2 MiB"),
        ({"filters": [[("id", "=", i)] for i in range(300)]}, "over 256 conditions"),
        ({"split": (0.9, 0.1)}, "split must be"),
        ({"split": "train"}, "split must be"),
    ],
)
def test_a_bad_selection_is_named(get_dataset, options, message):
    with pytest.raises(BatchwireError, match=message):
        get_dataset("coded", **options)


def test_splits_are_exactly_each_others_rest_and_follow_only_the_index(server):
    def rows(name, **options):
        return ids(Loader(Dataset(server.address, name, **options), 5000))

    train, test = rows("n8193", split=(0.0, 0.9)), rows("n8193", split=(0.9, 1.0))
    assert sorted(train + test) == list(range(8193))
    assert len(test) == pytest.approx(819, abs=90)
    assert rows("n4096", split=(0.9, 1.0)) == [row for row in test if row < 4096]
    assert rows("n8193", split=(0.9, 1.0), filters=[("id", ">=", 99)]) == [
        r for r in test if r >= 99
    ]


def test_a_state_knows_its_selection(get_dataset):
    state = Loader(
        get_dataset("plain", filters=[("id", "in", [2, 1]), ("id", "==", 1)]), 1
    ).state_dict()
    Loader(
        get_dataset("plain", filters=[[("id", "=", 1), ("id", "in", {1, 2})]]), 1
    ).load_state_dict(state)
    assert state["selection"]["filters"] == '[[["id","=",1],["id","in",[1,2]]]]'
    with pytest.raises(BatchwireError, match="another selection: it has filters="):
        Loader(get_dataset("plain"), 1).load_state_dict(state)
    grouped = Loader(get_dataset("plain"), 1, group_by_length=True).state_dict()
    with pytest.raises(BatchwireError, match=r"group_rows=65536.*group_rows=8"):
        Loader(get_dataset("plain"), 1, group_by_length="input_ids", group_rows=8).load_state_dict(
            grouped
        )


def test_selections_are_cached_within_the_budget(tmp_path):
    path = save(tmp_path / "t.arrow", {"id": np.arange(2_000_000)})
    with serve(tmp_path, path, *FREE_PORTS, "--memory-limit", "20MiB") as server:
        used = []
        for limit in (1_000_000, 1_000_000, 1_999_000, 1_999_001, 1_999_002):
            dataset = Dataset(server.address, filters=[("id", "<", limit)])
            used.append(get(server, "/memory").json()["budget"]["used_bytes"])
        assert used[:3] == [4_000_000, 4_000_000, 11_996_000]
        assert max(used) <= 20 * 2**20
        assert Loader(dataset, 1000).batch_at(1999)["id"].tolist() == [1_999_000, 1_999_001]


@pytest.fixture(scope="module")
def ragged(tmp_path_factory):
    lengths = np.clip(
        np.random.default_rng(0).lognormal(np.log(150), 0.7, 131_072), 1, 1024
    ).astype(int)
    columns = {"length": lengths, "text": ["x" * length for length in lengths]}
    folder = tmp_path_factory.mktemp("ragged")
    with serve(folder, save(folder / "t.arrow", columns), *FREE_PORTS) as server:
        yield Dataset(server.address, columns=["length"], row_ids=True)


@pytest.mark.parametrize("global_batch", [64, 96, 512])
def test_grouping_cuts_padding_and_stays_random(ragged, global_batch):
    loader = Loader(ragged, global_batch, shuffle=True, group_by_length="text", collate_fn=Arrays())
    first, second = list(loader), list(loader)
    assert sorted(ids(first, "row_id")) == list(range(len(ragged)))
    lengths = [batch["length"] for batch in first]
    assert sum(map(np.sum, lengths)) / sum(len(each) * each.max() for each in lengths) > 0.9
    assert abs(np.corrcoef(list(map(np.mean, lengths)), range(len(lengths)))[0, 1]) < 0.05
    later_step = np.empty(len(ragged), int)
    for step, batch in enumerate(second):
        later_step[batch["row_id"]] = step
    still_together = [
        np.bincount(later_step[batch["row_id"]]).max() / global_batch for batch in first
    ]
    assert np.mean(still_together) < 0.25


@pytest.mark.parametrize(
    ("name", "column", "message"),
    [
        ("plain", "id", "ragged lists or text"),
        ("plain", "nope", "no stored column"),
        ("packed", "input_ids", "packed"),
    ],
)
def test_a_bad_grouping_is_named(get_dataset, name, column, message):
    with pytest.raises(BatchwireError, match=message):
        list(Loader(get_dataset(name), 2, group_by_length=column))


def test_filters_treat_the_null_code_as_null(tmp_path):
    columns = {
        "c": ["a", "b", None, "c"],
        "plain": list("wxyz"),
        "half": np.arange(4, dtype=np.float16),
    }
    cases = [
        (("c", "not in", ["a"]), [1, 2, 3]),
        (("c", "!=", 0), [1, 3]),
        (("c", "!=", "a"), [1, 3]),
        (("c", "<", 1), [0]),
        (("c", ">", "a"), [1, 3]),
        (("c", "in", ["a", None]), [0, 2]),
        (("plain", "in", []), []),
        (("half", ">", 2), [3]),
    ]
    settings = {"path": save(tmp_path / "t.arrow", columns), "encode": "c"}
    with serve_all(tmp_path, {"t": settings}) as server:
        for condition, rows in cases:
            assert (
                ids(Loader(Dataset(server.address, filters=[condition], row_ids=True), 9), "row_id")
                == rows
            )


def test_a_selection_that_fails_or_loses_its_table_gives_its_memory_back(tmp_path):
    path = save(tmp_path / "t.parquet", {"id": np.arange(100_000)})
    datasets = {"cached": path, "streamed": {"path": path, "mode": "stream"}}
    with serve_all(tmp_path, datasets) as server:

        def used():
            return get(server, "/memory").json()["budget"]["used_bytes"]

        for name in datasets:
            with pytest.raises(BatchwireError, match="does not fit its column"):
                Dataset(server.address, name, filters=[("id", "<", "text")])
        eventually(lambda: used() == 0)
        Dataset(server.address, "cached", filters=[("id", "<", 1000)])
        assert used() == 4000
        (damaged,) = tmp_path.glob(".cache/*.entry/*/*group-0")
        with damaged.open("r+b") as file:
            file.write(b"\xff")
        Dataset(server.address, "cached")
        assert used() == 0
