"""A client written from the protocol page, and what a faulty one cannot do to others."""

import contextlib
import fcntl
import mmap
import os
import socket
import struct

import grpc
import numpy as np
import pyarrow as pa
import pytest

from batchwire import Dataset, Loader
from batchwire_proto import batchwire_pb2 as pb
from support.processes import eventually
from support.rows import ids, save
from support.servers import FREE_PORTS, get, serve

ROWS, RING_BYTES, TOKEN = 4000, 2**22, "secret"
HEADER, NEXT = struct.Struct("<QQQQd"), b"\xff" * 4
TICKET, FRAME, FRAME_IN_RING = 1, 2, 3


class Client:
    def __init__(self, server, stack):
        self._server, self._stack = server, stack
        self._channel = stack.enter_context(grpc.insecure_channel(server.address))
        self.offer = pb.Transports.FromString(self.call("Offer", pb.OfferRequest()).result())

    def call(self, method, request, token=TOKEN):
        unary = self._channel.unary_unary(f"/batchwire.v1.Batchwire/{method}")
        return unary.future(request.SerializeToString(), 60, [("authorization", f"Bearer {token}")])

    def deliver(self, ticket, rows=ROWS, **options):
        read = pb.ReadRequest(order=pb.Order(version=1), runs=[pb.Runs(length=rows, count=1)])
        return self.call("Deliver", pb.DeliverRequest(read=read, ticket=ticket), **options)

    def over_tcp(self, key=None):
        connection = socket.create_connection(("127.0.0.1", self.offer.socket_port), 30)
        self._stack.enter_context(connection).sendall(key or self.offer.key)
        return connection

    def over_unix(self, descriptors):
        connection = self._stack.enter_context(socket.socket(socket.AF_UNIX))
        connection.settimeout(30)
        connection.connect("\0" + self.offer.unix_socket)
        socket.send_fds(connection, [self.offer.key], descriptors)
        return connection

    def ring(self, seals=fcntl.F_SEAL_SHRINK, size=RING_BYTES):
        ring = os.memfd_create("ring", os.MFD_ALLOW_SEALING)
        self._stack.callback(os.close, ring)
        os.ftruncate(ring, size)
        fcntl.fcntl(ring, fcntl.F_ADD_SEALS, seals)
        return ring


def exactly(connection, size):
    data = b""
    while len(data) < size:
        more = connection.recv(size - len(data))
        assert more
        data += more
    return data


def record(connection):
    """The kind, and the body or its place in the ring."""
    kind, _, size, offset, _ = HEADER.unpack(exactly(connection, HEADER.size))
    return kind, slice(offset, offset + size) if kind == FRAME_IN_RING else exactly(
        connection, size
    )


def is_closed(connection):
    with contextlib.suppress(ConnectionError):
        return connection.recv(1) == b""
    return True


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tickets")
    wide = pa.FixedSizeListArray.from_arrays(np.repeat(np.arange(ROWS), 1024), 1024)
    save(folder / "t.arrow", {"id": range(ROWS), "x": wide})
    arguments = "t.arrow", *FREE_PORTS, "--socket-port", 0
    with serve(folder, *arguments, env={"BATCHWIRE_TOKEN": TOKEN}) as server:
        yield server


@pytest.fixture
def client(served):
    """After each test, the server has let go of everything and serves others rightly."""
    with contextlib.ExitStack() as stack:
        yield Client(served, stack)
    eventually(lambda: not get(served, "/memory", auth=("", TOKEN)).json()["budget"]["used_bytes"])
    for transport in ("socket", "shared_memory"):
        batches = list(Loader(Dataset(served.address, token=TOKEN, transport=transport), 500))
        assert ids(batches) == list(range(ROWS))
        assert all((batch["x"] == batch["id"][:, None]).all() for batch in batches)
    assert "Traceback" not in served.log


def test_a_ticket_is_good_once_and_only_with_the_token(served, client):
    schema, connection = Dataset(served.address, token=TOKEN).schema, client.over_tcp()
    kind, ticket = record(connection)
    assert kind == TICKET
    assert client.deliver(ticket, token="wrong").code() == grpc.StatusCode.UNAUTHENTICATED
    assert client.call("Offer", pb.OfferRequest(), "x").code() == grpc.StatusCode.UNAUTHENTICATED
    assert client.deliver(ticket, 3).code() == grpc.StatusCode.OK
    kind, body = record(connection)
    assert kind == FRAME
    assert pa.ipc.read_record_batch(body, schema)["id"].to_pylist() == [0, 1, 2]
    kind, another = record(connection)
    assert kind == TICKET
    for wrong in (ticket, b"", bytes(16)):
        assert client.deliver(wrong).code() == grpc.StatusCode.ABORTED
    assert client.deliver(another, 1).code() == grpc.StatusCode.OK


@pytest.mark.parametrize("key", [bytes(16), b"GET / HTTP/1.1\r\nHost: x\r\n\r\n"])
def test_a_connection_without_the_key_gets_nothing(client, key):
    assert is_closed(client.over_tcp(key))


def test_a_ring_that_could_hurt_the_server_is_refused(client, tmp_path):
    with (tmp_path / "file").open("w+b") as file:
        file.truncate(RING_BYTES)
        read_only = client.ring(fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_WRITE)
        for rings in ([], [file.fileno()], [client.ring(0)], [client.ring(size=0)], [read_only]):
            assert is_closed(client.over_unix(rings))


def test_writing_into_the_ring_changes_no_later_frame(served, client):
    schema, found = Dataset(served.address, token=TOKEN).schema, []
    connection = client.over_unix([ring := client.ring()])
    connection.sendall(NEXT)
    call = client.deliver(record(connection)[1])
    with mmap.mmap(ring, 0) as memory:
        connection.sendall(NEXT)
        while (got := record(connection))[0] != TICKET:
            assert got[0] == FRAME_IN_RING
            found += pa.ipc.read_record_batch(memory[got[1]], schema)["id"].to_pylist()
            memory[got[1]] = b"\xee" * (got[1].stop - got[1].start)
            connection.sendall(struct.pack("<I", got[1].start) + NEXT)
    assert found == list(range(ROWS))
    assert call.code() == grpc.StatusCode.OK


def test_a_client_that_frees_nothing_gets_the_rest_through_the_socket(client):
    connection, kinds = client.over_unix([client.ring()]), []
    connection.sendall(NEXT)
    call = client.deliver(record(connection)[1])
    while TICKET not in kinds:
        connection.sendall(NEXT)
        kinds.append(record(connection)[0])
    assert (kinds[0], kinds[-2]) == (FRAME_IN_RING, FRAME)
    assert call.code() == grpc.StatusCode.OK


@pytest.mark.parametrize("nonsense", [b"nonsense", struct.pack("<I", 2**31), NEXT * 1000])
def test_nonsense_ends_only_that_read(client, nonsense):
    connection = client.over_unix([client.ring()])
    connection.sendall(NEXT)
    call = client.deliver(record(connection)[1])
    assert record(connection)[0] == FRAME_IN_RING
    connection.sendall(nonsense)
    assert call.code() == grpc.StatusCode.UNAVAILABLE


def test_cancelling_the_call_frees_a_stream_whose_client_reads_nothing(served, client):
    connection = client.over_tcp()
    call = client.deliver(record(connection)[1])
    assert record(connection)[0] == FRAME
    call.cancel()
    eventually(lambda: not get(served, "/memory", auth=("", TOKEN)).json()["streams"])
