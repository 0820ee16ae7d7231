"""Tokens, TLS, and what answers without them."""

import json
import pickle
import ssl
import traceback

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from batchwire import BatchwireError, Dataset, Loader
from support.credentials import TLS, TOKEN, with_credentials
from support.rows import ids
from support.servers import FREE_PORTS, cli_output, get, run_cli, serve

ROUTES = [
    "/",
    "/memory",
    "/datasets",
    "/datasets/private",
    "/datasets/private/batch",
    "/metrics",
    "/openapi.json",
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return with_credentials(tmp_path_factory.mktemp("access"))


@pytest.fixture(scope="module")
def guarded(folder):
    with serve(
        folder, "private.parquet", *FREE_PORTS, "--token-file", "token", "--log-format", "json"
    ) as server:
        yield server


def test_the_token_guards_grpc(guarded, folder, monkeypatch):
    for token, message in ((None, "needs a token"), ("wrong", "refused the token")):
        with pytest.raises(BatchwireError, match=f"{message}.*BATCHWIRE_TOKEN"):
            Dataset(guarded.address, token=token)
    with grpc.insecure_channel(guarded.address) as channel:
        for method in ("List", "Report", "Read"):
            with pytest.raises(grpc.RpcError) as caught:
                channel.unary_unary(f"/batchwire.v1.Batchwire/{method}")(b"")
            assert caught.value.code() == grpc.StatusCode.UNAUTHENTICATED
        request = health_pb2.HealthCheckRequest(service="batchwire.v1.Batchwire")
        assert health_pb2_grpc.HealthStub(channel).Check(request).status == 1
    assert ids(Loader(Dataset(guarded.address, token=TOKEN), 2)) == [1, 2, 3]
    for name, value in (
        ("BATCHWIRE_TOKEN", TOKEN),
        ("BATCHWIRE_TOKEN_FILE", str(folder / "token")),
    ):
        with monkeypatch.context() as patch:
            patch.setenv(name, value)
            pickled = pickle.dumps(Dataset(guarded.address))
            assert TOKEN.encode() not in pickled
            assert ids(Loader(pickle.loads(pickled), 2)) == [1, 2, 3]


def test_the_token_guards_every_route_but_the_probes(guarded):
    for route in [*ROUTES, "/health/../memory"]:
        for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": "Basic !"}):
            assert get(guarded, route, headers=headers).status_code == 401
    assert get(guarded, "/memory", headers={"Authorization": f"Bearer {TOKEN}"}).status_code == 200
    assert get(guarded, "/memory", auth=("anyone", TOKEN)).status_code == 200
    for route in ("/health", "/ready"):
        answer = get(guarded, route)
        assert answer.status_code == 200
        assert "private" not in answer.text


def test_the_token_reaches_no_log_error_or_state(guarded):
    loader = Loader(Dataset(guarded.address, token=TOKEN), 2)
    list(loader)
    shown = [repr(loader.dataset), json.dumps(loader.state_dict()), guarded.log]
    for token in (TOKEN + "x", TOKEN + "\né"):
        with pytest.raises(BatchwireError) as caught:
            Dataset(guarded.address, token=token)
        shown += traceback.format_exception(caught.value)
    assert TOKEN not in "".join(shown)
    assert [json.loads(line)["level"] for line in guarded.log.splitlines()] == ["INFO"] * 3


def test_bench(guarded):
    command = "bench", guarded.address, "private", "--seconds", 0.2
    shown = cli_output(*command, "--json", env={"BATCHWIRE_TOKEN": TOKEN})
    assert json.loads(shown)["rows_per_second"] > 0
    assert run_cli(*command).stderr.startswith("Error: The server needs a token")


def test_reflection(server):
    with grpc.insecure_channel(server.address) as channel:
        database = ProtoReflectionDescriptorDatabase(channel)
        assert "batchwire.v1.Batchwire" in database.get_services()
        assert database.FindFileContainingSymbol("batchwire.v1.Frame").package == "batchwire.v1"


def by_name(server):
    server.url = server.url.replace("127.0.0.1", "localhost")
    return server.address.replace("127.0.0.1", "localhost")


def trusting(folder, client=None):
    context = ssl.create_default_context(cafile=folder / "ca.pem")
    if client:
        context.load_cert_chain(folder / f"{client}.pem", folder / f"{client}.key")
    return context


def test_tls_on_both_ports(folder):
    with serve(folder, "private.parquet", *FREE_PORTS, *TLS) as server:
        address = by_name(server)
        assert ids(Loader(Dataset(address, tls=folder / "ca.pem"), 2)) == [1, 2, 3]
        assert server.url.startswith("https:")
        assert get(server, "/memory", verify=trusting(folder)).status_code == 200
        for where, authority in ((address, "other-ca.pem"), (server.address, "ca.pem")):
            with pytest.raises(BatchwireError, match=r"certificate of .* was refused"):
                Dataset(where, tls=folder / authority, timeout=20)
        with pytest.raises(BatchwireError, match="tls="):
            Dataset(address, timeout=0.3)


def test_mutual_tls(folder):
    def tls(client):
        return {
            "ca": folder / "ca.pem",
            "cert": folder / f"{client}.pem",
            "key": folder / f"{client}.key",
        }

    with serve(folder, "private.parquet", *FREE_PORTS, *TLS, "--tls-client-ca", "ca.pem") as server:
        address = by_name(server)
        assert ids(Loader(Dataset(address, tls=tls("client")), 2)) == [1, 2, 3]
        for refused in (folder / "ca.pem", tls("other-client")):
            with pytest.raises(BatchwireError):
                Dataset(address, tls=refused, timeout=0.5)
        assert get(server, "/memory", verify=trusting(folder, "client")).status_code == 200
        assert get(server, "/memory", verify=trusting(folder)).status_code == 403
        assert get(server, "/ready", verify=trusting(folder)).status_code == 200
        flags = [f"--tls-{name}={path}" for name, path in tls("client").items()]
        assert "private: 3 rows" in cli_output("inspect", address, *flags)
