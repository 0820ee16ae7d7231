"""Each workload, shuffled and as torch tensors, through batchwire, its peers and two references."""

import contextlib
import json
import os
import platform
import tempfile
from importlib.metadata import version
from pathlib import Path

import numpy as np

import peers
import report
import tensors
import trainer
from contenders import CONTENDERS, wire_bytes
from workloads import DATA, WORKLOADS

WARM_UP_SECONDS, TRIAL_SECONDS, CHECK_SECONDS = 0.5, 0.75, 3
PACKAGES = (
    *("torch", "pyarrow", "grpcio", "numpy", "simplejpeg", "opencv-python-headless"),
    *("datasets", "grain", "litdata", "pylance", "nvidia-dali-cuda120"),
)


def convert(name, workload, folder):
    """Fills `folder`, and gives the seconds to the first batch from the Parquet file alone."""
    folder.mkdir()
    settings = CONTENDERS[name].choices[workload.name][0]
    with trainer.started(name, workload, folder, settings) as (_, seconds):
        pass
    os.sync()
    return seconds


def start_fastest(name, workload, folder, stack):
    """Tries each of a contender's settings, and leaves the fastest running until `stack` closes."""
    choices, trials, best = CONTENDERS[name].choices[workload.name], [], None
    winner = stack.enter_context(contextlib.ExitStack())
    for settings in choices:
        with contextlib.ExitStack() as trial:
            call, warm = trial.enter_context(trainer.started(name, workload, folder, settings))
            trainer_mib, server_mib = call("peaks", WARM_UP_SECONDS)
            rate = call("run", TRIAL_SECONDS)[0] if len(choices) > 1 else None
            trials.append({"settings": settings, "rows_per_second": rate})
            if best is None or rate > best[0]:
                result = {"settings": settings, "trials": trials, "warm_seconds": warm}
                best = rate, call, result | {"trainer_mib": trainer_mib, "server_mib": server_mib}
                winner.close()
                winner.push(trial.pop_all())
    return best[1:]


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


def turn_order(names, number, rounds):
    """Each round starts further along, and every other one runs backwards."""
    first = number * len(names) // rounds
    return (names[first:] + names[:first])[:: -1 if number % 2 else 1]


def measure(workload, names, rounds, seconds):
    results, calls, cold = {}, {}, {}
    row_gigabytes, rows = wire_bytes(workload) / workload.rows / 1e9, expected_rows(workload)
    with contextlib.ExitStack() as stack:
        stores = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=DATA)))
        for name in names:
            contender = CONTENDERS[name]
            folder = contender.store and stores / contender.store
            if folder and folder not in cold:
                cold[folder] = convert(name, workload, folder)
            calls[name], result = start_fastest(name, workload, folder, stack)
            results[name] = result | {
                "kind": contender.kind,
                "cached_pixels": contender.cached_pixels,
                "cold_seconds": cold.get(folder, result["warm_seconds"]),
                "rows_checked": 0 if name == "raw TCP" else check(name, calls[name], *rows),
                "rows_per_second": [],
                "trainer_cpu_s_per_gb": [],
            }
        for number in range(rounds):
            for name in turn_order(names, number, rounds):
                rate, row_cpu = calls[name]("run", seconds)
                results[name]["rows_per_second"].append(rate)
                results[name]["trainer_cpu_s_per_gb"].append(row_cpu / row_gigabytes)
    return results


def named(text):
    """The contenders whose names contain this text."""
    names = [name for name in CONTENDERS if text.lower() in name.lower()]
    if not names:
        raise SystemExit(f"{text!r} is in none of: {'; '.join(CONTENDERS)}")
    return [text] if text in names else names


def compare(workloads=tuple(WORKLOADS), only=(), rounds=5, seconds=1.0, out=Path("build/bench")):
    """batchwire beside its peers, on each workload.

    `only` picks contenders by their names or parts of them, such as batchwire, socket or grain.
    `seconds` is the length of a turn.
    """
    chosen = {name for text in only for name in named(text)} or CONTENDERS
    found = {
        "machine": {"cores": os.cpu_count(), "python": platform.python_version()},
        "versions": {package: version(package) for package in PACKAGES},
        "workloads": {},
    }
    for workload in workloads:
        names = [n for n, each in CONTENDERS.items() if n in chosen and workload in each.choices]
        if not names:
            continue
        results = measure(WORKLOADS[workload], names, rounds, seconds)
        found["workloads"][workload] = results
        report.show_workload(workload, results)
        out.mkdir(parents=True, exist_ok=True)
        (out / "compare.json").write_text(json.dumps(found, indent=1))
        report.draw(found, out / "compare.svg")
    report.show_ratios(found["workloads"])
