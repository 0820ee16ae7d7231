"""The chat templates that TRL ships, and conversations of each kind to try on them.

Each thing that is said is a word of its own: ASKED and FOUND words must not be learned, and SAID
and THOUGHT words must.
"""

import json
import re
from importlib.metadata import distribution

TEMPLATES = {
    path.stem: path.read_text("utf-8")
    for path in sorted(distribution("trl").locate_file("trl/chat_templates").glob("*.jinja"))
}
_TAG = r"<\uff5c[^<>\s]+\uff5c>|<[|/]?[A-Za-z_]+\|?>|\[/?[A-Z_]+\]"
# A real tokenizer has its template's tags as added tokens.
TAGS = sorted({tag for source in TEMPLATES.values() for tag in re.findall(_TAG, source)})

_PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}}
_FUNCTIONS = [
    {"name": f"SAIDname{i}", "description": f"ASKEDtool{i}", "parameters": _PARAMETERS}
    for i in (1, 2)
]
TOOLS = [{"type": "function", "function": function} for function in _FUNCTIONS]


def _user(number):
    return {"role": "user", "content": f"ASKED{number}"}


def _answer(number, **keys):
    return {"role": "assistant", "content": f"SAID{number}", **keys}


def _calls(count, content="", dump=lambda arguments: arguments):
    calls = [
        {
            "id": f"call0000{i}",
            "type": "function",
            "function": {"name": f"SAIDname{i}", "arguments": dump({"city": f"SAIDcity{i}"})},
        }
        for i in range(1, count + 1)
    ]
    return {"role": "assistant", "content": content, "tool_calls": calls}


def _result(number):
    keys = {"name": f"SAIDname{number}", "tool_call_id": f"call0000{number}"}
    return {"role": "tool", "content": f"FOUND{number}", **keys}


def _inline(number):
    return {"role": "assistant", "content": f"<think>\nTHOUGHT{number}\n</think>\n\nSAID{number}"}


_MESSAGES = {
    "plain": [_user(1), _answer(1)],
    "multi-turn": [_user(1), _answer(1), _user(2), _answer(2)],
    "system": [{"role": "system", "content": "ASKED0"}, _user(1), _answer(1), _user(2), _answer(2)],
    "developer": [{"role": "developer", "content": "ASKED0"}, _user(1), _answer(1)],
    "call": [_user(1), _calls(1)],
    "call with text": [_user(1), _calls(1, "SAID1")],
    "two calls": [_user(1), _calls(2)],
    "two calls with text": [_user(1), _calls(2, "SAID1")],
    "result": [_user(1), _calls(1), _result(1), _answer(2)],
    "result of JSON": [_user(1), _calls(1, None, json.dumps), _result(1), _answer(2)],
    "two results": [_user(1), _calls(2, "SAID1"), _result(1), _result(2), _answer(2)],
    "reasoning": [
        _user(1),
        _answer(1, reasoning_content="THOUGHT1"),
        _user(2),
        _answer(2, reasoning_content="THOUGHT2"),
    ],
    "inline reasoning": [_user(1), _inline(1), _user(2), _inline(2)],
}
ROWS = {kind: {"messages": messages} for kind, messages in _MESSAGES.items()}
ROWS["tools"] = ROWS["result"] | {"tools": TOOLS}
