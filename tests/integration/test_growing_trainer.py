"""A Hugging Face `Trainer` that resumes on data that has gained a file."""

import pytest
import torch
import transformers

from batchwire import Dataset, Loader
from batchwire.huggingface import Trainer
from support.rows import save
from support.servers import serve_all


class Recorder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.seen = []

    def forward(self, id):
        self.seen.append(id.tolist())
        return {"loss": self.weight.square().sum()}


def loader(address):
    return Loader(Dataset(address, "rows"), 8, shuffle=True)


def train(address, folder, checkpoint=None, data=None, **options):
    """The batches that a run of three epochs trains on."""
    quiet = {"report_to": [], "disable_tqdm": True, "logging_strategy": "no", "use_cpu": True}
    args = transformers.TrainingArguments(
        str(folder), num_train_epochs=3, save_steps=1, **quiet, **options
    )
    model = Recorder()
    Trainer(model=model, args=args, train_dataset=data or loader(address)).train(checkpoint)
    return model.seen


@pytest.fixture(scope="module")
def grown(tmp_path_factory):
    """A run of 10 steps an epoch, and a server and the batches of 15 steps an epoch."""
    root = tmp_path_factory.mktemp("trainer")
    settings = {"rows": {"path": str(root / "rows")}}
    for number in (0, 1):
        save(root / "rows" / f"{number}.parquet", {"id": range(40 * number, 40 * number + 40)})
    with serve_all(root, settings) as server:
        before = train(server.address, root / "run")
    save(root / "rows" / "2.parquet", {"id": range(80, 120)})
    with serve_all(root, settings) as server:
        whole = loader(server.address)
        after = [[batch["id"].tolist() for batch in whole] for _ in range(4)]
        yield server.address, root / "run", before, after


@pytest.mark.parametrize(
    ("step", "max_steps"), [(17, -1), (20, -1), (25, -1), (30, -1), (17, 40), (25, 40)]
)
def test_a_resumed_run_ends_after_its_epochs_or_at_its_steps(grown, tmp_path, step, max_steps):
    address, run, before, after = grown
    next_epoch = -(-step // 10)
    later = after[next_epoch : 3 if max_steps < 0 else None]
    expected = before[step : 10 * next_epoch] + [batch for epoch in later for batch in epoch]
    if max_steps > 0:
        expected = expected[: max_steps - step]
    seen = train(address, tmp_path, str(run / f"checkpoint-{step}"), max_steps=max_steps)
    assert seen == expected


def test_a_step_that_the_user_names_goes_before_the_checkpoints(grown, tmp_path):
    address, run, before, after = grown
    skipping = loader(address)
    skipping.set_epoch(1, step=9)
    seen = train(address, tmp_path, str(run / "checkpoint-17"), skipping)
    assert seen == before[19:20] + after[2]
