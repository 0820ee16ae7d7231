"""A small convolutional net on a GPU, fed by batchwire over each transport and by `DataLoader`."""

import contextlib
import dataclasses
import faulthandler
import json
import os
import platform
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch

import batchwire_service
from gpu_cases import Cases, transfer_options
from gpu_loop import Training
from workloads import WORKLOADS

CORES = len(os.sched_getaffinity(0))
TRANSPORTS = "shared_memory", "socket", "grpc"
PACKAGES = (
    *("torch", "numpy", "pyarrow", "grpcio", "protobuf"),
    *("simplejpeg", "cykooz.resizer", "pillow", "opencv-python-headless"),
)


@dataclasses.dataclass(frozen=True)
class Plan:
    """The sizes of a run.

    Attributes:
        workloads: By name.
        copies: How often each is served over, so that an epoch is more than its own start.
        workers: The numbers of them that `DataLoader` is tried with.
        transfer_sizes: The batch sizes at which the transfer options are compared.
    """

    workloads: dict
    copies: dict
    workers: list
    transfer_sizes: list


FULL = Plan(
    WORKLOADS | {"tokens": dataclasses.replace(WORKLOADS["tokens"], rows=32_768)},
    {"pixels": 3, "jpeg": 8, "tokens": 8},
    sorted({0, CORES // 4, CORES // 2, max(0, CORES - 2), CORES}),
    [8, 32, 128, 1024, 8192],
)
DRY = Plan(
    {
        name: dataclasses.replace(WORKLOADS[name], rows=8, batch_size=4, group_rows=4)
        for name in FULL.copies
    },
    dict.fromkeys(FULL.copies, 2),
    [0, 1],
    [4],
)


class Report:
    """The JSON file. It is written again after each case, so a run that is cut off leaves it."""

    def __init__(self, path, **about):
        self._path, self._began = path, time.perf_counter()
        self._content = about | {"finished": False, "failed": [], "cases": {}}
        path.parent.mkdir(parents=True, exist_ok=True)
        self._write()

    @contextlib.contextmanager
    def attempt(self, name):
        """An error in the block fails the run, which goes on after it."""
        try:
            yield
        except Exception:
            self._add(name, {"error": traceback.format_exc()})

    def run(self, name, case, *arguments, **options):
        """The case's figures, or None after an error."""
        with self.attempt(name):
            return self._add(name, case(*arguments, **options))

    def finish(self):
        """Exits with an error if any case failed."""
        self._content["finished"] = True
        self._write()
        print(f"Wrote {self._path}.")
        if failed := self._content["failed"]:
            sys.exit(f"These cases had an error or a wrong checksum: {'; '.join(failed)}.")

    def _add(self, name, result):
        self._content["cases"][name] = result
        if "error" in result or result.get("mismatches"):
            self._content["failed"].append(name)
        self._write()
        print(f"{self._content['elapsed_seconds']:4.0f} s  {name}: {_line(result)}", flush=True)
        return result

    def _write(self):
        self._content["elapsed_seconds"] = time.perf_counter() - self._began
        partial = self._path.with_suffix(".partial")
        partial.write_text(json.dumps(self._content, indent=1))
        partial.replace(self._path)


def _line(result):
    if "error" in result:
        return result["error"]
    if "training" not in result:
        rates = result["rows_per_second"].items()
        return "; ".join(f"{mode} {rate:,.0f} rows/s" for mode, rate in rates)
    figures = result["training"]
    return (
        f"{figures['rows_per_second']:,.0f} rows/s, {figures['idle_share']:.0%} idle, "
        f"{figures.get('share_of_pinned_copy', 0):.0%} of a pinned copy"
    )


def generate(workload):
    """On every core, since a photograph takes many milliseconds."""

    def group(seed):
        return pa.table(workload.make(np.random.default_rng(seed), workload.group_rows))

    with ThreadPoolExecutor(CORES) as pool:
        return pa.concat_tables(pool.map(group, range(workload.rows // workload.group_rows)))


@contextlib.contextmanager
def served(name, table, copies):
    with tempfile.TemporaryDirectory() as folder:
        first = Path(folder, "part-0.arrow")
        with pa.ipc.new_file(str(first), table.schema) as writer:
            writer.write_table(table)
        for number in range(1, copies):
            first.with_stem(f"part-{number}").hardlink_to(first)
        with batchwire_service.local(folder, socket_port=0, **WORKLOADS[name].settings) as server:
            yield server.address


def run_dataloader(report, name, cases, choices):
    rates = {}
    for workers in choices:
        label = f"{name}, DataLoader, trial of {workers} workers"
        if trial := report.run(label, cases.dataloader, workers, trial=True):
            rates[workers] = trial["training"]["rows_per_second"]
    if rates:
        report.run(f"{name}, DataLoader", cases.dataloader, max(rates, key=rates.get))


def run(report, plan, device, seconds):
    training, prepared = Training(device), {}
    # DataLoader forks, which is not safe once gRPC is in use. So all its cases come first.
    for name in ("pixels", "jpeg"):
        with report.attempt(f"{name}, data"):
            workload = plan.workloads[name]
            table = generate(workload)
            cases = Cases(table, workload.batch_size, training, seconds)
            prepared[name] = table, cases
            report.run(f"{name}, references", cases.references)
            run_dataloader(report, name, cases, plan.workers)
    for name, (table, cases) in prepared.items():
        with report.attempt(f"{name}, server"), served(name, table, plan.copies[name]) as address:
            cases.warm_up(address)
            for transport in TRANSPORTS:
                report.run(f"{name}, batchwire, {transport}", cases.batchwire, address, transport)
    with report.attempt("tokens, server"):
        table = generate(plan.workloads["tokens"])
        with served("tokens", table, plan.copies["tokens"]) as address:
            for size in plan.transfer_sizes:
                label = f"tokens, transfer options, batch {size}"
                report.run(label, transfer_options, address, size, device, seconds / 5)


def version(package):
    with contextlib.suppress(metadata.PackageNotFoundError):
        return metadata.version(package)


def gpu(seconds=2.0, out=Path("build/gpu-check.json"), dry_run=False):
    """A small net on a GPU, fed by batchwire and by `DataLoader`.

    Each case trains for `seconds`. A dry run is on the CPU, with a few rows.
    """
    if not dry_run and not torch.cuda.is_available():
        sys.exit("torch finds no CUDA device. --dry-run runs the job on the CPU.")
    # A run that hangs ends here, with the stack of each thread.
    faulthandler.dump_traceback_later(230 + 30 * seconds, exit=True)
    if dry_run:
        torch.set_num_threads(1)  # More would spin beside the server and the other tests.
    device = torch.device("cpu" if dry_run else "cuda")
    report = Report(
        out,
        device="cpu" if dry_run else torch.cuda.get_device_name(),
        cores=CORES,
        versions={"python": platform.python_version()} | {name: version(name) for name in PACKAGES},
        seconds=seconds,
    )
    run(report, DRY if dry_run else FULL, device, seconds)
    report.finish()
