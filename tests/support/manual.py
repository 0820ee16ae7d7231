"""Runs each page's Python examples in order: `manual.py ADDRESS ADDRESS PAGE...`."""

import re
import sys
from pathlib import Path

COMMON = """
from pathlib import Path
import torch, batchwire
dataset = web = batchwire.Dataset(address)
loader = batchwire.Loader(dataset, 64)
model = torch.nn.Linear(1, 1)
def step(*batch): pass
"""

# What an example takes for granted, by a word that it holds.
GIVEN = {
    'mesh["dp"]': """
import torch.distributed as dist
dist.init_process_group("gloo", "file://" + str(Path("group").absolute()), world_size=1, rank=0)
from torch.distributed.device_mesh import init_device_mesh
mesh = init_device_mesh("cpu", (1, 1, 1), mesh_dim_names=("replicate", "shard", "dp"))
""",
    "earlier_state": """
run = batchwire.Loader(dataset, 16, shuffle=True, rank=0, world_size=2)
earlier_state = [run.state_dict() for _ in run][5]
""",
    "accelerator.prepare": """
import accelerate
dist.destroy_process_group()
accelerator, optimizer = accelerate.Accelerator(), torch.optim.SGD(model.parameters())
""",
    "trainer.fit": """
import lightning
class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
    def training_step(self, batch): return (self.weight * batch["x"]).mean()
    def validation_step(self, batch): pass
    def configure_optimizers(self): return torch.optim.SGD(self.parameters())
model, trainer = Model(), lightning.Trainer(max_epochs=1, logger=False)
train_loader, validation_loader = (batchwire.Loader(dataset, 64) for _ in range(2))
""",
    "batchwire.huggingface": """
import transformers
sizes = {"vocab_size": 8, "n_embd": 4, "n_layer": 1, "n_head": 1}
model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
args = transformers.TrainingArguments("out", max_steps=2, report_to=[])
dataset = batchwire.Dataset(address, columns=["input_ids"])
""",
}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def run_page(page, address, replica):
    names = {"address": address}
    exec(COMMON, names)
    for block in blocks(Path(page), "python"):
        for word in filter(block.__contains__, GIVEN):
            exec(GIVEN[word], names)
        block = re.sub(r"[\w.-]+:50051", address, block.replace("data-1:50051", replica))
        exec(compile(block, page, "exec"), names)
        # An example that only defines these has not yet shown that they work.
        if "def collate" in block:
            batchwire = names["batchwire"]
            assert "labels" in batchwire.Loader(
                names["web"], 4, collate_fn=names["collate"]
            ).batch_at(0)
        if "loader = " in block:
            assert names["loader"].batch_at(0)
    if names["torch"].distributed.is_initialized():
        names["torch"].distributed.destroy_process_group()


def main(address, replica, *pages):
    for page in pages:
        run_page(page, address, replica)


if __name__ == "__main__":
    main(*sys.argv[1:])
