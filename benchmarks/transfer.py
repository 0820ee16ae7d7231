"""A part of `gpu_job.py`: pinned against pageable, and overlapped against blocking copies."""

import contextlib

import torch

import batchwire
import gpu_loop

MODES = {
    "pinned, overlapped": {"pin_memory": True, "non_blocking": True},
    "pinned, blocking": {"pin_memory": True, "non_blocking": False},
    "pageable, overlapped": {"pin_memory": False, "non_blocking": True},
    "pageable, blocking": {"pin_memory": False, "non_blocking": False},
}


def by_mode(address, batch_size, device, seconds):
    """Each step does a fixed amount of work on the device and reads its result, as a loss is."""
    dataset, weights = batchwire.Dataset(address), torch.randn(1024, 4096, device=device)

    def step(batch):
        (batch["input_ids"].float() @ weights).sum().item()

    rates = {}
    for mode, options in MODES.items():
        loader = batchwire.Loader(dataset, batch_size, shuffle=True, device=device, **options)
        with contextlib.closing(gpu_loop.epochs(loader)) as batches:
            rates[mode] = batch_size * gpu_loop.rate(batches, seconds, device, step)[0]
    return {"batch_bytes": 4096 * batch_size, "rows_per_second": rates}
