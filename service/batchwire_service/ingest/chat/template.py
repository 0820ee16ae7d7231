"""Rendering a chat template as transformers does, while noting which message wrote which text.

Jinja yields its output in pieces. The template's loops are given calls that note, by the count of
pieces so far, when the turn of a message begins and ends. They write nothing, so the text is that
of the template as it was given, and one rendering serves for all turns.
"""

import json
import re
from collections.abc import Iterator, Mapping
from datetime import datetime
from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from batchwire_service.core.errors import DataError
from batchwire_service.ingest.chat.messages import ChatError, Conversation, Message, Span

# Loader states hold a hash of the tokens, so these may not depend on the day. Llama 3's templates
# use this date when they have no clock.
TODAY = datetime(2024, 7, 26)

OTHER_TEMPLATE = "Give another template with `tokenize.chat_template`"

_RECORDER = "_batchwire_recorder"
_TAG = re.compile(r"[<\[◁/].*[a-zA-Z].*")


class RejectionError(ChatError):
    """The template has called `raise_exception`, so the message is its author's."""


class Rendered(NamedTuple):
    """A conversation's text.

    Attributes:
        starts: Where each piece of the template's output begins, and where the last one ends.
        written: By the index of a message, what a loop wrote while it was at that message.
        marked: Each `{% generation %}` block, and the message that a loop was at, if any.
    """

    text: str
    starts: list[int]
    written: dict[int, list[Span]]
    marked: list[tuple[Span, int | None]]


class Template:
    """A compiled chat template.

    Attributes:
        has_markers: It says what is learned, with `{% generation %}`.
        literals: The texts that are written in it.
        cues: The texts that it looks for in a message, such as `</think>` or `/no_think`.
    """

    def __init__(self, source: str, special_tokens: Mapping[str, str], name: str) -> None:
        environment = _environment()
        try:
            tree = environment.parse(source)
            parts = list(tree.find_all(nodes.Expr))
            self.has_markers = any(_name(part) == "_marked" for part in parts)
            self.literals = [text for part in parts if (text := _literal(part))]
            self.cues = {"<think>", "</think>", *chain.from_iterable(map(_cues, parts))}
            tree = _NoteLoops().visit(tree).set_environment(environment)
            self._compiled = environment.from_string(tree)
        except jinja2.TemplateSyntaxError as error:
            raise DataError(
                f"Line {error.lineno} of {name} is not valid Jinja: "
                f"{str(error.message).rstrip('.')}. "
                "Give a correct template with `tokenize.chat_template`."
            ) from None
        self.source = source
        self._shared = {**environment.globals, **special_tokens, "documents": None}

    def render(self, conversation: Conversation, *, prompting: bool = False) -> Rendered:
        """Runs the template. `prompting` adds the text that opens a turn for the assistant."""
        recorder = _Recorder(conversation.messages)
        variables = {
            **self._shared,
            "tools": conversation.tools,
            **conversation.variables,
            "messages": conversation.messages,
            "add_generation_prompt": prompting,
            _RECORDER: recorder,
        }
        try:
            # `generate` would copy the variables twice more, which takes as long as a short chat.
            context = self._compiled.new_context(variables, shared=True)
            for piece in self._compiled.root_render_func(context):
                recorder.pieces.append(piece)
        except Exception as error:  # A template may raise anything.
            reason = " ".join(str(error).split()).rstrip(".") or type(error).__name__
            kind = RejectionError if type(error) is jinja2.TemplateError else ChatError
            raise kind(f"the chat template failed: {reason}") from None
        return recorder.result()


def _literal(node: nodes.Node) -> str:
    """The text of a constant or of what lies between Jinja's tags, or else ""."""
    if isinstance(node, nodes.TemplateData):
        return node.data
    return node.value if isinstance(node, nodes.Const) and isinstance(node.value, str) else ""


def _name(node: nodes.Node) -> str:
    """The name of a filter, or of a method that is called, or else ""."""
    if isinstance(node, nodes.Call) and isinstance(node.node, nodes.Getattr):
        return node.node.attr
    return node.name if isinstance(node, nodes.Filter) else ""


def _cues(node: nodes.Node) -> Iterator[str]:
    """The words that an expression replaces, or the tags that it compares or searches for."""
    if _name(node) or isinstance(node, nodes.Compare):
        texts = [text for child in node.find_all(nodes.Const) if (text := _literal(child))]
        yield from filter(_TAG.fullmatch, map(str.strip, texts))
    if isinstance(node, nodes.Call | nodes.Filter) and _name(node) == "replace":
        yield from (text for text in map(_literal, node.args[:1]) if any(map(str.isalpha, text)))


