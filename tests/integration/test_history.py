"""Schedules of weights, and finding the steps of a run again after any change."""

import json
import random
from itertools import islice

import numpy as np
import pytest

from batchwire import Arrays, BatchwireError, Dataset, Loader, Mixture
from batchwire._data.history import detached
from support.ragged import Run, token_rows
from support.rows import as_is, ids, save
from support.servers import serve_all

# The ids of a dataset begin at its number times this.
SPAN = 10_000


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("history")
    files = {
        name: save(folder / f"{name}.parquet", token_rows(rows, SPAN * number))
        for number, (name, rows) in enumerate({"a": 3000, "b": 3000, "c": 150}.items())
    }
    with serve_all(folder, files) as server:
        yield [Dataset(server.address, name) for name in files]


def mixture(parts, weights=(1, 1), schedule=None, rows=100):
    return Mixture(list(zip(parts, weights, strict=False)), rows_per_epoch=rows, schedule=schedule)


def plain(data, batch_size=10, state=None, **options):
    loader = Loader(data, batch_size, collate_fn=as_is, **options)
    if state:
        loader.load_state_dict(json.loads(json.dumps(state)))
    return loader


def shares(rows):
    return np.bincount(np.array(rows) // SPAN, minlength=2).tolist()


def assert_each_source_ran_on(rows):
    for first in 0, SPAN:
        own = sorted(row for row in rows if first <= row < first + SPAN)
        assert own == list(range(first, first + len(own)))


@pytest.mark.parametrize("size", [{"batch_size": 7}, {"batch_size": None, "max_tokens": 300}])
def test_weights_change_at_their_rows_across_epochs(parts, size):
    loader = plain(mixture(parts, (1, 0), {33: [1, 3], 153: [0, 1], 250: [1, 1]}), **size)
    rows = [row for _ in range(3) for row in ids(loader)]
    found = [
        shares(rows[start:stop]) for start, stop in [(0, 33), (33, 153), (153, 250), (250, 300)]
    ]
    assert found == [[33, 0], [30, 90], [0, 97], [25, 25]]
    assert_each_source_ran_on(rows)


def test_a_schedule_is_a_resume_with_those_weights(parts):
    first = plain(mixture(parts, (3, 1)), shuffle=True)
    rows = ids(islice(first, 4))
    rows += ids(plain(mixture(parts, (1, 2)), state=first.state_dict(), shuffle=True))
    assert rows == ids(plain(mixture(parts, (3, 1), {40: [1, 2]}), shuffle=True))


@pytest.mark.parametrize("size", [{}, {"batch_size": None, "max_tokens": 300, "group_rows": 25}])
def test_a_resume_may_alter_the_future(parts, size):
    before = plain(mixture(parts, (1, 1), {5: [3, 1], 70: [1, 0]}), **size)
    rows, altered = ids(islice(before, 2)), mixture(parts, (1, 1), {5: [3, 1], 80: [0, 1]})
    assert rows + ids(plain(altered, state=before.state_dict(), **size)) == ids(
        plain(altered, **size)
    )


def test_a_long_schedule_keeps_the_state_small_and_the_past_at_hand(parts):
    schedule = {3 * row: [1, 1 + row] for row in range(1, 1000)}
    loader = plain(mixture(parts, schedule=schedule))
    early = ids(loader)[50:60]
    loader.set_epoch(25, step=3)
    state = loader.state_dict()
    assert len(json.dumps(state)) < 800
    assert ids([plain(loader.dataset, state=state).batch_at(5, epoch=0)]) == early
    # Without its past entries it goes on exactly, and does not guess at earlier steps.
    future = mixture(parts, schedule={row: own for row, own in schedule.items() if row > 2500})
    forgetful = plain(future, state=state)
    assert ids(forgetful) == ids(loader)
    with pytest.raises(BatchwireError, match="give it those again"):
        forgetful.batch_at(5, epoch=0)
    assert ids([plain(loader.dataset, state=forgetful.state_dict()).batch_at(5, epoch=0)]) == early


def test_a_schedule_counts_on_when_the_sources_change(parts):
    first = plain(mixture(parts))
    ids(islice(first, 3))
    later = plain(mixture(parts, (1, 1, 0), {50: [0, 0, 1]}, rows=70))
    later.load_state_dict(first.state_dict(), strict=False)
    assert [row // SPAN for row in ids(later)] == [0, 1] * 10 + [2] * 50
    with pytest.raises(BatchwireError, match="from before a state was loaded"):
        later.batch_at(1, epoch=0)


def test_a_nested_mixture_shares_its_scheduled_weight(parts):
    inner = mixture(parts, (1, 3))
    outer = Mixture([(inner, 0), (parts[2], 1)], rows_per_epoch=50, schedule={10: [1, 0]})
    assert shares(ids(plain(outer))) == [10, 30, 10]


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        ([1, 2], "schedule must be a dict"),
        ({5: [1]}, r"list of 2 weights in schedule\[5\]"),
        ({5: "ab"}, r"list of 2 weights in schedule\[5\]"),
        ({5: [0, 0]}, r"Every weight is 0 in schedule\[5\]"),
        ({5: [1, -1]}, r"weight -1 in schedule\[5\]"),
        ({-1: [1, 1]}, "Each key of schedule"),
        ({0.5: [1, 1]}, "Each key of schedule"),
    ],
)
def test_a_bad_schedule_is_refused(parts, schedule, message):
    with pytest.raises(BatchwireError, match=message):
        mixture(parts, schedule=schedule)


