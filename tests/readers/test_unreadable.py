"""A file that is not the Parquet or Arrow that its name promises is refused for the true cause."""

import base64
import gzip
from datetime import datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pyarrow.parquet.encryption as encryption
import pytest

from batchwire import BatchwireError, Dataset
from batchwire_service.core.errors import DataError
from support.rows import contents, read_table, save
from support.servers import serve_all

ROWS = {"id": list(range(100)), "secret": list(range(100))}
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 9\n"
DAMAGE = {
    "Git LFS pointer.*git lfs pull": lambda _: POINTER,
    "web page.*Download it again": lambda _: b"\n<!DOCTYPE html><html>Sign in</html>",
    "is empty": lambda _: b"",
    "cut short": lambda content: content[: len(content) // 2],
    "gzip.*gunzip": gzip.compress,
    "zstd.*unzstd": lambda content: pa.compress(content, "zstd", asbytes=True),
}


def damaged(path, cause):
    path.write_bytes(DAMAGE[cause](save(path, ROWS).read_bytes()))
    return path


def stream(*batches):
    with pa.ipc.new_stream(sink := pa.BufferOutputStream(), pa.schema({"id": pa.int64()})) as out:
        for ids in batches:
            out.write(pa.record_batch({"id": ids}))
    return sink.getvalue().to_pybytes()


class Keys(encryption.KmsClient):
    def wrap_key(self, key, name):
        return base64.b64encode(key)


def encrypted(path, plaintext_footer, rows=ROWS, **options):
    wanted = encryption.EncryptionConfiguration(
        "footer", column_keys={"key": ["secret"]}, plaintext_footer=plaintext_footer
    )
    factory = encryption.CryptoFactory(lambda _: Keys())
    properties = factory.file_encryption_properties(encryption.KmsConnectionConfig(), wanted)
    return save(path, rows, encryption_properties=properties, **options)


@pytest.mark.parametrize("name", ["x.parquet", "x.arrow"])
@pytest.mark.parametrize("cause", DAMAGE)
def test_the_cause_is_named(tmp_path, prepared, name, cause):
    with pytest.raises(DataError, match=f"Cannot read .*{name}: .*{cause}"):
        prepared(damaged(tmp_path / name, cause))


def test_gzip_in_the_name(tmp_path, prepared):
    path = save(tmp_path / "x.parquet", ROWS, compression="gzip").rename(tmp_path / "x.parquet.gz")
    assert contents(prepared(path)) == ROWS
    path.write_bytes(gzip.compress(path.read_bytes()))
    with pytest.raises(DataError, match="gunzip"):
        prepared(path)


def test_a_file_that_is_only_a_long_footer(tmp_path, prepared):
    table = pa.table({f"column {index}": [index] for index in range(200)})
    save(tmp_path / "parts/0.parquet", table)
    pq.ParquetWriter(tmp_path / "parts/1.parquet", table.schema).close()
    for path in tmp_path / "parts", (tmp_path / "parts").as_uri():
        assert contents(prepared(path)) == table.to_pydict()


def test_another_format_under_the_name(tmp_path, prepared):
    (path := tmp_path / "x.arrow").write_text("a,b\n1,2\n")
    with pytest.raises(DataError, match=r"does not begin as Parquet or Arrow.*`format`"):
        prepared(path)
    assert contents(prepared(path, format="csv")) == {"a": [1], "b": [2]}


def test_int96_beside_an_encrypted_column(tmp_path, prepared):
    rows = {"id": [datetime(9999, 12, 31)], "secret": [1]}
    path = encrypted(tmp_path / "x.parquet", True, rows, use_deprecated_int96_timestamps=True)
    assert contents(prepared(path, columns=["id"])) == {"id": rows["id"]}


def test_encryption(tmp_path, prepared):
    with pytest.raises(DataError, match="it is encrypted"):
        prepared(encrypted(tmp_path / "x.parquet", False))
    path = encrypted(tmp_path / "x.parquet", True)
    with pytest.raises(DataError, match=r"column 'secret', it is encrypted.*`columns`"):
        prepared(path)
    assert contents(prepared(path, columns=["id"])) == {"id": ROWS["id"]}


def test_an_encrypted_column_in_a_store(tmp_path, prepared, s3):
    rows = {"id": range(10**5), "secret": range(10**5)}
    url = s3.put("encrypted/x.parquet", encrypted(tmp_path / "x.parquet", True, rows).read_bytes())
    with pytest.raises(DataError, match="column 'secret', it is encrypted"):
        prepared(url)
    assert prepared(url, columns=["id"]).rows == 10**5


def test_stream_mode_names_the_same_causes(tmp_path):
    paths = {cause: damaged(tmp_path / f"{i}.parquet", cause) for i, cause in enumerate(DAMAGE)}
    paths["it is encrypted"] = encrypted(tmp_path / "all.parquet", False)
    paths["'secret', it is encrypted"] = encrypted(tmp_path / "one.parquet", True)
    served = {str(i): {"path": path, "mode": "stream"} for i, path in enumerate(paths.values())}
    served["rest"] = {"path": tmp_path / "one.parquet", "mode": "stream", "columns": ["id"]}
    with serve_all(tmp_path, served) as server:
        for index, cause in enumerate(paths):
            with pytest.raises(BatchwireError, match=cause):
                read_table(Dataset(server.address, str(index)))
        assert read_table(Dataset(server.address, "rest")).to_pydict() == {"id": ROWS["id"]}


def test_an_arrow_stream_that_is_cut_short(tmp_path, prepared, caplog):
    path, whole = tmp_path / "x.arrows", stream([1], [2])
    for kept in (20, len(whole) - 12):
        path.write_bytes(whole[:kept])
        with pytest.raises(DataError, match="cut short"):
            prepared(path)
    path.write_bytes(whole)
    assert contents(prepared(path)) == {"id": [1, 2]}
    assert "cut short" not in caplog.text
    path.write_bytes(whole[: len(stream([1])) - 8])
    assert contents(prepared(path)) == {"id": [1]}
    assert "may be cut short" in caplog.text


def test_arrow_streams_that_were_joined(tmp_path, prepared):
    (path := tmp_path / "x.arrows").write_bytes(stream([1]) + stream([2]))
    with pytest.raises(DataError, match="a second Arrow stream"):
        prepared(path, on_error="skip")
