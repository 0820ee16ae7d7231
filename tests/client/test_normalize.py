"""`normalize` on floats, and on NumPy arrays. Warnings are errors here unless a test awaits one."""

import numpy as np
import pyarrow as pa
import pytest
import torch
from torch.overrides import TorchFunctionMode

import batchwire_service
from batchwire import Arrays, Dataset, Loader, Tensors
from batchwire._device.normalize import Normalize

HALVES = {"image": (0.5, 0.5)}
PIXELS = np.random.default_rng(0).integers(256, size=(40, 3, 8, 8), dtype=np.uint8)
BYTES = pa.schema({"image": pa.fixed_shape_tensor(pa.uint8(), [3, 8, 8]), "depth": pa.float32()})
UNSCALED = r"normalize\['image'\].*divide it by 255 in collate_fn"


@pytest.fixture(scope="module")
def images():
    with batchwire_service.local({"image": PIXELS}) as server:
        yield Dataset(server.address)


@pytest.mark.parametrize(
    "collate_fn",
    [
        lambda batch: {"image": Tensors()(batch)["image"].float()},
        lambda batch: {"image": Tensors()(batch)["image"].half() * 0.7 + 0.1},
        Tensors(dtypes={"image": "bfloat16"}),
        Arrays(dtypes={"image": "float16"}),
    ],
    ids=["cast", "blended", "dtypes", "NumPy"],
)
def test_floats_made_from_uint8_warn_once(images, collate_fn):
    loader = Loader(images, 4, collate_fn=collate_fn, normalize=HALVES)
    with pytest.warns(UserWarning, match=UNSCALED) as warned:
        assert [len(list(loader)) for _ in range(2)] == [10, 10]
    assert len(warned) == 1


@pytest.mark.parametrize(
    ("change", "moments"),
    [(lambda x: x, (0.5, 0.5)), (lambda x: x / 255, (0.5, 0.5)), (lambda x: x * 1.0, (127.5,) * 2)],
)
def test_each_remedy_gives_the_right_values_and_no_warning(images, change, moments):
    def collate(batch):
        return {"image": change(Tensors()(batch)["image"])}

    batches = Loader(images, 4, collate_fn=collate, normalize={"image": moments})
    found = torch.cat([batch["image"] for batch in batches])
    torch.testing.assert_close(found, torch.from_numpy(PIXELS) / 127.5 - 1)


@pytest.mark.parametrize("kind", [pa.binary(), pa.struct({"bytes": pa.large_binary()})], ids=str)
def test_pixels_that_collate_fn_decoded_and_put_in_a_tuple_warn(kind):
    normalize = Normalize({"0": (0.5, 0.5)}, pa.schema({"file": kind}))
    with pytest.warns(UserWarning, match=r"normalize\['0'\]"):
        normalize((torch.from_numpy(PIXELS).float(), None))


def test_a_black_first_batch_does_not_hide_them():
    normalize = Normalize(HALVES, BYTES)
    normalize({"image": torch.zeros(2, 3)})
    with pytest.warns(UserWarning, match=UNSCALED):
        normalize({"image": torch.from_numpy(PIXELS).float()})


@pytest.mark.parametrize(
    ("key", "schema", "value"),
    [
        ("depth", BYTES, torch.linspace(0, 255, 256)),
        ("renamed", pa.schema({"x": pa.list_(pa.float32())}), torch.linspace(0, 255, 256)),
        ("renamed", BYTES, torch.linspace(0, 5000, 256)),
        ("image", BYTES, torch.linspace(-3, 3, 256)),
        ("image", BYTES, torch.tensor([100.0] + [0.5] * 9999)),
        ("image", BYTES, torch.tensor([torch.nan, torch.inf])),
        ("image", BYTES, np.array([1e300])),
        ("image", BYTES, np.zeros((0, 3))),
        ("image", BYTES, torch.ones(3, device="meta")),
    ],
)
def test_other_floats_do_not_warn(key, schema, value):
    assert Normalize({key: (0.5, 1)}, schema)({key: value})[key].dtype == value.dtype


def test_values_are_read_only_in_the_first_steps():
    class Reads(TorchFunctionMode):
        def __torch_function__(self, function, _, args=(), kwargs=None):
            if function.__name__ in ("__float__", "__bool__", "item", "tolist", "cpu", "numpy"):
                steps.append(step)
            return function(*args, **kwargs or {})

    normalize, steps = Normalize(HALVES, BYTES), []
    with Reads():
        for step in range(10):
            normalize({"image": torch.full((2, 3), step / 10)})
    assert steps == [0, 1, 2]


def test_arrays_need_no_device_and_keep_their_memory_order():
    class Old(np.ndarray):
        """As in NumPy 1.26."""

        @property
        def device(self):
            raise AttributeError("device")

    pixels = PIXELS.reshape(40, 8, 8, 3).transpose(0, 3, 1, 2).view(Old)
    found = Normalize({"image": ([0.5] * 3, 0.5)}, BYTES)({"image": pixels})["image"]
    assert np.allclose(found, pixels / 127.5 - 1, atol=1e-6)
    assert found.transpose(0, 2, 3, 1).flags.c_contiguous
