"""A server in a child process, for notebooks and tests."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from batchwire_proto.errors import BatchwireError, OptionError
from batchwire_service.app.local_data import LocalData

_STOP_SECONDS = 10
_MAIN = "batchwire_service.app.local_main"
_CODE = "map", "transform"


@dataclass(frozen=True)
class LocalServer:
    """A running server.

    Attributes:
        address: The gRPC address, for `batchwire.Dataset`.
        url: The root of the HTTP routes.
        pid: The server's process id.
    """

    address: str
    url: str
    pid: int


@contextlib.contextmanager
def local(path: Any, **settings: Any) -> Iterator[LocalServer]:
    """Serve `path` from a child process, on free loopback ports, for the length of a `with` block.

    The block starts once the data is prepared. If this process dies, the server stops and deletes
    its temporary files.

    Args:
        path: A file, folder, glob or `s3://` URL; a table, such as pyarrow's or pandas'; a dict of
            arrays; or an object with `__len__` and `__getitem__` that can be pickled. Or a dict of
            several of these by name.
        **settings: Any options of `batchwire serve` and any dataset settings, by their names in
            `batchwire.toml`. Without `cache_dir`, the cache is temporary. `map` and `transform`
            may be the functions themselves.
    """
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory("-batchwire"))
        # It starts before any data is saved, since it deletes the folder if this process is killed.
        # A session of its own keeps Ctrl-C, as in a notebook cell, from stopping the server.
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", _MAIN, folder, str(os.getpid())],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        stack.enter_context(process)
        stack.callback(_stop, process)
        defaults: dict[str, Any] = {"host": "127.0.0.1", "port": 0, "http_port": 0}
        if "cache_dir" not in settings and not os.environ.get("BATCHWIRE_CACHE_DIR"):
            defaults["cache_dir"] = Path(folder, ".cache")
        data = LocalData(Path(folder))
        settings |= {key: data.function(settings[key]) for key in _CODE if key in settings}
        given = [data.datasets(path), {**defaults, **settings}, [*sys.path, folder]]
        print(json.dumps(given, default=_jsonable), file=process.stdin, flush=True)
        line = process.stdout.readline() if process.stdout else ""
        if not line:
            raise BatchwireError(f"The server exited with status {process.wait()} while starting.")
        answer = json.loads(line)
        if "error" in answer:
            raise BatchwireError(answer["error"])
        yield LocalServer(answer["address"], answer["url"], process.pid)


def _jsonable(value: object) -> object:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    raise OptionError(f"local() takes paths and values that TOML can hold, not {value!r}.")


def _stop(process: subprocess.Popen[str]) -> None:
    process.terminate()
    try:
        process.wait(_STOP_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
