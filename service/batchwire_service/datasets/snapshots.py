"""Finding the snapshot of a split that a selection means: today's files, or earlier ones.

On a shard a snapshot also needs every shard's manifest, and is kept under a hash of those, by which
Reads name it. All that is kept here is only a cache: a server that has restarted makes it again.
"""

import logging
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pyarrow as pa

from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto import manifests as packing
from batchwire_proto import splits
from batchwire_service.cache import layout
from batchwire_service.core.errors import DataError, NotReadyError, PreparingError
from batchwire_service.datasets import history
from batchwire_service.datasets.dataset import ServedDataset
from batchwire_service.datasets.history import SnapshotHistory, SnapshotRecord, Verdict
from batchwire_service.ingest.parts.crew import Progress
from batchwire_service.tables.base import Check, Fingerprint, Table
from batchwire_service.tables.holdings.base import FileList, Holding, SnapshotName, Sought
from batchwire_service.tables.holdings.shard import LostShareError, ShardHolding

log = logging.getLogger(__name__)

_KEPT = 16

_finding = ThreadPoolExecutor(4, "batchwire-snapshot")

# The snapshot that was asked for, the hash of the manifests, and whether they are to be revised.
_Key = tuple[str, bytes, bool]


@dataclass(frozen=True)
class ServedSnapshot:
    """The dataset of one snapshot, and what clients are told with it.

    Attributes:
        shard: The description of this shard, if the server is one.
        verdict: What added files have done. Only a client that names no snapshot is refused for it.
    """

    dataset: ServedDataset
    shard: pb.Shard | None = None
    lineage: pb.Lineage = field(default_factory=lambda: pb.Lineage(is_found=True))
    verdict: Verdict = field(default_factory=Verdict)


