"""What a loader holds at the most, for skewed rows on shards. The benchmarks use it too."""

import gc
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow as pa

from batchwire import Arrays, Loader
from batchwire_proto import channel
from support.rows import save

LARGE = 200_000


def save_skewed(folder, files, large_rows, small_rows):
    """Each file has rows of one byte, and then rows of `LARGE`."""
    sizes = [1] * small_rows + [LARGE] * large_rows
    offsets = np.append(0, np.cumsum(sizes))
    values = pa.LargeListArray.from_arrays(offsets, np.ones(offsets[-1], np.uint8))
    for file in range(files):
        rows = np.arange(len(sizes)) + file * len(sizes)
        save(folder / f"{file:03}.arrow", {"id": rows, "x": values})
    return folder


def ring_bytes():
    """The shared memory of this process, which tracemalloc does not see."""
    maps = Path("/proc/self/maps").read_text().splitlines()
    spans = [line.split()[0].split("-") for line in maps if "batchwire-ring" in line]
    return sum(int(stop, 16) - int(start, 16) for start, stop in spans)


def peak_of_epoch(data, batch_size, budget, pause, **options):
    """The ids, and the peak of buffers and rings. It pauses at its first batch of large rows."""
    loader = Loader(
        data, batch_size, prefetch_bytes=budget, collate_fn=Arrays(masks=False), **options
    )
    seen, rings = [], 0
    # The first loader of a process allocates a large block, which is never touched.
    channel.keep_freed_memory()
    gc.collect()
    tracemalloc.start()
    try:
        for batch in loader:
            seen.append(batch["id"].copy())
            if batch["x"].shape[1] > 1:
                time.sleep(pause)
                if pause or len(seen) % 16 == 0:
                    rings = max(rings, ring_bytes())
                pause = 0
        return np.concatenate(seen), tracemalloc.get_traced_memory()[1] + rings
    finally:
        tracemalloc.stop()
