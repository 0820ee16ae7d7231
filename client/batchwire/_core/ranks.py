"""Finding this process's rank and world size.

Both count shares of the data. Under tensor or context parallelism, several processes work on one
batch together, and so have one rank.
"""

import sys
from types import EllipsisType
from typing import Any

from batchwire._core import checks, launchers
from batchwire_proto.errors import OptionError


def resolve(
    rank: int | None, world_size: int | None, layout: tuple[int, int] | EllipsisType | None = ...
) -> tuple[int, int]:
    """This process's rank and world size.

    What is not given comes from the first of `layout`, Accelerate, `torch.distributed` and the
    launcher that has it, or else is 0 of 1.

    Args:
        rank: The rank that the user gave, or None.
        world_size: The size that the user gave, or None. With 1, each process reads all rows.
        layout: A Trainer's rank and size, or None. A new loader omits it to check its arguments.
            A launcher's missing values are then no error, since a process group can still start.
    """
    if world_size != 1 and None in (rank, world_size):
        if found := (None if layout is ... else layout) or _of_accelerate() or _of_torch():
            rank = found[0] if rank is None else rank
            world_size = found[1] if world_size is None else world_size
        elif launch := launchers.launch():
            world_size = launch.size if world_size is None else world_size
            rank = launch.rank if rank is None else rank
            if world_size is None or (rank is None and world_size != 1):
                if layout is ...:
                    return 0, 1
                missing = "how many processes there are" if world_size is None else "which this is"
                raise OptionError(
                    f"{launch.variable} is set, so this process may be one of several, but nothing "
                    f"says {missing}. Give the Loader rank and world_size, or set both RANK and "
                    "WORLD_SIZE. With world_size=1, this process reads all rows."
                )
    world_size = checks.integer("world_size", 1 if world_size is None else world_size, 1, 2**32 - 1)
    rank = checks.integer("rank", 0 if rank is None else rank, 0)
    if rank >= world_size:
        raise OptionError(f"rank is {rank}, but must be below world_size, which is {world_size}.")
    return rank, world_size


def group_size(state: Any, model_tp_size: int = 1) -> int:
    """How many consecutive processes need the same batch, by an `AcceleratorState`.

    Accelerate and DeepSpeed both put these dimensions last in their meshes. Ulysses does not count:
    its processes each read a batch of their own, and DeepSpeed passes those round.
    """
    config = getattr(state, "parallelism_config", None)
    deepspeed = getattr(getattr(state, "deepspeed_plugin", None), "deepspeed_config", {})
    autotp_size = deepspeed.get("tensor_parallel", {}).get("autotp_size", 1)
    tp_size = max(model_tp_size, autotp_size, getattr(config, "tp_size", 1))
    return int(tp_size * getattr(config, "cp_size", 1))


def _of_accelerate() -> tuple[int, int] | None:
    module = sys.modules.get("accelerate.state")
    # Another thread may be importing it.
    if not getattr(module, "AcceleratorState", None) or not (module and module.is_initialized()):
        return None
    state = module.AcceleratorState()
    size = group_size(state)
    if not 1 < size <= state.num_processes:
        return None
    return state.process_index // size, state.num_processes // size


def _of_torch() -> tuple[int, int] | None:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return None
