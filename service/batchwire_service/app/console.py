"""What a server shows on standard error: its log and a progress bar for each dataset."""

import contextlib
import json
import logging
import time
from collections.abc import Callable, Iterator
from datetime import UTC, datetime

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress, TaskID

from batchwire_service.datasets.catalog import CatalogEntry

log = logging.getLogger(__name__)

_LOG_EVERY_SECONDS = 5

stderr = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


class _Handler(logging.Handler):
    """Prints through the console, which keeps log lines clear of the bars."""

    def emit(self, record: logging.LogRecord) -> None:
        stderr.print(self.format(record))


class _JsonFormatter(logging.Formatter):
    """Formats a record as one line of JSON."""

    def format(self, record: logging.LogRecord) -> str:
        moment = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        line = {"time": moment, "level": record.levelname, "logger": record.name}
        line["message"] = record.getMessage()
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)


def start_logging(level: int, form: str = "text") -> None:
    handler = _Handler()
    text = logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S")
    handler.setFormatter(_JsonFormatter() if form == "json" else text)
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger("batchwire_service").setLevel(level)


@contextlib.contextmanager
def progress_bars(*, wanted: bool = True) -> Iterator[Callable[[CatalogEntry], None]]:
    """Yields a function that shows a dataset's progress, as a bar or else in the log."""
    shown = wanted and stderr.is_terminal
    bars = Progress(console=stderr, transient=True, disable=not shown)
    tasks: dict[str, TaskID] = {}
    logged = time.monotonic()

    def watch(entry: CatalogEntry) -> None:
        nonlocal logged
        if not shown:
            if entry.state == "preparing" and time.monotonic() - logged > _LOG_EVERY_SECONDS:
                logged = time.monotonic()
                log.info("Preparing %r: %.0f%%", entry.name, 100 * entry.progress)
        elif entry.state == "preparing":
            if entry.name not in tasks:
                tasks[entry.name] = bars.add_task(f"Preparing {escape(entry.name)}", total=1)
                bars.start()
            bars.update(tasks[entry.name], completed=entry.progress)
        elif entry.name in tasks:
            bars.remove_task(tasks.pop(entry.name))
            bars.stop()

    try:
        yield watch
    finally:
        if tasks:
            bars.stop()
