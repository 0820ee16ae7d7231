"""`Table`: the rows of a selection, which can be found by their indices and gathered.

A Read asks three things of a table, each once:

    table = table.subset(masks, budget)         # only for a filter or a split; or `sampled`
    columns = table.project(["x", "label"])
    locate = table.locator(order, columns, check)

and then, block by block:

    for rows, gather in locate(picks):
        arrays = gather.take(rows)

An *index* is below `table.rows`, and names a kept row or a draw. A *row* is a number in the whole
table, which a subset does not change. No table knows an order: a plan chooses the indices. Nothing
outside a kind asks which kind it holds.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np
import pyarrow as pa

from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto import nesting
from batchwire_proto.errors import OptionError, choices
from batchwire_proto.nesting import Array, Indices
from batchwire_proto.order.draws import Draws
from batchwire_proto.order.picks import Picks
from batchwire_proto.order.windowed import GroupSizes
from batchwire_service.cache.store import digest
from batchwire_service.core.budget import Budget

# What a refusal calls the memory of a subset.
SELECTION = "This selection"


class Gather(Protocol):
    """Copies some columns of any rows that are at hand."""

    def sizes(self, rows: Indices) -> Indices | int:
        """The bytes of each of these rows, or of any row if all have the same."""

    def take(self, rows: Indices) -> list[pa.Array]: ...

    def take_into(self, rows: Indices, targets: Sequence[Array]) -> None:
        """Writes each column's values as bytes. Only if every column is dense."""

    def prefetch(self, rows: Indices) -> None:
        """Starts reading these rows from the disk."""


class Projection(Gather, Protocol):
    """Some of a table's columns. As a `Gather` it reaches every row, but may suit only a few.

    Attributes:
        row_bytes: The mean size of a row.
        dense_bytes: For each column, what `cache.layout.dense_bytes` gives.
    """

    fields: list[pa.Field]
    row_bytes: float
    dense_bytes: list[int]

    def for_workers(self, borrowed: Sequence[str]) -> "Projection | None":
        """A projection that a worker can unpickle, or None if only this process can gather.

        The `borrowed` columns of bytes are then given as views, and count for nothing in `sizes`.
        """
        return None


# Gives the rows that some picks name, in consecutive pieces that each have one gather.
Locate = Callable[[Picks], Iterable[tuple[Indices, Gather]]]
# Consecutive chunks that cover the stored rows: the first row of each, and which rows are kept.
Masks = Iterable[tuple[int, Array]]
# Called while rows are awaited, or take long to work out. It raises to give up.
Check = Callable[[], None]


class Fingerprint(NamedTuple):
    """Identifies a table's rows. Loader states hold its digest.

    Attributes:
        content: A hash of the stored rows.
        settings: Those that change the rows on the way out. One that is added in a later release
            may count only when it is set.
        snapshot: The name of the files' snapshot, if the rows come from files.
    """

    content: str
    settings: Mapping[str, object] = {}
    snapshot: str = ""

    def with_setting(self, name: str, value: object) -> Self:
        return self._replace(settings={**self.settings, name: value})

    def digest(self) -> str:
        hashed = digest([self.content, self.settings]) if self.settings else self.content
        return f"{hashed}-{self.snapshot}" if self.snapshot else hashed


class StoredRows(Protocol):
    """The rows behind a table, as they are kept: what filters read, and what operators see.

    Attributes:
        notes: What preparing learned for the stages, such as the size of the images.
        skipped: The malformed rows that were left out.
        first_row: On a shard, what the whole dataset calls its row 0.
    """

    schema: pa.Schema
    rows: int
    notes: dict[str, Any]
    skipped: int
    first_row: int = 0

    @property
    def cache_bytes(self) -> int: ...

    def is_intact(self) -> bool:
        """False once the files that hold the rows have been written to."""

    def project(self, names: Sequence[str]) -> Projection: ...

    def scan(self, names: Sequence[str]) -> Iterator[tuple[int, int, Gather]]:
        """Ranges that cover the rows in order, each with the means to gather it."""

    def origins(self, rows: Indices) -> pa.Array:
        """Where each row comes from, as `ORIGINS` with one item. No row is read for it."""

    def summary(self, name: str, rows: int) -> str:
        """The line that is logged when a dataset of this name and size is ready."""


class Sampling(Protocol):
    """A rule for how often an epoch draws each row. `option` is what users call it."""

    option: ClassVar[str]

    def draws(self, stored: StoredRows, rows: Array, budget: Budget, check: Check) -> Draws:
        """The draws among these rows, which rise and are not empty."""


class Table(Protocol):
    """The rows of a dataset, or of a selection of it, before any stage.

    Attributes:
        rows: The number of positions in an epoch.
        repeats_rows: Whether an epoch may hold a row twice. Seeds then follow the position, so
            that each copy is augmented in its own way.
        kept: The number of the stored row at each index, unless the two are equal. It is an array,
            or is indexed as one.
        groups: In stream mode, the sizes of the row groups, which a plan must know.
    """

    schema: pa.Schema
    rows: int
    fingerprint: Fingerprint
    stored: StoredRows
    repeats_rows: bool = False
    kept: Any = None
    groups: GroupSizes | None = None

    def stored_schema(self, option: str) -> pa.Schema:
        """The columns that an option such as `filters` can read. Raises if none can be."""
        return self.stored.schema

    def subset(self, masks: Masks, budget: Budget) -> "Table":
        """The table of just these stored rows. Its memory is claimed until it is dropped."""

    def sampled(self, masks: Masks, sampling: Sampling, budget: Budget, check: Check) -> "Table":
        """Like `subset`, but each epoch draws from those rows, some more often than others."""
        raise OptionError(f"This kind of dataset cannot be drawn from with {sampling.option}.")

    @property
    def row_ids(self) -> int:
        """One more than the greatest row id that the table could give, were no row left out."""
        return self.stored.rows

    def project(self, names: Sequence[str]) -> Projection:
        return self.stored.project(names)

    def rows_at(self, order: pb.Order, picks: Picks) -> Indices:
        """The numbers of the picked rows. Only draws depend on the order's seed and epoch."""
        indices = picks.indices
        return indices if self.kept is None else np.asarray(self.kept[indices], np.int64)

    def locator(self, order: pb.Order, columns: Projection, check: Check) -> Locate:
        """The function by which one Read turns picks into rows, and finds what gathers them."""
        return lambda picks: [(self.rows_at(order, picks), columns)]

    def lengths(
        self, order: pb.Order, columns: Projection, check: Check
    ) -> Callable[[Picks], Indices]:
        """The function from picks to their lengths in `order.group_by`. Raises if they lack one."""

    def origins(self, rows: Indices) -> pa.Array:
        """For each row, the origins of the stored rows that it is made of, in order."""
        return self.stored.origins(rows)

    def sample(self, count: int) -> Indices:
        """Picks `count` rows to learn a stage's schema from, as far apart as is cheap to read."""
        return np.linspace(0, self.rows - 1, count).astype(np.int64)


def check_grouping(schema: pa.Schema, column: str) -> None:
    """Raises unless rows can be grouped by their length in this column."""
    if column not in schema.names:
        known = choices(column, schema.names)
        raise OptionError(f"group_by_length names no stored column {column!r}. {known}")
    kind = nesting.plain_type(schema.field(column).type)
    is_ragged = nesting.is_list(kind) and not pa.types.is_fixed_size_list(kind)
    if not (is_ragged or nesting.is_text(kind) or nesting.is_bytes(kind)):
        raise OptionError(f"group_by_length takes ragged lists or text, which {column!r} is not.")
