"""Finding a dataset's files, in the order that numbers its rows."""

import os
import re
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from glob import iglob
from itertools import takewhile
from pathlib import Path
from typing import Literal

import pyarrow as pa

from batchwire_service.errors import DataError, blaming

_COMPRESSED = re.compile(r"\.(gz|gzip|zst|zstd|snappy|sz)$", re.IGNORECASE)


@dataclass(frozen=True)
class SourceFile:
    path: Path
    relative: str
    size: int
    # Tools such as `cp -p` restore the modification time, but none can restore the change time.
    times: tuple[int, int]

    def __str__(self) -> str:
        return str(self.path)

    def open(self) -> pa.NativeFile:
        return pa.OSFile(os.fsencode(self.path))

    def read(self, ranges: Sequence[tuple[int, int]]) -> list[pa.Buffer]:
        """The bytes at each (start, size), all from the file as it was when it was found."""
        with blaming(self), self.open() as file:
            buffers = []
            for start, size in ranges:
                file.seek(start)
                buffers.append(file.read_buffer(size))
            stat = os.fstat(file.fileno())
        if (stat.st_size, stat.st_mtime_ns) != (self.size, self.times[0]):
            raise DataError(f"{self} changed while it was read. Start the server again.")
        return buffers

    def mapped(self) -> pa.Buffer:
        with pa.memory_map(os.fsencode(self.path)) as file:
            return file.read_buffer()


def find(pattern: str) -> tuple[list[SourceFile], Literal["file", "folder", "glob"]]:
    """The files that a path names, without hidden ones, and what kind of path it is."""
    path = Path(absolute(pattern))
    try:
        if path.is_file():
            return [_describe(path, path.parent)], "file"
        root, matches = (path, [path]) if path.exists() else (_glob_root(path), _glob(path))
        if not matches:
            problem = "matches no file" if _is_glob(pattern) else "does not exist"
            raise DataError(f"{pattern} {problem}. Check the path.")
        files = [_describe(file, root) for file in set(_walk(matches))]
    except OSError as error:
        raise DataError(f"Cannot read {error.filename or pattern}: {error.strerror}.") from error
    files.sort(key=lambda file: natural_key(file.relative))
    return files, "folder" if path.exists() else "glob"


def absolute(pattern: str) -> str:
    return str(Path(pattern).expanduser().absolute())


def exists(pattern: str) -> bool:
    return os.path.lexists(pattern) or bool(_glob(Path(pattern)))


def default_name(pattern: str) -> str:
    path = Path(os.path.normpath(absolute(pattern)))
    if _is_glob(pattern) and not path.exists():
        return _glob_root(path).name
    return path.name if path.is_dir() else Path(_COMPRESSED.sub("", path.name)).stem


def natural_key(relative: str) -> tuple[list[list[str | int]], str]:
    """Sorts folder by folder, with `part-2` before `part-10`. Row numbers depend on this."""
    return [
        [int(piece) if i % 2 else piece for i, piece in enumerate(re.split(r"([0-9]+)", part))]
        for part in relative.split("/")
    ], relative


def is_ignored(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "__pycache__")


def _is_glob(text: str) -> bool:
    return any(character in text for character in "*?[")


def _glob_root(path: Path) -> Path:
    return Path(*takewhile(lambda part: not _is_glob(part), path.parts))


def _glob(path: Path) -> list[Path]:
    root = _glob_root(path)
    matches = map(Path, iglob(str(path), recursive=True))  # noqa: PTH207 (the root is absolute)
    return [match for match in matches if not any(map(is_ignored, match.relative_to(root).parts))]


def _walk(paths: list[Path]) -> Iterator[Path]:
    """Each folder is visited once, so that a link to one does not repeat its rows."""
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
            for child in sorted(path.iterdir()):
                if not is_ignored(child.name):
                    # Links go last, so that a folder is found under its own name if it can be.
                    pending.append(child) if child.is_symlink() else pending.appendleft(child)


def _describe(path: Path, root: Path) -> SourceFile:
    stat = path.stat()
    relative = path.relative_to(root).as_posix()
    return SourceFile(path, relative, stat.st_size, (stat.st_mtime_ns, stat.st_ctime_ns))
