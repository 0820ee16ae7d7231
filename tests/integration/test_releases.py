"""What was written against a release, or stored with one, works with today's code."""

import json
import os
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest

from support.processes import ROOT
from support.releases import RELEASES, Code, NoHistoryError, as_released
from support.servers import serve
from support.shards import addresses, configure, save_files, serve_shards

TODAY = Code(ROOT)


@pytest.fixture(scope="module", params=sorted(folder.name for folder in RELEASES.iterdir()))
def release(request):
    return request.param


@pytest.fixture(scope="module")
def released(release, tmp_path_factory):
    try:
        return Code.of_commit(release, tmp_path_factory.mktemp("source"))
    except NoHistoryError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="module")
def todays_server(release, tmp_path_factory):
    with TODAY.serve(release, tmp_path_factory.mktemp("today")) as server:
        yield server


@pytest.fixture(scope="module")
def released_server(release, released, tmp_path_factory):
    with released.serve(release, tmp_path_factory.mktemp("released")) as server:
        yield server


def assert_as_recorded(release, client, *servers):
    """The release's trainer gets its recorded batches, also from the states that it stored."""
    folder, addresses = RELEASES / release, ",".join(server.address for server in servers)
    output = client.python(folder / "trainer.py", addresses, folder / "record.json")
    found = as_released(output)
    assert found == json.loads((folder / "record.json").read_text())


def test_stored_settings_and_states_give_the_same_batches(release, todays_server):
    assert_as_recorded(release, TODAY, todays_server)


def test_the_released_client_reads_from_todays_server(release, released, todays_server):
    assert_as_recorded(release, released, todays_server)


def test_todays_client_reads_from_the_released_server(release, released_server):
    assert_as_recorded(release, TODAY, released_server)


def test_either_client_reads_from_replicas_that_are_half_upgraded(
    release, released, released_server, todays_server
):
    for client in (released, TODAY):
        assert_as_recorded(release, client, released_server, todays_server)


def test_the_released_servers_cache_is_not_misread(release, released, tmp_path):
    with released.serve(release, tmp_path):
        assert list(tmp_path.glob("cache/*.entry"))
    with TODAY.serve(release, tmp_path) as server:
        assert_as_recorded(release, TODAY, server)


def test_no_name_argument_flag_route_or_field_has_gone(release, todays_server):
    promised = (RELEASES / release / "surface.txt").read_text().splitlines()
    assert sorted(set(promised) - set(TODAY.surface(todays_server).splitlines())) == []


MEETING_SHARDS = """
import sys
from batchwire import BatchwireError, Dataset, Loader

def count(batches):
    rows = 0
    try:
        for batch in batches():
            rows += len(batch)
    except BatchwireError as error:
        print(rows, error, flush=True)

whole, *shards = sys.argv[1:]
options = {"prefetch_bytes": 0, "collate_fn": lambda batch: batch}
for given in shards[:1], shards:
    count(lambda: Loader(Dataset(given), 10, **options))
batches = iter(Loader(Dataset(whole), 10, **options))
print(len(next(batches)), flush=True)
input()
count(lambda: batches)
"""


def test_the_released_client_never_takes_a_shard_for_the_dataset(released, tmp_path):
    rows = pa.FixedSizeListArray.from_arrays(np.zeros(2**24, np.uint8), 2**14)
    configure(tmp_path, {"t": save_files(tmp_path / "t", {"x": rows}, 2)})
    with serve_shards(tmp_path, [None, "0/2", "1/2"]) as servers:
        command = sys.executable, "-c", MEETING_SHARDS, *addresses(servers)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, env=os.environ | released.env, **pipes) as trainer:
            *refusals, first = (trainer.stdout.readline() for _ in range(3))
            assert [refusal[:23] for refusal in refusals] == ["0 This server is shard "] * 2
            assert first == "10\n"
            servers[0].process.kill()
            servers[0].process.wait()
            # This shard has every row, so only its own refusal can stop the trainer.
            port = servers[0].address.rpartition(":")[2]
            with serve(tmp_path, "--port", port, "--http-port", 0, "--shard", "0/1"):
                refusals.append(trainer.communicate("\n", 60)[0])
    assert "This server is shard 0/1" in refusals[-1]
    assert all("upgrade the trainer's" in refusal for refusal in refusals)
