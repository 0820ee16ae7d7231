"""For any files, number of shards and loader, the batches are those of one server.

BATCHWIRE_TEST_SHARD_CASES widens the sweep. It also runs at the client's floors, without torch.
"""

import functools
import json
import os
import pickle
import random

import numpy as np
import pyarrow as pa
import pytest

from batchwire import Arrays, BatchwireError, Dataset, Loader, Mixture
from support.ranks import job, rows_of
from support.rows import as_is, ids, save
from support.servers import TRANSPORTS
from support.shards import comparable, configure, fleets, save_files, two_epochs

CASES = int(os.environ.get("BATCHWIRE_TEST_SHARD_CASES", 12))
TABLES = 2 + CASES // 30
# Each number is a fleet to start.
FEW, MANY = (2, 4) if CASES > 12 else (3, 3)
COUNTS = [1, FEW, MANY]


def write_random(folder, seed):
    """Files of very different lengths, some empty, which differ in types, nulls and classes."""
    chance, first = np.random.default_rng(seed), 0
    for file in range(chance.integers(4, 10)):
        rows = int(chance.choice([0, 1, 9, 40, 90])) if file else 30
        columns = {
            "id": np.arange(first, first := first + rows),
            "x": chance.integers(100, size=rows).astype(chance.choice(["int16", "int64"])),
            "w": (chance.random(rows) * chance.integers(3, size=rows)).astype(np.float32),
            "kind": pa.array([f"k{file + k}" for k in chance.integers(2, size=rows)], pa.string()),
            "score": pa.array(chance.random(rows), mask=chance.random(rows) < 0.3 * (file == 3)),
            "tokens": pa.array(
                [list(range(n)) for n in chance.integers(3, 12 if file else 4, size=rows)],
                pa.list_(pa.int32()),
            ),
        }
        save(folder / f"{file}.parquet", columns)
    return {"path": folder, "encode": ["kind"]} if seed % 2 else folder


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    datasets = {f"t{seed}": write_random(folder / f"t{seed}", seed) for seed in range(TABLES)}
    tokens = {"input_ids": [list(range(row % 13)) for row in range(90)]}
    path, pack = save_files(folder / "tokens", tokens, 7), {"length": 16, "end_token": 99}
    datasets["packed"] = {"path": path, "pack": pack}
    datasets["whole"] = {"path": path, "pack": pack | {"whole": True}}
    for split, files in ("train", 4), ("test", 1):
        rows = {"id": range(5 * files), "tokens": [[7] * (row % 4) for row in range(5 * files)]}
        save_files(folder / "splits" / split, rows, files)
    configure(folder, datasets | {"splits": folder / "splits"})
    with fleets(folder, "--socket-port", 0) as started:
        yield started


def assert_same(one, many, batch_size, **options):
    expected = two_epochs(one, batch_size, **options)
    assert comparable(two_epochs(many, batch_size, **options)) == comparable(expected)
    return expected


@pytest.mark.parametrize("seed", range(CASES))
def test_any_selection_gives_any_rank_the_batches_of_one_server(fleet, seed):
    pick = random.Random(seed).choice
    selection = {
        "filters": pick([None, None, [("x", "<", 60)], [("kind", "in", ["k0", "k1", "k4"])]]),
        "split": pick([None, (0.1, 0.8)]),
        "columns": pick([None, None, ["tokens", "id"]]),
        "compression": pick([None, None, "lz4", "zstd"]),
        **pick([{}, {}, {"weights": "w"}, {"balance": "kind"}, {"balance": "x"}]),
    }
    name, transport = f"t{pick(range(TABLES))}", TRANSPORTS[seed % 3]
    one, many = (
        Dataset(fleet(count), name, row_ids=True, transport=transport, **selection)
        for count in (None, pick(COUNTS))
    )
    assert many.schema.equals(one.schema, check_metadata=True)
    assert (len(many), many.classes) == (len(one), one.classes)
    world_size = pick([1, 2, 3])
    options = {
        "shuffle": pick([True, True, False]),
        "seed": pick([0, 2**64 - 1, seed]),
        "drop_last": pick([True, False]),
        "world_size": world_size,
        "rank": pick(range(world_size)),
        "collate_fn": pick([as_is, Arrays(), None]),
        "prefetch_bytes": pick([0, 2**28]),
        **pick([{}, {"group_by_length": "tokens", "group_rows": pick([50, 65536])}]),
    }
    batch_size = pick([1, 3, 7] if options["drop_last"] else [2, 16, 1000])
    assert_same(one, many, batch_size, **options)


def test_draws_and_grouping_are_those_of_one_server(fleet):
    one, many = (Dataset(fleet(n), "t0", split=(0, 0.9), weights="w") for n in (None, FEW))
    options = {"shuffle": True, "seed": 2**64 - 1, "group_by_length": "tokens", "group_rows": 40}
    batches = assert_same(one, many, 8, collate_fn=Arrays(), **options)
    assert len(set(ids(batches))) < len(one)
    even = (Dataset(fleet(n), "t0", balance="kind") for n in (None, FEW))
    pairs = zip((one, many), even, strict=True)
    mixed = (Mixture([(a, 2), (b, 1)], rows_per_epoch=2 * len(one)) for a, b in pairs)
    assert_same(*mixed, 8, rank=1, world_size=2, **options)


