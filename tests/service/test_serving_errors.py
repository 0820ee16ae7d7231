"""What fails a trainer shows in the log, `/datasets` and `/metrics`."""

import time

import numpy as np
import pyarrow.parquet as pq
import pytest

from batchwire import BatchwireError, Dataset, Loader
from support.rows import ids, save
from support.servers import get, serve_all


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("errors")
    rows = {"id": np.arange(4000)}
    damaged = save(folder / "damaged.parquet", rows, row_group_size=1000, use_dictionary=False)
    with damaged.open("r+b") as file:
        file.seek(pq.read_metadata(damaged).row_group(2).column(0).data_page_offset)
        file.write(b"\xff" * 64)
    path = save(folder / "t.parquet", rows)
    datasets = {
        "raising": {"path": path, "transform": "user_transforms:faulty"},
        "twice": {"path": path, "transform": "user_transforms:faulty"},
        "damaged": {"path": damaged, "mode": "stream"},
        "filtered": {"path": damaged, "mode": "stream"},
        "sound": path,
    }
    with serve_all(folder, datasets) as server:
        yield server


def counted(server, name):
    prefix = f'batchwire_serving_errors_total{{dataset="{name}"}} '
    (line,) = (line for line in get(server, "/metrics").text.splitlines() if prefix in line)
    return float(line.removeprefix(prefix))


@pytest.mark.parametrize(
    ("name", "filters", "cause"),
    [
        ("raising", [("id", "==", 1001)], "KeyError"),
        ("damaged", None, "damaged.parquet"),
        ("filtered", [("id", "!=", 2500)], "damaged.parquet"),
    ],
)
def test_an_error_is_counted_each_time_and_logged_once(server, name, filters, cause):
    assert counted(server, name) == 0
    began = time.time()
    for count in (1, 2):
        with pytest.raises(BatchwireError, match=cause) as caught:
            ids(Loader(Dataset(server.address, name, filters=filters), 100))
        info = get(server, f"/datasets/{name}").json()
        assert info["serving_errors"] == counted(server, name) == count
        assert info["last_serving_error"] == str(caught.value)
        assert began <= info["last_serving_error_time"] <= time.time()
    assert server.log.count(f"ERROR Serving {name!r} failed. {caught.value}") == 1


def test_a_wrong_request_or_a_closed_loader_is_no_error(server):
    with pytest.raises(BatchwireError, match="does not fit"):
        Dataset(server.address, "sound", filters=[("id", "<", "text")])
    with Loader(Dataset(server.address, "sound"), 1) as loader:
        next(iter(loader))
    info = get(server, "/datasets/sound").json()
    assert (info["serving_errors"], info["last_serving_error"]) == (0, None)


def test_errors_that_take_turns_are_each_logged_once(server):
    rows = 1002, 1003
    for row in rows * 2:
        with pytest.raises(BatchwireError):
            ids(Loader(Dataset(server.address, "twice", filters=[("id", "==", row)]), 1))
    assert server.log.count("ERROR Serving 'twice' failed.") == len(rows)
