"""Fine-tune a vision-language model on conversations about images.

The server runs the model's own processor on each row, as a `map`. Put the images in a folder
`pictures`, with a metadata.jsonl that has a line for each:

    {"file_name": "1.jpg", "messages": [{"role": "user", "content": "What is this?"},
                                        {"role": "assistant", "content": "A heron."}]}

Then, in this folder:

    pip install pillow trl
    batchwire serve --config vision.toml
    python vision.py 127.0.0.1:50051 runs
"""

import functools
import io
import sys

import numpy as np
from PIL import Image, ImageOps

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


@functools.cache
def processor():
    from transformers import AutoProcessor

    # An image becomes up to four tiles and an overview.
    return AutoProcessor.from_pretrained(MODEL, size={"longest_edge": 1024})


def encode(row):
    """The model's inputs for one conversation, whose first question is about the image."""
    messages = [
        {"role": each["role"], "content": [{"type": "text", "text": each["content"]}]}
        for each in row["messages"]
    ]
    asked = [each["role"] for each in messages].index("user")
    messages[asked]["content"].insert(0, {"type": "image"})
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(row["image"]))).convert("RGB")
    inputs = processor()(text=_text(messages), images=[image], return_tensors="np")
    tokens = inputs["input_ids"][0]

    # The processor turns the image's one token into many, which moves every answer alike.
    moved = len(tokens) - _count(_text(messages))
    labels = np.full_like(tokens, -100)
    for turn in range(asked, len(messages)):
        if messages[turn]["role"] == "assistant":
            start = moved + _count(_text(messages[:turn], add_generation_prompt=True))
            end = moved + _count(_text(messages[: turn + 1]).rstrip())
            labels[start:end] = tokens[start:end]
    # A batch pads `pixel_values` with tiles of zeros, which this model leaves out.
    return {"input_ids": tokens, "labels": labels, "pixel_values": inputs["pixel_values"][0]}


def _text(messages, **options):
    return processor().apply_chat_template(messages, **options)


def _count(text):
    return len(processor().tokenizer(text)["input_ids"])


def train(address, folder, model=MODEL):
    import torch
    import trl

    import batchwire
    from batchwire.huggingface import SFTTrainer

    pad = batchwire.Tensors(masks={"input_ids": "attention_mask"})
    loader = batchwire.Loader(batchwire.Dataset(address), 4, shuffle=True, collate_fn=pad)
    has_gpu = torch.cuda.is_available()
    config = trl.SFTConfig(str(folder), max_length=None, use_cpu=not has_gpu, bf16=has_gpu)
    trainer = SFTTrainer(model, config, train_dataset=loader, processing_class=processor())
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    train(*sys.argv[1:])
