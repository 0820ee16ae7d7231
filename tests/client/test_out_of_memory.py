"""`find_executable_batch_size` and `rewind`."""

import weakref

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from batchwire import BatchwireError, Loader, find_executable_batch_size
from support.rows import ids


def fits_in(limit, tried, fail=None):
    def train(batch_size, extra=None):
        tried.append(batch_size)
        if batch_size > limit:
            (fail or raising(torch.OutOfMemoryError("full")))()
        return batch_size, extra

    return train


def raising(error):
    def fail():
        raise error

    return fail


def test_it_multiplies_by_nine_tenths_until_it_fits():
    tried = []
    assert find_executable_batch_size(fits_in(100, tried))(extra="x") == (92, "x")
    assert tried == [128, 115, 103, 92]


def test_with_arguments_and_on_a_method():
    class Job:
        @find_executable_batch_size(starting_batch_size=64, reduce_batch_size_fn=lambda n: n // 2)
        def train(self, batch_size, extra):
            """Mine."""
            return fits_in(20, [])(batch_size, extra)

    assert Job().train("x") == (16, "x")
    assert Job.train.__doc__ == "Mine."


@pytest.mark.parametrize(
    "fail",
    [
        lambda: torch.empty(2**60, dtype=torch.uint8),
        lambda: np.empty(2**60, np.uint8),
        raising(RuntimeError("MPS backend out of memory (MPS allocated: 17 GB)")),
        raising(RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate")),
        raising(RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED")),
        raising(RuntimeError("CUDA driver error: out of memory")),
        raising(RuntimeError("Triton Error [CUDA]: out of memory")),
        raising(RuntimeError("cuFFT error: CUFFT_ALLOC_FAILED")),
        raising(RuntimeError("Native API returns: 39 (UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY)")),
    ],
)
def test_every_kind_of_out_of_memory_is_retried(fail):
    assert find_executable_batch_size(fits_in(9, [], fail), 10)()[0] == 9


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("shapes differ"),
        ValueError("CUDA out of memory"),
        RuntimeError("CUDNN_STATUS_NOT_SUPPORTED"),
        RuntimeError("CUDA error: an illegal memory access was encountered"),
        RuntimeError("out of resource: shared memory, Required: 131072, Hardware limit: 65536"),
    ],
)
def test_no_other_error_is(error):
    tried = []
    with pytest.raises(type(error)) as caught:
        find_executable_batch_size(fits_in(0, tried, raising(error)))()
    assert (caught.value, tried) == (error, [128])


def test_tensors_and_caches_are_freed_between_tries(monkeypatch):
    held, alive_when_emptied = [], []
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: alive_when_emptied.append(held[0]()))

    @find_executable_batch_size
    def train(batch_size):
        cycle = [torch.ones(1)]
        cycle.append(cycle)
        held.append(weakref.ref(cycle[0]))
        return fits_in(120, [])(batch_size)

    train()
    assert alive_when_emptied == [None]


@pytest.mark.parametrize(
    ("reduce", "message"), [(None, "zero"), (lambda n: n, "smaller"), (lambda n: n / 2, "integer")]
)
def test_a_search_that_cannot_go_on_says_why(reduce, message):
    with pytest.raises(BatchwireError, match=message):
        find_executable_batch_size(fits_in(0, []), 3, reduce)()


def test_passing_the_batch_size_is_refused():
    train = find_executable_batch_size(fits_in(1000, []))
    for arguments, keywords in (((64, "x"), {}), ((), {"batch_size": 64})):
        with pytest.raises(BatchwireError, match="leave that out"):
            train(*arguments, **keywords)


@settings(max_examples=15)
@given(st.integers(1, 3), st.dictionaries(st.integers(0, 8), st.none() | st.integers(1, 9)))
def test_rewinding_inside_the_loop_loses_and_repeats_nothing(counting, world_size, failures):
    loaders = [
        Loader(counting[23], 5, shuffle=True, rank=r, world_size=world_size)
        for r in range(world_size)
    ]
    trained = []
    for attempt, batches in enumerate(zip(*loaders, strict=True)):
        if attempt in failures:
            for loader in loaders:
                loader.rewind(batch_size=failures[attempt])
        else:
            trained += ids(b for b, each in zip(batches, loaders, strict=True) if not each.repeated)
    assert trained == ids(Loader(counting[23], 23, shuffle=True))
    assert {loader.epoch for loader in loaders} == {0}


def test_the_search_and_rewind_together(counting):
    loader, trained = Loader(counting[100], 32), []

    @find_executable_batch_size(starting_batch_size=32)
    def train(batch_size):
        loader.rewind(batch_size)
        for epoch in range(loader.epoch, 2):
            loader.set_epoch(epoch)
            for batch in loader:
                if len(batch["id"]) > 32 - len(trained) // 10:
                    raise MemoryError
                trained.extend(batch["id"].tolist())

    train()
    assert trained == [*range(100), *range(100)]
    assert loader.batch_size < 16


def test_a_loop_that_ran_to_its_end_has_nothing_to_take_back(counting):
    loader = Loader(counting[5], 2)
    list(loader)
    loader.rewind(batch_size=1)
    assert (loader.epoch, loader.state_dict()["position"]) == (0, 5)


def test_only_one_batch_can_be_taken_back(counting):
    loader = Loader(counting[100], 10)
    with pytest.raises(BatchwireError, match="no batch to take back"):
        loader.rewind()
    batches = iter(loader)
    next(batches), next(batches)
    loader.rewind()
    assert loader.state_dict()["position"] == 10
    with pytest.raises(BatchwireError, match="no batch to take back"):
        loader.rewind()
    assert ids(batches) == list(range(10, 100))
