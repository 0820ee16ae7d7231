"""A file that is one object, and may be a whole table as `DataFrame.to_json` lays it out."""

import json
import logging
import re
from typing import Any

from batchwire_service.core.errors import DataError

log = logging.getLogger(__name__)

# How pandas writes an index of numbers or times, or of tuples that start with one.
_LABEL = re.compile(r"-?\d[-+:.\dTZ]*|\(-?\d.*\)")
_REMEDY = (
    'Save a table with to_json(orient="records", lines=True), or turn a list into rows with '
    "`jq -c '.data[]'`. If the object is one row, set the dataset setting `format` to \"jsonl\"."
)


def check(text: str, file: object, *, warn: bool) -> None:
    try:
        whole = json.loads(text)
    except (ValueError, RecursionError):
        return
    if orient := _orient(whole):
        raise DataError(f'{file} is a table in pandas\' `orient` "{orient}", not rows. {_REMEDY}')
    if warn and not re.search(r"\.(jsonl|ndjson)(\.\w+)?$", str(file), re.IGNORECASE):
        log.warning("%s is one JSON object, so it is read as one row. %s", file, _REMEDY)


def _orient(whole: dict[str, Any]) -> str | None:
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
