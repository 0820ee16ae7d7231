"""What stream mode fetches and keeps, counted at a real object store."""

import contextlib
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import pyarrow as pa
import pytest

from batchwire import BatchwireError, Dataset, Loader
from support.processes import eventually
from support.rows import ids, save
from support.servers import FREE_PORTS, get, serve, serve_all
from support.store_proxy import StoreProxy

FILES, GROUPS, GROUP_ROWS, WIDTH = 20, 8, 128, 512
ROWS = FILES * GROUPS * GROUP_ROWS
MIB = 2**20


def values(rows):
    rows = rows.astype("u4")[:, None]
    found = np.arange(WIDTH, dtype="u4") * 40503 * (rows + 7)
    found += rows * np.uint32(2654435761)
    return found.view("i4")


def write(path, rows, group_rows=GROUP_ROWS):
    x = pa.FixedSizeListArray.from_arrays(values(rows).reshape(-1), WIDTH)
    options = {"row_group_size": group_rows, "use_dictionary": False, "compression": "none"}
    return save(path, {"id": rows, "x": x}, **options)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """40 MiB, in row groups of a quarter MiB."""
    folder = tmp_path_factory.mktemp("groups")
    for number, rows in enumerate(np.split(np.arange(ROWS), FILES)):
        write(folder / f"part-{number}.parquet", rows)
    return folder


@pytest.fixture(scope="module")
def stored(s3_server, files):
    return s3_server.upload(files, "streamed"), sum(file.stat().st_size for file in files.iterdir())


@pytest.fixture
def start(s3_server, stored, tmp_path):
    with contextlib.ExitStack() as stack:

        def start(limit, window="1MiB"):
            proxy = stack.enter_context(StoreProxy(s3_server.endpoint))
            (tmp_path / "batchwire.toml").write_text(
                f'[datasets.data]\npath = "{stored[0]}"\nendpoint = "{proxy.endpoint}"\n'
                f'mode = "stream"\nwindow = "{window}"'
            )
            arguments = *FREE_PORTS, "--cache-limit", limit
            return stack.enter_context(serve(tmp_path, *arguments, env=s3_server.env)), proxy

        yield start


def disk(folder):
    total = 0
    for file in (folder / ".cache").glob("*/*/*"):
        with contextlib.suppress(FileNotFoundError):
            total += file.stat().st_size
    return total


def checked(batches):
    for batch in batches:
        assert np.array_equal(batch["x"].numpy(), values(batch["id"].numpy()))
        yield batch


def test_eight_ranks_share_one_read_of_thrice_the_cache(start, stored, tmp_path):
    server, proxy = start("13MiB", "4MiB")
    assert proxy.body_bytes < stored[1] / 100
    dataset, seen = Dataset(server.address), []
    loaders = [Loader(dataset, 128, shuffle=True, rank=rank, world_size=8) for rank in range(8)]
    # Ranks that iterate may be further apart, in gRPC's buffers alone, than this cache is large.
    for step in range(len(loaders[0])):
        seen += ids(checked(loader.batch_at(step) for loader in loaders))
        assert get(server, "/memory").json()["cache"]["used_bytes"] <= 13 * MIB
    assert sorted(seen) == list(range(ROWS)) != seen
    assert proxy.body_bytes <= 1.1 * stored[1]
    assert 0 < disk(tmp_path) <= 13 * MIB


