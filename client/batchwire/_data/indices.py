"""Checking the indices of rows that a user gives."""

from typing import Any

import numpy as np

from batchwire._data.remote import DatasetSource
from batchwire_proto.errors import BatchwireError, OptionError
from batchwire_proto.nesting import Indices


class NoRowError(BatchwireError, IndexError):
    """An index lies outside the dataset."""


class NoIndexError(OptionError, TypeError):
    """An index is no integer."""


def as_plain(given: Any) -> Any:
    """An array or tensor as a list or number, and anything else as it is."""
    return given.tolist() if hasattr(given, "tolist") else given


def checked(values: list[Any], source: DatasetSource, origin: str) -> tuple[Indices, Any]:
    """The indices before the first bad one, counted from 0, and the error for that one or None.

    Args:
        origin: What gave the values, for the error.
    """
    rows, error = source.rows, None
    if not {int} >= set(map(type, values)):
        values = list(map(as_plain, values))
    if not {int} >= set(map(type, values)) or not (
        -rows <= min(values, default=0) and max(values, default=-1) < rows
    ):
        at = next(i for i, v in enumerate(values) if type(v) is not int or not -rows <= v < rows)
        values, error = values[:at], _error(values[at], source, origin)
    indices = np.array(values, np.int64)
    return np.where(indices < 0, indices + rows, indices), error


def _error(value: Any, source: DatasetSource, origin: str) -> BatchwireError:
    if type(value) is not int:
        return NoIndexError(
            f"A row's index is an integer, but {origin} has a {type(value).__name__}. "
            "A batch is dataset[[i, j]] or an item of batch_sampler=. Choose columns with columns=."
        )
    shown = value if value.bit_length() <= 64 else "so far out"
    return NoRowError(f"There is no row {shown} in {source!r}. Check the indices in {origin}.")
