"""Connecting to a dataset whose rows are divided among shards."""

import contextlib
import copy
import mmap
import tempfile
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations, starmap

import numpy as np
from numpy.typing import DTypeLike

from batchwire._data import fetch, joined_schema
from batchwire._data.remote import DatasetSource, segment_of
from batchwire._data.routing import Routing
from batchwire._net.backoff import Backoff
from batchwire._net.cancellation import Cancellation
from batchwire._net.replicas import SnapshotError
from batchwire._net.route import Segment
from batchwire._net.shards import Fleet, ShardReplicas
from batchwire._net.transports.base import Transport
from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto import code_identity, manifests
from batchwire_proto.errors import BatchwireError
from batchwire_proto.nesting import Array
from batchwire_proto.order import sampling
from batchwire_proto.order.draws import Draws

_CONNECTING_AT_ONCE = 32
_IN_MEMORY_BYTES = 2**20


def connect(
    fleet: Fleet, selection: pb.Selection, compression: str | None, transport: Transport
) -> DatasetSource:
    """The source of a selection on all shards. Raises unless the shards belong together."""
    undrawn = copy.deepcopy(selection)
    undrawn.weights = undrawn.balance = ""
    routing = _routing(fleet, undrawn, compression, transport)
    described = [segment.description for segment in routing.segments]
    _check_agreement(fleet.name, described)
    whole = copy.deepcopy(described[0])
    whole.rows = sum(each.rows for each in described)
    whole.skipped_rows = sum(each.skipped_rows for each in described)
    warnings = (warning for each in described for warning in each.recognised.warnings)
    whole.recognised.warnings[:] = list(dict.fromkeys(warnings))
    for each in described:
        whole.lineage.MergeFrom(each.lineage)
    undrawn.snapshot, draws = whole.fingerprint, None
    for option in sampling.BY_OPTION:
        if column := getattr(selection, option):
            measure = copy.deepcopy(undrawn)
            measure.columns[:], measure.shard.measure = [column], option
            measure.row_ids = measure.augment = False
            draws = _draws(option, column, _routing(fleet, measure, None, transport), whole.rows)
    for segment in routing.segments:
        segment.is_drawn = draws is not None
    where = f"on {len(fleet.shards)} shards at {fleet.addresses}"
    return DatasetSource(whole, selection, routing, where, draws)


def _routing(
    fleet: Fleet, selection: pb.Selection, compression: str | None, transport: Transport
) -> Routing:
    """Connects to every shard that has rows."""
    cancellation, key, first_row = Cancellation(), manifests.key(fleet.manifests), 0

    def connected(replicas: ShardReplicas) -> Segment | SnapshotError:
        try:
            found = replicas.connect(Backoff(replicas.timeout, cancellation))
        except SnapshotError as error:
            return error
        return segment_of(replicas, found, compression, transport)

    with ThreadPoolExecutor(_CONNECTING_AT_ONCE, "batchwire-connect") as pool:
        try:
            answers = list(pool.map(connected, fleet.replicas(selection)))
        finally:
            cancellation.cancel()
    if errors := [each for each in answers if isinstance(each, SnapshotError)]:
        # Each shard knows what has become of its own files.
        for other in errors[:0:-1]:
            errors[0].lineage.MergeFrom(other.lineage)
        raise errors[0]
    segments = [each for each in answers if isinstance(each, Segment)]
    for segment in segments:
        segment.source.selection.shard.manifests, segment.source.selection.shard.key = b"", key
        segment.source.first_row = first_row
        first_row += segment.description.shard.row_ids
    described = [segment.description for segment in segments]
    schema = joined_schema.of_shards(described, [segment.schema for segment in segments])
    size = sum(each.row_bytes * each.rows for each in described)
    return Routing([segments], schema, size / max(1, sum(each.rows for each in described)))


def _check_agreement(name: str, described: list[pb.Description]) -> None:
    if len({each.fingerprint for each in described}) > 1:
        raise BatchwireError(
            f"The shards of {name!r} make different data of the same files. "
            "Run one release of batchwire on all of them."
        )
    codes = {each.code for each in described}
    for difference in filter(None, starmap(code_identity.difference, combinations(codes, 2))):
        raise BatchwireError(
            f"One shard of {name!r} is unlike another: {difference}. "
            "Restart all with the same code."
        )


def _draws(option: str, column: str, measures: Routing, rows: int) -> Draws | None:
    """The draws of `weights` or `balance`. No shard can make them, since they follow every row."""
    if refusal := sampling.too_many(option, rows):
        raise BatchwireError(refusal)
    if not rows:
        return None
    space = sampling.Workspace(_on_disk, scratch=_on_disk)
    numbers = _on_disk(rows, np.uint32)
    for some in space.chunks(rows):
        numbers[some] = np.arange(some.start, some.stop)
    with contextlib.closing(fetch.stored_rows(measures)) as frames:
        values = (frame.owned().batch().column(0) for frame in frames)
        return sampling.BY_OPTION[option](column, numbers, values, space)


def _on_disk(length: int, dtype: DTypeLike) -> Array:
    """Zeros in a temporary file, so that a rank's own memory does not grow with the dataset."""
    size = length * np.dtype(dtype).itemsize
    if size <= _IN_MEMORY_BYTES:
        return np.zeros(length, dtype)
    try:
        with tempfile.TemporaryFile() as file:
            # Written, since a full disk would otherwise end the process at the first use of a page.
            for start in range(0, size, _IN_MEMORY_BYTES):
                file.write(bytes(min(_IN_MEMORY_BYTES, size - start)))
            file.flush()
            return np.frombuffer(mmap.mmap(file.fileno(), size), dtype)
    except OSError as error:
        raise BatchwireError(
            f"weights and balance on shards keep their draws in {tempfile.gettempdir()}, where "
            f"{size:,} more bytes cannot be written ({error}). Make room, or set TMPDIR."
        ) from error
