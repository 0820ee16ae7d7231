"""The working tree's speed beside that of a commit, whose code comes from git history."""

import contextlib
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

import batchwire
from harness import (
    ROOT,
    TRANSPORTS,
    connect,
    epoch_rate,
    fleet,
    heading,
    in_turns,
    row,
    share,
    shuffled,
    whole,
)
from workloads import WORKLOADS

PACKAGES = "proto", "service", "client"


@dataclass(frozen=True)
class Case:
    """A workload, with the settings of its servers and the options of its dataset and loader."""

    workload: str
    settings: dict = field(default_factory=dict)
    selection: dict = field(default_factory=dict)
    loading: dict = field(default_factory=dict)
    servers: int = 1
    sharded: bool = False
    files: int | None = None
    mixed: bool = False

    def path(self):
        workload = WORKLOADS[self.workload]
        return workload.files(self.files) if self.sharded or self.files else workload.parquet()


CASES = {name: Case(name) for name in WORKLOADS} | {
    "many files": Case("small", files=10_000),
    "filtered": Case("small", selection={"filters": [("label", "<", 5)]}),
    "mixed": Case("tokens", mixed=True),
    "packed": Case("ragged", {"pack": {"length": 1024, "end_token": 0}}),
    "grouped": Case("ragged", loading={"group_by_length": "input_ids"}),
    "streamed": Case("tokens", {"mode": "stream", "window": "2GiB"}),
    "replicas": Case("tokens", servers=2),
    "shards": Case("tokens", servers=4, sharded=True),
}


def train(root, name):
    """Runs with the code in `root`. Reads an epoch over the transport that each input line names.

    Each epoch has a new loader, so that nothing is fetched outside the time of its turn.
    """
    if not Path(batchwire.__file__).is_relative_to(root):
        sys.exit(f"The trainer imported {batchwire.__file__}, and not the code in {root}.")
    case, datasets = CASES[name], {}
    workload = WORKLOADS[case.workload]
    settings = workload.settings | case.settings
    with fleet(case.path(), case.servers, case.sharded, **settings) as addresses:
        for epoch, transport in enumerate(map(str.strip, sys.stdin)):
            if transport not in datasets:
                datasets[transport] = connect(workload, addresses, transport, **case.selection)
            data = datasets[transport]
            if case.mixed:
                data = batchwire.Mixture([(data, 0.7), (data, 0.3)], rows_per_epoch=len(data))
            with shuffled(data, workload.batch_size, **case.loading) as loader:
                loader.set_epoch(epoch)
                rate = epoch_rate(loader)
            print(rate, flush=True)


def one_turn(contender):
    trainer, transport = contender
    print(transport, file=trainer.stdin, flush=True)
    if not (answer := trainer.stdout.readline()):
        sys.exit("A trainer failed. Its error is above.")
    return float(answer)


def one_start(name, roots, transports, rounds):
    """The rates of one trainer for each version, by transport, version and round."""
    with contextlib.ExitStack() as stack:
        trainers = []
        for root in roots:
            paths = [*(root / package for package in PACKAGES), ROOT / "benchmarks"]
            script = f"import commit; commit.train({str(root)!r}, {name!r})"
            trainer = subprocess.Popen(
                [sys.executable, "-c", script],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            trainers.append(stack.enter_context(trainer))
        contenders = [(trainer, transport) for transport in transports for trainer in trainers]
        return np.reshape(in_turns(one_turn, contenders, rounds), (len(transports), 2, rounds))


@contextlib.contextmanager
def code_of(commit):
    """A temporary folder with a commit's packages."""
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", commit, *PACKAGES], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        yield Path(folder)


def commit(commit="e49fea3", cases=tuple(CASES), transports=TRANSPORTS, starts=4, rounds=3):
    """The working tree's rate as a share of a commit's.

    Each version's servers and trainer are started `starts` times, since a process can be lucky for
    its whole life. After a round of warm-up they alternate whole epochs, on each transport.
    """
    heading("Case", "Transport", "Rows/s", f"At {commit}", "Ratio (middle half)")
    with code_of(commit) as earlier:
        for name in cases:
            CASES[name].path()
            rates = []
            for start in range(starts):
                # Each version is in turn the first to start, and the first of each pair of epochs.
                order = -1 if start % 2 else 1
                roots = [ROOT, earlier][::order]
                rates.append(one_start(name, roots, transports, rounds)[:, ::order])
            for transport, (ours, theirs) in zip(transports, np.dstack(rates), strict=True):
                row(name, transport, whole(ours), whole(theirs), share(ours, theirs))
