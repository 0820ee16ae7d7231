"""Runs the examples of examples/frameworks in child processes, and records what they train on.

Importing the frameworks takes longer than any run, so a fork server imports them once and every
rank of every run is forked from it. Only torchrun starts its own ranks, with this file as script.
"""

import contextlib
import importlib
import json
import multiprocessing
import multiprocessing.forkserver
import os
import signal
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

import batchwire
from support.processes import ROOT
from support.servers import free_port

EXAMPLES = ROOT / "examples" / "frameworks"
ENVIRONMENT = {
    "PYTHONPATH": os.pathsep.join([str(ROOT / "tests"), str(EXAMPLES)]),
    "ACCELERATE_USE_CPU": "true",
    "CUDA_VISIBLE_DEVICES": "",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
}
FORKS = multiprocessing.get_context("forkserver")


@contextlib.contextmanager
def fork_server(*preload):
    """A process has only one, so this ends the servers' own. None of them may be running."""
    multiprocessing.forkserver._forkserver._stop()
    FORKS.set_forkserver_preload(["support.stacks", *preload])
    with pytest.MonkeyPatch.context() as patch:
        for name, value in ENVIRONMENT.items():
            patch.setenv(name, value)
        multiprocessing.forkserver.ensure_running()
    try:
        yield
    finally:
        multiprocessing.forkserver._forkserver._stop()


@dataclass
class Run:
    """What one run left in its folder."""

    folder: Path

    def lines(self, name):
        """For each step, what each rank wrote. A killed rank may be a step behind the others."""
        files = sorted(self.folder.glob(f"{name}-*.jsonl"))
        ranks = [map(json.loads, path.read_text().splitlines()) for path in files]
        return list(zip(*ranks, strict=False))

    def batches(self, name="train"):
        """The global batches, without repeated rows."""
        return [[row for rows in step for row in rows] for step in self.lines(name)]

    @property
    def results(self):
        return self.lines("result")[0]

    @property
    def result(self):
        first, *others = self.results
        assert all(other == first for other in others)
        return first

    @property
    def output(self):
        return "".join(path.read_text() for path in sorted(self.folder.glob("output-*")))


def rows_of(batch):
    if "x" in batch:
        return batch["x"].tolist()
    return [[token for token in row if token] for row in batch["input_ids"].tolist()]


def weights(model):
    return [value for tensor in model.parameters() for value in tensor.flatten().tolist()]


def record(folder, function, *arguments, kill_at=None, **options):
    """Call `function`, and die on the spot if it asks for more than `kill_at` training batches."""
    folder.mkdir(exist_ok=True)
    iterate, taken = batchwire.Loader.__iter__, 0

    def write(name, value):
        with (folder / f"{name}-{os.environ.get('RANK', 0)}.jsonl").open("a") as file:
            print(json.dumps(value), file=file)

    def watched(loader):
        nonlocal taken
        training = loader.state_dict()["selection"]["shuffle"]
        for batch in iterate(loader):
            if training and taken == kill_at:
                os.kill(os.getpid(), signal.SIGKILL)
            taken += training
            write("train" if training else "test", [] if loader.repeated else rows_of(batch))
            yield batch

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(batchwire.Loader, "__iter__", watched)
        result = function(*arguments, **options)
    write("result", weights(result) if hasattr(result, "parameters") else result)


def run_rank(variables, folder, target, arguments, options):
    os.environ.update(variables)
    os.chdir(folder)
    with (folder / f"output-{variables.get('RANK', 0)}").open("w") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    module, name = target.rsplit(".", 1)
    record(folder, getattr(importlib.import_module(module), name), *arguments, **options)


def launch(folder, target, *arguments, ranks=1, **options):
    """Call `target`, a "module.function", on each rank, with a launcher's variables."""
    folder.mkdir()
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    job |= {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    processes = []
    try:
        for rank in range(ranks):
            variables = job | {"RANK": rank, "LOCAL_RANK": rank} if ranks > 1 else {}
            variables = {name: str(value) for name, value in variables.items()}
            process = FORKS.Process(
                target=run_rank, args=(variables, folder, target, arguments, options)
            )
            process.start()
            processes.append(process)
        for process in processes:
            process.join(120 / ranks)
        codes = [process.exitcode for process in processes]
    finally:
        for process in processes:
            if process.is_alive():
                process.kill()
            process.join()
    run = Run(folder)
    expected = -signal.SIGKILL in codes if "kill_at" in options else codes == [0] * ranks
    assert expected, f"exit codes {codes}\n{run.output}"
    return run


def under_torchrun(address, folder, *names):
    import torch.distributed
    import with_torchrun

    torch.distributed.init_process_group("gloo")
    for name in names:
        kill_at = 17 if name == "killed" else None
        saved = Path(folder, f"{name}-checkpoints")
        record(Path(folder, name), with_torchrun.train, address, saved, kill_at=kill_at)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    under_torchrun(*sys.argv[1:])
