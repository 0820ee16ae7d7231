"""Every chat template that TRL ships, on every kind of conversation, beside transformers."""

import copy
import json
import re
from types import SimpleNamespace

import jinja2
import pytest
from transformers import AutoTokenizer
from transformers.utils import chat_template_utils

from batchwire_service.config.tokenizing import TokenizeSettings
from batchwire_service.ingest.chat.formatter import Formatter
from batchwire_service.ingest.chat.messages import ChatError, conversation, messages_in
from batchwire_service.ingest.chat.template import TODAY
from batchwire_service.ingest.tokenizer import Tokenizer
from support.chat import save_tokenizer
from support.trl_templates import ROWS, TAGS, TEMPLATES

WORD = re.compile(r"(?:ASKED|FOUND|SAID|THOUGHT)[a-z]*\d")
# GLM has no token of its own to end a turn. The next role's does.
NEXT_ROLE = ("<|user|>", "<|observation|>")
STOPS = (
    *NEXT_ROLE,
    *("<eos>", "</s>", "<|im_end|>", "<|eot_id|>", "<|eot|>", "<|end|>", "<|return|>", "<|call|>"),
    *("<turn|>", "<|tool_response>", "<end_of_turn>", "<end_of_utterance>", "</assistant>"),
    *("<|END_OF_TURN_TOKEN|>", "<|content_model_end_sampling|>", "▁sentence\uff5c>"),
)
# These write no stop token there.
UNENDED = {
    ("deepseek_r1_distill_training", "result of JSON"),
    ("deepseek_r1_distill_v2_training", "result of JSON"),
    ("deepseekv3_v3_training", "result of JSON"),
    ("diffusion_gemma", "two results"),
    ("diffusion_gemma_training", "two results"),
}


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    folder = save_tokenizer(tmp_path_factory.mktemp("model"), additional_special_tokens=TAGS)
    return AutoTokenizer.from_pretrained(folder)


def formatter_of(reference, name):
    templates = {"default": TEMPLATES[name]}
    tokenizer = Tokenizer(reference.backend_tokenizer, reference.special_tokens_map, templates)
    return Formatter(tokenizer, TokenizeSettings(tokenizer=name, chat=True))


def forms(messages):
    """The messages as they are, and as someone would rewrite them for other templates."""

    def with_arguments(message, convert):
        calls = [
            call | {"function": {**given, "arguments": convert(given["arguments"])}}
            for call in message.get("tool_calls", [])
            for given in [call["function"]]
        ]
        return message | (
            {"tool_calls": calls, "content": message["content"] or ""} if calls else {}
        )

    def inline(message):
        thought = message.get("reasoning_content")
        words = f"<think>\n{thought}\n</think>\n\n{message['content']}"
        return {"role": message["role"], "content": words} if thought else message

    yield messages
    messages = [m | {"role": m["role"].replace("developer", "system")} for m in messages]
    objects = [
        with_arguments(m, lambda a: json.loads(a) if isinstance(a, str) else a) for m in messages
    ]
    yield objects
    yield [
        with_arguments(m, lambda a: a if isinstance(a, str) else json.dumps(a)) for m in messages
    ]
    yield [m | {"content": [{"type": "text", "text": m["content"]}]} for m in objects]
    yield list(map(inline, messages))


def whole_text(reference, source, row):
    """What transformers renders for the first form of which nothing is lost, or None."""
    needed = set(WORD.findall(json.dumps(row))) - {"THOUGHT1"}
    for index, messages in enumerate(forms(row["messages"])):
        if index == 4 and "<think>" not in source:
            break
        try:
            text = reference.apply_chat_template(
                messages, row.get("tools"), chat_template=source, tokenize=False
            )
        except (jinja2.TemplateError, TypeError):
            continue
        if needed <= set(WORD.findall(text)) and '\\"city' not in text:
            return text
    return None


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_template_loses_nothing_or_refuses(reference, monkeypatch, name):
    monkeypatch.setattr(chat_template_utils, "datetime", SimpleNamespace(now=lambda: TODAY))
    source, formatter = TEMPLATES[name], formatter_of(reference, name)
    for kind, row in ROWS.items():
        expected = whole_text(reference, source, row)
        given = conversation(row, [], messages_in(row, "messages"))
        if expected is None:
            assert kind not in ("plain", "multi-turn")
            with pytest.raises(ChatError, match="Give another template"):
                formatter(given)
            continue
        text, spans = formatter(given)
        added = NEXT_ROLE if name.startswith("glm") and "training" not in name else [""]
        assert text in [expected + token for token in added], kind
        turns = [text[start:end].rstrip() for start, end in spans]
        learned = set(WORD.findall(" ".join(turns)))
        wanted = set(WORD.findall(json.dumps(row["messages"]))) & set(WORD.findall(text))
        wanted = {word for word in wanted if word.startswith(("SAID", "THOUGHT"))}
        # Markers decide for themselves whether reasoning is learned.
        free = {"THOUGHT1", "THOUGHT2"} if "endgeneration" in source else set()
        assert learned - free == wanted - free, kind
        ends = {end for _, end in spans} - {start for start, _ in spans}
        is_ended = all(text[:end].rstrip().endswith(STOPS) for end in ends)
        assert is_ended == ((name, kind) not in UNENDED), kind


def test_tools_that_a_template_groups_by_namespace(reference):
    row = json.loads(json.dumps(ROWS["tools"]).replace("SAIDname", "user.find_"))
    formatter = formatter_of(reference, "muse_glimmer")
    text, _ = formatter(conversation(row, [], messages_in(row, "messages")))
    assert "user.find_2" in text


@pytest.mark.parametrize("result", ["", "4", "call", {"ok": True}])
def test_results_within_a_turn_are_learned_as_trl_marks_them(reference, result):
    row = copy.deepcopy(ROWS["result"])
    row["messages"][2]["content"] = result
    given, learned = conversation(row, [], messages_in(row, "messages")), []
    for name in ("gemma4", "gemma4_training"):
        text, spans = formatter_of(reference, name)(given)
        learned.append("".join(text[start:end] for start, end in spans).rstrip())
    assert learned[0] == learned[1]
