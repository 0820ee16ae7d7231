"""`sampler=` and `batch_sampler=`, against what torch's `DataLoader` does with the same sampler."""

import itertools
import json
import pickle
import random

import numpy as np
import pytest
import torch
from torch.utils import data

from batchwire import BatchwireError, Dataset, Loader, Mixture
from support import corpus
from support.rows import ids, save
from support.shards import addresses, configure, save_files, serve_shards

ROWS = range(23)


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("samplers")
    plain = save_files(folder / "plain", corpus.table(len(ROWS)), 2)
    grouped = save(folder / "grouped/0.parquet", corpus.table(len(ROWS)), row_group_size=4)
    (folder / "plainly.py").write_text(f"rows = [{{'id': i}} for i in {ROWS}]")
    sharded = {"plain": plain, "noisy": {"path": plain, "transform": "user_transforms:noisy"}}
    configure(folder, sharded)
    with serve_shards(folder, ["0/2", "1/2"]) as shards:
        streamed = {"path": grouped, "mode": "stream", "window": 1500}
        configure(folder, sharded | {"streamed": streamed, "source": {"source": "plainly:rows"}})
        with serve_shards(folder, [None, None]) as replicas:
            whole = addresses(replicas)
            yield {"shards": addresses(shards), "replicas": whole, "one": whole[0]}


@pytest.fixture(scope="module")
def dataset(fleet):
    return Dataset(fleet["one"], "plain", columns=["id"])


class Placed:
    """Its state holds its place and an unseeded order. With `lags`, it counts after it yields."""

    def __init__(self, lags=False, seed=0):
        self.lags, self.random, self.order, self.place = lags, random.Random(seed), None, 0

    def __len__(self):
        return len(ROWS)

    def __iter__(self):
        self.order = self.order or self.random.sample(ROWS, len(ROWS))
        while self.place < len(ROWS):
            self.place += not self.lags
            yield self.order[self.place - (not self.lags)]
            self.place += self.lags
        self.order, self.place = None, 0

    def state_dict(self):
        return {"random": self.random.getstate(), "order": self.order, "place": self.place}

    def load_state_dict(self, state):
        self.order, self.place = state["order"], state["place"]
        self.random.setstate((3, tuple(state["random"][1]), None))


class Counted(data.DistributedSampler):
    """As torchdata's: the count is stale until an epoch begins, and a loaded one is used once."""

    count = loaded = 0

    def __iter__(self):
        self.count, self.loaded = self.loaded, 0
        for index in itertools.islice(super().__iter__(), self.count, None):
            self.count += 1
            yield index

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.loaded = state["count"]


class Placeless:
    """Its state is only a generator, which it uses for each index or once for the epoch."""

    def __init__(self, at_once):
        self.at_once, self.random = at_once, np.random.default_rng(0)

    def __len__(self):
        return len(ROWS)

    def __iter__(self):
        if self.at_once:
            return iter(self.random.permutation(ROWS))
        return (self.random.integers(len(ROWS)) for _ in ROWS)

    def state_dict(self):
        return self.random.bit_generator.state

    def load_state_dict(self, state):
        self.random.bit_generator.state = state


class Endless:
    """Its indices depend on `shift`, which the trainer changes."""

    def __init__(self):
        self.place = self.shift = self.drawn = 0

    def __iter__(self):
        while True:
            self.place, self.drawn = self.place + 1, self.drawn + 1
            yield [self.place % 23, self.shift % 23]

    def state_dict(self):
        return {"place": self.place, "shift": self.shift}

    def load_state_dict(self, state):
        vars(self).update(state)


class Unsized:
    """It has no length, and keeps its epoch under a name of its own."""

    turn = 0

    def set_epoch(self, epoch):
        self.turn = epoch

    def __iter__(self):
        return iter(random.Random(self.turn).sample(ROWS, 17))


def seeded():
    return torch.Generator().manual_seed(1)


def by_rank(rank=1, world_size=2, kind=data.DistributedSampler):
    return kind(ROWS, world_size, rank)


