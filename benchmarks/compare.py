"""Each workload, shuffled and as torch tensors, through batchwire, its peers and two references."""

import argparse
import contextlib
import json
import os
import platform
import shutil
import statistics
import tempfile
from importlib.metadata import version
from pathlib import Path

import numpy as np

import chart
import peers
import tensors
import trainer
from contenders import CONTENDERS, wire_bytes
from workloads import DATA, WORKLOADS

TRIAL_SECONDS, CHECK_SECONDS = 1, 4


def best_settings(name, workload, folder):
    def rate(settings):
        with trainer.started(name, workload, folder, settings) as (call, _):
            call("run", TRIAL_SECONDS / 2)
            return call("run", TRIAL_SECONDS)[0]

    choices = CONTENDERS[name][1]
    return max(choices, key=rate) if len(choices) > 1 else choices[0]


def cold_seconds(name, workload, folder, settings):
    """To the first batch from the Parquet file alone. What it converts stays in `folder`."""
    shutil.rmtree(folder)
    folder.mkdir()
    with trainer.started(name, workload, folder, settings) as (_, seconds):
        return seconds


def expected_rows(workload):
    """The columns that identify a row, and every row's hash. Random crops cannot be compared."""
    names = ["label"] if workload.name == "jpeg" else next(peers.groups(workload)).column_names
    batches = (tensors.from_arrow(table.select(names)) for table in peers.groups(workload))
    return names, np.concatenate([tensors.row_hashes(batch, names) for batch in batches])


def check(name, call, names, expected):
    """How many rows were checked. A peer that is too slow for an epoch is checked on its start."""
    found, whole = call("delivered", names, CHECK_SECONDS)
    problems = {
        "rows that are not in the data": not np.isin(found, expected).all(),
        "a row twice": len(np.unique(found)) < len(found),
        "too few rows": whole and len(found) < len(expected),
        "unshuffled rows": np.mean(found == expected[: len(found)]) > 0.1,
    }
    for problem in filter(problems.get, problems):
        raise SystemExit(f"{name} delivered {problem}.")
    return len(found)


def spread(values):
    return {"median": statistics.median(values), "least": min(values), "most": max(values)}


def measure(workload, names, rounds, seconds):
    results, calls = {}, {}
    row_gigabytes, rows = wire_bytes(workload) / workload.rows / 1e9, expected_rows(workload)
    with contextlib.ExitStack() as stack:
        for name in names:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=DATA)))
            settings = best_settings(name, workload, folder)
            cold = None if name == "raw TCP" else cold_seconds(name, workload, folder, settings)
            calls[name], warm = stack.enter_context(
                trainer.started(name, workload, folder, settings)
            )
            results[name] = {"settings": settings, "cold_seconds": cold, "warm_seconds": warm}
            results[name]["trainer_mib"], results[name]["server_mib"] = calls[name]("peaks", 1)
        os.sync()
        runs = [{name: call("run", seconds) for name, call in calls.items()} for _ in range(rounds)]
        for name, result in results.items():
            result["rows_per_second"] = spread([run[name][0] for run in runs])
            result["trainer_cpu_s_per_gb"] = spread([run[name][1] / row_gigabytes for run in runs])
            result["batchwire_ratio"] = spread([run["batchwire"][0] / run[name][0] for run in runs])
            result["rows_checked"] = 0 if name == "raw TCP" else check(name, calls[name], *rows)
    return results


def show(workload, results):
    print(
        f"\n| {workload} | Rows/s | Spread | batchwire is | Trainer CPU, s/GB | Trainer, MiB "
        "| Server, MiB | Cold, s | Warm, s |\n" + "|---" * 9 + "|"
    )
    for name, result in results.items():
        rate, settings = result["rows_per_second"], result["settings"]
        chosen = [name, settings.get("form"), settings.get("workers") and "2 workers"]
        cells = [
            ", ".join(filter(None, chosen)),
            f"{rate['median']:,.0f}",
            f"±{(rate['most'] - rate['least']) / 2 / rate['median']:.0%}",
            f"{result['batchwire_ratio']['median']:.2f}x",
            f"{result['trainer_cpu_s_per_gb']['median']:.2f}",
            f"{result['trainer_mib']:,.0f}",
            f"{result['server_mib']:,.0f}" if result["server_mib"] else "",
            f"{result['cold_seconds'] or 0:.1f}",
            f"{result['warm_seconds']:.1f}",
        ]
        # Raw TCP loads nothing, so its memory and its start say nothing.
        cells[5:] = [""] * 4 if name == "raw TCP" else cells[5:]
        print(f"| {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--against", nargs="*", choices=CONTENDERS, default=list(CONTENDERS)[1:])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1.5, help="of each turn")
    parser.add_argument("--out", type=Path, default=Path("build/bench"))
    given = parser.parse_args()
    packages = "torch", "pyarrow", "grpcio", "numpy", "datasets", "pylance", "pillow"
    report = {
        "machine": {"cores": os.cpu_count(), "python": platform.python_version()},
        "versions": {package: version(package) for package in packages},
        "workloads": {},
    }
    for name in given.workloads:
        WORKLOADS[name].parquet()
        results = measure(
            WORKLOADS[name], ["batchwire", *given.against], given.rounds, given.seconds
        )
        report["workloads"][name] = results
        show(name, results)
        given.out.mkdir(parents=True, exist_ok=True)
        (given.out / "compare.json").write_text(json.dumps(report, indent=1))
        chart.draw(report, given.out / "compare.svg")


if __name__ == "__main__":
    main()
