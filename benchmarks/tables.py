"""Preparing Delta, Iceberg and Lance tables, beside their libraries writing them as Arrow files.

`python benchmarks/tables.py [ROWS]`. Each library is timed in every way that it offers to read a
table, whole and streamed, and its fastest counts.
"""

import shutil
import statistics
import sys
from functools import partial
from pathlib import Path

import deltalake
import lance
import pyarrow as pa
from pyiceberg.table import StaticTable

from preparing import GROUP_ROWS, alone, sample, seconds, with_batchwire
from scaling import in_fresh_process
from workloads import DATA

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from support.table_formats import FORMATS, Writer

ROWS, ROUNDS = 1_000_000, 5


def source(kind, rows):
    """The same 100,000 rows over and over, in three commits, so files grow with the rows."""
    path = DATA / f"table-{rows}.{kind}"
    if not (done := path.with_name(f"{path.name}.done")).exists():
        shutil.rmtree(path, ignore_errors=True)
        DATA.mkdir(parents=True, exist_ok=True)
        table, writer = pa.concat_tables([sample()] * -(-rows // GROUP_ROWS)), Writer(kind, path)
        for commit in range(3):
            start, stop = rows * commit // 3, rows * (commit + 1) // 3
            writer.append(table.slice(start, stop - start))
        done.touch()
    return path


def iceberg_scan(path):
    return StaticTable.from_metadata(str(max(path.glob("metadata/*.metadata.json")))).scan()


READERS = {
    "delta": {
        "to_pyarrow_table": lambda path: deltalake.DeltaTable(path).to_pyarrow_table(),
        "to_pyarrow_dataset": lambda path: (
            deltalake.DeltaTable(path).to_pyarrow_dataset().scanner().to_reader()
        ),
        "scan": lambda path: deltalake.DeltaTable(path).scan(),
    },
    "iceberg": {
        "to_arrow": lambda path: iceberg_scan(path).to_arrow(),
        "to_arrow_batch_reader": lambda path: iceberg_scan(path).to_arrow_batch_reader(),
    },
    "lance": {
        "to_table": lambda path: lance.dataset(path).to_table(batch_size=65_536),
        "to_reader": lambda path: lance.dataset(path).scanner().to_reader(),
        "to_reader, 65,536 rows": lambda path: (
            lance.dataset(path).scanner(batch_size=65_536).to_reader()
        ),
    },
}


def with_library(read, path, folder):
    batches = pa.RecordBatchReader.from_stream(read(path))
    with pa.ipc.new_file(folder / "table.arrow", batches.schema) as writer:
        for batch in batches:
            writer.write_batch(batch)


def side_by_side(path):
    """batchwire's seconds, and the library's least with the name of that way."""
    ways = READERS[path.suffix[1:]]
    functions = [with_batchwire, *(partial(with_library, read) for read in ways.values())]
    rounds = [[seconds(function, path) for function in functions] for _ in range(1 + ROUNDS)]
    ours, *theirs = (statistics.median(column) for column in zip(*rounds[1:], strict=True))
    return ours, *min(zip(theirs, ways, strict=True))


def main():
    rows = int(sys.argv[1]) if sys.argv[1:] else ROWS
    print(
        "| Format | batchwire, s | Library, s | Its fastest way | Ratio | Time at 10x "
        "| Peak MiB at 1x, 10x |"
    )
    print("|---" * 7 + "|")
    for kind in FORMATS:
        small, large = (in_fresh_process(source, kind, n) for n in (rows, 10 * rows))
        ours, theirs, way = in_fresh_process(side_by_side, small)
        (one, low), (ten, high) = (in_fresh_process(alone, path) for path in (small, large))
        print(
            f"| {kind} | {ours:.2f} | {theirs:.2f} | {way} | {ours / theirs:.2f}x "
            f"| {ten / one:.1f}x | {low:.0f}, {high:.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
