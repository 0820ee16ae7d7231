"""What the GPU job measures: two references, `DataLoader`, batchwire and its transfer options."""

import contextlib
import gc
import itertools
import random

import numpy as np
import pyarrow as pa
import torch
from torch.utils.data import DataLoader, Dataset, default_collate

import batchwire
import gpu_loop
from harness import endless
from tensors import augmented
from workloads import SIDE

ROW_BYTES = 3 * SIDE * SIDE
WORKER_SECONDS = 30
MODES = {
    "pinned, overlapped": {"pin_memory": True, "non_blocking": True},
    "pinned, blocking": {"pin_memory": True, "non_blocking": False},
    "pageable, overlapped": {"pin_memory": False, "non_blocking": True},
    "pageable, blocking": {"pin_memory": False, "non_blocking": False},
}


class RandomBatches(Dataset):
    """Whole batches from RAM, in an epoch too long to end. An index always gives the same one."""

    def __init__(self, table, batch_size):
        images = table["image"].combine_chunks()
        self.batch_size, self.labels = batch_size, torch.tensor(table["label"].to_numpy())
        self.files = self.pixels = None
        if isinstance(images, pa.BinaryArray):
            self.files = images.to_pylist()
        else:
            self.pixels = torch.from_numpy(images.to_numpy_ndarray().copy())

    def __len__(self):
        return 2**30

    def __getitem__(self, step):
        rows = np.random.default_rng(step).choice(len(self.labels), self.batch_size, replace=False)
        if self.files:
            random.seed(step)
            images = augmented([self.files[row] for row in rows])
        else:
            # In a worker, this stacks them straight into shared memory.
            images = default_collate([self.pixels[row] for row in rows.tolist()])
        row_ids = torch.from_numpy(rows)
        return {"image": images, "label": self.labels[row_ids], "row_id": row_ids}


class Cases:
    """The cases of one workload. Each gives its figures, as shares of those of `references` too."""

    def __init__(self, table, batch_size, training, seconds):
        self._data = data = RandomBatches(table, batch_size)
        self._training, self._device, self._seconds = training, training.device, seconds
        self._pin = self._device.type == "cuda"
        self._sums = self._copy_rate = self._net_rate = None
        if data.pixels is not None:
            self._sums = torch.cat([gpu_loop.checksums(part) for part in data.pixels.split(64)])

    def references(self):
        """The bus alone, and the net alone on a batch that stays on the device."""
        batch = {key: value.contiguous() for key, value in self._data[0].items()}
        source = torch.empty_like(batch["image"], pin_memory=self._pin).copy_(batch["image"])
        target, resident = torch.empty_like(source, device=self._device), self._send(batch)

        def copy(times):
            for _ in range(times):
                target.copy_(source, non_blocking=True)
            gpu_loop.synchronize(self._device)

        seconds, times = self._seconds / 2, 8
        bursts, _ = gpu_loop.rate(itertools.repeat(times), seconds, self._device, copy)
        self._copy_rate = bursts * times
        self._net_rate, idle = self._training.run(itertools.repeat(resident), seconds, [])
        return {
            "pinned_copy": self._figures(self._copy_rate),
            "training": self._figures(self._net_rate, idle),
        }

    def dataloader(self, workers, trial=False):
        gc.collect()  # A forked worker would abort if it collected a CUDA tensor.
        timeout = WORKER_SECONDS if workers else 0
        options = {"multiprocessing_context": "fork"} if workers else {}
        loader = DataLoader(
            self._data, None, num_workers=workers, pin_memory=self._pin, timeout=timeout, **options
        )
        batches = (self._send(batch) for batch in loader)
        return {"workers": workers} | self._measure(batches, self._data.__getitem__, trial=trial)

    def warm_up(self, address):
        """Keeps the start of the server's workers out of the first transport's figures."""
        with self._loader(address, "auto", "cpu") as loader:
            for _ in gpu_loop.for_seconds(endless(loader), self._seconds):
                pass

    def batchwire(self, address, transport):
        on_host = self._loader(address, "grpc", "cpu")

        def replay(step):
            return on_host.batch_at(step % len(on_host), epoch=step // len(on_host))

        with self._loader(address, transport, self._device) as loader:
            return self._measure(endless(loader), replay, stats=loader.stats)

    def _loader(self, address, transport, device):
        augment = self._data.files is not None
        dataset = batchwire.Dataset(address, row_ids=True, augment=augment, transport=transport)
        return batchwire.Loader(dataset, self._data.batch_size, shuffle=True, device=device)

    def _send(self, batch):
        return {key: value.to(self._device, non_blocking=True) for key, value in batch.items()}

    def _measure(self, batches, replay, trial=False, stats=None):
        summaries, seconds = [], self._seconds

        def read(batch):
            summaries.append(gpu_loop.summary(batch))

        with contextlib.closing(batches):
            trained = self._training.run(batches, seconds / 3 if trial else seconds, summaries)
            result = {"training": self._figures(*trained)}
            if stats:
                result["stats"] = stats()
            if not trial:
                per_second, _ = gpu_loop.rate(batches, seconds / 2, self._device, read)
                result["loading"] = self._figures(per_second)
        checked, wrong = gpu_loop.mismatches(summaries, self._data.labels, self._sums, replay)
        return result | {"rows_checked": checked, "mismatches": wrong}

    def _figures(self, steps_per_second, idle=None):
        rows = steps_per_second * self._data.batch_size
        figures = {"rows_per_second": rows, "bytes_per_second": rows * ROW_BYTES}
        if self._copy_rate:
            figures["share_of_pinned_copy"] = steps_per_second / self._copy_rate
        if idle is not None:
            figures["idle_share"] = idle
        if idle is not None and self._net_rate:
            figures["share_of_net_alone"] = steps_per_second / self._net_rate
        return figures


def transfer_options(address, batch_size, device, seconds):
    """The rate in each of `MODES`. A step does fixed work and reads its result, as for a loss."""
    dataset, weights = batchwire.Dataset(address), torch.randn(1024, 4096, device=device)

    def step(batch):
        (batch["input_ids"].float() @ weights).sum().item()

    rates = {}
    for mode, options in MODES.items():
        loader = batchwire.Loader(dataset, batch_size, shuffle=True, device=device, **options)
        with contextlib.closing(endless(loader)) as batches:
            rates[mode] = batch_size * gpu_loop.rate(batches, seconds, device, step)[0]
    return {"batch_bytes": 4096 * batch_size, "rows_per_second": rates}
