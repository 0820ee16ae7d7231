"""Users' code whose results depend on which rows a shard has. It imports no torch."""

import random

import numpy as np
import pyarrow as pa


def drawn(row):
    return {"id": row["id"], "python": random.random(), "numpy": np.random.rand(2)}


class Drawn:
    def __len__(self):
        return 24

    def __getitem__(self, index):
        return drawn({"id": index})


def _with(batch, value, name="y"):
    values = [value(row) for row in batch["id"].to_pylist()]
    return pa.record_batch({"id": batch["id"], name: values})


def late_nulls(batch, seeds):
    return _with(batch, lambda row: None if row > 20 and row % 2 else row)


def late_lengths(batch, seeds):
    return _with(batch, lambda row: [row] * (2 if row < 12 else 3))


def late_widths(batch, seeds):
    rows = batch["id"].to_numpy()
    wide = rows.max() >= 12
    return pa.record_batch({"id": rows, "y": rows * 1000 if wide else rows.astype(np.int8)})


def late_text(batch, seeds):
    is_late = max(batch["id"].to_pylist()) >= 12
    return _with(batch, str if is_late else int)


def late_name(batch, seeds):
    return _with(batch, int, "z" if max(batch["id"].to_pylist()) >= 12 else "y")


def has_id(batch, seeds):
    return {"has_id": batch["id"].is_valid()}
