"""What a trainer holds while it reads from 32 shards, against `prefetch_bytes`. Linux only.

"Buffers" is the peak that tracemalloc sees, plus Arrow's and the rings of shared memory. It may
pass `prefetch_bytes` by one batch. "Process" is the growth of all anonymous memory over an idle
trainer, so it also has gRPC's own buffers, the threads and what the allocators keep.
"""

import argparse
import itertools
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa

import batchwire
from scaling import Peaks, in_fresh_process

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from support.held_memory import LARGE, peak_of_epoch, save_skewed
from support.servers import TRANSPORTS
from support.shards import addresses, configure, serve_shards

MIB = 2**20
BATCH_SIZE, LARGE_ROWS, SMALL_ROWS = 8, 1600, 8000
# Grouping brings the large rows of all shards at once, where the mean promised small ones.
ROWS = {"even": {}, "skewed": {"group_by_length": "x", "group_rows": 2**20}}


def measure(shards, name, transport, budget, pause):
    dataset = batchwire.Dataset(shards, name, transport=transport)
    # pyarrow imports pandas when it first makes an array, which is no buffer of the loader's.
    pa.array([0])
    with Peaks(me := os.getpid()) as idle:
        time.sleep(0.1)
    with Peaks(me) as busy:
        seen, peak = peak_of_epoch(dataset, BATCH_SIZE, budget, pause, shuffle=True, **ROWS[name])
    if not np.array_equal(np.sort(seen), np.arange(len(dataset))):
        raise RuntimeError("The epoch did not give every row once.")
    peak += pa.default_memory_pool().max_memory()
    return peak / MIB, busy.mib[me] - idle.mib[me]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shards", type=int, default=32)
    parser.add_argument("--budgets", type=int, nargs="+", default=[32, 256], help="in MiB")
    parser.add_argument("--pauses", type=float, nargs="+", default=[0, 2], help="in seconds")
    given = parser.parse_args()
    count, over = given.shards, False
    with tempfile.TemporaryDirectory() as temporary:
        folder, large = Path(temporary), LARGE_ROWS // count
        even = save_skewed(folder / "even", count, large, 0)
        skewed = save_skewed(folder / "skewed", count, large, SMALL_ROWS // count)
        configure(folder, {"even": even, "skewed": skewed})
        with serve_shards(folder, count, "--socket-port", 0) as servers:
            print("| Budget, MiB | Rows | Transport | Pause, s | Buffers, MiB | Process, MiB |")
            print("|---|---|---|---|---|---|")
            for case in itertools.product(given.budgets, ROWS, TRANSPORTS, given.pauses):
                budget, name, transport, pause = case
                reading = addresses(servers), name, transport, budget * MIB, pause
                peak, growth = in_fresh_process(measure, *reading)
                over |= peak > budget + BATCH_SIZE * LARGE / MIB
                print("|", " | ".join(map(str, case)), f"| {peak:.1f} | {growth:.1f} |", flush=True)
    sys.exit("Some buffers passed the budget." if over else 0)


if __name__ == "__main__":
    main()
