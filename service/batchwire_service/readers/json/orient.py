"""Refusing a file that is one JSON object and holds a whole table, which would be one row."""

import json
import re
from typing import Any

from batchwire_service.core.errors import DataError
from batchwire_service.readers.base import Context

# How pandas writes an index of numbers or times, or of tuples that start with one.
_LABEL = re.compile(r"-?\d[-+:.\dTZ]*|\(-?\d.*\)")
# A dataset with a file for each row has more files than one with a file for each split.
_FEW_FILES = 3
_AS_RECORDS = 'Save the table with to_json(orient="records", lines=True).'
_AS_ROW = 'If the object is one row, set the dataset setting `format` to "jsonl".'


def check(text: str, file: object, context: Context) -> None:
    """Raises if the object `text` is a table."""
    try:
        whole = json.loads(text)
    except (ValueError, RecursionError):
        return
    if not isinstance(whole, dict):
        return
    if orient := _orient(whole):
        raise DataError(
            f'{file} is a table in pandas\' `orient` "{orient}", not rows. {_AS_RECORDS} {_AS_ROW}'
        )
    if re.search(r"\.(jsonl|ndjson)(\.\w+)?$", str(file), re.IGNORECASE):
        return
    for key in sorted(filter(lambda key: _are_rows(whole[key]), whole), key=lambda k: k != "data"):
        if (key == "data" or context.file_count <= _FEW_FILES) and not context.is_for_template(
            key, whole
        ):
            raise DataError(
                f"{file} is one JSON object, whose key {key!r} holds a list of rows. Write those "
                f"to a file of their own with `jq -c '.[{json.dumps(key)}][]'`. {_AS_ROW}"
            )
    if context.file_count <= _FEW_FILES and _are_columns(whole):
        raise DataError(f"{file} is one JSON object that holds a table. {_AS_RECORDS} {_AS_ROW}")
    context.warn("one object", f"{file} is one JSON object, so it is read as one row. {_AS_ROW}")


def _orient(whole: dict[str, Any]) -> str | None:
    """The `orient` with which pandas would have written this object, if it is unmistakable."""
    if isinstance(whole.get("data"), list):
        if whole.keys() - {"data"} in ({"columns"}, {"columns", "index"}, {"name", "index"}):
            return "split"
        if isinstance(whole.get("schema"), dict) and "fields" in whole["schema"]:
            return "table"
    inner = [value.keys() if isinstance(value, dict) else () for value in whole.values()]
    if not inner or not inner[0] or any(keys != inner[0] for keys in inner):
        return None
    if all(map(_LABEL.fullmatch, inner[0])):
        return "columns"
    return "index" if all(map(_LABEL.fullmatch, whole)) else None


def _are_rows(value: Any) -> bool:
    return isinstance(value, list) and len(value) > 1 and all(isinstance(v, dict) for v in value)


def _are_columns(whole: dict[str, Any]) -> bool:
    """Whether an object's values are all objects with the same keys, or all lists of one length."""
    values = list(whole.values())
    if all(isinstance(value, dict) for value in values):
        return len(values) > 1 and all(value.keys() == values[0].keys() for value in values)
    lengths = {len(value) if isinstance(value, list) else 0 for value in values}
    return len(values) > 1 and len(lengths) == 1 and lengths.pop() > 1
