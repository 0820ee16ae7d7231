"""examples/chat/vision.py, with SmolVLM's own processor and a tiny model of its kind."""

import io
import runpy
import shutil

import pytest
import torch
import transformers
from PIL import Image

import batchwire
from support import chat, corpus
from support.chat import turns
from support.processes import ROOT
from support.servers import FREE_PORTS, serve
from support.stacks import PYTHON, launch

EXAMPLE = ROOT / "examples/chat"
SYSTEM = {"role": "system", "content": "Be brief."}
ROWS = [
    (corpus.png(0, (40, 12)), turns("What is this?", "A heron.")),
    (
        corpus.png(1, (30, 30)),
        [SYSTEM, *turns("Who?", "Zoë, I think", "Sure?", "12 of 13 say so.")],
    ),
]


@pytest.fixture(scope="module")
def processor():
    try:
        return runpy.run_path(EXAMPLE / "vision.py")["processor"]()
    except OSError as error:
        pytest.skip(f"The processor cannot be downloaded: {error}")


@pytest.fixture(scope="module")
def address(tmp_path_factory, processor):
    folder = shutil.copytree(EXAMPLE, tmp_path_factory.mktemp("vision") / "chat")
    (folder / "pictures").mkdir()
    for index, (image, _) in enumerate(ROWS):
        (folder / f"pictures/{index}.png").write_bytes(image)
    lines = [
        {"file_name": f"{i}.png", "messages": messages} for i, (_, messages) in enumerate(ROWS)
    ]
    chat.save_rows(folder / "pictures/metadata.jsonl", lines)
    arguments = "--config", "vision.toml", *FREE_PORTS
    with serve(folder, *arguments, env={"HF_HUB_OFFLINE": "1"}) as served:
        yield served.address
    PYTHON.close()


def as_parts(messages):
    asked = next(each for each in messages if each["role"] == "user")
    return [
        each
        | {
            "content": [{"type": "image"}] * (each is asked)
            + [{"type": "text", "text": each["content"]}]
        }
        for each in messages
    ]


def test_a_batch_is_the_processors_own_with_only_the_answers_learned(address, processor):
    batch = batchwire.Loader(batchwire.Dataset(address), 2, device="cpu").batch_at(0)
    expected = processor(
        text=[processor.apply_chat_template(as_parts(messages)) for _, messages in ROWS],
        images=[[Image.open(io.BytesIO(image))] for image, _ in ROWS],
        padding=True,
        padding_side="right",
        return_tensors="pt",
    )
    real = expected["attention_mask"].bool()
    assert not real.all()
    assert batch["input_ids_mask"].equal(real)
    assert batch["input_ids"][real].equal(expected["input_ids"][real])
    assert not batch["pixel_values"][0, -1].any()
    assert batch["pixel_values"].equal(expected["pixel_values"])
    learned = batch["labels"] != -100
    assert batch["labels"][learned].equal(batch["input_ids"][learned])
    assert [processor.decode(row[row != -100]) for row in batch["labels"]] == [
        " A heron.<end_of_utterance>",
        " Zoë, I think<end_of_utterance> 12 of 13 say so.<end_of_utterance>",
    ]


def test_it_trains_the_image_encoder_too(address, processor, tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    sizes |= {"num_hidden_layers": 1}
    config = transformers.Idefics3Config(
        vision_config=sizes | {"image_size": 512, "patch_size": 64},
        text_config=sizes | {"model_type": "llama", "vocab_size": len(processor.tokenizer)},
        image_token_id=processor.image_token_id,
        scale_factor=1,
    )
    kind = transformers.Idefics3ForConditionalGeneration
    torch.manual_seed(0)
    (untrained := kind(config)).save_pretrained(tmp_path / "model")
    launch(tmp_path / "run", "vision.train", address, tmp_path / "out", str(tmp_path / "model"))
    before, after = (
        each.model.vision_model.embeddings.patch_embedding.weight
        for each in (untrained, kind.from_pretrained(tmp_path / "out"))
    )
    assert not after.equal(before)
