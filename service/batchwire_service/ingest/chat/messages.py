"""The forms in which conversations are saved, as the plain values that a template takes."""

import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import pyarrow as pa

from batchwire_proto import nesting
from batchwire_service.config.tokenizing import FUNCTIONS, SYSTEM, TOOLS, VARIABLES

Message = dict[str, Any]
# The start and the end of some characters of a text.
Span = tuple[int, int]

ASSISTANT = "assistant"

_SHAREGPT_ROLES = {
    "system": "system",
    **dict.fromkeys(["human", "user"], "user"),
    **dict.fromkeys(["gpt", "assistant", "chatgpt", "model", "function_call"], ASSISTANT),
    **dict.fromkeys(["observation", "tool", "function_response"], "tool"),
}
_MESSAGE_KEYS = ({"role", "content"}, {"role", "tool_calls"}, {"from", "value"})
_REASONING = ("reasoning_content", "thinking", "reasoning")


class ChatError(Exception):
    """What is wrong with a row, in words that follow its file and number."""


class Conversation(NamedTuple):
    """One row.

    Attributes:
        variables: The row's own, for the template.
        first_learned: The messages before this one are a prompt.
    """

    messages: list[Message]
    tools: list[Any] | None = None
    variables: Mapping[str, Any] = {}
    first_learned: int = 0

    def is_learned(self, index: int) -> bool:
        return index >= self.first_learned and self.messages[index].get("weight") != 0

    def assistant_turns(self) -> list[int]:
        return [index for index, each in enumerate(self.messages) if each["role"] == ASSISTANT]


def stored_values(column: pa.Array) -> list[Any]:
    """A column's rows, without the nulls that a struct has for the keys that a row lacks."""
    column = nesting.plain(column)
    return list(map(_restorer(column.type), column.to_pylist()))


def _restorer(kind: pa.DataType) -> Callable[[Any], Any]:
    if isinstance(kind, pa.JsonType):
        return _json_or_text
    kind = nesting.plain_type(kind)
    if pa.types.is_struct(kind):
        members = {field.name: _restorer(field.type) for field in kind}
        return lambda row: row and {k: members[k](v) for k, v in row.items() if v is not None}
    if pa.types.is_map(kind):
        value = _restorer(kind.item_type)
        return lambda pairs: None if pairs is None else {k: value(v) for k, v in pairs}
    if nesting.is_list(kind):
        item = _restorer(kind.value_type)
        return lambda items: items and list(map(item, items))
    return lambda value: value


def _json_or_text(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _parsed(value: Any, name: str) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise ChatError(f"{name} is the text {value[:40]!r}, which is not valid JSON") from None


def holds_messages(value: Any) -> bool:
    """Whether a prompt or a completion is messages, and not plain text."""
    if isinstance(value, list):
        return True
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        value = _json_or_text(value)
    return _is_message(value[0] if isinstance(value, list) and value else value)


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and any(value.keys() >= keys for keys in _MESSAGE_KEYS)


def messages_in(row: Mapping[str, Any], column: str) -> list[Message]:
    items = _parsed(row[column], repr(column))
    if not items:
        raise ChatError(f"{column!r} has no messages")
    items = [items] if _is_message(items) else items
    if not isinstance(items, list):
        raise ChatError(f"{column!r} is not a list of messages")
    return [_message(item, f"message {i} of {column!r}") for i, item in enumerate(items)]


def conversation(
    row: Mapping[str, Any], prompt: list[Message], rest: list[Message]
) -> Conversation:
    """The messages, with what the row's other columns add. Nothing in `prompt` is learned."""
    messages = prompt + rest
    if system := row.get(SYSTEM):
        if not isinstance(system, str):
            raise ChatError(f"{SYSTEM!r} is not text. Leave it out with `columns`")
        if messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system})
        elif messages[0].get("content") != system:
            raise ChatError(
                f"the column {SYSTEM!r} and the first message give different system prompts. "
                "Leave the column out with `columns`"
            )
    variables = _parsed(row.get(VARIABLES) or {}, repr(VARIABLES)) or {}
    if not isinstance(variables, dict):
        raise ChatError(f"{VARIABLES!r} is not an object")
    tools = _tools(row, TOOLS)
    if functions := _tools(row, FUNCTIONS):
        tools = (tools or []) + list(map(_as_tool, functions))
    return Conversation(messages, tools, variables, len(messages) - len(rest))


