"""Train a small language model on text that the server tokenizes and packs.

    python examples/language_model.py banking77/train.csv

The data is Banking77, by Casanueva et al., PolyAI.
"""

import csv
import math
import sys
import tempfile
from pathlib import Path

import torch
from tokenizers import ByteLevelBPETokenizer
from torch import nn

import batchwire
import batchwire_service

VOCABULARY, LENGTH, WIDTH = 1000, 64, 64


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.layer = nn.TransformerEncoderLayer(WIDTH, 1, 4 * WIDTH, dropout=0, batch_first=True)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def loss(self, input_ids, position_ids):
        # A token sees only those before it in its own document, which began position_ids ago.
        index = torch.arange(LENGTH, device=input_ids.device)
        back = index[:, None] - index
        hidden = (back < 0) | (back > position_ids[:, :, None])
        states = self.layer(self.tokens(input_ids) + self.positions(position_ids), hidden)
        goes_on = position_ids[:, 1:] > 0
        return nn.functional.cross_entropy(
            self.head(states[:, :-1][goes_on]), input_ids[:, 1:][goes_on]
        )


def make_tokenizer(source, path):
    """A name on the Hub, such as "openai-community/gpt2", would do too. This one is smaller."""
    tokenizer = ByteLevelBPETokenizer(lowercase=True)
    with Path(source).open(encoding="utf-8", newline="") as file:
        texts = (row["text"] for row in csv.DictReader(file))
        tokenizer.train_from_iterator(
            texts, VOCABULARY, show_progress=False, special_tokens=["<|endoftext|>"]
        )
    tokenizer.save(str(path))
    return path


def train(address):
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    loader = batchwire.Loader(
        batchwire.Dataset(address, split=(0.0, 0.95)), 16, shuffle=True, device=device
    )
    held_out = batchwire.Loader(batchwire.Dataset(address, split=(0.95, 1.0)), 1024, device=device)
    model = Model().to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.005)
    for epoch in range(3):
        for batch in loader:
            optimizer.zero_grad()
            model.loss(**batch).backward()
            optimizer.step()
        loss = model.loss(**held_out.batch_at(0)).item()
        print(f"epoch {epoch}: held-out perplexity {math.exp(loss):.1f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        tokenizer = make_tokenizer(sys.argv[1], Path(folder, "tokenizer.json"))
        with batchwire_service.local(sys.argv[1], tokenize=tokenizer, pack=LENGTH) as server:
            train(server.address)
