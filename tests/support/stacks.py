"""Runs the examples of examples/frameworks in child processes, and records what they train on.

Importing the frameworks takes longer than any run, so a fork server imports them once and every
rank of every run is forked from it. torchrun forks its own ranks, with this file as their script.
"""

import contextlib
import importlib
import json
import os
import pickle
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

import batchwire
from support.forking import ForkServer
from support.processes import ROOT
from support.servers import free_port

EXAMPLES = ROOT / "examples" / "frameworks"
ENVIRONMENT = {
    "PYTHONPATH": os.pathsep.join(map(str, [ROOT / "tests", EXAMPLES, ROOT / "examples/chat"])),
    "ACCELERATE_USE_CPU": "true",
    "CUDA_VISIBLE_DEVICES": "",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
}
PYTHON = ForkServer(
    "support.parallel_scenarios",
    "support.stack_scenarios",
    "torch.distributed.algorithms.ddp_comm_hooks",
    "torch.distributed.run",
    "transformers.models.gpt2.modeling_gpt2",
    "transformers.models.llama.modeling_llama",
    "with_accelerate",
    env=ENVIRONMENT,
)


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
    rows = batch.get("input_ids", batch.get("chosen_input_ids")).tolist()
    return [[token for token in row if token] for row in rows]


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


def run_rank():
    """Makes the call that `launch` left in the working folder."""
    target, arguments, options = pickle.loads(Path("call.pickle").read_bytes())
    module, name = target.rsplit(".", 1)
    record(Path.cwd(), getattr(importlib.import_module(module), name), *arguments, **options)
    # Taking the frameworks' modules apart would take longer than the run.
    sys.stdout.flush()
    os._exit(0)


def launch(folder, target, *arguments, ranks=1, python=PYTHON, **options):
    """Call `target`, a "module.function", on each rank, with a launcher's variables."""
    folder.mkdir()
    (folder / "call.pickle").write_bytes(pickle.dumps((target, arguments, options)))
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    job |= {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    processes = []
    try:
        for rank in range(ranks):
            variables = job | {"RANK": rank, "LOCAL_RANK": rank} if ranks > 1 else {}
            variables = {name: str(value) for name, value in variables.items()}
            code, output = "from support.stacks import run_rank; run_rank()", f"output-{rank}"
            files = dict.fromkeys(["stdout", "stderr"], folder / output)
            processes.append(python.start("-c", code, env=variables, cwd=folder, **files))
        deadline = time.monotonic() + 120
        for process in processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(0, deadline - time.monotonic()))
        codes = [process.poll() for process in processes]
    finally:
        for process in processes:
            process.kill()
            process.wait()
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
