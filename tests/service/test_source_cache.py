"""`source_cache`: a Python source is read once, and its rows are served as stored data."""

import datetime
import tomllib

import duckdb
import h5py
import numpy as np
import psutil
import pytest
import torch

from batchwire import BatchwireError, Dataset, Loader
from batchwire_service.config.loading import dataset_settings
from batchwire_service.datasets.source_cache.writing import SpoolWriter
from batchwire_service.stages.workers import messages
from batchwire_service.user_code import generators, modules
from support import chat, corpus
from support.cached_sources import LATE, ROWS
from support.manual import blocks
from support.processes import ROOT, eventually, has_ended
from support.servers import get, serve_all

TEXTS = ["w1 w2 w3", "w4", "w5 w6"]
PIXELS = np.arange(6 * 4 * 4, dtype=np.uint8).reshape(6, 4, 4)
TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}<eos>{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}<assistant>{% endif %}"


def cached(name, *arguments, **settings):
    source = name if ":" in name else f"cached_sources:{name}"
    return {"source": source, "source_args": arguments, "source_cache": True, **settings}


def manual_examples(folder):
    """Saves the manual's module and the data that it reads, and gives the manual's datasets."""
    page = ROOT / "docs/data/python.md"
    [code] = (block for block in blocks(page, "python") if "stores.py" in block)
    [settings] = (block for block in blocks(page, "toml") if "stores:" in block)
    (folder / "stores.py").write_text(code)
    with h5py.File(folder / "scans.h5", "w") as file:
        file["pixels"], file["label"] = PIXELS, [0, 0, 0, 0, 1, 2]
    with duckdb.connect(folder / "shop.duckdb") as database:
        database.execute("CREATE TABLE reviews (id INT, text TEXT, stars INT, day DATE)")
        rows = [(at, text, at, datetime.date(2024, 3, 1 + at)) for at, text in enumerate(TEXTS)]
        database.executemany("INSERT INTO reviews VALUES (?, ?, ?, ?)", rows)
    return tomllib.loads(settings)["datasets"]


