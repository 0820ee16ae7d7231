"""The `shape` and `encode` settings, which make the served columns from those that are read."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import pyarrow as pa

from batchwire_proto import nesting
from batchwire_proto.column_stats import ColumnStats, stats_of
from batchwire_service.config.dataset import DatasetSettings
from batchwire_service.core.errors import DataError
from batchwire_service.ingest.encode import VocabularyEncoder
from batchwire_service.ingest.scan import Scan
from batchwire_service.readers.base import Part


class ColumnSettings:
    """Applies `shape` and `encode`. `implied` columns are encoded as if the setting named them.

    Attributes:
        unlearned: The columns whose encoders have yet to learn their vocabularies.
    """

    def __init__(
        self, scan: Scan, settings: DatasetSettings, implied: Mapping[str, Any] = {}
    ) -> None:
        self._scan = scan
        self._settings = settings
        renamed = {settings.rename.get(name, name): words for name, words in implied.items()}
        given = {name: words for name, words in renamed.items() if name in scan.schema.names}
        for name, words in scan.resolved(settings.encode, "encode").items():
            if scan.has_type(name, "encode"):
                given[name] = given.get(name) if words is None else words
        for name in list(given):
            known = stats_of(scan.schema.field(name)).classes
            if known is not None and given.pop(name) not in (None, list(known)):
                raise DataError(
                    f"Column {name!r} has its classes already. Take it out of `encode`."
                )
        self.encoders = {
            name: VocabularyEncoder(scan.schema.field(name), v) for name, v in given.items()
        }
        self.unlearned = [name for name, words in given.items() if words is None]

    def schema(self, read: pa.Schema) -> pa.Schema:
        """The served schema, made from `read`, which is the scan's after any steps."""
        settings = self._settings
        shapes = self._scan.resolved(settings.shape, "shape")
        changed = set(self._scan.schema.names) - set(read.names)
        changed |= {settings.pack.column} if settings.pack else set()
        for name in changed & {*shapes, *self.encoders}:
            raise DataError(
                f"Column {name!r} is tokenized or packed. Take it out of `shape` and `encode`."
            )
        fields = []
        for field in read:
            if shapes.get(field.name) and self._scan.has_type(field.name, "shape"):
                field = _reshaped(field, shapes[field.name])
            if field.name in self.encoders:
                classes = self.encoders[field.name].classes
                hint = ColumnStats(classes=classes, member_of=stats_of(field).member_of)
                field = hint.attach(field.with_type(pa.int64()))
            fields.append(field)
        return pa.schema(fields)

    def encoded(self, name: str, array: pa.Array, part: Part) -> pa.Array:
        if name not in self.encoders:
            return array
        with column_errors(name, part):
            return self.encoders[name](array)


def _reshaped(field: pa.Field, shape: list[int]) -> pa.Field:
    """Gives a list column the type of a shape. The cache's writer holds each row to that."""
    kind = nesting.plain_type(field.type)
    if not nesting.is_list(kind) or kind.field(0).type.num_fields:
        raise DataError(f"`shape` takes a flat list, but column {field.name!r} is {kind}.")
    if len(shape) == 1:
        return field.with_type(pa.list_(kind.value_type, shape[0]))
    return field.with_type(pa.fixed_shape_tensor(kind.value_type, shape))


@contextlib.contextmanager
def column_errors(column: str, part: Part) -> Iterator[None]:
    try:
        yield
    except pa.ArrowException as error:
        raise DataError(
            f"Column {column!r} in {part.file} cannot be served: {error}. "
            "Change its settings, such as `types`, or leave it out with `columns`."
        ) from error
