"""What was written against a release, or stored with one, works with today's code."""

import json

import pytest

from support.processes import ROOT
from support.releases import RELEASES, Code, NoHistoryError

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
    found = json.loads(client.python(folder / "trainer.py", addresses, folder / "record.json"))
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
