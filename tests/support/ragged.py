"""Rows of tokens with log-normal lengths, and runs that remember each batch that they took."""

import json

import numpy as np
import pyarrow as pa

from batchwire import Loader

from .rows import as_is, ids


def token_rows(count, first=0, mean=3.0, sigma=0.8, longest=200):
    """A table of `id`, from `first` on, and `input_ids`."""
    lengths = (
        np.random.default_rng(first).lognormal(mean, sigma, count).astype(int).clip(1, longest)
    )
    offsets = np.append(0, lengths.cumsum())
    tokens = pa.ListArray.from_arrays(offsets, np.arange(offsets[-1], dtype=np.int32) % 50 + 1)
    return pa.table({"id": first + np.arange(count), "input_ids": tokens})


class Run:
    """The loaders of all ranks, through any number of resumes.

    Attributes:
        taken: By epoch and step, each rank's ids.
        rows: All ids in the order in which they came, without those that only fill a step.
    """

    def __init__(self, data, world_size=1, **options):
        self.taken, self.rows, self.loaders, self._steps = {}, [], [], {}
        self.resume(data, world_size, **options)

    def resume(self, data, world_size=1, **options):
        state = self.state() if self.loaders else None
        self._options = {"collate_fn": as_is, "device": "cpu"} | options
        self.loaders = [self.loader(data, rank, world_size, state) for rank in range(world_size)]
        self._passes = None

    def loader(self, data, rank, world_size, state, **options):
        loader = Loader(data, rank=rank, world_size=world_size, **self._options | options)
        if state:
            loader.load_state_dict(state)
        return loader

    def state(self):
        (state,) = {json.dumps(loader.state_dict()) for loader in self.loaders}
        return json.loads(state)

    def step(self):
        """Takes a step on every rank, in the next epoch if need be, and gives the batches."""
        if not (self._passes and (batches := next(self._passes, None))):
            self._passes = zip(*self.loaders, strict=True)
            batches = next(self._passes)
        epoch = self.loaders[0].epoch
        self._steps[epoch] = step = self._steps.get(epoch, -1) + 1
        assert {loader.step for loader in self.loaders} == {step + 1}
        self.taken[epoch, step] = [ids([batch]) for batch in batches]
        pairs = zip(batches, self.loaders, strict=True)
        self.rows += ids(batch for batch, loader in pairs if not loader.repeated)
        return batches

    def take(self, steps):
        return [self.step() for _ in range(steps)]

    def finish_epoch(self):
        """Takes the steps that are left of the epoch, or all of the next."""
        steps = [self.step()]
        while self.state()["position"] < len(self.loaders[0].dataset):
            steps.append(self.step())
        return steps
