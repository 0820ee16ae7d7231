"""The table of docs/reference/types.md, and the options of `Tensors`."""

import datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
import torch

from batchwire import Arrays, BatchwireError, Dataset, Loader, Tensors
from support.rows import save
from support.servers import serve_all

NAN = float("nan")
CUBE = np.arange(48, dtype=np.uint8).reshape(2, 2, 3, 4)
PERMUTED = pa.fixed_shape_tensor(pa.uint8(), (2, 3, 4), permutation=(2, 0, 1))
COLUMNS = {
    "big": [2**53 + 1, None],
    "half": pa.array(np.array([1.5, 2], np.float16)),
    "unsigned": pa.array([2**64 - 1, 0], pa.uint64()),
    "gap": [None, 0.5],
    "tokens": pa.array([[1, 2, 65535], [4]], pa.list_(pa.uint16())),
    "nested": [[[4, 4], [5, 5, 5]], [[6]]],
    "even": [[1.0, 2.0], [3.0, 4.0]],
    "pairs": pa.array([None, [1, 2]], pa.list_(pa.float32(), 2)),
    "cube": pa.FixedShapeTensorArray.from_numpy_ndarray(CUBE),
    "permuted": PERMUTED.wrap_array(pa.FixedSizeListArray.from_arrays(CUBE.ravel(), 24)),
    "text": ["é", None],
    "viewed": pa.array(["a", "a long string outside the view"], pa.string_view()),
    "list_view": pa.ListViewArray.from_arrays([1, 0], [2, 1], [7, 8, 9]),
    "coded": pa.array([30, 10]).dictionary_encode(),
    "runs": pa.RunEndEncodedArray.from_arrays([2], [7]),
    "box": [{"x": 1, "name": "a"}, None],
    "map": pa.array([[("k", 1)], []], pa.map_(pa.string(), pa.int8())),
    "time": pa.array([1500, -1], pa.timestamp("ms")),
    "day": [datetime.date(1970, 1, 3), datetime.date(1969, 12, 31)],
    "price": pa.array([Decimal("0.10"), Decimal("-7.25")], pa.decimal128(6, 2)),
    "exact": pa.array([Decimal("1234567890123456789.01"), None], pa.decimal128(30, 2)),
    "small": pa.array([1, 2], pa.int8()),
    "label": ["dog", None],
    "size": ["S", "L"],
}


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    folder = tmp_path_factory.mktemp("types")
    settings = {
        "path": save(folder / "t.arrow", COLUMNS),
        "encode": {"label": True, "size": ["S", "M", "L"]},
    }
    with serve_all(folder, {"t": settings}) as server:

        def load(columns, collate_fn=None, rows=2, step=0, **options):
            dataset = Dataset(server.address, columns=columns.split())
            return Loader(dataset, rows, collate_fn=collate_fn or Tensors(**options)).batch_at(step)

        load.address = server.address
        yield load


