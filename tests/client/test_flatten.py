"""Batches without padding: one token sequence, or values with offsets."""

import pickle
from itertools import accumulate

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import DataCollatorWithFlattening

from batchwire import Arrays, BatchwireError, Dataset, Loader, Mixture, Tensors
from batchwire._device import placement
from batchwire_proto.column_stats import ColumnStats, observe, stats_of
from support.rows import save
from support.servers import TRANSPORTS, serve_all
from support.simulated_device import SimulatedDevice

END, LENGTH = 1, 16
DOCUMENTS = [[n + 2] * (1 + n * 5 % 13) for n in range(60)]
# Enough for a batch to span several frames.
LONG = [np.arange(n * 37 % 900) + 70_000 + n for n in range(3000)]
reference = DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_tensors="np")


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("flatten")
    short = save(folder / "short.parquet", {"input_ids": DOCUMENTS})
    long = save(folder / "long.parquet", {"input_ids": LONG})
    named = save(folder / "named.parquet", {"tokens": DOCUMENTS})
    # Its last row holds just the end token.
    overhang = save(folder / "overhang.parquet", {"input_ids": [[5] * LENGTH]})

    def packed(path, **pack):
        return {"path": path, "pack": {"length": LENGTH, "end_token": END, **pack}}

    datasets = {
        "long": long,
        "whole": packed(short, whole=True),
        "joined": packed(short),
        "ended_by_5": packed(short, whole=True, end_token=5, add_end_token="never"),
        "long_whole": packed(long, whole=True, length=1024),
        "named": packed(named, whole=True, column="tokens"),
        "overhang": packed(overhang),
    }
    with serve_all(folder, datasets, "--socket-port", 0) as server:
        yield lambda name, **options: Dataset(server.address, name, **options)


def flat(columns, **options):
    return Arrays(flatten=True, **options)(pa.record_batch(columns))


def lists(batch):
    return {key: np.asarray(value).tolist() for key, value in batch.items()}


def assert_same(batch, expected):
    assert batch.keys() == expected.keys()
    for key, value in expected.items():
        assert type(batch[key]) is type(value), key
        np.testing.assert_array_equal(batch[key], value, key, strict=True)


def documents(batch, key="input_ids"):
    return [part.tolist() for part in np.split(batch[key][0], batch["cu_seq_lens_q"][1:-1])]


def as_documents(found):
    return reference([{"input_ids": tokens} for tokens in found])


@settings(max_examples=60)
@given(
    st.lists(st.lists(st.integers(0, 127), max_size=5), min_size=1, max_size=6).filter(any),
    st.booleans(),
    st.sampled_from(["int8", "uint16", "int64"]),
    st.none() | st.integers(1, 4),
)
def test_ragged_rows_match_the_collator_of_transformers(rows, labelled, kind, limit):
    columns = {"input_ids": rows} | ({"labels": [row[::-1] for row in rows]} if labelled else {})
    arrays = {k: pa.array(v, pa.list_(pa.type_for_alias(kind))) for k, v in columns.items()}
    features = [{k: v[at][:limit] for k, v in columns.items()} for at in range(len(rows))]
    assert_same(flat(arrays, max_length=limit), reference(features))


@settings(max_examples=40)
@given(
    st.lists(st.lists(st.lists(st.integers(0, 2), min_size=1), min_size=1), min_size=1), st.data()
)
def test_only_the_padding_of_packed_rows_is_removed(rows, data):
    rows = [row if row[-1] != [END] or len(row) == 1 else [*row, [2]] for row in rows]
    padded = [row + [[END]] * data.draw(st.integers(0, 3)) for row in rows]
    tokens = pa.array([[token for each in row for token in each] for row in padded])
    positions = pa.array([[at for each in row for at in range(len(each))] for row in padded])
    stats = ColumnStats(children=(ColumnStats(),), padding_token=END)
    schema = pa.schema(
        [("input_ids", tokens.type), stats.attach(pa.field("position_ids", positions.type))]
    )
    batch = pa.record_batch([tokens, positions], schema)
    assert_same(Arrays(flatten=True)(batch), as_documents(each for row in rows for each in row))
    # A server that does not name the token leaves each one a document, with nothing to learn.
    unnamed = flat({"input_ids": tokens, "position_ids": positions})
    assert_same(unnamed, as_documents(each for row in padded for each in row))


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_batches_that_span_frames(served, transport):
    ragged, packed = (served(name, transport=transport) for name in ("long", "long_whole"))
    first = Loader(ragged, 2000, collate_fn=Arrays(flatten=True)).batch_at(0)
    assert first["input_ids"].nbytes > 2**22
    assert_same(first, as_documents(LONG[:2000]))

    batches = Loader(packed, 1000, shuffle=True, collate_fn=Arrays(flatten=True))
    found = [each for batch in batches for each in documents(batch) if each != [END]]
    assert sorted(found) == sorted([*each.tolist(), END] for each in LONG if len(each))

    jagged = Loader(ragged, 2000, collate_fn=Arrays(flatten=["input_ids"])).batch_at(0)
    assert np.array_equal(jagged["input_ids"], first["input_ids"][0])
    assert jagged["input_ids_offsets"].tolist() == [0, *accumulate(map(len, LONG[:2000]))]


