"""A user's sampler, and what the loader can learn of its epoch, its ranks and its state."""

import base64
import contextlib
import copy
import json
import pickle
import random
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from batchwire_proto.errors import OptionError


class UserSampler:
    """An iterable of indices, or of lists of them, with any samplers that it wraps.

    Args:
        option: `sampler` or `batch_sampler`.

    Attributes:
        has_own_state: The sampler has `state_dict` and `load_state_dict`.
        was_named: The user has called the sampler's `set_epoch`. The reader clears this.
    """

    def __init__(self, given: Any, option: str) -> None:
        is_iterable = isinstance(given, Iterable) or hasattr(given, "__getitem__")
        if not is_iterable or isinstance(given, str | bytes):
            raise OptionError(f"{option} must be an iterable of indices, not {given!r}.")
        self.given, self.option, self.gives_batches = given, option, option == "batch_sampler"
        # A `BatchSampler` keeps what it wraps under this name.
        self._chain = [given]
        while (inner := getattr(self._chain[-1], "sampler", None)) is not None:
            if any(inner is each for each in self._chain):
                break
            self._chain.append(inner)
        self.has_own_state = self._having("state_dict", "load_state_dict") is not None
        self._seen = 0 if self.epoch is not None else self._epoch_marks()
        self.was_named = False

    @property
    def length(self) -> int | None:
        try:
            return len(self.given)
        except (TypeError, NotImplementedError):
            return None

    @property
    def epoch(self) -> int | None:
        """The epoch that `set_epoch` stored, if it is under the usual name."""
        owner = self._having("set_epoch")
        epoch = getattr(owner, "epoch", getattr(owner, "_epoch", None))
        return int(epoch) if isinstance(epoch, int | np.integer) and epoch >= 0 else None

    @property
    def kind(self) -> str:
        """The kind of its state: "state_dict", its generators' modules, or "" if it has none."""
        if self.has_own_state:
            return "state_dict"
        return ",".join(type(generator).__module__ for generator in self._generators())

    def ranks(self, default: tuple[int, int]) -> tuple[int, int]:
        """The rank and world size that the sampler says it has, as a `DistributedSampler` does."""
        owner = self._having("rank", "num_replicas")
        return default if owner is None else (int(owner.rank), int(owner.num_replicas))

    def look(self) -> None:
        """Sets `was_named` if the epoch has changed since the loader last used the sampler."""
        seen, self._seen = self._seen, self._epoch_marks()
        self.was_named |= seen != self._seen

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Surrounds the loader's own use of the sampler, which must not set `was_named`."""
        self.look()
        try:
            yield
        finally:
            self._seen = self._epoch_marks()

    def set_epoch(self, epoch: int) -> None:
        if (owner := self._having("set_epoch")) is not None:
            with self.in_use():
                owner.set_epoch(epoch)

    def state(self) -> Any:
        """A copy of the sampler's own state, or else the states of its random generators."""
        if self.has_own_state:
            return copy.deepcopy(self._having("state_dict", "load_state_dict").state_dict())
        return [_state_of(generator) for generator in self._generators()]

    def is_in(self, state: Any) -> bool:
        """Whether `state`, which may have been through JSON, is known to be the sampler's now."""
        with contextlib.suppress(Exception):
            return json.dumps(state, default=_plain) == json.dumps(self.state(), default=_plain)
        return False

    def load(self, state: Any) -> None:
        if self.has_own_state:
            with self.in_use():
                self._having("state_dict", "load_state_dict").load_state_dict(copy.deepcopy(state))
        else:
            for generator, own in zip(self._generators(), state, strict=True):
                _restore(generator, own)

    def move_to(self, state: Any) -> None:
        """Loads a state only if it differs, since loading may change what the next epoch gives."""
        if not self.is_in(state):
            self.load(state)

    def _having(self, *names: str) -> Any:
        return next((each for each in self._chain if all(hasattr(each, n) for n in names)), None)

    def _epoch_marks(self) -> object:
        """The epoch, or failing that all the integers among which `set_epoch` may have put it."""
        if (epoch := self.epoch) is not None:
            return epoch
        values = getattr(self._having("set_epoch"), "__dict__", {}).values()
        return [value for value in values if isinstance(value, int | np.integer)]

    def _generators(self) -> Iterator[Any]:
        kinds: tuple[type, ...] = random.Random, np.random.Generator, np.random.RandomState
        if torch := sys.modules.get("torch"):
            kinds = *kinds, torch.Generator
        for each in self._chain:
            for value in getattr(each, "__dict__", {}).values():
                if isinstance(value, kinds) and not isinstance(value, random.SystemRandom):
                    yield value


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else pickle.dumps(value).hex()


def _state_of(generator: Any) -> str:
    """A random generator's state as text, which any checkpoint can hold."""
    if isinstance(generator, random.Random):
        return json.dumps(generator.getstate())
    if isinstance(generator, np.random.Generator):
        return json.dumps(generator.bit_generator.state, default=np.ndarray.tolist)
    if isinstance(generator, np.random.RandomState):
        return json.dumps(generator.get_state(legacy=False), default=np.ndarray.tolist)
    return base64.b64encode(generator.get_state().numpy()).decode()


def _restore(generator: Any, text: str) -> None:
    if isinstance(generator, random.Random):
        version, words, spare = json.loads(text)
        generator.setstate((version, tuple(words), spare))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = json.loads(text)
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(json.loads(text))
    else:
        words = np.frombuffer(base64.b64decode(text), np.uint8).copy()
        generator.set_state(sys.modules["torch"].from_numpy(words))
