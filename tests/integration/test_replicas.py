"""One loader, several servers."""

import contextlib
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import grpc
import numpy as np
import pyarrow as pa
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from batchwire import BatchwireError, Dataset, Loader, Mixture
from batchwire._data import feeds
from batchwire._data.source import source_of
from batchwire._net.endpoint import UnavailableError
from batchwire._net.route import Route
from support.links import Link
from support.processes import eventually
from support.rows import as_is, ids, read_table, save
from support.servers import FREE_PORTS, free_port, get, serve, serve_all

ROWS = 6000


def write(folder, first=0):
    rows = np.arange(first, first + ROWS)
    return save(
        folder / "t.arrow",
        {"id": rows, "x": pa.FixedSizeListArray.from_arrays(rows.repeat(1024), 1024)},
    )


def rows_sent(server):
    text = get(server, "/metrics").text
    return sum(
        float(line.split()[-1])
        for line in text.splitlines()
        if line.startswith("batchwire_sent_rows_total")
    )


def lanes():
    return [thread for thread in threading.enumerate() if thread.name == "batchwire-lane"]


@pytest.fixture
def start(tmp_path):
    write(tmp_path)
    with contextlib.ExitStack() as stack:
        yield lambda *arguments, path="t.arrow": stack.enter_context(
            serve(tmp_path, path, *FREE_PORTS, *arguments)
        )


@pytest.mark.parametrize("batch_size", [1, 7, 1000])
def test_replicas_give_the_batches_of_one_server(replicas, batch_size):
    def epoch(address):
        sources = [
            Dataset(address, name, augment=True, columns=["id", "input_ids"])
            for name in ("noisy", "few")
        ]
        data = Mixture([(source, 1) for source in sources])
        return list(Loader(data, batch_size, shuffle=True, rank=1, world_size=2, collate_fn=as_is))

    assert epoch([server.address for server in replicas]) == epoch(replicas[0].address)


def test_it_reads_from_all_and_routes_round_a_frozen_one(start, monkeypatch):
    servers = [start(), start()]
    loader = Loader(
        Dataset([server.address for server in servers], timeout=600), 16, prefetch_bytes=2**24
    )
    with monkeypatch.context() as patch:
        # On a busy machine a sound replica can be late, and would then be rested.
        patch.setattr("batchwire._net.scheduler._LATE_SECONDS", 600)
        patch.setattr("batchwire._net.scheduler._LATE_AT_FIRST_SECONDS", 600)
        assert ids(loader) == list(range(ROWS))
    assert all(rows_sent(server) > ROWS / 10 for server in servers)
    servers[0].process.send_signal(signal.SIGSTOP)
    assert ids(loader) == list(range(ROWS))
    eventually(lambda: not lanes())


def test_a_name_whose_addresses_come_and_go(start, monkeypatch):
    port, hosts, real = free_port(), ["127.0.0.2"], socket.getaddrinfo

    def resolve(host, *arguments, **options):
        each = list(hosts) if host == "data.test" else [host]
        return [record for host in each for record in real(host, *arguments, **options)]

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    first, second = (start("--host", host, "--port", port) for host in ("127.0.0.2", "127.0.0.3"))
    loader = Loader(Dataset(f"data.test:{port}"), 100, prefetch_bytes=2**23)
    hosts.append("127.0.0.3")
    eventually(lambda: ids(loader) == list(range(ROWS)) and rows_sent(second))
    hosts.remove("127.0.0.2")

    def is_left_alone():
        before = rows_sent(first)
        assert ids(loader) == list(range(ROWS))
        return rows_sent(first) == before

    eventually(is_left_alone)


def test_one_server_by_two_addresses_is_read_once(server):
    port = server.address.rpartition(":")[2]
    batches = iter(
        Loader(Dataset([server.address, f"localhost:{port}"], "wide"), 4, prefetch_bytes=0)
    )
    with contextlib.closing(Link(server.address)) as link:
        assert len(source_of(Dataset([server.address, link.address], "wide")).servers[0].live) == 1
    next(batches)
    eventually(lambda: len(get(server, "/memory").json()["streams"]) == 1)


def test_a_replica_with_other_data_is_refused(start, tmp_path, caplog):
    good, port = start(), free_port()
    addresses = [good.address, f"127.0.0.1:{port}"]
    loader = Loader(Dataset(addresses), 100)
    other = start("--port", port, path=write(tmp_path / "other", 1))
    eventually(lambda: ids(loader) == list(range(ROWS)) and "is different data" in caplog.text)
    assert rows_sent(other) == 0
    with pytest.raises(BatchwireError, match=f"replicas have different data.*{other.address}"):
        Dataset(addresses)


