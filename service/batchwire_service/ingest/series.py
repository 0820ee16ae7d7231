"""Checking that the files of a folder are parts of one table, before they are stacked."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

import pyarrow as pa

from batchwire_service.config.dataset import DatasetSettings
from batchwire_service.core.errors import DataError
from batchwire_service.ingest.layouts.base import Splits, folder_of
from batchwire_service.readers import formats
from batchwire_service.storage.base import SourceFile

# What may differ between the paths of a series, in the order in which it is looked for.
_VARYING = re.compile(
    r"[^/]*=[^/]*/"  # A Hive partition.
    r"|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"  # A UUID.
    r"|(?<![a-z0-9])([0-9a-f]{8,}|[a-z]*[0-9]+[a-z]+[0-9][a-z0-9]*)(?![a-z0-9])"  # A random id.
    r"|(?<![a-z])(jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?"
    r"|sep(t|tember)?|oct(ober)?|nov(ember)?|dec(ember)?"
    r"|(mon|tues|wednes|thurs|fri|satur|sun)day|snappy|gzip|zstd"
    r"|(?<![^/])[a-wz](?![^/])|(?!gt)[a-z]{2})(?![a-z])"  # A code of one or two letters.
    r"|[\W\d_]"
)
# What pandas may write in one file and not in the next.
_INDEXES = ("__index_level_0__", "Unnamed: 0", "")
_MAX_COLUMNS_SHOWN = 6


Columns = tuple[str, ...]


class Member(NamedTuple):
    """One file, which stands for all in its split and series that have its columns.

    Attributes:
        series: What is left of its path without numbers, ids and partitions.
    """

    split: str
    series: str
    columns: Columns
    file: str


def members(
    splits: Splits, schemas: Mapping[SourceFile, pa.Schema], settings: DatasetSettings
) -> list[Member]:
    """The members that stand for these files. Empty if `columns` says that they are one table."""
    if settings.columns:
        return []
    seen: dict[tuple[str, str, Columns], str] = {}
    for split, files in splits.items():
        for file in files:
            if file in schemas and (stored := {*schemas[file].names}.difference(_INDEXES)):
                columns = tuple(sorted(settings.rename.get(name, name) for name in stored))
                path = f"{folder_of(file)}/{formats.stem(file)}"
                seen.setdefault((split, _VARYING.sub("", path.lower()), columns), file.relative)
    return [Member(*key, file.encode(errors="replace").decode()) for key, file in seen.items()]


def check(found: Sequence[Member], path: str) -> None:
    """Raises unless each split's files are one table, and the splits have a column in common.

    Files are of one table if they have the same columns, or are a series and share most of theirs.
    """
    by_split: dict[str, list[Member]] = {}
    for member in found:
        by_split.setdefault(member.split, []).append(member)
    for own in by_split.values():
        if stranger := _not_joined(own):
            raise _unlike(own[0], stranger, path)
    for (first, *_), (second, *_) in combinations(by_split.values(), 2):
        # Each configuration, such as `cola` of `cola/train`, is a table of its own.
        is_one = first.split.rpartition("/")[0] == second.split.rpartition("/")[0]
        shared = {*first.columns} & {*second.columns}
        is_labels = "label" in first.series + second.series
        if is_one and not (_share_most(first.columns, second.columns) if is_labels else shared):
            raise _unlike(first, second, path)


def _not_joined(members: Sequence[Member]) -> Member | None:
    """A member that is linked to the first neither by equal columns nor through a series."""
    in_series = defaultdict[str, set[Columns]](set)
    series_with = defaultdict[Columns, set[str]](set)
    for member in members:
        in_series[member.series].add(member.columns)
        series_with[member.columns].add(member.series)
    joined, pending = {members[0].columns}, [members[0].columns]
    for columns in pending:
        for series in series_with[columns]:
            alike = {other for other in in_series[series] - joined if _share_most(columns, other)}
            joined |= alike
            pending += alike
    return next((member for member in members if member.columns not in joined), None)


def _share_most(a: Columns, b: Columns) -> bool:
    """Whether one table has all the other's columns, or each shares over half of its own."""
    shared = len({*a} & {*b})
    return shared == min(len(a), len(b)) or 2 * shared > max(len(a), len(b))


def _unlike(a: Member, b: Member, path: str) -> DataError:
    def shown(member: Member, other: Member) -> str:
        columns = sorted(member.columns, key=lambda name: name in other.columns)
        return f"{member.file} has {_listed(columns)}"

    return DataError(
        f"{path} holds different tables: {shown(a, b)}, but {shown(b, a)}. Serve each as a dataset "
        f"of its own, by a path such as {path.rstrip('/')}/{a.file} or a glob, or join them first. "
        "If they are one table whose missing values are null, list the columns to serve in "
        "`columns`, or match their names with `rename`."
    )


def _listed(columns: Iterable[str]) -> str:
    names = list(map(repr, columns))
    more = len(names) - _MAX_COLUMNS_SHOWN
    return ", ".join(names[:_MAX_COLUMNS_SHOWN]) + f" and {more:,} more" * (more > 0)
