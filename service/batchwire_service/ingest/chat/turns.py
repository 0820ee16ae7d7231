"""Finding what is learned in a rendered conversation.

A template's `{% generation %}` markers decide, if it has any. Otherwise a turn is what the model
would have to write: from the end of the generation prompt through the token that ends the turn.

Most templates write each message in one pass of a loop, so a turn is that pass without its header.
This also holds of templates that write earlier turns differently from the last. For any other, the
conversation is rendered up to the start and up to the end of each turn, and both must be how the
whole text begins.
"""

import contextlib
import json
import re
from bisect import bisect_right
from collections.abc import Sequence
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from batchwire_service.ingest.chat.accounting import ContentKind, Place
from batchwire_service.ingest.chat.messages import ASSISTANT, ChatError, Conversation, Message, Span
from batchwire_service.ingest.chat.template import Rendered, Template

_TAG = r"<[^<>\s]+>|\[[^][\s]+\]"
_NEXT_TAG = re.compile(rf"\s*({_TAG})")
# A header is never cut within one of these.
_UNIT = re.compile(rf"(?s){_TAG}|\w+|.")

_WORDS = ("Which comes first?", "The former does", "Which comes next?", "The latter does")


class _TurnMarkup(NamedTuple):
    """What a template writes around the assistant's words.

    Attributes:
        headers: The texts that may open a turn and are not learned, the longest first.
        after_tool: The generation prompt that follows a tool's result.
        stop: The token that ends a plain turn, if the turn has one of its own.
        trailer: What follows that token, such as the next turn's header.
        followers: If the next role's token ends a turn, that of the user and that of a tool.
    """

    headers: tuple[str, ...] = ()
    after_tool: str = ""
    stop: str = ""
    trailer: str = ""
    followers: tuple[str, str] | None = None


