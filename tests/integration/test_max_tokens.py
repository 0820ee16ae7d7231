"""Batches within a token budget."""

import collections
import hashlib
import pickle
from itertools import islice

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchwire import Arrays, BatchwireError, Dataset, Loader, Mixture
from batchwire_proto.hashing import keys
from batchwire_proto.order import budgeted
from batchwire_proto.steps import UnevenSteps
from support.clips import encode, noise
from support.ragged import Run, token_rows
from support.rows import as_is, ids, save
from support.shards import addresses, configure, save_files, serve_shards

ROWS, FEW = 6000, 300
TABLE = token_rows(ROWS)
LENGTHS = np.array([len(row) for row in TABLE["input_ids"].to_pylist()])
CLIPS = [2000 + 137 * at**2 for at in range(12)]
LONGER = """
def longer(row):
    return {"input_ids": [*row["input_ids"], 0]}
"""


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    """The addresses of a whole server, and of two shards of the same datasets."""
    folder = tmp_path_factory.mktemp("budget")
    few = token_rows(FEW, ROWS).append_column("weight", [np.arange(FEW) % 3 + 0.5])
    clips = {"id": range(len(CLIPS)), "audio": [encode(noise(n), "flac") for n in CLIPS]}
    (folder / "lengthening.py").write_text(LONGER)
    datasets = {
        "many": save_files(folder / "many", TABLE, 4),
        "few": save_files(folder / "few", few, 4),
        "clips": {"path": save_files(folder / "clips", clips, 2), "audio": {"sample_rate": 8000}},
        "pairs": save(folder / "pairs.parquet", {"a": [[1], [1, 2]], "b": [[1, 2, 3], [1]]}),
    }
    configure(folder, datasets)
    with serve_shards(folder, 2) as shards:
        datasets["streamed"] = {"path": folder / "few", "mode": "stream", "window": 20_000}
        datasets["longer"] = {"path": folder / "few", "map": "lengthening:longer"}
        configure(folder, datasets)
        with serve_shards(folder, [None]) as (whole,):
            yield whole.address, addresses(shards)


@pytest.fixture(scope="module")
def many(servers):
    return Dataset(servers[0], "many")


def budget_loader(data, max_tokens=1024, **options):
    return Loader(data, max_tokens=max_tokens, **{"shuffle": True, "collate_fn": as_is} | options)


def id_lists(loader):
    return [ids([batch]) for batch in loader]


