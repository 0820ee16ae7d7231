import json
from itertools import islice

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchwire import BatchwireError, Dataset, Loader, Mixture, Tensors
from batchwire_proto.order.mixed import Blend, whole_weights
from support.rows import as_is, ids, save
from support.servers import serve_all

weights_of_three = st.lists(st.sampled_from([0, 0.01, 1, 2, 7.3]), min_size=3, max_size=3).filter(
    any
)


@given(
    st.lists(st.floats(0.001, 100) | st.just(0), min_size=1, max_size=8).filter(any),
    st.integers(0, 2**55),
)
def test_proportions_hold_within_a_few_rows_over_any_stretch(weights, start):
    blend = Blend(whole_weights(weights), 0, (0,) * len(weights))
    dealt = list(blend.deal(start + np.arange(3000)))
    assert sorted(np.concatenate([slots for _, slots, _ in dealt])) == list(range(3000))
    before, after = blend.used(start), blend.used(start + 3000)
    assert sum(after) - sum(before) == 3000
    for source, slots, positions in dealt:
        counts = np.cumsum(np.bincount(slots, minlength=3000))
        assert np.ptp(counts - np.arange(1, 3001) * weights[source] / sum(weights)) <= 3
        assert positions.tolist() == list(range(before[source], after[source]))


def by_source(batches, count):
    pairs = [pair for b in batches for pair in zip(ids([b], "source_id"), ids([b]), strict=True)]
    return [[row for source, row in pairs if source == index] for index in range(count)]


@pytest.fixture(scope="module")
def sources(server):
    return [Dataset(server.address, name, row_ids=True) for name in ("n5", "n23", "n23")]


def test_each_source_is_shuffled_and_repeated_on_its_own(sources):
    loader = Loader(Mixture(zip(sources, (2, 1, 1), strict=True)), 8, shuffle=True)
    assert len(loader.dataset) == 51
    few, many, again = by_source([batch for _ in range(4) for batch in loader], 3)
    assert (len(few), len(many), len(again)) == (102, 51, 51)
    for rows, size in ((few, 5), (many, 23), (again, 23)):
        laps = [rows[start : start + size] for start in range(0, len(rows) - size + 1, size)]
        assert all(sorted(lap) == list(range(size)) for lap in laps)
        assert laps[0] != laps[1]
    assert many != again


@settings(max_examples=25)
@given(
    st.lists(
        st.tuples(weights_of_three, st.integers(1, 9), st.integers(0, 9)), min_size=2, max_size=4
    )
)
def test_weights_may_change_at_any_resume(sources, legs):
    state, batches = None, []
    for weights, batch_size, steps in legs:
        loader = Loader(Mixture(zip(sources, weights, strict=True), rows_per_epoch=30), batch_size)
        if state:
            loader.load_state_dict(json.loads(json.dumps(state)))
        leg = list(islice(loader, steps))
        for rows, weight in zip(by_source(leg, 3), weights, strict=True):
            assert abs(len(rows) - len(ids(leg)) * weight / sum(weights)) <= 2
        batches, state = batches + leg, loader.state_dict()
    for rows, source, saved in zip(by_source(batches, 3), sources, state["sources"], strict=True):
        assert rows == [index % len(source) for index in range(saved["used"])]


def test_a_stored_state_still_loads(sources):
    released = "2b0f572596e1a85e62763dafd2e7e446", "78fcc51a74cfc985bd41760f850b1ba8"

    def source(index, weight, used):
        return {
            "fingerprint": released[index],
            "selection": {},
            "weight": weight,
            "used": used,
        }

    stored = {
        "version": 1,
        "fingerprint": "bd208ba60ac999424288c00416ed888f",
        "selection": {"shuffle": False, "rows_per_epoch": 28},
        "seed": 0,
        "epoch": 1,
        "position": 2,
        "weights_since": 9,
        "sources": [source(0, 2**28, 12), source(1, 3 * 2**28, 18)],
    }
    loader = Loader(Mixture([(sources[0], 1), (sources[1], 3)]), 6)
    loader.load_state_dict(stored)
    assert [source["used"] for source in loader.state_dict()["sources"]] == [12, 18]
    batch = next(iter(loader))
    assert (ids([batch], "source_id"), ids([batch])) == ([0, 1, 1, 1, 0, 1], [2, 18, 19, 20, 3, 21])


def test_a_state_of_other_sources_is_refused(sources):
    state = Loader(Mixture([(sources[0], 1), (sources[1], 1)]), 1).state_dict()
    for data, message in (
        (Mixture([(sources[1], 1), (sources[0], 1)]), "Source 0 of the state is from other data"),
        (Mixture([(sources[0], 1)]), "mixture of 2 datasets, not 1"),
        (Mixture([(sources[0], 1), (sources[1], 1)], rows_per_epoch=9), "rows_per_epoch"),
        (sources[0], "other data"),
    ):
        with pytest.raises(BatchwireError, match=message):
            Loader(data, 1).load_state_dict(state)


def test_large_batches_and_many_calls(server, wide):
    for batch_size in (3, 100):
        loader = Loader(
            Mixture([(wide, 1), (wide, 2)], rows_per_epoch=300), batch_size, shuffle=True
        )
        assert all((batch["image"] == batch["id"][:, None]).all() for batch in loader)
    mixture = Mixture([(Dataset(server.address, name), 1) for name in ("n8193", "n4097")])
    assert ids(Loader(mixture, 1, rank=1, world_size=2)) == ids(Loader(mixture, 9999))[1::2]


