"""The process that `local` starts. It reads one line of JSON, answers with one, and serves."""

import json
import logging
import os
import sys
import threading
from typing import Any

from batchwire_proto.errors import BatchwireError
from batchwire_service.app import console
from batchwire_service.app.server import Server
from batchwire_service.config import loading
from batchwire_service.config.server import Settings
from batchwire_service.storage import urls


def main() -> None:
    path, given, imports = json.loads(sys.stdin.readline())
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
        threading.Thread(target=_stop_with_parent, args=(server,), daemon=True).start()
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


def _stop_with_parent(server: Server) -> None:
    os.read(0, 1)
    server.stop()


if __name__ == "__main__":
    main()
