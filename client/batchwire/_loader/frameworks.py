"""What training frameworks expect of a loader, and what they must not do with one."""

import sys
from collections.abc import Callable
from dataclasses import dataclass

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


def refuse_worker() -> None:
    data = sys.modules.get("torch.utils.data")
    if data is not None and data.get_worker_info() is not None:
        raise BatchwireError(NO_DATALOADER)
