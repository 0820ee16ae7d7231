"""Each transport keeps every guarantee."""

import itertools
import json

import numpy as np
import psutil
import pyarrow as pa
import pytest

from batchwire import Arrays, BatchwireError, Dataset, Loader, Mixture
from support import corpus
from support.processes import eventually
from support.rows import as_is, ids, read_table, save
from support.servers import TRANSPORTS, cli_output, memory, serve_all

MIB = 2**20
WIDE_ROWS, WIDE_ITEMS = 1500, 2**14
each_transport = pytest.mark.parametrize("transport", TRANSPORTS)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("transports"), np.arange(WIDE_ROWS)
    wide = pa.FixedSizeListArray.from_arrays(np.repeat(rows.astype("i4"), WIDE_ITEMS), WIDE_ITEMS)
    # Some are larger than a frame, and one than a whole ring.
    sizes = [1, 3 * MIB, 0, 9 * MIB, 700_000, 5, 2 * MIB]
    blobs = [np.random.default_rng(size).bytes(size) for size in sizes]
    datasets = corpus.datasets(folder) | {
        "wide": save(folder / "wide.arrow", {"id": rows, "x": wide}),
        "shorter": save(folder / "shorter.arrow", {"id": rows[:500], "x": wide[:500]}),
        "large": save(folder / "large.arrow", {"id": range(len(blobs)), "blob": blobs}),
        "slow": {"path": folder / "few.parquet", "transform": "user_transforms:very_slow"},
        "faulty": {"path": folder / "wide.arrow", "transform": "user_transforms:faulty"},
    }
    # Its packing is kept within the budget, which tests here expect to find empty.
    del datasets["whole"]
    with serve_all(folder, datasets, "--socket-port", 0) as server:
        yield server


@pytest.mark.parametrize(
    "name", ["plain", "packed", "images", "noisy", "streamed images", "wide", "large"]
)
@pytest.mark.parametrize("compression", [None, "lz4"])
def test_batches_are_the_same(served, name, compression):
    options = {"augment": True, "row_ids": True, "compression": compression}
    datasets = [Dataset(served.address, name, transport=each, **options) for each in TRANSPORTS]
    first, *others = (read_table(dataset, 5, shuffle=True) for dataset in datasets)
    assert sorted(first["row_id"].to_pylist()) == list(range(len(datasets[0])))
    assert others == [first] * len(others)


@each_transport
@pytest.mark.parametrize("collate_fn", [None, Arrays(), as_is])
@pytest.mark.parametrize("batch_size", [3, 100])
def test_batches_that_are_kept_stay_as_they_came(served, transport, collate_fn, batch_size):
    """The rows come to five times the largest ring."""
    dataset = Dataset(served.address, "shorter", transport=transport)
    loader = Loader(dataset, batch_size, shuffle=True, collate_fn=collate_fn)
    kept = list(loader)
    assert loader.stats()["transport"] == transport
    assert sorted(ids(kept)) == list(range(500))
    for batch in kept:
        values = batch["x"].flatten() if collate_fn is as_is else batch["x"]
        assert np.array_equal(np.ravel(values), np.repeat(np.asarray(batch["id"]), WIDE_ITEMS))


@each_transport
@pytest.mark.parametrize("prefetch_bytes", [0, 64 * MIB])
def test_a_mixture_has_the_same_rows(served, transport, prefetch_bytes):
    def rows(kind):
        sources = [(Dataset(served.address, "wide", transport=kind), w) for w in (3, 1, 2)]
        mixture = Mixture(sources, rows_per_epoch=600)
        for batch in Loader(mixture, 7, shuffle=True, prefetch_bytes=prefetch_bytes):
            assert (batch["x"] == batch["id"][:, None]).all()
            yield from batch["id"].tolist()

    assert list(rows(transport)) == list(rows("grpc"))


@each_transport
def test_a_trainer_that_waits_holds_the_server_back_and_a_break_ends_the_read(served, transport):
    eventually(lambda: not memory(served)["streams"])
    dataset = Dataset(served.address, "wide", transport=transport)
    loader, sent = Loader(dataset, 8, prefetch_bytes=8 * MIB), [0]

    def has_stopped():
        (stream,) = memory(served)["streams"]
        assert stream["transport"] == transport
        sent.append(stream["bytes_sent"])
        return len(set(sent[-10:])) == 1

    for _ in loader:
        eventually(has_stopped)
        break
    assert 0 < sent[-1] < 24 * MIB
    eventually(lambda: not memory(served)["streams"])
    assert memory(served)["budget"]["used_bytes"] == 0


@each_transport
def test_an_error_comes_with_its_own_words(served, transport):
    loader = Loader(Dataset(served.address, "faulty", transport=transport), 1)
    with pytest.raises(BatchwireError, match=r"On rows 1001.* raised KeyError"):
        loader.batch_at(1001)
    assert ids([loader.batch_at(7)]) == [7]


def test_a_server_that_is_slow_is_not_taken_for_a_lost_socket(served, caplog):
    dataset = Dataset(served.address, "slow", transport="socket", augment=True, timeout=2)
    assert ids(Loader(dataset, 7)) == list(range(7))
    assert all("answers but sends no rows" in record.message for record in caplog.records)


@each_transport
def test_passes_leave_no_descriptor_open_on_either_side(served, transport):
    loader = Loader(Dataset(served.address, "wide", transport=transport), 8, prefetch_bytes=MIB)
    processes = psutil.Process(), psutil.Process(served.process.pid)

    def passes(count):
        for step in range(count):
            assert len(list(itertools.islice(loader, 2))) == 2
            loader.batch_at(step)

    passes(2)
    before = [process.num_fds() for process in processes]
    passes(20)
    eventually(lambda: all(p.num_fds() <= n + 2 for p, n in zip(processes, before, strict=True)))


@pytest.mark.parametrize(("asked", "used"), [("auto", "shared_memory"), ("socket", "socket")])
def test_bench_names_the_transport(served, asked, used):
    command = "bench", served.address, "plain", "--seconds", 0.1, "--json", "--transport", asked
    assert json.loads(cli_output(*command))["transport"] == used
