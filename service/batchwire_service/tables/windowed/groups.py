"""The row groups of a dataset or split, and their rows under the served schema."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa
import xxhash

from batchwire_proto import nesting
from batchwire_proto.column_stats import ColumnStats, stats_of
from batchwire_service.cache.origins import FileStarts
from batchwire_service.config.dataset import DatasetSettings
from batchwire_service.core.errors import DataError, file_errors
from batchwire_service.ingest import partitions
from batchwire_service.ingest.column_settings import ColumnSettings
from batchwire_service.ingest.scan import Scan
from batchwire_service.readers.base import CHUNK_BYTES, Context, Part
from batchwire_service.readers.column_types import decoders
from batchwire_service.tables.windowed import nulls
from batchwire_service.tables.windowed.footers import Footer, Footers
from batchwire_service.tables.windowed.row_group import RowGroup
from batchwire_service.tables.windowed.versions import FileVersions

# Stored in loader states, through the fingerprint. A later setting may count only when it is set.
_CONTENT_SETTINGS = {"rename", "columns", "types", "shape", "encode"}


class MergedSchema:
    """The schema of all splits together, fixed from the footers and the settings.

    Attributes:
        row_bytes: For each column, about how many bytes it takes of a decoded row.
    """

    def __init__(self, footers: Sequence[Footer], context: Context) -> None:
        self.settings = context.settings
        # A file with no rows has no say in the types, since its writer had to guess them.
        footers = [footer for footer in footers if footer.groups] or footers
        self._decoders = decoders(((f.form.stored, f.file) for f in footers), context, {})
        found = partitions.values([footer.file for footer in footers], context)
        self._partitions = {f.file: values for f, values in zip(footers, found, strict=True)}
        # One file stands for all that have its schema and partition keys.
        examples = {
            (footer.form, *((key, value.is_valid) for key, value in values.items())): footer
            for footer, values in zip(footers, found, strict=True)
        }
        self.scan = Scan([self.part(footer) for footer in examples.values()], context)
        self.shaping = ColumnSettings(self.scan, self.settings)
        for name in self.shaping.unlearned:
            raise DataError(
                f'mode = "stream" cannot learn the classes of column {name!r}, which takes a full '
                f"pass. List them, as in encode = {{ {name} = [...] }}, or leave `mode` out."
            )
        filled = set.intersection(*map(self._filled, examples.values()))
        self.schema = pa.schema(
            self._with_stats(field, filled) for field in self.shaping.schema(self.scan.schema)
        )
        weights = sum((form.weights for form in {f.form for f in footers}), Counter[str]())
        rows = sum(count for footer in footers for _, count, _ in footer.groups) or 1
        self.row_bytes = dict.fromkeys(self.schema.names, 0.0)
        for name, weight in weights.items():
            if (served := self.served_name(name)) in self.row_bytes:
                self.row_bytes[served] += weight / rows
        self.row_bytes = {name: size or 8 for name, size in self.row_bytes.items()}

    def served_name(self, stored: str) -> str:
        return self.settings.rename.get(stored, stored)

    def part(self, footer: Footer, group: RowGroup | None = None) -> Part:
        decoder = self._decoders[footer.form.stored]
        read = partial(group.read, decoder) if group else lambda _: iter(())
        part = Part(footer.file, 0, decoder.schema, read)
        return partitions.extended(part, self._partitions[footer.file])

    def _filled(self, footer: Footer) -> set[nulls.Level]:
        """The levels of the served columns at which a file surely has no null."""
        form, values = footer.form, self._partitions[footer.file]
        leaves = [leaf for number, leaf in enumerate(form.leaves) if number not in form.nullable]
        leaves += [(key,) for key in values.keys() - form.owners if values[key].is_valid]
        # A null struct or list would be a null in every leaf below it.
        return {
            (self.served_name(str(name)), *inner[:depth])
            for name, *inner in leaves
            for depth in range(len(inner) + 1)
        }

    def _with_stats(self, field: pa.Field, filled: set[nulls.Level]) -> pa.Field:
        is_encoded = field.name in self.shaping.encoders
        stats = ColumnStats() if is_encoded else nulls.stats(field.type, (field.name,), filled)
        return replace(stats, classes=stats_of(field).classes).attach(field)


@dataclass
class RowGroupRead:
    """Some columns of one row group. `memory` is what reading them takes."""

    columns: MergedSchema
    names: Sequence[str]
    part: Part
    group: RowGroup
    memory: int

    def chunks(self) -> Iterator[list[pa.Array]]:
        for rows in self.columns.scan.read(self.part, self.names, lambda _: None):
            yield [self.columns.shaping.encoded(*item, self.part) for item in rows.arrays.items()]


class RowGroups:
    """The row groups of one split, in the order that numbers its rows.

    Attributes:
        footers: Those of its files.
        starts: Each group's first row, and then the number of rows.
    """

    def __init__(
        self, own: Sequence[Footer], footers: Footers, versions: FileVersions, columns: MergedSchema
    ) -> None:
        self.schema, self.footers = columns.schema, own
        self.fingerprint = _fingerprint(own, columns.settings)
        self.row_bytes = columns.row_bytes
        self.window_bytes = int(columns.settings.window)
        self._footers, self._versions = footers, versions
        self._columns = columns
        self._files = [footer for footer in own for _ in footer.groups]
        listed = np.array([g for footer in own for g in footer.groups], np.int64).reshape(-1, 3)
        self._numbers, counts, self.weights = listed.T
        self.starts = nesting.offsets_of(counts)
        bounds = self.starts[nesting.offsets_of(np.array([len(footer.groups) for footer in own]))]
        self.file_starts = FileStarts([each.file for each in own], bounds[:-1], np.diff(bounds))

    def reading(self, group: int, names: Sequence[str], most: int) -> RowGroupRead:
        """Plans the reading of a group's columns, at most `most` stored bytes at a time."""
        footer, columns = self._files[group], self._columns
        wanted = set(names)
        stored = {name for name in footer.form.owners if columns.served_name(name) in wanted}
        with file_errors(footer.file):
            metadata = self._footers.metadata(footer)
            number = int(self._numbers[group])
            source = RowGroup(footer, self._versions, metadata, number, stored, most)
        memory = source.stored_bytes + 2 * min(CHUNK_BYTES, int(self.weights[group]))
        return RowGroupRead(columns, names, columns.part(footer, source), source, memory)


def _fingerprint(footers: Sequence[Footer], settings: DatasetSettings) -> str:
    files = [[footer.file.relative, footer.file.size, footer.digest] for footer in footers]
    changes = settings.model_dump(include=_CONTENT_SETTINGS, exclude_defaults=True)
    # An empty shape serves a column as it is stored, so it is no change.
    if shapes := {name: shape for name, shape in changes.pop("shape", {}).items() if shape}:
        changes["shape"] = shapes
    described = json.dumps(["stream", int(settings.window), changes, files], sort_keys=True)
    return xxhash.xxh3_128_hexdigest(described.encode())