@given(
    st.lists(st.integers(0, 300), min_size=1, max_size=200),
    st.integers(304, 3000),
    st.sampled_from([1, 3, 1000]),
    st.booleans(),
    st.sampled_from([1, 8]),
)
def test_any_lengths_are_cut_within_the_budget(lengths, tokens, rows, is_flat, multiple):
    lengths, budget = np.array(lengths), budgeted.TokenBudget(tokens, rows, is_flat, 999, multiple)
    order, sizes = budgeted.cut(lengths, budget, keys("test", tokens))
    assert sorted(order) == list(range(len(lengths)))
    assert len(sizes) == budgeted.count(lengths, budget)
    for batch in np.split(lengths[order], sizes.cumsum()[:-1]):
        padded = -(-batch // multiple) * multiple
        assert 0 < len(batch) <= rows
        assert (padded.sum() if is_flat else padded.max() * len(batch)) <= tokens


@given(st.lists(st.integers(1, 6), min_size=1, max_size=12), st.integers(1, 9))
def test_a_short_last_step_divides_its_batches(sizes, world_size):
    bounds = np.cumsum([5, *sizes])
    ranks = [UnevenSteps.of(bounds, rank, world_size) for rank in range(world_size)]
    assert {(len(each.rows), each.strides.sum()) for each in ranks} == {
        (-(-len(sizes) // world_size), sum(sizes))
    }
    taken = []
    for each in ranks:
        spans = [range(start, start + n) for start, n in zip(each.starts, each.rows, strict=True)]
        assert all(span and not set(span[1:]) & set(bounds) for span in spans)
        taken += [row for span in spans[: -1 if each.repeats_last else None] for row in span]
    assert sorted(taken) == list(range(5, bounds[-1]))


@pytest.mark.parametrize(("flatten", "least"), [(False, 0.9), (True, 0.97)])
def test_real_tokens_fill_the_budget_with_no_trend(many, flatten, least):
    loader = budget_loader(many, collate_fn=Arrays(flatten=flatten), group_rows=3000)
    steps, epochs = len(loader), [list(loader) for _ in range(3)]
    for batches in epochs:
        assert len(batches) == steps
        assert sorted(ids(batches)) == list(range(ROWS))
        assert max(batch["input_ids"].size for batch in batches) <= 1024
        means = np.array([LENGTHS[batch["id"]].mean() for batch in batches])
        quarters = [part.mean() for part in np.array_split(means, 4)]
        assert quarters == pytest.approx([means.mean()] * 4, rel=0.1)
    assert LENGTHS.sum() / steps / 1024 > least
    first, second = ({frozenset(batch["id"]) for batch in batches} for batches in epochs[:2])
    assert len(first & second) < 0.05 * steps


def test_the_ranks_of_a_step_get_similar_lengths(many):
    steps = Run(many, 4, max_tokens=512, shuffle=True).finish_epoch()[:-1]
    longest = np.array([[LENGTHS[ids([batch])].max() for batch in step] for step in steps])
    assert np.median(longest.max(1) / longest.min(1)) < 1.3


def test_the_budget_follows_the_collate_fn_and_batch_size(many):
    options = {"max_length": 50, "pad_to_multiple": 16}
    loader = budget_loader(many, 128, batch_size=5, collate_fn=Arrays(**options))
    shapes = {batch["input_ids"].shape for batch in loader}
    assert {(2, 64), (2, 48), (4, 32), (5, 16)} <= shapes
    assert all(rows * width <= 128 and rows <= 5 for rows, width in shapes)
    jagged = budget_loader(many, collate_fn=Arrays(flatten=["input_ids"]))
    assert len(jagged) == len(budget_loader(many, collate_fn=Arrays(flatten=True)))


def test_audio_is_counted_in_the_samples_that_are_served(servers):
    for where in servers:
        loader = budget_loader(Dataset(where, "clips"), 20_000, collate_fn=Arrays())
        batches = list(loader)
        assert sorted(ids(batches)) == list(range(len(CLIPS)))
        assert 15_000 < max(batch["audio"].size for batch in batches) <= 20_000


def of_kind(kind, where):
    def few(name="few", **options):
        return Dataset(where, name, columns=["id", "input_ids"], **options)

    def mixed(name):
        pairs = [(few(name), 2), (few(filters=[("id", "<", ROWS + 9)]), 0.2), (few("many"), 1)]
        return Mixture(pairs, rows_per_epoch=250, schedule={130: [1, 0, 3], 300: [5, 1, 0]})

    return {
        "plain": few,
        "selected": lambda: few(filters=[("id", "!=", ROWS)], split=(0.1, 0.9)),
        "drawn": lambda: few(weights="weight"),
        "mixed": lambda: mixed("few"),
        "streamed": lambda: few("streamed"),
        "mixed and streamed": lambda: mixed("streamed"),
    }[kind]()


# Stored states resume into these orders, so they may never change: a hash of the batches of two
# epochs, padded and flattened.
VECTORS = {
    "plain": "8455319e9b40",
    "selected": "88c289c100c9",
    "drawn": "2faf88b9fcf5",
    "mixed": "3043ccefba28",
    "streamed": "395887e7813f",
    "mixed and streamed": "b49e8b62cbc8",
}
OPTIONS = {"max_tokens": 400, "shuffle": True, "seed": 7, "group_rows": 110}


@pytest.fixture(scope="module", params=VECTORS)
def case(request, servers):
    """The data on one server and on shards, and its batches in each of two epochs."""
    here = of_kind(request.param, servers[0])
    there = here if "streamed" in request.param else of_kind(request.param, servers[1])
    loader = Loader(here, collate_fn=as_is, **OPTIONS)
    return request.param, here, there, [id_lists(loader), id_lists(loader)]


def test_the_batches_never_change(case):
    kind, data, _, epochs = case
    flat = Loader(data, collate_fn=Arrays(flatten=True), **OPTIONS)
    text = repr([epochs, id_lists(flat), id_lists(flat)])
    assert hashlib.sha256(text.encode()).hexdigest()[:12] == VECTORS[kind]


@settings(max_examples=3)
@given(st.integers(1, 5), st.integers(1, 5), st.integers(0, 3))
def test_the_batches_are_the_same_at_any_world_size_and_on_shards(case, first, second, stop):
    _, here, there, epochs = case
    run = Run(here, first, **OPTIONS)
    assert {len(loader) for loader in run.loaders} == {-(-len(epochs[0]) // first)}
    run.take(stop)
    run.resume(there, second, **OPTIONS)
    run.finish_epoch()
    assert {len(loader) for loader in run.loaders} == {len(run.finish_epoch())}
    assert run.rows == [row for batches in epochs for batch in batches for row in batch]
    later = [batch for (epoch, _), step in run.taken.items() if epoch for batch in step]
    whole = len(epochs[1]) // second * second
    assert later[:whole] == epochs[1][:whole]


def test_drop_last_drops_the_batches_of_a_short_step(case):
    _, data, _, (batches, _) = case
    world_size = next(size for size in range(3, 99) if len(batches) % size)
    run = Run(data, world_size, drop_last=True, **OPTIONS)
    steps = len(run.loaders[0])
    assert len(run.finish_epoch()) == steps == len(batches) // world_size
    assert [batch for step in run.taken.values() for batch in step] == batches[: steps * world_size]
    with pytest.raises(BatchwireError, match=f"from 0 to {steps - 1}"):
        run.loaders[0].batch_at(steps)


def test_rewinding_to_smaller_budgets_loses_no_row(case):
    _, data, _, epochs = case
    loader, taken = Loader(data, collate_fn=Arrays(), **OPTIONS), []
    smaller = {2: 300, 3: 200, 11: 250}
    for batch in loader:
        assert batch["input_ids"].size <= loader.max_tokens
        if max_tokens := smaller.pop(len(taken), None):
            loader.rewind(max_tokens=max_tokens)
        else:
            taken.append(ids([batch]))
    assert taken[:2] == epochs[0][:2]
    assert [ids([loader.batch_at(step)]) for step in (1, 2, 3, 11)] == [*taken[1:4], taken[11]]
    found = collections.Counter(row for batch in taken for row in batch)
    expected = collections.Counter(row for batch in epochs[0] for row in batch)
    # A mixture begins its rhythm anew, which moves each source's end by a few rows.
    assert found.total() == expected.total()
    assert (found - expected).total() <= (4 if isinstance(data, Mixture) else 0)


def test_a_copy_goes_on_with_the_same_batches(many):
    loader = budget_loader(many)
    expected = id_lists(budget_loader(many))
    assert id_lists(islice(loader, 3)) + id_lists(pickle.loads(pickle.dumps(loader))) == expected


def test_a_row_that_cannot_fit_is_named_before_any_batch(servers):
    row = int(LENGTHS.argmax())
    named = (
        rf"Row {row} \(000.parquet, row {row}\) of dataset 'many' has length 200 .*max_tokens=199"
    )
    for where in servers:
        with pytest.raises(BatchwireError, match=named):
            budget_loader(Mixture([(Dataset(where, "many"), 1)]), 199)
    loader = budget_loader(Dataset(servers[0], "many"), 200)
    with pytest.raises(BatchwireError, match=named):
        loader.rewind(max_tokens=199)
    assert loader.max_tokens == 200
    with pytest.raises(BatchwireError, match="at least 256"):
        budget_loader(loader.dataset, 200, collate_fn=Arrays(pad_to_multiple=128))


def test_what_cannot_be_counted_is_refused(servers, many):
    pairs = Dataset(servers[0], "pairs")
    with pytest.raises(BatchwireError, match=r"2 are ragged.*group_by_length.*'a'.*'b'"):
        budget_loader(pairs)
    assert [len(budget_loader(pairs, 4, group_by_length=name)) for name in "ab"] == [1, 2]
    with pytest.raises(BatchwireError, match=r"'input_ids' came with length.*map"):
        list(budget_loader(Dataset(servers[0], "longer")))
    padding = Arrays(pad_to_multiple=64)
    with pytest.raises(BatchwireError, match="subclass of Tensors"):
        list(budget_loader(many, collate_fn=lambda rows: padding(rows)))
    with pytest.raises(BatchwireError, match="Leave out max_tokens"):
        budget_loader(many, shuffle=False, sampler=range(3))
    with pytest.raises(BatchwireError, match="max_tokens must be an integer"):
        budget_loader(many, 0)
    with pytest.raises(BatchwireError, match="made without max_tokens"):
        Loader(many, 4).rewind(max_tokens=500)
    grouped = Loader(many, 4, shuffle=True, group_by_length=True)
    with pytest.raises(BatchwireError, match="max_tokens=None"):
        budget_loader(many).load_state_dict(grouped.state_dict())


def test_an_empty_selection_has_no_steps(servers):
    loader = budget_loader(Dataset(servers[0], "many", filters=[("id", "<", 0)]))
    assert (len(loader), list(loader)) == (0, [])
    loader.load_state_dict(loader.state_dict())
    assert pa.Table.from_batches(list(loader), loader.dataset.schema).num_rows == 0
