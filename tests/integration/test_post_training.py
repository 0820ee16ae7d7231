"""TRL's trainers on a tiny model, beside stock TRL, and killed and resumed."""

import json
import os
import random
import shutil

import pytest

from support import chat, stacks
from support.chat import turns
from support.forking import ForkServer
from support.servers import serve_all

PYTHON = ForkServer(
    "support.trl_scenarios",
    "support.stacks",
    "transformers.models.llama.modeling_llama",
    env=stacks.ENVIRONMENT,
)


def launch(folder, name, *arguments, **options):
    target = f"support.trl_scenarios.{name}"
    return stacks.launch(folder, target, *arguments, python=PYTHON, **options)


def save_reversed(folder):
    """The tiny model's tokenizer, but with the ids of its ordinary tokens reversed."""
    file = chat.save_tokenizer(folder, chat_template=chat.marked(chat.CHATML)) / "tokenizer.json"
    saved = json.loads(file.read_text())
    vocabulary = saved["model"]["vocab"]
    tokens = [token for token in vocabulary if token not in chat.SPECIAL]
    vocabulary |= {a: vocabulary[b] for a, b in zip(tokens, reversed(tokens), strict=True)}
    file.write_text(json.dumps(saved))
    return folder


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """`BATCHWIRE_TEST_MODEL` may name another, whose chat template has generation markers."""
    return os.environ.get("BATCHWIRE_TEST_MODEL") or chat.save_model(tmp_path_factory.mktemp("m"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("rows")


@pytest.fixture(scope="module")
def address(folder, model):
    chance = random.Random(0)

    def text():
        return " ".join(chance.choices(["the", "cat", "12", "say", "yes"], k=chance.randint(1, 9)))

    def pair():
        asked = [text() for _ in range(chance.choice([1, 3]))]
        return {"chosen": turns(*asked, text()), "rejected": turns(*asked, text())}

    rows = {
        "chats": lambda: {"messages": pair()["chosen"], "source": "forum"},
        "completions": lambda: {"prompt": text(), "completion": f" {text()}"},
        "pairs": pair,
        "texts": lambda: {"prompt": f"{text()} ", "chosen": text(), "rejected": f"no {text()}"},
    }
    tokenize = {"tokenizer": str(model), "chat": True}
    datasets = {}
    for name, make in rows.items():
        lines = [make() | {"number": number} for number in range(24)]
        path = chat.save_rows(folder / f"{name}.jsonl", lines)
        datasets[name] = {"path": path, "tokenize": tokenize}
    for name, length in ("packed", 256), ("long", 1100):
        datasets[name] = datasets["chats"] | {"pack": {"length": length, "whole": True}}
    foreign = {"tokenizer": str(save_reversed(folder / "reversed")), "chat": True}
    datasets["foreign pairs"] = datasets["pairs"] | {"tokenize": foreign}
    datasets["foreign"] = datasets["completions"] | {"tokenize": foreign}
    datasets["foreign packed"] = datasets["foreign"] | {"pack": 32}
    with serve_all(folder, datasets) as served:
        yield served.address
    PYTHON.close()


@pytest.mark.parametrize(
    ("kind", "name", "options"),
    [
        ("sft", "chats", {}),
        ("sft", "chats", {"lora": True, "gradient_accumulation_steps": 2}),
        ("sft", "completions", {"gradient_accumulation_steps": 2}),
        ("dpo", "pairs", {"gradient_accumulation_steps": 2}),
        # This loss divides by the number of tokens that are learned.
        ("dpo", "pairs", {"lora": True, "loss_type": "ipo"}),
        ("dpo", "texts", {"lora": True, "loss_type": "ipo", "gradient_accumulation_steps": 2}),
    ],
)
def test_the_losses_are_those_of_stock_trl(address, folder, model, tmp_path, kind, name, options):
    launch(tmp_path / "run", "beside_stock", address, folder, model, kind, name, **options)


def test_every_layout_of_tokens_gives_the_same_loss(address, model, tmp_path):
    launch(tmp_path / "run", "layouts", address, model)


def test_under_a_budget_all_pairs_of_an_update_count_alike(address, model, tmp_path):
    launch(tmp_path / "run", "pairs_count_alike", address, model, ranks=2)


def test_a_short_last_step_of_pairs_is_the_same_on_two_ranks(address, model, tmp_path):
    one, two = (
        launch(tmp_path / f"{n}", "short_last_step", address, model, ranks=n) for n in (1, 2)
    )
    assert two.result == pytest.approx(one.result, abs=1e-6)


@pytest.mark.parametrize(("kind", "lora"), [("sft", True), ("dpo", False)])
def test_a_killed_run_resumes_on_any_number_of_ranks(address, model, tmp_path, kind, lora):
    def run(name, checkpoints, **options):
        call = "resumable", address, model, kind, tmp_path / checkpoints, lora
        return launch(tmp_path / name, *call, **options)

    unbroken, killed = run("unbroken", "own"), run("killed", "saved", kill_at=10)
    # As if the kill had come while the next checkpoint was written.
    shutil.copytree(tmp_path / "own/checkpoint-6", cut_short := tmp_path / "saved/checkpoint-6")
    (cut_short / "trainer_state.json").unlink()
    shutil.copytree(tmp_path / "saved", tmp_path / "copy")
    same, wider = run("same", "saved"), run("wider", "copy", ranks=2)
    assert len(unbroken.batches()) == 12
    for resumed in same, wider:
        assert killed.batches()[:8] + resumed.batches() == unbroken.batches()
    assert same.result == unbroken.result
    assert wider.result == pytest.approx(unbroken.result, abs=1e-6)


def test_what_cannot_work_with_a_loader_is_refused_by_name(address, model, tmp_path):
    launch(tmp_path / "run", "refusals", address, model)


def test_rows_of_another_tokenizer_are_refused(address, model, tmp_path):
    launch(tmp_path / "run", "other_vocabularies", address, model)
