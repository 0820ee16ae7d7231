"""Accelerate. Kill it and run it again: it goes on from its checkpoint.

Serve the data of make_data.py, then:

    accelerate launch examples/frameworks/with_accelerate.py 127.0.0.1:50051 runs/accelerate
"""

import sys
from pathlib import Path

import torch
from accelerate import Accelerator
from torch.nn.functional import cross_entropy

import batchwire


def train(address, folder):
    accelerator = Accelerator()
    dataset = batchwire.Dataset(address, "train", columns=["x", "label"])
    loader = batchwire.Loader(dataset, 12, shuffle=True, device=accelerator.device)

    torch.manual_seed(0)
    model = torch.nn.Linear(8, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    # `prepare` returns the loader as it is, so its state has to be registered.
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    accelerator.register_for_checkpointing(loader)

    step = max((int(path.parent.name) for path in folder.glob("*/complete")), default=0)
    if step:
        accelerator.load_state(folder / str(step))

    for epoch in range(loader.epoch, 3):
        loader.set_epoch(epoch)
        for batch in loader:
            optimizer.zero_grad()
            accelerator.backward(cross_entropy(model(batch["x"]), batch["label"]))
            optimizer.step()
            step += 1
            if step % 4 == 0:
                accelerator.save_state(folder / str(step))
                accelerator.wait_for_everyone()
                (folder / str(step) / "complete").touch()

    held_out = batchwire.Dataset(address, "test", columns=["x", "label"])
    evaluate(accelerator, model, batchwire.Loader(held_out, 12, device=accelerator.device))
    model = accelerator.unwrap_model(model)
    accelerator.end_training()
    return model


@torch.no_grad()
def evaluate(accelerator, model, loader):
    counts = torch.zeros(2, dtype=torch.int64, device=accelerator.device)
    for batch in loader:
        right = model(batch["x"]).argmax(1) == batch["label"]
        if not loader.repeated:
            counts[0] += right.sum()
            counts[1] += len(right)
    right, rows = accelerator.reduce(counts, "sum").tolist()
    accelerator.print(f"accuracy {right / rows:.1%} on {rows} rows")


if __name__ == "__main__":
    train(sys.argv[1], Path(sys.argv[2]))
