"""Serve a torch Dataset over an HDF5 file, just as it was written for DataLoader.

    python examples/hdf5.py

On another machine, the same class is `source = "hdf5:Signals"` with `source_args = ["signals.h5"]`.
"""

import random
import tempfile
from pathlib import Path

import h5py
import numpy as np
import torch

import batchwire
import batchwire_service

WINDOW, FREQUENCIES = 64, (3, 7, 12)


class Signals(torch.utils.data.Dataset):
    """A random window of each recording, with some noise. It knows nothing of batchwire."""

    def __init__(self, path):
        self.path, self.file = path, None
        with h5py.File(path) as file:
            self.labels = file["labels"][:]

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        self.file = self.file or h5py.File(self.path)
        start = random.randrange(self.file["signals"].shape[1] - WINDOW)
        window = torch.from_numpy(self.file["signals"][index, start : start + WINDOW])
        return window + 0.3 * torch.randn(WINDOW), int(self.labels[index])


def record(path):
    labels = np.arange(600) % len(FREQUENCIES)
    turns = np.take(FREQUENCIES, labels)[:, None] * np.arange(8 * WINDOW) / WINDOW
    with h5py.File(path, "w") as file:
        file["signals"], file["labels"] = np.sin(2 * np.pi * turns).astype(np.float32), labels


def train(address):
    torch.manual_seed(0)
    loader = batchwire.Loader(batchwire.Dataset(address), 50, shuffle=True, device="cpu")
    weights = torch.zeros(WINDOW // 2 + 1, len(FREQUENCIES), requires_grad=True)
    for epoch in range(2):
        hits = []
        for x, y in loader:
            scores = torch.fft.rfft(x).abs() @ weights
            (gradient,) = torch.autograd.grad(torch.nn.functional.cross_entropy(scores, y), weights)
            weights.data -= 0.01 * gradient
            hits += (scores.argmax(1) == y).tolist()
        print(f"epoch {epoch}: accuracy {sum(hits) / len(hits):.1%}")
    print("The last batch, made again, is the same:", torch.equal(loader.batch_at(11)[0], x))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        record(path := Path(folder, "signals.h5"))
        with batchwire_service.local(Signals(path)) as server:
            train(server.address)
