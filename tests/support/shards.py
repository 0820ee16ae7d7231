"""Fleets of real shards, and comparing them with one server."""

import contextlib

import pyarrow as pa

from batchwire import Loader
from support.rows import as_is, save
from support.servers import FREE_PORTS, serve, toml


def save_files(folder, columns, files, suffix="parquet"):
    """One table, as so many files of about one length."""
    table = columns if isinstance(columns, pa.Table) else pa.table(columns)
    for file in range(files):
        start, stop = (len(table) * end // files for end in (file, file + 1))
        save(folder / f"{file:03}.{suffix}", table.slice(start, stop - start))
    return folder


def configure(folder, datasets):
    tables = {name: d if isinstance(d, dict) else {"path": d} for name, d in datasets.items()}
    lines = [f"{toml(name)} = {toml(table)}" for name, table in tables.items()]
    (folder / "batchwire.toml").write_text("\n".join(["[datasets]", *lines]))


@contextlib.contextmanager
def serve_shards(folder, shards, *arguments, **options):
    """A server for each of `shards`, such as "0/2" or None for a whole one. A number means all."""
    shards = [f"{i}/{shards}" for i in range(shards)] if isinstance(shards, int) else shards
    wait = options.pop("ready", True)
    with contextlib.ExitStack() as stack:
        servers = []
        for shard in shards:
            flags = [*FREE_PORTS, *arguments, *(["--shard", shard] if shard else [])]
            servers.append(stack.enter_context(serve(folder, *flags, ready=False, **options)))
        if wait:
            for server in servers:
                server.wait_for("Ready")
        yield servers


def addresses(servers):
    return [server.address for server in servers]


@contextlib.contextmanager
def fleets(folder, *arguments):
    """A function from N, or None for a whole server, to addresses. Each starts on first use."""
    with contextlib.ExitStack() as stack:
        started = {}

        def fleet(count):
            if count not in started:
                shards = serve_shards(folder, count or [None], *arguments)
                started[count] = addresses(stack.enter_context(shards))
            return started[count]

        yield fleet


def two_epochs(data, batch_size, **options):
    loader = Loader(data, batch_size, **{"collate_fn": as_is, **options})
    return [*loader, *loader]


def comparable(value):
    """A batch of any kind as plain values, with its types."""
    if isinstance(value, pa.RecordBatch):
        return value.schema.names, list(map(str, value.schema.types)), value.to_pylist()
    if isinstance(value, dict):
        return [(key, comparable(each)) for key, each in value.items()]
    if isinstance(value, list | tuple):
        return list(map(comparable, value))
    if hasattr(value, "dtype"):
        # As text, since a null that was filled may be NaN.
        return str(value.dtype), tuple(value.shape), repr(value.tolist())
    return value