def test_equal_content_in_other_arrow_types_is_never_misread(tmp_path, caplog):
    lists = [[row] * (row % 3) for row in range(100)]
    for name, kind in (("small", pa.list_), ("large", pa.large_list)):
        save(tmp_path / name / "t.arrow", {"x": pa.array(lists, kind(pa.int32()))})
    ports = ["--port", free_port(), "--http-port", 0]

    def read(dataset):
        return read_table(dataset, 7)["x"].to_pylist()

    with serve(tmp_path, "small/t.arrow", *ports) as first:
        dataset = Dataset(first.address)
    with serve(tmp_path, "large/t.arrow", *ports) as large:
        assert Dataset(large.address).fingerprint == dataset.fingerprint
        with pytest.raises(BatchwireError, match="other Arrow types"):
            read(dataset)
        with serve(tmp_path, "small/t.arrow", *FREE_PORTS) as small:
            with pytest.raises(BatchwireError, match=f"{small.address}.*other Arrow types"):
                Dataset([small.address, large.address])
            large.process.kill()
            large.process.wait()
            both = Dataset([small.address, large.address])
            with serve(tmp_path, "large/t.arrow", *ports):
                eventually(lambda: read(both) == lists and "other Arrow types" in caplog.text)


def test_a_struct_whose_members_have_changed_places_is_refused(tmp_path):
    path = save(tmp_path / "t.arrow", {"id": np.arange(10)})
    settings = {"t": {"path": path, "transform": "user_transforms:bounds"}}
    with (
        serve_all(tmp_path, settings) as first,
        serve(tmp_path, *FREE_PORTS, env={"BOUNDS": "high,low"}) as second,
    ):
        addresses = [first.address, second.address]
        assert len({Dataset(address).fingerprint for address in addresses}) == 1
        with pytest.raises(BatchwireError, match="other Arrow types"):
            Dataset(addresses)


def test_replicas_that_would_give_other_masks_are_refused(start, tmp_path):
    for name, held_out in (("whole", [1]), ("gaps", [1, None])):
        save(tmp_path / name / "train.parquet", {"id": [1, 2]})
        save(tmp_path / name / "test.parquet", {"id": held_out})
    with pytest.raises(BatchwireError, match="other masks"):
        Dataset([start(path=f"d={name}").address for name in ("whole", "gaps")], "d/train")


def test_a_loader_that_has_read_waits_for_its_place(start, caplog):
    server = start("--max-streams", 1)
    known, other = (Loader(Dataset(server.address), 100, prefetch_bytes=0) for _ in range(2))
    assert ids(known) == list(range(ROWS))
    eventually(lambda: not get(server, "/memory").json()["streams"])
    next(holder := iter(other))
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(ids, known)
        eventually(lambda: "is full" in caplog.text or waiting.done())
        holder.close()
        assert waiting.result() == list(range(ROWS))


@pytest.mark.parametrize("mishap", ["late", "broken"])
def test_a_loaders_next_call_does_not_shut_out_this_one(start, monkeypatch, mishap):
    read, overtaken = Route.read, threading.Event()

    def unlucky(route, endpoint, picks, *others):
        if len(picks) == 200 and mishap == "late":
            overtaken.wait(0.2)
        frames = read(route, endpoint, picks, *others)
        if len(picks) == 200 and mishap == "broken":
            yield from [frame.owned() for frame in frames][:1]
            overtaken.wait(10)
            raise UnavailableError("The connection broke.")
        for frame in frames:
            overtaken.set()
            yield frame

    monkeypatch.setattr(feeds, "_FIRST_BLOCK_ROWS", 200)
    monkeypatch.setattr(Route, "read", unlucky)
    dataset = Dataset(start("--max-streams", 1).address, timeout=10)
    assert ids(Loader(dataset, 100)) == list(range(ROWS))


def test_a_full_replica_is_passed_over(start):
    full, free = start("--max-streams", 1), start()
    holder = iter(Loader(Dataset(full.address), 1, prefetch_bytes=0))
    next(holder)
    assert ids(Loader(Dataset([full.address, free.address]), 100)) == list(range(ROWS))
    with pytest.raises(BatchwireError, match="--max-streams"):
        list(Loader(Dataset(full.address), 1))


def test_an_error_that_every_replica_gives_is_raised_in_its_turn(tmp_path):
    settings = {
        "path": save(tmp_path / "t.arrow", {"id": np.arange(5000)}),
        "transform": "user_transforms:faulty",
    }
    with serve_all(tmp_path, {"t": settings}) as a, serve_all(tmp_path, {"t": settings}) as b:
        seen = []
        with pytest.raises(BatchwireError, match="raised Key"):
            seen.extend(Loader(Dataset([a.address, b.address]), 100))
    assert 700 < len(ids(seen)) <= 1000
    assert ids(seen) == list(range(len(ids(seen))))


