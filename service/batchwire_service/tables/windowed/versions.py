"""Noticing that a streamed file's content has changed although its size and footer have not.

The fingerprint covers only the size and footer, so that copies agree without being read. The cache
folder therefore keeps a record of each file's content, which is checked at every start and every
read. For an object the record is its ETag. For a local file it is a hash, which is worked out again
only when the file's change time has moved. No program can restore that time.
"""

import contextlib
import json
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import xxhash

from batchwire_proto.code_identity import FILES, CodeIdentity
from batchwire_service.cache import private
from batchwire_service.core.concurrency import ordered_map
from batchwire_service.core.errors import DataError, file_errors
from batchwire_service.readers.parquet_fetch import range_of
from batchwire_service.storage import sources
from batchwire_service.storage.base import Range, SourceFile, changed
from batchwire_service.storage.objects import RemoteObject, pieces
from batchwire_service.tables.windowed.footers import Footer, Footers

# A dataset up to this size is hashed whole. Of a larger one, samples of about as much are.
_HASHED_BYTES = 256 * 2**20
_LEAST_SAMPLE, _LEAST_PIECE, _MOST_PIECES = 2**16, 2**12, 1024
_THREADS = 8
_SCHEME = 1


class _SeenFile(NamedTuple):
    """The record of one file, as it was last seen.

    Attributes:
        footer: The hash of its footer.
        hashed: For a local file, about how many of its bytes were hashed.
        content: The hash of those bytes, or an object's ETag. Empty in a store without ETags.
    """

    size: int
    footer: str
    changed_ns: int
    hashed: int
    content: str


class FileVersions:
    """Checks one dataset's files against the record of their content, which is kept at `path`."""

    def __init__(self, path: Path, footers: Footers) -> None:
        self._path, self._footers = path, footers
        self._records: dict[str, _SeenFile] = {}
        self._stats: dict[str, os.stat_result] = {}
        with contextlib.suppress(OSError, ValueError, TypeError):
            stored = dict(json.loads(path.read_bytes()))
            self._records = {name: _SeenFile(*fields) for name, fields in stored.items()}

    def record(self, read: Sequence[Footer], tick: Callable[[], None]) -> None:
        """Adds new files to the record, and raises for a known file whose content has changed."""
        share = _HASHED_BYTES / max(1, sum(footer.file.size for footer in read))
        before = dict(self._records)
        with ThreadPoolExecutor(_THREADS, "batchwire-hash") as pool:
            for _ in ordered_map(pool, lambda footer: self._record(footer, share), read, _THREADS):
                tick()
        if self._records != before:
            private.write(self._path, json.dumps(self._records).encode())

    def identity(self, own: Sequence[Footer]) -> CodeIdentity:
        """A hash of some files' content, which loader states hold and replicas are compared by.

        Two identities are compared only if they were made the same way: from equal samples, or from
        one store's ETags. Raise `_SCHEME` if the samples or their hash change.
        """
        records = [self._records[footer.file.relative] for footer in own]
        scheme = [_SCHEME, *(r.hashed or str(f.file) for r, f in zip(records, own, strict=True))]
        digests = map(json.dumps, (scheme, [record.content for record in records]))
        how, content = (xxhash.xxh3_64_hexdigest(text.encode()) for text in digests)
        return CodeIdentity(FILES, how, content, "")

    def read(self, footer: Footer, ranges: Sequence[Range]) -> list[pa.Buffer]:
        """Reads ranges of a file, and raises if the file no longer has the recorded content."""
        file = footer.file
        buffers = file.read(ranges)
        if (new := _stat(file)) is None:
            return buffers
        old, record = self._stats[file.relative], self._records[file.relative]
        if new.st_ctime_ns == old.st_ctime_ns:
            return buffers
        # A sample is no proof, so it is trusted only beside another cause of the new change time.
        is_explained = new.st_ino == old.st_ino and _attributes(new) != _attributes(old)
        can_tell = is_explained or record.hashed >= file.size
        if not can_tell or self._hash(footer, record.hashed) != record.content:
            raise changed(file)
        self._stats[file.relative] = new
        return self.read(footer, ranges)

    def _record(self, footer: Footer, share: float) -> None:
        """Checks and records one file. `share` is the part of a new local file to hash."""
        file, old = footer.file, self._records.get(footer.file.relative)
        if old and (old.size, old.footer) != (file.size, footer.digest):
            # The fingerprint tells these two apart.
            old = None
        if stat := _stat(file):
            if file.times[1:] not in ((), (stat.st_ctime_ns,)):
                raise changed(file)
            self._stats[file.relative] = stat
            if old and old.changed_ns == stat.st_ctime_ns:
                return
            hashed = old.hashed if old else max(_LEAST_SAMPLE, int(share * file.size))
            changed_ns, content = stat.st_ctime_ns, self._hash(footer, hashed)
        else:
            changed_ns, hashed = 0, 0
            content = file.etag if isinstance(file, RemoteObject) else ""
        if old and old.content != content:
            raise DataError(
                f"{file} has changed since it was last served, but its size and footer have not, "
                "so a saved state would resume on other rows. Put the old file back, or give the "
                "new one another name. If no run will resume, or the bytes are the same, delete "
                f"{self._path} instead."
            )
        self._records[file.relative] = _SeenFile(
            file.size, footer.digest, changed_ns, hashed, content
        )

    def _hash(self, footer: Footer, hashed: int) -> str:
        """The hash of a local file: of all of it, or of a sample of about `hashed` bytes."""
        file, digest = footer.file, xxhash.xxh3_128()
        ranges = [(0, file.size)] if hashed >= file.size else self._sample(footer, hashed)
        with file_errors(file), (sources.local_path(file) or Path()).open("rb") as opened:
            for start, size in pieces(ranges):
                digest.update(os.pread(opened.fileno(), size, start))
        return digest.hexdigest()

    def _sample(self, footer: Footer, total: int) -> list[Range]:
        """The ranges to hash in a large file, about `total` bytes in all.

        They are the middles of column chunks, spread over the columns so that narrow ones count.
        """
        metadata = self._footers.metadata(footer)
        chunks = metadata.num_columns * metadata.num_row_groups
        count, ranges = min(chunks, total // _LEAST_PIECE, _MOST_PIECES), []
        for index in range(count):
            column, group = divmod(index * chunks // count, metadata.num_row_groups)
            start, size = range_of(metadata.row_group(group).column(column), footer.file.size)
            taken = min(size, total // count)
            ranges.append((start + (size - taken) // 2, taken))
        return ranges


def _stat(file: SourceFile) -> os.stat_result | None:
    """The `stat` of a local file. None for an object in a store, which checks its own version."""
    with file_errors(file):
        path = sources.local_path(file)
        return path.stat() if path else None


def _attributes(stat: os.stat_result) -> tuple[int, ...]:
    return stat.st_mode, stat.st_uid, stat.st_gid, stat.st_nlink
