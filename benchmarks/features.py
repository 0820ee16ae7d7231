"""What filters, sampling, packing, mixtures and samplers cost, and what length grouping saves."""

import dataclasses
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from torch.utils.data import RandomSampler

from batchwire import Dataset, Loader, Mixture, Tensors
from harness import (
    TRANSPORTS,
    connect,
    epoch_rate,
    heading,
    in_turns,
    loader_for,
    row,
    serve,
    serve_workload,
    share,
    shuffled,
    steady_rate,
    whole,
)
from workloads import DATA, WORKLOADS

RAGGED = WORKLOADS["ragged"]
KEPT = "Rows/s", "Plain", "Kept (middle half)"


def kept(loader, plain, rounds):
    """The cells under `KEPT`, from alternating epochs."""
    ours, theirs = in_turns(epoch_rate, (loader, plain), rounds)
    return whole(ours), whole(theirs), share(ours, theirs)


def filters(rounds=9):
    """A filter that keeps half of the rows, beside none."""
    heading("Workload", *KEPT)
    for name, condition in (("small", ("label", "<", 5)), ("tabular", ("f0", "<", 0))):
        with serve_workload(WORKLOADS[name]) as server:
            loader = partial(loader_for, WORKLOADS[name], server.address)
            row(name, *kept(loader(filters=[condition]), loader(), rounds))


def with_weights(make):
    """Adds log-normal weights, and 100 classes that fall steeply in size."""

    def weighted(random, rows):
        weights, kinds = random.lognormal(size=rows), np.minimum(random.zipf(1.5, rows), 100)
        return make(random, rows) | {"weight": weights, "kind": kinds}

    weighted.__name__ = f"weighted-{make.__name__}"
    return weighted


def weights(rows=10_000_000, rounds=3):
    """`weights` and `balance`, beside a plain shuffle."""
    heading("Workload", "Option", *KEPT)
    for usual in (WORKLOADS["small"], WORKLOADS["tabular"]):
        workload = dataclasses.replace(usual, make=with_weights(usual.make), rows=rows)
        columns = next(usual.tables()).column_names
        with serve_workload(workload) as server:
            loader = partial(loader_for, workload, server.address, columns=columns)
            for option, column in (("weights", "weight"), ("balance", "kind")):
                row(usual.name, option, *kept(loader(**{option: column}), loader(), rounds))


def arrow_table(dataset):
    return pa.Table.from_batches(Loader(dataset, 1024, collate_fn=lambda batch: batch))


def packing(rounds=9):
    """Packing ragged into rows of 1,024, beside the same rows packed in advance."""
    saved = DATA / f"packed-{RAGGED.rows}.parquet"
    with serve_workload(RAGGED, pack={"length": 1024, "end_token": 0}) as server:
        packed = Dataset(server.address, transport="grpc")
        if not saved.exists():
            # These are the types in which packed rows travel.
            kinds = {"input_ids": pa.int32(), "position_ids": pa.uint16()}
            schema = pa.schema((name, pa.list_(kind, 1024)) for name, kind in kinds.items())
            pq.write_table(arrow_table(packed).cast(schema), saved)
        with serve(saved) as other:
            widen = Tensors(dtypes=dict.fromkeys(packed.schema.names, "int64"))
            plain = shuffled(Dataset(other.address, transport="grpc"), 32, collate_fn=widen)
            heading(*KEPT)
            row(*kept(shuffled(packed, 32), plain, rounds))


def whole_documents(transports=TRANSPORTS, rounds=15):
    """The padding and the rate of `pack.whole`, beside split documents."""
    pack = {"length": 2048, "end_token": 0}
    choices = {"as split rows have": ["input_ids", "position_ids"], "with labels": None}
    with (
        serve_workload(RAGGED, pack=pack) as split,
        serve_workload(RAGGED, pack=pack | {"whole": True}) as unsplit,
    ):
        tokens = RAGGED.table()["input_ids"].combine_chunks()
        slots = pack["length"] * len(Dataset(unsplit.address))
        print(f"Padding: {1 - (len(tokens.values) + len(tokens)) / slots:.4%}")
        heading("Transport", "Columns", *KEPT)
        for transport in transports:
            for label, columns in choices.items():
                ours = Dataset(unsplit.address, columns=columns, transport=transport)
                theirs = Dataset(split.address, transport=transport)
                row(transport, label, *kept(shuffled(ours, 16), shuffled(theirs, 16), rounds))


def grouping():
    """The padding that length grouping saves on ragged, and the randomness that it keeps."""

    def epoch(loader):
        return [(b["input_ids_mask"].sum(1).numpy(), b["row_id"].numpy()) for b in loader]

    def padding(batches):
        return 1 - sum(n.sum() for n, _ in batches) / sum(len(n) * n.max() for n, _ in batches)

    heading("Global batch", "Padding", "Grouped", "Pairs that meet again", "Length against step")
    with serve_workload(RAGGED) as server:
        dataset = Dataset(server.address, row_ids=True)
        for size in (64, 512):
            grouped = shuffled(dataset, size, group_by_length="input_ids")
            first, second = epoch(grouped), epoch(grouped)
            later = np.empty(len(dataset), int)
            for step, (_, rows) in enumerate(second):
                later[rows] = step
            counts = [np.bincount(later[rows]) for _, rows in first]
            together = np.mean([(c * (c - 1)).sum() / (size * (size - 1)) for c in counts])
            correlation = np.corrcoef([n.mean() for n, _ in first], range(len(first)))[0, 1]
            shares = padding(epoch(shuffled(dataset, size))), padding(first), together
            row(size, *(f"{each:.1%}" for each in shares), f"r = {correlation:.3f}")


def mixtures(
    workloads=("small", "tabular", "tokens", "ragged"), transports=TRANSPORTS, rounds=5, seconds=2.0
):
    """A mixture of two datasets beside a plain one, and a mixture of 500 beside that of two.

    The workload's rows are divided into 2 and into 500 files, and one server has each file as a
    dataset of its own. The weights are equal. A turn lasts `seconds`, once batches are arriving.
    """

    def mixture(source, names, rows):
        return Mixture([(source(name=name), 1) for name in names], rows_per_epoch=rows)

    heading("Workload", "Transport", "Plain, rows/s", "Two", "500", "Two, of plain", "500, of two")
    for workload in map(WORKLOADS.get, workloads):
        halves, parts = (
            {f"{path.stem}-of-{count}": path for path in sorted(workload.files(count).iterdir())}
            for count in (2, 500)
        )
        turn = partial(steady_rate, batch_size=workload.batch_size, seconds=seconds)
        with serve({"plain": workload.parquet()} | halves | parts, **workload.settings) as server:
            for transport in transports:
                source = partial(connect, workload, server.address, transport)
                mixed = (mixture(source, names, workload.rows) for names in (halves, parts))
                plain, two, many = rates = in_turns(turn, [source(name="plain"), *mixed], rounds)
                shares = share(two, plain), share(many, two)
                row(workload.name, transport, *map(whole, rates), *shares)


def samplers(workloads=("small", "tokens"), transports=TRANSPORTS, rounds=9):
    """torch's `RandomSampler` as a loader's `sampler`, beside `shuffle=True`."""
    heading("Workload", "Transport", *KEPT)
    for workload in map(WORKLOADS.get, workloads):
        with serve_workload(workload) as server:
            for transport in transports:
                dataset, size = connect(workload, server.address, transport), workload.batch_size
                sampled = Loader(dataset, size, sampler=RandomSampler(dataset), device="cpu")
                with sampled, shuffled(dataset, size) as plain:
                    row(workload.name, transport, *kept(sampled, plain, rounds))
