"""`weights` and `balance` through real servers: alone, combined, refused and half upgraded."""

import functools
import hashlib
import json
from collections import Counter
from decimal import Decimal

import grpc
import ml_dtypes
import numpy as np
import pyarrow as pa
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

from batchwire import BatchwireError, Dataset, Loader, Mixture
from batchwire_proto import batchwire_pb2 as pb
from support import corpus
from support.processes import eventually
from support.ranks import job, rows_of
from support.rows import as_is, ids, read_table, save
from support.servers import get, memory, serve_all

ROWS = corpus.ROWS
WEIGHTS = np.arange(ROWS) % 7 / 2
LABELS = np.minimum(np.arange(ROWS) % 10, 2)
NAMES = np.array(["z", "y", "x"])[LABELS]
SELECTED = {"filters": [("id", "not in", [3, 4, 50])], "split": (0.2, 0.9)}
GROUPED = {"group_by_length": "input_ids", "group_rows": 26}

# Each holds the same proportions as "w", or the same classes as "label".
AS_WEIGHTS = {
    "w_int": pa.array((WEIGHTS * 2).astype(np.uint8)),
    "w_half": pa.array(WEIGHTS.astype(np.float16)),
    "w_decimal": pa.array([Decimal(w) for w in WEIGHTS], pa.decimal128(20, 1)),
    "w_dictionary": pa.array(WEIGHTS).dictionary_encode(),
}
AS_CLASSES = {
    "name": pa.array(NAMES),
    "name_coded": pa.array(NAMES),
    "name_view": pa.array(NAMES.tolist(), pa.string_view()),
    "name_dictionary": pa.array(NAMES).dictionary_encode(),
    "label_float": pa.array(np.where(np.arange(ROWS) % 20, LABELS, -0.0), pa.float32()),
    "label_date": pa.array(LABELS.astype(np.int32), pa.date32()),
}


def spoilt(value):
    return [value if row == 9 else 1.0 for row in range(ROWS)]


def table():
    columns = {"w": WEIGHTS, "label": LABELS, **AS_WEIGHTS, **AS_CLASSES, "flag": LABELS == 0}
    bad = {"negative": -1.0, "null": None, "nan": np.nan, "inf": np.inf}
    columns |= {name: spoilt(value) for name, value in bad.items()}
    columns |= {"zero": np.zeros(ROWS), "gap_coded": [None, *NAMES[1:]]}
    return pa.table(corpus.table().select(["id", "input_ids"]).to_pydict() | columns)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sampling")
    plain = save(folder / "plain.parquet", table().select(["id", "input_ids", "w", "label"]))
    halves = {"w": WEIGHTS.astype(ml_dtypes.bfloat16)}
    safetensors.numpy.save_file(halves, folder / "halves.safetensors")
    many = np.arange(150_000)
    datasets = {
        "plain": plain,
        "kinds": {
            "path": save(folder / "kinds.arrow", table()),
            "encode": ["name_coded", "gap_coded"],
        },
        "halves": folder / "halves.safetensors",
        "noisy": {"path": plain, "transform": "user_transforms:noisy"},
        "streamed": {"path": plain, "mode": "stream"},
        "packed": {"path": plain, "pack": {"length": 8, "end_token": 0}},
        "many": save(folder / "many.arrow", {"w": many % 5, "label": np.sqrt(many).astype(int)}),
        "huge": save(folder / "huge.arrow", {"w": np.ones(3_000_000, np.int8)}),
    }
    with serve_all(folder, datasets, "--memory-limit", "64MiB") as served:
        yield served


@pytest.fixture(scope="module")
def dataset(server):
    return functools.partial(Dataset, server.address, row_ids=True)


def drawn(data, epoch=0, **options):
    loader = Loader(data, 50_000, collate_fn=as_is, **options)
    loader.set_epoch(epoch)
    return ids(loader, "row_id")


