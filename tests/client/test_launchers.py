"""Each launcher's variables give a task its share of the rows, or an error."""

import os

import pytest

from batchwire import Arrays, BatchwireError, Loader
from batchwire._core import ranks
from support.rows import ids

SBATCH = "SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_NTASKS=8"
SRUN = "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_NTASKS=8 SLURM_STEP_NUM_TASKS=4 SLURM_PROCID={rank}"


@pytest.fixture
def launch(counting, monkeypatch):
    def launch(variables, task, **options):
        for pair in variables.format(rank=task).split():
            monkeypatch.setenv(*pair.split("="))
        return Loader(counting[16], 4, collate_fn=Arrays(), **options)

    return launch


@pytest.mark.parametrize(
    "variables",
    [
        "SLURM_PROCID={rank} SLURM_NTASKS=4",
        SRUN,
        f"{SRUN} SLURM_PTY_PORT=1",
        f"{SRUN} PMIX_RANK={{rank}}",
        f"{SRUN} WORLD_SIZE=4",
        f"{SRUN} RANK={{rank}}",
        f"{SBATCH} OMPI_COMM_WORLD_RANK={{rank}} OMPI_COMM_WORLD_SIZE=4",
        f"{SBATCH} PMI_RANK={{rank}} PMI_SIZE=4",
        "MV2_COMM_WORLD_RANK={rank} MV2_COMM_WORLD_SIZE=4",
        "SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 RANK={rank} WORLD_SIZE=4",
        "NODE_RANK=0 LOCAL_RANK={rank} WORLD_SIZE=4",
    ],
)
def test_each_task_gets_its_share(launch, monkeypatch, variables):
    monkeypatch.setattr(os, "isatty", lambda _: False)
    shares = [ids(launch(variables, task)) for task in range(4)]
    assert shares == [list(range(start, start + 4)) for start in range(0, 16, 4)]
    assert len(ids(launch(variables, 3, world_size=1))) == 16


@pytest.mark.parametrize(
    "variables",
    [
        SBATCH,
        "SLURM_JOB_ID=7 SLURM_NTASKS=8",
        f"{SBATCH} SLURM_STEP_ID=4294967290 SLURM_STEP_NUM_TASKS=1 PMIX_RANK=0",
        f"{SRUN} SLURM_PTY_PORT=1",
        f"{SRUN} SLURM_PTY_PORT=1 PMIX_RANK=0",
        f"{SRUN} SLURM_PTY_PORT=1 PMI_RANK=0 PMI_SIZE=4",
        "WORLD_SIZE=1",
        "RANK=-1 LOCAL_RANK=-1 WORLD_SIZE=1",
    ],
    ids=["sbatch", "salloc", "interactive step", "srun --pty", "pmix", "pmi2", "one", "unset"],
)
def test_a_lone_process_reads_all_rows(launch, monkeypatch, variables):
    monkeypatch.setattr(os, "isatty", lambda _: True)
    assert ids(launch(variables, 0)) == list(range(16))


@pytest.mark.parametrize("task", [0, 1])
@pytest.mark.parametrize(
    "variables", ["RANK={rank}", "WORLD_SIZE=2", "SLURM_PROCID={rank}", "PMIX_RANK={rank}"]
)
def test_half_of_the_answer_is_refused_unless_a_process_group_follows(
    launch, monkeypatch, variables, task
):
    loader = launch(variables, task)
    with pytest.raises(BatchwireError, match=f"{variables.partition('=')[0]}.*rank and world_size"):
        next(iter(loader))
    assert ids(launch(variables, task, rank=2, world_size=4)) == [8, 9, 10, 11]
    monkeypatch.setattr(ranks, "_of_torch", lambda: (3, 4))
    assert ids(loader) == [12, 13, 14, 15]
