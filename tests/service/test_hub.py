"""Reading `hf://` paths from a stand-in for the Hub: revisions, tokens and failures."""

import json
import logging
import sys
import threading
import traceback

import numpy as np
import pytest
from huggingface_hub import HfFileSystem, constants

from batchwire import Dataset
from batchwire_service.config import loading
from batchwire_service.core.errors import DataError, StoppingError, UnreachableError
from batchwire_service.storage import sources
from batchwire_service.storage.base import Location
from support.hub_server import TOKEN, card, parquet, running
from support.rows import as_arrow, contents, read_table
from support.servers import FREE_PORTS, free_port, get, serve
from support.stored_formats import FORMATS, write_formats

URL = "hf://datasets/owner/data"


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with running(monkeypatch, tmp_path) as server:
        yield server


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    write_formats(folder := tmp_path_factory.mktemp("formats"))
    return folder


def find(url, stopping=None, **settings):
    return sources.find(Location(url, **settings), stopping or threading.Event())


@pytest.mark.parametrize("name", ["parquet", "arrow", "images", "webdataset"])
def test_formats_are_the_same_as_on_disk(local, hub, prepared, name):
    options, most = FORMATS[name]
    hub.push("data", local / name)
    table = prepared(URL, split="train", **options)
    assert as_arrow(table).equals(as_arrow(prepared(local / name, **options)), check_metadata=True)
    size = sum(file.stat().st_size for file in (local / name).rglob("*") if file.is_file())
    assert hub.body_bytes <= most * size


def test_only_the_wanted_columns_are_fetched(hub, prepared):
    texts = [np.random.default_rng(row).bytes(1000) for row in range(2000)]
    hub.push("data", {"a.parquet": parquet(id=range(2000), text=texts)})
    assert contents(prepared(f"{URL}/a.parquet", columns=["id"])) == {"id": list(range(2000))}
    assert hub.body_bytes < 2**19


