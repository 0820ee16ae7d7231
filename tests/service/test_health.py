"""gRPC's health service agrees with `/health` and `/ready`."""

import contextlib
import signal

import filelock
import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from batchwire import BatchwireError, Dataset
from support.processes import eventually
from support.rows import save
from support.servers import FREE_PORTS, get, serve

SERVING, NOT_SERVING = 1, 2
BATCHWIRE = health_pb2.HealthCheckRequest(service="batchwire.v1.Batchwire")


@contextlib.contextmanager
def health_of(server):
    with grpc.insecure_channel(server.address) as channel:
        yield health_pb2_grpc.HealthStub(channel)


def test_it_follows_ready_through_a_rebuild_and_a_failure(tmp_path):
    path = save(tmp_path / "t.parquet", {"id": range(1000)})
    with serve(tmp_path, path, *FREE_PORTS) as server, health_of(server) as health:

        def answers():
            assert health.Check(health_pb2.HealthCheckRequest()).status == SERVING
            return get(server, "/ready").json()["status"], health.Check(BATCHWIRE).status

        def damage():
            (entry,) = tmp_path.glob(".cache/*.entry")
            (file,) = (each for each in entry.glob("*/*") if each.stat().st_size == 8000)
            with file.open("r+b") as rows:
                rows.write(b"damage")
            with pytest.raises(BatchwireError):
                Dataset(server.address, timeout=0.3)

        assert answers() == ("ready", SERVING)
        eventually(lambda: next(health.Watch(BATCHWIRE)).status == SERVING)
        changes = (answer.status for answer in health.Watch(BATCHWIRE, timeout=60))
        assert next(changes) == SERVING

        (entry,) = tmp_path.glob(".cache/*.entry")
        with filelock.FileLock(entry.with_suffix(".lock")):
            damage()
            assert answers() == ("preparing", NOT_SERVING)
            assert next(changes) == NOT_SERVING
        assert next(changes) == SERVING
        assert answers() == ("ready", SERVING)

        path.unlink()
        damage()
        eventually(lambda: answers()[0] == "failed")
        assert answers() == ("failed", NOT_SERVING)
        assert next(changes) == NOT_SERVING


def test_a_watcher_hears_that_the_server_stops(tmp_path):
    path = save(tmp_path / "t.parquet", {"id": [1]})
    with serve(tmp_path, path, *FREE_PORTS) as server, health_of(server) as health:
        changes = (answer.status for answer in health.Watch(BATCHWIRE, timeout=60))
        assert SERVING in changes
        server.process.send_signal(signal.SIGTERM)
        assert next(changes) == NOT_SERVING


def test_an_unknown_service_is_not_found(server):
    with health_of(server) as health, pytest.raises(grpc.RpcError) as caught:
        health.Check(health_pb2.HealthCheckRequest(service="other"))
    assert caught.value.code() == grpc.StatusCode.NOT_FOUND
