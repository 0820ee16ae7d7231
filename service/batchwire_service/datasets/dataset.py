"""A dataset as it is served: its table, and the stages that its settings ask for."""

import copy
import functools
import json
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

import pyarrow as pa

from batchwire_proto import code_identity, nesting
from batchwire_service.config.dataset import DatasetSettings
from batchwire_service.core import machine
from batchwire_service.core.budget import Budget
from batchwire_service.datasets.error_log import ErrorLog
from batchwire_service.datasets.staging import Staging
from batchwire_service.stages.audio import AudioStage
from batchwire_service.stages.base import Stage, Upstream
from batchwire_service.stages.image import ImageStage
from batchwire_service.stages.map import MapStage
from batchwire_service.stages.source import SourceStage
from batchwire_service.stages.transform import TransformStage
from batchwire_service.stages.video import VideoStage
from batchwire_service.stages.workers.pool import WorkerPool
from batchwire_service.tables.base import Check, Fingerprint, Table

# In the order in which they run. Only the first borrows from the cache, and videos are the largest.
STAGES: tuple[type[Stage], ...] = (
    SourceStage,
    VideoStage,
    ImageStage,
    AudioStage,
    MapStage,
    TransformStage,
)

# However small its rows, a frame of a slow transform must come soon, and leave work for others.
_MIN_STAGED_ROWS, _MAX_STAGED_ROWS = 8, 256
# Nothing tells the size of a result before it is made, so a small budget risks fewer rows at once.
_BUDGET_FOR_A_STAGED_ROW = 4 * 2**20
_MAX_ROWS_OF_ONE_SIZE = 4096
# After each frame, `staged_row_bytes` falls by at most this factor.
_DECAY = 0.9


class ServedDataset:
    """A table and its list of stages, which all streams of the dataset share.

    Attributes:
        schema: The columns that a client can ask for.
        code: The identity of users' code in the stages, as `code_identity.encode` gives it.
        views: The latest views of all its rows, which Reads get copies of.
        pool: The threads that run the stages, or wait for a worker. They start only for work.
        max_staged_rows: The most rows in one call of a stage.
        staged_row_bytes: The size of the largest rows that the stages have made of late.
        frames_without_disk_reads: The number of frames since the last that waited for the disk.
    """

    def __init__(
        self,
        table: Table,
        settings: DatasetSettings,
        budget: Budget,
        processes: WorkerPool,
        check: Check,
    ) -> None:
        self.table, self._processes = table, processes
        # One more than the cores keeps them busy while a thread waits for the GIL.
        self.workers = settings.transform_workers or machine.cores() + 1
        self.stages: list[Stage] = []
        for kind in STAGES:
            if getattr(settings, kind.name) is not None:
                upstream = Upstream(table, tuple(self.stages), budget, processes, check)
                self.stages.append(kind(settings, upstream))
        self._affordable_rows = budget.limit // _BUDGET_FOR_A_STAGED_ROW
        self._describe()
        self.pool = ThreadPoolExecutor(self.workers, "batchwire-stage")
        self.staged_row_bytes = 0.0
        self.frames_without_disk_reads = 0
        self.errors = ErrorLog()

    def _describe(self) -> None:
        """Sets all that follows from the table and the stages."""
        self.views: dict[object, Any] = {}
        self._stagings = weakref.WeakValueDictionary[object, Staging]()
        vars(self).pop("layouts", None)
        self.schema = self.stages[-1].schema if self.stages else self.table.schema
        self.fingerprint = self.fingerprint_of(self.table.fingerprint)
        codes = [stage.code for stage in self.stages if stage.code]
        if files := self.table.stored.notes.get("identity"):
            codes.append(files)
        self.code = code_identity.encode(codes)
        # Each shard samples its own rows.
        self.code_of_shard = code_identity.encode(code._replace(rows="") for code in codes)
        self.max_staged_rows = min(max(self._affordable_rows, _MIN_STAGED_ROWS), _MAX_STAGED_ROWS)
        if all(stage.has_one_size for stage in self.stages):
            self.max_staged_rows = _MAX_ROWS_OF_ONE_SIZE

    def fingerprint_of(self, fingerprint: Fingerprint) -> str:
        """The fingerprint that clients see: a table's own, joined with those of the stages."""
        for stage in self.stages:
            fingerprint = fingerprint.with_setting(stage.name, stage.fingerprint)
        return fingerprint.digest()

    def over(self, table: Table, stages: list[Stage]) -> Self:
        """Makes a dataset of another table, which shares this one's threads and error log."""
        other = copy.copy(self)
        other.table, other.stages = table, stages
        other._describe()
        return other

    def staging(
        self, needed: Sequence[str], stages: Sequence[Stage], schema: pa.Schema, row_ids: bool
    ) -> Staging:
        """The `Staging` of these columns. Views share one, so that a worker loads it once."""
        key = tuple(schema.names), row_ids
        return self._stagings.get(key) or self._stagings.setdefault(
            key, Staging(self.table, needed, stages, schema, row_ids, self._processes)
        )

    def note_staged(self, row_bytes: float) -> None:
        self.staged_row_bytes = max(row_bytes, _DECAY * self.staged_row_bytes)

    @functools.cached_property
    def layouts(self) -> dict[str, str]:
        """For each served column, all that decoding it from a frame depends on."""
        return {field.name: json.dumps([field.name, _layout(field.type)]) for field in self.schema}

    def close(self) -> None:
        self.views = {}
        self.pool.shutdown(wait=False, cancel_futures=True)


def _layout(kind: pa.DataType) -> list[object]:
    """A type without what differs between writers and means nothing, such as an item's name."""
    kind = nesting.plain_type(kind)
    fields = [kind.field(index) for index in range(kind.num_fields)]
    if pa.types.is_map(kind):
        fields = [kind.key_field, kind.item_field]
    members = kind.names if pa.types.is_struct(kind) else getattr(kind, "list_size", None)
    return [str(kind).partition("<")[0], members, [_layout(field.type) for field in fields]]
