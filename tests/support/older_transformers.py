"""Resumes the Trainer's example under another transformers: `FOLDER ADDRESS OUTPUT`."""

import json
import sys
from pathlib import Path


def main(packages, address, folder):
    sys.path.insert(0, packages)
    # transformers imports these if it finds them, and they need a newer huggingface_hub.
    sys.modules.update(datasets=None, kernels=None)
    import transformers
    import with_huggingface

    from support.stacks import weights

    def train(checkpoint=None):
        options = {"gradient_accumulation_steps": 4, "num_train_epochs": 2, "save_steps": 2}
        trainer = with_huggingface.make_trainer(address, folder, **options)
        trainer.train(resume_from_checkpoint=checkpoint and f"{folder}/checkpoint-{checkpoint}")
        return trainer.state.global_step, weights(trainer.model)

    runs = [train(), *map(train, [10, 6, 2])]
    Path(folder, "result.json").write_text(json.dumps([transformers.__version__, runs]))


if __name__ == "__main__":
    main(*sys.argv[1:])