class Turns:
    """Finds the learned spans in what one template renders."""

    def __init__(self, template: Template, tokens: Sequence[str], end_token: str | None) -> None:
        """`tokens` are the texts of the tokenizer's added tokens."""
        self._template, self._end_token, self._tokens = template, end_token, set(tokens)
        self._closers = tuple(
            token
            for token in tokens
            if token.strip() and (token == end_token or token in template.source)
        )
        self._frame = lru_cache(maxsize=64)(self._probe)

    def learned(
        self, conversation: Conversation, rendered: Rendered, places: list[Place]
    ) -> tuple[str, list[Span]]:
        """The text, with a stop token added if its last turn can have none, and what is learned."""
        text, messages = rendered.text, conversation.messages
        if self._template.has_markers:
            return text, _marked(conversation, rendered)
        variables = conversation.variables
        frame = self._frame(json.dumps(variables, default=str) if variables else "")
        # Texts that have no pass of their own, and so may be in the assistant's.
        strays = [
            place
            for place in places
            if place[0].message not in rendered.written
            or place[0].kind is ContentKind.TOOL_RESPONSES
        ]
        spans, turn = [], 0
        for turn in filter(conversation.is_learned, conversation.assistant_turns()):
            start, end = self._extent(conversation, rendered, turn, frame)
            if strays and (foreign := _foreign(strays, conversation, start, end)):
                own = [span for source, span in places if source.message == turn]
                spans += self._around(foreign, own, rendered, (start, end), frame)
            else:
                spans.append(self._through_stop(text, start, end, frame))
        if frame.followers and spans and not text[spans[-1][1] :].strip():
            stop = frame.followers[bool(messages[turn].get("tool_calls"))]
            if not text.rstrip().endswith((*frame.followers, self._end_token or stop)):
                text += stop
                spans[-1] = spans[-1][0], len(text)
        return text, spans

    def is_ended(self, text: str, span: Span) -> bool:
        """Whether a span ends with a token that could stop a model."""
        learned = text[span[0] : span[1]].rstrip()
        return learned.endswith(self._closers) or learned[learned.rfind("<") :] in self._tokens

    def _probe(self, variables: str) -> _TurnMarkup:
        """Renders samples. The frame is empty if the template writes its turns in no loop."""
        plain: list[Message] = [
            {"role": ("user", ASSISTANT)[index % 2], "content": words}
            for index, words in enumerate(_WORDS)
        ]
        in_parts = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in plain]
        system = {"role": "system", "content": "Keep it short"}
        for tools, messages in product((None, []), (plain, [system, *plain], in_parts)):
            sample = Conversation(messages, tools, json.loads(variables or "{}"))
            with contextlib.suppress(ChatError):
                if frame := self._frame_of(sample, len(messages) - 3):
                    return frame
        return _TurnMarkup()

    def _frame_of(self, sample: Conversation, turn: int) -> _TurnMarkup | None:
        rendered = self._template.render(sample)
        prompt = self._template.render(_up_to(sample, turn), prompting=True)
        if turn not in rendered.written:
            return None
        start, end = rendered.written[turn][0]
        opening, found, closing = rendered.text[start:end].partition(_WORDS[1])
        if not found:
            return None
        asked = _after_loop(prompt) if turn - 1 in prompt.written else ""
        is_idle = prompt.text == self._template.render(_up_to(sample, turn)).text
        headers = _headers("" if is_idle and not opening.startswith(asked) else asked, opening)
        after_tool, tool = self._around_result(_up_to(sample, turn + 1))
        if not closing.strip() and (user := self._token_at(rendered.text, end)):
            return _TurnMarkup(headers, after_tool, followers=(user, tool or user))
        trailer = self._trailer(closing)
        closed = closing.removesuffix(trailer).rstrip()
        stop = max(filter(closed.endswith, self._closers), key=len, default="")
        return _TurnMarkup(headers, after_tool, stop, trailer)

    def _around_result(self, sample: Conversation) -> tuple[str, str]:
        """The generation prompt after a tool's result, and the token that opens the result."""
        messages = [*sample.messages, {"role": "tool", "content": "Found"}]
        try:
            prompt = self._template.render(sample._replace(messages=messages), prompting=True)
        except ChatError:
            return "", ""
        if not (passes := prompt.written.get(len(sample.messages))):
            return "", ""
        return _after_loop(prompt), self._token_at(prompt.text, passes[0][0])

    def _trailer(self, closing: str) -> str:
        if self._end_token and self._end_token in closing:
            return closing.partition(self._end_token)[2]
        if closing.rstrip().endswith(self._closers):
            return ""
        return max((closing.partition(token)[2] for token in self._closers), key=len, default="")

    def _token_at(self, text: str, start: int) -> str:
        """The added token that begins at `start`, with any white space before it, or else ""."""
        found = _NEXT_TAG.match(text, start)
        return found[0] if found and found[1] in self._tokens else ""

    def _extent(
        self, conversation: Conversation, rendered: Rendered, turn: int, frame: _TurnMarkup
    ) -> Span:
        """A turn's text after its header: by the loop's pass if that shows it, or by prefixes."""
        text, passes = rendered.text, rendered.written.get(turn, ())
        if len(passes) != 1 or not frame.headers:
            return self._by_prefixes(conversation, text, turn)
        (start, end), headers = passes[0], frame.headers
        if turn and conversation.messages[turn - 1]["role"] == "tool":
            headers = (frame.after_tool, *headers) if frame.after_tool else headers
            headers = headers if turn - 1 in rendered.written else ()
        for header in headers:
            if text.startswith(header, start, end):
                return start + len(header), end
        # The samples do not show how this turn opens, so its own generation prompt must.
        before = self._render_up_to(conversation, turn, prompting=True)
        if text.startswith(before.text) and start <= len(before.text) < end:
            return len(before.text), end
        return start + len(_shared(_after_loop(before) or frame.headers[-1], text[start:end])), end

    def _by_prefixes(self, conversation: Conversation, text: str, turn: int) -> Span:
        """Tries the turn alone, and then with its neighbours, which a template may join to it."""
        learned = set(filter(conversation.is_learned, conversation.assistant_turns()))
        first, last = turn, turn
        while first - 1 in learned:
            first -= 1
        while last + 1 in learned:
            last += 1
        for low, high in dict.fromkeys([(turn, turn), (first, last)]):
            prompt = self._render_up_to(conversation, low, prompting=True).text
            through = self._render_up_to(conversation, high + 1).text
            if text.startswith(through) and through.startswith(prompt) and through != prompt:
                return len(prompt), len(through)
        raise _unknown(f"the chat template does not show where message {turn} begins and ends")

    def _render_up_to(
        self, conversation: Conversation, count: int, *, prompting: bool = False
    ) -> Rendered:
        try:
            return self._template.render(_up_to(conversation, count), prompting=prompting)
        except ChatError as error:
            raise _unknown(f"for the first {count} messages, {error}") from None

    def _through_stop(self, text: str, start: int, end: int, frame: _TurnMarkup) -> Span:
        """Moves the end of a turn to the end of the token that stops it."""
        if frame.followers and (token := self._token_at(text, end)):
            return start, end + len(token)
        closed = text[start:end].removesuffix(frame.trailer).rstrip()
        if closed.endswith(self._closers):
            return start, start + len(closed)
        # Some templates write it after their loop, or as they begin the next message.
        if self._end_token and (rest := text[end:].lstrip()).startswith(self._end_token):
            return start, len(text) - len(rest) + len(self._end_token)
        return start, end

    def _around(
        self,
        foreign: list[Span],
        own: list[Span],
        rendered: Rendered,
        turn: Span,
        frame: _TurnMarkup,
    ) -> list[Span]:
        """The assistant's parts of a turn in which the template also writes tools' results.

        A part ends with its stop token, or else with the token that opens the result. The next
        part begins with the piece of output that has the assistant's next words.
        """
        text, starts = rendered.text, rendered.starts
        spans, start = [], turn[0]
        for low, high in foreign:
            if low < start:
                continue
            piece = max(start, starts[bisect_right(starts, low) - 1])
            if frame.stop and (stop := text.rfind(frame.stop, start, low)) >= 0:
                spans.append((start, stop + len(frame.stop)))
            elif any(piece < span[1] <= low for span in own):
                raise _unknown("the chat template writes a tool's result into the assistant's turn")
            else:
                spans.append((start, piece + len(self._token_at(text[:low], piece))))
            rest = [span[0] for span in own if span[0] >= high and span not in foreign]
            if not rest:
                return spans
            start = starts[bisect_right(starts, rest[0]) - 1]
            start = start if start >= high else rest[0]
        return [*spans, self._through_stop(text, start, turn[1], frame)]


