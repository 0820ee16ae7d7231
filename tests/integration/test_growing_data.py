"""Datasets that gain files between starts: states, running trainers, splits and classes."""

import contextlib
import json
import re
import shutil
import tomllib
from itertools import islice

import pyarrow as pa
import pytest

from batchwire import Arrays, BatchwireError, Dataset, Loader, Mixture
from batchwire._data.history import detached
from support import corpus, table_formats
from support.rows import ids, save
from support.servers import free_port, serve, serve_all
from support.shards import addresses, comparable, configure, serve_shards

SHUFFLED = {"shuffle": True, "seed": 3, "collate_fn": Arrays()}


def rows(start, count=10, **others):
    numbers = range(start, start + count)
    return {"id": numbers, "text": [" ".join(["w1"] * (n % 7)) for n in numbers]} | others


def write(folder, names, **others):
    """A file for each digit in `names`, whose ids begin at ten times that digit."""
    for name in names:
        save(folder / f"{name}.parquet", rows(10 * int(name), **others))
    return folder


def write_csv(folder, name, values):
    folder.mkdir(exist_ok=True)
    lines = (f"{10 * name + at},{value}\n" for at, value in enumerate(values))
    (folder / f"{name}.csv").write_text("id,x\n" + "".join(lines))
    return folder


def loader(address, name, **selection):
    return Loader(Dataset(address, name, timeout=20, **selection), 4, **SHUFFLED)


def midway(made, steps=2):
    """A state from within the second epoch, and the batches that follow it in that epoch."""
    list(made)
    batches = iter(made)
    list(islice(batches, steps))
    return json.loads(json.dumps(made.state_dict())), list(batches)


def mixture(address, **options):
    sources = [(Dataset(address, name, columns=["id"]), 1) for name in ("appended", "frozen")]
    return Loader(Mixture(sources, **options), 4, **SHUFFLED)


KINDS = [
    *["appended", "inserted", "streamed", "tokenized", "packed", "mapped"],
    *["widened", "with nulls", "reread", "last class", *table_formats.FORMATS],
]
# The later files of these change the earlier rows in ways that only a record can undo.
NEED_A_RECORD = {"with nulls", "reread"}


@pytest.fixture(scope="module")
def grown(tmp_path_factory):
    """States from a server, and two servers of more files: on its cache, and on a new one."""
    root = tmp_path_factory.mktemp("growing")
    tokenize = {"tokenizer": corpus.tokenizer(root / "tokenizer.json")}
    appended, inserted = write(root / "appended", "123"), write(root / "inserted", "135")
    writers = [table_formats.Writer(kind, root / kind) for kind in table_formats.FORMATS]
    for writer in writers:
        writer.append({"id": range(10, 25)})
        writer.append({"id": range(25, 40)})
    datasets = {
        "appended": appended,
        "inserted": inserted,
        "frozen": write(root / "frozen", "89"),
        "streamed": {"path": appended, "mode": "stream"},
        "tokenized": {"path": inserted, "tokenize": tokenize},
        "packed": {"path": inserted, "tokenize": tokenize, "pack": 4, "columns": ["text"]},
        "mapped": {"path": appended, "map": "shard_code:drawn"},
        "widened": write(root / "widened", "12", x=range(10)),
        "with nulls": write(root / "with nulls", "12", x=range(10)),
        "reread": write_csv(write_csv(root / "reread", 1, range(10)), 2, range(10)),
        "last class": {"path": write(root / "last", "12", y=["a", "b"] * 5), "encode": ["y"]},
        "first class": {"path": write(root / "first", "12", y=["b", "c"] * 5), "encode": ["y"]},
        "changed": write(root / "changed", "123"),
        "removed": write(root / "removed", "123"),
    } | {writer.kind: writer.path for writer in writers}
    with serve_all(root, datasets) as server:
        address = server.address
        saved = {name: midway(loader(address, name)) for name in datasets}
        saved["mixture"] = midway(mixture(address))
        saved["short mixture"] = midway(mixture(address, rows_per_epoch=18))
        for name in "appended", "inserted":
            saved[f"{name}, split"] = midway(loader(address, name, split=(0, 0.8)))
        saved["by id"] = midway(loader(address, "inserted", split=(0, 0.8), split_by="id"))
    write(appended, "4"), write(inserted, "24")
    write(root / "widened", "3", x=[0.5] * 10, z=range(10))
    write(root / "with nulls", "3", x=[None, 1] * 5)
    write_csv(root / "reread", 3, ["007"] * 10)
    write(root / "last", "3", y=["c"] * 10), write(root / "first", "3", y=["a"] * 10)
    save(root / "changed/2.parquet", rows(70)), write(root / "changed", "4")
    (root / "removed/2.parquet").unlink()
    for writer in writers:
        writer.append({"id": range(40, 50)})
    other = tmp_path_factory.mktemp("fresh")
    with serve_all(root, datasets) as same, serve_all(other, datasets) as fresh:
        yield saved, {"same cache": same.address, "new cache": fresh.address}


