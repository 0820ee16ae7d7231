"""What Delta, Iceberg and Lance tables have in common."""

import shutil
import sys
import threading

import numpy as np
import pyarrow as pa
import pytest

from batchwire import BatchwireError, Dataset
from batchwire_service.config.loading import dataset_settings
from batchwire_service.core.errors import StoppingError
from batchwire_service.ingest.discovery import discover
from batchwire_service.readers.table_formats import object_store
from batchwire_service.readers.table_formats.base import TableFolder
from support.processes import succeed
from support.rows import contents, read_table, released_fingerprint, save
from support.servers import get, serve_all
from support.table_formats import FORMATS, Writer

# What release 51425d5 made of Parquet files whose `x` is [1, 2, 3, 4].
RELEASED = "b911b24ea1168b4203c3a33450e6ea9d"


@pytest.fixture(params=FORMATS)
def table(request, tmp_path):
    """It held [1, 2, 3, 4] at the version `first`, and now holds [1, 3, 4]."""
    table = Writer(request.param, tmp_path / "a table")
    table.first = table.append({"x": [1, 2, 3, 4], "name": list("abcd")})
    table.delete("x = 2")
    return table


def found(path, stopping=None, **settings):
    options = dataset_settings("data", {"path": str(path), **settings})
    return discover(options, stopping or threading.Event())


def test_the_current_version_is_read_with_its_deletes_applied(table, prepared):
    for name in (None, "parquet", table.kind):
        rows = contents(prepared(table.path, format=name))
        assert rows == {"x": [1, 3, 4], "name": list("acd")}
    assert (found(table.path).layout, found(table.path).version) == (table.kind, str(table.version))
    assert contents(prepared(table.path.as_uri())) == rows


def test_the_version_setting_names_another(table, prepared):
    for version in (table.first, str(table.first)):
        assert contents(prepared(table.path, version=version))["x"] == [1, 2, 3, 4]
    for version in (77, "last"):
        with pytest.raises(BatchwireError, match=f"no version {version!r}.*'{table.first}'"):
            prepared(table.path, version=version)


def test_the_column_settings_apply(table, prepared):
    settings = {"rename": {"name": "label"}, "types": {"x": "float32"}, "encode": ["label"]}
    rows = prepared(table.path, **settings)
    assert contents(rows) == {"x": [1, 3, 4], "label": [0, 1, 2]}
    assert rows.schema.field("x").type == pa.float32()
    assert contents(prepared(table.path, columns=["name"])) == {"name": list("acd")}


def test_a_table_with_no_rows_keeps_its_columns(table, prepared):
    table.delete("x > 0")
    assert contents(prepared(table.path)) == {"x": [], "name": []}


def test_a_commit_during_preparing_changes_nothing(table, prepared):
    before = table.version

    def commit(_):
        if table.version == before:
            table.delete("x = 3")

    assert contents(prepared(table.path, progress=commit))["x"] == [1, 3, 4]
    assert contents(prepared(table.path))["x"] == [1, 4]


def test_the_cache_of_a_named_version_outlasts_later_commits(table, prepared):
    prepared(table.path, version=table.first)
    table.append({"x": [5], "name": ["e"]})
    assert prepared(table.path, version=table.first).reused


@pytest.mark.parametrize("kind", FORMATS)
def test_a_table_that_is_written_again_is_prepared_again(kind, tmp_path, prepared):
    for value in (1, 2):
        shutil.rmtree(tmp_path / "t", ignore_errors=True)
        Writer(kind, tmp_path / "t").append({"x": [value]})
        assert contents(prepared(tmp_path / "t")) == {"x": [value]}


def test_a_copy_has_the_same_order_on_disk_and_in_a_store(table, tmp_path, prepared, s3):
    for start in range(10, 70, 10):
        table.append({"x": np.arange(start, start + 10), "name": list("0123456789")})
    original = prepared(table.path)
    assert sorted(contents(original)["x"]) == [1, 3, 4, *range(10, 70)]
    copy = shutil.copytree(table.path, tmp_path / "copy")
    url = s3.upload(table.path, f"{tmp_path.name}/a table #1")
    shutil.rmtree(table.path)
    for path in (copy, url):
        assert contents(prepared(path)) == contents(original)
        assert released_fingerprint(prepared(path)) == released_fingerprint(original)


def test_the_endpoint_setting_overrules_the_variables(table, tmp_path, prepared, s3, s3_proxy):
    url = s3.upload(table.path, tmp_path.name)
    assert contents(prepared(url, endpoint=s3.endpoint))["x"] == [1, 3, 4]
    assert not s3_proxy.requests


def test_a_public_bucket_needs_no_credentials(table, tmp_path, prepared, s3, monkeypatch):
    s3.publish("open-tables")
    for file in filter(lambda path: path.is_file(), table.path.rglob("*")):
        key = f"open-tables/{table.kind}/{file.relative_to(table.path)}"
        with s3.filesystem.open_output_stream(key) as out:
            out.write(file.read_bytes())
    # Were a library to ask for an instance's role, it would ask here.
    for name in ("AWS_METADATA_ENDPOINT", "AWS_EC2_METADATA_SERVICE_ENDPOINT"):
        monkeypatch.setenv(name, s3.endpoint)
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert contents(prepared(f"s3://open-tables/{table.kind}"))["x"] == [1, 3, 4]


def test_a_virtual_hosted_endpoint_gets_the_name_of_the_bucket(s3):
    given = {
        "path": "s3://lake/t",
        "endpoint": "https://store.example:9000",
        "virtual_hosted": True,
    }
    settings = dataset_settings("data", given)
    folder = TableFolder("Delta", settings.path, [], [], None, settings, threading.Event())
    options = object_store.options(folder)
    assert options["aws_endpoint"] == "https://lake.store.example:9000"
    assert options["aws_virtual_hosted_style_request"] == "true"


