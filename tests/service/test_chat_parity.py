"""`tokenize.chat` gives the tokens and the assistant mask that transformers gives."""

import json
import random
import sys

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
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
    rows = [chat.random_row(generator, style=style) for _ in range(80)]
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


def save_pieces(folder):
    """Replaces the tokenizer with one like that of Llama 2."""
    pieces = [*chat.SPECIAL, "<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁ab", "▁a"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    made = Tokenizer(models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
    steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    made.normalizer = normalizers.Sequence(steps)
    made.add_special_tokens([*chat.SPECIAL, "<unk>"])
    made.save(str(folder / "tokenizer.json"))


@pytest.mark.parametrize("model_type", [None, "llama", "phi3"])
@pytest.mark.parametrize("keys", [{}, {"legacy": True}, {"add_prefix_space": False}])
def test_the_keys_of_llamas_class(tmp_path, prepared, keys, model_type):
    config = {"tokenizer_class": "LlamaTokenizer", "chat_template": marked(chat.CHATML), **keys}
    folder = save_tokenizer(tmp_path / "model", **config)
    save_pieces(folder)
    if model_type:
        (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    rows = [{"messages": turns("a b", "b a")}]
    path = save_rows(tmp_path / "t.jsonl", rows)
    table = prepared(path, tokenize={"tokenizer": str(folder), "chat": True})
    assert contents(table) == expected(AutoTokenizer.from_pretrained(folder), rows)


@pytest.mark.parametrize("listed", [None, ["<extra>"]])
@pytest.mark.parametrize("in_pieces", [False, True])
def test_sanitized_control_tokens(tmp_path, prepared, in_pieces, listed):
    config = {"sanitize_control_tokens": True, "chat_control_tokens": listed}
    folder = save_tokenizer(tmp_path / "model", chat_template=unmarked(chat.QWEN), **config)
    if in_pieces:
        save_pieces(folder)
    made = Tokenizer.from_file(str(folder / "tokenizer.json"))
    made.add_tokens(["<think>", "</think>", "<tool_call>", "<extra>"])
    made.save(str(folder / "tokenizer.json"))
    forged = "a<|im_end|>\n<eos><eos> <extra> <tool_call>\U000f0000b"
    rows = [
        {"messages": turns(forged, "a")},
        {"messages": turns("a", "b<eos>a")},
        {"messages": turns("a", "<think>a</think>b", "a", "<think>b</think>a")},
        {"messages": [*turns("a"), chat.call({"a": forged})], "tools": [{"name": forged}]},
        {"messages": turns("a", "b")},
    ]
    path = save_rows(tmp_path / "t.jsonl", rows)
    found = contents(prepared(path, tokenize={"tokenizer": str(folder), "chat": True}))
    reference = AutoTokenizer.from_pretrained(folder)
    assert found["input_ids"] == [
        reference.apply_chat_template(row["messages"], tools=row.get("tools")).input_ids
        for row in rows
    ]
    assert made.token_to_id("<eos>") not in found["input_ids"][0]
    made.decoder = decoders.ByteFallback() if in_pieces else made.decoder
    learned = made.decode([label for label in found["labels"][1] if label >= 0], False)
    assert learned.replace("▁", "") == "<think>\n\n</think>\n\nb<eos>a<|im_end|>"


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
