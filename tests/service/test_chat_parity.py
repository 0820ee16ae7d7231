"""`tokenize.chat` gives the tokens and the assistant mask that transformers gives."""

import json
import random
import sys

import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
from transformers import AutoTokenizer

from support import chat
from support.chat import STYLES, marked, save_rows, save_tokenizer, turns, unmarked
from support.processes import succeed
from support.rows import contents

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def expected(tokenizer, rows, template=None):
    found = {"input_ids": [], "labels": []}
    for row in rows:
        made = tokenizer.apply_chat_template(
            row["messages"],
            tools=row.get("tools"),
            chat_template=template,
            return_assistant_tokens_mask=True,
        )
        pairs = zip(made["input_ids"], made["assistant_masks"], strict=True)
        found["input_ids"].append(made["input_ids"])
        found["labels"].append([token if is_learned else -100 for token, is_learned in pairs])
    return found


@pytest.mark.parametrize("form", [marked, unmarked])
@pytest.mark.parametrize("style", STYLES)
def test_styles_of_template(tmp_path, prepared, style, form):
    folder = save_tokenizer(tmp_path / "model", chat_template=form(STYLES[style]))
    generator = random.Random(style)
    rows = [chat.random_row(generator, with_tools=style in ("llama", "qwen")) for _ in range(80)]
    path = save_rows(tmp_path / "t.jsonl", rows)
    table = prepared(path, tokenize={"tokenizer": str(folder), "chat": True})
    reference = AutoTokenizer.from_pretrained(folder)
    assert contents(table) == expected(reference, rows, marked(STYLES[style]))


@pytest.mark.parametrize("kind", ["trims", "lowers", "pieces", "prefixed pieces"])
def test_kinds_of_tokenizer(tmp_path, prepared, kind):
    """The tokens of some do not spell their text."""
    template = marked(chat.MISTRAL.replace("eos_token }}»", "' ' }}»more{{ eos_token }}"))
    folder = save_tokenizer(tmp_path / "model", chat_template=template)
    made = Tokenizer.from_file(str(folder / "tokenizer.json"))
    if kind == "trims":
        made.post_processor = processors.ByteLevel(trim_offsets=True)
    elif kind == "lowers":
        made.normalizer = normalizers.Lowercase()
    else:
        pieces = [*chat.SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "▁the", "▁more"]
        made = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 0, True))
        scheme = "never" if kind == "pieces" else "always"
        made.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme)
        made.add_special_tokens(chat.SPECIAL)
    made.save(str(folder / "tokenizer.json"))
    generator = random.Random(kind)
    rows = [chat.random_row(generator) for _ in range(40)]
    rows = [row for row in rows if row["messages"][-1]["content"].strip()]
    path = save_rows(tmp_path / "t.jsonl", rows)
    table = prepared(path, tokenize={"tokenizer": str(folder), "chat": True})
    assert contents(table) == expected(AutoTokenizer.from_pretrained(folder), rows)


@pytest.fixture(scope="module")
def smol():
    try:
        return AutoTokenizer.from_pretrained(SMOL)
    except OSError:
        pytest.skip("the Hugging Face Hub cannot be reached")


def test_a_real_tokenizer(tmp_path, prepared, smol):
    generator = random.Random(0)
    rows = [chat.random_row(generator) for _ in range(300)]
    rows.append({"messages": turns("Count  12 things", "Well:\n\n1. one\n\n2. two")})
    path = save_rows(tmp_path / "t.jsonl", rows)
    found = contents(prepared(path, tokenize={"tokenizer": SMOL, "chat": True}))
    assert found["input_ids"] == [smol.apply_chat_template(r["messages"]).input_ids for r in rows]
    system = {"role": "system", "content": smol.chat_template.split("system\n")[1].split("<|")[0]}
    for row in rows:
        row["messages"][:0] = [system] * (row["messages"][0]["role"] != "system")
    assert found == expected(smol, rows, marked(chat.CHATML))


def test_a_warm_cache_serves_offline(smol):
    program = f"""
from batchwire_service.config.tokenizing import TokenizeSettings
from batchwire_service.ingest.tokenizer import load
loaded = load(TokenizeSettings(tokenizer={SMOL!r}, chat=True))
print(loaded.end_token, *loaded.templates)"""
    printed = succeed(sys.executable, "-c", program, env={"HF_HUB_OFFLINE": "1"})
    assert printed.split() == ["<|im_end|>", "default"]


def test_a_cache_with_tokenizer_json_alone_serves_offline(tmp_path):
    repository, commit = tmp_path / "models--some--model", "a" * 40
    for name in ("snapshots", "refs"):
        (repository / name).mkdir(parents=True)
    (save_tokenizer(repository / "snapshots" / commit) / "tokenizer_config.json").unlink()
    (repository / "refs/main").write_text(commit)
    program = """
from batchwire_service.config.tokenizing import TokenizeSettings
from batchwire_service.ingest.tokenizer import load
loaded = load(TokenizeSettings(tokenizer="some/model"))
print(loaded.end_token, loaded.backend.token_to_id("<eos>"))"""
    env = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    assert succeed(sys.executable, "-c", program, env=env).split() == ["None", "1"]


def test_the_config_adds_tokens_for_chat_alone(tmp_path, prepared):
    size = len(AutoTokenizer.from_pretrained(save_tokenizer(tmp_path / "model")))
    flags = {"lstrip": False, "rstrip": True, "normalized": False, "special": True}
    folder = save_tokenizer(
        tmp_path / "model",
        chat_template=marked(chat.CHATML.replace("'<|im_end|>'", "'<end>' + pad_token")),
        added_tokens_decoder={
            "2": {"content": "<|im_start|>", **flags, "lstrip": True},
            str(size): {"content": "<end>", **flags},
        },
        pad_token={"__type": "AddedToken", "content": "<pad>", **flags},
        additional_special_tokens=["<extra>"],
    )
    rows = [{"messages": turns("a <extra> b", "c <end>  d"), "text": "<end>"}]
    path = save_rows(tmp_path / "t.jsonl", rows)
    found = contents(prepared(path, tokenize={"tokenizer": str(folder), "chat": True}))
    assert {size, size + 1, size + 2} <= set(found["input_ids"][0])
    assert found == expected(AutoTokenizer.from_pretrained(folder), rows) | {"text": ["<end>"]}
    assert max(contents(prepared(path, tokenize=str(folder)))["input_ids"][0]) < size


@pytest.mark.parametrize("saved", ["in the config", "as files"])
def test_named_templates(tmp_path, prepared, saved):
    named = {"default": marked(chat.CHATML), "tool_use": marked(chat.QWEN)}
    listed = [{"name": name, "template": template} for name, template in named.items()]
    folder = save_tokenizer(tmp_path / "model", chat_template=listed)
    reference = AutoTokenizer.from_pretrained(folder)
    if saved == "as files":
        reference.save_pretrained(folder)
        config = json.loads((folder / "tokenizer_config.json").read_text())
        (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": "old"}))
    rows = [{"messages": turns("a", "b")}, {"messages": turns("a", "b"), "tools": [{"name": "f"}]}]
    path = save_rows(tmp_path / "t.jsonl", rows)
    table = prepared(path, tokenize={"tokenizer": str(folder), "chat": True})
    assert contents(table) == expected(reference, rows)