@pytest.mark.parametrize(
    ("name", "cache"),
    [(name, "same cache") for name in KINDS]
    + [(name, "new cache") for name in KINDS if name not in NEED_A_RECORD],
)
def test_the_epoch_ends_on_the_old_rows_and_the_next_has_all(grown, name, cache):
    saved, servers = grown
    (state, rest), resumed = saved[name], loader(servers[cache], name)
    unbroken = loader(servers[cache], name)
    resumed.load_state_dict(state)
    assert resumed.state_dict()["fingerprint"].startswith(re.split("[@ ]", state["fingerprint"])[0])
    assert comparable(resumed.batch_at(2)) == comparable(rest[0])
    assert comparable(list(resumed)) == comparable(rest)
    unbroken.set_epoch(2)
    assert len(resumed) == len(unbroken) > len(rest) + 2
    assert comparable(list(resumed)) == comparable(list(unbroken))
    assert detached(resumed.state_dict())[0] == detached(unbroken.state_dict())[0]
    later = loader(servers[cache], name)
    later.load_state_dict(resumed.state_dict())
    assert comparable(later.batch_at(2, epoch=1)) == comparable(rest[0])
    later.set_epoch(1, step=2)
    assert comparable(list(later)) == comparable(rest)
    assert len(later) == len(unbroken)


def test_an_epoch_that_has_not_begun_has_the_new_rows(grown):
    saved, servers = grown
    for position, epoch in (0, 1), (30, 2):
        resumed = loader(servers["same cache"], "appended")
        resumed.load_state_dict(saved["appended"][0] | {"position": position})
        assert (sorted(ids(resumed)), resumed.epoch) == (list(range(10, 50)), epoch)


def test_a_sampler_ends_its_epoch_on_the_old_rows(grown):
    saved, servers = grown
    dataset = Dataset(servers["same cache"], "inserted")
    resumed = Loader(dataset, 5, sampler=range(20), collate_fn=Arrays())
    next(iter(resumed))
    resumed.load_state_dict(
        resumed.state_dict() | {"fingerprint": saved["inserted"][0]["fingerprint"]}
    )
    assert ids(resumed) == [*range(15, 20), *range(30, 40)]
    assert ids(resumed) == list(range(10, 30))


@pytest.mark.parametrize(("name", "length"), [("mixture", None), ("short mixture", 18)])
def test_a_mixture_ends_its_epoch_and_a_grown_source_then_begins_a_pass(grown, name, length):
    saved, servers = grown
    (state, rest), resumed = saved[name], mixture(servers["same cache"], rows_per_epoch=length)
    resumed.load_state_dict(state)
    assert comparable(list(resumed)) == comparable(rest)
    at_end, later = resumed.state_dict(), [row for _ in range(5) for row in ids(resumed)]
    assert sorted([row for row in later if row < 80][:40]) == list(range(10, 50))
    # The other source goes on with its pass.
    left = -at_end["sources"][1]["used"] % 20
    assert sorted([row for row in later if row >= 80][left:][:20]) == list(range(80, 100))
    again = mixture(servers["same cache"], rows_per_epoch=length)
    again.load_state_dict(at_end)
    first = ids(islice(again, 2))
    state = again.state_dict()
    again = mixture(servers["same cache"], rows_per_epoch=length)
    again.load_state_dict(state)
    assert first + [row for _ in range(5) for row in ids(again)] == later
    assert comparable(again.batch_at(2, epoch=state["epoch"] - 1)) == comparable(rest[0])


def test_a_mixtures_old_epoch_stays_as_it_was_under_new_weights(grown):
    saved, servers = grown
    (state, rest), resumed = saved["mixture"], mixture(servers["same cache"])
    resumed.load_state_dict(state)
    list(resumed), next(iter(resumed))
    datasets = (Dataset(servers["same cache"], part.name) for part in resumed._cursor.today.parts)
    other = Loader(Mixture(list(zip(datasets, (0, 1), strict=True))), 4, **SHUFFLED)
    other.load_state_dict(resumed.state_dict())
    other.set_epoch(state["epoch"], step=2)
    assert ids(other) == ids(rest)


@pytest.mark.parametrize("name", ["changed", "removed"])
def test_a_file_that_is_no_longer_as_it_was_is_named(grown, name, caplog):
    saved, servers = grown
    resumed = loader(servers["same cache"], name)
    with pytest.raises(BatchwireError, match=rf"2\.parquet has (been )?{name}.*strict=False"):
        resumed.load_state_dict(saved[name][0])
    resumed.load_state_dict(saved[name][0], strict=False)
    assert "2.parquet" in caplog.text
    assert len(ids(resumed)) == len(resumed.dataset)


