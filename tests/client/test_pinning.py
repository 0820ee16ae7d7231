"""The copy that pins what a `collate_fn` made."""

import sys
import warnings

import pytest
import torch

from batchwire._device.pinning import pinned_copy
from support.processes import ROOT, succeed
from support.simulated_device import SimulatedDevice

DTYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.uint16, torch.int32, torch.uint32),
    *(torch.int64, torch.uint64, torch.float8_e4m3fn, torch.float8_e5m2, torch.float16),
    *(torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128),
]
LAYOUTS = {
    "contiguous": lambda x: x,
    "channels_last": lambda x: x.permute(0, 3, 1, 2),
    "channels_last_3d": lambda x: x.view(2, 3, 2, 2, 5).permute(0, 4, 1, 2, 3),
    "cropped channels_last": lambda x: x.permute(0, 3, 1, 2)[:, :, 1:, 1:3],
    "transposed": lambda x: x.view(6, 20).T,
    "every other": lambda x: x[1, :, 1::2, ::2],
    "expanded": lambda x: x[:, :1].expand(2, 7, 4, 5),
    "overlapping": lambda x: x.view(-1).unfold(0, 8, 3),
    "scalar": lambda x: x[1, 2, 3, 4],
    "empty": lambda x: x[:0],
}

COUNT_THREADS = """
import psutil, torch
from batchwire._device.pinning import pinned_copy
from support.simulated_device import SimulatedDevice

torch.set_num_threads(4)
image = torch.empty(64, 3, 224, 224, dtype=torch.bfloat16, memory_format=torch.channels_last)
for copy in (lambda x: pinned_copy(SimulatedDevice(0), (), x), torch.clone):
    before = psutil.Process().num_threads()
    copy(image)
    print(psutil.Process().num_threads() - before)
"""


def pinned(tensor):
    device = SimulatedDevice(0)
    copy = pinned_copy(device, (), tensor)
    assert device.is_pinned(copy)
    return copy


def bits(tensor):
    return torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor).view(-1).view(torch.uint8)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_type_and_layout_keeps_its_bits_and_gets_the_strides_that_to_gives(dtype):
    random = torch.Generator().manual_seed(0)
    top = 2 if dtype is torch.bool else 120
    raw = torch.randint(top, (2, 3, 4, 5 * dtype.itemsize), dtype=torch.uint8, generator=random)
    for name, layout in LAYOUTS.items():
        source = layout(raw.view(dtype))
        copy = pinned(source)
        assert (copy.dtype, copy.shape) == (dtype, source.shape), name
        assert copy.stride() == source.to(copy=True).stride(), name
        assert bits(copy).equal(bits(source)), name


def test_lazy_conjugates_and_negations_keep_their_values():
    conjugate = torch.tensor([1 + 2j, 3 - 4j]).conj()
    assert pinned(conjugate).tolist() == [1 - 2j, 3 + 4j]
    assert pinned(conjugate.imag).tolist() == [-2, 4]


def test_gradients_still_flow():
    weight = torch.ones(2, requires_grad=True)
    pinned(weight * 3).sum().backward()
    assert weight.grad.tolist() == [3, 3]


@pytest.mark.skipif(not hasattr(torch.Tensor, "names"), reason="this torch has no named tensors")
def test_names_are_kept():
    with warnings.catch_warnings(action="ignore"):
        assert pinned(torch.ones(2, names=["row"])).names == ("row",)


def test_a_reused_buffer_can_still_grow():
    buffer = torch.ones(2)
    pinned(buffer)
    assert len(buffer.resize_(1000)) == 1000


def test_the_copy_starts_no_threads_where_torchs_own_does():
    ours, torchs = succeed(sys.executable, "-c", COUNT_THREADS, cwd=ROOT / "tests").split()
    assert int(ours) == 0 < int(torchs)
