"""Variations on the examples. Only the children of `stacks.launch` import this."""

import os
import pickle
from unittest import mock

import lightning
import numpy as np
import pytest
import torch
import transformers
import with_huggingface
import with_lightning
from lightning.pytorch.callbacks import ModelCheckpoint

import batchwire
from support.stacks import weights

QUIET = {"enable_progress_bar": False, "enable_model_summary": False}


def lightning_saving(address, folder, when, checkpoint=None, **options):
    saver = ModelCheckpoint(folder, filename="{step}", save_top_k=-1, **when)
    return with_lightning.train(address, folder, checkpoint, callbacks=[saver], **QUIET, **options)


def lightning_accuracy(address, folder, **options):
    model = with_lightning.train(address, folder, max_epochs=1, max_steps=1, **QUIET, **options)
    held_out = batchwire.Dataset(address, "test", columns=["x", "label"])
    (logged,) = model.trainer.validate(model, batchwire.Loader(held_out, 12), verbose=False)
    (batch,) = batchwire.Loader(held_out, 100, world_size=1)
    right = model.layer(batch["x"]).argmax(1) == batch["label"]
    return logged["accuracy"], right.float().mean().item()


def huggingface(address, folder, checkpoint=None, **options):
    trainer = with_huggingface.make_trainer(address, folder, logging_steps=1, **options)
    trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    epochs = [line["epoch"] for line in trainer.state.log_history if "loss" in line]
    return {"weights": weights(trainer.model), "epochs": epochs}


def huggingface_evaluation(address, folder, batch_size, world_size=None):
    """The loss and labels that the Trainer reports, and the loss over each rank's real batches."""
    trainer = with_huggingface.make_trainer(address, folder)
    held_out = trainer.eval_dataset.dataset
    options = {"collate_fn": with_huggingface.collate}
    loader = batchwire.Loader(held_out, batch_size, world_size=world_size, **options)
    predicted = trainer.predict(loader)

    trainer.compute_metrics = lambda prediction: {"rows": len(prediction.predictions)}
    trainer.eval_dataset = {"named": loader}
    metrics = trainer.evaluate()

    seen = []

    def count(prediction, compute_result):
        seen.append(len(prediction.label_ids))
        return {"rows": sum(seen)} if compute_result else {}

    trainer.compute_metrics, trainer.args.batch_eval_metrics = count, True
    batchwise = trainer.evaluate(loader)

    trainer.args.average_tokens_across_devices = False
    ranks, losses = world_size or trainer.args.world_size, []
    for rank in range(ranks):
        share = batchwire.Loader(held_out, batch_size, rank=rank, world_size=ranks, **options)
        for batch in share:
            if not share.repeated:
                loss, _, _ = trainer.prediction_step(trainer.model, batch, True)
                losses += [loss.item()] * len(batch["labels"])
    return {
        "labels": [row[row != -100].tolist() for row in predicted.label_ids],
        "rows": [len(predicted.predictions), metrics["eval_named_rows"], batchwise["eval_rows"]],
        "loss": metrics["eval_named_loss"],
        "expected_loss": float(np.mean(losses)),
    }


def huggingface_evaluating_its_training_loader(address, folder):
    trainer = with_huggingface.make_trainer(address, folder, eval_strategy="steps", eval_steps=7)
    trainer.eval_dataset = trainer.train_dataset
    trainer.train()
    return trainer.model


def _mixed_loader(address, **options):
    """Its epochs differ in their number of batches."""
    halves = (
        batchwire.Dataset(address, "train", columns=["x", "label", "input_ids"], split=half)
        for half in ((0, 0.5), (0.5, 1))
    )
    mixture = batchwire.Mixture(list(zip(halves, (1, 2), strict=True)), rows_per_epoch=60)
    return batchwire.Loader(mixture, max_tokens=30, shuffle=True, **options)


def lightning_under_max_tokens(address):
    """The steps of four epochs, and how many Lightning takes."""
    loader, options = _mixed_loader(address), {"logger": False, "enable_checkpointing": False}
    steps = [len(list(loader)) for _ in range(4)]
    options |= QUIET | {"max_epochs": 4, "limit_val_batches": 0}
    with pytest.raises(batchwire.BatchwireError, match="reload_dataloaders_every_n_epochs=1"):
        lightning.Trainer(**options).fit(with_lightning.Classifier(), _mixed_loader(address))
    trainer = lightning.Trainer(**options, reload_dataloaders_every_n_epochs=1)
    trainer.fit(with_lightning.Classifier(), _mixed_loader(address))
    return steps, trainer.global_step


def huggingface_under_max_tokens(address, folder):
    """The Trainer's losses, and those of all labels of each update and of the evaluation."""

    def collate(rows):
        batch = with_huggingface.collate(rows.select(["input_ids"]))
        batch["labels"][:, 0] = -100
        return batch

    def mean_loss(model, loaders):
        batches = [batch for loader in loaders for batch in loader]
        counts = [int((batch["labels"][:, 1:] != -100).sum()) for batch in batches]
        return np.average([model(**batch).loss.item() for batch in batches], weights=counts)

    found, expected = [], []
    for is_told in (True, False):
        options = {"learning_rate": 0, "logging_steps": 1, "eval_strategy": "no", "save_steps": 99}
        trainer = with_huggingface.make_trainer(address, folder, **options)
        trainer.model_accepts_loss_kwargs, model = is_told, trainer.model
        for module in model.modules():
            module.p = 0
        trainer.train_dataset = _mixed_loader(address, collate_fn=collate)
        trainer.train()
        found += [line["loss"] for line in trainer.state.log_history if "loss" in line]
        model.eval()
        ranks = [{"rank": rank, "world_size": 2, "collate_fn": collate} for rank in (0, 1)]
        loaders = [_mixed_loader(address, **each) for each in ranks]
        for _ in range(3):
            steps = list(zip(*loaders, strict=True))
            expected += [mean_loss(model, steps[at : at + 2]) for at in range(0, len(steps), 2)]
    found.append(trainer.evaluate(_mixed_loader(address, collate_fn=collate))["eval_loss"])
    whole = _mixed_loader(address, world_size=1, collate_fn=collate)
    return found, [*expected, mean_loss(model, [whole])]


def huggingface_misuse(address, folder):
    trainer = with_huggingface.make_trainer(address, folder, auto_find_batch_size=True)
    with pytest.raises(batchwire.BatchwireError, match="auto_find_batch_size cannot"):
        trainer.train()

    trainer = with_huggingface.make_trainer(address, folder, max_steps=1, eval_strategy="no")
    loader, trainer.data_collator = trainer.train_dataset, lambda rows: rows
    for call in trainer.train, trainer.evaluate:
        with pytest.raises(batchwire.BatchwireError, match="give the Loader a collate_fn"):
            call()

    trainer.data_collator = transformers.default_data_collator
    trainer.train_dataset = [{"input_ids": torch.arange(4), "labels": torch.arange(4)}] * 8
    trainer.train()
    assert "eval_loss" in trainer.evaluate(trainer.train_dataset)
    trainer.train_dataset = loader
    with pytest.raises(batchwire.BatchwireError, match="no loader state"):
        trainer.train(resume_from_checkpoint=True)

    # A process that is handed the loader finds its own share, and not this Trainer's.
    with mock.patch.dict(os.environ, RANK="1", WORLD_SIZE="2"):
        assert (len(loader), len(pickle.loads(pickle.dumps(loader)))) == (21, 11)
