"""`dataset[i]`, `dataset[[i, j]]`, iterating over a dataset, and its `repr`."""

import pickle
import sys

import numpy as np
import pyarrow as pa
import pytest
import torch

from batchwire import BatchwireError, Dataset, Loader, Mixture
from batchwire._core import lazy_torch
from support import corpus
from support.processes import eventually
from support.rows import save
from support.servers import memory, serve_all
from support.shards import comparable


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rows")
    shaped = {
        "image": pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((2, 3, 4), np.uint8)),
        "boxes": [[{"xy": [1.0, 2.0], "name": "a"}], []],
        "tags": pa.array([[("a", b"x")], []], pa.map_(pa.string(), pa.binary())),
        "label": ["cat", "dog"],
    }
    datasets = corpus.datasets(folder) | {
        "shaped": {"path": save(folder / "shaped.arrow", shaped), "encode": ["label"]},
        "broad": save(folder / "broad.arrow", {f"c{i}": [i] for i in range(100)}),
        "long": save(folder / "long.arrow", {"id": range(4000), "pad": [bytes(2**14)] * 4000}),
    }
    names = ["plain", "packed", "noisy", "streamed", "shaped", "broad", "long"]
    with serve_all(folder, {name: datasets[name] for name in names}) as served:
        yield served


def assert_first_of(row, batch):
    assert list(row) == list(batch)
    for key, values in batch.items():
        if isinstance(values, dict):
            assert_first_of(row[key], values)
        elif isinstance(values, list):
            assert row[key] == values[0]
        else:
            torch.testing.assert_close(row[key], values[0], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", ["plain", "packed", "noisy", "streamed", "shaped"])
def test_a_row_is_a_batch_of_one_without_its_first_dimension(server, name):
    split = None if name == "shaped" else (0.1, 0.3)
    dataset = Dataset(server.address, name, split=split, row_ids=True)
    augmented = Dataset(server.address, name, split=split, row_ids=True, augment=True)
    batches = list(Loader(dataset, 1, device="cpu"))
    assert batches
    for index, (row, batch) in enumerate(zip(augmented, batches, strict=True)):
        assert_first_of(row, batch)
        assert_first_of(augmented[index], batch)


def test_any_kind_of_integer_counts_from_either_end(server):
    dataset = Dataset(server.address, "plain", filters=[("id", ">=", 50)])
    indices = [0, -1, np.int8(-11), np.uint64(10), torch.tensor(3)]
    assert [int(dataset[index]["id"]) for index in indices] == [50, 60, 50, 60, 53]
    assert pickle.loads(pickle.dumps(dataset))[1]["kind"] == "ant"


@pytest.mark.parametrize("name", ["plain", "packed", "noisy", "streamed", "shaped"])
def test_a_list_of_indices_is_the_batch_of_those_rows(server, name):
    dataset = Dataset(server.address, name, row_ids=True)
    whole = Loader(dataset, len(dataset), device="cpu").batch_at(0)
    for every in (list(range(len(dataset))), slice(None)):
        assert comparable(dataset[every]) == comparable(whole)
    for indices in ([1, 0, -1, 1], np.array([1, 0, -1, 1]), torch.tensor([1, 0, -1, 1])):
        assert dataset[indices]["row_id"].tolist() == [1, 0, len(dataset) - 1, 1]
    assert list(dataset[[]]) == list(whole)
    assert len(dataset[[]]["row_id"]) == 0


def test_draws_do_not_apply(server):
    dataset = Dataset(server.address, "plain", weights="id", filters=[("id", "<", 9)])
    assert [int(row["id"]) for row in dataset] == list(range(9))
    assert dataset[0]["id"] == 0
    assert 0 not in Loader(dataset, 9).batch_at(0)["id"]


def test_a_bad_index_is_named(server):
    dataset = Dataset(server.address, "plain")
    empty = Dataset(server.address, "plain", filters=[("id", "<", 0)])
    assert list(empty) == []
    for data, index in ((dataset, 61), (dataset, -62), (dataset, [0, 10**5000]), (empty, 0)):
        with pytest.raises(IndexError, match=f"no row .*'plain'.* {len(data)} rows") as error:
            data[index]
        assert isinstance(error.value, BatchwireError)
    for index in ("id", ["id"], [[1]], (0, 1), 1.0, True, None, np.ones(61, bool)):
        with pytest.raises(TypeError, match="index is an integer") as error:
            dataset[index]
        assert isinstance(error.value, BatchwireError)


def test_without_torch_values_are_numpys(server, monkeypatch):
    dataset = Dataset(server.address, "plain")
    monkeypatch.setitem(sys.modules, "torch", None)
    lazy_torch.load.cache_clear()
    row = dataset[1]
    assert (type(row["id"]), type(row["input_ids"])) == (np.int64, np.ndarray)


def test_a_loop_takes_one_stream_and_frees_it(server):
    rows = iter(Dataset(server.address, "long"))
    assert [int(next(rows)["id"]) for _ in range(3)] == [0, 1, 2]
    eventually(lambda: len(memory(server)["streams"]) == 1)
    del rows
    eventually(lambda: not memory(server)["streams"])


def test_a_dataloader_is_refused(server):
    dataset = Dataset(server.address, "plain")
    for data in (dataset, torch.utils.data.Subset(dataset, [1, 2])):
        with pytest.raises(BatchwireError, match=r"Use batchwire\.Loader"):
            next(iter(torch.utils.data.DataLoader(data, 2)))


def test_the_repr_shows_the_selection_and_each_key(server):
    shaped = Dataset(server.address, "shaped", balance="label", filters=[("label", "!=", "cat")])
    assert repr(shaped).splitlines() == [
        f"<Dataset 'shaped' at {server.address}, 1 rows>",
        "  filters=[('label', '!=', 'cat')]",
        "  balance='label'",
        "  columns:",
        "    image        uint8[3, 4]",
        "    boxes.xy     float64[?, 2]",
        "    boxes.name   str[?]",
        "    tags.keys    str[?]",
        "    tags.values  bytes[?]",
        "    label        int64, 2 classes",
    ]
    plain = Dataset(server.address, "plain", columns=["score"], split=(0, 0.5), augment=True)
    assert repr(Mixture([(plain, 2)], rows_per_epoch=9)).splitlines() == [
        "<Mixture of 1 datasets, 9 rows an epoch>",
        f"  2 x {repr(plain).splitlines()[0]} split=(0.0, 0.5) augment=True",
        "  columns:",
        "    score  float64, with nulls",
    ]


def test_reprs_and_errors_stay_short(server):
    broad = Dataset(server.address, "broad", filters=[("c0", "in", range(5000))])
    assert len(repr(broad)) < 1500
    assert repr(broad).endswith("and 60 more")
    for sources in (broad, [broad], [(broad, "1")], [(broad, -1)]):
        with pytest.raises(BatchwireError, match="<Dataset 'broad'") as error:
            Mixture(sources)
        assert len(str(error.value)) < 200
