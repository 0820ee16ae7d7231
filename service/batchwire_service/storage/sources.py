"""Finding a dataset's files, in the order that numbers its rows."""

import contextlib
import os
import re
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from glob import iglob
from itertools import takewhile
from pathlib import Path, PurePosixPath
from typing import TypeVar

import pyarrow as pa

from batchwire_service.core.concurrency import ordered_map
from batchwire_service.core.errors import DataError, file_errors
from batchwire_service.storage import listing, threads, urls
from batchwire_service.storage.base import Found, Location, Range, SourceFile, changed
from batchwire_service.storage.hub import address
from batchwire_service.storage.names import is_glob, is_ignored
from batchwire_service.storage.retries import Retries
from batchwire_service.storage.s3 import endpoint_of
from batchwire_service.storage.staging import RemoteFile

T = TypeVar("T")

_COMPRESSED = re.compile(r"\.(gz|gzip|zst|zstd|snappy|sz)$", re.IGNORECASE)


@dataclass(frozen=True)
class LocalFile(SourceFile):
    """A file on this machine."""

    path: Path

    def __str__(self) -> str:
        return str(self.path)

    def open(self) -> pa.NativeFile:
        return pa.OSFile(os.fsencode(self.path))

    def read(self, ranges: Sequence[Range]) -> list[pa.Buffer]:
        with file_errors(self), self.open() as file:
            buffers = []
            for start, size in ranges:
                file.seek(start)
                buffers.append(file.read_buffer(size))
            stat = self.path.stat()
        if (stat.st_size, stat.st_mtime_ns) != (self.size, self.times[0]):
            raise changed(self)
        return buffers

    def content(self) -> bytes:
        with file_errors(self), self.open() as file:
            return bytes(file.read())

    def mapped(self) -> pa.Buffer:
        with pa.memory_map(os.fsencode(self.path)) as file:
            return file.read_buffer()


def find(location: Location, stopping: threading.Event) -> Found:
    """The files that a path or URL names, without hidden ones."""
    is_url = urls.scheme(location.path)
    found = listing.find(location, Retries(stopping)) if is_url else _local(location.path)
    return found._replace(files=sorted(found.files, key=lambda file: natural_key(file.relative)))


def children(location: Location, stopping: threading.Event) -> list[str]:
    """The names directly in a folder, with a slash after a folder's. None if it is unreadable."""
    names = []
    with contextlib.suppress(OSError, DataError):
        if urls.scheme(location.path):
            names = listing.children(location, Retries(stopping))
        else:
            with os.scandir(absolute(location.path).encode(errors="surrogateescape")) as entries:
                names = [_as_text(entry.name) + "/" * entry.is_dir() for entry in entries]
    return sorted(name for name in names if not is_ignored(name.rstrip("/")))


def each(work: Callable[[SourceFile], T], files: Sequence[SourceFile]) -> Iterable[T]:
    """Like `map`, but for many files at once if they are remote, where each look is a wait."""
    if not files or isinstance(files[0], LocalFile):
        return map(work, files)
    return ordered_map(threads.tasks, work, files, 2 * threads.TASKS)


def preparing(
    files: Sequence[SourceFile], scratch: Path, tick: Callable[[], None]
) -> contextlib.AbstractContextManager[None]:
    """Within it, remote files are fetched ahead in this order, and may be copied to `scratch`."""
    remote = [file for file in files if isinstance(file, RemoteFile)]
    if not remote:
        return contextlib.nullcontext()
    return remote[0].staging.preparing(remote, scratch, tick)


def local_path(file: SourceFile) -> Path | None:
    """The path of a file on this machine, which a `file://` URL names too."""
    if isinstance(file, RemoteFile):
        return Path(file.path) if urls.scheme(file.remote.url) == "file" else None
    return file.path if isinstance(file, LocalFile) else None


def identity(location: Location) -> str:
    """Where the data is. Two stores may each have a bucket of one name."""
    if urls.scheme(location.path) != "s3":
        return absolute(location.path)
    return f"{location.path.rstrip('/')} at {endpoint_of(location.endpoint) or 'AWS'}"


