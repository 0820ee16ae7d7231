"""A user's sampler, and what the loader can learn of its epoch, its ranks and its state."""

import base64
import copy
import json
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
        has_own_state: It has `state_dict` and `load_state_dict`.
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
        # The epoch that it was last seen to have, and whether the user has named one since then.
        self._seen: int | None = 0
        self._is_steered = False

    @property
    def length(self) -> int | None:
        try:
            return len(self.given)
        except (TypeError, NotImplementedError):
            return None

    def ranks(self, default: tuple[int, int]) -> tuple[int, int]:
        """The rank and world size that it says it has, as a `DistributedSampler` does."""
        owner = self._having("rank", "num_replicas")
        return default if owner is None else (int(owner.rank), int(owner.num_replicas))

    def set_epoch(self, epoch: int) -> None:
        if (owner := self._having("set_epoch")) is not None:
            owner.set_epoch(epoch)
        self._seen, self._is_steered = self._epoch(), False

    def named_epoch(self) -> int | None:
        """Its epoch, if the user sets that on the sampler itself, as with a `DataLoader`."""
        self._is_steered |= self._epoch() != self._seen
        return self._epoch() if self._is_steered else None

    def state(self) -> Any:
        """A copy of its own state. Failing that, those of its random generators, or None."""
        if self.has_own_state:
            return copy.deepcopy(self._having("state_dict", "load_state_dict").state_dict())
        return [_state_of(generator) for generator in self._generators()] or None

    def load(self, state: Any) -> None:
        if self.has_own_state:
            self._having("state_dict", "load_state_dict").load_state_dict(copy.deepcopy(state))
        else:
            for generator, own in zip(self._generators(), state or [], strict=True):
                _restore(generator, own)

    def _having(self, *names: str) -> Any:
        return next((each for each in self._chain if all(hasattr(each, n) for n in names)), None)

    def _epoch(self) -> int | None:
        owner = self._having("set_epoch")
        epoch = getattr(owner, "epoch", getattr(owner, "_epoch", None))
        return int(epoch) if isinstance(epoch, int | np.integer) else None

    def _generators(self) -> Iterator[Any]:
        kinds: tuple[type, ...] = random.Random, np.random.Generator, np.random.RandomState
        if torch := sys.modules.get("torch"):
            kinds = *kinds, torch.Generator
        for each in self._chain:
            for value in getattr(each, "__dict__", {}).values():
                if isinstance(value, kinds) and not isinstance(value, random.SystemRandom):
                    yield value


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
