"""FSDP2 and a distributed checkpoint. Kill it and run it again, on 1, 2, 3 or 4 ranks.

Serve the data of make_data.py, then:

    torchrun --nproc-per-node 2 examples/frameworks/with_fsdp.py 127.0.0.1:50051 runs/fsdp
"""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import cross_entropy

import batchwire

GLOBAL_BATCH = 24


def train(address, folder, mesh):
    """`mesh` has the data-parallel dimensions alone: one for FSDP, or two for HSDP."""
    dataset = batchwire.Dataset(address, "train", columns=["x", "label"])
    batch_size = GLOBAL_BATCH // mesh.size()
    rank = mesh.mesh.flatten().tolist().index(mesh.get_rank())
    loader = batchwire.Loader(
        dataset, batch_size, shuffle=True, rank=rank, world_size=mesh.size(), device="cpu"
    )

    torch.manual_seed(0)
    model = fully_shard(torch.nn.Linear(8, 4), mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    def everything():
        weights, moments = get_state_dict(model, optimizer)
        # As one string, since `dcp.load` would leave out the keys that this loader's state lacks.
        return {"model": weights, "optimizer": moments, "loader": json.dumps(loader.state_dict())}

    # A checkpoint's metadata is written last.
    step = max((int(path.parent.name) for path in folder.glob("*/.metadata")), default=0)
    if step:
        dcp.load(state := everything(), checkpoint_id=folder / str(step))
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        loader.load_state_dict(json.loads(state["loader"]))

    for epoch in range(loader.epoch, 3):
        loader.set_epoch(epoch)
        for batch in loader:
            # Every row weighs the same, however a short last step is divided among the ranks.
            weight = 0 if loader.repeated else 1 / batch_size
            loss = weight * cross_entropy(model(batch["x"]), batch["label"], reduction="sum")
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            step += 1
            if step % 15 == 0:
                dcp.save(everything(), checkpoint_id=folder / str(step))
    return model.weight.full_tensor()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    print(train(sys.argv[1], Path(sys.argv[2]), init_device_mesh("cpu", (dist.get_world_size(),))))
    dist.destroy_process_group()
