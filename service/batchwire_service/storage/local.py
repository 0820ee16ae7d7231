"""Files on this machine, and listing a folder or glob of them.

A folder may hold millions, so a file costs one `stat` and no `Path`.
"""

# ruff: noqa: PTH116, PTH207

import os
import stat
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from glob import iglob
from itertools import takewhile
from pathlib import Path

import pyarrow as pa

from batchwire_service.core.errors import DataError, file_errors
from batchwire_service.storage.base import Found, NoSuchPathError, Range, SourceFile, changed
from batchwire_service.storage.names import is_glob, is_ignored


@dataclass(frozen=True, slots=True)
class LocalFile(SourceFile):
    """A file on this machine. Its path is `root + name`.

    Attributes:
        name: The path below `root`. It shares its memory with `relative`, unless that is changed.
        root: The listed folder, with a slash at its end. All of that folder's files share it.
    """

    name: str
    root: str = field(default="", kw_only=True)

    def __str__(self) -> str:
        return self._path

    def __hash__(self) -> int:
        return hash(self.relative)

    @property
    def _path(self) -> str:
        return f"{self.root}{self.name}"

    @property
    def path(self) -> Path:
        return Path(self._path)

    def open(self) -> pa.NativeFile:
        return pa.OSFile(os.fsencode(self._path))

    def read(self, ranges: Sequence[Range]) -> list[pa.Buffer]:
        with file_errors(self), self.open() as file:
            buffers = []
            for start, size in ranges:
                file.seek(start)
                buffers.append(file.read_buffer(size))
            now = os.stat(self._path)
        if (now.st_size, now.st_mtime_ns) != (self.size, self.times[0]):
            raise changed(self)
        return buffers

    def content(self) -> bytes:
        with file_errors(self), self.open() as file:
            return bytes(file.read())

    def mapped(self) -> pa.Buffer:
        with pa.memory_map(os.fsencode(self._path)) as file:
            return file.read_buffer()


def find(path: Path, pattern: str) -> Found:
    """The files of an absolute path or glob, in no order. Errors call it `pattern`."""
    try:
        if path.is_file():
            return Found([_describe(_prefix(path.parent), path.name, path.stat())], "file")
        exists = path.exists()
        names = [""] if exists else glob(path)
        if not names:
            problem = "matches no file" if is_glob(pattern) else "does not exist"
            raise NoSuchPathError(f"{pattern} {problem}. Check the path.")
        walk = _Walk(path if exists else glob_root(path), names)
    except OSError as error:
        raise DataError(f"Cannot read {error.filename or pattern}: {error.strerror}.") from error
    return Found(list(walk.files.values()), "folder" if exists else "glob", walk.others)


def glob_root(path: Path) -> Path:
    """The folders of a glob that come before its first wildcard."""
    return Path(*takewhile(lambda part: not is_glob(part), path.parts))


def glob(path: Path) -> list[str]:
    """The paths that match, from `glob_root`, without hidden ones. The root itself is ""."""
    start = len(_prefix(glob_root(path)))
    names = (match[start:].rstrip("/") for match in iglob(str(path), recursive=True))
    return [name for name in names if not any(map(is_ignored, name.split("/")))]


def as_text(name: str | bytes) -> str:
    """Decodes a name as UTF-8 in any locale, since names become labels and order the rows."""
    if isinstance(name, str) and name.isascii():
        return name
    return os.fsencode(name).decode(errors="surrogateescape")


class _Walk:
    """Finds the files at or under some paths. A folder is visited once, so a link repeats no rows.

    Attributes:
        files: By their paths from the root, since a glob may match both a file and its folder.
        others: The folders and hidden files, as `Found` has them.
    """

    def __init__(self, root: Path, names: Iterable[str]) -> None:
        self.files: dict[str, LocalFile] = {}
        self.others: list[str] = []
        self._root, self._prefix = str(root), _prefix(root)
        self._seen: set[str] = set()
        # The order decides by which of several links a folder is found. Links go last, so that a
        # folder is found under its own name if it can be.
        self._pending = deque(name for *_, name in sorted(self._unfinished(names)))
        while self._pending:
            self._visit(self._pending.popleft())

    def _unfinished(self, names: Iterable[str]) -> Iterable[tuple[bool, list[str], str]]:
        """Adds the plain files among `names`, and yields each other name behind its sort key."""
        for name in names:
            status = os.lstat(self._path(name))
            if stat.S_ISREG(status.st_mode):
                self._add(name, status)
            else:
                yield stat.S_ISLNK(status.st_mode), name.split("/"), name

    def _visit(self, name: str) -> None:
        """Adds a file, or lists a folder. A broken link raises, and a pipe is passed over."""
        path = self._path(name)
        status = os.stat(path)
        if stat.S_ISREG(status.st_mode):
            self._add(name, status)
        elif stat.S_ISDIR(status.st_mode) and (real := os.path.realpath(path)) not in self._seen:
            self._seen.add(real)
            if name:
                self.others.append(as_text(f"{name}/"))
            self._list(path, name and f"{name}/")

    def _list(self, path: str, folder: str) -> None:
        rest = []
        with os.scandir(path) as entries:
            for entry in entries:
                if entry.is_file(follow_symlinks=False) and not is_ignored(entry.name):
                    self._add(folder + entry.name, entry.stat())
                else:
                    is_folder = entry.is_dir(follow_symlinks=False)
                    rest.append((entry.name, entry.is_symlink(), is_folder))
        for name, is_link, is_folder in sorted(rest):
            if is_ignored(name):
                is_folder = is_folder or (is_link and Path(path, name).is_dir())
                self.others.append(folder + name + "/" * is_folder)
            elif is_link:
                self._pending.append(folder + name)
            else:
                self._pending.appendleft(folder + name)

    def _add(self, name: str, status: os.stat_result) -> None:
        if name:
            self.files[name] = _describe(self._prefix, name, status)
        else:
            # `file/**` matches the file itself.
            self.files[name] = replace(_describe("", self._root, status), relative=".")

    def _path(self, name: str) -> str:
        return self._prefix + name if name else self._root


def _prefix(folder: Path) -> str:
    """The text that the paths within a folder begin with."""
    return str(folder / "x")[:-1]


def _describe(root: str, name: str, status: os.stat_result) -> LocalFile:
    # Tools such as `cp -p` restore the modification time, but none can restore the change time.
    times = status.st_mtime_ns, status.st_ctime_ns
    return LocalFile(as_text(name), status.st_size, times, name, root=root)