@pytest.mark.parametrize("inside", [False, True], ids=["as collate_fn", "inside a collate_fn"])
def test_packed_rows_give_every_token_once(served, inside):
    convert = pickle.loads(pickle.dumps(Arrays(flatten=True)))

    def read(name, key="input_ids"):
        found = []
        for batch in Loader(
            served(name), 3, collate_fn=(lambda b: convert(b)) if inside else convert
        ):
            batch["input_ids"] = batch.pop(key)
            assert_same(batch, as_documents(documents(batch)))
            found += documents(batch)
        return found

    ended = [[*each, END] for each in DOCUMENTS]
    assert sorted(read("whole")) == sorted(read("named", "tokens")) == sorted(ended)
    assert np.concatenate(read("joined")).tolist() == np.concatenate(ended).tolist()
    assert read("overhang") == [[5] * LENGTH, [END]]


def test_a_mixture_removes_padding_only_if_its_sources_agree_on_it(served):
    for other, token in ("whole", END), ("ended_by_5", None):
        mixture = Mixture([(served("whole"), 1), (served(other), 1)])
        assert stats_of(mixture.schema.field("position_ids")).padding_token == token
        rows, batch = (
            Loader(mixture, 999, collate_fn=Arrays(flatten=on)).batch_at(0) for on in (False, True)
        )
        kept = ~((rows["input_ids"] == token) & (rows["position_ids"] == 0))
        assert kept.all() == (token is None)
        assert batch["input_ids"][0].tolist() == rows["input_ids"][kept].tolist()
        assert_same(batch, as_documents(documents(batch)))


@pytest.mark.parametrize("flatten", [True, ["input_ids"]])
def test_tensors_are_their_own_and_pinned_and_reach_the_device(served, monkeypatch, flatten):
    dataset, convert = served("whole"), Tensors(flatten=flatten)
    host = Loader(dataset, 4, collate_fn=convert).batch_at(1)
    tensors = [value for value in host.values() if isinstance(value, torch.Tensor)]
    assert len({tensor.data_ptr() for tensor in tensors}) == len(tensors)
    assert all(t.untyped_storage().nbytes() == t.nbytes and t.is_contiguous() for t in tensors)

    device = SimulatedDevice(0)
    monkeypatch.setattr(placement, "accelerator", lambda: torch.device("meta"))
    monkeypatch.setattr(placement, "backend_for", lambda _: device)
    moved = Loader(dataset, 4, collate_fn=convert, pin_memory=True).batch_at(1)
    device.synchronize()
    assert (device.copies, device.pageable_copies) == (len(tensors), 0)
    assert lists(moved) == lists(host)
    assert list(map(type, moved.values())) == list(map(type, host.values()))


def test_other_columns_follow_the_tokens_or_stay_with_the_rows():
    batch = flat(
        {
            "input_ids": [[4, 5, 0], None, [], [0, 6, 7]],
            "attention_mask": [[1, 1, 0], None, [], [0, 1, 1]],
            "labels": [[4, None, 0], None, [], [0, 6, 7]],
            "weight": [[0.5, None, 0], [], None, [0, 2, 3]],
            "point": pa.array([[1, 2]] * 4, pa.list_(pa.int8(), 2)),
            "score": [1, 2, 3, 4],
            "text": list("abcd"),
        },
        fill={"weight": -1},
        dtypes={"position_ids": "int16"},
    )
    assert batch["position_ids"].dtype == np.int16
    assert lists(batch) == {
        "input_ids": [[4, 5, 6, 7]],
        "labels": [[-100, -100, -100, 7]],
        "position_ids": [[0, 1, 0, 1]],
        "weight": [[0.5, -1, 2, 3]],
        "weight_mask": [[True, False, True, True]],
        **{f"cu_seq_lens_{side}": [0, 2, 4] for side in "qk"},
        **{f"max_length_{side}": 2 for side in "qk"},
        "point": [[1, 2]] * 4,
        "score": [1, 2, 3, 4],
        "text": list("abcd"),
    }


def test_rows_of_one_length_no_tokens_and_a_label_for_each_row():
    even = pa.array([[1, 2, 3], [4, 5, 6]], pa.list_(pa.int32(), 3))
    for limit in 2, {"labels": 2}:
        cut = flat({"input_ids": even, "labels": even}, max_length=limit)
        assert_same(cut, as_documents([[1, 2], [4, 5]]))
    assert flat({"input_ids": even, "labels": [7, 8]})["labels"].tolist() == [7, 8]
    for rows in [], [[], None]:
        empty = flat({"input_ids": pa.array(rows, pa.list_(pa.int32()))})
        assert (empty["labels"].shape, empty["cu_seq_lens_q"].tolist()) == ((1, 0), [0])