def test_a_small_budget_does_not_split_the_small_frames_of_a_stage(tmp_path, monkeypatch):
    path = save(tmp_path / "t.arrow", {"id": np.arange(1000)})
    settings = {"t": {"path": path, "transform": "user_transforms:same"}}
    read, sizes = Route.read, []

    def counted(*arguments):
        for frame in read(*arguments):
            sizes.append(frame.rows)
            yield frame

    monkeypatch.setattr(Route, "read", counted)
    with serve_all(tmp_path, settings) as a, serve_all(tmp_path, settings) as b:
        loader = Loader(Dataset([a.address, b.address]), 100, prefetch_bytes=0)
        assert ids(loader) == list(range(1000))
    assert max(sizes) >= 100


def test_sigterm_turns_ready_off_and_hands_streams_over(start):
    leaving, staying = start(), start()
    batches = iter(Loader(Dataset([leaving.address, staying.address]), 10, prefetch_bytes=2**23))
    seen = list(islice(batches, 100))
    leaving.process.terminate()
    assert (
        eventually(lambda: (answer := get(leaving, "/ready")).status_code == 503 and answer).json()[
            "status"
        ]
        == "stopping"
    )
    assert ids([*seen, *batches]) == list(range(ROWS))
    assert leaving.process.wait(20) == 0


@pytest.mark.parametrize(
    ("fault", "transport"),
    [("freeze", "grpc"), ("freeze", "shared_memory"), ("silence", "grpc"), ("silence", "socket")],
)
def test_with_no_other_replica_it_goes_on_or_gives_up(start, fault, transport):
    server = start("--socket-port", 0)
    with contextlib.closing(Link(server.address, server.socket_port)) as link:
        stop, go_on = (
            (link.silence, link.mend)
            if fault == "silence"
            else (
                lambda: server.process.send_signal(signal.SIGSTOP),
                lambda: server.process.send_signal(signal.SIGCONT),
            )
        )
        loader = Loader(Dataset(link.address, timeout=1, transport=transport), 10, prefetch_bytes=0)
        batches = iter(loader)
        seen = [next(batches)]
        stop()
        with pytest.raises(BatchwireError, match=f"Cannot reach .*{link.address}.*after 1 s"):
            seen.extend(batches)
        go_on()
        resumed = Loader(Dataset(link.address), 10)
        resumed.load_state_dict(loader.state_dict())
        assert ids([*seen, *resumed]) == list(range(ROWS))


def test_a_trainer_that_pauses_past_its_timeout_goes_on_in_the_same_stream(start):
    server, timeout = start(), 1
    loader = Loader(Dataset(server.address, timeout=timeout), 10, prefetch_bytes=0)
    batches = iter(loader)
    seen = [next(batches)]
    paused = loader.stats()["seconds"]
    eventually(lambda: loader.stats()["seconds"] - paused > 4 * timeout)
    seen += islice(batches, 300)
    assert [stream["id"] for stream in get(server, "/memory").json()["streams"]] == [1]
    assert ids([*seen, *batches]) == list(range(ROWS))


def test_a_trainer_that_vanishes_frees_what_it_held(tmp_path):
    """The server's pings are made quicker. The trainer is stopped, so its socket stays open."""
    quick = "import batchwire_proto.channel as c; c._PING_MS = 500\n"
    quick += "import batchwire_service.__main__"
    script = """
import sys
from batchwire import Arrays, Dataset, Loader
batches = iter(Loader(Dataset(sys.argv[1]), 1, prefetch_bytes=0, collate_fn=Arrays()))
next(batches)
input()
"""
    with (
        serve(
            tmp_path, write(tmp_path), *FREE_PORTS, command=[sys.executable, "-c", quick]
        ) as server,
        subprocess.Popen(
            [sys.executable, "-c", script, server.address], stdin=subprocess.PIPE
        ) as trainer,
    ):
        try:
            eventually(lambda: get(server, "/memory").json()["streams"])
            trainer.send_signal(signal.SIGSTOP)
            eventually(lambda: get(server, "/memory").json()["budget"]["used_bytes"] == 0, 60)
        finally:
            trainer.kill()


def test_servers_that_start_together_build_a_shared_cache_once(start):
    with ThreadPoolExecutor() as pool:
        servers = list(pool.map(lambda _: start(), range(2)))
    assert sorted("Reused" in server.log for server in servers) == [False, True]
    assert all(ids(Loader(Dataset(server.address), 500)) == list(range(ROWS)) for server in servers)


