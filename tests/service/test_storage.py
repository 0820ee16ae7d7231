"""Datasets in a real S3 server, reached through a proxy that counts requests and injects faults."""

import itertools
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import batchwire_service
from batchwire import BatchwireError, Dataset
from batchwire_proto.errors import OptionError
from batchwire_service.config import loading
from batchwire_service.core.errors import DataError, UnreachableError
from batchwire_service.ingest.discovery import discover
from batchwire_service.storage import sources
from batchwire_service.storage.base import Location
from batchwire_service.storage.objects import PIECE_BYTES
from support.object_store import DOMAIN
from support.processes import eventually
from support.rows import as_arrow, contents, read_table, save
from support.servers import FREE_PORTS, cli_output, free_port, get, run_cli, serve
from support.stored_formats import FORMATS, ROWS, write_formats

MIB = 2**20


@pytest.fixture(scope="module")
def local(s3_server, tmp_path_factory):
    """A folder whose copy is in the store, under `formats`."""
    folder = tmp_path_factory.mktemp("formats")
    write_formats(folder)
    s3_server.upload(folder, "formats")
    return folder


def found(url, **options):
    return discover(
        loading.dataset_settings("data", {"path": url, **options}), threading.Event()
    ).files


def names(url):
    return [file.relative for file in sources.find(Location(url), threading.Event()).files]


def methods(proxy):
    return [request.method for request in proxy.requests]


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_is_the_same_as_on_disk_and_fetched_once(local, s3, s3_proxy, prepared, name):
    options, most = FORMATS[name]
    remote, expected = (
        prepared(s3.url(f"formats/{name}"), **options),
        prepared(local / name, **options),
    )
    assert as_arrow(remote).equals(as_arrow(expected), check_metadata=True)
    size = sum(file.stat().st_size for file in (local / name).rglob("*") if file.is_file())
    assert sum(r.range[1] for r in s3_proxy.requests if r.range) <= most * size


def test_only_the_wanted_parquet_columns_are_fetched(local, s3, s3_proxy, prepared):
    table = prepared(s3.url("formats/parquet/k=1/part-10.parquet"), columns=["id"])
    assert contents(table) == {"id": list(range(ROWS))}
    assert s3_proxy.body_bytes < MIB / 2


def test_a_parquet_file_comes_a_few_row_groups_at_a_time(local, s3, prepared, monkeypatch):
    monkeypatch.setattr("batchwire_service.readers.parquet_fetch._RUN_BYTES", 3 * MIB)
    assert as_arrow(prepared(s3.url("formats/parquet"))) == as_arrow(prepared(local / "parquet"))


@pytest.mark.parametrize("name", ["parquet/k=1/part-10.parquet", "arrow/0.arrow", "npz/a.npz"])
def test_a_damaged_object_is_named(local, s3, prepared, name):
    url = s3.put(f"damaged/{name}", (local / name).read_bytes()[:MIB])
    with pytest.raises(DataError, match=f"Cannot read {url}: .* Replace or remove"):
        prepared(url)


def test_ranges_are_fetched_exactly(local, s3, s3_proxy):
    (file,), content = found(s3.url("formats/tokens")), (local / "tokens/a.bin").read_bytes()
    s3_proxy.reset()
    ranges = [(500, 7), (10, 20), (30, 5), (9, 0), (MIB, PIECE_BYTES + 2), (len(content) - 3, 9)]
    assert list(map(bytes, file.read(ranges))) == [content[s : s + n] for s, n in ranges]
    assert methods(s3_proxy) == ["HEAD", *["GET"] * 5, "HEAD"]
    assert s3_proxy.body_bytes == 7 + 25 + PIECE_BYTES + 2 + 3
    s3_proxy.reset()
    file.read([(0, 1)])
    assert methods(s3_proxy) == ["GET", "HEAD"]
    with ThreadPoolExecutor(16) as pool:
        pairs = pool.map(lambda start: file.read([(start, 3), (start + 9, 1)]), range(100))
        for start, (first, second) in enumerate(pairs):
            assert (bytes(first), second[0]) == (content[start : start + 3], content[start + 9])


def test_a_listing_is_paged_in_natural_order_and_only_a_failed_page_is_repeated(
    s3, s3_proxy, monkeypatch
):
    expected = [f"part-{index}.parquet" for index in range(12)]
    s3.publish("paged")
    for name in expected:
        with s3.filesystem.open_output_stream(f"paged/{name}") as out:
            out.write(b"x")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    faults = iter(["short pages", "503"])
    s3_proxy.fault = lambda r: next(faults, "short pages") if "max-keys=1000" in r.target else None
    assert names("s3://paged") == expected
    pages = [request.target for request in s3_proxy.requests if "max-keys=1000" in request.target]
    assert ["continuation-token" in target for target in pages] == [False, True, True, True]


