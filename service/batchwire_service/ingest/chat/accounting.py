"""Checking that a rendered conversation has all that was said.

To search the text for each message would pass by chance: "4" or "user" occurs elsewhere, and two
messages may be equal. So the template first renders an outline, in which each thing that was said
is a number that occurs nowhere else. A missing number is a loss. The outline also gives the order
of the numbers and the template's own text between them, and so where each thing must be in the
real text. Conversations of one shape share an outline, which is rendered once.
"""

import json
import re
from collections.abc import Iterator
from enum import Enum, auto
from typing import Any, NamedTuple

from batchwire_service.ingest.chat import control
from batchwire_service.ingest.chat.messages import (
    ARGUMENTS,
    ASSISTANT,
    REASONING,
    ChatError,
    Conversation,
    Message,
    Span,
    are_text_parts,
    reasoning_in,
)
from batchwire_service.ingest.chat.template import OTHER_TEMPLATE, Rendered, Template

_FIRST_NUMBER = 739_154_826_000_000
_NUMBER = re.compile(rf"({_FIRST_NUMBER // 10**6}\d{{6}})")
# Templates trim, quote and indent, and all of that leaves these units whole.
_WORD = re.compile(r"[A-Za-z0-9]+|[^\x00-\x7f\s]")
# How many characters a template may add around a text or a word, unforeseen by the outline.
_SLACK = 64
_OUTLINES_KEPT = 512
# Keys of a message that only some templates know, and that hold what was said.
_OTHER_KEYS = ("refusal", "function_calls", "functions", "tools")


class ContentKind(Enum):
    """What sort of thing was said."""

    TEXT = auto()
    TEXT_BESIDE_CALLS = auto()
    REASONING = auto()
    EARLIER_REASONING = auto()
    CALL = auto()
    JSON_ARGUMENTS = auto()
    EMPTY_RESULT = auto()
    TOOL_RESPONSES = auto()
    OTHER_KEY = auto()
    TOOLS = auto()


# The kinds that must be in the text: what to call each, and a remedy if it is not.
_LOSSES = {
    ContentKind.TEXT: ("the text of {}", "move the text into a message that the template takes"),
    ContentKind.TEXT_BESIDE_CALLS: ("the text beside the tool calls of {}", "remove that text"),
    ContentKind.REASONING: ("the reasoning of {}", "remove the reasoning"),
    ContentKind.CALL: ("a tool call of {}", "write the calls into `content`"),
    ContentKind.JSON_ARGUMENTS: ("the `arguments` of a call of {}", "save them as an object"),
    ContentKind.TOOL_RESPONSES: (
        "the `tool_responses` of {}",
        "save them as messages of the role `tool`",
    ),
    ContentKind.OTHER_KEY: (f"one of {', '.join(_OTHER_KEYS)} in {{}}", "move it into `content`"),
    ContentKind.TOOLS: ("the tools", "leave `tools` and `functions` out with `columns`"),
}


class MessagePlace(NamedTuple):
    """Where in a conversation something was said. The tools have no message."""

    message: int | None
    kind: ContentKind


# Something that was said, and where it first is in the rendered text.
Place = tuple[MessagePlace, Span]


class LossError(ChatError):
    """The template leaves out some things that were said. The message names the first."""

    def __init__(self, conversation: Conversation, lost: list[MessagePlace]) -> None:
        index, kind = lost[0]
        what, remedy = _LOSSES[kind]
        if index is not None:
            what = what.format(f"message {index} ({conversation.messages[index]['role']})")
        super().__init__(f"the chat template leaves out {what}. {OTHER_TEMPLATE}, or {remedy}")
        self.count = len(lost)


class _Outline(NamedTuple):
    """What a template makes of one shape of conversation.

    Attributes:
        sources: One for each thing that was said.
        slots: In the order of the text: a thing's index, and what is written before and after.
        lost: The things that must be in the text and have no slot.
    """

    sources: list[MessagePlace]
    slots: list[tuple[int, str, str]]
    lost: list[MessagePlace]