def spooled(folder):
    return list(folder.glob(".cache/*.scratch/*/*"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("cached")


@pytest.fixture(scope="module")
def served(folder):
    words = corpus.tokenizer(folder / "tokenizer.json")
    for at in range(4):
        (folder / f"{at}.png").write_bytes(corpus.png(at))
    talk = {"tokenizer": chat.save_tokenizer(folder / "chat", chat_template=TEMPLATE), "chat": True}
    image = {"column": "0", "center_crop": 4}
    datasets = manual_examples(folder) | {
        "structured": cached("Structured"),
        "changing": cached("changing"),
        "packed": cached("given", TEXTS, tokenize={"tokenizer": words, "column": "value"}, pack=3),
        "chat": cached("given", [{"messages": chat.turns("say yes", "yes")}] * 2, tokenize=talk),
        "pictures": cached("pictures", [f"{at}.png" for at in range(4)], image=image, encode="1"),
        "mapped": cached("given", [1, 2], map="cached_sources:doubled"),
        "declared": cached("faulty", "longer", row_schema={"x": {"shape": [-1]}}),
        "drawn": cached("drawn"),
        "drawn again": cached("drawn", on_error="skip"),
        "dies once": cached("dies_once", "died"),
        "endless": cached("large"),
        "too large": cached("large", 30),
        "empty": cached("given", []),
        "no rows": cached("given", 5),
        "iterator": cached("iterator"),
        "no image": cached("pictures", ["stores.py"], image=image),
        "iterable": {"source": "cached_sources:changing"},
        **{how: cached("faulty", how) for how in ("raise", "text", "longer", "crash")},
    }
    with serve_all(folder, datasets, "--cache-limit", "64MiB") as server:
        yield server


@pytest.fixture(scope="module")
def whole(served):
    def whole(name, **options):
        return Loader(Dataset(served.address, name, **options), ROWS).batch_at(0)

    return whole


def test_the_manuals_hdf5_file_is_filtered_and_weighted(whole):
    assert whole("scans")["pixels"].tolist() == PIXELS.tolist()
    assert whole("scans", filters=[("label", ">", 0)])["pixels"].tolist() == PIXELS[4:].tolist()
    assert set(whole("scans", weights="label")["label"].tolist()) <= {1, 2}


def test_the_manuals_database_is_tokenized(whole):
    batch = whole("reviews", filters=[("day", ">", datetime.date(2024, 3, 1))])
    assert batch["stars"].tolist() == [1, 2]
    assert batch["input_ids"].tolist() == [[6, 0], [7, 8]]


def test_batches_keep_the_structure_and_types_of_the_rows(whole):
    grid, inner, half = whole("structured")
    assert grid.tolist() == [[[i] * 3] * 2 for i in range(ROWS)]
    assert (half.dtype, half.shape, half[7, 1, 1]) == (torch.bfloat16, (ROWS, 2, 2), 7)
    assert (inner["half"].dtype, inner["wave"].dtype) == (torch.bfloat16, torch.complex64)
    assert inner["wave"][2:4].tolist() == [[2j, 0], [3j, 3j]]
    assert (inner["pair"].left[7], inner["pair"].right[7]) == (7, "7")
    assert inner["by_number"][3][:2].tolist() == [True, False]


def test_late_rows_widen_the_schema(whole):
    batch = whole("changing")
    assert batch["tokens"][[1, LATE]].tolist() == [[1, 1, 0], [LATE] * 3]
    assert batch["grid"].sum((1, 2)).tolist() == [4 + 2 * (i == LATE + 1) for i in range(ROWS)]
    assert batch["maybe_mask"].tolist() == [i != LATE + 2 for i in range(ROWS)]
    assert batch["number"].tolist() == [0.5 if i == LATE + 3 else i for i in range(ROWS)]
    assert batch["words"] == [["a"] * (i >= LATE) for i in range(ROWS)]
    assert batch["nested"]["a"][1] == [None] * LATE + ["x"] * (ROWS - LATE)
    assert batch["price"][[0, LATE]].tolist() == [1.5, 100.25]
    assert batch["day"][batch["day_mask"]].tolist() == [1] * (ROWS - LATE)
    assert batch["extra"] == ["new" if i == LATE + 4 else None for i in range(ROWS)]
    assert whole("declared")["x"][-2:].tolist() == [[1, 2, 0], [1, 2, 3]]


def test_the_settings_for_stored_rows_work(served, whole):
    assert whole("packed")["input_ids"].tolist() == [[3, 4, 5], [1, 6, 1], [7, 8, 1]]
    labels = whole("chat")["labels"]
    assert labels[0, 0] == -100 != labels[0, -1]
    images, kinds = whole("pictures")
    assert (images.shape, kinds.tolist()) == ((4, 3, 4, 4), [0, 1, 0, 1])
    assert whole("mapped").tolist() == [2, 4]
    assert (
        len(list(Loader(Dataset(served.address, "changing"), 10, group_by_length="tokens"))) == 10
    )


def test_a_source_draws_the_same_numbers_at_each_read(whole):
    drawn = torch.cat(whole("drawn"))
    assert torch.equal(drawn, torch.cat(whole("drawn again")))
    assert len(drawn.unique()) == 2 * ROWS


def test_a_worker_that_dies_is_replaced_and_repeats_no_row(whole):
    assert whole("dies once")[:, 0].tolist() == list(range(20))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("endless", "If it is endless, give it an end.*--cache-limit"),
        ("too large", "--cache-limit.*a copy of the source's rows also takes 30"),
        ("empty", "gave no rows"),
        ("no rows", "gave an int, which has no rows"),
        ("iterator", "name the function or class that makes it"),
        ("no image", "the source cached_sources:pictures, row 0: the image cannot be used"),
        ("iterable", "gave a generator.*`source_cache = true`"),
        ("raise", f"Row {LATE}: .*raised ConnectionError: the database went away"),
        ("crash", "crashed its process twice"),
        ("text", f"Row {LATE}: .*gave 'x' as a str, where others have 2 items"),
        ("longer", rf"Row {LATE}: .*a tuple of 3.*shape = \[-1\]"),
    ],
)
def test_a_source_that_cannot_be_stored_says_why(served, name, message):
    with pytest.raises(BatchwireError, match=message):
        Dataset(served.address, name)


