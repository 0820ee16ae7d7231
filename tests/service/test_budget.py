"""The server's buffers stay within `--memory-limit`, and a full server says that it is full."""

import contextlib
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import pytest

from batchwire import BatchwireError, Dataset, Loader, Mixture
from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto import refusals
from batchwire_service.tables.base import SELECTION
from support.processes import eventually
from support.rows import as_is, ids, save
from support.servers import get, read_call, serve_all

MIB = 2**20
ROWS, LARGE = 1200, 400_000
SKEWS = {
    "all large": lambda chance: np.full(ROWS, LARGE),
    "large later": lambda chance: np.where(np.arange(ROWS) < 200, 1, LARGE),
    "heavy tail": lambda chance: np.minimum(chance.pareto(0.5, ROWS) * 2000, 6 * MIB).astype(int),
}


def used(server):
    return get(server, "/memory").json()["budget"]["used_bytes"]


def resident(server, key):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return 1024 * int(re.search(rf"{key}:\s*(\d+)", status)[1])


def swelling(folder, sizes, limit):
    path = save(folder / "t.arrow", {"id": np.arange(len(sizes)), "size": sizes})
    settings = {"path": path, "transform": "user_transforms:swell", "transform_workers": 3}
    return serve_all(folder, {"t": settings}, "--memory-limit", limit)


@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="It reads Linux's /proc")
@pytest.mark.parametrize("seed", range(3))
def test_a_transform_stays_within_the_limit_and_one_batch(tmp_path, monkeypatch, seed):
    # Freed memory then leaves the process at once, so what is resident is what is held.
    monkeypatch.setenv("ARROW_DEFAULT_MEMORY_POOL", "system")
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", str(2**18))
    chance = np.random.default_rng(seed)
    sizes = list(SKEWS.values())[seed % 3](chance)
    limit, batch_size = int(chance.choice([64, 96])) * MIB, int(chance.integers(8, 40))
    sources, world_size = int(chance.choice([1, 3])), int(chance.integers(1, 3))

    def read(rank):
        data = Dataset(server.address, augment=True)
        if sources > 1:
            data = Mixture([(data, 1)] * sources, rows_per_epoch=ROWS)
        seen = []
        for batch in Loader(data, batch_size, rank=rank, world_size=world_size, collate_fn=as_is):
            for row, blob in zip(*batch.to_pydict().values(), strict=True):
                assert blob == bytes([row % 256]) * sizes[row]
                seen.append(row)
        return seen

    with swelling(tmp_path, sizes, limit) as server, ThreadPoolExecutor() as pool:
        ids(Loader(Dataset(server.address), 100))
        Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")
        before = resident(server, "VmRSS")
        seen = np.concatenate(list(pool.map(read, range(world_size))))
        growth = resident(server, "VmHWM") - before
        eventually(lambda: not used(server))
    assert sorted(seen) == sorted(list(range(ROWS // sources)) * sources)
    assert MIB < growth < limit + np.sort(sizes)[-batch_size:].sum()


def test_a_large_result_is_counted_or_refused_by_its_row(tmp_path):
    with swelling(tmp_path, [1, 1, 15 * MIB, 1, 30 * MIB], 64 * MIB) as server:
        with grpc.insecure_channel(server.address) as channel:
            call = read_call(channel, pb.Selection(augment=True), pb.Runs(length=3, count=1))
            eventually(lambda: used(server) >= 45 * MIB)
            call.cancel()
        seen = []
        with pytest.raises(BatchwireError, match=r"Row 4 of 't' needs.*--memory-limit"):
            seen.extend(ids([b]) for b in Loader(Dataset(server.address, augment=True), 1))
        assert seen == [[0], [1], [2], [3]]
        assert get(server, "/datasets/t").json()["serving_errors"] == 1


@pytest.mark.parametrize("size", [30 * MIB, 200 * MIB])
def test_a_row_that_is_refused_leaves_the_others_served(tmp_path, size):
    with swelling(tmp_path, [1] * 7 + [size], 64 * MIB) as server:
        whole = Loader(Dataset(server.address, augment=True), 8)
        with pytest.raises(BatchwireError, match=r"Row 7 of 't' needs"):
            ids(whole)
        others = Dataset(server.address, augment=True, filters=[("id", "<", 7)])
        assert ids(Loader(others, 8)) == list(range(7))


def test_a_full_server_keeps_held_selections_and_has_new_ones_wait(tmp_path, caplog):
    path = save(tmp_path / "t.arrow", {"id": np.arange(4000), "blob": [bytes(2**14)] * 4000})
    split, whole = pb.Selection(split=pb.Split(stop=0.9)), pb.Runs(length=3000, count=1)
    with (
        serve_all(tmp_path, {"t": path}, "--memory-limit", "14MiB") as server,
        grpc.insecure_channel(server.address, [("grpc.http2.bdp_probe", 0)]) as channel,
        contextlib.ExitStack() as streams,
    ):

        def refusal(selection):
            with pytest.raises(grpc.RpcError) as caught:
                next(read_call(channel, selection, whole))
            assert dict(caught.value.trailing_metadata())[refusals.KEY] == "full"
            return caught.value.details()

        for _ in range(2):
            next(call := read_call(channel, split, whole))
            streams.callback(call.cancel)
        assert refusal(pb.Selection()).startswith("A new stream needs 6")
        # Had it been evicted, there would be no room to compute it again.
        assert refusal(split).startswith("A new stream needs 6")
        assert refusal(pb.Selection(split=pb.Split(stop=0.8))).startswith(SELECTION)

        with ThreadPoolExecutor() as pool:
            making = pool.submit(Dataset, server.address, split=(0, 0.5))
            eventually(lambda: "is full" in caplog.text)
            streams.close()
            assert 1800 < len(making.result()) < 2200
        assert get(server, "/datasets/t").json()["serving_errors"] == 0


def test_a_selection_that_can_never_fit_is_not_waited_for(tmp_path):
    path = save(tmp_path / "t.arrow", {"id": np.zeros(3_000_000, np.int8)})
    with (
        serve_all(tmp_path, {"t": path}, "--memory-limit", "14MiB") as server,
        pytest.raises(BatchwireError, match=r"^This selection needs.*--memory-limit"),
    ):
        Dataset(server.address, filters=[("id", "==", 0)], timeout=600)
