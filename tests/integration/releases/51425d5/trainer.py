"""A program written against this release: `trainer.py ADDRESS[,ADDRESS] [RECORD]`.

For each kind of order it prints the batches of two epochs, a state from within the second, and the
batches that follow that state at another batch size and world size. Given an earlier record, it
resumes from the states in that.
"""

import datetime
import hashlib
import json
import sys
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from batchwire import Arrays, Dataset, Loader, Mixture

SELECTED = {"filters": [("id", "not in", [3, 4, 50])], "split": (0.2, 0.9)}
GROUPED = {"group_by_length": "input_ids", "group_rows": 26}
EITHER = [[("kind", "=", "bee")], [("day", ">=", datetime.date(2024, 2, 10)), ("score", "<", 28.5)]]


def mixture(data, weight=2):
    return Mixture([(data("table"), weight), (data("few"), 1)], rows_per_epoch=40)


CASES = {
    "plain": (lambda data: data("table"), {}),
    "plain in order": (lambda data: data("table", columns=["score", "id"]), {"shuffle": False}),
    "plain past 4,096 rows": (lambda data: data("many"), {"batch_size": 600, "drop_last": True}),
    "plain and compressed": (lambda data: data("grid", compression="zstd"), {}),
    "plain from CSV": (lambda data: data("prices"), {"batch_size": 2}),
    "filtered": (lambda data: data("table", filters=EITHER), {}),
    "filtered at length": (lambda data: data("table", filters=[("id", "in", range(9, 400))]), {}),
    "split": (lambda data: data("table", split=(0.0, 0.5)), {}),
    "grouped": (lambda data: data("tokenized"), {"group_by_length": True, "group_rows": 26}),
    "grouped and selected": (lambda data: data("table", **SELECTED), GROUPED),
    "packed": (lambda data: data("packed"), {}),
    "packed and selected": (lambda data: data("packed_lists", **SELECTED), {}),
    "packed from raw tokens": (lambda data: data("packed_raw"), {}),
    "mixed": (mixture, {}),
    "mixed and reweighted": (mixture, {"resume_into": partial(mixture, weight=0.5)}),
    "mixed, streamed and grouped": (
        lambda data: Mixture([(data("streamed", **SELECTED), 3), (data("table"), 2)]),
        GROUPED,
    ),
    "streamed": (lambda data: data("streamed"), {}),
    "streamed, selected and grouped": (lambda data: data("streamed", **SELECTED), GROUPED),
    "streamed and augmented images": (lambda data: data("streamed_images", augment=True), {}),
    "augmented images": (lambda data: data("images", augment=True), {}),
    "transformed images": (lambda data: data("gray"), {}),
    "transformed and augmented": (lambda data: data("transformed", augment=True), {}),
}


def described(batch):
    """The first row ids, and a hash of every key, dtype and value."""
    content = [
        [key, str(value.dtype), value.tolist()] if isinstance(value, np.ndarray) else [key, value]
        for key, value in batch.items()
    ]
    digest = hashlib.sha256(json.dumps(content).encode()).hexdigest()[:12]
    return " ".join([*map(str, batch["row_id"][:8]), digest])


def record(data, make, state, batch_size=4, resume_into=None, **options):
    options = {"shuffle": True, "collate_fn": Arrays(), **options}
    loader = Loader(make(data), batch_size, seed=5, rank=1, world_size=2, **options)
    batches = [*loader, *islice(loader, 2)]
    saved = loader.state_dict()
    loader.load_state_dict(saved)
    batches += loader
    resumed = Loader((resume_into or make)(data), batch_size + 1, rank=0, world_size=3, **options)
    resumed.load_state_dict(state or saved)
    return {
        "rows": len(loader.dataset),
        "steps": len(loader),
        "classes": loader.dataset.classes,
        "batches": ", ".join(map(described, batches)),
        "state": saved,
        "resumed": ", ".join(map(described, [*resumed, *resumed])),
    }


def main(addresses, earlier=None):
    data = partial(Dataset, addresses.split(","), row_ids=True)
    stored = json.loads(Path(earlier).read_text()) if earlier else {}
    records = {
        name: record(data, make, stored[name]["state"] if stored else None, **options)
        for name, (make, options) in CASES.items()
    }
    print(json.dumps(records, indent=1))


if __name__ == "__main__":
    main(*sys.argv[1:])