@pytest.mark.parametrize("sources", [2, 9])
def test_mixtures_of_sharded_and_whole_datasets(fleet, sources):
    def mixture(counts):
        parts = [
            Dataset(fleet(counts[at % len(counts)]), "t0", split=(at / 20, 1), row_ids=True)
            for at in range(sources)
        ]
        return Mixture([(part, 1 + at) for at, part in enumerate(parts)], rows_per_epoch=250)

    one, many = mixture([None]), mixture([MANY, None, FEW])
    assert_same(one, many, 32, shuffle=True, rank=1, world_size=2, collate_fn=Arrays())


@pytest.mark.parametrize(
    ("name", "selection", "rows"),
    [
        ("t0", {"filters": [("id", "<", 0)]}, 0),
        ("t0", {"filters": [("id", "<", 0)], "balance": "kind"}, 0),
        ("t0", {"filters": [("id", "<", 3)]}, 3),
        ("t0", {"filters": [("id", "<", 3)], "balance": "kind"}, 3),
        ("splits/test", {}, 5),
        ("splits/train", {}, 20),
    ],
)
def test_some_or_all_shards_have_no_row(fleet, name, selection, rows):
    one, many = (Dataset(fleet(n), name, row_ids=True, **selection) for n in (None, MANY))
    assert len(many) == rows
    assert many.schema.equals(one.schema, check_metadata=True)
    assert comparable(list(many)) == comparable(list(one))
    assert len(assert_same(one, many, 1, shuffle=True, group_by_length="tokens")) == 2 * rows


def test_single_rows_single_batches_rewinding_and_copies(fleet):
    def seen(count):
        data = Dataset(fleet(count), "t1", weights="w", row_ids=True)
        loader = Loader(data, 5, shuffle=True, group_by_length="tokens", collate_fn=as_is)
        found = [data[0], data[-1], loader.batch_at(3), loader.batch_at(0, epoch=7)]
        found.append(next(iter(loader)))
        loader.rewind(batch_size=2)
        copy = pickle.loads(pickle.dumps(data))
        return comparable([*found, *loader, copy[7], *two_epochs(copy, 50, shuffle=True)])

    assert seen(MANY) == seen(None)


@pytest.mark.parametrize(
    ("selection", "options"),
    [
        ({"columns": ["nope"]}, {}),
        ({"filters": [("nope", "=", 1)]}, {}),
        ({"weights": "nope"}, {}),
        ({"weights": "kind"}, {}),
        ({"balance": "tokens"}, {}),
        ({"weights": "w", "filters": [("w", "=", 0)]}, {}),
        ({}, {"group_by_length": "x"}),
        ({"name": "nope"}, {}),
        ({"name": "splits"}, {}),
        ({"name": "packed", "weights": "input_ids"}, {}),
        ({"name": "packed"}, {"group_by_length": "input_ids"}),
    ],
)
def test_what_one_server_refuses_is_refused_in_the_same_words(fleet, selection, options):
    def refusal(count):
        with pytest.raises(BatchwireError) as error:
            two_epochs(Dataset(fleet(count), **{"name": "t0", **selection}), 4, **options)
        return error.type, str(error.value)

    assert refusal(FEW) == refusal(None)


def mixed(connect):
    return Mixture([(connect("t0"), 3), (connect("t0", balance="kind"), 1)], rows_per_epoch=90)


@pytest.mark.parametrize(
    "make",
    [
        lambda connect: connect("t1", weights="w"),
        lambda connect: connect("packed"),
        lambda connect: connect("whole", split=(0, 0.7)),
        mixed,
    ],
    ids=["weighted", "packed", "packed whole", "mixed"],
)
def test_a_state_moves_between_any_numbers_of_shards_and_ranks(fleet, make):
    data = {n: make(functools.partial(Dataset, fleet(n), row_ids=True)) for n in COUNTS}
    unbroken = job(data[1], {}, 1000, 1)
    expected, seen, state = rows_of(unbroken) + rows_of(unbroken), [], None
    for count, world_size, steps in (MANY, 3, 1), (1, 1, 2), (FEW, 2, None), (MANY, 1, None):
        loaders = job(data[count], {}, 2, world_size)
        for loader in loaders if state else []:
            loader.load_state_dict(json.loads(state))
        seen += rows_of(loaders, steps)
        state = json.dumps(loaders[0].state_dict())
    assert len(seen) > 30
    assert seen == expected


@pytest.mark.parametrize(("saved", "loaded"), [(None, FEW), (FEW, None)])
def test_a_state_moves_between_a_whole_server_and_shards(fleet, saved, loaded):
    for make in (lambda connect: connect("t0"), mixed):
        data = (make(functools.partial(Dataset, fleet(n), row_ids=True)) for n in (saved, loaded))
        old, new = (job(each, {}, 4, 1) for each in data)
        rows_of(old, 1)
        for loader in *old, *new:
            loader.load_state_dict(old[0].state_dict())
        assert rows_of(new) == rows_of(old)
