"""Fleets of real shards, and comparing them with one server."""

import contextlib

from support.servers import FREE_PORTS, serve, toml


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
