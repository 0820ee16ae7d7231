"""`batchwire bench`, which measures how fast this machine can read from a server."""

import json
import time
from typing import Any

import batchwire
from batchwire._data.parts import ShardView
from batchwire_service.core.sizes import human


def run(
    dataset: batchwire.Dataset,
    part: ShardView | None,
    batch_size: int,
    seconds: float,
    as_json: bool,
) -> None:
    """Reads shuffled epochs into NumPy arrays, as fast as they come, for about `seconds`."""
    if not len(dataset):
        empty = f"The dataset is empty ({part})" if part else "The dataset is empty"
        raise batchwire.BatchwireError(f"{empty}, so there is nothing to measure.")
    loader = batchwire.Loader(
        dataset, batch_size, shuffle=True, world_size=1, collate_fn=batchwire.Arrays()
    )
    rows = size = 0
    first: float | None = None
    began, cpu = time.perf_counter(), time.process_time()
    while first is None or time.perf_counter() - began < seconds:
        for _ in loader:
            first = first or time.perf_counter() - began
            if time.perf_counter() - began >= seconds:
                break
        stats = loader.stats()
        rows, size = rows + stats["rows"], size + stats["bytes"]
    taken = time.perf_counter() - began
    result: dict[str, Any] = {
        "rows_per_second": rows / taken,
        "bytes_per_second": size / taken,
        "first_batch_seconds": first,
        "cpu_cores": (time.process_time() - cpu) / taken,
        "transport": stats["transport"],
        "verdict": stats["verdict"],
    }
    if part:
        result["part"] = part._asdict()
    if as_json:
        print(json.dumps(result, indent=2))
        return
    print(f"{rows / taken:,.0f} rows/s, {human(size / taken)}/s, at batch size {batch_size}")
    if part:
        print(f"Read from {part}.")
    print(f"Transport: {stats['transport']}")
    print(f"First batch after {1000 * first:.0f} ms, using {result['cpu_cores']:.1f} cores here")
    print(stats["verdict"])