class Accountant:
    """Renders conversations with one template, and refuses those of which it loses a part."""

    def __init__(self, template: Template) -> None:
        self._template = template
        cues = "|".join(map(re.escape, sorted(template.cues, key=len, reverse=True)))
        self._has_cue = re.compile(cues).search
        self._cue = re.compile(f"({control.START}?(?:{cues}){control.END}?)")
        self._outlines: dict[object, _Outline] = {}

    def render(self, conversation: Conversation) -> tuple[Rendered, list[Place]]:
        texts, outline = self._outline(conversation)
        if outline.lost:
            raise LossError(conversation, outline.lost)
        rendered = self._template.render(conversation)
        text, cursor, places = rendered.text, 0, dict[int, Place]()
        for index, before, after in outline.slots:
            if span := _find(texts[index], text, cursor, before, after):
                places.setdefault(index, (outline.sources[index], span))
                cursor = span[1]
        if len(places) < len(texts) and (lost := _lost(outline.sources, set(places))):
            raise LossError(conversation, lost)
        return rendered, list(places.values())

    def _outline(self, conversation: Conversation) -> tuple[list[str], _Outline]:
        """The things that were said, and the outline for the conversation's shape."""
        shape: object
        if texts := self._plain_texts(conversation):
            shape = tuple([message["role"] for message in conversation.messages])
            if outline := self._outlines.get(shape):
                return texts, outline
        numbered = _Numbered(conversation, self._cue)
        shape = shape if texts else repr(numbered.conversation)
        if shape not in self._outlines:
            if len(self._outlines) >= _OUTLINES_KEPT:
                self._outlines.clear()
            self._outlines[shape] = numbered.outline(self._template)
        return numbered.texts, self._outlines[shape]

    def _plain_texts(self, conversation: Conversation) -> list[str] | None:
        """Each message's text, if the roles alone give the shape, as they mostly do."""
        if conversation.tools is not None or conversation.variables:
            return None
        texts = []
        for message in conversation.messages:
            text = message.get("content")
            if len(message) > 2 or not isinstance(text, str) or self._has_cue(text):
                return None
            if not text or text.isspace():
                return None
            texts.append(text)
        return texts


class _Numbered:
    """A copy of a conversation with a number in place of each thing that was said.

    Attributes:
        texts: What the numbers stand for, in their order.
    """

    def __init__(self, conversation: Conversation, cue: re.Pattern[str]) -> None:
        self._cue = cue
        self.texts: list[str] = []
        self._sources: list[MessagePlace] = []
        messages, tools = conversation.messages, conversation.tools
        spoken = [i for i, each in enumerate(messages) if each["role"] in ("user", ASSISTANT)]
        last = spoken[-1] if spoken else None
        self.conversation = conversation._replace(
            messages=[self._message(each, i, i == last) for i, each in enumerate(messages)],
            tools=tools and list(map(self._tool, tools)),
        )

    def outline(self, template: Template) -> _Outline:
        text = template.render(self.conversation).text
        quoted = set()
        for index, source in enumerate(self._sources):
            if source.kind is ContentKind.JSON_ARGUMENTS:
                number = str(_FIRST_NUMBER + index)
                if _as_json(number) not in text:
                    quoted.add(index)
                text = text.replace(_as_json(number), number)
        pieces = _NUMBER.split(text)
        indices = [int(number) - _FIRST_NUMBER for number in pieces[1::2]]
        slots = list(zip(indices, pieces[:-1:2], pieces[2::2], strict=True))
        return _Outline(self._sources, slots, _lost(self._sources, set(indices) - quoted))

    def _message(self, message: Message, index: int, is_last: bool) -> Message:
        copy, calls = dict(message), message.get("tool_calls")
        spoken = MessagePlace(index, ContentKind.TEXT_BESIDE_CALLS if calls else ContentKind.TEXT)
        thought = MessagePlace(
            index, ContentKind.REASONING if is_last else ContentKind.EARLIER_REASONING
        )

        def words(text: str) -> str:
            may_be_cut = message["role"] == ASSISTANT and self._cue.search(text)
            start, end = reasoning_in(text) if may_be_cut else (0, 0)
            parts = (text[:start], spoken), (text[start:end], thought), (text[end:], spoken)
            return "".join(self._text(*part) for part in parts)

        content = message.get("content")
        if message["role"] == "tool" and isinstance(content, str) and not content.strip():
            # It cannot be lost, but its place is needed, so that the text around it is not learned.
            copy["content"] = str(self._number("", MessagePlace(index, ContentKind.EMPTY_RESULT)))
        elif isinstance(content, str):
            copy["content"] = words(content)
        elif content and are_text_parts(content):
            copy["content"] = [part | {"text": words(part["text"])} for part in content]
        elif content is not None:
            copy["content"] = self._value(content, spoken)
        # One reasoning has several names, and a template needs to know only one.
        numbers: dict[str, Any] = {}
        for key in filter(message.get, REASONING):
            if (same := repr(message[key])) not in numbers:
                numbers[same] = self._value(message[key], thought)
            copy[key] = numbers[same]
        if calls:
            copy["tool_calls"] = [self._call(call, index) for call in calls]
        if responses := message.get("tool_responses"):
            copy["tool_responses"] = self._value(
                responses, MessagePlace(index, ContentKind.TOOL_RESPONSES)
            )
        for key in filter(message.get, _OTHER_KEYS):
            copy[key] = self._value(message[key], MessagePlace(index, ContentKind.OTHER_KEY))
        return copy

    def _call(self, call: Any, index: int) -> Any:
        source = MessagePlace(index, ContentKind.CALL)
        if isinstance(call, dict) and isinstance(call.get("function"), dict):
            return call | {"function": self._call(call["function"], index)}
        if not isinstance(call, dict) or "name" not in call:
            return self._value(call, source)
        copy = call | {"name": self._name(call["name"], source)}
        for key in filter(call.get, ARGUMENTS):
            if isinstance(call[key], str) and call[key].lstrip().startswith("{"):
                copy[key] = _as_json(
                    self._number(call[key], MessagePlace(index, ContentKind.JSON_ARGUMENTS))
                )
            else:
                copy[key] = self._value(call[key], source, keep=())
        return copy

    def _tool(self, tool: dict[str, Any]) -> dict[str, Any]:
        """Templates rewrite a tool's parameters in their own notations, so those are not sought."""
        if isinstance(tool.get("function"), dict):
            return tool | {"function": self._tool(tool["function"])}
        source = MessagePlace(None, ContentKind.TOOLS)
        if "name" not in tool:
            return {key: self._value(value, source) for key, value in tool.items()}
        copy = tool | {"name": self._name(tool["name"], source)}
        if "description" in tool:
            copy["description"] = self._value(tool["description"], source)
        return copy

    def _name(self, name: Any, source: MessagePlace) -> str:
        """A function's namespace stays, since a template may group functions by it."""
        namespace, dot, last = str(name).rpartition(".")
        return namespace + dot + self._text(last, source)

    def _value(
        self, value: Any, source: MessagePlace, keep: tuple[str, ...] = ("type", "id")
    ) -> Any:
        """Any JSON value. The keys in `keep` steer the template, so their values stay."""
        if isinstance(value, str):
            return self._text(value, source)
        if isinstance(value, list):
            return [self._value(each, source, keep) for each in value]
        if isinstance(value, dict):
            return {k: v if k in keep else self._value(v, source, keep) for k, v in value.items()}
        if isinstance(value, int | float):
            return self._number(json.dumps(value), source)
        return value

    def _text(self, text: str, source: MessagePlace) -> str:
        """The cues stay, so that the template treats the outline as it does the real text."""
        pieces = self._cue.split(text)
        pieces[::2] = [
            str(self._number(each, source)) if each.strip() else each for each in pieces[::2]
        ]
        return "".join(pieces)

    def _number(self, text: str, source: MessagePlace) -> int:
        self.texts.append(text)
        self._sources.append(source)
        return _FIRST_NUMBER + len(self.texts) - 1


