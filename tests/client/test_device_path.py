"""The real transfer code, on a simulated device."""

import contextlib
import inspect
import itertools
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from batchwire import Arrays, BatchwireError, Loader, Tensors
from batchwire._device import placement, transfer
from batchwire._loader import pipeline
from support.processes import eventually
from support.simulated_device import SimulatedDevice

ROWS = 8
SCHEDULES = {"late": 0, "mixed": 0.5, "eager": 1}
to_tensors = Tensors()


def short_lived(batch):
    """Nothing but the loader refers to what this returns."""
    return {key: value.clone() for key, value in to_tensors(batch).items()}


@pytest.fixture
def attach(monkeypatch):
    """Makes torch's "meta" device stand for a simulated accelerator."""

    def attach(schedule="late"):
        device = SimulatedDevice(SCHEDULES[schedule])
        monkeypatch.setattr(placement, "accelerator", lambda: torch.device("meta"))
        monkeypatch.setattr(placement, "backend_for", lambda _: device)
        return device

    return attach


def train(device, loader, steps=12, error=None):
    """Queues a kernel on each tensor and lets go of it, as a trainer that never synchronises."""
    results = []
    with pytest.raises(error) if error else contextlib.nullcontext():
        for batch in loader:
            device.launch(batch["id"], results)
            device.launch(batch["image"], results)
            del batch
            # Be slower than the network, so that the next batch is always copied ahead.
            eventually(lambda: loader.stats()["buffered_bytes"] > 2**21 or error)
            if loader.stats()["batches"] == steps:
                break
    loader.close()
    device.synchronize()
    return results


def assert_intact(device, results, steps=12):
    assert device.lost_sources == 0
    assert len(results) == 2 * steps
    for step in range(steps):
        expected = np.arange(step * ROWS, (step + 1) * ROWS)
        assert np.array_equal(results[2 * step], expected)
        assert np.array_equal(results[2 * step + 1], np.repeat(expected, 2**14))


def make_loader(wide, **options):
    return Loader(wide, ROWS, prefetch_bytes=2**23, **options)


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("collate_fn", [None, short_lived])
@pytest.mark.parametrize("options", [{}, {"pin_memory": False}, {"non_blocking": False}])
def test_batches_are_intact_up_to_a_break(wide, attach, schedule, collate_fn, options):
    device = attach(schedule)
    assert_intact(device, train(device, make_loader(wide, collate_fn=collate_fn, **options)))
    assert device.pageable_copies == (device.copies if "pin_memory" in options else 0)
    assert device.blocking == {"non_blocking" in options}


@pytest.mark.parametrize(
    ("line", "schedule"),
    [
        ("backend.wait(consumer, copy.event)", "late"),
        ("backend.record_stream(tensor, consumer)", "eager"),
        ("self._held.append((event, sources))", "late"),
        ("self._held[0][0].synchronize()", "late"),
    ],
)
@pytest.mark.parametrize("collate_fn", [None, short_lived])
def test_the_check_fails_without_each_safeguard(
    wide, attach, monkeypatch, line, schedule, collate_fn
):
    source = inspect.getsource(transfer)
    assert source.count(line) == 1
    mutant = types.ModuleType("mutant")
    monkeypatch.setitem(sys.modules, "mutant", mutant)
    exec(source.replace(line, "pass"), vars(mutant))
    monkeypatch.setattr(pipeline, "Transfer", mutant.Transfer)
    device = attach(schedule)
    if line.startswith("backend.wait"):
        # Keeping pace would otherwise finish each copy just before the late kernel that reads it.
        launch = device.launch
        device.launch = lambda *args: (launch(*args), device.compute.record().synchronize())
    results = train(device, make_loader(wide, collate_fn=collate_fn))
    with pytest.raises(AssertionError):
        assert_intact(device, results)


def test_a_kernel_that_runs_at_once_sees_its_batch(wide, attach):
    device = attach("late")
    launch = device.launch
    device.launch = lambda *args: (launch(*args), device.compute.record().synchronize())
    assert_intact(device, train(device, make_loader(wide)))


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_an_error_in_collate_fn_spares_the_batches_before_it(wide, attach, schedule):
    def collate(batch):
        return short_lived(batch) if batch["id"][0].as_py() < 5 * ROWS else 1 / 0

    device = attach(schedule)
    assert_intact(
        device, train(device, make_loader(wide, collate_fn=collate), error=ZeroDivisionError), 5
    )


