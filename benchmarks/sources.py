"""Python `Dataset`s that are written for `DataLoader`, served as sources."""

import math
import os
import random
import time
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch
from PIL import Image
from torch.utils.data import DataLoader

from batchwire import Dataset
from harness import TRANSPORTS, heading, in_fresh_process, in_turns, row, serve, shuffled, whole
from workloads import DATA, SIDE, WORKLOADS

SECONDS, SETTLE_SECONDS = 2, 0.5
FOLDER = DATA / "photographs"


class Photographs(torch.utils.data.Dataset):
    """Pillow decodes, crops at random and flips, as torchvision's transforms have it do."""

    def __init__(self, folder, as_float=False):
        self.files, self.as_float = sorted(Path(folder).glob("*.jpg")), as_float

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        image = Image.open(self.files[index]).convert("RGB")
        share = math.sqrt(random.uniform(0.08, 1))
        width, height = (int(size * share) for size in image.size)
        left, top = random.randint(0, image.width - width), random.randint(0, image.height - height)
        image = image.crop((left, top, left + width, top + height))
        image = image.resize((SIDE, SIDE), Image.Resampling.BILINEAR)
        if random.random() < 0.5:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1)
        return pixels.contiguous().float().div_(255) if self.as_float else pixels, index % 10


class Floats(torch.utils.data.Dataset):
    def __init__(self, noise=0.0):
        self.x, self.noise = torch.randn(100_000, 64), noise

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        x = self.x[index]
        return x + self.noise * torch.randn(64) if self.noise else x, index % 10


# Each is a class, its arguments and the batch size.
CASES = {
    "jpeg": (Photographs, [str(FOLDER)], 64),
    "jpeg-float32": (Photographs, [str(FOLDER), True], 64),
    "floats": (Floats, [], 32),
    "floats-1024": (Floats, [], 1024),
    "floats-noise": (Floats, [0.1], 32),
}


def save_photographs():
    """Saves the files of the jpeg workload in `FOLDER`."""
    if not FOLDER.exists():
        (partial := FOLDER.with_suffix(".partial")).mkdir(parents=True, exist_ok=True)
        for index, file in enumerate(pq.read_table(WORKLOADS["jpeg"].parquet())["image"]):
            (partial / f"{index}.jpg").write_bytes(file.as_py())
        partial.rename(FOLDER)


def rate(loader):
    """Rows a second over whole epochs, so that what a loader makes ahead is paid for."""
    rows, began = 0, time.perf_counter()
    while (seconds := time.perf_counter() - began) < SECONDS:
        rows += sum(len(labels) for _, labels in loader)
    time.sleep(SETTLE_SECONDS)
    return rows / seconds


def source_row(name, transports, rounds):
    kind, arguments, batch_size = CASES[name]
    workers = {"num_workers": len(os.sched_getaffinity(0)), "multiprocessing_context": "fork"}
    dataset = kind(*arguments)
    peer = DataLoader(dataset, batch_size, shuffle=True, persistent_workers=True, **workers)
    rate(peer)  # It forks before gRPC starts.
    alone = rate(DataLoader(dataset, batch_size, shuffle=True))
    with serve(f"python:sources:{kind.__name__}", source_args=arguments) as server:
        loaders = [shuffled(Dataset(server.address, transport=t), batch_size) for t in transports]
        rate(loaders[0])
        theirs, *ours = in_turns(rate, (peer, *loaders), rounds, warm_up=0)
    ratios = np.divide(ours, theirs)
    cells = (f"{np.median(each):.2f}x ({min(each):.2f} to {max(each):.2f})" for each in ratios)
    row(name, whole(theirs), *cells, whole(alone))


def sources(cases=tuple(CASES), transports=TRANSPORTS, rounds=5):
    """A Python `Dataset` as a `source`, beside a `DataLoader` with a worker for each core."""
    save_photographs()
    heading("Dataset", "`DataLoader`, rows/s", *transports, "Without workers, rows/s")
    for name in cases:
        in_fresh_process(source_row, name, transports, rounds)
