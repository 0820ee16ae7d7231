"""Trainers' reports, and the state that the status page, `/memory` and the metrics show for each.

A row stands for the loaders of one process and rank that read one selection of one dataset. A
client that sends no `idle_seconds` is an older one: it reports only during a pass, and never says
that it has finished.
"""

import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable
from statistics import median_high
from typing import Literal, NamedTuple

from pydantic import BaseModel, Field

from batchwire_proto import batchwire_pb2 as pb

TrainerState = Literal[
    "failed", "silent", "starved", "idle", "slow", "running", "standby", "finished", "unknown"
]
NOT_REPORTING = ("failed", "silent", "finished", "unknown")

# Reports come every 2 seconds, so a silent trainer has missed three.
_SILENT_SECONDS = 6
_IDLE_SECONDS = 8
_STARVED_SECONDS, _STARVED_SHARE = 2, 0.1
_SLOW_SHARE = 0.5
_KEPT_SECONDS, _UNKNOWN_KEPT_SECONDS = 600, 60
# Reports come from outside, so both their number and their size are bounded.
_MAX_TRAINERS = 8192
_MAX_TEXT = 256
_LIVE_FIGURES = ("rows_per_second", "bytes_per_second", "wait_fraction", "waiting_seconds")


class TrainerStatus(BaseModel):
    """The latest report of one process's loaders of one selection, and their state."""

    id: str
    host: str
    process_id: int | None
    rank: int
    world_size: int
    dataset: str
    selection: str = Field(description="What tells its loaders from others of the same dataset.")
    state: TrainerState = "running"
    epoch: int
    batches: int | None = Field(description="The batches taken in its latest pass.")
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
    idle_seconds: float | None = Field(description="The time since it last took a batch.")
    waiting_seconds: float | None = Field(description="How long it has awaited its next batch.")
    verdict: str
    age_seconds: float = Field(0, description="The time since its last report.")


class _Row(NamedTuple):
    """A report in the registry, with the times of its arrival and of its loader's last batch."""

    trainer: TrainerStatus
    heard: float
    active: float
    finished: bool
    failure: str

    def outranks(self, new: "_Row") -> bool:
        """Whether this row's loader is still open, and was used later than the one of `new`."""
        is_open = not self.finished and new.heard - self.heard < _SILENT_SECONDS
        is_other = self.trainer.id != new.trainer.id
        return is_open and is_other and (new.finished or new.active < self.active)


class TrainerRegistry:
    """Keeps the latest report for each row, for some minutes, and judges the rows' states."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        # The row that was heard longest ago is first.
        self._rows: dict[Hashable, _Row] = {}
        self._lock = threading.Lock()

    def add(self, report: pb.TrainerReport) -> None:
        trainer = TrainerStatus.model_validate(_fields(report) | _fields(report.trainer))
        key = _process(trainer), _job(trainer)
        with self._lock:
            now, held = self._clock(), self._rows.get(key)
            active = now - (trainer.idle_seconds or 0)
            if trainer.idle_seconds is None and trainer.rows_per_second == 0:
                # Only its rate tells that an older client takes no batches.
                active = held.active if held and held.trainer.id == trainer.id else now
            row = _Row(trainer, now, active, report.finished, report.failure[:_MAX_TEXT])
            if not (held and held.outranks(row)):
                self._rows.pop(key, None)
                self._rows[key] = row
            self._expire(now)

    def snapshot(self, streaming: Collection[str] = ()) -> list[TrainerStatus]:
        """Every row, with its state. `streaming` has the ids of the loaders with an open stream."""
        with self._lock:
            self._expire(now := self._clock())
            rows = list(self._rows.values())
        judged = (_judged(row, now, row.trainer.id in streaming) for row in rows)
        trainers = [
            t for t in judged if t.state != "unknown" or t.age_seconds < _UNKNOWN_KEPT_SECONDS
        ]
        _mark_standby(trainers)
        _mark_slow(trainers)
        return sorted(trainers, key=lambda t: (t.dataset, t.selection, t.rank, t.id))

    def _expire(self, now: float) -> None:
        while self._rows:
            oldest, row = next(iter(self._rows.items()))
            if now - row.heard < _KEPT_SECONDS and len(self._rows) <= _MAX_TRAINERS:
                return
            del self._rows[oldest]


def _process(trainer: TrainerStatus) -> Hashable:
    """The key of a trainer's process. Without a process id, each loader counts as a process."""
    return trainer.host, trainer.process_id or trainer.id, trainer.rank


