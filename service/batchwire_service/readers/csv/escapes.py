"""Refusing a file whose backslashes may be escapes, until the `escape` setting says.

One file cannot settle it for the dataset: Spark's `"a\\\\b, c"` is well formed either way.
"""

import re

from batchwire_service.core.errors import DataError
from batchwire_service.readers.csv.records import Records
from batchwire_service.storage.base import SourceFile

_SPARK_NAME = re.compile(r"part-\d{5}-[-\w]{36,}[-.]c\d{3}\.")
_SPARK_ESCAPE = re.compile(rb"\\\\")
_DATABASE_ESCAPE = re.compile(rb"\\[\\nrt\n\t]")


def check(block: Records, file: SourceFile, *, has_escaped_nulls: bool = False) -> None:
    """Raises at an escaped quote, or at any escape if the file's writer is known to use them."""
    if block.escaped:
        raise _refusal(file, block.escaped, 'it has \\", as Spark and MySQL write a quote')
    if b"\\" not in block.data:
        return
    if has_escaped_nulls:
        found = _DATABASE_ESCAPE.search(block.data)
        evidence = "it has a backslash, and the file has \\N, as Postgres and MySQL write a null"
    else:
        found = _SPARK_ESCAPE.search(block.data) if _SPARK_NAME.search(file.relative) else None
        evidence = "it has \\\\, as Spark writes a backslash"
    if found:
        raise _refusal(file, block.line + block.data.count(b"\n", 0, found.start()), evidence)


def _refusal(file: SourceFile, line: int, evidence: str) -> DataError:
    return DataError(
        f"{file}, line {line}, may use backslash escapes: {evidence}. If so, set the dataset "
        "setting `escape` to true, and `quoting` to false too if the file puts no values in "
        "quotes. If backslashes are just text, set `escape` to false."
    )
