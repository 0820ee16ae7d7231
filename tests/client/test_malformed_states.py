"""A state either loads and works, or is refused by the name of a key and changes nothing."""

import copy
import random
from decimal import Decimal
from itertools import islice
from types import MappingProxyType

import numpy as np
import pytest
import torch

from batchwire import BatchwireError, Loader, Mixture
from support.rows import ids

MISSING = object()
NUMBERS = [-1, 0, 1, 7, 2**31, 2**55, 2**62, 2**63 - 1, 2**63, 2**64, 10**5000, -(10**5000)]
OTHERS = [None, True, 1.0, float("nan"), float("inf"), 1j, Decimal("sNaN"), "", "1", b"1", object()]
ARRAYS = [np.arange(3), np.array([]), np.array(["a", "b"]), np.zeros((2, 2)), np.uint64(2**63)]
TENSORS = [torch.arange(3), torch.tensor(1.5), torch.empty((), dtype=torch.int64, device="meta")]


@pytest.fixture(params=["dataset", "mixture"])
def data(request, counting):
    return counting[100] if request.param == "dataset" else mixture(counting)


def mixture(counting, **options):
    return Mixture([(counting[100], 2), (counting[23], 1), (counting[5], 0)], **options)


def arbitrary(rng, depth=2):
    kind = rng.randrange(6 if depth else 4)
    if kind < 4:
        return rng.choice([NUMBERS, OTHERS, ARRAYS, TENSORS][kind])
    values = [arbitrary(rng, depth - 1) for _ in range(rng.randrange(4))]
    keys = [1, None, (), "shuffle", "used", 10**5000]
    return values if kind == 4 else {rng.choice(keys): value for value in values}


def paths(value, path=()):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield (*path, key)
            yield from paths(value[key], (*path, key))


def changed(state, path, value):
    state = holder = copy.deepcopy(state)
    for key in path[:-1]:
        holder = holder[key]
    if value is MISSING:
        del holder[path[-1]]
    else:
        holder[path[-1]] = value
    return state


def test_any_value_at_any_key(data):
    rng, loader = random.Random(0), Loader(data, 4, shuffle=True, seed=3)
    loader.set_epoch(2, step=5)
    good = loader.state_dict()
    expected = ids(islice(loader, 1))
    for path in paths(good):
        names = [key for key in path if isinstance(key, str)]
        if names == ["sources"]:
            names += good["sources"][0]
        for value in [MISSING, {1: 2}, *NUMBERS, *(arbitrary(rng) for _ in range(25))]:
            loader.load_state_dict(good)
            try:
                loader.load_state_dict(changed(good, path, value))
            except BatchwireError as error:
                refusal = str(error)
            else:
                assert_works(loader)
                continue
            assert any(name in refusal for name in names), (path, refusal)
            assert loader.state_dict() == good
    loader.load_state_dict(good)
    assert ids(islice(loader, 1)) == expected


def assert_works(loader):
    state = loader.state_dict()
    if any(source["used"] == 2**62 and source["weight"] for source in state.get("sources", [])):
        return  # That source has given the last row that a server can count.
    assert len(ids(islice(loader, 1))) == 4


def test_a_refusal_does_not_disturb_the_pass(data):
    loader, seen = Loader(data, 16, shuffle=True), []
    for batch in loader:
        seen += batch["id"].tolist()
        for change in ({"selection": {1: 2}}, {"fingerprint": np.arange(3)}, {"epoch": 2**63}):
            with pytest.raises(BatchwireError, match=next(iter(change))):
                loader.load_state_dict(loader.state_dict() | change)
        with pytest.raises(BatchwireError, match="epoch"):
            loader.set_epoch(10**5000)
    assert seen == ids(Loader(data, 16, shuffle=True))


@pytest.mark.parametrize("epoch", [2**62, (2**63 - 1) // 128, 2**56 - 2])
def test_an_epoch_that_a_mixture_cannot_count_to(counting, epoch):
    loader = Loader(mixture(counting), 4)
    before = loader.state_dict()
    for use in (loader.set_epoch, lambda epoch: loader.batch_at(0, epoch)):
        with pytest.raises(BatchwireError, match="epoch"):
            use(epoch)
    with pytest.raises(BatchwireError, match="epoch"):
        loader.load_state_dict(before | {"epoch": 2**62})
    assert loader.state_dict() == before


def test_huge_epochs_that_can_be_counted_work(counting):
    endless = mixture(counting, rows_per_epoch=2**62)
    for data, epoch in ((counting[100], 2**63 - 1), (mixture(counting), 2**55), (endless, 0)):
        loader, other = Loader(data, 4, shuffle=True), Loader(data, 4, shuffle=True)
        loader.set_epoch(epoch)
        other.load_state_dict(loader.state_dict())
        assert ids(islice(other, 1)) == ids([loader.batch_at(0)])


def test_values_that_a_checkpoint_has_turned_into_arrays_load(data):
    loader = Loader(data, 4, shuffle=True)
    good = loader.state_dict() | {"seed": 9}
    turned = {
        "fingerprint": np.array([good["fingerprint"]]),
        "selection": good["selection"] | {"shuffle": torch.tensor(True), "split": None},
        "seed": np.int64(9),
        "epoch": torch.tensor(0),
        7: "unknown keys are ignored",
    }
    loader.load_state_dict(MappingProxyType(good | turned))
    assert loader.state_dict() == good
