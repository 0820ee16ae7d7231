"""Counting malformed rows, so that an error advises skipping them only if most rows would stay."""

from collections.abc import Callable
from dataclasses import replace

from batchwire_service.core.errors import DataError
from batchwire_service.ingest.parts.making import PartJob, PartMaker, PartPass
from batchwire_service.readers.base import CHUNK_BYTES

_SKIP = 'Correct it, or drop such rows with on_error = "skip".'
# How far the survey reads past the first malformed row.
_BYTES = 2 * CHUNK_BYTES
# Once most of so large a dataset has been read without fault, it is not read again.
_LONG_BYTES = 2**30


class _EnoughError(Exception):
    """Ends a survey's pass."""


class Survey:
    """A trial pass over a job's files that skips malformed rows, and stops soon after the first.

    Args:
        tick: Raises if the server is stopping.
    """

    def __init__(self, maker: PartMaker, job: PartJob, tick: Callable[[], None]) -> None:
        skipping = maker.settings.model_copy(update={"on_error": "skip"})
        self._attempt = PartPass(replace(maker, settings=skipping), job, self._advance)
        self._total, self._tick = sum(group.size for group in job.groups) or 1, tick
        self._kept = self._read = 0
        # The rows that were kept, and the bytes that were read, before the first was skipped.
        self._kept_before = self._read_before = 0

    def advice(self, done: int) -> str:
        """What to do about a malformed row that came after `done` bytes of good ones."""
        if 2 * done > max(self._total, _LONG_BYTES):
            return _SKIP
        context = self._attempt.context
        try:
            for rows in self._attempt.all_rows():
                self._kept += len(next(iter(rows.arrays.values())))
        except _EnoughError:
            # The rest of the files is taken to be like what followed the first malformed row.
            since = context.skipped + self._kept - self._kept_before
            lost = (1 - self._read_before / self._total) * context.skipped / since
        except DataError:
            lost = 1
        else:
            lost = context.skipped / max(1, context.skipped + self._kept)
        if lost <= 0.5:
            return _SKIP
        if context.skipped <= max(1, self._kept):
            return "Correct it."
        return (
            f"Most rows are malformed ({context.skipped:,} of the {context.skipped + self._kept:,} "
            "that were read), so correct the files or the settings that they are read with."
        )

    def _advance(self, read: int, *_: object) -> None:
        self._tick()
        self._read += read
        if not self._attempt.context.skipped:
            self._kept_before, self._read_before = self._kept, self._read
        elif self._read - self._read_before > _BYTES:
            raise _EnoughError
