"""Hive partitions: each `key=value` folder on a file's path gives its rows a column."""

import dataclasses
import re
from collections.abc import Iterator, Sequence
from functools import partial
from urllib.parse import unquote

import pyarrow as pa

from batchwire_service.readers import evidence
from batchwire_service.readers.base import Chunk, Context, Part
from batchwire_service.storage.base import SourceFile

_NULL = "__HIVE_DEFAULT_PARTITION__"
# A value such as 007 stays text. Months and days, such as 01, are numbers.
_INTEGER = re.compile(r"0[0-9]?|-?[1-9][0-9]{0,17}")


def add_columns(parts: Sequence[Part], context: Context) -> list[Part]:
    return list(map(extended, parts, values([part.file for part in parts], context)))


def values(files: Sequence[SourceFile], context: Context) -> list[dict[str, pa.Scalar]]:
    """Each file's value of each key. A key has one type in all of the dataset's files."""
    found, kinds = [_spelled(file.relative) for file in files], {}
    for key in dict.fromkeys(key for pairs in found for key in pairs):
        seen = {value for pairs in found if (value := pairs.get(key)) is not None}
        # Only these bear on the type, and there are few of them however many folders there are.
        telling = {v if _INTEGER.fullmatch(v) else "text" for v in seen}
        telling = {v for v in telling if v == "text" or len(v.lstrip("0")) < 2}
        is_text = context.declared_type(key) or (
            context.is_wanted(key) and context.decide(_is_text, f"partition {key}", sorted(telling))
        )
        kinds[key] = pa.string() if is_text or "text" in telling else pa.int64()
    return [{k: pa.scalar(v, pa.string()).cast(kinds[k]) for k, v in p.items()} for p in found]


def extended(part: Part, given: dict[str, pa.Scalar]) -> Part:
    """Adds a column to a part for each of these keys that its file does not store."""
    scalars = {key: value for key, value in given.items() if key not in part.schema.names}
    if not scalars:
        return part
    schema = pa.schema([*part.schema, *((key, value.type) for key, value in scalars.items())])
    return dataclasses.replace(part, schema=schema, read=partial(_read, part, scalars))


@evidence.rule
def _is_text(values: Sequence[str]) -> bool:
    """Whether a key is text. 01 makes it so beside 1, since as numbers they would be one."""
    return any(not _INTEGER.fullmatch(v) or (v[0] == "0" and v[1:] in values) for v in values)


def _spelled(relative: str) -> dict[str, str | None]:
    pairs = (folder.partition("=") for folder in relative.split("/")[:-1])
    return {
        unquote(k): None if v == _NULL else unquote(v) for k, equals, v in pairs if k and equals
    }


def _read(part: Part, scalars: dict[str, pa.Scalar], columns: Sequence[str]) -> Iterator[Chunk]:
    if not part.schema:
        return
    stored = [name for name in columns if name not in scalars] or [part.narrow_column]
    for batch, done in part.read(stored):
        for key in scalars.keys() & set(columns):
            batch = batch.append_column(key, pa.repeat(scalars[key], len(batch)))
        yield batch, done
