"""Each recipe of docs/recipes.md, on small files of the layout that it describes."""

import io
import json
import re

import h5py
import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from support import chat, clips, corpus, videos
from support.recipes import PYTHON, SECTIONS, Recipe
from support.rows import ids, save

COLOURS = {"blue": (0, 0, 255), "green": (0, 255, 0), "red": (255, 0, 0)}


@pytest.fixture(scope="module", autouse=True)
def fork_server():
    yield
    PYTHON.close()


@pytest.fixture
def random():
    return np.random.default_rng(0)


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)


def json_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def picture(pixels, kind="JPEG"):
    Image.fromarray(np.uint8(pixels)).save(file := io.BytesIO(), kind, quality=95, subsampling=0)
    return file.getvalue()


def trained(title, folder):
    recipe = Recipe(title, folder)
    with recipe.served():
        return recipe.train()


def accuracy(training):
    return float(re.findall(r"accuracy ([\d.]+)", training.output)[-1])


def test_every_recipe_has_a_test():
    names = ["test_" + re.sub(r"\W", "_", title.lower()) for title in SECTIONS]
    assert names
    assert [name for name in names if name not in globals()] == []


def test_pretraining_on_a_mixture(tmp_path, random):
    for name, words in {"web": corpus.WORDS[2:6], "code": corpus.WORDS[6:10]}.items():
        texts = (" ".join(words * random.integers(20, 80)) for _ in range(300))
        write(tmp_path / name / "0.jsonl", json_lines({"text": text} for text in texts))
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=len(corpus.WORDS), num_hidden_layers=1, **sizes)
    config.save_pretrained(model := tmp_path / "model")
    corpus.tokenizer(model / "tokenizer.json")
    recipe = Recipe("Pretraining on a mixture", tmp_path, {"HuggingFaceTB/SmolLM2-135M": model})
    with recipe.served():
        unbroken = recipe.train()
        assert not recipe.train().batches
        (tmp_path / "saved.pt").unlink()
        recipe.train(stop_at=21)
        resumed = recipe.train()
    rows = ids(unbroken.batches, "input_ids")
    assert ids(resumed.batches, "input_ids") == rows[20 * 4 :]
    assert resumed.losses == pytest.approx(unbroken.losses[20:])
    assert unbroken.loss_fell_to() < 0.95
    assert {len(row) for row in rows} == {1024}
    is_code, late = [max(row) > 5 for row in rows], int(0.8 * len(rows))
    assert np.mean(is_code[:late]) == pytest.approx(0.25, abs=0.05)
    assert np.mean(is_code[late:]) == pytest.approx(0.75, abs=0.05)


def post_training(title, folder):
    """A recipe that has been run, cut short, and run again."""
    model = chat.save_model(folder / "model")
    recipe = Recipe(title, folder, {"HuggingFaceTB/SmolLM2-135M-Instruct": model})
    with recipe.served():
        first, second = recipe.train(stop_at=21), recipe.train()
    assert str(second.batches[0]) == str(first.batches[20])
    return first, second


def test_fine_tuning(tmp_path, random):
    rows = ({"messages": chat.turns("x" * random.integers(99, 400), "yes")} for _ in range(100))
    write(tmp_path / "chats.jsonl", json_lines(rows))
    first, second = post_training("Fine-tuning", tmp_path)
    assert sum(len(batch["labels"]) for batch in first.batches[:20] + second.batches) == 200
    assert second.losses[-1] < first.losses[0]
    assert (tmp_path / "tuned/model.safetensors").exists()


def test_preference_pairs(tmp_path):
    better, worse = (chat.turns("", answer)[1:] for answer in ("yes", "no"))
    rows = ({"prompt": chat.turns(str(i)), "chosen": better, "rejected": worse} for i in range(32))
    write(tmp_path / "pairs.jsonl", json_lines(rows))
    first, second = post_training("Preference pairs", tmp_path)
    assert second.losses[-1] < first.losses[0] == pytest.approx(np.log(2))
    assert (tmp_path / "aligned/adapter_model.safetensors").exists()