@pytest.mark.parametrize("selection", [{}, SELECTED])
@pytest.mark.parametrize("options", [{}, {"shuffle": True}, {"shuffle": True, **GROUPED}])
def test_counts_follow_the_selected_rows(dataset, selection, options):
    kept = drawn(dataset("plain", **selection))
    weighted, balanced = (
        [drawn(dataset("plain", **selection, **rule), epoch, **options) for epoch in range(3)]
        for rule in ({"weights": "w"}, {"balance": "label"})
    )
    for rows in weighted + balanced:
        assert len(rows) == len(kept)
        assert set(rows) <= set(kept)
    for rows in weighted:
        due = WEIGHTS[kept] * len(kept) / WEIGHTS[kept].sum()
        assert np.abs(np.bincount(rows, minlength=ROWS)[kept] - due).max() < 1
    for rows in balanced:
        assert np.abs(np.bincount(LABELS[rows]) - len(kept) / 3).max() < 1
    assert len({tuple(sorted(rows)) for rows in weighted + balanced}) == 6


def test_values_belong_to_their_rows_and_the_column_need_not_be_sent(dataset):
    got = read_table(dataset("plain", columns=["id"], weights="w"), shuffle=True)
    assert got.column_names == ["id", "row_id"]
    assert got["id"] == got["row_id"]


def test_the_type_of_the_column_does_not_matter(dataset):
    def rows(name, **rule):
        return drawn(dataset(name, columns=["w"], **rule))

    for column in AS_WEIGHTS:
        assert rows("kinds", weights=column) == rows("plain", weights="w"), column
    assert rows("halves", weights="w") == rows("plain", weights="w")
    for column in AS_CLASSES:
        assert rows("kinds", balance=column) == rows("plain", balance="label"), column
    assert set(LABELS[rows("kinds", weights="flag")]) == {0}
    assert Counter(LABELS[rows("kinds", balance="flag")])[0] in (30, 31)


def test_more_rows_than_one_chunk(dataset):
    many = np.arange(150_000)
    rows = drawn(dataset("many", weights="w"), shuffle=True)
    assert np.abs(np.bincount(rows, minlength=len(many)) - many % 5 / 2).max() < 1
    assert np.ptp(np.bincount(np.sqrt(drawn(dataset("many", balance="label"))).astype(int))) == 1


def test_copies_of_a_row_are_augmented_apart(dataset):
    got = read_table(dataset("noisy", balance="label", augment=True))
    assert len(set(got["row_id"].to_pylist())) < len(set(got["seed"].to_pylist())) == ROWS


CASES = {
    "weighted": (lambda d: d("plain", weights="w"), {}),
    "balanced in order": (lambda d: d("plain", balance="label"), {"shuffle": False}),
    "weighted, selected, grouped and transformed": (
        lambda d: d("noisy", weights="w", augment=True, **SELECTED),
        GROUPED,
    ),
    "mixed and grouped": (
        lambda d: Mixture(
            [(d("plain", weights="w", split=(0, 0.2)), 3), (d("plain", balance="label"), 2)]
        ),
        GROUPED,
    ),
}
# Stored states resume into these orders, so they may never change: a hash of two epochs' rows.
VECTORS = {
    "weighted": "d9d1488a7463",
    "balanced in order": "ea26a72585d5",
    "weighted, selected, grouped and transformed": "633fc7cff26b",
    "mixed and grouped": "46ddf0a6b15c",
}


@pytest.fixture(scope="module", params=CASES)
def case(request, dataset):
    make, options = CASES[request.param]
    whole = job(data := make(dataset), options, 1000, 1)
    return request.param, data, options, rows_of(whole) + rows_of(whole)


@settings(max_examples=5)
@given(*[st.integers(1, 9), st.integers(1, 3)] * 2, st.data())
def test_any_size_and_any_stop(case, batch, world, later_batch, later_world, choose):
    _, data, options, expected = case
    first, second = job(data, options, batch, world), job(data, options, later_batch, later_world)
    seen = rows_of(first, choose.draw(st.integers(0, len(first[0]))))
    (state,) = {json.dumps(loader.state_dict()) for loader in first}
    for loader in second:
        loader.load_state_dict(json.loads(state))
    while len(seen) < len(expected):
        seen += rows_of(second)
    assert seen == expected
    assert job(data, options, 3, 1)[0].batch_at(2, 1).to_pylist() == expected[len(data) + 6 :][:3]


def test_the_order_never_changes(case):
    name, _, _, expected = case
    rows = json.dumps([row["row_id"] for row in expected])
    assert hashlib.sha256(rows.encode()).hexdigest()[:12] == VECTORS[name]


