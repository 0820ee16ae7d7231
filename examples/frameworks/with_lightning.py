"""Lightning. Kill it and run it again: it goes on from its checkpoint.

Serve the data of make_data.py, then:

    python examples/frameworks/with_lightning.py 127.0.0.1:50051 runs/lightning
"""

import sys
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.nn.functional import cross_entropy
from torchmetrics import MeanMetric

import batchwire


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 2)
        self.accuracy = MeanMetric()

    def training_step(self, batch):
        return cross_entropy(self.layer(batch["x"]), batch["label"])

    def validation_step(self, batch):
        right = self.layer(batch["x"]).argmax(1) == batch["label"]
        if not self.trainer.val_dataloaders.repeated:
            self.accuracy.update(right.float())
        self.log("accuracy", self.accuracy, batch_size=len(right), prog_bar=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)


def train(address, folder, checkpoint="last", **options):
    dataset = batchwire.Dataset(address, "train", columns=["x", "label"])
    held_out = batchwire.Dataset(address, "test", columns=["x", "label"])

    torch.manual_seed(0)
    model = Classifier()
    saver = ModelCheckpoint(folder, every_n_train_steps=4, save_last=True)
    defaults = {"max_epochs": 3, "callbacks": [saver], "logger": False}
    lightning.Trainer(**defaults | options).fit(
        model,
        batchwire.Loader(dataset, 12, shuffle=True),
        batchwire.Loader(held_out, 12),
        ckpt_path=checkpoint,
    )
    return model


if __name__ == "__main__":
    train(sys.argv[1], Path(sys.argv[2]))