def test_classification(tmp_path, random):
    for split, count in {"train": 8, "val": 2}.items():
        for name, colour in COLOURS.items():
            for number in range(count):
                pixels = 0.5 * np.array(colour) + random.uniform(0, 127, (60, 80 + number, 3))
                write(tmp_path / f"photos/{split}/{name}/{number}.jpg", picture(pixels))
    training = trained("Classification", tmp_path)
    assert accuracy(training) == 1
    images = torch.cat([batch["image"] for batch in training.batches])
    assert len(images.sum((1, 2, 3)).unique()) > 3 * 8, "each epoch has other crops"


def test_segmentation(tmp_path, random):
    for number in range(8):
        mask = random.choice([0, 1, 20, 255], (3, 4)).repeat(64, 0).repeat(64, 1)
        pixels = 255 * np.stack([mask == 0, mask == 1, mask == 20], -1)
        write(tmp_path / f"scenes/images/{number}.jpg", picture(pixels))
        write(tmp_path / f"scenes/masks/{number}.png", picture(mask, "PNG"))
    training = trained("Segmentation", tmp_path)
    assert training.loss_fell_to() < 0.8
    for batch in training.batches:
        painted = torch.stack([batch["mask"] == label for label in (0, 1, 20)], 1)
        assert ((batch["image"] > 0) == painted).float().mean() > 0.99


def test_detection(tmp_path, random):
    """Each image has up to three rectangles, whose label is their colour channel."""
    rows = []
    for number in range(24):
        labels, pixels = random.permutation(3)[: number % 4], np.zeros((200, 300 + number, 3))
        corners = random.integers(120, size=(len(labels), 2))
        boxes = np.hstack([corners, corners + random.integers(20, 80, corners.shape)])
        for label, (left, top, right, bottom) in zip(labels, boxes, strict=True):
            pixels[top:bottom, left:right, label] = 255
        write(tmp_path / f"scenes/{number}.jpg", picture(pixels))
        rows.append(
            {"file_name": f"{number}.jpg", "boxes": boxes.tolist(), "labels": labels.tolist()}
        )
    write(tmp_path / "scenes/metadata.jsonl", json_lines(rows))
    training = trained("Detection", tmp_path)
    assert training.loss_fell_to() < 1
    seen = []
    for batch in training.batches:
        for row, place in batch["labels_mask"].nonzero():
            points = (batch["image"][row, batch["labels"][row, place]] > 0).nonzero().flip(1)
            low, high = points.amin(0) / 224, (points.amax(0) + 1) / 224
            box = batch["boxes"][row, place]
            assert torch.allclose(box, torch.cat([(low + high) / 2, high - low]), atol=0.01)
            seen.append(tuple(box.tolist()))
    assert len(seen) == 5 * 36
    assert len(set(seen)) > 36, "some were flipped"


def test_speech(tmp_path, random):
    """Each clip is a tone, and its text the pitch."""
    lines = ["file_name,text"]
    for number in range(30):
        codec, rate = [("wav", 22_050), ("flac", 16_000), ("mp3", 24_000)][number % 3]
        times, pitch = np.arange(random.uniform(0.5, 2.5) * rate) / rate, 300 + 50 * number
        tone = 0.5 * np.sin(2 * np.pi * pitch * times)
        write(tmp_path / f"speech/{number}.{codec}", clips.encode(tone, codec, rate))
        lines.append(f"{number}.{codec},{pitch} hertz")
    write(tmp_path / "speech/metadata.csv", "\n".join(lines))
    training = trained("Speech", tmp_path)
    assert 5 < len(training.batches) < 20
    for batch in training.batches:
        audio = batch["audio"]
        assert audio.numel() <= 40 * 16_000
        heard = torch.fft.rfft(audio).abs().argmax(1) * 16_000 / audio.shape[1]
        assert [f"{pitch:.0f} hertz" for pitch in heard.round(decimals=-1)] == batch["text"]
    losses = np.bincount(training.epochs, training.losses)
    assert losses[-1] < 0.95 * losses[0]


