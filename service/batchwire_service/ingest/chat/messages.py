"""Reading a stored row as a conversation: the plain values that a template takes."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import pyarrow as pa

from batchwire_proto import nesting
from batchwire_service.config.tokenizing import FUNCTIONS, SYSTEM, TOOLS, VARIABLES
from batchwire_service.ingest.chat.control import END, START

Message = dict[str, Any]
# A prompt or an answer: plain text, or messages.
Said = str | list[Message]
# The start and the end of some characters of a text.
Span = tuple[int, int]

ASSISTANT = "assistant"
# The names by which templates know a message's reasoning, and writers a call's arguments.
REASONING = ("reasoning_content", "thinking", "reasoning")
ARGUMENTS = ("arguments", "args", "parameters", "input")

_SHAREGPT_ROLES = {
    "system": "system",
    **dict.fromkeys(["human", "user"], "user"),
    **dict.fromkeys(["gpt", "assistant", "chatgpt", "model", "function_call"], ASSISTANT),
    **dict.fromkeys(["observation", "tool", "function_response"], "tool"),
}
_MESSAGE_KEYS = ({"role", "content"}, {"role", "tool_calls"}, {"from", "value"})
# Other places in which reasoning is saved: keys of a message, and types of a content's parts.
_OTHER_REASONING = ("thought", "tool_plan", "thinking_blocks", "reasoning_details")
_REASONING_PARTS = ("thinking", "reasoning", "reasoning_text")
_THINK = re.compile(
    rf"{START}?(?:[<\[◁](/?)(?:\w+:)?think(?:ing)?[>\]▷]|<\|channel>|<channel(\|)>){END}?", re.I
)
# Keys with which trainers say whether a message is learned, and the value that says it is not.
_UNLEARNED = {
    **dict.fromkeys(["weight", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask"], 0),
    **dict.fromkeys(["loss", "calculate_loss", "compute_loss", "learn"], False),
    **dict.fromkeys(["train", "training", "trainable"], False),
    "masked": True,
}
# These say so too, but for a part of a message, or with a value that may mean either.
_UNCLEAR = ("mask", "train_detail", "training_detail")
_MEDIA = ("images", "audio", "audios", "videos")


class ChatError(Exception):
    """A row is malformed. The message is shown after the row's file and number."""


class Conversation(NamedTuple):
    """The messages of one row, and what else the template gets for it.

    Attributes:
        variables: The row's `chat_template_kwargs`.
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
        return json_or_text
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


def json_or_text(value: Any) -> Any:
    """The value that a JSON text holds. Anything else is returned as it is."""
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
        value = json_or_text(value)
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
        tools = (tools or []) + list(map(as_tool, functions))
    return Conversation(messages, tools, variables, len(messages) - len(rest))


def as_tool(function: Any) -> dict[str, Any]:
    return {"type": "function", "function": function}


def _tools(row: Mapping[str, Any], column: str) -> list[Any] | None:
    tools = None if row.get(column) == "" else _parsed(row.get(column), repr(column))
    if tools is None:
        return None
    if isinstance(tools, list):
        tools = list(map(json_or_text, tools))
        if all(isinstance(tool, dict) for tool in tools):
            return tools
    raise ChatError(f"{column!r} is not a list of JSON schemas. Leave it out with `columns`")


def _message(item: Any, name: str) -> Message:
    item = json_or_text(item)
    if not isinstance(item, dict):
        raise ChatError(f"{name} is not an object with `role` and `content`")
    message = {key: value for key, value in item.items() if value is not None}
    if "role" not in message and "from" in message:
        message = _from_sharegpt(message, name)
    if not isinstance(message.get("role"), str):
        raise ChatError(f"{name} has no `role`, nor ShareGPT's `from`")
    if message["role"] == "function":
        message["role"] = "tool"
    if len(message) == 2 and isinstance(message.get("content"), str):
        return message
    if _is_unlearned(message, name):
        message["weight"] = 0
    message = _with_reasoning(message)
    # OpenAI's older form of a call, and its form of an answer that declines.
    if (call := message.pop("function_call", None)) and not message.get("tool_calls"):
        message["tool_calls"] = [as_tool(_parsed(call, f"`function_call` in {name}"))]
    if message.get("refusal") and not message.get("content"):
        message["content"] = message.pop("refusal")
    if "tool_calls" in message:
        calls = _parsed(message["tool_calls"] or [], f"`tool_calls` in {name}") or []
        message["tool_calls"] = calls if isinstance(calls, list) else [calls]
    return _with_checked_content(message, name)


def _is_unlearned(message: Message, name: str) -> bool:
    """Whether a key of the assistant's message, or of all its parts, says not to learn it."""
    if message["role"] != ASSISTANT:
        return False

    def says_so(holder: Message) -> bool:
        for key in _UNCLEAR:
            if holder.get(key) not in (None, []):
                raise ChatError(
                    f"{name} has `{key}`, which does not say of the whole message whether it is "
                    "learned. Replace it with a `weight` of 0 or 1"
                )
        given = {key: holder[key] for key in _UNLEARNED if holder.get(key) is not None}
        for key, value in given.items():
            if value not in (0, 1):
                raise ChatError(
                    f"{name} has the {key} {value!r}, which is not 0 or 1. Remove or rename that "
                    "key if it does not say whether the turn is learned"
                )
        return any(value == _UNLEARNED[key] for key, value in given.items())

    parts = {says_so(part) for part in _parts_of(message)}
    if len(parts) > 1:
        raise ChatError(f"only some parts of {name} are to be learned. Make them separate messages")
    return says_so(message) or True in parts


