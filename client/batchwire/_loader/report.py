"""Telling the server how this trainer is doing, for its `/memory`."""

import logging
import threading
import time
from collections.abc import Callable
from typing import Any

from batchwire._core.memory_stats import memory_stats
from batchwire._core.meter import Meter
from batchwire._data.source import Source
from batchwire._net import replicas
from batchwire_proto import batchwire_pb2 as pb

log = logging.getLogger("batchwire")

_FIRST_SECONDS, _EVERY_SECONDS = 0.2, 2.0
_FROM_STATS = ("rows_per_second", "bytes_per_second", "buffered_bytes", "wait_fraction", "verdict")


class Reporter:
    """Sends one loader's reports. Many short passes report no more often than one long one."""

    def __init__(self, source: Source[Any]) -> None:
        self._source = source
        self._due: float | None = None

    def start(self, who: pb.TrainerReport, meter: Meter) -> Callable[[], None]:
        """Report on a thread of its own, until the returned function is called."""
        stop = threading.Event()
        threading.Thread(
            target=self._run, args=(who, meter, stop), name="batchwire-report", daemon=True
        ).start()
        return stop.set

    def _run(self, who: pb.TrainerReport, meter: Meter, stop: threading.Event) -> None:
        while not stop.is_set():
            stop.wait(_FIRST_SECONDS if self._due is None else self._due - time.monotonic())
            if time.monotonic() >= (self._due or 0):
                self._due = time.monotonic() + _EVERY_SECONDS
                self._send(who, meter)

    def _send(self, who: pb.TrainerReport, meter: Meter) -> None:
        try:
            replicas.report(self._source.servers, _report(who, meter))
        except Exception:
            log.debug("A report to the server failed.", exc_info=True)


def _report(who: pb.TrainerReport, meter: Meter) -> pb.TrainerReport:
    stats, memory = meter.stats(), memory_stats(meter.device)
    report = pb.TrainerReport(
        device=memory["device"],
        host_rss_bytes=memory["host_rss_bytes"],
        pinned_bytes=max(memory["pinned_bytes"] or 0, stats["pinned_bytes"]),
        device_allocated_bytes=memory["allocated_bytes"],
        device_reserved_bytes=memory["reserved_bytes"],
        device_total_bytes=None if memory["device"] == "cpu" else memory["total_bytes"],
        **{key: stats[key] for key in _FROM_STATS},
    )
    report.MergeFrom(who)
    return report
