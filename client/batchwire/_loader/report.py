"""Telling the server how this trainer is doing, for its `/memory`, and the log why it waits."""

import logging
import threading
import time
from collections.abc import Callable
from typing import Any

from batchwire._core.memory_stats import memory_stats
from batchwire._core.meter import Meter
from batchwire._core.verdict import verdict
from batchwire._data.source import Source
from batchwire._loader.recent import RecentFigures
from batchwire._net import replicas
from batchwire_proto import batchwire_pb2 as pb

log = logging.getLogger("batchwire")

_FIRST_SECONDS, _EVERY_SECONDS = 1.0, 2.0


class Reporter:
    """Sends one loader's reports. Many short passes report no more often than one long one."""

    def __init__(self, source: Source[Any]) -> None:
        self._source = source
        self._due: float | None = None
        self._recent: RecentFigures | None = None

    def start(self, who: pb.TrainerReport, meter: Meter) -> Callable[[], None]:
        """Report on a thread of its own, until the returned function is called."""
        if self._recent is None:
            self._recent = RecentFigures(meter)
        else:
            self._recent.follow(meter)
        stop = threading.Event()
        threading.Thread(
            target=self._run, args=(who, meter, stop), name="batchwire-report", daemon=True
        ).start()
        return stop.set

    def log_stall(self, who: pb.TrainerReport, meter: Meter) -> None:
        """Says why the trainer is waiting. It reports first, to learn whether servers answer."""
        self._send(who, meter)
        if wait := meter.read()[1]:
            addresses = dict.fromkeys(str(each.addresses) for each in self._source.servers)
            log.warning(
                "The loader of %r at %s has had no batch for %.0f s: %s. Still waiting.",
                _shortened(self._source.name),
                _shortened(", ".join(addresses)),
                wait.seconds,
                wait.reason(short_calls=meter.short_calls),
            )

    def _run(self, who: pb.TrainerReport, meter: Meter, stop: threading.Event) -> None:
        while not stop.is_set():
            stop.wait(_FIRST_SECONDS if self._due is None else self._due - time.monotonic())
            if time.monotonic() >= (self._due or 0):
                self._due = time.monotonic() + _EVERY_SECONDS
                self._send(who, meter)

    def _send(self, who: pb.TrainerReport, meter: Meter) -> None:
        try:
            report, asked = self._report(who, meter), time.perf_counter()
            # Each dataset of a mixture needs an answer from one of its own servers.
            groups = {frozenset(e.target for e in each.live): each for each in self._source.servers}
            answers = [replicas.report([each], report) for each in groups.values()]
            meter.answer = asked, all(answers)
        except Exception:
            log.debug("A report to the server failed.", exc_info=True)

    def _report(self, who: pb.TrainerReport, meter: Meter) -> pb.TrainerReport:
        if self._recent is None:
            (tally, wait), delivered = meter.read(), bool(meter.batches)
        else:
            tally, wait, delivered = self._recent.sample()
        memory = memory_stats(meter.device)
        report = pb.TrainerReport(
            device=memory["device"],
            host_rss_bytes=memory["host_rss_bytes"],
            pinned_bytes=max(memory["pinned_bytes"] or 0, meter.pinned_bytes),
            buffered_bytes=meter.buffered_bytes,
            device_allocated_bytes=memory["allocated_bytes"],
            device_reserved_bytes=memory["reserved_bytes"],
            device_total_bytes=None if memory["device"] == "cpu" else memory["total_bytes"],
            rows_per_second=tally.rows_per_second,
            bytes_per_second=tally.bytes_per_second,
            wait_fraction=tally.wait_fraction,
            verdict=verdict(tally, wait, delivered=delivered, short_calls=meter.short_calls),
        )
        report.MergeFrom(who)
        return report


def _shortened(text: str) -> str:
    """A mixture may have hundreds of names."""
    return text if len(text) <= 200 else f"{text[:200]}..."