def test_offsets_are_those_of_embedding_bag_and_jagged_tensors():
    rows = [[3, 1], None, [], [2, 2, 0]]
    columns = {"ids": rows, "padded": rows, "user": [{"seen": row} for row in rows]}
    batch = Tensors(flatten=["ids", "user.seen"], pad_to_multiple=4)(pa.record_batch(columns))
    assert list(batch) == ["ids", "ids_offsets", "padded", "padded_mask", "user"]
    assert (batch["padded"].shape, batch["ids_offsets"].dtype) == ((4, 4), torch.int64)
    assert batch["user"]["seen_offsets"].tolist() == [0, 2, 2, 2, 5]
    bag = torch.nn.EmbeddingBag(4, 3, mode="sum", include_last_offset=True)
    expected = torch.stack([bag.weight[row or []].sum(0) for row in rows])
    torch.testing.assert_close(bag(batch["ids"], batch["ids_offsets"]), expected)
    nested = torch.nested.nested_tensor_from_jagged(batch["ids"], batch["ids_offsets"])
    assert [row.tolist() for row in nested.unbind()] == [row or [] for row in rows]


def test_flat_values_keep_their_shape_and_mask_their_nulls():
    pairs = pa.array([[[1, 2], [3, 4], [5, 6]], None], pa.list_(pa.list_(pa.int8(), 2)))
    grids = pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(8).reshape(2, 2, 2))
    batch = pa.record_batch({"pairs": pairs, "grids": grids, "gaps": [[1, None], [2]]})
    assert lists(Arrays(flatten=batch.schema.names, max_length=2)(batch)) == {
        "pairs": [[1, 2], [3, 4]],
        "pairs_offsets": [0, 2, 2],
        "grids": [[0, 1], [2, 3], [4, 5], [6, 7]],
        "grids_offsets": [0, 2, 4],
        "gaps": [1, 0, 2],
        "gaps_offsets": [0, 2, 3],
        "gaps_mask": [True, False, True],
    }


PACKED = {
    name: pa.array([[0, 1, 0]], pa.list_(pa.int8(), 3)) for name in ("input_ids", "position_ids")
}


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"input_ids": ["text"]}, {}, "needs a column 'input_ids'"),
        ({"input_ids": [[1, None]]}, {}, "'input_ids' has a null"),
        ({"tags": [[1]]}, {}, "'tags' has 1 values in a row of 2 tokens"),
        ({"labels": [["a", "b"]]}, {}, "one number for each token in column 'labels'"),
        ({"position_ids": [[1, 2]]}, {}, "holds 1 out of turn"),
        ({"position_ids": [[0, 2]]}, {}, "holds 2 out of turn"),
        ({"attention_mask": [[1, 2]]}, {}, "only 0 and 1"),
        ({"cu_seq_lens_q": [1]}, {}, "'cu_seq_lens_q' twice"),
        ({}, {"pad_to_multiple": 8}, "leave pad_to_multiple out"),
        ({}, {"pad_side": "left"}, "leave pad_side out"),
        ({}, {"masks": {"input_ids": "attention_mask"}}, "no padding to mask"),
        ({}, {"dtypes": {"labels": "uint16"}, "fill": {"labels": 0}}, "must hold -100"),
        ({}, {"dtypes": {"input_ids": "int8"}}, "holds 300"),
        ({}, {"dtypes": {"cu_seq_lens_q": "int64"}}, "as transformers takes it"),
        ({}, {"stack": {"x": ["input_ids"]}}, "takes single numbers"),
        ({}, {"max_length": {"labels": 1}}, "is no column"),
        ({"labels": [[1, 2]]}, {"max_length": {"labels": 1, "input_ids": 2}}, "just one of them"),
        (PACKED, {"max_length": 2}, "cut whole documents"),
        ({}, {"flatten": 1}, "True, False or a list"),
        ({}, {"flatten": ["input_id"]}, "'input_id', which is no tensor"),
        ({"x": [1]}, {"flatten": ["x"]}, "is not a list"),
        ({"x": [[[1]]]}, {"flatten": ["x"]}, "ragged below"),
        ({"input_ids_offsets": [1]}, {"flatten": ["input_ids"]}, "'input_ids_offsets' twice"),
    ],
)
def test_what_cannot_be_flattened_is_refused(columns, options, message):
    batch = pa.record_batch({"input_ids": [[1, 300]], **columns})
    with pytest.raises(BatchwireError, match=message):
        Arrays(**{"flatten": True, **options})(batch)


def test_a_columns_own_fill_is_the_default():
    labels = pa.array([[1, 2], [3]])
    stats = ColumnStats(children=observe(labels).children, fill=-100)
    hinted = pa.record_batch([labels], pa.schema([stats.attach(pa.field("labels", labels.type))]))
    assert Arrays()(hinted)["labels"].tolist() == [[1, 2], [3, -100]]
    assert Arrays(fill={"labels": 0})(hinted)["labels"].tolist() == [[1, 2], [3, 0]]
    assert b"fill" not in ColumnStats().attach(hinted.field(0)).metadata[b"batchwire"]