def test_a_cache_that_is_damaged_in_an_epoch_is_rebuilt_and_never_served(start, tmp_path):
    server = start()
    batches = iter(Loader(Dataset(server.address), 10, prefetch_bytes=0))
    seen = [next(batches)]
    (values,) = tmp_path.glob(".cache/*.entry/*/*.values")
    with values.open("r+b") as file:
        file.seek(-(2**22), 2)
        file.write(bytes(2**22))
    seen += batches
    assert ids(seen) == list(range(ROWS))
    assert all((batch["x"] == batch["id"][:, None]).all() for batch in seen)
    assert server.log.count("Prepared") == 2


def test_stalled_trainers_starve_nobody_and_limits_refuse_at_once(start):
    server = start("--memory-limit", "64MiB", "--max-batch-size", 500)
    dataset = Dataset(server.address)
    passes = [iter(Loader(dataset, 1, prefetch_bytes=0)) for _ in range(11)]
    for batches in passes[:10]:
        next(batches)
    with pytest.raises(BatchwireError, match=r"A new stream needs 6 MiB.*--memory-limit"):
        next(passes[10])
    assert get(server, "/health").status_code == 200
    with grpc.insecure_channel(server.address) as channel:
        answer = health_pb2_grpc.HealthStub(channel).Check(
            health_pb2.HealthCheckRequest(), timeout=20
        )
        assert answer.status == answer.SERVING
    assert ids(passes[0]) == list(range(1, ROWS))
    with pytest.raises(BatchwireError, match=r"batch_size is 501.*--max-batch-size"):
        list(Loader(dataset, 501))
    with pytest.raises(BatchwireError, match="request is too large"):
        Dataset(server.address, filters=[("id", "=", "x" * 2**23)])


@pytest.mark.parametrize("limit", [("--max-streams", 1), ("--memory-limit", "6MiB")])
def test_loaders_take_turns_at_busy_replicas(tmp_path, limit):
    path = save(tmp_path / "t.arrow", {"id": np.arange(8)})
    datasets = {"t": {"path": path, "transform": "user_transforms:slow"}}
    with (
        serve_all(tmp_path, datasets, *limit) as a,
        serve_all(tmp_path, datasets, *limit) as b,
        ThreadPoolExecutor() as pool,
    ):
        loaders = [Loader(Dataset([a.address, b.address]), 1) for _ in range(2)]
        assert list(pool.map(ids, loaders)) == [list(range(8))] * 2


def test_replicas_that_stay_full_are_given_up_on(start, caplog):
    servers = [start("--max-streams", 1) for _ in range(2)]
    holders = [iter(Loader(Dataset(each.address), 1, prefetch_bytes=0)) for each in servers]
    for holder in holders:
        next(holder)
    loader = Loader(Dataset([each.address for each in servers], timeout=2), 100)
    with pytest.raises(BatchwireError, match=r"Every replica .* full for 2 s.*--max-streams"):
        list(loader)
    assert caplog.text.count("Waiting for room") == 1


def test_a_frozen_replica_that_holds_every_task_loses_them(start, caplog):
    servers = [start(), start()]
    dataset = Dataset([server.address for server in servers], timeout=600)
    for server in servers:
        server.process.send_signal(signal.SIGSTOP)
        batch = Loader(dataset, 1, prefetch_bytes=0).batch_at(7)
        server.process.send_signal(signal.SIGCONT)
        assert ids([batch]) == [7]
    assert "Lost the replica" not in caplog.text


def test_an_attempt_that_is_taken_over_is_no_refusal(replicas, monkeypatch):
    """Each replica hangs once, and then fails as its call is cancelled."""
    asked, read = [], Route.read

    def hanging(route, endpoint, picks, allowance, cancellation, idle):
        asked.append(endpoint)
        if len(asked) <= 2:
            with contextlib.suppress(BatchwireError):
                cancellation.pause(20)
            raise BatchwireError("It was cancelled, or nobody took it over.")
        yield from read(route, endpoint, picks, allowance, cancellation, idle)

    monkeypatch.setattr(Route, "read", hanging)
    monkeypatch.setattr("batchwire._net.scheduler._LATE_AT_FIRST_SECONDS", 0.05)
    monkeypatch.setattr("batchwire._net.scheduler._FIRST_REST", 0.05)
    assert Dataset([server.address for server in replicas], "plain")[3]["id"] == 3
    assert asked[2] == asked[0] != asked[1]
    eventually(lambda: not lanes())
