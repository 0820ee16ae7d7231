"""Finding this process's rank and world size."""

import os
import sys

from batchwire._core import checks
from batchwire_proto.errors import OptionError


def resolve(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """What is not given comes from `torch.distributed`, then the environment, then is 0 of 1."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        rank = distributed.get_rank() if rank is None and world_size != 1 else rank
        world_size = distributed.get_world_size() if world_size is None else world_size
    world_size = _variable("WORLD_SIZE") if world_size is None else world_size
    world_size = checks.integer("world_size", 1 if world_size is None else world_size, 1, 2**32 - 1)
    # One rank of a job may read a whole dataset alone, as for evaluation, with `world_size=1`.
    if rank is None and world_size > 1:
        rank = _variable("RANK")
    rank = checks.integer("rank", 0 if rank is None else rank, 0)
    if rank >= world_size:
        raise OptionError(f"rank is {rank}, but must be below world_size, which is {world_size}.")
    return rank, world_size


def _variable(name: str) -> int | None:
    text = os.environ.get(name, "").strip()
    try:
        return int(text) if text else None
    except ValueError:
        raise OptionError(f"The variable {name} must be an integer, not {text!r}.") from None
