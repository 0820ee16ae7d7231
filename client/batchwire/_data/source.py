"""What a loader reads and in which order, for one dataset and for a mixture alike."""

from collections.abc import Generator
from typing import Any

import pyarrow as pa

from batchwire._core import checks
from batchwire._core.meter import Meter
from batchwire._data.cursor import MAX_SEED, Cursor
from batchwire._data.dataset import Dataset
from batchwire._data.interleave import Frame, interleave
from batchwire._data.mixture import Mixture
from batchwire._data.mixture_cursor import MixtureCursor
from batchwire._net.backoff import Cancellation
from batchwire._net.receiver import Admission, Buffers, Receiver
from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto import nesting
from batchwire_proto.column_stats import stats_of
from batchwire_proto.errors import OptionError, choices
from batchwire_proto.frames import FRAME_BYTES
from batchwire_proto.steps import MAX_GROUP_ROWS, ORDER_VERSION, Runs

# Source i of a mixture is shuffled with the seed plus i times this. It may never change.
_SEED_STEP = 0x9E3779B97F4A7C15
# A window is sent once for each round trip, so this many bytes a second need a large one far away.
_WINDOW_RATE = 2e9


class Reading:
    def __init__(self, data: Any, shuffle: Any, group_by_length: Any, group_rows: Any) -> None:
        if not isinstance(data, Dataset | Mixture):
            raise OptionError(f"dataset must be a batchwire.Dataset or Mixture, not {data!r}.")
        self.data = data
        self._admission = Admission()
        self.sources = data._sources if isinstance(data, Mixture) else [data]
        self._selection: dict[str, Any] = {"shuffle": checks.flag("shuffle", shuffle)}
        group_rows = checks.integer("group_rows", group_rows, 1, MAX_GROUP_ROWS)
        if group_by_length is not None and group_by_length is not False:
            column = _grouping_column(group_by_length, data.schema)
            self._selection |= {"group_by_length": column, "group_rows": group_rows}

    def cursor(self, seed: int) -> Cursor:
        data = self.data
        if isinstance(data, Mixture):
            return MixtureCursor(data, self._selection, seed)
        return Cursor(len(data), data.fingerprint, self._selection | data._stored_selection, seed)

    def buffers(self, prefetch_bytes: int) -> Buffers:
        """The parts of the prefetch budget that hold rows before they are decoded."""
        window = min(max(prefetch_bytes // 32, FRAME_BYTES // 4), 16 * FRAME_BYTES)
        on_the_way = int(_WINDOW_RATE * max(source._round_trip for source in self.sources))
        window = max(window, min(on_the_way, prefetch_bytes // 4))
        several = any(source._replicas.may_be_several for source in self.sources)
        return Buffers(window, prefetch_bytes // 4 if several else 0)

    def frames(
        self,
        cursor: Cursor,
        common: pb.ReadRequest,
        buffers: Buffers,
        cancellation: Cancellation,
        epoch: int,
        runs: list[Runs],
        meter: Meter,
    ) -> Generator[Frame, None, None]:
        mixed = isinstance(cursor, MixtureCursor)
        count = len(self.sources)
        share = Buffers(max(FRAME_BYTES // 4, buffers.window // count), buffers.spread // count)
        receivers = []
        for index, source in enumerate(self.sources):
            order = pb.Order(
                version=ORDER_VERSION,
                shuffle=self._selection["shuffle"],
                seed=(cursor.seed + index * _SEED_STEP) & MAX_SEED,
                epoch=0 if mixed else epoch,
                run_on=mixed,
                group_by=self._selection.get("group_by_length"),
                group_rows=self._selection.get("group_rows"),
            )
            request = pb.ReadRequest(
                selection=source._selection,
                fingerprint=source.fingerprint,
                types=source._description.types,
                order=order,
                compression=source._compression,
            )
            request.MergeFrom(common)
            receivers.append(Receiver(source, request, share, cancellation, meter, self._admission))
        if isinstance(self.data, Mixture) and isinstance(cursor, MixtureCursor):
            shifted = [run._replace(start=run.start + epoch * len(self.data)) for run in runs]
            return interleave(self.data, receivers, cursor.blend, shifted)
        return receivers[0].receive(runs)


def _grouping_column(given: Any, schema: pa.Schema) -> str:
    """The server judges a name, which need not be among the columns sent."""
    if isinstance(given, str) and given:
        return given
    ragged = [f.name for f in schema if nesting.is_list(f.type) and stats_of(f).length is None]
    if given is not True or len(ragged) != 1:
        raise OptionError(
            f"group_by_length must name a column, or be True if just one is ragged, not {given!r}. "
            + choices("", ragged)
        )
    return str(ragged[0])
