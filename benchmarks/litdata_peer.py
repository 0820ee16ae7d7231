"""LitData, over the uncompressed chunks of 64 MB that its `optimize` writes.

It shuffles far less than the others. By default it shuffles the chunks, then blocks of 256
neighbouring rows within a chunk, then the rows within a block. So a batch holds neighbours.

LitData decodes every field apart, so each row is stored as one run of bytes. Rows of a fixed size
are the blocks of a `TokensLoader`, which is its fastest reader.
"""

import contextlib
import functools
import itertools
import os

import numpy as np
import pyarrow.parquet as pq
import torch

import tensors
from decoding import augmented
from peers import Epochs

os.environ.update(LITDATA_DISABLE_VERSION_CHECK="1", AWS_EC2_METADATA_DISABLED="true")

LABEL_BYTES = 8


def items(workload, group):
    """What `optimize` stores of a row group."""
    table = pq.ParquetFile(workload.parquet()).read_row_group(group)
    if workload.name == "jpeg":
        for image, label in zip(*table.to_pydict().values(), strict=True):
            yield label.to_bytes(LABEL_BYTES, "little") + image
    elif workload.name == "ragged":
        lists = table[0].combine_chunks()
        values = lists.flatten().to_numpy()
        for start, end in itertools.pairwise(lists.offsets.to_pylist()):
            yield values[start:end].tobytes()
    else:
        yield tensors.to_records(table).reshape(-1)


def collate_photographs(rows):
    labels = [int.from_bytes(row[:LABEL_BYTES], "little") for row in rows]
    images = augmented([memoryview(row)[LABEL_BYTES:] for row in rows])
    return {"image": images, "label": torch.tensor(labels)}


def collate_lists(rows):
    lengths = np.fromiter(map(len, rows), np.int64, len(rows)) // 4
    return tensors.padded("input_ids", np.frombuffer(b"".join(rows), np.int32), lengths)


def collate_records(rows):
    """One tensor, so that a worker has only one to pass on."""
    return torch.from_numpy(np.concatenate(rows).reshape(len(rows), -1))


def write(workload, path, item_loader):
    import litdata

    os.environ["DATA_OPTIMIZER_CACHE_FOLDER"] = str(path.with_suffix(".chunks"))
    os.environ["DATA_OPTIMIZER_DATA_CACHE_FOLDER"] = str(path.with_suffix(".inputs"))
    with contextlib.redirect_stdout(None):
        litdata.optimize(
            functools.partial(items, workload),
            list(range(pq.read_metadata(workload.parquet()).num_row_groups)),
            str(path),
            chunk_bytes="64MB",
            item_loader=item_loader,
            num_workers=2,
            start_method="fork",
            verbose=False,
        )


@contextlib.contextmanager
def loader(workload, folder, threads=0, workers=0):
    import litdata

    path = folder / "data"
    collate = {"jpeg": collate_photographs, "ragged": collate_lists}.get(workload.name)
    record = None if collate else tensors.record_type(workload)
    if not path.exists():
        write(workload, path, None if collate else litdata.TokensLoader())
    item_loader = None if collate else litdata.TokensLoader(record.itemsize)
    batches = litdata.StreamingDataLoader(
        litdata.StreamingDataset(str(path), item_loader=item_loader, shuffle=True),
        batch_size=workload.batch_size,
        collate_fn=collate or collate_records,
        num_workers=threads or workers,
        backend="thread" if threads else "process",
        persistent_workers=bool(threads or workers),
        multiprocessing_context="fork" if workers else None,
    )
    if collate:
        yield batches, None
    else:
        yield Epochs(lambda: (tensors.from_records(record, b.numpy()) for b in batches)), None
