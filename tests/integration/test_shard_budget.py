"""Rows far larger than the mean, from all shards at once. The shard-memory benchmark has 32."""

from itertools import islice

import pytest

from batchwire import Dataset, Loader
from support.held_memory import LARGE, peak_of_epoch, save_skewed
from support.processes import eventually
from support.rows import as_is, ids
from support.servers import memory
from support.shards import addresses, configure, serve_shards

MIB, SHARDS = 2**20, 4
GROUPED = {"shuffle": True, "group_by_length": "x"}


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("skewed")
    configure(folder, {"t": save_skewed(folder / "t", SHARDS, 20, 400)})
    with serve_shards(folder, SHARDS, "--socket-port", 0) as started:
        yield started


def test_buffers_stay_within_the_budget_and_one_batch(servers):
    """Over the transport that holds the most, with its rings."""
    data, budget = Dataset(addresses(servers), transport="shared_memory"), 12 * MIB
    seen, peak = peak_of_epoch(data, 4, budget, 0.5, **GROUPED)
    assert sorted(seen) == list(range(len(data)))
    assert MIB < peak < budget + 4 * LARGE


def test_a_trainer_that_pauses_holds_no_stream_and_goes_on_from_the_exact_row(servers):
    data = Dataset(addresses(servers))
    expected = ids(Loader(data, 4, collate_fn=as_is))
    batches = iter(Loader(data, 4, collate_fn=as_is, prefetch_bytes=0))
    # To the first large rows, of which more have been asked for than may be held.
    seen = ids(islice(batches, 101))
    eventually(lambda: not any(memory(server)["streams"] for server in servers), 10)
    assert seen + ids(batches) == expected == list(range(len(data)))


def test_compressed_rows_are_counted_as_they_were_sent(servers):
    def row_bytes(compression):
        loader = Loader(Dataset(addresses(servers), compression=compression), 64, collate_fn=as_is)
        ids(loader)
        return loader.stats()["bytes_per_second"] / loader.stats()["rows_per_second"]

    assert 0 < row_bytes("zstd") < row_bytes(None) / 10