def test_a_stopping_server_does_not_wait_for_a_silent_store(table, tmp_path, s3, s3_proxy):
    url, stopping = s3.upload(table.path, tmp_path.name), threading.Event()

    def hang(request):
        if request.method == "GET" and "?" not in request.target:
            stopping.set()
            return "hang"
        return None

    s3_proxy.fault = hang
    with pytest.raises(StoppingError):
        found(url, stopping)


def test_missing_and_damaged_files_are_errors_that_name_the_table(table, prepared):
    data = [*table.path.rglob("*.parquet"), *table.path.rglob("*.lance")]
    for spoil in (lambda file: file.write_bytes(b"damaged"), lambda file: file.unlink()):
        for file in data:
            spoil(file)
        with pytest.raises(BatchwireError, match=f"Cannot read .*{table.path}"):
            prepared(table.path)


def test_a_format_that_the_path_does_not_hold_is_an_error(table, tmp_path, prepared):
    other = FORMATS[FORMATS.index(table.kind) - 1]
    for name in (other, "csv"):
        with pytest.raises(BatchwireError, match=f"in the {table.kind.title()} format"):
            prepared(table.path, format=name)
    file = save(tmp_path / "plain/0.parquet", {"x": [1]})
    for path in (file, file.parent, file.parent / "*"):
        with pytest.raises(BatchwireError, match=f"is no {table.kind.title()} table"):
            prepared(path, format=table.kind)


def test_tables_deeper_down_are_named(tmp_path, prepared):
    for kind in FORMATS:
        Writer(kind, tmp_path / "lake" / kind / "t").append({"x": [1]})
    names = r"3 table\(s\): delta/t/ \(Delta\), iceberg/t/ \(Iceberg\), lance/t/ \(Lance\)"
    for path, name in ("lake", None), ("lake", "parquet"), ("lake", "delta"), ("lake/*", None):
        with pytest.raises(BatchwireError, match=names):
            prepared(tmp_path / path, format=name)
    with pytest.raises(BatchwireError, match=r"1 table\(s\): t/ \(Lance\)"):
        prepared(tmp_path / "lake/lance")


def test_format_picks_other_data_beside_a_lance_table(tmp_path, prepared):
    save(tmp_path / "d/rows.parquet", {"x": [1, 2, 3, 4]})
    Writer("lance", tmp_path / "d/index.lance").append({"y": [1]})
    with pytest.raises(BatchwireError, match=r"also index.lance/data/"):
        prepared(tmp_path / "d")
    assert released_fingerprint(prepared(tmp_path / "d", format="parquet")) == RELEASED


@pytest.mark.parametrize(
    ("kind", "inner"), [("delta", "*.parquet"), ("iceberg", "data/*"), ("iceberg", "**/*.parquet")]
)
def test_a_glob_gives_the_raw_files_with_a_warning(kind, inner, tmp_path, prepared, caplog):
    table = Writer(kind, tmp_path / "t")
    table.append({"x": [1, 2, 3, 4]})
    table.delete("x > 0")
    assert released_fingerprint(prepared(table.path / inner, format="parquet")) == RELEASED
    assert f"raw files of the {kind.title()} table" in caplog.text


def test_an_iceberg_table_with_no_deletes_reads_as_its_files_did(tmp_path, prepared):
    table = Writer("iceberg", tmp_path / "t")
    table.append({"x": [1, 2, 3, 4]})
    assert released_fingerprint(prepared(table.path)) == RELEASED
    other = Writer("iceberg", tmp_path / "u")
    for x in range(5):
        other.append({"x": [x], "text": ["a"], "list": [[x, 1]], "struct": [{"a": b"b"}]})
    ours, raw = prepared(other.path), prepared(other.path / "data/*")
    assert (released_fingerprint(ours), ours.schema) == (released_fingerprint(raw), raw.schema)
    with pytest.raises(BatchwireError, match=r"a part of the Iceberg table.*deleted rows"):
        prepared(other.path / "data")


def test_a_missing_extra_is_named(table, prepared, monkeypatch):
    library = {"delta": "deltalake", "iceberg": "pyiceberg.io", "lance": "lance"}[table.kind]
    monkeypatch.setitem(sys.modules, library, None)
    monkeypatch.delitem(sys.modules, f"batchwire_service.readers.table_formats.{table.kind}", False)
    with pytest.raises(BatchwireError, match=rf"pip install 'batchwire\[{table.kind}\]'"):
        prepared(table.path)


def test_the_libraries_are_imported_only_when_needed():
    code = "import sys, batchwire_service.ingest.prepare; print(*sys.modules)"
    assert not {"deltalake", "pyiceberg", "lance"} & {*succeed(sys.executable, "-c", code).split()}


def test_a_server_serves_tables_and_shows_their_versions(tmp_path):
    tables = {kind: Writer(kind, tmp_path / kind) for kind in FORMATS}
    versions = {kind: table.append({"x": [1, 2]}) for kind, table in tables.items()}
    datasets = {kind: table.path for kind, table in tables.items()}
    with serve_all(tmp_path, datasets | {"s": {"path": "delta", "mode": "stream"}}) as server:
        for kind, version in versions.items():
            assert read_table(Dataset(server.address, kind))["x"].to_pylist() == [1, 2]
            assert f'"version":"{version}"' in get(server, f"/datasets/{kind}").text
        assert "Leave `mode` out" in server.log
        server.process.terminate()
        assert server.process.wait() == 0
