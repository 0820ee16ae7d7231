"""Training through nginx: whatever breaks a stream, every row arrives once and in order."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

from batchwire import BatchwireError, Dataset, Loader
from support.nginx import NGINX, nginx
from support.processes import eventually
from support.rows import ids, save
from support.servers import FREE_PORTS, free_port, get, serve

pytestmark = pytest.mark.skipif(not NGINX, reason="nginx is not installed")

# Far more bytes than the sockets and windows on the way can hold.
ROWS, ROW_BYTES = 4000, 2**14


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("proxy")
    save(folder / "t.arrow", {"id": range(ROWS), "blob": [bytes(ROW_BYTES)] * ROWS})
    return folder


@pytest.fixture(scope="module")
def steady(folder):
    with serve(folder, "t.arrow", *FREE_PORTS) as server:
        yield server


def loader(address, transport="grpc", **options):
    dataset = Dataset(address, transport=transport, **options)
    return Loader(dataset, 10, shuffle=True, prefetch_bytes=2**20)


@pytest.fixture(scope="module")
def epoch(steady):
    rows = ids(loader(steady.address))
    assert sorted(rows) == list(range(ROWS))
    return rows


def begin(proxy, **options):
    """The rows of the first few batches, and the batches that are left."""
    batches = iter(loader(proxy.address, **options))
    return ids(itertools.islice(batches, 5)), batches


def streams(server):
    return get(server, "/memory").json()["streams"]


def kill(server):
    assert streams(server)
    server.process.kill()
    server.process.wait()


def test_one_of_two_replicas_is_killed(folder, tmp_path, epoch):
    with (
        serve(folder, "t.arrow", *FREE_PORTS) as one,
        serve(folder, "t.arrow", *FREE_PORTS) as other,
        nginx(tmp_path, one.address, other.address) as proxy,
    ):
        first, rest = begin(proxy)
        kill(one if streams(one) else other)
        assert first + ids(rest) == epoch


def test_a_ticket_that_reaches_another_replica_falls_back_to_grpc(folder, steady, tmp_path, epoch):
    with (
        serve(folder, "t.arrow", *FREE_PORTS) as other,
        nginx(tmp_path, steady.address, other.address) as proxy,
    ):
        batches = loader(proxy.address, "auto")
        assert ids(batches) == epoch
        assert len(ids(batches)) == ROWS


def test_a_call_that_is_cut_while_frames_go_round_the_proxy_loses_no_row(steady, tmp_path, epoch):
    with nginx(tmp_path, steady.address, settings="grpc_read_timeout 1s;") as proxy:
        first, rest = begin(proxy, transport="shared_memory")
        eventually(lambda: not streams(steady))
        assert first + ids(rest) == epoch


def test_the_only_replica_is_killed_and_restarted(folder, tmp_path, epoch):
    ports = "--port", free_port(), "--http-port", 0
    with (
        serve(folder, "t.arrow", *ports) as server,
        nginx(tmp_path, server.address) as proxy,
        ThreadPoolExecutor() as pool,
    ):
        first, rest = begin(proxy)
        kill(server)
        reading = pool.submit(ids, rest)
        eventually(lambda: "Connection refused" in proxy.log)
        with serve(folder, "t.arrow", *ports):
            assert first + reading.result() == epoch


@pytest.mark.parametrize("settings", ["send_timeout 1s;", "send_timeout 2s; grpc_read_timeout 1s;"])
def test_a_trainer_pauses_past_a_timeout(steady, tmp_path, epoch, settings):
    with nginx(tmp_path, steady.address, settings=settings) as proxy:
        first, rest = begin(proxy)
        eventually(lambda: not streams(steady))
        assert first + ids(rest) == epoch


def test_nginx_is_reloaded(steady, tmp_path, epoch):
    with nginx(tmp_path, steady.address) as proxy:
        first, rest = begin(proxy)
        proxy.reload()
        assert first + ids(rest) == epoch


def test_nginx_is_killed_and_restarted(steady, tmp_path, epoch):
    with nginx(tmp_path, steady.address) as proxy:
        first, rest = begin(proxy)
        proxy.kill()
        proxy.start()
        assert first + ids(rest) == epoch


def test_a_trainer_gives_up_after_its_timeout(folder, tmp_path, epoch):
    with serve(folder, "t.arrow", *FREE_PORTS) as server, nginx(tmp_path, server.address) as proxy:
        rows, rest = begin(proxy, timeout=2)
        kill(server)
        with pytest.raises(BatchwireError, match=proxy.address):
            rows.extend(row for batch in rest for row in batch["id"].tolist())
        assert rows == epoch[: len(rows)]


def test_a_refusal_passes_through(steady, tmp_path):
    with (
        nginx(tmp_path, steady.address) as proxy,
        pytest.raises(BatchwireError, match="no dataset 'absent'"),
    ):
        Dataset(proxy.address, "absent")
