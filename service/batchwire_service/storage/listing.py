"""Listing the objects that a URL names: one, all under a prefix, or those that match a glob."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import partial
from itertools import takewhile
from urllib.parse import unquote

from pyarrow.fs import FileInfo, FileType

from batchwire_service.core.concurrency import ordered_map
from batchwire_service.storage import threads, urls
from batchwire_service.storage.base import Found, Location, NoSuchPathError
from batchwire_service.storage.gcs import Gcs
from batchwire_service.storage.hub import address
from batchwire_service.storage.hub.remote import Hub
from batchwire_service.storage.names import PathKind, is_glob, is_ignored
from batchwire_service.storage.remote import Remote
from batchwire_service.storage.retries import Retries
from batchwire_service.storage.s3 import S3
from batchwire_service.storage.staging import ObjectStaging, RemoteFile, Stagings


def find(location: Location, retries: Retries) -> Found:
    """The files that a URL names, in no order, without hidden files and folder markers."""
    url = location.path
    parts = url.rstrip("/").split("/")
    plain = list(takewhile(lambda part: not is_glob(part), parts))
    remote = _connect(location._replace(path="/".join(plain)), retries)
    pattern = parts[len(plain) :]
    if remote.decodes_urls:
        pattern = list(map(unquote, pattern))
    # As on disk, a name that exists is no glob, whatever characters it has.
    root = "/".join([remote.root, *pattern]) if pattern else remote.target()
    named = retries.run(partial(remote.info, root))
    kind: PathKind = "folder"
    if named.type == FileType.NotFound and pattern:
        kind, root, infos = "glob", remote.root, _glob(remote, pattern)
    elif named.type == FileType.NotFound:
        raise remote.missing(url)
    elif not named.is_file:
        infos = _children(remote, root, recursive=True)
    # Some tools mark a folder with an empty object of its name.
    elif named.size or not (remote.marks_folders and (infos := _children(remote, root))):
        kind, root, infos = "file", root.rpartition("/")[0], [named]

    stagings: Stagings = {None: ObjectStaging()}
    folders = {info.path.rpartition("/")[0] for info in infos}
    files, others = [], []
    for info in infos:
        relative = info.path.removeprefix(f"{root}/")
        is_marker = not info.size and (info.path in folders or relative.endswith("_$folder$"))
        is_clutter = is_marker or any(map(is_ignored, relative.split("/")))
        if info.is_file and (kind == "file" or not is_clutter):
            times = (info.mtime_ns or 0,)
            files.append(RemoteFile(relative, info.size, times, info.path, remote, stagings))
        else:
            others.append(relative + "/" * (is_marker or not info.is_file))
    if kind == "glob" and not files:
        if retries.run(partial(remote.info, root)).type == FileType.NotFound:
            raise remote.missing(remote.url)
        raise NoSuchPathError(f"{url} matches no file. Check the path.")
    return Found(files, kind, others, remote.version)


def children(location: Location, retries: Retries) -> list[str]:
    """The names directly in a remote folder. A subfolder's ends in a slash."""
    remote = _connect(location, retries)
    infos = _children(remote, remote.root, recursive=False)
    return [info.base_name + "/" * (info.type == FileType.Directory) for info in infos]


def _connect(location: Location, retries: Retries) -> Remote:
    """The kind of `Remote` that the URL's scheme calls for."""
    if urls.scheme(location.path) == "s3":
        return S3(location, retries)
    if address.is_dataset(location.path):
        return Hub(location, retries)
    kind = Gcs if urls.scheme(location.path) in ("gs", "gcs") else Remote
    return kind(f"{location.path}/", retries)


def _glob(remote: Remote, pattern: Sequence[str]) -> list[FileInfo]:
    """The objects that match. Only folders that match the pattern's first part are listed."""
    infos = _children(remote, remote.root, recursive=pattern[0] == "**")
    if pattern[0] != "**":
        infos = [info for info in infos if fnmatchcase(info.base_name, pattern[0])]
        folders = [info.path for info in infos if info.type == FileType.Directory]
        for inner in ordered_map(threads.tasks, partial(_children, remote), folders, threads.TASKS):
            infos += inner
    start = len(remote.root) + 1
    return [info for info in infos if _matches(info.path[start:].split("/"), pattern)]


def _matches(parts: Sequence[str], pattern: Sequence[str]) -> bool:
    """Whether a path, or a folder above it, matches the pattern."""
    if not pattern or not parts:
        return not pattern
    if pattern[0] == "**":
        return _matches(parts, pattern[1:]) or _matches(parts[1:], pattern)
    return fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])


def _children(remote: Remote, path: str, *, recursive: bool = True) -> list[FileInfo]:
    """Lists a folder on another thread, so that a stopping server need not wait minutes for it."""
    work = partial(remote.children, path, recursive=recursive)
    return threads.abandonable(work, partial(remote.retries.pause, 0))