def test_paths_and_globs_are_as_on_disk(hub, tmp_path):
    tree = "a/1.csv a/10.csv a/2.csv a/b/3.csv a/b/c/4.txt ab/5.csv 6.csv [x].csv .hidden/7.csv"
    for name in [*tree.split(), "a b/é%20#@.csv"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    hub.push("data", tmp_path)
    patterns = "/ /a /a/ /6.csv /[x].csv /*.csv /a* /*/?.csv /**/*.csv /a/** /a/**/c /[ab]/b"
    for pattern in ["", *patterns.split(), "/a b", "/a b/é%20#@.csv"]:
        remote, disk = find(URL + pattern), find(f"{tmp_path}{pattern}")
        assert remote.kind == disk.kind
        assert [(f.relative, f.content()) for f in remote.files] == [
            (f.relative, f.content()) for f in disk.files
        ]


def test_revisions_are_spelled_as_the_library_spells_them(hub):
    refs = ["main", "v1.0", "2", "refs/convert/parquet", "refs/pr/3", "my/branch"]
    commits = {ref: hub.push("data", {"d/a.csv": ref}, ref) for ref in refs}
    library = HfFileSystem(endpoint=hub.endpoint, skip_instance_cache=True)
    spellings = {f"@{ref}": ref for ref in refs[:-1]} | {"": "main", f"@{commits['2']}": "2"}
    spellings |= {"@my%2Fbranch": "my/branch", "@refs%2Fpr%2F3": "refs/pr/3"}
    for spelling, ref in spellings.items():
        found = find(url := f"{URL}{spelling}/d/a.csv")
        assert found.files[0].content() == library.cat_file(url) == ref.encode()
        assert (found.version, str(found.files[0])) == (commits[ref], url)
    assert find(URL, version=2).version == find(f"{URL}@2", version=2).version == commits["2"]
    with pytest.raises(DataError, match=r"'v1\.0', but the dataset setting `version` is 'main'"):
        find(f"{URL}@v1.0", version="main")


def test_the_default_name_is_the_repositorys_unless_a_part_is_named():
    for rest in ("", "/", "@v1", "@refs/convert/parquet", "@main/**/*.csv"):
        assert loading.default_name(f"hf://datasets/owner/my.data{rest}") == "my.data"
    assert loading.default_name(f"{URL}@v1/sst2") == "sst2"
    assert loading.default_name(f"{URL}/d/test.csv") == "test"


def test_a_push_changes_nothing_until_the_next_start(hub, prepared):
    first = hub.push("data", {"a.csv": "n\n1\n", "b.csv": "n\n2\n"})
    stopping = threading.Event()
    assert find(URL, stopping).version == first

    def push(request):
        if request.route != "revision":
            hub.push("data", {"a.csv": "n\n7\n", "c.csv": "n\n8\n"})

    hub.fault = push
    assert contents(prepared(URL, split="train")) == {"n": [1, 2]}
    assert find(URL, stopping).version == first
    table = prepared(URL, split="train")
    assert (table.reused, contents(table)) == (False, {"n": [7, 8]})
    hub.body_bytes = 0
    assert prepared(URL, split="train").reused
    assert hub.body_bytes == 0
    assert contents(prepared(URL, split="train", version=first)) == {"n": [1, 2]}


@pytest.mark.parametrize(
    ("access", "message"), [("private", "or it is private"), ("gated", "Accept its terms at")]
)
def test_a_token_opens_a_repository_and_goes_nowhere_else(
    hub, prepared, monkeypatch, caplog, access, message
):
    caplog.set_level(logging.DEBUG)
    hub.push("data", {"a.parquet": parquet(n=[1])}, access=access)
    with pytest.raises(DataError, match=f"{message}.* set HF_TOKEN"):
        prepared(URL)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert contents(prepared(URL, split="train")) == {"n": [1]}
    assert {r.authorization for r in hub.requests if r.route == "content"} == {None}
    assert TOKEN not in caplog.text


@pytest.mark.parametrize(
    ("url", "variables", "message"),
    [
        ("hf://datasets/owner/nothing", {}, "has no dataset owner/nothing.* set HF_TOKEN"),
        ("hf://datasets/owner/nothing", {"HF_TOKEN": TOKEN}, "check that HF_TOKEN"),
        ("hf://datasets/glue", {}, "Write hf://datasets/OWNER/NAME"),
        ("hf://datasets/owner/*", {}, "Write hf://datasets/OWNER/NAME"),
        ("hf://datasets/owner/a..b", {}, "names no repository"),
        (f"{URL}@v9", {}, "has no revision 'v9'. Name a branch"),
        (f"{URL}/b.csv", {}, "does not exist at commit"),
        (f"{URL}/b/*.csv", {}, "does not exist at commit"),
        (f"{URL}/*.json", {}, "matches no file"),
        (URL, {"HF_TOKEN": f"{TOKEN}x"}, "refused access .*Invalid credentials.* HF_TOKEN"),
        (URL, {"HF_TOKEN": f"{TOKEN}\u200b"}, "Bad value for HF_TOKEN"),
        (URL, {"HF_ENDPOINT": "http://me:hunter2@{closed}"}, "Bad value for HF_ENDPOINT"),
        (URL, {"HF_ENDPOINT": "http://{closed}"}, "unreachable.* HF_ENDPOINT"),
    ],
)
def test_errors_name_the_cause_and_a_remedy(hub, monkeypatch, url, variables, message):
    hub.push("data", {"a.csv": "n\n1\n"})
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "2")
    for name, value in variables.items():
        monkeypatch.setenv(name, value.format(closed=f"127.0.0.1:{free_port()}"))
    with pytest.raises(DataError, match=message) as caught:
        find(url)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))
    assert isinstance(caught.value, UnreachableError) == ("unreachable" in message)


