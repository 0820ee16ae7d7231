"""What was written against a release, or stored with one, works with today's code."""

import json

import pytest

from support.processes import ROOT
from support.releases import RELEASES, Code, NoHistoryError, comparable
from support.servers import FREE_PORTS, serve

TODAY = Code(ROOT)
# Where a record is long, these cases are enough to read each kind of cache entry.
CACHE_CASES = {
    "e49fea3": ["plain", "packed whole", "streamed", "shards: plain", "shards: packed whole"]
}


@pytest.fixture(scope="module", params=sorted(folder.name for folder in RELEASES.iterdir()))
def release(request):
    return request.param


def assert_as_recorded(release, servers, record):
    """The release's trainer gets its recorded batches, also from the states that it stored."""
    found = comparable(TODAY.train(release, servers, record))
    assert found == comparable(record.read_text())


def test_stored_settings_and_states_give_the_same_batches(release, tmp_path):
    with TODAY.serve(release, tmp_path) as servers:
        assert_as_recorded(release, servers, RELEASES / release / "record.json")


def test_the_released_servers_cache_is_not_misread(release, tmp_path, tmp_path_factory):
    try:
        released = Code.of_commit(release, tmp_path_factory.mktemp("source"))
    except NoHistoryError as error:
        pytest.skip(str(error))
    with released.serve(release, tmp_path):
        assert list(tmp_path.glob("cache/*.entry"))
    cases = json.loads((record := tmp_path / "record.json").read_text())
    record.write_text(json.dumps({name: cases[name] for name in CACHE_CASES.get(release, cases)}))
    with TODAY.serve(release, tmp_path) as servers:
        assert_as_recorded(release, servers, record)


def test_no_name_argument_flag_route_or_field_has_gone(tmp_path):
    files = RELEASES.glob("*/surface.txt")
    promised = {line for file in files for line in file.read_text().splitlines()}
    with serve(tmp_path, RELEASES / "e49fea3/data", *FREE_PORTS) as server:
        assert sorted(promised - set(TODAY.surface(server).splitlines())) == []
