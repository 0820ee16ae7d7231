"""Finding what is learned in a rendered conversation.

A template's `{% generation %}` markers decide, if it has any. Otherwise a turn is what the model
would have to write: from the end of the generation prompt through the token that ends the turn.

Most templates write each message in one pass of a loop, so a turn is that pass without its header.
This also holds of templates that write earlier turns differently from the last. For any other, the
conversation is rendered up to the start and up to the end of each turn, and both must be how the
whole text begins.
"""

import json
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from batchwire_service.ingest.chat.messages import ASSISTANT, ChatError, Conversation, Span
from batchwire_service.ingest.chat.template import Rendered, Template

_SAMPLE = [
    {"role": "user", "content": "Which comes first?"},
    {"role": ASSISTANT, "content": "The former does"},
    {"role": "user", "content": "Which comes next?"},
    {"role": ASSISTANT, "content": "The latter does"},
]
_SAMPLES = [_SAMPLE, [{"role": "system", "content": "Keep it short"}, *_SAMPLE]]


class _Frame(NamedTuple):
    """What a template writes around the assistant's words.

    Attributes:
        headers: The texts that may open a turn and are not learned, the longest first.
        trailer: What follows the token that ends a turn, such as the next turn's header.
    """

    headers: tuple[str, ...]
    trailer: str


class Turns:
    """Finds the learned spans in what one template renders."""

    def __init__(self, template: Template, tokens: Sequence[str], end_token: str | None) -> None:
        """`tokens` are the texts of the tokenizer's added tokens."""
        self._template, self._end_token = template, end_token
        self._closers = tuple(
            token
            for token in tokens
            if token.strip() and (token == end_token or token in template.source)
        )
        self._frame = lru_cache(maxsize=64)(self._probe)

    def learned(self, conversation: Conversation, rendered: Rendered) -> list[Span]:
        if self._template.has_markers:
            return _marked(conversation, rendered)
        turns = list(filter(conversation.is_learned, conversation.assistant_turns()))
        variables = (
            json.dumps(conversation.variables, default=str) if conversation.variables else ""
        )
        frame = self._frame(variables)
        spans = frame and _from_loop(conversation, rendered, turns, frame.headers)
        if spans is None:
            spans = [self._from_prefixes(conversation, rendered.text, turn) for turn in turns]
        trailer = frame.trailer if frame else ""
        return [self._through_end_token(rendered.text, *span, trailer) for span in spans]

    def is_ended(self, text: str, span: Span) -> bool:
        return text[span[0] : span[1]].rstrip().endswith(self._closers)

    def _probe(self, variables: str) -> _Frame | None:
        """Renders a sample. None if the template does not write its turns in a loop."""
        for messages in _SAMPLES:
            whole = Conversation(messages, None, json.loads(variables or "{}"))
            turn = len(messages) - 3
            try:
                rendered = self._template.render(whole)
                prompt = self._template.render(_up_to(whole, turn), prompting=True)
                unprompted = self._template.render(_up_to(whole, turn))
            except ChatError:
                continue
            if turn not in rendered.written or turn - 1 not in prompt.written:
                continue
            start, end = rendered.written[turn][0]
            opening, found, closing = rendered.text[start:end].partition(messages[turn]["content"])
            if found:
                asked = prompt.text[prompt.written[turn - 1][-1][1] :]
                if prompt.text == unprompted.text and not opening.startswith(asked):
                    asked = ""
                return _Frame(_headers(asked, opening), self._trailer(closing))
        return None

    def _trailer(self, closing: str) -> str:
        if self._end_token and self._end_token in closing:
            return closing.partition(self._end_token)[2]
        if closing.rstrip().endswith(self._closers):
            return ""
        return max((closing.partition(token)[2] for token in self._closers), key=len, default="")

    def _from_prefixes(self, conversation: Conversation, text: str, turn: int) -> Span:
        try:
            before = self._template.render(_up_to(conversation, turn), prompting=True).text
            through = self._template.render(_up_to(conversation, turn + 1)).text
        except ChatError as error:
            raise _unknown(f"for the conversation up to message {turn}, {error}") from None
        if not (text.startswith(through) and through.startswith(before) and through != before):
            raise _unknown(f"the chat template does not show where message {turn} begins and ends")
        return len(before), len(through)

    def _through_end_token(self, text: str, start: int, end: int, trailer: str) -> Span:
        turn = text[start:end]
        closed = turn.removesuffix(trailer).rstrip()
        if closed.endswith(self._closers):
            return start, start + len(closed)
        # Some templates write it after their loop, or as they begin the next message.
        if self._end_token and (rest := text[end:].lstrip()).startswith(self._end_token):
            return start, len(text) - len(rest) + len(self._end_token)
        return start, end


def _up_to(conversation: Conversation, count: int) -> Conversation:
    return conversation._replace(messages=conversation.messages[:count])


def _headers(generation_prompt: str, opening: str) -> tuple[str, ...]:
    """`opening` is what comes before the words of a turn that is not the last."""
    if not generation_prompt:
        return (opening if opening.strip() else "",)
    # A generation prompt may go on to open the reasoning, which earlier turns have lost.
    if generation_prompt.startswith(opening):
        return generation_prompt, opening
    return (generation_prompt,)


def _from_loop(
    conversation: Conversation, rendered: Rendered, turns: list[int], headers: tuple[str, ...]
) -> list[Span] | None:
    for index in range(turns[0] if turns else 0, len(conversation.messages)):
        # Its text may be in the pass of the assistant's message, and must not be learned.
        if index not in rendered.written and conversation.messages[index]["role"] != "system":
            return None
    spans = []
    for turn in turns:
        (start, end), *others = rendered.written[turn]
        header = next((h for h in headers if rendered.text.startswith(h, start, end)), None)
        if others or header is None:
            return None
        spans.append((start + len(header), end))
    return spans


def _marked(conversation: Conversation, rendered: Rendered) -> list[Span]:
    turns = conversation.assistant_turns()
    spans, owners = [span for span, _ in rendered.marked], [owner for _, owner in rendered.marked]
    if not conversation.first_learned and all(map(conversation.is_learned, turns)):
        return spans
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
