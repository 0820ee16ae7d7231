"""Users' own code on the server."""

import numpy as np
import psutil
import pytest

from batchwire import BatchwireError, Dataset, Loader
from support import corpus
from support.processes import eventually, has_ended
from support.rows import ids, read_table, save
from support.servers import FREE_PORTS, get, serve, serve_all


@pytest.fixture(scope="module")
def transforming(tmp_path_factory):
    folder = tmp_path_factory.mktemp("transform")
    path = save(folder / "t.arrow", {"id": np.arange(5000)})

    def settings(function, **more):
        return {"path": path, "transform": f"user_transforms:{function}", **more}

    datasets = {
        "threads": settings("faulty"),
        "processes": settings("faulty", transform_processes=True, transform_workers=1),
        "pid": settings("pid", transform_processes=True, transform_workers=1),
        "v1": settings("pid", transform_version=1),
        "tuned": settings("pid", transform_version="1", transform_workers=3),
        "absent": settings("absent"),
        "slow": settings("slow"),
        "after images": {
            "path": save(
                folder / "i.arrow", {"id": [0, 1], "image": [corpus.png(0), corpus.png(1)]}
            ),
            "image": True,
            "transform": "user_transforms:brightness",
        },
    }
    with serve_all(folder, datasets) as server:
        yield server


def test_seeds_follow_the_row_and_under_augment_the_seed_and_epoch(get_dataset):
    def seeds(augment, epoch, **options):
        batch = Loader(get_dataset("noisy", augment=augment), 99, **options).batch_at(0, epoch)
        assert set(batch["augmented"].tolist()) == {augment}
        return dict(zip(batch["id"].tolist(), batch["seed"].tolist(), strict=True))

    assert seeds(True, 1) == seeds(True, 1, shuffle=True)
    assert seeds(False, 0) == seeds(False, 1, seed=4)
    drawn = [seeds(False, 0), seeds(True, 0), seeds(True, 1), seeds(True, 0, seed=1)]
    assert len({seed for each in drawn for seed in each.values()}) == 4 * corpus.ROWS


def test_it_sees_decoded_images_and_its_result_is_what_columns_selects(transforming):
    table = read_table(
        Dataset(transforming.address, "after images", columns=["mean"], row_ids=True)
    )
    assert table.column_names == ["mean", "row_id"]
    expected = np.random.RandomState(1).randint(256, size=(9, 12, 3), dtype=np.uint8).mean()
    assert table["mean"][1].as_py() == pytest.approx(expected)


@pytest.mark.parametrize("name", ["threads", "processes"])
@pytest.mark.parametrize(
    ("row", "message"),
    [
        (1000, "raised KeyboardInterrupt"),
        (1001, "raised KeyError: 'no such thing'"),
        (1002, "returned 0 rows for 1"),
        (1003, "returned a list"),
        (1004, "gave 'id' a null"),
        (1005, r"returned \['other'\]"),
    ],
)
def test_a_failure_reaches_the_trainer_with_its_rows(transforming, name, row, message):
    loader = Loader(Dataset(transforming.address, name), 1)
    with pytest.raises(
        BatchwireError, match=f"On rows {row}, the transform user_transforms:faulty {message}"
    ):
        loader.batch_at(row)
    assert ids([loader.batch_at(7)]) == [7]


def test_a_crashed_worker_is_replaced(transforming):
    loader = Loader(Dataset(transforming.address, "processes"), 1)
    assert ids([loader.batch_at(1007)]) == [1007]
    with pytest.raises(
        BatchwireError, match=r"Row 1006 \(.*, row 1006\): .* crashed its process twice"
    ):
        loader.batch_at(1006)
    assert ids([loader.batch_at(7)]) == [7]


def test_a_worker_that_is_killed_in_an_epoch_costs_no_row(transforming):
    batches = iter(Loader(Dataset(transforming.address, "pid"), 100, prefetch_bytes=0))
    first = next(batches)
    (worker,) = [
        p for p in psutil.Process(transforming.process.pid).children() if p.pid == first["pid"][0]
    ]
    worker.kill()
    assert ids([first, *batches]) == list(range(5000))


def test_a_break_gives_back_the_frames_made_ahead(transforming):
    for _ in Loader(Dataset(transforming.address, "slow"), 10):
        break
    eventually(lambda: get(transforming, "/memory").json()["budget"]["used_bytes"] == 0)


def test_the_fingerprint_follows_the_version_and_not_the_tuning(transforming):
    prints = [Dataset(transforming.address, name).fingerprint for name in ("pid", "v1", "tuned")]
    assert prints[0] != prints[1] == prints[2]


def test_a_function_that_cannot_be_loaded_is_named(transforming):
    with pytest.raises(BatchwireError, match="Cannot load the transform user_transforms:absent"):
        Dataset(transforming.address, "absent")


def test_the_module_may_lie_beside_the_config_and_workers_end_with_the_server(tmp_path):
    save(tmp_path / "conf/t.arrow", {"id": [1]})
    (tmp_path / "conf/mine.py").write_text("def same(batch, seeds):\n    return batch\n")
    (tmp_path / "conf/b.toml").write_text(
        '[datasets.t]\npath = "t.arrow"\ntransform = "mine:same"\ntransform_processes = true'
    )
    with serve(tmp_path, "--config", "conf/b.toml", *FREE_PORTS) as server:
        assert ids(Loader(Dataset(server.address), 1)) == [1]
        workers = psutil.Process(server.process.pid).children()
        assert workers
    eventually(lambda: all(map(has_ended, workers)))
