"""Hive partitions: each `key=value` folder on a file's path gives its rows a column."""

import dataclasses
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from urllib.parse import unquote

import pyarrow as pa

from batchwire_service.readers.base import Chunk, Context, Part
from batchwire_service.storage.base import SourceFile

_NULL = "__HIVE_DEFAULT_PARTITION__"
# A value such as 007 stays text. Months and days, such as 01, are numbers.
_INTEGER = re.compile(r"0[0-9]?|-?[1-9][0-9]{0,17}")
_ONLY_EMPTY = (
    "The partition {key!r} is text only because of folders with no rows, such as {key}={value}. "
    "Delete those, or give it a type with the dataset setting `types`."
)


def add_columns(parts: Sequence[Part], context: Context) -> list[Part]:
    return list(map(extended, parts, values([part.file for part in parts], context)))


def values(files: Sequence[SourceFile], context: Context) -> list[dict[str, pa.Scalar]]:
    """Each file's value of each key. A key has one type in all of them, and on all shards."""
    found = [_spelled(file.relative) for file in files]
    own = _spellings(found)
    every = _spellings(_spelled(file.relative) for file in context.all_files) or own
    kinds = {}
    for key, seen in own.items():
        odd = set() if context.declared_type(key) else _not_numbers(every[key])
        kinds[key] = pa.string() if odd or context.declared_type(key) else pa.int64()
        if odd and context.is_wanted(key):
            # A file with no rows has no say, and only its own shard knows that it has none.
            error = partial(_ONLY_EMPTY.format, key=key, value=min(odd))
            context.require(f"text in the partition {key!r}", bool(odd & seen), error)
    return [{k: pa.scalar(v, pa.string()).cast(kinds[k]) for k, v in p.items()} for p in found]


def extended(part: Part, given: dict[str, pa.Scalar]) -> Part:
    scalars = {key: value for key, value in given.items() if key not in part.schema.names}
    if not scalars:
        return part
    schema = pa.schema([*part.schema, *((key, value.type) for key, value in scalars.items())])
    return dataclasses.replace(part, schema=schema, read=partial(_read, part, scalars))


def _spellings(found: Iterable[dict[str, str | None]]) -> dict[str, set[str]]:
    spellings: dict[str, set[str]] = {}
    for pairs in found:
        for key, value in pairs.items():
            spellings.setdefault(key, set()).update(() if value is None else [value])
    return spellings


def _not_numbers(values: set[str]) -> set[str]:
    """The values that make a key text. 01 does beside 1, since as numbers they would be one."""
    return {v for v in values if not _INTEGER.fullmatch(v) or (v[0] == "0" and v[1:] in values)}


def _spelled(relative: str) -> dict[str, str | None]:
    pairs = (folder.partition("=") for folder in relative.split("/")[:-1])
    return {
        unquote(k): None if v == _NULL else unquote(v) for k, equals, v in pairs if k and equals
    }


def _read(part: Part, scalars: dict[str, pa.Scalar], columns: Sequence[str]) -> Iterator[Chunk]:
    stored = [name for name in columns if name not in scalars] or [part.narrow_column]
    for batch, done in part.read(stored):
        for key in scalars.keys() & set(columns):
            batch = batch.append_column(key, pa.repeat(scalars[key], len(batch)))
        yield batch, done
