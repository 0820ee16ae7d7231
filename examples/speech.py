"""Train a tiny Whisper on a folder of speech that the server decodes and resamples.

    python examples/speech.py [FOLDER]

The folder has clips and a `metadata.csv` with the columns `file_name` and `transcription`. Without
one, clips are made up: two words each, hummed, in several formats and at several rates.
"""

import csv
import sys
import tempfile
from pathlib import Path

import numpy as np
import soundfile
import torch
from transformers import WhisperConfig, WhisperFeatureExtractor, WhisperForConditionalGeneration

import batchwire
import batchwire_service

RATE, BANDS, WIDTH, MAX_TOKENS = 16_000, 40, 64, 448
# A token is a byte of the text, or one of these.
START, END, IGNORED = 256, 257, -100
PITCHES = {"up": 300, "down": 700, "left": 1500, "right": 3000}


def make_clips(folder, count=200):
    random = np.random.default_rng(0)
    formats = [("wav", 22_050, 2), ("flac", 16_000, 1), ("mp3", 24_000, 1)]
    rows = [("file_name", "transcription")]
    for number in range(count):
        suffix, rate, channels = formats[number % len(formats)]
        words, sounds = random.choice(list(PITCHES), 2), []
        for word in words:
            times = np.arange(random.uniform(0.35, 0.5) * rate) / rate
            tone = np.sin(2 * np.pi * PITCHES[word] * random.uniform(0.95, 1.05) * times)
            sounds.append(0.5 * tone * np.hanning(len(tone)) + random.normal(0, 0.01, len(tone)))
        samples = np.column_stack([np.concatenate(sounds)] * channels)
        soundfile.write(folder / f"{number}.{suffix}", samples, rate)
        rows.append((f"{number}.{suffix}", " ".join(words)))
    with (folder / "metadata.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)


def make_model(frames):
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 2 * WIDTH}
    config = WhisperConfig(
        **{f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in sizes.items()},
        d_model=WIDTH,
        init_std=0.1,
        num_mel_bins=BANDS,
        max_source_positions=frames // 2,
        max_target_positions=MAX_TOKENS,
        vocab_size=END + 1,
        decoder_start_token_id=START,
        bos_token_id=START,
        eos_token_id=END,
        pad_token_id=END,
    )
    return WhisperForConditionalGeneration(config)


def train(address, seconds, epochs):
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    extractor = WhisperFeatureExtractor(BANDS, RATE, chunk_length=seconds)
    model = make_model(extractor.nb_max_frames).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.003)

    def inputs(batch):
        clips = [
            c[mask].numpy() for c, mask in zip(batch["audio"], batch["audio_mask"], strict=True)
        ]
        features = extractor(clips, sampling_rate=RATE, return_tensors="pt").input_features
        texts = [
            torch.tensor([*text.encode(), END][:MAX_TOKENS]) for text in batch["transcription"]
        ]
        labels = torch.nn.utils.rnn.pad_sequence(texts, batch_first=True, padding_value=IGNORED)
        return {"input_features": features.to(device), "labels": labels.to(device)}

    def correct(batch):
        """If each token is the likeliest after those before it, greedy decoding finds them all."""
        given = inputs(batch)
        labels, guesses = given["labels"], model(**given).logits.argmax(-1)
        return ((guesses == labels) | (labels == IGNORED)).all(1).sum().item()

    training = batchwire.Dataset(address, split=(0.0, 0.8))
    loader = batchwire.Loader(training, 8, shuffle=True)
    held_out = batchwire.Loader(
        batchwire.Dataset(address, split=(0.8, 1.0)), 16, group_by_length=True
    )
    for epoch in range(epochs):
        for batch in loader:
            optimizer.zero_grad()
            model(**inputs(batch)).loss.backward()
            optimizer.step()
        with torch.no_grad():
            share = sum(map(correct, held_out)) / len(held_out.dataset)
        print(f"epoch {epoch}: held-out transcripts with no error {share:.1%}")


def main(folder, seconds):
    """Whisper hears a window of fixed length."""
    audio = {"sample_rate": RATE, "max_seconds": seconds}
    with batchwire_service.local(folder, audio=audio) as server:
        train(server.address, seconds, epochs=3)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        main(sys.argv[1], seconds=30)
    else:
        with tempfile.TemporaryDirectory() as made_up:
            make_clips(Path(made_up))
            main(made_up, seconds=1)