def _parts_of(message: Message) -> list[dict[str, Any]]:
    content = message.get("content")
    return [part for part in content if isinstance(part, dict)] if isinstance(content, list) else []


def _with_reasoning(message: Message) -> Message:
    """The message with any reasoning under the two names that transformers gives a template."""
    found = [message[key] for key in REASONING if key in message]
    if message["role"] == ASSISTANT:
        thoughts = [part for part in _parts_of(message) if part.get("type") in _REASONING_PARTS]
        if thoughts and not any(found):
            message["content"] = [part for part in message["content"] if part not in thoughts]
        others = map(_words_of, [thoughts, *map(message.get, _OTHER_REASONING)])
        found = found if any(found) else list(filter(None, others)) or found
    return {"thinking": found[0], **message, "reasoning_content": found[0]} if found else message


def _words_of(block: Any) -> str:
    """The text of reasoning that an API has saved in blocks, without their signatures."""
    if isinstance(block, dict):
        block = [block.get(key) for key in ("text", "summary", *REASONING)]
    if isinstance(block, list):
        return "".join(map(_words_of, block))
    return block if isinstance(block, str) else ""


def _with_checked_content(message: Message, name: str) -> Message:
    content = message.get("content")
    others = ("tool_calls", "reasoning_content", "function_calls", "tool_responses")
    if content is None and not any(map(message.get, others)):
        raise ChatError(f"{name} has no `content` or `tool_calls`")
    if message["role"] == "tool":
        return message
    if isinstance(content, dict):
        raise ChatError(f"{name} has an object as its `content`, which must be text")
    if isinstance(content, list):
        message["content"] = content = list(map(_as_text_part, content))
    if any(map(message.get, _MEDIA)) or (isinstance(content, list) and not are_text_parts(content)):
        raise ChatError(
            f"{name} has a part that is not text, and only text is tokenized. For images, run the "
            "model's processor in a `map`, as examples/chat/vision.py does"
        )
    return message


def _as_text_part(part: Any) -> Any:
    kind = part.get("type") if isinstance(part, dict) else None
    if kind in ("refusal", "input_text", "output_text"):
        return {"type": "text", "text": part.get("refusal") or part.get("text")}
    return part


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
    return role | {"tool_calls": list(map(as_tool, calls))} | message


def are_text_parts(content: Any) -> bool:
    return isinstance(content, list) and all(
        isinstance(part, dict)
        and part.get("type", "text") == "text"
        and isinstance(part.get("text"), str)
        for part in content
    )


def reasoning_in(text: str) -> Span:
    """Where the assistant's text has its reasoning, between tags such as `<think>`.

    The opening tag may be absent, since a generation prompt may give it.
    """
    start = 0
    for tag in _THINK.finditer(text):
        if tag[1] or tag[2]:
            return start, tag.start()
        start = start or tag.end()
    return 0, 0