class _Recorder:
    """Notes, during one rendering, which message each piece of output is written for."""

    def __init__(self, messages: list[Message]) -> None:
        self.pieces: list[str] = []
        self._indices = {id(message): index for index, message in enumerate(messages)}
        # For each loop that is running, the message that it or a loop around it is at.
        self._at: list[int | None] = [None]
        self._changes: list[tuple[int, int | None]] = []
        self._marked: list[tuple[int, str, int | None]] = []

    def enter(self) -> None:
        self._at.append(self._at[-1])

    def advance(self, item: object) -> None:
        self._at[-1] = self._indices.get(id(item), self._at[-2])
        self._changes.append((len(self.pieces), self._at[-1]))

    def leave(self) -> None:
        self._at.pop()
        self._changes.append((len(self.pieces), self._at[-1]))

    def mark(self, text: str) -> str:
        self._marked.append((len(self.pieces), text, self._at[-1]))
        return text

    def result(self) -> Rendered:
        starts = [0, *accumulate(map(len, self.pieces))]
        written: dict[int, list[Span]] = {}
        for (first, index), (last, _) in pairwise(self._changes):
            start, end = starts[first], starts[last]
            if index is not None and start < end:
                spans = written.setdefault(index, [])
                spans.append((spans.pop()[0] if spans and spans[-1][1] == start else start, end))
        marked = []
        for piece, text, index in self._marked:
            if text:
                start = starts[piece] + self._place(text, piece)
                marked.append(((start, start + len(text)), index))
        return Rendered("".join(self.pieces), starts, written, marked)

    def _place(self, text: str, piece: int) -> int:
        """The offset of a marked block in its piece, which has more if a macro wrote it."""
        whole = self.pieces[piece] if piece < len(self.pieces) else ""
        if whole.count(text) != 1:
            raise ChatError(
                "the labels cannot be worked out, since the chat template changes or repeats the "
                "text of a {% generation %} block. Move the block out of its macro or variable"
            )
        return whole.index(text)


def _recorder() -> nodes.Name:
    return nodes.Name(_RECORDER, "load")


def _filter(value: nodes.Expr | None, name: str, *arguments: nodes.Expr) -> nodes.Filter:
    """A call of the recorder. It is a filter, since the sandbox slows other calls down."""
    return nodes.Filter(value, name, list(arguments), [], None, None)


class _NoteLoops(NodeTransformer):
    """Adds the recorder's calls to each loop whose text goes straight to the output."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        collected = nodes.Macro | nodes.CallBlock | nodes.FilterBlock | nodes.AssignBlock
        return node if isinstance(node, collected) else super().generic_visit(node)

    def visit_For(self, loop: nodes.For) -> list[nodes.Node]:
        if loop.recursive or not isinstance(loop.target, nodes.Name):
            return [loop]

        def call(name: str, *arguments: nodes.Expr) -> nodes.Node:
            return nodes.ExprStmt(_filter(_recorder(), name, *arguments)).set_lineno(loop.lineno)

        self.generic_visit(loop)
        loop.body.insert(0, call("_advance", nodes.Name(loop.target.name, "load")))
        return [call("_enter"), loop, call("_leave")]


class _Generation(Extension):
    """The tag `{% generation %}`."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.FilterBlock(body, _filter(None, "_marked", _recorder())).set_lineno(line)


class _Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's sandbox, with a cache for its slow checks of attributes, which go by type alone."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._verdicts: dict[tuple[type, str], bool] = {}

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if (key := (type(obj), attr)) not in self._verdicts:
            self._verdicts[key] = super().is_safe_attribute(obj, attr, value)
        return self._verdicts[key]


def _environment() -> jinja2.Environment:
    environment = _Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
    )
    environment.filters |= {
        "tojson": _to_json,
        "_enter": _Recorder.enter,
        "_advance": _Recorder.advance,
        "_leave": _Recorder.leave,
        "_marked": lambda text, recorder: recorder.mark(text),
    }
    environment.globals |= {"raise_exception": _raise, "strftime_now": _strftime_now}
    # With these, replicas would differ.
    del environment.filters["random"], environment.globals["lipsum"]
    return environment


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """The `tojson` of transformers. Jinja's own would sort the keys, and escape for HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(format: str) -> str:
    return TODAY.strftime(format)