def test_running_out_of_device_memory_loses_no_batch(wide, attach):
    device, loader = attach(), make_loader(wide)
    device.fail_at_copy = 8
    assert_intact(device, train(device, loader, error=torch.OutOfMemoryError), 3)
    loader.rewind(batch_size=2)
    batch = next(iter(loader))
    device.synchronize()
    assert batch["id"].tolist() == [3 * ROWS, 3 * ROWS + 1]


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_the_device_holds_few_batches_whatever_the_host_prefetches(wide, attach, schedule):
    device = attach(schedule)
    train(device, Loader(wide, ROWS), steps=40)
    assert len(device.blocks) == 3 * 2


def test_the_trainer_does_not_wait_for_the_next_batchs_copy(wide, attach):
    device, loader = attach(), make_loader(wide)
    batches = iter(loader)
    next(batches)
    eventually(lambda: loader.stats()["buffered_bytes"] > 2**21)
    next(batches)
    device.compute.record().synchronize()
    assert device.copies == 3 * 2
    assert device.side.queue


def test_pinning_happens_on_a_thread_bound_to_the_device(wide, attach):
    device = attach()
    make_loader(wide).batch_at(0)
    assert [thread is threading.main_thread() for thread in device.bound] == [False]


@pytest.mark.parametrize("collate_fn", [None, short_lived])
def test_every_call_is_made_with_the_device_selected(wide, attach, collate_fn):
    device = attach()
    loader = make_loader(wide, collate_fn=collate_fn)
    for _ in itertools.islice(loader, 4):
        assert not device.selecting
    batches = iter(loader)
    next(batches)
    with ThreadPoolExecutor() as elsewhere:
        elsewhere.submit(loader.close).result()
    assert device.copies >= 5 * 2
    assert not device.stray_calls


@pytest.mark.parametrize("pin_memory", [True, False])
@pytest.mark.parametrize("normalize", [None, {"image": ([2, 4, 6, 8], 2)}])
def test_channels_last_reaches_the_trainer(wide, attach, pin_memory, normalize):
    def collate(batch):
        pixels = torch.arange(len(batch) * 60).to(torch.uint8)
        return {"image": pixels.view(-1, 3, 5, 4).permute(0, 3, 1, 2)}

    attach("eager")
    loader = make_loader(wide, collate_fn=collate, pin_memory=pin_memory, normalize=normalize)
    image, expected = loader.batch_at(0)["image"], collate(range(ROWS))["image"]
    if normalize:
        expected = (expected - torch.tensor([2.0, 4, 6, 8]).view(4, 1, 1)) / 2
    assert image.is_contiguous(memory_format=torch.channels_last)
    assert image.equal(expected)


def test_auto_does_not_pin_small_batches_and_true_does(counting, attach):
    for pin_memory, pageable in (("auto", 1), (True, 0)):
        device = attach()
        Loader(counting[100], 32, pin_memory=pin_memory).batch_at(0)
        assert device.pageable_copies == pageable


def test_pinned_blocks_count_at_their_rounded_size(wide, attach):
    attach()
    loader = Loader(wide, 5, prefetch_bytes=0)
    batches = iter(loader)
    next(batches)
    assert loader.stats()["pinned_bytes"] >= 8 * 2**16


def test_pinning_for_the_host(wide, attach):
    device = attach()
    assert device.is_pinned(make_loader(wide, device="cpu", pin_memory=True).batch_at(0)["id"])
    assert not device.is_pinned(make_loader(wide, device="cpu").batch_at(0)["id"])
    assert device.copies == 0


def test_skip_keys_stay_on_the_host_at_any_depth(wide, attach):
    device = attach()
    loader = make_loader(wide, collate_fn=lambda b: [{"inner": to_tensors(b)}], skip_keys="id")
    inner = loader.batch_at(0)[0]["inner"]
    assert (device.holds(inner["id"]), device.holds(inner["image"])) == (False, True)


def test_an_object_moves_itself(wide, attach):
    class Graph:
        def to(self, device):
            return f"on {device}"

    attach()
    assert make_loader(wide, collate_fn=lambda _: {"graph": Graph()}).batch_at(0) == {
        "graph": "on meta"
    }


def test_a_device_without_streams_gets_blocking_copies(wide):
    batch = make_loader(wide, device="meta", skip_keys=["id"]).batch_at(0)
    assert (batch["id"].device.type, batch["image"].device.type) == ("cpu", "meta")


def test_pinning_with_no_accelerator_warns_once(counting, monkeypatch):
    monkeypatch.setattr(placement, "accelerator", lambda: None)
    loader = Loader(counting[5], 2, pin_memory=True)
    with pytest.warns(UserWarning, match="no accelerator") as warned:
        assert [len(list(loader)) for _ in range(2)] == [3, 3]
    assert len(warned) == 1


def test_arrays_cannot_go_to_a_device(counting):
    with pytest.raises(BatchwireError, match="Use Tensors"):
        Loader(counting[5], 2, collate_fn=Arrays(), device="meta")
