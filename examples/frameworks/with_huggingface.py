"""The Hugging Face Trainer. Kill it and run it again: it goes on from its checkpoint.

Serve the data of make_data.py, then:

    python examples/frameworks/with_huggingface.py 127.0.0.1:50051 runs/huggingface
"""

import sys
from pathlib import Path

import torch
import transformers

import batchwire
from batchwire.huggingface import Trainer

pad = batchwire.Tensors(dtypes={"input_ids": torch.int64}, masks={"input_ids": "attention_mask"})


def collate(record_batch):
    batch = pad(record_batch)
    batch["labels"] = batch["input_ids"].masked_fill(~batch["attention_mask"], -100)
    return batch


def make_trainer(address, folder, **options):
    dataset = batchwire.Dataset(address, "train", columns=["input_ids"])
    held_out = batchwire.Dataset(address, "test", columns=["input_ids"])

    transformers.set_seed(0)
    config = transformers.GPT2Config(
        vocab_size=64, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    defaults = {
        "num_train_epochs": 3,
        "learning_rate": 0.01,
        "gradient_accumulation_steps": 2,
        "save_steps": 3,
        "eval_strategy": "epoch",
        "report_to": "none",
        "use_cpu": not torch.cuda.is_available(),
    }
    return Trainer(
        model=transformers.GPT2LMHeadModel(config),
        args=transformers.TrainingArguments(str(folder), **defaults | options),
        train_dataset=batchwire.Loader(dataset, 12, shuffle=True, collate_fn=collate),
        eval_dataset=batchwire.Loader(held_out, 12, collate_fn=collate),
    )


def train(address, folder):
    folder.mkdir(parents=True, exist_ok=True)
    trainer = make_trainer(address, folder)
    trainer.train(resume_from_checkpoint=any(Path(folder).glob("*/trainer_state.json")))
    return trainer.model


if __name__ == "__main__":
    train(sys.argv[1], Path(sys.argv[2]))
