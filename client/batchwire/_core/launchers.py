"""Reading a process's rank from the variables of its launcher: torchrun, MPI or Slurm."""

import os
from typing import NamedTuple

from batchwire_proto.errors import OptionError

# Each launcher's variables for the rank and the number of processes. A process inherits those of
# the launchers around its own, so the innermost come first: torchrun runs under mpirun or srun, and
# mpirun within a Slurm job.
_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
)
# srun sets these too, by its --mpi option.
_PMI = ("PMI_RANK", "PMI_SIZE"), ("PMIX_RANK", None), ("PALS_RANKID", None)
_LOCAL_RANKS = (
    "LOCAL_RANK",
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "MV2_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALRANKID",
    "PALS_LOCAL_RANKID",
    "SLURM_LOCALID",
)


class Launch(NamedTuple):
    """The rank and number of processes that one launcher gives. Either may be missing.

    Attributes:
        variable: The name of a variable that the launcher has set, for errors to quote.
    """

    variable: str
    rank: int | None
    size: int | None


def launch() -> Launch | None:
    """Reads the innermost launcher. A missing value comes from an outer launcher that agrees."""
    found = [_read(*names) for names in (*_VARIABLES, *_of_tasks())]
    if not (launches := [each for each in found if each]):
        return None
    inner, *outer = launches
    for other in outer:
        if inner.rank is None and inner.size == other.size:
            inner = inner._replace(rank=other.rank)
        if inner.size is None and inner.rank == other.rank:
            inner = inner._replace(size=other.size)
    # Lightning's own launcher sets no RANK. On the first node, that is the local rank.
    if inner.rank is None and _integer("NODE_RANK") == 0:
        return inner._replace(rank=_integer("LOCAL_RANK"))
    return inner


def local_rank() -> int:
    """This process's rank among those on its machine, or 0 if no launcher gives one."""
    return next((rank for rank in map(_integer, _LOCAL_RANKS) if rank is not None), 0)


def _of_tasks() -> list[tuple[str, str | None]]:
    """The names of PMI's and Slurm's variables, less those that would mislead a lone process.

    The script of sbatch is task 0 of SLURM_NTASKS, and so is the shell of `srun --pty`. Only srun
    starts the other tasks, and it sets the variables of a step.
    """
    variables = os.environ
    size = "SLURM_STEP_NUM_TASKS" if "SLURM_STEP_NUM_TASKS" in variables else "SLURM_NTASKS"
    is_step = size != "SLURM_NTASKS" or "SLURM_STEP_ID" in variables
    is_script = "SLURM_JOB_ID" in variables and not is_step
    # Steps that such a shell starts inherit this variable, but have no terminal.
    is_shell = "SLURM_PTY_PORT" in variables and any(map(os.isatty, range(3)))
    rank = _integer("SLURM_PROCID")
    if rank == 0 and is_shell:
        return []
    if rank is None or (rank == 0 and is_script):
        return [*_PMI]
    return [*_PMI, ("SLURM_PROCID", size)]


def _read(rank_name: str, size_name: str | None) -> Launch | None:
    rank, size = _integer(rank_name), _integer(size_name) if size_name else None
    if rank is not None:
        return Launch(rank_name, rank, size)
    return None if size is None else Launch(str(size_name), None, size)


def _integer(name: str) -> int | None:
    """Reads a variable as an integer, or None. Scripts set -1 to say that there is no launcher."""
    text = os.environ.get(name, "").strip()
    try:
        return None if text in ("", "-1") else int(text)
    except ValueError:
        raise OptionError(f"The variable {name} must be an integer, not {text!r}.") from None
