"""Several datasets as one."""

import math
import numbers
from collections.abc import Iterable
from typing import Any

from batchwire._core import checks
from batchwire._data import summary
from batchwire._data.dataset import Dataset
from batchwire._data.mixed import MixedSource
from batchwire._data.remote import DatasetSource
from batchwire._data.source import BaseDataset
from batchwire_proto.errors import OptionError


class Mixture(BaseDataset):
    """Draws from several datasets by weight. Each is shuffled, and repeated, on its own.

    A source may itself be a mixture, whose datasets then take its place, with shares of its weight.
    If the datasets have `row_ids`, batches also get `source_id`, the index of each row's dataset.

    Args:
        sources: Pairs of a `Dataset` or `Mixture` and its weight. Only the weights' ratios count.
        rows_per_epoch: Defaults to the sum of the sources' lengths.
    """

    def __init__(
        self,
        sources: Iterable[tuple["Dataset | Mixture", float]],
        *,
        rows_per_epoch: int | None = None,
    ) -> None:
        is_list = isinstance(sources, Iterable) and not isinstance(sources, Dataset)
        pairs = list(sources) if is_list else []
        if not pairs or not all(map(_is_pair, pairs)):
            wrong = next((pair for pair in pairs if not _is_pair(pair)), sources)
            raise OptionError(f"A Mixture takes [(dataset, weight), ...], not {_brief(wrong)}.")
        for dataset, weight in pairs:
            if not 0 <= weight < math.inf or (weight and not len(dataset)):
                raise OptionError(
                    f"{_brief(dataset)} has the weight {weight!r}. "
                    "Give 0 or more, and 0 if it is empty."
                )
        if not any(weight for _, weight in pairs):
            raise OptionError("Every weight is 0. Give some dataset a positive one.")
        rows = sum(len(dataset) for dataset, _ in pairs)
        if rows_per_epoch is not None:
            rows = checks.integer("rows_per_epoch", rows_per_epoch, 1)
        self._datasets = [each for source, weight in pairs for each in _datasets(source, weight)]
        parts, weights = zip(*self._datasets, strict=True)
        super().__init__(MixedSource(parts, weights, rows, is_sum=rows_per_epoch is None))

    def __repr__(self) -> str:
        details = [
            " ".join([f"{weight:g} x {part!r}", *summary.options(part.selection)])
            for part, weight in self._datasets
        ]
        return summary.summary(repr(self._source), details, self._source.routing.schema)


def _datasets(source: Dataset | Mixture, weight: float) -> list[tuple[DatasetSource, float]]:
    """The datasets of one source, each with its share of the source's weight."""
    if isinstance(source, Dataset):
        return [(source._source, float(weight))]
    total = math.fsum(own for _, own in source._datasets)
    return [(part, float(weight) * own / total) for part, own in source._datasets]


def _brief(value: Any) -> str:
    """A repr in which each dataset takes only its first line."""
    if isinstance(value, tuple | list):
        items = ", ".join(map(_brief, value))
        return f"[{items}]" if isinstance(value, list) else f"({items})"
    return repr(value).partition("\n")[0]


def _is_pair(pair: Any) -> bool:
    is_two = isinstance(pair, tuple | list) and len(pair) == 2
    return is_two and isinstance(pair[0], Dataset | Mixture) and isinstance(pair[1], numbers.Real)