def _up_to(conversation: Conversation, count: int) -> Conversation:
    return conversation._replace(messages=conversation.messages[:count])


def _after_loop(rendered: Rendered) -> str:
    """What follows the last message's pass, which is the generation prompt."""
    ends = [spans[-1][1] for spans in rendered.written.values()]
    return rendered.text[max(ends) :] if ends else ""


def _shared(prompt: str, text: str) -> str:
    """The start that a generation prompt and a text have in common, in whole tags and words."""
    ends = (unit.end() for unit in _UNIT.finditer(prompt))
    return prompt[: max((end for end in ends if text.startswith(prompt[:end])), default=0)]


def _headers(generation_prompt: str, opening: str) -> tuple[str, ...]:
    """The texts that may open a turn. `opening` is what precedes the words of an earlier turn."""
    if not generation_prompt:
        return (opening if opening.strip() else "",)
    # A generation prompt may go on to open the reasoning, which a stored turn may not have.
    return generation_prompt, _shared(generation_prompt, opening)


def _foreign(places: list[Place], conversation: Conversation, start: int, end: int) -> list[Span]:
    """Those of `places` between `start` and `end` that the assistant did not say."""
    return [
        span
        for (index, kind), span in places
        if start <= span[0] < end
        and (span[0] < span[1] or kind is ContentKind.EMPTY_RESULT)
        and (
            index is None
            or kind is ContentKind.TOOL_RESPONSES
            or conversation.messages[index]["role"] != ASSISTANT
        )
    ]


def _marked(conversation: Conversation, rendered: Rendered) -> list[Span]:
    """The `{% generation %}` blocks of the turns that are learned."""
    turns = conversation.assistant_turns()
    spans, owners = [span for span, _ in rendered.marked], [owner for _, owner in rendered.marked]
    if not conversation.first_learned and all(map(conversation.is_learned, turns)):
        return spans
    # A block after the loop, as for an end token, belongs to the turn before it.
    for index in range(1, len(owners)):
        if owners[index] is None:
            owners[index] = owners[index - 1]
    known = [owner for owner in owners if owner is not None]
    if len(known) < len(spans):
        if len(spans) != len(turns):
            raise ChatError(
                "the labels cannot be worked out, since some turns are not to be learned and the "
                "chat template does not have one {% generation %} block for each turn"
            )
        known = turns
    return [span for span, at in zip(spans, known, strict=True) if conversation.is_learned(at)]


def _unknown(reason: str) -> ChatError:
    return ChatError(
        f"the labels cannot be worked out: {reason}. Give `tokenize.chat_template` a copy of the "
        "template with {% generation %} and {% endgeneration %} around what the assistant writes"
    )
