"""A loader's state through `torch.distributed.checkpoint`.

That flattens a state, and loads only the keys that the new loader's own state has.
"""

import json
from itertools import islice

import numpy as np
import pytest
import torch.distributed.checkpoint as dcp

from batchwire import BatchwireError, Dataset, Loader, Mixture
from support.rows import as_is, save
from support.servers import serve_all

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    folder, files = tmp_path_factory.mktemp("checkpointed"), {}
    for name, rows in {"a": 41, "b": 23}.items():
        ids = np.arange(rows) + 100 * len(files)
        columns = {"id": ids, "weight": 1.0 + ids % 3, "tokens": [[1] * (1 + n % 7) for n in ids]}
        files[name] = save(folder / f"{name}.parquet", columns)
    with serve_all(folder, files) as served:
        yield served.address


def loader_of(data, batch_size=4, **options):
    return Loader(data, batch_size, shuffle=True, collate_fn=as_is, **options)


def rows(loader, steps=None):
    return [row for batch in islice(loader, steps) for row in batch["id"].to_pylist()]


def mixture(address, **weights):
    sources = [(Dataset(address, name), weight) for name, weight in weights.items()]
    return Mixture(sources, rows_per_epoch=60)


def through_checkpoint(folder, saved, fresh):
    dcp.save({"loader": saved}, checkpoint_id=folder)
    dcp.load({"loader": fresh}, checkpoint_id=folder)
    return fresh


@pytest.mark.parametrize("kind", ["plain", "selected", "weights", "grouped", "mixture"])
def test_a_loader_resumes_with_another_batch_size(address, tmp_path, kind):
    data = {
        "selected": lambda: Dataset(address, "a", filters=[("id", ">", 3)], split=(0, 0.9)),
        "weights": lambda: Dataset(address, "a", weights="weight"),
        "mixture": lambda: mixture(address, a=2, b=1),
    }.get(kind, lambda: Dataset(address, "a"))()
    options = {"group_by_length": "tokens", "group_rows": 16} if kind == "grouped" else {}
    saved = loader_of(data, seed=2**64 - 1, **options)
    saved.set_epoch(2)
    unbroken = rows(saved)
    saved.set_epoch(2)
    rows(saved, 3)
    resumed = through_checkpoint(tmp_path, saved, loader_of(data, 6, **options))
    assert resumed.state_dict() == saved.state_dict()
    assert rows(resumed) == unbroken[12:]


def test_a_mixture_resumes_with_other_weights(address, tmp_path):
    saved = loader_of(mixture(address, a=2, b=1))
    rows(saved, 3)
    expected, resumed = (loader_of(mixture(address, a=1, b=3)) for _ in range(2))
    expected.load_state_dict(saved.state_dict())
    assert rows(through_checkpoint(tmp_path, saved, resumed)) == rows(expected)


def test_sources_that_once_moved_keep_their_shuffles(address, tmp_path):
    earlier = loader_of(mixture(address, a=1, b=1))
    rows(earlier, 3)
    saved, resumed = (loader_of(mixture(address, b=1, a=1)) for _ in range(2))
    saved.load_state_dict(earlier.state_dict(), strict=False)
    assert rows(through_checkpoint(tmp_path, saved, resumed)) == rows(saved)


def test_as_one_string_a_state_shows_an_option_that_was_removed(address, tmp_path):
    saved = loader_of(Dataset(address, "a"), group_by_length="tokens")
    dcp.save({"loader": json.dumps(saved.state_dict())}, checkpoint_id=tmp_path)
    dcp.load(state := {"loader": ""}, checkpoint_id=tmp_path)
    with pytest.raises(BatchwireError, match="group_by_length='tokens'"):
        loader_of(Dataset(address, "a")).load_state_dict(json.loads(state["loader"]))


def test_the_steps_before_a_resume_are_still_found(address, tmp_path):
    saved = loader_of(mixture(address, a=2, b=1))
    taken = rows(saved, 3)
    resumed = through_checkpoint(tmp_path, saved, loader_of(mixture(address, a=1, b=3), 6))
    assert resumed.batch_at(1)["id"].to_pylist() == taken[4:8]
