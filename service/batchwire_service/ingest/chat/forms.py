"""Other forms of a conversation, for a template that fails on the stored one or loses some of it.

Each form says the same in other keys or types. None adds, drops or reorders a message.
"""

import contextlib
import json
import re
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import combinations
from typing import Any

from batchwire_service.ingest.chat.control import END, START
from batchwire_service.ingest.chat.messages import (
    ARGUMENTS,
    ASSISTANT,
    REASONING,
    ChatError,
    Conversation,
    Message,
    are_text_parts,
    as_tool,
    json_or_text,
)
from batchwire_service.ingest.chat.template import Template

_Change = Callable[[Conversation], Conversation]

_INLINE = re.compile(rf"(?s)\s*(?:{START}?<think>{END}?)?(.*?){START}?</think>{END}?\s*")
# For each role, the shortest conversation that has it.
_ORDERS = {
    "system": ["system", "user"],
    "user": ["user"],
    ASSISTANT: ["user", ASSISTANT],
    "tool": ["user", ASSISTANT, "tool"],
}


class Forms:
    """Gives the forms to try with one template."""

    def __init__(self, template: Template) -> None:
        self._template = template
        changes = [_with_object_arguments, _with_text_arguments, _with_system_role, _with_text]
        if "<think>" in template.source:
            changes.append(_with_reasoning_inline)
        changes += [_with_reasoning_apart, self._with_parts]
        self._changes: list[_Change] = [*map(_to_each, changes), _with_wrapped_tools]

    def __call__(self, stored: Conversation) -> Iterator[Conversation]:
        """The stored form, and then the others, with the fewest changes first."""
        if any(isinstance(each.get("content"), list) for each in stored.messages):
            stored = _to_each(self._without_unknown_parts)(stored)
        yield stored
        useful = [change for change in self._changes if change(stored) != stored]
        for count in range(1, len(useful) + 1):
            for changes in combinations(useful, count):
                form = stored
                for change in changes:
                    form = change(form)
                yield form

    def _without_unknown_parts(self, message: Message) -> Message:
        if message["role"] in self._roles_with_parts or not are_text_parts(message.get("content")):
            return message
        return _with_text(message)

    def _with_parts(self, message: Message) -> Message:
        """The content is a list of one part."""
        if "content" in message and message["role"] in self._roles_with_parts:
            return message | {"content": _parts(_with_text(message)["content"])}
        return message

    @cached_property
    def _roles_with_parts(self) -> set[str]:
        """Other templates fail on a list of parts, print it as Python does, or leave it out."""
        words, found = "One part\nof text", set[str]()
        for role, order in _ORDERS.items():
            for other in ("Hello", _parts("Hello")):
                sample = [
                    {"role": each, "content": _parts(words) if each == role else other}
                    for each in order
                ]
                with contextlib.suppress(ChatError):
                    if words in self._template.render(Conversation(sample)).text:
                        found.add(role)
        return found


def _to_each(change: Callable[[Message], Message]) -> _Change:
    return lambda whole: whole._replace(messages=list(map(change, whole.messages)))


def _parts(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text}]


def _dumped(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _with_text(message: Message) -> Message:
    """Text parts are joined, and a tool's result of another type becomes JSON text."""
    content = message.get("content")
    if are_text_parts(content):
        return message | {"content": "".join(part["text"] for part in message["content"])}
    return message if content is None else message | {"content": _dumped(content)}


def _with_object_arguments(message: Message) -> Message:
    return _with_usual_calls(message, json_or_text)


def _with_text_arguments(message: Message) -> Message:
    return _with_usual_calls(message, _dumped)


def _with_usual_calls(message: Message, convert: Callable[[Any], Any]) -> Message:
    """The message has `content`, and calls only as a `function` with converted `arguments`."""

    def usual(call: Any) -> Any:
        function = call.get("function", call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or "name" not in function:
            return call
        arguments = convert(next(filter(None, map(function.get, ARGUMENTS)), {}))
        rest = {key: value for key, value in function.items() if key not in ARGUMENTS[1:]}
        outer = {key: value for key, value in call.items() if key not in ARGUMENTS}
        return {"type": "function"} | outer | {"function": rest | {"arguments": arguments}}

    changed = {"content": ""} | message
    calls = changed.pop("tool_calls", None)
    return changed | {"tool_calls": list(map(usual, calls))} if calls else changed


def _with_system_role(message: Message) -> Message:
    return message | {"role": "system"} if message["role"] == "developer" else message


def _with_reasoning_inline(message: Message) -> Message:
    thought, content = message.get("reasoning_content"), _with_text(message).get("content", "")
    if not thought or not isinstance(thought, str):
        return message
    rest = {key: value for key, value in message.items() if key not in REASONING}
    return rest | {"content": f"<think>\n{thought}\n</think>\n\n{content}"}


def _with_reasoning_apart(message: Message) -> Message:
    """The reasoning is out of the content, and has every name that templates know it by."""
    if thought := message.get("reasoning_content"):
        return dict.fromkeys(REASONING, thought) | message
    content = message.get("content")
    if message["role"] != ASSISTANT or not isinstance(content, str):
        return message
    if not (found := _INLINE.match(content)) or "<think>" in found[1]:
        return message
    thought, answer = found[1].strip(), content[found.end() :]
    return message | dict.fromkeys(REASONING, thought) | {"content": answer}


def _with_wrapped_tools(conversation: Conversation) -> Conversation:
    """Each tool is a `function`, and a row without tools has an empty list of them."""
    tools = conversation.tools or []
    return conversation._replace(tools=[t if "function" in t else as_tool(t) for t in tools])
