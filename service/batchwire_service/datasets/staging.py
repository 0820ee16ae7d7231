"""Running a selection's stages: those that ask for it in a worker, and then the rest here."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import pyarrow as pa

from batchwire_service.core.errors import MovedError, RowError
from batchwire_service.datasets.recipe import Made, Recipe, Work, gathered
from batchwire_service.stages.base import Stage, failure
from batchwire_service.stages.workers.pool import WorkerPool
from batchwire_service.stages.workers.process import CrashError
from batchwire_service.tables.base import Check, Gather, Table


class Staging:
    """Makes the frames of one choice of columns. Workers keep its recipe for as long as it lives.

    Attributes:
        columns: What must be gathered from the table.
        in_worker: The same columns in a form that a worker can gather, or None if it cannot.
        rows_a_second: A worker's latest rate. It is 0 if unknown, or if this process does a part.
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
        self._workers = workers
        self.columns = table.project(needed)
        self.rows_a_second = 0.0
        count = max((at + 1 for at, stage in enumerate(stages) if stage.in_workers), default=0)
        away, rest = stages[:count], stages[count:]
        self.in_worker = self.columns.for_workers(away[0].borrows) if away else None
        self._away = (
            Recipe(self.in_worker, away, None if rest else schema, row_ids) if away else None
        )
        self._here = Recipe(None, rest, schema, row_ids) if rest else None

    def make(self, works: Sequence[Work], gather: Gather, check: Check) -> list[Made]:
        """Makes a frame of each of `works`, all in one worker. Any thread may call it."""
        if self._away is None:
            made = [Made(self._gathered(work, gather)) for work in works]
        else:
            made = self._in_worker(self._away, works, gather, check)
        if self._here is None:
            return made
        return [
            self._here(work, each.result)._replace(read_disk=each.read_disk)
            for work, each in zip(works, made, strict=True)
        ]

    def _gathered(self, work: Work, gather: Gather) -> pa.RecordBatch:
        return gathered(gather.take(work.rows), self.columns.fields)

    def _in_worker(
        self, recipe: Recipe, works: Sequence[Work], gather: Gather, check: Check
    ) -> list[Made]:
        calls = [(work, None if recipe.columns else self._gathered(work, gather)) for work in works]
        try:
            made = self._workers.run(recipe, calls, check)
        except MovedError:
            # This process still has the files mapped, and gathers for the workers from now on.
            self._away, self.in_worker = replace(recipe, columns=None), None
            return self._in_worker(self._away, works, gather, check)
        except CrashError as error:
            title = " or ".join(stage.title for stage in recipe.stages)
            ids, alone = works[0].ids, partial(_make_one_row, recipe, *calls[0])
            # Several frames that fail together are made again singly, and are searched then.
            at = self._workers.find_crash(alone, len(ids), check) if len(works) == 1 else None
            if at is None:
                raise failure(title, str(error), ids) from None
            raise RowError(int(ids[at]), f"{title} {error}.") from None
        seconds = sum(each.seconds for each in made) if recipe.columns else 0
        self.rows_a_second = seconds and sum(len(work.rows) for work in works) / seconds
        return made


def _make_one_row(recipe: Recipe, work: Work, batch: pa.RecordBatch | None, at: int) -> None:
    """Makes one row of a frame alone, with the seeds that it has in the frame."""
    one = slice(at, at + 1)
    work = work._replace(rows=work.rows[one], ids=work.ids[one], picks=work.picks[one])
    recipe(work, None if batch is None else batch.slice(at, 1))
