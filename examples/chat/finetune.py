"""Fine-tune a chat model on packed conversations. Kill it, and run it again on any number of ranks.

Put your conversations in chats.jsonl, beside batchwire.toml, one on each line:

    {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]}

Then, in this folder:

    batchwire serve
    torchrun --nproc-per-node 2 finetune.py 127.0.0.1:50051 HuggingFaceTB/SmolLM2-135M-Instruct runs
"""

import sys
from pathlib import Path

import torch
import transformers

import batchwire
from batchwire.huggingface import Trainer

# In a step of all ranks together. While it stays the same, so do the steps.
ROWS = 12


def train(address, model, folder):
    Path(folder).mkdir(parents=True, exist_ok=True)
    arguments = transformers.TrainingArguments(
        str(folder),
        num_train_epochs=2,
        learning_rate=1e-4,
        save_steps=5,
        save_total_limit=2,
        report_to="none",
        use_cpu=not torch.cuda.is_available(),
    )
    if ROWS % arguments.world_size:
        sys.exit(f"Run it on a number of ranks that divides {ROWS}.")
    chats = batchwire.Dataset(address, "chats")
    trainer = Trainer(
        model=transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32),
        args=arguments,
        train_dataset=batchwire.Loader(chats, ROWS // arguments.world_size, shuffle=True),
    )
    trainer.train(resume_from_checkpoint=any(Path(folder).glob("*/trainer_state.json")))
    trainer.save_model()
    return trainer.model


if __name__ == "__main__":
    train(*sys.argv[1:])