def _local(pattern: str) -> Found:
    path, others = Path(absolute(pattern)), list[str]()
    try:
        if path.is_file():
            return Found([_describe(path, path.parent)], "file")
        root, matches = (path, [path]) if path.exists() else (_glob_root(path), _glob(path))
        if not matches:
            problem = "matches no file" if is_glob(pattern) else "does not exist"
            raise DataError(f"{pattern} {problem}. Check the path.")
        files = [_describe(file, root) for file in set(_walk(matches, root, others))]
    except OSError as error:
        raise DataError(f"Cannot read {error.filename or pattern}: {error.strerror}.") from error
    return Found(files, "folder" if path.exists() else "glob", others)


def absolute(pattern: str) -> str:
    return pattern if urls.scheme(pattern) else str(Path(pattern).expanduser().absolute())


def exists(pattern: str) -> bool:
    """Whether a path or glob names anything. A URL is taken on trust."""
    return bool(urls.scheme(pattern)) or os.path.lexists(pattern) or bool(_glob(Path(pattern)))


def default_name(pattern: str) -> str:
    if urls.scheme(pattern):
        return _name_in_url(pattern)
    path = Path(os.path.normpath(absolute(pattern)))
    if is_glob(pattern) and not path.exists():
        return _as_text(_glob_root(path).name)
    return _as_text(path.name if path.is_dir() else Path(_COMPRESSED.sub("", path.name)).stem)


def natural_key(relative: str) -> tuple[list[list[str | int]], str]:
    """Sorts folder by folder, with `part-2` before `part-10`. Row numbers depend on this."""
    return [
        [int(piece) if i % 2 else piece for i, piece in enumerate(re.split(r"([0-9]+)", part))]
        for part in relative.split("/")
    ], relative


def _name_in_url(url: str) -> str:
    """A URL's default name. A suffix that begins with a letter is taken for a file's."""
    if (place := address.parse(url)) and (not place.path or is_glob(place.path.split("/")[0])):
        return place.repository.partition("/")[2]
    parts = url.partition("://")[2].split("/")
    plain = list(takewhile(lambda part: not is_glob(part), parts))
    name = PurePosixPath(*plain).name
    if plain != parts or len(parts) == 1 or not parts[-1]:
        return name
    return re.sub(r"(?<=.)\.[A-Za-z]\w*$", "", _COMPRESSED.sub("", name))


def _glob_root(path: Path) -> Path:
    return Path(*takewhile(lambda part: not is_glob(part), path.parts))


def _glob(path: Path) -> list[Path]:
    root = _glob_root(path)
    matches = map(Path, iglob(str(path), recursive=True))  # noqa: PTH207 (the root is absolute)
    return [match for match in matches if not any(map(is_ignored, match.relative_to(root).parts))]


def _walk(paths: list[Path], root: Path, others: list[str]) -> Iterator[Path]:
    """Yields the files under `paths`. A folder is visited once, so a link repeats no rows.

    Folders and hidden files are added to `others`.
    """
    seen: set[Path] = set()
    pending = deque(sorted(paths, key=lambda path: (path.is_symlink(), path)))
    while pending:
        path = pending.popleft()
        if not path.is_dir():
            # Opening a pipe would hang. A broken link is kept, to be reported.
            if path.is_file() or not path.exists():
                yield path
        elif (real := path.resolve()) not in seen:
            seen.add(real)
            if path != root:
                others.append(_as_text(f"{path.relative_to(root).as_posix()}/"))
            for child in sorted(path.iterdir()):
                if is_ignored(child.name):
                    others.append(child.relative_to(root).as_posix() + "/" * child.is_dir())
                else:
                    # Links go last, so that a folder is found under its own name if it can be.
                    pending.append(child) if child.is_symlink() else pending.appendleft(child)


def _as_text(name: str | bytes) -> str:
    """Decodes a name as UTF-8 in any locale, since names become labels and order the rows."""
    return os.fsencode(name).decode(errors="surrogateescape")


def _describe(path: Path, root: Path) -> SourceFile:
    stat = path.stat()
    relative = _as_text(path.relative_to(root).as_posix())
    # Tools such as `cp -p` restore the modification time, but none can restore the change time.
    return LocalFile(relative, stat.st_size, (stat.st_mtime_ns, stat.st_ctime_ns), path)