def test_globs_and_clutter_are_as_on_disk(s3, tmp_path):
    tree = "a/1.csv a/10.csv a/2.csv a/b/3.csv a/b/c/4.txt ab/5.csv 6.csv [x].csv"
    for name in [*tree.split(), ".hidden/7.csv", "a/.8.csv", "__MACOSX/9.csv"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("n\n1\n")
    url = s3.upload(tmp_path, "tree")
    s3.filesystem.create_dir("data/tree/a/marker")
    s3.put("tree/a_$folder$", b"")
    patterns = "/ /a /a/ /6.csv /[x].csv /*.csv /a* /*/?.csv /**/*.csv /a/** /a/**/c /[ab]/b"
    for pattern in patterns.split():
        expected = names(f"{tmp_path}{pattern}")
        assert names(url + pattern) == names(tmp_path.as_uri() + pattern) == expected, pattern


def test_a_file_url_passes_through(local, prepared, tmp_path):
    path = save(tmp_path / "a b" / "t.parquet", {"id": [1, 2]})
    assert (
        contents(prepared(path.as_uri()))
        == contents(prepared(path.parent.as_uri()))
        == {"id": [1, 2]}
    )
    assert as_arrow(prepared((local / "npy").as_uri())) == as_arrow(prepared(local / "npy"))
    with pytest.raises(DataError, match=r"Cannot open nothing://a/b.* such as s3://"):
        prepared("nothing://a/b")


@pytest.mark.parametrize("fault", ["503", "cut", "cut body"])
def test_passing_errors_are_retried(local, s3, s3_proxy, prepared, monkeypatch, fault):
    monkeypatch.setattr("batchwire_service.storage.retries._FIRST_PAUSE_SECONDS", 0.005)
    seen = set()

    def the_first_time(request):
        if request not in seen:
            seen.add(request)
            return fault
        return None

    s3_proxy.fault, s3_proxy.delay = the_first_time, 0.005
    for name in ("parquet", "text"):
        assert as_arrow(prepared(s3.url(f"formats/{name}"))) == as_arrow(prepared(local / name))


def test_retries_run_out(local, s3, s3_proxy, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "3")
    (file,) = found(s3.url("formats/tokens"))
    file.read([(0, 1)])
    s3_proxy.reset()
    s3_proxy.fault = lambda _: "503"
    with pytest.raises(UnreachableError, match=rf"{file}: {s3_proxy.endpoint} is unreachable"):
        file.read([(0, 1000)])
    assert methods(s3_proxy) == ["GET"] * 3
    with pytest.raises(UnreachableError):
        file.read([(0, 1)])
    s3_proxy.fault = lambda _: None
    assert len(file.read([(0, 1)])[0]) == 1


@pytest.mark.parametrize(
    "name", ["parquet", "arrow", "csv", "jsonl", "npz", "images", "webdataset"]
)
def test_an_outage_is_not_taken_for_damage(local, s3, s3_proxy, prepared, monkeypatch, name):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    # Headers and footers can be read, so it fails deep inside a reader.
    s3_proxy.fault = lambda r: (
        "cut" if r.range and (name == "images" or (r.range[0] and r.range[1] > 2**16)) else None
    )
    with pytest.raises(UnreachableError):
        prepared(s3.url(f"formats/{name}"), on_error="skip")


def test_a_bucket_in_another_region_is_followed(local, s3, s3_proxy, monkeypatch):
    monkeypatch.setenv("AWS_REGION", "eu-west-3")
    faults = iter(["moved"])
    s3_proxy.fault = lambda _: next(faults, None)
    assert names(s3.url("formats/tokens")) == ["a.bin"]


@pytest.mark.parametrize(
    ("url", "variables", "message"),
    [
        ("s3://data/nothing.csv", {}, "does not exist"),
        ("s3://data/nothing/*.csv", {}, "does not exist"),
        ("s3://data/formats/*.csv", {}, "matches no file"),
        ("s3://nothing/a.csv", {}, "has no bucket 'nothing'"),
        ("s3://nothing", {}, "has no bucket 'nothing'"),
        ("s3://data/formats", {"AWS_SECRET_ACCESS_KEY": "hunter2"}, "refused access"),
        ("s3://data/formats", {"AWS_ACCESS_KEY_ID": "hunter2"}, "refused access"),
        ("s3://data/formats", {"AWS_ENDPOINT_URL_S3": "http://{closed}"}, "unreachable"),
        ("s3://data/formats", {"AWS_ENDPOINT_URL_S3": "https://{host}"}, "TLS with"),
    ],
)
def test_errors_name_the_url_and_a_remedy(local, s3, monkeypatch, url, variables, message):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "2")
    for name, value in variables.items():
        monkeypatch.setenv(name, value.format(closed=f"127.0.0.1:{free_port()}", host=s3.host))
    with pytest.raises(DataError, match=f"{message}.* Check ") as caught:
        found(url)
    assert url.partition("/*")[0] in str(caught.value)
    assert "hunter2" not in str(caught.value)
    assert isinstance(caught.value, UnreachableError) == (message == "unreachable")