def test_a_resume_reads_only_its_window(start, stored):
    server, proxy = start("8MiB", "2MiB")
    loader = Loader(Dataset(server.address), 8, shuffle=True)
    proxy.reset()
    assert len(ids(checked([loader.batch_at(len(loader) * 9 // 10 + 3)]))) == 8
    assert 1.5 * MIB < proxy.body_bytes < 2.5 * MIB


def test_the_next_window_is_read_ahead(start):
    server, proxy = start("8MiB", "2MiB")
    proxy.reset()
    Loader(Dataset(server.address), 256, shuffle=True).batch_at(0)
    eventually(lambda: proxy.body_bytes > 3.5 * MIB)


def test_a_sparse_selection_is_read_ahead_too(start):
    server, proxy = start("8MiB", "2MiB")
    proxy.reset()
    Loader(Dataset(server.address, split=(0, 0.02)), 8, shuffle=True).batch_at(0)
    eventually(lambda: proxy.body_bytes > 3 * MIB)


def test_only_the_requested_columns_are_fetched(start, stored):
    server, proxy = start("4MiB")
    assert ids(Loader(Dataset(server.address, columns=["id"]), 999)) == list(range(ROWS))
    assert proxy.body_bytes < stored[1] / 50


def test_cached_row_groups_serve_other_epochs_seeds_and_columns(start, stored, tmp_path):
    server, proxy = start("1GiB", "4MiB")
    loader = Loader(Dataset(server.address), 512, shuffle=True)
    for _ in range(5):
        assert sorted(ids(checked(loader))) == list(range(ROWS))
    assert disk(tmp_path) < 4 * stored[1]
    other = Loader(Dataset(server.address, columns=["id"]), 512, shuffle=True, seed=9)
    assert sorted(ids(other)) == list(range(ROWS))
    assert proxy.body_bytes <= 1.1 * stored[1]


def test_more_trainers_than_the_cache_has_windows(files, tmp_path):
    datasets = {"a": {"path": files / "part-[0-5].parquet", "mode": "stream", "window": "2MiB"}}
    every = list(range(6 * GROUPS * GROUP_ROWS))
    with serve_all(tmp_path, datasets, "--cache-limit", "5MiB", module="cramped") as server:

        def loader(size, seed, **options):
            return Loader(Dataset(server.address), size, shuffle=True, seed=seed, **options)

        stalled = [iter(loader(8, seed, prefetch_bytes=0)) for seed in (7, 8)]
        firsts = [ids([next(batches)]) for batches in stalled]
        with ThreadPoolExecutor(4) as pool:
            epochs = pool.map(lambda seed: sorted(ids(checked(loader(64, seed)))), range(4))
            assert list(epochs) == [every] * 4
        assert sorted(firsts[0] + ids(checked(stalled[0]))) == every
        stalled[1].close()
        eventually(lambda: get(server, "/memory").json()["budget"]["used_bytes"] == 0)


def test_faults_of_the_store_lose_no_row(start):
    server, proxy = start("8MiB", "2MiB")
    faults = {3: "503", 20: "cut", 37: "cut body"}
    proxy.fault = lambda _: faults.get(len(proxy.requests) % 53)
    assert sorted(ids(checked(Loader(Dataset(server.address), 64, shuffle=True)))) == list(
        range(ROWS)
    )


def test_a_trainer_that_leaves_while_the_store_hangs_is_let_go(start):
    server, proxy = start("8MiB", "2MiB")
    proxy.fault = lambda _: "hang"
    loader, errors = Loader(Dataset(server.address), 8), []

    def train():
        with pytest.raises(BatchwireError) as raised:
            list(loader)
        errors.append(raised)

    (trainer := threading.Thread(target=train)).start()
    eventually(lambda: get(server, "/memory").json()["streams"])
    loader.close()
    trainer.join()
    eventually(lambda: not get(server, "/memory").json()["streams"])
    assert errors
    server.process.terminate()
    assert server.process.wait(20) == 0


def test_an_object_that_is_replaced_is_named(s3_server, tmp_path):
    url = s3_server.upload(write(tmp_path / "a.parquet", np.arange(10)), "replaced/a.parquet")
    (tmp_path / "batchwire.toml").write_text(f'[datasets.a]\npath = "{url}"\nmode = "stream"')
    with serve(tmp_path, *FREE_PORTS, env=s3_server.env) as server:
        s3_server.upload(write(tmp_path / "a.parquet", np.arange(10)[::-1]), "replaced/a.parquet")
        with pytest.raises(BatchwireError, match=r"replaced/a\.parquet.*changed"):
            list(Loader(Dataset(server.address), 4))


def test_an_outage_of_the_store_is_named_and_outlived(s3, s3_proxy, tmp_path):
    url = s3.upload(write(tmp_path / "a.parquet", np.arange(10)), "outage/a.parquet")
    (tmp_path / "batchwire.toml").write_text(f'[datasets.a]\npath = "{url}"\nmode = "stream"')
    with serve(tmp_path, *FREE_PORTS, env={"AWS_MAX_ATTEMPTS": "1"}) as server:
        loader = Loader(Dataset(server.address, timeout=2), 4)
        s3_proxy.fault = lambda _: "503"
        with pytest.raises(BatchwireError, match=r"Reading from .* failed.*outage/a.*unreachable"):
            list(loader)
        s3_proxy.fault = lambda _: None
        assert ids(loader) == list(range(10))


def test_a_local_file_that_changes_is_named(tmp_path):
    path = write(tmp_path / "a.parquet", np.arange(10))
    with serve_all(tmp_path, {"a": {"path": path, "mode": "stream"}}) as server:
        write(path, np.arange(10)[::-1])
        with pytest.raises(BatchwireError, match=r"a\.parquet.*changed"):
            list(Loader(Dataset(server.address), 4))


def test_a_damaged_or_deleted_cache_is_filled_again(files, tmp_path):
    with serve_all(tmp_path, {"a": {"path": files, "mode": "stream", "window": "8MiB"}}) as server:
        loader = Loader(Dataset(server.address), 8)
        loader.batch_at(0)
        for file in filter(lambda path: path.is_file(), (tmp_path / ".cache").glob("*/**/*")):
            with file.open("r+b") as opened:
                opened.write(b"\xff" * 1000)
        assert ids(checked([loader.batch_at(0)])) == list(range(8))
        shutil.rmtree(tmp_path / ".cache")
        assert ids(checked(Loader(Dataset(server.address), 500))) == list(range(ROWS))


def test_a_row_group_larger_than_the_memory_limit(tmp_path):
    path = write(tmp_path / "one.parquet", np.arange(2 * ROWS), 2 * ROWS)
    with serve_all(
        tmp_path, {"a": {"path": path, "mode": "stream"}}, "--memory-limit", "40MiB"
    ) as server:
        batches = checked(Loader(Dataset(server.address), 512, shuffle=True))
        assert sorted(ids(batches)) == list(range(2 * ROWS))
        assert get(server, "/memory").json()["arrow"]["peak_bytes"] < 40 * MIB


def test_windows_are_deleted_at_exit_or_by_the_next_server(files, tmp_path):
    datasets = {"a": {"path": files, "mode": "stream", "window": "1MiB"}}
    with serve_all(tmp_path, datasets) as killed:
        Loader(Dataset(killed.address), 8).batch_at(0)
    assert disk(tmp_path)
    with serve_all(tmp_path, datasets) as server:
        assert not disk(tmp_path)
        list(islice(Loader(Dataset(server.address), 8), 3))
        server.process.terminate()
        assert server.process.wait() == 0
    assert {path.suffix for path in (tmp_path / ".cache").iterdir()} == {".versions", ".snapshots"}


def test_what_does_not_fit_is_told_what_to_do(files, tmp_path):
    datasets = {
        "prepared": files,
        "streamed": {"path": files, "mode": "stream", "window": "3MiB"},
        "fits": {"path": files, "mode": "stream", "window": "1MiB"},
        "one group": {
            "path": write(tmp_path / "a.parquet", np.arange(4096), 4096),
            "mode": "stream",
        },
    }
    with serve_all(tmp_path, datasets, "--cache-limit", "4MiB") as server:
        with pytest.raises(BatchwireError, match='mode = "stream"'):
            Dataset(server.address, "prepared")
        with pytest.raises(BatchwireError, match=r"need 6.* MiB.*--cache-limit, or lower `window`"):
            Dataset(server.address, "streamed")
        with pytest.raises(BatchwireError, match="write smaller row groups"):
            Dataset(server.address, "one group")


def test_a_disk_that_is_smaller_than_the_cache_limit(files, tmp_path):
    (tmp_path / "batchwire.toml").write_text(
        f"[datasets.fits]\npath = '{files}'\nmode = 'stream'\nwindow = '2MiB'\n"
        f"[datasets.large]\npath = '{files}'\nmode = 'stream'"
    )
    with serve(tmp_path, *FREE_PORTS, module="cramped") as server:
        batches = checked(Loader(Dataset(server.address, "fits"), 512, shuffle=True))
        assert sorted(ids(batches)) == list(range(ROWS))
        assert disk(tmp_path) <= 6 * MIB
        with pytest.raises(BatchwireError, match=r"room on the cache's disk.*`window`"):
            list(Loader(Dataset(server.address, "large"), 512))


def test_datasets_with_the_same_footers_do_not_share_a_selection(tmp_path):
    flags = {"a": [0, 1, 0, 1], "b": [0, 1, 1, 0]}
    for name, flag in flags.items():
        save(tmp_path / name / "0.parquet", {"id": range(4), "flag": flag}, compression="none")
    datasets = {name: {"path": tmp_path / name, "mode": "stream"} for name in flags}
    with serve_all(tmp_path, datasets) as server:
        a, b = (Dataset(server.address, name, filters=[("flag", "==", 1)]) for name in flags)
        assert a.fingerprint == b.fingerprint
        assert (ids(Loader(a, 4)), ids(Loader(b, 4))) == ([1, 3], [1, 2])


def test_a_window_that_decodes_to_more_than_the_cache(tmp_path):
    path = save(tmp_path / "a.parquet", {"text": ["x" * 10_000] * 1000})
    with serve_all(
        tmp_path, {"a": {"path": path, "mode": "stream"}}, "--cache-limit", "4MiB"
    ) as server:
        with pytest.raises(BatchwireError, match="lower the dataset setting `window`"):
            list(Loader(Dataset(server.address), 4))
        assert not disk(tmp_path)
