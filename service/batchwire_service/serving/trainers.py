"""What trainers last said about themselves."""

import math
import threading
import time
from collections.abc import Callable

from pydantic import BaseModel

from batchwire_proto import batchwire_pb2 as pb

_EXPIRY_SECONDS = 15
# Reports come from outside, so both their number and their size are bounded.
_MAX_TRAINERS = 8192
_MAX_TEXT = 256


class Trainer(BaseModel):
    """What one loader last reported of itself."""

    id: str
    host: str
    process_id: int | None
    rank: int
    world_size: int
    dataset: str
    epoch: int
    device: str
    host_rss_bytes: int | None
    pinned_bytes: int | None
    buffered_bytes: int | None
    device_allocated_bytes: int | None
    device_reserved_bytes: int | None
    device_total_bytes: int | None
    rows_per_second: float | None
    bytes_per_second: float | None
    wait_fraction: float | None
    verdict: str
    age_seconds: float = 0


class TrainerRegistry:
    """The latest report of each trainer, until it expires."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        # The oldest is first.
        self._reports: dict[str, tuple[float, Trainer]] = {}
        self._lock = threading.Lock()

    def add(self, report: pb.TrainerReport) -> None:
        trainer = Trainer.model_validate(_fields(report) | _fields(report.trainer))
        with self._lock:
            self._reports.pop(trainer.id, None)
            self._reports[trainer.id] = self._clock(), trainer
            self._expire()

    def snapshot(self) -> list[Trainer]:
        with self._lock:
            self._expire()
            reports = list(self._reports.values())
        now = self._clock()
        aged = (trainer.model_copy(update={"age_seconds": now - at}) for at, trainer in reports)
        return sorted(aged, key=lambda trainer: (trainer.dataset, trainer.rank, trainer.id))

    def _expire(self) -> None:
        while self._reports:
            oldest, (at, _) = next(iter(self._reports.items()))
            if self._clock() - at < _EXPIRY_SECONDS and len(self._reports) <= _MAX_TRAINERS:
                return
            del self._reports[oldest]


def _fields(message: pb.TrainerReport | pb.Trainer) -> dict[str, object]:
    fields: dict[str, object] = {}
    given = {field.name for field, _ in message.ListFields()}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        unset = field.has_presence and field.name not in given
        if unset or (isinstance(value, float) and not math.isfinite(value)):
            value = None
        fields[field.name] = value[:_MAX_TEXT] if isinstance(value, str) else value
    return fields
