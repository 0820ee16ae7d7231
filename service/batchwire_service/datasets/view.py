"""What one selection reads of a dataset: which rows, which stored columns and which stages."""

import copy
import json
from collections import Counter
from collections.abc import Sequence

import pyarrow as pa
import xxhash

from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto.column_stats import ColumnStats
from batchwire_proto.errors import OptionError, choices
from batchwire_proto.frames import LARGE_FRAME_BYTES
from batchwire_service.datasets.dataset import ServedDataset
from batchwire_service.datasets.staging import Staging
from batchwire_service.stages.base import Stage
from batchwire_service.tables.base import Table

ROW_ID = ColumnStats().attach(pa.field("row_id", pa.int64(), nullable=False))

# Slow rows go in small frames, so that the first comes soon and all workers get some.
_FRAME_SECONDS = 0.25
_VIEWS_KEPT = 8


class View:
    """A selection, resolved against its dataset. It only describes: the producer does the reading.

    Attributes:
        table: The selected rows.
        columns: What must be gathered from the table.
        staging: Runs the stages that make `names` from `columns`, if any are needed.
        types: A hash of all that decoding a frame depends on.
        layouts: What the encoder has learned of its frames, which its copies share.
        row_bytes: The mean size of a row that is sent.
        rows_at_once: How many rows keep all the stages' workers busy, or 0 if there is no stage.
    """

    def __init__(
        self, name: str, dataset: ServedDataset, table: Table, selection: pb.Selection
    ) -> None:
        self.name, self.dataset, self.table = name, dataset, table
        self.row_ids, self.augment = selection.row_ids, selection.augment
        self.names = _columns(name, dataset.schema, selection)
        self.schema = pa.schema([*map(dataset.schema.field, self.names)] + [ROW_ID] * self.row_ids)
        stages: list[Stage] = []
        needed: Sequence[str] = self.names
        for stage in reversed(dataset.stages):
            if (inputs := stage.inputs(needed)) is not None:
                stages.insert(0, stage)
                needed = inputs
        self.columns = table.project(needed)
        layouts = [dataset.layouts[name] for name in self.names]
        self.types = xxhash.xxh3_64_hexdigest(json.dumps([layouts, self.row_ids]).encode())
        self.row_bytes = self.columns.row_bytes + 8 * self.row_ids
        self.rows_at_once, self._staged_bytes, self._share = 0, 0.0, 0.0
        self.layouts: dict[int, object] = {}
        self.staging: Staging | None = None
        if sizes := [stage.row_bytes for stage in stages]:
            self.staging = dataset.staging(needed, stages, self.schema, self.row_ids)
            self.row_bytes, self._staged_bytes = sizes[-1], max(sizes)
            share = min(1, sum(stage.row_seconds for stage in stages) / _FRAME_SECONDS)
            self._share = max(share, 1 / dataset.max_staged_rows)
            frame_rows = LARGE_FRAME_BYTES // self.min_row_bytes(LARGE_FRAME_BYTES)
            self.rows_at_once = dataset.workers * max(1, frame_rows)

    def min_row_bytes(self, frame_bytes: int) -> int:
        """The fewest bytes to count for a row, when frames of `frame_bytes` are cut.

        Stages may enlarge a row, and one call of a stage takes only so many rows.
        """
        return int(max(self._staged_bytes, frame_bytes * self._share))


def kept_view(
    kept: dict[object, View],
    name: str,
    dataset: ServedDataset,
    table: Table,
    selection: pb.Selection,
) -> View:
    """Gives a copy of a selection's view. `kept` caches views, as a Read may need hundreds."""
    key = tuple(selection.columns), selection.row_ids, selection.augment
    if (view := kept.get(key)) is None:
        if len(kept) >= _VIEWS_KEPT:
            kept.clear()
        view = kept[key] = View(name, dataset, table, selection)
    return copy.copy(view)


def _columns(name: str, schema: pa.Schema, selection: pb.Selection) -> list[str]:
    names: list[str] = list(selection.columns) or schema.names
    known = dict.fromkeys(schema.names)
    for column, count in Counter(names).items():
        if column not in known:
            raise OptionError(
                f"Dataset {name!r} has no column {column!r}. {choices(column, known)}"
            )
        if count > 1:
            raise OptionError(f"columns names {column!r} {count} times. List it once.")
    if selection.row_ids and ROW_ID.name in names:
        raise OptionError(
            f"row_ids=True would replace the column 'row_id' of dataset {name!r}. "
            "Leave that column out of columns=, or leave row_ids off."
        )
    return names