def singly(sampler, **options):
    return {"batch_size": 3, "sampler": sampler, **options}


def batched(sampler):
    return {"batch_sampler": data.BatchSampler(sampler, 4, drop_last=False)}


OPTIONS = {
    "sequential": lambda: singly(data.SequentialSampler(ROWS)),
    "random": lambda: singly(data.RandomSampler(ROWS, generator=seeded()), drop_last=True),
    "subset": lambda: singly(data.SubsetRandomSampler(np.arange(5, 17), seeded())),
    "weighted": lambda: batched(data.WeightedRandomSampler(ROWS, 33, generator=seeded())),
    "distributed": lambda: singly(by_rank()),
    "distributed batches": lambda: batched(by_rank(0, 1)),
    "tensor": lambda: singly(torch.tensor([3, -1, 3, 0])),
    "uneven": lambda: {"batch_sampler": [np.arange(9), (4,), torch.tensor([-2, 1]), range(3), {7}]},
    "unsized": lambda: singly(Unsized()),
    "placed": lambda: singly(Placed()),
    "lagging": lambda: batched(Placed(lags=True)),
    "counted": lambda: singly(by_rank(0, 1, Counted)),
    "counted, one batch": lambda: singly(by_rank(0, 1, Counted), batch_size=30),
    "placeless": lambda: singly(Placeless(at_once=False)),
    "placeless permutation": lambda: singly(Placeless(at_once=True)),
}
STATEFUL = ["placed", "lagging", "counted", "placeless", "placeless permutation"]


def lists(batches):
    return [batch["id"].tolist() for batch in batches]


def name_epoch(options, epoch):
    sampler = options.get("sampler", getattr(options.get("batch_sampler"), "sampler", None))
    if hasattr(sampler, "set_epoch"):
        sampler.set_epoch(epoch)


def torchs(options, epochs=(0, 1, 2)):
    """The batches of each epoch, as a `DataLoader` gives them."""
    loader = data.DataLoader(ROWS, **options)
    return [name_epoch(options, epoch) or [b.tolist() for b in loader] for epoch in epochs]


def saved(loader):
    return json.loads(json.dumps(loader.state_dict()))


def resumed(dataset, state, options, strict=True, **more):
    loader = Loader(dataset, **options, **more)
    loader.load_state_dict(state, strict=strict)
    return loader


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_epochs_are_those_of_a_dataloader(dataset, options):
    loader, expected = Loader(dataset, **options()), torchs(options())
    assert [lists(loader) for _ in range(3)] == expected
    if isinstance(loader.sampler, Unsized):
        with pytest.raises(TypeError, match="no len"):
            len(loader)
    else:
        assert len(loader) == len(expected[0])


@pytest.mark.parametrize("name", ["distributed", "distributed batches", "unsized"])
@pytest.mark.parametrize("on_loader", [False, True])
def test_set_epoch_on_the_sampler_or_the_loader(dataset, name, on_loader):
    options, epochs, found = OPTIONS[name](), (5, 5, 0, 2), []
    loader = Loader(dataset, **options)
    for epoch in epochs:
        loader.set_epoch(epoch) if on_loader else name_epoch(options, epoch)
        found.append(lists(loader))
    assert found == torchs(OPTIONS[name](), epochs)


@pytest.mark.parametrize("where", ["shards", "replicas", "streamed", "source"])
def test_every_kind_of_server_gives_the_samplers_rows(fleet, where):
    dataset = Dataset(fleet[where], "plain") if where in fleet else Dataset(fleet["one"], where)
    assert dataset[[22, 0, 12, 0]]["id"].tolist() == [22, 0, 12, 0]
    for options in OPTIONS["random"], OPTIONS["weighted"]:
        loader = Loader(dataset, **options())
        assert [lists(loader) for _ in range(3)] == torchs(options())


