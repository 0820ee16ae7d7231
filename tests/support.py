"""What the tests share: real server processes, and ways to look at them."""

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
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import batchwire
from batchwire_service.cache.table import Projection

ROOT = Path(__file__).parent.parent
BATCHWIRE = [sys.executable, "-m", "batchwire_service"]
FREE_PORTS = ["--port", "0", "--http-port", "0"]


def public_data(name):
    folder = os.environ.get("BATCHWIRE_TEST_DATA")
    if not folder:
        pytest.skip("BATCHWIRE_TEST_DATA is unset")
    return Path(folder, name)


def save(path, columns, **options):
    """Write a table as Parquet or as an Arrow file, by the path's suffix."""
    table = columns if isinstance(columns, pa.Table) else pa.table(columns)
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pq.write_table(table, path, **options)
    else:
        with pa.ipc.new_file(path, table.schema) as writer:
            writer.write_table(table, **options)
    return path


def as_arrow(table):
    """All rows of a cached table."""
    arrays = Projection(table, table.schema.names).take(np.arange(table.rows))
    return pa.table(arrays, schema=table.schema)


def contents(table):
    return as_arrow(table).to_pydict()


def as_is(batch):
    return batch


def read_table(dataset, batch_size=1000, **options):
    loader = batchwire.Loader(dataset, batch_size, collate_fn=as_is, **options)
    return pa.Table.from_batches(list(loader), dataset.schema)


def ids(batches, key="id"):
    return [value for batch in batches for value in batch[key].tolist()]


def get(server, route, **options):
    return httpx.get(server.url + route, trust_env=False, timeout=30, **options)


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return result


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def run(*command, env=None, timeout=150, **options):
    return subprocess.run(
        list(map(str, command)),
        capture_output=True,
        text=True,
        timeout=timeout,
        env={**os.environ, **(env or {})},
        **options,
    )


def succeed(*command, **options):
    done = run(*command, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@dataclass
class Served:
    process: subprocess.Popen
    log_path: Path
    address: str = ""
    url: str = ""

    @property
    def log(self):
        return self.log_path.read_text()

    def wait_for(self, pattern):
        def look():
            exited = self.process.poll() is not None
            found = re.search(pattern, self.log)
            assert found or not exited, self.log
            return found

        return eventually(look, 60)


@contextlib.contextmanager
def serve(folder, *arguments, env=None, ready=True, command=BATCHWIRE):
    """`batchwire serve`, run in `folder`, which also gets its log and, by default, its cache."""
    log_path = folder / f".log-{time.monotonic_ns()}"
    defaults = {"BATCHWIRE_CACHE_DIR": str(folder / ".cache"), "PYTHONPATH": str(ROOT / "tests")}
    with log_path.open("w") as log:
        process = subprocess.Popen(
            [*command, "serve", *map(str, arguments)],
            cwd=folder,
            stderr=log,
            env={**os.environ, **defaults, **(env or {})},
        )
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
def serve_all(folder, datasets, *arguments):
    """One server for many datasets, each a path or a dict of settings."""
    tables = {name: d if isinstance(d, dict) else {"path": d} for name, d in datasets.items()}
    lines = [f"{toml(name)} = {toml(table)}" for name, table in tables.items()]
    (folder / "batchwire.toml").write_text("\n".join(["[datasets]", *lines]))
    with serve(folder, *FREE_PORTS, *arguments) as server:
        yield server


def toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{toml(k)} = {toml(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(toml, value)) + "]"
    return json.dumps(str(value) if isinstance(value, Path) else value, ensure_ascii=False)