def test_a_store_that_takes_only_virtual_hosted_addresses(local, s3, s3_proxy, prepared):
    s3_proxy.fault = lambda r: None if r.host.startswith(f"data.{DOMAIN}:") else "by host"
    by_name = s3_proxy.endpoint.replace("127.0.0.1", DOMAIN)
    for url in (s3.url("formats/images"), s3.url("formats/tokens/a.bin"), "s3://data"):
        with pytest.raises(DataError, match=f"{url}: .* the setting virtual_hosted = true"):
            prepared(url, endpoint=by_name)
    for name in ("images", "nested"):
        table = prepared(s3.url(f"formats/{name}"), endpoint=by_name, virtual_hosted=True)
        assert as_arrow(table) == as_arrow(prepared(local / name))
    with pytest.raises(DataError, match="a host name and no IP address"):
        prepared(s3.url("formats/images"), virtual_hosted=True)


def test_a_store_that_takes_no_virtual_hosted_addresses(local, s3):
    endpoint = s3.endpoint.replace("127.0.0.1", "other.localhost")
    assert found(s3.url("formats/tokens"), endpoint=endpoint)
    with pytest.raises(DataError, match="as `virtual_hosted` says"):
        found(s3.url("formats/tokens"), endpoint=endpoint, virtual_hosted=True)


def test_a_public_bucket_needs_no_credentials(s3, monkeypatch):
    s3.publish("public")
    with s3.filesystem.open_output_stream("public/a.txt") as out:
        out.write(b"open")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert found("s3://public")[0].head(9) == b"open"
    with pytest.raises(DataError, match="refused access"):
        found(s3.url("formats"))


@pytest.mark.parametrize(
    "url",
    [
        "s3://key:hunter2@data/a.csv",
        "s3://key:hunter2/x=y@data",
        "s3://key:12/hunter2@data",
        "s3://hunter2@data",
        "s3://data/a?secret_key=hunter2",
        "nothing://user:hunter2@place/a",
    ],
)
def test_credentials_in_a_url_are_refused_unseen(url):
    for attempt in (
        lambda: loading.load([url, url], None, {}),
        lambda: loading.load([f"a={url}", f"a={url}"], None, {}),
        lambda: loading.dataset_settings("a", {"path": url}),
        lambda: loading.dataset_settings("a", {"path": "s3://b", "endpoint": "http://k:hunter2@h"}),
    ):
        with pytest.raises(OptionError, match="may not hold") as caught:
            attempt()
        assert "hunter2" not in str(caught.value)


def test_urls_on_the_command_line_and_in_the_file(tmp_path):
    (config := tmp_path / "b.toml").write_text('[datasets.filed]\npath = "s3://b/k"')
    given = {
        "b": "s3://b",
        "train": "s3://b/train.csv.gz",
        "v1.2": "s3://b/v1.2",
        "a.b": "s3://b/a.b/",
        "year=2024": "s3://b/year=2024",
        "shards": "s3://b/shards/*/x=1/*.tar",
    }
    _, datasets = loading.load([*given.values(), "x/y=s3://b/k=1"], config, {})
    expected = given | {"filed": "s3://b/k", "x/y": "s3://b/k=1"}
    assert {name: dataset.path for name, dataset in datasets.items()} == expected
    with pytest.raises(OptionError, match="no effect unless"):
        loading.dataset_settings("a", {"path": "a.csv", "endpoint": "http://127.0.0.1:1"})
    with pytest.raises(OptionError, match="such as https://"):
        loading.dataset_settings("a", {"path": "s3://b", "endpoint": "127.0.0.1:1"})


