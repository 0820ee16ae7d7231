"""Callers without a token delay neither those with one nor the probes."""

import contextlib
import signal
import socket
import ssl
import threading

import grpc
import httpx
import psutil
import pytest
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc

from batchwire import Dataset, Loader
from support.processes import eventually
from support.rows import ids, save
from support.servers import BATCHWIRE, FREE_PORTS, get, serve

TOKEN = "s3cret-token"
BEARER = {"Authorization": f"Bearer {TOKEN}"}
DESCRIPTORS = 256
# The preface, and empty settings.
HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0"


@contextlib.contextmanager
def guarded(folder, *flags, limit=f"-n {DESCRIPTORS}"):
    save(folder / "t.parquet", {"id": [1, 2, 3]})
    command = ["sh", "-c", f'ulimit {limit} && exec "$@"', "sh", *BATCHWIRE]
    env = {"BATCHWIRE_TOKEN": TOKEN}
    with serve(folder, "t.parquet", *FREE_PORTS, *flags, env=env, command=command) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with guarded(tmp_path_factory.mktemp("strangers")) as server:
        yield server


def read(server, **options):
    return ids(Loader(Dataset(server.address, token=TOKEN, **options), 2))


def connect(address):
    host, _, port = address.rpartition("/")[2].rpartition(":")
    return socket.create_connection((host.strip("[]"), int(port)), 30)


@contextlib.contextmanager
def crowd(address, first_bytes=b""):
    """More connections than the server has descriptors, which say little or nothing."""
    with contextlib.ExitStack() as stack:
        connections = [stack.enter_context(connect(address)) for _ in range(DESCRIPTORS + 50)]
        for connection in connections:
            with contextlib.suppress(ConnectionError):
                connection.sendall(first_bytes)
        yield connections


@pytest.mark.parametrize(
    "method",
    [
        "grpc.health.v1.Health/Check",
        "grpc.health.v1.Health/Watch",
        "grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
        "batchwire.v1.Batchwire/Read",
        "no.Such/Method",
    ],
)
def test_calls_that_never_send_their_request(server, method):
    over = threading.Event()

    def silence():
        over.wait()
        yield from ()

    with grpc.insecure_channel(server.address) as channel:
        try:
            calls = [channel.stream_stream(f"/{method}")(silence()) for _ in range(400)]
            # On the same connection, so it comes after them all.
            request = health_pb2.HealthCheckRequest(service="batchwire.v1.Batchwire")
            assert health_pb2_grpc.HealthStub(channel).Check(request, timeout=30).status == 1
            assert read(server) == [1, 2, 3]
            eventually(lambda: sum(not call.done() for call in calls) <= 32)
        finally:
            over.set()


def test_a_burst_of_calls_gets_no_other_call_refused(server):
    with grpc.insecure_channel(server.address) as channel:
        call = channel.unary_unary("/batchwire.v1.Batchwire/List")
        token = (("authorization", f"Bearer {TOKEN}"),)
        call(b"", metadata=token)
        # So that they all arrive at once.
        server.process.send_signal(signal.SIGSTOP)
        try:
            calls = [call.future(b"", metadata=() if n % 100 else token) for n in range(5000)]
        finally:
            server.process.send_signal(signal.SIGCONT)
        assert {each.code() for each in calls[::100]} == {grpc.StatusCode.OK}
        assert {each.code().name for each in calls} == {"OK", "UNAUTHENTICATED"}


@pytest.mark.parametrize(
    "first_bytes",
    [
        b"",
        b"GET /memory HTTP/1.1\r\nHost: a",
        b"GET /health HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\n",
    ],
    ids=["idle", "half a header", "no body"],
)
def test_a_crowd_on_the_http_port(server, first_bytes):
    with crowd(server.url, first_bytes):
        assert get(server, "/ready").status_code == 200
        assert get(server, "/memory", headers=BEARER).status_code == 200
        assert read(server, timeout=11) == [1, 2, 3]
        assert psutil.Process(server.process.pid).num_fds() < DESCRIPTORS / 2


def test_a_connection_that_showed_the_token_outlasts_a_crowd(server):
    request = f"GET /datasets HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {TOKEN}\r\n".encode()
    with connect(server.url) as connection:
        connection.sendall(request + b"\r\n")
        received = b""
        while not received.endswith(b"]"):
            received += connection.recv(2**16)
        # The next request is begun, so that the connection is not closed for being idle.
        connection.sendall(request)
        with crowd(server.url):
            assert get(server, "/ready").status_code == 200
            connection.sendall(b"\r\n")
            assert connection.recv(2**16).startswith(b"HTTP/1.1 200")


def test_a_crowd_from_one_host_does_not_push_out_another(server):
    port = httpx.URL(server.url).port
    with (
        socket.create_connection(("127.0.0.1", port), 30, ("127.0.0.2", 0)) as probe,
        crowd(server.url),
    ):
        assert get(server, "/ready").status_code == 200
        probe.sendall(b"GET /ready HTTP/1.1\r\nHost: a\r\n\r\n")
        assert probe.recv(2**16).startswith(b"HTTP/1.1 200")


@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
def test_a_crowd_on_the_grpc_port_gives_way_and_trainers_stay(tmp_path, host):
    if host == "::1" and not has_ipv6():
        pytest.skip("There is no IPv6 loopback")

    def peers():
        connections = psutil.Process(server.process.pid).net_connections()
        return {each.raddr for each in connections if each.raddr}

    with guarded(tmp_path, "--host", host) as server:
        loader = Loader(Dataset(server.address, token=TOKEN), 2)
        assert ids(loader) == [1, 2, 3]
        trainer = peers()
        with crowd(server.address, HTTP2_GREETING):
            assert read(server, timeout=15) == [1, 2, 3]
            eventually(lambda: len(peers()) < DESCRIPTORS / 4, 10)
            assert trainer
            assert trainer <= peers()


def has_ipv6():
    with contextlib.suppress(OSError), socket.create_server(("::1", 0), family=socket.AF_INET6):
        return True
    return False


def test_unfinished_handshakes_on_both_ports(tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "pem")
    verify = ssl.create_default_context(cafile=tmp_path / "ca.pem")
    with guarded(tmp_path, "--tls-cert", "pem", "--tls-key", "pem") as server:
        loader = Loader(Dataset(server.address, token=TOKEN, tls=tmp_path / "ca.pem"), 2)
        assert ids(loader) == [1, 2, 3]
        with crowd(server.url, b"\x16\x03\x01"), crowd(server.address, b"\x16\x03\x01"):
            assert get(server, "/ready", verify=verify).status_code == 200
            assert get(server, "/memory", verify=verify, headers=BEARER).status_code == 200
            assert ids(loader) == [1, 2, 3]
            assert read(server, tls=tmp_path / "ca.pem", timeout=20) == [1, 2, 3]
        assert "Too many open files" not in server.log


def test_a_low_soft_limit_on_descriptors_is_raised(tmp_path):
    with guarded(tmp_path, limit=f"-S -n {DESCRIPTORS}") as server, crowd(server.address):
        soft, hard = psutil.Process(server.process.pid).rlimit(psutil.RLIMIT_NOFILE)
        assert soft == hard
        assert read(server) == [1, 2, 3]
