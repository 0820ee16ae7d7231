"""A user's dataset: a map-style one that each worker makes, or any that one worker reads once."""

import contextlib
import logging
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from batchwire_service.core.errors import DataError
from batchwire_service.user_code import functions, generators, modules
from batchwire_service.user_code.values import kind_of

log = logging.getLogger(__name__)

Arguments = Mapping[str, Any] | Sequence[Any]

# Each dataset that this process has made, with its length.
_opened: dict[str, tuple[Any, int]] = {}
# The epoch that each is at, by its id.
_epochs: dict[int, int] = {}


@dataclass(frozen=True)
class PythonSource:
    """Names a dataset. The server only holds and pickles it, and never runs the user's code.

    Attributes:
        length: The number of rows that every worker must find, once one has measured it.
    """

    name: str
    arguments: Arguments
    length: int | None = None
    _texts: modules.Texts = field(default_factory=modules.Texts)
    takes_augment = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Makes the dataset while a worker loads a call, which gets more time than a row."""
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

    def at_epoch(self, epoch: int) -> Any:
        """The dataset, after any `set_epoch` of its own has been told this epoch."""
        dataset = self.open()[0]
        if _epochs.get(id(dataset)) != epoch and self.has_epochs():
            _epochs.pop(id(dataset), None)
            generators.seed_for_epoch(epoch)
            with _failures(self.name):
                dataset.set_epoch(epoch)
                length = len(dataset)
            self.check_length(length)
            _epochs[id(dataset)] = epoch
        return dataset

    def has_epochs(self) -> bool:
        return callable(getattr(self.open()[0], "set_epoch", None))

    def roots(self) -> list[object]:
        """The dataset, and any class or function that made it."""
        return [self.open()[0], functions.find(self.name, "source")]

    def measure(self) -> int:
        return self.open()[1]

    def check_length(self, length: int) -> None:
        if self.length not in (None, length):
            raise DataError(
                f"The source {self.name} had {self.length:,} rows, and has {length:,} in another "
                "worker or epoch. Keep its length as it is while it is served, and restart the "
                "server after a change."
            )

    def _make(self) -> tuple[Any, int]:
        dataset = _made(self.name, self.arguments)
        if _is_map_style(dataset):
            with _failures(self.name):
                return dataset, len(dataset)
        raise DataError(
            f"The source {self.name} gave a {type(dataset).__name__}, which is no map-style "
            "dataset. Return an object with __len__ and __getitem__. Or, if its rows can only be "
            "iterated over, set `source_cache = true` to read them once into the cache."
        )


def all_rows(name: str, arguments: Arguments) -> tuple[Iterable[Any], int]:
    """Makes a source of either style. Gives its rows, and their number if it says, or else 0."""
    if isinstance(functions.find(name, "source"), Iterator):
        raise DataError(
            f"The source {name} is an iterator, which may have been partly used up. In `source`, "
            "name the function or class that makes it."
        )
    dataset = _made(name, arguments)
    with _failures(name):
        if callable(getattr(dataset, "set_epoch", None)):
            generators.seed_for_epoch(0)
            dataset.set_epoch(0)
        if _is_map_style(dataset):
            return (dataset[index] for index in range(len(dataset))), len(dataset)
    if not isinstance(dataset, Iterable) or isinstance(dataset, str | bytes):
        raise DataError(
            f"The source {name} gave {kind_of(dataset)}, which has no rows. Yield the rows, or "
            "return an iterable or an object with __len__ and __getitem__."
        )
    with contextlib.suppress(Exception):
        return dataset, operator.length_hint(dataset)
    return dataset, 0


def _made(name: str, arguments: Arguments) -> Any:
    """What the source's function or class gives, or the named object if that is the dataset."""
    generators.seed_for_setup()
    found = functions.find(name, "source")
    # Another dataset may have had the module imported already.
    generators.seed_for_setup()
    is_dataset = _is_map_style(found) or isinstance(found, Iterable)
    if is_dataset and not isinstance(found, type) and not arguments:
        return found
    with _failures(name):
        return found(**arguments) if isinstance(arguments, Mapping) else found(*arguments)


@contextlib.contextmanager
def _failures(name: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        log.exception("The source %s failed.", name)
        raise DataError(
            f"The source {name} {functions.raised(error)}. Check `source_args`. "
            "The server's log has the traceback."
        ) from None


def _is_map_style(value: object) -> bool:
    # Torch's IterableDataset inherits a `__getitem__` that only raises.
    is_stream = any(kind.__name__ == "IterableDataset" for kind in type(value).__mro__)
    is_sequence = hasattr(value, "__len__") and hasattr(value, "__getitem__")
    return is_sequence and not is_stream and not isinstance(value, str | bytes)
