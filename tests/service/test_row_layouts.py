"""Any rows, through the layout that is learned from them, Arrow's IPC and the client."""

from collections import namedtuple

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from batchwire import Arrays
from batchwire_proto.casts import bfloat16
from batchwire_proto.column_stats import observe
from batchwire_service.user_code import stored_values
from batchwire_service.user_code.learning import Known, learn
from batchwire_service.user_code.values import MisfitError, hollow

DTYPES = ["?", "u1", "i2", "i8", "u8", "f2", "f4", "c8", bfloat16()]


def collated(rows, sample=None, **known):
    layout = learn(list(map(hollow, sample or rows)), known)
    columns = layout.columns(list(map(layout.snapshot, rows)))
    batch = pa.RecordBatch.from_arrays(columns, schema=layout.schema())
    batch.validate(full=True)
    assert layout.columns_of(rows) == columns
    return Arrays()(pa.ipc.read_record_batch(batch.serialize(), batch.schema))


@st.composite
def arrays_of_one_rank(draw):
    sizes = draw(st.lists(st.sampled_from([(2,), (3,), (0, 1, 4), (1, 2)]), max_size=4))
    shapes = st.tuples(*map(st.sampled_from, sizes))
    dtype, rows = draw(st.sampled_from(DTYPES)), []
    for shape in [draw(shapes), *draw(st.lists(st.none() | shapes, max_size=5))]:
        values = np.arange(1, 1 + np.prod(shape or (), dtype=int)) + len(rows)
        rows.append(None if shape is None else values.astype(dtype).reshape(shape[::-1]).T)
    return rows


@settings(max_examples=150)
@given(arrays_of_one_rank())
def test_every_value_lands_in_its_place_and_the_mask_marks_just_those(rows):
    batch = collated([{"x": row} for row in rows])
    values = batch["x"]
    mask = batch.get("x_mask", np.ones(values.shape, bool))
    assert (values.dtype, values.ndim) == (rows[0].dtype, rows[0].ndim + 1)
    for row, padded, real in zip(rows, values, mask, strict=True):
        assert real.sum() == (0 if row is None else row.size)
        if row is not None and row.size:
            corner = tuple(map(slice, row.shape))
            assert real[corner].all()
            assert padded[corner].tobytes() == row.tobytes()


@pytest.mark.parametrize("mode", ["1", "L", "P", "RGBA", "I;16", "I", "F"])
def test_images_come_as_channels_of_their_own_type(mode):
    image = Image.new(mode, (3, 2), 1)
    expected = np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)
    (found,) = collated([image])
    assert (found.dtype, found.tolist()) == (expected.dtype, expected.tolist())


def test_lists_of_pairs_and_of_lists():
    rows = [{"pairs": [(1, "a")], "lines": [[1], [2, 3]]}, {"pairs": [], "lines": [[4]]}]
    batch = collated(rows)
    (numbers, mask), texts = batch["pairs"]
    assert (numbers.tolist(), mask.tolist(), texts) == ([[1], [0]], [[True], [False]], [["a"], []])
    assert batch["lines"].tolist() == [[[1, 0], [2, 3]], [[4, 0], [0, 0]]]


def test_named_tuples_are_matched_by_name():
    first, second = namedtuple("Row", "a b")(1, 2), namedtuple("Row", "b a")(4, 3)
    assert collated([first, second]).a.tolist() == [1, 3]
    with pytest.raises(MisfitError, match="'c' as a key that the sample lacks"):
        collated([first, namedtuple("Row", "a c")(1, 2)])


def test_a_long_list_is_checked_like_a_short_one():
    sample = [{"x": [0.5] * 40}]
    rows = [{"x": [place + 0.5 for place in range(40)]}, {"x": list(range(40))}]
    assert np.array(collated(rows, sample)["x"]).T.tolist() == [row["x"] for row in rows]
    with pytest.raises(MisfitError, match=r"'x\.39' as a str"):
        collated([{"x": [0.5] * 39 + ["a"]}], sample)
    with pytest.raises(MisfitError, match=r"'x\.1' as uint64"):
        collated([{"x": [1] + [2**63] * 39}], [{"x": [1] * 40}])


def test_a_declared_list_is_a_dimension_and_may_be_unseen():
    known = {
        "ids": Known(shape=(2,), declared=True),
        "tags": Known("string", (None,), declared=True),
        "objects": Known(shape=(None,), declared=True),
        "objects.box": Known("float32", (2,), declared=True),
    }
    sample = [{"ids": [1, 2], "tags": [], "objects": []}]
    batch = collated(
        [{"ids": [3, 4], "tags": ["a"], "objects": [{"box": [1, 2.5]}]}], sample, **known
    )
    assert (batch["ids"].tolist(), batch["tags"]) == ([[3, 4]], [["a"]])
    assert batch["objects"]["box"].tolist() == [[[1, 2.5]]]


@pytest.mark.parametrize(
    ("values", "known", "message"),
    [
        ([0.5, 2**60 + 1], None, "1152921504606846977, which would change as float64"),
        ([[0.5], [0.5, 2**60 + 1]], None, "an integer that would change"),
        ([1, 2**64], None, "type object"),
        ([1, True], None, "bool, where others are int64"),
        ([1, 300], Known("uint8", declared=True), "300, which would change as uint8"),
        ([1.0, 1.5], Known("int64", declared=True), "1.5, which would change"),
        ([1j], Known("float32", declared=True), "complex128, which cannot become float32"),
        ([np.ma.array([1], mask=[True])], None, "a MaskedArray"),
        ([np.array(["a"])], None, "type <U1"),
        (["a", b"a"], None, "a bytes, where others are str"),
        (["\udc80"], None, "no Unicode"),
        ([Image.new("RGB", (1, 1)), Image.new("L", (1, 1))], None, r"1 channels.*convert"),
        ([1, 2**63], None, 'dtype = "uint64"'),
        ([np.datetime64(1, "s"), np.datetime64(1, "ms")], None, r"are datetime64\[s\]\.$"),
        ([{"a": 1, 2: 3}], None, "neither all text nor all integers"),
    ],
)
def test_no_value_is_changed_to_fit(values, known, message):
    with pytest.raises(MisfitError, match=f"'x' as .*{message}"):
        collated([{"x": value} for value in values], **{"x": known} if known else {})


@pytest.mark.parametrize(
    "array",
    [
        pa.array([[1, None], None, [], [2, 3]]),
        pa.array([[[1, 2]], None, [None, [3, 4]]], pa.list_(pa.list_(pa.int8(), 2))),
        pa.array([{"a": [1.5], "b": "x"}, None, {"a": None, "b": None}]),
        pa.array([None, None], pa.bool_()),
        pa.array(["a", None, "a"]).dictionary_encode(),
    ],
    ids=lambda array: str(array.type),
)
def test_a_map_gets_the_stored_values_whichever_rows_share_a_call(array):
    def plain(value):
        if isinstance(value, dict):
            return {key: plain(each) for key, each in value.items()}
        return list(map(plain, value)) if isinstance(value, list | np.ndarray) else value

    stats = observe(array)
    together = stored_values.values(array, stats)
    alone = [stored_values.values(array[row : row + 1], stats)[0] for row in range(len(array))]
    assert plain(together) == array.to_pylist()
    assert list(map(repr, together)) == list(map(repr, alone))