def same(got, expected, dtype):
    torch.testing.assert_close(
        got, torch.tensor(expected, dtype=dtype), rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.parametrize(
    ("name", "dtype", "values", "mask"),
    [
        ("big", torch.int64, [2**53 + 1, 0], [1, 0]),
        ("half", torch.float16, [1.5, 2], None),
        ("unsigned", torch.uint64, [2**64 - 1, 0], None),
        ("gap", torch.float64, [NAN, 0.5], [0, 1]),
        ("tokens", torch.uint16, [[1, 2, 65535], [4, 0, 0]], [[1, 1, 1], [1, 0, 0]]),
        (
            "nested",
            torch.int64,
            [[[4, 4, 0], [5, 5, 5]], [[6, 0, 0], [0, 0, 0]]],
            [[[1, 1, 0], [1, 1, 1]], [[1, 0, 0], [0, 0, 0]]],
        ),
        ("even", torch.float64, [[1, 2], [3, 4]], None),
        ("pairs", torch.float32, [[NAN, NAN], [1, 2]], [[0, 0], [1, 1]]),
        ("cube", torch.uint8, CUBE.tolist(), None),
        ("permuted", torch.uint8, CUBE.transpose(0, 3, 1, 2).tolist(), None),
        ("list_view", torch.int64, [[8, 9], [7, 0]], [[1, 1], [1, 0]]),
        ("coded", torch.int64, [30, 10], None),
        ("runs", torch.int64, [7, 7], None),
        ("time", torch.int64, [1500, -1], None),
        ("day", torch.int64, [2, -1], None),
        ("price", torch.float64, [0.1, -7.25], None),
        ("label", torch.int64, [0, -1], None),
        ("size", torch.int64, [0, 2], None),
    ],
)
def test_a_column_becomes_its_tensor(load, name, dtype, values, mask):
    batch = load(name)
    same(batch.pop(name), values, dtype)
    if mask:
        same(batch.pop(f"{name}_mask"), mask, torch.bool)
    assert not batch


def test_objects_and_nested_dicts(load):
    batch = load("text viewed exact box map")
    assert batch["text"] == ["é", None]
    assert batch["viewed"] == COLUMNS["viewed"].to_pylist()
    assert batch["exact"] == [Decimal("1234567890123456789.01"), None]
    assert batch["box"]["name"] == ["a", None]
    same(batch["box"]["x_mask"], [1, 0], torch.bool)
    assert batch["map"]["keys"] == [["k"], []]
    same(batch["map"]["values"], [[1], [0]], torch.int8)


def test_classes(load):
    assert Dataset(load.address).classes == {"label": ["dog"], "size": ["S", "M", "L"]}


def test_keys_do_not_depend_on_the_rows_of_a_batch(load):
    assert list(load("big tokens", rows=1)) == ["big", "big_mask", "tokens", "tokens_mask"]
    same(load("pairs", rows=1)["pairs"], [[NAN, NAN]], torch.float32)


def test_padding_options(load):
    options = {"dtypes": {"tokens": torch.int64}, "fill": {"tokens": -100}}
    batch = load("tokens", pad_side="left", pad_to_multiple=4, **options)
    same(batch["tokens"], [[-100, 1, 2, 65535], [-100, -100, -100, 4]], torch.int64)
    same(batch["tokens_mask"], [[0, 1, 1, 1], [0, 0, 0, 1]], torch.bool)
    batch = load("nested even", max_length=1)
    same(batch["nested"], [[[4]], [[6]]], torch.int64)
    assert batch["even"].shape == (2, 2)
    same(load("even", max_length={"even": 1})["even"], [[1], [3]], torch.float64)


def test_max_length_keeps_words_and_tags_aligned():
    batch = Arrays(max_length=1)(pa.record_batch({"words": [["a", "b"]], "tags": [[1, 2]]}))
    assert (batch["words"], batch["tags"].tolist()) == ([["a"]], [[1]])


def test_masks_can_be_dropped_or_renamed(load):
    assert list(load("big tokens", masks=False)) == ["big", "tokens"]
    batch = load("big tokens even", masks={"tokens": "attention_mask", "even": "always"})
    assert list(batch) == ["big", "tokens", "attention_mask", "even", "always"]
    same(batch["always"], [[1, 1], [1, 1]], torch.bool)


def test_stack(load):
    batch = load("small text gap", stack={"x": ["gap", "small"]})
    assert list(batch) == ["text", "x", "x_mask"]
    same(batch["x"], [[NAN, 1], [0.5, 2]], torch.float64)
    same(batch["x_mask"], [[0, 1], [1, 1]], torch.bool)
    assert batch["x"].is_contiguous()
    batch = load(
        "small gap", stack={"x": ["gap", "small"]}, dtypes={"x": "float32"}, fill={"x": -1}
    )
    same(batch["x"], [[-1, 1], [0.5, 2]], torch.float32)


def test_bfloat16(load):
    same(load("even", dtypes={"even": torch.bfloat16})["even"], [[1, 2], [3, 4]], torch.bfloat16)
    assert load("even", Arrays(dtypes={"even": "bfloat16"}))["even"].dtype.name == "bfloat16"


def test_arrays_are_writable_and_own_their_memory(load):
    for array in load("cube tokens big", Arrays()).values():
        assert type(array) is np.ndarray
        assert array.flags.writeable and array.flags.c_contiguous and array.flags.owndata


def test_tensors_inside_a_collate_fn(load):
    def collate(batch):
        made = batch.select(["big"]).append_column("letters", pa.array([[1, 2]]))
        return [Tensors()(made)]

    assert list(load("big text", collate, rows=1)[0]) == [
        "big",
        "big_mask",
        "letters",
        "letters_mask",
    ]


def test_stale_facts_are_an_error(load):
    def collate(batch):
        return Tensors()(pa.record_batch([pa.array([1, None], pa.int8())], schema=batch.schema))

    with pytest.raises(BatchwireError, match="'small' holds a null"):
        load("small", collate)


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ("big", {"dtypes": {"big": torch.int32}}, "'big' holds 9007199254740993"),
        ("gap", {"dtypes": {"gap": torch.int64}}, "'gap' holds 0.5"),
        ("time", {"dtypes": {"time": "uint64"}}, "'time' holds -1"),
        ("tokens", {"dtypes": {"tokens": "float16"}}, "'tokens' holds 65535"),
        ("big gap", {"stack": {"x": ["big", "gap"]}}, "'big' holds 9007199254740993"),
        ("tokens", {"fill": {"tokens": -100}}, "-100, which uint16 cannot hold"),
        ("half", {"fill": {"half": -9999}}, "-9999, which float16 cannot hold"),
        ("big", {"fill": {"big": 10**400}}, "int64 cannot hold"),
        ("big", {"fill": {"bog": 1}}, "fill names 'bog'.*Did you mean 'big'"),
        ("text", {"dtypes": {"text": "int8"}}, "'text', which is no tensor"),
        ("big", {"dtypes": {"big": "text"}}, r"dtypes\['big'\]"),
        ("big text", {"stack": {"x": ["big", "text"]}}, "encode"),
        ("big small", {"stack": {"big": ["small"]}}, "key 'big' twice"),
        ("big small", {"masks": {"big": "small"}}, "key 'small' twice"),
        ("big", {"pad_side": "both"}, "pad_side"),
        ("big", {"max_length": 0}, "max_length"),
    ],
)
def test_nothing_changes_silently(load, columns, options, message):
    with pytest.raises(BatchwireError, match=message):
        load(columns, **options)