def _as_json(number: int | str) -> str:
    """Stands for arguments that are JSON text. Its quotes show if a template quotes it again."""
    return f'{{"{number}"}}'


def _lost(sources: list[MessagePlace], found: set[int]) -> list[MessagePlace]:
    missing = (source for index, source in enumerate(sources) if index not in found)
    return [source for source in missing if source.kind in _LOSSES]


def _find(said: str, text: str, cursor: int, before: str, after: str) -> Span | None:
    """Where `said` is in `text`. By the outline, it is the next thing after `before`."""
    if (start := text.find(before, cursor, cursor + len(before) + _SLACK)) >= 0:
        start += len(before)
        if text.startswith(said, start):
            return start, start + len(said)
        for spelling in _spellings(said):
            if text.startswith(spelling, start):
                return start, start + len(spelling)
        if after.strip() and text.startswith(after, start):
            return None
    return _find_words(said, text, cursor, before)


def _spellings(said: str) -> Iterator[str]:
    """How a template may write a text: trimmed, escaped for JSON or Python, or in another case."""
    yield from (said, said.lstrip(), said.strip())
    for ensure_ascii in (False, True):
        yield json.dumps(said, ensure_ascii=ensure_ascii)[1:-1]
    yield from (repr(said)[1:-1], said.capitalize(), said.lower(), said.upper())


def _find_words(said: str, text: str, cursor: int, before: str) -> Span | None:
    """For a text that is changed in some other way, its words must follow each other closely."""
    if not (opening := _WORD.search(said)):
        return (cursor, cursor) if said else None
    for _ in range(before.count(opening[0])):
        cursor = text.find(opening[0], cursor) + 1 or len(text)
    rest = said[opening.start() :].rstrip()
    if (start := text.find(opening[0], cursor)) >= 0 and text.startswith(rest, start):
        return start, start + len(rest)
    words = list(_WORD.finditer(said))
    first, end, limit = None, cursor, len(text)
    for word, following in zip(words, [*words[1:], words[-1]], strict=True):
        found = [
            (start, start + len(spelling))
            for spelling in set(_spellings(word[0]))
            if (start := text.find(spelling, end, limit)) >= 0
        ]
        if not found:
            return None
        start, end = min(found)
        first = start if first is None else first
        limit = end + _SLACK * (1 + abs(following.end() - word.end()))
    return first or 0, end
