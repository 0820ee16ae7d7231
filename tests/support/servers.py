"""Real server processes, and ways to look at them."""

import contextlib
import functools
import json
import os
import re
import secrets
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import httpx

from batchwire_proto import batchwire_pb2 as pb
from support.forking import Forked, ForkServer
from support.processes import ROOT, eventually

USER_CODE = ROOT / "tests/support"
# tests/integration/test_floors.py gives the servers another environment than the tests have.
SERVER_PYTHON = os.environ.get("BATCHWIRE_TEST_SERVER_PYTHON", sys.executable)
BATCHWIRE = [SERVER_PYTHON, "-m", "batchwire_service"]
FREE_PORTS = ["--port", "0", "--http-port", "0"]
TRANSPORTS = ["grpc", "socket", "shared_memory"]

_SERVICE = [f"batchwire_service.{name}" for name in ("cli", "app.console", "app.server")]
# pyarrow imports pandas when it first makes an array, which would cost each server 0.3 s.
_SERVICE.append("pandas")
# A server imports these as it starts or first answers, which would be a third of its work.
_SERVICE += """
    anyio._backends._asyncio batchwire_service.config.loading encodings.idna grpc._server
    pydantic.v1 typer._click.decorators uvicorn.lifespan.on uvicorn.loops.asyncio
""".split()  # noqa: SIM905
_SERVERS = ForkServer(*_SERVICE, env={"PYTHONPATH": str(USER_CODE)}, python=SERVER_PYTHON)
# A server never imports the client, so the commands that do have a fork server of their own.
_CLIENTS = ForkServer(
    "batchwire_service.cli.inspection",
    "batchwire_service.cli.benchmark",
    "pandas",
    python=SERVER_PYTHON,
)


def run_cli(command, *arguments, **options):
    """`batchwire COMMAND`, forked if it can be, as `processes.run` would run it."""
    python = _SERVERS if command == "serve" else _CLIENTS
    return python.run("-m", "batchwire_service", command, *arguments, **options)


def cli_output(command, *arguments, **options):
    done = run_cli(command, *arguments, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@functools.cache
def _usual_trust():
    """httpx would load the authorities' certificates for each request, even one without TLS."""
    return httpx.create_ssl_context(trust_env=False)


def get(server, route, **options):
    options = {"verify": _usual_trust(), **options}
    return httpx.get(server.url + route, trust_env=False, timeout=30, **options)


def memory(server):
    return get(server, "/memory").json()


def read_call(channel, selection, runs, **order):
    """A Read that no loader manages, which goes only as far as it is iterated."""
    request = pb.ReadRequest(selection=selection, order=pb.Order(version=1, **order), runs=[runs])
    return channel.unary_stream("/batchwire.v1.Batchwire/Read")(request.SerializeToString())


def free_port():
    """An unused port below those that the system hands out, so that no connection takes it."""
    while True:
        port = 20_000 + secrets.randbelow(12_000)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


@dataclass
class Served:
    process: subprocess.Popen | Forked
    log_path: Path
    address: str = ""
    url: str = ""

    @property
    def log(self):
        return self.log_path.read_text()

    @property
    def socket_port(self):
        return int(self.wait_for(r"plain socket, on port (\d+)")[1])

    def wait_for(self, pattern):
        def look():
            exited = self.process.poll() is not None
            found = re.search(pattern, self.log)
            assert found or not exited, self.log
            return found

        return eventually(look, 60)


@contextlib.contextmanager
def serve(folder, *arguments, env=None, ready=True, command=None, module="batchwire_service"):
    """`batchwire serve`, run in `folder`, which also gets its log and, by default, its cache.

    With `command` it gets a new interpreter, and otherwise it is forked if it can be.
    """
    log_path = folder / f".log-{time.monotonic_ns()}"
    arguments = ["serve", *map(str, arguments)]
    env = {"BATCHWIRE_CACHE_DIR": str(folder / ".cache"), **(env or {})}
    with log_path.open("w") as log:
        if command:
            env = {**os.environ, "PYTHONPATH": str(USER_CODE), **env}
            process = subprocess.Popen([*command, *arguments], cwd=folder, stderr=log, env=env)
        else:
            words = "-m", module, *arguments
            process = _SERVERS.start(*words, cwd=folder, stderr=log_path, env=env)
    served = Served(process, log_path)
    try:
        served.address, served.url = served.wait_for(r"on (\S+) \(gRPC\) and ([^\s\"]+)").groups()
        if ready:
            served.wait_for("Ready")
        yield served
    finally:
        process.kill()
        process.wait()


@contextlib.contextmanager
def serve_all(folder, datasets, *arguments, **options):
    """One server for many datasets, each a path or a dict of settings."""
    tables = {name: d if isinstance(d, dict) else {"path": d} for name, d in datasets.items()}
    lines = [f"{toml(name)} = {toml(table)}" for name, table in tables.items()]
    (folder / "batchwire.toml").write_text("\n".join(["[datasets]", *lines]))
    with serve(folder, *FREE_PORTS, *arguments, **options) as server:
        yield server


def toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{toml(k)} = {toml(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(toml, value)) + "]"
    return json.dumps(str(value) if isinstance(value, Path) else value, ensure_ascii=False)
