"""Tensors of bfloat16 are the same without ml_dtypes as with it."""

import sys

import numpy as np
import pyarrow as pa
import pytest
import torch

from batchwire import Arrays, BatchwireError, Tensors
from batchwire._convert import bfloat16
from batchwire._device.pinning import pinned_empty
from batchwire_proto import casts
from batchwire_proto.column_stats import ColumnStats
from support.simulated_device import SimulatedDevice

EVERY = np.arange(2**16, dtype=np.uint16)
# Each bfloat16 below the largest, and the float32 values about halfway to the next.
SINGLES = (EVERY[:0x7F7F, None].astype(np.uint32) << 16 | [0, 0x7FFF, 0x8000, 0x8001]).ravel()


def stored(values, nulls=False):
    field = ColumnStats(nulls=nulls, bfloat16=True).attach(pa.field("x", pa.uint16()))
    return pa.record_batch([pa.array(values, pa.uint16())], pa.schema([field]))


@pytest.fixture
def uninstall(monkeypatch):
    def forget():
        casts.bfloat16.cache_clear()
        bfloat16.dtype.cache_clear()

    def uninstall():
        monkeypatch.setitem(sys.modules, "ml_dtypes", None)
        forget()

    yield uninstall
    forget()


@pytest.mark.parametrize(
    ("batch", "options"),
    [
        (stored(EVERY), {}),
        (stored([0x3FC0, None], nulls=True), {}),
        (stored([0x3FC0, 0xC2C8]), {"dtypes": {"x": "float64"}}),
        (stored([0x3FC0, None], nulls=True), {"stack": {"x": ["x", "x"]}}),
        ({"x": SINGLES.astype(np.uint32).view(np.float32)}, {"dtypes": {"x": torch.bfloat16}}),
        ({"x": [[1, None], [-3]]}, {"dtypes": {"x": "bfloat16"}, "fill": {"x": -100}}),
        ({"x": [[np.nan, -np.inf], [0.1]]}, {"dtypes": {"x": "bfloat16"}, "flatten": ["x"]}),
    ],
)
def test_the_bits_are_the_same(uninstall, batch, options):
    batch = pa.record_batch(batch)
    expected = Tensors(**options)(batch)["x"]
    uninstall()
    found = Tensors(**options)(batch)["x"]
    assert found.dtype == expected.dtype
    assert torch.equal(found.view(torch.int16), expected.view(torch.int16))


def test_pinned_memory_and_refusals(uninstall):
    uninstall()
    array, tensor = pinned_empty(SimulatedDevice(0), (2,), bfloat16.dtype())
    array[:] = bfloat16.castable(np.array([1.5, -2]), array.dtype)
    assert (tensor.dtype, tensor.tolist()) == (torch.bfloat16, [1.5, -2])
    with pytest.raises(BatchwireError, match="would change"):
        Tensors(dtypes={"x": "bfloat16"})(pa.record_batch({"x": [1e39]}))
    with pytest.raises(BatchwireError, match="cannot hold"):
        Tensors(dtypes={"x": "bfloat16"}, fill={"x": 257})(pa.record_batch({"x": [1.0]}))
    with pytest.raises(BatchwireError, match="only with ml-dtypes"):
        Arrays()(stored([0x3FC0]))
    assert Arrays(dtypes={"x": "float32"})(stored([0x3FC0]))["x"].tolist() == [1.5]
