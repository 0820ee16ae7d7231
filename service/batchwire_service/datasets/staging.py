"""Running a selection's stages: those that ask for it in a worker, and then the rest here."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile

import pyarrow as pa

from batchwire_service.core.errors import MovedError, RowError
from batchwire_service.datasets.plan import Made, Plan, Work, gathered
from batchwire_service.stages.base import Stage, failure
from batchwire_service.stages.workers.pool import WorkerPool
from batchwire_service.stages.workers.process import CrashError
from batchwire_service.tables.base import Gather, Table


class Staging:
    """Makes the frames of one choice of columns. Workers keep its plan for as long as it lives.

    Attributes:
        columns: What must be gathered from the table.
        in_worker: The same columns as a worker gathers them by itself, if it can.
    """

    def __init__(
        self,
        table: Table,
        needed: Sequence[str],
        stages: Sequence[Stage],
        schema: pa.Schema,
        row_ids: bool,
        workers: WorkerPool,
    ) -> None:
        self._workers, self._origin = workers, table.stored.origin
        self.columns = table.project(needed)
        away = list(takewhile(lambda stage: stage.in_workers, stages))
        rest = stages[len(away) :]
        self.in_worker = self.columns.for_workers(away[0].borrows) if away else None
        self._away = Plan(self.in_worker, away, None if rest else schema, row_ids) if away else None
        self._here = Plan(None, rest, schema, row_ids) if rest else None

    def make(self, work: Work, gather: Gather) -> Made:
        """Any number of threads may call it."""
        try:
            if self._away is None:
                made = Made(gathered(gather.take(work.rows), self.columns.fields))
            else:
                made = self._in_worker(self._away, work, gather)
            if self._here is None:
                return made
            return self._here(work, made.result)._replace(read_disk=made.read_disk)
        except RowError as error:
            raise error.located(self._origin) from error

    def _in_worker(self, plan: Plan, work: Work, gather: Gather) -> Made:
        batch = None if plan.columns else gathered(gather.take(work.rows), self.columns.fields)
        try:
            return self._workers.run(plan, work, batch)
        except MovedError:
            # This process still has the files mapped, and gathers for the workers from now on.
            self._away, self.in_worker = replace(plan, columns=None), None
            return self._in_worker(self._away, work, gather)
        except CrashError as error:
            title = " or ".join(stage.title for stage in plan.stages)
            raise failure(title, str(error), work.rows) from None