def test_an_object_that_changes_is_never_mixed(s3, s3_proxy):
    url = s3.put("changing/a.bin", b"a" * 1000)
    (seen,), (unseen,) = found(url), found(s3.url("changing"))
    assert seen.head(2) == b"aa"
    once = threading.Lock()

    def overwrite(request):
        if request.range == (500, 2) and once.acquire(blocking=False):
            s3.put("changing/a.bin", b"b" * 1000)

    s3_proxy.fault = overwrite
    for file in (seen, unseen):
        with pytest.raises(DataError, match=f"{url} changed while it was read"):
            file.read([(0, 2), (500, 2)])
    s3.put("changing/a.bin", b"a" * 1000)
    assert seen.head(2) == b"aa"
    s3.put("changing/a.bin", b"a")
    with pytest.raises(DataError, match="changed while it was read"):
        seen.read([(500, 2)])
    s3.filesystem.delete_file("data/changing/a.bin")
    for size in (2, 1000):
        with pytest.raises(DataError, match=f"{url} was deleted"):
            seen.read([(0, size)])


def test_the_cache_is_reused_until_an_object_changes(s3, s3_proxy, prepared):
    for value in (1, 2):
        url = s3.put("cached/a.csv", f"n\n{value}\n".encode())
        table = prepared(url)
        assert (table.reused, contents(table)) == (False, {"n": [value]})
        s3_proxy.reset()
        assert prepared(url).reused
        assert methods(s3_proxy) == ["HEAD"]


def test_a_server_agrees_with_disk_keeps_secrets_and_exits_cleanly(local, s3, tmp_path):
    arguments = [s3.url("formats/arrow"), f"disk={local / 'arrow'}", "lost=s3://data/nothing"]
    # Nothing may be written to the system's temporary folder, which a container lacks.
    (tmp_path / "tmp").mkdir()
    before = (tmp_path / "tmp").stat().st_mtime_ns
    with serve(tmp_path, *arguments, *FREE_PORTS, env={"TMPDIR": str(tmp_path / "tmp")}) as server:
        remote, disk = Dataset(server.address, "arrow"), Dataset(server.address, "disk")
        assert remote.fingerprint == disk.fingerprint
        listing = get(server, "/datasets").text
        assert "s3://data/nothing does not exist" in listing
        server.process.terminate()
        assert server.process.wait() == 0
    assert (tmp_path / "tmp").stat().st_mtime_ns == before
    cached = (file.read_bytes() for file in (tmp_path / ".cache").rglob("*") if file.is_file())
    for text in itertools.chain([server.log.encode(), listing.encode()], cached):
        assert s3.access_key.encode() not in text
        assert s3.secret_key.encode() not in text


@pytest.mark.parametrize(("fault", "target"), [("503", "part-10"), ("cut", "max-keys=1000")])
def test_a_server_stops_while_the_store_fails(local, s3, s3_proxy, tmp_path, fault, target):
    s3_proxy.fault = lambda request: fault if target in request.target else None
    url, endless = s3.url("formats/parquet"), {"AWS_MAX_ATTEMPTS": "100000"}
    with serve(tmp_path, url, *FREE_PORTS, env=endless, ready=False) as server:
        eventually(lambda: sum(target in request.target for request in s3_proxy.requests) > 2)
        assert get(server, "/health").status_code == 200
        server.process.terminate()
        assert server.process.wait(60) == 0
    assert "Traceback" not in server.log


def test_local_takes_an_endpoint(local, s3, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{free_port()}")
    paths = {"remote": s3.url("formats/images"), "disk": local / "images"}
    with batchwire_service.local(paths, endpoint=s3.endpoint) as server:
        remote, disk = (Dataset(server.address, name) for name in paths)
        assert (remote.fingerprint, read_table(remote)) == (disk.fingerprint, read_table(disk))
    with (
        pytest.raises(BatchwireError, match="may not hold") as caught,
        batchwire_service.local("s3://key:hunter2@data"),
    ):
        pass
    assert "hunter2" not in str(caught.value)


def test_inspect_takes_a_url(s3, tmp_path):
    url = s3.upload(save(tmp_path / "t.parquet", {"id": [7]}), "inspected/at:50051")
    out = cli_output("inspect", url, "--json", "--cache-dir", tmp_path / "cache")
    assert json.loads(out)["datasets"][0]["first_rows"] == [{"id": 7}]
    done = run_cli("inspect", "s3://key:hunter2@data")
    assert "may not hold credentials" in done.stderr
    assert "hunter2" not in done.stderr
