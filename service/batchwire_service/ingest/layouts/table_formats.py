"""Delta Lake, Iceberg and Lance tables, whose metadata says which rows are current."""

import contextlib
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from importlib import import_module
from posixpath import basename, dirname
from typing import NamedTuple
from urllib.parse import unquote

from batchwire_service.core.errors import DataError, needs_extra
from batchwire_service.ingest.layouts import one_format
from batchwire_service.ingest.layouts.base import DatasetFiles, Listing
from batchwire_service.readers.base import Unit
from batchwire_service.readers.table_formats.base import (
    Snapshot,
    SnapshotReader,
    TableFolder,
    plain_path,
)
from batchwire_service.storage import sources, urls
from batchwire_service.storage.base import SourceFile
from batchwire_service.storage.retries import Retries


class TableFormat(NamedTuple):
    """A table format. Its mark is a file that matches `mark` in the table's subfolder `folder`.

    Attributes:
        name: That of its `format` setting, its extra, and its module in `readers/table_formats/`.
    """

    name: str
    title: str
    folder: str
    mark: str
    example: str

    def tables(self, files: Sequence[SourceFile]) -> dict[str, list[SourceFile]]:
        """The marking files of each table among `files`, by its folder and a slash, or ""."""
        pattern = re.compile(rf"(|.*?/){self.folder}/(?:{self.mark})")
        found: dict[str, list[SourceFile]] = {}
        for file in files:
            if self.folder in file.relative and (match := pattern.fullmatch(file.relative)):
                found.setdefault(match[1], []).append(file)
        return found


_ICEBERG_MARK = r"[^/]+\.metadata\.json(\.gz)?"
_ICEBERG = TableFormat("iceberg", "Iceberg", "metadata", _ICEBERG_MARK, "*.metadata.json")
# A table may be in two formats at once, as Delta's UniForm has it. Then the first is the original.
_FORMATS = (
    TableFormat("delta", "Delta", "_delta_log", r"[^/]+", "*.json"),
    _ICEBERG,
    TableFormat("lance", "Lance", "_versions", r"\d+\.manifest", "*.manifest"),
)
# The folders that mark a table which batchwire does not read. Its files hold old rows too.
_UNREAD = {"Hudi": {".hoodie/"}, "Paimon": {"snapshot/", "manifest/", "schema/"}}
_MAX_NAMED = 10


def find(listing: Listing) -> DatasetFiles | None:
    settings = listing.settings
    wanted = next((kind for kind in _FORMATS if kind.name == settings.format), None)
    path = sources.absolute(settings.path)
    path = plain_path(unquote(path) if urls.scheme(path) == "file" else path)
    if listing.kind == "file" and _names_metadata(path, settings.format):
        root = dirname(dirname(path))
        files = sources.find(settings.location._replace(path=root), listing.stopping).files
        named = replace(listing.files[0], relative=f"metadata/{basename(path)}")
        return _load(_ICEBERG, listing, root, files, [named], named)
    found = {kind: kind.tables(listing.files) for kind in _FORMATS}
    here = [kind for kind in _FORMATS if "" in found[kind] and listing.kind == "folder"]
    if here and (wanted in here or settings.format in (None, "parquet")):
        kind = wanted or here[0]
        return _load(kind, listing, path, listing.files, found[kind][""], None)
    if here:
        raise DataError(
            f"{settings.path} holds a table in the {here[0].title} format. Leave out the dataset "
            "setting `format` or, to serve some of its files as they are, name them with a glob."
        )
    within = {folder: kind for kind in reversed(_FORMATS) for folder in found[kind]}
    if within and (wanted or _would_be_served(listing, tuple(within))):
        names = [f"{folder or './'} ({within[folder].title})" for folder in sorted(within)]
        more = f" and {len(names) - _MAX_NAMED} more" if len(names) > _MAX_NAMED else ""
        raise DataError(
            f"{settings.path} takes in {len(names)} table(s): {', '.join(names[:_MAX_NAMED])}"
            f"{more}. Serve each as a dataset whose path is the table's folder. To serve files as "
            "they are, deleted rows too, give a glob that matches only data files."
        )
    if wanted:
        raise DataError(
            f"{settings.path} is no {wanted.title} table, which is a folder that holds "
            f"{wanted.folder}/{wanted.example}. Name that folder, or leave out the dataset "
            "setting `format`."
        )
    if listing.kind == "folder":
        _refuse_raw_files(listing)
    return None


