"""Real server processes, and ways to look at them."""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import httpx

from batchwire_proto import batchwire_pb2 as pb
from support import forking
from support.processes import ROOT, eventually

USER_CODE = ROOT / "tests/support"
BATCHWIRE = [sys.executable, "-m", "batchwire_service"]
FREE_PORTS = ["--port", "0", "--http-port", "0"]
TRANSPORTS = ["grpc", "socket", "shared_memory"]


def get(server, route, **options):
    return httpx.get(server.url + route, trust_env=False, timeout=30, **options)


def memory(server):
    return get(server, "/memory").json()


def read_call(channel, selection, runs, **order):
    """A Read that no loader manages, which goes only as far as it is iterated."""
    request = pb.ReadRequest(selection=selection, order=pb.Order(version=1, **order), runs=[runs])
    return channel.unary_stream("/batchwire.v1.Batchwire/Read")(request.SerializeToString())


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@dataclass
class Served:
    process: subprocess.Popen | forking.Forked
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
def serve(folder, *arguments, env=None, ready=True, command=None):
    """`batchwire serve`, run in `folder`, which also gets its log and, by default, its cache.

    With `env` or `command` it gets a new interpreter, and otherwise it is forked if it can be.
    """
    log_path = folder / f".log-{time.monotonic_ns()}"
    defaults = {"BATCHWIRE_CACHE_DIR": str(folder / ".cache"), "PYTHONPATH": str(USER_CODE)}
    arguments = ["serve", *map(str, arguments)]
    variables = {**os.environ, **defaults, **(env or {})}
    with log_path.open("w") as log:
        if env or command or not forking.is_possible():
            words = [*(command or BATCHWIRE), *arguments]
            process = subprocess.Popen(words, cwd=folder, stderr=log, env=variables)
        else:
            process = forking.Forked(arguments, folder, log_path, variables)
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
