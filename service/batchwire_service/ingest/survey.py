"""Counting malformed rows, so that an error advises skipping them only if most rows would stay."""

from collections.abc import Callable, Mapping

import pyarrow as pa

from batchwire_service.core.errors import DataError
from batchwire_service.ingest.shards.record import IngestRecorder
from batchwire_service.readers.base import CHUNK_BYTES, Context

_SKIP = 'Correct it, or drop such rows with on_error = "skip".'
# How far the survey reads past the first malformed row.
_BYTES = 2 * CHUNK_BYTES
# Once most of so large a dataset has been read without fault, it is not read again.
_LONG_BYTES = 2**30


class _EnoughError(Exception):
    """Ends a survey's pass."""


class Survey(IngestRecorder):
    """Watches a trial pass that skips malformed rows, and stops it soon after the first.

    Args:
        total: The bytes of all files.
        tick: Raises if the server is stopping.
    """

    def __init__(self, total: int, tick: Callable[[], None]) -> None:
        self._total, self._tick = total, tick
        # The rows that were kept, and the share that was read, before the first was skipped.
        self._kept_before, self._share_before = 0, 0.0
        self._kept = 0

    def advice(self, done: int, context: Context, run: Callable[[], object]) -> str:
        """What to do about a malformed row that came after `done` bytes of good ones.

        `run` makes the trial pass, and `context` counts what it skips.
        """
        if 2 * done > max(self._total, _LONG_BYTES):
            return _SKIP
        self._context, context.max_logged = context, 0
        try:
            run()
        except _EnoughError:
            # The rest of the files is taken to be like what followed the first malformed row.
            rows = context.skipped + self._kept - self._kept_before
            lost = (1 - self._share_before) * context.skipped / rows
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

    def add(self, arrays: Mapping[str, pa.Array]) -> None:
        self._kept += len(next(iter(arrays.values())))

    def advance(self, share: float) -> None:
        self._tick()
        if not self._context.skipped:
            self._kept_before, self._share_before = self._kept, share
        elif (share - self._share_before) * self._total > _BYTES:
            raise _EnoughError
