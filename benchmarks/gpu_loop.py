"""The training loop of the GPU job: its net, its timing and its checksums."""

import functools
import time

import numpy as np
import torch
from torch import nn

CLASSES, REPLAYED_STEPS = 1000, 12


def synchronize(device):
    torch.get_device_module(device).synchronize()


def for_seconds(items, seconds):
    """At least two items. The time starts at the first, for which workers may have to start."""
    yield next(items)
    deadline = time.perf_counter() + seconds
    yield next(items)
    while time.perf_counter() < deadline:
        yield next(items)


def rate(items, seconds, device, step):
    """Steps a second, and their number. The warm-up also uses up what was made in advance."""
    for length in (seconds / 3, seconds):
        steps, began = 0, time.perf_counter()
        for item in for_seconds(items, length):
            step(item)
            steps += 1
        synchronize(device)
    return steps / (time.perf_counter() - began), steps


def checksums(images):
    """One for each row, which depends on the place of every byte. It cannot overflow."""
    words = images.contiguous().flatten(1).view(torch.int32)
    return (words * _weights(words.shape[1], words.device)).sum(dim=1)


@functools.cache
def _weights(count, device):
    return torch.from_numpy(np.random.default_rng(0).integers(1, 2**15, count)).to(device)


def summary(batch):
    return torch.stack([batch["row_id"], batch["label"], checksums(batch["image"])])


def mismatches(summaries, labels, sums, replay):
    """How many rows had their pixels checked, and how many rows were wrong.

    Args:
        summaries: Those of every step, from the first.
        labels: The label of each row of the data.
        sums: The checksum of each. None if crops are random, and some steps are then made again.
        replay: Makes a step's batch on the host.
    """
    found = torch.stack(summaries).cpu()
    rows = found[:, 0] % len(labels)
    wrong = found[:, 1] != labels[rows]
    if sums is not None:
        return wrong.numel(), int((wrong | (found[:, 2] != sums[rows])).sum())
    steps = np.unique(np.linspace(0, len(found) - 1, REPLAYED_STEPS, dtype=int)).tolist()
    for step in steps:
        wrong[step] |= (found[step] != summary(replay(step))).any(dim=0)
    return len(steps) * wrong.shape[1], int(wrong.sum())


class Training:
    """Trains a net of four convolutions. No step waits for the device, as none reads the loss."""

    def __init__(self, device):
        layers = [nn.Conv2d(3, 32, 4, stride=4)]
        for width in (32, 64, 128):
            layers += [nn.BatchNorm2d(width), nn.ReLU(), nn.Conv2d(width, 2 * width, 3, 2, 1)]
        layers += [nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(256, CLASSES)]
        self._net = nn.Sequential(*layers).to(device, memory_format=torch.channels_last)
        self.device = device

    def run(self, batches, seconds, summaries):
        """Steps a second, and the share of the time that the device spent between steps."""
        marks = []

        def step(batch):
            began = self._mark()
            self._step(batch)
            # Last, so that memory which is reused too early has had time to be overwritten.
            summaries.append(summary(batch))
            marks.append((began, self._mark()))

        per_second, steps = rate(batches, seconds, self.device, step)
        busy = sum(began.elapsed_time(ended) for began, ended in marks[-steps:]) / 1000
        return per_second, 1 - busy * per_second / steps

    def _step(self, batch):
        images = batch["image"].to(torch.float32, memory_format=torch.channels_last)
        logits = self._net(images.div_(127.5).sub_(1))
        loss = nn.functional.cross_entropy(logits, batch["label"] % CLASSES)
        weights = list(self._net.parameters())
        gradients = torch.autograd.grad(loss, weights)
        with torch.no_grad():
            for weight, gradient in zip(weights, gradients, strict=True):
                weight.sub_(gradient, alpha=0.01)

    def _mark(self):
        event = torch.cuda.Event(enable_timing=True) if self.device.type == "cuda" else HostEvent()
        event.record()
        return event


class HostEvent:
    """What a dry run has in place of a `torch.cuda.Event`."""

    def record(self):
        self._milliseconds = 1000 * time.perf_counter()

    def elapsed_time(self, later):
        return later._milliseconds - self._milliseconds
