"""A user's map-style dataset, which each worker makes for itself."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from batchwire_service.core.errors import DataError
from batchwire_service.user_code import functions, generators

log = logging.getLogger(__name__)

_opened: dict[str, tuple[Any, int]] = {}


@dataclass(frozen=True)
class Source:
    """Names a dataset. The server only holds and pickles it, and never runs the user's code.

    Attributes:
        length: What every worker must find, once one has.
    """

    name: str
    arguments: Mapping[str, Any] | Sequence[Any]
    length: int | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A worker opens it as it loads a call, when the pool allows it longer than for rows."""
        vars(self).update(state)
        self.open()

    def open(self) -> tuple[Any, int]:
        """The dataset and its length."""
        key = repr((self.name, self.arguments))
        if key not in _opened:
            _opened[key] = self._make()
        dataset, length = _opened[key]
        self.check_length(length)
        return dataset, length

    def measure(self) -> int:
        return self.open()[1]

    def check_length(self, length: int) -> None:
        if self.length not in (None, length):
            raise DataError(
                f"The source {self.name} had {self.length:,} rows in one worker, and has "
                f"{length:,} in another. Keep its data as it is while it is served, and restart "
                "the server after a change."
            )

    def _make(self) -> tuple[Any, int]:
        generators.seed_for_setup()
        dataset = found = functions.find(self.name, "source")
        # Another dataset may have had the module imported already.
        generators.seed_for_setup()
        try:
            if isinstance(found, type) or not _is_map_style(found) or self.arguments:
                given = self.arguments
                dataset = found(**given) if isinstance(given, Mapping) else found(*given)
            if _is_map_style(dataset):
                return dataset, len(dataset)
        except (Exception, SystemExit) as error:
            log.exception("The source %s failed.", self.name)
            raise DataError(
                f"The source {self.name} {functions.raised(error)}. Check `source_args`. "
                "The server's log has the traceback."
            ) from None
        raise DataError(
            f"The source {self.name} gave a {type(dataset).__name__}, which is no map-style "
            "dataset. Return an object with __len__ and __getitem__: rows that can only be "
            "iterated over cannot be shuffled or resumed exactly."
        )


def _is_map_style(value: object) -> bool:
    # Torch's IterableDataset inherits a `__getitem__` that only raises.
    is_stream = any(kind.__name__ == "IterableDataset" for kind in type(value).__mro__)
    is_sequence = hasattr(value, "__len__") and hasattr(value, "__getitem__")
    return is_sequence and not is_stream and not isinstance(value, str | bytes)