def _as_tool(function: Any) -> dict[str, Any]:
    return {"type": "function", "function": function}


def _tools(row: Mapping[str, Any], column: str) -> list[Any] | None:
    tools = None if row.get(column) == "" else _parsed(row.get(column), repr(column))
    if tools is None:
        return None
    if isinstance(tools, list):
        tools = list(map(_json_or_text, tools))
        if all(isinstance(tool, dict) for tool in tools):
            return tools
    raise ChatError(f"{column!r} is not a list of JSON schemas. Leave it out with `columns`")


def _message(item: Any, name: str) -> Message:
    item = _json_or_text(item)
    if not isinstance(item, dict):
        raise ChatError(f"{name} is not an object with `role` and `content`")
    message = {key: value for key, value in item.items() if value is not None}
    if "role" not in message and "from" in message:
        message = _from_sharegpt(message, name)
    if not isinstance(message.get("role"), str):
        raise ChatError(f"{name} has no `role`, nor ShareGPT's `from`")
    if message.get("weight", 1) not in (0, 1):
        raise ChatError(f"{name} has the weight {message['weight']!r}, which is not 0 or 1")
    # Templates know reasoning by different names, and transformers gives it these two.
    if reasoning := [message[key] for key in _REASONING if key in message]:
        message = {"thinking": reasoning[0], **message, "reasoning_content": reasoning[0]}
    # OpenAI's older form of a call, and of its answer.
    if (call := message.pop("function_call", None)) and not message.get("tool_calls"):
        message["tool_calls"] = [_as_tool(_parsed(call, f"`function_call` in {name}"))]
    if message["role"] == "function":
        message["role"] = "tool"
    if "tool_calls" in message:
        message["tool_calls"] = _parsed(message["tool_calls"] or [], f"`tool_calls` in {name}")
    content = message.get("content")
    if content is None and not (reasoning or message.get("tool_calls")):
        raise ChatError(f"{name} has no `content` or `tool_calls`")
    if isinstance(content, dict) and message["role"] != "tool":
        raise ChatError(f"{name} has an object as its `content`, which must be text")
    if isinstance(content, list) and message["role"] != "tool" and not are_text_parts(content):
        raise ChatError(f"{name} has a part that is not text, and only text is tokenized")
    return message


def _from_sharegpt(message: Message, name: str) -> Message:
    speaker, value = message.pop("from"), message.pop("value", None)
    if not isinstance(speaker, str) or speaker not in _SHAREGPT_ROLES:
        known = ", ".join(_SHAREGPT_ROLES)
        raise ChatError(f"{name} is from {speaker!r}, which is none of {known}")
    role = {"role": _SHAREGPT_ROLES[speaker]}
    if speaker != "function_call" or value is None:
        return role | ({} if value is None else {"content": value}) | message
    calls = _parsed(value, name)
    calls = calls if isinstance(calls, list) else [calls]
    if not all(isinstance(call, dict) and "name" in call for call in calls):
        raise ChatError(f"{name} is a function call with no `name`")
    return role | {"tool_calls": list(map(_as_tool, calls))} | message


def are_text_parts(content: Any) -> bool:
    return isinstance(content, list) and all(
        isinstance(part, dict)
        and part.get("type", "text") == "text"
        and isinstance(part.get("text"), str)
        for part in content
    )


def with_parts_joined(message: Message) -> Message:
    if not are_text_parts(message.get("content")):
        return message
    return message | {"content": "".join(part["text"] for part in message["content"])}


def with_plain_calls(message: Message) -> Message:
    """With text as its content and objects as its calls' arguments, as some templates demand."""

    def plain(call: Any) -> Any:
        if not isinstance(call, dict):
            return call
        changes = (("function", plain), ("arguments", _json_or_text))
        return call | {key: change(call[key]) for key, change in changes if key in call}

    calls = message.get("tool_calls")
    changed = {"tool_calls": list(map(plain, calls))} if isinstance(calls, list) else {}
    return message | {"content": message.get("content", "")} | changed


def text_arguments(message: Message) -> list[str]:
    """The arguments of its calls that are JSON text, as OpenAI saves them."""
    calls = message.get("tool_calls")
    functions = [c.get("function", c) for c in calls if isinstance(c, dict)] if calls else []
    found = [each.get("arguments") for each in functions if isinstance(each, dict)]
    return [each for each in found if isinstance(each, str) and each.startswith("{")]
