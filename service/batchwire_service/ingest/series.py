"""Checking that the files of a folder are parts of one table, before they are stacked."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

import pyarrow as pa

from batchwire_service.config.dataset import DatasetSettings
from batchwire_service.core.errors import DataError
from batchwire_service.ingest.layouts.base import DatasetFiles
from batchwire_service.readers import formats
from batchwire_service.storage.base import SourceFile

# What may differ between the paths of a series, in the order in which it is looked for.
_VARYING = re.compile(
    r"[^/]*=[^/]*/"  # A Hive partition.
    r"|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"  # A UUID.
    r"|(?<![a-z0-9])([0-9a-f]{8,}|[a-z]*[0-9]+[a-z]+[0-9][a-z0-9]*)(?![a-z0-9])"  # A random id.
    r"|(?<![a-z])(jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?"
    r"|sep(t|tember)?|oct(ober)?|nov(ember)?|dec(ember)?|[a-wz]|[a-z]{2}|snappy|gzip|zstd)(?![a-z])"
    r"|[\W\d_]"
)
_MAX_COLUMNS_SHOWN = 6


class Member(NamedTuple):
    """One file, which stands for all in its split and series that have its columns.

    Attributes:
        series: What is left of its path without numbers, ids and partitions.
    """

    split: str
    series: str
    columns: tuple[str, ...]
    file: str


def members(
    found: DatasetFiles, schemas: Mapping[SourceFile, pa.Schema], settings: DatasetSettings
) -> list[Member]:
    """What `check` needs of the files. There is nothing if the user has said they are one table."""
    if not found.is_stacked or settings.columns:
        return []
    seen: dict[tuple[str, str, tuple[str, ...]], str] = {}
    for split, files in found.splits.items():
        for file in files:
            if file in schemas and (stored := schemas[file].names):
                columns = tuple(sorted(settings.rename.get(name, name) for name in stored))
                path = file.relative.rpartition("/")[0] + "/" + formats.stem(file)
                seen.setdefault((split, _VARYING.sub("", path.lower()), columns), file.relative)
    return [Member(*key, file.encode(errors="replace").decode()) for key, file in seen.items()]


def check(found: Sequence[Member], path: str) -> None:
    """Raises unless each split's files are one table, and the splits share most columns.

    Files are of one table if they have the same columns, or are a series and share most of theirs.
    """
    by_split: dict[str, list[Member]] = {}
    for member in found:
        by_split.setdefault(member.split, []).append(member)
    for own in by_split.values():
        joined, rest = own[:1], own[1:]
        for member in joined:
            joined += [other for other in rest if _are_alike(member, other)]
            rest = [other for other in rest if not _are_alike(member, other)]
        if rest:
            raise _unlike(own[0], rest[0], path)
    for first, second in combinations(by_split.values(), 2):
        # Each configuration, such as `cola` of `cola/train`, is a table of its own.
        is_one = first[0].split.rpartition("/")[0] == second[0].split.rpartition("/")[0]
        if is_one and not any(_share_most(a.columns, b.columns) for a in first for b in second):
            raise _unlike(first[0], second[0], path)


def _are_alike(a: Member, b: Member) -> bool:
    return a.columns == b.columns or (a.series == b.series and _share_most(a.columns, b.columns))


def _share_most(a: Sequence[str], b: Sequence[str]) -> bool:
    """Whether the wider table has over half of the narrower one's columns."""
    return 2 * len({*a} & {*b}) > min(len(a), len(b))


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
