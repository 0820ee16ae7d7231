"""Shards pack each file alone, so packed rows do not depend on how many there are."""

from random import Random

import numpy as np
import pyarrow as pa
import pytest

from batchwire_proto.errors import BatchwireError
from batchwire_service.core.budget import Budget
from support import token_files
from support.folders import write
from support.rows import save
from support.shard_tables import Fleets, rows_of

END = 99


@pytest.fixture
def fleets(tmp_path):
    return Fleets(tmp_path / ".cache")


def selected(tables, kept):
    """The rows that are packed from some documents, as a filter or a split chooses them."""
    rows, first, budget = [], 0, Budget(2**30, lambda: False)
    for table in tables:
        own, first = kept[first : first + table.stored.rows], first + table.stored.rows
        rows += rows_of(table.subset([(0, own)], budget))
    return rows


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("seed", range(2))
def test_rows_are_those_of_each_file_alone(tmp_path, fleets, seed, whole):
    random, paths = Random(seed), []
    for number in range(4):
        lengths = random.choices(range(8), k=random.choice([1, 3, 20]))
        documents = [random.choices(range(END), k=length) for length in lengths]
        tokens = pa.array(documents, pa.list_(pa.int32()))
        labels = {"labels": tokens} if seed % 2 else {}
        paths.append(save(tmp_path / f"d/{number}.parquet", {"input_ids": tokens, **labels}))
    pack = {"length": 8, "end_token": END, "whole": whole}
    alone = [fleets.served(path, pack=pack)["d"].tables[0] for path in paths]
    documents = sum(table.stored.rows for table in alone)
    masks = [np.array([random.random() < share for _ in range(documents)]) for share in (0.1, 0.7)]
    served = [fleets.served(tmp_path / "d", count, pack=pack)["d"] for count in (1, 2, 4)]
    for shards in served:
        assert shards.schema.equals(alone[0].schema, check_metadata=True)
        assert shards.fingerprint == served[0].fingerprint
        assert shards.rows == [row for table in alone for row in rows_of(table)]
        for kept in masks:
            assert selected(shards.tables, kept) == selected(alone, kept)


@pytest.mark.parametrize(
    ("whole", "rows", "fingerprint"),
    [
        (
            False,
            [[1, END, 2, 3], [4, END, 5, END], [6, END, END, END], [7, 8, END, END]],
            "77bc0234547bced5e41fc3f9df136857",
        ),
        (
            True,
            [[2, 3, 4, END], [1, END, 5, END], [6, END, END, END], [7, 8, END, END]],
            "e70271beeabd1d5544a2c2ceae99fd14",
        ),
    ],
)
def test_packing_never_changes(tmp_path, fleets, whole, rows, fingerprint):
    for number, documents in enumerate([[[1], [2, 3, 4], [5], [6]], [[7, 8]]]):
        token_files.megatron(tmp_path / f"d/{number}", documents)
    for count in (1, 2):
        pack = {"length": 4, "end_token": END, "whole": whole}
        served = fleets.served(tmp_path / "d", count, pack=pack)["d"]
        assert [row["input_ids"] for row in served.rows] == rows
        assert served.fingerprint.partition("-")[0] == fingerprint


def test_raw_tokens_do_not_run_on_into_the_next_file(tmp_path, fleets):
    files = {"0.bin": token_files.raw([1, END, 2, 3]), "1.bin": token_files.raw([4, END])}
    settings = {"dtype": "uint16", "pack": {"length": 3, "end_token": END}}
    for count in (1, 2):
        rows = fleets.served(write(tmp_path / "d", **files), count, **settings)["d"].rows
        assert [row["input_ids"] for row in rows] == [[1, END, 2], [3, END, END], [4, END, END]]


def test_tokens_of_another_type_are_packed_in_the_wider_one(tmp_path, fleets):
    save(tmp_path / "d/0.parquet", {"input_ids": [[300]]})
    save(tmp_path / "d/1.parquet", {"input_ids": pa.array([[1]], pa.list_(pa.int8()))})
    served = fleets.served(tmp_path / "d", 2, pack={"length": 2, "end_token": END})["d"]
    assert [row["input_ids"] for row in served.rows] == [[300, END], [1, END]]


@pytest.mark.parametrize("name", ["labels", "attention_mask"])
@pytest.mark.parametrize("count", [None, 2])
def test_a_column_beside_only_some_tokens_is_refused(tmp_path, fleets, name, count):
    save(tmp_path / "d/0.parquet", {"input_ids": [[1]]})
    save(tmp_path / "d/1.parquet", {"input_ids": [[1]], name: [[0]]})
    with pytest.raises(BatchwireError, match=f"0.parquet, row 0: `pack` cannot carry '{name}'"):
        fleets.served(tmp_path / "d", count, pack={"length": 4, "end_token": END, "whole": True})