def test_a_split_keeps_its_members_or_is_refused(grown):
    saved, servers = grown
    for address in servers.values():
        state, rest = saved["appended, split"]
        resumed = loader(address, "appended", split=(0, 0.8))
        resumed.load_state_dict(state)
        assert comparable(list(resumed)) == comparable(rest)
    with pytest.raises(BatchwireError, match=r"2\.parquet has been added.*3\.parquet.*split_by"):
        Dataset(servers["same cache"], "inserted", split=(0, 0.8))
    unaware = loader(servers["new cache"], "inserted", split=(0, 0.8))
    with pytest.raises(BatchwireError, match=r"renumbered.*held-out.*split_by"):
        unaware.load_state_dict(saved["inserted, split"][0], strict=False)
    released = saved["appended, split"][0] | {"fingerprint": "0" * 32}
    with pytest.raises(BatchwireError, match=r"earlier release.*held-out"):
        unaware.load_state_dict(released, strict=False)
    released = saved["inserted"][0] | {"fingerprint": "0" * 32}
    with pytest.raises(BatchwireError, match=r"serve the old files, load the state and save it"):
        loader(servers["same cache"], "inserted").load_state_dict(released)
    for name, by in ("inserted, split", "row_id"), ("by id", "id"):
        resumed = loader(servers["same cache"], "inserted", split=(0, 0.8), split_by=by)
        resumed.load_state_dict(saved[name][0])
        assert comparable(list(resumed)) == comparable(saved[name][1])


def test_a_class_keeps_its_code_by_the_setting_that_the_error_gives(grown, tmp_path):
    saved, servers = grown
    (state, rest), wanted = saved["first class"], r'encode = \{ y = \["b", "c", "a"\] \}'
    with pytest.raises(BatchwireError, match=wanted):
        Dataset(servers["same cache"], "first class")
    with pytest.raises(BatchwireError, match=wanted) as error:
        loader(servers["new cache"], "first class").load_state_dict(state, strict=False)
    path = write(write(tmp_path / "d", "12", y=["b", "c"] * 5), "3", y=["a"] * 10)
    pasted = tomllib.loads(re.search(wanted, str(error.value))[0])
    with serve_all(tmp_path, {"d": {"path": path, **pasted}}) as server:
        resumed = loader(server.address, "d")
        resumed.load_state_dict(state)
        assert comparable(list(resumed)) == comparable(rest)
        assert set(ids(resumed, "y")) == {0, 1, 2}


@contextlib.contextmanager
def on_ports(folder, ports):
    """One server, or a shard for each port if there are several."""
    with contextlib.ExitStack() as stack:
        servers = []
        for index, port in enumerate(ports):
            shard = ["--shard", f"{index}/{len(ports)}"] * (len(ports) > 1)
            flags = "--port", port, "--http-port", 0, *shard
            servers.append(stack.enter_context(serve(folder, *flags)))
        yield addresses(servers)


@pytest.mark.parametrize("count", [1, 2])
def test_a_running_trainer_goes_on_through_a_restart_onto_more_files(tmp_path, count):
    path, ports = write(tmp_path / "d", "2468", y=["b"] * 10), [free_port() for _ in range(count)]
    configure(tmp_path, {"d": {"path": path, "encode": ["y"]}})
    with on_ports(tmp_path, ports) as servers:
        running = loader(servers, "d", split=(0, 0.9))
        expected, state = comparable(list(running)), midway(loader(servers, "d", columns=["id"]))
    write(path, "0123", y=["b"] * 10), write(path, "1", y=["a", None] * 5, z=range(10))
    with on_ports(tmp_path, ports) as servers:
        running.set_epoch(0)
        assert comparable(list(running)) == expected
    configure(tmp_path, {"d": {"path": path, "encode": {"y": ["b", "a"]}}})
    with on_ports(tmp_path, ports) as servers:
        running.set_epoch(0)
        assert comparable(list(running)) == expected
        resumed = loader(servers, "d", columns=["id"])
        resumed.load_state_dict(state[0])
        assert comparable(list(resumed)) == comparable(state[1])
        assert len(ids(resumed)) == 70
    configure(tmp_path, {"d": {"path": path, "encode": ["y"]}})
    save(path / "4.parquet", rows(0, y=["b"] * 10))
    with on_ports(tmp_path, ports), pytest.raises(BatchwireError, match=r"4\.parquet has changed"):
        list(running)


def test_a_state_moves_between_one_server_and_shards_while_the_data_grows(tmp_path):
    path = write(tmp_path / "d", "123", y=pa.array(range(10), pa.int32()))
    configure(tmp_path, {"d": path})
    with serve_shards(tmp_path, [None, "0/2", "1/2"]) as (one, *shards):
        states = [midway(loader(servers, "d")) for servers in (one.address, addresses(shards))]
    assert comparable(states[0]) == comparable(states[1])
    (state, rest), _ = states
    write(path, "45", y=pa.array(range(10), pa.int32()))
    shutil.rmtree(tmp_path / ".cache")
    with serve_shards(tmp_path, 3) as shards:
        resumed = loader(addresses(shards), "d")
        resumed.load_state_dict(state)
        assert comparable(list(resumed)) == comparable(rest)
        assert sorted(ids(resumed)) == list(range(10, 60))
