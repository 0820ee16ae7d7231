"""What one pass has delivered, and what the trainer waited for.

A wait is split among its causes as the making of the awaited chunk was. While it lasts, that split
is an estimate, since only a frame that has come says how long the server took over it.
"""

import os
import threading
import time
from typing import Any

from batchwire._core.memory_stats import memory_stats
from batchwire._core.verdict import STALL_SECONDS, Tally, Wait, verdict

# A moment on the background thread, and its `server_seconds` and `network_seconds` then.
_Mark = tuple[float, float, float]


class Meter:
    """The counters of one pass. Each thread writes to fields of its own, and any may read.

    Attributes:
        server_seconds, network_seconds: The background thread's waits, up to the last frame.
        answer: When the servers were last called, and whether they answered.
        transport: The transport that brought the latest frame.
        short_calls: Rows come in blocks, with a call for each of many routes.
    """

    def __init__(self, device: Any = None, pinned: bool = False) -> None:
        self.batches = self.rows = 0
        self.received_rows = self.received_bytes = self.buffered_bytes = 0
        self.server_seconds = self.network_seconds = 0.0
        self.answer: tuple[float, bool] | None = None
        self.transport: str | None = None
        self.short_calls = False
        self.device = "cpu" if device is None else device
        self._pinned = pinned
        self._allocated = None if device is None else memory_stats(device)["allocated_bytes"]
        self._began = time.perf_counter()
        self._ended: float | None = None
        # The seconds of the trainer's ended waits by cause, and the start of one under way.
        self._waits = Tally().waits
        self._waiting: float | None = None
        self._copying: float | None = None
        # Keeps a reader from seeing a wait twice, or not at all, as it ends. A finalizer may close
        # the loader on a thread that holds it.
        self._lock = threading.RLock()
        self._process = os.getpid()
        self._start_up = Tally()
        self._chunk: _Mark = (self._began, 0.0, 0.0)
        self._frame: _Mark | None = None
        self._last_frame_seconds = 0.0

    # On the background thread.

    def begin_chunk(self) -> None:
        self._chunk = time.perf_counter(), self.server_seconds, self.network_seconds

    def end_chunk(self) -> tuple[float, float]:
        """The shares of the chunk's making that the server and the network took."""
        began, server, network = self._chunk
        spent = time.perf_counter() - began + 1e-9
        return (self.server_seconds - server) / spent, (self.network_seconds - network) / spent

    def begin_frame(self) -> None:
        self._frame = time.perf_counter(), self.server_seconds, self.network_seconds

    def end_frame(self) -> None:
        if self._frame:
            self._last_frame_seconds, self._frame = time.perf_counter() - self._frame[0], None

    def count_frame(self, rows: int, size: int, server_seconds: float, asked: float) -> None:
        """Counts a frame that has come. The wait since `asked` is split by its causes."""
        seconds = time.perf_counter() - asked
        self.server_seconds += min(seconds, server_seconds)
        self.network_seconds += max(0, seconds - server_seconds)
        self.received_rows += rows
        self.received_bytes += size

    def note_progress(self) -> None:
        """Notes that some rows of the awaited frame have come, so the servers are not silent."""
        self.end_frame()
        # Calls that overlap answer in bursts, and the gaps between those are no stall.
        self._last_frame_seconds = max(self._last_frame_seconds, STALL_SECONDS / 2)
        self.begin_frame()

    # On the trainer's thread.

    def begin_wait(self) -> None:
        self._waiting = time.perf_counter()

    def end_wait(self, server: float, network: float) -> None:
        """Ends the trainer's wait for a chunk, and splits it by the shares from `end_chunk`."""
        with self._lock:
            began, self._waiting = self._waiting, None
            if began is not None:
                waited, waits = time.perf_counter() - began, self._waits
                waits["server"] += waited * server
                waits["network"] += waited * network
                waits["decode"] += waited * max(0, 1 - server - network)
                if not self.batches:
                    self._start_up = self.read()[0]

    def begin_transfer(self) -> None:
        self._copying = time.perf_counter()

    def end_transfer(self) -> None:
        began, self._copying = self._copying, None
        if began is not None:
            self._waits["transfer"] += time.perf_counter() - began

    # On any thread.

    def stop(self) -> None:
        """Ends the pass. A wait that an error or `close` cut short still counts."""
        if self._process != os.getpid():
            return  # A fork may have copied the lock while the reporting thread held it.
        with self._lock:
            if self._ended is None:
                tally, _ = self.read()
                self._waits, self._ended = tally.waits, self._began + tally.seconds
                self._waiting = self._copying = None
                if not self.batches:
                    self._start_up = tally

    @property
    def start_up(self) -> Tally:
        """The pass up to its first batch."""
        return self._start_up if self.batches else self.read()[0]

    def read(self) -> tuple[Tally, Wait | None]:
        """The pass so far, and the wait under way, which the tally includes."""
        with self._lock:
            waits: dict[str, Any] = dict(self._waits)
            waiting, copying = self._waiting, self._copying
            now, wait = self._ended or time.perf_counter(), None
            if waiting is not None:
                shares, answered = self._shares(now)
                for cause, share in shares.items():
                    waits[cause] += share * (now - waiting)
                wait = Wait(now - waiting, max(shares, key=shares.__getitem__), answered)
            elif copying is not None:
                waits["transfer"] += now - copying
                wait = Wait(now - copying, "transfer", None)
            batches, rows = self.batches, self.rows
            size = self.received_bytes * rows // max(1, self.received_rows)
            starting = self._start_up.network if batches else waits["network"]
            return Tally(now - self._began, batches, rows, size, **waits, starting=starting), wait

    def _shares(self, now: float) -> tuple[dict[str, float], bool | None]:
        """How the chunk being made has spent its time, and whether a silent server answers."""
        began, *before = self._chunk
        asked, server, network = self._frame or (now, self.server_seconds, self.network_seconds)
        silence, answered = max(0.0, now - asked), None
        servers_part = server / (server + network) if server + network else 1.0
        # On a slow link every frame is long in coming, though the server answers.
        overdue = silence > 2 * self._last_frame_seconds
        if overdue and silence >= STALL_SECONDS / 2:
            servers_part = 1.0
        if self.answer and self.answer[0] >= asked and (overdue or not self.answer[1]):
            answered = self.answer[1]
            servers_part = float(answered)
        server = max(0.0, server - before[0]) + silence * servers_part
        network = max(0.0, network - before[1]) + silence * (1 - servers_part)
        spent = max(now - began, server + network, 1e-9)
        decode = max(0.0, 1 - (server + network) / spent)
        return {"server": server / spent, "network": network / spent, "decode": decode}, answered

    @property
    def pinned_bytes(self) -> int:
        return self.buffered_bytes if self._pinned else 0

    def stats(self) -> dict[str, Any]:
        tally, wait = self.read()
        before, now = self._allocated, memory_stats(self.device)["allocated_bytes"]
        return {
            "batches": tally.batches,
            "rows": tally.rows,
            "bytes": tally.bytes,
            "seconds": tally.seconds,
            "rows_per_second": tally.rows_per_second,
            "bytes_per_second": tally.bytes_per_second,
            "transport": self.transport,
            "buffered_bytes": self.buffered_bytes,
            "pinned_bytes": self.pinned_bytes,
            "device_memory_change_bytes": None if None in (before, now) else now - before,
            "wait_seconds": tally.waits,
            "wait_fraction": tally.wait_fraction,
            "verdict": verdict(
                tally, wait, delivered=bool(tally.batches), short_calls=self.short_calls
            ),
        }
