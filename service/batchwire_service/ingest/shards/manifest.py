"""`Manifest`: what one shard knows of its rows, and every other needs to know.

Shards never talk to each other. A client collects the manifests without reading them, and hands
all of them to each shard. A manifest names no path of its machine, so replicas have equal ones.
"""

import base64
import json
from collections.abc import Iterable
from typing import Any, Self

import pyarrow as pa
import xxhash
from pydantic import BaseModel, ConfigDict

from batchwire_service.cache.rows import schema_in
from batchwire_service.cache.writer import Observed
from batchwire_service.config.dataset import DatasetSettings
from batchwire_service.ingest.series import Member
from batchwire_service.ingest.shards.digest import Digest
from batchwire_service.readers.evidence import Evidence
from batchwire_service.storage.base import SourceFile

# Raise it when shards of two releases could no longer serve one dataset together.
VERSION = 1

# These may differ between machines, and change no row. A tokenizer counts by its content.
_LOCAL: dict[str, Any] = {
    **dict.fromkeys(["path", "endpoint", "virtual_hosted", "version"], True),
    **dict.fromkeys(["transform_workers", "transform_processes"], True),
    **dict.fromkeys(["max_row_size", "max_decompressed_size"], True),
    "tokenize": {"tokenizer", "chat_template"},
}


class Manifest(BaseModel):
    """One shard's part of one split. What it says of columns holds for all of the shard's splits.

    Attributes:
        listing: A hash of the whole dataset's files, of which this shard has `files`.
        tokenizer: A hash of the tokenizer and its templates.
        settings: Equal on shards that make the same rows of the same files. It is not cached.
        file_schemas: Each schema that some file has, with the name of the first such file.
        read: The schema that holds all of those.
        declared: The columns as they are cached, each with what its reader knew of it.
        stats: The same columns, with their stats.
        observed: What each of them holds.
        encoded: The columns whose values were turned into classes, and whose nulls into -1.
        learned: The columns whose classes are the values that this shard happens to have.
        members: The files whose columns must fit those of the other shards' files.
    """

    model_config = ConfigDict(frozen=True)

    version: int = VERSION
    listing: str
    files: int
    all_files: int
    tokenizer: str
    settings: str = ""
    rows: int
    skipped: int
    digest: Digest
    file_schemas: dict[str, str]
    read: str
    declared: str
    stats: str
    observed: list[Observed]
    encoded: list[str]
    learned: list[str]
    evidence: Evidence
    members: list[Member] = []

    @property
    def content(self) -> str:
        """A hash of the shard's rows, which is equal on its replicas."""
        known = [[field.name, str(field.metadata)] for field in schema_in(self.stats)]
        return digest_of([self.rows, self.digest, known])

    def served_with(self, settings: DatasetSettings) -> Self:
        given = settings.model_dump(mode="json", exclude=_LOCAL, exclude_defaults=True)
        return self.model_copy(update={"settings": digest_of([given, self.tokenizer])})


def by_schema(schemas: Iterable[tuple[pa.Schema, SourceFile]]) -> dict[str, str]:
    found: dict[str, str] = {}
    for schema, file in schemas:
        found.setdefault(encoded(schema), file.relative.encode(errors="replace").decode())
    return found


def encoded(schema: pa.Schema) -> str:
    return base64.b64encode(schema.serialize()).decode()


def digest_of(value: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())