def test_an_inner_schedule_is_refused(parts):
    with pytest.raises(BatchwireError, match="give that the schedule"):
        Mixture([(mixture(parts, schedule={5: [1, 0]}), 1)])


@pytest.mark.parametrize("seed", range(8))
def test_every_step_is_found_after_any_changes(parts, seed):
    rng, is_mixed, is_budgeted = random.Random(seed), seed % 4 > 0, seed > 3
    weights, schedule = (1, 1), {}

    def data():
        return mixture(parts, weights, schedule, 150) if is_mixed else parts[2]

    def options():
        size = {"max_tokens": rng.choice([200, 330]), "group_rows": 60}
        size = size if is_budgeted else {"batch_size": rng.randint(3, 20)}
        return size | {"collate_fn": Arrays(flatten=seed % 2 == 1), "shuffle": not is_mixed}

    run = Run(data(), rng.randint(1, 3), **options())
    for _ in range(5):
        run.take(rng.randint(1, 5))
        other = rng.choice([(0, 1), (3, 1), (1, 2)])
        schedule = {row: own for row, own in schedule.items() if row <= len(run.rows)}
        if schedule or rng.random() < 0.3:
            schedule[len(run.rows) + rng.randint(1, 20)] = other
        else:
            weights = other
        run.resume(data(), rng.randint(1, 3), **options())
    # Both sources get to give the rows that they had left over.
    schedule = {row: own for row, own in schedule.items() if row <= len(run.rows)}
    schedule[len(run.rows) + 1] = 1, 1
    run.resume(data(), 1, **options())
    run.finish_epoch(), run.finish_epoch()
    assert_each_source_ran_on(run.rows)
    if not is_mixed:
        assert set(np.bincount(np.array(run.rows) % SPAN)) == {len(run.rows) // 150}
    loaders = [run.loader(data(), rank, 3, run.state()) for rank in range(3)]
    for (epoch, step), batches in list(run.taken.items())[:16]:
        rank = rng.randrange(len(batches))
        assert ids([loaders[rank].batch_at(step, epoch)]) == batches[rank]
    epoch, step = list(run.taken)[6]
    earlier = [
        rows
        for key, each in run.taken.items()
        for rows in each
        if (epoch, 0) <= key < (epoch, step)
    ]
    loaders[0].set_epoch(epoch, step=step)
    assert loaders[0].state_dict()["position"] == sum(map(len, earlier))


def test_steps_keep_their_numbers_and_origins_after_a_smaller_batch(parts):
    loader, taken = plain(parts[2], 16, shuffle=True), []
    for batch in loader:
        if len(taken) == 3 and loader.batch_size == 16:
            loader.rewind(5)
        else:
            taken.append(ids([batch]))
    assert [ids([loader.batch_at(step)]) for step in range(len(taken))] == taken
    assert [2 * SPAN + row for row in loader.origins(2)["row"].to_pylist()] == taken[2]
    with pytest.raises(BatchwireError, match=f"from 0 to {len(taken) - 1}, not"):
        loader.batch_at(len(taken))
    loader.set_epoch(0, step=2)
    assert ids([loader.batch_at(2)]) == taken[2]
    assert ids(islice(loader, 1)) == taken[2][:5] == ids([loader.batch_at(2)])


def test_going_back_repeats_the_weights_of_then_through_a_resume(parts):
    first = plain(mixture(parts, (3, 1)))
    rows = ids(islice(first, 5))
    second = plain(mixture(parts, (0, 1)), state=first.state_dict())
    rows += ids(second)
    second.set_epoch(0, step=2)
    again = ids(islice(second, 1))
    assert again + ids(plain(second.dataset, state=second.state_dict())) == rows[20:]


def test_going_back_forgets_no_step_until_it_is_taken_again(parts):
    first = plain(parts[2])
    taken = [ids([batch]) for batch in islice(first, 10)]
    first.set_epoch(0, step=2)
    other = plain(parts[2], 7, state=first.state_dict())
    assert ids([other.batch_at(5)]) == taken[5]
    assert ids([other.batch_at(10)]) == list(range(2 * SPAN + 100, 2 * SPAN + 107))


def test_a_loader_that_had_gone_back_follows_a_new_schedule(parts):
    first = plain(mixture(parts))
    ids(first)
    second = plain(mixture(parts, (1, 3)), state=first.state_dict())
    second.set_epoch(0, step=2)
    third = plain(mixture(parts, (1, 1), {50: [1, 0], 90: [1, 3]}), state=second.state_dict())
    assert shares(ids(third)[30:70]) == [40, 0]


def test_a_loop_goes_on_from_a_step_of_its_epoch(parts):
    loader, rows = plain(parts[2], 20, drop_last=True), []
    for batch in loader:
        if loader.step - 1 == 2:
            loader.set_epoch(0, step=5)
            continue
        rows += ids([batch])
    assert [row % SPAN for row in rows] == [*range(40), *range(100, 140)]
    assert plain(parts[2], 20, loader.state_dict(), drop_last=True).step == loader.step == 7


def test_hundreds_of_budgets_within_one_group_resume(parts):
    loader, rows = plain(parts[0], None, max_tokens=200), []
    for change, batch in enumerate(islice(loader, 300)):
        if change % 2:
            loader.rewind(max_tokens=200 + change // 2 % 2)
        else:
            rows += ids([batch])
    rows += ids(plain(parts[0], None, loader.state_dict(), max_tokens=900))
    assert sorted(rows) == list(range(3000))


def test_budgets_go_on_when_the_sources_change(parts):
    def loaded(data, state):
        loader = plain(data, None, max_tokens=300, group_rows=40)
        loader.load_state_dict(state, strict=False)
        return loader

    first = plain(mixture(parts), None, max_tokens=300, group_rows=40)
    rows = ids(islice(first, 2))
    second = loaded(mixture(parts, (1, 1, 1)), first.state_dict())
    steps, batches = len(second), [ids([batch]) for batch in second]
    assert steps == 2 + len(batches)
    assert not set(rows) & {row for batch in batches for row in batch}
    alone = plain(parts[2], None, max_tokens=300, group_rows=40)
    ids(islice(alone, 2))
    whole = loaded(Mixture([(parts[2], 1)]), alone.state_dict())
    assert whole.state_dict()["sources"][0]["used"] == 150


def test_a_rank_that_a_step_did_not_have_is_told(parts):
    first = plain(parts[2], world_size=2, rank=0)
    ids(islice(first, 2))
    wider = plain(parts[2], state=first.state_dict(), world_size=3, rank=2)
    assert ids([wider.batch_at(2)]) == list(range(2 * SPAN + 60, 2 * SPAN + 70))
    with pytest.raises(BatchwireError, match="world size 2, so rank 2 had no batch"):
        wider.batch_at(1)


def test_a_samplers_steps_are_counted_as_they_were_taken(parts):
    first = plain(parts[0], 10, sampler=range(100))
    ids(islice(first, 3))
    second = plain(parts[0], 4, state=first.state_dict(), sampler=range(100))
    second.set_epoch(0, step=5)
    assert ids(islice(second, 1)) == [38, 39, 40, 41]


def test_a_state_without_a_history_is_not_guessed_at(parts, caplog):
    first = plain(parts[2])
    taken = [ids([batch]) for batch in islice(first, 3)]
    released, _ = detached(first.state_dict())
    assert ids([plain(parts[2], state=released).batch_at(1)]) == taken[1]
    assert "taken to have had batch size 10" in caplog.text
    other = plain(parts[2], 7, state=released)
    assert ids([other.batch_at(5)]) == ids(islice(other, 1))
    with pytest.raises(BatchwireError, match="another batch size"):
        other.batch_at(4)


def test_a_damaged_history_is_refused(parts):
    loader = plain(parts[2])
    ids(islice(loader, 1))
    state = loader.state_dict()
    with pytest.raises(BatchwireError, match="history in the state's fingerprint"):
        loader.load_state_dict(state | {"fingerprint": state["fingerprint"].replace("[10,", "[9,")})


def test_a_stored_history_keeps_its_meaning(parts):
    """Two steps on two ranks at 400 tokens and equal weights, and then six as this loader takes."""
    history = (
        'dfc24a63{"legs":[[0,0,0,[0,2,false,[400,4194304,false,1099511627776,1]],false],'
        "[0,51,2,[0,1,false,[250,4194304,false,1099511627776,1]],false]],"
        '"recuts":[[0,51,0,100,[400,4194304,false,1099511627776,1],[50,50]]],'
        '"stints":[[0,0,[536870912,536870912],[0,0]],'
        '[51,51,[357913941,715827883],[25,26],70,1,"dbd5b9e8c1292c2f"]],'
        '"step":8,"group":[70,100],"dealt":[54,50]}'
    )
    loader = plain(mixture(parts, (1, 2), {70: [3, 1]}), None, max_tokens=250, shuffle=True)
    state = loader.state_dict() | {"position": 84, "weights_since": 70}
    state["fingerprint"] = f"{loader.dataset.fingerprint} history:{history}"
    for source, weight in zip(state["sources"], (3 * 2**28, 2**28), strict=True):
        source |= {"weight": weight, "used": 42}
    loader.load_state_dict(state)
    assert detached(loader.state_dict()) == detached(state)
    firsts = [2574, 10892, 10545, 11311, 12434, 1556, 191, 1496, 2826, 10896]
    assert [ids([loader.batch_at(step)])[0] for step in range(10)] == firsts
