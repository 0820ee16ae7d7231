"""Shards that are missing, restart, move, change or are full. No row is skipped or mistaken."""

import contextlib
import os
import re
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice

import grpc
import numpy as np
import psutil
import pyarrow as pa
import pytest

from batchwire import BatchwireError, Dataset, Loader
from batchwire_proto import batchwire_pb2 as pb
from support.credentials import TLS, TOKEN, with_credentials
from support.processes import eventually
from support.rows import as_is, ids
from support.servers import TRANSPORTS, free_port, memory, read_call, serve
from support.shards import addresses, configure, save_files, serve_shards

ROWS = 1200
# So little is read ahead that most of an epoch is asked for after its first batch.
SHUFFLED = {"shuffle": True, "prefetch_bytes": 0, "collate_fn": as_is}


def write(folder, first=0, **settings):
    rows = np.arange(first, first + ROWS)
    wide = pa.FixedSizeListArray.from_arrays(rows.repeat(1024), 1024)
    tokens = [[1] * (row % 5) for row in rows]
    path = save_files(folder / "t", {"id": rows, "x": wide, "n": tokens}, 4)
    configure(folder, {"t": {"path": path, **settings}})
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write(tmp_path_factory.mktemp("shards"))


@pytest.fixture(scope="module")
def pair(folder):
    """Two shards that no test harms."""
    with serve_shards(folder, 2, "--socket-port", 0) as servers:
        yield servers


@pytest.fixture(scope="module")
def expected(pair):
    found = ids(Loader(Dataset(addresses(pair)), 100, **SHUFFLED))
    assert sorted(found) == list(range(ROWS))
    return found


@pytest.fixture
def start(folder):
    """Starts a shard, which may take the address of a server that is killed for it."""
    with contextlib.ExitStack() as stack:

        def start(shard, *flags, instead_of=None, within=folder):
            port = 0
            if instead_of:
                kill(instead_of)
                port = instead_of.address.rpartition(":")[2]
            flags = "--port", port, "--http-port", 0, *flags, *(["--shard", shard] if shard else [])
            return stack.enter_context(serve(within, *flags))

        yield start


def kill(*servers):
    for server in servers:
        server.process.kill()
        server.process.wait()


def begun(servers, **options):
    """The ids of a first batch, and the rest of its epoch."""
    batches = iter(Loader(Dataset(addresses(servers), **options), 10, **SHUFFLED))
    return ids(islice(batches, 1)), batches


def until_refused(seen, batches, words):
    with pytest.raises(BatchwireError, match=words):
        for batch in batches:
            seen += ids([batch])
    return seen


def ours():
    """The threads of a pass. Other tests may have run a server's code in this process."""
    clients = "batchwire-(plan|prefetch|connect|lane|ring|find)"
    return [each.name for each in threading.enumerate() if re.match(clients, each.name)]


def test_a_replica_takes_over_and_a_restarted_shard_is_waited_for(pair, start, expected, caplog):
    first, second = start("1/2"), start("1/2")
    seen, batches = begun([pair[0], first, second])
    kill(first)
    seen += ids(islice(batches, 50))
    kill(second)
    with ThreadPoolExecutor() as pool:
        rest = pool.submit(ids, batches)
        eventually(lambda: "Shard 1/2 of 't' is missing" in caplog.text or rest.done())
        assert not rest.done()
        start("1/2", instead_of=first)
        assert seen + rest.result() == expected


def test_shards_that_swap_addresses_are_not_taken_for_each_other(start, expected):
    old = [start("0/2"), start("1/2")]
    loader = Loader(Dataset(addresses(old), transport="grpc"), 100, **SHUFFLED)
    new = [start("1/2", instead_of=old[0]), start("0/2", instead_of=old[1])]
    # Another trainer tells them of each other, so they have no other cause to refuse a Read.
    assert ids(Loader(Dataset(addresses(new), transport="grpc"), 100, **SHUFFLED)) == expected
    assert ids(loader) == expected


def test_a_shard_that_comes_back_as_something_else_is_refused(pair, start, expected, tmp_path):
    server = start("1/2")
    other_data = {"within": write(tmp_path / "data", first=1)}
    other_types = {"within": write(tmp_path / "types", types={"id": "float16"})}
    cases = [
        ("1/2", other_data, "now different data"),
        ("1/2", other_types, "now has other settings"),
        (None, {}, "has no --shard, beside shards of 2"),
        ("1/3", {}, "now different data, or another part"),
    ]
    # Only one is mid-epoch, since it reads ahead, and might meet the server of an earlier case.
    later = [Dataset(addresses([pair[0], server]), timeout=20) for _ in cases[1:]]
    fresh = (([], Loader(data, 10, **SHUFFLED)) for data in later)
    passes = chain([begun([pair[0], server], timeout=20)], fresh)
    for (shard, options, words), (seen, batches) in zip(cases, passes, strict=True):
        server = start(shard, instead_of=server, **options)
        seen = until_refused(seen, batches, words)
        assert seen == expected[: len(seen)]


