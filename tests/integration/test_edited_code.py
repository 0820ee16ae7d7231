"""Users' code that is edited, draws random numbers or has epochs of its own, on real servers."""

import contextlib
import functools
import os
import signal

import numpy as np
import pytest

import batchwire_service
from batchwire import Arrays, BatchwireError, Dataset, Loader, Mixture
from support.rows import save
from support.servers import get, serve_all

ROWS = 40
CODE = """
import os, random
import numpy as np

# A comment.
class Rows:
    def __len__(self): return 40
    def __getitem__(self, index): return {"id": index}

class FromFile:
    def __len__(self): return 40
    def __getitem__(self, index): return {"id": np.load("ids.npy")[index]}

class Epochs(Rows):
    def set_epoch(self, epoch):
        self.epoch, self.order = epoch, random.sample(range(40), 40)
    def __getitem__(self, index): return {"id": self.order[index], "epoch": self.epoch}

class Cumulative(Rows):
    order = list(range(40))
    def set_epoch(self, epoch): random.shuffle(self.order)
    def __getitem__(self, index): return {"id": self.order[index]}

def crashes(row): return os.abort() if row["id"] == 7 else row

def tag(row): return row | {"tag": 1}

def draws(row): return row | {"noise": np.random.rand()}

def draws_if_told(row, augment): return row | {"noise": np.random.rand()}

def batch_draws(batch, seeds): return {"id": batch["id"], "noise": np.random.rand(len(batch))}

def batch_draws_if_told(batch, seeds, augment):
    return {"id": batch["id"], "noise": np.random.rand(len(batch)) if augment else seeds * 0.0}

def draws_late(batch, seeds):
    return {"noise": np.random.rand(len(batch)) if len(batch) == 1 else seeds * 0.0}

def unseeded(batch, seeds): return {"noise": np.random.default_rng().random(len(batch))}

def centred(batch, seeds): return {"x": batch["id"].to_numpy() - batch["id"].to_numpy().mean()}
"""
EDITS = {
    '{"id": index}': '{"id": 39 - index}',
    "# A comment.": "# Another\n\n",
    '"tag": 1': '"tag": 1 + (row["id"] == 99)',
}
COMMON = {
    "source": {"source": "mine:Rows"},
    "versioned": {"source": "mine:Rows", "source_version": 1},
    "commented": {"source": "mine:FromFile"},
    "map": {"path": "ids.parquet", "map": "mine:tag"},
}


def with_code(setting, name, **settings):
    return {"path": "ids.parquet", setting: f"mine:{name}", **settings}


MORE = {
    "epochs": {"source": "mine:Epochs"},
    "cumulative": {"source": "mine:Cumulative"},
    "skipping": {"path": "some.jsonl", "on_error": "skip"},
    **{name: with_code("map", name) for name in ("draws", "draws_if_told", "crashes")},
    **{n: with_code("transform", n) for n in ("batch_draws", "batch_draws_if_told", "centred")},
    **{name: with_code("transform", name) for name in ("unseeded", "draws_late")},
    "in_workers": with_code("transform", "batch_draws_if_told", transform_processes=True),
}


def edited(code):
    for old, new in EDITS.items():
        code = code.replace(old, new)
    return code


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    """A server of the code as it was, its folder, and a server of the edited code."""
    with contextlib.ExitStack() as stack:
        started = []
        for code, datasets in (CODE, COMMON | MORE), (edited(CODE), COMMON):
            folder = tmp_path_factory.mktemp("code")
            (folder / "mine.py").write_text(code)
            (folder / "some.jsonl").write_text('{"x": 1}\n{oops\n{"x": 2}\n')
            np.save(folder / "ids.npy", np.arange(ROWS))
            save(folder / "ids.parquet", {"id": np.arange(ROWS)})
            started.append((stack.enter_context(serve_all(folder, datasets, ready=False)), folder))
        yield *started[0], started[1][0]


def loader(server, name, batch_size=ROWS, *, augment=False, **options):
    dataset = Dataset(server.address, name, augment=augment, timeout=120)
    return Loader(dataset, batch_size, collate_fn=Arrays(), **options)


def after_a_step(loader):
    next(iter(loader))
    return loader.state_dict()


@pytest.mark.parametrize("name", ["source", "map"])
def test_edited_code_is_refused_by_states_and_among_replicas(servers, name, caplog):
    old, _, new = servers
    state, resumed = after_a_step(loader(old, name, 10)), loader(new, name, 10)
    with pytest.raises(
        BatchwireError, match=f"code of its {name}.*keep the position.*strict=False"
    ):
        resumed.load_state_dict(state)
    resumed.load_state_dict(state, strict=False)
    assert (resumed.epoch, len(list(resumed))) == (0, 3)
    assert "Going on from the state's position" in caplog.text
    with pytest.raises(BatchwireError, match="replicas have different data"):
        Dataset([old.address, new.address], name)


