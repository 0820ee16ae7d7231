"""What a filter, sampling, packing and a mixture cost, and what length grouping saves.

Name some of `selecting`, `sampling`, `packing` and `grouping` to run only those.
"""

import statistics
import sys
import time
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import batchwire
import batchwire_service
from batchwire import Dataset, Loader, Mixture
from workloads import CACHE, DATA, WORKLOADS, Workload, small, tabular

SAMPLED_ROWS = 10_000_000


def compare(label, loader, plain, repeats=9):
    def rate(loader):
        began = time.perf_counter()
        for _ in loader:
            pass
        return len(loader.dataset) / (time.perf_counter() - began)

    rounds = [(rate(loader), rate(plain)) for _ in range(1 + repeats)][1:]
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    ratio = statistics.median(a / b for a, b in rounds)
    print(f"| {label} | {ours:,.0f} | {theirs:,.0f} | {ratio:.0%} |", flush=True)


def selecting_and_mixing(name, filters):
    workload = WORKLOADS[name]
    with batchwire_service.local(workload.parquet(), cache_dir=CACHE, socket_port=0) as server:

        def loader(data):
            return Loader(data, workload.batch_size, shuffle=True)

        for transport in ("grpc", "socket"):
            dataset = partial(Dataset, server.address, transport=transport)
            plain, case = loader(dataset()), f"{name}, {transport}"
            if filters and transport == "grpc":
                compare(f"filter, {case}", loader(dataset(filters=filters)), plain)
            sources = [(dataset(), 0.7), (dataset(), 0.3)]
            mixture = Mixture(sources, rows_per_epoch=workload.rows)
            compare(f"mixture, {case}", loader(mixture), plain)


def selecting():
    selecting_and_mixing("small", [("label", "<", 5)])
    selecting_and_mixing("tabular", [("f0", "<", 0)])
    selecting_and_mixing("tokens", None)
    selecting_and_mixing("ragged", None)


def with_weights(make):
    """Adds log-normal weights, and 100 classes that fall steeply in size."""

    def weighted(random, rows):
        weights, kinds = random.lognormal(size=rows), np.minimum(random.zipf(1.5, rows), 100)
        return make(random, rows) | {"weight": weights, "kind": kinds}

    weighted.__name__ = f"weighted-{make.__name__}"
    return weighted


def sampling():
    for make in (small, tabular):
        usual = WORKLOADS[make.__name__]
        path = Workload(with_weights(make), SAMPLED_ROWS, 0, usual.group_rows).parquet()
        with batchwire_service.local(path, cache_dir=CACHE) as server:
            columns = [
                name for name in pq.read_schema(path).names if name not in ("weight", "kind")
            ]
            dataset = partial(Dataset, server.address, columns=columns, transport="grpc")
            loader = partial(Loader, batch_size=usual.batch_size, shuffle=True)
            for option, column in (("weights", "weight"), ("balance", "kind")):
                label = f"{option}, {usual.name}, {SAMPLED_ROWS:,} rows"
                compare(label, loader(dataset(**{option: column})), loader(dataset()), repeats=3)


def packing():
    """The plain dataset is the same packed rows, saved in the types in which they travel."""
    pack, saved = {"length": 1024, "end_token": 0}, DATA / "packed.parquet"
    with batchwire_service.local(
        WORKLOADS["ragged"].parquet(), cache_dir=CACHE, pack=pack
    ) as server:
        packed = Dataset(server.address, transport="grpc")
        if not saved.exists():
            kinds = {
                "input_ids": pa.list_(pa.int32(), 1024),
                "position_ids": pa.list_(pa.uint16(), 1024),
            }
            table = pa.Table.from_batches(Loader(packed, 4096, collate_fn=lambda batch: batch))
            pq.write_table(table.cast(pa.schema(kinds)), saved)
        with batchwire_service.local(saved, cache_dir=CACHE) as other:
            widen = batchwire.Tensors(dtypes=dict.fromkeys(packed.schema.names, "int64"))
            plain = Loader(
                Dataset(other.address, transport="grpc"), 32, shuffle=True, collate_fn=widen
            )
            compare("packing, ragged into 1,024", Loader(packed, 32, shuffle=True), plain)


def grouping():
    print("\n| Global batch | Padding | Grouped | Length against step | Together next epoch |")
    print("|---" * 5 + "|")
    with batchwire_service.local(WORKLOADS["ragged"].parquet(), cache_dir=CACHE) as server:
        dataset = Dataset(server.address, row_ids=True)

        def epoch(loader):
            return [(b["input_ids_mask"].sum(1).numpy(), b["row_id"].numpy()) for b in loader]

        def padding(batches):
            return 1 - sum(n.sum() for n, _ in batches) / sum(len(n) * n.max() for n, _ in batches)

        for size in (64, 512):
            grouped = Loader(dataset, size, shuffle=True, group_by_length="input_ids")
            first, second = epoch(grouped), epoch(grouped)
            later = np.empty(len(dataset), int)
            for step, (_, rows) in enumerate(second):
                later[rows] = step
            counts = [np.bincount(later[rows]) for _, rows in first]
            together = np.mean([(c * (c - 1)).sum() / (size * (size - 1)) for c in counts])
            correlation = np.corrcoef([n.mean() for n, _ in first], range(len(first)))[0, 1]
            shuffled = padding(epoch(Loader(dataset, size, shuffle=True)))
            print(
                f"| {size} | {shuffled:.1%} | {padding(first):.1%} | "
                f"r = {correlation:.3f} | {together:.1%} of pairs |"
            )


def main(*names):
    parts = {part.__name__: part for part in (selecting, sampling, packing, grouping)}
    if unknown := set(names) - set(parts):
        sys.exit(f"There is no part {min(unknown)!r}. Choose from {', '.join(parts)}.")
    print("| Feature | Rows a second | Plain | Kept |\n|---|---|---|---|")
    for name in names or parts:
        parts[name]()


if __name__ == "__main__":
    main(*sys.argv[1:])
