"""What the checks of media have in common: no file that would fail in an epoch is cached."""

from collections.abc import Callable
from typing import ClassVar, TypeVar

import numpy as np
import pyarrow as pa

from batchwire_proto import nesting
from batchwire_service.core.concurrency import on_threads
from batchwire_service.core.errors import DataError
from batchwire_service.ingest.steps.base import IngestStep, Rows, column_of
from batchwire_service.media.errors import BadMediaError
from batchwire_service.readers.base import Context

T = TypeVar("T")


def encoded_column(schema: pa.Schema, name: str, setting: str) -> str:
    """The name of the column to decode. Raises unless it holds bytes."""
    field = column_of(schema, name, setting)
    if not nesting.is_bytes(nesting.plain_type(field.type)):
        raise DataError(
            f"`{setting}` takes encoded bytes, but column {field.name!r} is {field.type}. "
            f"Name the column of files with `{setting}.column`, or leave `{setting}` out. If it "
            "holds paths, save the table as metadata.csv beside the files, with that column named "
            "`file_name`, and serve the folder."
        )
    return str(field.name)


class MediaCheck(IngestStep):
    """A step that examines each file in one column, and treats a bad one as a malformed row.

    Attributes:
        setting: The dataset setting that asks for the step.
        noun: What an error calls a file.
    """

    setting: ClassVar[str]
    noun: ClassVar[str]

    def __init__(self, schema: pa.Schema, column: str, context: Context) -> None:
        super().__init__()
        self.schema = schema
        self._name = encoded_column(schema, column, self.setting)
        self._context = context

    def _usable(self, rows: Rows, examine: Callable[[memoryview], T]) -> tuple[Rows, list[T]]:
        """The rows whose files `examine` accepts, and its result for each of those."""

        def attempt(file: pa.Scalar) -> T | str:
            if not file.is_valid:
                return "it is null"
            try:
                return examine(memoryview(file.as_buffer()).cast("B"))
            except BadMediaError as error:
                return str(error)

        results = on_threads(attempt, nesting.plain(rows.arrays[self._name]), self._context.threads)
        for index, result in enumerate(results):
            if isinstance(result, str):
                problem = f"the {self.noun} cannot be used, as {result}"
                self._context.malformed(rows.origin(index), problem)
        found = [result for result in results if not isinstance(result, str)]
        if len(found) == len(results):
            return rows, found
        return rows.take(np.flatnonzero([not isinstance(each, str) for each in results])), found
