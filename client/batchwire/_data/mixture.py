"""Several datasets as one."""

import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np

from batchwire._core import checks
from batchwire._data import summary
from batchwire._data.dataset import Dataset
from batchwire._data.mixed import MixedSource
from batchwire._data.remote import DatasetSource
from batchwire._data.source import BaseDataset
from batchwire._data.weighting import Schedule
from batchwire_proto.errors import OptionError
from batchwire_proto.order.mixed import whole_weights


class Mixture(BaseDataset):
    """Draws from several datasets by weight. Each is shuffled, and repeated, on its own.

    A source may itself be a mixture, whose datasets then take its place, with shares of its weight.
    If the datasets have `row_ids`, batches also get `source_id`, the index of each row's dataset.

    Args:
        sources: Pairs of a `Dataset` or `Mixture` and its weight. Only the weights' ratios count.
        rows_per_epoch: Defaults to the sum of the sources' lengths.
        schedule: By a number of rows of the whole run, the sources' weights from there on.
    """

    _source: MixedSource

    def __init__(
        self,
        sources: Iterable[tuple["Dataset | Mixture", float]],
        *,
        rows_per_epoch: int | None = None,
        schedule: Mapping[int, Sequence[float]] | None = None,
    ) -> None:
        is_list = isinstance(sources, Iterable) and not isinstance(sources, Dataset)
        pairs = list(sources) if is_list else []
        if not pairs or not all(map(_is_pair, pairs)):
            wrong = next((pair for pair in pairs if not _is_pair(pair)), sources)
            raise OptionError(f"A Mixture takes [(dataset, weight), ...], not {_brief(wrong)}.")
        given, weights = zip(*pairs, strict=True)
        self._datasets = _datasets(given, weights, "")
        rows = sum(len(dataset) for dataset, _ in pairs)
        if rows_per_epoch is not None:
            rows = checks.integer("rows_per_epoch", rows_per_epoch, 1)
        parts, shares = zip(*self._datasets, strict=True)
        changes = _schedule(given, shares, {} if schedule is None else schedule)
        super().__init__(MixedSource(parts, changes, rows, is_sum=rows_per_epoch is None))

    def __repr__(self) -> str:
        details = [
            " ".join([f"{weight:g} x {part!r}", *summary.options(part.selection)])
            for part, weight in self._datasets
        ]
        if later := self._source.schedule[1:]:
            details.append(f"{len(later):,} scheduled change(s), from row {later[0][0]:,}")
        return summary.summary(repr(self._source), details, self._source.routing.schema)


def _datasets(
    sources: Sequence[Dataset | Mixture], weights: Sequence[float], where: str
) -> list[tuple[DatasetSource, float]]:
    """The datasets of the sources, each with its share of its source's weight.

    Args:
        where: Ends an error's first clause, to say which weights these are.
    """
    found = []
    for source, weight in zip(sources, weights, strict=True):
        if not 0 <= weight < math.inf or (weight and not len(source)):
            raise OptionError(
                f"{_brief(source)} has the weight {weight!r}{where}. "
                "Give 0 or more, and 0 if it is empty."
            )
        if isinstance(source, Dataset):
            found.append((source._source, float(weight)))
            continue
        if len(source._source.schedule) > 1:
            raise OptionError(
                f"{_brief(source)} has a schedule, which counts the rows of a run of its own. "
                "Put its datasets into the outer Mixture, and give that the schedule."
            )
        total = math.fsum(own for _, own in source._datasets)
        found += [(part, float(weight) * own / total) for part, own in source._datasets]
    if not any(weights):
        raise OptionError(f"Every weight is 0{where}. Give some dataset a positive one.")
    return found


def _schedule(sources: Sequence[Dataset | Mixture], first: Sequence[float], given: Any) -> Schedule:
    """The datasets' weights from row 0, which are `first`, and from each row where they change."""
    if not isinstance(given, Mapping):
        raise OptionError(
            f"schedule must be a dict, such as {{1_000_000: [0.2, 0.8]}}, not {given!r}."
        )
    by_row = {0: whole_weights(first)}
    for row, listed in given.items():
        where = f" in schedule[{row!r}]"
        weights = list(listed) if isinstance(listed, Sequence | np.ndarray) else []
        if len(weights) != len(sources) or not all(isinstance(w, numbers.Real) for w in weights):
            raise OptionError(
                f"There must be a list of {len(sources)} weights{where}, one for each source, "
                f"not {_brief(listed)}."
            )
        shares = [share for _, share in _datasets(sources, weights, where)]
        start = checks.integer("Each key of schedule counts rows, so it", row, 0)
        by_row[start] = whole_weights(shares)
    return [next(same) for _, same in groupby(sorted(by_row.items()), key=itemgetter(1))]


def _brief(value: Any) -> str:
    """A repr in which each dataset takes only its first line."""
    if isinstance(value, tuple | list):
        items = ", ".join(map(_brief, value))
        return f"[{items}]" if isinstance(value, list) else f"({items})"
    return repr(value).partition("\n")[0]


def _is_pair(pair: Any) -> bool:
    is_two = isinstance(pair, tuple | list) and len(pair) == 2
    return is_two and isinstance(pair[0], Dataset | Mixture) and isinstance(pair[1], numbers.Real)
