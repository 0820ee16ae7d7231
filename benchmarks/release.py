"""Today's rate over gRPC as a share of a release's, whose code comes from git history."""

import argparse
import contextlib
import inspect
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import batchwire
import batchwire_service
from photographs import SIDE
from workloads import CACHE, WORKLOADS

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from support.processes import ROOT
from support.releases import Code

# Each has its workload, its dataset settings, and what the trainer does differently.
CASES = {name: (name, {}, {}) for name in WORKLOADS} | {
    "jpeg": ("jpeg", {"image": {"random_resized_crop": SIDE, "flip": True}}, {"augment": True}),
    "filtered": ("small", {}, {"filters": [("label", "<", 5)]}),
    "mixed": ("tokens", {}, {"mixed": True}),
    "packed": ("ragged", {"pack": {"length": 1024, "end_token": 0}}, {}),
    "streamed": ("tokens", {"mode": "stream", "window": "2GiB"}, {}),
    "two replicas": ("tokens", {}, {"replicas": 2}),
}


def train(workload, settings, mixed=False, replicas=1, **selection):
    """Runs with either version. For each line of input, it reads one epoch."""
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(
                batchwire_service.local(workload.parquet(), cache_dir=CACHE, **settings)
            )
            for _ in range(replicas)
        ]
        if "transport" in inspect.signature(batchwire.Dataset).parameters:
            selection["transport"] = "grpc"
        data = batchwire.Dataset([server.address for server in servers], **selection)
        if mixed:
            data = batchwire.Mixture([(data, 0.7), (data, 0.3)], rows_per_epoch=len(data))
        loader = batchwire.Loader(data, workload.batch_size, shuffle=True, device="cpu")
        for _ in sys.stdin:
            began = time.perf_counter()
            rows = sum(next(iter(batch.values())).shape[0] for batch in loader)
            print(rows / (time.perf_counter() - began), flush=True)


@contextlib.contextmanager
def started(code, case):
    """Gives the function that has an epoch read, and returns its rows a second."""
    command = [sys.executable, __file__, "--train", case]
    pipes = dict.fromkeys(["stdin", "stdout"], subprocess.PIPE)
    with subprocess.Popen(command, env=os.environ | code.env, text=True, **pipes) as trainer:

        def turn():
            print(file=trainer.stdin, flush=True)
            return float(trainer.stdout.readline())

        turn()
        yield turn


def compare(case, versions, starts, rounds):
    """A process can be lucky for its whole life, so both are started several times."""
    pairs = []
    for start in range(starts):
        with contextlib.ExitStack() as stack:
            # Each version is in turn the first to start, and to take its memory.
            order = -1 if start % 2 else 1
            turns = [stack.enter_context(started(code, case)) for code in versions[::order]]
            today, released = turns[::order]
            for _ in range(rounds):
                a, b, c, d = (turn() for turn in (today, released, released, today))
                pairs += (a, b), (d, c)
    ours, theirs = map(statistics.median, zip(*pairs, strict=True))
    low, ratio, high = statistics.quantiles([a / b for a, b in pairs])
    print(
        f"| {case} | {ours:,.0f} | {theirs:,.0f} | {ratio:.1%} | {low:.0%} to {high:.0%} |",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--commit", default="51425d5")
    parser.add_argument("--starts", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=3, help="of four turns, after each start")
    parser.add_argument("--train", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.train:
        workload, settings, options = CASES[given.train]
        return train(WORKLOADS[workload], settings, **options)
    print(
        "| Case | Rows/s today | Rows/s released | Median ratio | Middle half |\n"
        + "|---" * 5
        + "|"
    )
    with tempfile.TemporaryDirectory() as folder:
        versions = Code(ROOT), Code.of_commit(given.commit, Path(folder))
        for case in given.cases:
            WORKLOADS[CASES[case][0]].parquet()
            compare(case, versions, given.starts, given.rounds)
    return None


if __name__ == "__main__":
    main()
