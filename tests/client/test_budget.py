"""A loader's buffers stay within `prefetch_bytes`, and a mixture within a few streams."""

import contextlib
import gc
import signal
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import pyarrow as pa
import pytest

from batchwire import Arrays, Dataset, Loader, Mixture
from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto.order.mixed import Blend, whole_weights
from support.processes import eventually
from support.rows import as_is, ids, remove_large_files, save
from support.servers import FREE_PORTS, read_call, serve, serve_all

MIB = 2**20
LARGE, LARGE_ROWS, SMALL_ROWS = 200_000, 800, 300_000
SIZES = {
    "large first": [LARGE] * LARGE_ROWS + [1] * SMALL_ROWS,
    "large later": [1] * 30 + [LARGE] * LARGE_ROWS + [1] * SMALL_ROWS,
    "all large": [LARGE] * LARGE_ROWS,
}


@pytest.fixture(scope="module")
def skewed(tmp_path_factory):
    folder, datasets = tmp_path_factory.mktemp("skewed"), {}
    for name, sizes in SIZES.items():
        offsets = np.append(0, np.cumsum(sizes))
        values = pa.LargeListArray.from_arrays(offsets, np.ones(offsets[-1], np.uint8))
        datasets[name] = save(folder / f"{name}.arrow", {"id": range(len(sizes)), "x": values})
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(serve_all(folder, datasets)).address for _ in range(2)]
    remove_large_files(folder)


def ring_bytes():
    """The shared memory of this process, which tracemalloc does not see."""
    lines = Path("/proc/self/maps").read_text().splitlines()
    spans = (line.split()[0].split("-") for line in lines if "batchwire-ring" in line)
    return sum(int(stop, 16) - int(start, 16) for start, stop in spans)


def in_order(weights, rows, length):
    """The ids of a mixture whose sources are not shuffled."""
    found = np.empty(rows, np.int64)
    for _, slots, _ in Blend(whole_weights(weights), 0, (0,) * len(weights)).deal(np.arange(rows)):
        found[slots] = np.arange(len(slots)) % length
    return found.tolist()


