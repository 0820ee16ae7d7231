"""Preparing Parquet, CSV and JSON Lines, beside pyarrow reading them and writing an Arrow file."""

import json
import os
import statistics
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.json
import pyarrow.parquet as pq

from batchwire_service.cache.store import CacheStore
from batchwire_service.config.dataset import DatasetSettings
from batchwire_service.ingest.discovery import discover
from batchwire_service.ingest.prepare import prepare
from scaling import Peaks, in_fresh_process
from workloads import DATA, tabular

ROWS, GROUP_ROWS = 300_000, 100_000
READERS = {"parquet": pq.read_table, "csv": pyarrow.csv.read_csv, "jsonl": pyarrow.json.read_json}


def sample():
    random = np.random.default_rng(0)
    text = [f"item {number} of some list" for number in random.integers(10**9, size=GROUP_ROWS)]
    return pa.table(tabular(random, GROUP_ROWS) | {"text": text})


def source(kind, rows):
    """The same 100,000 rows over and over, in one file."""
    path = DATA / f"prepare-{rows}.{kind}"
    if not path.exists():
        DATA.mkdir(parents=True, exist_ok=True)
        table, partial = sample(), path.with_suffix(".partial")
        if kind == "jsonl":
            lines = "".join(json.dumps(row) + "\n" for row in table.to_pylist())
            with partial.open("w") as file:
                file.writelines([lines] * (rows // GROUP_ROWS))
        else:
            open_writer = pq.ParquetWriter if kind == "parquet" else pyarrow.csv.CSVWriter
            with open_writer(partial, table.schema) as writer:
                for _ in range(rows // GROUP_ROWS):
                    writer.write_table(table)
        partial.rename(path)
    return path


def with_batchwire(path, folder):
    settings, stopping = DatasetSettings(path=str(path)), threading.Event()
    store = CacheStore(folder, 2**40)
    prepare(discover(settings, stopping), settings, store, lambda _: None, stopping)


def with_pyarrow(path, folder):
    table = READERS[path.suffix[1:]](path)
    with pa.ipc.new_file(folder / "table.arrow", table.schema) as writer:
        writer.write_table(table)


def seconds(function, path):
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        function(path, Path(folder))
        return time.perf_counter() - began


def side_by_side(path):
    rounds = [
        [seconds(f, path) for f in (with_batchwire, with_pyarrow)]
        for _ in range(8 if path.suffix == ".parquet" else 4)
    ]
    return [statistics.median(column) for column in zip(*rounds[1:], strict=True)]


def alone(path):
    with Peaks(os.getpid()) as peaks:
        taken = seconds(with_batchwire, path)
    return taken, peaks.mib[os.getpid()]


def main():
    print("| Format | batchwire, s | pyarrow, s | Ratio | Time at 10x | Peak MiB at 1x, 10x |")
    print("|---" * 6 + "|")
    for kind in READERS:
        small, large = source(kind, ROWS), source(kind, 10 * ROWS)
        ours, theirs = in_fresh_process(side_by_side, small)
        (one, low), (ten, high) = (in_fresh_process(alone, path) for path in (small, large))
        print(
            f"| {kind} | {ours:.2f} | {theirs:.2f} | {ours / theirs:.2f}x | {ten / one:.1f}x "
            f"| {low:.0f}, {high:.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
