"""A repository at one commit, as a filesystem. What a commit holds never changes."""

import threading
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any
from weakref import WeakKeyDictionary

import pyarrow as pa
from pyarrow.fs import FileInfo, FileType

from batchwire_service.core.errors import DataError, UnreachableError, needs_extra
from batchwire_service.storage.base import Location
from batchwire_service.storage.hub import address, card
from batchwire_service.storage.remote import Opened, Remote
from batchwire_service.storage.retries import Retries

# By a server's stop event, so that it reads one commit however often it looks at a revision.
_commits: WeakKeyDictionary[threading.Event, dict[tuple[str, str], str]] = WeakKeyDictionary()

_MAX_NAMED = 8


class Hub(Remote):
    """A dataset repository on the Hub. Its paths are whole URLs, and are not percent-decoded.

    Attributes:
        top: The URL of the repository's root.
        revision: What was asked for. `version` is its commit.
    """

    resolution_ns = 1
    keeps_handles = True
    decodes_urls = False
    version: str

    def __init__(self, location: Location, retries: Retries) -> None:
        self.url = self.root = location.path.rstrip("/")
        self.retries = retries
        place, self.revision = address.with_revision(self.url, location.version)
        self.top, self._path = place.top, place.path
        with needs_extra("hub", self.url):
            from batchwire_service.storage.hub.client import Client
        self._client = Client(place.repository, self.revision)
        known, key = _commits.setdefault(retries.stopping, {}), (place.repository, self.revision)
        if key not in known:
            known.setdefault(key, retries.run(partial(self._client.commit, self.url)))
        self.version = known[key]
        self._infos = {self.top: FileInfo(self.top, FileType.Directory)}

    def url_of(self, path: str) -> str:
        return path

    def inner(self, path: str) -> str:
        """Turns a URL into a path from the repository's root."""
        return path.removeprefix(self.top).lstrip("/")

    def target(self) -> str:
        """The file or folder to list. If the URL names a configuration, its files' folder."""
        if self.retries.run(partial(self.info, self.root)).is_file:
            return self.root
        named = [config for config in self._card if config.name == self._path]
        return f"{self.top}/{named[0].folder}".rstrip("/") if named else self.root

    def configs(self) -> list[card.Config]:
        """The configuration that the URL names, or else those whose files all lie under the URL."""
        named = [config for config in self._card if config.name == self._path]
        prefix = f"{self._path}/".lstrip("/")
        return named or [c for c in self._card if f"{c.folder}/".startswith(prefix)]

    def info(self, path: str) -> FileInfo:
        if path not in self._infos:
            self._learn(self._client.entries(path, self.version, [self.inner(path)]))
        return self._infos.setdefault(path, FileInfo(path, FileType.NotFound))

    def children(self, path: str, *, recursive: bool) -> list[FileInfo]:
        """Lists a folder. Each page is retried by itself."""
        found: list[FileInfo] = []
        is_folder = self.retries.run(partial(self.info, path)).type == FileType.Directory
        query = f"recursive={str(recursive).lower()}" if is_folder else ""
        while query:
            request = partial(self._client.page, path, self.version, self.inner(path), query)
            entries, query = self.retries.run(request)
            found += self._learn(entries)
        return found

    def open(self, path: str) -> Opened:
        """Gives an empty handle and the listed size. It makes no request, as commits are fixed."""
        return Opened(pa.BufferReader(b""), self._infos[path].size, 0, None)

    def read_into(self, target: memoryview, handle: pa.NativeFile, path: str, start: int) -> int:
        return self._client.read_into(path, self.version, self.inner(path), start, target.cast("B"))

    def missing(self, url: str) -> DataError:
        names = [config.name for config in self._card]
        others = f" Its configurations are {listed(names)}." if names else ""
        return DataError(f"{url} does not exist at commit {self.version}. Check the path.{others}")

    @cached_property
    def _card(self) -> list[card.Config]:
        """The configurations that the repository's card declares."""
        request = partial(self._client.entries, self.url, self.version, card.FILES)
        infos = self._learn(self.retries.run(request))
        contents = {
            info.base_name: self.retries.run(partial(self._content, info))
            for info in infos
            if info.size
        }
        return card.configs(contents, self.top)

    def _content(self, info: FileInfo) -> bytes:
        content = bytearray(info.size)
        if self.read_into(memoryview(content), None, info.path, 0) < info.size:
            raise UnreachableError(f"Cannot read {info.path}: its bytes came short. Check the Hub.")
        return bytes(content)

    def _learn(self, entries: Sequence[dict[str, Any]]) -> list[FileInfo]:
        """Converts the Hub's entries to `FileInfo`s, and remembers them for `info` and `open`."""
        infos = [
            FileInfo(f"{self.top}/{entry['path']}", FileType.File, size=entry["size"])
            if entry["type"] == "file"
            else FileInfo(f"{self.top}/{entry['path']}", FileType.Directory)
            for entry in entries
        ]
        self._infos.update((info.path, info) for info in infos)
        return infos


def listed(names: Sequence[str]) -> str:
    """The first few names and a count of the rest, for a message."""
    more = f" and {len(names) - _MAX_NAMED:,} more" if len(names) > _MAX_NAMED else ""
    return ", ".join(names[:_MAX_NAMED]) + more
