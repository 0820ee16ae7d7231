"""Variations on the examples. Only the children of `stacks.launch` import this."""

import os
import pickle
from unittest import mock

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