def test_a_shard_that_stays_away_is_named(pair, start, expected):
    seen, batches = begun([pair[0], server := start("1/2")], timeout=1)
    kill(server)
    seen = until_refused(seen, batches, r"Shard 1/2 of 't' is missing.*Gave up after 1 s")
    assert seen == expected[: len(seen)]
    for given in [pair[0]], [pair[0], server]:
        with pytest.raises(BatchwireError, match=r"Shard 1/2 of 't' is missing.*every shard runs"):
            Dataset(addresses(given), timeout=0.5)


def test_a_shard_that_starts_late_is_waited_for(pair, folder, expected, caplog):
    port = free_port()
    with ThreadPoolExecutor() as pool:
        data = pool.submit(Dataset, [pair[0].address, f"127.0.0.1:{port}"])
        eventually(lambda: "Shard 1/2 of 't' is missing" in caplog.text or data.done())
        with serve(folder, "--port", port, "--http-port", 0, "--shard", "1/2"):
            assert ids(Loader(data.result(), 100, **SHUFFLED)) == expected


def test_closing_a_loader_ends_its_wait_for_a_shards_lengths(pair, start, caplog):
    data = Dataset(addresses([pair[0], server := start("1/2")]), timeout=600)
    kill(server)
    with Loader(data, 10, group_by_length="n", **SHUFFLED) as loader, ThreadPoolExecutor() as pool:
        reading = pool.submit(ids, loader)
        eventually(lambda: "is missing" in caplog.text or reading.done())
        loader.close()
        eventually(lambda: not ours())


def test_a_full_shard_is_waited_for(pair, start, expected, caplog):
    full = start("1/2", "--max-streams", 1)
    loader = Loader(Dataset(addresses([pair[0], full])), 100, shuffle=True, collate_fn=as_is)
    with (
        grpc.insecure_channel(full.address, [("grpc.http2.bdp_probe", 0)]) as channel,
        ThreadPoolExecutor() as pool,
    ):
        alone = pb.Selection(shard={"alone": True})
        other = read_call(channel, alone, pb.Runs(length=10**9, count=1), run_on=True)
        next(other)
        reading = pool.submit(ids, loader)
        eventually(lambda: "is full" in caplog.text or reading.done())
        other.cancel()
        assert reading.result() == expected
    assert "shard 1/2 of" in caplog.text


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_loop_that_is_left_leaves_no_thread_stream_or_connection(pair, transport):
    def connections():
        found = psutil.Process().net_connections("all")
        grpc_ports = {int(address.rpartition(":")[2]) for address in addresses(pair)}
        return {c.fd for c in found if getattr(c.raddr, "port", None) not in grpc_ports}

    data, before = Dataset(addresses(pair), weights="id", transport=transport), connections()
    loader = Loader(data, 10, group_by_length="n", **SHUFFLED)
    for leave in "break", "close", "end":
        batches = iter(loader)
        next(batches)
        assert "batchwire-lane" in ours()
        if leave == "close":
            loader.close()
        elif leave == "end":
            ids(batches)
        else:
            del batches
        eventually(lambda: not ours())
        eventually(lambda: not any(memory(server)["streams"] for server in pair))
        eventually(lambda: connections() <= before)


def test_a_cache_that_is_rebuilt_mid_epoch(pair, start, expected, tmp_path):
    server = start("1/2", "--cache-dir", tmp_path)
    seen, batches = begun([pair[0], server])
    for file in tmp_path.glob("*.entry/*/*"):
        os.utime(file, (1, 1))
    assert seen + ids(batches) == expected
    assert "was written to" in server.log


def test_one_name_for_all_shards_with_a_token_and_tls(start, expected, tmp_path, monkeypatch):
    port, hosts, real = free_port(), ["127.0.0.2", "127.0.0.3"], socket.getaddrinfo

    def resolve(host, *arguments, **options):
        each = list(hosts) if host == "localhost" else [host]
        return [record for host in each for record in real(host, *arguments, **options)]

    def shard(number, host):
        flags = "--host", host, "--port", port, "--token-file", "token", *TLS
        return start(f"{number}/2", *flags, within=tmp_path)

    write(with_credentials(tmp_path))
    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    servers = [shard(number, host) for number, host in enumerate(hosts)]
    with pytest.raises(BatchwireError, match="needs a token"):
        Dataset(f"localhost:{port}", tls=tmp_path / "ca.pem")
    data = Dataset(f"localhost:{port}", tls=tmp_path / "ca.pem", token=TOKEN, transport="grpc")
    batches = iter(Loader(data, 10, **SHUFFLED))
    seen = ids(islice(batches, 1))
    # A pod comes back under another IP address.
    kill(servers[0])
    hosts[0] = "127.0.0.4"
    shard(0, hosts[0])
    assert seen + ids(batches) == expected
