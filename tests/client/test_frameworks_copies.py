"""A loader that is copied, pickled or put inside a torch DataLoader."""

import copy
import multiprocessing
import pickle
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

import batchwire
from support.processes import succeed
from support.rows import ids

COPIERS = [copy.copy, copy.deepcopy, lambda loader: pickle.loads(pickle.dumps(loader))]


class Wrapper(torch.utils.data.IterableDataset):
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        return iter(self.loader)


def shuffled(dataset, **options):
    return batchwire.Loader(dataset, 10, shuffle=True, seed=3, device="cpu", **options)


@pytest.mark.parametrize("copier", COPIERS, ids=["copy", "deepcopy", "pickle"])
@pytest.mark.parametrize("taken", [0, 4, 10])
def test_a_copy_goes_on_from_the_same_position_by_itself(counting, copier, taken):
    reference = shuffled(counting[100])
    first, second = ids(reference), ids(reference)
    with shuffled(counting[100]) as loader:
        batches = iter(loader)
        for _ in range(taken):
            next(batches)
        other = copier(loader)
        assert other.state_dict() == loader.state_dict()
        assert ids(other) == (first[10 * taken :] or second)
        assert ids(batches) == first[10 * taken :]


def test_a_copy_keeps_the_epoch_that_was_named(counting):
    loader = shuffled(counting[100])
    loader.set_epoch(5, step=2)
    assert ids(copy.deepcopy(loader)) == ids(loader)


def test_a_spawned_process_goes_on_from_the_same_position(counting):
    batches = iter(loader := shuffled(counting[100], collate_fn=batchwire.Arrays()))
    next(batches)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        there = pool.submit(ids, loader).result(120)
    assert len(there) == 90
    assert there == ids(batches)


@pytest.mark.parametrize("options", [{}, {"batch_size": None}, {"shuffle": True}])
def test_a_dataloader_around_a_loader_says_what_to_do(counting, options):
    with pytest.raises(batchwire.BatchwireError, match="Iterate it directly"):
        list(torch.utils.data.DataLoader(shuffled(counting[100]), **options))


def test_an_iterable_dataset_without_workers_gives_every_row_once(counting):
    wrapped = torch.utils.data.DataLoader(Wrapper(shuffled(counting[100])), batch_size=None)
    reference = shuffled(counting[100])
    assert [ids(wrapped), ids(wrapped)] == [ids(reference), ids(reference)]


WORKERS = """
import sys, torch, batchwire

class Wrapper(torch.utils.data.IterableDataset):
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        return iter(self.loader)

if __name__ == "__main__":
    loader = batchwire.Loader(batchwire.Dataset(sys.argv[1], "n100"), 10, device="cpu")
    batches = iter(loader)
    next(batches)
    for dataset in loader, Wrapper(loader):
        options = {"num_workers": 1, "multiprocessing_context": "fork"}
        try:
            print(next(iter(torch.utils.data.DataLoader(dataset, batch_size=None, **options))))
        except batchwire.BatchwireError as error:
            print(str(error).strip().splitlines()[-1])
    print([row for batch in batches for row in batch["id"].tolist()])
"""


def test_a_spawned_dataloader_worker_says_what_to_do_and_leaves_the_loader_working(counting):
    batches = iter(loader := batchwire.Loader(counting[100], 10, device="cpu"))
    next(batches)
    options = {"batch_size": None, "num_workers": 1, "multiprocessing_context": "spawn"}
    with pytest.raises(batchwire.BatchwireError, match="Iterate it directly"):
        next(iter(torch.utils.data.DataLoader(Wrapper(loader), **options)))
    assert ids(batches) == list(range(10, 100))


def test_forked_dataloader_workers_say_what_to_do_and_leave_the_loader_working(server):
    direct, wrapped, rest = succeed(sys.executable, "-c", WORKERS, server.address).splitlines()
    assert "Iterate it directly" in direct
    assert "Iterate it directly" in wrapped
    assert rest == str(list(range(10, 100)))