def test_no_spool_is_left_and_the_records_are_private(served, folder):
    assert not spooled(folder)
    assert {file.stat().st_mode & 0o777 for file in folder.glob(".cache/*.source")} == {0o600}


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"path": "a", "source_cache": True}, "no effect without `source`"),
        ({"source": "a:b", "pack": 8}, "Set `source_cache = true`"),
        (cached("a:b", mode="stream"), "`mode` is for stored data in files"),
    ],
)
def test_settings_that_cannot_work(table, message):
    with pytest.raises(BatchwireError, match=message):
        dataset_settings("data", table)


@pytest.fixture
def written(tmp_path, monkeypatch):
    """Writes a spool in this process, without the changes that a worker makes to its own."""
    monkeypatch.setattr(generators, "seed_for_setup", lambda: None)
    monkeypatch.setattr(modules, "watch", lambda: None)
    monkeypatch.syspath_prepend(tmp_path)

    def written(name, *arguments):
        settings = dataset_settings("data", cached(f"support.cached_sources:{name}", *arguments))
        return SpoolWriter(settings).write(tmp_path).files

    return written


def test_more_rows_leave_the_full_files_as_they_were(written):
    short, long = written("large", 20), written("large", 36)
    assert [first for _, _, first in long] == [0, 16, 32]
    assert short[0] == long[0]


MODULE = """
from pathlib import Path

def note(word):
    with Path("notes").open("a") as file:
        print(word, file=file)

def rows(name):
    note(name)  # COMMENT
    yield 1
"""


def test_it_is_read_again_only_after_a_change(tmp_path):
    def start(text, version):
        """The sources that were read, and the row of each."""
        (tmp_path / "own.py").write_text(text)
        (tmp_path / "notes").write_text("")
        datasets = {
            "code": cached("own:rows", "code"),
            "version": cached("own:rows", "version", source_version=version),
        }
        with serve_all(tmp_path, datasets) as server:
            rows = [int(Dataset(server.address, name)[0]) for name in datasets]
        return (tmp_path / "notes").read_text().split(), rows

    assert start(MODULE, 1) == (["code", "version"], [1, 1])
    assert start(MODULE.replace("COMMENT", "Another."), 2) == (["version"], [1, 1])
    assert start(MODULE.replace("yield 1", "yield 2"), 2) == (["code"], [2, 1])


def test_projects_that_share_a_cache_and_names_keep_their_own_rows(tmp_path):
    datasets = {"data": cached("own:rows", source_version=1)}
    for row in 1, 2:
        (project := tmp_path / str(row)).mkdir()
        (project / "own.py").write_text(f"rows = [{row}]")
        with serve_all(project, datasets, "--cache-dir", tmp_path / "cache") as server:
            assert Dataset(server.address)[0] == row


def test_a_stopped_or_killed_read_leaves_nothing_and_two_servers_read_once(tmp_path):
    datasets, reads = {"data": cached("gated", tmp_path, source_version=1)}, tmp_path / "reads"
    reads.touch()

    def reader(number):
        eventually(lambda: reads.read_text().count("\n") == number)
        return psutil.Process(int(reads.read_text().split()[-1]))

    with serve_all(tmp_path, datasets, ready=False) as server:
        worker = reader(1)
        assert [file.stat().st_mode & 0o777 for file in spooled(tmp_path)] == [0o600]
        assert get(server, "/ready").json()["status"] == "preparing"
        server.process.terminate()
        assert server.process.wait(30) == 0
        assert "did not stop" not in server.log
        assert has_ended(worker)
        assert not spooled(tmp_path)
    with serve_all(tmp_path, datasets, ready=False):
        worker = reader(2)
    eventually(lambda: has_ended(worker))
    [left] = spooled(tmp_path)
    with serve_all(tmp_path, datasets, ready=False) as first:
        reader(3)
        assert not left.exists()
        with serve_all(tmp_path, datasets, ready=False) as second:
            (tmp_path / "go").touch()
            assert [len(Dataset(each.address)) for each in (first, second)] == [21, 21]
    assert len(reads.read_text().split()) == 3


def test_the_worker_reports_while_it_waits_for_a_row(tmp_path, written, monkeypatch):
    """The pool takes each report for progress, so a slow query is no hang."""
    monkeypatch.setattr(messages, "ask", lambda _: (tmp_path / "go").touch())
    assert written("waiting", tmp_path)
