"""Padding among labels is -100, so that it is not learned."""

import numpy as np
import pyarrow as pa
import pytest

import batchwire_service
from batchwire import Arrays, BatchwireError, Dataset, Loader

LISTS, IGNORED, ZEROS = [[1, 2], [3]], [[1, 2], [3, -100]], [[1, 2], [3, 0]]


def convert(columns, **options):
    return Arrays(**options)(pa.record_batch(columns))


def test_the_name_decides():
    labels = ["labels", "label", "chosen_labels", "label_ids", "labels_2", "nerLabels", "LABELS"]
    others = ["input_ids", "labels_attention_mask", "label_lengths", "unlabelled"]
    batch = convert(dict.fromkeys(labels + others, LISTS), masks=False)
    expected = dict.fromkeys(labels, IGNORED) | dict.fromkeys(others, ZEROS)
    assert {key: value.tolist() for key, value in batch.items()} == expected


def test_nested_labels_and_nulls():
    batch = convert(
        {
            "chosen": [{"labels": [1, None], "ids": [1, None]}, None],
            "labels": [{"input_ids": row, "boxes": row} for row in LISTS],
            "soft_labels": [[1.0, 2.0], [3.0]],
        }
    )
    assert batch["chosen"]["labels"].tolist() == [[1, -100], [-100, -100]]
    assert batch["chosen"]["ids"].tolist() == [[1, 0], [0, 0]]
    assert batch["labels"]["input_ids"].tolist() == IGNORED
    assert batch["labels"]["boxes"].tolist() == batch["soft_labels"].tolist() == ZEROS
    assert convert({"labels": [[1, None]]}, flatten=["labels"])["labels"].tolist() == [1, -100]


def test_unsigned_labels_are_widened_only_to_hold_the_padding():
    ragged = {"labels": pa.array(LISTS, pa.list_(pa.uint16()))}
    dense = {"labels": pa.array(ZEROS, pa.list_(pa.uint16(), 2))}
    for columns, options, values, dtype in [
        (ragged, {}, IGNORED, np.int64),
        (ragged, {"fill": {"labels": 0}}, ZEROS, np.uint16),
        (ragged, {"flatten": ["labels"]}, [1, 2, 3], np.uint16),
        (dense, {}, ZEROS, np.uint16),
    ]:
        found = convert(columns, **options)["labels"]
        assert (found.tolist(), found.dtype) == (values, dtype)
    with pytest.raises(BatchwireError, match="-100, which uint8 cannot hold"):
        convert(ragged, dtypes={"labels": "uint8"})


def test_labels_that_a_map_makes():
    table = pa.table({"input_ids": LISTS})
    with batchwire_service.local(table, map=lambda row: {"labels": row["input_ids"]}) as server:
        batch = Loader(Dataset(server.address), 2, collate_fn=Arrays()).batch_at(0)
    assert batch["labels"].tolist() == IGNORED


def test_unsigned_labels_beside_whole_packed_rows():
    table = pa.table({"input_ids": LISTS, "tag_labels": pa.array(LISTS, pa.list_(pa.uint8()))})
    pack = {"length": 6, "end_token": 0, "whole": True}
    with batchwire_service.local(table, pack=pack, columns=table.column_names) as server:
        batch = Loader(Dataset(server.address), 1, collate_fn=Arrays()).batch_at(0)
    assert batch["tag_labels"].tolist() == [[1, 2, 2, 3, 3, -100]]