def test_a_state_holds_the_rule_only_when_it_is_set(dataset):
    plain, weighted = (Loader(dataset("plain", weights=given), 4) for given in (None, "w"))
    assert plain.state_dict()["selection"] == {"shuffle": False}
    assert weighted.state_dict()["selection"] == {"shuffle": False, "weights": "w"}
    with pytest.raises(BatchwireError, match="weights='w'"):
        plain.load_state_dict(weighted.state_dict())


def test_http_shows_the_same_batch(server, dataset):
    for rule in ({"weights": "w"}, {"balance": "label"}):
        query = {"batch_size": ROWS, "shuffle": True, "epoch": 2, **rule}
        shown = get(server, "/datasets/plain/batch", params=query).json()["row_ids"]
        assert shown == drawn(dataset("plain", **rule), 2, shuffle=True)


@pytest.mark.parametrize(
    ("name", "rule", "message"),
    [
        (
            "kinds",
            {"weights": "negative"},
            r"Row 9 \(.*, row 9\) has -1.0 in the weights column 'negative'",
        ),
        ("kinds", {"weights": "null"}, r"Row 9 \(.*, row 9\) has null in .* filters="),
        ("kinds", {"weights": "nan"}, r"Row 9 \(.*, row 9\) has nan in"),
        ("kinds", {"weights": "inf"}, r"Row 9 \(.*, row 9\) has inf in"),
        ("kinds", {"weights": "zero"}, "Every selected row has 0 in the weights column 'zero'"),
        ("kinds", {"weights": "w", "filters": [("w", "=", 0)]}, "Every selected row has 0"),
        ("kinds", {"weights": "name"}, "'name' is string.* balance='name'"),
        ("kinds", {"weights": "name_coded"}, "'name_coded' is encoded"),
        (
            "kinds",
            {"balance": "null"},
            r"Row 9 \(.*, row 9\) has no class in the balance column 'null', but null",
        ),
        ("kinds", {"balance": "nan"}, r"Row 9 \(.*, row 9\) has no class .* but NaN"),
        ("kinds", {"balance": "gap_coded"}, r"Row 0 \(.*\) has no class"),
        ("plain", {"balance": "lable"}, "balance names no stored column 'lable'. Did you mean"),
        ("noisy", {"weights": "seed"}, "no stored column 'seed'"),
        ("plain", {"balance": "input_ids"}, "single values, not 'input_ids'"),
        ("plain", {"weights": "w", "balance": "label"}, "cannot be combined"),
        ("plain", {"weights": ""}, "weights must be the name of a stored column, not ''"),
        ("plain", {"weights": [1.0] * ROWS}, "weights must be the name .* not a list"),
        ("streamed", {"weights": "w"}, "weights needs every row at hand, but stream mode"),
        ("packed", {"balance": "label"}, "'packed' is packed.* balance"),
        ("huge", {"weights": "w"}, "weights='w' needs .* Raise --memory-limit"),
    ],
)
def test_refusals(dataset, name, rule, message):
    with pytest.raises(BatchwireError, match=message):
        dataset(name, timeout=5, **rule)


def test_the_server_refuses_both_rules_too(server):
    both = pb.Selection(dataset="plain", weights="w", balance="label").SerializeToString()
    with grpc.insecure_channel(server.address) as channel, pytest.raises(grpc.RpcError) as refused:
        channel.unary_unary("/batchwire.v1.Batchwire/Describe")(both)
    assert "cannot be combined" in refused.value.details()


def test_only_selected_rows_are_judged(dataset):
    for column in ("negative", "null", "nan"):
        rows = drawn(dataset("kinds", columns=["id"], weights=column, filters=[(column, ">=", 0)]))
        assert rows == [row for row in range(ROWS) if row != 9]
    assert drawn(dataset("plain", balance="label", filters=[("id", "<", 0)])) == []


def test_the_draws_are_counted_once_and_give_way(server, dataset):
    def used():
        return memory(server)["budget"]["used_bytes"]

    eventually(lambda: not memory(server)["streams"])
    before = used()
    for _ in range(2):
        assert len(dataset("many", balance="w")) == 150_000
        assert 4 * 150_000 <= used() - before < 5 * 150_000
    # The last has no room until another gives way.
    for share in range(3):
        assert len(dataset("huge", balance="w", split=(0, 1 - share / 100)))
