"""Packing whole documents, and the columns that go with the tokens."""

import hashlib
import json
import random

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchwire import Arrays, BatchwireError, Dataset, Loader, Mixture
from batchwire_proto import nesting
from batchwire_service.core.budget import Budget
from batchwire_service.tables.packed import best_fit
from batchwire_service.tables.packed.base import group_bounds
from support import corpus
from support.rows import contents, released_fingerprint, save
from support.servers import TRANSPORTS, get, serve_all

LENGTH, END = 16, 0


def plain_best_fit(sizes, length):
    rows = []
    for size in sorted(filter(None, sizes), reverse=True):
        fitting = [row for row in rows if sum(row) + size <= length]
        rows += [] if fitting else [[]]
        max(fitting, key=sum, default=rows[-1]).append(size)
    return rows


def documents_by_row(sizes, length, kept=None):
    offsets = nesting.offsets_of(np.array(sizes, np.int64))
    groups = group_bounds(None, len(offsets) - 1, kept)
    packing = best_fit.BestFit(offsets, kept, length, Budget(2**30), lambda: None, groups)
    counts, starts, found = packing.pieces(np.arange(packing.rows)[::-1])
    documents = offsets.searchsorted(starts, "right") - 1
    assert found.tolist() == [sizes[each] for each in documents]
    return [row.tolist() for row in np.split(documents, np.cumsum(counts))[-2::-1]]


@settings(max_examples=200)
@given(
    st.integers(1, 24).flatmap(lambda n: st.tuples(st.just(n), st.lists(st.integers(0, n)))),
    st.data(),
)
def test_rows_are_as_full_as_by_best_fit_and_hold_each_document_once(case, data):
    length, sizes = case[0], case[1] * data.draw(st.integers(1, 5))
    step = data.draw(st.integers(1, 3))
    chosen = np.arange(0, len(sizes), step, np.uint32)
    rows = documents_by_row(sizes, length, None if step == 1 else chosen)
    assert sorted(each for row in rows for each in row) == [i for i in chosen if sizes[i]]
    expected = plain_best_fit(sizes[::step], length)
    assert sorted(sum(sizes[i] for i in row) for row in rows) == sorted(map(sum, expected))


def test_the_packing_never_changes_however_it_is_worked_out(monkeypatch):
    generator = random.Random(0)
    sizes = [min(200, 1 + int(generator.expovariate(0.03))) for _ in range(3000)]
    rows = documents_by_row(sizes, 200)
    assert hashlib.sha256(json.dumps(rows).encode()).hexdigest()[:12] == "cc6cdcf850aa"
    monkeypatch.setattr(best_fit, "DOCUMENTS_AT_ONCE", 64)
    assert documents_by_row(sizes, 200) == rows


