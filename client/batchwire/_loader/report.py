"""Telling the server how this trainer is doing, and the log why it waits."""

import contextlib
import functools
import hashlib
import logging
import multiprocessing.util
import os
import sys
import threading
import time
import weakref
from queue import Empty, SimpleQueue
from typing import Any

from batchwire._core.checks import shortened
from batchwire._core.memory_stats import memory_stats
from batchwire._core.meter import Meter
from batchwire._core.verdict import verdict
from batchwire._data.source import Source
from batchwire._loader.recent import RecentFigures
from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto import splits
from batchwire_proto.channel import SERVICE
from batchwire_proto.frames import FRAME_BYTES

log = logging.getLogger("batchwire")

_FIRST_SECONDS, _EVERY_SECONDS = 0.5, 2.0
# The most that a last report waits for one server, and that an exiting process waits for them all.
_LAST_SECONDS, _EXIT_SECONDS = 1.0, 3.0
# How long after its last report a loader still tells of an exception that ends the process.
_UNWINDING_SECONDS = 1.0

# Ends a reporting thread. It gets None when the loader is closed or dropped. As the process exits,
# it gets the name of the uncaught exception, or "". Unlike an `Event`, it is safe in a finalizer.
_Ending = SimpleQueue[str | None]
_threads = weakref.WeakKeyDictionary[threading.Thread, _Ending]()


class Reporter:
    """Sends one loader's reports on a thread of its own, from its first pass until `finish`.

    It reports between passes too, so a server that hears nothing knows that the process is stuck.
    """

    def __init__(self, source: Source) -> None:
        self._source = source
        self._recent: RecentFigures
        self._pass: tuple[pb.TrainerReport, Meter]
        self._ending: _Ending | None = None
        # The pass's batches as last seen, and when that count was first seen. Looking only at each
        # report keeps the clock off the path of each batch.
        self._progress = 0, 0.0

    def follow(self, who: pb.TrainerReport, meter: Meter) -> None:
        """Reports on the pass that `meter` counts from now on."""
        self._pass, self._progress = (who, meter), (0, time.monotonic())
        if self._ending is not None:
            self._recent.follow(meter)
            return
        _finish_at_exit(os.getpid())
        self._recent = RecentFigures(meter)
        self._ending = ending = _Ending()
        thread = threading.Thread(
            target=self._run, args=(ending,), name="batchwire-report", daemon=True
        )
        thread.start()
        _threads[thread] = ending

    def finish(self) -> None:
        """Makes the thread send a last report and end. It does not wait for that."""
        ending, self._ending = self._ending, None
        if ending is not None:
            ending.put(None)

    def log_stall(self, who: pb.TrainerReport, meter: Meter) -> None:
        """Logs why the trainer is waiting. It reports first, to learn whether servers answer."""
        if self._ending is None:
            # `batch_at` is reported only once it stalls.
            self.follow(who, meter)
        self._send(who, meter)
        if wait := meter.read()[1]:
            addresses = dict.fromkeys(str(each.addresses) for each in self._source.servers)
            log.warning(
                "The loader of %r at %s has had no batch for %.0f s: %s. Still waiting.",
                shortened(self._source.name),
                shortened(", ".join(addresses)),
                wait.seconds,
                wait.reason(short_calls=meter.short_calls),
            )

    def _run(self, ending: _Ending) -> None:
        due = time.monotonic() + _FIRST_SECONDS
        while True:
            try:
                failure = ending.get(timeout=max(0, due - time.monotonic()))
                break
            except Empty:
                due = time.monotonic() + _EVERY_SECONDS
                self._send(*self._pass)
        self._send_last(failure or "")
        # An exception closes or drops the loader first, and only then turns out to be uncaught.
        with contextlib.suppress(Empty):
            if failure is None and (failure := ending.get(timeout=_UNWINDING_SECONDS)):
                self._send_last(failure)

    def _send_last(self, failure: str) -> None:
        """Tells each server that the loader has finished.

        The calls block, since gRPC's futures need a new thread, which Python 3.12 refuses at exit.
        """
        who, meter = self._pass
        report = pb.TrainerReport(finished=True, failure=failure, batches=meter.batches)
        report.MergeFrom(who)
        for server in {each for group in self._source.servers for each in group.live}:
            try:
                call: Any = server.channel(FRAME_BYTES).unary_unary(f"/{SERVICE}/Report")
                call(report.SerializeToString(), _LAST_SECONDS, server.security.metadata)
            except Exception:
                log.debug("The last report to %s failed.", server, exc_info=True)

    def _send(self, who: pb.TrainerReport, meter: Meter) -> None:
        try:
            report, asked = self._report(who, meter), time.perf_counter()
            # Each dataset of a mixture needs an answer from one of its own servers.
            groups = {frozenset(e.target for e in each.live): each for each in self._source.servers}
            answers = [each.report(report) for each in groups.values()]
            meter.answer = asked, all(answers)
        except Exception:
            log.debug("A report to the server failed.", exc_info=True)

    def _report(self, who: pb.TrainerReport, meter: Meter) -> pb.TrainerReport:
        tally, wait, delivered = self._recent.sample()
        now, batches = time.monotonic(), meter.batches
        if batches != self._progress[0]:
            self._progress = batches, now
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
            batches=batches,
            idle_seconds=max(0, now - self._progress[1]),
            waiting_seconds=wait.seconds if wait else 0,
            verdict=verdict(tally, wait, delivered=delivered, short_calls=meter.short_calls),
        )
        report.MergeFrom(who)
        return report


def selection_label(source: Source, order: pb.Order) -> str:
    """A few words that tell a training loader from a validation loader of the same dataset.

    They leave out the seed and the batch size, which a loader made for each epoch may change.
    """
    words = ["shuffled"] if order.shuffle else []
    for selection in (each.selection for each in source.servers):
        if selection.HasField("split"):
            by = f" by {selection.split_by}" if splits.column(selection) else ""
            words.append(f"split {selection.split.start:g} to {selection.split.stop:g}{by}")
        if selection.filters:
            words.append(f"filter {hashlib.sha256(selection.filters.encode()).hexdigest()[:6]}")
        if column := selection.weights or selection.balance:
            words.append(f"drawn by {column}")
        if selection.augment:
            words.append("augmented")
    return ", ".join(dict.fromkeys(words))


@functools.cache
def _finish_at_exit(process: int) -> None:
    """Registers `_finish_all` once for each process.

    `atexit` would not do: a child of `multiprocessing` may end without running its handlers.
    """
    multiprocessing.util.Finalize(None, _finish_all, exitpriority=0)


def _finish_all() -> None:
    """Sends every loader's last report, naming the exception that is ending the process."""
    # At a prompt, `last_value` is only the last mistake.
    error = sys.exc_info()[1] or (None if hasattr(sys, "ps1") else getattr(sys, "last_value", None))
    is_orderly = error is None or (isinstance(error, SystemExit) and not error.code)
    threads, deadline = dict(_threads), time.monotonic() + _EXIT_SECONDS
    for ending in threads.values():
        ending.put("" if is_orderly else type(error).__name__)
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))