def _job(trainer: TrainerStatus) -> Hashable:
    """The key of a trainer's job: the fields that all of the job's ranks have in common."""
    return trainer.dataset, trainer.selection, trainer.world_size


def _judged(row: _Row, now: float, has_stream: bool) -> TrainerStatus:
    """Gives a row's trainer a state and a verdict, from that row's report alone."""
    trainer = row.trainer.model_copy(update={"age_seconds": now - row.heard})
    is_older, idle = trainer.idle_seconds is None, now - row.active
    waiting, share = trainer.waiting_seconds or 0, trainer.wait_fraction or 0
    if row.failure:
        trainer.state, trainer.verdict = "failed", f"Ended by {row.failure}. See its own log."
    elif row.finished:
        trainer.state, trainer.verdict = "finished", "Has closed its loader, or exited."
    elif trainer.age_seconds >= _SILENT_SECONDS:
        if is_older and not has_stream:
            trainer.state, cause = "unknown", "its client is too old to say if it has finished"
        else:
            trainer.state, cause = "silent", "its process is paused, killed, frozen or cut off"
        trainer.verdict = f"Has sent no report for {trainer.age_seconds:.0f} s: {cause}."
    elif waiting >= _STARVED_SECONDS or share >= _STARVED_SHARE:
        trainer.state = "starved"
    elif row.heard - row.active >= _IDLE_SECONDS:
        trainer.state = "idle"
        trainer.verdict = f"Has taken no batch for {idle:.0f} s, and is not waiting for one."
    if trainer.state in NOT_REPORTING:
        return trainer.model_copy(update=dict.fromkeys((*_LIVE_FIGURES, "idle_seconds")))
    if trainer.state == "idle":
        trainer.idle_seconds = idle
    return trainer


def _mark_standby(trainers: list[TrainerStatus]) -> None:
    """Marks as "standby" each idle loader whose process is reading another loader."""
    busy = {_process(t) for t in trainers if t.state in ("running", "starved")}
    for trainer in trainers:
        if trainer.state == "idle" and _process(trainer) in busy:
            trainer.state, trainer.verdict = "standby", "Its process is reading another loader."


def _mark_slow(trainers: list[TrainerStatus]) -> None:
    """Marks the running ranks whose rate is far below the median of their job."""
    jobs = defaultdict[Hashable, list[TrainerStatus]](list)
    for trainer in trainers:
        if trainer.state in ("running", "starved"):
            jobs[_job(trainer)].append(trainer)
    for ranks in jobs.values():
        # A rank that occurs twice means several jobs, whose rates say nothing of each other.
        if len({t.rank for t in ranks}) < len(ranks):
            continue
        usual = median_high(t.rows_per_second or 0 for t in ranks)
        for trainer in ranks:
            rate = trainer.rows_per_second
            if trainer.state == "running" and rate and 0 < rate < _SLOW_SHARE * usual:
                trainer.state = "slow"
                trainer.verdict = f"Runs at {rate / usual:.0%} of the ranks' median rate."


def _fields(message: pb.TrainerReport | pb.Trainer) -> dict[str, object]:
    """A message's fields by name. Text is cut short, and an unset or infinite figure is None."""
    fields: dict[str, object] = {}
    given = {field.name for field, _ in message.ListFields()}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        unset = field.has_presence and field.name not in given
        if unset or (isinstance(value, float) and not math.isfinite(value)):
            value = None
        fields[field.name] = value[:_MAX_TEXT] if isinstance(value, str) else value
    return fields
