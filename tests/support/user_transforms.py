"""Users' code, for the servers that the tests start."""

import os
import time
from pathlib import Path

import pyarrow as pa

_KEPT = []


def noisy(batch, seeds, augment):
    batch = batch.append_column("seed", pa.array(seeds))
    return batch.append_column("augmented", pa.array([augment] * len(batch), pa.bool_()))


def brightness(batch, seeds):
    means = batch["image"].to_numpy_ndarray().mean(axis=(1, 2, 3))
    return pa.record_batch({"id": batch["id"], "mean": means})


def pid(batch, seeds):
    return batch.append_column("pid", pa.array([os.getpid()] * len(batch), pa.int64()))


def same(batch, seeds):
    return batch


def busy(batch, seeds, augment):
    """Never lets go of the GIL, and so of no signal handler either."""
    if augment:
        Path("busy").touch()
        sum(range(10**15))
    return batch


def heavy(batch, seeds):
    """Keeps 60 MiB for as long as its process lives."""
    if not _KEPT:
        _KEPT.append(b"x" * 60 * 2**20)
    time.sleep(0.02)
    return batch


def fails_at_300(batch, seeds, augment):
    if augment and 300 in batch["id"].to_pylist():
        raise ValueError("no")
    return batch


def slow(batch, seeds):
    time.sleep(0.3)
    return batch


def very_slow(batch, seeds, augment):
    time.sleep(2.5 * augment)
    return batch


def faulty(batch, seeds):
    """Each row from 1,000 to 1,007 goes wrong in its own way. No sample holds them."""
    ids = batch["id"].to_pylist()
    if 1001 in ids:
        raise KeyError("no such thing")
    if 1000 in ids:
        raise KeyboardInterrupt
    if 1002 in ids:
        return batch.slice(0, 0)
    if 1003 in ids:
        return ids
    if 1004 in ids:
        return pa.record_batch({"id": pa.nulls(len(ids), pa.int64())})
    if 1005 in ids:
        return pa.record_batch({"other": ids})
    if 1006 in ids:
        os._exit(1)
    if 1007 in ids and not Path("crashed").exists():
        Path("crashed").touch()
        os._exit(1)
    return batch


def stuck(batch, seeds, augment):
    time.sleep(600 * augment)
    return batch


def bounds(batch, seeds):
    members = {"low": batch["id"], "high": pa.array(batch["id"].to_numpy() + 1)}
    names = os.environ.get("BOUNDS", "low,high").split(",")
    return pa.record_batch({"s": pa.StructArray.from_arrays(list(map(members.get, names)), names)})


def swell(batch, seeds, augment):
    """Gives each row `size` bytes, but only one in the sample that the server takes at start."""
    rows = zip(batch["id"].to_pylist(), batch["size"].to_pylist(), strict=True)
    blobs = [bytes([row % 256]) * (size if augment else 1) for row, size in rows]
    return pa.record_batch({"id": batch["id"], "blob": blobs})
