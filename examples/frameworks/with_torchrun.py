"""Plain PyTorch. Kill it and run it again, on 1, 2 or 3 ranks: it goes on from its checkpoint.

Serve the data of make_data.py, then:

    torchrun --nproc-per-node 2 examples/frameworks/with_torchrun.py 127.0.0.1:50051 runs/torchrun
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy

import batchwire

GLOBAL_BATCH = 24


def train(address, folder):
    dataset = batchwire.Dataset(address, "train", columns=["x", "label"])
    batch_size = GLOBAL_BATCH // dist.get_world_size()
    loader = batchwire.Loader(dataset, batch_size, shuffle=True, device="cpu")

    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}

    folder.mkdir(parents=True, exist_ok=True)
    checkpoint = folder / "checkpoint.pt"
    if checkpoint.exists():
        for name, state in torch.load(checkpoint).items():
            parts[name].load_state_dict(state)

    for epoch in range(loader.epoch, 3):
        loader.set_epoch(epoch)
        for step, batch in enumerate(loader, 1):
            # Every row weighs the same, however a short last step is divided among the ranks.
            weight = 0 if loader.repeated else 1 / batch_size
            loss = weight * cross_entropy(model(batch["x"]), batch["label"], reduction="sum")
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if step % 4 == 0 and dist.get_rank() == 0:
                partial = checkpoint.with_suffix(".partial")
                torch.save({name: part.state_dict() for name, part in parts.items()}, partial)
                partial.replace(checkpoint)
    return model.module


if __name__ == "__main__":
    dist.init_process_group("gloo")
    print(train(sys.argv[1], Path(sys.argv[2])).weight)
    dist.destroy_process_group()
