"""What training frameworks expect of a loader, and what they must not do with one."""

import sys
from typing import NamedTuple

from batchwire_proto.errors import BatchwireError

NO_DATALOADER = (
    "A batchwire Loader cannot go inside a torch DataLoader, whose workers would repeat its rows. "
    "Iterate it directly: it already batches, prefetches and shards."
)


class NoLengthError(BatchwireError, TypeError):
    """A loader's sampler has no length. `list()` and frameworks take a `TypeError` for that."""


class Aim(NamedTuple):
    """A step that the user has told a loader to begin at, which a framework's resume must keep.

    Attributes:
        is_new: The loader knew nothing of the run, so it must first load the framework's state.
    """

    epoch: int
    step: int
    is_new: bool


def refuse_worker() -> None:
    data = sys.modules.get("torch.utils.data")
    if data is not None and data.get_worker_info() is not None:
        raise BatchwireError(NO_DATALOADER)