@pytest.mark.parametrize("name", ["versioned", "commented"])
def test_a_version_decides_and_a_comment_does_not_count(servers, name):
    old, _, new = servers
    loader(new, name, 10).load_state_dict(after_a_step(loader(old, name, 10)))
    assert len(Dataset([old.address, new.address], name)) == ROWS


def test_a_released_state_has_no_identity_and_loads(servers):
    old, _, new = servers
    state = after_a_step(loader(old, "source", 10))
    (resumed := loader(new, "source", 10)).load_state_dict(
        state | {"fingerprint": resumed.dataset.fingerprint}
    )
    assert len(list(resumed)) == 3


def test_a_mixture_keeps_its_places_through_an_edit(servers):
    def mixed(server):
        parts = [
            (Dataset(server.address, name, timeout=120), 1) for name in ("versioned", "source")
        ]
        return Loader(Mixture(parts), 10, collate_fn=Arrays())

    state, resumed = after_a_step(mixed(servers[0])), mixed(servers[2])
    with pytest.raises(BatchwireError, match="Source 1 of the state is from before"):
        resumed.load_state_dict(state)
    resumed.load_state_dict(state, strict=False)
    assert [source["used"] for source in resumed.state_dict()["sources"]] == [5, 5]


def test_new_workers_run_the_code_that_the_server_started_with(servers):
    server, folder, _ = servers
    before = [loader(server, name).batch_at(0) for name in ("source", "map")]
    (folder / "mine.py").write_text(edited(CODE).replace('"tag": 1', '"tag": 2'))
    for worker in get(server, "/memory").json()["workers"]:
        os.kill(worker["pid"], signal.SIGKILL)
    np.testing.assert_equal([loader(server, n).batch_at(0) for n in ("source", "map")], before)


def test_set_epoch_is_called_before_that_epochs_rows(servers):
    server = servers[0]
    epochs = [loader(server, "epochs").batch_at(0, epoch) for epoch in (3, 0, 3)]
    assert [set(batch["epoch"]) for batch in epochs] == [{3}, {0}, {3}]
    assert list(epochs[0]["id"]) == list(epochs[2]["id"]) != list(epochs[1]["id"])
    mixture = Mixture([(Dataset(server.address, "epochs"), 1)], rows_per_epoch=100)
    batch = Loader(mixture, 100, collate_fn=Arrays()).batch_at(0)
    assert list(batch["epoch"]) == [0] * 40 + [1] * 40 + [2] * 20
    with pytest.raises(BatchwireError, match="depend on earlier calls"):
        Dataset(server.address, "cumulative", timeout=120)


def test_a_crash_in_the_sample_names_its_row(servers):
    with pytest.raises(
        BatchwireError, match=r"Row 7 \(ids.parquet, row 7\): the map mine:crashes crashed"
    ):
        loader(servers[0], "crashes")


def noise(loader):
    return {i: n for batch in loader for i, n in zip(batch["id"], batch["noise"], strict=True)}


@pytest.mark.parametrize(
    ("name", "options", "varies"),
    [
        ("draws", {"shuffle": True}, True),
        ("draws", {}, False),
        ("draws_if_told", {"shuffle": True}, False),
        ("batch_draws", {"shuffle": True}, True),
        ("batch_draws", {}, False),
        ("batch_draws_if_told", {"augment": True}, True),
        ("in_workers", {"augment": True}, True),
    ],
)
def test_draws_are_reproducible_and_vary_in_training(servers, name, options, varies):
    first, second = map(noise, [loader(servers[0], name, **options)] * 2)
    assert len({*first.values(), *second.values()}) == ROWS * (1 + varies)
    assert noise(loader(servers[0], name, 7, **options)) == first


def test_draws_on_threads_that_the_sample_missed_are_refused(servers):
    with pytest.raises(BatchwireError, match=r"global random generator.*transform_processes"):
        loader(servers[0], "draws_late", 1).batch_at(0)


@pytest.mark.parametrize(
    ("name", "warning"),
    [("unseeded", "made twice"), ("centred", "share their call"), ("skipping", "1 malformed row")],
)
def test_the_trainer_is_told(servers, caplog, name, warning):
    loader(servers[0], name)
    assert [record.name for record in caplog.records if warning in record.message] == ["batchwire"]


def test_local_tells_one_lambda_or_its_values_from_another():
    @functools.cache
    def total(last):
        """Pickle alone would send a cached function by its name, which no worker can import."""
        return last and last + total(last - 1)

    def scaled(factor):
        return lambda row: {"x": row["x"] * total(factor)}

    @contextlib.contextmanager
    def local(function):
        with batchwire_service.local({"x": np.arange(ROWS)}, map=function) as server:
            yield loader(server, None, 10)

    with local(scaled(2)) as first:
        assert first.dataset[2]["x"] == 6
        state = after_a_step(first)
    with local(scaled(2)) as same:
        same.load_state_dict(state)
    with local(scaled(3)) as other, pytest.raises(BatchwireError, match="map gives other rows"):
        other.load_state_dict(state)
