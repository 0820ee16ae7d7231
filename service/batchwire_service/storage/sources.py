"""Finding a dataset's files, in the order that numbers its rows."""

import contextlib
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import takewhile
from pathlib import Path, PurePosixPath
from typing import TypeVar

from batchwire_service.core.concurrency import ordered_map
from batchwire_service.core.errors import DataError
from batchwire_service.storage import listing, local, threads, urls
from batchwire_service.storage.base import Found, Location, SourceFile
from batchwire_service.storage.hub import address
from batchwire_service.storage.local import LocalFile
from batchwire_service.storage.names import is_glob, is_ignored
from batchwire_service.storage.retries import Retries
from batchwire_service.storage.s3 import endpoint_of
from batchwire_service.storage.staging import ObjectStaging, RemoteFile

T = TypeVar("T")

_COMPRESSED = re.compile(r"\.(gz|gzip|zst|zstd|snappy|sz)$", re.IGNORECASE)
_NUMBER = re.compile("[0-9]+")


def find(location: Location, stopping: threading.Event) -> Found:
    """The files that a path or URL names, without hidden ones."""
    if urls.scheme(location.path):
        found = listing.find(location, Retries(stopping))
    else:
        found = local.find(Path(absolute(location.path)), location.path)
    return found._replace(files=sorted(found.files, key=lambda file: natural_key(file.relative)))


def children(location: Location, stopping: threading.Event) -> list[str]:
    """The names directly in a folder. A subfolder's ends in a slash. Empty if it is unreadable."""
    names = []
    with contextlib.suppress(OSError, DataError):
        if urls.scheme(location.path):
            names = listing.children(location, Retries(stopping))
        else:
            with os.scandir(absolute(location.path).encode(errors="surrogateescape")) as entries:
                names = [local.as_text(entry.name) + "/" * entry.is_dir() for entry in entries]
    return sorted(name for name in names if not is_ignored(name.rstrip("/")))


def each(work: Callable[[SourceFile], T], files: Sequence[SourceFile]) -> Iterable[T]:
    """Applies `work` to each file, in order. Remote files are worked on many at a time."""
    if not files or isinstance(files[0], LocalFile):
        return map(work, files)
    return ordered_map(threads.tasks, work, files, 2 * threads.TASKS)


@contextlib.contextmanager
def preparing(
    files: Sequence[SourceFile], scratch: Path, tick: Callable[[], None]
) -> Iterator[None]:
    """A context in which the remote ones among `files` have an `ObjectStaging` of their own."""
    remote = [file for file in files if isinstance(file, RemoteFile)]
    staging = ObjectStaging(remote, scratch, tick)
    for file in remote:
        file.stagings[file] = staging
    try:
        yield
    finally:
        for file in remote:
            file.stagings.pop(file, None)
        staging.close()


def are_local(files: Iterable[SourceFile]) -> bool:
    """Whether any process on this machine could read these files, given their pickles."""
    return all(isinstance(file, LocalFile) for file in files)


def local_path(file: SourceFile) -> Path | None:
    """The path of a local file, also one named by a `file://` URL. None for a file in a store."""
    if isinstance(file, RemoteFile):
        return Path(file.path) if urls.scheme(file.remote.url) == "file" else None
    return file.path if isinstance(file, LocalFile) else None


def identity(location: Location) -> str:
    """The absolute path or URL of the data. For S3 it has the endpoint, as bucket names repeat."""
    if urls.scheme(location.path) != "s3":
        return absolute(location.path)
    return f"{location.path.rstrip('/')} at {endpoint_of(location.endpoint) or 'AWS'}"


def absolute(pattern: str) -> str:
    return pattern if urls.scheme(pattern) else str(Path(pattern).expanduser().absolute())


def exists(pattern: str) -> bool:
    """Whether a path or glob names anything. A URL is not checked, and counts as existing."""
    return bool(urls.scheme(pattern)) or os.path.lexists(pattern) or bool(local.glob(Path(pattern)))


def default_name(pattern: str) -> str:
    """The name of a dataset that was given none: that of its folder, or its file's stem."""
    if urls.scheme(pattern):
        return _name_in_url(pattern)
    path = Path(os.path.normpath(absolute(pattern)))
    if is_glob(pattern) and not path.exists():
        return local.as_text(local.glob_root(path).name)
    return local.as_text(path.name if path.is_dir() else Path(_COMPRESSED.sub("", path.name)).stem)


def natural_key(relative: str) -> str:
    """Sorts folder by folder, with `part-2` before `part-10`. Row numbers depend on this.

    The key is one string, which is small and quick to compare. Its marks sort before every
    character: first the path's end, then a folder's, then a number, which is led by its length.
    The path itself comes last, to order `01` and `1`.
    """
    marked = relative.replace("\0", "\0\3").replace("/", "\0\1")
    return f"{_NUMBER.sub(_marked_number, marked)}\0\0{relative}"


def _marked_number(match: re.Match[str]) -> str:
    digits = match[0].lstrip("0")
    return f"\0\2{chr(len(digits))}{digits}"


def _name_in_url(url: str) -> str:
    """The default name for a URL: its last part before any wildcard, less a file's suffix.

    A URL does not show whether it is a file, so only a suffix that begins with a letter is removed.
    """
    if (place := address.parse(url)) and (not place.path or is_glob(place.path.split("/")[0])):
        return place.repository.partition("/")[2]
    parts = url.partition("://")[2].split("/")
    plain = list(takewhile(lambda part: not is_glob(part), parts))
    name = PurePosixPath(*plain).name
    if plain != parts or len(parts) == 1 or not parts[-1]:
        return name
    return re.sub(r"(?<=.)\.[A-Za-z]\w*$", "", _COMPRESSED.sub("", name))