def test_video(tmp_path):
    """Each video is of one colour, and grows brighter by 4 with each frame."""
    for name, colour in COLOURS.items():

        def draw(number, size, colour=colour):
            return np.full((*size, 3), np.array(colour) // 4 + 4 * number, np.uint8)

        for number in range(2):
            write(
                tmp_path / f"actions/{name}/{number}.mp4", videos.encode(times=range(40), draw=draw)
            )
    training = trained("Video", tmp_path)
    assert training.loss_fell_to() < 1
    for batch in training.batches:
        assert batch["video"].shape == (6, 8, 3, 112, 112)
        means = batch["video"].float().mean((3, 4))
        assert torch.equal(2 - means.mean(1).argmax(1), batch["label"])
        assert (means.mean(2).diff() - 4 * 4).abs().max() < 4


def test_tables(tmp_path, random):
    lines = ["patient,age,weight,clinic,outcome"]
    for number in range(1500):
        age, clinic = random.integers(20, 80), random.choice(["north", "south", "west", ""])
        weight = "" if number % 10 == 0 else f"{random.uniform(50, 100):.1f}"
        outcome = "admitted" if age > 50 and clinic != "west" else "sent home"
        lines.append(f"{number // 3},{age},{weight},{clinic},{outcome}")
    write(tmp_path / "visits.csv", "\n".join(lines))
    training = trained("Tables", tmp_path)
    assert accuracy(training) > 0.9
    assert len(set(ids(training.batches, "patient"))) == pytest.approx(0.8 * 500, abs=30)


def test_an_existing_dataset(tmp_path):
    labels = np.arange(320) % 10
    waves = np.sin(2 * np.pi * (5 + 10 * labels[:, None]) * np.arange(1000) / 256)
    with h5py.File(tmp_path / "signals.h5", "w") as file:
        file["signals"], file["labels"] = waves.astype(np.float32), labels
    recipe = Recipe("An existing Dataset", tmp_path)
    with recipe.served():
        training, again = recipe.train(), recipe.train(stop_at=12)
    assert training.loss_fell_to() < 0.5
    windows = ids(training.batches, 0)
    assert len(set(map(tuple, windows))) > 320, "each epoch has other windows"
    assert ids(again.batches, 0) == windows[: 12 * 32]


def test_daily_data(tmp_path, random):
    def add(day, rows):
        x = random.normal(size=(len(rows), 8)).astype(np.float32)
        columns = {"id": rows, "x": list(x), "clicked": x.sum(1) > 0}
        save(tmp_path / f"clicks/2026-03-0{day}.parquet", columns)

    recipe = Recipe("Daily data", tmp_path)
    add(1, range(30_000))
    with recipe.served():
        unbroken = recipe.train()
        (tmp_path / "saved.pt").unlink()
        recipe.train(stop_at=105)
    add(2, range(30_000, 35_000))
    with recipe.served():
        resumed = recipe.train()
    add(3, range(35_000, 36_000))
    with recipe.served():
        after_a_whole_epoch = recipe.train()
    end = unbroken.epochs.count(0)
    assert ids(resumed.batches[: end - 100]) == ids(unbroken.batches[100:end])
    assert resumed.losses[: end - 100] == pytest.approx(unbroken.losses[100:end])
    assert sorted(ids(resumed.batches[end - 100 :])) == list(range(35_000))
    assert sorted(ids(after_a_whole_epoch.batches)) == list(range(36_000))
    assert unbroken.loss_fell_to() < 0.5


def test_a_distributed_checkpoint(tmp_path, random):
    def steps(ranks):
        """The global batches, and their losses."""
        batches = zip(*(rank.batches for rank in ranks), strict=True)
        return list(map(ids, batches)), np.mean([rank.losses for rank in ranks], 0)

    x = random.normal(size=(800, 8)).astype(np.float32)
    save(tmp_path / "train.parquet", {"id": range(800), "x": list(x), "label": x.argmax(1)})
    recipe = Recipe("A distributed checkpoint", tmp_path)
    with recipe.served():
        batches, losses = steps(recipe.train_on_ranks(2))
        resumed_batches, resumed_losses = steps(recipe.train_on_ranks(3))
    assert len(batches) == 24
    assert resumed_batches == batches[20:]
    assert resumed_losses == pytest.approx(losses[20:], rel=1e-5)
    assert losses[-1] < losses[0]