def document(number):
    """Its tokens are its number, from 1. Its first half is a prompt."""
    size = number * 7 % LENGTH
    tokens = [number] * size
    return {
        "number": number,
        "input_ids": tokens,
        "labels": [-100] * (size // 2) + tokens[size // 2 :],
        "weight": [number + place / 4 for place in range(size)],
        "flag": [place % 2 == 0 for place in range(size)],
        "tags": ["a"],
    }


DOCUMENTS = {number: document(number) for number in range(1, 90) if number % LENGTH}
PER_TOKEN = ["input_ids", "labels", "weight", "flag"]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packing")
    path = save(folder / "t.parquet", pa.Table.from_pylist([*DOCUMENTS.values()]), row_group_size=9)
    ended = save(folder / "ended.parquet", {"input_ids": [[1, END], [2], [], [3, END]]})

    def packed(columns=None, path=path, **pack):
        settings = {"path": path, "pack": {"length": LENGTH, "end_token": END, **pack}}
        return settings | ({"columns": columns} if columns else {})

    datasets = {
        "whole": packed(["number", *PER_TOKEN], whole=True),
        "joined": packed(["number", *PER_TOKEN]),
        "labelled": packed(),
        "bare": packed(["input_ids"]),
        "unlabelled": packed(["input_ids"], whole=True),
        "twice": packed(path=ended),
        **{way: packed(path=ended, add_end_token=way) for way in ("always", "if_missing", "never")},
    }
    with serve_all(folder, datasets, "--socket-port", 0) as server:
        yield server


def everything(served, name, **options):
    loader = Loader(Dataset(served.address, name, **options), 999, collate_fn=Arrays())
    return loader.batch_at(0)


def pieces(batch):
    cuts = np.flatnonzero(batch["position_ids"].ravel() == 0)[1:]
    columns = {key: np.split(values.ravel(), cuts) for key, values in batch.items()}
    return [{k: v[at].tolist() for k, v in columns.items()} for at in range(len(cuts) + 1)]


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("least", [0, 40])
def test_whole_documents_keep_their_columns_and_padding_stands_alone(served, transport, least):
    options = {"filters": [("number", ">", least)]} if least else {}
    batch = everything(served, "whole", transport=transport, **options)
    assert {key: (str(each.dtype), each.shape[1]) for key, each in batch.items()} == {
        **dict.fromkeys(["input_ids", "position_ids", "labels"], ("int64", LENGTH)),
        "weight": ("float64", LENGTH),
        "flag": ("bool", LENGTH),
    }
    seen, padding = [], 0
    for piece in pieces(batch):
        if (number := piece["input_ids"][0]) == END:
            assert [*piece.values()] == [[END], [0], [-100], [0], [False]]
            padding += 1
            continue
        own = DOCUMENTS[number]
        assert piece == {
            "input_ids": [*own["input_ids"], END],
            "position_ids": list(range(len(own["input_ids"]) + 1)),
            "labels": [-100, *own["labels"][1:], END],
            **{key: own[key] + own[key][-1:] for key in ("weight", "flag")},
        }
        seen.append(number)
    assert sorted(seen) == [number for number in DOCUMENTS if number > least]
    assert 0 < padding < 3 * LENGTH


def test_documents_that_are_split_keep_their_columns(served):
    batch = everything(served, "joined")
    positions = batch["position_ids"].ravel()
    ended = {
        "labels": [each for own in DOCUMENTS.values() for each in [*own["labels"], END]],
        "weight": [
            each for own in DOCUMENTS.values() for each in own["weight"] + own["weight"][-1:]
        ],
    }
    padding = [0] * (len(positions) - len(ended["labels"]))
    assert batch["weight"].ravel().tolist() == ended["weight"] + padding
    labels = np.where(positions == 0, -100, ended["labels"] + padding)
    assert batch["labels"].ravel().tolist() == labels.tolist()


def test_only_labels_come_unasked_and_whole_rows_always_have_them(served):
    assert list(everything(served, "labelled")) == ["input_ids", "position_ids", "labels"]
    assert list(everything(served, "bare")) == ["input_ids", "position_ids"]
    tokens, positions, labels = everything(served, "unlabelled").values()
    assert labels.tolist() == np.where(positions == 0, -100, tokens).tolist()
    assert (
        everything(served, "unlabelled", columns=["labels"])["labels"].tolist() == labels.tolist()
    )


def test_lists_that_are_ended_already_are_warned_of(served):
    def tokens(name):
        return everything(served, name)["input_ids"][0, :9].tolist()

    assert tokens("twice") == tokens("always") == [1, 0, 0, 2, 0, 0, 3, 0, 0]
    assert tokens("if_missing") == [1, 0, 2, 0, 0, 3, 0, 0, 0]
    assert tokens("never") == [1, 0, 2, 3, 0, 0, 0, 0, 0]
    warned = {d["name"]: d["warnings"] for d in get(served, "/datasets").json() if d["warnings"]}
    assert list(warned) == ["twice"]
    assert "2 of the lists in 'input_ids' end with the token 0" in warned["twice"][0]
    assert 'add_end_token = "if_missing"' in served.log


def test_a_document_longer_than_a_row_is_named_or_skipped(tmp_path, prepared):
    path = save(tmp_path / "t.parquet", {"text": ["w0 w1", "w0 w1 w2 w3 w4", "w5"]})
    tokenize = {"tokenizer": str(corpus.tokenizer(tmp_path / "tokenizer.json"))}
    pack = {"length": 3, "whole": True}
    remedies = "`pack.length`.*`tokenize.max_length`.*`pack.whole = false`.*skip"
    with pytest.raises(BatchwireError, match=rf"t.parquet, row 1: .*6 tokens.*holds 3.*{remedies}"):
        prepared(path, tokenize=tokenize, pack=pack)
    table = prepared(path, tokenize=tokenize, pack=pack, on_error="skip")
    assert (contents(table)["input_ids"], table.skipped) == ([[2, 3, 1], [7, 1]], 1)
    longer = prepared(path, tokenize=tokenize, pack=pack | {"length": 6}, on_error="skip")
    assert longer.skipped == 0
    cut = prepared(path, tokenize=tokenize | {"max_length": 3}, pack=pack)
    assert contents(cut)["input_ids"][1] == [2, 3, 4]


def test_stored_masks_are_heeded_or_refused(tmp_path, prepared):
    columns = {"input_ids": [[9, 1, 2], [3, 9, 9]], "attention_mask": [[0, 1, 1], [1, 0, 0]]}
    pack = {"length": 3, "end_token": 0, "whole": True}
    path = save(tmp_path / "a.parquet", columns | {"labels": [[-100, 1, 2], [-100, 9, 9]]})
    found = contents(prepared(path, pack=pack))
    assert (found["input_ids"], found["labels"]) == ([[1, 2, 0], [3, 0]], [[1, 2, 0], [-100] * 2])
    path = save(tmp_path / "b.parquet", columns | {"completion_mask": [[0, 0, 1]] * 2})
    with pytest.raises(BatchwireError, match="no regard to 'completion_mask'"):
        prepared(path, pack=pack)
    for kept in ["input_ids"], ["input_ids", "completion_mask"]:
        table = prepared(path, pack=pack | {"length": 4}, columns=kept)
        assert table.notes["carried"] == kept[1:]
    with pytest.raises(BatchwireError, match='add_end_token = "never"'):
        prepared(tmp_path / "a.parquet", pack=pack | {"length": 2})


def test_a_mixture_says_how_to_give_all_sources_labels(served):
    with pytest.raises(BatchwireError, match=r"'labels' is in .*`pack.whole = true`"):
        Mixture([(Dataset(served.address, name), 1) for name in ("unlabelled", "bare")])


@pytest.mark.parametrize("tokens", [[1, 0, 1, 2, 3, 0], [1, 0, 1, 2, 3, 4]])
def test_raw_tokens_are_packed_whole_too(tmp_path, prepared, tokens):
    np.array(tokens, np.uint8).tofile(tmp_path / "t.bin")
    with pytest.raises(BatchwireError, match=r"t.bin, row 2: the document has 4 tokens"):
        prepared(tmp_path, dtype="uint8", pack={"length": 3, "end_token": 0, "whole": True})


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("labels", [[1], [2]], "row 1: .*'labels', which has 1 values for 2 tokens"),
        ("labels", [[1], None], "row 1: .*0 values for 2 tokens"),
        ("labels", [[0.5], [1.0, 2.0]], "'labels': list<.*double> is no list"),
        ("weight", [[1], [2, None]], "row 1: .*a null for a token"),
        ("words", [["a"], ["b", "c"]], "'words': list<.*string> is no list"),
        ("position_ids", [[0], [0, 1]], "it makes its own"),
    ],
)
def test_a_column_that_cannot_be_carried_is_refused(tmp_path, prepared, name, values, message):
    path = save(tmp_path / "t.parquet", {"input_ids": [[1], [2, 3]], name: values})
    given = {"columns": ["input_ids", name], "on_error": "skip"}
    with pytest.raises(BatchwireError, match=f"{message}.*`columns`"):
        prepared(path, pack={"length": 4, "end_token": 0}, **given)
    assert prepared(path, pack={"length": 4, "end_token": 0}, columns=["input_ids"]).rows == 2


@pytest.mark.parametrize("token", ["w3", {"content": "w3"}])
def test_the_end_token_is_the_one_that_the_tokenizers_config_names(tmp_path, prepared, token):
    path = save(tmp_path / "t.parquet", {"text": ["w0"]})
    tokenizer = str(corpus.tokenizer(tmp_path / "tokenizer.json"))
    before = prepared(path, tokenize=tokenizer, pack=4)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": token}))
    assert contents(prepared(path, tokenize=tokenizer, pack=4)) == {"input_ids": [[2, 5]]}
    named = prepared(path, tokenize=tokenizer, pack={"length": 4, "end_token": corpus.END})
    assert released_fingerprint(named) == released_fingerprint(before)
