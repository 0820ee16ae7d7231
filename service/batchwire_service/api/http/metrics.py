"""The server's figures for Prometheus, read afresh at each scrape."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import get_args

from prometheus_client import Metric
from prometheus_client.registry import Collector

from batchwire_service.api.http.models import Memory, Readiness
from batchwire_service.datasets.catalog import State
from batchwire_service.serving.state import ServerState
from batchwire_service.serving.streams import Totals
from batchwire_service.serving.trainers import NOT_REPORTING, TrainerState, TrainerStatus

MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"

# The help text of each metric that is a field of `TrainerStatus`.
_TRAINER_HELP = {
    "wait_fraction": "The share of its time for which a trainer waited for data.",
    "rows_per_second": "The rate at which a trainer takes rows.",
    "bytes_per_second": "The rate at which a trainer receives bytes.",
    "idle_seconds": "The time since a trainer last took a batch.",
    "waiting_seconds": "How long a trainer has been waiting for its next batch.",
    "age_seconds": "The time since a trainer's last report.",
    "batches": "The batches that a trainer has taken in its latest pass.",
    "host_rss_bytes": "A trainer's resident memory.",
    "pinned_bytes": "A trainer's pinned memory.",
    "buffered_bytes": "The batches that a trainer has made ahead of time.",
    "device_allocated_bytes": "The memory in use on a trainer's device.",
    "device_reserved_bytes": "The memory reserved on a trainer's device.",
    "device_total_bytes": "The size of a trainer's device.",
}

Samples = Iterable[tuple[dict[str, str], float | None]]


class Exporter(Collector):
    """Collects the figures of `/metrics`."""

    def __init__(self, state: ServerState) -> None:
        self._state, self._catalog = state, state.catalog

    def collect(self) -> Iterator[Metric]:
        memory = Memory.of(self._state)
        crashes = self._catalog.workers.crashes
        families = (
            *_server(memory, ready=Readiness.of(self._catalog).ready),
            _family("worker_crashes", "Workers that died.", [({}, crashes)], "counter"),
            *self._shard(),
            *self._traffic(memory),
            *self._datasets(memory),
            *_trainers(memory.trainers),
        )
        return (family for family in families if family.samples)

    def _shard(self) -> Iterator[Metric]:
        if shard := self._catalog.shard:
            labels = {"shard": str(shard.number), "shards": str(shard.total)}
            yield _family("shard_info", "1, with I and N of --shard.", [(labels, 1)])

    def _traffic(self, memory: Memory) -> Iterator[Metric]:
        # Counters start at 0, or `rate()` would miss a dataset's first stream.
        sent = self._state.streams.totals
        totals = {name: sent.get(name, Totals()) for name in self._catalog.entries}
        for name, field, meaning in (
            ("sent_rows", "rows", "Rows sent to trainers."),
            ("sent_bytes", "bytes", "Bytes of frames sent to trainers."),
            ("streams", "streams", "Streams opened."),
        ):
            counts = {dataset: getattr(total, field) for dataset, total in totals.items()}
            yield _family(name, meaning, _by_dataset(counts), "counter")
        open_now = Counter(stream.dataset for stream in memory.streams)
        counts = {name: open_now[name] for name in totals}
        yield _family("open_streams", "Streams that are open.", _by_dataset(counts))

    def _datasets(self, memory: Memory) -> Iterator[Metric]:
        entries = self._catalog.entries
        tables = {name: entry.dataset.table for name, entry in entries.items() if entry.dataset}
        states = (
            ({"dataset": name, "state": state}, entry.state == state)
            for name, entry in entries.items()
            for state in get_args(State)
        )
        yield _family("dataset_state", "1 for the state that a dataset is in.", states)
        progress = {name: entry.progress for name, entry in entries.items()}
        rows = {name: table.rows for name, table in tables.items()}
        skipped = {name: table.stored.skipped for name, table in tables.items()}
        yield _family("dataset_progress", "The share that is prepared.", _by_dataset(progress))
        yield _family("dataset_rows", "A dataset's rows.", _by_dataset(rows))
        yield _family("dataset_skipped_rows", "Rows left out as damaged.", _by_dataset(skipped))
        errors = {n: e.dataset.errors.count if e.dataset else 0 for n, e in entries.items()}
        yield _family("serving_errors", "Errors given to trainers.", _by_dataset(errors), "counter")
        yield _family("cache_bytes", "A dataset's cache.", _by_dataset(memory.cache.datasets))


def _server(memory: Memory, *, ready: bool) -> Iterator[Metric]:
    process = memory.process
    reporting = sum(trainer.state not in NOT_REPORTING for trainer in memory.trainers)
    for name, value, meaning in (
        ("ready", ready, "1 while /ready answers 200."),
        ("budget_used_bytes", memory.budget.used_bytes, "What buffers claim of --memory-limit."),
        ("budget_workers_bytes", memory.budget.workers_bytes, "What the workers hold."),
        ("workers", len(memory.workers), "Worker processes that are running."),
        ("budget_limit_bytes", memory.budget.limit_bytes, "--memory-limit."),
        ("process_rss_bytes", process.rss_bytes, "The server's resident memory."),
        ("process_anonymous_bytes", process.anonymous_bytes, "The part that is really held."),
        ("process_file_backed_bytes", process.file_backed_bytes, "The part that maps files."),
        ("cgroup_limit_bytes", memory.cgroup.limit_bytes, "The container's memory limit."),
        ("arrow_allocated_bytes", memory.arrow.allocated_bytes, "What Arrow's pool holds."),
        ("arrow_peak_bytes", memory.arrow.peak_bytes, "The most that Arrow's pool has held."),
        ("cache_limit_bytes", memory.cache.limit_bytes, "--cache-limit."),
        ("trainers", reporting, "Trainers that are sending reports."),
    ):
        yield _family(name, meaning, [({}, value)])


def _trainers(trainers: list[TrainerStatus]) -> Iterator[Metric]:
    keys = "host", "rank", "dataset", "device"
    labels = [{"trainer": t.id} | {key: str(getattr(t, key)) for key in keys} for t in trainers]
    states = (
        (its_labels | {"state": state}, trainer.state == state)
        for its_labels, trainer in zip(labels, trainers, strict=True)
        for state in get_args(TrainerState)
    )
    yield _family("trainer_state", "1 for the state that a trainer is in.", states)
    for field, meaning in _TRAINER_HELP.items():
        values = (getattr(trainer, field) for trainer in trainers)
        yield _family(f"trainer_{field}", meaning, zip(labels, values, strict=True))


def _by_dataset(values: Mapping[str, float | None]) -> Samples:
    return (({"dataset": name}, value) for name, value in values.items())


def _family(name: str, meaning: str, samples: Samples, kind: str = "gauge") -> Metric:
    family = Metric(f"batchwire_{name}", meaning, kind)
    for labels, value in samples:
        if value is not None:
            family.add_sample(family.name + "_total" * (kind == "counter"), labels, float(value))
    return family