@pytest.mark.parametrize("seed", range(8))
def test_buffers_stay_within_the_budget_and_one_batch(skewed, seed):
    chance = np.random.default_rng(seed)
    name, sources = list(SIZES)[seed % 3], [1, 2, 5, 40][seed % 4]
    replicas = 2 if sources == 1 else chance.integers(1, 3)
    budget, batch_size = int(chance.choice([48, 64, 128])) * MIB, int(chance.integers(4, 20))
    data = Dataset(skewed[:replicas], name, transport=("shared_memory", "grpc")[seed // 4 % 2])
    # Past the last large row of one source, or more than any budget from many.
    rows = (1500 if sources <= 2 else 700) + 30 * sources * (name == "large later")
    weights = chance.uniform(0.2, 1, sources)
    if sources > 1:
        data = Mixture([(data, weight) for weight in weights], rows_per_epoch=10**6)
    loader = Loader(data, batch_size, prefetch_bytes=budget, collate_fn=Arrays(masks=False))
    seen = []
    gc.collect()
    tracemalloc.start()
    try:
        for batch in loader:
            if not seen:
                # A slow step, during which the buffers fill.
                time.sleep(1.5)
                rings = ring_bytes()
            seen += batch["id"].tolist()
            if len(seen) >= rows:
                break
        peak = tracemalloc.get_traced_memory()[1] + rings
    finally:
        tracemalloc.stop()
    assert seen == in_order(weights, len(seen), len(SIZES[name]))
    assert len(seen) >= min(rows, len(data))
    assert 4 * MIB < peak < budget + batch_size * LARGE


def arrow_bytes():
    pools = {
        pool.backend_name: pool for pool in (pa.default_memory_pool(), pa.system_memory_pool())
    }
    return sum(pool.bytes_allocated() for pool in pools.values())


def test_many_compressed_sources_count_at_their_full_size(tmp_path):
    zeros = pa.FixedSizeListArray.from_arrays(np.zeros(500 * 2**13, np.uint8), 2**13)
    path = save(tmp_path / "t.arrow", {"id": range(500), "x": zeros})
    with serve(tmp_path, path, *FREE_PORTS) as server:
        data = Dataset(server.address, compression="zstd")
        mixture = Mixture([(data, 1)] * 50, rows_per_epoch=14_000)
        gc.collect()
        before, seen = arrow_bytes(), []
        for batch in Loader(mixture, 16, prefetch_bytes=32 * MIB, collate_fn=Arrays()):
            seen += batch["id"].tolist()
            assert arrow_bytes() - before < 32 * MIB
    assert seen == in_order([1] * 50, 14_000, 500)


def test_compressed_rows_far_above_the_mean_count_at_their_full_size(skewed):
    def collate(batch):
        assert arrow_bytes() - before < 48 * MIB
        return {"id": np.array(batch["id"].to_pylist())}

    data = Dataset(skewed[0], "large first", compression="zstd")
    mixture = Mixture([(data, 1)] * 2, rows_per_epoch=600)
    gc.collect()
    before = arrow_bytes()
    seen = ids(Loader(mixture, 9, prefetch_bytes=48 * MIB, collate_fn=collate))
    assert seen == in_order([1, 1], 600, len(data))


@pytest.mark.parametrize("world_size", [1, 3])
@pytest.mark.parametrize("prefetch_bytes", [0, 256 * MIB])
def test_many_sources_give_the_rows_that_each_gives_alone(counting, world_size, prefetch_bytes):
    weights = np.random.default_rng(0).integers(0, 9, 40).tolist()
    mixture = Mixture([(counting[23], weight) for weight in weights], rows_per_epoch=9000)
    options = {"world_size": world_size, "prefetch_bytes": prefetch_bytes, "collate_fn": as_is}
    ranks = [Loader(mixture, 3, rank=rank, **options) for rank in range(world_size)]
    found = [row for _ in range(2) for step in zip(*ranks, strict=True) for row in step]
    assert pa.Table.from_batches(found)["id"].to_pylist() == in_order(weights, 18_000, 23)


def test_ranks_that_mix_hundreds_of_sources_fit_a_server_with_few_streams(tmp_path):
    path = save(tmp_path / "t.arrow", {"id": np.arange(100)})
    with serve(tmp_path, path, *FREE_PORTS, "--max-streams", 24) as server:
        mixture = Mixture([(Dataset(server.address), 1) for _ in range(300)], rows_per_epoch=1200)
        loaders = [Loader(mixture, 300, rank=rank, world_size=2) for rank in range(2)]
        with ThreadPoolExecutor() as pool:
            found = list(pool.map(ids, loaders))
    steps = np.reshape(in_order([1] * 300, 1200, 100), (2, 2, 300))
    assert found == [steps[:, rank].ravel().tolist() for rank in range(2)]


def test_many_sources_wait_for_a_server_that_others_have_filled(tmp_path, caplog):
    path = save(tmp_path / "t.arrow", {"id": np.arange(100)})
    with (
        serve(tmp_path, path, *FREE_PORTS, "--max-streams", 1) as server,
        grpc.insecure_channel(server.address, [("grpc.http2.bdp_probe", 0)]) as channel,
        ThreadPoolExecutor() as pool,
    ):
        mixture = Mixture([(Dataset(server.address), 1)] * 60, rows_per_epoch=120)
        other = read_call(channel, pb.Selection(), pb.Runs(length=10**9, count=1), run_on=True)
        next(other)
        reading = pool.submit(ids, Loader(mixture, 60))
        eventually(lambda: "is full" in caplog.text or reading.done())
        other.cancel()
        assert reading.result() == in_order([1] * 60, 120, 100)
    assert caplog.text.count("is full") == 1


def test_many_sources_route_round_a_frozen_replica_together(tmp_path, caplog):
    path = save(tmp_path / "t.arrow", {"id": np.arange(100)})
    with serve(tmp_path, path, *FREE_PORTS) as frozen, serve(tmp_path, path, *FREE_PORTS) as other:
        dataset = Dataset([frozen.address, other.address], timeout=600)
        loader = Loader(Mixture([(dataset, 1)] * 600, rows_per_epoch=1200), 600, prefetch_bytes=0)
        frozen.process.send_signal(signal.SIGSTOP)
        assert ids(loader) == in_order([1] * 600, 1200, 100)
    assert "Lost the replica" not in caplog.text