def _refuse_raw_files(listing: Listing) -> None:
    """Raises for a folder that holds a table's files, when the table itself is not read."""
    remedy = "To serve its files as they are, deleted rows too, name them with a glob."
    for title, marks in _UNREAD.items():
        if marks <= listing.marks:
            raise DataError(
                f"{listing.settings.path} holds an Apache {title} table, which batchwire does not "
                f"read. Export its current rows as Parquet. {remedy}"
            )
    if table := _table_above(listing):
        raise DataError(
            f"{listing.settings.path} is a part of {table}, and may include deleted rows and old "
            f"versions. Serve the table's folder, and choose rows with `filters`. {remedy}"
        )


def raw_file_warnings(listing: Listing) -> list[str]:
    """Warns of a glob that takes Parquet files out of a table."""
    if listing.kind != "glob" or not (table := _table_above(listing)):
        return []
    return [
        f"these are the raw files of {table}, which may include deleted rows and old versions. "
        "To serve the table, name its folder."
    ]


def _table_above(listing: Listing) -> str | None:
    """Names the table, if any, whose Parquet files a subfolder or a glob takes."""
    path = sources.absolute(listing.settings.path).rstrip("/")
    is_plain_store = urls.scheme(path) in (None, "s3")
    if not is_plain_store or "parquet" not in listing.by_format:
        return None
    root = re.sub(r"(?<!/)(/data)?(/[^/]+=[^/]*)*$", "", sources.absolute(listing.root))
    if root == path or not root:
        return None
    location = listing.settings.location
    folders = sources.children(location._replace(path=root), listing.stopping)
    for kind in (kind for kind in _FORMATS if f"{kind.folder}/" in folders):
        with contextlib.suppress(DataError):
            inner = sources.find(location._replace(path=f"{root}/{kind.folder}"), listing.stopping)
            if any(re.fullmatch(kind.mark, file.relative) for file in inner.files):
                return f"the {kind.title} table {root}"
    return None


def _names_metadata(path: str, setting: str | None) -> bool:
    if setting == "iceberg":
        return path.removesuffix(".gz").endswith(".metadata.json")
    is_mark = re.fullmatch(rf".*/metadata/(?:{_ICEBERG_MARK})", path)
    return bool(is_mark) and setting in (None, "parquet")


def _would_be_served(listing: Listing, tables: tuple[str, ...]) -> bool:
    """Whether files within `tables` would be served. A Lance index may lie beside other data."""
    try:
        return any(file.relative.startswith(tables) for file in one_format.choose(listing).files)
    except DataError:
        return True


def _load(
    kind: TableFormat,
    listing: Listing,
    root: str,
    files: Sequence[SourceFile],
    marks: Sequence[SourceFile],
    named: SourceFile | None,
) -> DatasetFiles:
    settings, stopping = listing.settings, listing.stopping
    with needs_extra(kind.name, f"The {kind.title} table {settings.path}"):
        module = import_module(f"batchwire_service.readers.table_formats.{kind.name}")
    folder = TableFolder(kind.title, root, files, marks, named, settings, stopping)
    snapshot: Snapshot = folder.call(
        partial(module.load, folder), partial(Retries(stopping).pause, 0)
    )
    return DatasetFiles(
        kind.name,
        partial(SnapshotReader, snapshot),
        {"": snapshot.units or [snapshot.record]},
        warnings=list(snapshot.warnings),
        facts=snapshot.facts,
        facts_of=snapshot.facts_of,
        version=snapshot.version,
        streamable=False,
        unit=Unit("data file(s)", "write the table as more, smaller files"),
    )
