"""Watching rows go into the cache, to write a shard's manifests."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from batchwire_service.cache.writer import TableWriter
from batchwire_service.ingest.column_settings import ColumnSettings
from batchwire_service.ingest.layouts.base import DatasetFiles
from batchwire_service.ingest.scan import Scan
from batchwire_service.ingest.series import Member
from batchwire_service.ingest.shards import division, manifest
from batchwire_service.ingest.shards.digest import ContentHasher
from batchwire_service.ingest.shards.manifest import Manifest
from batchwire_service.ingest.tokenizer import Tokenizer
from batchwire_service.readers.base import Reader
from batchwire_service.readers.evidence import Evidence


class Columns(NamedTuple):
    """What preparing has learned of the columns, in all splits."""

    scan: Scan
    declared: pa.Schema
    shaping: ColumnSettings
    writers: Sequence[TableWriter]
    evidence: Evidence
    members: list[Member]


class IngestRecorder:
    """Watches each split, chunk and part go into the cache. This base class keeps nothing."""

    def begin(self, split: str, reader: Reader) -> None:
        pass

    def add(self, arrays: Mapping[str, pa.Array]) -> None:
        pass

    def end_part(self, rows: int) -> None:
        """Marks the end of a part. `rows` is how many the split has so far."""

    def notes(self, split: str, layout: Mapping[str, Any], columns: Columns) -> dict[str, object]:
        """What to cache with a split, given what its writer has made of it."""
        return {}


class ShardRecord(IngestRecorder):
    """Notes a `manifest`, and in `part_ends` where the rows of each file end."""

    def __init__(self, whole: DatasetFiles, own: DatasetFiles, tokenizer: Tokenizer | None) -> None:
        self._whole, self._own, self._listing = whole, own, division.listing_digest(whole)
        self._tokenizer = manifest.digest_of(tokenizer and tokenizer.stamp())
        self._splits: dict[str, tuple[ContentHasher, list[int]]] = {}

    def begin(self, split: str, reader: Reader) -> None:
        self._hasher, self._ends = ContentHasher(rows_are_files=reader.rows_are_files), list[int]()
        self._splits[split] = self._hasher, self._ends

    def add(self, arrays: Mapping[str, pa.Array]) -> None:
        self._hasher.add(arrays)

    def end_part(self, rows: int) -> None:
        self._hasher.end_file()
        self._ends.append(rows)

    def notes(self, split: str, layout: Mapping[str, Any], columns: Columns) -> dict[str, object]:
        hasher, ends = self._splits[split]
        made = Manifest(
            listing=self._listing,
            files=len(self._own.splits[split]),
            all_files=division.count(self._whole, split),
            tokenizer=self._tokenizer,
            rows=layout["rows"],
            skipped=layout["skipped"],
            digest=hasher.digest,
            file_schemas=manifest.by_schema(columns.scan.file_schemas),
            read=manifest.encoded(columns.scan.schema),
            declared=manifest.encoded(columns.declared),
            stats=layout["served"],
            observed=TableWriter.observed(columns.writers),
            encoded=list(columns.shaping.encoders),
            learned=columns.shaping.unlearned,
            evidence=columns.evidence,
            members=columns.members,
        )
        return {"manifest": made.model_dump(mode="json"), "part_ends": ends}
