"""The rows of some files under one schema, after `rename`, `columns` and `types`."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

import numpy as np
import pyarrow as pa

from batchwire_proto import nesting
from batchwire_proto.column_stats import ColumnStats
from batchwire_proto.errors import choices
from batchwire_service.config.dataset import arrow_type
from batchwire_service.core.errors import DataError, LimitError, file_errors
from batchwire_service.ingest import schemas
from batchwire_service.ingest.steps.base import ChunkOrigin, Rows
from batchwire_service.readers.base import (
    MAX_COLUMNS,
    MAX_DEPTH,
    ORIGIN,
    Context,
    Part,
    with_numbers,
)
from batchwire_service.readers.evidence import UndecidedError

T = TypeVar("T")


class Scan:
    """Reads any of some files under the one schema that holds them all.

    Args:
        whole: The schema of all of the dataset's files, if the rows are to have that.

    Attributes:
        schema: The merged schema. A field's metadata has what its reader knows, such as classes.
        file_schemas: Each file's own schema after the settings, with the file.
    """

    def __init__(
        self, parts: Sequence[Part], context: Context, whole: pa.Schema | None = None
    ) -> None:
        self._context = context
        settings = context.settings
        stored = dict.fromkeys(name for part in parts for name in part.schema.names)
        merged = {name for part in parts for name in part.merged}
        for name in settings.rename:
            self._require("rename", name, name in stored or name in merged, stored)
        self._names = dict.fromkeys(settings.rename.get(name, name) for name in stored)
        self._names |= dict.fromkeys(whole.names if whole else ())
        if settings.columns:
            self._names = dict.fromkeys(self.resolved(dict.fromkeys(settings.columns), "columns"))
        wanted, types = self._names, self.resolved(settings.types, "types")
        self._types = {name: arrow_type(kind) for name, kind in types.items()}
        if not wanted:
            empty = f"{parts[0].file} has no columns. Is it empty?"
            raise UndecidedError(next(iter(context.evidence.sought.values()), empty))
        self.file_schemas = [(self._schema_of(part), part.file) for part in parts]
        named = [(schema, str(file)) for schema, file in self.file_schemas]
        self.schema = schemas.unify([*named, (whole, "other files")] if whole else named)
        check_size(self.schema, settings.path)
        if settings.columns:
            self.schema = pa.schema(map(self.schema.field, wanted))

    def resolved(self, given: Mapping[str, T], setting: str) -> dict[str, T]:
        """A setting's entries by their columns' served names. It may use the names in the files.

        In a part, the entries for columns that its files lack are left out.
        """
        found, rename = {}, self._context.settings.rename
        for name, value in given.items():
            # In a part, the column that `rename` gives this name may lie in other files.
            is_served = name in self._names or (self._context.is_part and name in rename.values())
            served = name if is_served else rename.get(name, name)
            if self._require(setting, name, served in self._names, self._names):
                found[served] = value
        return found

    def has_type(self, name: str, setting: str) -> bool:
        """Whether a column has a type. It has none in a part whose files hold only nulls."""
        if not self._context.is_part:
            return True
        return self._context.require(
            f"values in column {name!r}",
            not pa.types.is_null(self.schema.field(name).type),
            lambda: f"Column {name!r} has nothing but nulls. Take it out of `{setting}`.",
        )

    def _require(self, setting: str, name: str, found: bool, known: Iterable[str]) -> bool:
        return self._context.require(
            f"{name!r} in `{setting}`",
            found,
            lambda: f"`{setting}` names no column {name!r}. {choices(name, known)}",
        )

    def read(
        self, part: Part, columns: Sequence[str], progress: Callable[[int], None]
    ) -> Iterator[Rows]:
        """The chunks of `part`. `progress` is told how many more of its bytes have been read."""
        rename = self._context.settings.rename
        held = {rename.get(field.name, field.name): field for field in part.schema}
        asked = [held[name].name for name in columns if name in held]
        before = 0
        with file_errors(part.file):
            # A file with none of the columns still has rows, which are null.
            chunks = part.read(asked or [part.narrow_column]) if held else ()
            for batch, numbers, done in with_numbers(chunks):
                self._check_rows(batch, part)
                arrays = {name: self._column(batch, name, held) for name in columns}
                size = int(done * part.size) - before
                texts = batch.column(ORIGIN) if ORIGIN in batch.schema.names else None
                yield Rows(arrays, ChunkOrigin(part.file, numbers, texts), size)
                progress(size)
                before += size

    def _schema_of(self, part: Part) -> pa.Schema:
        """A file's schema after `rename`, `columns` and `types`."""
        fields, rename, names = [], self._context.settings.rename, part.schema.names
        for old, new in rename.items():
            if old in names and sum(rename.get(name, name) == new for name in names) > 1:
                raise DataError(f"`rename` leaves two columns named {new!r}. Rename the other too.")
        for field in part.schema:
            name = rename.get(field.name, field.name)
            if name in self._types:
                hint = ColumnStats.of(field)
                field = field.with_type(_with_leaves(field.type, self._types[name]))
                field = field.remove_metadata() if hint and hint.bfloat16 else field
            if name in self._names:
                fields.append(field.with_name(name))
        check_size(fields, part.file)
        return pa.schema(fields)

    def _column(self, batch: pa.RecordBatch, name: str, held: dict[str, pa.Field]) -> pa.Array:
        field = held.get(name)
        if field is None:
            return pa.nulls(len(batch))
        array = batch.column(field.name)
        if name in self._types and (hint := ColumnStats.of(field)) and hint.bfloat16:
            return _widened(nesting.plain(array))
        return array

    def _check_rows(self, batch: pa.RecordBatch, part: Part) -> None:
        """Raises for a row over `max_row_size`, which it finds by halving the chunk."""
        limit = self._context.settings.max_row_size
        if batch.get_total_buffer_size() > limit and (size := batch.nbytes) > limit:
            if len(batch) <= 1:
                self._context.check_row(size * len(batch), str(part.file))
            else:
                self._check_rows(batch.slice(0, len(batch) // 2), part)
                self._check_rows(batch.slice(len(batch) // 2), part)


def _with_leaves(kind: pa.DataType, leaf: pa.DataType) -> pa.DataType:
    """A type with the lists or tensor shape of `kind`, whose innermost values are `leaf`."""
    if isinstance(kind, pa.FixedShapeTensorType):
        return pa.fixed_shape_tensor(leaf, kind.shape, kind.dim_names, kind.permutation)
    kind = nesting.plain_type(kind)
    if nesting.is_list(kind) and not pa.types.is_map(kind):
        return pa.list_(_with_leaves(kind.value_type, leaf), getattr(kind, "list_size", -1))
    return leaf


def _widened(bits: pa.Array) -> pa.Array:
    """Converts the bits of bfloat16 values to float32, of which they are the upper half."""
    if pa.types.is_fixed_size_list(bits.type):
        return pa.FixedSizeListArray.from_arrays(_widened(bits.flatten()), bits.type.list_size)
    return pa.array((bits.to_numpy().astype(np.uint32) << 16).view(np.float32))


def check_size(fields: Iterable[pa.Field], where: object) -> None:
    """Raises if there are too many columns, or one is nested too deep."""
    if sum(_count_leaves(field.type, field.name, where, 0) for field in fields) > MAX_COLUMNS:
        raise LimitError(
            f"{where} has over {MAX_COLUMNS:,} columns. "
            "Pick some with the dataset setting `columns`, or store them as one list."
        )


def _count_leaves(kind: pa.DataType, column: str, where: object, depth: int) -> int:
    if depth > MAX_DEPTH:
        raise LimitError(
            f"Column {column!r} in {where} is nested over {MAX_DEPTH} deep. "
            "Flatten it, or leave it out with the dataset setting `columns`."
        )
    kind = nesting.plain_type(kind)
    members = (kind.field(index).type for index in range(kind.num_fields))
    return sum(_count_leaves(member, column, where, depth + 1) for member in members) or 1
