"""How the peers make tensors, and how any contender's rows are recognised."""

import functools
import math
import random
import warnings

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import simplejpeg
import torch
from PIL import Image

from workloads import SIDE

try:
    import cv2
except ImportError:  # `make bench` installs it. The GPU job does without.
    cv2 = None
else:
    cv2.setNumThreads(0)  # The loaders have their own workers.

_IMAGE = (3, SIDE, SIDE), torch.uint8

# The peers are spared the copy that would make their tensors writable and independent.
warnings.filterwarnings("ignore", "The given NumPy array is not writable")


def augmented(files, exact=False):
    """Makes every peer's batch of JPEG files. simplejpeg decodes, and OpenCV resizes and flips.

    These are the fastest packages that were tried. They do less than batchwire in four ways, of
    which `exact` takes back the first two:

    - The inverse DCT is the fast, approximate one.
    - Chroma is repeated, not interpolated.
    - The bilinear filter does not antialias.
    - The batch is a [N, C, H, W] view of [N, H, W, C] memory, so it is not contiguous.

    Scaled decoding is left out. No crop of these photographs is large enough to be halved, and
    the other scales are slower than a full decode.
    """
    batch = np.empty((len(files), SIDE, SIDE, 3), np.uint8)
    for file, image in zip(files, batch, strict=True):
        pixels = simplejpeg.decode_jpeg(file, fastdct=not exact, fastupsample=not exact)
        crop, flip = _random_crop(pixels), random.random() < 0.5
        if cv2 is None:
            crop = Image.fromarray(crop[:, ::-1] if flip else crop)
            image[:] = crop.resize((SIDE, SIDE), Image.Resampling.BILINEAR)
        else:
            cv2.resize(crop, (SIDE, SIDE), image, interpolation=cv2.INTER_LINEAR)
            if flip:
                cv2.flip(image, 1, image)
    return torch.from_numpy(batch.transpose(0, 3, 1, 2))


def _random_crop(pixels):
    height, width, _ = pixels.shape
    for _ in range(10):
        area = width * height * random.uniform(0.08, 1)
        ratio = math.exp(random.uniform(math.log(3 / 4), math.log(4 / 3)))
        w, h = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if w <= width and h <= height:
            left, top = random.randint(0, width - w), random.randint(0, height - h)
            return pixels[top : top + h, left : left + w]
    return pixels


def padded(name, values, lengths):
    mask = np.arange(lengths.max()) < lengths[:, None]
    rectangle = np.zeros(mask.shape, values.dtype)
    rectangle[mask] = values
    return {name: torch.from_numpy(rectangle), f"{name}_mask": torch.from_numpy(mask)}


def from_arrow(table):
    batch = {}
    for name, array in zip(table.column_names, table.columns, strict=True):
        if isinstance(array, pa.ChunkedArray):
            array = array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
        if isinstance(array, pa.FixedShapeTensorArray):
            batch[name] = torch.from_numpy(array.to_numpy_ndarray())
        elif isinstance(array, pa.FixedSizeListArray):
            batch[name] = torch.from_numpy(array.flatten().to_numpy().reshape(len(array), -1))
        elif isinstance(array, pa.ListArray):
            batch |= padded(name, array.flatten().to_numpy(), np.diff(array.offsets))
        elif isinstance(array, pa.BinaryArray):
            batch[name] = augmented([np.frombuffer(file.as_buffer(), np.uint8) for file in array])
        else:
            batch[name] = torch.from_numpy(array.to_numpy())
    return batch


def record_type(workload):
    """The NumPy type of a whole row, for a workload whose rows have a fixed size."""
    return _record_type(pq.read_schema(workload.parquet()))


def _record_type(schema):
    def layout(kind):
        if isinstance(kind, pa.FixedShapeTensorType):
            return kind.value_type.to_pandas_dtype(), tuple(kind.shape)
        if isinstance(kind, pa.FixedSizeListType):
            return kind.value_type.to_pandas_dtype(), (kind.list_size,)
        return kind.to_pandas_dtype(), ()

    return np.dtype([(field.name, *layout(field.type)) for field in schema])


def to_records(table):
    """As [rows, bytes], with the columns of each row side by side."""
    records = np.empty(len(table), _record_type(table.schema))
    for name, column in from_arrow(table).items():
        records[name] = column.numpy()
    return records.view(np.uint8).reshape(len(table), -1)


def from_records(record, rows):
    """Each column is a strided view of `rows`: the copy that makes it contiguous is spared."""
    records = rows.view(record)[:, 0]
    return {name: torch.from_numpy(records[name]) for name in record.names}


def unflattened(batch):
    """`datasets` holds pixels as flat lists."""
    return batch | {"image": batch["image"].view(-1, *_IMAGE[0])} if "image" in batch else batch


def check_form(batch):
    """What the hashes do not cover. No real token is 0."""
    if "image" in batch and (batch["image"].shape[1:], batch["image"].dtype) != _IMAGE:
        raise ValueError("The images have the wrong shape or type.")
    if "input_ids_mask" in batch and not batch["input_ids_mask"].equal(batch["input_ids"] != 0):
        raise ValueError("The mask is wrong.")


def row_hashes(batch, names):
    """Of each row's bytes in these columns. Padding with zeros does not change it."""
    total = 0
    for index, name in enumerate(names):
        words = batch[name].contiguous().numpy().reshape(len(batch[name]), -1).view(np.uint32)
        total = total + np.einsum("ij,j->i", words, _factors(index)[: words.shape[1]])
    return total


@functools.cache
def _factors(column):
    return np.random.default_rng(column).integers(2**63, size=2**16, dtype=np.uint64) * 2 + 1
