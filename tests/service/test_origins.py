"""Origins: the file and record that each row comes from, checked against the files' contents."""

import io
import tarfile

import numpy as np
import pyarrow as pa
import pytest

from batchwire import Dataset, Loader, Mixture
from batchwire_service.ingest.parts import groups
from batchwire_service.readers import arrays, decoding
from batchwire_service.readers.csv import reader as csv
from batchwire_service.readers.json import reader as jsonl
from support import chat, token_files
from support.folders import lines, picture, put, write
from support.rows import as_is, contents, save
from support.servers import get, serve_all
from support.shards import addresses, configure, serve_shards

END = 60_000
FILES = ["a.parquet", "b/c.parquet", "d.parquet"]
PACK = {"length": 8, "end_token": END}
ORDER = {"shuffle": True, "seed": 5, "collate_fn": as_is}


def documents(path, file, rows=30):
    """Row r of a file has `1000 * file + r` as its id and as every token. Some overfill a row."""
    ids = 1000 * file + np.arange(rows)
    tokens = [[each] * (each * 7 % 10) for each in ids.tolist()]
    return save(path, {"id": ids, "kind": ids % 7 // 5, "input_ids": tokens}, row_group_size=7)


def settings_for(folder):
    for file, name in enumerate(FILES):
        documents(folder / "data" / name, file)
    never = PACK | {"add_end_token": "never"}
    return {
        "plain": "data",
        "stream": {"path": "data", "mode": "stream", "window": 600},
        "joined": {"path": "data", "pack": never},
        "whole": {"path": "data", "pack": PACK | {"whole": True}, "on_error": "skip"},
    }


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("origins")
    datasets = settings_for(folder)
    save(folder / "ids/0.parquet", {"id": np.arange(1001)})
    save(folder / "ids/1.parquet", {"id": np.arange(1001, 2000)})
    save(folder / "tiny.parquet", {"input_ids": [[1]] * 6000})
    datasets |= {
        "raising": {"path": "ids", "transform": "user_transforms:faulty"},
        "tiny": {"path": "tiny.parquet", "pack": PACK | {"length": 6000}},
        "source": {"source": "cached_sources:given", "source_args": {"rows": [{"id": 7}] * 2}},
        "cached": {"source": "cached_sources:changing", "source_cache": True},
    }
    with serve_all(folder, datasets) as server:
        yield server


def origin_of(value):
    return FILES[value // 1000], value % 1000


def places(table):
    return list(zip(*table.select(["file", "row"]).to_pydict().values(), strict=True))


def check(data, batch_size=16, **options):
    """Compares two epochs' origins with the ids or tokens of the rows, and gives the last table."""
    with Loader(data, batch_size, **ORDER, **options) as loader:
        for epoch in range(2):
            for step, batch in enumerate(list(loader)):
                found = loader.origins(step, epoch)
                if "id" in batch.schema.names:
                    expected = list(enumerate(batch["id"].to_pylist()))
                else:
                    # A document that is only its end token does not say which it is.
                    rows = enumerate(batch["input_ids"].to_pylist())
                    expected = [(at, t) for at, row in rows for t in dict.fromkeys(row) if t != END]
                    if found["dataset"][0].as_py() == "whole":
                        found = found.filter(np.array(found["row"]) % 10 > 0)
                assert found["index"].to_pylist() == [at for at, _ in expected]
                assert places(found) == [origin_of(value) for _, value in expected]
    return found


@pytest.mark.parametrize("name", ["plain", "stream", "joined", "whole"])
@pytest.mark.parametrize("chosen", [{}, {"filters": [("kind", "==", 0)], "split": (0.2, 0.9)}])
def test_each_row_and_document_is_traced_to_its_record(site, name, chosen):
    found = check(Dataset(site.address, name, **chosen))
    kinds = {"index": pa.int64(), "dataset": pa.string(), "file": pa.string(), "row": pa.int64()}
    assert found.schema == pa.schema(kinds)
    assert set(found["dataset"].to_pylist()) == {name}


def test_a_mixture_of_many_sources_follows_their_draws_through_their_epochs(site):
    few = [Dataset(site.address, "plain", filters=[("id", "in", [n, 1000 + n])]) for n in range(30)]
    drawn = Dataset(site.address, "plain", filters=[("id", "<", 14)], balance="kind")
    parts = [drawn, Dataset(site.address, "stream"), *few]
    found = check(Mixture(zip(parts, [30, 10] + [1] * 30, strict=True), rows_per_epoch=200), 100)
    assert set(found["dataset"].to_pylist()) == {"plain", "stream"}


@pytest.mark.parametrize("name", ["source", "cached"])
def test_a_python_source_has_indices_and_no_file(site, name):
    data = Dataset(site.address, name)
    with Loader(data, len(data), collate_fn=as_is) as loader:
        assert places(loader.origins(0)) == [(None, index) for index in range(len(data))]


def test_no_stage_runs(site):
    with Loader(Dataset(site.address, "raising"), 1) as loader:
        assert places(loader.origins(1001)) == [("1.parquet", 0)]


def test_stream_mode_reads_no_row_group(tmp_path):
    datasets = {"stream": settings_for(tmp_path)["stream"]}
    with serve_all(tmp_path, datasets) as server:
        for name in FILES:
            (tmp_path / "data" / name).unlink()
        with Loader(Dataset(server.address), 90) as loader:
            assert places(loader.origins(0)) == [(name, row) for name in FILES for row in range(30)]


def test_shards_trace_rows_documents_and_draws(tmp_path):
    configure(tmp_path, {k: v for k, v in settings_for(tmp_path).items() if k != "stream"})
    with serve_shards(tmp_path, 2) as servers:
        check(Dataset(addresses(servers), "plain", balance="kind"), 45)
        for name in ("joined", "whole"):
            check(Dataset(addresses(servers), name, filters=[("kind", "==", 0)]))


def test_a_dataset_keeps_its_snapshot_and_fails_over_to_a_server_with_more_files(tmp_path):
    datasets = settings_for(tmp_path)
    (tmp_path / "data" / FILES[0]).unlink()
    with serve_all(tmp_path, datasets) as first:
        earlier = [Dataset(first.address, name) for name in datasets]
    documents(tmp_path / "data" / FILES[0], 0)
    # The cache now has the first file's rows last.
    with serve_all(tmp_path, datasets, "--port", first.address.rpartition(":")[2]) as second:
        for name, data in zip(datasets, earlier, strict=True):
            assert FILES[0] not in check(data, 90)["file"].to_pylist()
            assert FILES[0] in check(Dataset(second.address, name), 90)["file"].to_pylist()


def test_the_batch_route_gives_a_loaders_origins_up_to_a_bound(site):
    with Loader(Dataset(site.address, "joined"), 5, **ORDER) as loader:
        expected = loader.origins(2).to_pylist()
    answer = get(site, "/datasets/joined/batch?batch_size=5&step=2&shuffle=1&seed=5&limit=0").json()
    assert (answer["origins"], answer["omitted_origins"]) == (expected, [0] * 5)
    answer = get(site, "/datasets/tiny/batch?batch_size=2&limit=0").json()
    assert (len(answer["origins"]), answer["omitted_origins"]) == (128, [2936, 2936])
    with Loader(Dataset(site.address, "tiny"), 2) as loader:
        assert loader.origins(0)["row"].to_pylist() == list(range(6000))


def traced(table):
    return [
        (each["file"], each["row"]) for (each,) in table.origins(np.arange(table.rows)).tolist()
    ]


@pytest.fixture
def small_chunks(monkeypatch):
    """Records are left out at the edges of many chunks, and each file is a part."""
    for module in (csv, jsonl, decoding):
        monkeypatch.setattr(module, "BLOCK_BYTES", 24)
    monkeypatch.setattr(arrays, "CHUNK_BYTES", 8)
    monkeypatch.setattr(groups, "_LEAST_PART_BYTES", 1)


BAD = {0, 3, 4, 5, 11, 19}


def records(good, bad):
    return [
        (bad[row % len(bad)] if row in BAD else good).replace("#", str(row)) for row in range(20)
    ]


@pytest.mark.parametrize(
    ("suffix", "text"),
    [
        ("csv", "x,y\n" + "\n\n".join(records('#,"a\nb"', ["1,2,3", ",", "z,a", "x,y"]))),
        ("jsonl", "\n\n".join(records('{"x": #}', ['{"x": 1', '{"x": "z"}']))),
        ("json", "[" + ",".join(records('{"x": #}', ['{"x": "z"}'])) + "]"),
        ("txt", "\n".join(records("#", ["", " "]))),
    ],
    ids=["csv", "jsonl", "json", "txt"],
)
def test_records_that_are_left_out_still_count(tmp_path, prepared, small_chunks, suffix, text):
    names, kept = [f"{name}.{suffix}" for name in "ab"], sorted(set(range(20)) - BAD)
    folder = write(tmp_path / "data", **dict.fromkeys(names, text))
    settings = {"rename": {"text": "x"}} if suffix == "txt" else {"types": {"x": "int64"}}
    for is_reused in (False, True):
        table = prepared(folder, on_error="skip", **settings)
        assert (table.reused, list(map(int, contents(table)["x"]))) == (is_reused, kept * 2)
        assert traced(table) == [(name, row) for name in names for row in kept]


def test_conversations_that_are_dropped_still_count(tmp_path, prepared):
    good, bad = {"messages": chat.turns("a", "b")}, {"messages": []}
    put(path := tmp_path / "t.jsonl", lines(bad, good) + "{\n" + lines(bad, good))
    tokenizer = chat.save_tokenizer(tmp_path / "tokenizer", chat_template=chat.marked(chat.CHATML))
    table = prepared(path, on_error="skip", tokenize={"tokenizer": str(tokenizer), "chat": True})
    assert traced(table) == [("t.jsonl", 1), ("t.jsonl", 4)]


def test_media_are_their_files_or_the_rows_that_list_them(tmp_path, prepared):
    folder = write(tmp_path / "classes", "cat/1.png dog/\udcff.png", **{"cat/0.png": "broken"})
    table = prepared(folder, image={"resize": 2}, on_error="skip")
    assert traced(table) == [("cat/1.png", 0), ("dog/\\udcff.png", 0)]
    listing = "file_name,n\n0.png,1,1\ngone.png,1\n1.png,1\n0.png,1\n"
    folder = write(tmp_path / "listed", "0.png 1.png", **{"metadata.csv": listing})
    assert traced(prepared(folder, on_error="skip")) == [("metadata.csv", 2), ("metadata.csv", 3)]


def test_a_tar_shard_counts_samples(tmp_path, prepared):
    with tarfile.open(tmp_path / "t.tar", "w") as tar:
        for key, label in enumerate([b"0", b"x", b"2"]):
            for suffix, content in {"cls": label, "png": picture(key)}.items():
                member = tarfile.TarInfo(f"{key}.{suffix}")
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))
    assert traced(prepared(tmp_path / "t.tar", on_error="skip")) == [("t.tar", 0), ("t.tar", 2)]


def test_token_files_count_their_documents_or_else_their_tokens(tmp_path, prepared, small_chunks):
    indexed = token_files.megatron(tmp_path / "indexed/t", [[], [1, 2], [], [3], [4]]).parent
    assert traced(prepared(indexed, pack=PACK)) == [("t.bin", 1), ("t.bin", 3), ("t.bin", 4)]
    put(path := tmp_path / "t.bin", token_files.raw([1, 2, 3, END, END, *[4] * 9, END, 5, END, 6]))
    table = prepared(path, dtype="uint16", pack=PACK | {"whole": True}, on_error="skip")
    assert traced(table) == [("t.bin", first) for first in (0, 4, 15, 17)]


def test_files_keep_the_names_that_their_user_gave_them(tmp_path, prepared):
    folder = write(tmp_path / "arrays", "x_train.npy y_train.npy x_test.npy y_test.npy")
    assert traced(prepared(folder, split="test")) == [("x_test.npy", 0)]


@pytest.mark.parametrize("kind", ["delta", "iceberg", "lance"])
def test_table_formats_count_deleted_rows(tmp_path, prepared, kind):
    formats, path = pytest.importorskip("support.table_formats"), tmp_path / "t"
    writer = formats.Writer(kind, path)
    writer.append({"x": range(6)})
    if kind == "delta":
        features = {"readerFeatures": ["deletionVectors"], "writerFeatures": ["deletionVectors"]}
        versions = {"minReaderVersion": 3, "minWriterVersion": 7}
        formats.delta_commit(path, {"protocol": versions | features})
        formats.add_deletion_vector(path, formats.delta_actions(path, "add")[0], [0, 3])
    elif kind == "iceberg":
        (task,) = writer._iceberg.scan().plan_files()
        formats.add_delete_file(writer._iceberg, {task.file.file_path: [0, 3]})
    else:
        formats.lance.dataset(path).delete("x % 3 = 0")
    table = prepared(path)
    files, rows = zip(*traced(table), strict=True)
    assert list(rows) == contents(table)["x"] == [1, 2, 4, 5]
    (file,) = set(files)
    assert not file.startswith("/")
    assert (path / file).is_file()
    if kind == "iceberg":
        writer._iceberg.add_files([str(save(tmp_path / "outside.parquet", {"x": [6]}))])
        assert ("outside.parquet", 0) in traced(prepared(path))
