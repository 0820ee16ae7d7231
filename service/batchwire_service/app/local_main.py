"""The process that `local` starts. It reads one line of JSON, answers with one, and serves.

Its arguments are the parent's temporary folder and process id. Once the parent is gone, it stops as
at SIGTERM and deletes the folder.
"""

import json
import logging
import os
import shutil
import signal
import sys
import threading
import time
from typing import Any

from batchwire_proto.errors import BatchwireError
from batchwire_service.app import console
from batchwire_service.app.server import Server
from batchwire_service.config import loading
from batchwire_service.config.server import Settings
from batchwire_service.storage import urls

_LOOK_SECONDS = 0.2
# How long the server gets to stop in good order, once its parent is gone. It is less than
# `Server.stop` allows, which would exit without deleting the folder.
_STOP_SECONDS = 3


def main(folder: str, parent: int) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        threading.Thread(target=_stop_with_parent, args=(folder, parent), daemon=True).start()
        if order := sys.stdin.readline():
            _serve(*json.loads(order))
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        shutil.rmtree(folder, ignore_errors=True)


def _serve(
    path: str | dict[str, dict[str, str]], given: dict[str, Any], imports: list[str]
) -> None:
    # Users' code must be the module that the parent has under that name.
    sys.path[:] = dict.fromkeys([*imports, *sys.path])
    # Only the answer may reach the parent's pipe, whatever else in this process prints.
    parent = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)

    def answer(**fields: str) -> None:
        print(json.dumps(fields), file=parent, flush=True)

    console.start_logging(logging.WARNING)
    try:
        server = _make_server(path, given)
        with console.progress_bars() as watch:
            server.run(watch, lambda: answer(address=server.address, url=server.url))
    except BatchwireError as error:
        answer(error=str(error))


def _make_server(path: str | dict[str, dict[str, str]], given: dict[str, Any]) -> Server:
    flags = {key: given.pop(key) for key in Settings.model_fields if key in given}
    origins = path if isinstance(path, dict) else {loading.default_name(path): {"path": path}}
    tables = {name: {**given, **origin} for name, origin in origins.items()}
    # The settings are given once for all datasets, of which only some may be in a store.
    on_disk = [table for table in tables.values() if urls.scheme(table.get("path", "")) != "s3"]
    for table in on_disk if len(on_disk) < len(tables) else ():
        table.pop("endpoint", None)
        table.pop("virtual_hosted", None)
    datasets = {name: loading.dataset_settings(name, table) for name, table in tables.items()}
    return Server(loading.server_settings(flags), datasets)


def _stop_with_parent(folder: str, parent: int) -> None:
    # The end of standard input would not tell, since the parent's forks hold the pipe open.
    while os.getppid() == parent:
        time.sleep(_LOOK_SECONDS)
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
    # A transform that hangs on one of the server's threads would keep the process for ever.
    time.sleep(_STOP_SECONDS)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