@pytest.mark.parametrize(
    ("name", "prefetch_bytes"),
    [(name, 0) for name in ("random", "unsized", *STATEFUL)]
    + [(name, 2**20) for name in ("distributed", "lagging", "counted", "counted, one batch")],
)
def test_a_state_resumes_at_every_position(dataset, name, prefetch_bytes):
    """With no budget the sampler is a few batches ahead, and with one it has ended."""
    options = OPTIONS[name]
    first, second, third = torchs(options())
    loader = Loader(dataset, **options(), prefetch_bytes=prefetch_bytes)
    states = [saved(loader), *(saved(loader) for _ in range(2) for _ in loader)]
    expected = first + second + third
    for done, state in enumerate(states):
        once = resumed(dataset, state, options(), prefetch_bytes=prefetch_bytes)
        twice = resumed(dataset, saved(once), options(), prefetch_bytes=prefetch_bytes)
        found = lists(twice)
        if done % len(first):
            found += lists(twice)
        assert found == expected[done : (-(-done // len(first)) + 1) * len(first)], done


@pytest.mark.parametrize("name", ["weighted", "distributed", "uneven", *STATEFUL])
def test_a_run_that_is_resumed_or_copied_after_every_batch(dataset, name):
    options = OPTIONS[name]
    expected = list(itertools.chain(*torchs(options())[:2]))
    loader = Loader(dataset, **options(), prefetch_bytes=0)
    for step, batch in enumerate(expected):
        assert next(iter(loader))["id"].tolist() == batch
        if step % 3:
            loader = resumed(dataset, saved(loader), options(), prefetch_bytes=0)
        else:
            loader = pickle.loads(pickle.dumps(loader))


@pytest.mark.parametrize("name", ["distributed", "counted"])
@pytest.mark.parametrize("done", [1, 4, None])
def test_a_loop_that_names_epochs_on_the_sampler_resumes(dataset, name, done):
    expected, loader = torchs(OPTIONS[name](), (4, 5)), Loader(dataset, **OPTIONS[name]())
    loader.sampler.set_epoch(4)
    assert saved(loader)["epoch"] == 4
    found = lists(itertools.islice(loader, done))
    loader = resumed(dataset, saved(loader), OPTIONS[name]())
    for epoch in range(loader.epoch, 6):
        loader.sampler.set_epoch(epoch)
        found += lists(loader)
    assert found == expected[0] + expected[1]


@pytest.mark.parametrize("name", ["random", "counted", "placed"])
def test_a_state_from_after_an_epoch_that_was_left(dataset, name):
    loader = Loader(dataset, **OPTIONS[name](), prefetch_bytes=0)
    next(iter(loader))
    loader.set_epoch(1)
    assert lists(resumed(dataset, saved(loader), OPTIONS[name]())) == lists(loader)


def test_an_endless_sampler_that_the_trainer_changes_resumes_through_its_state(dataset):
    def train(loader, steps):
        for batch in itertools.islice(loader, steps):
            loader.batch_sampler.shift += 1
            yield batch["id"].tolist(), saved(loader)

    run = list(train(Loader(dataset, batch_sampler=Endless(), prefetch_bytes=600), 60))
    assert len({batch[1] for batch, _ in run}) > 10
    for done in (1, 2, 3, 40, 41):
        loader = resumed(
            dataset, run[done - 1][1], {"batch_sampler": Endless()}, prefetch_bytes=600
        )
        assert loader.batch_sampler.drawn < 20
        assert list(train(loader, 60 - done)) == run[done:]


@pytest.mark.parametrize("name", ["random", "placed", "counted"])
def test_another_batch_size_and_rewind_keep_the_rows(dataset, name):
    def options(batch_size):
        return OPTIONS[name]() | {"batch_size": batch_size, "drop_last": False}

    loader = Loader(dataset, **options(3), prefetch_bytes=0)
    found = ids(itertools.islice(loader, 2))
    loader = resumed(dataset, saved(loader), options(10), prefetch_bytes=0)
    for step, batch in enumerate(loader):
        if step % 2:
            found += batch["id"].tolist()
        else:
            loader.rewind(4 + step)
    assert [[found], [ids(loader)]] == torchs(options(99), (0, 1))


def test_a_rewound_batch_comes_again_after_set_epoch(dataset):
    loader = Loader(dataset, **OPTIONS["random"]())
    list(itertools.islice(loader, 3))
    loader.rewind()
    loader.set_epoch(0)
    assert lists(loader) == torchs(OPTIONS["random"]())[0][2:]


def test_an_unseeded_sampler_follows_torchs_seed_and_an_iterator_resumes(dataset):
    torch.manual_seed(3)
    expected = list(data.RandomSampler(ROWS))
    torch.manual_seed(3)
    assert ids(Loader(dataset, 5, sampler=data.RandomSampler(ROWS))) == expected
    loader = Loader(dataset, **singly(itertools.cycle(ROWS)))
    next(iter(loader))
    loader = resumed(dataset, saved(loader), singly(itertools.cycle(ROWS)))
    assert ids(itertools.islice(loader, 9)) == [*ROWS[3:], *range(7)]


def test_an_unseeded_sampler_resumes_if_its_state_holds_its_order(dataset):
    loader = Loader(dataset, **singly(Placed(seed=1)))
    next(iter(loader))
    assert lists(resumed(dataset, saved(loader), singly(Placed(seed=2)))) == [
        *torchs(singly(Placed(seed=1)))[0][1:]
    ]


@pytest.mark.parametrize(
    ("before", "after", "reason"),
    [
        (data.RandomSampler(ROWS), data.RandomSampler(ROWS), "unseeded or has changed"),
        (range(20), range(21), "unseeded or has changed"),
        (Placed(), range(23), "unseeded or has changed"),
        (by_rank(), by_rank(1, 3), "world size of 2, not 3"),
        (by_rank(0, 2, Counted), by_rank(1, 2, Counted), "rank 0, not 1"),
        (Counted(range(22), 1, 0), by_rank(0, 1, Counted), "unseeded or has changed"),
    ],
)
def test_a_resume_that_cannot_be_exact_is_refused(dataset, before, after, reason, caplog):
    torch.manual_seed(0)
    loader = Loader(dataset, 3, sampler=before)
    next(iter(loader))
    state, loader = saved(loader), Loader(dataset, 3, sampler=after)
    for _ in range(2):
        with pytest.raises(BatchwireError, match=f"{reason}.*strict=False"):
            loader.load_state_dict(state)
        assert len(ids(loader)) == len(after)
    loader.load_state_dict(state, strict=False)
    assert reason in caplog.text
    loader.set_epoch(0)
    assert not list(loader)
    assert (len(ids(loader)), loader.epoch) == (len(after), 1)


@pytest.mark.parametrize("done", [2, 4])
def test_one_ranks_state_serves_all_if_the_sampler_has_none(dataset, done):
    loader = Loader(dataset, **singly(by_rank(0)))
    list(itertools.islice(loader, done))
    loader = resumed(dataset, saved(loader), singly(by_rank(1)))
    expected = list(itertools.chain(*torchs(singly(by_rank(1)))))[done:]
    assert lists(loader) + lists(loader) == expected[: 6 if done == 2 else 8]


def test_a_state_of_another_kind_is_refused(dataset):
    plain, sampled = Loader(dataset, 3), Loader(dataset, 3, sampler=ROWS)
    for loader, state in (plain, saved(sampled)), (sampled, saved(plain)):
        with pytest.raises(BatchwireError, match="another selection"):
            loader.load_state_dict(state)
    with pytest.raises(BatchwireError, match="as it was saved"):
        sampled.load_state_dict(saved(sampled) | {"sampler": {"rank": 0}})


def failing():
    yield from range(7)
    raise ZeroDivisionError


@pytest.mark.parametrize(
    ("options", "error"),
    [
        (lambda: singly([*range(7), 23]), IndexError),
        (lambda: singly([*range(7), -24, 1]), IndexError),
        (lambda: singly([*range(6), 1.0]), TypeError),
        (lambda: singly([*range(6), [1]]), TypeError),
        (lambda: singly(failing()), ZeroDivisionError),
        (lambda: {"batch_sampler": [[0, 1, 2], [3, 4, 5], [6, 99]]}, IndexError),
        (lambda: {"batch_sampler": [[0, 1, 2], [3, 4, 5], []]}, BatchwireError),
        (lambda: {"batch_sampler": [[0, 1, 2], [3, 4, 5], 6]}, BatchwireError),
    ],
)
def test_an_error_comes_at_its_batch_also_after_a_resume(dataset, options, error):
    batches = iter(loader := Loader(dataset, **options()))
    assert next(batches)["id"].tolist() == [0, 1, 2]
    for rest in (iter(resumed(dataset, saved(loader), options())), batches):
        assert next(rest)["id"].tolist() == [3, 4, 5]
        with pytest.raises(error):
            next(rest)


def test_an_empty_sampler_gives_empty_epochs(dataset):
    for options in (singly([]), {"batch_sampler": []}, singly([1, 2], drop_last=True)):
        loader = Loader(dataset, **options)
        assert (len(loader), list(loader), list(loader), loader.epoch) == (0, [], [], 1)
        assert list(resumed(dataset, saved(loader), options)) == []


def test_whatever_else_decides_the_rows_is_refused(fleet, dataset):
    weighted = Dataset(fleet["one"], "plain", weights="id")
    for source, options, name in (
        (dataset, singly(ROWS, shuffle=True), "shuffle"),
        (dataset, singly(ROWS, group_by_length="input_ids"), "group_by_length"),
        (dataset, {"batch_sampler": [[1]], "batch_size": 2}, "batch_size"),
        (dataset, {"batch_sampler": [[1]], "drop_last": True}, "drop_last"),
        (dataset, {"batch_sampler": [[1]], "sampler": ROWS}, "out sampler"),
        (dataset, singly(3), "iterable"),
        (weighted, singly(ROWS), "weights"),
        (Mixture([(dataset, 1)], rows_per_epoch=9), singly(ROWS), "Mixture"),
    ):
        with pytest.raises(BatchwireError, match=name):
            Loader(source, **options)
    with pytest.raises(BatchwireError, match=r"dataset\[indices\]"):
        Loader(dataset, 3, sampler=ROWS).batch_at(0)


@pytest.mark.parametrize("form", [singly, batched])
def test_seeds_differ_by_place_and_survive_a_resume_and_sharding(fleet, form):
    def collate(batch, seeds):
        return {"server": batch["seed"].to_pylist(), "trainer": seeds.tolist()}

    def loader(where):
        dataset = Dataset(fleet[where], "noisy", augment=True)
        return Loader(dataset, **form([0, 22] * 6), collate_fn=collate, seed=7)

    whole, sharded, later = loader("one"), loader("shards"), loader("shards")
    expected = [*whole, *whole]
    for key in ("server", "trainer"):
        assert len({seed for batch in expected for seed in batch[key]}) == 24
    found = list(itertools.islice(sharded, 2))
    later.load_state_dict(saved(sharded))
    assert [*found, *later, *later] == expected


def test_the_trainer_resumes_a_sampler(dataset, tmp_path):
    transformers = pytest.importorskip("transformers")
    huggingface = pytest.importorskip("batchwire.huggingface")

    class Model(torch.nn.Linear):
        def forward(self, id):
            seen.append(id.tolist())
            return {"loss": self.weight.sum()}

    def train(options, **resume):
        settings = {"max_steps": 10, "save_steps": 4, "report_to": [], "use_cpu": True}
        arguments = transformers.TrainingArguments(tmp_path, **settings)
        loader = Loader(dataset, **options())
        huggingface.Trainer(Model(1, 1), arguments, train_dataset=loader).train(**resume)

    for options in OPTIONS["random"], OPTIONS["unsized"]:
        seen, expected = [], list(itertools.chain(*torchs(options())))[:10]
        train(options)
        train(options, resume_from_checkpoint=tmp_path / "checkpoint-4")
        assert seen == expected + expected[4:]
