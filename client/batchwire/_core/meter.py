"""What one pass has delivered, and what the trainer waited for."""

import time
from dataclasses import asdict, dataclass
from typing import Any

from batchwire._core.memory_stats import memory_stats

_KEEPING_UP_BELOW = 0.05
_ADVICE = {
    "server": "give it more cores or a faster disk, or add replicas",
    "network": "send fewer columns or smaller types, or use a faster link",
    "decode": "use a larger batch or a lighter collate_fn",
    "transfer": "try pin_memory=True, or send smaller types",
}


@dataclass
class WaitTimes:
    """Seconds, by what they were spent on."""

    server: float = 0.0
    network: float = 0.0
    decode: float = 0.0
    transfer: float = 0.0


class Meter:
    """The counters of one pass. Each thread writes to fields of its own, and any may read.

    Attributes:
        receiving: What the background thread waited for.
        waits: What the trainer waited for.
    """

    def __init__(self, device: Any = None, pinned: bool = False) -> None:
        self.batches = self.rows = 0
        self.received_rows = self.received_bytes = self.buffered_bytes = 0
        self.receiving = WaitTimes()
        self.waits = WaitTimes()
        self.device = "cpu" if device is None else device
        self._pinned = pinned
        self._allocated = None if device is None else memory_stats(device)["allocated_bytes"]
        self._began = time.perf_counter()
        self._ended: float | None = None

    def stop(self) -> None:
        self._ended = self._ended or time.perf_counter()

    @property
    def seconds(self) -> float:
        return (self._ended or time.perf_counter()) - self._began

    @property
    def wait_fraction(self) -> float:
        seconds = self.seconds
        return min(1.0, sum(asdict(self.waits).values()) / seconds) if seconds else 0.0

    def stats(self) -> dict[str, Any]:
        seconds, share = self.seconds, self.wait_fraction
        size = self.received_bytes * self.rows // max(1, self.received_rows)
        waits = asdict(self.waits)
        allocated = memory_stats(self.device)["allocated_bytes"]
        return {
            "batches": self.batches,
            "rows": self.rows,
            "bytes": size,
            "seconds": seconds,
            "rows_per_second": self.rows / seconds if seconds else 0.0,
            "bytes_per_second": size / seconds if seconds else 0.0,
            "buffered_bytes": self.buffered_bytes,
            "pinned_bytes": self.buffered_bytes if self._pinned else 0,
            "device_memory_change_bytes": (
                None
                if allocated is None or self._allocated is None
                else allocated - self._allocated
            ),
            "wait_seconds": waits,
            "wait_fraction": share,
            "verdict": self._verdict(waits, share),
        }

    def _verdict(self, waits: dict[str, float], share: float) -> str:
        if not self.batches:
            return "No batch has been delivered yet."
        if share < _KEEPING_UP_BELOW:
            return f"The trainer is the bottleneck: it waited for data {share:.1%} of the time."
        cause = max(waits, key=waits.__getitem__)
        waited = f"the trainer waited {share:.0%} of the time"
        return f"The bottleneck is {cause}, and {waited}: {_ADVICE[cause]}."
