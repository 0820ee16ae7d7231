"""Tokenizing and packing."""

import random

import numpy as np
import pyarrow as pa
import pytest
import torch

from batchwire import BatchwireError, Dataset, Loader
from batchwire_service.ingest.steps import documents
from support import corpus
from support.corpus import END, ROWS, tokens_of
from support.rows import contents, ids, read_table, released_fingerprint, save
from support.servers import serve_all


def packed(rows, length, end=END):
    """The tokens and positions of each row, by the definition."""
    stream = [(token, index == 0) for row in rows for index, token in enumerate(row)]
    stream += [(end, True)] * (-len(stream) % length)
    tokens, positions = [], []
    for at, (token, starts) in enumerate(stream):
        tokens.append(token)
        positions.append(0 if starts or at % length == 0 else positions[-1] + 1)
    return [
        [part[at : at + length] for at in range(0, len(stream), length)]
        for part in (tokens, positions)
    ]


def assert_packed(dataset, expected):
    assert len(dataset) == len(expected[0])
    for batch in Loader(dataset, 3, shuffle=True):
        assert batch["input_ids"].dtype == batch["position_ids"].dtype == torch.int64
        for key, rows in zip(("input_ids", "position_ids"), expected, strict=True):
            assert batch[key].tolist() == [rows[row] for row in ids([batch], "row_id")]


def test_tokens_arrive_as_int64(get_dataset):
    dataset = get_dataset("tokenized")
    assert dataset.schema.field("input_ids").type == pa.list_(pa.int64())
    assert read_table(dataset)["input_ids"].to_pylist() == list(map(tokens_of, range(ROWS)))
    batch = Loader(dataset, 2).batch_at(0)
    assert list(batch) == ["id", "input_ids", "input_ids_mask"]
    assert (batch["input_ids"].dtype, batch["input_ids"][1].tolist()) == (torch.int64, tokens_of(1))


def test_tokens_are_cached_compactly_and_follow_the_tokenizers_content(tmp_path, prepared):
    path = save(tmp_path / "t.parquet", {"body": ["w0 w1 w1 w0 w1", None, ""]})
    settings = {"tokenizer": str(corpus.tokenizer(tmp_path / "tokenizer.json")), "column": "body"}
    first = prepared(path, tokenize=settings)
    assert first.schema.field("input_ids").type.value_type == pa.uint16()
    assert contents(first) == {"input_ids": [[2, 3, 3, 2, 3], None, []]}
    assert prepared(path, tokenize=settings).reused
    assert contents(prepared(path, tokenize={**settings, "max_length": 2}))["input_ids"][0] == [
        2,
        3,
    ]
    corpus.tokenizer(
        tmp_path / "tokenizer.json", ["<unk>", *(f"x{i}" for i in range(70_000)), "w0"]
    )
    second = prepared(path, tokenize=settings)
    assert contents(second)["input_ids"][0] == [70_001, 0, 0, 70_001, 0]
    assert released_fingerprint(second) != released_fingerprint(first)


def test_a_tokenizer_from_the_hub(tmp_path, prepared):
    path = save(tmp_path / "t.parquet", {"text": ["Hello world"]})
    try:
        table = prepared(path, tokenize="openai-community/gpt2", pack=4)
    except BatchwireError as error:
        if "Cannot load the tokenizer" not in str(error):
            raise
        pytest.skip("the Hugging Face Hub cannot be reached")
    assert contents(table) == {"input_ids": [[15496, 995, 50256]]}


def test_documents_are_filtered_and_split_before_they_are_packed(get_dataset):
    for options in (
        {},
        {"filters": [("id", ">", 20)], "split": (0.0, 0.6)},
        {"filters": [("id", "<", 0)]},
    ):
        kept = ids(Loader(get_dataset("plain", **options), 99))
        expected = packed([[*tokens_of(row), END] for row in kept], 16)
        assert_packed(get_dataset("packed", row_ids=True, **options), expected)


def test_packing_token_columns_and_raw_files(tmp_path):
    cases, datasets = {}, {}
    for seed in range(16):
        generator = random.Random(seed)
        length = generator.choice([1, 2, 7, 64, 70_000])
        rows = [
            [generator.randint(1, 99) for _ in range(generator.randint(0, 40))] for _ in range(30)
        ]
        ended = [[*row, 0] for row in rows]
        settings = {"pack": {"length": length, "end_token": 0}}
        if seed % 2:
            ended[-1] = [*rows[-1], 5]
            np.array([t for row in ended for t in row], np.uint32).tofile(tmp_path / f"{seed}.bin")
            settings |= {"path": f"{seed}.bin", "dtype": "uint32"}
        else:
            settings["path"] = save(
                tmp_path / f"{seed}.parquet", {"input_ids": rows}, row_group_size=7
            )
        cases[str(seed)], datasets[str(seed)] = packed(ended, length, 0), settings
    with serve_all(tmp_path, datasets) as server:
        for name, expected in cases.items():
            assert_packed(Dataset(server.address, name, row_ids=True), expected)


def test_many_packed_frames(tmp_path):
    rows = [list(range(1, 1 + row % 900)) for row in range(3000)]
    settings = {
        "path": save(tmp_path / "t.arrow", {"input_ids": rows}),
        "pack": {"length": 500, "end_token": 0},
    }
    with serve_all(tmp_path, {"t": settings}) as server:
        assert_packed(
            Dataset(server.address, row_ids=True), packed([[*row, 0] for row in rows], 500, 0)
        )


def test_raw_tokens_with_no_end_are_cut_into_documents(tmp_path, prepared, monkeypatch):
    monkeypatch.setattr(documents, "_MAX_RAW_DOCUMENT", 3)
    np.array([1, 2, 0, 1, 2, 3, 4, 5, 6, 7], np.uint8).tofile(tmp_path / "t.bin")
    table = prepared(tmp_path, dtype="uint8", pack={"length": 2, "end_token": 0})
    assert contents(table) == {"input_ids": [[1, 2, 0], [1, 2, 3], [4, 5, 6], [7]]}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tokenize": "absent.json"}, "Cannot load the tokenizer 'absent.json'"),
        ({"pack": 8}, "needs an end token"),
        ({"pack": {"length": 8, "end_token": 300}}, "300 does not fit uint8"),
        ({"pack": {"length": 8, "end_token": 0, "column": "text"}}, "also set `tokenize`"),
        ({"pack": {"length": 8, "column": "ids"}}, "`pack.column`"),
        ({"pack": {"length": 8, "end": 0}}, "Unknown setting 'pack.end'"),
        ({"pack": {"length": 8, "end_token": 0}, "shape": {"input_ids": [2]}}, "out of `shape`"),
        ({"pack": 0}, "'pack.length'"),
    ],
)
def test_a_bad_setting_is_named(tmp_path, prepared, settings, message):
    path = save(
        tmp_path / "t.arrow", {"text": ["a"], "input_ids": pa.array([[1]], pa.list_(pa.uint8()))}
    )
    with pytest.raises(BatchwireError, match=message):
        prepared(path, **settings)
