"""A program written against this release: `trainer.py SERVER,SHARD,SHARD [RECORD]`.

For each kind of order it prints the batches of two epochs on one rank of two, a state from within
the second, and the batches that follow that state on two ranks of three, at another batch size.
Given an earlier record, it runs only the cases in that, and resumes from their states.
"""

import hashlib
import json
import sys
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from batchwire import Arrays, Dataset, Loader, Mixture

SELECTED = {"filters": [("id", "not in", [3, 4, 50])], "split": (0.1, 0.9)}
GROUPED = {"group_by_length": "input_ids", "group_rows": 26}
WEIGHTS = {"weights": "w", "augment": True}
BALANCE = {"balance": "label", "augment": True}
IN_ORDER = {"shuffle": False}
LAPS = 75


def one(name, **selection):
    return lambda data: data(name, **selection)


def mixture(*sources, rows=40):
    return lambda data: Mixture([(make(data), w) for make, w in sources], rows_per_epoch=rows)


def with_seeds(batch, seeds):
    return {**Arrays()(batch), "collate_seeds": seeds}


TABLE, FEW, HALF = one("table"), one("few"), one("table", split=(0, 0.5))
# Each of these is short enough to be gone through more than once in an epoch of LAPS rows.
SAMPLED = (
    (one("seeded", split=(0, 0.3), **WEIGHTS), 3),
    (one("seeded", split=(0.3, 0.6), **BALANCE), 2),
    (one("seeded", split=(0.6, 0.8), augment=True), 2),
)
STREAMS = (one("streamed", split=(0, 0.5), augment=True), 3), (one("seeded", augment=True), 1)

ON_BOTH = {
    "plain": (TABLE, {}),
    "grouped and selected": (one("table", **SELECTED), GROUPED),
    "weights": (one("table", weights="w"), {}),
    "weights in order": (one("seeded", **WEIGHTS), IN_ORDER),
    "weights, selected and grouped": (one("seeded", **WEIGHTS, **SELECTED), GROUPED),
    "balance": (one("table", balance="label"), {"drop_last": True}),
    "balance, selected and grouped": (one("seeded", **BALANCE, **SELECTED), GROUPED),
    "augmented and selected": (one("seeded", augment=True, **SELECTED), {}),
    "packed whole": (one("whole"), {}),
    "mixed, sampled and augmented": (mixture(*SAMPLED, rows=LAPS), {}),
    "mixed, sampled and grouped": (mixture(*SAMPLED, rows=LAPS), GROUPED),
}
ON_ONE_SERVER = {
    "weights and a map": (one("mapped", **WEIGHTS), {}),
    "balance and a map, grouped": (one("mapped", **BALANCE), GROUPED),
    "streamed": (one("streamed", augment=True), {}),
    "streamed in order": (one("streamed", augment=True), IN_ORDER),
    "streamed and selected": (one("streamed", **SELECTED), {}),
    "streamed and grouped": (one("streamed", augment=True), GROUPED),
    "streamed and mixed": (mixture(*STREAMS, rows=LAPS), {}),
    "streamed, mixed and grouped": (mixture(*STREAMS, rows=LAPS), GROUPED),
    "source": (one("source"), {}),
    "source, split and augmented": (one("source", split=(0.2, 0.9), augment=True), {}),
    "source, mixed": (
        mixture((one("source", split=(0, 0.4)), 1), (one("source", augment=True), 1)),
        {},
    ),
    "mixed in order": (mixture(*SAMPLED, rows=LAPS), IN_ORDER),
    "mixed and reweighted": (
        mixture((TABLE, 1), (FEW, 3)),
        {"began_as": mixture((TABLE, 2), (FEW, 1)), "resume_into": mixture((TABLE, 1), (FEW, 1))},
    ),
    "mixed, after its weights changed": (
        mixture((TABLE, 1), (FEW, 3)),
        {"began_as": mixture((TABLE, 2), (FEW, 1))},
    ),
    "mixed, after its sources changed": (
        mixture((FEW, 1), (HALF, 2)),
        {"began_as": mixture((TABLE, 2), (FEW, 1))},
    ),
    "collate seeds": (TABLE, {"collate_fn": with_seeds}),
    "collate seeds, mixed and grouped": (
        mixture((TABLE, 2), (FEW, 1)),
        {"collate_fn": with_seeds, **GROUPED},
    ),
}
ON_SHARDS = {
    "in order": (TABLE, IN_ORDER),
    "packed": (one("packed"), {}),
    "packed and mixed": (mixture((one("packed"), 1), (one("packed", split=(0, 0.5)), 2)), {}),
}


def described(batch):
    """The row ids, and a hash of every key, dtype and value."""
    content = [
        [key, str(value.dtype), value.tolist()] if isinstance(value, np.ndarray) else [key, value]
        for key, value in batch.items()
    ]
    digest = hashlib.sha256(json.dumps(content).encode()).hexdigest()[:8]
    return " ".join([*map(str, batch["row_id"]), digest])


def record(data, make, state, began_as=None, resume_into=None, **options):
    options = {"shuffle": True, "collate_fn": Arrays(), **options}
    loader = Loader(make(data), 4, seed=5, rank=1, world_size=2, **options)
    if began_as:
        earlier = Loader(began_as(data), 4, seed=5, rank=1, world_size=2, **options)
        list(islice(earlier, 2))
        loader.load_state_dict(earlier.state_dict(), strict=False)
    batches = [*loader, *islice(loader, 2)]
    saved = loader.state_dict()
    loader.load_state_dict(saved)
    batches += loader
    found = {"batches": ", ".join(map(described, batches)), "state": saved}
    dataset = (resume_into or make)(data)
    for rank in 0, 2:
        resumed = Loader(dataset, 5, rank=rank, world_size=3, **options)
        resumed.load_state_dict(state or saved)
        found[f"resumed on rank {rank}"] = ", ".join(map(described, [*resumed, *resumed]))
    return found


def main(addresses, earlier=None):
    server, *shards = addresses.split(",")
    stored = json.loads(Path(earlier).read_text()) if earlier else {}
    records = {}
    for prefix, address, cases in ("", server, ON_ONE_SERVER), ("shards: ", shards, ON_SHARDS):
        data = partial(Dataset, address, row_ids=True)
        for case, (make, options) in (ON_BOTH | cases).items():
            name = prefix + case
            if name in stored or not stored:
                records[name] = record(data, make, stored.get(name, {}).get("state"), **options)
    print(json.dumps(records, indent=1))


if __name__ == "__main__":
    main(*sys.argv[1:])
