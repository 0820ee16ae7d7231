"""What training frameworks expect of a loader, and what they must not do with one."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from batchwire_proto.errors import BatchwireError

NO_DATALOADER = (
    "A batchwire Loader cannot go inside a torch DataLoader, whose workers would repeat its rows. "
    "Iterate it directly: it already batches, prefetches and shards."
)


class NoLengthError(BatchwireError, TypeError):
    """A loader's sampler has no length. `list()` and frameworks take a `TypeError` for that."""


@dataclass(frozen=True)
class Sampler:
    """A stand-in for a sampler, through which Lightning names the epoch."""

    set_epoch: Callable[[int], None]


class Aim(NamedTuple):
    """A step that the user has told a loader to begin at, which a framework's resume must keep.

    Attributes:
        is_new: The loader knew nothing of the run, so it must first load the framework's state.
    """

    epoch: int
    step: int
    is_new: bool


def cut_short(epoch: int, taken: int, steps: int) -> str:
    return (
        f"Epoch {epoch} was left after {taken} of its {steps} steps, which was the len() of an "
        "earlier one. Under max_tokens the epochs of this data differ in length, so ask for len() "
        "in each: give Lightning's Trainer reload_dataloaders_every_n_epochs=1."
    )


def refuse_worker() -> None:
    data = sys.modules.get("torch.utils.data")
    if data is not None and data.get_worker_info() is not None:
        raise BatchwireError(NO_DATALOADER)
