"""A shard's dataset as part of the whole, which it becomes once a client brings all manifests.

The result is kept under a hash of the manifests, by which Reads name it. It is only a cache: a
shard that has restarted asks for them again.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import cast

import pyarrow as pa
from pydantic import TypeAdapter, ValidationError

from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto import manifests as packing
from batchwire_proto.errors import OptionError
from batchwire_service.cache.rows import CachedRows
from batchwire_service.config.dataset import DatasetSettings
from batchwire_service.config.shard import Shard
from batchwire_service.core.errors import DataError, NotReadyError, PreparingError
from batchwire_service.datasets.dataset import ServedDataset
from batchwire_service.ingest.shards.manifest import VERSION, Manifest
from batchwire_service.tables.base import Table
from batchwire_service.tables.shards import merging
from batchwire_service.tables.shards.conformed import ConformedRows

# Several are in use only while the other shards are given new data.
_KEPT = 4

_joining = ThreadPoolExecutor(2, "batchwire-join")


class ShardPart:
    """One shard's part of one dataset.

    Args:
        serve: Builds the stages anew, for a table whose columns are not those of `own`.
        versions: The `places` and `versions` of the files, as this shard listed them.

    Attributes:
        described: What clients are told of it.
    """

    def __init__(
        self,
        name: str,
        shard: Shard,
        own: ServedDataset,
        settings: DatasetSettings,
        serve: Callable[[Table], ServedDataset],
        versions: pb.Shard,
    ) -> None:
        self._name, self._shard, self._own = name, shard, own
        self._settings, self._serve = settings, serve
        self._stored = cast(CachedRows, own.table.stored)
        self._manifest = manifest = Manifest(**self._stored.notes["manifest"]).served_with(settings)
        self.manifest = manifest.model_dump_json().encode()
        self.described = pb.Shard(
            index=shard.number,
            count=shard.total,
            files=manifest.files,
            all_files=manifest.all_files,
            stored_rows=manifest.rows,
            listing=manifest.listing,
            settings=manifest.settings,
            content=manifest.content,
            places=versions.places,
            versions=versions.versions,
        )
        self._joined: OrderedDict[bytes, Future[ServedDataset]] = OrderedDict()
        self._lock = threading.Lock()

    def joined(self, asked: pb.ShardRequest, wait: float) -> ServedDataset:
        """This part under the whole dataset's columns. Raises `PreparingError` until it is made."""
        key = packing.key(asked.manifests) if asked.manifests else asked.key
        with self._lock:
            if key not in self._joined:
                if not asked.manifests:
                    raise NotReadyError("This shard has yet to hear of the others.")
                self._joined[key] = _joining.submit(self._join, asked.manifests)
                while len(self._joined) > _KEPT:
                    self._joined.popitem(last=False)
            self._joined.move_to_end(key)
            future = self._joined[key]
        try:
            return future.result(wait)
        except TimeoutError:
            raise PreparingError(self._name, 0.99) from None
        except Exception:
            # What it lacked, such as memory, may be there next time.
            with self._lock:
                self._joined.pop(key, None)
            raise

    def _join(self, packed: bytes) -> ServedDataset:
        manifests = self._checked(packed)
        schema, stored = merging.merged_schema(manifests, self._settings), self._stored
        if pack := self._settings.pack:
            merging.refuse_other_tokens(
                stored.schema, schema, [pack.column, *stored.notes["carried"]]
            )
        first = sum(each.rows for each in manifests[: self._shard.number])
        rows = ConformedRows(stored, schema, first)
        rows.check()
        table = self._own.table.over(rows, merging.content_of(manifests, schema))
        is_alike = table.schema.equals(self._own.table.schema, check_metadata=True)
        return self._own.over(table, (self._own if is_alike else self._serve(table)).stages)

    def _checked(self, packed: bytes) -> list[Manifest]:
        try:
            manifests = list(map(TypeAdapter(Manifest).validate_json, packing.unpack(packed)))
        except (ValidationError, ValueError, OSError, pa.ArrowException):
            manifests = []
        if {each.version for each in manifests} != {VERSION}:
            raise OptionError(
                f"Shard {self._shard} cannot read the others' manifests. Run one release on all."
            )
        ours = manifests[self._shard.number : self._shard.number + 1]
        if len(manifests) != self._shard.total or ours[0].content != self._manifest.content:
            raise DataError(
                f"Dataset {self._name!r} on shard {self._shard} is now different data, or another "
                "part of it. Serve the same files with the same --shard, or make a new Dataset."
            )
        if ours[0].listing != self._manifest.listing:
            raise DataError(
                f"Shard {self._shard} now lists other files for {self._name!r} than the others "
                "did. Restart all shards on the same files, and make a new Dataset."
            )
        if ours[0].settings != self._manifest.settings:
            raise DataError(
                f"Shard {self._shard} now has other settings for {self._name!r} than the others "
                "did. Give all of them the same, and make a new Dataset if those have changed."
            )
        return manifests