def test_other_causes_are_named(hub, monkeypatch):
    hub.fault = lambda _: (200, {}, b"<html>Sign in to the network</html>")
    with pytest.raises(DataError, match=r"does not answer as the Hub does.* HF_ENDPOINT"):
        find(URL)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    hub.fault = lambda _: (403, {"X-Error-Message": f"{TOKEN} has expired"})
    with pytest.raises(DataError, match=r"\(status 403 \.\.\. has expired\)"):
        find(URL)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(DataError, match="HF_HUB_OFFLINE is set"):
        find(URL)
    monkeypatch.delitem(sys.modules, "batchwire_service.storage.hub.client")
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(DataError, match=r"needs huggingface_hub.* 'batchwire\[hub\]'"):
        find(URL)


@pytest.mark.parametrize("fault", [(503, {}), (429, {}), "cut", "cut body", "whole"], ids=str)
def test_passing_errors_are_retried(hub, prepared, monkeypatch, fault):
    monkeypatch.setattr("batchwire_service.storage.retries._FIRST_PAUSE_SECONDS", 0.005)
    rows = np.random.default_rng(0).integers(2**60, size=20_000).tolist()
    files = {f"{index}.parquet": parquet(n=rows[index::2]) for index in range(2)}
    notes = {f"notes/{index}.md": "" for index in range(4)}
    hub.push("data", files | notes | {"README.md": card({"config_name": "a", "data_files": "*"})})
    seen = set()

    def the_first_time(request):
        if request not in seen:
            seen.add(request)
            return fault
        return None

    hub.fault = the_first_time
    assert contents(prepared(URL, split="train")) == {"n": rows[::2] + rows[1::2]}


def test_an_outage_is_not_taken_for_damage(hub, prepared, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "2")
    hub.push("data", {"a.jsonl": '{"n": 1}'})
    hub.fault = lambda request: (502, {}) if request.route == "content" else None
    with pytest.raises(UnreachableError, match=f"{URL}/a.jsonl: .*status 502") as caught:
        prepared(URL, on_error="skip")
    assert "Signature" not in str(caught.value)


def test_bytes_from_another_range_are_refused(hub):
    hub.push("data", {"a.csv": "0123456789"})
    (file,) = find(URL).files
    hub.fault = lambda _: (206, {"Content-Range": "bytes 0-1/10"}, b"01")
    with pytest.raises(DataError, match="sent bytes 0-1/10 when asked for 4-5"):
        file.read([(4, 2)])


@pytest.mark.parametrize("headers", [{"Retry-After": 200}, {"RateLimit": '"api";r=0;t=200'}])
def test_a_rate_limit_is_waited_out_until_the_server_stops(hub, caplog, headers):
    class StopsInALongPause(threading.Event):
        def wait(self, timeout):
            return timeout >= 200

    hub.fault = lambda _: (429, headers)
    with pytest.raises(StoppingError):
        find(URL, StopsInALongPause())
    assert len(hub.requests) == 1
    assert "limits the rate of requests" in caplog.text


def test_a_server_prepares_and_streams_one_commit(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    splits = [{"split": "train", "path": "a*"}, {"split": "all", "path": "*.parquet"}]
    files = {"a.parquet": parquet(n=[1, 2]), "b.parquet": parquet(n=[3])}
    files["README.md"] = card({"config_name": "default", "data_files": splits})
    commit = hub.push("data", files, access="private")
    hub.push("one", {"rows.csv": "n\n5\n"})
    (tmp_path / "batchwire.toml").write_text(f'[datasets.streamed]\npath="{URL}"\nmode="stream"')
    paths = URL, "hf://datasets/owner/one", "--config", "batchwire.toml"
    with serve(tmp_path, *paths, *FREE_PORTS) as server:
        hub.push("data", files | {"a.parquet": parquet(n=[8, 9])})
        expected = {"one": [5], "one/train": [5]}
        for name in ("data", "streamed"):
            expected |= {f"{name}/train": [1, 2], f"{name}/all": [1, 2, 3]}
        for name, rows in expected.items():
            assert sorted(read_table(Dataset(server.address, name))["n"].to_pylist()) == rows
        listing = get(server, "/datasets").text
        server.process.terminate()
        assert server.process.wait() == 0
    assert listing.count(json.dumps(commit)) == 4
    assert TOKEN not in listing + server.log
    assert not (tmp_path / "hf").exists()
