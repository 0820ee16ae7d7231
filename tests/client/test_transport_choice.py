"""Which transport is taken, and what happens when one is not to be had."""

import contextlib
import itertools
import os

import psutil
import pytest
import trustme

import batchwire_service
from batchwire import BatchwireError, Dataset, Loader
from support.links import Link
from support.processes import eventually
from support.rows import ids, save
from support.servers import FREE_PORTS, free_port, serve

ROWS = 3000


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("choice")
    save(folder / "t.arrow", {"id": range(ROWS), "blob": [bytes(2**14)] * ROWS})
    return folder


@pytest.fixture(scope="module")
def offering(folder):
    with serve(folder, "t.arrow", *FREE_PORTS, "--socket-port", 0) as server:
        yield server


@pytest.fixture
def without_memfd(monkeypatch):
    """As on macOS. No memory is shared then, as with a server on another machine."""
    monkeypatch.delattr(os, "memfd_create")


def used(address, **options):
    loader = Loader(Dataset(address, **options), 500)
    for _ in range(2):
        assert ids(loader) == list(range(ROWS))
    return loader.stats()["transport"]


def test_one_host_shares_memory(offering, folder):
    assert used(offering.address) == "shared_memory"
    with batchwire_service.local(folder / "t.arrow") as server:
        assert used(server.address) == "shared_memory"


@pytest.mark.usefixtures("without_memfd")
def test_otherwise_the_socket_is_taken_if_it_is_offered(offering, folder, caplog):
    assert used(offering.address) == "socket"
    with serve(folder, "t.arrow", *FREE_PORTS) as plain:
        assert used(plain.address) == "grpc"
        for transport, remedy in (("socket", "--socket-port"), ("shared_memory", "memfd_create")):
            with pytest.raises(BatchwireError, match=f"'{transport}' is not to be had.*{remedy}"):
                Dataset(plain.address, transport=transport)
    assert not caplog.text


@pytest.mark.usefixtures("without_memfd")
def test_a_socket_that_cannot_be_reached_costs_one_line(offering, caplog):
    with contextlib.closing(Link(offering.address, free_port())) as link:
        assert used(link.address) == "grpc"
        (line,) = caplog.messages
        assert f"port {offering.socket_port}" in line
        assert line.endswith("Going on over gRPC.")
        with pytest.raises(BatchwireError, match="Cannot reach the socket"):
            Dataset(link.address, transport="socket")


@pytest.mark.usefixtures("without_memfd")
def test_a_socket_that_drops_frames_is_left_for_grpc(offering):
    with contextlib.closing(Link(offering.address, offering.socket_port, 2**16)) as link:
        assert used(link.address, timeout=6) == "grpc"


def test_a_server_with_tls_opens_no_socket(folder, tmp_path):
    authority, ca, pair, port = trustme.CA(), tmp_path / "ca", tmp_path / "pair", free_port()
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pair)
    secure = "--tls-cert", pair, "--tls-key", pair, "--socket-port", port
    with serve(folder, "t.arrow", *FREE_PORTS, *secure) as server:
        assert "--socket-port stays closed" in server.log
        listening = psutil.Process(server.process.pid).net_connections("tcp")
        assert port not in {each.laddr.port for each in listening}
        with pytest.raises(BatchwireError, match="in the clear"):
            Dataset(server.address, tls=ca, transport="socket")
        assert used(server.address, tls=ca) == "shared_memory"


def test_an_unknown_transport_is_refused(offering):
    with pytest.raises(BatchwireError, match=r"no transport 'sockets'.*'socket'"):
        Dataset(offering.address, transport="sockets")


@pytest.mark.usefixtures("without_memfd")
def test_a_pass_goes_on_at_the_exact_row_over_another_transport(offering, folder):
    expected = ids(Loader(Dataset(offering.address), 10, shuffle=True))
    ports, found, transports = ("--port", free_port(), "--http-port", 0), [], []
    for more in (["--socket-port", 0], [], ["--socket-port", 0]):
        with serve(folder, "t.arrow", *ports, *more) as server:
            if not found:
                loader = Loader(Dataset(server.address), 10, shuffle=True, prefetch_bytes=2**20)
                batches = iter(loader)
            found += ids(itertools.islice(batches, 100))
            transports.append(loader.stats()["transport"])
    assert transports[:2] == ["socket", "grpc"]
    assert found == expected


def test_replicas_are_read_over_what_each_offers(offering, folder, without_memfd):
    with serve(folder, "t.arrow", *FREE_PORTS) as plain:
        loader = Loader(Dataset([offering.address, plain.address]), 10, prefetch_bytes=2**24)
        found, transports = [], set()

        def both_were_used():
            found.clear()
            for batch in loader:
                found.extend(batch["id"].tolist())
                transports.add(loader.stats()["transport"])
            assert found == list(range(ROWS))
            return transports == {"socket", "grpc"}

        # The faster replica may take a whole pass.
        eventually(both_were_used)
