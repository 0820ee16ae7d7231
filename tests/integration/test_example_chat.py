"""The chat example, with its own settings but a tiny model, killed and resumed."""

import json
import random
import tomllib

import pytest
import torch
import transformers

from batchwire import Dataset, Loader
from support import corpus
from support.folders import lines
from support.processes import ROOT
from support.servers import serve_all
from support.stacks import PYTHON, launch, rows_of, weights

WORDS = [*corpus.WORDS, "user", "assistant"]
TEMPLATE = (
    "{% for turn in messages %}{{ turn.role }} {{ turn.content }} {{ eos_token }} {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)


def conversation(chance):
    """The assistant only ever says w7."""
    turns = []
    for _ in range(chance.randint(1, 2)):
        question = " ".join(chance.choices(corpus.WORDS[10:], k=chance.randint(1, 8)))
        answer = " ".join(["w7"] * chance.randint(1, 3))
        turns += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    return {"messages": turns}


@pytest.fixture
def model(tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(WORDS), num_hidden_layers=1, **sizes)
    (made := transformers.LlamaForCausalLM(config)).save_pretrained(folder := tmp_path / "model")
    corpus.tokenizer(folder / "tokenizer.json", WORDS)
    described = {"eos_token": WORDS[corpus.END], "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(described))
    yield folder, made
    PYTHON.close()


def test_a_killed_run_resumes_on_other_ranks_with_the_same_batches(tmp_path, model):
    (folder, untrained), chance = model, random.Random(0)
    (tmp_path / "chats.jsonl").write_text(lines(*(conversation(chance) for _ in range(150))))
    datasets = tomllib.loads((ROOT / "examples/chat/batchwire.toml").read_text())["datasets"]
    datasets["chats"]["tokenize"]["tokenizer"], datasets["chats"]["pack"]["length"] = folder, 32
    with serve_all(tmp_path, datasets) as server:
        loader = Loader(Dataset(server.address), 12, shuffle=True, device="cpu")
        batches = [*loader, *loader]
        call = "finetune.train", server.address, folder
        unbroken = launch(tmp_path / "unbroken", *call, tmp_path / "other")
        killed = launch(tmp_path / "killed", *call, tmp_path / "saved", ranks=2, kill_at=7)
        resumed = launch(tmp_path / "resumed", *call, tmp_path / "saved", ranks=3)
    assert {WORDS[i] for b in batches for i in b["labels"].unique()[1:]} == {"w7", "<|endoftext|>"}
    expected = list(map(rows_of, batches))
    assert killed.batches()[:5] + resumed.batches() == unbroken.batches() == expected
    assert len(expected) > 10
    assert resumed.result == pytest.approx(unbroken.result, abs=2e-5)
    assert resumed.result != pytest.approx(weights(untrained), abs=5e-4)
