import dataclasses
from collections import OrderedDict, UserDict, defaultdict, namedtuple
from types import MappingProxyType

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

from batchwire import BatchwireError, send_to_device

Pair = namedtuple("Pair", "x y")
ONE = torch.ones(1)


@dataclasses.dataclass(frozen=True, slots=True)
class Sample:
    x: object
    y: object = dataclasses.field(init=False, default=ONE)


class Items(list):
    pass


@pytest.mark.parametrize(
    ("data", "get"),
    [
        (ONE, lambda data: data),
        ({"x": [(ONE,)]}, lambda data: data["x"][0][0]),
        (Items([ONE]), lambda data: data[0]),
        (Pair(None, ONE), lambda data: data.y),
        (Sample(None), lambda data: data.y),
        (OrderedDict(x=ONE), lambda data: data["x"]),
        (defaultdict(list, x=ONE), lambda data: data["x"]),
        (UserDict(x=ONE), lambda data: data["x"]),
        (MappingProxyType({"x": ONE}), lambda data: data["x"]),
        (pack_sequence([ONE]), lambda data: data.data),
    ],
)
@pytest.mark.parametrize("non_blocking", [False, True])
def test_types_are_kept_and_the_original_is_untouched(data, get, non_blocking):
    moved = send_to_device(data, "meta", non_blocking)
    assert type(moved) is type(data)
    assert (get(moved).device.type, get(data).device.type) == ("meta", "cpu")


def test_other_values_pass_through():
    values = [None, "text", b"bytes", 3, np.ones(2), {1}, Sample, torch.nn.Linear]
    assert all(a is b for a, b in zip(send_to_device(values, "meta"), values, strict=True))
    assert send_to_device(defaultdict(list), "meta").default_factory is list


@pytest.mark.parametrize("skip_keys", ["y", ["y", "z"]])
def test_skip_keys_apply_at_every_depth(skip_keys):
    data = {"y": ONE, "yy": ONE, "in": [{"y": [ONE]}, Pair(ONE, ONE), Sample(ONE)]}
    moved = send_to_device(data, "meta", skip_keys=skip_keys)
    inner, pair, sample = moved["in"]
    assert all(tensor is ONE for tensor in (moved["y"], inner["y"][0], pair.y, sample.y))
    assert all(tensor.is_meta for tensor in (moved["yy"], pair.x, sample.x))


def test_non_blocking_reaches_objects_that_take_it():
    class Takes:
        def to(self, device, non_blocking=False):
            return non_blocking

    class Lacks:
        def to(self, device):
            return device.type

    class Broken:
        def to(self, device, non_blocking=False):
            raise TypeError("mine")

    assert send_to_device([Takes(), Lacks()], "meta", non_blocking=True) == [True, "meta"]
    with pytest.raises(TypeError, match="mine"):
        send_to_device(Broken(), "meta", non_blocking=True)


def test_a_wrong_device_is_named():
    with pytest.raises(BatchwireError, match="not 'gpu'"):
        send_to_device(ONE, "gpu")
