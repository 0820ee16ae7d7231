"""The options that a Hub card gives the readers of `datasets`, as dataset settings."""

import codecs
import csv
from collections.abc import Mapping
from typing import Any

from batchwire_service.config.dataset import DatasetSettings
from batchwire_service.core.errors import DataError

# Options that change the rows and have no setting, each with the values at which it changes none.
# Any other option that is not translated only tunes a reader, or is ignored by `datasets` too.
_UNMATCHED: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(["index_col", "skipinitialspace", "keep_linebreaks"], (False,)),
    **dict.fromkeys(["drop_labels", "drop_metadata"], (False,)),
    **dict.fromkeys(["nrows", "comment", "thousands", "converters", "dialect", "prefix"], ()),
    **dict.fromkeys(["na_values", "true_values", "false_values", "date_format"], ([],)),
    **dict.fromkeys(["field", "filters", "metadata_filenames"], ()),
    "skipfooter": (0,),
    "quotechar": ('"',),
    "lineterminator": ("\n", "\r\n"),
    "sample_by": ("line",),
}


def as_settings(options: Mapping[str, Any], settings: DatasetSettings, url: str) -> dict[str, Any]:
    """The settings that do what the card's options do, less those that the user has given."""
    if not settings.columns and (wanted := options.get("columns") or options.get("usecols")):
        raise DataError(
            f"The card of {url} keeps only the columns {wanted}. Name those that you want in the "
            "dataset setting `columns`."
        )
    given = {key: value for key, value in options.items() if value is not None}
    if "header" in options:
        given["header"] = options["header"]
    changes: dict[str, Any] = {}
    # In this order, `names` overrules `header`.
    for key, value in sorted(given.items(), key=lambda item: item[0] != "header"):
        try:
            translated = _translated(key, value, given)
            checked = DatasetSettings(path=settings.path, **translated)
        except (ValueError, LookupError, TypeError):
            raise DataError(
                f"The card of {url} sets `{key}` to {value!r}, which changes the rows and which "
                "batchwire cannot apply. To serve the files as they are, name them with a glob, "
                "and give the dataset settings that they need."
            ) from None
        changes |= {name: getattr(checked, name) for name in translated}
    return {name: value for name, value in changes.items() if getattr(settings, name) is None}


def _translated(key: str, value: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that do what one option does. Raises `ValueError` if there are none."""
    match key, value:
        case "sep" | "delimiter", _:
            # pandas reads a backslash and a `t` as a pattern, which matches a tab.
            return {"delimiter": "\t" if value == r"\t" else options.get("delimiter", value)}
        case "encoding", _:
            # UTF-8 is the default, and its mark is dropped.
            return {} if codecs.lookup(value).name.startswith("utf-8") else {"encoding": value}
        case "decimal", _:
            return {"decimal": value}
        case "skiprows", _:
            return {"skip_lines": value}
        case "names" | "column_names", list() if options.get("header") in (None, "infer"):
            return {"header": list(map(str, value))}
        case "header", None | 0 | "infer":
            return {} if value == "infer" else {"header": value is not None}
        case "quoting", _:
            return {"quoting": False} if value == csv.QUOTE_NONE else {}
        case "escapechar", "\\":
            return {"escape": True}
        case "names" | "column_names" | "header" | "escapechar", _:
            raise ValueError(key)
    # As text, since `index_col: 0` names a column, and equals False.
    if key in _UNMATCHED and str(value) not in map(str, _UNMATCHED[key]):
        raise ValueError(key)
    return {}