@pytest.mark.parametrize("width", [1, 9, 600])
def test_tensors_are_dealt_as_record_batches_are(tmp_path, width):
    rows = np.arange(3000)
    columns = {
        "x": list(rows.repeat(width).reshape(-1, width)),
        "gap": [None, *rows[1:]],
        "on": rows % 3 == 0,
    }
    with serve_all(tmp_path, {"t": save(tmp_path / "t.arrow", columns)}) as server:
        mixture = Mixture([(Dataset(server.address), weight) for weight in (5, 1, 2)])
        tensors = Tensors(dtypes={"gap": "float32"})
        quick, plain = (
            Loader(mixture, 77, shuffle=True, collate_fn=f) for f in (tensors, lambda b: tensors(b))
        )
        for got, expected in zip(quick, plain, strict=True):
            assert got.keys() == expected.keys()
            for key in got:
                assert got[key].dtype == expected[key].dtype
                np.testing.assert_array_equal(np.asarray(got[key]), np.asarray(expected[key]))


def test_schemas_are_joined_or_refused(tmp_path):
    a = {"n": pa.array([1], pa.int8()), "x": [[1, 2]], "text": ["a"], "label": ["p"], "f": [1]}
    b = {
        "x": [[3]],
        "n": [None],
        "text": pa.array(["b"], pa.large_string()),
        "label": ["q"],
        "f": [0.5],
    }
    b["n"] = pa.array([None], pa.int32())
    files = {
        name: {"path": save(tmp_path / f"{name}.arrow", t), "encode": "label"}
        for name, t in (("a", a), ("b", b))
    }
    with serve_all(tmp_path, files) as server:

        def mixture(first, second=None):
            pairs = ("a", first), ("b", second or first)
            return Mixture(
                [(Dataset(server.address, name, columns=c.split()), 1) for name, c in pairs]
            )

        batch = Loader(mixture("n x text", "text x n"), 2).batch_at(0)
        assert str(batch["n"].dtype).removeprefix("torch.") == "int32"
        assert batch["n_mask"].tolist() == [True, False]
        assert (batch["x"].tolist(), batch["text"]) == ([[1, 2], [3, 0]], ["a", "b"])
        for columns, message in (
            (["f"], "'f' is int64 in .*'a'.* but is double in .*'b'"),
            (["label"], "'label' .* has other classes"),
            (["n x", "n"], "'x' is in .*'a'.* but not in .*'b'"),
        ):
            with pytest.raises(BatchwireError, match=message):
                mixture(*columns)


def test_bad_weights_are_named(sources, counting):
    for pairs in ([], sources, [(sources[0], -1)], [(sources[0], 0)], [(counting[0], 1)]):
        with pytest.raises(BatchwireError, match="weight"):
            Mixture(pairs)


def test_a_mixture_of_mixtures_is_that_of_their_datasets(sources):
    few, many, again = sources
    inner = Mixture([(few, 1), (Mixture([(many, 5), (again, 10)]), 3)], rows_per_epoch=7)
    nested = Mixture([(inner, 4), (few, 4)], rows_per_epoch=80)
    flat = Mixture([(few, 1), (many, 1), (again, 2), (few, 4)], rows_per_epoch=80)
    assert len(Mixture([(inner, 1), (few, 1)])) == 12
    first, second = (Loader(data, 8, shuffle=True, collate_fn=as_is) for data in (nested, flat))
    expected = list(second)
    assert list(map(len, by_source(expected, 4))) == [10, 10, 20, 40]
    assert list(islice(first, 3)) == expected[:3]
    second.load_state_dict(first.state_dict())
    assert list(second) == expected[3:]


@pytest.fixture(scope="module")
def varied(tmp_path_factory):
    """Serves `t0` to `t3`. Their rows differ in every column, and some are far larger."""
    folder, files = tmp_path_factory.mktemp("varied"), {}
    for number in range(4):
        rows = np.arange(300) + 1000 * number
        columns = {
            "id": rows,
            "dense": list(rows.repeat(300).reshape(-1, 300)),
            "ragged": [np.full(row % 7 if row % 100 else 200_000, row) for row in rows],
            "text": [f"row {row}" if row % 5 else None for row in rows],
            "nested": [{"on": bool(row % 2), "words": ["w"] * (row % 3)} for row in rows],
        }
        files[f"t{number}"] = save(folder / f"{number}.arrow", columns)
    with serve_all(folder, files) as served:
        yield served, pa.concat_tables(pa.ipc.open_file(f).read_all() for f in files.values())


@pytest.mark.parametrize("columns", [["id", "dense"], ["id", "ragged", "text", "nested"]])
@pytest.mark.parametrize("count", [2, 60])
def test_the_server_interleaves_its_sources_as_the_client_does(varied, columns, count):
    server, stored = varied

    def epoch(compressions):
        def source(number):
            filters = [("id", ">=", 1000 * (number % 4) + number)]
            options = {"columns": columns, "filters": filters, "row_ids": True}
            compression = compressions[number % len(compressions)]
            return Dataset(server.address, f"t{number % 4}", compression=compression, **options)

        mixture = Mixture([(source(n), 1 + n % 3) for n in range(count)], rows_per_epoch=2000)
        return pa.Table.from_batches(Loader(mixture, 37, shuffle=True, collate_fn=as_is))

    # Only sources that are compressed alike share their calls.
    together, apart = epoch([None]), epoch([None, "lz4"])
    assert together.equals(apart)
    places = together["source_id"].to_numpy() % 4 * 300 + together["row_id"].to_numpy()
    rows = together.select(columns)
    assert rows.equals(stored.select(columns).take(places).cast(rows.schema))