class Snapshots:
    """The snapshots of one split.

    Args:
        today: The dataset of the holding's own table.
        serve: Builds the stages anew, for another table.
        tick: Is called in long work, and raises if the server is stopping.
        refusal: Why this shard's files cannot be served by themselves, if they cannot.
    """

    def __init__(
        self,
        name: str,
        holding: Holding,
        today: ServedDataset,
        serve: Callable[[Table], ServedDataset],
        records: SnapshotHistory,
        tick: Check,
        refusal: str,
    ) -> None:
        self._name, self._holding, self._serve = name, holding, serve
        self._progress: Progress = lambda _: tick()
        self._history, self._refusal = records, refusal
        self._found: OrderedDict[_Key, Future[ServedSnapshot]] = OrderedDict()
        self._lock = threading.Lock()
        if isinstance(holding, ShardHolding):
            self.today = ServedSnapshot(today, holding.described(None))
        else:
            verdict = self._judged(today, today.table.stored.schema)
            self.today = ServedSnapshot(today, verdict=verdict)

    def find(self, selection: pb.Selection, wait: float) -> ServedSnapshot:
        """Gives the snapshot that a selection means. Raises `PreparingError` until it is made."""
        asked, wanted, found = selection.shard, selection.snapshot, self.today
        key = packing.key(asked.manifests) if asked.manifests else asked.key
        if found.shard and not asked.alone and (key or wanted):
            found = self._kept((wanted, key, asked.revise), asked.manifests, wait)
        elif wanted not in ("", found.dataset.fingerprint) and not found.shard:
            found = self._kept((wanted, b"", False), b"", wait)
        is_alone = asked.alone or not selection.HasField("shard")
        if found is self.today and self._refusal and is_alone:
            raise DataError(f"This shard cannot be read alone. {self._refusal}")
        if not wanted and found.verdict.recoded:
            raise DataError(f"Dataset {self._name!r} has gained files. {found.verdict.recoded}")
        if not wanted and found.verdict.renumbered and splits.is_by_number(selection):
            raise DataError(splits.renumbered(self._name, found.verdict.renumbered))
        return found

    def _kept(self, key: _Key, manifests: bytes, wait: float) -> ServedSnapshot:
        with self._lock:
            if key not in self._found:
                if key[1] and not manifests:
                    raise NotReadyError("This shard has yet to hear of the others.")
                self._keep(key, _finding.submit(self._make, key, manifests))
            self._found.move_to_end(key)
            future = self._found[key]
        try:
            found = future.result(wait)
            if not found.dataset.table.stored.is_intact():
                raise NotReadyError("The cache was damaged, and will be rebuilt.")
        except TimeoutError:
            raise PreparingError(self._name, 0.99) from None
        except Exception:
            # A failure is not kept, since its cause, such as a lack of memory, may pass.
            with self._lock:
                self._found.pop(key, None)
            raise
        if key[1] and not key[2] and found.lineage.is_found:
            # From now on the client will name it by its own fingerprint.
            with self._lock:
                self._keep((found.dataset.fingerprint, *key[1:]), future)
        return found

    def _keep(self, key: _Key, future: Future[ServedSnapshot]) -> None:
        self._found[key] = future
        while len(self._found) > _KEPT:
            self._found.popitem(last=False)

    def _make(self, key: _Key, manifests: bytes) -> ServedSnapshot:
        (wanted, _, revise), holding = key, self._holding
        records = self._history.of(wanted) if wanted else []
        sought = self._sought(wanted, records)
        if not isinstance(holding, ShardHolding):
            return self._earlier(wanted, sought, records)
        if manifests and not revise:
            return self._joined(holding, manifests, wanted, sought, records)
        shard = holding.described(sought)
        if revise:
            shard.MergeFrom(holding.revised(manifests, sought, self._progress))
        return ServedSnapshot(self.today.dataset, shard)

    def _sought(self, wanted: str, records: list[SnapshotRecord]) -> Sought | None:
        """What is known of the snapshot with this fingerprint. None if its files cannot be told."""
        name, holding = SnapshotName.within(wanted), self._holding
        is_it = partial(self._is_served_as, wanted)
        if records:
            alike = (each.header for each in records if each.header.settings == holding.settings)
            schemas, listed = [layout.schema_in(each.schema) for each in alike], records[0].files
            return Sought(name, listed.names, listed.stamps, schemas, is_it)
        if name and name.files <= len(holding.files.names):
            return Sought(name, self._likeliest(name), [], [], is_it)
        if wanted and not name and (count := holding.released(is_it, self._progress)):
            return Sought(None, holding.files.names[:count], [], [], lambda _: True)
        return None

    def _likeliest(self, name: SnapshotName) -> Sequence[str]:
        """Guesses a snapshot's files: the oldest if those hash to its name, or else the first."""
        today = self._holding.files
        oldest = np.argsort(self._holding.ages(), kind="stable")[: name.files]
        files = today.take(np.sort(oldest).tolist())
        # A shard has the hashes of only its own files, and all must choose alike.
        is_it = not self.today.shard and files.name() == name
        return files.names if is_it else today.names[: name.files]

    def _is_served_as(self, wanted: str, fingerprint: Fingerprint) -> bool:
        served = self.today.dataset.fingerprint_of(fingerprint)
        return wanted in (served, served.partition("-")[0])

    def _earlier(
        self, wanted: str, sought: Sought | None, records: list[SnapshotRecord]
    ) -> ServedSnapshot:
        table, files = self._holding.earlier(sought, self._progress) if sought else (None, None)
        lineage = self._lineage(wanted, records, files, files and files.name(), bool(table))
        dataset = self.today.dataset
        if table and table.fingerprint != dataset.table.fingerprint:
            dataset = dataset.over(table, self._serve(table).stages)
        return ServedSnapshot(dataset, lineage=lineage)

    def _joined(
        self,
        holding: ShardHolding,
        manifests: bytes,
        wanted: str,
        sought: Sought | None,
        records: list[SnapshotRecord],
    ) -> ServedSnapshot:
        try:
            table, schema, name, files = holding.joined(manifests, sought, self._progress)
        except LostShareError as error:
            lost = self._lineage(wanted, records, error.files, None, is_found=False).lost
            raise DataError(f"{error} Since then, {lost}." if lost else str(error)) from None
        own = self.today.dataset
        has_stages = own.table.rows and not self._refusal
        is_alike = has_stages and table.schema.equals(own.table.schema, check_metadata=True)
        dataset = own.over(table, (own if is_alike else self._serve(table)).stages)
        shard = self.today.shard
        if not wanted:
            return ServedSnapshot(dataset, shard, verdict=self._judged(dataset, schema))
        is_found = wanted in (dataset.fingerprint, dataset.fingerprint.partition("-")[0])
        return ServedSnapshot(dataset, shard, self._lineage(wanted, records, files, name, is_found))

    def _lineage(
        self,
        wanted: str,
        records: list[SnapshotRecord],
        files: FileList | None,
        name: SnapshotName | None,
        is_found: bool,
    ) -> pb.Lineage:
        """Says what has changed since a snapshot. `files` and `name` are its files' state today."""
        lineage, today = pb.Lineage(is_found=is_found), self._holding.files
        for _, header, old in records:
            lineage.renumbered = lineage.renumbered or history.renumbering(old, today)
            if files and not is_found and header.settings == self._holding.settings:
                lineage.lost = lineage.lost or history.lost(old, files)
        if not records and not is_found:
            lineage.renumbered = _renumbering_by_name(wanted, today, name)
        elif not records and files:
            lineage.renumbered = history.renumbering(files, today)
        return lineage

    def _judged(self, dataset: ServedDataset, schema: pa.Schema) -> Verdict:
        own = self._holding
        verdict = self._history.note(
            dataset.fingerprint, own.settings, schema, own.files, own.learned()
        )
        if verdict.recoded:
            log.warning("A new Dataset of %r will be refused. %s", self._name, verdict.recoded)
        return verdict


def _renumbering_by_name(wanted: str, today: FileList, name: SnapshotName | None) -> str:
    """What the fingerprint of a snapshot that was not found shows of its rows' numbers."""
    if (sought := SnapshotName.within(wanted)) is None:
        return "the state is of an earlier release, and today's files do not begin with its rows"
    if sought != name and sought.files < len(today.names) and today.has_first_of(sought):
        return f"its first {sought.files:,} file(s) are no longer the same"
    return ""
